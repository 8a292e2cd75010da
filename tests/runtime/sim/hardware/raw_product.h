// A 64 x 64 tile of a product, with every address and descriptor written out as numbers. Kernels
// with these numbers multiply correctly on an H100, so they tie the simulator and the layouts that
// the pipeline layer derives to the card.
#pragma once

#include <tilepipe/runtime/isa/isa.h>

namespace tilepipe::testing {

// Of a K-major tile whose rows are one swizzle span of 128 or 64 bytes.
constexpr isa::MatrixDescriptor raw_descriptor(u32 address, int row_bytes) {
  return {address % 0x40000 / 16, row_bytes == 128 ? 0x40000040U : 0x80000020U};
}

// A and B are 64 rows of `RowBytes`. The bf16 result leaves in slabs of 16 rows of `RowBytes`.
template <DType Type, int RowBytes, bool AInRegisters> struct RawProduct {
  static_assert(RowBytes == 128 || !AInRegisters);
  static constexpr BlockShape kShape{};
  static constexpr DType kType = Type;
  static constexpr int kRowBytes = RowBytes;
  static constexpr int kSteps = RowBytes / 32;
  static constexpr int kSlabCols = RowBytes / 2;
  static constexpr isa::MmaOp kOp{.a = Type, .b = Type, .n = 64, .k = 32 / size_of(Type)};

  struct Params {
    TensorMap a;
    TensorMap b;
    TensorMap slabs;
    GlobalPtr<float> sums;  // [64][64], straight from the registers.
  };
  struct Smem {
    alignas(1024) u8 a[64 * RowBytes];
    u8 b[64 * RowBytes];
    u8 slabs[4][16 * 128];
    u64 barrier;
  };
  using Sums = isa::Registers<float, 32>;

  TILEPIPE_DEVICE static void multiply(Sums& sums, u32 a, u32 b) {
    isa::Registers<u32, 16> fragments;
    if constexpr (AInRegisters) {
      const int lane = isa::lane_index();
      const int row = 16 * isa::warp_index() + lane % 16;
      TILEPIPE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int piece = (2 * step + lane / 16) ^ (lane % 8);
        const Vector<u32, 4> loaded = isa::ldmatrix<4>(SharedPtr<u8>{a} + (128 * row + 16 * piece));
        TILEPIPE_UNROLL
        for (int i = 0; i < 4; ++i) fragments[4 * step + i] = loaded[i];
      }
      isa::wgmma_fence_also(fragments);
    }
    isa::wgmma_fence(sums);
    TILEPIPE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const isa::MatrixDescriptor b_step = raw_descriptor(b + 32 * step, RowBytes);
      if constexpr (AInRegisters) {
        isa::wgmma<kOp>(sums, fragments, 4 * step, b_step, step > 0);
      } else {
        isa::wgmma<kOp>(sums, raw_descriptor(a + 32 * step, RowBytes), b_step, step > 0);
      }
    }
    isa::wgmma_commit();
    isa::wgmma_wait<0>(sums);
  }

  TILEPIPE_DEVICE static void store_slabs(const Sums& sums, const TensorMap& map,
                                          SharedPtr<u8> slab) {
    const int warp = isa::warp_index();
    const int row = isa::lane_index() % 16;
    const int pattern = RowBytes == 128 ? row % 8 : row / 2 % 4;
    TILEPIPE_UNROLL
    for (int col = 0; col < 64; col += 16) {
      Vector<u32, 4> pairs;
      TILEPIPE_UNROLL
      for (int i = 0; i < 4; ++i)
        pairs[i] = bit_cast<u32>(isa::cvt<bf16>(sums[col / 2 + 2 * i], sums[col / 2 + 2 * i + 1]));
      const int piece = (col % kSlabCols / 8 + isa::lane_index() / 16) ^ pattern;
      isa::stmatrix(slab + ((col / kSlabCols * 16 + row) * RowBytes + 16 * piece), pairs);
    }
    isa::fence_proxy_async();
    isa::sync_warp();
    if (!isa::elect_one()) return;
    for (int col = 0; col < 64; col += kSlabCols)
      isa::tma_store(map, {col, 16 * warp}, slab + 32 * col);
    isa::tma_store_commit();
    isa::tma_store_wait<0>();
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const SharedPtr<u8> a{isa::shared_address(smem.a)};
    const SharedPtr<u8> b{isa::shared_address(smem.b)};
    const u32 barrier = isa::shared_address(&smem.barrier);
    if (isa::thread_index() == 0) {
      isa::mbarrier_init(barrier, 1);
      isa::fence_mbarrier_init();
      isa::mbarrier_arrive_expect_tx(barrier, 2 * 64 * RowBytes);
      isa::tma_load(a, p.a, {0, 0}, barrier);
      isa::tma_load(b, p.b, {0, 0}, barrier);
    }
    isa::sync_block();
    isa::mbarrier_wait(barrier, 0);
    Sums sums;
    multiply(sums, a.address, b.address);

    const int warp = isa::warp_index();
    TILEPIPE_UNROLL
    for (int i = 0; i < 32; ++i) {
      const int row = 16 * warp + isa::lane_index() / 4 + i / 2 % 2 * 8;
      const int col = i / 4 * 8 + isa::lane_index() % 4 * 2 + i % 2;
      (p.sums + (64 * row + col)).store(sums[i]);
    }
    store_slabs(sums, p.slabs, {isa::shared_address(smem.slabs[warp])});
  }
};

using RawBf16Product = RawProduct<DType::kBf16, 128, false>;
using RawNarrowProduct = RawProduct<DType::kBf16, 64, false>;
using RawRegisterProduct = RawProduct<DType::kE4m3, 128, true>;

}  // namespace tilepipe::testing
