// A kernel that calls every function of runtime/isa, in each of its forms. Compiling it for a GPU
// assembles all their PTX. Each thread also logs what the instructions give it, so that a run on a
// GPU can be compared with one on the simulator.
#pragma once

#include <tilepipe/runtime/isa/isa.h>

#include "lane.h"

namespace tilepipe::testing {

struct EveryInstruction {
  // Three blocks to an SM give 168 registers, which leaves setmaxnreg something to do.
  static constexpr BlockShape kShape{
      .threads = kWarpgroupThreads, .cluster = 2, .blocks_per_sm = 3, .overlaps_previous = true};
  static constexpr int kThreads = kShape.threads * kShape.cluster;
  static constexpr int kLogWords = 256;
  // Each map's tensor is one box of u32: 8 wide, and 2 in each other dimension.
  static constexpr int kLargestBoxBytes = 512;
  static constexpr int kOperandBytes = 16384;

  struct Params {
    TensorMap maps[5];       // Of ranks 1 to 5.
    GlobalPtr<u32> log;      // [kThreads][kLogWords]
    GlobalPtr<u32> scratch;  // [kThreads][4]
  };
  struct Smem {
    alignas(1024) u8 operands[kOperandBytes];
    alignas(128) u8 boxes[10][kLargestBoxBytes];
    alignas(16) u8 scratch[kShape.threads][16];
    u64 barriers[2];
  };

  TILEPIPE_DEVICE static void threads(Lane& lane) {
    lane.log(isa::block_count());
    lane.log(isa::warp_index());
    lane.log(isa::shfl(lane.word(), 31 - isa::lane_index()));
    lane.log(isa::shfl_xor(lane.number(), 5));
    isa::bar_sync(1, kShape.threads);
    if (isa::warp_index() == 0) {
      isa::bar_sync(2, kShape.threads);
    } else {
      isa::bar_arrive(2, kShape.threads);
    }
  }

  TILEPIPE_DEVICE static void arithmetic(Lane& lane) {
    float x[] = {lane.number(), lane.number(), lane.number()};
    isa::pin(x);
    lane.log(isa::add_rn(x[0], x[1]));
    lane.log(isa::mul_rn(x[0], x[1]));
    lane.log(isa::div_rn(x[0], x[1]));
    lane.log(isa::fma_rn(x[0], x[1], x[2]));
    lane.log(isa::max(x[0], x[1]));
    lane.log(isa::abs(x[0]));
  }

  template <Narrowing How> TILEPIPE_DEVICE static void narrowings(Lane& lane) {
    const float x = lane.number();
    const float y = lane.number();
    if constexpr (How.rounding != Rounding::kNearestAway) {
      lane.log(isa::cvt<f16, How>(x));
      lane.log(isa::cvt<f16, How>(x, y));
      lane.log(isa::cvt<bf16, How>(x));
      lane.log(isa::cvt<bf16, How>(x, y));
    }
    if constexpr (How.rounding == Rounding::kNearestAway || !How.saturate)
      lane.log(isa::cvt<tf32, How>(x));
    if constexpr (How.rounding == Rounding::kNearestEven && How.saturate) {
      lane.log(isa::cvt<e4m3, How>(x, y));
      lane.log(isa::cvt<e5m2, How>(x, y));
    }
  }

  template <Rounding How> TILEPIPE_DEVICE static void roundings(Lane& lane) {
    narrowings<Narrowing{How, false, false}>(lane);
    narrowings<Narrowing{How, true, false}>(lane);
    if constexpr (How != Rounding::kNearestAway) {
      narrowings<Narrowing{How, false, true}>(lane);
      narrowings<Narrowing{How, true, true}>(lane);
      lane.log(isa::cvt_to_integer<i8, How>(lane.number()));
      lane.log(isa::cvt_to_integer<i32, How>(lane.number()));
    }
  }

