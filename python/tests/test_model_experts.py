"""`Experts`, and the mixtures of experts that `load_model` and `quantize_model` make with it."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import command, normal, relative_error, same_bits
from test_model_calls import AUTO, assert_same_state, check_saving, run, slow
from test_models import decoder, load, quantize
from torch.utils._python_dispatch import TorchDispatchMode

import tilepipe
from tilepipe import Experts, load_model, quantize_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tilepipe")
exhaustive = pytest.mark.exhaustive

PATH = "model.layers.0.mlp.experts"
COUNT = 11  # So that the names' order is not the experts'.
REFUSAL = "stacked and quantised"
NOT_ATTENTION = ["--ignore", "*.self_attn.*"]
# Both sides round to bf16 several times. fp8-block also rounds the rows of both products to e4m3.
ERROR, FP8_ERROR = 0.02, 0.08


def moe(family="qwen3", inner=128, dtype=torch.bfloat16, **more):
    """Its experts decide its logits, and each expert and each half has a size of its own."""
    kind, sizes = {
        "qwen3": (transformers.Qwen3MoeConfig, {"num_experts": COUNT}),
        "mixtral": (transformers.MixtralConfig, {"num_local_experts": COUNT}),
        "gpt-oss": (transformers.GptOssConfig, {"num_local_experts": COUNT, "swiglu_limit": 1.5}),
        "deepseek": (
            transformers.DeepseekV3Config,
            {"n_routed_experts": COUNT, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
            | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 32},
        ),
    }[family]
    if family in ("qwen3", "deepseek"):
        sizes["moe_intermediate_size"] = inner
    config = decoder(kind, 128, inner, num_hidden_layers=1, num_experts_per_tok=2, **sizes, **more)
    if family == "deepseek":
        config.num_key_value_heads = config.num_attention_heads
    model = AUTO.from_config(config, dtype=dtype).eval()
    for name, weight in model.get_submodule(PATH).named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(std=0.3)
        else:
            for part in weight.data.chunk(2, 1):
                part *= 2 + 3 * torch.rand(COUNT, 1, 1)
    return model


def written(folder, model, format, *flags):
    """By the command. Plain attention keeps the routing the same as Transformers'."""
    model.save_pretrained(folder / "source")
    quantize(folder / "source", folder / "small", format, *NOT_ATTENTION, *flags)
    return folder / "small"


def dequantized(folder):
    command("dequantize", "--in", folder, "--out", folder.with_name("plain"))
    return load(folder.with_name("plain"))


