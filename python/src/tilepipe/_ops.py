"""The ops as users call them. Tensors go to PyTorch's operators, and arrays straight to `_launch`.

All of it is traced by `torch.compile`.
"""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from . import _launch
from ._arrays import NumpyArrays
from ._errors import InvalidArgumentError
from ._library import SCALED_FORMATS, position_of, split_format
from ._options import GemmOptions
from ._types import A, Format, Groups, Level, Quantized, Sparse

_HAS_TORCH = find_spec("torch") is not None
_NUMPY = NumpyArrays()

if TYPE_CHECKING:
    from typing_extensions import Unpack

if TYPE_CHECKING or _HAS_TORCH:
    import torch

    from ._gradients import origin_of, refuse_tangents, tied
    from ._operators import TorchArrays


def _is_tensor(x: object) -> bool:
    if _HAS_TORCH and isinstance(x, torch.Tensor):
        return True
    if isinstance(x, np.ndarray):
        return False
    raise TypeError(f"an operand is a {type(x).__name__}; it must be a tensor or a NumPy array")


def _run(name: str, like: object, *arguments: Any, **keywords: Any) -> Any:
    if _is_tensor(like):
        refuse_tangents(name, *arguments, *keywords.values())
        return getattr(torch.ops.tilepipe, name)(*arguments, **keywords)
    return getattr(_launch, name)(_NUMPY, *arguments, **keywords)


def _type_name(like: Any, dtype: object) -> str:
    """The name of `dtype`, or without one, of the type of `like`."""
    arrays = TorchArrays() if _is_tensor(like) else _NUMPY
    return arrays.name_of(like.dtype if dtype is None else dtype)


def _flatten(operand: object) -> tuple[list[Any], str, int]:
    """Its parts, its format and its K."""
    if isinstance(operand, Sparse):
        return [operand.values, operand.meta], "sparse", 0
    if not isinstance(operand, Quantized):
        return [operand], "plain", 0
    position_of("format", split_format(operand.format)[0], SCALED_FORMATS)
    if operand.k < 0:
        raise InvalidArgumentError(f"k is {operand.k}; it must not be negative")
    parts = [operand.values, operand.scales]
    integers = operand.format.startswith("int")
    for name, part, allowed in (
        ("tensor_scale", operand.tensor_scale, not integers),
        ("zero_points", operand.zero_points, integers),
    ):
        if part is not None and not allowed:
            raise InvalidArgumentError(f"{name} is set, but {operand.format} has none")
        if part is not None:
            parts.append(part)
    return parts, operand.format, operand.k


def _with_origins(result: Any, *operands: object) -> Any:
    for operand in operands:
        if isinstance(operand, Quantized) and operand._origin is not None and _is_tensor(result):
            result = tied(result, operand._origin)
    return result


_GEMM_OPTIONS = frozenset(GemmOptions.__annotations__)


def _multiply(
    a: object,
    b: object,
    groups: Groups[Any] | None,
    dtype: object,
    to_fp8: bool,
    given: GemmOptions,
) -> Any:
    for name in given:
        if name not in _GEMM_OPTIONS:
            raise TypeError(f"a product has no option '{name}'; see tilepipe.GemmOptions")
    (a_parts, a_format, a_k), (b_parts, b_format, b_k) = _flatten(a), _flatten(b)
    like = a_parts[0]
    if _is_tensor(like) != _is_tensor(b_parts[0]):
        raise TypeError("a and b must both be tensors, or both NumPy arrays")
    options: dict[str, object] = {**given, "requantize": to_fp8}
    if dtype is not None:
        options["dtype"] = _type_name(like, dtype)
    if groups is not None:
        options["counts"] = groups.counts
        options["group_layout"] = groups.layout
        options["group_alignment"] = groups.alignment
        options["expected_count"] = groups.expected_count
        options["zero_padding"] = groups.zero_padding
    return _run("gemm", like, a_parts, b_parts, a_format, b_format, a_k, b_k, **options)


