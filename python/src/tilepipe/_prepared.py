"""`prepare`: a weight in the form that its device multiplies fastest."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from typing import Any

import numpy as np

from . import _launch
from . import _library as capi
from ._binding import fail, op
from ._dispatch import Prepared, arrays_of, flatten, is_tensor
from ._types import A, Quantized, Sparse


def _copy_beside(like: Any, part: capi.DLTensor) -> Any:
    """Out of the library's memory, to the device of `like`, with the same strides."""
    dtype, width = capi.TYPE_NAMES[part.code, part.bits], part.bits // 8
    if dtype == "float8_e8m0fnu":
        dtype = "uint8"
    shape, strides = part.shape[: part.ndim], part.strides[: part.ndim]
    arrays = arrays_of(like)
    if 0 in shape:
        return arrays.empty(like, shape, dtype)
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = np.frombuffer((ctypes.c_uint8 * (length * width)).from_address(part.data), np.uint8)
    if not is_tensor(like):
        return np.ndarray(shape, dtype, memory.copy(), 0, [stride * width for stride in strides])
    import torch

    moved = torch.from_numpy(memory).to(like.device, copy=True)
    return moved.view(getattr(torch, dtype)).as_strided(shape, strides)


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
