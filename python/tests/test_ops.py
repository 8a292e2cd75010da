"""Each op against float64, and its refusals."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from support import K, M, N, normal, relative_error, round_to_fp8, same_bits
from torch.nn.functional import silu

import tilepipe

F32_ERROR = 1e-5
BF16_ERROR = 2**-8
FP8_SUM_ERROR = 1e-3  # The tensor cores keep about 14 bits of a sum of FP8 products.


def test_the_whole_epilogue_on_views(device):
    a, b = normal(M, 2 * K)[:, 1::2], normal(K, N).T
    c, bias, residual = normal(M, N), normal(2 * N)[::2], normal(M, N // 2)
    a_scale, b_scale = torch.rand(M), torch.rand(N)
    d = tilepipe.gemm(
        *(a, b),
        a_scale=a_scale,
        b_scale=b_scale,
        alpha=0.5,
        beta=2,
        c=c,
        bias=bias,
        activation="silu",
        gate="interleaved",
        residual=residual,
        dtype=torch.float32,
    )
    sums = a.double() @ b.double().T * a_scale[:, None] * b_scale * 0.5 + 2 * c + bias
    assert relative_error(d, silu(sums[:, ::2]) * sums[:, 1::2] + residual) < F32_ERROR


def test_experts_requantise_and_zero_their_padding(device):
    a = tilepipe.quantize(normal(12, K), "fp8-1x128")
    b = tilepipe.quantize(normal(3, N, K), "fp8-128x128")
    groups = tilepipe.Groups(torch.tensor([3, 0, 5], dtype=torch.int32), alignment=4)
    d = tilepipe.dequantize(tilepipe.gemm_to_fp8(a, b, groups=groups))
    rows, weights = tilepipe.dequantize(a).double(), tilepipe.dequantize(b).double()
    assert relative_error(d[:3], rows[:3] @ weights[0].T) < 2**-4
    assert relative_error(d[4:9], rows[4:9] @ weights[2].T) < 2**-4
    assert not d[3].any()
    assert not d[9:].any()


@pytest.mark.parametrize(("format", "block_rows"), [("fp8-1x128", 1), ("fp8-128x128", 128)])
def test_fp8_follows_the_documented_rule(device, format, block_rows):
    x = normal(K, N).T
    quantized = tilepipe.quantize(x, format)
    assert same_bits(tilepipe.dequantize(quantized), round_to_fp8(x, block_rows).float())
    assert quantized.values.stride(0) % 16 == 0
    assert max(quantized.scales.stride()) % 4 == 0


@pytest.mark.parametrize(("format", "loss"), [("nvfp4", 0.12), ("mxfp4", 0.15), ("mxfp8", 0.04)])
def test_microscaled_weights_with_an_odd_k(device, format, loss):
    x, weight = normal(M, K - 1), normal(N, K - 1)
    quantized = tilepipe.quantize(weight, format)
    rounded = tilepipe.dequantize(quantized)
    assert 0 < relative_error(rounded, weight) < loss
    assert relative_error(tilepipe.gemm(x, quantized), x.double() @ rounded.double().T) < BF16_ERROR
    stored = tilepipe.quantize(
        weight, format, interleave_scales=False, tensor_scale=quantized.tensor_scale
    )
    assert stored.scales.shape[0] == N
    assert same_bits(tilepipe.dequantize(stored), rounded)


@pytest.mark.parametrize("format", ["fp8-1x128", "fp8-128x128", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0, 3, 8)])
def test_empty_tensors(format, shape):
    for x in (torch.empty(shape), np.empty(shape, np.float32)):
        assert tilepipe.dequantize(tilepipe.quantize(x, format)).shape == shape


def test_sparse_weights(device):
    x, dense = normal(M, K), normal(N, K)
    pruned = tilepipe.prune(dense)
    largest = dense.abs().view(-1, 4).sort().values[:, 2:]
    assert torch.equal(pruned.abs().view(-1, 4).sort().values, torch.cat([0 * largest, largest], 1))
    weight = tilepipe.compress(pruned)
    assert torch.equal(tilepipe.decompress(weight), pruned)
    assert relative_error(tilepipe.gemm(x, weight), x.double() @ pruned.double().T) < BF16_ERROR
    with pytest.raises(ValueError, match="row 0"):
        tilepipe.compress(dense)


def test_scatter_add_changes_only_its_view(device):
    whole, source = torch.ones(6, 8), torch.randint(9, (20, 4)).float()
    index = torch.randint(6, (20,))
    expected = whole.clone()
    expected[:, 1::2].index_add_(0, index, source, alpha=2)
    tilepipe.scatter_add(whole[:, 1::2], index, source, alpha=2)
    assert torch.equal(whole, expected)

    def add_astray():
        tilepipe.scatter_add(whole[:, 1::2], index + 6, source)
        tilepipe.check_faults()

    with pytest.raises(ValueError, match="skipped 20 indices"):
        add_astray()


def test_column_sum(device):
    x = torch.randn(70, N)
    assert relative_error(tilepipe.column_sum(x), x.double().sum(0)) < F32_ERROR


def test_numpy_gives_the_same_bits_from_any_strides_and_thread():
    x, weight = normal(M, K), normal(N, K)

    def linear(x, weight, bias):
        a, b = tilepipe.quantize(x, "fp8-1x128"), tilepipe.quantize(weight, "fp8-128x128")
        return tilepipe.gemm(a, b, bias=bias)

    def as_array(tensor):
        return tensor.float().numpy().astype(ml_dtypes.bfloat16)

    bias = normal(N)
    expected = linear(x, weight, bias)
    exact = round_to_fp8(x, 1) @ round_to_fp8(weight, 128).T + bias
    assert relative_error(expected, exact) < BF16_ERROR + FP8_SUM_ERROR
    others = np.asfortranarray(as_array(weight)), as_array(bias)
    with ThreadPoolExecutor(2) as threads:
        forwards, backwards = threads.map(
            lambda step: linear(as_array(x)[::step], *others), (1, -1)
        )
    assert forwards.dtype == ml_dtypes.bfloat16
    assert np.array_equal(forwards, as_array(expected))
    assert np.array_equal(backwards[::-1], forwards)


def test_the_simulator_takes_a_mapped_file_s_unaligned_tensor():
    x = np.frombuffer(bytearray(25), np.float32, offset=1).reshape(3, 2)
    x[...] = [1, 2]
    assert tilepipe.column_sum(x).tolist() == [3, 6]


def test_a_given_tensor_scale_may_be_read_only_memory(tmp_path):
    np.save(tmp_path / "scale.npy", np.float32(0.5))
    scale = np.load(tmp_path / "scale.npy", mmap_mode="r")
    x = np.full((2, 16), 3, ml_dtypes.bfloat16)
    assert (tilepipe.dequantize(tilepipe.quantize(x, "nvfp4", tensor_scale=scale)) == 3).all()


def test_the_simulator_runs_only_when_asked():
    with tilepipe.use_simulator(None):
        for x in (torch.ones(1, 4), np.ones((1, 4), np.float32)):
            with pytest.raises(tilepipe.Error, match=r"call tilepipe\.use_simulator"):
                tilepipe.prune(x)
    assert tilepipe.device_name() == "sim:sm90"
    x = normal(0, K, dtype=torch.float32)
    with tilepipe.use_simulator("sm120"), pytest.raises(NotImplementedError, match="sm_90a"):
        tilepipe.gemm(x, x)


@pytest.mark.parametrize("arch", ["sm100", "sm120"])
def test_blackwell_applies_scales_that_are_powers_of_two(arch):
    x = normal(M, K)
    a, other = (tilepipe.quantize(x, "fp8-1x128", round_scales_up=up) for up in (True, False))
    b = tilepipe.quantize(normal(N, K), "fp8-128x128", round_scales_up=True)
    exact = tilepipe.dequantize(a).double() @ tilepipe.dequantize(b).double().T
    with tilepipe.use_simulator(arch, sms=4):
        assert relative_error(tilepipe.gemm(a, b, power_of_two_scales=True), exact) < BF16_ERROR
        assert tilepipe.gemm(other, b, power_of_two_scales=True).isnan().all()
        with pytest.raises(ValueError, match="both must be block-scaled FP8"):
            tilepipe.gemm(x, x, power_of_two_scales=True)


def test_deterministic_mode():
    for mode in (True, False):
        tilepipe.set_deterministic_mode(mode)
        assert tilepipe.use_deterministic_mode() is mode
    tilepipe.set_deterministic_mode(None)


@pytest.mark.parametrize("ones", [torch.ones, lambda *shape: np.ones(shape, np.float32)])
def test_errors_have_the_library_s_sentence(ones):
    a = ones(3, 8)
    with pytest.raises(tilepipe.InvalidArgumentError) as caught:
        tilepipe.gemm(a, ones(4, 6))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (
        str(error) == "a is [3, 8] and b is [4, 6]; as [M, K] and [N, K], they must have the same K"
    )
    assert error.code == 3

    sparse, fp8 = tilepipe.Sparse(a, a), tilepipe.Quantized("fp8-1x128", a, ones(3, 1))
    for kind, text, call in [
        (ValueError, r"a has the shape \[8\]; it must have 2", lambda: tilepipe.gemm(ones(8), a)),
        (ValueError, r"x has the shape \[8\]", lambda: tilepipe.quantize(ones(8), "fp8-1x128")),
        (ValueError, "bias has the shape", lambda: tilepipe.gemm(a, a, bias=ones(2))),
        (ValueError, "d is f64", lambda: tilepipe.gemm(a, a, dtype="float64")),
        (ValueError, "activation is 'tanh'", lambda: tilepipe.gemm(a, a, activation="tanh")),
        (ValueError, "there is no c", lambda: tilepipe.gemm(a, a, beta=1)),
        (ValueError, "format is 'fp8'", lambda: tilepipe.quantize(a, "fp8")),
        (ValueError, "out overlaps source", lambda: tilepipe.scatter_add(a, index_like(a), a)),
        (ValueError, "out of range", lambda: tilepipe.use_simulator(sms=2**32 + 1)),
        (NotImplementedError, "a is sparse, b is sparse", lambda: tilepipe.gemm(sparse, sparse)),
        (TypeError, "no option 'bais'", lambda: tilepipe.gemm(a, a, bais=a)),
        (ValueError, r"the type of x\.values is 'float32'", lambda: tilepipe.dequantize(fp8)),
        (TypeError, r"must be a tilepipe\.Quantized", lambda: tilepipe.dequantize(a)),
        (TypeError, "is a list", lambda: tilepipe.gemm([[1.0]], a)),
        (TypeError, "both be tensors", lambda: tilepipe.gemm(torch.ones(1, 1), np.ones((1, 1)))),
    ]:
        with pytest.raises(kind, match=text):
            call()


def index_like(matrix):
    return (torch if isinstance(matrix, torch.Tensor) else np).arange(len(matrix))


def test_arrays_that_dlpack_cannot_describe_are_refused():
    with pytest.raises(ValueError, match="byte order"):
        tilepipe.prune(np.ones((1, 4), ">f4"))
    with pytest.raises(ValueError, match="whole elements"):
        tilepipe.prune(np.ones((2, 4), "f4, u1")["f0"])
    with pytest.raises(ValueError, match="complex64"):
        tilepipe.prune(np.ones((1, 4), np.complex64))
    with pytest.raises(ValueError, match="read-only"):
        tilepipe.scatter_add(np.broadcast_to(1.0, (1,)), np.zeros(1, int), np.ones(1))


def test_an_option_takes_effect_or_is_refused():
    a = torch.ones(8, 64, dtype=torch.bfloat16)
    b = torch.tensor([0.25, -0.5]).repeat(64)[:, None].repeat(1, 64).bfloat16()
    options = {"activation": "silu", "gate": "interleaved", "dtype": torch.float32}
    for limit, expected in (
        ({}, -512),
        ({"gate_limit": 7}, -512),
        ({"gate_limit": 10}, -99.9955),
        ({"limit_gate": True}, -48.95536),
    ):
        d = tilepipe.gemm(a, b, **limit, **options)
        torch.testing.assert_close(d, torch.full((8, 64), float(expected)))
    with pytest.raises(ValueError, match="gate_limit is 10, but there is no gate"):
        tilepipe.gemm(a, b, gate_limit=10)
    q = tilepipe.quantize(a, "fp8-1x128")
    with pytest.raises(ValueError, match=r"a\.k is 60"):
        tilepipe.gemm(tilepipe.Quantized(q.format, q.values, q.scales, k=60), q)
