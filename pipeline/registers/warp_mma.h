// A product by one warp (mma.sync), for tiles too small for a warpgroup's 64 rows. It has finished
// when it returns, so it needs no fence or wait.
//
//   RegisterTile<float, 32> scores;
//   scores = 0;
//   warp_mma(scores, query, keys);  // += query[16, K] * keys[32, K]^T
#pragma once

#include <tilepipe/pipeline/mma_operand.h>
#include <tilepipe/pipeline/registers/shared_io.h>
#include <tilepipe/runtime/isa/mma.h>

namespace tilepipe {
namespace detail {

// Adds to the 16 columns from `col` on. B's rows, laid out as A's are, hold two operands of 8.
template <class Sum, int N, class A, class B, int K>
TILEPIPE_DEVICE void add_warp_product(RegisterTile<Sum, N>& sums, int col,
                                      const RegisterTile<A, K>& a, const RegisterTile<B, K>& b,
                                      Site site) {
  constexpr isa::MmaOp kOp = mma_op<A, B, 8>(false, false);
  static_assert(kDTypeOf<Sum> == kOp.d, "The sums are f32, or i32 for integers.");
  static_assert(K % kOp.k == 0, "A warp's MMA is a multiple of 32 bytes deep.");
  TILEPIPE_UNROLL
  for (int step = 0; step < 2 * K / kOp.k; ++step) {
    const int r = step / 2 * 4;
    const int first = AccumulatorMap::value_at(0, col / 8 + step % 2);
    Vector<u32, 4> x;
    Vector<Select<kSame<Sum, float>, float, u32>, 4> d;
    TILEPIPE_UNROLL
    for (int i = 0; i < 4; ++i) {
      x[i] = a.registers[{r + i, site}];
      d[i] = sums.registers[{first + i, site}];
    }
    d = isa::mma<kOp>(x,
                      {{b.registers[{r + step % 2, site}], b.registers[{r + 2 + step % 2, site}]}},
                      d, 0, site);
    TILEPIPE_UNROLL
    for (int i = 0; i < 4; ++i) sums.registers[{first + i, site}] = d[i];
  }
}

}  // namespace detail

// `sums += a * b^T`, for a of 16 x K and b of N x K, both of 16 or both of 8 bits. `b` is a shared
// tile, or a `transposed()` view of one, and N is a multiple of 16.
template <class Sum, int N, class A, int K, class B, Layout L>
TILEPIPE_DEVICE void warp_mma(RegisterTile<Sum, N>& sums, const RegisterTile<A, K>& a,
                              TensorView<SharedPtr<B>, L> b, Site site = Site::here()) {
  static_assert(N % 16 == 0 && decltype(b)::kRows == N && decltype(b)::kCols == K,
                "The tile does not fit its MMA: A is 16 x K and B is N x K, for N columns of sums, "
                "a multiple of 16.");
  detail::for_each_of(detail::IndicesBelow<N / 16>{}, [&](int i) {
    detail::add_warp_product(sums, 16 * i, a, load_tile(warp_rows(b, i, site), site), site);
  });
}
// The same for a `b` of 16 x K in registers.
template <class Sum, class A, class B, int K>
TILEPIPE_DEVICE void warp_mma(RegisterTile<Sum, 16>& sums, const RegisterTile<A, K>& a,
                              const RegisterTile<B, K>& b, Site site = Site::here()) {
  detail::add_warp_product(sums, 0, a, b, site);
}

}  // namespace tilepipe
