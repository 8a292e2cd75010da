"""The ops on flat arguments. Each allocates its results, and calls the C interface to fill them.

These functions are PyTorch's operators, with schemas made from their annotations; they are also the
fake implementations of those, the ops for NumPy, and what eager calls run directly. An operand is a
list of its parts, and its format begins with "packed " if `prepare` has reordered them.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

from . import _library as capi
from . import _storage as storage
from ._arrays import Array, Arrays
from ._binding import fail, op
from ._errors import InvalidArgumentError
from ._library import Properties, position_of, properties_of

PACKED = "packed "
_IN_BLOCKS = (PACKED + "mxfp4", PACKED + "nvfp4")


@cache
def _described(format: str) -> tuple[tuple[int, int, bool], Properties]:
    """The first three members of an operand, and the format's properties."""
    stored = format.removeprefix(PACKED)
    kind, group_size = capi.split_format(stored)
    of = properties_of(stored)
    return (capi.FORMATS.index(kind), group_size, stored != format), of


def operand(arrays: Arrays, parts: list[Array], format: str, k: int = 0) -> tuple[Any, ...]:
    """As the binding takes one."""
    first, of = _described(format)
    lend, count = arrays.lend, len(parts)
    values = lend(parts[0])
    scales = lend(parts[1]) if count > 1 else None
    third = lend(parts[2]) if count > 2 else None
    interleaved = False
    if of.microscaled and not first[2] and count > 1:
        _, rows, cols = storage.split(parts[0].shape)
        k = k or cols * of.packing
        interleaved = storage.is_interleaved(parts[1], format, rows, k)
    if "int" in format:
        return (*first, k, interleaved, values, scales, None, third)
    return (*first, k, interleaved, values, scales, third, None)


def rows_of(parts: list[Array], format: str) -> tuple[list[int], int]:
    """An operand's leading sizes and its rows. Where values are in blocks, the scales tell."""
    return storage.split(parts[format in _IN_BLOCKS].shape)[:2]


def _call(name: str, arrays: Arrays, like: Array, *arguments: Any) -> None:
    device, stream = arrays.device_and_stream(like)
    if code := op(name)(device.address, stream, *arguments):
        fail(code)


def members(**given: Any) -> list[Any]:
    """A struct as the binding takes one. None leaves a member 0."""
    return [*(x for pair in given.items() if pair[1] is not None for x in pair), None]


def _level(arrays: Arrays, deterministic: str) -> int:
    return max(position_of("deterministic", deterministic, capi.LEVELS), arrays.wants_determinism())


def _check_gate_limit(gate_limit: float) -> None:
    if not ctypes.c_float(gate_limit).value > 0:
        raise InvalidArgumentError(f"gate_limit is {gate_limit:g}; it must be positive")


def _product_type(arrays: Arrays, a: Array, a_format: str) -> str:
    name = arrays.name_of(a.dtype) if not _described(a_format)[1].scale_type else ""
    if name in ("float16", "float32"):
        return name
    return "int32" if name in ("int8", "uint8") else "bfloat16"


