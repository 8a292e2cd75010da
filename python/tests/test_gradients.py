"""Every operator gives the right gradient, or raises in the backward pass and no sooner."""

import copy

import pytest
import torch
from support import K, M, N, normal, same_bits

import tilepipe
from tilepipe import Quantized, dequantize, gemm, quantize

INDEX = [2, 0, 2, 1, 2]


@pytest.fixture(params=["eager", "compiled"])
def prepare(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")


def scaled_by(x):
    q = quantize(x.detach(), "fp8-1x128")
    return dequantize(Quantized(q.format, q.values, q.scales * x[:, :2]))


WITHOUT_FORMULA = {
    "mxfp4": lambda x: dequantize(quantize(x, "mxfp4")),
    "mxfp4 weights": lambda x: gemm(x.detach(), quantize(x, "mxfp4")),
    "fp8": lambda x: dequantize(quantize(x, "fp8-1x128")),
    "scales": scaled_by,
    "prune": tilepipe.prune,
    "column_sum": tilepipe.column_sum,
}


@pytest.mark.parametrize("name", WITHOUT_FORMULA)
def test_a_missing_formula_raises_in_the_backward_pass(prepare, name):
    x = normal(M, K).requires_grad_()
    y = prepare(WITHOUT_FORMULA[name])(x)
    assert same_bits(y.detach(), WITHOUT_FORMULA[name](x.detach()))
    # The other path to x would hide a gradient that was dropped.
    with pytest.raises(tilepipe.UnimplementedError, match="no autograd formula"):
        torch.autograd.grad(y.sum() + x.sum(), x)


def test_a_result_that_the_loss_does_not_use_stops_nothing(prepare):
    x = normal(M, K).requires_grad_()
    loss, _ = prepare(lambda x: (x.sum(), dequantize(quantize(x, "mxfp4"))))(x)
    assert torch.equal(torch.autograd.grad(loss, x)[0], torch.ones_like(x))


def test_a_quantised_parameter_remembers_it_until_it_is_copied(prepare):
    q = quantize(torch.nn.Parameter(normal(M, K)), "mxfp4")
    with pytest.raises(RuntimeError, match="no autograd formula for quantize"):
        prepare(lambda: dequantize(q))().sum().backward()
    assert not dequantize(copy.deepcopy(q)).requires_grad


@pytest.mark.parametrize("part", ["weight", "weight_scale_inv"])
def test_the_linear_layer_refuses_to_train_its_weight(prepare, part):
    layer = tilepipe.Fp8Linear.from_weight(normal(N, K), normal(N))
    getattr(layer, part).requires_grad_()
    y = prepare(layer)(normal(M, K).requires_grad_())
    with pytest.raises(RuntimeError, match="no autograd formula for Fp8Linear's weight"):
        y.sum().backward()


@pytest.mark.parametrize("trained", ["base", "source", "base source"])
def test_scatter_add_has_the_gradients_of_index_add(prepare, trained):
    def sums(add, base, source):
        out = base * 2
        add(out[1:], torch.tensor(INDEX), source)
        return out * out

    def gradients(function, add):
        torch.manual_seed(0)
        given = {"base": torch.randn(4, 4), "source": torch.randn(5, 4)}
        wanted = [given[name].requires_grad_() for name in trained.split()]
        return torch.autograd.grad(function(add, **given).sum(), wanted)

    torch.testing.assert_close(
        gradients(prepare(sums), lambda *arguments: tilepipe.scatter_add(*arguments, alpha=3)),
        gradients(sums, lambda out, *arguments: out.index_add_(0, *arguments, alpha=3)),
    )


def test_scatter_add_gives_its_argument_a_history(prepare):
    out, source = torch.zeros(3, 4), torch.ones(5, 4, requires_grad=True)
    prepare(lambda *arguments: tilepipe.scatter_add(*arguments))(out, torch.tensor(INDEX), source)
    out[2].sum().backward()
    assert source.grad[:, 0].tolist() == [1, 0, 1, 0, 1]


def test_scatter_add_into_a_parameter_runs_and_hides_no_gradient():
    out, index = torch.nn.Parameter(torch.zeros(3, 4)), torch.tensor(INDEX)
    tilepipe.scatter_add(out, index, torch.ones(5, 4))
    out.sum().backward()
    tilepipe.scatter_add(out[:], index, torch.ones(5, 4, requires_grad=True))
    assert out[:, 0].tolist() == [2, 2, 6]
    with pytest.raises(RuntimeError, match="scatter_add into a leaf"):
        out.sum().backward()


def test_scatter_add_takes_the_views_that_unbind_gives():
    out, source = torch.zeros(2, 3, 4), torch.ones(5, 4, requires_grad=True)
    for matrix in out:
        tilepipe.scatter_add(matrix, torch.tensor(INDEX), source)
    assert out[:, :, 0].tolist() == [[1, 1, 3]] * 2
    out[:, 2].sum().backward()
    assert source.grad[:, 0].tolist() == [2, 0, 2, 0, 2]


def test_forward_mode_is_refused():
    x = normal(M, K)
    for function in (tilepipe.column_sum, tilepipe.Fp8Linear(K, N)):
        with pytest.raises(tilepipe.UnimplementedError, match="no forward-mode derivative"):
            torch.func.jvp(function, (x,), (x,))
