// `TensorView`: a pointer and a compile-time layout. The pointer's type carries the element type
// and the address space, and does the loads and stores.
//
//   auto mine = tile.vectors<4>().distribute<Layout::row_major(4, 8)>(lane);
//   Vector<float, 4> four = mine(i, j).load<4>();
//
// Kernels use `SharedPtr` and `GlobalPtr` from runtime/isa/memory.h. A pointer type needs
// `Element`, `ReadOnly`, `+`, `swizzled<S>()` and `require(condition, sentence, site)`.
#pragma once

#include <tilepipe/layout/algebra.h>
#include <tilepipe/layout/base.h>
#include <tilepipe/layout/layout.h>

namespace tilepipe {

template <class Ptr, Layout L> struct TensorView {
  using Element = typename Ptr::Element;
  using ReadOnly = TensorView<typename Ptr::ReadOnly, L>;
  static constexpr Layout kLayout = L;
  static constexpr int kSize = L.size();
  static constexpr int kRows = L.mode(0).size();
  static constexpr int kCols = kSize / kRows;

  Ptr ptr;  // To offset 0, before the swizzle.

  // A pointer to one element.
  constexpr Ptr operator()(int index, Site site = Site::here()) const {
    Ptr::require(index >= 0 && index < kSize, "the index is outside its view", site);
    return (ptr + offset_in<L>(index)).template swizzled<L.swizzle>();
  }
  constexpr Ptr operator()(int row, int col, Site site = Site::here()) const {
    Ptr::require(row >= 0 && row < kRows && col >= 0 && col < kCols,
                 "the row or the column is outside its view", site);
    return (ptr + offset_in<L>(row, col)).template swizzled<L.swizzle>();
  }

  constexpr ReadOnly read_only() const { return {ptr}; }
  constexpr auto transposed() const { return TensorView<Ptr, transpose(L)>{ptr}; }

  // Tile (i, j) of the view cut into tiles of Rows x Cols.
  template <int Rows, int Cols> constexpr auto tile(int i, int j, Site site = Site::here()) const {
    static_assert(kRows % Rows == 0 && kCols % Cols == 0,
                  "The tile does not divide the view: choose a tile shape that does.");
    Ptr::require(i >= 0 && i < kRows / Rows && j >= 0 && j < kCols / Cols,
                 "the tile is outside its view", site);
    return part<within(Rows, Cols)>(offset_in<across(Rows, Cols)>(i, j));
  }

  // The elements of one thread, when threads arranged as `Threads` (coordinate to thread index)
  // are repeated over the view.
  template <Layout Threads> constexpr auto distribute(int thread, Site site = Site::here()) const {
    constexpr int kThreadRows = Threads.mode(0).size();
    constexpr int kThreads = Threads.size();
    constexpr int kThreadCols = kThreads / kThreadRows;
    static_assert(right_inverse(Threads).size() == kThreads,
                  "A thread layout must number its threads from 0 with no gap or repeat.");
    static_assert(kRows % kThreadRows == 0 && kCols % kThreadCols == 0,
                  "The threads do not divide the view: choose a thread layout that does.");
    Ptr::require(thread >= 0 && thread < kThreads, "the thread is outside the thread layout", site);
    const int place = offset_in<right_inverse(Threads)>(thread);
    return part<across(kThreadRows, kThreadCols)>(
        offset_in<within(kThreadRows, kThreadCols)>(place));
  }

  // The first element of every run of N columns, for `load<N>` and `store<N>`.
  template <int N> constexpr auto vectors() const {
    static_assert(N == 1 || coalesce(within(1, N)) == Layout::leaf(N, 1).swizzled(L.swizzle),
                  "These columns are not adjacent in memory: use a shorter vector.");
    return part<across(1, N)>(0);
  }

 private:
  static constexpr Layout within(int rows, int cols) {
    return zipped_divide(L, Tiler::of_shape(rows, cols)).mode(0).swizzled(L.swizzle);
  }
  static constexpr Layout across(int rows, int cols) {
    return zipped_divide(L, Tiler::of_shape(rows, cols)).mode(1).swizzled(L.swizzle);
  }
  template <Layout Part> constexpr TensorView<Ptr, Part> part(int offset) const {
    return {ptr + offset};
  }
};

}  // namespace tilepipe
