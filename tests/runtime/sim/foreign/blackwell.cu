#include <cuda_bf16.h>

#include "common.h"

// Each cluster counts a visit to its own first block's place, and then to those that it cancels.
KERNEL(steals_work) {
  __shared__ uint4 answer;
  __shared__ unsigned long barrier;
  unsigned rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  init_barrier(&barrier, 1);
  uint3 block = blockIdx;
  for (int turn = 0, valid = 1; valid != 0 || (mode == 1 && turn < 99); ++turn) {
    if (rank == 0 && valid != 0)
      atomicAdd(out + (block.z * gridDim.y + block.y) * gridDim.x + block.x, turn == 0 ? 1 : 0x101);
    fence_proxy();
    expect_bytes(&barrier, 16);
    sync_cluster();
    if (rank == 0) {
      asm volatile(
          "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes."
          "multicast::cluster::all.b128 [%0], [%1];" ::"r"(address_of(&answer)),
          "r"(address_of(&barrier))
          : "memory");
    }
    wait_for(&barrier, turn % 2);
    asm volatile(
        "{.reg .b128 r; .reg .pred p; ld.shared.b128 r, [%4]; "
        "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, r; selp.u32 %3, 1, 0, p; "
        "@p clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {%0, %1, %2, _}, r;}"
        : "+r"(block.x), "+r"(block.y), "+r"(block.z), "=r"(valid)
        : "r"(address_of(&answer))
        : "memory");
  }
  sync_cluster();
}

// Rows of 16 bf16 with no swizzle, in blocks of 8 x 8.
struct alignas(128) Operand {
  __nv_bfloat16 values[16][2][8][8];

  __device__ void set(int row, int k, int value) {
    values[row / 8][k / 8][row % 8][k % 8] = static_cast<float>(value);
  }
  __device__ unsigned long descriptor() const {
    return (address_of(this) >> 4 & 0x3fff) | 8UL << 16 | 16UL << 32 | 1UL << 46;
  }
};

// A pair of 128 threads each multiplies A[i][k] = (i + k) % 5 by B[j][k] = (j * k) % 7, with N of
// 32, and writes each block's tensor memory as [128][32]. M is 256, or in mode 1, 128. In mode 2, A
// is copied to tensor memory first, and the sums are read by halves. Mode 3 does not wait for the
// peer.
KERNEL(pair) {
  __shared__ Operand a, b;
  __shared__ unsigned long barrier;
  __shared__ unsigned columns;
  const int t = threadIdx.x;
  const int rows = mode == 1 ? 64 : 128;
  if (t < 32)
    asm volatile("tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], 64;" ::"r"(
                     address_of(&columns))
                 : "memory");
  if (t == 0) init_barrier(&barrier, 1);
  sync_cluster();
  for (int k = 0; k < 16; ++k) {
    a.set(t, k, (blockIdx.x * rows + t + k) % 5);
    b.set(t, k, (blockIdx.x * 16 + t) * k % 7);
  }
  fence_proxy();
  if (mode != 3) sync_cluster();
  __syncthreads();
  const unsigned d = columns;
  if (blockIdx.x == 0 && t == 0) {
    const unsigned what = 1U << 4 | 1U << 7 | 1U << 10 | 32 / 8 << 17 | 2 * rows / 16 << 24;
    if (mode == 2) {
      asm volatile("tcgen05.cp.cta_group::2.128x256b [%0], %1;" ::"r"(d + 32), "l"(a.descriptor()));
      asm volatile("tcgen05.mma.cta_group::2.kind::f16 [%0], [%1], %2, %3, 0;" ::"r"(d),
                   "r"(d + 32), "l"(b.descriptor()), "r"(what));
    } else {
      asm volatile("tcgen05.mma.cta_group::2.kind::f16 [%0], %1, %2, %3, 0;" ::"r"(d),
                   "l"(a.descriptor()), "l"(b.descriptor()), "r"(what));
    }
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 "
        "[%0], %1;" ::"r"(address_of(&barrier)),
        "h"(static_cast<unsigned short>(3))
        : "memory");
  }
  wait_for(&barrier, 0);
  if (mode != 4) asm volatile("tcgen05.fence::after_thread_sync;");
  unsigned* own = out + blockIdx.x * 128 * 32;
  for (int i = 0; i < rows / 4; ++i) {
    const int lane = t / 32 * 32 + (mode == 2 ? i / 16 * 16 : 0);
    unsigned word = 0;
    if (mode == 2) {
      asm volatile(
          "tcgen05.ld.sync.aligned.16x32bx2.x1.b32 {%0}, [%1], 16; tcgen05.wait::ld.sync.aligned;"
          : "=r"(word)
          : "r"(d + (lane << 16) + i % 16));
      own[(lane + t % 16) * 32 + t % 32 / 16 * 16 + i % 16] = __uint_as_float(word);
    } else {
      asm volatile(
          "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1]; tcgen05.wait::ld.sync.aligned;"
          : "=r"(word)
          : "r"(d + (lane << 16) + i));
      own[t * 32 + i] = __uint_as_float(word);
    }
  }
  asm volatile("tcgen05.fence::before_thread_sync;");
  sync_cluster();
  if (t < 32) asm volatile("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, 64;" ::"r"(d));
}

