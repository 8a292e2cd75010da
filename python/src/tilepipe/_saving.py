"""Makes a Transformers model's config tell how its layers are stored, for `save_pretrained`."""

from __future__ import annotations

import copy
import ctypes
import json
import sys
import warnings
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import nn

from ._layer_state import divisor_for
from ._library import library, name_of, properties_of
from ._tensors import BLOCK_FP8, type_name
from ._types import Sparse

if TYPE_CHECKING:
    from ._experts_module import Experts
    from ._holder import Holder
    from ._linear import Linear

# The member of a config that has the layers' options, and the model's own type.
SETTINGS = "tilepipe"
_OPTIONS = ("tokens", "input_scale", "batch_invariant", "constant_weights", "power_of_two_scales")
_BLOCK_FP8_SUFFIXES = ("", "_scale_inv")


def ask(about: str, **question: object) -> dict[str, Any]:
    """`tilepipe_model_ask`."""
    answer = ctypes.c_char_p()
    library.tilepipe_model_ask(json.dumps({"about": about, **question}).encode(), answer)
    return dict(json.loads(answer.value or b""))


def is_pretrained(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def layers_of(model: nn.Module) -> dict[str, Linear]:
    from ._linear import Linear

    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, Linear)}


def experts_of(model: nn.Module) -> dict[str, Experts]:
    from ._experts_module import Experts

    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, Experts)}


def plain_weights(model: nn.Module) -> list[tuple[str, list[int]]]:
    return [(name, list(p.shape)) for name, p in model.named_parameters(remove_duplicate=False)]


def quantized_weights(layers: dict[str, Linear]) -> list[tuple[str, list[int]]]:
    return [(f"{name}.weight", list(layer.stored.shape)) for name, layer in layers.items()]


def _oddity(layer: Linear) -> str | None:
    """What no scheme for its format would hold exactly."""
    weight = layer.stored
    if layer._was_conv1d:
        return "stands for a Conv1D"
    if isinstance(weight, Sparse):
        return None
    if weight.zero_points is not None:
        return "has zero points"
    if type_name(weight.values) == "float8_e5m2":
        return "is e5m2"
    if properties_of(weight.format).block_cols == 0 and weight.scales.itemsize != 4:
        return "has 16-bit scales for whole rows"
    if weight.tensor_scale is not None and divisor_for(weight.tensor_scale) is None:
        return "has a tensor scale that is the inverse of no f32"
    return None


def _in_other_classes(model: Any) -> list[str]:
    """The names of its plain linear layers in a model with a head if it has none, or without."""
    names = [name for name, m in model.base_model.named_modules() if isinstance(m, nn.Linear)]
    if model.base_model is model:
        return [f"{model.base_model_prefix}.{name}" for name in names]
    quantized = layers_of(model)
    return [name for name in names if name not in quantized]


def _scheme(model: Any, layers: dict[str, Linear], may_rename: bool) -> dict[str, Any]:
    """The library's answer: a scheme that Transformers loads, or the reason for a refusal."""
    if experts := experts_of(model):
        return {"refusal": f"the experts of {next(iter(experts))!r} are stacked and quantised"}
    formats = sorted({layer.format for layer in layers.values()})
    if len(formats) > 1:
        return {"refusal": f"the layers have several formats, {' and '.join(formats)}"}
    for name, layer in layers.items():
        if oddity := _oddity(layer):
            return {"refusal": f"{name!r} {oddity}"}
    parts: dict[str, Any] = {name: {} for name in model.config.sub_configs}
    scheme = ask(
        "scheme",
        format=formats[0],
        layers=quantized_weights(layers),
        others=plain_weights(model),
        config={
            **parts,
            "model_type": model.config.model_type,
            "architectures": [type(model).__name__],
        },
        round_scales_up=all(layer.power_of_two_scales for layer in layers.values()),
        plain_tokens=any(layer.tokens != formats[0] for layer in layers.values()),
    )
    if "refusal" in scheme:
        return scheme
    for name, layer in layers.items():
        now = layer._suffixes or (_BLOCK_FP8_SUFFIXES if formats[0] == BLOCK_FP8 else None)
        is_fixed = not may_rename or "weight" in layer._buffers  # As an `Fp8Linear`'s are.
        if is_fixed and now != tuple(scheme["suffixes"]):
            return {"refusal": f"it needs other names for the tensors of {name!r}"}
    if "ignore" in scheme["config"]:
        scheme["config"]["ignore"] += _in_other_classes(model)
        return scheme
    # Its own FP8 takes each of these for the start or the end of a name as well.
    plain = [*scheme["config"]["modules_to_not_convert"], *(model._keep_in_fp32_modules or ())]
    for name in layers:
        if any(name.endswith(each) or name.startswith(f"{each}.") for each in plain):
            return {"refusal": f"on a GPU it would take {name!r} to be plain"}
    return scheme


