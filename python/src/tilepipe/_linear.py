"""`Linear` and `Fp8Linear`, which take the place of a `torch.nn.Linear`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from . import _layer_state as layer_state
from . import _ops as ops
from ._errors import InvalidArgumentError, UnimplementedError
from ._frozen import linear
from ._holder import Holder, can_run, with_parts
from ._layer_state import Stored
from ._library import format_named
from ._tensors import BLOCK_FP8, format_of
from ._types import Format, Quantized, Sparse

if TYPE_CHECKING:
    from typing_extensions import Self

_EMPTY_GROUPS = 0xEE  # The 2:4 metadata of two groups of zeros.


@dataclass(frozen=True)
class WeightSummary:
    """`Linear.weight`, for models that ask a layer what input it takes. It has no values."""

    shape: torch.Size
    dtype: torch.dtype  # Of the plain layer that this one stands for.
    device: torch.device
    ndim = 2
    requires_grad = False

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise UnimplementedError(
            f"{getattr(function, '__name__', function)} was given the weight of a tilepipe.Linear, "
            "which is no tensor; call the layer, or keep it plain with ignore="
        )


def _quantized(weight: Tensor, format: Format, prune: bool, round_up: bool) -> Stored:
    if format == "sparse":
        return ops.compress(ops.prune(weight) if prune else weight)
    return ops.quantize(weight, format, interleave_scales=False, round_scales_up=round_up)


class Linear(Holder):
    """y = x @ weight.T + bias, with a frozen weight in any format.

        layer = Linear.from_linear(linear, "nvfp4")

    x is bf16, f16 or f32 with any leading dimensions, and y has its type, or autocast's. The bias
    gets its gradient, and x gets that of a plain layer with the dequantised weight, so that layers
    before this one, and adapters beside it, can be trained.

    The weight is prepared for its device when it gets there; the state has it as it is stored. The
    keywords are those of `tilepipe.linear`. With `power_of_two_scales` the layer rounds up the
    scales that it computes, and a weight that it is given must have such.
    """

    # These are also for a layer that was pickled without them.
    tokens: Format | None = None
    _calibrated: float | None = None
    _was_conv1d = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        format: Format,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        tokens: Format | None = None,
        input_scale: float | None = None,
        batch_invariant: bool = False,
        constant_weights: bool = False,
        power_of_two_scales: bool = False,
    ) -> None:
        """A layer of zeros, to load a state into. `dtype` is that of the bias and of 2:4 values."""
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.tokens = tokens
        if input_scale is not None and not 0 < input_scale < math.inf:
            raise InvalidArgumentError(
                f"input_scale is {input_scale}; it must be positive and finite"
            )
        self._calibrated = None if input_scale is None else float(input_scale)
        self.batch_invariant = batch_invariant
        self.constant_weights = constant_weights
        self.power_of_two_scales = power_of_two_scales
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

        def allocated(part: Tensor) -> Tensor:
            return torch.zeros(part.shape, dtype=part.dtype, device=zeros.device)

        plain = torch.empty(out_features, in_features, device="meta", dtype=dtype)
        shapes = _quantized(plain, format, False, False)
        if tokens is not None:
            linear(plain, shapes, tokens=tokens)  # Refuses a name that is none.
        weight = with_parts(shapes, allocated)
        if isinstance(weight, Sparse):
            weight.meta.view(torch.uint8).fill_(_EMPTY_GROUPS)
        elif power_of_two_scales and format_of(weight) == BLOCK_FP8:
            weight.scales.fill_(1)
        self._hold(weight, zeros.new_empty(0), is_blank=True)

    @classmethod
    def from_weight(
        cls,
        weight: Tensor | Stored,
        bias: Tensor | None = None,
        format: Format | None = None,
        *,
        prune: bool = False,
        **options: Any,
    ) -> Self:
        """`weight` is [out, in]. A tensor, with any strides, is quantised on its own device.

        For the format "sparse" it must be 2:4 already, unless `prune` is set. A `Quantized` or a
        `Sparse` is taken as it is, and may share memory with the layer.
        """
        if not isinstance(weight, Tensor | Quantized | Sparse):
            raise TypeError(
                f"weight is a {type(weight).__name__}; it must be a tensor, a Quantized or a Sparse"
            )
        if len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise InvalidArgumentError(
                f"weight has the shape {list(weight.shape)} and bias "
                f"{None if bias is None else list(bias.shape)}; they must be [out, in] and [out]"
            )
        if isinstance(weight, Tensor) == (format is None):
            raise InvalidArgumentError(
                f"format is {format!r} for a {type(weight).__name__}; a plain weight needs one, "
                "and any other has its own"
            )
        if prune and format != "sparse":
            raise InvalidArgumentError(f"prune is set, but format is {format!r}; it needs 'sparse'")
        format = format_named(format or "") if isinstance(weight, Tensor) else format_of(weight)
        layer = cls._on_meta(weight.shape[1], weight.shape[0], format, options)
        if isinstance(weight, Tensor):
            dtype = weight.dtype
            weight = _quantized(weight.detach(), format, prune, layer.power_of_two_scales)
        else:
            plain = weight.values if isinstance(weight, Sparse) else bias
            dtype = torch.bfloat16 if plain is None else plain.dtype
            weight = layer_state.frozen(weight, layer.power_of_two_scales)
        layer._hold(weight, torch.empty(0, dtype=dtype, device=weight.device))
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=bias.requires_grad)
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, format: Format | None = None, **options: Any) -> Self:
        """Leaves `linear` as it is, and shares no memory with it."""
        return cls.from_weight(linear.weight, linear.bias, format, **options).train(linear.training)

    @classmethod
    def _on_meta(cls, k: int, n: int, format: Format, options: dict[str, Any]) -> Self:
        return cls(k, n, format, False, "meta", None, **options)

    @property
    def input_scale(self) -> float | None:
        return self._calibrated

    @property
    def weight(self) -> Any:
        shape = torch.Size((self.out_features, self.in_features))
        return WeightSummary(shape, self._like.dtype, self._like.device)

    def forward(self, x: Tensor) -> Tensor:
        return linear(
            x,
            self._current_operand(),
            self._parameters["bias"],
            tokens=self.tokens,
            input_scale=self._input_scale,
            batch_invariant=self.batch_invariant,
            constant_weights=self.constant_weights,
            power_of_two_scales=self.power_of_two_scales,
        )

    def extra_repr(self) -> str:
        tokens = "" if self.tokens is None else f", tokens={self.tokens!r}"
        return f"{self._sizes()}, format={self.format!r}{tokens}"

    def _current_operand(self) -> Any:
        return self._operand

    def _try_out(self) -> None:
        """Raises now, and not at the first call, if the device has no kernel for these options."""
        if can_run(self._like.device):
            self(self._like.new_empty(0, self.in_features))

    def _sizes(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )

    def _hold(self, stored: Stored, like: Tensor, is_blank: bool = False) -> None:
        super()._hold(stored, like, is_blank)
        self._input_scale = None
        if self.input_scale is not None:
            self._input_scale = like.new_full((1,), self.input_scale, dtype=torch.float32)


class Fp8Linear(Linear):
    """A `Linear` in block-scaled FP8, whose weight is two buffers.

        layer = Fp8Linear.from_linear(linear)

    The weight has a scale for each 128 x 128, and each call quantises x with one for each 1 x 128.
    The state has the names of DeepSeek-V3's and Qwen3's checkpoints: weight, weight_scale_inv and
    bias.
    """

    weight_scale_inv: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        """A layer of zeros, to load a state into. `dtype` is that of the bias."""
        super().__init__(in_features, out_features, BLOCK_FP8, bias, device, dtype, **options)

    @classmethod
    def from_weight(
        cls,
        weight: Tensor | Stored,
        bias: Tensor | None = None,
        format: Format | None = None,
        **options: Any,
    ) -> Self:
        default = BLOCK_FP8 if isinstance(weight, Tensor) else None
        return super().from_weight(weight, bias, format or default, **options)

    @classmethod
    def _on_meta(cls, k: int, n: int, format: Format, options: dict[str, Any]) -> Self:
        if format != BLOCK_FP8:
            raise InvalidArgumentError(f"format is {format!r}; for that, use tilepipe.Linear")
        return cls(k, n, False, "meta", None, **options)

    @property
    def stored(self) -> Stored:
        return Quantized(BLOCK_FP8, self.weight, self.weight_scale_inv)

    @property
    def weight(self) -> Any:
        return self._buffers["weight"]

    def _current_operand(self) -> Any:
        weight, buffers = self._operand, self._buffers
        # Assignment, `functional_call` and offloading all replace buffers.
        if weight.values is buffers["weight"] and weight.scales is buffers["weight_scale_inv"]:
            return weight
        return self.stored

    def extra_repr(self) -> str:
        return self._sizes()

    def _place(self, stored: Stored, is_blank: bool) -> Any:
        """The right strides are all that this format needs."""
        assert isinstance(stored, Quantized)
        weight = replace(stored, scales=stored.scales.float()).to(stored.device)
        self._buffers.update(weight=weight.values, weight_scale_inv=weight.scales)
        return weight

    def _follow_buffers(self) -> None:
        self._hold(self.stored, torch.empty(0, device=self.weight.device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._follow_buffers()
        return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call]
        if "_operand" in state:  # Otherwise it is an older one, which has its buffers.
            self._hold(self._operand, self._operand.values.new_empty(0, dtype=torch.float32))
        self._follow_buffers()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        weight = state_dict.get(prefix + "weight", self.weight)
        if weight.dtype != torch.float8_e4m3fn:
            # The copy would round it with no scales.
            raise InvalidArgumentError(
                f"{prefix}weight is {weight.dtype}; it must be torch.float8_e4m3fn, so load it "
                "into a plain layer and use Fp8Linear.from_linear"
            )
        nn.Module._load_from_state_dict(self, state_dict, prefix, *others)
        self._follow_buffers()
