"""ModelOpt quantises and exports a tiny Llama. It is heavy, so check.sh does not install it."""

import copy
import json

import pytest
import torch
from support import assert_within, command, numbers, relative_error

import tilepipe

pytestmark = pytest.mark.exhaustive

# The format that is read, and the most by which the logits may move.
RECIPES = {
    "FP8_DEFAULT_CFG": ("fp8-tensor", 0.08),
    "FP8_PER_CHANNEL_PER_TOKEN_CFG": ("fp8-row", 0.08),
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG": ("fp8-block", 0.08),
    "INT8_WEIGHT_ONLY_CFG": ("int8-row", 0.03),
    "INT8_SMOOTHQUANT_CFG": ("f32", 0.03),
    "INT4_BLOCKWISE_WEIGHT_ONLY_CFG": ("int4-group", 0.3),
    "INT4_AWQ_CFG": ("f32", 0.3),
    "W4A8_AWQ_BETA_CFG": ("f32", 0.3),
    "NVFP4_DEFAULT_CFG": ("nvfp4", 0.3),
    "W4A16_NVFP4_CFG": ("nvfp4", 0.3),
    "W4A8_NVFP4_FP8_CFG": ("nvfp4", 0.3),
    "MXFP4_DEFAULT_CFG": ("mxfp4", 0.3),
    "W4A8_MXFP4_FP8_CFG": ("mxfp4", 0.3),
    "MXFP8_DEFAULT_CFG": ("mxfp8", 0.08),
}
TOKENS = torch.arange(3, 99, 4)[None]


def dequantized_by_modelopt(values, scales, whole, shape):
    from modelopt.torch.quantization import qtensor

    if values.dtype == torch.int8:
        from modelopt.torch.export.quant_utils import from_quantized_weight

        return from_quantized_weight(values, scales, "int8_sq", torch.float32)
    block = {-1: shape[1] * shape[0] // scales.numel()}
    if values.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor if whole is None else qtensor.NVFP4QTensor
    elif scales.dtype == torch.uint8:
        kind = qtensor.MXFP8QTensor
    elif scales.dim() > 1:
        kind, block = qtensor.FP8QTensor, {-1: 128, -2: 128}
        scales = scales.reshape(shape[0] // 128, shape[1] // 128)
    else:
        kind, block, scales = qtensor.FP8QTensor, None, scales.reshape(-1, 1)
    tensor = kind(shape, torch.float32, values)
    return tensor.dequantize(torch.float32, scale=scales, double_scale=whole, block_sizes=block)


@pytest.mark.parametrize("recipe", RECIPES)
def test_what_modelopt_exports(tmp_path, recipe):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import pack_int4_in_uint8
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        hidden_size=256,
        intermediate_size=384,
        vocab_size=100,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=1,
        architectures=["LlamaForCausalLM"],
    )
    original = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    model = mtq.quantize(copy.deepcopy(original), getattr(mtq, recipe), lambda it: it(TOKENS))
    export_hf_checkpoint(model, export_dir=tmp_path / "small")

    stored = load_file(tmp_path / "small/model.safetensors")
    checkpoint = tilepipe.Checkpoint(tmp_path / "small")
    assert checkpoint.names() == sorted(original.state_dict())
    format, most = RECIPES[recipe]
    assert checkpoint.describe("model.layers.0.mlp.down_proj.weight").format.startswith(format)
    for name in (name for name in checkpoint.names() if name.endswith("_proj.weight")):
        got, values, scales = numbers(checkpoint, name), stored[name], stored[f"{name}_scale"]
        factors = stored.get(name.removesuffix("weight") + "pre_quant_scale", torch.ones(1)).float()
        if len(values) < len(got):  # The tool can pack this, and has nothing to unpack it.
            assert torch.equal(pack_int4_in_uint8(got / factors, scales, 128), values)
            steps = got / factors / scales.repeat_interleave(128, 1)
            assert_within(steps, steps.round(), 4)
        else:
            truth = dequantized_by_modelopt(
                values, scales, stored.get(f"{name}_scale_2"), got.shape
            )
            assert_within(got, truth * factors, 4)

    # Older versions describe the formats in hf_quant_config.json alone.
    settings = json.loads((tmp_path / "small/config.json").read_text())
    del settings["quantization_config"]
    (tmp_path / "small/config.json").write_text(json.dumps(settings))
    command("dequantize", "--in", tmp_path / "small", "--out", tmp_path / "plain")
    plain, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", output_loading_info=True
    )
    assert not any(report.values()), report
    assert 0 < relative_error(plain(TOKENS).logits, original(TOKENS).logits) < most
