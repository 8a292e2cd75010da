// A thread's share of a tile or a vector, piece by piece, for loads and stores.
#pragma once

#include <tilepipe/pipeline/registers/values.h>

namespace tilepipe::detail {

// The elements that a thread has side by side in a row.
template <class T> inline constexpr int kOwnRun = sizeof(T) == 1 ? 4 : 2;

// The tile whose `Run` elements from `first` on are the bytes of `load(first)`.
template <class T, int Cols, int Run, class F>
TILEPIPE_DEVICE RegisterTile<T, Cols> gather_runs(F load) {
  constexpr int kWords = Run * sizeof(T) / 4;
  RegisterTile<T, Cols> x;
  TILEPIPE_UNROLL
  for (int run = 0; run < Cols / 2 / Run; ++run) {
    const auto words =
        bit_cast<Vector<Select<kSame<T, float>, float, u32>, kWords>>(load(run * Run));
    TILEPIPE_UNROLL
    for (int i = 0; i < kWords; ++i) x.registers[run * kWords + i] = words[i];
  }
  return x;
}

// Calls `store(first, elements)` for each run.
template <int Run, class T, int Cols, class F>
TILEPIPE_DEVICE void scatter_runs(const RegisterTile<T, Cols>& x, Site site, F store) {
  constexpr int kWords = Run * sizeof(T) / 4;
  TILEPIPE_UNROLL
  for (int run = 0; run < Cols / 2 / Run; ++run) {
    Vector<u32, kWords> words;
    TILEPIPE_UNROLL
    for (int i = 0; i < kWords; ++i)
      words[i] = bit_cast<u32>(x.registers[{run * kWords + i, site}]);
    store(run * Run, bit_cast<Vector<T, Run>>(words));
  }
}

template <class T> TILEPIPE_DEVICE float to_float(T value) {
  return widened(Vector<T, 2>{{value, value}})[0];
}
template <class T> TILEPIPE_DEVICE T from_float(float value) {
  return narrowed<T>({{value, value}})[0];
}

// Calls `store(place, value)` for each of `RowValues` or `ColValues`, in one of the lanes that hold
// it.
template <class X, class F> TILEPIPE_DEVICE void for_each_value(const X& x, F store) {
  using Extent = ExtentOf<X>;
  if ((Extent::kRows ? own_coord(0).col : own_coord(0).row) != 0) return;
  TILEPIPE_UNROLL
  for (int slot = 0; slot < Extent::kSlots; ++slot)
    store(own_coord(Extent::element_of(slot)), x[slot]);
}

}  // namespace tilepipe::detail
