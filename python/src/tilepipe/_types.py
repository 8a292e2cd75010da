"""What the ops take besides plain tensors. `A` is `torch.Tensor` or `numpy.ndarray`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

A = TypeVar("A", "Tensor", "NDArray[Any]")
# "fp8-1x128", "fp8-128x128", "mxfp8", "mxfp4" or "nvfp4"; or "fp8", "int8" or "int4" followed by
# "-row", by "-group" with or without its size (128), or for 8 bits by "-tensor".
Format = str
Level = Literal["off", "run-to-run", "gpu-to-gpu"]


@dataclass(frozen=True, eq=False)
class Quantized(Generic[A]):
    """[N, K] or [E, N, K] in a scaled format.

    FP8 has e4m3 values and f32 scales. MXFP4 and NVFP4 have two values in each uint8, and need `k`
    if it is odd. Microscaled scales are row-major or interleaved; their shape tells which.

    The other formats stand for (values - zero_points) * scales. INT4 has two values in each uint8,
    each plus 8. `Checkpoint` reads all of these as their tools store them.
    """

    format: Format
    values: A
    scales: A
    tensor_scale: A | None = None  # For NVFP4
    k: int = 0
    zero_points: A | None = None  # For int8 and INT4: int8, shaped as the scales.
    # Integer parts cannot say that what was quantised requires grad, so this does.
    _origin: Any = field(default=None, repr=False, kw_only=True)

    def __getstate__(self) -> dict[str, Any]:
        """A graph can be neither copied nor saved."""
        return {name: value for name, value in vars(self).items() if name != "_origin"}


@dataclass(frozen=True, eq=False)
class Sparse(Generic[A]):
    """A 2:4 matrix: its kept values, [N, K / 2], and their positions."""

    values: A
    meta: A


@dataclass(frozen=True, eq=False)
class Groups(Generic[A]):
    """The experts of a grouped product. `counts` is int32 [G], and stays on the device.

    contiguous: a [M, K], b [G, N, K], result [M, N]. Each expert has the next counts[g] rows.
    masked: a [G, M, K], b [G, N, K], result [G, M, N]. Each has the first counts[g] of its own.
    along_k: a [M, K], b [N, K], result [G, M, N]. Each has the next counts[g] columns of K.
    """

    counts: A
    layout: Literal["contiguous", "masked", "along_k"] = "contiguous"
    alignment: int = 1  # Each expert starts at a multiple of this power of two.
    expected_count: int = 0  # A typical count, to choose the kernel by.
    zero_padding: bool = True  # Otherwise rows that no expert has are left unwritten.
