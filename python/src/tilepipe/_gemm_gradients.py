"""The gradients of the `gemm` operator, whose steps are

    sums = a @ b.T
    z = sums * a_scale * b_scale * alpha + beta * c + bias
    d = activation(z) + residual

Every product here is that operator again, and the rest is PyTorch's elementwise arithmetic, so the
backward pass can itself be traced and differentiated. The experts' counts stay on the device.
"""

import math
from collections.abc import Callable, Collection, Mapping
from ctypes import c_float
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ._dense import dense
from ._library import name_of

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_SCALES = ("a_scale", "b_scale")
_STEPS = (*_SCALES, "c", "bias", "residual")
_OTHER = {"a": "b", "b": "a", "a_scale": "b_scale", "b_scale": "a_scale"}
# The arguments that decide the sums, beside the operands and the groups.
_OF_SUMS = ("a_format", "b_format", "a_k", "b_k", "fast_accumulation", "power_of_two_scales")
_DEFAULT_GATE_LIMIT = 7
_SWIGLU_SLOPE = 1.702


class _Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # Of the result's gradient, and the argument.


def _swish(slope: float) -> _Activation:
    def backward(grad: Tensor, x: Tensor) -> Tensor:
        opened = torch.sigmoid(slope * x)
        return grad * opened * (1 + slope * x * (1 - opened))

    return _Activation(lambda x: x * torch.sigmoid(slope * x), backward)


def _gelu(form: str) -> _Activation:
    return _Activation(
        partial(functional.gelu, approximate=form),
        partial(torch.ops.aten.gelu_backward, approximate=form),
    )


_ACTIVATIONS = {
    None: _Activation(lambda x: x, lambda grad, _: grad),
    "relu": _Activation(torch.relu, lambda grad, x: torch.where(x <= 0, 0, grad)),
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
    "silu": _swish(1),
    "clamped_swiglu": _swish(_SWIGLU_SLOPE),
}


def _is_curved(given: Mapping[str, Any]) -> bool:
    return given["activation"] is not None or given["gate"] is not None


def differentiable(given: Mapping[str, Any]) -> list[str]:
    """Which of these arguments of the operator have a gradient."""
    if given["requantize"] or given.get("custom_source") or given["activation"] not in _ACTIVATIONS:
        return []
    plain = [x for x in "ab" if given[f"{x}_format"] == "plain" and given[x][0].dtype in _FLOATS]
    return [*plain, *_STEPS]


def tensors_read(given: Mapping[str, Any], wanted: Collection[str]) -> set[str]:
    """The arguments whose values `gradients` reads. No other need be kept, or stay unchanged."""
    read = {"counts"}
    for name in wanted:
        if name != "residual" and _is_curved(given):
            read |= {"a", "b", *_SCALES, "c", "bias"}
        elif name in ("a", "b"):
            read |= {_OTHER[name], *_SCALES}
        elif name in _SCALES:
            read |= {"a", "b", _OTHER[name]}
    return read


