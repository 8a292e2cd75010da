"""`Fp8TrainingLinear`, and the example that trains with it."""

import copy
import importlib
import re
from pathlib import Path

import pytest
import torch
from support import K, M, N, normal, relative_error, round_to_fp8, same_bits
from torch import nn
from tracing import Operators, compiled

import tilepipe
from tilepipe import Fp8TrainingLinear

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
TOKENS = 130  # Two blocks along the tokens, the second ragged.
exhaustive = pytest.mark.exhaustive
DEVICES = [
    pytest.param(f"{code}:{arch}", marks=[pytest.mark.ptx] * (code == "ptx"))
    for code in ("sim", "ptx")
    for arch in ("sm90", "sm100", "sm120")
]


def uneven(rows, cols, dtype=BF16):
    """Rows and columns of such different sizes that blocks in the wrong direction would show."""
    sizes = 2 ** (4 * torch.rand(rows, 1)) * 2 ** (4 * torch.rand(cols))
    return (torch.randn(rows, cols) * sizes / 16).to(dtype)


def step(layer, x, upstream, function=None):
    """The result, and the gradients of x, the weight and the bias."""
    x = x.detach().requires_grad_()
    y = (layer if function is None else function)(x)
    return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], upstream)


def rounded_up(x, block_rows):
    """As `round_to_fp8`, with each scale raised to a power of two."""
    rounded = x.detach().double()
    for band in rounded.split(block_rows):
        for block in band.split(128, dim=1):
            scale = 2 ** (block.abs().max().clamp(min=1e-4) / 448).log2().ceil()
            block.copy_((block / scale).float().to(torch.float8_e4m3fn).double() * scale)
    return rounded


def check(layer, x, upstream, function=None):
    found = step(layer, x, upstream, function)
    assert [t.shape for t in found[:2]] == [upstream.shape, x.shape]
    assert [t.dtype for t in found[:3]] == [upstream.dtype, x.dtype, layer.weight.dtype]
    x, upstream = x.reshape(-1, layer.in_features), upstream.reshape(-1, layer.out_features)
    fp8 = rounded_up if layer.power_of_two_scales else round_to_fp8
    weight, bias = fp8(layer.weight, 128), 0 if layer.bias is None else layer.bias.double()
    recipe = (
        fp8(x, 1) @ weight.T + bias,
        fp8(upstream, 1) @ weight,
        fp8(upstream.T, 1) @ fp8(x.T, 1).T,
        upstream.double().sum(0),
    )
    exact = nn.Linear(layer.in_features, layer.out_features, layer.bias is not None).double()
    exact.load_state_dict(layer.state_dict())
    unrounded = step(exact, x.double(), upstream.double())
    for got, expected, ideal in zip(found, recipe, unrounded, strict=False):
        got = got.reshape(expected.shape)
        # Hopper's tensor cores keep 13 bits of a sum of FP8, and truncate at each of four steps.
        assert relative_error(got, expected) < torch.finfo(got.dtype).eps / 2 + 4 * 2**-13
        # Each of two factors is within 2^-4, and independent errors add as squares.
        assert relative_error(got, ideal) < 2**0.5 * 2**-4
    return found


@pytest.fixture
def layer():
    return Fp8TrainingLinear(K, N, dtype=BF16)


@pytest.fixture
def data():
    return uneven(TOKENS, K).view(2, -1, K), uneven(TOKENS, N).view(2, -1, N)


@pytest.fixture
def deterministic():
    tilepipe.set_deterministic_mode(True)
    yield
    tilepipe.set_deterministic_mode(None)


def test_the_three_products_follow_the_recipe_and_repeat(layer, data, deterministic):
    first = check(layer, *data)
    for seed, function in ((1, layer), (2, layer), (3, compiled(layer))):
        tilepipe.use_simulator(sms=4, seed=seed)
        assert all(map(same_bits, step(layer, *data, function), first))


@exhaustive
@pytest.mark.parametrize("power_of_two_scales", [False, True])
@pytest.mark.parametrize("where", DEVICES)
def test_every_device_trains_to_the_same_bits(where, power_of_two_scales, data, deterministic):
    start = Fp8TrainingLinear(K, N, dtype=BF16, power_of_two_scales=power_of_two_scales)
    runs = []
    for seed in (1, 2):
        tilepipe.use_simulator(where, sms=4, seed=seed)
        layer = copy.deepcopy(start)
        check(layer, *data)
        optimiser = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            nn.functional.mse_loss(layer(data[0]), data[1]).backward()
            optimiser.step()
        runs.append(list(layer.state_dict().values()))
    assert not same_bits(runs[0][0], start.weight.detach())
    assert all(map(same_bits, *runs))


@pytest.mark.gpu
def test_on_a_gpu(layer, data, deterministic):
    with torch.device("cuda"):
        given = layer.cuda(), *(x.cuda() for x in data)
        assert all(map(same_bits, check(*given), step(*given)))


@exhaustive
@pytest.mark.parametrize(
    ("leading", "inputs", "outputs", "dtype"),
    [((), 7, 3, F32), ((M,), 129, 257, F16), ((2, 3, 43), 256, 128, F32)],
)
def test_any_sizes_and_types(leading, inputs, outputs, dtype):
    layer = Fp8TrainingLinear(inputs, outputs, bias=dtype == F16, dtype=dtype)
    check(layer, normal(*leading, inputs, dtype=dtype), normal(*leading, outputs, dtype=dtype))


