"""Whole models: `quantize_model` swaps their layers, and `load_model` reads a folder."""

from __future__ import annotations

import copy
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import _model_experts as model_experts
from . import _saving as saving
from ._checkpoint import Checkpoint
from ._errors import Error, InvalidArgumentError, UnimplementedError
from ._experts_module import STACKS, Experts
from ._layer_state import has_power_of_two_scales, is_block_fp8, shared_tensor_scale
from ._linear import Linear
from ._ops import quantize
from ._tensors import BLOCK_FP8, format_of
from ._types import Format

Model = TypeVar("Model", bound=nn.Module)

_CALIBRATED = ("nvfp4", "fp8-tensor", "int8-tensor")  # The tokens that take an `input_scale`.
_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def _listed(names: Iterable[str]) -> str:
    every = sorted(names)
    more = f" and {len(every) - 4} more" if len(every) > 4 else ""
    return ", ".join(map(repr, every[:4])) + more


def _is_conv1d(module: nn.Module) -> bool:
    """Transformers' linear layer that stores its weight as [in, out]."""
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _linear_layers(model: nn.Module) -> dict[str, Any]:
    """Those that a `Linear` can stand for, by the names of their weights."""
    # These never call their `out_proj`, but read its weight.
    uncalled = [m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)]
    return {
        f"{name}.weight": module
        for name, module in model.named_modules()
        if (type(module).forward is nn.Linear.forward or _is_conv1d(module))
        and module not in uncalled
    }


def _matrix(module: Any) -> Tensor:
    weight: Tensor = module.weight.detach()
    return weight.T if _is_conv1d(module) else weight


def _swap(model: nn.Module, layers: dict[str, Linear], experts: dict[str, Experts]) -> None:
    """Each takes over its module's bias, mode and hooks. A failure puts the modules back."""
    after: dict[str, nn.Module] = {name.removesuffix(".weight"): m for name, m in layers.items()}
    after |= experts
    before: dict[str, Any] = {path: model.get_submodule(path) for path in after}
    for path, layer in after.items():
        old = before[path]
        if isinstance(layer, Linear):
            layer.to(old.weight.dtype)
            layer.bias, layer._was_conv1d = old.bias, _is_conv1d(old)
        elif old.has_bias:
            for bias in (f"{stack}_bias" for stack in STACKS):
                setattr(layer, bias, nn.Parameter(getattr(old, bias).detach(), False))
        layer.train(old.training)
        vars(layer).update({hooks: getattr(old, hooks) for hooks in _HOOKS})
    try:
        for path, layer in after.items():
            model.set_submodule(path, layer)
        if saving.is_pretrained(model) and after:
            saving.describe(model)
    except BaseException:
        for path, module in before.items():
            model.set_submodule(path, module)
        raise


def _choose(
    model: nn.Module, format: Format, ignore: list[str]
) -> tuple[dict[str, Any], dict[str, str], dict[str, Any]]:
    """The layers to swap, the group that each shares a tensor scale with, and the experts."""
    done = saving.quantized_weights(saving.layers_of(model))
    # A pattern may match these too. With no shape, they are not listed in the answer.
    done += [(f"{path}.{stack}", []) for path in saving.experts_of(model) for stack in STACKS]
    answer = saving.ask("layers", weights=saving.plain_weights(model) + done, ignore=ignore)
    groups = dict(answer["layers"])
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    linear = _linear_layers(model)
    chosen = {n: m for n, m in linear.items() if n in groups and uses[id(m.weight)] == 1}
    stacks = set(answer["experts"])
    experts = {
        path: module
        for path, module in model_experts.modules_of(model).items()
        if format != "sparse"
        and all(f"{path}.{s}" in stacks and uses[id(getattr(module, s))] == 1 for s in STACKS)
    }
    unfit = [name for name in stacks if name.rpartition(".")[0] not in experts] + [
        name
        for module_name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and (name := f"{module_name}.weight") in groups
        and name not in linear
    ]
    why = (
        f"{_listed(unfit)}: stacked experts that tilepipe.Experts cannot stand for, and layers "
        "that are not called as an nn.Linear is"
    )
    if not chosen and not experts:
        raise InvalidArgumentError(
            f"model is a {type(model).__name__} with no linear layer inside it left to quantise"
            + (f"; not {why}" if unfit else "")
        )
    for name, module in (chosen | experts).items():
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            raise UnimplementedError(f"{name!r} is offloaded; it must be in memory")
    if unfit:
        warnings.warn(f"these are not quantised, {why}", stacklevel=3)
    return chosen, groups, experts