def gemm(
    arrays: Arrays,
    a: list[Array],
    b: list[Array],
    a_format: str = "plain",
    b_format: str = "plain",
    a_k: int = 0,
    b_k: int = 0,
    dtype: str | None = None,
    requantize: bool = False,
    counts: Array | None = None,
    group_layout: str = "contiguous",
    group_alignment: int = 1,
    expected_count: int = 0,
    zero_padding: bool = True,
    a_scale: Array | None = None,
    b_scale: Array | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Array | None = None,
    bias: Array | None = None,
    activation: str | None = None,
    gate: str | None = None,
    gate_limit: float = 7.0,
    residual: Array | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    fast_accumulation: bool = False,
    max_sms: int = 0,
    limit_gate: bool = False,
    power_of_two_scales: bool = False,
    custom_source: str | None = None,
    custom_type: str | None = None,
    custom_members: str | None = None,
    *,
    out: Array | None = None,
    instead: Callable[..., int] | None = None,
) -> list[Array]:
    """`custom_members` is in hexadecimal. `instead` is called in the product's place."""
    like = a[0]
    if out is not None:
        d = [out]
    else:
        leading, m = rows_of(a, a_format)
        experts, n = rows_of(b, b_format)
        if counts is None and experts and (not leading or leading == [1]):
            leading = experts
        elif counts is not None and group_layout == "along_k":
            leading = list(counts.shape)
        shape = [*leading, m, n if gate is None else n // 2]
        if requantize:
            d = storage.empty_scaled(arrays, like, shape, "fp8-1x128")
        else:
            d = [arrays.empty(like, shape, dtype or _product_type(arrays, like, a_format))]
    if not arrays.has_data:
        return d

    if beta != 0 and c is None and out is None:
        raise InvalidArgumentError(f"beta is {beta:g}, but there is no c; it needs one, or out")
    _check_gate_limit(gate_limit)
    lend = arrays.lend
    step = bytes.fromhex(custom_members or "")
    arguments = (
        *operand(arrays, a, a_format, a_k),
        *operand(arrays, b, b_format, b_k),
        *operand(arrays, d, "fp8-1x128" if requantize else "plain"),
        *members(
            workspace=arrays.workspace(like, capi.GEMM_WORKSPACE_BYTES),
            workspace_bytes=capi.GEMM_WORKSPACE_BYTES,
            bias=lend(bias),
            a_scale=lend(a_scale),
            b_scale=lend(b_scale),
            alpha=None if alpha == 1 else float(alpha),
            beta=float(beta) or None,
            c=lend(c),
            residual=lend(residual),
            activation=position_of("activation", activation, capi.ACTIVATIONS) or None,
            gate=position_of("gate", gate, capi.GATES) or None,
            gate_limit=None if gate_limit == 7 else float(gate_limit),
            limit_gate=bool(limit_gate) or None,
            counts=lend(counts),
            group_layout=position_of("the groups' layout", group_layout, capi.GROUP_LAYOUTS)
            or None,
            group_alignment=None if counts is None else group_alignment,
            expected_count=expected_count or None,
            clear_padding=None if counts is None else bool(zero_padding),
            batch_invariant=bool(batch_invariant) or None,
            constant_weights=bool(constant_weights) or None,
            fast_accumulation=bool(fast_accumulation) or None,
            max_sms=max_sms or None,
            power_of_two_scales=bool(power_of_two_scales) or None,
            custom_source=custom_source and custom_source.encode(),
            custom_type=custom_type and custom_type.encode(),
            custom_members=step or None,
            custom_member_bytes=len(step) or None,
        ),
    )
    if instead is None:
        device, stream = arrays.device_and_stream(like)
        code = op("gemm")(device.address, stream, *arguments)
    else:
        code = instead(*arguments)
    if code:
        fail(code, d="d" if out is None else "out")
    return d


def gemm_out(arrays: Arrays, out: Array, *arguments: Any, **keywords: Any) -> None:
    gemm(arrays, *arguments, **keywords, out=out)


def linear(
    arrays: Arrays,
    x: Array,
    weight: list[Array],
    format: str,
    k: int,
    bias: Array | None,
    dtype: str,
    tokens: str = "plain",
    input_scale: Array | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    power_of_two_scales: bool = False,
) -> Array:
    """Every layer of a model calls this for each token, so it is written for speed."""
    *leading, depth = x.shape
    stored_shape = weight[format in _IN_BLOCKS].shape
    y = arrays.empty(x, (*leading, stored_shape[-2] if len(stored_shape) > 1 else 1), dtype)
    if not arrays.has_data:
        return y
    size = capi.linear_workspace_bytes(math.prod(leading), depth)
    lend = arrays.lend
    options = ["workspace", arrays.workspace(x, size), "workspace_bytes", size]
    if bias is not None:
        options += "bias", lend(bias)
    if tokens != "plain":
        options += "token_format", _described(tokens)[0][0]
    if input_scale is not None:
        options += "input_scale", lend(input_scale)
    if batch_invariant:
        options += "batch_invariant", 1
    if constant_weights:
        options += "constant_weights", 1
    if power_of_two_scales:
        options += "power_of_two_scales", 1
    device, stream = arrays.device_and_stream(x)
    stored = operand(arrays, weight, format, k)
    if code := op("linear")(device.address, stream, lend(x), *stored, lend(y), *options, None):
        fail(code, a="x", b="weight", d="the result")
    return y


def fp8_linear(
    arrays: Arrays,
    x: Array,
    weight: Array,
    weight_scale_inv: Array,
    bias: Array | None,
    dtype: str,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    power_of_two_scales: bool = False,
) -> Array:
    options = batch_invariant, constant_weights, power_of_two_scales
    parts = [weight, weight_scale_inv]
    return linear(arrays, x, parts, "fp8-128x128", 0, bias, dtype, "fp8-1x128", None, *options)


def expert_layer(
    arrays: Arrays,
    tokens: Array,
    ids: Array,
    weights: Array,
    up: list[Array],
    down: list[Array],
    up_format: str,
    down_format: str,
    up_k: int,
    down_k: int,
    dtype: str,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
    value_tensor_scale: Array | None = None,
    gate: str = "halves",
    activation: str = "silu",
    gate_limit: float = 7.0,
    limit_gate: bool = False,
    first_expert: int = 0,
    total_experts: int = 0,
    batch_invariant: bool = False,
    power_of_two_scales: bool = False,
    max_sms: int = 0,
) -> Array:
    out = arrays.empty(tokens, tokens.shape, dtype)
    if not arrays.has_data:
        return out
    _check_gate_limit(gate_limit)
    lend = arrays.lend
    experts = (
        *("up", *operand(arrays, up, up_format, up_k)),
        *("down", *operand(arrays, down, down_format, down_k)),
        *members(
            up_bias=lend(up_bias),
            down_bias=lend(down_bias),
            value_tensor_scale=lend(value_tensor_scale),
            gate=1 + position_of("gate", gate, capi.GATES[1:]),
            activation=1 + position_of("activation", activation, capi.ACTIVATIONS[1:]),
            gate_limit=float(gate_limit),
            limit_gate=bool(limit_gate),
            first_expert=first_expert,
            total_experts=total_experts,
        ),
    )
    size = ctypes.c_size_t()
    choices = storage.split(ids.shape)[1:]
    if code := op("expert_layer_workspace_bytes")(*choices, *experts, ctypes.addressof(size)):
        fail(code)
    options = members(
        workspace=arrays.workspace(tokens, size.value),
        workspace_bytes=size.value,
        batch_invariant=bool(batch_invariant),
        power_of_two_scales=bool(power_of_two_scales),
        max_sms=max_sms,
    )
    inputs = map(lend, (tokens, ids, weights))
    _call("expert_layer", arrays, tokens, *inputs, *experts, lend(out), *options)
    return out


def _fill_tensor_scale(arrays: Arrays, scales: Array, given: Array, format: str) -> None:
    if not format.endswith("-tensor"):
        raise InvalidArgumentError(f"tensor_scale is set, but {format} has none")
    position_of("the type of tensor_scale", arrays.name_of(given.dtype), ("float32",))
    if math.prod(given.shape) not in (1, math.prod(scales.shape)):
        raise InvalidArgumentError(
            f"tensor_scale has the shape {list(given.shape)}; it must hold one value, or one for "
            "each matrix"
        )
    scales[...] = given.reshape([-1, 1, 1] if scales.ndim == 3 else [1, 1])


def quantize(
    arrays: Arrays,
    x: Array,
    format: str,
    interleave_scales: bool = True,
    round_scales_up: bool = False,
    tensor_scale: Array | None = None,
) -> list[Array]:
    """A given `tensor_scale` is not among the results, which may not alias an argument."""
    position_of("format", capi.split_format(format)[0], capi.FORMATS[1:])
    of = _described(format)[1]
    if of.two_of_four:
        parts = storage.empty_sparse(arrays, x)
    else:
        parts = storage.empty_scaled(arrays, x, x.shape, format, interleave_scales)
    given = [] if tensor_scale is None else [tensor_scale]
    if of.has_tensor_scale and not given:
        parts.append(arrays.empty(x, [1], "float32"))
    if arrays.has_data:
        extra = given
        if given and not of.has_tensor_scale:
            _fill_tensor_scale(arrays, parts[1], given[0], format)
            extra = []
        out = operand(arrays, parts + extra, format, storage.split(x.shape)[2])
        options = members(round_scales_up=bool(round_scales_up), given_tensor_scale=bool(given))
        _call("quantize", arrays, x, arrays.lend(x), *out, *options)
    return parts


def dequantize(arrays: Arrays, x: list[Array], format: str, dtype: str, k: int = 0) -> Array:
    leading, rows, cols = storage.split(x[0].shape)
    of = properties_of(format)
    cols *= 2 if of.two_of_four else of.packing
    out = arrays.empty(x[0], [*leading, rows, k or cols], dtype)
    if arrays.has_data:
        if format.startswith("fp8"):
            fp8 = "float8_e4m3fn", "float8_e5m2"
            position_of("the type of x.values", arrays.name_of(x[0].dtype), fp8)
        _call("dequantize", arrays, x[0], *operand(arrays, x, format, k), arrays.lend(out))
    return out


def prune(arrays: Arrays, x: Array) -> Array:
    out = arrays.empty(x, x.shape, arrays.name_of(x.dtype))
    if arrays.has_data:
        _call("prune", arrays, x, *map(arrays.lend, (x, out)))
    return out


def scatter_add(
    arrays: Arrays,
    out: Array,
    index: Array,
    source: Array,
    alpha: float = 1.0,
    deterministic: str = "off",
) -> None:
    if arrays.has_data:
        options = members(alpha=float(alpha), deterministic=_level(arrays, deterministic))
        _call("scatter_add", arrays, out, *map(arrays.lend, (out, index, source)), *options)


def column_sum(arrays: Arrays, x: Array, dtype: str, deterministic: str = "off") -> Array:
    cols = storage.split(x.shape)[2]
    out = arrays.empty(x, [cols], dtype)
    if arrays.has_data:
        size = capi.column_sum_workspace_bytes(cols)
        options = members(
            workspace=arrays.workspace(x, size),
            workspace_bytes=size,
            deterministic=_level(arrays, deterministic),
        )
        _call("column_sum", arrays, x, *map(arrays.lend, (x, out)), *options)
    return out
