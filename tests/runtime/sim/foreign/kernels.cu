#include <cooperative_groups.h>

#include "common.h"

// For 48 threads, so that the second warp has only 16 lanes.
KERNEL(parts_of_warps) {
  const unsigned lane = threadIdx.x % 32;
  const unsigned half = lane < 16 ? 0xffffU : 0xffff0000U;
  unsigned* own = out + 8 * threadIdx.x;
  own[0] = __shfl_xor_sync(half, threadIdx.x, mode == 1 ? 16 : 1);
  own[1] = __ballot_sync(~0U, lane % 3 == 0);
  own[2] = lane < 16 ? __reduce_add_sync(half, lane) : __reduce_max_sync(half, lane);
  own[3] = __match_any_sync(half, lane / 4);
  own[4] = __syncthreads_count(threadIdx.x % 5 == 0);
  own[5] = __syncthreads_and(threadIdx.x != 40) + 2 * __syncthreads_or(threadIdx.x == 40);
  own[6] = __uni_sync(half, lane < 20) ? 1 : 0;
  asm("mov.u32 %0, %%lanemask_lt;" : "=r"(own[7]));
  if (mode == 2) __syncwarp(0xffff);  // outsider
}

// Block 0 hands a word to block 1. Modes 1 to 3 each have a fence too few or too narrow.
KERNEL(message) {
  volatile unsigned* flag = out + 1;
  if (blockIdx.x == 0) {
    out[0] = 42;  // sends
    if (mode == 2) __threadfence_block();
    if (mode != 1 && mode != 2) __threadfence();
    *flag = 1;
    return;
  }
  while (*flag == 0) {
  }
  if (mode != 3) __threadfence();
  out[2] = out[0];  // receives
}

// A lock in shared memory, and counters of each scope.
KERNEL(counters) {
  __shared__ unsigned lock;
  __shared__ unsigned total;
  if (threadIdx.x == 0) lock = total = 0;
  __syncthreads();
  if (threadIdx.x % 32 == 0) {
    while (atomicCAS_block(&lock, 0, 1) != 0) {
    }
    __threadfence_block();
    total += threadIdx.x;
    __threadfence_block();
    atomicExch_block(&lock, 0);
  }
  __syncthreads();
  atomicAdd_block(out + (mode == 1 ? 0 : blockIdx.x), total);  // narrow
  atomicAdd(reinterpret_cast<float4*>(out + 4), make_float4(1, 2, 3, 4));
  atomicMax_system(out + 8, blockIdx.x * 1000 + threadIdx.x);
}

// Thread t copies t % 17 of 16 bytes. The barrier counts the copies, and its bytes are then reused.
KERNEL(short_copies) {
  __shared__ uint4 tile[32];
  __shared__ unsigned long barrier;
  const unsigned at = address_of(&barrier);
  reinterpret_cast<uint4*>(out)[32 + threadIdx.x] = make_uint4(~0U, ~0U, ~0U, ~0U);
  if (threadIdx.x == 0) init_barrier(&barrier, 64);
  __syncthreads();
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address_of(tile + threadIdx.x)),
      "l"(out + 128 + 4 * threadIdx.x), "r"(threadIdx.x % 17)
      : "memory");
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(at) : "memory");
  asm volatile(
      "{.reg .b64 token; .reg .pred done; mbarrier.arrive.shared.b64 token, [%0]; again: "
      "mbarrier.test_wait.shared.b64 done, [%0], token; @!done bra again;}" ::"r"(at)
      : "memory");
  reinterpret_cast<uint4*>(out)[threadIdx.x] = tile[31 - threadIdx.x];
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (mode != 1) asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(at) : "memory");
  *static_cast<volatile unsigned long*>(&barrier) = 0;  // reuses
  if (mode == 2) wait_for(&barrier, 0);                 // stale
}

__device__ __noinline__ unsigned paths(const unsigned* steps, unsigned left) {
  unsigned own[2] = {steps[1], steps[0]};
  return left < 2 ? 1 : paths(own, left - own[left % 2]) + paths(own, left - own[1 - left % 2]);
}

KERNEL(recursion) {
  const unsigned steps[2] = {1 + out[0], 2};
  out[1] = paths(steps, mode);
}

KERNEL(endless) {
  for (unsigned i = 1; i != 0; i += 2 + 2 * mode) asm volatile("");  // loops
  out[0] = 1;
}

KERNEL(wild) { out[static_cast<long>(mode) << 20] = 1; }

// Two errors and a warning, in each block.
KERNEL(three_findings) {
  __shared__ unsigned words[2];
  words[0] = 7 + mode;  // same
  __syncthreads();
  words[1] = threadIdx.x;  // differs
  __syncthreads();
  out[0] = words[0] + words[1] + blockIdx.x * 64 + threadIdx.x;  // global
}

// Every thread fetches a word to one place: the same word, or in mode 1 its own.
KERNEL(shared_fetch) {
  __shared__ unsigned word;
  out[threadIdx.x] = threadIdx.x + 1;
  __syncthreads();
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 4; cp.async.wait_all;" ::"r"(address_of(&word)),
      "l"(out + mode * threadIdx.x)
      : "memory");
}

