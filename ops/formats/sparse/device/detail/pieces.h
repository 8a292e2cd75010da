// What the kernels that stream a 2:4 matrix share.
//
// They work on pieces of 32 dense bytes. A piece is one sector of the dense matrix and one 16-byte
// access of the values, so a warp that takes neighbouring pieces moves whole cache lines.
#pragma once

#include <tilepipe/ops/formats/sparse/device/detail/groups.h>
#include <tilepipe/pipeline/dependent_launch.h>
#include <tilepipe/pipeline/load/matrix_io.h>

namespace tilepipe::detail {

// The elements of a row that one thread takes at a time.
inline constexpr int kRunElements = 32;

template <class Matrix = MatrixHandle> struct PieceParams {
  Matrix dense;
  Matrix values;  // For the pruner, its output.
  MetadataMatrix meta;
  GlobalPtr<u64> error_word;
  int block_rows;
  int block_runs;  // In each of its rows.
  int blocks_per_row;
  NumberKind kind;
  bool aligned;  // Whole pieces can move as vectors.
};

template <int Bytes> struct Pieces {
  using Group = SparseGroup<Bytes>;
  using Element = typename Group::Element;
  using Params = PieceParams<GlobalMatrix<Element>>;
  struct Smem {};
  static constexpr int kThreads = 256;
  static constexpr BlockShape kShape{
      .threads = kThreads, .blocks_per_sm = 4, .overlaps_previous = true};

  static constexpr int kElements = 32 / Bytes;
  static constexpr int kGroups = kElements / Group::kSize;
  static constexpr int kPerRun = kRunElements / kElements;
  using Half = Vector<Element, kElements / 2>;
  using Dense = Vector<typename Group::Dense, kGroups>;
  using Kept = Vector<typename Group::Kept, kGroups>;

  // A thread's pieces, which alternate with those of the other threads in its row.
  struct Run {
    int row;
    int first_col;
    int step;

    constexpr int col(int piece) const { return first_col + piece * step; }
  };

  template <class Visit> TILEPIPE_DEVICE static void for_each_run(const Params& p, Visit visit) {
    const auto block = static_cast<u32>(isa::block_index());
    const auto across = static_cast<u32>(p.blocks_per_row);
    const int top = static_cast<int>(block / across) * p.block_rows;
    const int left = static_cast<int>(block % across) * p.block_runs * kRunElements;
    const auto runs = static_cast<u32>(p.block_runs);
    const u32 count = static_cast<u32>(min_of(p.block_rows, p.dense.rows - top)) * runs;
    wait_for_previous_kernel();
    TILEPIPE_NO_UNROLL
    for (auto run = static_cast<u32>(isa::thread_index()); run < count; run += kThreads) {
      visit(Run{top + static_cast<int>(run / runs), left + static_cast<int>(run % runs) * kElements,
                p.block_runs * kElements});
    }
  }

  // With any strides, and zeros past the edge.
  TILEPIPE_DEVICE static Dense load(const GlobalMatrix<Element>& from, int row, int col) {
    return bit_cast<Dense>(
        Vector<Half, 2>{{from.template load<kElements / 2>(row, col),
                         from.template load<kElements / 2>(row, col + kElements / 2)}});
  }
  TILEPIPE_DEVICE static void store(const GlobalMatrix<Element>& to, const Dense& piece, int row,
                                    int col) {
    const auto halves = bit_cast<Vector<Half, 2>>(piece);
    to.store(halves[0], row, col);
    to.store(halves[1], row, col + kElements / 2);
  }
};

}  // namespace tilepipe::detail
