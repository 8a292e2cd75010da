"""The expert layer from Python. The C++ tests have its formats and architectures."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import normal, relative_error, same_bits
from torch.nn.functional import silu

import tilepipe

EXPERTS, HIDDEN, INNER = 3, 128, 64
ERROR = 3 * 2**-9  # The inner values, the experts' results and their sum are rounded to bf16.


def routed():
    ids = torch.tensor([[[4, 5], [6, -1], [0, 9]], [[5, 5], [6, 4], [-1, 4]]])
    return normal(2, 3, HIDDEN), ids, torch.rand(ids.shape)


def exact(tokens, ids, weights, up, down, up_bias=0):
    """For the experts 4, 5 and 6."""
    sums = torch.einsum("...h,enh->...en", tokens.double(), up.double()) + up_bias
    gates, values = sums.chunk(2, -1)
    results = torch.einsum("...ei,ehi->...eh", silu(gates) * values, down.double())
    shares = (weights[..., None] * (ids[..., None] == torch.arange(4, 7))).sum(-2)
    return (shares[..., None] * results).sum(-2)


def experts():
    return normal(EXPERTS, 2 * INNER, HIDDEN) / 8, normal(EXPERTS, HIDDEN, INNER) / 8


def test_a_rank_s_share_of_plain_experts(device):
    arguments, bias = (*routed(), *experts()), normal(EXPERTS, 2 * INNER)
    y = tilepipe.expert_layer(*arguments, up_bias=bias, first_expert=4)
    assert relative_error(y, exact(*arguments, bias)) < ERROR
    assert not y[0, 2].any()


def test_prepared_nvfp4_experts_with_a_tensor_scale_for_each_half():
    inputs, (up, down) = routed(), (tilepipe.quantize(x, "nvfp4") for x in experts())
    y = tilepipe.expert_layer(
        *inputs,
        *map(tilepipe.prepare, (up, down)),
        value_tensor_scale=up.tensor_scale.expand(EXPERTS) * 3,
        first_expert=4,
    )
    assert relative_error(y, 3 * exact(*inputs, *map(tilepipe.dequantize, (up, down)))) < ERROR


def test_it_compiles_and_takes_numpy_s_arrays():
    arguments = (*routed(), *experts())

    def layer(*arguments):
        return tilepipe.expert_layer(*arguments, first_expert=4)

    y = layer(*arguments)
    assert same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(*arguments), y)
    arrays = [
        x.float().numpy().astype(ml_dtypes.bfloat16) if x.itemsize == 2 else x.numpy()
        for x in arguments
    ]
    assert np.array_equal(layer(*arrays).astype("f"), y.float().numpy())


def test_refusals_name_the_arguments():
    (tokens, ids, weights), (up, down) = routed(), experts()
    with pytest.raises(
        ValueError, match=r"^up has the shape \[3, 128, 128\] and down \[3, 128, 128"
    ):
        tilepipe.expert_layer(tokens, ids, weights, up, up)
    with pytest.raises(ValueError, match="all but their last sizes must be the same"):
        tilepipe.expert_layer(tokens, ids[0], weights, up, down)
    with pytest.raises(ValueError, match="gate is None"):
        tilepipe.expert_layer(tokens, ids, weights, up, down, gate=None)
    with pytest.raises(NotImplementedError, match="no autograd formula for expert_layer"):
        tilepipe.expert_layer(tokens.requires_grad_(), ids, weights, up, down).sum().backward()