// Sums 32 products of 1, with scales of 2^mode from byte `mode` of their columns. As in CUTLASS,
// that id is in the top bits of the scales' address too.
KERNEL(scale_ids) {
  __shared__ Operand ones;
  __shared__ unsigned long barrier;
  __shared__ unsigned columns;
  const unsigned t = threadIdx.x;
  if (t < 32)
    asm volatile("tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], 32;" ::"r"(
                     address_of(&columns))
                 : "memory");
  if (t == 0) init_barrier(&barrier, 1);
  for (int i = 0; i < 8; ++i) reinterpret_cast<unsigned*>(&ones)[8 * t + i] = 0x38383838;
  fence_proxy();
  __syncthreads();
  const unsigned own = columns + (t / 32 * 32 << 16);
  asm volatile(
      "tcgen05.st.sync.aligned.32x32b.x4.b32 [%0], {%1, %1, %1, %1}; tcgen05.wait::st.sync.aligned;"
      "tcgen05.fence::before_thread_sync;" ::"r"(own + 16),
      "r"(0x8281807f)
      : "memory");
  sync_cluster();
  if (blockIdx.x == 0 && t == 0) {
    const unsigned id = mode;
    const unsigned what = id << 4 | 16 / 8 << 17 | 1U << 23 | 256 / 16 << 24 | id << 29;
    asm volatile(
        "tcgen05.fence::after_thread_sync;"
        "tcgen05.mma.cta_group::2.kind::mxf8f6f4.block_scale.scale_vec::1X [%0], %1, %1, %2, [%3], "
        "[%3], 0;"
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 "
        "[%4], %5;" ::"r"(columns),
        "l"(ones.descriptor()), "r"(what), "r"(columns + 16 + (id << 30)),
        "r"(address_of(&barrier)), "h"(static_cast<unsigned short>(3))
        : "memory");
  }
  wait_for(&barrier, 0);
  unsigned word = 0;
  asm volatile(
      "tcgen05.fence::after_thread_sync; tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];"
      "tcgen05.wait::ld.sync.aligned; tcgen05.fence::before_thread_sync;"
      : "=r"(word)
      : "r"(own));
  out[blockIdx.x * 128 + t] = __uint_as_float(word);
  sync_cluster();
  if (t < 32) asm volatile("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, 32;" ::"r"(columns));
}

struct alignas(64) Map {
  unsigned words[32];
};

// Loads 64 packed nibbles of 2 rows from nibble 32 on. In mode 1 it first makes a copy of the map
// in global memory, which starts a row later.
extern "C" __global__ void nibbles(unsigned* out, int mode, const __grid_constant__ Map map,
                                   const char* second_row) {
  __shared__ __align__(128) unsigned tile[32];
  __shared__ __align__(128) Map changed;
  __shared__ unsigned long barrier;
  const void* used = &map;
  if (mode == 1) {
    used = out + 64;
    changed.words[threadIdx.x] = map.words[threadIdx.x];
    __syncwarp();
    if (threadIdx.x == 0)
      asm volatile("tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;" ::"r"(
                       address_of(&changed)),
                   "l"(second_row)
                   : "memory");
    __syncwarp();
    asm volatile(
        "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned "
        "[%0], [%1], 128;" ::"l"(used),
        "r"(address_of(&changed))
        : "memory");
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(used) : "memory");
  }
  if (threadIdx.x != 0) return;
  init_barrier(&barrier, 1);
  expect_bytes(&barrier, 64);
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {32, "
      "0}], [%2];" ::"r"(address_of(tile)),
      "l"(used), "r"(address_of(&barrier))
      : "memory");
  wait_for(&barrier, 0);
  for (int i = 0; i < 16; ++i) out[i] = tile[i];
}
