"""The operators' backward passes. Each gives the right gradient, or raises.

A refusal is itself an operator. `torch.compile` traces a backward pass with the forward one, and a
program that never runs it must not be stopped.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import _gemm_gradients
from ._errors import UnimplementedError

_LIBRARY = torch.library.Library("tilepipe", "FRAGMENT")  # type: ignore[no-untyped-call]


def _each(function: Callable[..., Any], *nests: Any) -> Any:
    """An operator's arguments and results are values, or lists of them."""
    if not isinstance(nests[0], list | tuple):
        return function(*nests)
    return type(nests[0])(_each(function, *items) for items in zip(*nests, strict=False))


@torch.library.custom_op("tilepipe::_refuse", mutates_args=())
def _refuse(grads: Sequence[Tensor], what: str) -> Tensor:
    # A compiled graph gives zeros to the results that the loss does not use.
    if any(grad.float().any() for grad in grads):
        raise UnimplementedError(
            f"tilepipe has no autograd formula for {what}; detach what needs no gradient, or make "
            "that call under torch.no_grad()"
        )
    return grads[0].new_zeros((), dtype=torch.float32)


_refuse.register_fake(lambda grads, _: grads[0].new_empty((), dtype=torch.float32))


def _save_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    def shaped(x: Any) -> Callable[[Tensor], Tensor] | None:
        if not isinstance(x, Tensor):
            return None
        shape, dtype = x.shape, x.dtype
        return lambda zero: zero.to(dtype).expand(shape)

    ctx.shaped = _each(shaped, inputs)


def _refusals(what: str, ctx: Any, grad: Any) -> Any:
    grads = [g for g in (grad if isinstance(grad, list) else [grad]) if g is not None]
    zero = _refuse(grads, what)
    return _each(
        lambda needs, shaped: shaped(zero) if needs else None, ctx.needs_input_grad, ctx.shaped
    )


def refuse_backward(operator: Any, what: str) -> None:
    operator.register_autograd(partial(_refusals, what), setup_context=_save_shapes)


def refuse_tangents(what: str, *arguments: object) -> None:
    """In forward mode PyTorch would take an operator's derivative to be zero."""
    for given in arguments:
        for x in given if isinstance(given, list) else [given]:
            if isinstance(x, Tensor) and unpack_dual(x).tangent is not None:  # type: ignore[no-untyped-call]
                raise UnimplementedError(f"tilepipe has no forward-mode derivative for {what}")


def origin_of(x: Tensor, parts: list[Tensor]) -> Tensor | None:
    """A number that depends on `x`, for parts that cannot since they are all integers."""
    if not (torch.is_grad_enabled() and x.requires_grad) or any(p.requires_grad for p in parts):
        return None
    return x.unsqueeze(0)[:0].sum()


@torch.library.custom_op("tilepipe::_tie", mutates_args=())
def _tie(result: Tensor, origin: Tensor) -> Tensor:
    return result.clone()


_tie.register_fake(lambda result, _: torch.empty_like(result))
refuse_backward(_tie, "quantize")


def tied(result: Tensor, origin: Tensor) -> Tensor:
    """`result`, with a backward pass to `origin` that raises."""
    return _tie(result, origin) if torch.is_grad_enabled() else result


def _gemm_names() -> list[str]:
    return [argument.name for argument in torch.ops.tilepipe.gemm.default._schema.arguments]


def _tensors_in(x: Any) -> list[Tensor]:
    return [part for part in (x if isinstance(x, list) else [x]) if isinstance(part, Tensor)]