def gemm(
    a: A | Quantized[A] | Sparse[A],
    b: A | Quantized[A] | Sparse[A],
    *,
    groups: Groups[A] | None = None,
    dtype: object = None,
    **options: Unpack[GemmOptions],
) -> A:
    """a [M, K] times the transpose of b [N, K], as a linear layer stores its weight.

    Without `groups`, a third dimension is a batch, and an operand that lacks it is shared. The
    result is by default f16 or f32 if `a` is, int32 for integers, and otherwise bf16. Operands of
    f32 are multiplied as tf32. `GemmOptions` lists the other keywords.
    """
    return cast(A, _with_origins(_multiply(a, b, groups, dtype, False, options)[0], a, b))


def gemm_to_fp8(
    a: A | Quantized[A],
    b: A | Quantized[A],
    *,
    groups: Groups[A] | None = None,
    **options: Unpack[GemmOptions],
) -> Quantized[A]:
    """`gemm`, with its result quantised to fp8-1x128 by the same kernel."""
    values, scales = _multiply(a, b, groups, None, True, options)
    return Quantized("fp8-1x128", values, scales)


def quantize(
    x: A,
    format: Format,
    *,
    interleave_scales: bool = True,
    round_scales_up: bool = False,
    tensor_scale: A | None = None,
) -> Quantized[A]:
    """`x` is bf16, f16 or f32, [N, K] or [E, N, K]. In FP8, activations are 1x128.

    Microscaled scales are interleaved as the kernels like them, or else row-major as checkpoints
    have them. `round_scales_up` keeps elements from clamping, and makes float scales powers of two.
    `tensor_scale` is a calibrated one for "nvfp4", "fp8-tensor" or "int8-tensor", f32 [1]; without
    it, one is computed.
    """
    position_of("format", split_format(format)[0], SCALED_FORMATS)
    parts = _run("quantize", x, x, format, interleave_scales, round_scales_up, tensor_scale)
    if len(parts) > 2:
        tensor_scale = parts[2]
    elif format.endswith("-tensor"):
        tensor_scale = None  # It is the scale itself.
    origin = origin_of(cast(Any, x), parts) if _is_tensor(x) else None
    return Quantized(format, parts[0], parts[1], tensor_scale, x.shape[-1], _origin=origin)


def dequantize(x: Quantized[A], dtype: object = "float32") -> A:
    """Each value times its scales, as bf16, f16 or f32."""
    if not isinstance(x, Quantized):
        raise TypeError(f"x is a {type(x).__name__}; it must be a tilepipe.Quantized")
    parts, format, k = _flatten(x)
    result = _run("dequantize", x.values, parts, format, _type_name(x.values, dtype), k)
    return cast(A, _with_origins(result, x))


def prune(x: A) -> A:
    """Keeps the 2 largest magnitudes of each 4 along a row, or for f32, 1 of each 2."""
    return cast(A, _run("prune", x, x))


def compress(x: A) -> Sparse[A]:
    """Refuses a matrix that is not 2:4. It waits for that verdict, except in a graph's capture."""
    values, meta = _run("quantize", x, x, "sparse")
    return Sparse(values, meta)


def decompress(x: Sparse[A]) -> A:
    """Refuses illegal metadata, and waits as `compress` does."""
    if not isinstance(x, Sparse):
        raise TypeError(f"x is a {type(x).__name__}; it must be a tilepipe.Sparse")
    parts, format, _ = _flatten(x)
    return cast(A, _run("dequantize", x.values, parts, format, _type_name(x.values, None)))


def scatter_add(
    out: A, index: A, source: A, *, alpha: float = 1.0, deterministic: Level = "off"
) -> None:
    """out[index[i]] += alpha * source[i], like `index_add_` along the first dimension.

    The simulator refuses an index outside `out`. A GPU skips it, and `check_faults` reports it.
    The gradients are those of `index_add_`.
    """
    if not _is_tensor(out) and not cast(Any, out).flags.writeable:
        raise InvalidArgumentError("out is read-only; it must be writeable")
    _run("scatter_add", out, out, index, source, alpha, deterministic)


def column_sum(x: A, *, dtype: object = None, deterministic: Level = "off") -> A:
    """The sum of a matrix's rows, taken in f32."""
    return cast(A, _run("column_sum", x, x, _type_name(x, dtype), deterministic))
