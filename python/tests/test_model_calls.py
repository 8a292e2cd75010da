"""`quantize_model` and `load_model`, and what `save_pretrained` then writes."""

import copy
import ctypes
import json

import pytest
import torch
import transformers
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from safetensors.torch import load_file, save_file
from support import command, relative_error, same_bits
from test_checkpoints import calibrate
from test_models import OTHERS, TEXT, decoder, load, logits, quantize, save
from torch import nn
from torchao import quantization as ao

import tilepipe
from tilepipe import Fp8Linear, Linear, load_model, quantize_model
from tilepipe._library import library

TOKENS = torch.arange(3, 99, 20)[None]
AUTO = transformers.AutoModelForCausalLM
DOWN = "model.layers.0.mlp.down_proj"
REFUSED = "no `quant_method`"

# Unless a test expects a warning, it must get none of tilepipe's.
pytestmark = pytest.mark.filterwarnings("error::UserWarning:tilepipe")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def llama(inner=128, dtype=torch.bfloat16, **more):
    """Its layers have two shapes, and their biases are not 0."""
    more = {"num_hidden_layers": 1, "tie_word_embeddings": True, "mlp_bias": True, **more}
    model = AUTO.from_config(decoder(transformers.LlamaConfig, 128, inner, **more), dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.02)
    return model.eval()


def gpt2():
    sizes = {"vocab_size": 100, "n_positions": 8, "n_embd": 128, "n_inner": 128, "n_head": 2}
    config = transformers.GPT2Config(**sizes, n_layer=1, bos_token_id=1, eos_token_id=1)
    return AUTO.from_config(config, dtype=torch.bfloat16).eval()


def layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, Linear)}


def run(model):
    return logits(model, TOKENS)


def assert_same_state(got, expected):
    got, expected = got.state_dict(), expected.state_dict()
    assert got.keys() == expected.keys()
    for name in got:
        assert same_bits(got[name].flatten(), expected[name].flatten()), name


def check_saving(model, folder, refusal=None, kind=AUTO, **how):
    """`load_model` gives the same bits, and Transformers the same model or an error."""
    expected = run(model)
    if refusal is None:
        model.save_pretrained(folder, **how)
        assert relative_error(run(load(folder, kind)), expected) < 0.04
    else:
        with pytest.warns(UserWarning, match=f"will refuse it, since .*{refusal}"):
            model.save_pretrained(folder, **how)
        with pytest.raises(ValueError, match=REFUSED):
            kind.from_pretrained(folder)
    loaded = load_model(folder)
    assert layers(loaded).keys() == layers(model).keys()
    assert same_bits(run(loaded), expected)
    return loaded


