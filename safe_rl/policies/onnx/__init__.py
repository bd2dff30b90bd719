"""The work of `Policy.export`: tracing a policy's graph, and checking the result against it.

`parts.py` gives a policy's distribution in torch, `draws.py` turns noise into an action, and
`graph.py` joins the two. Importing this package imports torch.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.distributions import Distribution
from torch.torch_version import TorchVersion

from safe_rl import _trees
from safe_rl._types import PathLike
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Factored
from safe_rl.policies.gaussian import Gaussian
from safe_rl.policies.onnx.graph import Graph, is_mixture_of_actions
from safe_rl.policies.point import PointMass
from safe_rl.policies.probes import probe_inputs
from safe_rl.policies.view import View
from safe_rl.storage import archive

if TYPE_CHECKING:
    import onnx

_TOLERANCE = 1e-3  # a runtime sums float32 in its own order
_LEAST_TORCH = "2.9"  # from which torch.onnx.export traces by torch.export, as this code needs
_RANDOM_OPERATORS = ("Random", "Multinomial", "Bernoulli")  # how their names start in ONNX
_TRACED_ROWS = 3  # torch.export would take a batch of 0 or 1 rows for a fixed size


def export(policy: Policy, path: PathLike) -> None:
    """Write the file, once onnxruntime has given the policy's own outputs from it."""
    _check_packages()
    content = _checked_model(policy)
    with archive.atomic(path) as scratch:
        scratch.write_bytes(content)


def _check_packages() -> None:
    """Refuse to go on without the packages of the `onnx` extra."""
    remedy = "run pip install 'daedalus-rl[onnx]'"
    if TorchVersion(torch.__version__) < _LEAST_TORCH:
        raise ValueError(
            f"exporting needs torch {_LEAST_TORCH} or later, and this is {torch.__version__}; "
            f"{remedy}"
        )
    try:
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401  torch's exporter needs it
    except ImportError as error:
        raise ValueError(f"exporting needs {error.name}; {remedy}") from error


def _checked_model(policy: Policy) -> bytes:
    """Return the bytes of a policy's ONNX file, once they have reproduced it on the probe."""
    import onnxruntime

    graph = Graph(policy)
    view, _ = probe_inputs(policy)
    feeds = graph.feeds(view, np.random.default_rng(0))
    try:
        model = _traced(graph, feeds)
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise ValueError(
            f"torch cannot export {policy!r} ({cause:.300}); serve its predict"
        ) from error
    if any(node.op_type.startswith(_RANDOM_OPERATORS) for node in model.graph.node):
        raise ValueError(
            f"the network of {policy!r} draws random numbers of its own, which every ONNX session "
            "would repeat; take them out of the network"
        )
    model.metadata_props.add(key="fingerprint", value=policy.fingerprint)
    content = model.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found = dict(zip(graph.output_names, session.run(graph.output_names, feeds), strict=True))
    if is_mixture_of_actions(policy):  # it shows no parameters, so each side is checked alone
        _checked_model(policy.base)
        _checked_model(policy.other)
        return content
    for name, expected in _expected_outputs(policy, view).items():
        given = found[name].reshape(expected.shape)
        if not np.allclose(given, expected, rtol=_TOLERANCE, atol=_TOLERANCE):
            raise ValueError(f"in ONNX, {policy!r} gives another {name}; serve its own predict")
    return content


def _traced(graph: Graph, feeds: dict[str, np.ndarray]) -> "onnx.ModelProto":
    """Return the graph in ONNX, for batches of any size."""
    from onnx_ir.passes.common import NameFixPass

    example = tuple(torch.tensor(feed[:_TRACED_ROWS]) for feed in feeds.values())
    batch = torch.export.Dim("batch")
    with _quietly(), torch.random.fork_rng(devices=[]):
        program = torch.onnx.export(
            graph, example, dynamic_shapes=(tuple({0: batch} for _ in feeds),), verbose=False
        )
    assert program is not None
    # The names come last, since a Dict's key may also be what torch calls an inner value.
    ends = [*program.model.graph.inputs, *program.model.graph.outputs]
    for value, name in zip(ends, [*graph.input_names, *graph.output_names], strict=True):
        value.name = name
    NameFixPass()(program.model)
    model = program.model_proto
    for node in model.graph.node:  # the exporter notes the source lines, with their files' paths
        del node.metadata_props[:]
    return model


def _expected_outputs(policy: Policy, view: View) -> dict[str, Any]:
    """Return the outputs that the graph must give for a view, by name."""
    match policy.at(view):
        case PointMass() as point:
            return {"action": point.actions}
        case Gaussian() as gaussian:
            return {"mean": gaussian.mean, "std": np.exp(gaussian.log_std)}
        case Factored() as factored:
            return {"probs": np.hstack([part.probs for part in factored.parts])}
        case other:
            return {"probs": _trees.map(np.exp, other.table())}


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, and turn off torch's checks of values, which it cannot trace."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    checks = Distribution._validate_args  # noqa: SLF001 (torch has only a setter)
    Distribution.set_default_validate_args(False)
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
        Distribution.set_default_validate_args(checks)