// The threads fill a tile, and TMA stores it. Mode 0 fences on the reader's side, as PTX allows.
KERNEL(stores_in_bulk) {
  __shared__ __align__(128) unsigned tile[64];
  tile[threadIdx.x] = threadIdx.x;  // fills
  __syncthreads();
  if (threadIdx.x >= (mode == 3 ? 2 : 1)) return;
  if (mode != 1) fence_proxy();
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;" ::"l"(out),
               "r"(address_of(tile))
               : "memory");
  asm volatile("cp.async.bulk.commit_group;");
  if (mode != 2) asm volatile("cp.async.bulk.wait_group.read 0;");
}

// Block 0 reads block 1's memory, and both end with a relaxed barrier, or in mode 1 with none.
KERNEL(relaxed_end) {
  __shared__ unsigned word;
  word = 5 + blockIdx.x;
  sync_cluster();
  if (blockIdx.x == 0)
    out[0] = *static_cast<unsigned*>(__cluster_map_shared_rank(&word, 1));  // visits
  if (mode == 2) asm volatile("fence.acq_rel.cluster;" ::: "memory");
  if (mode != 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Block 1 arrives on a barrier of block 0. Mode 1 leaves out the fence, and mode 2 the sync too.
KERNEL(remote_arrival) {
  __shared__ unsigned long long barrier;
  const unsigned at = address_of(&barrier);
  if (blockIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(at) : "memory");
  if (mode == 0) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if (mode != 2) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  if (blockIdx.x == 1) {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, 0;\n"
        "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [there]; }" ::"r"(at)
        : "memory");
  }
  sync_cluster();
}

// A ring of one stage, in two laps. One thread loads it, and thread 0 releases it for all readers.
struct OneStage {
  __align__(128) unsigned tile[512];
  unsigned long full, empty;

  __device__ void start() {
    if (threadIdx.x == 0) {
      init_barrier(&full, 1);
      init_barrier(&empty, 1);
    }
    __syncthreads();
  }
  __device__ bool has_landed(int lap) {
    unsigned passed = 0;
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
        : "=r"(passed)
        : "r"(address_of(&full)), "r"(lap)
        : "memory");
    return passed != 0;
  }
  __device__ void load(const unsigned* from, int lap) {
    wait_for(&empty, lap ^ 1);
    expect_bytes(&full, sizeof tile);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 2048, "
        "[%2];" ::"r"(address_of(tile)),
        "l"(from), "r"(address_of(&full))
        : "memory");
  }
  __device__ void release() {
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address_of(&empty)) : "memory");
  }
};

// A warp reads the stage. Mode 1 leaves out its sync, and mode 2 also releases before it reads.
KERNEL(lane_releases) {
  __shared__ OneStage stage;
  stage.start();
  for (int lap = 0; lap < 2; ++lap) {
    if (threadIdx.x == 128) stage.load(out + 512, lap);
    if (threadIdx.x >= 32) continue;
    wait_for(&stage.full, lap);
    __syncwarp();
    if (mode == 2) stage.release();
    out[threadIdx.x] += stage.tile[threadIdx.x];
    fence_proxy();
    if (mode == 0) __syncwarp();
    if (mode != 2) stage.release();
  }
}

// A warpgroup waits for the stage. Only its wgmma, which mode 1 leaves out, tells thread 0 so.
KERNEL(thread_releases) {
  __shared__ OneStage stage;
  stage.start();
  for (int lap = 0; lap < 2; ++lap) {
    if (threadIdx.x == 128) stage.load(out + 512, lap);
    if (threadIdx.x >= 128) continue;
    wait_for(&stage.full, lap);
    if (mode == 0) {
      const unsigned long long tile = address_of(stage.tile) / 16 | 8ULL << 16 | 16ULL << 32;
      asm volatile(
          "{ .reg .f32 d<4>; wgmma.fence.sync.aligned;\n"
          "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {d0, d1, d2, d3}, %0, %0, 0, 1, 1, 0, "
          "0;\n"
          "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }" ::"l"(tile)
          : "memory");
    }
    stage.release();
  }
}

// Counts the tries that fail, long after the copy's start.
KERNEL(tries_once) {
  __shared__ OneStage stage;
  stage.start();
  for (int lap = 0; lap < 2; ++lap) {
    stage.load(out + 512, lap);
    for (int i = 0; i < 200; ++i) __nanosleep(100);
    out[0] += stage.has_landed(lap) ? 0 : 1;
    wait_for(&stage.full, lap);
    out[1] += stage.has_landed(lap) ? 0 : 1;
    stage.release();
  }
}

// Each block reads what the next one wrote. Mode 1 leaves out the sync.
KERNEL(grid_sync) {
  if (threadIdx.x == 5) out[blockIdx.x] = 10 + blockIdx.x;
  if (mode == 0) cooperative_groups::this_grid().sync();
  if (threadIdx.x == 40) out[100 + blockIdx.x] = out[(blockIdx.x + 1) % gridDim.x];
}