@pytest.mark.parametrize(
    ("format", "most", "refusal"),
    [
        ("fp8-block", 0.08, None),
        ("nvfp4", 0.3, None),
        ("int4-group", 0.3, None),
        slow("mxfp4", 0.3, None),
        slow("mxfp8", 0.08, None),
        slow("fp8-row", 0.08, None),
        slow("int8-row", 0.03, None),
        slow("int4-group32", 0.3, None),
        slow("int4-row", 0.3, "no scheme for int4-row"),
        slow("int8-group", 0.03, "no scheme"),
        slow("int8-tensor", 0.03, "no scheme"),
        slow("fp8-group64", 0.08, "no scheme"),
        slow("fp8-tensor", 0.08, "no scheme"),
    ],
)
def test_a_llama_is_quantised_saved_and_loaded(tmp_path, format, most, refusal):
    model = llama()
    original = run(model)
    model.save_pretrained(tmp_path / "plain")
    assert quantize_model(model, format) is model
    assert len(layers(model)) == 7
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert 0 < relative_error(run(model), original) < most
    loaded = check_saving(model, tmp_path / "saved", refusal, max_shard_size="40KB")
    assert_same_state(loaded, model)
    if refusal is None:
        quantize(tmp_path / "plain", tmp_path / "command", format)
        assert_same_state(load_model(tmp_path / "command"), model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("format", ["nvfp4", "fp8-block", "int4-group"])
def test_a_model_keeps_its_type(tmp_path, format, dtype):
    model = quantize_model(llama(dtype=dtype), format)
    assert model.get_submodule(DOWN).weight.dtype == dtype
    assert check_saving(model, tmp_path).dtype == dtype


@pytest.mark.parametrize(
    ("format", "refusal"), [("fp8-block", None), slow("nvfp4", "whole groups")]
)
def test_ragged_layers(tmp_path, format, refusal):
    model = quantize_model(llama(inner=200), format)
    assert len(layers(model)) == 7
    check_saving(model, tmp_path, refusal)


def test_two_of_four_prunes_only_if_asked(tmp_path):
    model = llama()
    pruned = copy.deepcopy(model)
    for name, layer in pruned.model.layers.named_modules():
        if isinstance(layer, nn.Linear) and "down" not in name:
            layer.weight.data = tilepipe.prune(layer.weight.data)
    # The last layer fails, after the others were made.
    before = copy.deepcopy(pruned)
    with pytest.raises(ValueError, match=rf"'{DOWN}.weight': .*prune=True"):
        quantize_model(pruned, "sparse")
    assert_same_state(pruned, before)
    assert pruned.config.to_dict() == before.config.to_dict()

    down = pruned.get_submodule(DOWN)
    down.weight.data = tilepipe.prune(down.weight.data)
    quantize_model(model, "sparse", prune=True)
    assert relative_error(run(model), run(pruned)) < 0.01
    check_saving(model, tmp_path, "no scheme for sparse")


def test_gpt2_s_conv1d(tmp_path):
    model = gpt2()
    original = run(model)
    quantize_model(model, "fp8-block")
    assert len(layers(model)) == 4
    assert 0 < relative_error(run(model), original) < 0.08
    check_saving(model, tmp_path, "Conv1D")


def test_formats_and_options_may_differ_by_layer(tmp_path):
    model = llama()
    config = model.config
    quantize_model(
        model, "fp8-block", ignore=["mlp.*", r"re:.*\.(q|k)_proj$"], batch_invariant=True
    )
    assert [name[-6:] for name in layers(model)] == ["v_proj", "o_proj"]
    assert not hasattr(config, "quantization_config")
    check_saving(model, tmp_path / "one")
    quantize_model(model, "int4-group", ignore="o_proj")
    loaded = check_saving(model, tmp_path / "two", "several formats")
    invariant = [name[-6:] for name, layer in layers(loaded).items() if layer.batch_invariant]
    assert invariant == ["v_proj", "o_proj"]
    assert all(
        m.batch_invariant
        for m in layers(load_model(tmp_path / "two", batch_invariant=True)).values()
    )


@pytest.mark.parametrize(
    ("inner", "given_state", "refusal"),
    [(128, False, None), (128, True, None), (200, False, "names")],
)
def test_layers_swapped_by_hand(tmp_path, inner, given_state, refusal):
    model = llama(inner)
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.model.set_submodule(name, Fp8Linear.from_linear(layer))
    how = {"state_dict": model.state_dict()} if given_state else {}
    check_saving(model, tmp_path, refusal, **how)

    # As the first release saved it.
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"], config["tilepipe"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert same_bits(run(load_model(tmp_path)), run(model))


def test_a_plain_layer_stays_plain_with_or_without_the_head(tmp_path):
    model = quantize_model(llama(), "nvfp4", ignore="down_proj")
    for saved, kind in ((model, transformers.AutoModel), (model.model, AUTO)):
        saved.save_pretrained(tmp_path)
        down = load(tmp_path, kind).base_model.layers[0].mlp.down_proj
        assert same_bits(down.weight, model.get_submodule(DOWN).weight)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
def test_quantised_tokens_and_their_scales_are_saved(tmp_path, arch):
    model = llama()
    original = run(model)
    with tilepipe.use_simulator(arch, sms=4):
        quantize_model(model, "nvfp4", tokens="nvfp4", input_scale=2**-7)
        model.save_pretrained(tmp_path)
        assert same_bits(run(load_model(tmp_path)), run(model))
        assert not same_bits(run(load_model(tmp_path, input_scale=0.01)), run(model))
        assert relative_error(run(model), original) < 0.3


def test_a_microscaled_model_is_bf16_for_transformers_alone(stored, tmp_path):
    with tilepipe.use_simulator(None):
        load_model(stored, dtype=torch.float32).save_pretrained(tmp_path)
        assert load_model(tmp_path).dtype == torch.float32
    assert same_bits(run(load(tmp_path)), run(load(stored)))


def test_a_calibrated_scale_goes_with_its_tokens(stored, tmp_path):
    tensors = load_file(stored / "model.safetensors")
    tensors[f"{DOWN}.input_global_scale"] = torch.tensor([4.0])
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((stored / "config.json").read_text())
    with tilepipe.use_simulator(None):
        assert load_model(tmp_path, tokens="nvfp4").get_submodule(DOWN).input_scale == 1 / 4
        assert load_model(tmp_path).get_submodule(DOWN).input_scale is None


def test_a_head_swapped_by_hand(tmp_path):
    model = quantize_model(llama(), "fp8-block")
    model.lm_head = Fp8Linear.from_linear(model.lm_head)
    check_saving(model, tmp_path, "'lm_head.weight' to be plain")


def test_any_module_is_taken_and_what_cannot_be_swapped_stays():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with torch.device("meta"):
        names = ("a", "tied", "twin", "gate", "lm_head")
        model = nn.ModuleDict({name: nn.Linear(128, 128) for name in names})
        model.update({"own": Scaled(128, 128), "attention": nn.MultiheadAttention(128, 2)})
    model.twin.weight = model.tied.weight
    bias, calls = model.a.bias, []
    model.a.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(
        UserWarning, match="not quantised, 'attention.out_proj.weight', 'own.weight'"
    ):
        quantize_model(model, "mxfp4")
    assert list(layers(model)) == ["a"]
    assert model.a.bias is bias
    assert model.a(torch.empty(3, 128, device="meta")).shape == (3, 128)
    assert calls == [1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "fp5"}, ValueError, "format is 'fp5'"),
        ({"ignore": ["qq_proj"]}, ValueError, "'qq_proj' matches no weight"),
        ({"ignore": ["re:("]}, ValueError, "no regular expression"),
        ({"ignore": [3]}, ValueError, r"ignore is \[3\]"),
        ({"ignore": "*"}, ValueError, "no linear layer inside it left"),
        ({"prune": True}, ValueError, "prune is set"),
        ({"tokens": "fp5"}, ValueError, "tokens is 'fp5'"),
        ({"tokens": "int8-row"}, tilepipe.Error, "int8-row"),
        ({"batch_invariants": True}, TypeError, "batch_invariants"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = llama()
    with pytest.raises(error, match=message):
        quantize_model(model, **{"format": "nvfp4", **arguments})
    assert not layers(model)
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize(
    ("question", "message"),
    [
        (None, "question is null"),
        (b"[", "not the JSON that"),
        (b'{"about": "weather"}', 'about is "weather"'),
        (b'{"about": "layers", "ignore": [], "weights": [["a"]]}', "not the JSON that"),
        (b'{"about": "scheme", "format": "fp5"}', "format is 'fp5'"),
    ],
)
def test_the_library_refuses_a_bad_question(question, message):
    with pytest.raises(ValueError, match=message):
        library.tilepipe_model_ask(question, ctypes.c_char_p())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    model = llama()
    model.generation_config.max_new_tokens = 2
    model.save_pretrained(folder / "plain")
    quantize(folder / "plain", folder / "small", "nvfp4")
    return folder / "small"


def test_loading_needs_no_device_and_makes_no_dense_layer(stored):
    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and not result.is_meta:
                self.largest = max(self.largest, result.untyped_storage().nbytes())
            return result

    with tilepipe.use_simulator(None), Watch() as watch, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # The watch is of one thread.
        model = load_model(stored)
    assert watch.largest == model.lm_head.weight.nbytes < 128 * 128 * 2
    assert not model.training
    weight = tilepipe.Checkpoint(stored).read(f"{DOWN}.weight")
    assert same_bits(model.get_submodule(DOWN).stored.values, weight.values)
    assert relative_error(run(model), run(load(stored))) < 0.02
    assert model.generate(TOKENS[:, :4]).shape == (1, 6)
    with pytest.raises(ValueError, match="Transformers has quantised"):
        quantize_model(load(stored), "nvfp4")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, _: t.pop("model.norm.weight"), r"it lacks 'model\.norm\.weight'"),
        (lambda t, _: t.pop(f"{DOWN}.bias"), f"it lacks '{DOWN}.bias'"),
        (lambda t, _: [t.pop(n) for n in list(t) if f"{DOWN}.w" in n], f"lacks '{DOWN}.weight'"),
        (lambda t, _: t.pop(f"{DOWN}.weight_scale"), DOWN),
        (lambda t, _: t.update(extra=torch.ones(1)), "it also has 'extra'"),
        (lambda _, c: c.update(num_hidden_layers=0), "it also has 'model.layers.0"),
        (lambda _, c: c.update(intermediate_size=64), r"shape \[128, 128\]; the config needs"),
        (lambda _, c: c.update(architectures=["Novel"]), r"\['Novel'\].*give a model_class"),
        (
            lambda _, c: c["quantization_config"].update(
                transform_config={"config_groups": {"u": {"apply": [{"location": "input"}]}}}
            ),
            "transforms that run with the model",
        ),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(stored, tmp_path, change, message):
    tensors = load_file(stored / "model.safetensors")
    config = json.loads((stored / "config.json").read_text())
    change(tensors, config)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with tilepipe.use_simulator(None), pytest.raises(tilepipe.Error, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("preset", "refusal"),
    [
        ("W4A16", None),
        slow("W4A16_ASYM", "zero points"),
        *(slow(preset, None) for preset in ("NVFP4A16", "MXFP4A16", "FP8_DYNAMIC")),
        slow("FP8_BLOCK", None),
        slow("W8A16", None),
        slow("FP8", "no scheme"),
    ],
)
@torch.no_grad()
def test_a_folder_of_compressed_tensors(tmp_path, preset, refusal):
    model = llama()
    groups = {"group_0": ct.preset_name_to_scheme(preset, ["Linear"])}
    ct.apply_quantization_config(
        model, ct.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    for layer in model.model.modules():
        if isinstance(layer, nn.Linear):
            calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "theirs")
    compressor.update_config(tmp_path / "theirs")

    ours, theirs = load_model(tmp_path / "theirs"), load(tmp_path / "theirs")
    run(theirs)  # This decompresses it.
    for module in theirs.modules():
        module.quantization_enabled = False
    assert len(layers(ours)) == 7
    assert relative_error(run(ours), run(theirs)) < 0.04
    check_saving(ours, tmp_path / "ours", refusal)


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_a_folder_of_torchao(tmp_path, recipe):
    llama().save_pretrained(tmp_path / "plain")
    config = transformers.TorchAoConfig(getattr(ao, recipe)(version=2))
    theirs = AUTO.from_pretrained(tmp_path / "plain", quantization_config=config)
    theirs.save_pretrained(tmp_path / "theirs")
    ours = load_model(tmp_path / "theirs")
    assert same_bits(
        ours.get_submodule(DOWN).stored.values, theirs.get_submodule(DOWN).weight.qdata
    )
    assert relative_error(run(ours), run(theirs)) < 0.02
    check_saving(ours, tmp_path / "ours")