@exhaustive
def test_no_tokens_give_gradients_of_zero(layer):
    y, of_x, *others = step(layer, normal(0, K), normal(0, N))
    assert (y.shape, of_x.shape) == ((0, N), (0, K))
    assert all(map(torch.equal, others, map(torch.zeros_like, layer.parameters())))


@exhaustive
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_autocast_decides_the_result_and_not_the_gradients(backend, data):
    layer = Fp8TrainingLinear(K, N)

    def function(x):
        with torch.autocast("cpu", BF16):
            return layer(x)

    function = compiled(function, backend=backend) if backend else function
    check(layer, data[0].float(), data[1], function)


@exhaustive
def test_one_graph_serves_any_number_of_tokens(layer):
    function = compiled(layer, dynamic=True)
    check(layer, uneven(TOKENS, K), uneven(TOKENS, N), function)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(layer, uneven(300, K), uneven(300, N), function)


@pytest.mark.parametrize(
    "backend", [None, "aot_eager_decomp_partition", pytest.param("inductor", marks=exhaustive)]
)
def test_what_is_saved_is_fp8_that_tma_loads(layer, data, backend):
    function = compiled(layer, backend=backend) if backend else layer
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        function(data[0].requires_grad_())
    expected = {(torch.float8_e4m3fn, (K, TOKENS)), (F32, (K, 2))}
    if backend:
        # The compiler keeps the parameter, which costs nothing, and quantises it when it is needed.
        saved = [x for x in saved if x.data_ptr() != layer.weight.data_ptr()]
    else:
        expected |= {(torch.float8_e4m3fn, (K, N)), (F32, (2, 2))}
    assert {(x.dtype, x.shape) for x in saved} == expected
    assert all(min(x.stride()) == 1 and max(x.stride()) * x.itemsize % 16 == 0 for x in saved)


@pytest.mark.parametrize(("trained", "products"), [("x weight", 2), ("x", 1), ("weight", 1)])
def test_our_kernels_compute_only_what_is_needed(layer, data, trained, products):
    layer.weight.requires_grad_("weight" in trained)
    with Operators() as ran:
        layer(data[0].requires_grad_("x" in trained)).backward(data[1])
    assert ran.products() == {"tilepipe.gemm": 1 + products}
    assert ran.counts["tilepipe.quantize"] == 2 + 2 * products


def test_it_shares_a_linear_layers_state(data):
    linear = nn.Linear(K, N, dtype=BF16).eval()
    layer = Fp8TrainingLinear.from_linear(linear)
    assert layer.weight is linear.weight
    assert layer.bias is linear.bias
    assert not layer.training
    assert layer.state_dict().keys() == linear.state_dict().keys()
    assert Fp8TrainingLinear.from_linear(nn.Linear(K, N, bias=False)).bias is None
    with torch.no_grad(), Operators() as ran:
        y = layer(data[0])
    assert ran.counts["tilepipe.quantize"] == 2
    assert same_bits(y, layer(data[0]).detach())


def test_refusals(layer, data):
    with pytest.raises(ValueError, match=rf"input has the shape \[2, 3\]; .* must be {K}"):
        layer(normal(2, 3))
    with pytest.raises(TypeError, match="linear is a ReLU"):
        Fp8TrainingLinear.from_linear(nn.ReLU())
    with pytest.raises(tilepipe.UnimplementedError, match="no second derivative"):
        torch.autograd.grad(layer(data[0]).sum(), layer.weight, create_graph=True)
    with pytest.raises(tilepipe.UnimplementedError, match="no forward-mode derivative"):
        torch.func.jvp(layer, data[:1], data[:1])


@pytest.fixture
def fine_tune(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module("fine_tune")


def test_fine_tuning_a_small_model(fine_tune, tmp_path, capsys, monkeypatch):
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 384, "n_positions": TOKENS, "n_embd": N, "n_inner": K, "n_head": 2}
    config = GPT2Config(**sizes, n_layer=1, initializer_range=0.1, bos_token_id=1, eos_token_id=1)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    ByT5Tokenizer().save_pretrained(tmp_path)
    arguments = ["--device", "sim", "--model", str(tmp_path), "--steps", "4", "--rate", "3e-3"]
    assert fine_tune.main(arguments) == 0
    rows = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", capsys.readouterr().out, re.MULTILINE)
    assert len(rows) == 5
    assert any(bf16 != fp8 for bf16, fp8 in rows)

    assert fine_tune.main([*arguments, "--steps", "1", "--rate", "1e-9"]) == 1
    assert "did not fall" in capsys.readouterr().out
    # A gradient for only half of the outputs still lowers the loss.
    forward = Fp8TrainingLinear.forward

    def half_trained(layer, x):
        y = forward(layer, x)
        return torch.where(torch.arange(y.shape[-1]) % 2 == 0, y, y.detach())

    monkeypatch.setattr(Fp8TrainingLinear, "forward", half_trained)
    assert fine_tune.main(arguments) == 1
    assert "drifted apart" in capsys.readouterr().out


@exhaustive
@pytest.mark.parametrize("where", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_fine_tuning_the_real_model(fine_tune, where):
    assert fine_tune.main(["--device", where]) == 0
