"""`Experts` for Transformers' modules of stacked experts: from their weights, or from a folder."""

from __future__ import annotations

import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._checkpoint import Checkpoint
from ._errors import Error, InvalidArgumentError
from ._experts_module import STACKS, VALUE_SCALE, Experts
from ._layer_state import shared_tensor_scale
from ._library import properties_of
from ._ops import quantize
from ._tensors import BLOCK_FP8, format_of, parts_of, stored_parts
from ._types import Format, Quantized

Weight = Quantized[Tensor]

_OPTIONS = ("batch_invariant", "power_of_two_scales")
_PLAIN = ("bf16", "f16", "f32")
_SWIGLU_SLOPE = 1.702
_ACTIVATIONS = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}


class Destination(NamedTuple):
    """Of a stored weight, by Transformers' conversion mapping."""

    target: str | None
    converter: Any  # None, unless it is stacked or split on the way.
    pattern: str | None  # The converter's, which its name matched.


class Stacks(NamedTuple):
    up: Weight
    down: Weight
    value_tensor_scale: Tensor | None

    def to(self, device: torch.device) -> Stacks:
        scale = None if self.value_tensor_scale is None else self.value_tensor_scale.to(device)
        return Stacks(self.up.to(device), self.down.to(device), scale)


def _gate_of(module: Any) -> dict[str, Any] | None:
    """The keywords with which `Experts` computes what this module does, if that is certain."""
    moe = sys.modules.get("transformers.integrations.moe")
    # Its decorator gives a class this `forward`, and the attributes that say what it computes.
    if moe is None or getattr(type(module).forward, "__globals__", None) is not vars(moe):
        return None
    biases = [f"{stack}_bias" for stack in STACKS] if module.has_bias else []
    if (
        module.state_dict().keys() != {*STACKS, *biases}
        or not getattr(module, "has_gate", True)
        or getattr(module, "has_post_expert_norm", False)
        or getattr(module, "_is_expert_parallel", False)
    ):
        return None
    gate = getattr(module._apply_gate, "__func__", None)
    if gate is moe._default_apply_gate and getattr(module, "is_concatenated", True):
        kind = type(getattr(module, "act_fn", None))
        activation = _ACTIVATIONS.get(f"{kind.__module__}.{kind.__name__}")
        return None if activation is None else {"gate": "halves", "activation": activation}
    gpt_oss = sys.modules.get("transformers.models.gpt_oss.modeling_gpt_oss")
    if gpt_oss and gate is gpt_oss.GptOssExperts._apply_gate and module.alpha == _SWIGLU_SLOPE:
        return {"gate": "interleaved", "activation": "clamped_swiglu", "gate_limit": module.limit}
    return None


def modules_of(model: nn.Module) -> dict[str, Any]:
    """Those that `Experts` can stand for."""
    return {path: module for path, module in model.named_modules() if _gate_of(module)}


def own_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a `Linear` that `Experts` has too."""
    return {name: value for name, value in options.items() if name in _OPTIONS}


def built(module: Any, stacks: Stacks, options: dict[str, Any]) -> Experts:
    """Still without the module's biases."""
    up, down, scale = stacks
    return Experts(up, down, value_tensor_scale=scale, **_gate_of(module) or {}, **options)


def _matrices(module: Any, stack: str) -> Tensor:
    """[E, N, K]"""
    weight: Tensor = getattr(module, stack).detach()
    return weight.mT if module.is_transposed else weight


def _stacked(experts: list[Weight]) -> Weight:
    each = [stored_parts(expert) for expert in experts]
    parts: dict[str, Any] = {name: torch.stack([of[name] for of in each]) for name in each[0]}
    if "tensor_scale" in parts:
        parts["tensor_scale"] = parts["tensor_scale"].flatten()
    return replace(experts[0], **parts)


def _joined(gates: Weight, values: Weight) -> Weight:
    """One above the other, with the tensor scale of `gates`."""
    rows, format = gates.shape[1], format_of(gates)
    halves = [stored_parts(gates), stored_parts(values)]
    block = properties_of(format).block_rows
    if block == 0 or rows % block:
        # No scale may be for rows of both halves, so each row gets a copy of its own.
        format = "fp8-1x128" if format == BLOCK_FP8 else format.replace("-tensor", "-row")
        for half in halves:
            for name in half.keys() & {"scales", "zero_points"}:
                half[name] = half[name].repeat_interleave(block or rows, 1)[:, :rows]
    parts: dict[str, Any] = {
        name: torch.cat([half[name] for half in halves], 1)
        for name in halves[0].keys() - {"tensor_scale"}
    }
    return replace(gates, format=format, **parts)


def quantized(module: Any, format: Format, options: dict[str, Any]) -> Experts:
    """With the bytes that `tilepipe quantize` gives experts that are stored one by one."""

    def one(matrices: Tensor, sharing_a_scale: Tensor) -> Weight:
        scale = None
        if format == "nvfp4":
            scale = torch.cat([shared_tensor_scale([expert]) for expert in sharing_a_scale])
        return quantize(
            matrices,
            format,
            interleave_scales=False,
            round_scales_up=options.get("power_of_two_scales", False),
            tensor_scale=scale,
        )

    up, down = (_matrices(module, stack) for stack in STACKS)
    if _is_in_halves(module):
        both = _joined(*(one(half, up) for half in up.chunk(2, 1)))
    else:
        both = one(up, up)
    return built(module, Stacks(both, one(down, down), None), options)


def _is_in_halves(module: Any) -> bool:
    return (_gate_of(module) or {}).get("gate") == "halves"


def _kind(weight: Weight) -> object:
    return format_of(weight), {name: part.dtype for name, part in parts_of(weight).items()}


