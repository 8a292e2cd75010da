"""The gradients of `gemm`, against PyTorch's autograd in float64."""

from dataclasses import dataclass

import pytest
import torch
from support import normal, relative_error, same_bits
from torch.nn import functional
from tracing import Operators, compiled

import tilepipe
from tilepipe import Groups, gemm

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
G, M, N, K = 3, 24, 16, 40
NAN = float("nan")
exhaustive = pytest.mark.exhaustive

# The shapes of a and b, and with groups their layout, counts and alignment.
LAYOUTS = {
    "matrices": ((M, K), (N, K)),
    "batch": ((G, M, K), (G, N, K)),
    "shared a": ((M, K), (G, N, K)),
    "shared b": ((G, M, K), (N, K)),
    "batch of one a": ((1, M, K), (G, N, K)),
    "contiguous": ((M, K), (G, N, K), "contiguous", [5, 0, 14], 1),
    "aligned": ((M, K), (G, N, K), "contiguous", [3, 0, 9], 8),
    "masked": ((G, M, K), (G, N, K), "masked", [5, 0, M], 1),
    "along_k": ((M, K), (N, K), "along_k", [11, 0, 21], 1),
    "aligned along_k": ((M, K), (N, K), "along_k", [11, 0, 13], 16),
}
# A tensor is given by its kind: one value, one for each row, for each group, or both.
STEPS = {
    "none": {},
    "bias": {"bias": "rows"},
    "linear": {
        "alpha": 0.5,
        "beta": -2.0,
        "c": "all",
        "residual": "matrix",
        "a_scale": "both",
        "b_scale": "both",
        "bias": "both",
    },
    "few values": {"a_scale": "groups", "b_scale": "one", "bias": "groups", "dtype": F32},
    "swiglu": {"bias": "both", "activation": "silu", "gate": "interleaved", "residual": "all"},
}
CURVES = [
    *({"activation": name} for name in ("relu", "gelu", "gelu_tanh", "silu")),
    {"gate": "interleaved"},
    {"gate": "halves", "activation": "gelu"},
    {"gate": "halves", "activation": "relu", "gate_limit": 0.75},
    {"gate": "interleaved", "activation": "silu", "limit_gate": True, "alpha": 6.0},
    {"gate": "interleaved", "activation": "clamped_swiglu", "alpha": 6.0},
    {"gate": "halves", "activation": "clamped_swiglu", "gate_limit": 0.75},
]
FUNCTIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "clamped_swiglu": lambda x: x * torch.sigmoid(1.702 * x),
}


def activate(z, activation=None, gate=None, gate_limit=7.0, limit_gate=False, **_):
    if gate is None:
        return FUNCTIONS[activation](z)
    gates, values = z.chunk(2, -1) if gate == "halves" else (z[:, ::2], z[:, 1::2])
    if limit_gate or gate_limit != 7 or activation == "clamped_swiglu":
        gates, values = gates.clamp(max=gate_limit), values.clamp(-gate_limit, gate_limit)
    return FUNCTIONS[activation](gates) * (values + (activation == "clamped_swiglu"))


@dataclass
class Case:
    """A call, with NaN wherever no expert has an element. `tensors` all require grad."""

    tensors: dict
    options: dict
    groups: Groups | None
    stretches: list  # Each matrix's rows and columns of K.
    upstream: torch.Tensor

    def ours(self, **tensors):
        return gemm(**tensors, groups=self.groups, **self.options)

    def reference(self, a, b, **steps):
        """Matrix by matrix, so that it never reads the padding."""
        d = a.new_zeros(self.upstream.shape)
        for g, (rows, depth) in enumerate(self.stretches):

            def part(x, rank, g=g):
                return x[g % len(x)] if x.ndim > rank else x

            def step(name, default, length):
                return part(steps[name], 1).expand(length) if name in steps else default

            z = part(a, 2)[rows, depth] @ part(b, 2)[:, depth].T * self.options.get("alpha", 1)
            z = z * step("a_scale", a.new_ones(a.shape[-2]), a.shape[-2])[rows, None]
            z = z * step("b_scale", 1, b.shape[-2]) + step("bias", 0, b.shape[-2])
            if "c" in steps:
                z = z + self.options["beta"] * part(steps["c"], 2)[rows]
            z = activate(z, **self.options)
            part(d, 2)[rows] = z + (part(steps["residual"], 2)[rows] if "residual" in steps else 0)
        return d

    def gradients(self, function, tensors):
        d = function(**tensors)
        wanted = {name: x for name, x in tensors.items() if x.requires_grad}
        found = torch.autograd.grad(d, list(wanted.values()), self.upstream.to(d.dtype))
        return dict(zip(wanted, found, strict=True))

    def doubled(self):
        return {
            name: x.detach().double().requires_grad_(x.requires_grad)
            for name, x in self.tensors.items()
        }

    def check(self, function=None):
        found = self.gradients(function or self.ours, self.tensors)
        for name, expected in self.gradients(self.reference, self.doubled()).items():
            assert found[name].dtype == self.tensors[name].dtype
            assert relative_error(found[name], expected) < tolerance(name, found[name].dtype), name
            assert not found[name][expected == 0].any(), name
        return found


