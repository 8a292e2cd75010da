"""What the ops take besides plain tensors. `A` is `torch.Tensor` or `numpy.ndarray`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, get_args

from . import _storage as storage
from ._errors import InvalidArgumentError
from ._library import format_named, position_of, properties_of

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

A = TypeVar("A", "Tensor", "NDArray[Any]")
# "fp8-1x128", "fp8-128x128", "mxfp8", "mxfp4" or "nvfp4"; or "fp8", "int8" or "int4" followed by
# "-row", by "-group" with or without its size (128), or for 8 bits by "-tensor".
Format = str
Level = Literal["off", "run-to-run", "gpu-to-gpu"]
ScaleLayout = Literal["row-major", "interleaved"]

_SCALE_LAYOUTS = get_args(ScaleLayout)


def _in_layout(scales: Any, layout: str, format: str, shape: tuple[int, ...]) -> Any:
    """Checked, and in the shape from which `storage.is_interleaved` tells that layout."""
    position_of("scale_layout", layout, _SCALE_LAYOUTS)
    leading, rows, k = storage.split(shape)
    down, along = storage.scale_shape(format, rows, k)
    given = list(scales.shape)
    if layout == "row-major":
        fits = given == [*leading, down, along]
    elif properties_of(format).microscaled:
        down, along = storage.ceil_div(rows, 128), storage.ceil_div(along, 4) * 512
        fits = math.prod(given) == math.prod([*leading, down, along])
        # Without a dimension for them, matrices could share the atoms in which one ends.
        fits = fits and (rows % 128 == 0 or given[: len(leading)] == leading)
    else:
        raise InvalidArgumentError(f"scale_layout is 'interleaved'; {format} has only 'row-major'")
    if not fits:
        raise InvalidArgumentError(
            f"scales has the shape {given}; the {layout} scales of {format} {list(shape)} must "
            f"{'be' if layout == 'row-major' else 'fill'} {[*leading, down, along]}"
        )
    return scales if layout == "row-major" else scales.reshape([*leading, down, along])


@dataclass(frozen=True, eq=False, init=False)
class Quantized(Generic[A]):
    """[N, K] or [E, N, K] in a scaled format.

    FP8 has e4m3 values and f32 scales. MXFP4 and NVFP4 have two values in each uint8, and need `k`
    if it is odd. The other formats stand for (values - zero_points) * scales. INT4 has two values
    in each uint8, each plus 8.

    Microscaled scales are "row-major", or "interleaved" in atoms of 128 x 4, which torchao calls
    swizzled. State the `scale_layout` of another tool's. Without one, scales are interleaved only
    if they have the shape that `quantize` gives such.

    `Checkpoint` and `from_tensors` read all of these as their tools store them.
    """

    format: Format
    values: A
    scales: A
    tensor_scale: A | None = None  # For NVFP4
    k: int = 0
    zero_points: A | None = None  # For int8 and INT4: int8, shaped as the scales.
    # Integer parts cannot say that what was quantised requires grad, so this does.
    _origin: Any = field(default=None, repr=False, kw_only=True)
    # Whether one scale was computed from all the rows, which `batch_invariant` refuses for a.
    _ties_rows: bool = field(default=False, repr=False, kw_only=True)

    def __init__(
        self,
        format: Format,
        values: A,
        scales: A,
        tensor_scale: A | None = None,
        k: int = 0,
        zero_points: A | None = None,
        *,
        scale_layout: ScaleLayout | None = None,
        _origin: Any = None,
        _ties_rows: bool = False,
    ) -> None:
        format = format_named(format)
        object.__setattr__(self, "format", format)
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "k", k)
        if scale_layout is not None:
            scales = _in_layout(scales, scale_layout, format, self.shape)
        object.__setattr__(self, "scales", scales)
        object.__setattr__(self, "tensor_scale", tensor_scale)
        object.__setattr__(self, "zero_points", zero_points)
        object.__setattr__(self, "_origin", _origin)
        object.__setattr__(self, "_ties_rows", _ties_rows)

    @staticmethod
    def from_tensors(
        tensors: Mapping[str, A],
        name: str,
        config: Any = None,
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> Quantized[A]:
        """The weight `name` among a checkpoint's tensors, as `Checkpoint` reads it from a file.

        `config` is the model's, or only its `quantization_config`. `metadata` is the file's, in
        which torchao describes its tensors. The result is a copy, on the tensors' device.
        """
        from ._tensors import read_weight

        return read_weight(Quantized, tensors, name, config, metadata)

    def to_tensors(self, name: str = "weight") -> dict[str, A]:
        """For a safetensors file: packed tensors that `Checkpoint` and `from_tensors` read back."""
        from ._tensors import tensors_of

        return tensors_of(self, name)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the numbers that it stands for."""
        *others, cols = self.values.shape
        return (*others, self.k or cols * properties_of(self.format).packing)

    @property
    def scale_layout(self) -> ScaleLayout:
        _, rows, k = storage.split(self.shape)
        if properties_of(self.format).microscaled and storage.is_interleaved(
            self.scales, self.format, rows, k
        ):
            return "interleaved"
        return "row-major"

    @property
    def device(self) -> Any:
        return getattr(self.values, "device", "cpu")

    def to(self, device: Any) -> Quantized[A]:
        """On that device, with the strides that kernels like best. It copies only what it must."""
        from ._tensors import placed

        return placed(self, device)

    def __getstate__(self) -> dict[str, Any]:
        """A graph can be neither copied nor saved."""
        from ._tensors import picklable

        return picklable({name: value for name, value in vars(self).items() if name != "_origin"})

    def __setstate__(self, state: dict[str, Any]) -> None:
        from ._tensors import unpickled

        vars(self).update(unpickled(state))


@dataclass(frozen=True, eq=False)
class Sparse(Generic[A]):
    """A 2:4 matrix: its kept values, [N, K / 2], and their positions. See `Quantized`'s methods."""

    values: A
    meta: A

    @staticmethod
    def from_tensors(tensors: Mapping[str, A], name: str) -> Sparse[A]:
        from ._tensors import read_weight

        return read_weight(Sparse, tensors, name, None, None)

    def to_tensors(self, name: str = "weight") -> dict[str, A]:
        from ._tensors import tensors_of

        return tensors_of(self, name)

    @property
    def shape(self) -> tuple[int, ...]:
        *others, cols = self.values.shape
        return (*others, 2 * cols)

    @property
    def device(self) -> Any:
        return getattr(self.values, "device", "cpu")

    def to(self, device: Any) -> Sparse[A]:
        from ._tensors import placed

        return placed(self, device)


@dataclass(frozen=True, eq=False)
class Groups(Generic[A]):
    """The experts of a grouped product. `counts` is int32 [G], and stays on the device.

    contiguous: a [M, K], b [G, N, K], result [M, N]. Each expert has the next counts[g] rows.
    masked: a [G, M, K], b [G, N, K], result [G, M, N]. Each has the first counts[g] of its own.
    along_k: a [M, K], b [N, K], result [G, M, N]. Each has the next counts[g] columns of K.
    """

    counts: A
    layout: Literal["contiguous", "masked", "along_k", "along-k"] = "contiguous"
    alignment: int = 1  # Each expert starts at a multiple of this power of two.
    expected_count: int = 0  # A typical count, to choose the kernel by.
    zero_padding: bool = True  # Otherwise rows that no expert has are left unwritten.


if find_spec("torch") is not None:
    import torch

    # They hold only tensors and plain values, so `torch.load(weights_only=True)` may make them.
    torch.serialization.add_safe_globals([Quantized, Sparse, Groups])