def _settings(layers: dict[str, nn.Module]) -> dict[str, Any]:
    chosen = {
        name: tuple((each, value) for each in _OPTIONS if (value := getattr(layer, each, None)))
        for name, layer in layers.items()
    }
    usual = Counter(chosen.values()).most_common(1)[0][0]
    exceptions = {name: dict(options) for name, options in chosen.items() if options != usual}
    return {"options": dict(usual), "layers": exceptions}


def _keep_layers_whole(model: Any, layers: dict[str, Linear]) -> None:
    """Transformers saves some weights split, joined or permuted, which would ruin packed ones."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter
    except ImportError:  # Before version 5 it did not.
        return
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
    backward = [c.reverse_transform() for c in conversions if isinstance(c, WeightConverter)]
    if experts_of(model) or any(
        c.rename_source_key(f"{name}.weight")[1] for c in backward for name in layers
    ):
        model._weight_conversions = []


def describe(model: Any, may_rename: bool = True) -> dict[str, Any]:
    """Names the layers' tensors for a scheme, puts that in the config, and returns it."""
    layers = layers_of(model)
    scheme = _scheme(model, layers, may_rename)
    _keep_layers_whole(model, layers)
    if may_rename:
        for layer in layers.values():
            layer._suffixes = tuple(scheme.get("suffixes", ())) or None
    # Transformers skips a `quant_method` that it does not know, but raises if there is none.
    quantization = scheme.get("config") or {
        "load_with": "tilepipe.load_model",
        "because": f"Transformers cannot load it: {scheme['refusal']}",
    }
    settings = _settings({**layers, **experts_of(model)})
    members = {"quantization_config": quantization, SETTINGS: settings}
    shared = model.config
    if any(getattr(shared, name, None) != value for name, value in members.items()):
        own = copy.copy(shared)  # Other models may have been made from the same object.
        own.update(members)
        for module in model.modules():
            if vars(module).get("config") is shared:
                module.config = own
    return scheme


def _call_of_save_pretrained() -> dict[str, Any] | None:
    """The variables of the one that is running on this thread."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == ("transformers.modeling_utils", "save_pretrained"):
            return dict(frame.f_locals)
        frame = frame.f_back
    return None


def amend_config(layer: Holder, may_rename: bool) -> None:
    """Within `save_pretrained`, has the model's first layer write config.json as things now stand.

    Transformers has no hook for this, and a layer that was swapped in by hand has no other way to
    reach its model. Without it, `from_pretrained` would take the values and drop their scales.
    """
    from ._holder import Holder

    call = _call_of_save_pretrained()
    if call is None:
        return
    model = call["self"]
    first = next((module for module in model.modules() if isinstance(module, Holder)), None)
    if first is not layer or getattr(model, "_hf_peft_config_loaded", False):
        return
    scheme = describe(model, may_rename)
    if not call.get("save_on_this_rank", call.get("is_main_process", True)):
        return
    config = copy.copy(model.config)
    if scheme.get("needs_bf16"):
        own_type = name_of(model.dtype)
        config.update(
            {"dtype": "bfloat16", SETTINGS: getattr(config, SETTINGS) | {"dtype": own_type}}
        )
    config.save_pretrained(call["save_directory"])
    if "refusal" in scheme and not may_rename:
        warnings.warn(
            f"load '{Path(call['save_directory'])}' with tilepipe.load_model; Transformers' "
            f"from_pretrained will refuse it, since {scheme['refusal']}",
            stacklevel=2,
        )
