"""Any PTX text as a kernel."""

import ctypes
import operator
import struct
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np

from . import _library as capi
from ._arrays import Array
from ._devices import gpu, simulator
from ._errors import Error, InvalidArgumentError
from ._library import library
from ._reports import Report, parse_reports

Dim3 = int | Sequence[int]

_POINTER_BYTES = 8
_MAP_BYTES = 128
_MAP_ALIGNMENT = 64
_MAX_MAP_RANK = 5


@dataclass(frozen=True, eq=False)
class TensorMap:
    """An argument for TMA, which moves `tensor` a `box` at a time. Lists are outermost first.

    `shape` and `strides`, in elements, are the tensor's own unless given. `swizzle_bytes` is 0, 32,
    64 or 128. With `spread_nibbles`, the last of `shape` and of `box` count the fp4 in its bytes.
    """

    tensor: Array
    box: Sequence[int]
    _: KW_ONLY
    swizzle_bytes: int = 0
    shape: Sequence[int] | None = None
    strides: Sequence[int] | None = None
    fill_nan: bool = False
    round_to_tf32: bool = False
    spread_nibbles: bool = False


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def _integers(name: str, given: Any, most: int) -> list[int]:
    try:
        numbers = [operator.index(n) for n in (given if np.iterable(given) else [given])]
    except TypeError:
        numbers = []
    if not 1 <= len(numbers) <= most or any(not 0 <= n < 2**63 for n in numbers):
        raise InvalidArgumentError(
            f"{name} is {given!r}; it must be 1 to {most} integers from 0 to below 2^63"
        )
    return numbers


def extent(name: str, given: Dim3) -> list[int]:
    numbers = [*_integers(name, given, 3), 1, 1][:3]
    if name != "grid" and 0 in numbers:
        raise InvalidArgumentError(f"{name} is {given!r}; each size must be at least 1")
    return numbers


