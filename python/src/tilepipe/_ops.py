"""Conversions and sums, as users call them. All of it is traced by `torch.compile`."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, cast

from . import _launch
from ._dispatch import (
    NUMPY,
    check_writeable,
    flatten,
    folded,
    is_tensor,
    run,
    type_name,
    unfolded,
    with_origins,
)
from ._library import SCALED_FORMATS, format_named, position_of, split_format
from ._types import A, Format, Level, Quantized, Sparse

if TYPE_CHECKING or find_spec("torch") is not None:
    import torch

    from ._gradients import origin_of, refuse_tangents


def quantize(
    x: A,
    format: Format,
    *,
    block: Literal["128x128", "1x128"] | None = None,
    interleave_scales: bool = True,
    round_scales_up: bool = False,
    tensor_scale: A | None = None,
) -> Quantized[A]:
    """`x` is bf16, f16 or f32, [N, K] with any leading dimensions.

    The `block` of "fp8-block" is "128x128" for weights, the default, or "1x128" for activations.

    Microscaled scales are interleaved as the kernels like them, or else row-major as checkpoints
    have them. `round_scales_up` keeps elements from clamping, and makes float scales powers of two.
    `tensor_scale` is a calibrated one for "nvfp4", "fp8-tensor" or "int8-tensor", f32 [1]; without
    it, one is computed.
    """
    if block is not None:
        position_of("block", block, ("128x128", "1x128"))
        position_of("with a block, format", format, ("fp8-block",))
    format = format_named(format, block or "128x128")
    position_of("format", split_format(format)[0], SCALED_FORMATS)
    is_tensor(x)
    leading = x.shape[:-2]
    batch = folded(x, leading) if x.ndim > 3 else x
    parts = run("quantize", x, batch, format, interleave_scales, round_scales_up, tensor_scale)
    if x.ndim > 3:
        parts = [unfolded(part, leading) for part in parts[:2]] + parts[2:]
    ties_rows = tensor_scale is None and (len(parts) > 2 or format.endswith("-tensor"))
    if len(parts) > 2:
        tensor_scale = parts[2]
    elif format.endswith("-tensor"):
        tensor_scale = None  # It is the scale itself.
    origin = origin_of(cast(Any, x), parts) if is_tensor(x) else None
    return Quantized(
        format, parts[0], parts[1], tensor_scale, x.shape[-1], _origin=origin, _ties_rows=ties_rows
    )


def dequantize(x: Quantized[A], dtype: object = "float32") -> A:
    """Each value times its scales, as bf16, f16 or f32."""
    if not isinstance(x, Quantized):
        raise TypeError(f"x is a {type(x).__name__}; it must be a tilepipe.Quantized")
    parts, format, k = flatten(x)
    is_tensor(x.values)
    leading = x.values.shape[:-2]
    if len(leading) > 1:
        parts = [folded(part, leading) for part in parts]
    result = run("dequantize", x.values, parts, format, type_name(x.values, dtype), k)
    if len(leading) > 1:
        result = unfolded(result, leading)
    return cast(A, with_origins(result, x))


def prune(x: A) -> A:
    """Keeps the 2 largest magnitudes of each 4 along a row, or for f32, 1 of each 2."""
    return cast(A, run("prune", x, x))


def compress(x: A) -> Sparse[A]:
    """Refuses a matrix that is not 2:4. It waits for that verdict, except in a graph's capture."""
    values, meta = run("quantize", x, x, "sparse")
    return Sparse(values, meta)


def decompress(x: Sparse[A]) -> A:
    """Refuses illegal metadata, and waits as `compress` does."""
    if not isinstance(x, Sparse):
        raise TypeError(f"x is a {type(x).__name__}; it must be a tilepipe.Sparse")
    parts, format, _ = flatten(x)
    return cast(A, run("dequantize", x.values, parts, format, type_name(x.values, None)))


def scatter_add(
    out: A, index: A, source: A, *, alpha: float = 1.0, deterministic: Level = "off"
) -> None:
    """out[index[i]] += alpha * source[i], like `index_add_` along the first dimension.

    The simulator refuses an index outside `out`. A GPU skips it, and `check_faults` reports it.
    The gradients are those of `index_add_`.
    """
    if is_tensor(out):
        refuse_tangents("scatter_add", out, source)
        torch.ops.tilepipe.scatter_add(out, index, source, alpha, deterministic)
    else:
        check_writeable(out)
        _launch.scatter_add(NUMPY, out, index, source, alpha, deterministic)


def column_sum(x: A, *, dtype: object = None, deterministic: Level = "off") -> A:
    """The sum of a matrix's rows, taken in f32."""
    return cast(A, run("column_sum", x, x, type_name(x, dtype), deterministic))
