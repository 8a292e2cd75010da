"""The parts of each format: their shapes, their types, and the strides that kernels like best.

Any shape is accepted here, so that it is the op that refuses a bad one, in its own words. Sizes may
be symbolic, and so nothing branches on one.
"""

from collections.abc import Sequence

from ._arrays import Array, Arrays

FP8_BLOCK = 128
FP8_BLOCK_ROWS = {"fp8-1x128": 1, "fp8-128x128": FP8_BLOCK}
MICRO_BLOCKS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
E4M3 = "float8_e4m3fn"

_TMA_STRIDE_BYTES = 16
_ATOM_ROWS = 128
_ATOM_COLS = 4
_ATOM_BYTES = _ATOM_ROWS * _ATOM_COLS


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def split(shape: Sequence[int]) -> tuple[list[int], int, int]:
    """The leading sizes, the rows and the columns."""
    *leading, rows, cols = [1] * (2 - len(shape)) + list(shape)
    return leading, rows, cols


def elements_per_byte(format: str) -> int:
    return 2 if format in ("mxfp4", "nvfp4") else 1


def padded(
    arrays: Arrays,
    like: Array,
    shape: Sequence[int],
    dtype: str,
    itemsize: int = 1,
    *,
    column_major: bool = False,
) -> Array:
    """A matrix, or a batch, whose lines are a multiple of 16 bytes apart, as TMA needs."""
    leading, rows, cols = split(shape)
    lines, length = (cols, rows) if column_major else (rows, cols)
    unit = max(_TMA_STRIDE_BYTES // itemsize, 1)
    pitch = ceil_div(length, unit) * unit
    strides = [1, pitch] if column_major else [pitch, 1]
    step = pitch * lines
    for size in reversed(leading):
        strides.insert(0, step)
        step = step * size
    return arrays.empty(like, [*leading, rows, cols], dtype, strides)


def empty_fp8(arrays: Arrays, like: Array, shape: Sequence[int], format: str) -> list[Array]:
    leading, rows, cols = split(shape)
    blocks = [*leading, ceil_div(rows, FP8_BLOCK_ROWS[format]), ceil_div(cols, FP8_BLOCK)]
    return [
        padded(arrays, like, shape, E4M3),
        padded(arrays, like, blocks, "float32", 4, column_major=format == "fp8-1x128"),
    ]


def empty_micro(arrays: Arrays, like: Array, format: str, interleaved: bool) -> list[Array]:
    leading, rows, k = split(like.shape)
    blocks = ceil_div(k, MICRO_BLOCKS[format])
    scales = [rows, blocks]
    if interleaved:
        scales = [ceil_div(rows, _ATOM_ROWS), ceil_div(blocks, _ATOM_COLS) * _ATOM_BYTES]
    values = [rows, ceil_div(k, elements_per_byte(format))]
    return [
        padded(arrays, like, leading + values, E4M3 if format == "mxfp8" else "uint8"),
        padded(arrays, like, leading + scales, E4M3 if format == "nvfp4" else "uint8"),
    ]


def is_interleaved(scales: Array, format: str, rows: int, k: int) -> bool:
    """Whole atoms are wider than the row-major scales, so the shape tells the layout."""
    given = split(scales.shape)[1:]
    return given[1] % _ATOM_BYTES == 0 and given != (rows, ceil_div(k, MICRO_BLOCKS[format]))


def empty_sparse(arrays: Arrays, like: Array) -> list[Array]:
    leading, rows, k = split(like.shape)
    dtype = arrays.name_of(like.dtype)
    meta_bytes = 4 if dtype == "int8" else 2
    # Each group, of 4 elements or of 2 f32, has 4 bits.
    words = ceil_div(k, 2 * meta_bytes * (2 if dtype == "float32" else 4))
    return [
        padded(arrays, like, [*leading, rows, k // 2], dtype, like.itemsize),
        padded(arrays, like, [*leading, rows, words], f"int{8 * meta_bytes}", meta_bytes),
    ]
