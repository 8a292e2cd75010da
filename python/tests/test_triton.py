"""Triton's kernels on the `ptx:` devices, against float64."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import normal, relative_error

import tilepipe
from tilepipe import run_triton

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
import triton_kernels as kernels  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

pytestmark = pytest.mark.ptx
exhaustive = pytest.mark.exhaustive

# The products are exact, so only the sums in f32 round.
SUM_ERROR = 2e-6
MMA = {"sm90": "wgmma.mma_async", "sm100": "tcgen05.mma", "sm120": "mma.sync"}


@pytest.fixture(autouse=True)
def hopper(simulator):
    tilepipe.use_simulator("ptx:sm90", sms=4)


@pytest.fixture(params=MMA)
def arch(request, hopper):
    tilepipe.use_simulator(f"ptx:{request.param}", sms=4, profile=True)
    return request.param


def assert_executed(*wanted):
    """So that a test cannot pass by a simpler route than the one that it names."""
    (profile,) = tilepipe.take_profiles()
    opcodes = {opcode for role in profile["roles"] for opcode in role["opcodes"]}
    assert [part for part in wanted if not any(part in opcode for opcode in opcodes)] == []
    return profile


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.fn)
    return first + next(index for index, line in enumerate(lines) if text in line)


def places(report):
    return {(line.file, line.line) for line in report.lines}


def operands(m, n, k, dtype=torch.bfloat16):
    a, b = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype)
    return a, b, torch.full((m, n), torch.nan), a.double() @ b.double().T


def strided_product(a, b, c, tile=(128, 128, 64), **options):
    (m, n), k = c.shape, a.shape[1]
    grid = triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1])
    sizes = m, n, k, *a.stride(), *b.stride(), c.stride(0)
    run_triton(kernels.strided_product, grid, a, b, c, *sizes, *tile, **options)


def described_product(a, b, c, specialize=False, tile=(128, 128, 64), **options):
    tm, tn, tk = tile
    maps = map(TensorDescriptor.from_tensor, (a, b, c), ([tm, tk], [tn, tk], [tm, tn]))
    grid = triton.cdiv(c.shape[0], tm), triton.cdiv(c.shape[1], tn)
    options = {"num_stages": 2} | options
    run_triton(kernels.described_product, grid, *maps, a.shape[1], specialize, **options)


def test_a_product_with_plain_loads(arch):
    a, b, c, expected = operands(144, 160, 208)
    strided_product(a, b, c)
    assert relative_error(c, expected) < SUM_ERROR
    assert_executed(MMA[arch], "cp.async.cg")


def test_a_product_with_descriptors_from_the_host(arch):
    a, b, c, expected = operands(144, 160, 208)
    described_product(a, b, c)
    assert relative_error(c, expected) < SUM_ERROR
    assert_executed(MMA[arch], "cp.async.bulk.tensor")


def test_a_product_with_descriptors_from_the_device(arch):
    a, b, c, expected = operands(144, 160, 208, torch.float16)
    sizes = 144, 160, 208, 128, 64, 64, False
    run_triton(kernels.self_described_product, (2, 3), a, b, c, *sizes, num_stages=2)
    assert relative_error(c, expected) < SUM_ERROR
    assert_executed(MMA[arch], "tensormap.replace", "cp.async.bulk.tensor")


def test_a_product_with_specialised_warps(arch):
    a, b, c, expected = operands(144, 160, 272)
    if arch == "sm90":  # There Triton splits the tile, which it cannot do to the host's boxes.
        sizes = 144, 160, 272, 128, 64, 64, True
        run_triton(kernels.self_described_product, (2, 3), a, b, c, *sizes, num_stages=2)
    else:
        described_product(a, b, c, specialize=True, tile=(128, 64, 64))
    assert relative_error(c, expected) < SUM_ERROR
    assert assert_executed(MMA[arch], "mbarrier.try_wait")["threads"] > 128


def test_rows_are_gathered_and_scattered():
    tilepipe.use_simulator("ptx:sm100", profile=True)
    x, out = torch.randn(40, 64), torch.zeros(50, 64)
    taken, placed = torch.arange(32).flip(0) * 3 - 20, torch.randperm(50)[:32]
    maps = (TensorDescriptor.from_tensor(tensor, [1, 64]) for tensor in (x, out))
    run_triton(kernels.move_rows, 1, *maps, taken.int(), placed.int())
    inside = (taken >= 0) & (taken < 40)
    assert torch.equal(out, torch.zeros(50, 64).index_put((placed[inside],), x[taken[inside]]))
    assert_executed("gather4", "scatter4")


def test_warps_that_store_the_same_matrix_get_a_warning():
    out = torch.zeros(64)
    (warning,) = run_triton(kernels.add_ones, 3, TensorDescriptor.from_tensor(out, [64]))
    assert (warning.kind, warning.level) == ("shared-race", "warning")
    assert out.tolist() == [3] * 64


def test_a_product_in_clusters():
    a, b, c, expected = operands(256, 128, 128)
    tilepipe.use_simulator("ptx:sm90", sms=4, profile=True)
    described_product(a, b, c, num_ctas=2)
    assert relative_error(c, expected) < SUM_ERROR
    assert tilepipe.take_profiles()[0]["blocks"] == 4


def scaled_operand(rows, k, kind, group):
    """Its values, its scales, and the numbers that they stand for."""
    if kind == "e2m1":
        codes = torch.randint(16, (rows, k))
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
        numbers = torch.cat([sizes, -sizes])[codes]
        values = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    else:
        values = normal(rows, k, dtype=torch.float8_e4m3fn)
        numbers = values.double()
    if group == 16:
        scales = (torch.rand(rows, k // group) + 0.5).to(torch.float8_e4m3fn)
        factors = scales.double()
    else:
        scales = torch.randint(125, 130, (rows, k // group), dtype=torch.uint8)
        factors = 2 ** (scales.double() - 127)
    return values, scales, numbers * factors.repeat_interleave(group, 1)


@pytest.mark.parametrize(
    ("a_kind", "b_kind", "group"),
    [
        ("e4m3", "e4m3", 32),
        ("e2m1", "e2m1", 32),
        pytest.param("e4m3", "e2m1", 32, marks=exhaustive),
        pytest.param("e2m1", "e2m1", 16, marks=exhaustive),
    ],
)
def test_a_scaled_product(arch, a_kind, b_kind, group):
    *a, a_numbers = scaled_operand(128, 256, a_kind, group)
    *b, b_numbers = scaled_operand(128, 256, b_kind, group)
    c = torch.full((128, 128), torch.nan)
    constants = a_kind, b_kind, group, 128
    run_triton(kernels.scaled_product, 1, *a, *b, c, 128, 256, *constants, num_stages=2)
    assert relative_error(c, a_numbers @ b_numbers.T) < SUM_ERROR
    native = arch == "sm100" or (arch == "sm120" and a_kind == b_kind)
    assert_executed(MMA[arch], *["block_scale"] * native)


def test_a_descriptor_spreads_fp4():
    tilepipe.use_simulator("ptx:sm100")
    a, a_scales, a_numbers = scaled_operand(128, 256, "e4m3", 32)
    b, b_scales, b_numbers = scaled_operand(128, 256, "e2m1", 32)
    a, b = (TensorDescriptor.from_tensor(x, list(x.shape)) for x in (a, b))
    c = torch.full((128, 128), torch.nan)
    run_triton(kernels.described_scaled_product, 1, a, a_scales, b, b_scales, c)
    assert relative_error(c, a_numbers @ b_numbers.T) < SUM_ERROR


@pytest.mark.parametrize("length", [128, pytest.param(512, marks=exhaustive)])
def test_attention(arch, length):
    q, k, v = (normal(2, length, 64, dtype=torch.float16) for _ in "qkv")
    out = torch.full(q.shape, torch.nan)
    run_triton(kernels.causal_attention, (length // 64, 2), q, k, v, out, length, 0.125, 64, 64)
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(q.double(), k.double(), v.double(), is_causal=True)
    assert relative_error(out, expected) < 2**-11  # The weights are rounded to f16.
    assert_executed(MMA[arch], "ex2")


def test_a_softmax_of_strided_rows_leaves_the_rest_alone(arch):
    x, whole = torch.randn(6, 700)[:, 3:], torch.full((6, 800), 7.0)
    y = whole[:, 50:747]
    run_triton(kernels.softmax, (6,), x, y, 697, x.stride(0), y.stride(0), TILE=1024, num_warps=8)
    assert relative_error(y, x.double().softmax(1)) < 5e-7
    assert (whole == 7).sum() == 6 * (800 - 697)


def test_atomics(arch):
    x, bins = torch.randn(1024), torch.randint(10, (1024,))
    sums, counts, largest = torch.zeros(10), torch.zeros(10, dtype=torch.int32), torch.zeros(1)
    run_triton(kernels.tally, 8, x, bins, sums, counts, largest, 128)
    assert relative_error(sums, bins.bincount(x.double())) < SUM_ERROR
    assert counts.tolist() == bins.bincount().tolist()
    assert largest == x.max()


def test_a_lock_orders_blocks(arch):
    x, total, lock = torch.randn(6, 128), torch.zeros(128), torch.zeros(1, dtype=torch.int32)
    run_triton(kernels.locked_sum, 6, x, total, lock, 128, LOCKS=True)
    assert relative_error(total, x.double().sum(0)) < SUM_ERROR


def test_a_race_is_reported_at_its_python_lines(arch):
    x, total = torch.randn(6, 128), torch.zeros(128)
    with pytest.raises(tilepipe.Error, match=r"global-race(.|\n)*triton_kernels.py") as raised:
        run_triton(kernels.locked_sum, 6, x, total, None, 128, LOCKS=False)
    load, store = ((kernels.__file__, line_of(kernels.locked_sum, t)) for t in ("far =", "store"))
    reports = raised.value.reports
    assert {(report.kind, report.level) for report in reports} == {("global-race", "error")}
    assert set().union(*map(places, reports)) == {load, store}
    assert not total.any()

    tilepipe.use_simulator(f"ptx:{arch}", suppress=[f"global-race:triton_kernels.py:{store[1]}"])
    assert run_triton(kernels.locked_sum, 6, x, total, None, 128, LOCKS=False) == []
    assert total.any()


def test_a_lock_that_is_never_free_is_reported():
    tilepipe.use_simulator("ptx:sm90", sms=4, loop_limit=100)
    x, lock = torch.zeros(128), torch.ones(1, dtype=torch.int32)
    with pytest.raises(tilepipe.Error) as raised:
        run_triton(kernels.locked_sum, 1, x, x, lock, 128, LOCKS=True)
    report = raised.value.reports[0]
    assert report.kind == "endless-spin"
    assert (kernels.__file__, line_of(kernels.locked_sum, "while")) in places(report)


def test_an_assertion_is_reported_with_its_text():
    x = -torch.ones(128)
    with pytest.raises(tilepipe.Error, match="an assertion fails: the sum is positive") as raised:
        run_triton(kernels.elementwise, 1, x, x, kernels.checked_sum, 128, debug=True)
    (line,) = raised.value.reports[0].lines
    assert line.line == line_of(kernels.checked_sum, "assert")


@pytest.mark.parametrize("option", ["launch_pdl", "launch_cooperative_grid"])
def test_the_options_of_a_launch(option):
    x, out = torch.randn(256), torch.zeros(256)
    run_triton(kernels.axpy, 2, x, None, out, 256, 1, 2.0, **{option: True})
    assert torch.equal(out, 2 * x)
    if option == "launch_cooperative_grid":
        with pytest.raises(tilepipe.InvalidArgumentError, match="cooperative launch of axpy"):
            run_triton(kernels.axpy, 1000, x, None, out, 256, 1, 2.0, **{option: True})


def test_a_stray_store_is_reported_and_reaches_no_memory():
    x, whole = torch.ones(256), torch.zeros(256)
    with pytest.raises(tilepipe.Error) as raised:
        run_triton(kernels.double, 2, x, whole[:200], 201)
    (report,) = raised.value.reports
    assert report.kind == "out-of-bounds"
    assert places(report) == {(kernels.__file__, line_of(kernels.axpy, "store"))}
    assert report.lines[0].callers == ((kernels.__file__, line_of(kernels.double, "axpy")),)
    with pytest.raises(tilepipe.Error, match=r"byte [4-7] of argument 1, which is in none of its"):
        run_triton(kernels.axpy, 1, x, None, whole[::2], 128, 1, 2.0)
    assert not whole.any()


@pytest.mark.parametrize("step", [0, 1, 3])
def test_arguments_that_are_specialised_away_or_alias(step):
    x, y = torch.randn(600), torch.randn(200)
    expected = 0.5 * x[torch.arange(200) * step] + y
    run_triton(kernels.axpy, lambda named: (-(-200 // named["TILE"]),), x, y, y, 200, step, 0.5)
    assert torch.equal(y, expected)


def test_numpy_arrays_and_keywords():
    x, out = np.arange(9, dtype=np.float32), np.zeros(9, np.float32)
    x.flags.writeable = False
    run_triton(kernels.axpy, [1], x[::-1], None, count=9, out=out, step=-1, alpha=2.0, TILE=16)
    assert out.tolist() == list(range(16, -1, -2))


def test_scalars_of_each_type_and_tuples():
    out, seven = torch.zeros(6, dtype=torch.float64), torch.tensor([7])
    run_triton(kernels.record, 1, out, True, -5, -(2**40), 1.5, 2.5, (seven, 1, 3))
    assert out.tolist() == [1, -5, -(2**40), 1.5, 2.5, 10]


def test_an_autotuner_runs_its_first_config_and_heuristics_apply():
    hooked = []
    configs = [triton.Config({}, num_warps=n, pre_hook=hooked.append) for n in (8, 2, 1)]
    choose = triton.heuristics({"TILE": lambda named: triton.next_power_of_2(named["count"])})
    pruning = {"early_config_prune": lambda configs, named, **_: configs[1:]}
    tuned = triton.autotune(configs, ["count"], pruning)(choose(kernels.axpy))
    tilepipe.use_simulator("ptx:sm90", profile=True)
    x, out = torch.randn(300), torch.zeros(300)
    run_triton(tuned, 1, x, None, out, 300, 1, 2.0)
    assert torch.equal(out, 2 * x)
    assert (tilepipe.take_profiles()[0]["threads"], len(hooked)) == (64, 1)


def compiled_axpy():
    signature = {"x": "*fp32", "out": "*fp32", "count": "i32", "step": "i32", "alpha": "fp32"}
    constants = {"y": None, "step": 1, "TILE": 64}
    source = triton.compiler.ASTSource(
        kernels.axpy, signature, constants, {(0,): [["tt.divisibility", 16]]}
    )
    return triton.compile(source, GPUTarget("cuda", 90, 32))


def test_a_result_of_triton_compile():
    x, out = torch.randn(100), torch.zeros(100)
    assert run_triton(compiled_axpy(), 2, x, out=out, count=100, alpha=2.0) == []
    assert torch.equal(out, 2 * x)
    run_triton(compiled_axpy(), (2, 1, 1), x, None, out, 100, 1, 3.0, 64)
    assert torch.equal(out, 3 * x)


def test_a_kernel_that_was_compiled_from_its_ir(tmp_path):
    path = tmp_path / "axpy.ttgir"
    path.write_text(compiled_axpy().asm["ttgir"])
    compiled = triton.compile(str(path), GPUTarget("cuda", 90, 32))
    x, out = torch.randn(50), torch.zeros(50)
    run_triton(compiled, 1, x, out, 50, 2.0)
    assert torch.equal(out, 2 * x)
    with pytest.raises(tilepipe.InvalidArgumentError, match="the kernel takes 4, by position"):
        run_triton(compiled, 1, x, out)


def test_a_call_that_does_not_fit_the_compiled_kernel_is_refused():
    x, compiled = torch.zeros(100), compiled_axpy()
    for changed, words in [
        ({"step": 2}, "step is 2; the kernel was compiled for 1"),
        ({"y": x}, "y is a tensor; the kernel was compiled for None"),
        ({"x": x[1:]}, "the address of x is .* a multiple of 16"),
        ({"out": 4096}, "out is a int; it must be a tensor"),
        ({"out": x.to("meta")}, "out is on meta"),
        ({"count": 2**31}, "count is 2147483648; it must fit i32"),
        ({"count": 1.5}, "count is 1.5; it must be a number of i32"),
        ({"num_warps": 8}, "unexpected keyword argument 'num_warps'"),
    ]:
        with pytest.raises(tilepipe.InvalidArgumentError, match=words):
            run_triton(compiled, 1, **{"x": x, "out": x, "count": 9, "alpha": 1.0} | changed)
    with pytest.raises(tilepipe.InvalidArgumentError, match="out is missing"):
        run_triton(compiled, 1, x)
    with pytest.raises(tilepipe.InvalidArgumentError, match="kernel is a function"):
        run_triton(kernels.axpy.fn, 1)
    tilepipe.use_simulator("ptx:sm100")
    with pytest.raises(tilepipe.InvalidArgumentError, match="the PTX is for sm_90a"):
        run_triton(compiled, 1, x, None, x, 9, 1, 1.0)
    tilepipe.use_simulator("sm90")
    with pytest.raises(tilepipe.Error, match=r"use_simulator\('ptx:sm90'\)"):
        run_triton(compiled, 1)


def test_triton_is_optional_and_keeps_its_own_driver():
    program = (
        "import sys; sys.modules['torch'] = sys.modules['triton'] = None; import tilepipe\n"
        "tilepipe.use_simulator('ptx:sm90'); tilepipe.run_triton(None, 1)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "tilepipe.run_triton needs Triton" in result.stderr
    before = triton.runtime.driver._active
    with pytest.raises(TypeError):
        run_triton(kernels.axpy, 1)
    assert triton.runtime.driver._active is before


@triton.jit
def library_functions(x):
    return libdevice.tanh(x) + libdevice.log1p(x * x) + libdevice.pow(x * x, x) + tl.sin(1e3 * x)


@triton.jit
def other_functions(x):
    return libdevice.atan(x) + tl.erf(x) + libdevice.cbrt(x) + libdevice.fmod(x, x * 0 + 0.75)


@triton.jit
def across_threads(x):
    return tl.cumsum(tl.flip(tl.sort(x), 0)) + tl.argmax(x, 0)


FUNCTIONS = {
    library_functions: lambda x: x.tanh() + (x * x).log1p() + (x * x) ** x + (1e3 * x).sin(),
    other_functions: lambda x: x.atan() + x.erf() + x.sign() * x.abs() ** (1 / 3) + x.fmod(0.75),
    across_threads: lambda x: x.sort(descending=True)[0].cumsum(0) + x.argmax(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_functions(function, dtype):
    x = ((torch.randperm(256) - 99.5) / 64).to(dtype)  # 1000 times each is exact.
    out = torch.empty_like(x)
    run_triton(kernels.elementwise, 1, x, out, function, 256)
    assert relative_error(out, FUNCTIONS[function](x.double())) < 4 * torch.finfo(dtype).eps


@exhaustive
@pytest.mark.parametrize("product", [strided_product, described_product])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_warps": 8}, {"num_ctas": 2}, {"tile": (64, 64, 128)}, {"num_stages": 1}],
    ids=str,
)
def test_large_products(arch, product, options):
    a, b, c, expected = operands(512, 512, 512)
    product(a, b, c, **options)
    assert relative_error(c, expected) < SUM_ERROR


@exhaustive
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "precision", "error"),
    [
        (torch.float16, None, SUM_ERROR),
        (torch.float32, "ieee", SUM_ERROR),
        (torch.float32, "tf32x3", SUM_ERROR),
        (torch.float32, "tf32", 2**-10),
        (torch.float8_e4m3fn, None, 2**-11),  # Hopper sums FP8 with fewer bits than f32's.
        (torch.float8_e5m2, None, 2**-11),
        (torch.float64, None, 1e-15),
        (torch.int8, None, 1e-15),
    ],
    ids=str,
)
def test_products_of_each_type(arch, dtype, precision, error, transposed):
    a, b = ((10 * torch.randn(rows, 96)).to(dtype) for rows in (80, 48))
    sums = {torch.float64: torch.float64, torch.int8: torch.int32}.get(dtype, torch.float32)
    c = torch.zeros(80, 48, dtype=sums)
    if transposed:
        a, b = a.T.contiguous().T, b.T.contiguous().T
    strided_product(a, b, c, (64, 32, 32), PRECISION=precision)
    assert relative_error(c, a.double() @ b.double().T) < error
