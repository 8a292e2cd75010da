"""`Checkpoint`, on the library's own reader."""

from __future__ import annotations

import ctypes
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count, takewhile
from typing import Any, Literal

from . import _library as capi
from . import _storage as storage
from ._arrays import Array, NumpyArrays, borrowed, type_of_part
from ._errors import InvalidArgumentError
from ._library import library, position_of
from ._types import Quantized, Sparse


@dataclass(frozen=True)
class WeightInfo:
    name: str  # The logical one.
    shape: tuple[int, ...]  # Of the numbers that it stands for.
    format: str  # In words: "bf16", "nvfp4" or "int4-group128 with zero points".
    input_scale: float | None  # The calibrated scale of the layer's activations.
    warning: str | None


def _text(name: str, value: bytes) -> bytes:
    if b"\0" in value:
        raise InvalidArgumentError(f"{name} is {value!r}; it must hold no null character")
    return value


class Checkpoint:
    """The weights of a safetensors file, of an index of shards or of a model's folder.

        weight = tilepipe.Checkpoint("Qwen3-8B-NVFP4", device="cuda").read(name)
        y = tilepipe.gemm(x, weight)

    Each comes with its scales, as the tool that quantised it meant them, or is refused. They are
    PyTorch's tensors where that is installed, unless `framework` is "numpy".
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        framework: Literal["torch", "numpy"] | None = None,
        device: Any = None,
    ) -> None:
        if framework is None:
            framework = "numpy" if find_spec("torch") is None else "torch"
        position_of("framework", framework, ("torch", "numpy"))
        if framework == "numpy" and device is not None:
            raise InvalidArgumentError(f"device is {device!r}, but NumPy's arrays have none")
        self._framework = framework
        self._device = device
        self._handle = ctypes.c_void_p()
        library.tilepipe_checkpoint_open(_text("path", os.fsencode(path)), self._handle)
        weakref.finalize(self, library.tilepipe_checkpoint_close, self._handle)

    def names(self) -> list[str]:
        """Of every tensor that is not the companion of another."""
        names = (library.tilepipe_checkpoint_name(self._handle, i) for i in count())
        return [name.decode() for name in takewhile(lambda name: name is not None, names)]

    def describe(self, name: str) -> WeightInfo:
        """Reads no values. A name is the logical one, or that of the stored values."""
        with self._weight(name, describe_only=True) as weight:
            return WeightInfo(
                weight.name.decode(),
                tuple(weight.shape[: weight.ndim]),
                weight.format.decode(),
                weight.input_scale[0] if weight.input_scale else None,
                weight.warning and weight.warning.decode(errors="replace"),
            )

    def read(self, name: str, *, raw: bool = False) -> Any:
        """A `Quantized`, a `Sparse` or a plain array. `raw` takes the stored values alone.

        FP4 without scales comes as f32.
        """
        with self._weight(name, raw=bool(raw)) as weight:
            if weight.warning:
                warnings.warn(weight.warning.decode(errors="replace"), stacklevel=2)
            operand = weight.operand[0]
            format: Any = capi.FORMATS[operand.format]
            of = capi.properties_of(format)
            if format == "plain":
                # The C interface gives truth values as bytes.
                return self._copy(operand.values[0], "bool" if weight.format == b"bool" else None)
            values = self._copy(operand.values[0], padded=True)
            by_column = of.block_rows == 1 and not of.microscaled
            scales = self._copy(operand.scales[0], padded=True, column_major=by_column)
            if of.two_of_four:
                return Sparse(values, scales)
            zero_points = None
            if operand.zero_points:
                zero_points = self._copy(operand.zero_points[0], padded=True, column_major=True)
            return Quantized(
                format + str(operand.group_size or ""),
                values,
                scales,
                self._copy(operand.tensor_scale[0]) if operand.tensor_scale else None,
                weight.shape[weight.ndim - 1],
                zero_points,
            )

    def _check(self) -> None:
        """Raises unless every weight can be read, and the weights alone make the model."""
        library.tilepipe_checkpoint_check(self._handle)

    def _dequantized(self, name: str) -> Any:
        """As f32, in the shape that Transformers holds it in. This needs no device."""
        with self._weight(name, dequantize=True) as weight:
            return self._copy(weight.operand[0].values[0])

    @contextmanager
    def _weight(self, name: str, **options: bool) -> Iterator[capi.Weight]:
        weight = ctypes.POINTER(capi.Weight)()
        library.tilepipe_checkpoint_read(
            self._handle, _text("name", name.encode()), capi.ReadOptions(**options), weight
        )
        try:
            yield weight[0]
        finally:
            library.tilepipe_weight_free(weight)

    def _copy(
        self,
        part: capi.DLTensor,
        dtype: str | None = None,
        *,
        padded: bool = False,
        column_major: bool = False,
    ) -> Array:
        """Out of the library's memory, and with `padded` to the strides that kernels like best."""
        dtype = dtype or (type_of_part(part) if padded else capi.TYPE_NAMES[part.code, part.bits])
        shape, width = part.shape[: part.ndim], part.bits // 8
        stored = borrowed(part, dtype, self._framework == "torch").reshape(shape)
        if self._framework == "numpy":
            arrays: Any = NumpyArrays()
            like = stored
        else:
            import torch

            from ._operators import TORCH

            arrays, like = TORCH, torch.empty(0, device=self._device)
        if padded:
            result = storage.padded(arrays, like, shape, dtype, width, column_major=column_major)
        else:
            result = arrays.empty(like, shape, dtype)
        if self._framework == "numpy":
            result[...] = stored
        else:
            result.copy_(stored)
        return result
