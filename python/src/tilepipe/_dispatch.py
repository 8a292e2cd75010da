"""From the users' operands to flat arguments, and on to PyTorch's operators or to `_launch`.

All of it is traced by `torch.compile`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from . import _launch
from ._arrays import Arrays, NumpyArrays
from ._errors import InvalidArgumentError
from ._library import SCALED_FORMATS, position_of, split_format
from ._types import A, Quantized, Sparse

_HAS_TORCH = find_spec("torch") is not None
NUMPY = NumpyArrays()
# The command's names for types.
_SHORT_TYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}

if TYPE_CHECKING or _HAS_TORCH:
    import torch

    from ._gradients import refuse_tangents, tied
    from ._operators import TORCH, are_plain, is_observed


@dataclass(frozen=True, eq=False)
class Prepared(Generic[A]):
    """A weight that `prepare` has reordered for one device. Products take it as b.

    The order cannot be undone and may change in any release, so `stored` keeps the weight as it
    was, on the CPU. Save that.
    """

    stored: Quantized[A] | Sparse[A]
    shape: tuple[int, ...]
    _parts: list[A]
    _format: str

    @property
    def device(self) -> Any:
        return getattr(self._parts[0], "device", "cpu")

    def __reduce__(self) -> Any:
        raise TypeError("a tilepipe.Prepared cannot be saved or copied; use its `stored`")


def is_tensor(x: object) -> bool:
    if _HAS_TORCH and isinstance(x, torch.Tensor):
        return True
    if isinstance(x, np.ndarray):
        return False
    raise TypeError(f"an operand is a {type(x).__name__}; it must be a tensor or a NumPy array")


def arrays_of(like: object) -> Arrays:
    return TORCH if is_tensor(like) else NUMPY


def run(name: str, like: object, *arguments: Any, **keywords: Any) -> Any:
    if not is_tensor(like):
        return getattr(_launch, name)(NUMPY, *arguments, **keywords)
    values = [x for given in arguments for x in (given if type(given) is list else (given,))]
    values += keywords.values()
    if not is_observed() and are_plain(values, torch.is_grad_enabled()):
        return getattr(_launch, name)(TORCH, *arguments, **keywords)
    refuse_tangents(name, *values)
    return getattr(torch.ops.tilepipe, name)(*arguments, **keywords)


def check_writeable(out: Any) -> None:
    if not is_tensor(out) and not out.flags.writeable:
        raise InvalidArgumentError("out is read-only; it must be writeable")


def type_name(like: Any, dtype: object) -> str:
    """The name of `dtype`, or without one, of the type of `like`."""
    if isinstance(dtype, str):
        dtype = _SHORT_TYPES.get(dtype, dtype)
    return arrays_of(like).name_of(like.dtype if dtype is None else dtype)


def with_underscores(name: Any) -> Any:
    """The command has hyphens in their place."""
    return name.replace("-", "_") if isinstance(name, str) else name


def flatten(operand: object) -> tuple[list[Any], str, int]:
    """Its parts, its format and its K."""
    if not isinstance(operand, Quantized):
        if isinstance(operand, Prepared):
            return operand._parts, operand._format, operand.shape[-1]
        if isinstance(operand, Sparse):
            return [operand.values, operand.meta], "sparse", 0
        return [operand], "plain", 0
    format, k = operand.format, operand.k
    if format not in SCALED_FORMATS:
        position_of("format", split_format(format)[0], SCALED_FORMATS)
    if k < 0:
        raise InvalidArgumentError(f"k is {k}; it must not be negative")
    parts = [operand.values, operand.scales]
    if operand.tensor_scale is not None:
        if format.startswith("int"):
            raise InvalidArgumentError(f"tensor_scale is set, but {format} has none")
        parts.append(operand.tensor_scale)
    if operand.zero_points is not None:
        if not format.startswith("int"):
            raise InvalidArgumentError(f"zero_points is set, but {format} has none")
        parts.append(operand.zero_points)
    return parts, format, k


def with_origins(result: Any, *operands: object) -> Any:
    for operand in operands:
        if isinstance(operand, Quantized) and operand._origin is not None and is_tensor(result):
            result = tied(result, operand._origin)
    return result


def broadcast(x: Any, shape: Sequence[int]) -> Any:
    if list(x.shape) == list(shape):
        return x
    return x.expand(shape) if is_tensor(x) else np.broadcast_to(x, shape)


def folded(x: Any, leading: Sequence[int], kept: int = 2) -> Any:
    """With one dimension in the place of `leading`, before its last `kept`.

    The library's batches have one. An `x` that they all share keeps none.
    """
    if x is None or x.ndim <= kept:
        return x
    last = x.shape[-kept:]
    if all(size == 1 for size in x.shape[:-kept]) and math.prod(leading) != 1:
        return x.reshape(last)
    return broadcast(x, [*leading, *last]).reshape([math.prod(leading), *last])


def unfolded(x: Any, leading: Sequence[int]) -> Any:
    """With `leading` in the place of its first dimension."""
    return x.reshape([*leading, *x.shape[1:]])
