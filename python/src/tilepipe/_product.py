"""Products as users call them, and the questions about one. `torch.compile` traces the products."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from . import _launch
from ._arrays import Arrays
from ._binding import op
from ._dispatch import (
    Prepared,
    arrays_of,
    check_writeable,
    flatten,
    folded,
    is_tensor,
    run,
    type_name,
    unfolded,
    with_origins,
    with_underscores,
)
from ._errors import InvalidArgumentError, UnimplementedError
from ._options import CustomStep, GemmOptions
from ._types import A, Groups, Quantized, Sparse

if TYPE_CHECKING:
    from typing_extensions import Unpack

if TYPE_CHECKING or find_spec("torch") is not None:
    import torch

    from ._operators import Placeholders

_GEMM_OPTIONS = frozenset(GemmOptions.__annotations__)
_TO_FP8 = "fp8-block"
_VECTORS = ("a_scale", "b_scale", "bias")
_MATRICES = ("c", "residual")


@dataclass
class _Product:
    """The arguments of `_launch.gemm`."""

    a: list[Any]
    b: list[Any]
    formats: tuple[str, str, int, int]
    keywords: dict[str, Any]
    out: Any = None
    leading: Sequence[int] | None = None  # Of the result, if they are folded into its first.

    def arguments(self) -> tuple[Any, ...]:
        return self.a, self.b, *self.formats


def _keywords(given: GemmOptions, groups: Groups[Any] | None) -> dict[str, Any]:
    keywords: dict[str, Any] = {**given}
    for name in keywords:
        if name not in _GEMM_OPTIONS:
            raise TypeError(f"a product has no option '{name}'; see tilepipe.GemmOptions")
    if "activation" in keywords:
        keywords["activation"] = with_underscores(keywords["activation"])
    if (custom := keywords.pop("custom", None)) is not None:
        if not isinstance(custom, CustomStep):
            raise TypeError(
                f"custom is a {type(custom).__name__}; it must be a tilepipe.CustomStep"
            )
        keywords["custom_source"], keywords["custom_type"] = custom.source, custom.type
        keywords["custom_members"] = custom._hex
    if groups is not None:
        keywords["counts"] = groups.counts
        keywords["group_layout"] = with_underscores(groups.layout)
        keywords["group_alignment"] = groups.alignment
        keywords["expected_count"] = groups.expected_count
        keywords["zero_padding"] = groups.zero_padding
    return keywords


def _is_packed(x: Any) -> bool:
    return bool(x.is_contiguous() if is_tensor(x) else x.flags.c_contiguous)


def _has_one_weight(product: _Product) -> bool:
    """Whether all rows of a, whatever its leading dimensions, meet the same b and vectors."""
    given = product.keywords
    a, scale = product.a[0], given.get("a_scale")
    whole = [x for x in (given.get("c"), given.get("residual"), product.out) if x is not None]
    return (
        product.formats[0] == "plain"
        and len(_launch.rows_of(product.b, product.formats[1])[0]) == 0
        and (scale is None or math.prod(scale.shape) == 1)
        and all(given.get(name) is None or given[name].ndim < 2 for name in _VECTORS)
        and all(x.shape[:-1] == a.shape[:-1] and _is_packed(x) for x in [a, *whole])
    )


def _fold_into_rows(product: _Product) -> None:
    """A batch would read b again for each of its matrices."""
    product.leading = product.a[0].shape[:-1]
    rows = math.prod(product.leading)
    product.a = [product.a[0].reshape([rows, product.a[0].shape[-1]])]
    for name in _MATRICES:
        if (x := product.keywords.get(name)) is not None:
            product.keywords[name] = x.reshape([rows, x.shape[-1]])
    if product.out is not None:
        product.out = product.out.reshape([rows, product.out.shape[-1]])


def _common_leading(a: Sequence[int], b: Sequence[int]) -> list[int]:
    first, second = ([1] * (max(len(a), len(b)) - len(x)) + list(x[:-2]) for x in (a, b))
    if any(i != j and i != 1 and j != 1 for i, j in zip(first, second, strict=True)):
        raise InvalidArgumentError(
            f"a has the leading sizes {list(a[:-2])} and b {list(b[:-2])}; each pair must be "
            "equal, or have a 1"
        )
    return [j if i == 1 else i for i, j in zip(first, second, strict=True)]


def _fold_into_batch(product: _Product) -> None:
    experts, rows = _launch.rows_of(product.b, product.formats[1])
    leading = product.leading = _common_leading(product.a[0].shape, [*experts, rows, 0])
    product.a = [folded(part, leading) for part in product.a]
    if experts:
        product.b = [folded(part, leading) for part in product.b]
    for name in (*_VECTORS, *_MATRICES):
        if (x := product.keywords.get(name)) is not None:
            product.keywords[name] = folded(x, leading, 1 if name in _VECTORS else 2)
    if (out := product.out) is not None:
        if list(out.shape[:-2]) != leading or not _is_packed(out):
            raise InvalidArgumentError(
                f"out has the shape {list(out.shape)}; with more than 3 dimensions it must be "
                f"contiguous, and here begin with {leading}"
            )
        product.out = out.reshape([math.prod(leading), *out.shape[-2:]])


def _product_of(
    a: object, b: object, groups: Groups[Any] | None, dtype: object, out: Any, given: GemmOptions
) -> _Product:
    (a_parts, a_format, a_k), (b_parts, b_format, b_k) = flatten(a), flatten(b)
    like = a_parts[0]
    if is_tensor(like) != is_tensor(b_parts[0]):
        raise TypeError("a and b must both be tensors, or both NumPy arrays")
    if isinstance(a, Prepared):
        raise InvalidArgumentError("a is prepared as weights; only b can be")
    keywords = _keywords(given, groups)
    if keywords.get("batch_invariant") and isinstance(a, Quantized) and a._ties_rows:
        raise InvalidArgumentError(
            f"batch_invariant is set, but the scale of a, in {a.format}, was computed from all its "
            "rows; give quantize the same tensor_scale for every batch"
        )
    if requantize := isinstance(dtype, str) and dtype == _TO_FP8:
        keywords["requantize"] = True
    elif dtype is not None:
        keywords["dtype"] = type_name(like, dtype)
    if out is not None:
        _use_out(out, like, keywords)
    product = _Product(a_parts, b_parts, (a_format, b_format, a_k, b_k), keywords, out)
    # The scales of an FP8 result would lose their fast strides as rows became matrices again.
    if groups is None and like.ndim > 2 and not requantize and _has_one_weight(product):
        _fold_into_rows(product)
    elif groups is None and max(like.ndim, b_parts[0].ndim) > 3:
        _fold_into_batch(product)
    return product


def _use_out(out: Any, like: Any, keywords: dict[str, Any]) -> None:
    if is_tensor(out) != is_tensor(like):
        raise TypeError("a and out must both be tensors, or both NumPy arrays")
    check_writeable(out)
    if "requantize" in keywords:
        raise InvalidArgumentError(f"dtype is {_TO_FP8}, and out is set; gemm_to_fp8 takes none")
    if (dtype := keywords.pop("dtype", None)) not in (None, type_name(out, None)):
        raise InvalidArgumentError(f"dtype is {dtype}, but out is {type_name(out, None)}")
    if keywords.get("c") is out:
        del keywords["c"]
    adds_to_out = keywords.get("beta", 0) != 0 and keywords.get("c") is None
    if adds_to_out or keywords.get("residual") is out:
        keywords["zero_padding"] = False


def _write_out(product: _Product, *operands: object) -> None:
    out = product.out
    if is_tensor(out) and torch.is_grad_enabled():
        origins = [x._origin for x in operands if isinstance(x, Quantized)]
        for x in (out, *origins, *product.a, *product.b, *product.keywords.values()):
            if isinstance(x, torch.Tensor) and x.requires_grad:
                raise UnimplementedError(
                    "out is set, and a tensor requires grad; tilepipe has no autograd formula for "
                    "that, so call it without out, or under torch.no_grad()"
                )
    run("gemm_out", out, out, *product.arguments(), **product.keywords)
    if is_tensor(out) and not torch.compiler.is_compiling():
        # So that a backward pass which saved its old values raises.
        torch.autograd.graph.increment_version(out)


def _results(product: _Product) -> list[Any]:
    parts: list[Any] = run("gemm", product.a[0], *product.arguments(), **product.keywords)
    leading = product.leading
    return parts if leading is None else [unfolded(part, leading) for part in parts]


def gemm(
    a: A | Quantized[A] | Sparse[A],
    b: A | Quantized[A] | Sparse[A] | Prepared[A],
    *,
    groups: Groups[A] | None = None,
    dtype: object = None,
    out: A | None = None,
    **options: Unpack[GemmOptions],
) -> A:
    """a [..., M, K] times the transpose of b [..., N, K], as a linear layer stores its weight.

    Without `groups`, leading dimensions are a batch, and broadcast. The result is by default f16 or
    f32 if `a` is, int32 for integers, and otherwise bf16. Operands of f32 are multiplied as tf32.

    With `out` the result is written there, and `beta=1` adds it to what `out` holds. `GemmOptions`
    lists the other keywords.
    """
    if isinstance(dtype, str) and dtype == _TO_FP8:
        raise InvalidArgumentError(f"dtype is {dtype}; for such a result, call gemm_to_fp8")
    product = _product_of(a, b, groups, dtype, out, options)
    if out is None:
        return cast(A, with_origins(_results(product)[0], a, b))
    _write_out(product, a, b)
    return out


def gemm_to_fp8(
    a: A | Quantized[A],
    b: A | Quantized[A] | Prepared[A],
    *,
    groups: Groups[A] | None = None,
    **options: Unpack[GemmOptions],
) -> Quantized[A]:
    """`gemm`, with its result quantised to fp8-1x128 by the same kernel."""
    values, scales = _results(_product_of(a, b, groups, _TO_FP8, None, options))
    return Quantized("fp8-1x128", values, scales)


def _ask(product: _Product, arrays: Arrays, question: Callable[..., int]) -> str:
    """`question` takes the product's arguments in C, and then the place for its text."""
    text = ctypes.c_char_p()
    _launch.gemm(
        arrays,
        *product.arguments(),
        **product.keywords,
        out=product.out,
        instead=lambda *arguments: question(arguments, ctypes.addressof(text)),
    )
    return (text.value or b"").decode(errors="surrogateescape")


