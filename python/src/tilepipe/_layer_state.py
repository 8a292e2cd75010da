"""A layer's weight in its `state_dict`: under tilepipe's names, or Transformers'."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ._errors import InvalidArgumentError
from ._tensors import (
    BLOCK_FP8,
    STATEMENT,
    SUFFIXES,
    format_of,
    parts_of,
    statement_of,
    stored_parts,
)
from ._types import Quantized, Sparse

Stored = Quantized[Tensor] | Sparse[Tensor]

# compressed-tensors divides by the first. With the second, it has its packed values as int32.
_DIVISOR = "_global_scale"
_SHAPE = "_shape"
_PART_OF = {
    **{suffix: part for part, suffix in SUFFIXES.items()},
    "_packed": "values",
    "_scale_inv": "scales",
    _DIVISOR: "tensor_scale",
}
_LARGEST_NVFP4 = 6 * 448
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def inverse(x: Tensor) -> Tensor:
    """As the library's reader makes a tensor scale of a divisor."""
    return x.double().reciprocal().float()


def shared_tensor_scale(matrices: list[Tensor]) -> Tensor:
    """As `tilepipe quantize` has it: the inverse of an f32, which compressed-tensors stores."""
    sizes = [m.abs().nan_to_num_(0, 0).amax().to(matrices[0].device) for m in matrices]
    largest = torch.stack([size.double() for size in sizes]).amax().reshape(1)
    divisor = (torch.full_like(largest, _LARGEST_NVFP4) / largest).clamp(2.0**-125, 2.0**125)
    return inverse(torch.where(largest == 0, 1, divisor).float())


def divisor_for(tensor_scale: Tensor) -> Tensor | None:
    """One whose `inverse` is that very scale. Not every f32 has one."""
    near = inverse(tensor_scale).reshape(1)
    if near.is_meta:
        return near
    for toward in (near, torch.full_like(near, math.inf), torch.zeros_like(near)):
        divisor = near.nextafter(toward)
        if divisor.isfinite() and inverse(divisor) == tensor_scale:
            return divisor
    return None


def frozen(weight: Stored, power_of_two_scales: bool) -> Stored:
    """A weight from outside, with no graph, and checked against the layer's promise."""
    if not isinstance(weight.values, Tensor):
        raise TypeError(f"weight has parts of {type(weight.values).__name__}; they must be tensors")
    parts: dict[str, Any] = {name: part.detach() for name, part in parts_of(weight).items()}
    if isinstance(weight, Sparse):
        return Sparse(**parts)
    promised = power_of_two_scales and is_block_fp8(weight) and not weight.scales.is_meta
    if promised and not has_power_of_two_scales(weight):
        raise InvalidArgumentError(
            "power_of_two_scales is set, but the weight has other scales, which would give NaN"
        )
    return replace(weight, **parts, _origin=None)


def is_block_fp8(weight: Stored) -> bool:
    return format_of(weight) in (BLOCK_FP8, "fp8-1x128")


def has_power_of_two_scales(weight: Quantized[Tensor]) -> bool:
    return bool((weight.scales.frexp().mantissa == 0.5).all())


def keys_for(name: str) -> list[str]:
    return [name + suffix for suffix in (*_PART_OF, _SHAPE, STATEMENT)]


def encoded(weight: Stored, name: str, suffixes: tuple[str, ...] | None) -> dict[str, Tensor]:
    """`suffixes` are the library's for a scheme of Transformers'. None is tilepipe's own."""
    if suffixes is None:
        return weight.to_tensors(name)
    parts = stored_parts(weight)
    if _SHAPE in suffixes:
        parts["values"] = parts["values"].view(torch.int32)
    if _DIVISOR in suffixes:
        parts["tensor_scale"] = divisor_for(parts["tensor_scale"])
    if "zero_points" in parts or any(part is None for part in parts.values()):
        return weight.to_tensors(name)  # A state has been loaded that the scheme cannot hold.
    shape = torch.tensor(weight.shape, device=weight.device)
    return {name + each: shape if each == _SHAPE else parts[_PART_OF[each]] for each in suffixes}


def decoded(
    given: Mapping[str, Tensor], name: str, like: Stored, power_of_two_scales: bool
) -> Stored:
    """The weight in these tensors, under any of their names. It must have the format of `like`."""
    layer = f"this layer, which is {format_of(like)} {list(like.shape)}"
    wanted = stored_parts(replace(like, **{n: p.to("meta") for n, p in parts_of(like).items()}))
    if format_of(like).startswith("int") and name + SUFFIXES["zero_points"] in given:
        wanted["zero_points"] = torch.empty_like(wanted["scales"], dtype=torch.int8)
    else:
        wanted.pop("zero_points", None)

    parts: dict[str, Any] = {"zero_points": None} if isinstance(like, Quantized) else {}
    for key, tensor in given.items():
        suffix = key.removeprefix(name)
        if suffix in (STATEMENT, _SHAPE):
            own = statement_of(like) if suffix == STATEMENT else like.shape
            if not tensor.is_meta and tensor.tolist() != list(own):
                said = bytes(tensor.tolist()) if suffix == STATEMENT else tensor.tolist()
                raise InvalidArgumentError(f"{key} is {said!r}, and not that of {layer}")
            continue
        part = _PART_OF[suffix]
        if part not in wanted or parts.get(part) is not None:
            raise InvalidArgumentError(f"{key} is no part of {layer}")
        if suffix == "_packed" and tensor.dtype == torch.int32:
            tensor = tensor.contiguous().view(torch.uint8)
        elif suffix == _DIVISOR:
            tensor = inverse(tensor)
        shape, dtype = wanted[part].shape, wanted[part].dtype
        if part == "tensor_scale" and tensor.numel() == 1:
            tensor = tensor.reshape(shape)
        # Only FP8 blocks and tensor scales must be f32.
        any_float = part == "scales" and dtype in _FLOATS and format_of(like) != BLOCK_FP8
        if tensor.shape != shape or tensor.dtype not in (_FLOATS if any_float else (dtype,)):
            raise InvalidArgumentError(
                f"{key} is {tensor.dtype} {list(tensor.shape)}; it must be {dtype} {list(shape)} "
                f"for {layer}. Linear.from_linear quantises a plain one"
            )
        parts[part] = tensor
    for part in wanted:
        if parts.get(part) is None:
            raise InvalidArgumentError(f"the state has {list(given)}, but no {part} for {layer}")
    return frozen(replace(like, **parts), power_of_two_scales)