def quantize_model(
    model: Model, format: Format, *, ignore: Iterable[str] = (), **options: Any
) -> Model:
    """Swaps the model's layers for `Linear`s and `Experts` in that format, and returns it.

        tilepipe.quantize_model(model.cuda(), "nvfp4", ignore=["*.layers.0.*"])

    Embeddings, output heads, routers, tied weights and layers that are quantised already stay as
    they are. So do those that `ignore` matches: each is a shell pattern for a weight's name, its
    module's or the end of either, or "re:" and a regular expression for the start of the module's.
    `options` are those of `Linear.from_weight`. A call that fails changes nothing.

    `Experts` take only `batch_invariant` and `power_of_two_scales`, and have no gradient.
    `ignore=["experts"]` keeps them plain.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    if getattr(model, "hf_quantizer", None) is not None:
        raise InvalidArgumentError(
            "model is one that Transformers has quantised; read its folder with tilepipe.load_model"
        )
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidArgumentError(f"ignore is {patterns!r}; it must be a list of strings")
    chosen, groups, plain_experts = _choose(model, format, patterns)

    layers: dict[str, Linear] = {}
    scales: dict[str, Tensor] = {}
    for name, module in chosen.items():
        matrix, group = _matrix(module), groups[name]
        try:
            if format == "nvfp4":
                if group not in scales:
                    members = [_matrix(m) for other, m in chosen.items() if groups[other] == group]
                    scales[group] = shared_tensor_scale(members)
                weight = quantize(
                    matrix,
                    format,
                    interleave_scales=False,
                    round_scales_up=options.get("power_of_two_scales", False),
                    tensor_scale=scales[group].to(matrix.device, copy=True),
                )
                layers[name] = Linear.from_weight(weight, **options)
            else:
                layers[name] = Linear.from_weight(matrix, None, format, **options)
            layers[name]._try_out()
        except Error as error:
            hint = "; prune=True drops values" if "sparse" in format and "2:4" in str(error) else ""
            error.args = (f"{name!r}: {error}{hint}",)
            raise
    experts: dict[str, Experts] = {}
    # With no `Linear` to take the other options, `Experts` refuses them.
    own_options = model_experts.own_options(options) if layers else options
    for path, module in plain_experts.items():
        try:
            experts[path] = model_experts.quantized(module, format, own_options)
        except Error as error:
            error.args = (f"{path!r}: {error}",)
            raise
    _swap(model, layers, experts)
    return model


def _transformers() -> Any:
    try:
        import transformers
        import transformers.core_model_loading
    except ImportError as error:
        raise ImportError(f"tilepipe.load_model needs Transformers 5 or later ({error})") from error
    return transformers


def _plain_config(folder: Path, model_class: Any) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The config without its quantisation, that, and what `save_pretrained` added for tilepipe."""
    if not (folder / "config.json").is_file():
        raise InvalidArgumentError(f"folder is '{folder}'; it must be a folder with a config.json")
    if model_class is None:
        config = _transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)
    else:
        config = model_class.config_class.from_pretrained(folder)
    quantization: dict[str, Any] = {}
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for member in ("quantization_config", "compression_config"):
            found = vars(part).pop(member, None) if part is not None else None
            quantization = quantization or found or {}
    settings = vars(config).pop(saving.SETTINGS, {})
    return config, quantization, settings if quantization else {}


def _class_of(config: Any) -> Any:
    for name in config.architectures or ():
        if found := getattr(_transformers(), name, None):
            return found
    raise InvalidArgumentError(
        f"the config's architectures are {config.architectures}, which Transformers does not have; "
        "give a model_class"
    )


