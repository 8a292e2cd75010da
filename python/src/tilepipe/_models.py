"""Whole models: `quantize_model` swaps their linear layers, and `load_model` reads a folder."""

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

from . import _saving as saving
from ._checkpoint import Checkpoint
from ._errors import Error, InvalidArgumentError, UnimplementedError
from ._layer_state import has_power_of_two_scales, inverse
from ._linear import Linear
from ._ops import quantize
from ._tensors import BLOCK_FP8, format_of
from ._types import Format

Model = TypeVar("Model", bound=nn.Module)

_LARGEST_NVFP4 = 6 * 448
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


def _swap(model: nn.Module, layers: dict[str, Linear]) -> None:
    """Each takes over its module's bias, mode and hooks. A failure puts the modules back."""
    paths = {name: name.removesuffix(".weight") for name in layers}
    before: dict[str, Any] = {path: model.get_submodule(path) for path in paths.values()}
    for name, layer in layers.items():
        old = before[paths[name]]
        layer.to(old.weight.dtype).train(old.training)
        layer.bias, layer._was_conv1d = old.bias, _is_conv1d(old)
        vars(layer).update({hooks: getattr(old, hooks) for hooks in _HOOKS})
    try:
        for name, layer in layers.items():
            model.set_submodule(paths[name], layer)
        if saving.is_pretrained(model) and layers:
            saving.describe(model)
    except BaseException:
        for path, module in before.items():
            model.set_submodule(path, module)
        raise


def _shared_tensor_scale(matrices: list[Tensor]) -> Tensor:
    """As `tilepipe quantize` has it: the inverse of an f32, which compressed-tensors stores."""
    sizes = [m.abs().nan_to_num_(0, 0).amax().to(matrices[0].device) for m in matrices]
    largest = torch.stack([size.double() for size in sizes]).amax().reshape(1)
    divisor = (torch.full_like(largest, _LARGEST_NVFP4) / largest).clamp(2.0**-125, 2.0**125)
    return inverse(torch.where(largest == 0, 1, divisor).float())


def _choose(model: nn.Module, ignore: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The modules to swap, and the group that each shares a tensor scale with."""
    done = saving.quantized_weights(saving.layers_of(model))
    answer = saving.ask("layers", weights=saving.plain_weights(model) + done, ignore=ignore)
    groups = dict(answer["layers"])
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    linear = _linear_layers(model)
    chosen = {n: m for n, m in linear.items() if n in groups and uses[id(m.weight)] == 1}
    unfit = answer["experts"] + [
        name
        for module_name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and (name := f"{module_name}.weight") in groups
        and name not in linear
    ]
    why = f"{_listed(unfit)}: stacked experts, and layers that are not called as an nn.Linear is"
    if not chosen:
        raise InvalidArgumentError(
            f"model is a {type(model).__name__} with no linear layer inside it left to quantise"
            + (f"; not {why}" if unfit else "")
        )
    for name, module in chosen.items():
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            raise UnimplementedError(f"{name!r} is offloaded; it must be in memory")
    if unfit:
        warnings.warn(f"these are not quantised, {why}", stacklevel=3)
    return chosen, groups


def quantize_model(
    model: Model, format: Format, *, ignore: Iterable[str] = (), **options: Any
) -> Model:
    """Swaps the model's linear layers for `Linear`s in that format, in place, and returns it.

        tilepipe.quantize_model(model.cuda(), "nvfp4", ignore=["*.layers.0.*"])

    Embeddings, output heads, routers, tied weights and layers that are quantised already stay as
    they are. So do those that `ignore` matches: each is a shell pattern for a weight's name, its
    module's or the end of either, or "re:" and a regular expression for the start of the module's.
    `options` are those of `Linear.from_weight`. A call that fails changes nothing.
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
    chosen, groups = _choose(model, patterns)

    layers: dict[str, Linear] = {}
    scales: dict[str, Tensor] = {}
    for name, module in chosen.items():
        matrix, group = _matrix(module), groups[name]
        try:
            if format == "nvfp4":
                if group not in scales:
                    members = [_matrix(m) for other, m in chosen.items() if groups[other] == group]
                    scales[group] = _shared_tensor_scale(members)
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
    _swap(model, layers)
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


def _destinations(skeleton: Any, names: list[str]) -> dict[str, tuple[str | None, bool]]:
    """The weight that each stored one goes into, and whether it is stacked or split on the way."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(skeleton)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    state, prefix = skeleton.state_dict(), skeleton.base_model_prefix
    found = {}
    for name in names:
        target, converter = rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, converter = name, None
        found[name] = target if target in state else None, converter is not None
    return found


def load_model(
    folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    model_class: Any = None,
    **options: Any,
) -> Any:
    """The Transformers model in a folder, with a `Linear` for each layer that is stored quantised.

        model = tilepipe.load_model("Qwen3-8B-NVFP4", device="cuda")

    It reads what `Checkpoint` does. `dtype` is that of the other weights, and `model_class` the
    model's; both are by default the config's. `options` are the layers', and replace those that
    were saved. Quantised weights of anything but a linear layer are dequantised, with a warning.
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
    kept_in_f32 = skeleton._get_dtype_plan(dtype)

    layers: dict[str, Linear] = {}
    state: dict[str, Tensor] = {}
    dequantized = []
    for name, (target, converted) in _destinations(skeleton, checkpoint.names()).items():
        if target is None:  # Transformers tells whether the model has no use for it.
            state[name] = torch.empty(0, device="cpu")
        elif isinstance(weight := checkpoint.read(name), Tensor):
            state[name] = weight
        elif converted or target not in linear:
            state[name] = checkpoint._dequantized(name).to(dtype)
            dequantized.append(name)
        else:
            if weight.shape != (wanted := _matrix(linear[target]).shape):
                raise InvalidArgumentError(
                    f"{name!r} in '{folder}' has the shape {list(weight.shape)}; the config needs "
                    f"{list(wanted)}"
                )
            path = target.removesuffix(".weight")
            saved = settings.get("layers", {}).get(path, settings.get("options", {}))
            if quantization.get("scale_fmt") == "ue8m0" and format_of(weight) == BLOCK_FP8:
                saved = {"power_of_two_scales": has_power_of_two_scales(weight), **saved}
            chosen = saved | options
            if chosen.get("tokens") == format_of(weight) and chosen["tokens"] in _CALIBRATED:
                chosen.setdefault("input_scale", checkpoint.describe(name).input_scale)
            layers[target] = Linear.from_weight(weight.to(device), **chosen)
            # One number stands in for the matrix until the swap. A conversion would spread it out.
            own_type = next((t for part, t in kept_in_f32.items() if part in target), dtype)
            stand_in = torch.full((), torch.nan, dtype=own_type, device="cpu")
            state[name] = stand_in.expand(linear[target].weight.shape)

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
    stand_ins = {id(model.get_parameter(name)) for name in layers}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) in stand_ins and name not in layers:
            raise UnimplementedError(
                f"'{folder}' lacks {name!r}, which is tied to a quantised layer"
            )
    model.name_or_path = model.config.name_or_path = os.fspath(folder)
    if model.can_generate() and Path(folder, "generation_config.json").is_file():
        model.generation_config = _transformers().GenerationConfig.from_pretrained(folder)
    _swap(model, layers)
    if dequantized:
        warnings.warn(
            f"these are dequantised to {dtype}, since each is not the weight of one linear layer: "
            f"{_listed(dequantized)}",
            stacklevel=2,
        )
    return model.to(device)
