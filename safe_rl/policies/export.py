"""Export to ONNX, which `Policy.export` calls. Importing this module does not import torch."""

from safe_rl._types import PathLike
from safe_rl.policies.base import Policy


def export_onnx(policy: Policy, path: PathLike) -> None:
    """Write `policy` as an ONNX model, once onnxruntime has reproduced its outputs from it."""
    from safe_rl.policies import onnx

    onnx.export(policy, path)
