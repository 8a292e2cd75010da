"""The ops on flat arguments. Each allocates its results, and calls the C interface to fill them.

These functions are PyTorch's operators, with schemas made from their annotations; they are also the
fake implementations of those, and the ops for NumPy. An operand is a list of its parts.
"""

from __future__ import annotations

import math
from ctypes import c_double, c_float, pointer
from typing import Any

from . import _library as capi
from . import _storage as storage
from ._arrays import Array, Arrays
from ._errors import InvalidArgumentError
from ._library import library, position_of, properties_of


def _pointers(arrays: Arrays, **tensors: Array | None) -> dict[str, Any]:
    return {name: pointer(arrays.describe(t)) for name, t in tensors.items() if t is not None}


def _operand(arrays: Arrays, parts: list[Array], format: str, k: int = 0) -> capi.Operand:
    of = properties_of(format)
    third = "zero_points" if format.startswith("int") else "tensor_scale"
    members = _pointers(arrays, **dict(zip(("values", "scales", third), parts, strict=False)))
    if of.microscaled and len(parts) > 1:
        _, rows, cols = storage.split(parts[0].shape)
        k = k or cols * of.packing
        members.update(interleaved_scales=storage.is_interleaved(parts[1], format, rows, k))
    kind, group_size = capi.split_format(format)
    return capi.Operand(k=k, format=capi.FORMATS.index(kind), group_size=group_size, **members)


def _level(arrays: Arrays, deterministic: str) -> int:
    return max(position_of("deterministic", deterministic, capi.LEVELS), arrays.wants_determinism())


def _product_type(arrays: Arrays, a: Array, a_format: str) -> str:
    name = arrays.name_of(a.dtype) if not properties_of(a_format).scale_type else ""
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
) -> list[Array]:
    like = a[0]
    leading, m, _ = storage.split(like.shape)
    experts, n, _ = storage.split(b[0].shape)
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

    if beta != 0 and c is None:
        raise InvalidArgumentError(f"beta is {beta:g}, but there is no c; it needs one")
    if not c_float(gate_limit).value > 0:
        raise InvalidArgumentError(f"gate_limit is {gate_limit:g}; it must be positive")
    if counts is not None and zero_padding and group_layout != "along_k":
        for part in d:
            part[...] = 0
    # It comes from the caller's allocator, and so is ordered in the stream and kept for a graph.
    workspace = arrays.empty(like, [capi.GEMM_WORKSPACE_BYTES], "uint8")
    options = capi.GemmOptions(
        **_pointers(arrays, a_scale=a_scale, b_scale=b_scale, c=c, bias=bias),
        **_pointers(arrays, residual=residual, counts=counts),
        alpha=pointer(c_float(alpha)),
        workspace=arrays.describe(workspace).data,
        workspace_bytes=capi.GEMM_WORKSPACE_BYTES,
        beta=float(beta),
        gate_limit=float(gate_limit),
        limit_gate=bool(limit_gate),
        activation=position_of("activation", activation, capi.ACTIVATIONS),
        gate=position_of("gate", gate, capi.GATES),
        group_layout=position_of("the groups' layout", group_layout, capi.GROUP_LAYOUTS),
        group_alignment=group_alignment,
        expected_count=expected_count,
        batch_invariant=bool(batch_invariant),
        constant_weights=bool(constant_weights),
        fast_accumulation=bool(fast_accumulation),
        max_sms=max_sms,
        power_of_two_scales=bool(power_of_two_scales),
    )
    library.tilepipe_gemm(
        *arrays.device_and_stream(like),
        _operand(arrays, a, a_format, a_k),
        _operand(arrays, b, b_format, b_k),
        _operand(arrays, d, "fp8-1x128" if requantize else "plain"),
        options,
    )
    return d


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
    of = properties_of(format)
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
        library.tilepipe_quantize(
            *arrays.device_and_stream(x),
            arrays.describe(x),
            _operand(arrays, parts + extra, format, storage.split(x.shape)[2]),
            capi.QuantizeOptions(
                round_scales_up=bool(round_scales_up), given_tensor_scale=bool(given)
            ),
        )
    return parts


def dequantize(arrays: Arrays, x: list[Array], format: str, dtype: str, k: int = 0) -> Array:
    leading, rows, cols = storage.split(x[0].shape)
    of = properties_of(format)
    cols *= 2 if of.two_of_four else of.packing
    out = arrays.empty(x[0], [*leading, rows, k or cols], dtype)
    if arrays.has_data:
        library.tilepipe_dequantize(
            *arrays.device_and_stream(x[0]), _operand(arrays, x, format, k), arrays.describe(out)
        )
    return out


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
    return gemm(
        arrays,
        quantize(arrays, x, "fp8-1x128", round_scales_up=power_of_two_scales),
        [weight, weight_scale_inv],
        "fp8-1x128",
        "fp8-128x128",
        dtype=dtype,
        bias=bias,
        batch_invariant=batch_invariant,
        constant_weights=constant_weights,
        power_of_two_scales=power_of_two_scales,
    )[0]


def prune(arrays: Arrays, x: Array) -> Array:
    out = arrays.empty(x, x.shape, arrays.name_of(x.dtype))
    if arrays.has_data:
        library.tilepipe_prune(*arrays.device_and_stream(x), *map(arrays.describe, (x, out)))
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
        options = capi.ScatterAddOptions(
            alpha=pointer(c_double(alpha)), deterministic=_level(arrays, deterministic)
        )
        library.tilepipe_scatter_add(
            *arrays.device_and_stream(out), *map(arrays.describe, (out, index, source)), options
        )


def column_sum(arrays: Arrays, x: Array, dtype: str, deterministic: str = "off") -> Array:
    cols = storage.split(x.shape)[2]
    out = arrays.empty(x, [cols], dtype)
    if arrays.has_data:
        workspace = arrays.empty(x, [capi.column_sum_workspace_bytes(cols)], "uint8")
        options = capi.ColumnSumOptions(
            workspace=arrays.describe(workspace).data,
            workspace_bytes=len(workspace),
            deterministic=_level(arrays, deterministic),
        )
        library.tilepipe_column_sum(
            *arrays.device_and_stream(x), *map(arrays.describe, (x, out)), options
        )
    return out