def explain(
    a: A | Quantized[A] | Sparse[A],
    b: A | Quantized[A] | Sparse[A] | Prepared[A],
    *,
    groups: Groups[A] | None = None,
    dtype: object = None,
    out: A | None = None,
    **options: Unpack[GemmOptions],
) -> str:
    """The kernel that this call of `gemm` gets, why, and the other candidates. Nothing runs.

    Here and in the next two, the `dtype` "fp8-block" stands for `gemm_to_fp8`.
    """
    product = _product_of(a, b, groups, dtype, out, options)
    arrays = arrays_of(product.a[0])
    device, _ = arrays.device_and_stream(product.a[0])
    return _ask(product, arrays, lambda of, text: op("gemm_explain")(device.address, *of, text))


def tune(
    a: A | Quantized[A] | Sparse[A],
    b: A | Quantized[A] | Sparse[A] | Prepared[A],
    *,
    groups: Groups[A] | None = None,
    dtype: object = None,
    out: A | None = None,
    retune: bool = False,
    **options: Unpack[GemmOptions],
) -> str:
    """Times the candidates of this call, stores the winner in the tuning table, and explains it.

    Later calls with the same sizes, types and options take that kernel, in any process. Without
    `retune`, an entry that the table has stays. It waits, and leaves `out` as it was.
    """
    product = _product_of(a, b, groups, dtype, out, options)
    arrays = arrays_of(product.a[0])
    device, stream = arrays.device_and_stream(product.a[0])
    return _ask(
        product,
        arrays,
        lambda of, text: op("gemm_tune")(device.address, stream, *of, bool(retune), text),
    )


def precompile(
    a: A | Quantized[A] | Sparse[A],
    b: A | Quantized[A] | Sparse[A] | Prepared[A],
    *,
    arch: str,
    folder: str | os.PathLike[str],
    sms: int = 132,
    candidates: bool = False,
    groups: Groups[A] | None = None,
    dtype: object = None,
    out: A | None = None,
    **options: Unpack[GemmOptions],
) -> list[Path]:
    """Builds the kernels of this call, and a's quantiser, for a card of `arch` with `sms` SMs.

    It needs no GPU, and tensors may be on the meta device. A process uses the files, which this
    returns, if TILEPIPE_PRECOMPILED names `folder`. `candidates` adds what tuning could choose.
    """
    if sms < 1:
        raise InvalidArgumentError(f"sms is {sms}; it must be positive")
    product = _product_of(a, b, groups, dtype, out, options)
    target = _launch.members(
        arch=arch.encode(), folder=os.fsencode(folder), sms=sms, candidates=bool(candidates)
    )
    arrays = Placeholders() if is_tensor(product.a[0]) else arrays_of(product.a[0])
    listed = _ask(product, arrays, lambda of, text: op("gemm_precompile")(*of, *target, text))
    return [Path(line) for line in listed.splitlines()]
