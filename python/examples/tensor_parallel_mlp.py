"""A gated MLP in FP8, split across processes: NCCL on GPUs, or gloo with the simulator.

    python examples/tensor_parallel_mlp.py [--device gpu|sim] [--processes N]

Each process has one device and a slice of the hidden layer, and one all-reduce sums their outputs.
It fails unless that equals the whole MLP on one device, and is near the MLP in float64.
"""

import argparse
import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import ProcessExitedException, start_processes
from torch.nn.functional import silu

import tilepipe

# Slices are whole blocks of scales, so splitting changes no rounding to FP8.
BLOCK = 128
# Against one device, only the order of the last sums in f32 differs. FP8 itself loses about 6%.
MAX_SPLIT_ERROR = 1e-5
MAX_FP8_ERROR = 0.1


class Mlp(nn.Module):
    """The part of down(silu(gate(x)) * up(x)) that comes from the hidden units `units`."""

    def __init__(self, gate: Tensor, up: Tensor, down: Tensor, units: slice) -> None:
        super().__init__()
        self.gate, self.up, self.down = (
            tilepipe.Fp8Linear.from_weight(weight, batch_invariant=True)
            for weight in (gate[units], up[units], down[:, units])
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(silu(self.gate(x)) * self.up(x))
        return y


def relative_error(got: Tensor, expected: Tensor) -> float:
    return float((got - expected).norm() / expected.norm())


def run(rank: int, flags: argparse.Namespace, store: str) -> None:
    on_gpu = flags.device == "gpu"
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    else:
        tilepipe.use_simulator("ptx:sm90" if flags.device == "ptx" else "sim:sm90")
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=dist.FileStore(store, flags.processes),
        rank=rank,
        world_size=flags.processes,
        timeout=timedelta(minutes=5),
    )

    torch.manual_seed(0)  # Stands in for a checkpoint that every process reads.
    width, hidden = flags.width, flags.hidden
    x = torch.randn(flags.tokens, width).to(device)
    gate, up = (torch.randn(2, hidden, width) / width**0.5).to(device)
    down = (torch.randn(width, hidden) / hidden**0.5).to(device)

    share = hidden // flags.processes
    y = Mlp(gate, up, down, slice(rank * share, (rank + 1) * share))(x)
    dist.all_reduce(y)
    backend = dist.get_backend()
    dist.destroy_process_group()
    if rank != 0:
        return

    name = tilepipe.device_name(rank if on_gpu else None)
    print(f"ran {flags.processes} processes over {backend}, each on its own {name}")
    split_error = relative_error(y, Mlp(gate, up, down, slice(None))(x))
    x, gate, up, down = (tensor.double() for tensor in (x, gate, up, down))
    fp8_error = relative_error(y, (silu(x @ gate.T) * (x @ up.T)) @ down.T)
    print(f"relative error against one device: {split_error:.1e} (limit {MAX_SPLIT_ERROR:.0e})")
    print(
        f"relative error against float64: {fp8_error:.1e} (limit {MAX_FP8_ERROR:.0e})", flush=True
    )
    if not (split_error <= MAX_SPLIT_ERROR and fp8_error <= MAX_FP8_ERROR):
        sys.exit(1)


def main() -> int:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["gpu", "sim", "ptx"], default="gpu" if gpus else "sim")
    parser.add_argument("--processes", type=int, help="by default each GPU, or 2 simulators")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--hidden", type=int, help="by default 256 for each process")
    flags = parser.parse_args()
    on_gpu = flags.device == "gpu"
    if flags.processes is None:
        flags.processes = max(gpus, 1) if on_gpu else 2
    if flags.hidden is None:
        flags.hidden = 2 * BLOCK * flags.processes
    if min(flags.processes, flags.tokens, flags.width, flags.hidden) < 1:
        parser.error("--processes, --tokens, --width and --hidden must be positive")
    if on_gpu and flags.processes > gpus:
        parser.error(f"{flags.processes} processes need a GPU each, and there are {gpus}")
    if flags.hidden % (BLOCK * flags.processes) != 0:
        parser.error(f"--hidden must be a multiple of {BLOCK * flags.processes}")

    # All the processes are on this machine.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        try:
            start_processes(  # type: ignore[no-untyped-call]
                run,
                (flags, str(Path(folder) / "store")),
                flags.processes,
                start_method="spawn" if on_gpu else "fork",  # CUDA does not survive a fork.
            )
        except ProcessExitedException as failure:
            print(failure, file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
