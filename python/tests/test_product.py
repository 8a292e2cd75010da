"""What a product takes besides two operands: out, any rank, custom steps, and its planning."""

import json
import os
import struct
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from support import K, M, N, normal, relative_error, same_bits
from torch.utils._python_dispatch import TorchDispatchMode

import tilepipe

F32_ERROR = 1e-5
BF16_ERROR = 2**-8

CAP = """struct Cap {
  float limit;
  TILEPIPE_DEVICE float operator()(float x) const { return x < limit ? x : limit; }
};"""


def exact(a, b):
    return a.double() @ b.double().mT


def test_out_is_written_and_added_to_in_place(device):
    a, b = normal(M, K), normal(N, K)
    whole = torch.ones(M, N + 8)
    out = whole[:, :N]
    assert tilepipe.gemm(a, b, out=out) is out
    assert relative_error(out, exact(a, b)) < F32_ERROR
    tilepipe.gemm(a, b, out=out, beta=1)
    tilepipe.gemm(a, b, out=out, beta=0.5, c=out)
    assert relative_error(out, 2 * exact(a, b)) < F32_ERROR
    assert (whole[:, N:] == 1).all()


def test_out_under_compile_and_autograd():
    a, b, out = normal(M, K), normal(N, K), torch.ones(M, N + 8)[:, :N]

    def accumulate(a, b, out):
        tilepipe.gemm(a, b, out=out, beta=1)

    torch.compile(accumulate, fullgraph=True, backend="aot_eager")(a, b, out)
    assert relative_error(out, exact(a, b) + 1) < F32_ERROR
    loss = (torch.ones(M, N, requires_grad=True) * out).sum()
    accumulate(a, b, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(NotImplementedError, match="out is set, and a tensor requires grad"):
        accumulate(a.requires_grad_(), b, out)
    with pytest.raises(NotImplementedError, match="out is set, and a tensor requires grad"):
        accumulate(a.detach(), tilepipe.quantize(b.requires_grad_(), "mxfp4"), out)


def test_leading_dimensions_broadcast():
    a, b = normal(2, 1, M, K), normal(3, N, K)
    d = tilepipe.gemm(a, b)
    assert relative_error(d, exact(a, b)) < BF16_ERROR
    assert same_bits(tilepipe.gemm(a, b, out=torch.empty_like(d)), d)
    assert same_bits(tilepipe.gemm(a.transpose(0, 1), b[1])[0], d[:, 1])
    arrays = (x.float().numpy().astype(ml_dtypes.bfloat16) for x in (a, b))
    assert np.array_equal(tilepipe.gemm(*arrays).astype("f"), d.float().numpy())


def test_tokens_of_any_rank_are_one_product():
    a, b, residual = normal(2, 3, 1, K), normal(N, K), normal(2, 3, 1, N)
    assert tilepipe.explain(a, b) == tilepipe.explain(a.view(6, K), b)
    assert tilepipe.explain(a, b) != tilepipe.explain(a.view(6, 1, K), b[None])
    d = tilepipe.gemm(a, b, residual=residual)
    assert relative_error(d, exact(a, b) + residual) < BF16_ERROR


@pytest.mark.parametrize("format", ["fp8-block", "nvfp4"])
def test_quantised_tensors_have_any_rank(format):
    x = normal(2, 3, M, K)
    quantized = tilepipe.quantize(x, format)
    assert quantized.shape == x.shape
    expected = tilepipe.dequantize(tilepipe.quantize(x.flatten(0, 1), format))
    assert same_bits(tilepipe.dequantize(quantized), expected.view(x.shape))


def test_a_custom_step(device):
    a, b = normal(M, K), normal(N, K)

    def capped(limit):
        step = tilepipe.CustomStep(CAP, "Cap", struct.pack("f", limit))
        return tilepipe.gemm(a, b, custom=step, dtype="f32")

    for limit in (6, -1):
        assert relative_error(capped(limit), exact(a, b).clamp(max=limit)) < F32_ERROR


def test_a_custom_step_compiles_or_is_refused():
    a, b = normal(M, K), normal(N, K)
    step = tilepipe.CustomStep(CAP, "Cap", struct.pack("f", 6))

    def capped(a):
        return tilepipe.gemm(a, b, custom=step, dtype="f32")

    assert same_bits(torch.compile(capped, fullgraph=True, backend="aot_eager")(a), capped(a))
    with pytest.raises(NotImplementedError, match="no autograd formula"):
        capped(a.clone().requires_grad_()).sum().backward()
    with pytest.raises(ValueError, match="65 bytes"):
        tilepipe.gemm(a, b, custom=tilepipe.CustomStep(CAP, "Cap", bytes(65)))
    with pytest.raises(ValueError, match="null character"):
        tilepipe.gemm(a, b, custom=tilepipe.CustomStep("\0" + CAP, "Cap"))


@pytest.mark.parametrize(("layout", "alignment"), [("contiguous", 4), ("masked", 1)])
def test_experts_clear_their_padding_unless_they_add_to_it(device, layout, alignment):
    leading = (3,) if layout == "masked" else ()
    a, b = normal(*leading, 12, K), normal(3, N, K)
    groups = tilepipe.Groups(torch.tensor([3, 0, 5], dtype=torch.int32), layout, alignment)
    used = torch.zeros(*leading, 12, dtype=torch.bool)
    used.view(-1)[[0, 1, 2, *(range(24, 29) if leading else range(4, 9))]] = True
    out = tilepipe.gemm(a, b, groups=groups, out=torch.full((*leading, 12, N), torch.nan))
    assert out[used].isfinite().all()
    assert out[used].all()
    assert not out[~used].any()
    if not leading:
        added = tilepipe.gemm(a, b, groups=groups, out=torch.ones_like(out), beta=1)
        torch.testing.assert_close(added, out + 1)


def test_names_may_be_spelled_as_for_the_command():
    a, b = torch.empty(M, K, device="meta"), torch.empty(N, K, device="meta")
    assert tilepipe.quantize(b, "fp8-block").format == "fp8-128x128"
    assert tilepipe.quantize(a, "fp8-block", block="1x128").format == "fp8-1x128"
    assert tilepipe.gemm(a, b, dtype="bf16").dtype == torch.bfloat16
    a, b = normal(M, K), normal(N, K)
    explained = [tilepipe.explain(a, b, activation=name) for name in ("gelu-tanh", "gelu_tanh")]
    assert explained[0] == explained[1]
    assert "GeluTanh" in explained[0]


def test_messages_use_the_caller_s_names():
    a, b = normal(M, K), normal(N, K)
    nvfp4 = tilepipe.quantize(a, "nvfp4")
    for kind, text, call in [
        (ValueError, r"^out has the shape \[5, 200\]", lambda: tilepipe.gemm(a, b, out=a.clone())),
        (ValueError, "^out overlaps a", lambda: tilepipe.gemm(a, b, out=a[:, :N])),
        (ValueError, "but out is bfloat16", lambda: tilepipe.gemm(a, b, out=a, dtype="f32")),
        (
            ValueError,
            "is 'clamped_swiglu'",
            lambda: tilepipe.gemm(a, b, activation="clamped-swiglu"),
        ),
        (
            ValueError,
            "leading sizes",
            lambda: tilepipe.gemm(a.expand(2, 2, M, K), b.expand(3, N, K)),
        ),
        (ValueError, "format is 'mxfp4'", lambda: tilepipe.quantize(a, "mxfp4", block="1x128")),
        (NotImplementedError, "^x is .* weight is", lambda: tilepipe.linear(a, b, tokens="mxfp8")),
        (ValueError, "tokens is 'sparse'", lambda: tilepipe.linear(a, b, tokens="sparse")),
        (
            ValueError,
            "^input_scale is set",
            lambda: tilepipe.linear(a, b, input_scale=torch.ones(1)),
        ),
        (
            ValueError,
            "same tensor_scale",
            lambda: tilepipe.gemm(nvfp4, nvfp4, batch_invariant=True),
        ),
        (ValueError, "^expected_count is 4294967296, which", lambda: grouped(a, b, 2**32)),
        (TypeError, "^expected_count is a float", lambda: grouped(a, b, 1.5)),
        (TypeError, "^bias is a .*; it must be a tensor", lambda: tilepipe.gemm(a, b, bias=1)),
    ]:
        with pytest.raises(kind, match=text):
            call()


def grouped(a, b, expected_count):
    counts = torch.zeros(1, dtype=torch.int32)
    return tilepipe.gemm(a, b[None], groups=tilepipe.Groups(counts, expected_count=expected_count))


def test_nvfp4_tokens_are_batch_invariant_with_a_fixed_scale():
    x, weight = normal(M, K), tilepipe.quantize(normal(N, K), "nvfp4")
    x[-1] *= 37
    options = {"tokens": "nvfp4", "batch_invariant": True}
    with pytest.raises(ValueError, match="give every batch the same input_scale"):
        tilepipe.linear(x, weight, **options)
    scale = torch.tensor([0.1])
    y = tilepipe.linear(x, weight, input_scale=scale, **options)
    assert same_bits(tilepipe.linear(x[:2], weight, input_scale=scale, **options), y[:2])
    tokens = tilepipe.quantize(x, "nvfp4", tensor_scale=scale)
    assert same_bits(tilepipe.gemm(tokens, weight, batch_invariant=True), y)


def sparse_or_quantized(dense, format):
    if format == "sparse":
        return tilepipe.compress(pruned := tilepipe.prune(dense)), pruned
    weight = tilepipe.quantize(dense, format)
    return weight, tilepipe.dequantize(weight)


@pytest.mark.parametrize(
    ("format", "size"),
    [("mxfp4", 1), ("mxfp4", 1000), ("nvfp4", 1), ("int4-group", 1), ("sparse", 1)],
)
def test_prepared_weights_take_the_packed_kernels(format, size):
    x, upstream = normal(M, K).requires_grad_(), normal(M, N)
    weight, numbers = sparse_or_quantized(normal(N, K) * size, format)
    prepared = tilepipe.prepare(weight)
    assert isinstance(prepared, tilepipe.Prepared)
    assert prepared.shape == (N, K)
    assert same_bits(prepared.stored.values, weight.values)
    assert tilepipe.explain(x, prepared) != tilepipe.explain(x, weight)
    y = tilepipe.linear(x, prepared)
    assert relative_error(y, exact(x, numbers)) < BF16_ERROR
    assert same_bits(tilepipe.gemm(x.detach(), prepared), y)
    if format == "mxfp4":
        y.backward(upstream)
        assert relative_error(x.grad, exact(upstream, numbers.T)) < BF16_ERROR


def test_numpy_s_weights_are_prepared_too():
    x, dense = (t.float().numpy().astype(ml_dtypes.bfloat16) for t in (normal(M, K), normal(N, K)))
    weight = tilepipe.quantize(dense, "int4-group")
    y = tilepipe.gemm(x, tilepipe.prepare(weight)).astype("f")
    expected = exact(*map(torch.from_numpy, (x.astype("f"), tilepipe.dequantize(weight))))
    assert relative_error(torch.from_numpy(y), expected) < BF16_ERROR


def test_blackwell_s_fp4_weights_only_get_interleaved_scales():
    weight = tilepipe.quantize(normal(N, K), "nvfp4", interleave_scales=False)
    with tilepipe.use_simulator("sm120"):
        prepared = tilepipe.prepare(weight)
    assert prepared.scale_layout == "interleaved"
    assert same_bits(tilepipe.dequantize(prepared), tilepipe.dequantize(weight))


def test_an_observer_sees_the_operator_that_an_eager_call_skips():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(str(function))
            return function(*arguments, **keywords or {})

    seen = []
    x, weight = normal(M, K), normal(N, K)
    with Recorder():
        y = tilepipe.linear(x, weight)
    assert seen == ["tilepipe.linear.default"]
    assert same_bits(y, tilepipe.linear(x, weight))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert same_bits(y, tilepipe.gemm(x, weight))
    assert "tilepipe::gemm" in [event.name for event in profile.events()]
    assert same_bits(tilepipe.gemm(torch._neg_view(x), weight), -y)


PROGRAM = """
import sys
sys.modules["torch"] = None
import ml_dtypes, numpy, tilepipe
tilepipe.use_simulator(sms=4)
a, b = (numpy.ones((rows, 64), ml_dtypes.bfloat16) for rows in (5, 16))
"""


def run_program(line, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-c", PROGRAM + line]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_precompiled_kernels_serve_a_process_without_a_cache(tmp_path):
    a, b = (torch.empty(rows, 64, dtype=torch.bfloat16, device="meta") for rows in (5, 16))
    files = tilepipe.precompile(a, b, arch="sim:sm90", sms=4, folder=tmp_path / "kernels")
    assert sorted(files) == sorted(path for path in (tmp_path / "kernels").iterdir())
    done = run_program(
        "print(tilepipe.gemm(a, b)[0, 0], flush=True); tilepipe.gemm(a, b, activation='relu')",
        TILEPIPE_PRECOMPILED=tmp_path / "kernels",
        TILEPIPE_MISS_IS_ERROR=1,
        TILEPIPE_CACHE_PATH=tmp_path / "cache",
    )
    assert done.stdout == "64\n"
    assert "a miss is set to be an error" in done.stderr


def test_tuning_stores_a_choice_and_leaves_out(tmp_path):
    done = run_program(
        "out = numpy.zeros((5, 16), a.dtype)\nprint(tilepipe.tune(a, b, out=out), out.any())",
        TILEPIPE_TUNING_TABLE=tmp_path / "table.json",
    )
    assert "because" in done.stdout, done.stderr
    assert done.stdout.endswith("False\n")
    assert len(json.loads((tmp_path / "table.json").read_text())["entries"]) == 1
