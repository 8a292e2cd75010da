// The FFT of each row of a complex register tile, in place.
//
//   using Signal = BlockTile<Complex<float>, 1, 1024>;
//   struct Smem { FftScratch<Signal> scratch; };
//   tile_fft(signal, smem.scratch.view());
//
// The forward transform uses e^(-2 pi i k n / N). Neither way normalises, so a round trip scales by
// N, which is a power of two and a multiple of the block's size. A smaller block is faster, down to
// N / 32 threads: 1024 points on one warp cross shared memory once, with no block barrier.
#pragma once

#include <tilepipe/ops/tile/device/detail/butterflies.h>
#include <tilepipe/ops/tile/device/tiles.h>
#include <tilepipe/runtime/isa/mathdx.h>

namespace tilepipe {
namespace detail {

// Stockham's passes, which leave the result in order. Between passes, worker t holds the points t,
// t + kWorkers and so on, which are just the inputs of its next butterflies.
template <class Tile> struct FftPlan {
  static_assert(kInRegisters<Tile>,
                "An FFT takes a BlockTile of Complex: tile_copy a shared tile to one first.");
  using Point = typename Tile::Element;
  using T = Part<Point>;
  static constexpr int kN = Tile::kCols;
  static constexpr int kThreads = Tile::Spread::kThreads;
  static_assert(!kSame<Point, T> && kSame<Tile, BlockTile<Point, Tile::kRows, kN, kThreads>>,
                "An FFT takes a BlockTile of Complex<float> or Complex<double>.");
  static_assert((kN & (kN - 1)) == 0, "An FFT's length must be a power of two: pad the rows.");
  static_assert(kN % kThreads == 0,
                "An FFT's length must be a multiple of the block's size: lower block_dim to a "
                "power of two that divides it.");

  static constexpr int kOwn = max_of(kN / kThreads, 1);
  // One point makes no butterfly, so then fewer threads work, with more points each.
  static constexpr int kPoints = kOwn > 1 ? kOwn : min_of(kN, 4);
  static constexpr int kWorkers = kN / kPoints;
  static constexpr int kRadix = min_of<int>(kPoints, kLargestRadix * sizeof(float) / sizeof(T));
  static constexpr int kScratch = round_up(kN + kN / kRadix, 2);  // Aligned to 16 bytes.
  using Scratch = SMemArray<Point, kScratch>;
  using Points = Vector<Point, kPoints>;

  // `Done` is the length of the transforms so far.
  template <int Done>
  TILEPIPE_DEVICE static void passes(Points& x, Scratch scratch, int thread, Site site) {
    constexpr int kThis = min_of(kRadix, kN / Done);
    constexpr int kButterflies = kPoints / kThis;
    constexpr bool kLast = Done * kThis == kN;
    // Neighbouring lanes write runs of `Done` points, which gaps of that length move to banks of
    // their own. The place of a sum is the sum of the places if the terms have no bit in common.
    const auto place = [](int point) {
      constexpr int kBankRow = 128 / sizeof(Point);
      constexpr u32 kBetweenGaps = max_of(Done * kThis, kBankRow);
      const auto gaps = static_cast<int>(static_cast<u32>(point) / kBetweenGaps);
      return Done < kBankRow ? point + gaps * Done : point;
    };
    const bool works = kWorkers == kThreads || thread < kWorkers;
    TILEPIPE_UNROLL
    for (int b = 0; b < kButterflies; ++b) {
      const int butterfly = thread + b * kWorkers;
      const int k = butterfly & (Done - 1);
      Vector<Point, kThis> points;
      TILEPIPE_UNROLL
      for (int r = 0; r < kThis; ++r) points[r] = x[b + r * kButterflies];
      if constexpr (Done > 1) twiddle<Done * kThis>(points, k);
      points = dft(points);
      TILEPIPE_UNROLL
      for (int r = 0; r < kThis; ++r) {
        if constexpr (kLast) {
          x[b + r * kButterflies] = points[r];
        } else if (works) {
          scratch.at(place((butterfly - k) * kThis + k) + place(r * Done), site)
              .store(points[r], site);
        }
      }
    }
    if constexpr (!kLast) {
      tile_sync<kThreads>(site);
      TILEPIPE_UNROLL
      for (int i = 0; i < kPoints; ++i) {
        if (works) x[i] = scratch.at(place(thread) + place(i * kWorkers), site).load(site);
      }
      tile_sync<kThreads>(site);
      passes<Done * kThis>(x, scratch, thread, site);
    }
  }

  // Deals a row out again, from threads with `From` points each to threads with `To`.
  template <int To, int From>
  TILEPIPE_DEVICE static Vector<Point, To> regrouped(Vector<Point, From> x, Scratch scratch,
                                                     int thread, Site site) {
    if constexpr (To == From) {
      return x;
    } else {
      TILEPIPE_UNROLL
      for (int i = 0; i < From; ++i) {
        if (thread < kN / From) scratch.at(thread + i * (kN / From), site).store(x[i], site);
      }
      tile_sync<kThreads>(site);
      Vector<Point, To> y{};
      TILEPIPE_UNROLL
      for (int i = 0; i < To; ++i) {
        if (thread < kN / To) y[i] = scratch.at(thread + i * (kN / To), site).load(site);
      }
      tile_sync<kThreads>(site);
      return y;
    }
  }

  TILEPIPE_DEVICE static void forward(Vector<Point, kOwn>& row, Scratch scratch, Site site) {
    const int thread = tile_thread<kThreads>(site);
    if constexpr (isa::detail::has_mathdx(isa::detail::kMathdxFfts) && kOwn >= 2 &&
                  kOwn <= kLargestRadix) {
      isa::detail::call_mathdx<isa::detail::kMathdxFft, kThreads, kN, static_cast<int>(kDTypeOf<T>),
                               Scratch::storage_size>(row.values, scratch.ptr);
      tile_sync<kThreads>(site);
    } else {
      Points x = regrouped<kPoints>(row, scratch, thread, site);
      passes<1>(x, scratch, thread, site);
      row = regrouped<kOwn>(x, scratch, thread, site);
    }
  }
};

// The inverse is the forward transform with real and imaginary parts exchanged on both sides.
template <bool Inverse, class Tile, class Scratch>
TILEPIPE_DEVICE void transform_rows(Tile& tile, Scratch scratch, Site site) {
  using Plan = FftPlan<Mutable<Tile>>;
  using Point = typename Plan::Point;
  static_assert(!kConst<Tile>, "An FFT works in place: declare the tile without const.");
  static_assert(kSame<Scratch, typename Plan::Scratch>,
                "This scratch is for another tile: pass the view of FftScratch<this tile's type>.");
  const auto oriented = [](Point z) { return Inverse ? Point{z.im, z.re} : z; };
  TILEPIPE_UNROLL
  for (int first = 0; first < Tile::kRows * Plan::kOwn; first += Plan::kOwn) {
    Vector<Point, Plan::kOwn> row;
    TILEPIPE_UNROLL
    for (int i = 0; i < Plan::kOwn; ++i) row[i] = oriented(tile.values[first + i]);
    Plan::forward(row, scratch, site);
    TILEPIPE_UNROLL
    for (int i = 0; i < Plan::kOwn; ++i) tile.values[first + i] = oriented(row[i]);
  }
}

}  // namespace detail

// The shared memory that the FFTs of a `BlockTile` pass through. Tiles with rows alike can share
// it.
template <class Tile> struct FftScratch : detail::FftPlan<Tile>::Scratch::Storage {};

// `scratch` is the view of an `FftScratch<Tile>`.
template <class Tile, class Scratch>
TILEPIPE_DEVICE void tile_fft(Tile& tile, Scratch scratch, Site site = Site::here()) {
  detail::transform_rows<false>(tile, scratch, site);
}

// The same with e^(+2 pi i k n / N), and no division by N.
template <class Tile, class Scratch>
TILEPIPE_DEVICE void tile_ifft(Tile& tile, Scratch scratch, Site site = Site::here()) {
  detail::transform_rows<true>(tile, scratch, site);
}

}  // namespace tilepipe
