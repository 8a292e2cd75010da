"""`linear`: a layer with a frozen weight, as a function."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _launch
from ._dispatch import Prepared, flatten, run, with_origins
from ._errors import InvalidArgumentError
from ._library import FORMATS, format_named, position_of
from ._linear_gradients import eager_linear
from ._operators import TORCH, are_plain, is_observed
from ._storage import split
from ._types import Quantized, Sparse

Weight = Tensor | Quantized[Tensor] | Sparse[Tensor] | Prepared[Tensor]

_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
_TOKENS = (*_TYPES, *(name for name in FORMATS if name not in ("plain", "sparse", "fp8-128x128")))


def _usual_type(x: Tensor, values: Tensor, format: str) -> torch.dtype:
    """That in which tokens are multiplied by such weights, unless they are quantised."""
    if format.endswith(("plain", "sparse")):
        return values.dtype if values.itemsize > 1 else x.dtype
    return (
        x.dtype
        if x.dtype == torch.float16 and "fp4" not in format and format != "mxfp8"
        else torch.bfloat16
    )


def _check_depth(x: Tensor, weight: Weight) -> None:
    if x.ndim == 0 or x.shape[-1] != split(weight.shape)[2]:
        raise InvalidArgumentError(
            f"x has the shape {list(x.shape)}; its last size must be {split(weight.shape)[2]}"
        )


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    tokens: str | None = None,
    input_scale: Tensor | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    power_of_two_scales: bool = False,
) -> Tensor:
    """x [..., K] times the transpose of a frozen weight [N, K], plus the bias, in one cheap call.

    x is bf16, f16 or f32, and the result has its type, or autocast's. `tokens` is the format that
    x is multiplied in: by default "fp8-block" for such weights, and otherwise 16 bits.
    `input_scale` is a calibrated f32 scale for "nvfp4", "fp8-tensor" or "int8-tensor" tokens.

    x and the bias get their gradients. The other keywords are as in `GemmOptions`.
    """
    parts, format, k = flatten(weight)
    if not isinstance(x, Tensor) or not isinstance(parts[0], Tensor):
        raise TypeError("x and weight must be PyTorch's tensors; for NumPy's arrays, use gemm")
    if x.ndim == 0:
        _check_depth(x, weight)
    if not x.is_floating_point():
        raise InvalidArgumentError(f"x is {x.dtype}; it must be bf16, f16 or f32")
    dtype = x.dtype
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and not x.is_meta:
        dtype = torch.get_autocast_dtype(kind)

    if tokens is None:
        tokens = "fp8-1x128" if format in ("fp8-128x128", "fp8-1x128") else "plain"
        wanted = _usual_type(x, parts[0], format) if tokens == "plain" else x.dtype
    else:
        tokens = format_named(tokens, "1x128")
        position_of("tokens", tokens, _TOKENS)
        tokens, wanted = ("plain", _TYPES[tokens]) if tokens in _TYPES else (tokens, x.dtype)
    if wanted != x.dtype:
        x = x.to(wanted)
    if not x.is_contiguous() and x.ndim > 2:
        x = x.flatten(0, -2).view(x.shape)

    arguments = (TORCH, x, parts, format, k, bias, TORCH.name_of(dtype), tokens, input_scale,
                 batch_invariant, constant_weights, power_of_two_scales)  # fmt: skip
    y: Tensor
    grad = torch.is_grad_enabled()
    frozen = parts if input_scale is None else (*parts, input_scale)
    if is_observed() or not (are_plain((x, bias), False) and are_plain(frozen, grad)):
        _check_depth(x, weight)  # On the meta device, the library would not.
        y = run("linear", x, *arguments[1:])
    elif grad and (x.requires_grad or (bias is not None and bias.requires_grad)):
        y = eager_linear(x, bias, arguments)
    else:
        y = _launch.linear(*arguments)
    return with_origins(y, weight) if grad else y