  TILEPIPE_DEVICE static void conversions(Lane& lane) {
    roundings<Rounding::kNearestEven>(lane);
    roundings<Rounding::kNearestAway>(lane);
    roundings<Rounding::kTowardZero>(lane);
    const auto halves = bit_cast<Vector<f16, 2>>(lane.word());
    lane.log(isa::cvt<float>(halves[0]));
    lane.log(isa::cvt<float>(bf16{halves[1].bits}));
    lane.log(isa::cvt<f16>(isa::cvt<e4m3>(halves)));
    lane.log(isa::cvt<f16>(isa::cvt<e5m2>(halves)));
    lane.log(isa::cvt<float>(lane.number()));
    lane.log(isa::cvt<float>(bit_cast<float>(halves), 1.0F));
  }

  // Every width of access, on 16 bytes of the thread's own.
  template <class Pointer> TILEPIPE_DEVICE static void accesses(Lane& lane, Pointer words) {
    const auto halves = words.template as<u16>();
    const auto bytes = words.template as<u8>();
    words.store(lane.words<4>());
    words.store(lane.words<2>());
    words.store(lane.word());
    halves.store(static_cast<u16>(lane.word()));
    bytes.store(static_cast<u8>(lane.word()));
    lane.log(words.template load<4>());
    lane.log(words.template load<2>());
    lane.log(words.load());
    lane.log(halves.load());
    lane.log(bytes.load());
  }

  TILEPIPE_DEVICE static void atomics(Lane& lane, GlobalPtr<u32> word) {
    isa::st_release(word, lane.word());
    lane.log(isa::atom_add_relaxed(word, lane.word()));
    lane.log(isa::atom_add_acq_rel(word, lane.word()));
    lane.log(isa::ld_acquire(word));
  }

  template <int Count> TILEPIPE_DEVICE static void matrices(Lane& lane, SharedPtr<u32> row) {
    isa::sync_warp();
    isa::stmatrix(row, lane.words<Count>());
    isa::sync_warp();
    lane.log(isa::ldmatrix<Count, true>(row));
    isa::sync_warp();
    isa::stmatrix<true>(row, lane.words<Count>());
    isa::sync_warp();
    lane.log(isa::ldmatrix<Count>(row));
  }

  // One thread of each block ends the first phase, with the help of its peer in the other.
  static constexpr u32 kArrivals = 9;
  TILEPIPE_DEVICE static void barriers(Lane& lane, u32 barrier, int peer) {
    lane.log(isa::mbarrier_test_wait(barrier, 0));
    isa::sync_cluster();
    const bool first = isa::thread_index() == 0;
    if (first) {
      isa::mbarrier_expect_tx(barrier, 16);
      isa::mbarrier_arrive_expect_tx(barrier, 32);
      isa::mbarrier_arrive_expect_tx_cluster(isa::mapa(barrier, peer), 64);
      isa::mbarrier_complete_tx(barrier, 16 + 32 + 64);
      isa::mbarrier_arrive(barrier);
      isa::mbarrier_arrive_cluster(isa::mapa(barrier, peer), 2);
      isa::mbarrier_arrive_drop(barrier, 2);
    }
    isa::mbarrier_arrive_if(first, barrier);
    isa::mbarrier_arrive_in_block_if(first, barrier, peer);
    isa::mbarrier_wait(barrier, 0);
    lane.log(isa::mbarrier_test_wait(barrier, 0));
  }

