"""Registers the functions of `_launch` as `torch.ops.tilepipe.*`.

Tensors cross to the library as addresses and strides, so nothing here depends on PyTorch's C++
ABI. Work goes to the current stream, and results and workspaces come from PyTorch's allocator.
The dispatcher costs several times as much as the rest of a call, so one that nothing observes and
that needs no gradient goes straight to `_launch`.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _gradients, _launch, _linear_gradients
from ._devices import Device, gpu, simulator
from ._errors import InvalidArgumentError
from ._library import DL_CPU, DL_CUDA, DLTensor, dl_tensor, name_of

_TYPES = {name: kind for name, kind in vars(torch).items() if isinstance(kind, torch.dtype)}
_NAMES = {kind: name_of(kind) for kind in _TYPES.values()}


class TorchArrays:
    def __init__(self, has_data: bool = True) -> None:
        self.has_data = has_data

    def name_of(self, dtype: Any) -> str:
        return _NAMES.get(dtype) or name_of(dtype)

    def empty(
        self, like: Tensor, shape: Sequence[int], dtype: str, strides: Sequence[int] | None = None
    ) -> Tensor:
        kind = _TYPES.get(dtype)
        if kind is None:
            raise InvalidArgumentError(f"dtype is {dtype}; it must be one of PyTorch's")
        if strides is None:
            return like.new_empty(size=shape, dtype=kind)
        return torch.empty_strided(shape, strides, dtype=kind, device=like.device)

    def workspace(self, like: Tensor, size: int) -> Tensor:
        # From the caller's allocator, it is ordered in the stream and kept for a graph.
        return like.new_empty(size if like.is_cuda else 0, dtype=torch.uint8)

    if hasattr(Tensor, "__dlpack_c_exchange_api__"):

        def lend(self, array: Tensor | None) -> Any:
            return array

    else:

        def lend(self, array: Tensor | None) -> Any:
            # PyTorch 2.8's own DLPack has no FP8.
            return None if array is None else self.describe(array)

    def describe(self, array: Tensor) -> DLTensor:
        if not array.is_cuda and not array.is_cpu:
            raise InvalidArgumentError(f"a tensor is on {array.device}; it must be on cuda or cpu")
        place = (DL_CUDA, array.get_device()) if array.is_cuda else (DL_CPU, 0)
        return dl_tensor(
            array.data_ptr(), place, self.name_of(array.dtype), array.shape, array.stride()
        )

    def device_and_stream(self, array: Tensor) -> tuple[Device, int | None]:
        if not array.is_cuda:
            return simulator(), None
        ordinal = array.get_device()
        # As in torch.compile's kernels. The public function first builds a Stream.
        return gpu(ordinal), torch._C._cuda_getCurrentRawStream(ordinal)

    def wants_determinism(self) -> bool:
        return torch.are_deterministic_algorithms_enabled()


class Placeholders(TorchArrays):
    """For a question that reads no tensor. Those on the meta device get addresses far apart."""

    def __init__(self) -> None:
        super().__init__()
        self._addresses: dict[int, int] = {}

    def workspace(self, like: Tensor, size: int) -> Tensor:
        return torch.empty(0, device="cpu")

    def lend(self, array: Tensor | None) -> Any:
        if array is None or not array.is_meta:
            return super().lend(array)
        memory = array.untyped_storage()._cdata
        start = self._addresses.setdefault(memory, (len(self._addresses) + 1) << 50)
        data = start + int(array.storage_offset()) * array.itemsize
        return dl_tensor(data, (DL_CPU, 0), self.name_of(array.dtype), array.shape, array.stride())


TORCH = TorchArrays()
_PLAIN = (Tensor, torch.nn.Parameter)


def is_observed() -> bool:
    """Whether PyTorch traces, transforms or profiles calls, and so must see each operator."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )


def are_plain(values: Iterable[object], grad: bool) -> bool:
    """Whether the tensors among them are just their memory, and with `grad` need no gradient."""
    for x in values:
        if isinstance(x, Tensor) and (
            type(x) not in _PLAIN or x.is_meta or x.is_neg() or (grad and x.requires_grad)
        ):
            return False
    return True


_SCHEMA_TYPES = {
    "Array": "Tensor",
    "Array | None": "Tensor?",
    "list[Array]": "Tensor[]",
    "None": "()",
    "bool": "bool",
    "float": "float",
    "int": "SymInt",
    "str": "str",
    "str | None": "str?",
}


def _fake(function: Callable[..., Any], *arguments: Any) -> Any:
    """One tensor on the meta device brings a call here, and a real result would be garbage."""
    flat = [x for given in arguments for x in (given if isinstance(given, list) else [given])]
    devices = {str(x.device) for x in flat if isinstance(x, Tensor)}
    if len(devices) > 1:
        raise InvalidArgumentError(
            f"the tensors are on {' and '.join(sorted(devices))}; they must be on one device"
        )
    return function(TorchArrays(has_data=False), *arguments)


def _schema(function: Callable[..., Any], mutates: Sequence[str] = ()) -> str:
    signature = inspect.signature(function)
    arguments = [
        f"{_SCHEMA_TYPES[p.annotation]}{'(a!)' if p.name in mutates else ''} {p.name}"
        + ("" if p.default is p.empty else f"={p.default!r}")
        for p in list(signature.parameters.values())[1:]
        if p.kind != p.KEYWORD_ONLY
    ]
    return f"({', '.join(arguments)}) -> {_SCHEMA_TYPES[signature.return_annotation]}"


def _register(
    function: Callable[..., Any], mutates: Sequence[str] = (), prefix: str = "", schema: str = ""
) -> Any:
    operator = torch.library.custom_op(
        f"tilepipe::{prefix}{function.__name__}",
        partial(function, TORCH),
        mutates_args=mutates,
        schema=schema or _schema(function, mutates),
    )
    operator.register_fake(partial(_fake, function))
    return operator


for _function in (
    _launch.gemm,
    _launch.quantize,
    _launch.dequantize,
    _launch.prune,
    _launch.column_sum,
    _launch.expert_layer,
):
    _gradients.differentiate(_register(_function), _function.__name__)
_linear_gradients.differentiate(_register(_launch.linear), _register(_launch.fp8_linear))
_register(_launch.scatter_add, mutates=["out"], prefix="_")
_gradients.define_scatter_add(_schema(_launch.scatter_add, mutates=["out"]))
_register(
    _launch.gemm_out,
    mutates=["out"],
    schema=f"(Tensor(a!) out, {_schema(_launch.gemm)[1:].removesuffix('Tensor[]')}()",
)
