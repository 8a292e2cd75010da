"""`Quantized` and `Sparse` as objects: their layouts, devices and files."""

import dataclasses
import io
import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import K, N, assert_within, normal, same_bits, weight_like
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

import tilepipe
from tilepipe import Quantized, Sparse, dequantize

PARTS = ("values", "scales", "tensor_scale", "zero_points", "meta")


def random_bytes(*shape):
    return torch.randint(8, 120, shape, dtype=torch.uint8)


def fp8(*shape, dtype=torch.float8_e4m3fn):
    return random_bytes(*shape).view(dtype)


def made_up(name):
    """From random parts, which needs no kernel."""
    nibbles, zeros = random_bytes(N, 100) & 0x0F, random_bytes(N, 4).view(torch.int8) & 7
    return {
        "fp8-128x128": lambda: Quantized(name, fp8(N, K), torch.rand(2, 2)),
        "fp8-1x128": lambda: Quantized(name, fp8(N, K), torch.rand(N, 2)),
        "fp8-row": lambda: Quantized(name, fp8(N, K, dtype=torch.float8_e5m2), torch.rand(N, 1)),
        "fp8-tensor": lambda: Quantized(name, fp8(3, N, K), torch.rand(3, 1, 1)),
        "mxfp8": lambda: Quantized(name, fp8(N, K), random_bytes(N, 7)),
        "mxfp4": lambda: Quantized(name, nibbles, random_bytes(N, 7), k=K - 1),
        "nvfp4": lambda: Quantized(name, nibbles, fp8(N, 13), torch.rand(1)),
        # Without its statement this would be read as one scale for each row.
        "int8-group256": lambda: Quantized(name, fp8(N, K, dtype=torch.int8), normal(N, 1)),
        "int4-group64": lambda: Quantized(name, nibbles, normal(N, 4), None, K - 1, zeros),
        "int4-row": lambda: Quantized(name, nibbles, torch.rand(N, 1)),
        "sparse": lambda: Sparse(normal(N, 100), torch.full((N, 13), 0x4E9D, dtype=torch.int16)),
    }[name]()


NAMES = [
    *("fp8-128x128", "fp8-1x128", "fp8-row", "fp8-tensor", "mxfp8", "mxfp4", "nvfp4"),
    *("int8-group256", "int4-group64", "int4-row", "sparse"),
]


def assert_same(got, expected):
    assert type(got) is type(expected)
    assert got.shape == expected.shape
    assert getattr(got, "format", None) == getattr(expected, "format", None)
    for name in PARTS:
        a, b = getattr(got, name, None), getattr(expected, name, None)
        assert (a is None and b is None) or same_bits(a.flatten().clone(), b.flatten().clone()), (
            name
        )


@pytest.mark.parametrize("name", NAMES)
def test_its_tensors_come_back_from_memory_and_from_a_file(name, tmp_path):
    weight = made_up(name)
    assert weight.shape[-2:] == (N, K - (name in ("mxfp4", "int4-group64")))
    tensors = weight.to_tensors("a.weight") | {"a.bias": normal(N), "b.weight": normal(N, K)}
    assert_same(type(weight).from_tensors(tensors, "a.weight"), weight)
    save_file(tensors, tmp_path / "w.safetensors")
    checkpoint = tilepipe.Checkpoint(tmp_path / "w.safetensors")
    assert checkpoint.names() == ["a.bias", "a.weight", "b.weight"]
    assert checkpoint.describe("a.weight").warning is None
    assert_same(checkpoint.read("a.weight"), weight)


@pytest.mark.parametrize("name", NAMES)
def test_it_loads_as_weights_only(name):
    weight, file = made_up(name), io.BytesIO()
    torch.save({"w": weight}, file)
    file.seek(0)
    assert_same(torch.load(file, weights_only=True)["w"], weight)
    assert_same(pickle.loads(pickle.dumps(weight)), weight)


def test_a_pickle_of_the_first_release_loads():
    class Old:
        def __reduce__(self):
            state = {"format": "mxfp8", "values": fp8(2, 32), "scales": random_bytes(2, 1), "k": 0}
            return object.__new__, (Quantized,), state | {"tensor_scale": None}

    file = io.BytesIO()
    torch.save(Old(), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert (loaded.shape, loaded.scale_layout, loaded.zero_points) == ((2, 32), "row-major", None)


@pytest.mark.parametrize("name", NAMES)
def test_to_gives_the_strides_of_the_reader(name):
    weight = made_up(name)
    fast = type(weight).from_tensors(weight.to_tensors(), "weight")
    assert fast.to("cpu") is fast
    assert_same(weight.to("cpu"), weight)
    moved = weight.to("meta")
    assert (moved.device, moved.shape) == (torch.device("meta"), weight.shape)
    for part in (part for part in PARTS if getattr(weight, part, None) is not None):
        assert getattr(moved, part).stride() == getattr(fast, part).stride()
    with pytest.raises(TypeError, match=r"device is torch\.float16"):
        weight.to(torch.float16)


def test_numpy_s_arrays_take_the_same_ways():
    weight = Quantized(
        "int8-row", np.arange(40, dtype=np.int8).reshape(4, 10), np.ones((4, 1), "f")
    )
    back = Quantized.from_tensors(weight.to("cpu").to_tensors(), "weight")
    assert (back.device, back.shape, back.values.strides) == ("cpu", (4, 10), (16, 1))
    assert np.array_equal(back.values, weight.values)
    with pytest.raises(ValueError, match="device is 'cuda'"):
        weight.to("cuda")


def swizzled(shape):
    weight = weight_like(*shape)
    scale = per_tensor_amax_to_scale(weight.abs().max())
    return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale, is_swizzled_scales=True)