@pytest.mark.parametrize(
    ("format", "refusal"), [("nvfp4", "can drop"), slow("fp8-block", None), slow("fp8-row", None)]
)
def test_stacked_experts_stay_plain_if_asked(tmp_path, format, refusal):
    source = save(tmp_path / "source", OTHERS["qwen3-moe"]())
    quantize(source, tmp_path / "small", format)
    command("dequantize", "--in", tmp_path / "small", "--out", tmp_path / "plain")
    model = load_model(tmp_path / "small", plain_experts=True)
    plain = load(tmp_path / "plain")
    assert len(layers(model)) == 4
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight, plain.get_parameter(name), rtol=2**-7, atol=0)
    check_saving(model, tmp_path / "again", refusal)
    quantize_model(plain, format, ignore="experts")
    assert layers(plain).keys() == layers(model).keys()
    assert dict(plain.named_parameters()).keys() == dict(model.named_parameters()).keys()


def test_gpt_oss_s_experts_are_turned_as_transformers_holds_them(tmp_path):
    model = AUTO.from_config(OTHERS["gpt-oss"](), dtype=torch.bfloat16)
    tensors = {name: tensor for name, tensor in model.state_dict().items() if tensor.dim() < 3}
    for name in model.state_dict().keys() - tensors.keys():
        experts, k, n = model.get_parameter(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16)).byte()
        tensors[f"{name}_scales"] = torch.randint(118, 123, (experts, n, k // 32)).byte()
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    ours = load_model(tmp_path, model_class=type(model), plain_experts=True)
    plainly = transformers.Mxfp4Config(dequantize=True)
    assert_same_state(ours, AUTO.from_pretrained(tmp_path, quantization_config=plainly))


def llava():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=1, image_size=32)
    text = decoder(transformers.LlamaConfig, inner=128, num_hidden_layers=1)
    return transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["fp8-block", "nvfp4"])