def _save_for_gemm(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _save_shapes(ctx, inputs, output)
    given = dict(zip(_gemm_names(), inputs, strict=True))
    tensors = {name: parts for name, x in given.items() if (parts := _tensors_in(x))}
    trained = [name for name, parts in tensors.items() if any(x.requires_grad for x in parts)]
    possible = _gemm_gradients.differentiable(given)
    ctx.refused = [name for name in trained if name not in possible]
    ctx.wanted = {
        name: (tensors[name][0].shape, tensors[name][0].dtype)
        for name in trained
        if name in possible
    }
    read = _gemm_gradients.tensors_read(given, ctx.wanted)
    ctx.settings = {name: None if name in tensors else x for name, x in given.items()}
    # A None for each tensor that is saved, in a list if its argument is one.
    ctx.slots = {name: _each(lambda _: None, given[name]) for name in tensors if name in read}
    ctx.save_for_backward(*(x for name in ctx.slots for x in tensors[name]))


def _gemm_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    found: dict[str, Tensor] = {}
    if ctx.wanted:
        saved = iter(ctx.saved_tensors)
        tensors = {name: _each(lambda _: next(saved), x) for name, x in ctx.slots.items()}
        found = _gemm_gradients.gradients(ctx.settings | tensors, ctx.wanted, grads[0])
    if ctx.refused:
        rest = _refusals(f"{' and '.join(ctx.refused)} in this gemm", ctx, grads)
    else:
        rest = _each(lambda _: None, ctx.needs_input_grad)
    # The dispatcher leaves out the last arguments if they have their defaults.
    return tuple(
        ([found[name]] if isinstance(other, list) else found[name]) if name in found else other
        for name, other in zip(_gemm_names(), rest, strict=False)
    )


def differentiate(operator: Any, name: str) -> None:
    if name == "gemm":
        operator.register_autograd(_gemm_backward, setup_context=_save_for_gemm)
    else:
        refuse_backward(operator, name)


@torch.library.custom_op("tilepipe::_scatter_add_copy", mutates_args=())
def _scatter_add_copy(
    out: Tensor, index: Tensor, source: Tensor, alpha: float, level: str
) -> Tensor:
    """PyTorch takes no formula for an operator that changes an argument."""
    sums = out.clone(memory_format=torch.contiguous_format)
    torch.ops.tilepipe._scatter_add(sums, index, source, alpha, level)
    return sums


def _save_for_scatter(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, index, _, ctx.alpha, _ = inputs
    ctx.save_for_backward(index)


def _scatter_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (index,) = ctx.saved_tensors
    # A GPU skips a row whose index is outside `out`, so that row's gradient is 0.
    rows = grad.shape[0]
    padded = torch.cat([grad, grad.new_zeros(1, *grad.shape[1:])])
    places = torch.where((index >= 0) & (index < rows), index, rows)
    return grad, None, padded.index_select(0, places) * ctx.alpha, None, None


_scatter_add_copy.register_fake(lambda out, *_: out.new_empty(out.shape))
_scatter_add_copy.register_autograd(_scatter_gradients, setup_context=_save_for_scatter)


def _scatter_add(
    out: Tensor, index: Tensor, source: Tensor, alpha: float = 1.0, level: str = "off"
) -> None:
    whole = out if out._base is None else out._base
    if torch.is_grad_enabled() and whole.requires_grad and whole.is_leaf:
        # A leaf can have no history, so no backward pass could go on from it to `source`.
        if source.requires_grad:
            what = "scatter_add into a leaf that requires grad"
            whole.register_hook(lambda grad: grad + _refuse([grad], what))  # type: ignore[no-untyped-call]
    elif torch.is_grad_enabled() and (out.requires_grad or source.requires_grad):
        if whole is not out and type(out) is Tensor and whole.dtype == out.dtype:
            # Autograd lets nothing write to a view from `chunk` or `unbind`, so make a plain one.
            out = whole.as_strided(out.shape, out.stride(), out.storage_offset())
        out.copy_(_scatter_add_copy(out, index, source, alpha, level))
        return
    torch.ops.tilepipe._scatter_add(out, index, source, alpha, level)


def define_scatter_add(schema: str) -> None:
    """The operator that users call. It chooses between the two forms."""
    _LIBRARY.define(f"scatter_add{schema}")  # type: ignore[no-untyped-call]
    _LIBRARY.impl("scatter_add", _scatter_add, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
