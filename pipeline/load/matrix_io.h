// Matrices in global memory as members of `Params`, typed by the tile that they fill or drain.
//
//   struct Params { TmaSource<ATile> a; TmaSink<OutTile> out; };
//   producer.acquire().load(p.a.at(row, col));
//   p.out.store(tile, row, col);
//
// A box may hang over any edge: what is outside reads as zero and is not written.
#pragma once

#include <tilepipe/pipeline/barrier.h>
#include <tilepipe/pipeline/cluster.h>
#include <tilepipe/pipeline/load/matrix_handle.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/cvt.h>
#include <tilepipe/runtime/isa/thread.h>
#include <tilepipe/runtime/isa/tma.h>

namespace tilepipe {
namespace detail {

// TMA rounds f32 words to tf32 as it loads them, where the tensor cores would cut them off.
template <class T> TILEPIPE_DEVICE T as_tma_loads(T value) {
  if constexpr (kSame<T, tf32>) return isa::cvt<tf32>(bit_cast<float>(value));
  return value;
}

template <class Tile, int Blocks> struct CheckedBox {
  static constexpr TmaBox kBox = TmaBox::of(Tile::kLayout, sizeof(typename Tile::Element), Blocks);
  static_assert(kBox.rows > 0,
                "The tile does not fit a TMA box: use k_major, panel_major or row_major, with at "
                "most 256 rows and rows of a multiple of 16 bytes.");
};

template <class Given, class Declared, int Blocks> constexpr void check_same_tile() {
  static_assert(kSame<Mutable<typename Given::Element>, Mutable<typename Declared::Element>> &&
                    Given::kRows == Declared::kRows && Given::kCols == Declared::kCols &&
                    CheckedBox<Given, Blocks>::kBox == CheckedBox<Declared, Blocks>::kBox,
                "This matrix was declared for another tile: give both the same tile type.");
}

}  // namespace detail

// Element by element, at any strides. `T` is const for an input.
template <class T> struct GlobalMatrix : MatrixHandle {
  static constexpr MatrixAccess kAccess{kDTypeOf<T>};

  // Unsigned, so that one comparison covers both edges.
  constexpr bool contains(int row, int col) const {
    return static_cast<u32>(row) < static_cast<u32>(rows) &&
           static_cast<u32>(col) < static_cast<u32>(cols);
  }
  constexpr GlobalPtr<T> operator()(int row, int col, int batch = 0) const {
    return GlobalPtr<T>{address} + (batch * batch_stride + row * row_stride + col * col_stride);
  }
  // Whether N elements from a column that is a multiple of N can move in one access.
  template <int N> constexpr bool has_vectors() const {
    return col_stride == 1 && address % (N * sizeof(T)) == 0 &&
           (rows == 1 || row_stride % N == 0) && (batches == 1 || batch_stride % N == 0);
  }

  // N elements of a row from a column that is a multiple of N, with zeros past the edges.
  template <int N>
  TILEPIPE_DEVICE Vector<detail::Mutable<T>, N> load(int row, int col, int batch = 0,
                                                     Site site = Site::here()) const {
    if (has_vectors<N>() && contains(row, col + N - 1)) {
      return (*this)(row, col, batch).template load<N>(site);
    }
    Vector<detail::Mutable<T>, N> values{};
    TILEPIPE_UNROLL
    for (int i = 0; i < N; ++i) {
      if (contains(row, col + i)) values[i] = (*this)(row, col + i, batch).load(site);
    }
    return values;
  }

  // The same the other way, dropping what is past the edges.
  template <int N>
  TILEPIPE_DEVICE void store(const Vector<detail::Mutable<T>, N>& values, int row, int col,
                             int batch = 0, Site site = Site::here()) const {
    if (has_vectors<N>() && contains(row, col + N - 1)) {
      return (*this)(row, col, batch).store(values, site);
    }
    TILEPIPE_UNROLL
    for (int i = 0; i < N; ++i) {
      if (contains(row, col + i)) (*this)(row, col + i, batch).store(values[i], site);
    }
  }

  TILEPIPE_DEVICE void prefetch() const {}
};

// Loaded by TMA. With `Shared`, the blocks that want the same tile each fetch a slice for all.
template <class Tile, Multicast Shared = Multicast{}> struct TmaSource : MatrixHandle {
  static constexpr MatrixAccess kAccess{kDTypeOf<typename Tile::Element>,
                                        MatrixAccess::Way::kTmaLoad,
                                        detail::CheckedBox<Tile, Shared.blocks>::kBox};

  struct Box {
    static constexpr int kTmaBytes = Tile::kSize * static_cast<int>(sizeof(typename Tile::Element));
    static constexpr Multicast kMulticast = Shared;

    const TensorMap& map;
    Coord origin;
    int batch;
    Site site;

    template <class Target>
    TILEPIPE_DEVICE void start_tma(Target tile, MbarPtr full, [[maybe_unused]] int rank = 0) const {
      detail::check_same_tile<Target, Tile, Shared.blocks>();
      constexpr TmaBox kBox = kAccess.box;
      const int row = Shared.position(rank) * kBox.rows;
      TILEPIPE_UNROLL
      for (int col = 0; col < Tile::kCols; col += kBox.cols) {
        const auto to = tile.ptr + offset_in<Target::kLayout>(row, col);
        const int coords[] = {origin.col + col, origin.row + row, batch};
        if constexpr (Shared.blocks == 1) {
          isa::tma_load(to, map, coords, full.address, site);
        } else {
          isa::tma_load_multicast(to, map, coords, full.address, Shared.mask(rank), site);
        }
      }
    }
    template <int Threads, class Target>
    constexpr void copy_by_threads(Target /*tile*/, int /*thread*/) const {}
  };

  // The tile whose first element is at (row, col). The column is a multiple of 16 bytes.
  constexpr Box at(int row, int col, int batch = 0, Site site = Site::here()) const {
    return {map, {row, col}, batch, site};
  }
  TILEPIPE_DEVICE void prefetch() const { isa::prefetch_tensormap(map); }
};

// The same for a matrix that TMA cannot address: the producer's threads copy it. Much slower.
template <class Tile> struct StridedSource : GlobalMatrix<const typename Tile::Element> {
  struct Box {
    static constexpr int kTmaBytes = 0;
    static constexpr Multicast kMulticast{};

    const StridedSource& matrix;
    Coord origin;
    int batch;
    Site site;

    template <class Target>
    constexpr void start_tma(Target /*tile*/, MbarPtr /*full*/, int /*rank*/) const {}
    template <int Threads, class Target>
    TILEPIPE_DEVICE void copy_by_threads(Target tile, int thread) const {
      static_assert(detail::kSame<Target, Tile>,
                    "This matrix was declared for another tile: give both the same tile type.");
      constexpr int kRounds = ceil_div(Tile::kSize, Threads);
      constexpr int kInFlight = detail::gcd(kRounds, 4);  // Loads ahead of the first store.
      TILEPIPE_NO_UNROLL
      for (int first = thread; first < Tile::kSize; first += kInFlight * Threads) {
        typename Tile::Element values[kInFlight] = {};
        TILEPIPE_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const int index = first + i * Threads;
          const Coord from = origin + Coord{index / Tile::kCols, index % Tile::kCols};
          if (index < Tile::kSize && matrix.contains(from.row, from.col)) {
            values[i] = detail::as_tma_loads(matrix(from.row, from.col, batch).load(site));
          }
        }
        TILEPIPE_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const int index = first + i * Threads;
          if (index < Tile::kSize)
            tile(index / Tile::kCols, index % Tile::kCols, site).store(values[i], site);
        }
      }
    }
  };

  constexpr Box at(int row, int col, int batch = 0, Site site = Site::here()) const {
    return {*this, {row, col}, batch, site};
  }
};

