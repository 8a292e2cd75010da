"""Triton's kernels on a `ptx:` device. Triton is imported only when one is run."""

import copy
import ctypes
import functools
import importlib
import math
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ._devices import Device, device_name, simulator
from ._errors import FAILED_PRECONDITION, InvalidArgumentError, UnimplementedError, error_of
from ._ptx import Dim3, PtxKernel, TensorMap, extent, is_tensor
from ._reports import Report

Grid = Dim3 | Callable[[dict[str, Any]], Dim3]
Path = tuple[int, ...]  # An argument's position, and then its place in any tuples.

_WARP_THREADS = 32
_ABSENT: Any = object()
_compiling = threading.RLock()


def _triton(module: str) -> Any:
    try:
        return importlib.import_module(f"triton.{module}")
    except ModuleNotFoundError as error:
        raise ImportError("tilepipe.run_triton needs Triton, which is not installed") from error


class _CompilingDriver:
    """As much of a Triton driver as compiling asks for."""

    def __init__(self, capability: int) -> None:
        self._target = _triton("backends.compiler").GPUTarget("cuda", capability, _WARP_THREADS)

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> str:
        """A function keeps its builds by this key, so they never mix with those for a GPU."""
        return f"tilepipe:{self._target.arch}"

    def get_current_stream(self, device: object) -> None:
        return None


@contextmanager
def _compiling_for(capability: int) -> Iterator[None]:
    # The public way to read it would search for a GPU, and raise.
    config = _triton("runtime").driver
    with _compiling:
        before = config._active
        config.set_active(_CompilingDriver(capability))
        try:
            yield
        finally:
            config.set_active(before)


class _NumpyPointer:
    """What Triton specialises a pointer by."""

    def __init__(self, array: Any) -> None:
        self.dtype = array.dtype
        self.data_ptr = lambda: array.ctypes.data