  template <int Rank>
  TILEPIPE_DEVICE static void load_box(const Params& p, SharedPtr<u8> boxes, u32 barrier) {
    const int origin[Rank] = {};
    const TensorMap& map = p.maps[Rank - 1];
    const SharedPtr<u8> own = boxes + (Rank - 1) * kLargestBoxBytes;
    isa::prefetch_tensormap(map);
    isa::mbarrier_expect_tx(barrier, 2 * (16 << Rank));
    const SharedPtr<u8> common = own + 5 * kLargestBoxBytes;
    if (isa::block_index() == 0) {
      isa::tma_load(own, map, origin, barrier);
      if (Rank % 2 == 0) isa::tma_load_multicast(common, map, origin, barrier, 0b11);
    } else {
      isa::tma_load(own, map, origin, barrier, isa::L2Policy::kEvictFirst);
      if (Rank % 2 == 1)
        isa::tma_load_multicast(common, map, origin, barrier, 0b11, isa::L2Policy::kEvictLast);
    }
  }

  template <int Rank, isa::TmaReduce Reduce>
  TILEPIPE_DEVICE static void store_box(const Params& p, SharedPtr<u8> from) {
    const int origin[Rank] = {};
    if constexpr (Rank == 3) {
      isa::tma_store<Reduce>(p.maps[Rank - 1], origin, from, isa::L2Policy::kNormal);
    } else {
      isa::tma_store<Reduce>(p.maps[Rank - 1], origin, from);
    }
    isa::tma_store_commit();
    isa::tma_store_wait_read<0>();
    isa::tma_store_wait<0>();
  }

  template <int Rank> TILEPIPE_DEVICE static void store_boxes(const Params& p, SharedPtr<u8> from) {
    store_box<Rank, isa::TmaReduce::kNone>(p, from);
    store_box<Rank, isa::TmaReduce::kAnd>(p, from + 1 * kLargestBoxBytes);
    store_box<Rank, isa::TmaReduce::kOr>(p, from + 2 * kLargestBoxBytes);
    store_box<Rank, isa::TmaReduce::kMin>(p, from + 3 * kLargestBoxBytes);
    store_box<Rank, isa::TmaReduce::kMax>(p, from + 4 * kLargestBoxBytes);
    store_box<Rank, isa::TmaReduce::kAdd>(p, from + 5 * kLargestBoxBytes);
    store_box<Rank, isa::TmaReduce::kXor>(p, from + 6 * kLargestBoxBytes);
  }

  template <int... Rank>
  TILEPIPE_DEVICE static void copies(Lane& lane, const Params& p, Smem& smem) {
    const SharedPtr<u8> boxes{isa::shared_address(smem.boxes)};
    const u32 barrier = isa::shared_address(&smem.barriers[1]);
    const bool issuer = isa::warp_index() == 0 && isa::elect_one();
    if (issuer) {
      (load_box<Rank>(p, boxes, barrier), ...);
      isa::mbarrier_arrive(barrier);
    }
    isa::mbarrier_wait(barrier, 0);
    for (int box = 0; box < 10; ++box) {
      const int word = isa::thread_index() % (8 << box % 5);
      lane.log(((boxes + box * kLargestBoxBytes).as<u32>() + word).load());
    }
    isa::sync_cluster();
    if (issuer && isa::block_index() == 0)
      (store_boxes<Rank>(p, {isa::shared_address(smem.operands)}), ...);
  }

  template <isa::MmaOp Op> TILEPIPE_DEVICE static void mma(Lane& lane) {
    const auto a = lane.words<Op.a_registers()>();
    const auto b = lane.words<Op.b_registers()>();
    const auto c = lane.words<Op.d_registers()>();
    lane.log(isa::mma<Op>(a, b, c, lane.metadata()));
  }

  // The dense and the sparse form of both instructions.
  template <DType D, DType A, DType B = A, bool Saturate = false>
  TILEPIPE_DEVICE static void products(Lane& lane, u32 operands) {
    constexpr int kDepth = 32 / size_of(A);
    constexpr bool kFp8 = is_float(A) && size_of(A) == 1;
    constexpr isa::MmaOp kDense{.d = D, .a = A, .b = B, .k = kDepth, .saturate = Saturate};
    log_wgmma<kDense>(lane, operands);
    log_wgmma<resized(kDense, 2 * kDepth, true, size_of(A) == 1 ? 0 : 1)>(lane, operands);
    mma<kDense>(lane);
    mma<resized(kDense, kDepth / 2, false, 0)>(lane);
    if constexpr (!kFp8) mma<resized(kDense, kDepth, true, size_of(A) == 1 ? 1 : 3)>(lane);
    if constexpr (!kFp8 || D == DType::kF32) mma<resized(kDense, 2 * kDepth, true, 0)>(lane);
  }

