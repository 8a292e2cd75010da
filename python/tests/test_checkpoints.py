"""Each tool writes its tensors here and now, and its own dequantisation is the truth."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from support import (
    ROOT,
    K,
    M,
    N,
    assert_within,
    command,
    normal,
    numbers,
    relative_error,
    same_bits,
    weight_like,
)
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tilepipe

NAME = "layer.weight"
WHOLE, RAGGED = (256, 256), (N, K)


def saved(folder, tensors, metadata=None, config=None):
    save_file(
        {k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors", metadata
    )
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return tilepipe.Checkpoint(folder)


# compressed-tensors


def calibrate(layer):
    """Scales from each block's least and greatest value, as an observer gives them."""
    arguments = layer.quantization_scheme.weights
    n, k = layer.weight.shape
    whole = (n if arguments.strategy == "tensor" else 1, max(arguments.group_size or 0, 0) or k)
    rows, cols = arguments.block_structure or whole
    blocks = torch.nn.functional.pad(layer.weight, (0, -k % cols, 0, -n % rows))
    blocks = blocks.unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
    least, most = blocks.amin((1, 3)), blocks.amax((1, 3))
    divisor = getattr(layer, "weight_global_scale", None)
    if divisor is not None:
        divisor.copy_(generate_gparam(least.min(), most.max()))
    scales, zeros = calculate_qparams(least, most, arguments, divisor)
    layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zeros.view_as(layer.weight_zero_point))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).fill_(4)


@torch.no_grad()
def compress(folder, schemes, shape, layers=("layer",), dtype=torch.bfloat16):
    """Writes a model, and returns each weight as the tool decompresses it."""
    model = torch.nn.ModuleDict({n: torch.nn.Linear(*shape[::-1], dtype=dtype) for n in layers})
    groups = {f"group_{i}": scheme for i, scheme in enumerate(schemes)}
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups))
    for layer in model.values():
        layer.weight.copy_(weight_like(*shape))
        calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    saved(folder, model.state_dict(), config={})
    compressor.update_config(folder)

    truths = {}
    for name, layer in model.items():
        parts, scheme = layer.state_dict(), layer.quantization_scheme
        # The tool multiplies in the scales' type.
        if parts["weight_scale"].itemsize == 2:
            parts["weight_scale"] = parts["weight_scale"].float()
        codec = BaseCompressor.get_value_from_registry(CompressionFormat(scheme.format).value)
        truths[f"{name}.weight"] = codec.decompress(parts, scheme)["weight"]
    return truths


def scheme_of(bits, strategy, size=None, *, targets=("Linear",), format=None, **more):
    if size is not None:
        more["block_structure" if strategy == "block" else "group_size"] = size
    weights = ct.QuantizationArgs(num_bits=bits, strategy=strategy, **more)
    return ct.QuantizationScheme(targets=list(targets), weights=weights, format=format)


def check_compressed(folder, truths, need_config=()):
    """Without config.json, the weights in `need_config` are refused and the rest read the same."""
    for config in (True, False):
        if not config:
            (folder / "config.json").unlink()
        checkpoint = tilepipe.Checkpoint(folder)
        assert checkpoint.names() == sorted([*truths, *(n[:-6] + "bias" for n in truths)])
        for name, truth in truths.items():
            if not config and name in need_config:
                with pytest.raises(tilepipe.Error, match=name):
                    checkpoint.read(name)
            else:
                # The tool gives NVFP4 as bf16, whatever its scales are.
                is_nvfp4 = checkpoint.describe(name).format == "nvfp4"
                assert_within(numbers(checkpoint, name), truth, 1.001 if is_nvfp4 else 0)


PRESETS = {
    name: arguments["weights"]
    for name, arguments in ct.quant_scheme.PRESET_SCHEMES.items()
    if "weights" in arguments
}


@pytest.mark.parametrize("preset", [n for n, w in PRESETS.items() if w.type != "codebook"])
def test_compressed_tensors_presets(tmp_path, preset):
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    truths = compress(tmp_path, [scheme], (N, 256))
    check_compressed(tmp_path, truths, [NAME] * (scheme.weights.num_bits not in (2, 4, 8)))