def tolerance(name, dtype):
    """Each gradient is rounded to its type. An operand's has a factor that was rounded too, to
    tf32 if it is f32. 2^-14 is for f32 arithmetic on sums of 40, and their cancellation."""
    rounding = torch.finfo(dtype).eps / 2
    return rounding + (max(rounding, 2**-10 * (dtype == F32)) if name in "ab" else 0) + 2**-14


def make(layout, steps, dtype=BF16, m=M):
    a_shape, b_shape, *grouping = LAYOUTS[layout]
    a_shape = (*a_shape[:-2], m, K)
    kind, counts, alignment = grouping or (None, [], 1)
    batch = (G,) if layout != "matrices" and kind != "contiguous" else ()
    stretches, start = [], 0
    for count in counts:
        own = slice(start, start + count)
        stretches.append((slice(None), own) if kind == "along_k" else (own, slice(None)))
        start = 0 if kind == "masked" else -(-own.stop // alignment) * alignment
    stretches = stretches or [(slice(None), slice(None))] * (G if batch else 1)
    row_padding, depth_padding = torch.full((*batch, m, 1), NAN), torch.full((K,), NAN)
    for g, (rows, depth) in enumerate(stretches):
        (row_padding[g] if batch else row_padding)[rows] = depth_padding[depth] = 0

    def padded(x):
        return x + row_padding if kind in ("contiguous", "masked") else x

    def vector(how, length, grouped):
        lead = (G,) if grouped else ()
        shapes = {"one": (), "rows": (length,), "groups": (*lead, 1), "both": (*lead, length)}
        return torch.rand(shapes[how]) + 0.5

    # Values of bf16 are exact in f16 and tf32, all but the smallest.
    tensors = {
        "a": (padded(normal(*a_shape)) + depth_padding).to(dtype),
        "b": (normal(*b_shape) / 8 + depth_padding).to(dtype),
    }
    options, columns = {}, N // 2 if "gate" in steps else N
    for name, how in steps.items():
        if name == "a_scale":
            x = vector(how, m, batch)
            tensors[name] = padded(x[..., None])[..., 0] if how == "both" else x
        elif name in ("b_scale", "bias"):
            tensors[name] = vector(how, N, layout != "matrices")
        elif name in ("c", "residual"):
            x = normal(*batch if how == "all" else (), m, N if name == "c" else columns)
            tensors[name] = (padded(x) if x.ndim == row_padding.ndim else x).to(dtype)
        else:
            options[name] = how
    groups = kind and Groups(torch.tensor(counts, dtype=torch.int32), kind, alignment)
    tensors = {name: x.requires_grad_() for name, x in tensors.items()}
    return Case(tensors, options, groups, stretches, padded(normal(*batch, m, columns).float()))


ORDINARY = [("matrices", "swiglu"), ("shared b", "none"), ("aligned", "none")]


@pytest.mark.parametrize(("layout", "steps"), ORDINARY)
def test_gradients_eagerly_and_compiled(layout, steps):
    case = make(layout, STEPS[steps])
    tilepipe.set_deterministic_mode(True)
    try:
        eager, traced = case.check(), case.check(compiled(case.ours))
    finally:
        tilepipe.set_deterministic_mode(None)
    assert all(same_bits(eager[name], traced[name]) for name in eager)


@exhaustive
@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
@pytest.mark.parametrize("code", ["sim", pytest.param("ptx", marks=pytest.mark.ptx)])
def test_every_layout_with_every_step(code, arch, layout, steps):
    tilepipe.use_simulator(f"{code}:{arch}", sms=4)
    make(layout, STEPS[steps]).check()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_a_gpu_nothing_waits(layout):
    with torch.device("cuda"):
        case = make(layout, STEPS["linear"])
        case.check()
        torch.cuda.set_sync_debug_mode("error")
        try:
            case.gradients(case.ours, case.tensors)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@exhaustive
@pytest.mark.parametrize("curve", CURVES, ids=lambda curve: "-".join(map(str, curve.values())))
def test_every_activation_and_gate(curve):
    make("matrices", {"bias": "rows", **curve}).check()


@exhaustive
@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("layout", ["matrices", "aligned", "masked", "along_k"])
def test_other_types(layout, dtype):
    make(layout, STEPS["few values"], dtype).check()


@exhaustive
def test_f16_operands_take_a_gradient_outside_their_range():
    for size in (2.0**-40, 2.0**40):
        case = make("matrices", {"dtype": F32, "alpha": 1 / size}, F16)
        case.upstream *= size
        case.check()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("steps", ["linear", "swiglu"])
def test_no_count_is_read_on_the_host(layout, steps):
    """Meta tensors have no values to read."""
    case = make(layout, STEPS[steps])
    tensors = {name: x.to("meta") for name, x in case.tensors.items()}
    if case.groups:
        case.groups = Groups(**{**vars(case.groups), "counts": case.groups.counts.to("meta")})
    case.upstream = case.upstream.to("meta")
    found = case.gradients(case.ours, tensors)
    assert all(found[name].shape == x.shape for name, x in tensors.items())


@pytest.mark.parametrize(
    ("trained", "products", "sums"),
    [("a b bias residual", 3, 1), ("a", 2, 0), ("b", 2, 0), ("bias", 1, 1), ("residual", 0, 0)],
)
def test_our_kernels_compute_only_what_is_needed(trained, products, sums):
    case = make("matrices", STEPS["swiglu"])
    for name, x in case.tensors.items():
        x.requires_grad_(name in trained.split())
    d = case.ours(**case.tensors)
    with Operators() as ran:
        d.backward(case.upstream.to(d.dtype))
    assert ran.products() == ({"tilepipe.gemm": products} if products else {})
    assert ran.counts["tilepipe.column_sum"] == sums


def test_a_frozen_weight_keeps_no_activation():
    a, b = make("matrices", {}).tensors.values()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        gemm(a, b.detach())
    assert [x.shape for x in saved] == [b.shape]


@pytest.mark.parametrize(
    ("layout", "steps", "backend"),
    [
        ("aligned", "none", "aot_eager"),
        *(pytest.param(name, "linear", "aot_eager", marks=exhaustive) for name in LAYOUTS),
        pytest.param("aligned", "swiglu", "inductor", marks=exhaustive),
        pytest.param("along_k", "linear", "inductor", marks=exhaustive),
    ],
)
def test_one_graph_serves_any_number_of_rows(layout, steps, backend):
    cases = [make(layout, STEPS[steps], m=m) for m in (M + 8, M + 24)]
    function = compiled(cases[0].ours, dynamic=True, backend=backend)
    cases[0].check(function)
    with torch.compiler.set_stance("fail_on_recompile"):
        cases[1].check(function)


def test_a_compiled_product_trains_a_parameter():
    case = make("matrices", {})
    x, weight = case.tensors["a"].detach(), torch.nn.Parameter(case.tensors["b"].detach())
    compiled(lambda x: gemm(x, weight))(x).sum().backward()
    assert relative_error(weight.grad, x.double().sum(0).expand(N, K)) < tolerance("b", BF16)


@pytest.mark.parametrize("empty", range(3))
def test_a_size_of_zero(empty):
    m, n, k = (0 if i == empty else size for i, size in enumerate((M, N, K)))
    a, b = normal(m, k).requires_grad_(), normal(n, k).requires_grad_()
    for x, found in zip((a, b), torch.autograd.grad(gemm(a, b).sum(), (a, b)), strict=True):
        assert torch.equal(found, torch.zeros_like(x))


@exhaustive
def test_more_leading_dimensions():
    a, b = normal(2, 1, M, K).requires_grad_(), normal(G, N, K).requires_grad_()
    upstream = normal(2, G, M, N)
    found = torch.autograd.grad(gemm(a, b), (a, b), upstream)
    expected = (
        (upstream.double() @ b.double()).sum(1, True),
        (upstream.double().mT @ a.double()).sum(0),
    )
    assert all(
        relative_error(*pair) < tolerance("a", BF16) for pair in zip(found, expected, strict=True)
    )


@exhaustive
def test_a_c_that_is_not_read_gets_zeros():
    case = make("matrices", {"c": "all", "beta": 0.0})
    assert torch.equal(case.gradients(case.ours, case.tensors)["c"], torch.zeros(M, N, dtype=BF16))


def frozen(x, format):
    """The operand, and the numbers that it stands for."""
    if format.startswith("prepared "):
        operand, numbers = frozen(x, format.removeprefix("prepared "))
        return tilepipe.prepare(operand), numbers
    if format == "sparse":
        pruned = tilepipe.prune(x.detach())
        return tilepipe.compress(pruned), pruned
    operand = tilepipe.quantize(x.detach(), format)
    return operand, tilepipe.dequantize(operand)


@pytest.mark.parametrize(
    ("layout", "name", "format"),
    [
        pytest.param(*row, marks=exhaustive)
        for row in [
            ("matrices", "b", "mxfp4"),
            ("matrices", "b", "fp8-128x128"),
            ("matrices", "b", "int8-row"),
            ("matrices", "b", "sparse"),
            ("matrices", "a", "sparse"),
            ("matrices", "b", "prepared sparse"),
            ("matrices", "b", "prepared int4-group32"),
            ("aligned", "b", "prepared nvfp4"),
            ("aligned", "b", "nvfp4"),
            ("masked", "b", "int4-group32"),
        ]
    ],
)
def test_a_frozen_operand_passes_the_other_gradients_on(layout, name, format):
    case = make(layout, {"bias": "rows", "residual": "all", "c": "all", "beta": 2.0})
    operand, case.tensors[name] = frozen(case.tensors[name], format)
    # The backward pass rounds the weights to the tokens' type.
    case.tensors[name] = case.tensors[name].to(BF16)
    case.check(lambda **tensors: case.ours(**{**tensors, name: operand}))


@exhaustive
def test_two_quantised_operands_pass_the_steps_gradients_on():
    case = make("matrices", STEPS["swiglu"])
    operands = {}
    for name in "ab":
        operands[name], case.tensors[name] = frozen(case.tensors[name], "mxfp8")
    case.check(lambda **tensors: case.ours(**{**tensors, **operands}))


@exhaustive
@pytest.mark.parametrize("layout", ["matrices", "aligned", "masked"])
def test_second_derivatives(layout):
    """Of a penalty on a's gradient. Up to four roundings lie on the way to each result."""
    case = make(layout, {"bias": "rows", "activation": "silu"})

    def second(function, tensors):
        d = function(**tensors)
        (of_a,) = torch.autograd.grad(d, tensors["a"], case.upstream.to(d.dtype), create_graph=True)
        return torch.autograd.grad(of_a.double().square().sum(), list(tensors.values()))

    pairs = zip(
        second(case.ours, case.tensors), second(case.reference, case.doubled()), strict=True
    )
    assert all(relative_error(*pair) < 4 * 2**-8 for pair in pairs)


def test_a_second_derivative_through_the_bias_gradient_is_refused():
    case = make("matrices", STEPS["swiglu"])
    loss = case.ours(**case.tensors).sum()
    (of_bias,) = torch.autograd.grad(loss, case.tensors["bias"], create_graph=True)
    with pytest.raises(tilepipe.UnimplementedError, match="no autograd formula for column_sum"):
        of_bias.sum().backward()


@exhaustive
@pytest.mark.parametrize("prepare", [lambda function: function, compiled])
def test_what_has_no_gradient_is_refused(prepare):
    a, b = make("matrices", {}).tensors.values()
    twice = tilepipe.CustomStep(
        "struct Twice { TILEPIPE_DEVICE float operator()(float x) const { return 2 * x; } };",
        "Twice",
    )
    refused = {
        "a in this gemm": lambda a, b: gemm(a, b.detach(), custom=twice),
        "a and b in this gemm": lambda a, b: tilepipe.gemm_to_fp8(a, b).scales,
        "b in this gemm": lambda a, b: gemm(a, tilepipe.quantize(b, "fp8-128x128")),
    }
    for what, function in refused.items():
        result = prepare(function)(a, b)
        with pytest.raises(RuntimeError, match=f"no autograd formula for {what}"):
            result.sum().backward()
