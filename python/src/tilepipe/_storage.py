"""The parts of each format: their shapes, their types, and the strides that kernels like best.

Any shape is accepted here, so that it is the op that refuses a bad one, in its own words. Sizes may
be symbolic, and so nothing branches on one.
"""

from collections.abc import Sequence

from ._arrays import Array, Arrays
from ._library import properties_of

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


def scale_shape(format: str, rows: int, k: int) -> tuple[int, int]:
    """Of row-major scales."""
    of = properties_of(format)
    return (
        ceil_div(rows, of.block_rows) if of.block_rows else 1,
        ceil_div(k, of.block_cols) if of.block_cols else 1,
    )


def empty_scaled(
    arrays: Arrays, like: Array, shape: Sequence[int], format: str, interleaved: bool = False
) -> list[Array]:
    of = properties_of(format)
    leading, rows, k = split(shape)
    values = padded(arrays, like, [*leading, rows, ceil_div(k, of.packing)], of.value_type)
    down, along = scale_shape(format, rows, k)
    if not of.microscaled:
        scales = [*leading, down, along]
        width = 4 if of.scale_type == "float32" else 2
        return [
            values,
            padded(arrays, like, scales, of.scale_type, width, column_major=of.block_rows == 1),
        ]
    if interleaved:
        down, along = ceil_div(rows, _ATOM_ROWS), ceil_div(along, _ATOM_COLS) * _ATOM_BYTES
    # Checkpoints hold powers of two as bytes.
    dtype = "uint8" if of.scale_type == "float8_e8m0fnu" else of.scale_type
    return [values, padded(arrays, like, [*leading, down, along], dtype)]


def is_interleaved(scales: Array, format: str, rows: int, k: int) -> bool:
    """Whole atoms are wider than the row-major scales, so the shape tells the layout."""
    given = split(scales.shape)[1:]
    return given[1] % _ATOM_BYTES == 0 and given != scale_shape(format, rows, k)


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