@pytest.mark.parametrize("preset", [n for n, w in PRESETS.items() if w.type == "codebook"])
def test_codebooks_are_refused_by_name(tmp_path, preset):
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(128, 16, dtype=torch.bfloat16)})
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}))
    codebook, scales = model.layer.weight_codebook.data, model.layer.weight_scale.data
    codebook.copy_(torch.linspace(-4, 3, 8).expand(codebook.shape))
    scales.fill_(1)
    ModelCompressor.from_pretrained_model(model).compress_model(model)
    with pytest.raises(tilepipe.UnimplementedError, match=r"layer\.weight_codebook"):
        saved(tmp_path, model.state_dict()).read(NAME)


@pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "asymmetric"])
@pytest.mark.parametrize(
    ("strategy", "size", "shape"),
    [("tensor", None, RAGGED), ("channel", None, (37, 75)), ("group", 32, (37, 96))],
)
@pytest.mark.parametrize("bits", range(2, 9))
def test_packed_integers(tmp_path, bits, strategy, size, shape, symmetric):
    scheme = scheme_of(bits, strategy, size, symmetric=symmetric)
    check_compressed(tmp_path, compress(tmp_path, [scheme], shape), [NAME] * (8 % bits > 0))


NAIVE = {"format": "naive-quantized"}
VARIANTS = {
    "fp8-tensor": (scheme_of(8, "tensor", type="float"), RAGGED),
    "fp8-channel": (scheme_of(8, "channel", type="float"), RAGGED),
    "fp8-one-row": (scheme_of(8, "channel", type="float"), (1, K)),
    "fp8-group": (scheme_of(8, "group", 128, type="float"), (N, 256)),
    "fp8-group16": (scheme_of(8, "group", 16, type="float"), (N, 48)),
    "fp8-block": (scheme_of(8, "block", [128, 128], type="float"), RAGGED),
    "fp8-one-block": (scheme_of(8, "block", [128, 128], type="float"), (40, 72)),
    "fp8-block64": (scheme_of(8, "block", [64, 64], type="float"), WHOLE),
    "fp8-block32x128": (scheme_of(8, "block", [32, 128], type="float"), WHOLE),
    "int8-block": (scheme_of(8, "block", [128, 128], **NAIVE), RAGGED),
    "int4-block": (scheme_of(4, "block", [64, 64], symmetric=False), WHOLE),
    "int8-tensor": (scheme_of(8, "tensor", symmetric=False, **NAIVE), RAGGED),
    "int8-channel": (scheme_of(8, "channel", symmetric=False, **NAIVE), RAGGED),
    "int4-in-bytes": (scheme_of(4, "group", 64, symmetric=False, **NAIVE), WHOLE),
    "int4-group16": (scheme_of(4, "group", 16), (N, 48)),
    "int4-group96": (scheme_of(4, "group", 96, symmetric=False), (N, 288)),
    "int4-one-group": (scheme_of(4, "group", 128), (N, 128)),
    "int4-one-row": (scheme_of(4, "group", 128, symmetric=False), (1, 256)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_compressed_schemes(tmp_path, variant, dtype):
    scheme, shape = VARIANTS[variant]
    truths = compress(tmp_path, [scheme.model_copy(deep=True)], shape, dtype=dtype)
    check_compressed(tmp_path, truths, [NAME] * (variant in ("int4-group96", "int8-block")))


def test_blocks_that_only_the_config_tells(tmp_path):
    """2 x 2 scales would suit blocks of 128 too."""
    scheme = scheme_of(8, "block", [96, 96], type="float")
    truths = compress(tmp_path, [scheme], (192, 192))
    assert_within(numbers(tilepipe.Checkpoint(tmp_path), NAME), truths[NAME])


@pytest.mark.parametrize("order", [None, list, reversed])
def test_each_layer_takes_its_own_group(tmp_path, order):
    schemes = [
        scheme_of(4, "group", 64),
        scheme_of(8, "channel", targets=["re:.*proj$"], symmetric=False),
        scheme_of(3, "group", 32, targets=["up_proj"]),
        scheme_of(2, "group", 128, targets=["re:(?:down|side)_proj"]),
        ct.preset_name_to_scheme("NVFP4", ["re:^(?!.*proj)g.*"]),
        ct.preset_name_to_scheme("FP8_BLOCK", ["re:o_"]),
    ]
    layers = ("layer", "q_proj", "up_proj", "down_proj", "gate", "o_proj")
    truths = compress(tmp_path, schemes, WHOLE, layers)
    if order:  # The tool saves the names that matched. Older versions kept the patterns.
        groups = {f"group_{i}": s.model_dump(mode="json") for i, s in enumerate(order(schemes))}
        config = {"quantization_config": {"config_groups": groups}}
        (tmp_path / "config.json").write_text(json.dumps(config))
    check_compressed(tmp_path, truths, ["up_proj.weight"])


@pytest.mark.parametrize(("preset", "scale"), [("FP8", 4), ("NVFP4", 0.25), ("W4A16", None)])
def test_input_scales_are_factors(tmp_path, preset, scale):
    compress(tmp_path, [ct.preset_name_to_scheme(preset, ["Linear"])], WHOLE)
    assert tilepipe.Checkpoint(tmp_path).describe(NAME).input_scale == scale


def test_nvfp4_global_scale_divides_as_in_the_command(tmp_path):
    compress(tmp_path, [ct.preset_name_to_scheme("NVFP4", ["Linear"])], (N, 256))
    command("dequantize", "--in", f"{tmp_path}:{NAME}", "--out", tmp_path / "w.npy")
    checkpoint = tilepipe.Checkpoint(tmp_path)
    divisor = load_file(tmp_path / "model.safetensors")["layer.weight_global_scale"]
    assert divisor > 100
    assert checkpoint.read(NAME).tensor_scale == 1 / divisor
    assert_within(numbers(checkpoint, NAME), torch.from_numpy(np.load(tmp_path / "w.npy")))


@pytest.mark.parametrize("framework", ["torch", "numpy"])
@pytest.mark.parametrize("preset", ["FP8_BLOCK", "FP8", "W8A8", "W4A16_ASYM", "MXFP4", "NVFP4"])
def test_what_is_read_multiplies(tmp_path, preset, framework):
    compress(tmp_path, [ct.preset_name_to_scheme(preset, ["Linear"])], (N, 256))
    checkpoint = tilepipe.Checkpoint(tmp_path, framework=framework)
    x = normal(M, 256)
    expected = x.double() @ numbers(checkpoint, NAME).double().T
    if framework == "numpy":
        x = x.float().numpy().astype("bfloat16")
    y = tilepipe.gemm(x, checkpoint.read(NAME), dtype="float32")
    assert isinstance(y, type(x))
    assert relative_error(torch.as_tensor(y), expected) < 2**-8


# torchao


def check_torchao(folder, tensor, roundings=0):
    checkpoint = saved(folder, *flatten_tensor_state_dict({NAME: tensor}))
    assert checkpoint.names() == [NAME]
    assert_within(numbers(checkpoint, NAME), tensor.dequantize(torch.float32), roundings)


GRANULARITIES = {
    "tensor": (ao.PerTensor(), RAGGED),
    "row": (ao.PerRow(), RAGGED),
    "column": (ao.PerRow(0), (N, N)),
    "group": (ao.PerGroup(64), (N, 192)),
    "group8": (ao.PerGroup(8), RAGGED),
    "block": (ao.PerBlock([128, 128]), (256, 384)),
    "1x128": (ao.PerBlock([1, 128]), (N, 256)),
    "tensor-3d": (ao.PerTensor(), (3, N, K)),
    "row-3d": (ao.PerRow(), (3, N, K)),
    "column-3d": (ao.PerRow(1), (3, N, N)),
    "block-3d": (ao.PerBlock([1, 128, 128]), (3, 256, 256)),
}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("kind", GRANULARITIES)
def test_torchao_fp8(tmp_path, kind, dtype):
    granularity, shape = GRANULARITIES[kind]
    check_torchao(tmp_path, ao.Float8Tensor.from_hp(weight_like(*shape), dtype, granularity))


@pytest.mark.parametrize("mapping", [ao.MappingType.SYMMETRIC, ao.MappingType.ASYMMETRIC])
@pytest.mark.parametrize("kind", GRANULARITIES)
def test_torchao_int8(tmp_path, kind, mapping):
    granularity, shape = GRANULARITIES[kind]
    weight = weight_like(*shape, dtype=torch.float32)
    check_torchao(tmp_path, ao.Int8Tensor.from_hp(weight, granularity, mapping))


def test_torchao_factors_of_the_input_are_part_of_the_weight(tmp_path):
    weight = weight_like(N, K, dtype=torch.float32)
    tensor = ao.Int8Tensor.from_hp(weight, ao.PerRow(), act_pre_scale=torch.rand(K) + 0.5)
    checkpoint = saved(tmp_path, *flatten_tensor_state_dict({NAME: tensor}))
    layer = torch.nn.functional.linear(torch.eye(K), tensor).T
    assert_within(numbers(checkpoint, NAME), layer, 3)


@pytest.mark.parametrize("mapping", [ao.MappingType.SYMMETRIC, ao.MappingType.ASYMMETRIC])
@pytest.mark.parametrize("group", [32, 192])
@pytest.mark.parametrize("dtype", [torch.int2, torch.int4, torch.int7], ids=str)
def test_torchao_intx(tmp_path, dtype, group, mapping):
    weight = weight_like(N, 192, dtype=torch.float32)
    tensor = ao.IntxUnpackedToInt8Tensor.from_hp(weight, (1, group), dtype, mapping_type=mapping)
    checkpoint = saved(tmp_path, *flatten_tensor_state_dict({NAME: tensor}))
    assert_within(numbers(checkpoint, NAME), tensor.dequantize())


SHAPES = [(128, 128), (N, 160), (3, 128, 128), (2, 200, 160)]
MX_TYPES = [torch.float8_e4m3fn, torch.float8_e5m2, "fp6_e2m3", "fp6_e3m2", torch.float4_e2m1fn_x2]


@pytest.mark.parametrize("swizzled", [False, True], ids=["plain", "swizzled"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", MX_TYPES, ids=str)
def test_torchao_mx(tmp_path, dtype, shape, swizzled):
    check_torchao(tmp_path, MXTensor.to_mx(weight_like(*shape), dtype, is_swizzled_scales=swizzled))


@pytest.mark.parametrize("block", [16, 64])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float4_e2m1fn_x2], ids=str)
def test_torchao_mx_in_other_blocks(tmp_path, dtype, block):
    check_torchao(tmp_path, MXTensor.to_mx(weight_like(N, 192), dtype, block))


@pytest.mark.parametrize("swizzled", [False, True], ids=["plain", "swizzled"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("levels", ["one", "two", "each-matrix"])
def test_torchao_nvfp4(tmp_path, levels, shape, swizzled):
    weight = weight_like(*shape)
    each = levels == "each-matrix" and len(shape) == 3
    most = weight.abs().amax((1, 2), keepdim=True) if each else weight.abs().max()
    scale = None if levels == "one" else per_tensor_amax_to_scale(most)
    tensor = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale, is_swizzled_scales=swizzled)
    check_torchao(tmp_path, tensor, 0 if scale is None else 3)


def test_torchao_int4_is_refused_by_name(tmp_path):
    values = torch.randint(-128, 128, (N, 128), dtype=torch.int8)
    tensor = ao.Int4Tensor(values, normal(2, N), normal(2, N), [1, 128], (N, 256))
    with pytest.raises(tilepipe.UnimplementedError, match="Int4Tensor"):
        saved(tmp_path, *flatten_tensor_state_dict({NAME: tensor})).read(NAME)


# Transformers and safetensors


@pytest.mark.parametrize("scales", ["float", "bf16", "ue8m0", "ue8m0-bytes"])
@pytest.mark.parametrize("shape", [(256, 384), (3, 256, 128)], ids=str)
@pytest.mark.parametrize("block", [(128, 128), (1, 128), (64, 32), None], ids=str)
def test_transformers_fp8(tmp_path, block, shape, scales):
    config = FineGrainedFP8Config(
        weight_block_size=block, scale_fmt="ue8m0" if "ue8m0" in scales else "float"
    )
    quantizer = SimpleNamespace(quantization_config=config)
    name = NAME if len(shape) == 2 else "experts.down_proj"
    parts = Fp8Quantize(quantizer).convert({name: weight_like(*shape)})
    key = name + "_scale_inv"
    if scales == "bf16":
        parts[key] = parts[key].bfloat16()
    if scales == "ue8m0-bytes":
        parts[key] = parts[key].view(torch.uint8)
    checkpoint = saved(tmp_path, parts, config=config.to_dict())
    assert checkpoint.names() == [name]
    truth = Fp8Dequantize(quantizer)._dequantize_one(parts[name], parts[key], torch.float32)
    assert_within(numbers(checkpoint, name), truth)


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("scales", ["layer.scale", "layer.weight_scale_inv"])
def test_fp4_beside_fp8_as_deepseek_has_it(tmp_path, scales, dtype):
    tensor = MXTensor.to_mx(weight_like(N, 160), torch.float4_e2m1fn_x2)
    parts = {NAME: tensor.qdata.view(dtype), scales: tensor.scale}
    assert tensor.scale.dtype == torch.float8_e8m0fnu
    checkpoint = saved(tmp_path, parts, config=FineGrainedFP8Config(scale_fmt="ue8m0").to_dict())
    assert checkpoint.describe(NAME).format == "mxfp4"
    truth = Fp8Dequantize(None)._dequantize_one(tensor.qdata.view(torch.int8), tensor.scale)
    assert_within(numbers(checkpoint, NAME), truth)


def test_stated_int8_is_not_taken_for_fp4(tmp_path):
    """Its tensors have the types and shapes of DeepSeek's FP4."""
    scheme = scheme_of(8, "group", 16, **NAIVE)
    values = torch.randint(-128, 128, (N, 160), dtype=torch.int8)
    scales = (2.0 ** torch.randint(-9, 0, (N, 10))).to(torch.float8_e8m0fnu)
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}).model_dump(mode="json")
    checkpoint = saved(tmp_path, {NAME: values, f"{NAME}_scale": scales}, config=config)
    truth = ct.dequantize(values, scales.float(), args=scheme.weights)
    assert_within(numbers(checkpoint, NAME), truth)


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_plain_tensors_keep_their_bytes(tmp_path, framework):
    types = ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "float64"]
    types += ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2"]
    tensors = {}
    for name in types:
        dtype = getattr(torch, name)
        for shape in [(), (0, 4), (6,), (3, 6), (2, 1, 3, 6)][name.startswith("float4") * 2 :]:
            size = (torch.Size(shape).numel() * dtype.itemsize,)
            data = torch.randint(2 if name == "bool" else 256, size, dtype=torch.uint8)
            stored = data.view(dtype).view(shape) if size[0] else torch.empty(shape, dtype=dtype)
            tensors[f"{name}.{len(tensors)}.x"] = stored
    saved(tmp_path, tensors)
    checkpoint = tilepipe.Checkpoint(tmp_path, framework=framework)
    assert checkpoint.names() == sorted(tensors)
    for name, tensor in tensors.items():
        got = checkpoint.read(name)
        expected = tensor.flatten().view(torch.uint8)
        if name.startswith("float4"):
            assert torch.equal(torch.as_tensor(got), Fp8Dequantize(None)._unpack_fp4(tensor)), name
        elif framework == "torch":
            assert (got.dtype, got.shape) == (tensor.dtype, tensor.shape), name
            assert torch.equal(got.flatten().view(torch.uint8), expected), name
        else:
            assert (got.dtype.name, got.shape) == (name.split(".")[0], tensor.shape)
            assert got.tobytes() == expected.numpy().tobytes(), name


