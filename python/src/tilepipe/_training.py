"""`Fp8TrainingLinear`, whose three products are in block-scaled FP8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ._errors import InvalidArgumentError, UnimplementedError
from ._gradients import refuse_tangents
from ._ops import column_sum, quantize
from ._product import gemm
from ._types import Quantized

_STRIPS = "fp8-1x128"
_SQUARES = "fp8-128x128"


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, powers_of_two: bool
) -> Tensor:
    return gemm(
        quantize(x, _STRIPS, round_scales_up=powers_of_two),
        quantize(weight, _SQUARES, round_scales_up=powers_of_two),
        dtype=dtype,
        bias=bias,
        power_of_two_scales=powers_of_two,
    )


class _Fp8Product(torch.autograd.Function):
    """TMA loads FP8 only with K adjacent, so each transposed operand is quantised anew."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        powers_of_two: bool,
    ) -> Tensor:
        def transposed(matrix: Tensor, format: str, needed: bool) -> tuple[Any, Any]:
            if not needed:
                return None, None
            quantized = quantize(matrix.T, format, round_scales_up=powers_of_two)
            return quantized.values, quantized.scales

        y = _forward(x, weight, bias, dtype, powers_of_two)
        ctx.save_for_backward(
            *transposed(weight, _SQUARES, ctx.needs_input_grad[0]),
            *transposed(x, _STRIPS, ctx.needs_input_grad[1]),
        )
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        ctx.powers_of_two = powers_of_two
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            # What was saved has no history, so a second pass would miss terms.
            raise UnimplementedError(
                "create_graph is True, but Fp8TrainingLinear has no second derivative"
            )

        def product(left: Tensor, right: Quantized[Tensor], dtype: torch.dtype) -> Tensor:
            strips = quantize(left, _STRIPS, round_scales_up=ctx.powers_of_two)
            return gemm(strips, right, dtype=dtype, power_of_two_scales=ctx.powers_of_two)

        weight, weight_scales, x, x_scales = ctx.saved_tensors
        x_type, weight_type, bias_type = ctx.dtypes
        of_x = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = product(grad, Quantized(_SQUARES, weight, weight_scales), x_type)
        if ctx.needs_input_grad[1]:
            of_weight = product(grad.T, Quantized(_STRIPS, x, x_scales), weight_type)
        if ctx.needs_input_grad[2]:
            of_bias = column_sum(grad, dtype=bias_type)
        return of_x, of_weight, of_bias, None, None


class Fp8TrainingLinear(nn.Linear):
    """An `nn.Linear` whose result, input gradient and weight gradient are products in FP8.

        layer = Fp8TrainingLinear.from_linear(linear)

    `weight` and `bias` are ordinary parameters of bf16, f16 or f32, and each call quantises the
    weight in blocks of 128 x 128. Activations and their gradients have a scale for each 128 along
    the sum. x may have any leading dimensions, and the result has its type, or autocast's.

    With `power_of_two_scales`, scales are rounded up so that Blackwell's tensor cores apply them.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        power_of_two_scales: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.power_of_two_scales = power_of_two_scales

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, *, power_of_two_scales: bool = False
    ) -> Fp8TrainingLinear:
        """Shares the parameters of `linear`, so an optimiser that has them trains this layer."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear is a {type(linear).__name__}; it must be a torch.nn.Linear")
        sizes = linear.in_features, linear.out_features
        layer = cls(*sizes, bias=False, device="meta", power_of_two_scales=power_of_two_scales)
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 0 or input.shape[-1] != self.in_features:
            raise InvalidArgumentError(
                f"input has the shape {list(input.shape)}; its last size must be {self.in_features}"
            )
        refuse_tangents("Fp8TrainingLinear", input, self.weight, self.bias)
        kind = input.device.type
        autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        y: Tensor = (_Fp8Product.apply if torch.is_grad_enabled() else _forward)(
            input.unsqueeze(0).flatten(0, -2),
            self.weight,
            self.bias,
            torch.get_autocast_dtype(kind) if autocast else input.dtype,
            self.power_of_two_scales,
        )
        return y.view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, power_of_two_scales={self.power_of_two_scales}"
