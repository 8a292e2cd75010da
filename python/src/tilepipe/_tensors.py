"""A `Quantized` or a `Sparse` as separate tensors: where they lie, and how they are stored."""

from __future__ import annotations

import json
import math
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from . import _storage as storage
from ._arrays import Array, NumpyArrays
from ._checkpoint import Checkpoint
from ._errors import Error, InvalidArgumentError
from ._library import name_of, properties_of
from ._types import Quantized, Sparse

Weight = TypeVar("Weight", Quantized[Any], Sparse[Any])

# What follows a weight's name in that of each part. `STATEMENT` is JSON that tells the reader the
# format; only block-scaled FP8, which is named as DeepSeek's, needs none.
SUFFIXES = {
    "values": "",
    "scales": "_scale",
    "tensor_scale": "_scale_2",
    "zero_points": "_zero_point",
    "meta": "_meta",
}
STATEMENT = "_tilepipe_format"
BLOCK_FP8 = "fp8-128x128"

_SAFETENSORS_TYPES = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
}


def type_name(array: Array) -> str:
    return name_of(array.dtype)


def _viewed(array: Array, dtype: str) -> Array:
    if isinstance(array, np.ndarray):
        return array.view(dtype)
    import torch

    return array.view(getattr(torch, dtype))


def _packed(array: Array) -> Array:
    """With the strides of a new array even where a size is 1, so that any view of it works."""
    if isinstance(array, np.ndarray):
        return np.array(array, order="C", copy=not array.flags.c_contiguous)
    array = array.detach().contiguous()
    return array.as_strided(
        array.shape, [math.prod(array.shape[i + 1 :]) for i in range(array.ndim)]
    )


def format_of(weight: Quantized[Any] | Sparse[Any]) -> str:
    """One name for each format: with the size of a group."""
    if isinstance(weight, Sparse):
        return "sparse"
    size = properties_of(weight.format).block_cols if weight.format.endswith("-group") else ""
    return f"{weight.format}{size}"


def parts_of(weight: Quantized[Any] | Sparse[Any]) -> dict[str, Array]:
    return {name: part for name in SUFFIXES if (part := getattr(weight, name, None)) is not None}


def lies_by_column(format: str, part: str) -> bool:
    """Whether kernels like that part best column-major."""
    of = properties_of(format)
    return part in ("scales", "zero_points") and of.block_rows == 1 and not of.microscaled


def placed(weight: Weight, device: Any) -> Weight:
    parts = parts_of(weight)
    if isinstance(weight.values, np.ndarray):
        if str(device) != "cpu":
            raise InvalidArgumentError(f"device is {device!r}; NumPy's arrays are on 'cpu'")
        arrays: Any = NumpyArrays()
        like: Array = weight.values
    else:
        import torch

        from ._operators import TORCH

        if isinstance(device, torch.dtype):
            raise TypeError(f"device is {device}; the parts have their format's types")
        arrays, like = TORCH, torch.empty(0, device=device)

    moved = {}
    for name, part in parts.items():
        shape, dtype = part.shape, type_name(part)
        if name == "tensor_scale" or part.ndim < 2:
            wanted = arrays.empty(like, shape, dtype)
        else:
            by_column = lies_by_column(format_of(weight), name)
            wanted = storage.padded(
                arrays, like, shape, dtype, part.itemsize, column_major=by_column
            )
        if isinstance(part, np.ndarray):
            if part.strides != wanted.strides:
                wanted[...] = part
                moved[name] = wanted
        elif (part.device, part.stride()) != (wanted.device, wanted.stride()):
            if dtype == "float4_e2m1fn_x2":  # PyTorch copies it only whole.
                _viewed(wanted, "uint8").copy_(_viewed(part, "uint8"))
            else:
                wanted.copy_(part)
            moved[name] = wanted
    return replace(weight, **moved) if moved else weight


def picklable(members: dict[str, Any]) -> dict[str, Any]:
    """`pickle` cannot load PyTorch's FP8 and FP4 tensors, so those become (bytes, their type)."""
    return {
        name: (_viewed(value, "uint8"), type_name(value))
        if str(getattr(value, "dtype", "")).startswith(("torch.float8", "torch.float4"))
        and not value.requires_grad
        else value
        for name, value in members.items()
    }


def unpickled(members: dict[str, Any]) -> dict[str, Any]:
    return {
        n: _viewed(*value) if isinstance(value, tuple) else value for n, value in members.items()
    }


