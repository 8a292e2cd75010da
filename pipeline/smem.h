// Typed arrays in shared memory. Each is a trivially copyable view of one pointer, and has a
// `Storage` type to put in a kernel's `Smem`, so that the compiler works out every offset.
//
//   using ATiles = SMemTileArray<bf16, k_major<bf16>(128, 64), 4>;
//   struct Smem { ATiles::Storage a; };
//   ATiles::Tile third = smem.a.view()[2];
#pragma once

#include <tilepipe/layout/layout.h>
#include <tilepipe/layout/tensor_view.h>
#include <tilepipe/layout/tile_layouts.h>
#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe {

// A tile in shared memory with the `Layout` L. (It is `auto`, since g++ 12 crashes on an alias
// whose `Layout` argument is computed from a template's parameter.)
template <class T, auto L> using SMemTile = TensorView<SharedPtr<T>, L>;

// The bytes behind an array. They are private: every access goes through the view.
template <class Array, int Bytes, int Alignment> class alignas(Alignment) SMemStorage {
 public:
  TILEPIPE_DEVICE Array view(Site site = Site::here()) {
    return {{isa::shared_address(bytes_, site)}};
  }

 private:
  u8 bytes_[Bytes];
};

// N elements in a row. Indexing gives a pointer, to `load` or `store` through.
template <class T, int N> struct SMemArray {
  static_assert(N >= 1, "An array has at least one element.");
  static constexpr int num_elements = N;
  static constexpr int storage_size = N * static_cast<int>(sizeof(T));
  // A size that is a multiple of 16 bytes gets that alignment, so that vector accesses work.
  using Storage =
      SMemStorage<SMemArray, storage_size, max_of<int>(alignof(T), detail::gcd(storage_size, 16))>;

  SharedPtr<T> ptr;

  constexpr SharedPtr<T> at(int index, Site site = Site::here()) const {
    isa::require_inside(index >= 0 && index < N, "the index is outside its array", site);
    return ptr + index;
  }
  constexpr SharedPtr<T> operator[](SitedIndex index) const { return at(index.value, index.site); }
};

// `Align` is a minimum, raised to the period of the layout's swizzle.
template <class T, Layout L, int N, int Align = 128> struct SMemTileArray {
  static_assert(N >= 1, "A tile array has at least one tile.");
  static_assert(Align >= alignof(T) && (Align & (Align - 1)) == 0,
                "The alignment must be a power of two, and at least the element's.");
  using Tile = SMemTile<T, L>;
  static constexpr int num_tiles = N;
  static constexpr int alignment = max_of(Align, L.swizzle.period());
  static constexpr int tile_stride_bytes =
      round_up(L.cosize() * static_cast<int>(sizeof(T)), alignment);
  static constexpr int storage_size = N * tile_stride_bytes;
  using Storage = SMemStorage<SMemTileArray, storage_size, alignment>;

  SharedPtr<T> ptr;

  constexpr Tile operator[](SitedIndex index) const {
    isa::require_inside(index.value >= 0 && index.value < N, "the index is outside its tile array",
                        index.site);
    return {{ptr.address + static_cast<u32>(index.value * tile_stride_bytes), ptr.lease}};
  }
};

namespace detail {

// The most elements of a row that one access can move, from any column that is a multiple of it.
constexpr int run_length(const Layout& layout, int element_bytes) {
  if (layout.swizzle.bits > 0 && layout.swizzle.base < 4) return 1;
  const Layout along = layout.mode(1);
  const int first = layout.leaves - along.leaves;
  int length = along.stride[0] == 1 ? gcd(along.shape[0], max_of(16 / element_bytes, 1)) : 1;
  for (int i = 0; i < layout.leaves; ++i) {
    if (i != first && layout.shape[i] > 1) length = gcd(length, layout.stride[i]);
  }
  return length;
}
template <class Tile>
inline constexpr int kRun = run_length(Tile::kLayout, sizeof(typename Tile::Element));
// The same down a column.
template <class Tile>
inline constexpr int kColumnRun =
    run_length(transpose(Tile::kLayout), sizeof(typename Tile::Element));

// N elements of a shared tile's row, from a column that is a multiple of N, in the fewest accesses.
template <int N, class Tile> TILEPIPE_DEVICE auto load_run(Tile tile, int row, int col, Site site) {
  using T = Mutable<typename Tile::Element>;
  constexpr int kPiece = gcd(N, kRun<Tile>);
  Vector<Vector<T, kPiece>, N / kPiece> pieces;
  TILEPIPE_UNROLL
  for (int i = 0; i < N / kPiece; ++i)
    pieces[i] = tile(row, col + i * kPiece, site).template load<kPiece>(site);
  return bit_cast<Vector<T, N>>(pieces);
}

template <class Tile, class T, int N>
TILEPIPE_DEVICE void store_run(Tile tile, int row, int col, Vector<T, N> run, Site site) {
  constexpr int kPiece = gcd(N, kRun<Tile>);
  const auto pieces = bit_cast<Vector<Vector<T, kPiece>, N / kPiece>>(run);
  TILEPIPE_UNROLL
  for (int i = 0; i < N / kPiece; ++i) tile(row, col + i * kPiece, site).store(pieces[i], site);
}

}  // namespace detail

// Mojo's names for the two arrays.
template <class T, int N> using SMemArrayType = SMemArray<T, N>;
template <class T, auto L, int N, int Align = 128>
using SMemTileArrayType = SMemTileArray<T, L, N, Align>;

}  // namespace tilepipe
