"""`Experts`, which takes the place of a module of stacked experts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from . import _layer_state as layer_state
from ._errors import InvalidArgumentError
from ._experts import expert_layer
from ._frozen import _usual_type
from ._holder import Holder, can_run, keeping_type
from ._types import Quantized

STACKS = ("gate_up_proj", "down_proj")  # Transformers' names.
VALUE_SCALE = "value_tensor_scale"


class Stack(Holder):
    """One projection of every expert, [E, N, K]."""

    def __init__(self, weight: Quantized[Tensor], power_of_two_scales: bool) -> None:
        super().__init__()
        self.power_of_two_scales = power_of_two_scales
        self.register_parameter("bias", None)
        if weight.tensor_scale is not None and weight.tensor_scale.numel() == 1:
            # So that the states of all experts of one format and shape fit each other.
            each = weight.tensor_scale.reshape(1).repeat(weight.shape[0])
            weight = replace(weight, tensor_scale=each)
        like = torch.empty(0, device=weight.device)
        self._hold(layer_state.frozen(weight, power_of_two_scales), like)

    def extra_repr(self) -> str:
        return f"shape={list(self.stored.shape)}, format={self.format!r}"


class Experts(nn.Module):
    """A mixture of frozen, quantised experts after its routing: one call of `expert_layer`.

        experts = Experts(tilepipe.quantize(up, "nvfp4"), tilepipe.quantize(down, "nvfp4"))
        y = experts(hidden_states, top_k_index, top_k_weights)

    The arguments are that op's, and may share memory with the module. The weights are prepared,
    moved and saved as a `Linear`'s is. The result has the tokens' type; they are rounded to bf16 if
    they are f32, or f16 with microscaled weights. A backward pass through it raises.
    """

    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None
    value_tensor_scale: Tensor | None

    def __init__(
        self,
        up: Quantized[Tensor],
        down: Quantized[Tensor],
        *,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        value_tensor_scale: Tensor | None = None,
        gate: Literal["halves", "interleaved"] = "halves",
        activation: str = "silu",
        gate_limit: float = 7.0,
        limit_gate: bool = False,
        batch_invariant: bool = False,
        power_of_two_scales: bool = False,
    ) -> None:
        super().__init__()
        for name, weight in (("up", up), ("down", down)):
            if not isinstance(weight, Quantized) or not isinstance(weight.values, Tensor):
                raise TypeError(
                    f"{name} is a {type(weight).__name__}; it must be a Quantized of tensors"
                )
        if len(down.shape) != 3 or up.shape != (down.shape[0], 2 * down.shape[2], down.shape[1]):
            raise InvalidArgumentError(
                f"up has the shape {list(up.shape)} and down {list(down.shape)}; they must be "
                "[E, 2 * inner, hidden] and [E, hidden, inner]"
            )
        self.num_experts, self.hidden_dim, self.intermediate_dim = down.shape
        self.gate = gate
        self.activation = activation
        self.gate_limit = gate_limit
        self.limit_gate = limit_gate
        self.batch_invariant = batch_invariant
        self.gate_up_proj = Stack(up, power_of_two_scales)
        self.down_proj = Stack(down, power_of_two_scales)
        for stack, bias in zip(STACKS, (up_bias, down_bias), strict=True):
            frozen = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
            self.register_parameter(f"{stack}_bias", frozen)
        if value_tensor_scale is None and gate == "halves" and up.tensor_scale is not None:
            value_tensor_scale = up.tensor_scale.flatten().expand(self.num_experts)
        if value_tensor_scale is not None:
            value_tensor_scale = value_tensor_scale.detach().clone()
        self.register_buffer(VALUE_SCALE, value_tensor_scale)
        half = torch.empty(0, self.hidden_dim, dtype=torch.float16, device=up.device)
        self._takes_f16 = all(
            _usual_type(half, weight.values, weight.format) == half.dtype for weight in (up, down)
        )
        if can_run(half.device):  # Raises now, and not at the first call, what the op refuses.
            choices = half.new_empty(0, 1)
            self(half, choices.int(), choices)

    @property
    def power_of_two_scales(self) -> bool:
        return self.down_proj.power_of_two_scales

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        dtype = hidden_states.dtype
        if dtype == torch.float32 or (dtype == torch.float16 and not self._takes_f16):
            hidden_states = hidden_states.bfloat16()
        y: Tensor = expert_layer(
            hidden_states,
            top_k_index,
            top_k_weights,
            self.gate_up_proj._operand,
            self.down_proj._operand,
            up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            value_tensor_scale=self.value_tensor_scale,
            gate=self.gate,
            activation=self.activation,
            gate_limit=self.gate_limit,
            limit_gate=self.limit_gate,
            dtype=dtype,
            batch_invariant=self.batch_invariant,
            power_of_two_scales=self.power_of_two_scales,
        )
        return y

    def extra_repr(self) -> str:
        return f"gate={self.gate!r}, activation={self.activation!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`half()` and `to(dtype)` convert the biases alone."""
        scale: Any = self.value_tensor_scale
        return super()._apply(  # type: ignore[no-untyped-call]
            lambda tensor: keeping_type(fn, tensor) if tensor is scale else fn(tensor), recurse
        )