def edit(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_narrow(model, bits):
    """Scales and their padding take the rest."""
    experts = model.get_submodule(PATH)
    assert isinstance(experts, Experts)
    numbers = 3 * COUNT * experts.hidden_dim * experts.intermediate_dim
    held = sum(part.untyped_storage().nbytes() for part in experts.buffers())
    assert bits <= 8 * held / numbers < bits + 1.1
    assert all(name.endswith("bias") for name, _ in experts.named_parameters())


def assert_same_weights(got, expected):
    for name, weight in expected.named_parameters():
        torch.testing.assert_close(got.get_parameter(name), weight, rtol=2**-7, atol=0, msg=name)


class Watch(TorchDispatchMode):
    """Finds the most numbers in any wide tensor that is made."""

    largest = 0

    def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not result.is_meta and result.itemsize > 1:
            self.largest = max(self.largest, result.untyped_storage().nbytes() // result.itemsize)
        return result


def test_nvfp4_experts_keep_their_bytes_and_every_tensor_scale(tmp_path, monkeypatch):
    folder = written(tmp_path, moe(), "nvfp4")

    def rescale_values(tensors):
        for i in range(COUNT):
            tensors[f"{PATH}.{i}.up_proj.weight_global_scale"] *= 0.3 + i / 4

    edit(folder, rescale_values)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # The watch is of one thread.
    with tilepipe.use_simulator(None), Watch() as watch:
        assert_narrow(load_model(folder), 4)
    assert watch.largest <= 128 * 128  # As a matrix of the attention.

    model, plain = load_model(folder), dequantized(folder)
    assert_narrow(model, 4)
    values = tilepipe.Checkpoint(folder).read(f"{PATH}.10.up_proj.weight").values
    assert same_bits(model.get_submodule(PATH).gate_up_proj.stored.values[10, 128:], values)
    assert relative_error(run(model), run(plain)) < ERROR
    assert_same_state(check_saving(model, tmp_path / "saved", REFUSAL), model)
    for each in (folder, tmp_path / "saved"):
        assert_same_weights(load_model(each, plain_experts=True), plain)


@pytest.mark.parametrize(
    ("family", "format", "inner", "stacked_as", "bits"),
    [
        slow("qwen3", "fp8-block", 128, "fp8-128x128", 8),
        slow("qwen3", "fp8-block", 192, "fp8-1x128", 8),
        slow("qwen3", "nvfp4", 128, "nvfp4", 4),
        slow("qwen3", "int4-group", 128, "int4-group128", 4),
        slow("mixtral", "fp8-row", 128, "fp8-row", 8),
        slow("deepseek", "fp8-block", 128, "fp8-128x128", 8),
    ],
)
def test_the_command_s_folder_and_quantize_model_agree(
    tmp_path, family, format, inner, stacked_as, bits
):
    source = moe(family, inner)
    folder = written(tmp_path, source, format)
    model = load_model(folder)
    assert_narrow(model, bits)
    assert model.get_submodule(PATH).gate_up_proj.format == stacked_as
    most = FP8_ERROR if format == "fp8-block" else ERROR
    assert relative_error(run(model), run(dequantized(folder))) < most
    quantize_model(source, format, ignore="*.self_attn.*")
    assert_same_state(source.get_submodule(PATH), model.get_submodule(PATH))
    assert_same_state(check_saving(source, tmp_path / "saved", REFUSAL), source)


@exhaustive
@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
def test_stacks_under_the_model_s_own_names(tmp_path, family):
    """gpt-oss's are then [E, K, N], with blocks that the op cannot take."""
    source = moe(family)
    source.save_pretrained(tmp_path / "small", save_original_format=False)

    def quantise_stacks(tensors):
        for name in (f"{PATH}.gate_up_proj", f"{PATH}.down_proj"):
            tensors.update(tilepipe.quantize(tensors[name], "nvfp4").to_tensors(name))

    edit(tmp_path / "small", quantise_stacks)
    plain = dequantized(tmp_path / "small")
    if family == "gpt-oss":
        with pytest.warns(UserWarning, match="dequantised"):
            assert_same_weights(load_model(tmp_path / "small"), plain)
    else:
        model = load_model(tmp_path / "small")
        assert_narrow(model, 4)
        assert relative_error(run(model), run(plain)) < ERROR


@exhaustive
def test_gpt_oss_as_it_is_published(tmp_path):
    source = moe("gpt-oss")
    tensors = {name: tensor for name, tensor in source.state_dict().items() if tensor.dim() < 3}
    for name in source.state_dict().keys() - tensors.keys():
        _, k, n = source.get_parameter(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (COUNT, n, k // 32, 16)).byte()
        tensors[f"{name}_scales"] = torch.randint(120, 124, (COUNT, n, k // 32)).byte()
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    source.config.update({"quantization_config": {"quant_method": "mxfp4"}})
    source.config.architectures = [type(source).__name__]
    source.config.save_pretrained(tmp_path)

    model = load_model(tmp_path)
    assert_narrow(model, 4)
    blocks = tensors[f"{PATH}.down_proj_blocks"].flatten(2)
    assert same_bits(model.get_submodule(PATH).down_proj.stored.values, blocks)
    plainly = transformers.Mxfp4Config(dequantize=True)
    plain = AUTO.from_pretrained(tmp_path, quantization_config=plainly)
    assert relative_error(run(model), run(plain)) < ERROR
    assert_same_state(check_saving(model, tmp_path / "saved", REFUSAL), model)
    assert_same_state(load_model(tmp_path / "saved", plain_experts=True), plain)


@pytest.mark.parametrize(
    ("family", "format", "more"),
    [
        slow("gpt-oss", "mxfp4", {}),
        slow("gpt-oss", "nvfp4", {"dtype": torch.float32}),
        slow("qwen3", "nvfp4", {"dtype": torch.float16}),
        slow("qwen3", "int8-tensor", {"hidden_act": "relu"}),
        slow("qwen3", "int8-row", {"hidden_act": "gelu", "dtype": torch.float16}),
        slow("qwen3", "int8-row", {"hidden_act": "gelu_pytorch_tanh"}),
    ],
    ids=str,
)
def test_quantised_experts_compute_what_their_numbers_do(tmp_path, family, format, more):
    model = moe(family, **more)
    original = run(model)
    quantize_model(model, format, ignore="*.self_attn.*")
    assert 0 < relative_error(run(model), original) < 0.4
    assert check_saving(model, tmp_path, REFUSAL).dtype == model.dtype
    assert relative_error(run(model), run(load_model(tmp_path, plain_experts=True))) < ERROR


@exhaustive
@pytest.mark.parametrize("inner", [128, 192])
def test_options_reach_the_experts_and_are_saved(tmp_path, inner):
    options = {"batch_invariant": True, "power_of_two_scales": True}
    model = quantize_model(moe(inner=inner), "fp8-block", constant_weights=True, **options)
    experts = check_saving(model, tmp_path / "saved", REFUSAL).get_submodule(PATH)
    assert {name: getattr(experts, name) for name in options} == options
    with pytest.raises(ValueError, match="power_of_two_scales is set"):
        load_model(written(tmp_path, moe(inner=inner), "fp8-block"), power_of_two_scales=True)


@exhaustive
def test_a_model_without_its_head_and_deepseek_s_scales(tmp_path):
    folder = written(
        tmp_path, moe(tie_word_embeddings=True), "fp8-block", "--scale-rule", "round-up"
    )
    model = load_model(folder)
    assert model.get_submodule(PATH).power_of_two_scales
    with pytest.warns(UserWarning, match=REFUSAL):
        model.model.save_pretrained(tmp_path / "base")
    assert_same_state(load_model(tmp_path / "base", model_class=type(model)), model)


@exhaustive
@pytest.mark.parametrize("why", ["activation", "gate", "forward", "slope", "sparse", "half"])
def test_quantize_model_leaves_what_it_is_not_sure_of(why):
    model = (
        moe("gpt-oss")
        if why == "slope"
        else moe(hidden_act="mish" if why == "activation" else "silu")
    )
    experts = model.get_submodule(PATH)
    if why == "gate":
        experts._apply_gate = lambda both: both[..., :128]
    elif why == "forward":
        experts.__class__ = type("Own", (type(experts),), {"forward": lambda _, x, *rest: x})
    elif why == "slope":
        experts.alpha = 1.0
    how = {"sparse": {"format": "sparse", "prune": True}, "half": {"ignore": "down_proj"}}
    with pytest.warns(UserWarning, match=r"not quantised, .*experts\.gate_up_proj'"):
        quantize_model(model, **{"format": "nvfp4", **how.get(why, {})})
    assert model.get_submodule(PATH) is experts


@exhaustive
def test_ignored_experts_train_and_a_later_call_takes_them():
    model = quantize_model(moe(), "nvfp4", ignore="experts")
    tokens = torch.arange(3)[None]
    model(tokens).logits.sum().backward()
    assert model.get_submodule(PATH).down_proj.grad.any()
    with pytest.raises(TypeError, match="constant_weights"):
        quantize_model(model, "nvfp4", constant_weights=True)
    assert_narrow(quantize_model(model, "nvfp4"), 4)
    with pytest.raises(NotImplementedError, match="no autograd formula for expert_layer"):
        model(tokens).logits.sum().backward()
    with pytest.raises(ValueError, match=r"left to quantise$"):
        quantize_model(model, "nvfp4", ignore="experts")


@exhaustive
@pytest.mark.parametrize("why", ["activation", "a plain expert", "two formats"])
def test_load_model_dequantises_what_it_is_not_sure_of(tmp_path, why):
    flags = ["--ignore", "experts.3.up_proj"] if why == "a plain expert" else []
    model = moe(hidden_act="mish" if why == "activation" else "silu")
    folder = written(tmp_path, model, "fp8-block", *flags)
    if why == "two formats":
        name = f"{PATH}.3.up_proj.weight"
        other = tilepipe.quantize(normal(128, 128), "int8-row").to_tensors(name)
        edit(folder, lambda tensors: (tensors.pop(f"{name}_scale_inv"), tensors.update(other)))
    with pytest.warns(UserWarning, match=r"dequantised to torch.bfloat16, .*experts\.0\.down_proj"):
        assert_same_weights(load_model(folder), dequantized(folder))


@exhaustive
def test_experts_that_do_not_fit_are_refused(tmp_path):
    folder = written(tmp_path, moe(), "nvfp4")
    with pytest.warns(UserWarning, match=REFUSAL):
        load_model(folder).save_pretrained(tmp_path / "saved")
    edit(tmp_path / "saved", lambda tensors: tensors.pop(f"{PATH}.value_tensor_scale"))
    with pytest.raises(ValueError, match=f"lacks '{PATH}.value_tensor_scale'"):
        load_model(tmp_path / "saved")

    edit(folder, lambda t: [t.pop(name) for name in list(t) if ".4.down_proj" in name])
    with pytest.raises(ValueError, match=r"has 10 experts such as .*; the config needs 11"):
        load_model(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"moe_intermediate_size": 64}))
    with pytest.raises(ValueError, match=r"shape \[128, 128\]; the config needs \[64, 128\]"):
        load_model(folder)


@exhaustive
def test_the_module_by_itself(device):
    def weights():
        return [tilepipe.quantize(normal(COUNT, n, 128) / 8, "nvfp4") for n in (256, 128)]

    (up, down), scale = weights(), torch.rand(COUNT) / 1000
    inputs = normal(5, 128), torch.randint(COUNT, (5, 2)), torch.rand(5, 2)
    expected = tilepipe.expert_layer(*inputs, up, down, value_tensor_scale=scale)
    experts, other = Experts(up, down, value_tensor_scale=scale), Experts(*weights())
    blank = copy.deepcopy(other).to("meta").to_empty(device=device)
    for each in (other, blank):
        each.load_state_dict(experts.state_dict())
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    copies = copy.deepcopy(experts).half(), pickle.loads(pickle.dumps(experts))
    for each in (experts, other, blank, compiled, *copies):
        assert same_bits(each(*inputs), expected)

    with pytest.raises(TypeError, match="up is a Tensor"):
        Experts(normal(COUNT, 256, 128), down)
    with pytest.raises(ValueError, match=r"up has the shape \[11, 128, 128\] and down"):
        Experts(down, down)
    with pytest.raises(ValueError, match="activation is 'mish'"):
        Experts(up, down, activation="mish")
    with pytest.raises(ValueError, match="up_bias"):
        Experts(up, down, up_bias=normal(COUNT, 3))