def _describe(name: str, tensor: Array) -> capi.DLTensor:
    """A kernel sees only bytes, so a type that no op takes goes as integers of its size."""
    shape, width = list(tensor.shape), tensor.itemsize
    if isinstance(tensor, np.ndarray):
        if not tensor.dtype.isnative or tensor.dtype.hasobject:
            raise InvalidArgumentError(
                f"{name} is {tensor.dtype.str}; it must hold numbers in the machine's byte order"
            )
        data, place, steps = tensor.ctypes.data, (capi.DL_CPU, 0), list(tensor.strides)
    elif tensor.is_cuda or tensor.is_cpu:
        place = (capi.DL_CUDA, tensor.get_device()) if tensor.is_cuda else (capi.DL_CPU, 0)
        data, steps = tensor.data_ptr(), [step * width for step in tensor.stride()]
    else:
        raise InvalidArgumentError(f"{name} is on {tensor.device}; it must be on cuda or cpu")
    if width not in (1, 2, 4, 8) or any(step % width for step in steps):
        return capi.dl_tensor(data, place, "uint8", [*shape, width], [*steps, 1])
    dtype = capi.name_of(tensor.dtype)
    known = dtype if dtype in capi.DL_TYPES else f"uint{8 * width}"
    return capi.dl_tensor(data, place, known, shape, [step // width for step in steps])


def _tensor_map(name: str, given: TensorMap, tensor: capi.DLTensor) -> capi.TensorMap:
    lists = {
        "shape": tensor.shape[: tensor.ndim] if given.shape is None else given.shape,
        "strides": tensor.strides[: tensor.ndim] if given.strides is None else given.strides,
        "box": given.box,
    }
    numbers = {key: _integers(f"{name}'s {key}", lists[key], _MAX_MAP_RANK) for key in lists}
    if len({len(each) for each in numbers.values()}) > 1:
        raise InvalidArgumentError(f"{name} has {numbers}; they must have the same length")
    return capi.TensorMap(
        **{key: tuple(each) for key, each in numbers.items()},
        rank=len(numbers["box"]),
        swizzle_bytes=given.swizzle_bytes,
        fill_nan=bool(given.fill_nan),
        round_to_tf32=bool(given.round_to_tf32),
        spread_nibbles=bool(given.spread_nibbles),
    )


def _of_bytes(data: bytes) -> capi.PtxArgument:
    kept = ctypes.cast(ctypes.create_string_buffer(data), ctypes.POINTER(ctypes.c_char))
    return capi.PtxArgument(bytes=kept, byte_count=len(data))


def _member(name: str, value: Any) -> tuple[capi.PtxArgument, int, int]:
    """A value that has a size of its own, with that size and its alignment."""
    tensor = value.tensor if isinstance(value, TensorMap) else value
    if is_tensor(tensor):
        described = _describe(name, tensor)
        read_only = isinstance(tensor, np.ndarray) and not tensor.flags.writeable
        part = capi.PtxArgument(tensor=ctypes.pointer(described), read_only=read_only)
        if tensor is value:
            return part, _POINTER_BYTES, _POINTER_BYTES
        part.map = ctypes.pointer(_tensor_map(name, value, described))
        return part, _MAP_BYTES, _MAP_ALIGNMENT
    if value is None:
        data, alignment = bytes(_POINTER_BYTES), _POINTER_BYTES
    elif isinstance(value, np.generic):
        data, alignment = value.tobytes(), value.dtype.alignment
    elif isinstance(value, ctypes.Structure | ctypes.Union | ctypes.Array | ctypes._SimpleCData):
        data, alignment = bytes(value), ctypes.alignment(value)
    elif isinstance(value, bytes | bytearray):
        data, alignment = bytes(value), 1
    else:
        raise InvalidArgumentError(
            f"{name} has a {type(tensor).__name__}; it must be a tensor, a TensorMap of one, None, "
            "bytes, a NumPy or ctypes value, or outside a tuple an int or a float"
        )
    return _of_bytes(data), len(data), alignment


def _struct(name: str, members: tuple[Any, ...], size: int) -> Iterator[capi.PtxArgument]:
    end, widest = 0, 1
    for member in members:
        part, length, alignment = _member(name, member)
        if padding := -end % alignment:
            yield _of_bytes(bytes(padding))
        yield part
        end, widest = end + padding + length, max(widest, alignment)
    # A struct may be aligned beyond its members, as one with a tensor map can be to 128.
    if end < size < end + (2 * widest if widest == _MAP_ALIGNMENT else widest):
        yield _of_bytes(bytes(size - end))


def _parts(name: str, value: Any, size: int) -> list[capi.PtxArgument]:
    if isinstance(value, tuple) and value:
        parts = list(_struct(name, value, size))
        for part in parts[1:]:
            part.joins_previous = True
        return parts
    if isinstance(value, int):
        least, most = -(1 << 8 * size) // 2, (1 << 8 * size) - 1
        if size > 16 or not least <= value <= most:
            rule = "be a struct" if size > 16 else f"be from {least} to {most}"
            raise InvalidArgumentError(f"{name} is {value}; for its {size} bytes it must {rule}")
        value = (value & most).to_bytes(size, "little")
    elif isinstance(value, float) and not isinstance(value, np.generic):
        if size not in (4, 8):
            raise InvalidArgumentError(
                f"{name} is the float {value}; for its {size} bytes it must have a NumPy type"
            )
        value = ctypes.c_float(value) if size == 4 else struct.pack("d", value)
    return [_member(name, value)[0]]


def _c_string(name: str, text: object) -> bytes:
    if not isinstance(text, str | bytes):
        raise InvalidArgumentError(f"{name} is a {type(text).__name__}; it must be a str or bytes")
    data = (text.encode(errors="replace") if isinstance(text, str) else text).rstrip(b"\0")
    if (zero := data.find(0)) >= 0:
        line = 1 + data.count(b"\n", 0, zero)
        raise InvalidArgumentError(f"{name} has a zero byte on line {line}; it must have none")
    return data


class PtxKernel:
    """The kernel `entry` of PTX text, on the `ptx:` simulator in use or on the GPU `ordinal`.

    It stays on that device. `param_bytes` has the size of each of its params.
    """

    def __init__(self, text: str | bytes, entry: str, *, ordinal: int | None = None) -> None:
        self._device = simulator() if ordinal is None else gpu(ordinal)
        self._ordinal = ordinal
        self._as_parameter_ = handle = ctypes.c_void_p()
        library.tilepipe_ptx_load(
            self._device, _c_string("text", text), _c_string("entry", entry), handle
        )
        # At exit the driver may already have shut down.
        closing: Any = weakref.finalize(self, library.tilepipe_ptx_close, handle)
        closing.atexit = False
        sizes = (library.tilepipe_ptx_param_bytes(handle, index) for index in count())
        self.name = entry
        self.param_bytes: tuple[int, ...] = tuple(takewhile(lambda size: size >= 0, sizes))

    def launch(
        self,
        grid: Dim3,
        block: Dim3,
        *arguments: Any,
        cluster: Dim3 = 1,
        shared_bytes: int = 0,
        overlaps_previous: bool = False,
        cooperative: bool = False,
    ) -> list[Report]:
        """Runs it, and returns its warnings. An error raises, with all of them in `Error.reports`.

        An argument is a tensor or None, for a pointer; a `TensorMap`; an int or a float, which
        takes its param's size; bytes, or a NumPy or ctypes value; or a tuple, for a C struct.
        """
        if len(arguments) != len(self.param_bytes):
            raise InvalidArgumentError(
                f"the launch has {len(arguments)} arguments; {self.name} takes "
                f"{len(self.param_bytes)}, of {list(self.param_bytes)} bytes"
            )
        blocks = extent("grid", grid)
        shape = capi.PtxShape(
            grid=(0, 1, 1) if 0 in blocks else tuple(blocks),
            block=tuple(extent("block", block)),
            cluster=tuple(extent("cluster", cluster)),
            shared_bytes=_integers("shared_bytes", shared_bytes, 1)[0],
            overlaps_previous=bool(overlaps_previous),
            cooperative=bool(cooperative),
        )
        parts = [
            ctypes.pointer(part)
            for index, size in enumerate(self.param_bytes)
            for part in _parts(f"argument {index}", arguments[index], size)
        ]
        listed = (ctypes.POINTER(capi.PtxArgument) * len(parts))(*parts)
        device = self._device
        with device.foreign_launch:
            try:
                library.tilepipe_ptx_launch(device, self._stream(), self, shape, listed, len(parts))
            except Error as error:
                error.reports = parse_reports(device.take("reports"))
                raise
            return parse_reports(device.take("reports"))

    def _stream(self) -> int | None:
        torch = sys.modules.get("torch")
        if torch is None or self._ordinal is None:
            return None
        return int(torch.cuda.current_stream(self._ordinal).cuda_stream)
