"""`Fp8Linear`, which takes the place of a `torch.nn.Linear`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._errors import InvalidArgumentError
from ._gradients import refuse_tangents
from ._operators import TorchArrays
from ._ops import quantize
from ._storage import empty_scaled

_FORMAT = "fp8-128x128"
_PARTS = ("weight", "weight_scale_inv")


class Fp8Linear(nn.Module):
    """y = x @ weight.T + bias in block-scaled FP8.

        layer = Fp8Linear.from_linear(linear)

    The weight has a scale for each 128 x 128, and each call quantises x with one for each 1 x 128.
    x is bf16, f16 or f32 with any leading dimensions, and y has its type, or autocast's. The state
    has the names of DeepSeek-V3's and Qwen3's checkpoints: weight, weight_scale_inv and bias.

    The weight is frozen. The bias gets its gradient, and x gets that of a plain layer with the
    dequantised weight, so that layers before this one, and adapters beside it, can be trained.

    `batch_invariant`, `constant_weights` and `power_of_two_scales` are as in `GemmOptions`. With
    the last, the layer rounds up the scales that it computes, and a loaded state must have such.
    """

    weight: Tensor
    weight_scale_inv: Tensor
    bias: nn.Parameter | None
    power_of_two_scales = False  # For a layer that was pickled without it.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        batch_invariant: bool = False,
        constant_weights: bool = False,
        power_of_two_scales: bool = False,
    ) -> None:
        """A layer of zeros, to load a state into. `dtype` is that of the bias."""
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.batch_invariant = batch_invariant
        self.constant_weights = constant_weights
        self.power_of_two_scales = power_of_two_scales
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        for name, part in zip(_PARTS, self._empty_parts(zeros), strict=True):
            self.register_buffer(name, part.zero_())
        if power_of_two_scales:
            self.weight_scale_inv.fill_(1)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_weight(cls, weight: Tensor, bias: Tensor | None = None, **options: bool) -> Fp8Linear:
        """Quantises `weight`, [out, in] with any strides, on its own device."""
        if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise InvalidArgumentError(
                f"weight has the shape {list(weight.shape)} and bias "
                f"{None if bias is None else list(bias.shape)}; they must be [out, in] and [out]"
            )
        layer = cls(weight.shape[1], weight.shape[0], False, "meta", None, **options)
        round_up = layer.power_of_two_scales
        quantized = quantize(weight.detach(), "fp8-128x128", round_scales_up=round_up)
        layer.weight, layer.weight_scale_inv = quantized.values, quantized.scales
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=bias.requires_grad)
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: bool) -> Fp8Linear:
        """Leaves `linear` as it is, and shares no memory with it."""
        return cls.from_weight(linear.weight, linear.bias, **options).train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise InvalidArgumentError(
                f"x has the shape {list(x.shape)}; its last size must be {self.in_features}"
            )
        refuse_tangents("Fp8Linear", x, self.weight, self.weight_scale_inv, self.bias)
        kind = x.device.type
        autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        y: Tensor = torch.ops.tilepipe.fp8_linear(
            x.unsqueeze(0).flatten(0, -2),
            self.weight,
            self.weight_scale_inv,
            self.bias,
            TorchArrays().name_of(torch.get_autocast_dtype(kind) if autocast else x.dtype),
            self.batch_invariant,
            self.constant_weights,
            self.power_of_two_scales,
        )
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )

    def _empty_parts(self, like: Tensor) -> list[Tensor]:
        return empty_scaled(TorchArrays(), like, [self.out_features, self.in_features], _FORMAT)

    def _restore_layout(self) -> None:
        """Moved and assigned parts come packed, which would take a slower kernel."""
        for name, wanted in zip(_PARTS, self._empty_parts(self.weight), strict=True):
            part: Tensor = getattr(self, name)
            if part.stride() != wanted.stride() or part.dtype != wanted.dtype:
                setattr(self, name, wanted.copy_(part))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`half()` and `to(dtype)` convert the bias alone."""
        parts = (self.weight, self.weight_scale_inv)

        def keep_type(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype != tensor.dtype and any(tensor is part for part in parts):
                return tensor.to(result.device)
            return result

        super()._apply(keep_type, recurse)  # type: ignore[no-untyped-call]
        self._restore_layout()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Packed, as safetensors needs them."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name in _PARTS:
                destination[prefix + name] = destination[prefix + name].contiguous()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        weight = state_dict.get(prefix + "weight", self.weight)
        if weight.dtype != torch.float8_e4m3fn:
            # The copy would round it with no scales.
            raise InvalidArgumentError(
                f"{prefix}weight is {weight.dtype}; it must be torch.float8_e4m3fn, so load it "
                "into a plain layer and use Fp8Linear.from_linear"
            )
        super()._load_from_state_dict(state_dict, prefix, *others)
        self._restore_layout()
