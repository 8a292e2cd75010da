"""A frozen operand as plain numbers, for the gradient of the other one."""

import torch
from torch import Tensor

from ._launch import PACKED
from ._library import name_of


def dense(parts: list[Tensor], format: str, k: int, dtype: torch.dtype) -> Tensor:
    ops = torch.ops.tilepipe
    values = parts[0]
    if format == "sparse":
        values = ops.dequantize(parts, format, name_of(values.dtype))
    elif format.startswith(PACKED):
        # Only the product's kernel reads prepared weights.
        kind = torch.float16 if dtype == torch.float16 and "int4" in format else torch.bfloat16
        identity = torch.eye(k, dtype=kind, device=values.device)
        tokens = identity.to(values.dtype) if format.endswith("sparse") else identity
        values = ops.gemm([tokens], parts, b_format=format, b_k=k, dtype=name_of(dtype))[0].mT
    elif format != "plain":
        values = ops.dequantize(parts, format, name_of(dtype), k)
    return values.to(dtype)
