"""Times contenders in turns in one process, as `tilepipe bench` does, and writes its rows.

The rows have no targets. `tilepipe bench --from RUN.csv THESE.csv` gives them those of the run.
"""

import argparse
import csv
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

import tilepipe

cuda: Any = torch.cuda  # Its streams and events have no annotations.

WARM_UP_ROUNDS = 2
MAX_LAUNCHES = 1000  # Each takes Python about 0.3 ms to capture.
SKIPPED = 77
COLUMNS = ("op", "shape", "us", "peer", "peer_us", "suite", "variant", "device", "measured", "note")


@dataclass(frozen=True)
class Contender:
    launch: Callable[[int], Tensor]  # Does the work on that copy of the inputs.
    captured: bool = True  # Otherwise it is launched from the host.


@dataclass
class Time:
    us: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Row:
    suite: str
    op: str
    shape: str
    variant: str
    ours: Time
    peer: str
    theirs: Time


class Lap:
    """A contender's sample: whole turns through the copies."""

    def __init__(self, contender: Contender, copies: int, turns: int = 1) -> None:
        self.contender = contender
        self.copies = copies
        self.launches = turns * copies
        # Each copy's result stays alive, so that the next is not written to memory that is in L2.
        self.results: dict[int, Tensor] = {}
        self.graph: torch.cuda.CUDAGraph | None = None

    def run(self) -> None:
        if self.graph is not None:
            self.graph.replay()
            return
        for i in range(self.launches):
            self.results[i % self.copies] = self.contender.launch(i % self.copies)

    def capture(self) -> None:
        graph = cuda.CUDAGraph()
        # This is the stream that it has run in, where a library may keep memory for it.
        with cuda.graph(graph, stream=cuda.current_stream()):
            self.run()
        self.graph = graph


def _sample(lap: Lap, on_gpu: bool) -> Callable[[], float]:
    """Queues the lap, and returns what waits for the microseconds of one launch."""
    if not on_gpu:
        began = time.perf_counter()
        lap.run()
        us = 1e6 * (time.perf_counter() - began) / lap.launches
        return lambda: us
    start, stop = (cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    lap.run()
    stop.record()

    def read() -> float:
        stop.synchronize()
        return 1e3 * float(start.elapsed_time(stop)) / lap.launches

    return read


def _plan(warm: Lap, check: Callable[[Tensor], None], seconds: float) -> Lap:
    """A lap of about so many seconds. Launches overlap in a graph, so it is checked again there."""
    contender, copies = warm.contender, warm.copies
    if contender.captured:
        warm.capture()
        warm.run()
    turns = round(1e6 * seconds / (_sample(warm, True)() * copies))
    lap = Lap(contender, copies, max(min(turns, MAX_LAUNCHES // copies), 1))
    if contender.captured:
        lap.capture()
        lap.results[0].fill_(torch.nan)
        lap.run()
        check(lap.results[0])
    return lap


def race(
    contenders: Sequence[Contender],
    copies: int,
    check: Callable[[Tensor], None],
    device: torch.device,
    *,
    seconds: float = 0.02,
    rounds: int = 15,
) -> list[Time]:
    """Each one's median. `check` raises if the first copy's result is wrong.

    A contender that fails leaves the others in the race. Every sample is queued before the first
    is read, so the load is sustained.
    """
    on_gpu = device.type == "cuda"
    times = [Time() for _ in contenders]
    laps = {i: Lap(contender, copies) for i, contender in enumerate(contenders)}

    def advance(step: Callable[[Lap], Lap]) -> None:
        for i in list(laps):
            try:
                laps[i] = step(laps.pop(i))
            except Exception as error:
                times[i].note = f"{type(error).__name__}: {error}".splitlines()[0]

    def warm_up(lap: Lap) -> Lap:
        lap.run()
        check(lap.results[0])
        return lap

    # All run before any is captured, since a first call may move memory that a library keeps.
    advance(warm_up)
    if on_gpu:
        advance(lambda lap: _plan(lap, check, seconds))
    samples: dict[int, list[Callable[[], float]]] = {i: [] for i in laps}
    for turn in range(-WARM_UP_ROUNDS, rounds) if on_gpu else [0]:
        # More than two take turns in both directions, so that none always runs hottest.
        for i in sorted(laps, reverse=len(laps) > 2 and turn % 2 == 1):
            sample = _sample(laps[i], on_gpu)
            if turn >= 0:
                samples[i].append(sample)
    for i, taken in samples.items():
        times[i].us = statistics.median(read() for read in taken)
    return times


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running it, and `tilepipe bench` takes that off."""
    return "'" + cell if cell.lstrip("' \t\r\n").startswith(tuple("=+-@")) else cell


def write_rows(path: str, rows: Iterable[Row], device: torch.device) -> int:
    """Writes each as it comes, in case the run is cut short. Returns 1 if one of ours failed."""
    on_gpu = device.type == "cuda"
    card = cuda.get_device_name(device) if on_gpu else tilepipe.device_name()
    measured = "GPU time" if on_gpu else "the simulator's time on the host; nothing of a GPU"
    status = 0
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        file.flush()
        for row in rows:
            notes = [row.ours.note, row.theirs.note and f"{row.peer}: {row.theirs.note}"]
            cells = {
                "op": row.op if on_gpu else f"sim {row.op}",
                "shape": row.shape,
                "us": f"{row.ours.us:.3f}" if row.ours.us else "",
                "peer": row.peer,
                "peer_us": f"{row.theirs.us:.3f}" if row.theirs.us else "",
                "suite": row.suite,
                "variant": row.variant,
                "device": card,
                "measured": measured,
                "note": "; ".join(filter(None, notes)),
            }
            writer.writerow({name: as_text(cell) for name, cell in cells.items()})
            file.flush()
            print(*cells.values(), sep=", ", flush=True)
            status |= row.ours.us is None
    return status


def skip(reason: str) -> NoReturn:
    print(f"{sys.argv[0]}: {reason}", file=sys.stderr)
    sys.exit(SKIPPED)


def main(description: str | None, rows: Callable[[torch.device], Iterable[Row]]) -> NoReturn:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--csv", required=True, help="write the rows to this file")
    path = parser.parse_args().csv
    if not cuda.is_available():
        skip("PyTorch finds no GPU")
    torch.manual_seed(0)
    device = torch.device("cuda")
    # The default stream cannot be captured.
    with cuda.stream(cuda.Stream()):
        sys.exit(write_rows(path, rows(device), device))