class _Product:
    """One call of the operator. `given` has its arguments, with None for a tensor not read."""

    def __init__(self, given: Mapping[str, Any], grad: Tensor) -> None:
        self.given = given
        self.counts: Tensor = given["counts"]
        self.layout: str | None = None if self.counts is None else given["group_layout"]
        self.batch = tuple(grad.shape[:-2])
        self.rows = grad.shape[-2]

    def multiply(
        self, a: list[Tensor], b: list[Tensor], dtype: torch.dtype, layout: str | None, **more: Any
    ) -> Tensor:
        """With groups, rows that no expert has are zero."""
        passed = ["batch_invariant", "max_sms"]
        if layout is not None:
            passed += ["counts", "group_alignment", "expected_count"]
            more["group_layout"] = layout
        more.update({name: self.given[name] for name in passed})
        d: Tensor = torch.ops.tilepipe.gemm(a, b, dtype=name_of(dtype), **more)[0]
        return d

    def recompute(self, *steps: str) -> Tensor:
        """The forward product in f32, with only these arguments of its epilogue."""
        more = {name: self.given[name] for name in (*_OF_SUMS, *steps)}
        return self.multiply(self.given["a"], self.given["b"], torch.float32, self.layout, **more)

    @cached_property
    def _owners(self) -> tuple[Tensor, Tensor]:
        """For contiguous experts: the one in whose stretch each row lies, and if it has the row."""
        alignment = self.given["group_alignment"]
        # One more expert, with no rows, has the stretch after the last.
        counts = functional.pad(self.counts.long().clamp(min=0), (0, 1))
        stretches = (counts + (alignment - 1)) // alignment * alignment
        ends = stretches.cumsum(0)
        row = torch.arange(self.rows, device=counts.device)
        expert = torch.searchsorted(ends, row, right=True).clamp(max=self.counts.shape[0])
        return expert, row < (ends - stretches + counts)[expert]

    def without_padding(self, x: Tensor) -> Tensor:
        """`x` has the result's rows. Those that no expert has may hold NaN, and become zero."""
        if self.layout == "contiguous":
            owned = self._owners[1]
        elif self.layout == "masked":
            owned = torch.arange(self.rows, device=x.device) < self.counts[:, None]
        else:
            return x
        return torch.where(owned[..., None], x, 0)

    def _table_shape(self, name: str, shape: torch.Size) -> tuple[int, int]:
        """A scale or a bias as [1 or G, 1 or its operand's rows], as the library reads it."""
        if self.layout == "contiguous" and name != "a_scale":
            groups = self.counts.shape[0]
        else:
            groups = self.batch[0] if self.batch else 1
        if len(shape) == 2 and groups != 1:
            return shape[0], shape[1]
        return 1, math.prod(shape)

    def scaled(self, x: Tensor, *names: str) -> Tensor:
        """`x`, which is shaped as z, times those of these scales that the call has."""
        for name in names:
            if (scale := self.given[name]) is None:
                continue
            table = scale.reshape(self._table_shape(name, scale.shape))
            if name == "a_scale":
                factors = self.without_padding(table[:, :, None] if self.batch else table.T)
            elif self.batch:
                factors = table[:, None]
            elif table.shape[0] == 1:
                factors = table
            else:
                factors = functional.pad(table, (0, 0, 0, 1))[self._owners[0]]
            x = x.float() * factors
        return x

    def gathered(self, name: str, x: Tensor, shape: torch.Size) -> Tensor:
        """For each value of a scale or a bias, the f32 sum of `x` over the elements it touches."""
        table = self._table_shape(name, shape)
        if name == "a_scale":
            sums = x.sum(-1) if self.batch else x.sum(-1)[None]
        elif table[0] == 1:
            sums = torch.ops.tilepipe.column_sum(x.flatten(0, -2), "float32")[None]
        elif self.batch:
            sums = torch.ops.tilepipe.column_sum(x.transpose(0, 1).flatten(1), "float32")
            sums = sums.view(x.shape[0], x.shape[2])
        else:
            sums = self._expert_sums(x)
        return sums.sum_to_size(table).reshape(shape)

    def _expert_sums(self, x: Tensor) -> Tensor:
        """The column sums of each contiguous expert's rows."""
        if x.dtype == torch.float32:
            # Only Hopper multiplies f32, and as tf32. Two bf16 terms keep more bits than that.
            # The first is cut by a mask, since Inductor drops a cast to bf16 and back.
            high = (x.detach().view(torch.int32) & -0x10000).view(torch.float32)
            return self._expert_sums(high.bfloat16()) + self._expert_sums((x - high).bfloat16())
        return self.multiply([x.new_ones(1, self.rows)], [x.T], torch.float32, "along_k")[:, 0]

    def through_activation(self, grad: Tensor) -> Tensor:
        """From the gradient of d to that of z."""
        given = self.given
        if not _is_curved(given):
            return grad
        grad, z = grad.float(), self.recompute(*_SCALES, "alpha", "beta", "c", "bias")
        activation = _ACTIVATIONS[given["activation"]]
        if given["gate"] is None:
            return activation.backward(grad, z)

        axis, half = (-2 if given["gate"] == "halves" else -1), grad.shape[-1]
        gate, value = torch.unflatten(z, -1, (2, half) if axis == -2 else (half, 2)).unbind(axis)
        limit = c_float(given["gate_limit"]).value
        swiglu = given["activation"] == "clamped_swiglu"
        if not (swiglu or given["limit_gate"] or limit != _DEFAULT_GATE_LIMIT):
            of_gate = activation.backward(grad * value, gate)
            of_value = grad * activation.forward(gate)
        else:
            low_gate, low_value = gate.clamp(max=limit), value.clamp(-limit, limit)
            of_gate = activation.backward(grad * (low_value + 1 if swiglu else low_value), low_gate)
            of_gate = torch.where(gate > limit, 0, of_gate)
            of_value = torch.where(value.abs() > limit, 0, grad * activation.forward(low_gate))
        return torch.stack([of_gate, of_value], axis).flatten(-2)

    def of_operand(
        self, name: str, shape: torch.Size, of_sums: Tensor, unit: Tensor | None
    ) -> Tensor:
        """The gradient of a or b. `of_sums` has their type, and is in multiples of `unit`."""
        dtype, layout = of_sums.dtype, self.layout
        parts, format, k = (self.given[_OTHER[name] + end] for end in ("", "_format", "_k"))
        other = dense(parts, format, k, dtype)
        steps = {"alpha": self.given["alpha"], "a_scale": unit}
        left = of_sums if name == "a" else of_sums.mT
        if layout == "along_k":
            # An expert's columns of the operand are contiguous rows of its transpose.
            return self.multiply([other.T], [left], dtype, "contiguous", **steps).T
        if name == "b" and layout == "contiguous":
            layout = "along_k"
        elif name == "b" and layout == "masked":
            layout, other = None, self.without_padding(other)
        right = other.mT
        if layout is None and self.batch and (len(shape) == 2 or shape[0] == 1):
            # The whole batch shares the operand, so one long sum runs over all its matrices.
            left, right = (x.transpose(0, -2).flatten(1) for x in (left, right))
        return self.multiply([left], [right], dtype, layout, **steps).view(shape)


