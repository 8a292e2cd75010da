"""Times DeepGEMM's block-scaled FP8 products beside tilepipe's, on a Hopper GPU.

The shapes are those of the suites fp8, middle, decode and grouped. Give the CSV to
`tilepipe bench --from`, after a run's.
"""

import importlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import race
import torch
from torch import Tensor

import tilepipe

BLOCK = 128
SPREAD = 64  # The values fill e4m3's range, as quantised ones do.
ROTATION_BYTES = 1 << 30
MAX_COPIES = 64
MOST_DECODE_ROWS = 128


@dataclass(frozen=True)
class Shape:
    suite: str
    m: int  # For each expert, if there are any.
    n: int
    k: int
    experts: int = 0

    @property
    def groups(self) -> int:
        return max(self.experts, 1)

    def __str__(self) -> str:
        return "x".join(str(size) for size in (self.experts, self.m, self.n, self.k) if size)


SHAPES = [
    Shape("fp8", 4096, 7168, 16384),
    Shape("fp8", 4096, 4096, 7168),
    Shape("fp8", 4096, 24576, 1536),
    Shape("fp8", 4096, 2112, 7168),
    Shape("fp8", 4096, 32768, 512),
    Shape("middle", 512, 4096, 4096),
    Shape("middle", 1024, 7168, 2048),
    Shape("grouped", 4096, 4096, 7168, 8),
    Shape("grouped", 4096, 7168, 2048, 8),
    Shape("grouped", 128, 4096, 7168, 32),
    Shape("grouped", 16, 7168, 2048, 32),
    *(
        Shape("decode", m, n, k)
        for n, k in ((7168, 16384), (4096, 7168), (4096, 4096))
        for m in (1, 16, 64, 128)
    ),
]


def column_major(scales: Tensor) -> Tensor:
    """With columns a multiple of 16 bytes apart. DeepGEMM would copy any others in each call."""
    *leading, rows, cols = scales.shape
    stored = scales.new_zeros(*leading, cols, math.ceil(rows / 4) * 4)
    return stored.mT[..., :rows, :].copy_(scales)


class Operands:
    """One copy of a product's inputs. A has all the experts' rows, one after another."""

    def __init__(self, s: Shape, device: torch.device) -> None:
        def values(*shape: int) -> Tensor:
            wide = torch.randn(shape, dtype=torch.bfloat16, device=device)
            return wide.mul_(SPREAD).clamp_(-448, 448).to(torch.float8_e4m3fn)

        def scales(*shape: int) -> Tensor:
            return torch.empty(shape, device=device).uniform_(0.5 / SPREAD, 1 / SPREAD)

        experts = [s.experts] if s.experts else []
        self.a = values(s.groups * s.m, s.k)
        self.b = values(*experts, s.n, s.k)
        self.a_scales = column_major(scales(s.groups * s.m, s.k // BLOCK))
        self.b_scales = scales(*experts, math.ceil(s.n / BLOCK), s.k // BLOCK)
        self.a_scales_by_expert = column_major(self.a_scales.reshape(s.groups, s.m, -1))


def product_of(s: Shape, x: Operands) -> Tensor:
    """In float64, an expert at a time."""
    parts = []
    for a, a_scales, b, b_scales in zip(
        x.a.view(s.groups, s.m, s.k),
        x.a_scales_by_expert,
        x.b.view(s.groups, s.n, s.k),
        x.b_scales.view(s.groups, -1, s.k // BLOCK),
        strict=True,
    ):
        left = a.double() * a_scales.repeat_interleave(BLOCK, 1)
        right = b.double() * b_scales.repeat_interleave(BLOCK, 0)[: s.n].repeat_interleave(BLOCK, 1)
        parts.append(left @ right.T)
    return torch.cat(parts)


def rows_of(deep_gemm: Any, s: Shape, device: torch.device) -> Iterator[race.Row]:
    rows = s.groups * s.m
    moved = s.groups * s.n * s.k + rows * (s.k + 2 * s.n)
    count = min(ROTATION_BYTES // moved + 1, MAX_COPIES) if device.type == "cuda" else 1
    copies = [Operands(s, device) for _ in range(count)]
    counts = torch.full((s.groups,), s.m, dtype=torch.int32, device=device)
    owners = torch.arange(s.groups, dtype=torch.int32, device=device).repeat_interleave(s.m)
    groups = tilepipe.Groups(counts, alignment=math.gcd(s.m, BLOCK), zero_padding=False)
    expected = product_of(s, copies[0])

    def check(d: Tensor) -> None:
        slack = expected.abs() / 128 + 0.005 * math.sqrt(s.k)
        if wrong := d.numel() - int(((d - expected).abs() <= slack).sum()):
            raise ArithmeticError(f"the result is wrong in {wrong} elements")

    def ours(constant_weights: bool, copy: int) -> Tensor:
        x = copies[copy]
        return tilepipe.gemm(
            tilepipe.Quantized("fp8-1x128", x.a, x.a_scales),
            tilepipe.Quantized("fp8-128x128", x.b, x.b_scales),
            groups=groups if s.experts else None,
            constant_weights=constant_weights,
        )

    def theirs(dependent_launch: bool | None, copy: int) -> Tensor:
        x = copies[copy]
        d = torch.empty(rows, s.n, dtype=torch.bfloat16, device=device)
        b = (x.b, x.b_scales)
        if dependent_launch is not None:
            deep_gemm.set_pdl(dependent_launch)
        if not s.experts:
            deep_gemm.fp8_gemm_nt((x.a, x.a_scales), b, d)
        elif s.m % BLOCK == 0:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous((x.a, x.a_scales), b, d, owners)
        else:
            a = (x.a.view(s.experts, s.m, s.k), x.a_scales_by_expert)
            deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d.view(s.experts, s.m, s.n), counts, s.m)
        return d

    variants = {"": False}
    if s.m <= MOST_DECODE_ROWS and not s.experts:
        variants["constant weights"] = True
    # Its dependent launch is off by default, and older releases have none. It gets its faster way.
    ways: list[bool | None] = [False, True] if hasattr(deep_gemm, "set_pdl") else [None]
    contenders = [race.Contender(partial(ours, constant)) for constant in variants.values()]
    contenders += [race.Contender(partial(theirs, way)) for way in ways]
    seconds, rounds = (0.005, 11) if s.m <= MOST_DECODE_ROWS else (0.02, 15)
    times = race.race(contenders, count, check, device, seconds=seconds, rounds=rounds)
    peer = min(times[len(variants) :], key=lambda time: time.us or math.inf)
    op = "grouped fp8 block-scaled" if s.experts else "fp8 block-scaled"
    for variant, time in zip(variants, times, strict=False):
        yield race.Row(s.suite, op, str(s), variant, time, "DeepGEMM", peer)


def rows(device: torch.device) -> Iterator[race.Row]:
    if race.cuda.get_device_capability(device) != (9, 0):
        race.skip("these products' scales are not powers of two, so they are for Hopper")
    try:
        deep_gemm = importlib.import_module("deep_gemm")
    except ImportError as error:
        race.skip(f"DeepGEMM cannot be imported: {error}")
    return (row for shape in SHAPES for row in rows_of(deep_gemm, shape, device))


if __name__ == "__main__":
    race.main(__doc__, rows)
