// Finds the group of a tile in a few loads, where walking the counts takes one for each group. It
// is for many experts, of which few have tokens.
//
//   const auto team = Team::wire(ring);
//   const Queue::Index index(smem.groups);
//   index.build(p.schedule);
//   team.run(...);  // Each role walks Queue(p.schedule, index).
//
// The groups are cut into 32 runs, and shared memory holds where each run's first tile is.
#pragma once

#include <tilepipe/pipeline/schedule/work_schedule.h>
#include <tilepipe/pipeline/smem.h>

namespace tilepipe {

// A group that has tiles, with all that comes before it.
struct GroupStart {
  int tile = 0;
  int group = 0;
  int row = 0;
};

// For a `WorkShape` with `indexes_groups`. It is a view of its `Storage` in the kernel's `Smem`.
template <WorkShape Shape> class GroupIndex {
  static constexpr int kRuns = kWarpThreads;
  // The tiles, the groups and the rows of the runs, each followed by that of the end.
  static constexpr int kLine = kRuns + 1;
  using Table = SMemArray<i32, 3 * kLine>;

 public:
  using Storage = typename Table::Storage;

  constexpr GroupIndex() = default;
  TILEPIPE_DEVICE explicit GroupIndex(Storage& storage) : table_(storage.view()) {}

  // Every thread of the block calls it, once the kernel that wrote the counts has ended.
  TILEPIPE_DEVICE void build(const WorkSchedule& schedule, Site site = Site::here()) const {
    static_assert(Shape.clips_rows(), "Only groups of rows have an index.");
    if (isa::warp_index(site) == 0) fill(schedule, site);
    isa::sync_block(site);
  }

  // The start of the run that has this tile. Past the last tile, its group is past the last too.
  TILEPIPE_DEVICE GroupStart find(int tile) const {
    int run = table_[kRuns].load() <= tile ? kRuns : 0;
    if (run == 0) {
      TILEPIPE_UNROLL
      for (int step = kRuns / 2; step > 0; step /= 2)
        run += table_[run + step].load() <= tile ? step : 0;
    }
    return {table_[run].load(), table_[kLine + run].load(), table_[2 * kLine + run].load()};
  }

 private:
  // Calls `visit(group, count)` in order for the groups that are not empty.
  template <class F>
  TILEPIPE_DEVICE static void for_each_busy(const WorkSchedule& schedule, int begin, int end,
                                            F visit) {
    constexpr int kInFlight = 8;
    TILEPIPE_NO_UNROLL
    for (int first = begin; first < end; first += kInFlight) {
      int counts[kInFlight] = {};
      int any = 0;
      TILEPIPE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < end) counts[i] = (schedule.counts + (first + i)).load();
        any |= counts[i];
      }
      if (any == 0) continue;
      TILEPIPE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (counts[i] > 0) visit(first + i, counts[i]);
      }
    }
  }

  // The sum over the lanes before this one, cut to `limit`, as each term is.
  TILEPIPE_DEVICE static int sum_before(int own, int limit, Site site) {
    const int lane = isa::lane_index();
    TILEPIPE_UNROLL
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const int other = isa::shfl(own, max_of(lane - distance, 0), site);
      if (lane >= distance) own += min_of(other, limit - own);
    }
    const int before = isa::shfl(own, max_of(lane - 1, 0), site);
    return lane == 0 ? 0 : before;
  }

  // A lane for each run. A group's tiles depend on its first row, so the rows are summed first.
  TILEPIPE_DEVICE void fill(const WorkSchedule& schedule, Site site) const {
    const int lane = isa::lane_index();
    const int length = detail::quotient(schedule.groups + kRuns - 1, kRuns);
    const int run_end = min_of((lane + 1) * length, schedule.groups);
    int first = run_end;
    int last = 0;
    GroupSpan span;
    for_each_busy(schedule, lane * length, run_end, [&](int group, int count) {
      first = min_of(first, group);
      last = group;
      span = schedule.span_after(Shape, span.end, count);
    });
    const int row = sum_before(schedule.start_after(Shape, span.end), schedule.m, site);

    int tiles = 0;
    span.end = row;
    for_each_busy(schedule, first, last + 1, [&](int /*group*/, int count) {
      span = schedule.span_after(Shape, span.end, count);
      tiles += schedule.tiles_of(Shape, span).count();
    });
    const int tile = sum_before(tiles, OutputPlace::kNoEnd, site);
    store(lane, {tile, first, row}, site);
    if (lane == kRuns - 1) store(kRuns, {tile + tiles, schedule.groups, 0}, site);
  }

  TILEPIPE_DEVICE void store(int run, GroupStart start, Site site) const {
    table_[run].store(start.tile, site);
    table_[kLine + run].store(start.group, site);
    table_[2 * kLine + run].store(start.row, site);
  }

  Table table_ = {};
};

}  // namespace tilepipe
