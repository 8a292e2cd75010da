"""Times PyTorch's deterministic index_add_ on a GPU, for `tilepipe bench --peers FILE.csv`.

As in the scatter suite, a call zeroes the f32 output and then adds at random i64 indices.
"""

import argparse
import csv
import statistics
import sys
import time

import torch

ROWS = 1 << 16
RECORD_COUNTS = (1 << 24, 1 << 22)
COPIES = 6
WARM_UP_ROUNDS = 2
ROUNDS = 11


def microseconds(records: int, rows: int) -> float:
    """The median time of one call, whose result is checked first."""
    inputs = [
        (torch.randint(rows, (records,), device="cuda"), torch.randn(records, device="cuda"))
        for _ in range(COPIES)
    ]
    out = torch.zeros(rows, device="cuda")

    index, source = inputs[0]
    expected = torch.zeros(rows, dtype=torch.float64)
    expected.index_add_(0, index.cpu(), source.cpu().double())
    out.index_add_(0, index, source)
    torch.testing.assert_close(out.cpu().double(), expected, rtol=0, atol=1e-3)

    # The calls are not captured in a graph, since PyTorch may read the indices' range on the host.
    # A round lasts milliseconds, so the host's clock is exact enough.
    times = []
    for _ in range(WARM_UP_ROUNDS + ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for index, source in inputs:
            out.zero_().index_add_(0, index, source)
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start) / COPIES)
    return statistics.median(times[WARM_UP_ROUNDS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", required=True, help="write the rows to this file")
    path = parser.parse_args().csv
    if not torch.cuda.is_available():
        sys.exit("index_add.py: PyTorch finds no GPU")
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    rows = [
        ("scatter-add", "PyTorch", f"{records}x{ROWS}", f"{microseconds(records, ROWS):.2f}")
        for records in RECORD_COUNTS
    ]
    with open(path, "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("op", "peer", "shape", "us"), *rows])


if __name__ == "__main__":
    main()
