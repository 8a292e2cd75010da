// Writes zeros to the rows of a grouped product's D that no expert has. A gap is the rows between
// an expert's last and the next one's first. Several blocks of one warp share each gap.
#pragma once

#include <tilepipe/pipeline/dependent_launch.h>
#include <tilepipe/pipeline/load/global_matrix.h>
#include <tilepipe/pipeline/schedule/work_schedule.h>

namespace tilepipe::detail {

struct ClearPaddingParams {
  MatrixHandle d;
  WorkSchedule groups;
  bool masked;
  int first_gap;  // Experts with no alignment leave a gap only after the last.
  int gap_blocks;
  int last_gap_blocks;  // The last gap may be most of D.
};

// `T` is an integer as wide as the elements.
template <class T> struct ClearPadding {
  static constexpr BlockShape kShape{.threads = kWarpThreads, .overlaps_previous = true};
  static constexpr int kVector = 16 / sizeof(T);

  using Params = ClearPaddingParams;
  struct Smem {};

  // Where contiguous expert `group` begins. Each lane lays out a share of those before it.
  TILEPIPE_DEVICE static int start_of(const WorkSchedule& groups, int group) {
    constexpr WorkShape kRows{.grouping = Grouping::kRows};
    GroupSpan span;
    for (int i = isa::lane_index(); i < group; i += kWarpThreads)
      span = groups.span_after(kRows, span.end, (groups.counts + i).load());
    int rows = groups.start_after(kRows, span.end);
    TILEPIPE_UNROLL
    for (int mask = 1; mask < kWarpThreads; mask *= 2)
      rows += min_of(isa::shfl_xor(rows, mask), groups.m - rows);
    return rows;
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*none*/) {
    const WorkSchedule& groups = p.groups;
    const WorkShape shape{.grouping = p.masked ? Grouping::kMasked : Grouping::kRows};
    const int gap = min_of(p.first_gap + isa::block_index() / p.gap_blocks, groups.groups - 1);
    const bool is_last = gap == groups.groups - 1;
    const int part = isa::block_index() - (gap - p.first_gap) * p.gap_blocks;
    const int parts = is_last ? p.last_gap_blocks : p.gap_blocks;

    wait_for_previous_kernel();
    const int count = gap < 0 ? 0 : (groups.counts + gap).load();
    const int begin = groups.span_after(shape, p.masked ? 0 : start_of(groups, gap), count).end;
    const int end = p.masked || is_last ? groups.m : groups.start_after(shape, begin);

    const GlobalMatrix<T> d{p.d};
    for (int row = begin + part; row < end; row += parts) {
      for (int col = kVector * isa::lane_index(); col < d.cols; col += kVector * kWarpThreads)
        d.store(Vector<T, kVector>{}, row, col, p.masked ? gap : 0);
    }
  }
};

}  // namespace tilepipe::detail
