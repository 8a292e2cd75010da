// The two kinds of tile that block-wide operations take.
//
//   struct Smem { TileStorage<float, 32, 32> a; };
//   const auto a = smem.a.view();           // In shared memory: any `SMemTile` will do
//   BlockTile<Complex<float>, 1, 1024> x;   // In registers, spread over the block's threads
//
// Every thread of the block makes each call. An operation on a shared tile ends with a barrier, so
// the next may start at once; after touching elements yourself, call `tile_sync`. Operations take
// the block's size as their first template argument, which is the module's `block_dim` by default.
#pragma once

#include <tilepipe/ops/tile/device/numbers.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/isa/options.h>
#include <tilepipe/runtime/isa/thread.h>

namespace tilepipe {

// The module's `block_dim`.
inline constexpr int kBlockDim = kModuleOptions.block_dim;

namespace detail {

// Rows lie an odd multiple of 16 bytes apart, so eight of them meet in no bank.
template <class T, int Rows, int Cols> struct PaddedTile {
  static_assert(Rows >= 1 && Cols >= 1, "A tile has at least one row and one column.");
  static constexpr int kSize = sizeof(T);
  static constexpr int kPitch =
      Rows == 1 || Cols * kSize <= 16 ? Cols : (ceil_div(Cols * kSize, 16) | 1) * 16 / kSize;
  static constexpr Layout kLayout =
      Layout::tuple(Layout::leaf(Rows, kPitch), Layout::leaf(Cols, 1));
  using View = SMemTile<T, kLayout>;
  using Storage = SMemStorage<View, Rows * kPitch * kSize, 16>;
};

// A spread says which element is a thread's i-th. One outside the tile is nobody's, which cannot
// happen if `kFull`. This one deals the elements out in row-major order.
template <int Rows, int Cols, int Threads> struct Cyclic {
  static constexpr int kRows = Rows;
  static constexpr int kCols = Cols;
  static constexpr int kThreads = Threads;
  static constexpr int kCount = ceil_div(Rows * Cols, Threads);
  static constexpr bool kFull = Rows * Cols % Threads == 0;
  // Whether all threads' elements lie alike around their first.
  static constexpr bool kRegular = Cols % Threads == 0 || Threads % Cols == 0;

  static constexpr Coord coord(int thread, int i) {
    const auto element = static_cast<u32>(thread + i * Threads);
    return {static_cast<int>(element / Cols), static_cast<int>(element % Cols)};
  }
};

template <class Spread> constexpr bool holds(Coord at) {
  return Spread::kFull || (at.row < Spread::kRows && at.col < Spread::kCols);
}

template <int Threads> TILEPIPE_DEVICE int tile_thread(Site site) {
  static_assert(Threads >= 1 && Threads <= kMaxBlockThreads, "A block has 1 to 1024 threads.");
  isa::require(isa::block_threads() == Threads,
               "a tile operation was compiled for another block size: give kShape kBlockDim "
               "threads, or give the operation the kernel's threads as a template argument",
               site);
  // The remainder tells the compiler the range, so that most offsets become constants.
  return static_cast<int>(static_cast<u32>(isa::thread_index()) % Threads);
}

}  // namespace detail

// A row-major tile for a kernel's `Smem`, padded against bank conflicts. A vector is one column.
template <class T, int Rows, int Cols = 1>
struct TileStorage : detail::PaddedTile<T, Rows, Cols>::Storage {};

// A tile in registers. `Spread` is how the threads share it; `BlockTile` names the usual one.
template <class T, class SpreadType> struct SpreadTile {
  using Element = T;
  using Spread = SpreadType;
  static constexpr int kRows = Spread::kRows;
  static constexpr int kCols = Spread::kCols;
  static_assert(kRows >= 1 && kCols >= 1, "A tile has at least one row and one column.");

  T values[Spread::kCount] = {};  // This thread's.
};

// Thread t holds elements t, t + Threads and so on, in row-major order.
template <class T, int Rows, int Cols, int Threads = kBlockDim>
using BlockTile = SpreadTile<T, detail::Cyclic<Rows, Cols, Threads>>;

// Orders the block's accesses to shared tiles.
template <int Threads = kBlockDim> TILEPIPE_DEVICE void tile_sync(Site site = Site::here()) {
  if constexpr (Threads == kWarpThreads) {
    isa::sync_warp(site);
  } else {
    isa::sync_block(site);
  }
}

namespace detail {

template <class Tile> struct BareOf : WithoutConst<Tile> {};
template <class Tile> struct BareOf<Tile&> : WithoutConst<Tile> {};
template <class Tile> using Bare = typename BareOf<Tile>::Type;

template <class Tile> inline constexpr bool kInRegisters = false;
template <class T, class Spread> inline constexpr bool kInRegisters<SpreadTile<T, Spread>> = true;
template <class Tile> inline constexpr bool kInShared = false;
template <class T, Layout L> inline constexpr bool kInShared<TensorView<SharedPtr<T>, L>> = true;

// The checks are classes, which a compiler instantiates at once, so their sentence comes first.
template <class Tile> struct CheckedTile {
  static_assert(kInShared<Tile> || kInRegisters<Tile>,
                "This is no tile: pass a BlockTile, or the view() of a TileStorage.");
  using Element = Mutable<typename Tile::Element>;
};
template <class Tile> using ValueOf = typename CheckedTile<Tile>::Element;

template <class... Tiles> struct AllTiles {
  static constexpr bool kChecked = (!kSame<ValueOf<Tiles>, void> && ...);
};
template <class... Tiles> struct AllShared : AllTiles<Tiles...> {
  static_assert((!kInRegisters<Tiles> && ...),
                "This operation takes shared tiles: tile_copy the registers to one first.");
};

template <class A, class B>
inline constexpr bool kSameShape = A::kRows == B::kRows && A::kCols == B::kCols;

template <class T, class Spread> inline constexpr int kRun<SpreadTile<T, Spread>> = 1;

// A shared tile as libmathdx is told of it. A leading dimension of 0 means that it cannot be.
struct PlainMatrix {
  int dtype = 0;
  int row_major = 0;
  int leading = 0;

  static constexpr PlainMatrix of(DType type, const Layout& layout) {
    const Layout down = coalesce(layout.mode(0));
    const Layout along = coalesce(layout.mode(1));
    if (layout.swizzle.bits > 0 || down.leaves > 1 || along.leaves > 1) return {};
    const auto lines_of = [&](int row_major, const Layout& lines, const Layout& line) {
      const int leading = lines.size() == 1 ? line.size() : lines.stride[0];
      const bool fits = (line.size() == 1 || line.stride[0] == 1) && leading >= line.size();
      return PlainMatrix{static_cast<int>(type), row_major, fits ? leading : 0};
    };
    const PlainMatrix rows = lines_of(1, down, along);
    return rows.leading > 0 ? rows : lines_of(0, along, down);
  }
};
template <class Tile>
inline constexpr PlainMatrix kPlain =
    PlainMatrix::of(kDTypeOf<typename Tile::Element>, Tile::kLayout);

}  // namespace detail
}  // namespace tilepipe
