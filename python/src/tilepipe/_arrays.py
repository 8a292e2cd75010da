"""What the ops need of an array library, and NumPy's side of that."""

from collections.abc import Sequence
from typing import Any, Protocol

import ml_dtypes  # noqa: F401  # Gives NumPy bfloat16 and the FP8 types.
import numpy as np

from ._devices import Device, simulator
from ._errors import InvalidArgumentError
from ._library import DL_CPU, DLTensor, dl_tensor

Array = Any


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
