// ldmatrix and stmatrix: 1, 2 or 4 matrices of 8 rows by 16 bytes between shared memory and a
// warp's registers. Lane 8m + r points at row r of matrix m. Register m of lane l is bytes
// 4 * (l % 4) onwards of row l / 4; `Transposed` exchanges rows and 16-bit columns.
#pragma once

#include <tilepipe/runtime/isa/memory.h>
#include <tilepipe/runtime/isa/ptx_text.h>

namespace tilepipe::isa {
namespace detail {

constexpr Text matrix_suffix(int count, bool transposed, bool spreads_nibbles = false) {
  if (spreads_nibbles) return Text{} + ".sync.aligned.m8n16.x" + count + ".shared.b8x16.b4x16_p64";
  return Text{} + ".sync.aligned.m8n8.x" + count + (transposed ? ".trans" : "") + ".shared.b16";
}

template <int Count, bool Transposed, bool SpreadsNibbles, class T>
TILEPIPE_DEVICE Vector<u32, Count> load_matrices(SharedPtr<T> row, Site site) {
  static_assert(Count == 1 || Count == 2 || Count == 4, "ldmatrix moves 1, 2 or 4 matrices.");
  Vector<u32, Count> v{};
  row.lease.note_load();
#if TILEPIPE_GPU
  using Suffix = Spelled<matrix_suffix(Count, Transposed, SpreadsNibbles)>;
  if constexpr (Count == 1) {
    asm volatile("ldmatrix%2 {%0}, [%1];"
                 : "=r"(v[0])
                 : "r"(row.address), "C"(Suffix::kChars)
                 : "memory");
  } else if constexpr (Count == 2) {
    asm volatile("ldmatrix%3 {%0, %1}, [%2];"
                 : "=r"(v[0]), "=r"(v[1])
                 : "r"(row.address), "C"(Suffix::kChars)
                 : "memory");
  } else {
    asm volatile("ldmatrix%5 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "r"(row.address), "C"(Suffix::kChars)
                 : "memory");
  }
#else
  simulator().move_matrices(
      {false, Transposed, Count, row.address, row.lease.id, v.values, SpreadsNibbles}, site);
#endif
  return v;
}

}  // namespace detail

template <int Count, bool Transposed = false, class T>
TILEPIPE_DEVICE Vector<u32, Count> ldmatrix(SharedPtr<T> row, Site site = Site::here()) {
  return detail::load_matrices<Count, Transposed, false>(row, site);
}

// Blackwell only. A row is 16 nibbles and then 8 unused bytes, and each nibble arrives in the low
// half of a byte. An MMA wants e2m1 two bits higher.
template <int Count, class T>
TILEPIPE_DEVICE Vector<u32, Count> ldmatrix_nibbles(SharedPtr<T> row, Site site = Site::here()) {
  return detail::load_matrices<Count, false, true>(row, site);
}

template <bool Transposed = false, class T, int Count>
TILEPIPE_DEVICE void stmatrix(SharedPtr<T> row, Vector<u32, Count> v, Site site = Site::here()) {
  static_assert(Count == 1 || Count == 2 || Count == 4, "stmatrix moves 1, 2 or 4 matrices.");
  static_assert(!tilepipe::detail::kConst<T>, "stmatrix needs a tile that this role produces.");
#if TILEPIPE_GPU
  using Suffix = detail::Spelled<detail::matrix_suffix(Count, Transposed)>;
  if constexpr (Count == 1) {
    asm volatile("stmatrix%0 [%1], {%2};" ::"C"(Suffix::kChars), "r"(row.address), "r"(v[0])
                 : "memory");
  } else if constexpr (Count == 2) {
    asm volatile("stmatrix%0 [%1], {%2, %3};" ::"C"(Suffix::kChars), "r"(row.address), "r"(v[0]),
                 "r"(v[1])
                 : "memory");
  } else {
    asm volatile("stmatrix%0 [%1], {%2, %3, %4, %5};" ::"C"(Suffix::kChars), "r"(row.address),
                 "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3])
                 : "memory");
  }
#else
  detail::simulator().move_matrices({true, Transposed, Count, row.address, row.lease.id, v.values},
                                    site);
#endif
}

// Transposes an 8 x 8 matrix of 16-bit elements in a warp's registers. Before and after, lane l
// holds columns 2 * (l % 4) and the next of row l / 4. All 32 lanes must make the same call.
TILEPIPE_DEVICE u32 movmatrix(u32 pair, Site site = Site::here()) {
#if TILEPIPE_GPU
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
#else
  return detail::simulator().across_warp(detail::WarpOp::kTranspose, pair, site);
#endif
}

}  // namespace tilepipe::isa
