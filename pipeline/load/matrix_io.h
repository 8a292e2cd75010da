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
#include <tilepipe/pipeline/load/tile_copy.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/cp_async.h>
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

// Whether every 16 bytes along a row of the tile are adjacent and aligned.
template <class Tile> constexpr bool has_pieces() {
  constexpr int kBytes = sizeof(typename Tile::Element);
  return kBytes <= 4 && Tile::kRows * kBytes % 4 == 0 && TmaBox::of(Tile::kLayout, kBytes).rows > 0;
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

template <isa::TmaReduce Op, class T> constexpr void check_reduction() {
  constexpr bool kInteger = kSame<T, i32>;
  constexpr bool kOrders = Op == isa::TmaReduce::kMin || Op == isa::TmaReduce::kMax;
  static_assert(Op == isa::TmaReduce::kNone || kInteger || (sizeof(T) == 2 && kOrders) ||
                    (Op == isa::TmaReduce::kAdd && (sizeof(T) == 2 || kSame<T, float>)),
                "TMA has no such reduction: f32 adds, bf16 and f16 also take kMin and kMax, and "
                "i32 takes all.");
}

// What a box has that TMA fills alone, with no multicast.
template <class Tile> struct WholeTileBox {
  static constexpr int kTmaBytes = Tile::kSize * static_cast<int>(sizeof(typename Tile::Element));
  static constexpr Multicast kMulticast{};

  template <int Threads, class Target>
  constexpr void copy_by_threads(Target /*tile*/, int /*thread*/) const {}
};

}  // namespace detail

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
    isa::L2Policy policy = isa::L2Policy::kNormal;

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
          isa::tma_load(to, map, coords, full.address, policy, site);
        } else {
          isa::tma_load_multicast(to, map, coords, full.address, Shared.mask(rank), policy, site);
        }
      }
    }
    template <int Threads, class Target>
    constexpr void copy_by_threads(Target /*tile*/, int /*thread*/) const {}
  };

  // The tile whose first element is at (row, col). The column is a multiple of 16 bytes.
  constexpr Box at(int row, int col, int batch = 0, Site site = Site::here()) const {
    return {map, {row, col}, batch, site, policy};
  }
  TILEPIPE_DEVICE void prefetch() const { isa::prefetch_tensormap(map); }
};

// The same for a matrix that TMA cannot address: the producer's threads copy it. Several times
// slower.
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
      if constexpr (detail::has_pieces<Tile>()) {
        copy_pieces<Threads>(tile, thread);
      } else {
        copy_elements<Threads>(tile, thread);
      }
    }

   private:
    template <int Threads> TILEPIPE_DEVICE void copy_pieces(Tile tile, int thread) const {
      using T = typename Tile::Element;
      using Copy = TileCopy<T, Tile::kRows, Tile::kCols, Threads>;
      Copy{matrix, origin, batch, site}.run(thread, [&](Coord at, typename Copy::Piece piece) {
        if constexpr (detail::kSame<T, tf32>) {
          TILEPIPE_UNROLL
          for (int i = 0; i < 4; ++i)
            piece[i] = bit_cast<u32>(detail::as_tma_loads(bit_cast<T>(piece[i])));
        }
        tile(at.row, at.col, site).template as<u32>().store(piece, site);
      });
    }
    template <int Threads> TILEPIPE_DEVICE void copy_elements(Tile tile, int thread) const {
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

// For a small tile of 4-byte elements at any strides, such as scales. The producer's threads start
// the copies and go on without waiting, so one warp keeps up with TMA. Read it with ordinary loads.
// It suits a vector whose length is no multiple of 16 bytes, and gives zeros past the edges.
template <class Tile> struct AsyncSource : GlobalMatrix<const typename Tile::Element> {
  struct Box {
    static constexpr int kTmaBytes = 0;
    static constexpr bool kAsync = true;
    static constexpr Multicast kMulticast{};

    const AsyncSource& matrix;
    Coord origin;
    int batch;
    Site site;

    template <class Target>
    constexpr void start_tma(Target /*tile*/, MbarPtr /*full*/, int /*rank*/) const {}
    template <int Threads> TILEPIPE_DEVICE void copy_by_threads(Tile tile, int thread) const {
      static_assert(sizeof(typename Tile::Element) == 4, "An AsyncSource has 4-byte elements.");
      TILEPIPE_UNROLL
      for (int first = 0; first < Tile::kSize; first += Threads) {
        const auto index = static_cast<u32>(first + thread);
        const Coord to = Tile::kCols % Threads == 0
                             ? Coord{first / Tile::kCols, first % Tile::kCols + thread}
                             : Coord{static_cast<int>(index / Tile::kCols),
                                     static_cast<int>(index % Tile::kCols)};
        const Coord from = origin + to;
        if (Tile::kSize % Threads == 0 || index < Tile::kSize) {
          isa::cp_async<4>(tile(to.row, to.col, site), matrix(from.row, from.col, batch),
                           matrix.contains(from.row, from.col), site);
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
    reduce<isa::TmaReduce::kNone>(tile, row, col, batch, site);
  }
  // The same, but each element is combined atomically with what the matrix holds. Sums of floats
  // from several blocks depend on their order.
  template <isa::TmaReduce Op = isa::TmaReduce::kAdd, class Source>
  TILEPIPE_DEVICE void reduce(Source tile, int row, int col, int batch = 0,
                              Site site = Site::here()) const {
    detail::check_same_tile<Source, Tile, 1>();
    detail::check_reduction<Op, typename Tile::Element>();
    constexpr int kBoxCols = kAccess.box.cols;
    TILEPIPE_UNROLL
    for (int panel = 0; panel < Tile::kCols; panel += kBoxCols) {
      isa::tma_store<Op>(map, {col + panel, row, batch},
                         tile.ptr + offset_in<Source::kLayout>(0, panel), site);
    }
    isa::tma_store_commit();
  }
  // Waits until all but the last `Pending` of this thread's stores have read their tiles.
  template <int Pending = 0> TILEPIPE_DEVICE static void wait_read(Site site = Site::here()) {
    isa::tma_store_wait_read<Pending>(site);
  }
  // The same until they have written global memory, before a flag tells another block.
  template <int Pending = 0> TILEPIPE_DEVICE static void wait_written(Site site = Site::here()) {
    isa::tma_store_wait<Pending>(site);
  }
  TILEPIPE_DEVICE void prefetch() const { isa::prefetch_tensormap(map); }
};

// For an epilogue's matrix whose columns are adjacent, with any length and stride of its rows. TMA
// may store only its first `tma_cols` columns.
template <class Tile> struct RaggedSink : TmaSink<Tile> {
  static constexpr MatrixAccess kAccess{
      TmaSink<Tile>::kAccess.dtype, MatrixAccess::Way::kRaggedStore, TmaSink<Tile>::kAccess.box};

  TILEPIPE_DEVICE void prefetch() const {
    if (this->tma_cols > 0) isa::prefetch_tensormap(this->map);
  }
};

// Fetches the matrices' tensor maps ahead of their first use. Every thread calls it, before wiring.
template <class... Matrices> TILEPIPE_DEVICE void prefetch(const Matrices&... matrices) {
  if (isa::warp_index() == 0 && isa::elect_one()) (matrices.prefetch(), ...);
}

}  // namespace tilepipe
