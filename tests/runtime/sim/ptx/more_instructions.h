// The instructions of runtime/isa that `EveryInstruction` leaves out, logged in the same way.
#pragma once

#include <tilepipe/runtime/isa/isa.h>
#include <tilepipe/runtime/isa/packed.h>
#include <tilepipe/runtime/isa/st_async.h>
#include <tilepipe/runtime/isa/wide_arithmetic.h>

#include "../hardware/lane.h"

namespace tilepipe::testing {

struct MoreParams {
  static constexpr int kLogWords = 128;
  static constexpr int kThreads = 2 * kWarpgroupThreads;

  GlobalPtr<u32> log;      // [kThreads][kLogWords]
  GlobalPtr<u64> scratch;  // [kThreads]
  bool approximates;       // A card's approximations are not the simulator's.
};

template <int Sm> struct MoreInstructions {
  using Params = MoreParams;
  static constexpr int kOperandBytes = 16384;
  struct Smem {
    alignas(1024) u8 operands[kOperandBytes];
    alignas(16) u32 received[kWarpgroupThreads][4];
    alignas(16) u32 copied[kWarpgroupThreads][8];
    u64 barrier;
    u64 landed;
    u32 columns;
  };
  static constexpr BlockShape kShape{.cluster = Sm == 90 ? 2 : 1};

  TILEPIPE_DEVICE static void arithmetic(Lane& lane, bool approximates) {
    const float x = lane.number();
    const float y = lane.number();
    lane.log(isa::sqrt_rn(isa::abs(x)));
    lane.log(isa::max_nan(x, isa::lane_index() == 0 ? bit_cast<float>(~0U) : y));
    lane.log(isa::prmt(bit_cast<u32>(x), bit_cast<u32>(y), lane.word() & 0x7777));
    lane.log(isa::mul_bf16x2(bit_cast<u32>(x), bit_cast<u32>(y)));
    lane.log(isa::mul_pair<f16>(bit_cast<u32>(x), bit_cast<u32>(y)));
    // Bytes as subnormals, raised and offset, for which the sum is exact.
    const u32 bytes = isa::mask_and_flip(bit_cast<u32>(x), 0x00ff00ff, 0x00800080);
    lane.log(isa::fma_pair<bf16>(bytes, 0x7f007f00, 0xc000c000));
    lane.log(isa::fma_pair<f16>(bytes, 0x78007800, 0xb400b400));
    lane.log(isa::both_halves(bit_cast<u32>(x), isa::lane_index() % 2));
    lane.log(isa::cvt<f16>(isa::cvt_e2m1x2(x, y)));
    lane.log(isa::cvt_ue8m0<true>(x));
    lane.log(isa::cvt_ue8m0<false>(y));
    if (!approximates) return;
    lane.log(isa::ex2_approx(x));
    lane.log(isa::rcp_approx(x));
    lane.log(isa::rsqrt_approx(y));
    lane.log(isa::tanh_approx(y));
  }

  template <class T> TILEPIPE_DEVICE static void atomics(Lane& lane, GlobalPtr<u64> own) {
    const auto value = [&] {
      return bit_cast<T>(static_cast<isa::detail::BitsOf<T>>(bit_cast<u64>(lane.words<2>())));
    };
    const GlobalPtr<T> at = own.as<T>();
    const T first = value();
    at.store(first);
    lane.log(isa::atom_cas(at, first, value()));
    lane.log(isa::atom<Combine::kAdd>(at, value()));
    lane.log(isa::atom<Combine::kMin>(at, value()));
    lane.log(isa::atom<Combine::kMax>(at, value()));
    if constexpr (!is_float(kDTypeOf<T>)) lane.log(isa::atom<Combine::kXor>(at, value()));
    if constexpr (sizeof(T) > 2) lane.log(isa::atom_exch(at, value()));
    lane.log(at.load());
  }

  // Copies the start of the thread's own log, which is written by now.
  TILEPIPE_DEVICE static void copies(Lane& lane, GlobalPtr<const u32> from, Smem& smem) {
    const SharedPtr<u32> to{isa::shared_address(smem.copied[isa::thread_index()])};
    const u32 landed = isa::shared_address(&smem.landed);
    if (isa::thread_index() == 0) isa::mbarrier_init(landed, kShape.threads);
    isa::sync_block();
    isa::prefetch_l2(from);
    const bool inside = isa::lane_index() % 3 != 0;
    isa::cp_async<16>(to, inside ? from : GlobalPtr<const u32>{}, inside);
    isa::cp_async_commit();
    isa::cp_async<8>(to + 4, from + 2, !inside);
    isa::cp_async_commit();
    isa::cp_async<4>(to + 6, from + 1, true);
    isa::cp_async_wait<1>();
    lane.log(to.load<4>());
    isa::cp_async_arrive(landed);
    isa::mbarrier_arrive(landed);
    isa::mbarrier_wait(landed, 0);
    lane.log((to + 4).load<2>());
    lane.log((to + 6).load());
  }

  // The instruction has a statement for each count of registers, with A in either place.
  template <DType D, int N> TILEPIPE_DEVICE static void each_width(Lane& lane, u32 operands) {
    log_wgmma<isa::MmaOp{.d = D, .a = DType::kF16, .b = DType::kF16, .n = N}>(lane, operands);
    constexpr int kStep = D == DType::kF32 ? 8 : 16;
    if constexpr (N + kStep <= 256) each_width<D, N + kStep>(lane, operands);
  }

  TILEPIPE_DEVICE static void hopper(Lane& lane, Smem& smem) {
    const SharedPtr<u32> operands{isa::shared_address(smem.operands)};
    for (int i = 4 * isa::thread_index(); i < kOperandBytes / 4; i += 4 * kShape.threads)
      (operands + i).store(lane.words<4>());
    isa::fence_proxy_async();
    const u32 barrier = isa::shared_address(&smem.barrier);
    if (isa::thread_index() == 0) {
      isa::mbarrier_init(barrier, 1);
      isa::mbarrier_arrive_expect_tx(barrier, sizeof smem.received);
    }
    isa::allow_unwritten_loads();
    isa::assume_loads_over();
    isa::sync_cluster();
    const int peer = 1 - isa::block_index();
    const SharedPtr<u32> received{isa::shared_address(smem.received[isa::thread_index()])};
    isa::st_async(received.in_block(peer), lane.words<4>(), isa::mapa(barrier, peer));
    isa::mbarrier_wait_cluster(barrier, 0);
    lane.log(received.load<4>());
    isa::sync_cluster();
    each_width<DType::kF32, 8>(lane, operands.address);
    each_width<DType::kF16, 8>(lane, operands.address);
  }

  TILEPIPE_DEVICE static void tensor_memory(Lane& lane, Smem& smem) {
    const SharedPtr<u32> result{isa::shared_address(&smem.columns)};
    const int warp = isa::warp_index();
    if (warp == 0) isa::tcgen05_alloc(result, 32);
    isa::sync_block();
    const isa::TmemAddress columns{result.load()};
    const isa::TmemAddress own = columns + 32 * warp * kTmemLaneStride;
    isa::tcgen05_st<isa::TmemShape::k32x32b>(own, lane.words<8>());
    isa::tcgen05_wait_st();
    lane.log(isa::tcgen05_ld<isa::TmemShape::k16x256b, 4>(own));
    isa::tcgen05_wait_ld();
    isa::tcgen05_fence_before_thread_sync();
    isa::sync_block();
    isa::tcgen05_fence_after_thread_sync();
    if (warp == 0) isa::tcgen05_dealloc(columns, 32);
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const int id = isa::block_index() * kShape.threads + isa::thread_index();
    Lane lane{p.log + id * Params::kLogWords, static_cast<u32>(id) * 0x9e3779b9};
    arithmetic(lane, p.approximates);
    copies(lane, p.log + id * Params::kLogWords, smem);
    if constexpr (Sm == 90) {
      atomics<bf16>(lane, p.scratch + id);
      atomics<f16>(lane, p.scratch + id);
      atomics<float>(lane, p.scratch + id);
      atomics<i32>(lane, p.scratch + id);
      atomics<u64>(lane, p.scratch + id);
      isa::detail::defer_update((p.scratch + id).address, sizeof(u64), Site::here());
      hopper(lane, smem);
    }
    if constexpr (Sm == 100) tensor_memory(lane, smem);
    isa::require_inside(lane.next.address <= (p.log + (id + 1) * Params::kLogWords).address,
                        "the log is full");
  }
};

// Nothing ever arrives.
struct WaitsForEver {
  using Params = MoreParams;
  struct Smem {
    u64 barrier;
  };
  static constexpr BlockShape kShape{.threads = kWarpThreads};

  TILEPIPE_DEVICE static void run(const Params& /*p*/, Smem& smem) {
    const u32 barrier = isa::shared_address(&smem.barrier);
    isa::name_role("waiter");
    if (isa::thread_index() == 0) {
      isa::mbarrier_init(barrier, 1);
      isa::name_barrier(barrier, {"gate", "open", 3, "nobody"});
    }
    isa::sync_block();
    isa::mbarrier_wait(barrier, 0);
  }
};

}  // namespace tilepipe::testing
