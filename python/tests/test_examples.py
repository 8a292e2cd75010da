import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"
DEVICES = [
    "sim",
    pytest.param("ptx", marks=pytest.mark.ptx),
    pytest.param("gpu", marks=pytest.mark.gpu),
]


@pytest.fixture
def gpt2(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("gpt2")


@pytest.fixture
def small_model(tmp_path):
    """One block of random weights, large enough that its layers decide what it predicts."""
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 384, "n_positions": 16, "n_embd": 128, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, initializer_range=0.1, bos_token_id=1, eos_token_id=1)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    ByT5Tokenizer().save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("where", DEVICES)
def test_a_small_gpt2(gpt2, small_model, where, capsys, monkeypatch):
    arguments = ["--device", where, "--model", small_model]
    assert gpt2.main(arguments) == 0
    output = capsys.readouterr().out
    assert "4 layers swapped, 16 tokens" in output
    original, fp8 = map(float, re.findall(r"perplexity, \w+: (.*)", output))
    assert fp8 != original
    assert fp8 == pytest.approx(original, rel=0.05)

    # Its check must notice layers that are wrong.
    forward = gpt2.tilepipe.Fp8Linear.forward
    monkeypatch.setattr(gpt2.tilepipe.Fp8Linear, "forward", lambda *given: -forward(*given))
    assert gpt2.main(arguments) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("where", DEVICES)
def test_the_real_gpt2(gpt2, where):
    assert gpt2.main(["--device", where]) == 0


@pytest.mark.parametrize("where", DEVICES)
def test_the_tensor_parallel_mlp(where):
    command = [sys.executable, EXAMPLES / "tensor_parallel_mlp.py", "--device", where]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    if where != "gpu":
        assert f"ran 2 processes over gloo, each on its own {where}:sm90" in output
    else:
        assert f"ran {torch.cuda.device_count()} processes over nccl" in output
