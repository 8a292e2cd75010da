"""Whole models go through the command, and Transformers loads what it writes."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import CommandError, command, relative_error

import tilepipe

# The flags, and the most by which the logits of a random model of two layers may move.
FORMATS = {
    "fp8-block": (["fp8-block"], 0.08),
    "fp8-block-ue8m0": (["fp8-block", "--scale-rule", "round-up"], 0.08),
    "mxfp8": (["mxfp8"], 0.08),
    "mxfp4": (["mxfp4"], 0.3),
    "nvfp4": (["nvfp4"], 0.3),
    "fp8-row": (["fp8-row"], 0.08),
    "int8-row": (["int8-row"], 0.03),
    "int4-group": (["int4-group"], 0.3),
}
SIZES = {"whole": (128, 256), "ragged": (160, 128 + 72)}
TOKENS = torch.arange(3, 99, 4)[None]


def save(folder, config, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="200KB")
    return folder


def decoder(kind, hidden=128, inner=256, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": 100, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return kind(**sizes, **heads, **{"num_hidden_layers": 2, **more})


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    return {
        name: save(
            tmp_path_factory.mktemp(name),
            decoder(transformers.LlamaConfig, *sizes, tie_word_embeddings=True),
        )
        for name, sizes in SIZES.items()
    }


@torch.no_grad()
def load(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model, tokens=TOKENS):
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **more).logits.float()


def quantize(source, out, format, *flags):
    return command("quantize", "--in", source, "--out", out, "--format", format, *flags)


def quantized_names(folder):
    checkpoint = tilepipe.Checkpoint(folder)
    return {name for name in checkpoint.names() if checkpoint.describe(name).format != "bf16"}


def round_trip(
    source,
    folder,
    flags,
    kind=transformers.AutoModelForCausalLM,
    tokens=TOKENS,
    warns=False,
    noise=0.02,
):
    """The logits of the quantised model, which must be the model that `dequantize` makes of it."""
    assert ("warning: Transformers" in quantize(source, folder / "small", *flags).stderr) == warns
    command("dequantize", "--in", folder / "small", "--out", folder / "plain")
    small, plain = load(folder / "small", kind), load(folder / "plain", kind)
    assert not hasattr(plain.config, "quantization_config")
    result = logits(small, tokens)  # This decompresses it.

    # The tools round a scale, or their product, to bf16 before the weight.
    theirs = small.state_dict()
    for name, weight in plain.state_dict().items():
        torch.testing.assert_close(theirs[name], weight, rtol=2**-7, atol=0, msg=name)
    # `dequantize` knows nothing of the rounding of activations.
    for module in small.modules():
        module.quantization_enabled = False
    assert relative_error(logits(small, tokens), logits(plain, tokens)) < noise
    return result


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("format", FORMATS)
def test_transformers_loads_a_quantised_llama(llamas, tmp_path, format, size):
    flags, most = FORMATS[format]
    got = round_trip(llamas[size], tmp_path, flags)
    assert 0 < relative_error(got, logits(load(llamas[size]))) < most

    # Groups must be whole. In a ragged layer K is 160 five times, 200 once and 128 once.
    fit = {"int4-group": 1, "mxfp8": 6, "mxfp4": 6, "nvfp4": 6} if size == "ragged" else {}
    assert len(quantized_names(tmp_path / "small")) == 2 * fit.get(format, 7)
    assert (tmp_path / "small/model.safetensors.index.json").is_file()
    assert (tmp_path / "small/generation_config.json").is_file()


@pytest.mark.parametrize("format", ["fp8-block", "nvfp4"])
def test_ignored_weights_stay_as_they_are(llamas, tmp_path, format):
    ignore = ["--ignore", "*.layers.0.*", "--ignore", r"re:.*\.(q|k)_proj$", "--ignore", "up_proj"]
    round_trip(llamas["whole"], tmp_path, [format, *ignore])
    rest = ["self_attn.v_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.down_proj"]
    assert quantized_names(tmp_path / "small") == {f"model.layers.1.{n}.weight" for n in rest}
    name = "model.layers.0.mlp.down_proj.weight"
    before, after = (tilepipe.Checkpoint(path) for path in (llamas["whole"], tmp_path / "small"))
    assert torch.equal(before.read(name), after.read(name))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "format",
    ["nvfp4", *(pytest.param(f, marks=pytest.mark.exhaustive) for f in FORMATS if f != "nvfp4")],
)
def test_models_of_other_types_run(tmp_path, format, dtype):
    config = decoder(transformers.Qwen2Config, num_hidden_layers=1)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(
        tmp_path / "source"
    )
    flags, most = FORMATS[format]
    got = round_trip(tmp_path / "source", tmp_path, flags)
    assert 0 < relative_error(got, logits(load(tmp_path / "source"))) < most


@pytest.mark.parametrize("ignore", ["*vision*", "language_model.*.layers.0.*"])
def test_parts_that_transformers_renames_stay_ignored(tmp_path, ignore):
    vision = transformers.CLIPVisionConfig(
        hidden_size=128,
        intermediate_size=136,
        num_hidden_layers=1,
        num_attention_heads=4,
        image_size=32,
    )
    config = transformers.LlavaConfig(
        text_config=decoder(transformers.LlamaConfig), vision_config=vision, image_token_index=1
    )
    kind = transformers.AutoModelForImageTextToText
    round_trip(
        save(tmp_path / "source", config, kind), tmp_path, ["nvfp4", "--ignore", ignore], kind
    )


def test_a_pattern_that_matches_nothing_is_refused(llamas, tmp_path):
    with pytest.raises(CommandError, match=r"exit 2: .*'qq_proj' matches no weight"):
        quantize(llamas["whole"], tmp_path / "small", "nvfp4", "--ignore", "qq_proj")
    assert not list(tmp_path.iterdir())


# Every token goes to every expert, so that no rounding changes its route.
EXPERTS = {"num_hidden_layers": 1, "num_experts_per_tok": 4}
OTHERS = {
    "qwen3-moe": lambda: decoder(
        transformers.Qwen3MoeConfig, num_experts=4, moe_intermediate_size=128, **EXPERTS
    ),
    "mixtral": lambda: decoder(transformers.MixtralConfig, num_local_experts=4, **EXPERTS),
    "gpt-oss": lambda: decoder(transformers.GptOssConfig, num_local_experts=4, **EXPERTS),
    "bert": lambda: transformers.BertConfig(
        vocab_size=100,
        hidden_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=256,
    ),
    "t5": lambda: transformers.T5Config(
        vocab_size=100, d_model=128, d_kv=32, d_ff=256, num_layers=1, num_heads=4
    ),
}
KINDS = {"bert": transformers.AutoModelForMaskedLM, "t5": transformers.AutoModelForSeq2SeqLM}


PACKED = ["mxfp4", "nvfp4", "int4-group"]
# What Transformers cannot load as it is, however it is written.
MISREAD = {"t5": PACKED} | {
    name: ["mxfp8", "nvfp4", "int8-row"] for name in ("qwen3-moe", "mixtral")
}
FAILURES = (AssertionError, AttributeError, RuntimeError)


def check_warning_is_true(source, folder, flags, kind=transformers.AutoModelForCausalLM):
    """This fails once Transformers is mended, and the warning can go."""
    assert "warning: Transformers" in quantize(source, folder / "warned", *flags).stderr
    with pytest.raises(FAILURES):
        round_trip(source, folder, flags, kind, warns=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", OTHERS)
def test_other_families(tmp_path, family, format):
    flags, most = FORMATS[format]
    kind = KINDS.get(family, transformers.AutoModelForCausalLM)
    source = save(tmp_path / "source", OTHERS[family](), kind)
    original = logits(load(source, kind))
    if format not in MISREAD.get(family, []):
        assert 0 < relative_error(round_trip(source, tmp_path, flags, kind), original) < most
        return
    check_warning_is_true(source, tmp_path, flags, kind)
    assert 0 < relative_error(logits(load(tmp_path / "plain", kind)), original) < most
    if family == "t5":
        advice = transformers.CompressedTensorsConfig(dequantize=True)
        model = kind.from_pretrained(tmp_path / "small", quantization_config=advice)
        assert 0 < relative_error(logits(model), original) < most


@pytest.mark.parametrize(
    ("inner", "flags", "loads"),
    [
        (128, ["fp8-block", "--ignore", "down_proj"], True),
        (128, ["nvfp4"], False),
        (128, ["int4-group", "--ignore", "down_proj"], False),
        pytest.param(128, ["fp8-row", "--ignore", "down_proj"], True, marks=pytest.mark.exhaustive),
        pytest.param(128, ["mxfp8", "--ignore", "experts.*"], True, marks=pytest.mark.exhaustive),
        pytest.param(144, ["fp8-block"], False, marks=pytest.mark.exhaustive),
        pytest.param(144, ["mxfp4"], False, marks=pytest.mark.exhaustive),
    ],
)
def test_experts_load_or_come_with_a_warning(tmp_path, inner, flags, loads):
    config = OTHERS["qwen3-moe"]()
    config.moe_intermediate_size = inner
    source = save(tmp_path / "source", config)
    (round_trip if loads else check_warning_is_true)(source, tmp_path, flags)


def test_gpt_oss_is_dequantised_as_transformers_does(tmp_path):
    config = OTHERS["gpt-oss"]()
    tensors = {}
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if tensor.dim() < 3:
            tensors[name] = tensor
            continue
        experts, k, n = tensor.shape
        blocks = (experts, n, k // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 123, blocks, dtype=torch.uint8)
    small = tmp_path / "small"
    small.mkdir()
    save_file(tensors, small / "model.safetensors", {"format": "pt"})
    settings = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (small / "config.json").write_text(json.dumps(settings))

    command("dequantize", "--in", small, "--out", tmp_path / "plain")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        small, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    ours = load(tmp_path / "plain").state_dict()
    torch.testing.assert_close(ours, theirs.state_dict(), rtol=0, atol=0)


TEXT = (
    "The capital of France is Paris, and the river that runs through it is called the Seine. "
    "Water boils at one hundred degrees and freezes at zero. She opened the door, looked down the "
    "empty street, and decided that the letter could wait until the morning. To sort a list, "
    "compare each item with the next, and swap the two if they are in the wrong order. Plants use "
    "the light of the sun to turn water and carbon dioxide into sugar and oxygen."
)


def rounded_by_torchao(weight, format):
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
    from torchao.quantization import Float8Tensor

    if format == "mxfp4":
        return mx_tensor.MXTensor.to_mx(weight, torch.float4_e2m1fn_x2).dequantize()
    if format == "nvfp4":
        scale = nvfp4_tensor.per_tensor_amax_to_scale(weight.abs().max())
        return nvfp4_tensor.NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale).dequantize()
    return Float8Tensor.from_hp(weight).dequantize()  # By row, as it has no ragged blocks.


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["fp8-block", "nvfp4", "mxfp4"])
def test_a_real_model_loses_no_more_than_with_torchao(tmp_path, format):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        source = transformers.utils.cached_file(name, "model.safetensors").rpartition("/")[0]
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    model = load(source)
    original = logits(model, tokens)
    # Over 30 layers, bf16's own roundings add up. Two runs may differ by those of both.
    noise = relative_error(original, logits(load(source).float(), tokens))
    ours = round_trip(source, tmp_path, [format, "--no-checks"], tokens=tokens, noise=2 * noise)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded_by_torchao(layer.weight.data, format)

    def divergence(other):
        change = original.log_softmax(-1) - other.log_softmax(-1)
        return (original.softmax(-1) * change).sum(-1).mean().item()

    lost, by_torchao = divergence(ours), divergence(logits(model, tokens))
    print(f"{format}: {lost:.4f} nats a token; torchao {by_torchao:.4f}; bf16's noise {noise:.4f}")
    assert 0 < lost < 1.5 * by_torchao
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "small")(TEXT) == tokenizer(TEXT)
