// Products of shared tiles: a is M x K and b is K x N. Either may be a `transposed()` view.
//
//   tile_matmul(a, b, out, alpha, beta);      // out = alpha * a * b + beta * out
//   const auto product = tile_matmul(a, b);   // In registers
//
// Sums have the result's type. Tensor cores take two f16, bf16 or tf32 tiles of any shape into
// float, and two f16 tiles into f16, if the block has a whole warp. All else is summed in order
// along K with fused multiply-adds.
#pragma once

#include <tilepipe/ops/tile/device/detail/patches.h>
#include <tilepipe/ops/tile/device/elementwise.h>
#include <tilepipe/runtime/isa/mathdx.h>

namespace tilepipe {
namespace detail {

template <int Threads, class A, class B, class Sum> struct TileProduct {
  using In = ValueOf<A>;
  static_assert(kReal<Wide<In>> && kReal<Wide<ValueOf<B>>>,
                "tile_matmul multiplies tiles of f16, bf16, tf32, float or double.");
  static_assert(kReal<Sum> || kSame<Sum, f16>,
                "tile_matmul sums in f16, float or double: give out one of those types.");
  static_assert(A::kCols == B::kRows,
                "The tiles do not fit a product: a is M x K and b is K x N, with the same K.");
  static constexpr bool kAlike = kSame<In, ValueOf<B>>;
  static constexpr bool kNative = kAlike && (kSame<Sum, Wide<In>> || kSame<Sum, In>);
  using Patches =
      Select<kNative && kNarrow<In> && Threads >= kWarpThreads,
             WarpPatches<A::kRows, B::kCols, Threads>, ThreadPatches<A::kRows, B::kCols, Threads>>;
};

template <class A, class B>
using ProductElement =
    Select<kSame<ValueOf<A>, double> || kSame<ValueOf<B>, double>, double, float>;

template <class Patches, class A, class B, class Out, class T>
TILEPIPE_DEVICE void multiply_into(A a, B b, Out out, T alpha, T beta, Site site) {
  using Sum = ValueOf<Out>;
  constexpr int kRun = Patches::kRun;
  const int thread = tile_thread<Patches::kThreads>(site);
  TILEPIPE_NO_UNROLL
  for (int round = 0; round < Patches::kRounds; ++round) {
    const Coord corner = Patches::corner(thread, round);
    if (!holds<Patches>(corner)) break;
    const auto sums = Patches::template multiply<Sum>(a, b, corner, site);
    TILEPIPE_UNROLL
    for (int first = 0; first < Patches::kValues; first += kRun) {
      const Coord at = corner + Patches::within(thread, first);
      if (!holds<Patches>(at)) continue;
      Vector<Sum, kRun> run{};
      if (beta != 0) run = load_run<kRun>(out, at.row, at.col, site);
      TILEPIPE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        run[i] = cast_to<Sum>(
            isa::fma_rn(alpha, cast_to<T>(sums[first + i]), isa::mul_rn(beta, cast_to<T>(run[i]))));
      }
      store_run(out, at.row, at.col, run, site);
    }
  }
}

}  // namespace detail

// With a `beta` of 0, `out` is not read. It must not overlap `a` or `b`.
template <int Threads = kBlockDim, class A, class B, class Out>
  requires(__is_class(Out))
TILEPIPE_DEVICE void tile_matmul(const A& a, const B& b, const Out& out, double alpha = 1,
                                 double beta = 1, Site site = Site::here()) {
  static_assert(detail::AllShared<A, B, Out>::kChecked);
  using Sum = detail::ValueOf<Out>;
  using Product = detail::TileProduct<Threads, A, B, Sum>;
  static_assert(Out::kRows == A::kRows && Out::kCols == B::kCols,
                "out does not fit the product: it has the rows of a and the columns of b.");
  isa::require(out.ptr.address != a.ptr.address && out.ptr.address != b.ptr.address,
               "tile_matmul writes out while it reads a and b: give out a tile of its own", site);
  constexpr detail::PlainMatrix kA = detail::kPlain<A>;
  constexpr detail::PlainMatrix kB = detail::kPlain<B>;
  constexpr detail::PlainMatrix kOut = detail::kPlain<Out>;
  if constexpr (isa::detail::has_mathdx(isa::detail::kMathdxGemms) && Product::kNative &&
                Threads % kWarpThreads == 0 && kA.leading > 0 && kB.leading > 0 &&
                kOut.leading > 0) {
    // The library reads out whatever beta is, and 0 times a NaN is no 0.
    if (beta == 0) tile_fill<Threads>(out, 0.0F, site);
    Sum factors[] = {detail::cast_to<Sum>(alpha), detail::cast_to<Sum>(beta)};
    isa::detail::call_mathdx<isa::detail::kMathdxGemm, Threads, A::kRows, B::kCols, A::kCols,
                             kA.dtype, kA.row_major, kA.leading, kB.dtype, kB.row_major, kB.leading,
                             kOut.dtype, kOut.row_major, kOut.leading>(&factors[0], a.ptr, b.ptr,
                                                                       &factors[1], out.ptr);
  } else {
    using T = detail::Wide<Sum>;
    detail::multiply_into<typename Product::Patches>(a, b, out, static_cast<T>(alpha),
                                                     static_cast<T>(beta), site);
  }
  tile_sync<Threads>(site);
}

// alpha * a * b as a register tile of float, or of double if either operand is. Its elements are
// spread as they were computed, which is not as in a `BlockTile`.
template <int Threads = kBlockDim, class A, class B>
TILEPIPE_DEVICE auto tile_matmul(const A& a, const B& b, double alpha = 1,
                                 Site site = Site::here()) {
  static_assert(detail::AllShared<A, B>::kChecked);
  using Sum = detail::ProductElement<A, B>;
  using Patches = typename detail::TileProduct<Threads, A, B, Sum>::Patches;
  const int thread = detail::tile_thread<Threads>(site);
  SpreadTile<Sum, Patches> product;
  TILEPIPE_UNROLL
  for (int round = 0; round < Patches::kRounds; ++round) {
    const Coord corner = Patches::corner(thread, round);
    if (!detail::holds<Patches>(corner)) continue;
    const auto sums = Patches::template multiply<Sum>(a, b, corner, site);
    TILEPIPE_UNROLL
    for (int i = 0; i < Patches::kValues; ++i)
      product.values[round * Patches::kValues + i] = isa::mul_rn(static_cast<Sum>(alpha), sums[i]);
  }
  tile_sync<Threads>(site);
  return product;
}

}  // namespace tilepipe