def _narrowed(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """`x` as `dtype`, in multiples of a power of two if that type has less range."""
    if dtype != torch.float16 or x.dtype == dtype:
        return x.to(dtype).contiguous(), None
    sizes = x.detach().float().abs().nan_to_num(0, 0).flatten()
    largest = functional.pad(sizes, (0, 1), value=2.0**-100).amax()
    unit = torch.exp2(largest.log2().floor() - 14)
    return (x.float() / unit).to(dtype).contiguous(), unit


def gradients(
    given: Mapping[str, Any], wanted: Mapping[str, tuple[torch.Size, torch.dtype]], grad: Tensor
) -> dict[str, Tensor]:
    """Of the arguments in `wanted`, which has their shapes and types."""
    product = _Product(given, grad)
    operands = [name for name in "ab" if name in wanted]
    shapes = {name: shape for name, (shape, _) in wanted.items()}
    if grad.dtype not in _FLOATS:
        grad = grad.float()
    # Products over contiguous experts skip the padding themselves, if nothing else reads it.
    only_multiplied = (
        all(name in operands and dtype == grad.dtype for name, (_, dtype) in wanted.items())
        and all(given[name] is None for name in _SCALES)
        and not _is_curved(given)
    )
    if not (only_multiplied and product.layout == "contiguous"):
        grad = product.without_padding(grad)

    found = {}
    if "residual" in wanted:
        shared = len(shapes["residual"]) < grad.ndim
        found["residual"] = grad.float().sum_to_size(shapes["residual"]) if shared else grad
    if wanted.keys() - {"residual"}:
        of_z = product.through_activation(grad)
    if "c" in wanted and given["beta"] == 0:
        found["c"] = grad.new_zeros(shapes["c"])
    elif "c" in wanted:
        found["c"] = of_z.float().sum_to_size(shapes["c"]) * given["beta"]
    if "bias" in wanted:
        found["bias"] = product.gathered("bias", of_z, shapes["bias"])
    if scales := [name for name in _SCALES if name in wanted]:
        terms = of_z * product.recompute("alpha")
        for name in scales:
            found[name] = product.gathered(name, product.scaled(terms, _OTHER[name]), shapes[name])
    if operands:
        of_sums, unit = _narrowed(product.scaled(of_z, *_SCALES), wanted[operands[0]][1])
        for name in operands:
            found[name] = product.of_operand(name, shapes[name], of_sums, unit)
    return {name: found[name].to(dtype) for name, (_, dtype) in wanted.items()}