def _row_major_scales(weight: Quantized[Any]) -> Array:
    if weight.scale_layout == "row-major":
        return weight.scales
    leading, rows, k = storage.split(weight.shape)
    bands, width = weight.scales.shape[-2:]
    # In an atom of 128 x 4, the four scales of row r start at byte r % 32 * 16 + r // 32 * 4.
    atoms = weight.scales.reshape([*leading, bands, width // 512, 32, 4, 4])
    scales = atoms.swapaxes(-4, -2).reshape([*leading, bands * 128, width // 128])
    return scales[..., :rows, : storage.scale_shape(weight.format, rows, k)[1]]


def stored_parts(weight: Quantized[Any] | Sparse[Any]) -> dict[str, Array]:
    """Packed and row-major, with FP4 and powers of two as bytes."""
    parts = parts_of(weight)
    if isinstance(weight, Quantized):
        parts["scales"] = _row_major_scales(weight)
    for name, part in parts.items():
        as_bytes = type_name(part) in ("float4_e2m1fn_x2", "float8_e8m0fnu")
        parts[name] = _packed(_viewed(part, "uint8") if as_bytes else part)
    return parts


def statement_of(weight: Quantized[Any] | Sparse[Any]) -> bytes:
    about = {"version": 1, "format": format_of(weight), "columns": weight.shape[-1]}
    return json.dumps(about).encode()


def tensors_of(weight: Quantized[Any] | Sparse[Any], name: str) -> dict[str, Array]:
    parts = stored_parts(weight)
    if format_of(weight) == BLOCK_FP8:
        return {name: parts["values"], f"{name}_scale_inv": parts["scales"]}
    statement: Any = np.frombuffer(statement_of(weight), np.uint8).copy()
    if not isinstance(weight.values, np.ndarray):
        import torch

        statement = torch.from_numpy(statement).to(weight.device)
    return {**{name + SUFFIXES[role]: parts[role] for role in parts}, name + STATEMENT: statement}


def _write(path: Path, tensors: Mapping[str, Array], metadata: Mapping[str, str] | None) -> None:
    header: dict[str, object] = {"__metadata__": dict(metadata or {})}
    offset = 0
    for name, tensor in tensors.items():
        dtype = _SAFETENSORS_TYPES.get(type_name(tensor)) if hasattr(tensor, "dtype") else None
        wrapper = hasattr(tensor, "__tensor_flatten__")
        if dtype is None or wrapper or getattr(tensor, "is_meta", False):
            raise InvalidArgumentError(
                f"tensors[{name!r}] is a {type(tensor).__name__} "
                f"({getattr(tensor, 'dtype', 'no type')}, on {getattr(tensor, 'device', 'cpu')}); "
                "it must be what a safetensors file holds"
            )
        shape = list(tensor.shape)
        if dtype == "F4":
            shape[-1] *= 2
        end = offset + tensor.nbytes
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            if isinstance(tensor, np.ndarray):
                file.write(tensor.astype(tensor.dtype.newbyteorder("="), copy=False).tobytes())
            elif tensor.nbytes:
                raw = _packed(_viewed(tensor.detach(), f"int{8 * tensor.itemsize}"))
                file.write(raw.cpu().numpy().tobytes())


def read_weight(
    kind: type[Weight],
    tensors: Mapping[str, Array],
    name: str,
    config: Any,
    metadata: Mapping[str, str] | None,
) -> Weight:
    """The reader takes files, so the tensors of the weight's module go through a temporary one."""
    module = name[: name.rfind(".") + 1]
    near = {
        each: tensors[each]
        for each in tensors
        if each.startswith(module) and (module or "." not in each or each.startswith(name))
    }
    if not near:
        raise InvalidArgumentError(f"name is {name!r}; tensors has none of that module")
    settings = dict(config.to_dict() if hasattr(config, "to_dict") else config or {})
    if not {"model_type", "quantization_config", "compression_config", "quantization"} & set(
        settings
    ):
        settings = {"quantization_config": settings}

    with tempfile.TemporaryDirectory(prefix="tilepipe-") as folder:
        file, config_file = Path(folder, "model.safetensors"), Path(folder, "config.json")
        _write(file, near, metadata)
        config_file.write_text(json.dumps(settings, default=str))
        largest = max(near.values(), key=lambda tensor: tensor.nbytes)
        try:
            if isinstance(largest, np.ndarray):
                checkpoint = Checkpoint(file, framework="numpy")
            else:
                checkpoint = Checkpoint(file, device=largest.device)
            info = checkpoint.describe(name)
            weight = checkpoint.read(name) if info.format != "f32" else None
        except Error as error:
            message = str(error).replace(f"'{file}'", "tensors")
            error.args = (message.replace(f"'{config_file}'", "config"),)
            raise
    if not isinstance(weight, kind):
        why = (info.warning or f"{name!r} is {info.format}").replace(f"'{file}'", "tensors")
        raise InvalidArgumentError(f"{why}; it must be a {kind.__name__}")
    return weight
