"""The ops as PyTorch's operators: their registrations, torch.compile and CUDA graphs."""

import pytest
import torch
from support import K, M, N, normal, same_bits

import tilepipe

ops = torch.ops.tilepipe


def fp8_parts(rows, format):
    return ops.quantize(normal(rows, K), format)


def linear_call():
    x, bias = normal(M, K).requires_grad_(), normal(N).requires_grad_()
    return ops.fp8_linear, x, *fp8_parts(N, "fp8-128x128"), bias, "bfloat16"


def sparse_parts():
    return ops.quantize(ops.prune(normal(N, K)), "sparse")


CALLS = {
    "gemm": lambda: (ops.gemm, [normal(M, K)], sparse_parts(), "plain", "sparse"),
    "quantize to fp8": lambda: (ops.quantize, normal(M, K), "fp8-1x128"),
    "quantize to nvfp4": lambda: (ops.quantize, normal(M, K - 1), "nvfp4"),
    "compress": lambda: (ops.quantize, ops.prune(normal(M, K)), "sparse"),
    "dequantize": lambda: (ops.dequantize, sparse_parts(), "sparse", "bfloat16"),
    "prune": lambda: (ops.prune, normal(K, M).T),
    "scatter_add": lambda: (ops.scatter_add, torch.ones(3, 4), torch.arange(2), torch.ones(2, 4)),
    "column_sum": lambda: (ops.column_sum, torch.ones(M, N), "float32"),
    "fp8_linear": linear_call,
}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(device, name, monkeypatch):
    # opcheck looks for changed arguments with allclose, which PyTorch lacks for FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **k: allclose(a.double(), b.double(), **k))
    operator, *arguments = CALLS[name]()
    torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize(
    ("a", "b", "groups", "shape"),
    [
        ((3, M, K), (N, K), None, (3, M, N)),
        ((M, K), (3, N, K), None, (3, M, N)),
        ((1, M, K), (3, N, K), None, (3, M, N)),
        ((M, K), (3, N, K), "contiguous", (M, N)),
        ((3, M, K), (3, N, K), "masked", (3, M, N)),
        ((M, K), (N, K), "along_k", (3, M, N)),
    ],
)
def test_the_library_accepts_the_shape_that_is_traced(a, b, groups, shape):
    def product(device, m):
        # With no rows it makes all its checks, and needs no kernel.
        counts = torch.zeros(3, dtype=torch.int32, device=device)
        operands = torch.empty(*a[:-2], m, K, device=device), torch.empty(b, device=device)
        return tilepipe.gemm(*operands, groups=groups and tilepipe.Groups(counts, groups))

    assert product("meta", M).shape == shape
    assert product("cpu", 0).shape == (*shape[:-2], 0, N)


class Model(torch.nn.Module):
    """Uses every operator, and none of PyTorch's, which a compiler might round differently."""

    def __init__(self):
        super().__init__()
        self.linear = tilepipe.Fp8Linear.from_weight(normal(N, K), normal(N))
        self.fp8 = tilepipe.quantize(normal(N, K), "fp8-128x128")
        self.nvfp4 = tilepipe.quantize(normal(N, K - 1), "nvfp4")
        self.dense = normal(N, K)

    def forward(self, x, index, ones, sums):
        tilepipe.scatter_add(sums, index, ones)
        sparse = tilepipe.compress(tilepipe.prune(self.dense))
        return (
            self.linear(x),
            tilepipe.gemm(tilepipe.quantize(x, "fp8-1x128"), self.fp8, bias=self.linear.bias),
            tilepipe.gemm(x, sparse),
            tilepipe.dequantize(self.nvfp4, torch.float32),
            tilepipe.column_sum(ones),
        )


def inputs(rows):
    return normal(rows, K), torch.randint(3, (rows,)), torch.ones(rows, 4), torch.zeros(3, 4)


def assert_same_run(model, run, arguments):
    """`run` must give the eager model's results, and change its arguments in the same way."""
    copies = [argument.clone() for argument in arguments]
    expected = [*model(*copies), *copies]
    assert all(same_bits(*pair) for pair in zip([*run(), *arguments], expected, strict=True))


@torch.no_grad()
def test_one_compiled_graph_serves_any_rows(device):
    torch.compiler.reset()
    model = Model()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows, stance in ((M, "default"), (7, "fail_on_recompile")):
        arguments = inputs(rows)
        with torch.compiler.set_stance(stance):
            assert_same_run(model, lambda arguments=arguments: compiled(*arguments), arguments)


def test_the_linear_layer_trains_when_compiled(device):
    layer = tilepipe.Fp8Linear.from_weight(normal(N, K), normal(N).requires_grad_())
    x, upstream = normal(1, M, K).requires_grad_(), normal(1, M, N)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    gradients = [torch.autograd.grad(f(x), (x, layer.bias), upstream) for f in (layer, compiled)]
    assert all(same_bits(*pair) for pair in zip(*gradients, strict=True))


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_follows_its_inputs():
    with torch.device("cuda"):
        model, arguments = Model(), inputs(M)
        model(*arguments)  # Compiles and loads the kernels.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = model(*arguments)
        for argument, fresh in zip(arguments, inputs(M), strict=True):
            argument.copy_(fresh)
        assert_same_run(model, lambda: graph.replay() or results, arguments)
    tilepipe.check_faults()
