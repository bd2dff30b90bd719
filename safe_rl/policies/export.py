"""Export to ONNX, which `Policy.export` calls. Importing this module does not import torch."""

from pathlib import Path

from safe_rl._cells import Rows
from safe_rl._types import PathLike
from safe_rl.policies.base import Policy, only_rules_export


def export_onnx(policy: Policy, path: PathLike) -> None:
    """Write `policy` as an ONNX model, once onnxruntime has reproduced its outputs from it."""
    form = {".sql": "SQL", ".json": "JSON"}.get(Path(path).suffix.lower())
    if form or policy.observation_space == Rows():
        raise ValueError(only_rules_export(policy, form or "ONNX, since it reads raw rows"))
    from safe_rl.policies import onnx

    onnx.export(policy, path)
