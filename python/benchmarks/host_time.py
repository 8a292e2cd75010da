"""The host's time for eager calls, with the library's ops replaced by empty functions.

    python host_time.py [OTHER_SOURCE...]

Each other source is a folder that holds another version's `tilepipe` package. The versions take
turns, each in a process of its own, and each call's least CPU time counts. No GPU is needed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

OPS = ("gemm", "quantize", "linear")
ROUNDS = 3


def calls() -> dict[str, Callable[[], object]]:
    import torch

    import tilepipe

    tilepipe.use_simulator()
    x, weight = torch.zeros(1, 16, 512).bfloat16(), torch.zeros(512, 512).bfloat16()
    rows = x[0]
    layer = tilepipe.Fp8Linear.from_weight(weight, torch.zeros(512).bfloat16())
    trained = tilepipe.Fp8Linear.from_weight(weight, torch.zeros(512).bfloat16().requires_grad_())
    return {
        "Fp8Linear": lambda: layer(x),
        "Fp8Linear, its bias requiring grad": lambda: trained(x),
        "gemm": lambda: tilepipe.gemm(rows, weight),
        "quantize": lambda: tilepipe.quantize(rows, "fp8-1x128"),
    }


def microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=200, repeat=7, timer=time.process_time)) / 200 * 1e6


def build_stub(folder: Path) -> Path:
    """It defines the ops, and the loader finds all else in the library that it links."""
    from tilepipe._library import library

    real = Path(library._name).resolve()
    source = "".join(f"int tilepipe_{name}(void) {{ return 0; }}\n" for name in OPS)
    stub = folder / "stub.so"
    link = ["-x", "none", "-Wl,--no-as-needed", str(real), f"-Wl,-rpath,{real.parent}"]
    command = ["cc", "-shared", "-fPIC", "-o", str(stub), "-x", "c", "-", *link]
    subprocess.run(command, input=source, text=True, check=True)
    return stub


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", metavar="OTHER_SOURCE")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps({name: microseconds(call) for name, call in calls().items()}))
        return

    paths = [os.environ.get("PYTHONPATH", ""), *arguments.others]
    best: list[dict[str, float]] = [{} for _ in paths]
    with tempfile.TemporaryDirectory() as folder:
        # Like a GPU's allocator, malloc then keeps a freed workspace for the next call.
        caching = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
        common = os.environ | caching | {"TILEPIPE_LIBRARY": str(build_stub(Path(folder)))}
        for _ in range(ROUNDS):
            for path, least in zip(paths, best, strict=True):
                command = [sys.executable, __file__, "--measure"]
                text = subprocess.check_output(command, env=common | {"PYTHONPATH": path})
                for name, taken in json.loads(text).items():
                    least[name] = min(taken, least.get(name, taken))
    for name, own in best[0].items():
        others = "".join(f"{x[name]:8.1f} us ({x[name] / own:.1f}x)" for x in best[1:])
        print(f"{name:36}{own:8.1f} us{others}")


if __name__ == "__main__":
    main()
