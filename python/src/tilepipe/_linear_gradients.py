"""The backward pass of a linear layer with a frozen weight, straight through the rounding of x."""

from typing import Any

import torch
from torch import Tensor

from . import _launch
from ._dense import dense
from ._gradients import _refusals, _save_shapes


def _of_x_and_bias(ctx: Any, grad: Tensor, of_x: bool, of_bias: bool) -> tuple[Any, Any]:
    return (
        grad @ dense(list(ctx.saved_tensors), ctx.format, ctx.k, grad.dtype) if of_x else None,
        grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32).sum_to_size(ctx.bias_shape)
        if of_bias
        else None,
    )


def _save(ctx: Any, x: Tensor, weight: list[Tensor], format: str, bias: Tensor | None) -> None:
    if x.requires_grad:
        ctx.save_for_backward(*weight)
        ctx.format, ctx.k = format, x.shape[-1]
    if bias is not None:
        ctx.bias_shape = bias.shape


def _save_for_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, format, _, bias, *_ = inputs
    _save(ctx, x, weight, format, bias)
    _save_shapes(ctx, inputs, output)


def _save_for_fp8_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, scales, bias, *_ = inputs
    _save(ctx, x, [weight, scales], "fp8-128x128", bias)
    _save_shapes(ctx, inputs, output)


def _backward(bias: int, what: str) -> Any:
    """For an operator whose first argument is x, with its bias at that position."""

    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad
        others = [x for at, x in enumerate(needs) if at not in (0, bias)]
        if any(any(x) if isinstance(x, list) else x for x in others):
            gradients = list(_refusals(what, ctx, grad))
        else:
            gradients = [[None] * len(x) if isinstance(x, list) else None for x in needs]
        gradients[0], gradients[bias] = _of_x_and_bias(ctx, grad, needs[0], needs[bias])
        return tuple(gradients)

    return backward


def differentiate(linear: Any, fp8_linear: Any) -> None:
    linear.register_autograd(
        _backward(4, "Fp8Linear's weight and scales, or any frozen layer's"),
        setup_context=_save_for_linear,
    )
    fp8_linear.register_autograd(
        _backward(3, "Fp8Linear's weight and weight_scale_inv"), setup_context=_save_for_fp8_linear
    )


class _EagerLinear(torch.autograd.Function):
    """The same formula without the dispatcher. `arguments` are those of `_launch.linear`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, arguments: tuple[Any, ...]) -> Any:
        _save(ctx, x, arguments[2], arguments[3], bias)
        return _launch.linear(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return *_of_x_and_bias(ctx, grad, *ctx.needs_input_grad[:2]), None


# `Function.apply` only adds what torch.func's transforms need, and those go to the operator.
eager_linear: Any = super(torch.autograd.Function, _EagerLinear).apply
