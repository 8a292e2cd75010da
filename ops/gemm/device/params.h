// The parameters of the GEMM kernels of every architecture, and the sources that they hold.
#pragma once

#include <tilepipe/ops/gemm/device/config.h>
#include <tilepipe/ops/gemm/device/fused.h>
#include <tilepipe/pipeline/load/source_views.h>
#include <tilepipe/pipeline/schedule/carry.h>

namespace tilepipe::detail {

// The host fills these with plain handles, since it has the config only as a run-time value.
template <class A = MatrixHandle, class B = MatrixHandle, class D = MatrixHandle,
          class SFA = MatrixHandle, class SFB = MatrixHandle>
struct GemmParams {
  A a;      // [M, K]
  B b;      // [N, K]
  D d;      // [M, N]
  SFA sfa;  // [K / 128, M]
  SFB sfb;  // [N / 128, K / 128], or [K / 128, N]
  WorkSchedule schedule;
  EpilogueParams epilogue;
  bool constant_weights;
  // The stages that a swapped block has yet to load as it lets the next kernel start. -1 is at
  // once.
  int lead;
  // With `windows`: the row and the column of K where a repacked piece of an operand starts.
  Coord a_origin;
  Coord b_origin;
  CarriedSums carry;
};

// The rows of A and of B at which this block's stages start, for the tile at `origin` of a product
// with `n` columns.
template <GemmConfig C> TILEPIPE_DEVICE Coord held_origin(Coord origin, [[maybe_unused]] int n) {
  if constexpr (!C.paired) return origin;
  constexpr bool kSwapped = C.swapped();
  constexpr bool kHalves = C.halves();
  const int odd = isa::block_index() & 1;
  if constexpr (kSwapped) return {origin.row + odd * (C.tile_m / 2), origin.col};
  return {origin.row, kHalves ? (origin.col + odd * n) >> 1 : origin.col + odd * (C.tile_n / 2)};
}

template <class Tile, bool ByTma, Multicast Shared = Multicast{}>
using Source = Select<ByTma, TmaSource<Tile, Shared>, StridedSource<Tile>>;

template <class Tile, bool ByTma>
using ScaleSource = Select<ByTma, TmaSource<Tile>, AsyncSource<Tile>>;

// `Stored` is the tile as the matrix is stored.
template <class Stored, bool ByTma, Multicast Shared, bool Transposed, bool Halves>
struct OperandOf {
  using Tile = Select<Transposed, decltype(Stored{}.transposed()), Stored>;

  static constexpr auto pick() {
    if constexpr (Transposed) {
      return Identity<TransposedSource<TmaSource<Stored, Shared>>>{};
    } else if constexpr (Halves) {
      return Identity<HalvesSource<Source<HalfOf<Stored>, ByTma, Shared>>>{};
    } else {
      return Identity<Source<Stored, ByTma, Shared>>{};
    }
  }
  using From = typename decltype(pick())::Type;
};

}  // namespace tilepipe::detail