  static constexpr isa::MmaOp resized(isa::MmaOp op, int k, bool sparse, int selector) {
    op.k = k;
    op.sparse = sparse;
    op.selector = selector;
    return op;
  }

  TILEPIPE_DEVICE static void tensor_cores(Lane& lane, u32 operands) {
    constexpr DType kF16 = DType::kF16;
    products<DType::kF32, DType::kBf16>(lane, operands);
    products<DType::kF32, kF16>(lane, operands);
    products<kF16, kF16>(lane, operands);
    products<DType::kF32, DType::kTf32>(lane, operands);
    products<DType::kF32, DType::kE4m3, DType::kE5m2>(lane, operands);
    products<kF16, DType::kE5m2, DType::kE4m3>(lane, operands);
    products<DType::kI32, DType::kI8, DType::kU8>(lane, operands);
    products<DType::kI32, DType::kU8, DType::kI8, true>(lane, operands);
    log_wgmma<isa::MmaOp{.transpose_a = true, .negate_a = true}>(lane, operands);
    log_wgmma<isa::MmaOp{.transpose_b = true, .negate_b = true}>(lane, operands);
    log_wgmma<isa::MmaOp{.d = kF16, .a = kF16, .b = kF16, .n = 24}>(lane, operands);
    log_wgmma<isa::MmaOp{.n = 224}>(lane, operands);
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    isa::name_role("everything");
    const int thread = isa::thread_index();
    const int id = isa::block_index() * kShape.threads + thread;
    const int peer = 1 - isa::block_index();
    isa::require(peer >= 0, "the grid is one cluster");
    const u32 barrier = isa::shared_address(smem.barriers);
    if (thread == 0) {
      isa::mbarrier_init(barrier, kArrivals);
      isa::mbarrier_init(barrier + 8, 1);
      isa::name_barrier(barrier, {.owner = "arrivals"});
      isa::fence_mbarrier_init();
    }
    isa::cluster_arrive_relaxed();
    isa::cluster_wait();
    isa::griddepcontrol_launch_dependents();
    isa::griddepcontrol_wait();

    Lane lane{p.log + id * kLogWords, static_cast<u32>(id) * 0x9e3779b9};
    const SharedPtr<u32> operands{isa::shared_address(smem.operands)};
    for (int i = 4 * thread; i < kOperandBytes / 4; i += 4 * kShape.threads)
      (operands + i).store(lane.words<4>());
    isa::fence_proxy_async();
    isa::sync_block();

    threads(lane);
    arithmetic(lane);
    conversions(lane);
    tensor_cores(lane, operands.address);
    accesses(lane, p.scratch + 4 * id);
    atomics(lane, p.scratch + 4 * id);
    const isa::Lease lease = isa::Lease::open(Site::here());
    const SharedPtr<u32> row{isa::shared_address(smem.scratch[thread]), lease};
    accesses(lane, row);
    matrices<1>(lane, row);
    matrices<2>(lane, row);
    matrices<4>(lane, row);
    barriers(lane, barrier, peer);
    accesses(lane, row.in_block(peer));
    lease.close(Site::here());
    copies<1, 2, 3, 4, 5>(lane, p, smem);
    isa::require_inside(lane.next.address <= (p.log + (id + 1) * kLogWords).address,
                        "the log is full");
    isa::setmaxnreg_dec<160>();
    isa::sync_block();
    isa::setmaxnreg_inc<168>();
  }
};

}  // namespace tilepipe::testing
