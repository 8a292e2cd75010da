"""`expert_layer`: a whole mixture-of-experts layer in one call."""

from __future__ import annotations

from typing import Literal, cast

from ._dispatch import (
    Prepared,
    flatten,
    folded,
    is_tensor,
    run,
    type_name,
    unfolded,
    with_origins,
    with_underscores,
)
from ._errors import InvalidArgumentError
from ._types import A, Quantized


def expert_layer(
    tokens: A,
    ids: A,
    weights: A,
    up: A | Quantized[A] | Prepared[A],
    down: A | Quantized[A] | Prepared[A],
    *,
    up_bias: A | None = None,
    down_bias: A | None = None,
    value_tensor_scale: A | None = None,
    gate: Literal["halves", "interleaved"] = "halves",
    activation: str = "silu",
    gate_limit: float = 7.0,
    limit_gate: bool = False,
    first_expert: int = 0,
    total_experts: int = 0,
    dtype: object = None,
    batch_invariant: bool = False,
    power_of_two_scales: bool = False,
    max_sms: int = 0,
) -> A:
    """For each token, the sum of its chosen experts' results, each times its weight.

        tokens         [..., hidden]            bf16 or f16
        ids, weights   [..., top_k]             int32 or int64; f32, bf16 or f16
        up             [E, 2 * inner, hidden]   the gates and the values
        down           [E, hidden, inner]

    An id outside [first_expert, first_expert + E), such as -1, adds nothing. `total_experts`, of
    all ranks, helps to choose the kernels. In NVFP4, `value_tensor_scale` [E] is the second half's
    own. The result has the tokens' type by default. The other keywords are as in `GemmOptions`.
    """
    (up_parts, up_format, up_k), (down_parts, down_format, down_k) = flatten(up), flatten(down)
    if len({is_tensor(x) for x in (tokens, ids, weights, up_parts[0], down_parts[0])}) > 1:
        raise TypeError(
            "tokens, ids, weights, up and down must all be tensors, or all NumPy arrays"
        )
    leading = tokens.shape[:-1]
    if len(leading) > 1:
        if ids.shape[:-1] != leading or weights.shape[:-1] != leading:
            raise InvalidArgumentError(
                f"tokens has the shape {list(tokens.shape)}, ids {list(ids.shape)} and weights "
                f"{list(weights.shape)}; all but their last sizes must be the same"
            )
        tokens, ids, weights = (folded(x, leading, 1) for x in (tokens, ids, weights))
    out = run(
        "expert_layer",
        tokens,
        *(tokens, ids, weights, up_parts, down_parts, up_format, down_format, up_k, down_k),
        *(type_name(tokens, dtype), up_bias, down_bias, value_tensor_scale),
        *(gate, with_underscores(activation), gate_limit, limit_gate, first_expert, total_experts),
        *(batch_invariant, power_of_two_scales, max_sms),
    )
    return cast(A, with_origins(unfolded(out, leading) if len(leading) > 1 else out, up, down))
