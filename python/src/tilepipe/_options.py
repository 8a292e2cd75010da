"""The keywords of a product."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ._errors import InvalidArgumentError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


@dataclass(frozen=True)
class CustomStep:
    """A last step of your own, in C++, which is compiled into the product's kernel.

    `source` defines the struct `type`, which is callable as `float(float)`, or with an
    `OutputPoint` as well. `members` is its bytes, at most 64, as `struct.pack` gives them.
    """

    source: str
    type: str
    members: bytes = b""
    _hex: str = field(init=False, repr=False)  # An operator takes no bytes.

    def __post_init__(self) -> None:
        if not self.source or not self.type:
            raise InvalidArgumentError("a CustomStep's source or type is empty; it needs both")
        object.__setattr__(self, "_hex", memoryview(self.members).hex())


class GemmOptions(TypedDict, total=False):
    """The keywords of a product. Its steps are in f32, in this order:

    custom(activation(a @ b.T * a_scale * b_scale * alpha + beta * c + bias) + residual)
    """

    a_scale: "Tensor | NDArray[Any] | None"  # f32: one value, or one for each row of a.
    b_scale: "Tensor | NDArray[Any] | None"
    alpha: float
    beta: float
    c: "Tensor | NDArray[Any] | None"  # By default `out`.
    bias: "Tensor | NDArray[Any] | None"
    activation: str | None  # Such as "relu", "gelu", "gelu-tanh" or "silu".
    # Which rows of b are gates. The result is activation(gate) * value, with N / 2 columns.
    gate: Literal["interleaved", "halves"] | None
    # Limits the gate from above and the value on both sides. Its default of 7 limits only
    # "clamped-swiglu", unless `limit_gate` is set.
    gate_limit: float
    limit_gate: bool
    residual: "Tensor | NDArray[Any] | None"
    custom: CustomStep | None
    batch_invariant: bool  # A row's bits depend on nothing but that row and b.
    constant_weights: bool  # No kernel still running writes b, so its loads may start early.
    fast_accumulation: bool  # FP8 without block scales is summed in the tensor cores alone.
    max_sms: int
    # Block-scaled FP8: every scale of a and b is a power of two, as `round_scales_up` makes them.
    # Blackwell's tensor cores then apply them, and any other scale gives NaN there.
    power_of_two_scales: bool