// Stored by TMA. `bind` refuses a matrix whose rows TMA would overrun.
template <class Tile> struct TmaSink : MatrixHandle {
  static constexpr MatrixAccess kAccess{kDTypeOf<typename Tile::Element>,
                                        MatrixAccess::Way::kTmaStore,
                                        detail::CheckedBox<Tile, 1>::kBox};

  // One thread starts the store, as one group. The tile is in use until `wait_read` says otherwise.
  template <class Source>
  TILEPIPE_DEVICE void store(Source tile, int row, int col, int batch = 0,
                             Site site = Site::here()) const {
    detail::check_same_tile<Source, Tile, 1>();
    constexpr int kBoxCols = kAccess.box.cols;
    TILEPIPE_UNROLL
    for (int panel = 0; panel < Tile::kCols; panel += kBoxCols) {
      isa::tma_store(map, {col + panel, row, batch},
                     tile.ptr + offset_in<Source::kLayout>(0, panel), site);
    }
    isa::tma_store_commit();
  }
  // Waits until all but the last `Pending` of this thread's stores have read their tiles.
  template <int Pending = 0> TILEPIPE_DEVICE static void wait_read(Site site = Site::here()) {
    isa::tma_store_wait_read<Pending>(site);
  }
  TILEPIPE_DEVICE void prefetch() const { isa::prefetch_tensormap(map); }
};

// Fetches the matrices' tensor maps ahead of their first use. Every thread calls it, before wiring.
template <class... Matrices> TILEPIPE_DEVICE void prefetch(const Matrices&... matrices) {
  if (isa::warp_index() == 0 && isa::elect_one()) (matrices.prefetch(), ...);
}

}  // namespace tilepipe