@pytest.mark.parametrize("shape", [(128, 256), (N, 208)], ids=str)
def test_a_stated_layout_is_obeyed(shape):
    theirs = swizzled(shape)
    truth = theirs.dequantize(torch.float32)
    # Whole atoms also fill the shape of row-major scales.
    scales = theirs.scale.reshape(128, 16) if shape == (128, 256) else theirs.scale
    parts = "nvfp4", theirs.qdata, scales, theirs.per_tensor_scale.reshape(1)
    ours = Quantized(*parts, scale_layout="interleaved")
    assert ours.scale_layout == dataclasses.replace(ours, k=0).scale_layout == "interleaved"
    assert_within(dequantize(ours), truth, 2)
    stored = Quantized.from_tensors(ours.to_tensors(), "weight")
    assert stored.scale_layout == "row-major"
    assert same_bits(dequantize(stored), dequantize(ours))
    if shape == (128, 256):
        unstated = Quantized(*parts)
        assert unstated.scale_layout == "row-major"
        assert same_bits(unstated.scales, Quantized(*parts, scale_layout="row-major").scales)
        assert not torch.equal(dequantize(unstated), dequantize(ours))


@pytest.mark.parametrize(
    ("format", "values", "scales", "layout", "message"),
    [
        ("mxfp8", (N, K), (2, 1024), "row-major", r"\[2, 1024\]; the row-major .* be \[136, 7\]"),
        ("mxfp8", (N, K), (N, 7), "interleaved", r"\[136, 7\]; the inter.* fill \[2, 1024\]"),
        ("mxfp8", (2, 100, 32), (64, 16), "interleaved", r"fill \[2, 1, 512\]"),
        ("mxfp8", (N, K), (N, 7), "swizzled", "scale_layout is 'swizzled'; it must be"),
        ("fp8-row", (N, K), (N, 1), "interleaved", "fp8-row has only 'row-major'"),
    ],
)
def test_a_stated_layout_is_checked(format, values, scales, layout, message):
    with pytest.raises(ValueError, match=message):
        Quantized(format, fp8(*values), random_bytes(*scales), scale_layout=layout)


def test_making_one_is_traced():
    def numbers(values, scales, tensor_scale):
        weight = Quantized("nvfp4", values, scales, tensor_scale, scale_layout="interleaved")
        return dequantize(weight), weight.shape, weight.scale_layout

    theirs = swizzled((N, 208))
    parts = theirs.qdata, theirs.scale, theirs.per_tensor_scale.reshape(1)
    got, *facts = torch.compile(numbers, fullgraph=True, backend="eager")(*parts)
    assert same_bits(got, numbers(*parts)[0])
    assert facts == [(N, 208), "interleaved"]


def test_torchao_s_tensors_need_their_metadata():
    theirs = MXTensor.to_mx(weight_like(128, 512), torch.float4_e2m1fn_x2, is_swizzled_scales=True)
    tensors, metadata = flatten_tensor_state_dict({"layer.weight": theirs})
    ours = Quantized.from_tensors(tensors, "layer.weight", metadata=metadata)
    assert_within(dequantize(ours), theirs.dequantize(torch.float32))
    with pytest.raises(
        tilepipe.Error, match=r"in tensors: .* metadata that describes it is missing"
    ):
        Quantized.from_tensors(tensors, "layer.weight")
    with pytest.raises(ValueError, match=r"tensors\['layer.weight'\] is a MXTensor"):
        Quantized.from_tensors({"layer.weight": theirs}, "layer.weight")


def test_a_divisor_is_inverted_and_a_config_is_followed():
    tensors = {"a.weight_packed": random_bytes(N, 96), "a.weight_scale": fp8(N, 12)}
    tensors["a.weight_global_scale"] = torch.tensor([8.0])
    assert Quantized.from_tensors(tensors, "a.weight").tensor_scale.item() == 1 / 8

    tensors = {"a.weight": fp8(N, 192), "a.weight_scale": torch.rand(N, 2)}
    with pytest.raises(ValueError, match="does not tell the blocks"):
        Quantized.from_tensors(tensors, "a.weight")
    config = {"config_groups": {"g": {"weights": {"group_size": 96}}}}
    for given in (config, {"model_type": "llama", "quantization_config": config}):
        assert Quantized.from_tensors(tensors, "a.weight", given).format == "fp8-group32"
    with pytest.raises(ValueError, match=r"'a\.weight' is bf16; it must be a Quantized"):
        Quantized.from_tensors({"a.weight": normal(N, K)}, "a.weight")
    with pytest.raises(ValueError, match=r"name is 'b\.weight'"):
        Quantized.from_tensors(tensors, "b.weight")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "must be JSON with a format, its columns and the version 1"),
        ({"format": "bf16"}, "must be JSON"),
        ({"format": "int8-row"}, "is e5m2-row .* says int8-row"),
        ({"columns": 8}, "says fp8-row with 8 columns"),
    ],
)
def test_a_statement_that_does_not_fit_is_refused(change, message):
    tensors = made_up("fp8-row").to_tensors()
    about = json.loads(bytes(tensors["weight_tilepipe_format"].tolist())) | change
    tensors["weight_tilepipe_format"] = torch.tensor(list(json.dumps(about).encode())).byte()
    with pytest.raises(ValueError, match=message):
        Quantized.from_tensors(tensors, "weight")
