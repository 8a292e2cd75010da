// Tensors of 2 to 5 dimensions as members of `Params`, which TMA moves in boxes.
//
//   TmaTensorSource<ATile, 1, 8, 16> image;  // [N, H, W, C]: the tile's rows are 8 x 16 pixels
//   producer.acquire().load(p.image.at({n, y - 1, x - 1, channel}));
//
// The last dimension runs along the tile's columns. `Extents` are the box's in the others,
// outermost first, and it fills the tile's rows in row-major order. What is outside the tensor
// reads as zero and is not written. A load's coordinates may be negative, and a store's may not.
// The last is a multiple of 16 bytes.
#pragma once

#include <tilepipe/pipeline/load/matrix_io.h>

namespace tilepipe {
namespace detail {

template <class Tile, MatrixAccess::Way Way, int... Extents> struct TensorOf : TensorHandle {
  static constexpr int kRank = sizeof...(Extents) + 1;
  static_assert(kRank >= 2 && kRank <= kMaxTensorRank,
                "TMA takes a tensor of 2 to 5 dimensions: give 1 to 4 extents.");
  static_assert(((Extents >= 1) && ...) && (Extents * ... * 1) == Tile::kRows,
                "The box does not fill the tile: its extents must multiply to the tile's rows.");
  static constexpr TensorAccess kAccess{
      {kDTypeOf<typename Tile::Element>, Way, CheckedBox<Tile, 1>::kBox}, kRank, {Extents...}};

  TILEPIPE_DEVICE void prefetch() const { isa::prefetch_tensormap(map); }
};

// Calls `copy(pointer, coordinates)` for each panel of a tile, innermost coordinate first.
template <class Declared, class Tile, int Rank, class F>
TILEPIPE_DEVICE void for_each_panel(Tile tile, const Vector<int, Rank>& origin, F copy) {
  check_same_tile<Tile, Declared, 1>();
  constexpr int kBoxCols = CheckedBox<Declared, 1>::kBox.cols;
  TILEPIPE_UNROLL
  for (int col = 0; col < Tile::kCols; col += kBoxCols) {
    int coords[Rank];
    TILEPIPE_UNROLL
    for (int i = 0; i < Rank; ++i) coords[i] = origin[Rank - 1 - i] + (i == 0 ? col : 0);
    copy(tile.ptr + offset_in<Tile::kLayout>(0, col), coords);
  }
}

template <int Rank, int Given> constexpr Vector<int, Rank> coordinates(const int (&given)[Given]) {
  static_assert(Given == Rank, "Give one coordinate for each dimension of the tensor.");
  Vector<int, Rank> all{};
  for (int i = 0; i < Rank; ++i) all[i] = given[i];
  return all;
}

}  // namespace detail

// Loaded by TMA. `shape` has the tensor's sizes after `bind`.
template <class Tile, int... Extents>
struct TmaTensorSource : detail::TensorOf<Tile, MatrixAccess::Way::kTmaLoad, Extents...> {
  struct Box : detail::WholeTileBox<Tile> {
    const TensorHandle& tensor;
    Vector<int, sizeof...(Extents) + 1> origin;
    Site site;

    template <class Target>
    TILEPIPE_DEVICE void start_tma(Target tile, MbarPtr full, int /*rank*/ = 0) const {
      detail::for_each_panel<Tile>(tile, origin, [&](auto to, const auto& coords) {
        isa::tma_load(to, tensor.map, coords, full.address, tensor.policy, site);
      });
    }
  };

  // The box whose first element has these coordinates, outermost first.
  template <int Rank> constexpr Box at(const int (&origin)[Rank], Site site = Site::here()) const {
    return {{}, *this, detail::coordinates<sizeof...(Extents) + 1>(origin), site};
  }
};

// Stored by TMA, as `TmaSink` is.
template <class Tile, int... Extents>
struct TmaTensorSink : detail::TensorOf<Tile, MatrixAccess::Way::kTmaStore, Extents...> {
  // One thread starts the store, as one group. The tile is in use until `wait_read` says otherwise.
  template <class Source, int Rank>
  TILEPIPE_DEVICE void store(Source tile, const int (&origin)[Rank],
                             Site site = Site::here()) const {
    reduce<isa::TmaReduce::kNone>(tile, origin, site);
  }
  // The same, but each element is combined atomically with what the tensor holds.
  template <isa::TmaReduce Op = isa::TmaReduce::kAdd, class Source, int Rank>
  TILEPIPE_DEVICE void reduce(Source tile, const int (&origin)[Rank],
                              Site site = Site::here()) const {
    detail::check_reduction<Op, typename Tile::Element>();
    detail::for_each_panel<Tile>(
        tile, detail::coordinates<sizeof...(Extents) + 1>(origin),
        [&](auto from, const auto& coords) { isa::tma_store<Op>(this->map, coords, from, site); });
    isa::tma_store_commit();
  }
  // As `TmaSink`'s. A thread's stores count together, to whichever sinks.
  template <int Pending = 0> TILEPIPE_DEVICE static void wait_read(Site site = Site::here()) {
    isa::tma_store_wait_read<Pending>(site);
  }
  template <int Pending = 0> TILEPIPE_DEVICE static void wait_written(Site site = Site::here()) {
    isa::tma_store_wait<Pending>(site);
  }
};

}  // namespace tilepipe
