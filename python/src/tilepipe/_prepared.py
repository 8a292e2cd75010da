"""`prepare`: a weight in the form that its device multiplies fastest."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from typing import Any

import numpy as np

from . import _launch
from . import _library as capi
from ._arrays import borrowed, type_of_part
from ._binding import fail, op
from ._dispatch import Prepared, arrays_of, flatten, is_tensor
from ._types import A, Quantized, Sparse


def _copy_beside(like: Any, part: capi.DLTensor) -> Any:
    """Out of the library's memory, to the device of `like`, with the same strides."""
    dtype = type_of_part(part)
    shape, strides = part.shape[: part.ndim], part.strides[: part.ndim]
    if 0 in shape:
        return arrays_of(like).empty(like, shape, dtype)
    memory = borrowed(part, dtype, is_tensor(like))
    if is_tensor(like):
        return memory.to(like.device, copy=True).as_strided(shape, strides)
    return np.ndarray(
        shape, dtype, memory.copy().view("u1"), 0, [step * memory.itemsize for step in strides]
    )


def prepare(weight: Quantized[A] | Sparse[A]) -> Quantized[A] | Sparse[A] | Prepared[A]:
    """For a weight that will be multiplied often, on its device. It waits for that device.

    INT4, 2:4 and on Hopper FP4 are reordered into a `Prepared`. Any other weight gets the strides
    and the layout of scales that the fastest kernels need.
    """
    if not isinstance(weight, Quantized | Sparse):
        raise TypeError(
            f"weight is a {type(weight).__name__}; it must be a tilepipe.Quantized or Sparse"
        )
    parts, format, k = flatten(weight)
    like = parts[0]
    if getattr(like, "is_meta", False) or format.startswith(("fp8", "int8")):
        return weight.to(weight.device)
    arrays = arrays_of(like)
    device, stream = arrays.device_and_stream(like)
    result = ctypes.POINTER(capi.Weight)()
    stored = _launch.operand(arrays, parts, format, k)
    if code := op("prepare")(device.address, stream, *stored, ctypes.addressof(result)):
        fail(code)
    try:
        found = result[0].operand[0]
        listed = found.values, found.scales, found.tensor_scale, found.zero_points
        parts = [_copy_beside(like, part[0]) for part in listed if part]
        packed = bool(found.packed)
    finally:
        capi.library.tilepipe_weight_free(result)
    if packed:
        return Prepared(weight.to("cpu"), weight.shape, parts, _launch.PACKED + format)
    assert isinstance(weight, Quantized)
    return replace(weight, values=parts[0], scales=parts[1])
