"""Times PyTorch's deterministic index_add_ beside tilepipe's scatter_add, on a GPU.

As in the scatter suite, a call zeroes the f32 output and then adds at random i64 indices. Give the
CSV to `tilepipe bench --from`, after a run's.
"""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import race
import torch
from torch import Tensor

import tilepipe

PLACES = 1 << 16
COPIES = 8
LEVELS: dict[str, Literal["run-to-run", "gpu-to-gpu"]] = {
    "run to run": "run-to-run",
    "GPU to GPU": "gpu-to-gpu",
}


def rows_of(records: int, places: int, device: torch.device) -> Iterator[race.Row]:
    indices = [torch.randint(places, (records,), device=device) for _ in range(COPIES)]
    sources = [torch.randn(records, device=device) for _ in range(COPIES)]
    expected = torch.zeros(places, dtype=torch.float64, device="cpu")
    expected.index_add_(0, indices[0].cpu(), sources[0].cpu().double())

    def check(out: Tensor) -> None:
        torch.testing.assert_close(out.cpu().double(), expected, rtol=0, atol=1e-3)

    def ours(level: Literal["run-to-run", "gpu-to-gpu"], copy: int) -> Tensor:
        out = torch.zeros(places, device=device)
        tilepipe.scatter_add(out, indices[copy], sources[copy], deterministic=level)
        return out

    def theirs(copy: int) -> Tensor:
        return torch.zeros(places, device=device).index_add_(0, indices[copy], sources[copy])

    contenders = [race.Contender(partial(ours, level)) for level in LEVELS.values()]
    # PyTorch may read the indices' range on the host, which no graph can hold.
    contenders.append(race.Contender(theirs, captured=False))
    *times, peer = race.race(contenders, COPIES, check, device, seconds=0.01, rounds=11)
    peer.note = peer.note or "launched from the host"
    for variant, time in zip(LEVELS, times, strict=True):
        yield race.Row(
            "scatter", "scatter-add", f"{records}x{places}", variant, time, "PyTorch", peer
        )


def rows(device: torch.device) -> Iterator[race.Row]:
    torch.use_deterministic_algorithms(True)
    for records in (256 * PLACES, 64 * PLACES):
        yield from rows_of(records, PLACES, device)


if __name__ == "__main__":
    race.main(__doc__, rows)
