"""What the ops need of an array library, and NumPy's side of that."""

import ctypes
from collections.abc import Sequence
from typing import Any, Protocol

import ml_dtypes  # noqa: F401  # Gives NumPy bfloat16 and the FP8 types.
import numpy as np

from ._devices import Device, simulator
from ._errors import InvalidArgumentError
from ._library import DL_CPU, TYPE_NAMES, DLTensor, dl_tensor

Array = Any


def type_of_part(part: DLTensor) -> str:
    """Of a part of a `Quantized`, which holds powers of two as bytes, as checkpoints do."""
    name = TYPE_NAMES[part.code, part.bits]
    return "uint8" if name == "float8_e8m0fnu" else name


def borrowed(part: DLTensor, dtype: str, as_tensor: bool) -> Array:
    """The library's memory itself, from the first element of `part` to its last, as a vector."""
    shape, strides = part.shape[: part.ndim], part.strides[: part.ndim]
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    width = part.bits // 8
    memory: Any = (ctypes.c_uint8 * (0 if 0 in shape else (last + 1) * width)).from_address(
        part.data or 0
    )
    words: Any = np.frombuffer(memory, f"i{width}")
    if not as_tensor:
        return words.view(dtype)
    import torch

    return torch.from_numpy(words).view(getattr(torch, dtype))


class Arrays(Protocol):
    """Types go by their names, which are the same in PyTorch and NumPy."""

    # False while PyTorch traces, when tensors have only shapes.
    has_data: bool

    def name_of(self, dtype: Any) -> str: ...

    def empty(
        self, like: Array, shape: Sequence[int], dtype: str, strides: Sequence[int] | None = None
    ) -> Array: ...

    def workspace(self, like: Array, size: int) -> Array | None:
        """The simulator has its own, so that on the CPU it holds nothing."""

    def describe(self, array: Array) -> DLTensor: ...

    def lend(self, array: Array | None) -> Any:
        """As the binding takes it."""

    def device_and_stream(self, array: Array) -> tuple[Device, int | None]: ...

    def wants_determinism(self) -> bool: ...


class NumpyArrays:
    has_data = True

    def name_of(self, dtype: Any) -> str:
        return str(np.dtype(dtype).name)

    def empty(
        self, like: Array, shape: Sequence[int], dtype: str, strides: Sequence[int] | None = None
    ) -> Array:
        if strides is None or 0 in shape:
            return np.empty(shape, dtype)
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory = np.empty(last + 1, dtype)
        return np.ndarray(shape, dtype, memory, 0, [stride * memory.itemsize for stride in strides])

    def workspace(self, like: Array, size: int) -> None:
        return None

    def lend(self, array: Array | None) -> DLTensor | None:
        # NumPy's own DLPack has none of ml_dtypes' types.
        return None if array is None else self.describe(array)

    def describe(self, array: Array) -> DLTensor:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"a call with NumPy arrays cannot also take a {type(array).__name__}")
        if not array.dtype.isnative or any(step % array.itemsize for step in array.strides):
            raise InvalidArgumentError(
                f"an array is {array.dtype.str} with strides of {list(array.strides)} bytes; it "
                "must be in the machine's byte order, with strides of whole elements"
            )
        strides = [step // array.itemsize for step in array.strides]
        return dl_tensor(array.ctypes.data, (DL_CPU, 0), array.dtype.name, array.shape, strides)

    def device_and_stream(self, array: Array) -> tuple[Device, int | None]:
        return simulator(), None

    def wants_determinism(self) -> bool:
        return False
