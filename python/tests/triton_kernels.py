"""Triton kernels for the tests. Each product is c[M, N] = a[M, K] @ b[N, K].T."""

import triton
import triton.language as tl


@triton.jit
def strided_product(
    a, b, c, m, n, k, a_row, a_col, b_row, b_col, c_row,
    TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr, PRECISION: tl.constexpr = None,
):  # fmt: skip
    rows = tl.program_id(0) * TM + tl.arange(0, TM)[:, None]
    cols = tl.program_id(1) * TN + tl.arange(0, TN)[None, :]
    total = tl.zeros((TM, TN), c.dtype.element_ty)
    for first in range(0, k, TK):
        along = first + tl.arange(0, TK)
        x = tl.load(
            a + rows * a_row + along[None, :] * a_col, (rows < m) & (along[None, :] < k), 0.0
        )
        y = tl.load(
            b + cols * b_row + along[:, None] * b_col, (cols < n) & (along[:, None] < k), 0.0
        )
        total = tl.dot(x, y, total, input_precision=PRECISION, out_dtype=total.dtype)
    tl.store(c + rows * c_row + cols, total, (rows < m) & (cols < n))


@triton.jit
def described_product(a, b, c, k, SPECIALIZE: tl.constexpr):
    row = tl.program_id(0) * c.block_shape[0]
    col = tl.program_id(1) * c.block_shape[1]
    total = tl.zeros(c.block_shape, tl.float32)
    for step in tl.range(tl.cdiv(k, a.block_shape[1]), warp_specialize=SPECIALIZE):
        first = step * a.block_shape[1]
        total = tl.dot(a.load([row, first]), b.load([col, first]).T, total)
    c.store([row, col], total)


@triton.jit
def self_described_product(
    a, b, c, m, n, k, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr, SPECIALIZE: tl.constexpr
):
    described_product(
        tl.make_tensor_descriptor(a, [m, k], [k, 1], [TM, TK]),
        tl.make_tensor_descriptor(b, [n, k], [k, 1], [TN, TK]),
        tl.make_tensor_descriptor(c, [m, n], [n, 1], [TM, TN]),
        k,
        SPECIALIZE,
    )


@triton.jit
def _window(matrix, width, row, col, ROWS: tl.constexpr, COLS: tl.constexpr):
    return matrix + (row + tl.arange(0, ROWS))[:, None] * width + col + tl.arange(0, COLS)[None, :]


