"""Registers the functions of `_launch` as `torch.ops.tilepipe.*`.

Tensors cross to the library as addresses and strides, so nothing here depends on PyTorch's C++
ABI. Work goes to the current stream, and results and workspaces come from PyTorch's allocator.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _gradients, _launch
from ._devices import Device, gpu, simulator
from ._errors import InvalidArgumentError
from ._library import DL_CPU, DL_CUDA, DLTensor, dl_tensor


class TorchArrays:
    def __init__(self, has_data: bool = True) -> None:
        self.has_data = has_data

    def name_of(self, dtype: Any) -> str:
        return str(dtype).removeprefix("torch.")

    def empty(
        self, like: Tensor, shape: Sequence[int], dtype: str, strides: Sequence[int] | None = None
    ) -> Tensor:
        kind = getattr(torch, dtype, None)
        if not isinstance(kind, torch.dtype):
            raise InvalidArgumentError(f"dtype is {dtype}; it must be one of PyTorch's")
        if strides is None:
            return torch.empty(shape, dtype=kind, device=like.device)
        return torch.empty_strided(shape, strides, dtype=kind, device=like.device)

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
        return gpu(array.get_device()), torch.cuda.current_stream(array.device).cuda_stream

    def wants_determinism(self) -> bool:
        return torch.are_deterministic_algorithms_enabled()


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
    ]
    return f"({', '.join(arguments)}) -> {_SCHEMA_TYPES[signature.return_annotation]}"


def _register(function: Callable[..., Any], mutates: Sequence[str] = (), prefix: str = "") -> Any:
    operator = torch.library.custom_op(
        f"tilepipe::{prefix}{function.__name__}",
        partial(function, TorchArrays()),
        mutates_args=mutates,
        schema=_schema(function, mutates),
    )
    operator.register_fake(partial(_fake, function))
    if not mutates:
        _gradients.differentiate(operator, function.__name__)
    return operator


_register(_launch.gemm)
_register(_launch.quantize)
_register(_launch.dequantize)
_register(_launch.prune)
_register(_launch.scatter_add, mutates=["out"], prefix="_")
_gradients.define_scatter_add(_schema(_launch.scatter_add, mutates=["out"]))
_register(_launch.column_sum)
_register(_launch.fp8_linear)