def _as_triton_takes(value: Any) -> Any:
    if isinstance(value, tuple):
        items = map(_as_triton_takes, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return _NumpyPointer(value) if isinstance(value, np.ndarray) else value


def _unwrap(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The function under any autotuner and heuristics, whose choices are added to `kwargs`."""
    wrappers = _triton("runtime.autotuner")
    while isinstance(kernel, wrappers.Autotuner | wrappers.Heuristics):
        named = dict(zip(kernel.arg_names, args, strict=False))
        if isinstance(kernel, wrappers.Heuristics):
            for name, choose in kernel.values.items():
                kwargs[name] = choose(named | kwargs)
        else:
            # The simulator has no times to choose by.
            tuner = copy.copy(kernel)
            tuner.nargs = named
            config = tuner.prune_configs(kwargs)[0]
            kwargs.update(config.all_kwargs() | kwargs)
            if config.pre_hook is not None:
                config.pre_hook(named | kwargs)
        kernel = kernel.fn
    return kernel


def _bind(source: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by its name, in order. A constant may be `_ABSENT`."""
    if not hasattr(source, "fn"):  # It was compiled from a file of IR, which has no names.
        if kwargs or len(args) != len(source.signature):
            raise InvalidArgumentError(
                f"there are {len(args)} arguments and the keywords {list(kwargs)}; the kernel "
                f"takes {len(source.signature)}, by position"
            )
        return {f"argument {index}": value for index, value in enumerate(args)}
    signature = source.fn.signature
    try:
        bound = signature.bind_partial(*args, **kwargs)
    except TypeError as error:
        raise InvalidArgumentError(f"{source.name}{signature}: {error}") from None
    for position, (name, parameter) in enumerate(signature.parameters.items()):
        if parameter.default is not parameter.empty and (position,) not in source.constants:
            bound.arguments.setdefault(name, parameter.default)
    return {name: bound.arguments.get(name, _ABSENT) for name in signature.parameters}


def _tensor(name: str, value: Any) -> Any:
    while isinstance(value, _triton("runtime.jit").TensorWrapper):
        value = value.base
    if not is_tensor(value):
        raise InvalidArgumentError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if not getattr(value, "is_cpu", True):
        raise InvalidArgumentError(f"{name} is on {value.device}; it must be on the CPU")
    return value


def _scalar(name: str, kind: str, value: Any) -> Any:
    try:
        number = float(value) if kind[0] in "fb" else operator.index(value)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{name} is {value!r}; it must be a number of {kind}") from None
    if kind == "bf16":  # Triton's own launcher truncates.
        return bytes(ctypes.c_float(number))[2:]
    if kind[0] == "f":
        return np.float16(number) if kind == "fp16" else number
    bits = int(kind[1:])
    least = -(1 << bits - 1) if kind[0] == "i" and bits > 1 else 0
    if not least <= number < least + (1 << bits):
        raise InvalidArgumentError(f"{name} is {number}; it must fit {kind}")
    return number


class _Params:
    """Lowers a call's arguments to the params of the kernel's PTX."""

    def __init__(self, compiled: Any) -> None:
        self._source = compiled.src
        self._maps = list(getattr(compiled.metadata, "tensordesc_meta", None) or ())

    def of(self, arguments: Mapping[str, Any]) -> Iterator[Any]:
        kinds = self._source.signature
        for position, (name, value) in enumerate(arguments.items()):
            kind = kinds.get(name, kinds.get(position, "constexpr"))
            yield from self._lower(name, (position,), kind, value)

    def _lower(self, name: str, path: Path, kind: Any, value: Any) -> Iterator[Any]:
        if path in getattr(self._source, "constants", {}):
            self._check_constant(name, self._source.constants[path], value)
        elif kind == "constexpr":
            return
        elif value is _ABSENT:
            raise InvalidArgumentError(f"{name} is missing; the kernel takes it as {kind}")
        elif isinstance(kind, tuple):
            if not isinstance(value, tuple) or len(value) != len(kind):
                raise InvalidArgumentError(f"{name} is {value!r}; it must be a tuple of {kind}")
            for index, item in enumerate(value):
                yield from self._lower(f"{name}[{index}]", (*path, index), kind[index], item)
        elif kind.startswith("tensordesc"):
            yield from self._descriptor(name, value)
        elif kind.startswith("*"):
            tensor = None if value is None else _tensor(name, value)
            if tensor is not None:
                address = _as_triton_takes(tensor).data_ptr()
                self._check_divisibility(f"the address of {name}", path, address)
            yield tensor
        elif kind == "nvTmaDesc":
            yield value
        else:
            number = _scalar(name, kind, value)
            if isinstance(number, int):
                self._check_divisibility(name, path, number)
            yield number

    @staticmethod
    def _check_constant(name: str, constant: Any, value: Any) -> None:
        if value is _ABSENT or value is constant or constant != constant:
            return
        if is_tensor(value) or value != constant:
            shown = "a tensor" if is_tensor(value) else repr(value)
            raise InvalidArgumentError(
                f"{name} is {shown}; the kernel was compiled for {constant!r}"
            )

    def _check_divisibility(self, name: str, path: Path, number: int) -> None:
        for attribute, divisor in getattr(self._source, "attrs", {}).get(path, ()):
            if attribute == "tt.divisibility" and number % divisor != 0:
                raise InvalidArgumentError(
                    f"{name} is {number}; the kernel was compiled for a multiple of {divisor}"
                )

    def _descriptor(self, name: str, given: Any) -> Iterator[Any]:
        if not hasattr(given, "block_shape"):
            raise InvalidArgumentError(
                f"{name} is a {type(given).__name__}; it must be a TensorDescriptor"
            )
        base = _tensor(f"{name}.base", given.base)
        fill_nan = given.padding == "nan"
        rounds = getattr(given, "round_f32_to_tf32", False)
        sizes = (*given.shape, *given.strides)
        if not self._maps:  # The compiler has turned its copies into plain loads and stores.
            yield from (base, *sizes, fill_nan, rounds, *sizes)
            return
        layout = self._maps.pop(0)
        if layout.get("is_im2col"):
            raise UnimplementedError(f"{name} is an im2col descriptor, which is not modelled")
        if base.itemsize != layout["elem_size"]:
            raise InvalidArgumentError(
                f"{name} is of {base.dtype}; the kernel was compiled for elements of "
                f"{layout['elem_size']} bytes"
            )
        shape = [*given.shape[:-1], given.shape[-1] * (2 if layout["fp4_padded"] else 1)]
        yield TensorMap(
            base,
            layout["block_size"],
            swizzle_bytes=16 << layout["swizzle"] if layout["swizzle"] else 0,
            shape=shape,
            strides=given.strides,
            fill_nan=fill_nan,
            round_to_tf32=rounds,
            spread_nibbles=layout["fp4_padded"],
        )
        yield from (*shape, *given.strides)


@functools.lru_cache(maxsize=16)
def _loaded(device: Device, text: str, entry: str) -> PtxKernel:
    return PtxKernel(text, entry)


def _launch(compiled: Any, grid: Grid, arguments: dict[str, Any]) -> list[Report]:
    facts = compiled.metadata
    params = list(_Params(compiled).of(arguments))
    if callable(grid):
        constants = getattr(compiled.src, "constants", {})
        known = {name: constants.get((i,), arguments[name]) for i, name in enumerate(arguments)}
        grid = grid(known)
    x, y, z = extent("grid", grid)
    blocks = (x * facts.num_ctas, y, z)
    for size in (facts.global_scratch_size, facts.profile_scratch_size):
        # Of words, for an address that is a multiple of 16, whose copy is then aligned to 256.
        params.append(np.zeros(-(-size * math.prod(blocks) // 16), "2u8") if size else None)
    return _loaded(simulator(), compiled.asm["ptx"], facts.name).launch(
        blocks,
        _WARP_THREADS * facts.num_warps,
        *params,
        cluster=facts.num_ctas,
        shared_bytes=facts.shared,
        overlaps_previous=facts.launch_pdl,
        cooperative=facts.launch_cooperative_grid,
    )


def run_triton(kernel: Any, grid: Grid, /, *args: Any, **kwargs: Any) -> list[Report]:
    """Does what `kernel[grid](*args, **kwargs)` does, on CPU tensors and the `ptx:` device in use.

    `kernel` is a `@triton.jit` function, which is compiled for that device, or a result of
    `triton.compile`. An autotuner runs its first configuration. Returns the launch's warnings. An
    error raises, with all of them in `Error.reports`, and then no tensor has changed.
    """
    if not (name := device_name()).startswith("ptx:"):
        raise error_of(
            FAILED_PRECONDITION,
            f"the simulator is {name}, which runs only C++ source; for Triton, call "
            f"tilepipe.use_simulator({name.replace('sim:', 'ptx:')!r})",
        )
    if isinstance(kernel, _triton("compiler").CompiledKernel):
        return _launch(kernel, grid, _bind(kernel.src, args, kwargs))
    with _compiling_for(int(name.removeprefix("ptx:sm"))):
        function = _unwrap(kernel, args, kwargs)
        if not isinstance(function, _triton("runtime.jit").JITFunction):
            raise InvalidArgumentError(
                f"kernel is a {type(function).__name__}; it must be a @triton.jit function, with "
                "TRITON_INTERPRET unset, or a result of triton.compile"
            )
        keywords = {key: _as_triton_takes(value) for key, value in kwargs.items()}
        compiled = function.run(*_as_triton_takes(args), grid=None, warmup=True, **keywords)
    own = {key: value for key, value in kwargs.items() if key in function.arg_names}
    return _launch(compiled, grid, _bind(compiled.src, args, own))