def _destinations(skeleton: Any, names: list[str]) -> dict[str, model_experts.Destination]:
    """The weight that each stored one goes into, and how it is stacked or split on the way."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(skeleton)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    state, prefix = skeleton.state_dict(), skeleton.base_model_prefix
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found = {}
    for name in names:
        target, pattern = rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        found[name] = model_experts.Destination(
            target if target in state else None, by_pattern.get(pattern), pattern
        )
    return found


def _stand_in(shape: torch.Size, target: str, skeleton: Any, dtype: torch.dtype) -> Tensor:
    """One number stands in for a weight until the swap. A conversion would spread it out."""
    kept_in_f32 = skeleton._get_dtype_plan(dtype)
    own_type = next((t for part, t in kept_in_f32.items() if part in target), dtype)
    return torch.full((), torch.nan, dtype=own_type, device="cpu").expand(shape)


def load_model(
    folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    model_class: Any = None,
    plain_experts: bool = False,
    **options: Any,
) -> Any:
    """The Transformers model in a folder, with `Linear`s and `Experts` for its quantised layers.

        model = tilepipe.load_model("Qwen3-8B-NVFP4", device="cuda")

    It reads what `Checkpoint` does. `dtype` is that of the other weights, and `model_class` the
    model's; both are by default the config's. `options` are the layers', and replace those that
    were saved. Any other quantised weight is dequantised, with a warning.

    `Experts` have no gradient. `plain_experts` dequantises them instead, so that a model can train.
    """
    if dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise InvalidArgumentError(f"dtype is {dtype!r}; it must be PyTorch's bf16, f16 or f32")
    if model_class is not None and getattr(model_class, "config_class", None) is None:
        raise InvalidArgumentError(
            f"model_class is {model_class!r}; it must be a model's own, such as LlamaForCausalLM"
        )
    Linear._on_meta(128, 128, BLOCK_FP8, options)  # Refuses a bad option before the long work.
    device = torch.empty(0, device=device).device
    config, quantization, settings = _plain_config(Path(folder), model_class)
    checkpoint = Checkpoint(folder, device="cpu")
    checkpoint._check()
    model_class = model_class or _class_of(config)
    dtype = dtype or getattr(torch, settings.get("dtype", ""), config.dtype) or torch.bfloat16
    with torch.device("meta"):
        skeleton = model_class(copy.deepcopy(config))
    linear = _linear_layers(skeleton)
    if "quant_method" in quantization:  # Only tilepipe stores a Conv1D's weight as [out, in].
        linear = {name: module for name, module in linear.items() if not _is_conv1d(module)}

    def options_for(path: str, *weights: Any) -> dict[str, Any]:
        saved: dict[str, Any] = settings.get("layers", {}).get(path, settings.get("options", {}))
        blocks = [weight for weight in weights if is_block_fp8(weight)]
        if quantization.get("scale_fmt") == "ue8m0" and blocks:
            saved = {"power_of_two_scales": all(map(has_power_of_two_scales, blocks)), **saved}
        return saved | options

    layers: dict[str, Linear] = {}
    experts: dict[str, Experts] = {}
    state: dict[str, Tensor] = {}
    dequantized = []
    asked_for: set[str] = set()  # To be dequantised, and so with no warning.
    destinations = _destinations(skeleton, checkpoint.names())
    for path, stored in model_experts.stored_in(checkpoint, skeleton, destinations).items():
        if plain_experts and not stored.is_tilepipe_s:
            asked_for.update(stored.names)
            continue
        if plain_experts:
            stacks = stored.dequantized(dtype)
        elif (found := stored.read()) is not None:
            chosen = model_experts.own_options(options_for(path, found.up, found.down))
            experts[path] = model_experts.built(stored.module, found.to(device), chosen)
            shapes = {stack: getattr(stored.module, stack).shape for stack in STACKS}
            stacks = {s: _stand_in(shapes[s], f"{path}.{s}", skeleton, dtype) for s in STACKS}
        else:
            continue
        state |= {f"{path}.{stack}": tensor for stack, tensor in stacks.items()}
        for name in stored.names:
            del destinations[name]

    for name, (target, converter, _) in destinations.items():
        if target is None:  # Transformers tells whether the model has no use for it.
            state[name] = torch.empty(0, device="cpu")
        elif isinstance(weight := checkpoint.read(name), Tensor):
            state[name] = weight
        elif converter is not None or target not in linear:
            state[name] = checkpoint._dequantized(name).to(dtype)
            if name not in asked_for:
                dequantized.append(name)
        else:
            if weight.shape != (wanted := _matrix(linear[target]).shape):
                raise InvalidArgumentError(
                    f"{name!r} in '{folder}' has the shape {list(weight.shape)}; the config needs "
                    f"{list(wanted)}"
                )
            chosen = options_for(target.removesuffix(".weight"), weight)
            if chosen.get("tokens") == format_of(weight) and chosen["tokens"] in _CALIBRATED:
                chosen.setdefault("input_scale", checkpoint.describe(name).input_scale)
            layers[target] = Linear.from_weight(weight.to(device), **chosen)
            state[name] = _stand_in(linear[target].weight.shape, target, skeleton, dtype)

    with torch.device("cpu"):
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=state, dtype=dtype, output_loading_info=True
        )
    for problem, key in (("lacks", "missing_keys"), ("also has", "unexpected_keys")):
        if report[key]:
            raise InvalidArgumentError(
                f"'{folder}' does not fit a {model_class.__name__}: it {problem} "
                f"{_listed(report[key])}"
            )
    swapped = {*layers, *(f"{path}.{stack}" for path in experts for stack in STACKS)}
    stand_ins = {id(model.get_parameter(name)) for name in swapped}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) in stand_ins and name not in swapped:
            raise UnimplementedError(
                f"'{folder}' lacks {name!r}, which is tied to a quantised layer"
            )
    model.name_or_path = model.config.name_or_path = os.fspath(folder)
    if model.can_generate() and Path(folder, "generation_config.json").is_file():
        model.generation_config = _transformers().GenerationConfig.from_pretrained(folder)
    _swap(model, layers, experts)
    if dequantized:
        warnings.warn(
            f"these are dequantised to {dtype}, since neither a tilepipe.Linear nor "
            f"tilepipe.Experts can stand for their modules: {_listed(dequantized)}",
            stacklevel=2,
        )
    return model.to(device)
