"""The C interface's ops, through python/binding/binding.cc, whose header has their arguments."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NoReturn

import tvm_ffi

from ._errors import InvalidArgumentError, error_of, in_python_words
from ._library import library

_PATH = Path(__file__).parent / "lib" / "libtilepipe_binding.so"
if not _PATH.is_file():
    raise ImportError(f"tilepipe has no {_PATH}; install it with pip, or run python/check.sh")
_MODULE = tvm_ffi.load_module(str(_PATH))
tvm_ffi.register_error("tilepipe.InvalidArgumentError", InvalidArgumentError)


@cache
def op(name: str) -> Callable[..., int]:
    """`tilepipe_NAME`. It returns a code, and unless that is 0 the caller must `fail` with it."""
    address = ctypes.cast(getattr(library, f"tilepipe_{name}"), ctypes.c_void_p).value
    return partial(_MODULE[name], address)


def fail(code: int, **names: str) -> NoReturn:
    message = library.tilepipe_last_error().decode(errors="replace")
    raise error_of(code, in_python_words(message, names))
