"""Fine-tunes a GPT-2 model's last MLP in bf16 and in FP8, and prints the losses side by side.

    python examples/fine_tune.py [--device gpu|sim] [--model NAME_OR_FOLDER] [--steps N] [--rate R]

It needs `transformers`. It fails if the losses drift apart, or do not fall.
"""

import argparse
import copy
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GPT2LMHeadModel

import tilepipe

TEXT = (
    "The keeper of the north light wrote three things in her book each evening: the wind, the "
    "ships that had passed, and the oil that was left. In winter the second line was often empty. "
    "She still climbed the stairs at dusk, because a lamp is lit for the ship that nobody expects."
)
# Both are shares of the first loss.
MAX_DRIFT = 0.02
MIN_FALL = 0.1


class InBf16(nn.Module):
    """Runs a module under autocast, inside a model of f32."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            y: Tensor = self.inner(x)
        return y.float()


def trainable(mlp: nn.Module, kind: type[nn.Linear]) -> nn.Module:
    """A copy of `mlp` with layers of this kind, whose master weights are f32."""
    mlp = copy.deepcopy(mlp)
    for name in ("c_fc", "c_proj"):
        stored = getattr(mlp, name)  # GPT-2 stores a weight as [in, out].
        inputs, outputs = stored.weight.shape
        layer = kind(inputs, outputs, device=stored.weight.device)
        layer.load_state_dict({"weight": stored.weight.T, "bias": stored.bias})
        setattr(mlp, name, layer)
    return InBf16(mlp)


def train(model: GPT2LMHeadModel, mlp: nn.Module, tokens: Tensor, rate: float) -> Iterator[float]:
    """The loss with `mlp` in the last block: at first, and after each step."""
    optimiser = torch.optim.Adam(mlp.parameters(), lr=rate)
    while True:
        model.transformer.h[-1].mlp = mlp
        loss = nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:])
        yield loss.item()
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = "gpu" if torch.cuda.is_available() else "sim"
    parser.add_argument("--device", choices=["gpu", "sim", "ptx"], default=default)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rate", type=float, default=2e-4, help="Adam's learning rate")
    flags = parser.parse_args(arguments)
    for name in ("steps", "rate"):
        if not getattr(flags, name) > 0:
            parser.error(f"--{name} is {getattr(flags, name)}; it must be positive")

    on_gpu = flags.device == "gpu"
    if not on_gpu:
        tilepipe.use_simulator("ptx:sm90" if flags.device == "ptx" else "sim:sm90", checks=False)
    print(f"device: {tilepipe.device_name(0 if on_gpu else None)}")
    model = GPT2LMHeadModel.from_pretrained(flags.model, dtype=torch.float32)
    # With no dropout, the two runs differ only in their rounding.
    model.to("cuda" if on_gpu else "cpu").eval().requires_grad_(False)
    ids = AutoTokenizer.from_pretrained(flags.model)(TEXT).input_ids[: model.config.n_positions]
    tokens = torch.tensor(ids, device=model.device)
    original = model.transformer.h[-1].mlp
    runs = [
        train(model, trainable(original, kind), tokens, flags.rate)
        for kind in (nn.Linear, tilepipe.Fp8TrainingLinear)
    ]

    print(f"{flags.model}: the last block's MLP, {len(ids)} tokens\nstep    bf16     FP8")
    rows = []
    for step in range(flags.steps + 1):
        rows.append([next(run) for run in runs])
        print(f"{step:4} {rows[-1][0]:7.4f} {rows[-1][1]:7.4f}", flush=True)

    losses = torch.tensor(rows) / rows[0][0]
    drift = (losses[:, 0] - losses[:, 1]).abs().max().item()
    fall = (losses[0] - losses[-1]).min().item()
    print(f"largest gap: {drift:.2%} of the first loss (limit {MAX_DRIFT:.0%})")
    print(f"smaller fall: {fall:.2%} of the first loss (at least {MIN_FALL:.0%})")
    # A NaN fails both.
    checks = {"drifted apart": drift <= MAX_DRIFT, "did not fall": fall >= MIN_FALL}
    for failure, passed in checks.items():
        if not passed:
            print(f"the losses {failure}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
