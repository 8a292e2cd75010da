"""The C interface, ops/capi/tilepipe.h, through ctypes. Its ops go through `_binding`."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import (
    POINTER,
    c_char,
    c_char_p,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint64,
    c_void_p,
)
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from ._errors import InvalidArgumentError, error_of

ABI_VERSION = 1
GEMM_WORKSPACE_BYTES = 32 << 20
DL_CPU = 1
DL_CUDA = 2

# The C constants are the positions in these.
GATES = (None, "interleaved", "halves")
GROUP_LAYOUTS = ("contiguous", "masked", "along_k")
TAKEN = ("reports", "profiles", "trace")
LEVELS = ("off", "run-to-run", "gpu-to-gpu")

# DLPack's code, bits and lanes, by the name that both PyTorch and NumPy have for the type.
DL_TYPES = {
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    "float8_e4m3fn": (10, 8, 1),
    "float8_e5m2": (12, 8, 1),
    "float8_e8m0fnu": (14, 8, 1),
    "float4_e2m1fn_x2": (17, 4, 2),
}
TYPE_NAMES = {(code, bits): name for name, (code, bits, _) in DL_TYPES.items()}


def column_sum_workspace_bytes(columns: int) -> int:
    return (1 << 20) + 4 * columns


def linear_workspace_bytes(rows: int, k: int) -> int:
    return GEMM_WORKSPACE_BYTES + 2 * (rows + 128) * (k + 128)


def name_of(dtype: object) -> str:
    """That which PyTorch and NumPy both have for a type."""
    return str(dtype).removeprefix("torch.")


def position_of(name: str, value: object, choices: Sequence[object]) -> int:
    if value not in choices:
        listed = " or ".join(map(repr, choices))
        raise InvalidArgumentError(f"{name} is {value!r}; it must be {listed}")
    return choices.index(value)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    def __tvm_ffi_opaque_ptr__(self) -> int:
        return ctypes.addressof(self)


def dl_tensor(
    data: int, place: tuple[int, int], dtype: str, shape: Sequence[int], strides: Sequence[int]
) -> DLTensor:
    if dtype not in DL_TYPES:
        raise InvalidArgumentError(f"a tensor is {dtype}; no op takes that type")
    extents = c_int64 * len(shape)
    return DLTensor(data, *place, len(shape), *DL_TYPES[dtype], extents(*shape), extents(*strides))


class Struct(ctypes.Structure):
    """A struct that starts with its size."""

    def __init__(self, **members: object) -> None:
        super().__init__(ctypes.sizeof(self), **members)
        # ctypes would let a number wrap.
        for name, value in members.items():
            if type(value) is int and (getattr(self, name) or 0) != value:
                raise InvalidArgumentError(f"{name} is {value}, which is out of range")


def _members(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class DeviceOptions(Struct):
    _fields_ = (
        ("size", c_size_t),
        *_members(c_int32, "ordinal sms skip_checks host_threads"),
        ("seed", c_uint64),
        *_members(c_int32, "trace profile"),
        ("suppress", POINTER(c_char_p)),
        ("loop_limit", c_int64),
    )


class FormatInfo(Struct):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        *_members(c_uint8 * 4, "value_type scale_type"),
        *_members(c_int32, "packing block_rows block_cols"),
        *_members(c_int32, "microscaled has_tensor_scale two_of_four"),
    )


class Operand(Struct):
    _fields_ = (
        ("size", c_size_t),
        *_members(POINTER(DLTensor), "values scales tensor_scale"),
        ("k", c_int64),
        *_members(c_int32, "format interleaved_scales"),
        ("zero_points", POINTER(DLTensor)),
        *_members(c_int64, "group_size packed"),
    )


class ReadOptions(Struct):
    _fields_ = (
        ("size", c_size_t),
        *_members(c_int32, "raw describe_only"),
        ("dequantize", c_int64),
    )


class Weight(Struct):
    _fields_ = (
        ("size", c_size_t),
        *_members(c_char_p, "name format"),
        ("shape", POINTER(c_int64)),
        ("ndim", c_int64),
        ("operand", POINTER(Operand)),
        ("input_scale", POINTER(c_float)),
        ("warning", c_char_p),
    )


class PtxShape(Struct):
    _fields_ = (
        ("size", c_size_t),
        *_members(c_int64 * 3, "grid block cluster"),
        ("shared_bytes", c_int64),
        *_members(c_int32, "overlaps_previous cooperative"),
    )


class TensorMap(Struct):
    _fields_ = (
        ("size", c_size_t),
        *_members(c_int64 * 5, "shape strides box"),
        *_members(c_int32, "rank swizzle_bytes fill_nan round_to_tf32"),
        ("spread_nibbles", c_int64),
    )


class PtxArgument(Struct):
    _fields_ = (
        ("size", c_size_t),
        ("bytes", POINTER(c_char)),
        ("byte_count", c_int64),
        ("tensor", POINTER(DLTensor)),
        ("map", POINTER(TensorMap)),
        *_members(c_int32, "read_only joins_previous"),
    )


def _load() -> ctypes.CDLL:
    path = os.environ.get("TILEPIPE_LIBRARY") or Path(__file__).parent / "lib" / "libtilepipe_c.so"
    try:
        loaded = ctypes.CDLL(str(path))
        found = loaded.tilepipe_abi_version()
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"tilepipe cannot load its library ({error}); install the package with pip, or set "
            "TILEPIPE_LIBRARY to a built libtilepipe_c.so"
        ) from error
    if found != ABI_VERSION:
        raise ImportError(f"{path} has ABI version {found}, and this package needs {ABI_VERSION}")

    def check(code: Any, *_: object) -> Any:
        if code != 0:
            raise error_of(code, loaded.tilepipe_last_error().decode(errors="replace"))

    status = object()
    signatures: dict[str, tuple[Any, ...]] = {
        "device_open": (status, c_char_p, POINTER(DeviceOptions), POINTER(c_void_p)),
        "device_check": (status, c_void_p),
        "device_close": (None, c_void_p),
        "device_name": (c_char_p, c_void_p),
        "device_take": (status, c_void_p, c_int32, POINTER(c_char_p)),
        "ptx_load": (status, c_void_p, c_char_p, c_char_p, POINTER(c_void_p)),
        "ptx_close": (None, c_void_p),
        "ptx_param_bytes": (c_int64, c_void_p, c_int64),
        "ptx_launch": (
            status,
            *[c_void_p] * 3,
            POINTER(PtxShape),
            POINTER(POINTER(PtxArgument)),
            c_int64,
        ),
        "checkpoint_open": (status, c_char_p, POINTER(c_void_p)),
        "checkpoint_close": (None, c_void_p),
        "checkpoint_name": (c_char_p, c_void_p, c_int64),
        "checkpoint_read": (
            status,
            c_void_p,
            c_char_p,
            POINTER(ReadOptions),
            POINTER(POINTER(Weight)),
        ),
        "checkpoint_check": (status, c_void_p),
        "model_ask": (status, c_char_p, POINTER(c_char_p)),
        "weight_free": (None, POINTER(Weight)),
        "set_deterministic_mode": (None, c_int32),
        "use_deterministic_mode": (c_int32,),
        "describe_format": (POINTER(FormatInfo), c_int32),
        "activation_name": (c_char_p, c_int32),
        "last_error": (c_char_p,),
        "version": (c_char_p,),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(loaded, f"tilepipe_{name}")
        function.argtypes = arguments
        function.restype = c_int32 if result is status else result
        if result is status:
            function.errcheck = check
    return loaded


library = _load()


class Properties(NamedTuple):
    """A `FormatInfo` as plain values, which `torch.compile` can trace."""

    value_type: str
    scale_type: str
    packing: int
    block_rows: int  # 0 is all.
    block_cols: int
    microscaled: bool
    has_tensor_scale: bool
    two_of_four: bool


def _properties(info: FormatInfo) -> Properties:
    values, scales = (TYPE_NAMES.get((t[0], t[1]), "") for t in (info.value_type, info.scale_type))
    return Properties(values, scales, *(getattr(info, name) for name in Properties._fields[2:]))


def _listed(function: Any) -> list[Any]:
    return list(takewhile(bool, map(function, count())))


PROPERTIES = {
    info[0].name.decode(): _properties(info[0])
    for info in _listed(library.tilepipe_describe_format)
}
# The C constants are the positions in these two as well.
FORMATS = tuple(PROPERTIES)
ACTIVATIONS = (None, *(name.decode() for name in _listed(library.tilepipe_activation_name)[1:]))
SCALED_FORMATS = tuple(name for name in FORMATS if PROPERTIES[name].scale_type)


def format_named(name: str, block: str = "128x128") -> str:
    """The package's name for a format, which may be spelled as for the command."""
    return f"fp8-{block}" if name == "fp8-block" else name


def split_format(format: str) -> tuple[str, int]:
    """The kind of a name such as "int4-group64", and its number or 0."""
    kind = format.rstrip("0123456789") if isinstance(format, str) else ""
    if kind.endswith("-group") and kind != format and format[len(kind)] != "0":
        return kind, int(format[len(kind) :])
    return format, 0


def properties_of(format: str) -> Properties:
    kind, group_size = split_format(format)
    position_of("format", kind, FORMATS)
    of = PROPERTIES[kind]
    return Properties(*of[:4], group_size, *of[5:]) if group_size else of
