"""GPT-2 with its linear layers in FP8: prints its perplexity on a text beside the original's.

    python examples/gpt2.py [--device gpu|sim] [--model NAME_OR_FOLDER] [--text FILE] [--head]

It needs `transformers`. It fails if the two models' predictions are too far apart.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

import tilepipe

TEXT = (
    "The ferry left the harbour a little after six, while the town was still asleep. Most of the "
    "passengers went below to find coffee, but an old man stayed on deck with his dog and watched "
    "the lights fade behind them. He had made the same trip every week for forty years, and he "
    "said that the sea had never looked the same twice."
)
# In nats for each token. Rounding to FP8 costs a few hundredths, and a wrong layer several nats.
MAX_DIVERGENCE = 0.1


def swap_layers(model: GPT2LMHeadModel, head: bool) -> int:
    """The head shares the embedding's weights, so `quantize_model` leaves it alone."""
    tilepipe.quantize_model(model, "fp8-block")
    if head:
        model.lm_head = tilepipe.Linear.from_linear(model.lm_head, "fp8-block")
    return sum(isinstance(layer, tilepipe.Linear) for layer in model.modules())


@torch.no_grad()
def predict(model: GPT2LMHeadModel, tokens: torch.Tensor) -> torch.Tensor:
    """The log-probabilities of each token after the first."""
    logits: torch.Tensor = model(tokens[None]).logits
    return logits[0, :-1].log_softmax(-1)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = "gpu" if torch.cuda.is_available() else "sim"
    parser.add_argument("--device", choices=["gpu", "sim", "ptx"], default=default)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--text", type=Path, help="a file, of which as much is read as fits")
    parser.add_argument("--head", action="store_true", help="swap the output layer too")
    flags = parser.parse_args(arguments)

    on_gpu = flags.device == "gpu"
    if not on_gpu:
        tilepipe.use_simulator("ptx:sm90" if flags.device == "ptx" else "sim:sm90", checks=False)
    print(f"device: {tilepipe.device_name(0 if on_gpu else None)}")
    model = GPT2LMHeadModel.from_pretrained(flags.model).to("cuda" if on_gpu else "cpu").eval()
    text = flags.text.read_text() if flags.text else TEXT
    ids = AutoTokenizer.from_pretrained(flags.model)(text).input_ids[: model.config.n_positions]
    if len(ids) < 2:
        parser.error(f"the text has {len(ids)} tokens; it needs at least 2")
    tokens = torch.tensor(ids, device=model.device)

    original = predict(model, tokens)
    print(f"{flags.model}: {swap_layers(model, flags.head)} layers swapped, {len(ids)} tokens")
    fp8 = predict(model, tokens)

    for name, predicted in (("original", original), ("FP8", fp8)):
        perplexity = torch.nn.functional.nll_loss(predicted, tokens[1:]).exp()
        print(f"perplexity, {name}: {perplexity:.3f}")
    divergence = (original.exp() * (original - fp8)).sum(-1).mean().item()
    print(f"divergence: {divergence:.4f} nats for each token (limit {MAX_DIVERGENCE})")
    return 0 if divergence <= MAX_DIVERGENCE else 1


if __name__ == "__main__":
    sys.exit(main())
