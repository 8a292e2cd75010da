// The Blackwell instructions that no built-in kernel has, for ptxas to accept. It never runs.
#pragma once

#include <tilepipe/runtime/isa/isa.h>

namespace tilepipe::testing {

template <int Sm> struct OtherInstructions {
  struct Params {
    GlobalPtr<u32> words;
  };
  struct Smem {};
  static constexpr BlockShape kShape{};

  template <isa::TmemShape Shape, int Count> TILEPIPE_DEVICE static void move(isa::TmemAddress at) {
    isa::tcgen05_st<Shape>(at + 32, isa::tcgen05_ld<Shape, Count>(at));
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*smem*/) {
    Vector<u32, 4> x = p.words.template load<4>();
    if constexpr (Sm == 100) {
      move<isa::TmemShape::k32x32b, 32>({x[0]});
      move<isa::TmemShape::k16x64b, 1>({x[0]});
      move<isa::TmemShape::k16x128b, 8>({x[0]});
      move<isa::TmemShape::k16x256b, 4>({x[0]});
      isa::tcgen05_wait_st();
      isa::tcgen05_mma<isa::MmaKind::kF8f6f4>({x[0]}, {x[1]}, {x[2]}, x[3], true);
      isa::tcgen05_mma_block_scaled<isa::MmaKind::kMxf4nvf4, 32>({x[0]}, {x[1]}, {x[2]}, x[3],
                                                                 {x[1]}, {x[2]}, true);
    }
    if constexpr (Sm >= 100) x = isa::ldmatrix_nibbles<4>(SharedPtr<u8>{x[0]});
    if constexpr (Sm == 120) {
      constexpr isa::MmaOp kOp{
          .a = DType::kE3m2, .b = DType::kE2m1, .k = 32, .kind = isa::MmaKind::kF8f6f4};
      x = bit_cast<Vector<u32, 4>>(isa::mma<kOp>(x, {x[0], x[1]}, Vector<float, 4>{}));
    }
    const auto f = bit_cast<Vector<float, 4>>(x);
    p.words.store(
        Vector<u32, 4>{{bit_cast<u32>(isa::cvt<f16>(isa::cvt_e2m1x2(f[0], f[1]))),
                        isa::cvt_ue8m0<true>(f[2]).bits, isa::cvt_ue8m0<false>(f[3]).bits}});
  }
};

}  // namespace tilepipe::testing
