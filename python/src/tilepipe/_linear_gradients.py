"""The backward pass of a linear layer with a frozen weight, straight through the rounding of x."""

from typing import Any

import torch
from torch import Tensor

from ._gradients import _refusals, _save_shapes
from ._launch import PACKED


def _dense(weight: list[Tensor], format: str, k: int, like: Tensor) -> Tensor:
    """The numbers that the weight stands for, [N, K], in the type of `like`."""
    dtype = str(like.dtype).removeprefix("torch.")
    if format == "plain":
        return weight[0].to(like.dtype)
    if format == "sparse":
        stored = str(weight[0].dtype).removeprefix("torch.")
        return torch.ops.tilepipe.dequantize(weight, format, stored).to(like.dtype)  # type: ignore[no-any-return]
    if not format.startswith(PACKED):
        return torch.ops.tilepipe.dequantize(weight, format, dtype, k)  # type: ignore[no-any-return]
    # Only the product's kernel reads packed parts.
    kind = weight[0].dtype if format.endswith("sparse") else torch.bfloat16
    identity = torch.eye(k, dtype=kind, device=like.device)
    return torch.ops.tilepipe.linear(identity, weight, format, k, None, dtype).T  # type: ignore[no-any-return]


def _of_x_and_bias(ctx: Any, grad: Tensor, of_x: bool, of_bias: bool) -> tuple[Any, Any]:
    return (
        grad @ _dense(list(ctx.saved_tensors), ctx.format, ctx.k, grad) if of_x else None,
        grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32).sum_to_size(ctx.bias_shape)
        if of_bias
        else None,
    )


def _save(ctx: Any, x: Tensor, weight: list[Tensor], format: str, bias: Tensor | None) -> None:
    ctx.save_for_backward(*weight)
    ctx.format, ctx.k, ctx.bias_shape = format, x.shape[-1], None if bias is None else bias.shape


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
        _backward(4, "Fp8Linear's weight and scales, or any frozen layer's"), setup_context=_save_for_linear
    )
    fp8_linear.register_autograd(
        _backward(3, "Fp8Linear's weight and weight_scale_inv"), setup_context=_save_for_fp8_linear
    )


class EagerLinear(torch.autograd.Function):
    """The same formula without the dispatcher. `run` computes the result."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, weight: list[Tensor], format: str, run: Any
    ) -> Any:
        _save(ctx, x, weight, format, bias)
        return run()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return *_of_x_and_bias(ctx, grad, *ctx.needs_input_grad[:2]), None, None, None
