"""`Policy.export`: tracing a policy's graph, and checking the file against the policy."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from safe_rl import _archive, _trees
from safe_rl._types import PathLike
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Factored
from safe_rl.policies.gaussian import Gaussian
from safe_rl.policies.onnx.graph import Graph
from safe_rl.policies.point import Point
from safe_rl.policies.probes import probe_inputs
from safe_rl.policies.view import View

_TOLERANCE = 1e-3  # a runtime sums float32 in its own order


def export(policy: Policy, path: PathLike) -> None:
    """Write the file, once onnxruntime has given the policy's own outputs from it."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  torch's exporter needs it
    except ImportError as error:
        raise ValueError(
            f"exporting needs {error.name}; run pip install 'daedalus-rl[onnx]'"
        ) from error
    graph, view = Graph(policy), probe_inputs(policy)[0]
    feeds = graph.feeds(view)
    example = tuple(torch.tensor(x[:3]) for x in feeds.values())
    batch = torch.export.Dim("batch")
    try:
        with _quietly(), torch.random.fork_rng(devices=[]):
            names = list(graph.named(*example))
            program = torch.onnx.export(
                graph,
                example,
                input_names=list(feeds),
                output_names=names,
                dynamic_shapes=(tuple({0: batch} for _ in feeds),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise ValueError(
            f"torch cannot export {policy!r} ({cause:.300}); serve its predict"
        ) from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # the exporter notes the source lines, with their files' paths
        del node.metadata_props[:]
    model.metadata_props.add(key="fingerprint", value=policy.fingerprint)
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found = dict(zip(names, session.run(names, feeds), strict=True))
    for name, expected in _expected(policy, view).items():
        given = found[name].reshape(expected.shape)
        if not np.allclose(given, expected, rtol=_TOLERANCE, atol=_TOLERANCE):
            raise ValueError(f"in ONNX, {policy!r} gives another {name}; serve its own predict")
    with _archive.atomic(path) as scratch:
        scratch.write_bytes(content)


def _expected(policy: Policy, view: View) -> dict[str, Any]:
    match policy.at(view):
        case Point() as point:
            return {"action": point.actions}
        case Gaussian() as gaussian:
            return {"mean": gaussian.mean, "std": np.exp(gaussian.log_std)}
        case Factored() as factored:
            return {"probs": np.hstack([part.probs for part in factored.parts])}
        case other:
            return {"probs": _trees.map(np.exp, other.table())}


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own internals, and cannot trace torch's checks of values."""
    logger = logging.getLogger("torch.onnx")
    level, checks = logger.level, Distribution._validate_args
    Distribution.set_default_validate_args(False)
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
        Distribution.set_default_validate_args(checks)
