import copy

import pytest
import torch
from support import K, M, N, normal, relative_error, round_to_fp8, same_bits
from torch import nn

from tilepipe import Fp8Linear, use_simulator

ERROR = 2**-8 + 1e-3  # Rounding to bf16, and the tensor cores' sums.


@pytest.fixture
def linear(device):
    return nn.Linear(K, N, dtype=torch.bfloat16)


def test_it_takes_any_leading_dimensions(linear):
    layer = Fp8Linear.from_linear(linear)
    x = normal(3, 2, K).transpose(0, 1)
    y = layer(x)
    exact = round_to_fp8(x.flatten(0, 1), 1) @ round_to_fp8(linear.weight, 128).T + linear.bias
    assert y.dtype == x.dtype
    assert relative_error(y, exact.view(2, 3, N)) < ERROR
    assert relative_error(y, linear(x)) < 0.05
    assert same_bits(layer(x[1, 2]), y[1, 2])
    assert layer(x[:, :0]).shape == (2, 0, N)
    with pytest.raises(ValueError, match=r"x has the shape \[2, 3, 8\]; its last size must be 200"):
        layer(x[..., :8])


def test_it_rounds_its_scales_up_for_blackwell_when_asked():
    linear, x = nn.Linear(K, N, dtype=torch.bfloat16), normal(M, K).requires_grad_()
    with use_simulator("sm120", sms=4):
        layer = Fp8Linear.from_linear(linear, power_of_two_scales=True)
        y = layer(x)
        y.sum().backward()
        assert not Fp8Linear(K, N, dtype=torch.bfloat16, power_of_two_scales=True)(x).any()
    assert (layer.weight_scale_inv.frexp().mantissa == 0.5).all()
    assert relative_error(y, linear(x)) < 0.05
    assert relative_error(x.grad, linear.weight.sum(0).expand(M, K)) < 0.05


def test_gradients_reach_x_and_the_bias(linear):
    layer = Fp8Linear.from_linear(linear)
    x, upstream = normal(M, K).requires_grad_(), normal(M, N)
    layer(x).backward(upstream)
    assert [name for name, _ in layer.named_parameters()] == ["bias"]
    assert relative_error(x.grad, upstream.double() @ round_to_fp8(linear.weight, 128)) < 2**-7
    assert relative_error(layer.bias.grad, upstream.double().sum(0)) < 2**-8


@pytest.mark.parametrize("assign", [False, True])
def test_its_state_is_a_checkpoint(linear, assign):
    layer = Fp8Linear.from_linear(linear)
    state = layer.state_dict()
    assert {name: (part.dtype, part.shape) for name, part in state.items()} == {
        "weight": (torch.float8_e4m3fn, (N, K)),
        "weight_scale_inv": (torch.float32, (2, 2)),
        "bias": (torch.bfloat16, (N,)),
    }
    assert all(part.is_contiguous() for part in state.values())
    loaded = Fp8Linear(K, N, device="meta" if assign else None, dtype=torch.bfloat16)
    loaded.load_state_dict(state, assign=assign)
    assert loaded.weight_scale_inv.stride() == (4, 1)
    x = normal(M, K)
    assert same_bits(loaded(x), layer(x))
    with pytest.raises(ValueError, match=r"weight is torch\.bfloat16"):
        loaded.load_state_dict(linear.state_dict(), strict=False)


def test_conversions_leave_the_quantised_parts(linear):
    layer = Fp8Linear.from_linear(linear)
    converted = copy.deepcopy(layer).cpu().half().to(layer.weight.device, torch.float32)
    assert converted.bias.dtype == torch.float32
    for before, after in zip(layer.buffers(), converted.buffers(), strict=True):
        assert same_bits(before, after)
        assert before.stride() == after.stride()


def test_autocast_chooses_the_result_s_type(linear, device):
    layer = Fp8Linear.from_linear(linear)
    x = normal(M, K)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x.float())
    assert same_bits(y, layer(x))


def test_it_needs_no_device_for_shapes():
    layer = Fp8Linear.from_linear(nn.Linear(K, N, bias=False, device="meta"))
    assert layer(torch.empty(7, K, device="meta")).shape == (7, N)
    for shape in ([7, 8], []):
        with pytest.raises(ValueError, match="its last size must be 200"):
            layer(torch.empty(shape, device="meta"))
    with pytest.raises(ValueError, match="the tensors are on cpu and meta"):
        layer(torch.empty(7, K))
    assert repr(layer) == "Fp8Linear(in_features=200, out_features=136, bias=False)"
