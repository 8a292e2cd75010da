"""Each kernel takes seconds to compile for the simulator, so the tests share these sizes."""

import torch

M, N, K = 5, 136, 200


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
