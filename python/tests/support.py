"""Each kernel takes seconds to compile for the simulator, so the tests share these sizes."""

import os
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import tilepipe

M, N, K = 5, 136, 200
ROOT = Path(__file__).parents[2]


class CommandError(Exception):
    pass


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def relative_error(got, expected):
    assert got.shape == expected.shape
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def same_bits(a, b):
    as_bytes = [tensor.contiguous().view(torch.uint8) for tensor in (a, b)]
    return a.dtype == b.dtype and torch.equal(*as_bytes)


def round_to_fp8(x, block_rows):
    """The documented rule, block by block, in PyTorch's own arithmetic."""
    rounded = x.detach().double()
    for band in rounded.split(block_rows):
        for block in band.split(128, dim=1):
            scale = block.float().abs().max().clamp(min=1e-4) / 448
            block.copy_((block.float() / scale).to(torch.float8_e4m3fn).double() * scale)
    return rounded


def command(*arguments):
    """Runs `tilepipe`, which must succeed."""
    path = Path(os.environ.get("TILEPIPE_COMMAND", ROOT / "build/default/bin/tilepipe"))
    if not path.is_file():
        pytest.skip(f"there is no {path}; build it, or set TILEPIPE_COMMAND")
    done = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode != 0:
        raise CommandError(f"exit {done.returncode}: {done.stderr}")
    return done


def numbers(checkpoint, name):
    """What a quantised weight stands for. One that no format holds must come with its warning."""
    info = checkpoint.describe(name)
    widened = "is read as f32" in (info.warning or "")
    with pytest.warns(UserWarning, match="read as f32") if widened else nullcontext():
        weight = checkpoint.read(name)
    assert isinstance(weight, tilepipe.Quantized) != widened
    values = torch.as_tensor(weight if widened else tilepipe.dequantize(weight))
    assert values.shape == info.shape
    return values


def assert_within(got, expected, roundings=0):
    """Element by element, for a tool that rounds in its result's type that often on the way."""
    rtol = roundings * torch.finfo(expected.dtype).eps / 2
    assert expected.any()
    torch.testing.assert_close(got.double(), expected.double(), rtol=rtol, atol=0)


def weight_like(*shape, dtype=torch.bfloat16):
    """No two rows or stretches of columns share a scale, and none is centred on 0."""
    rows = 2 ** (4 * torch.rand(*shape[:-1], 1))
    columns = 2 ** torch.linspace(-3, 1, shape[-1])
    return ((torch.randn(shape) + 0.5) * rows * columns / 64).to(dtype)
