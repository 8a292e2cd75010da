// A matrix in global memory that threads load and store themselves.
#pragma once

#include <tilepipe/pipeline/load/matrix_handle.h>
#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe {

template <class T> struct GlobalMatrix;

// A place in a `GlobalMatrix`, where a warp's tile or vector starts: see global_io.h.
template <class T, bool Transposed = false> struct GlobalWindow {
  const GlobalMatrix<T>& matrix;
  Coord origin;
  int batch;

  // From the same element, with a tile's rows along the matrix's columns.
  constexpr GlobalWindow<T, !Transposed> transposed() const { return {matrix, origin, batch}; }
  // Where a tile's element is in the matrix.
  constexpr Coord place_of(Coord at) const {
    return origin + (Transposed ? Coord{at.col, at.row} : at);
  }
};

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
  constexpr GlobalWindow<T> window(int row, int col, int batch = 0) const {
    return {*this, {row, col}, batch};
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

}  // namespace tilepipe