def test_gpt_oss(tmp_path):
    blocks = torch.randint(256, (3, 40, 5, 16), dtype=torch.uint8)
    scales = torch.randint(115, 130, (3, 40, 5), dtype=torch.uint8)
    name = "mlp.experts.gate_up_proj"
    parts = {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": normal(3, 40)}
    checkpoint = saved(tmp_path, parts, config={"quant_method": "mxfp4"})
    assert checkpoint.names() == [name, f"{name}_bias"]
    assert_within(numbers(checkpoint, name), convert_moe_packed_tensors(blocks, scales).mT)


def test_raw_takes_what_is_otherwise_refused(tmp_path):
    values = normal(N, K, dtype=torch.float8_e4m3fn)
    checkpoint = saved(tmp_path, {NAME: values, "layer.my_scales": torch.ones(2, 2)})
    with pytest.raises(tilepipe.UnimplementedError, match=r"layer\.my_scales"):
        checkpoint.read(NAME)
    assert same_bits(checkpoint.read(NAME, raw=True), values)


def test_two_of_four_of_unknown_order_warns(tmp_path):
    dense = tilepipe.prune(normal(N, 256))
    sparse = tilepipe.compress(dense)
    checkpoint = saved(tmp_path, {NAME: sparse.values, f"{NAME}_meta": sparse.meta})
    with pytest.warns(UserWarning, match="order of its 2:4 metadata"):
        weight = checkpoint.read(NAME)
    assert torch.equal(tilepipe.decompress(weight), dense)


GOLDEN = Path(os.environ.get("TILEPIPE_GOLDEN", ROOT / "../shared/golden")) / "checkpoints"


@pytest.mark.skipif(not GOLDEN.is_dir(), reason="no golden records; set TILEPIPE_GOLDEN")
@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_golden_checkpoints(framework):
    references = [*GOLDEN.glob("lc_*.npy"), *GOLDEN.glob("ao_*.npy")]
    assert references
    for reference in references:
        of_model = reference.name.startswith("lc_")
        path = reference.with_suffix("" if of_model else ".safetensors")
        name = "model.layers.0.mlp." * of_model + "down_proj.weight"
        got = numbers(tilepipe.Checkpoint(path, framework=framework), name)
        roundings = 4 if "nvfp4" in reference.name.lower() else 0
        assert_within(got, torch.from_numpy(np.load(reference)), roundings)


# Quantising from Python


@pytest.mark.parametrize(
    ("format", "scales", "error"),
    [
        ("fp8-row", (N, 1), 0.03),
        ("fp8-tensor", (1, 1), 0.03),
        ("int8-row", (N, 1), 0.02),
        ("int4-group64", (N, 4), 0.13),
    ],
)
def test_affine_formats(format, scales, error):
    x, weight = normal(M, K), weight_like(N, K)
    quantized = tilepipe.quantize(weight, format)
    assert quantized.scales.shape == scales
    values = tilepipe.dequantize(quantized)
    assert relative_error(values, weight) < error
    y = tilepipe.gemm(x, quantized, dtype=torch.float32)
    assert relative_error(y, x.double() @ values.double().T) < 2**-8


def test_a_calibrated_tensor_scale_is_used():
    weight, scale = weight_like(N, K), torch.tensor([2.0**-10])
    quantized = tilepipe.quantize(weight, "fp8-tensor", tensor_scale=scale)
    expected = (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert same_bits(quantized.values, expected)
    assert_within(tilepipe.dequantize(quantized), expected.float() * scale)


@pytest.mark.parametrize("format", ["fp8-row", "fp8-tensor", "fp8-1x128", "fp8-128x128"])
def test_fp8_scales_round_up_to_powers_of_two(format):
    weight = weight_like(N, K)
    usual = tilepipe.quantize(weight, format).scales
    rounded = tilepipe.quantize(weight, format, round_scales_up=True).scales
    assert torch.equal(rounded, usual.double().log2().ceil().exp2().float())


def test_affine_formats_compile():
    def layer(x, weight):
        quantized = tilepipe.quantize(weight, "int4-group64")
        return tilepipe.gemm(x, quantized, dtype=torch.float32), tilepipe.dequantize(quantized)

    x, weight = normal(M, K), weight_like(N, K)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert all(map(same_bits, compiled(x, weight), layer(x, weight)))
