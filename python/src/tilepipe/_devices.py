"""Where ops run: each tensor's own GPU, or the simulator that the caller has asked for."""

import ctypes
import functools
import json
import threading
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal, get_args

from ._errors import FAILED_PRECONDITION, InvalidArgumentError, error_of
from ._library import TAKEN, DeviceOptions, library, position_of


class Device:
    """An open `tilepipe_device`, which ctypes passes as its pointer."""

    def __init__(self, name: str, suppress: tuple[str, ...] = (), **options: int) -> None:
        self._as_parameter_ = handle = ctypes.c_void_p()
        listed = (ctypes.c_char_p * (len(suppress) + 1))(*map(str.encode, suppress))
        chosen = DeviceOptions(suppress=listed, **options)
        library.tilepipe_device_open(name.encode(), chosen, handle)
        self.address = handle.value
        # At exit the driver may already have shut down.
        closing: Any = weakref.finalize(self, library.tilepipe_device_close, handle)
        closing.atexit = False
        # Held until a launch has taken its reports, so that no other thread's does.
        self.foreign_launch = threading.Lock()

    def take(self, what: str) -> str:
        text = ctypes.c_char_p()
        library.tilepipe_device_take(self, TAKEN.index(what), text)
        return (text.value or b"").decode()


_lock = threading.Lock()
_gpus: dict[int, Device] = {}
_simulator: Device | None = None
# A device keeps its kernels loaded, so recent ones are worth keeping.
_open_simulator = functools.lru_cache(maxsize=4)(Device)


def gpu(ordinal: int) -> Device:
    if device := _gpus.get(ordinal):
        return device
    with _lock:
        if ordinal not in _gpus:
            _gpus[ordinal] = Device("gpu", ordinal=ordinal)
        return _gpus[ordinal]


def simulator() -> Device:
    if (device := _simulator) is None:
        raise error_of(
            FAILED_PRECONDITION,
            "the tensors are on the CPU; move them to a GPU, or call tilepipe.use_simulator() to "
            "run on the simulator, which is about a million times slower",
        )
    return device


def _set_simulator(device: Device | None) -> None:
    global _simulator
    _simulator = device


Simulator = Literal[
    "sm90", "sm100", "sm120",
    "sim:sm90", "sim:sm100", "sim:sm120",
    "ptx:sm90", "ptx:sm100", "ptx:sm120",
]  # fmt: skip


def use_simulator(
    arch: Simulator | None = "sm90",
    *,
    checks: bool = True,
    sms: int = 132,
    seed: int = 0,
    suppress: Iterable[str] = (),
    loop_limit: int = 1 << 22,
    profile: bool = False,
    trace: bool = False,
) -> AbstractContextManager[object]:
    """From now on, on every thread, CPU tensors and NumPy arrays run on a simulated GPU.

    "sm90" is short for "sim:sm90", which runs the kernels' source; "ptx:sm90" runs the code that
    NVRTC compiles for the GPU. `None` ends that, and so does leaving a `with` block around the
    call. Without `checks` for races, fences and phases it is several times faster. `seed` picks
    the threads' schedule. `profile` and `trace` collect for `take_profiles` and `take_trace`.

    For `PtxKernel` and `run_triton`, each of `suppress` is "KIND", "KIND:FILE" or "KIND:FILE:LINE",
    and a thread that branches backward more than `loop_limit` times is reported.
    """
    position_of("arch", arch, (*get_args(Simulator), None))
    name = arch if arch and ":" in arch else f"sim:{arch}"
    silenced = (suppress,) if isinstance(suppress, str) else tuple(suppress)
    if not all(isinstance(each, str) for each in silenced):
        raise InvalidArgumentError(f"suppress is {silenced!r}; it must be a list of strings")
    if loop_limit < 1:
        raise InvalidArgumentError(f"loop_limit is {loop_limit}; it must be at least 1")
    options = {"skip_checks": not checks, "sms": sms, "seed": seed, "loop_limit": loop_limit}
    options.update(profile=bool(profile), trace=bool(trace))
    # A device that was used before could still hold what it collected then.
    open_device = Device if profile or trace else _open_simulator
    restore = ExitStack()
    restore.callback(_set_simulator, _simulator)
    _set_simulator(open_device(name, silenced, **options) if arch else None)
    return restore


def take_profiles() -> list[dict[str, Any]]:
    """The counts of each launch on the simulator in use since the last call. It needs `profile`."""
    return list(json.loads(simulator().take("profiles"))["launches"])


def take_trace() -> str:
    """Their timelines, as the text of a file for ui.perfetto.dev. It needs `trace`."""
    return simulator().take("trace")


def device_name(ordinal: int | None = None) -> str:
    """The name of that GPU, or of the simulator in use. Raises unless ops can run there."""
    device = simulator() if ordinal is None else gpu(ordinal)
    return str(library.tilepipe_device_name(device).decode())


def check_faults() -> None:
    """Waits for the GPUs in use, and raises for faults in data that calls could not wait for.

    Those are stray indices of `scatter_add`, and faults of `compress` and `decompress` in a graph.
    """
    for device in list(_gpus.values()):
        library.tilepipe_device_check(device)


def set_deterministic_mode(mode: bool | None) -> None:
    """Makes every op repeat bit for bit. `None` leaves it to TILEPIPE_DETERMINISTIC."""
    library.tilepipe_set_deterministic_mode(-1 if mode is None else bool(mode))


def use_deterministic_mode() -> bool:
    """Whether deterministic mode is on."""
    return bool(library.tilepipe_use_deterministic_mode())
