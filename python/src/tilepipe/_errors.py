"""The exceptions. Each has the sentence that the C++ op gives."""

import re
from collections.abc import Mapping, Sequence

from ._reports import Report

INVALID_ARGUMENT = 3
FAILED_PRECONDITION = 9
OUT_OF_RANGE = 11
UNIMPLEMENTED = 12


class Error(RuntimeError):
    """Any failure of tilepipe's. `code` is the C interface's `tilepipe_code`.

    After the launch of a foreign kernel, `reports` has all its errors and then its warnings.
    """

    code: int = 0
    reports: Sequence[Report] = ()


class InvalidArgumentError(Error, ValueError):
    """An argument, or the data in it, breaks a rule."""

    code = INVALID_ARGUMENT


class UnimplementedError(Error, NotImplementedError):
    """The device has no kernel for this call."""

    code = UNIMPLEMENTED


def in_python_words(message: str, names: Mapping[str, str]) -> str:
    """With the caller's `names` for a, b and d, up for experts.up, and 'along_k' for kAlongK."""
    if "\n" in message:  # A report or a compiler's output, which quotes source.
        return message
    message = re.sub(r"\bexperts\.(?=\w)", "", message)
    operand = r"\b(?:a(?=\.\w| is | has | and b| must |$)|b|d)\b"
    message = re.sub(operand, lambda found: names.get(found[0], found[0]), message)
    return re.sub(
        r"\bk([A-Z][A-Za-z]+)",
        lambda found: repr(re.sub(r"(?<=.)([A-Z])", r"_\1", found[1]).lower()),
        message,
    )


def error_of(code: int, message: str) -> Error:
    kinds: dict[int, type[Error]] = {
        INVALID_ARGUMENT: InvalidArgumentError,
        OUT_OF_RANGE: InvalidArgumentError,
        UNIMPLEMENTED: UnimplementedError,
    }
    error = kinds.get(code, Error)(message)
    error.code = code
    return error