@pytest.mark.parametrize("family", ["bert", "t5", "llava", "nomic-bert"])
def test_other_families(tmp_path, family, format):
    """T5 reads its layers' `weight`, Llava's are renamed in a file, and Nomic's are joined."""
    sizes = {"vocab_size": 100, "hidden_size": 128, "intermediate_size": 128}
    config, kind = {
        "bert": (OTHERS["bert"], transformers.AutoModelForMaskedLM),
        "t5": (OTHERS["t5"], transformers.AutoModelForSeq2SeqLM),
        "llava": (llava, transformers.AutoModelForImageTextToText),
        "nomic-bert": (
            lambda: transformers.NomicBertConfig(
                **sizes, num_hidden_layers=1, num_attention_heads=4
            ),
            transformers.AutoModelForMaskedLM,
        ),
    }[family]
    model = load(save(tmp_path / "source", config(), kind), kind)
    original = run(model)
    quantize_model(model, format, ignore=["*vision*"] if family == "llava" else [])
    assert 0 < relative_error(run(model), original) < 0.3
    if (family, format) != ("t5", "nvfp4"):
        refusal = r"take '.*\.wo' to be plain" if family == "t5" else None
        check_saving(model, tmp_path / "saved", refusal, kind)
        return
    model.save_pretrained(tmp_path / "saved")
    assert same_bits(run(load_model(tmp_path / "saved")), run(model))
    with pytest.raises(AttributeError, match="weight"):
        run(kind.from_pretrained(tmp_path / "saved"))


@pytest.mark.exhaustive
def test_a_real_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = AUTO.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids[:, :16]
    original = logits(model, tokens)

    def divergence(first, second):
        change = first.log_softmax(-1) - second.log_softmax(-1)
        return (first.softmax(-1) * change).sum(-1).mean().item()

    with tilepipe.use_simulator(checks=False, sms=4):
        ours = logits(quantize_model(model, "nvfp4"), tokens)
        model.save_pretrained(tmp_path)
        assert same_bits(logits(load_model(tmp_path), tokens), ours)
    lost, apart = divergence(original, ours), divergence(ours, logits(load(tmp_path), tokens))
    print(
        f"{len(layers(model))} layers; {lost:.4f} nats a token lost, {apart:.4f} from Transformers"
    )
    assert 0 < lost < 0.5
    assert apart < lost / 20
