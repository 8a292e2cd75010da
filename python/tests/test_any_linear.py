"""`Linear`, in the formats that `Fp8Linear` does not have."""

import copy
import pickle

import pytest
import torch
from support import K, M, N, normal, relative_error, same_bits
from torch import nn

import tilepipe
from tilepipe import Fp8Linear, Linear

ERROR = 2**-7  # Rounding the weights, and the result, to bf16.
FORMATS = ["fp8-block", "nvfp4", "sparse"]
OTHERS = ["mxfp4", "mxfp8", "fp8-row", "fp8-tensor", "int8-row", "int8-group32"]
OTHERS += ["int4-row", "int4-group"]
EVERY = FORMATS + [pytest.param(format, marks=pytest.mark.exhaustive) for format in OTHERS]


def layer_in(format):
    linear = nn.Linear(K, N, dtype=torch.bfloat16)
    return Linear.from_linear(linear, format, prune=format == "sparse"), linear


def numbers(weight):
    sparse = isinstance(weight, tilepipe.Sparse)
    return (tilepipe.decompress if sparse else tilepipe.dequantize)(weight).double()


@pytest.mark.parametrize("format", EVERY)
def test_it_multiplies_by_its_stored_weight(format):
    layer, linear = layer_in(format)
    x, upstream = normal(M, K).requires_grad_(), normal(M, N)
    weight, y = numbers(layer.stored), layer(x)
    tokens = numbers(tilepipe.quantize(x.detach(), "fp8-1x128")) if format == "fp8-block" else x
    assert relative_error(y, tokens.double() @ weight.T + linear.bias) < ERROR
    assert 0 < relative_error(weight, linear.weight) < (0.5 if format == "sparse" else 0.15)
    y.backward(upstream)
    assert relative_error(x.grad, upstream.double() @ weight) < ERROR
    assert [name for name, _ in layer.named_parameters()] == ["bias"]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("format", EVERY)
def test_its_state_is_the_stored_weight(format, assign):
    layer, linear = layer_in(format)
    state = layer.state_dict()
    assert all(part.is_contiguous() for part in state.values())
    if format == "sparse":
        expected = tilepipe.compress(tilepipe.prune(linear.weight.detach()))
    else:
        expected = tilepipe.quantize(linear.weight.detach(), format)
    assert torch.equal(numbers(type(expected).from_tensors(state, "weight")), numbers(expected))

    loaded = Linear(K, N, format, device="meta" if assign else None, dtype=torch.bfloat16)
    x = normal(M, K)
    assert assign or not loaded(x).any()
    loaded.load_state_dict(state, assign=assign)
    assert same_bits(loaded(x), layer(x))
    shares = loaded.stored.values.data_ptr() == state["weight"].data_ptr()
    assert assign or not shares


def test_it_prepares_once_for_each_weight_and_device(monkeypatch):
    prepared, prepare = [], tilepipe.prepare
    monkeypatch.setattr(
        "tilepipe._holder.prepare", lambda weight: prepared.append(prepare(weight)) or prepared[-1]
    )
    layer, _ = layer_in("nvfp4")
    x = normal(M, K)
    y, state = layer(x), layer.state_dict()
    layer.cpu().float().bfloat16().eval()
    assert len(prepared) == 1
    assert isinstance(prepared[0], tilepipe.Prepared)
    assert layer.stored is prepared[0].stored

    layer.to("meta")
    assert layer(x.to("meta")).shape == (M, N)
    layer.to_empty(device="cpu")
    assert len(prepared) == 1
    layer.load_state_dict(state)
    assert len(prepared) == 2
    assert same_bits(layer(x), y)
    with tilepipe.use_simulator(None):
        unprepared = copy.deepcopy(layer)
    assert len(prepared) == 2
    assert relative_error(unprepared(x), y) < ERROR


@pytest.mark.parametrize("format", ["nvfp4", "sparse"])
def test_copies_and_conversions_keep_the_weight(format):
    layer, _ = layer_in(format)
    x = normal(M, K)
    assert b"Prepared" not in pickle.dumps(layer)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert other.stored.values.data_ptr() != layer.stored.values.data_ptr()
        other.float()
        assert other.bias.dtype == other.weight.dtype == torch.float32
        assert other.stored.values.dtype == layer.stored.values.dtype
        assert same_bits(other.bfloat16()(x), layer(x))