@triton.jit
def scaled_product(
    a, a_scales, b, b_scales, c, n, k,
    A: tl.constexpr, B: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Of whole tiles. Each GROUP elements along K share a scale."""
    A_PACK: tl.constexpr = 2 if A == "e2m1" else 1
    B_PACK: tl.constexpr = 2 if B == "e2m1" else 1
    row, col = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, k, TILE):
        x = tl.load(_window(a, k // A_PACK, row, first // A_PACK, TILE, TILE // A_PACK))
        y = tl.load(_window(b, k // B_PACK, col, first // B_PACK, TILE, TILE // B_PACK))
        x_scales = tl.load(_window(a_scales, k // GROUP, row, first // GROUP, TILE, TILE // GROUP))
        y_scales = tl.load(_window(b_scales, k // GROUP, col, first // GROUP, TILE, TILE // GROUP))
        total = tl.dot_scaled(x, x_scales, A, y.T, y_scales, B, total)
    tl.store(_window(c, n, row, col, TILE, TILE), total)


@triton.jit
def causal_attention(q, k, v, out, length, scale, DEPTH: tl.constexpr, TILE: tl.constexpr):
    """Of [heads, length, DEPTH], with `length` in whole tiles."""
    head = tl.program_id(1) * length
    own = tl.program_id(0) * TILE
    queries = tl.load(_window(q, DEPTH, head + own, 0, TILE, DEPTH))
    peak = tl.full((TILE, 1), -1e30, tl.float32)
    mass = tl.zeros((TILE, 1), tl.float32)
    mixed = tl.zeros((TILE, DEPTH), tl.float32)
    for first in range(0, own + TILE, TILE):
        keys = tl.load(_window(k, DEPTH, head + first, 0, TILE, DEPTH))
        visible = first + tl.arange(0, TILE)[None, :] <= own + tl.arange(0, TILE)[:, None]
        logits = tl.where(visible, tl.dot(queries, keys.T) * scale, -1e30)
        higher = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        weights, fade = tl.exp(logits - higher), tl.exp(peak - higher)
        values = tl.load(_window(v, DEPTH, head + first, 0, TILE, DEPTH))
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade)
        mass, peak = mass * fade + tl.sum(weights, 1, keep_dims=True), higher
    tl.store(_window(out, DEPTH, head + own, 0, TILE, DEPTH), mixed / mass)


@triton.jit
def softmax(x, y, width, x_row, y_row, TILE: tl.constexpr):
    cols = tl.arange(0, TILE)
    logits = tl.load(x + tl.program_id(0) * x_row + cols, cols < width, -float("inf"))
    weights = tl.exp(logits - tl.max(logits))
    tl.store(y + tl.program_id(0) * y_row + cols, weights / tl.sum(weights), cols < width)


@triton.jit
def tally(x, bins, sums, counts, largest, TILE: tl.constexpr):
    items = tl.program_id(0) * TILE + tl.arange(0, TILE)
    values, slots = tl.load(x + items), tl.load(bins + items)
    tl.atomic_add(sums + slots, values)
    tl.atomic_add(counts + slots, 1, sem="relaxed")
    tl.atomic_max(largest, tl.max(values))


@triton.jit
def locked_sum(x, total, lock, TILE: tl.constexpr, LOCKS: tl.constexpr):
    cols = tl.arange(0, TILE)
    own = tl.load(x + tl.program_id(0) * TILE + cols)
    if LOCKS:
        while tl.atomic_cas(lock, 0, 1) != 0:
            pass
    so_far = tl.load(total + cols)
    tl.store(total + cols, so_far + own)
    if LOCKS:
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)


@triton.jit
def axpy(x, y, out, count, step, alpha, TILE: tl.constexpr = 128):
    """out = alpha * x[::step] + y, where y may be None."""
    items = tl.program_id(0) * TILE + tl.arange(0, TILE)
    result = alpha * tl.load(x + items * step, items < count)
    if y is not None:
        result += tl.load(y + items, items < count)
    tl.store(out + items, result, items < count)


@triton.jit
def double(x, out, count):
    axpy(x, None, out, count, 1, 2.0)


@triton.jit
def record(out, flag, small: tl.int8, large, half: tl.float16, brain: tl.bfloat16, pair):
    tl.store(out, flag.to(tl.float64))
    tl.store(out + 1, small)
    tl.store(out + 2, large)
    tl.store(out + 3, half)
    tl.store(out + 4, brain)
    tl.store(out + 5, tl.load(pair[0]) * pair[1] + pair[2])


@triton.jit
def elementwise(x, out, FUNCTION: tl.constexpr, TILE: tl.constexpr):
    items = tl.arange(0, TILE)
    tl.store(out + items, FUNCTION(tl.load(x + items)))


@triton.jit
def move_rows(source, target, taken, placed):
    """target[placed] = source[taken], for 32 rows."""
    rows = tl.arange(0, 32)
    target.scatter(source.gather(tl.load(taken + rows), 0), tl.load(placed + rows), 0)


@triton.jit
def add_ones(target):
    target.atomic_add([0], tl.full(target.block_shape, 1, target.dtype))


@triton.jit
def described_scaled_product(a, a_scales, b, b_scales, c):
    """Of one tile, FP8 by FP4, with 256 along K."""
    x_scales = tl.load(_window(a_scales, 8, 0, 0, 128, 8))
    y_scales = tl.load(_window(b_scales, 8, 0, 0, 128, 8))
    total = tl.dot_scaled(a.load([0, 0]), x_scales, "e4m3", b.load([0, 0]).T, y_scales, "e2m1")
    tl.store(_window(c, 128, 0, 0, 128, 128), total)


@triton.jit
def checked_sum(x):
    total = tl.sum(x)
    tl.device_assert(total > 0, "the sum is positive")
    return x / total