@dataclass(frozen=True)
class StoredExperts:
    """A module's quantised experts in a checkpoint."""

    checkpoint: Checkpoint
    module: Any
    # For each half, or for the whole: the name of a stack, or a list of its experts' names.
    up: list[str | list[str]]
    down: list[str | list[str]]
    value_scale: str | None = None
    is_tilepipe_s: bool = False  # Under the names of the state of `Experts`.

    @property
    def names(self) -> list[str]:
        sources = [*self.up, *self.down, self.value_scale or []]
        return [name for source in sources for name in _as_list(source)]

    def read(self) -> Stacks | None:
        """None unless all of each projection have one format."""
        self._check_shapes()
        up, down = self._read(self.up), self._read(self.down)
        if up is None or down is None:
            return None
        if len(up) == 2:
            return Stacks(_joined(*up), down[0], up[1].tensor_scale)
        scale = None if self.value_scale is None else self.checkpoint.read(self.value_scale)
        return Stacks(up[0], down[0], scale)

    def dequantized(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Of tilepipe's own, as the module holds them."""
        self._check_shapes()
        up, down = (self.checkpoint._dequantized(name) for name in self.names[:2])
        if self.value_scale is not None:
            of_gates = self.checkpoint.read(self.names[0]).tensor_scale
            # The reader has applied the gates' scale to the values too.
            ratio = (self.checkpoint.read(self.value_scale) / of_gates).where(of_gates != 0, 0)
            up[:, up.shape[1] // 2 :] *= ratio[:, None, None]
        return {
            stack: (weight.mT if self.module.is_transposed else weight).to(dtype).contiguous()
            for stack, weight in zip(STACKS, (up, down), strict=True)
        }

    def _check_shapes(self) -> None:
        for stack, sources in zip(STACKS, (self.up, self.down), strict=True):
            count, rows, k = _matrices(self.module, stack).shape
            for source in sources:
                wanted = [rows // len(sources), k]
                if isinstance(source, str):
                    wanted.insert(0, count)
                elif len(source) != count:
                    raise InvalidArgumentError(
                        f"the folder has {len(source)} experts such as {source[0]!r}; the config "
                        f"needs {count}"
                    )
                for name in _as_list(source):
                    if (shape := list(self.checkpoint.describe(name).shape)) != wanted:
                        raise InvalidArgumentError(
                            f"{name!r} has the shape {shape}; the config needs {wanted}"
                        )

    def _read(self, sources: list[str | list[str]]) -> list[Weight] | None:
        stacks = []
        for source in sources:
            weights = [self.checkpoint.read(name) for name in _as_list(source)]
            if not all(isinstance(w, Quantized) and _kind(w) == _kind(weights[0]) for w in weights):
                return None
            stacks.append(weights[0] if isinstance(source, str) else _stacked(weights))
        return stacks if _kind(stacks[0]) == _kind(stacks[-1]) else None


def _as_list(source: str | list[str]) -> list[str]:
    return [source] if isinstance(source, str) else source


def _is_in_blocks(checkpoint: Checkpoint, name: str) -> bool:
    """gpt-oss's way, which is [E, N, K] even where the module has [E, K, N]."""
    try:
        checkpoint.describe(f"{name}_blocks")
    except Error:
        return False
    return True


def _sources(
    checkpoint: Checkpoint, module: Any, stored: dict[str, Destination], most_parts: int
) -> list[str | list[str]] | None:
    """Those of one stack, if they are quantised and Transformers would only stack and join them."""
    from transformers.core_model_loading import dot_natural_key

    if not stored or any(checkpoint.describe(name).format in _PLAIN for name in stored):
        return None
    first, (_, converter, _) = next(iter(stored.items()))
    if converter is None:
        has_rows_of_k = not module.is_transposed or _is_in_blocks(checkpoint, first)
        return [first] if len(stored) == 1 and has_rows_of_k else None
    names = sorted(stored, key=dot_natural_key)
    parts: list[str | list[str]] = [
        [name for name in names if stored[name].pattern == pattern]
        for pattern in converter.source_patterns
    ]
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    if (
        steps != [("MergeModulelist", 0), ("Concatenate", 1)][: len(parts)]
        or len(parts) > most_parts
        or module.is_transposed
        or not all(parts)
        or sum(map(len, parts)) != len(names)
    ):
        return None
    return parts


def stored_in(
    checkpoint: Checkpoint, skeleton: Any, destinations: dict[str, Destination]
) -> dict[str, StoredExperts]:
    """By the paths of their modules."""
    by_target: dict[str | None, dict[str, Destination]] = defaultdict(dict)
    for name, destination in destinations.items():
        by_target[destination.target][name] = destination
    found = {}
    base = f"{skeleton.base_model_prefix}."
    for path, module in modules_of(skeleton).items():
        # The model that was saved may have had a head that this one lacks, or the reverse.
        for saved in (path, path.removeprefix(base), base + path):
            names = [f"{saved}.{stack}.weight" for stack in STACKS]
            if all(name in destinations for name in names):
                scale = name if (name := f"{saved}.{VALUE_SCALE}") in destinations else None
                up_format = checkpoint.describe(names[0]).format
                if scale is None and up_format == "nvfp4" and _is_in_halves(module):
                    raise InvalidArgumentError(f"the folder lacks {name!r}, which nvfp4 needs")
                found[path] = StoredExperts(checkpoint, module, [names[0]], [names[1]], scale, True)
                break
        else:
            halves = 2 if _is_in_halves(module) else 1
            up = _sources(checkpoint, module, by_target[f"{path}.{STACKS[0]}"], halves)
            down = _sources(checkpoint, module, by_target[f"{path}.{STACKS[1]}"], 1)
            if up and down:
                found[path] = StoredExperts(checkpoint, module, up, down)
    return found