def test_its_weight_tells_a_type_and_a_device_but_has_no_values():
    layer = Linear(K, N, "mxfp4", bias=False, device="meta", dtype=torch.float16, tokens="mxfp8")
    weight = layer.weight
    assert (weight.dtype, weight.device.type, weight.shape) == (torch.float16, "meta", (N, K))
    assert N * K // 2 < sum(part.nbytes for part in layer.buffers()) < N * K
    assert repr(layer).endswith("bias=False, format='mxfp4', tokens='mxfp8')")
    with pytest.raises(NotImplementedError, match="linear was given the weight of a tilepipe"):
        nn.functional.linear(normal(M, K), weight)
    with pytest.raises(AttributeError):
        layer.weight = normal(N, K)


def test_it_is_compiled_and_exported():
    layer, _ = layer_in("nvfp4")
    x = normal(M, K)
    with torch.no_grad():
        assert same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
        assert same_bits(torch.export.export(layer, (x,)).module()(x), layer(x))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            lambda: nn.Linear(K, N).state_dict(),
            r"weight is torch\.float32 \[136, 200\]; it must be",
        ),
        (lambda: Linear(K, N, "int4-group32").state_dict(), "weight_scale is torch.bfloat16"),
        (lambda: Linear(K - 1, N, "mxfp4").state_dict(), '"columns": 199'),
        (lambda: {"weight": Linear(K, N, "mxfp4").state_dict()["weight"]}, "but no scales"),
        (lambda: {"weight_scale_2": torch.ones(1)}, "weight_scale_2 is no part of this layer"),
    ],
)
def test_a_state_of_another_format_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        Linear(K, N, "mxfp4").load_state_dict(source(), strict=False)


def test_missing_and_unexpected_keys_are_reported():
    report = Linear(K, N, "mxfp4").load_state_dict({"weight_": normal(1)}, strict=False)
    assert {"weight", "weight_scale", "bias"} <= set(report.missing_keys)
    assert report.unexpected_keys == ["weight_"]


def test_bad_arguments():
    plain = torch.empty(N, K, device="meta")
    block = tilepipe.Quantized(
        "fp8-block", normal(N, K, dtype=torch.float8_e4m3fn), torch.rand(2, 2)
    )
    for make, message in [
        (lambda: Linear.from_weight(plain), "format is None for a Tensor"),
        (lambda: Linear.from_weight(block, None, "nvfp4"), "format is 'nvfp4' for a Quantized"),
        (lambda: Linear.from_weight(plain, normal(3), "nvfp4"), r"and bias \[3\]"),
        (lambda: Linear.from_weight(block, power_of_two_scales=True), "has other scales"),
        (lambda: Fp8Linear.from_weight(plain, None, "nvfp4"), r"use tilepipe\.Linear"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def test_an_fp8_layer_follows_its_buffers_and_loads_old_pickles():
    first, second = (Fp8Linear.from_weight(normal(N, K), normal(N)) for _ in range(2))
    x = normal(M, K)
    assert same_bits(torch.func.functional_call(first, second.state_dict(), x), second(x))

    assert same_bits(pickle.loads(pickle.dumps(second))(x), second(x))

    # All that the first release had.
    state = vars(nn.Module()) | {"in_features": K, "out_features": N}
    state |= {"batch_invariant": False, "constant_weights": False}
    state |= {"_buffers": dict(second.named_buffers()), "_parameters": {"bias": second.bias}}
    old = Fp8Linear.__new__(Fp8Linear)
    old.__setstate__(state)
    assert same_bits(old(x), second(x))
    assert list(old.half().state_dict()) == ["bias", "weight", "weight_scale_inv"]


@pytest.mark.gpu
def test_a_gpu_holds_one_copy():
    layer = Linear.from_weight(normal(1024, 1024), None, "nvfp4")
    before = torch.cuda.memory_allocated()
    layer.cuda()
    assert torch.cuda.memory_allocated() - before < 1.1 * 1024 * 1024 * 9 / 16
    assert not layer.stored.values.is_cuda
    x = normal(M, 1024)
    assert relative_error(layer(x.cuda()).cpu(), x.double() @ numbers(layer.stored).T) < ERROR
