// What a launch is to compute: the shape of its tiles, which is fixed when it is compiled, and the
// schedule that the host gives it. work.h walks it.
#pragma once

#include <tilepipe/pipeline/epilogue/outputs.h>
#include <tilepipe/pipeline/schedule/scheduler.h>
#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe {

// How a launch's G groups divide its matrices.
enum class Grouping : u8 {
  kNone,    // D[M, N] = A[M, K] B[N, K]
  kBatch,   // The same for each of G matrices.
  kRows,    // Group g has the next counts[g] rows of A and D, and B[g].
  kMasked,  // Group g has the first counts[g] rows of A[g] and D[g], and B[g].
  kDepth,   // Group g has the next counts[g] columns of A and B, and D[g].
  kSlices,  // The same for G even slices of K, to be summed afterwards.
};

// What a `WorkQueue` knows at compile time. The tile is one block's.
struct WorkShape {
  int tile_m = 128;
  int tile_n = 128;
  int tile_k = 64;
  ClusterShape cluster = {};  // Its blocks along k each take a slice of K.
  Grouping grouping = Grouping::kNone;
  // A group's first tile starts at a multiple of this, as TMA needs for whatever is stored along M.
  int row_step = 1;
  bool indexes_groups = false;  // With a `GroupIndex`.
  bool windows = false;         // A launch may take only a `window` of the product.
  bool carries = false;         // One block may begin a sum and another end it; see carry.h.

  // Whether the groups' sizes come from the schedule's `counts`, in device memory.
  constexpr bool has_counts() const { return clips_rows() || grouping == Grouping::kDepth; }
  // Whether they count rows, so that a tile can hold rows that are not its group's.
  constexpr bool clips_rows() const {
    return grouping == Grouping::kRows || grouping == Grouping::kMasked;
  }
};

// A group's rows, or its columns of K.
struct GroupSpan {
  int begin = 0;
  int end = 0;
};

// The last wave has fewer tiles than there are clusters. Those that it would leave idle, the
// helpers, begin the sums of its tiles beforehand, and the others continue them.
struct TailSplit {
  int first = OutputPlace::kNoEnd;  // The first tile of the last wave.
  int tiles = 0;
  int helpers = 0;
  int k_tiles = 0;  // Of each tile, that a helper takes.

  // The split at which all end together, or none. Handing a sum over takes as long as `handover`
  // steps along K.
  static constexpr TailSplit of(int tiles, int clusters, int k_tiles, int handover = 4) {
    const int last = tiles % clusters;
    if (tiles < clusters || last == 0) return {};
    const int each = ceil_div(last, clusters - last);
    const int share = (k_tiles - each * handover) / (each + 1);
    return share > 0 ? TailSplit{tiles - last, last, clusters - last, share} : TailSplit{};
  }
};

// A member of `Params`. Make it with `over`, and set `counts` if the shape `has_counts()`.
struct WorkSchedule {
  TileSchedule tiles;  // Of one whole matrix, or of the window.
  int m = 0;
  int n = 0;
  int k = 0;
  int k_tiles = 1;
  int groups = 1;
  // Each group starts at a multiple of this power of two; what lies between is padding.
  int alignment = 1;
  // Every other wave walks K backwards, and so starts on what is still in L2. The order of a sum
  // then depends on the grid.
  bool zigzag = false;
  // Counts that are negative or run past the matrix are cut to it.
  GlobalPtr<const i32> counts = {};
  // Where the window starts, and whether K goes on after it.
  Coord origin = {};
  int first_k = 0;
  bool suspends = false;
  TailSplit tail = {};  // For exactly as many clusters as are launched, and the whole of K.

  // For an m x n x k product, with `groups` as the G of the shape's `Grouping`.
  static constexpr WorkSchedule over(const WorkShape& shape, int m, int n, int k, int groups = 1,
                                     int band_rows = TileSchedule::kBandRows) {
    return {TileSchedule::over(m, n, {shape.tile_m, shape.tile_n}, shape.cluster, band_rows),
            m,
            n,
            k,
            max_of(ceil_div(k, shape.tile_k), 1),  // With K = 0, one tile of zeros is multiplied.
            groups};
  }

  // The part of `size` from `corner`, with `depth` columns of K from `k_begin`. It is whole tiles
  // of a cluster, but at the edges. Part of K needs `carries`, and one launch after another along
  // K.
  constexpr WorkSchedule window(const WorkShape& shape, Coord corner, Coord size, int k_begin,
                                int depth) const {
    const WorkSchedule part =
        over(shape, min_of(size.row, m - corner.row), min_of(size.col, n - corner.col),
             min_of(depth, k - k_begin), groups, tiles.band * shape.tile_m * shape.cluster.m);
    WorkSchedule result = *this;
    result.tiles = part.tiles;
    result.k_tiles = part.k_tiles;
    result.origin = corner;
    result.first_k = k_begin;
    result.suspends = depth < k - k_begin;
    return result;
  }

  // The most work that there can be, in tiles of a cluster.
  constexpr i64 most_tiles(const WorkShape& shape) const {
    if (shape.grouping == Grouping::kRows)
      return (i64{tiles.tiles_m} + 2L * groups) * tiles.tiles_n;
    return i64{tiles.count()} * groups;
  }

  // Where the group begins that follows one that ends at `end`, and its span for this count.
  constexpr int start_after(const WorkShape& shape, int end) const {
    if (shape.grouping == Grouping::kMasked) return 0;
    return min_of((end + alignment - 1) & -alignment, extent(shape));
  }
  constexpr GroupSpan span_after(const WorkShape& shape, int end, int count) const {
    const int begin = start_after(shape, end);
    return {begin, begin + min_of(max_of(count, 0), extent(shape) - begin)};
  }
  // The row at which a group's first tile starts.
  static constexpr int first_row(const WorkShape& shape, GroupSpan span) {
    return shape.grouping == Grouping::kRows ? span.begin & -shape.row_step : 0;
  }
  // The tiles of the group that has this span.
  constexpr TileSchedule tiles_of(const WorkShape& shape, GroupSpan span) const {
    TileSchedule own = tiles;
    const int rows = shape.tile_m * shape.cluster.m;
    if (shape.clips_rows()) {
      own.tiles_m = span.end > span.begin
                        ? detail::quotient(span.end - first_row(shape, span) + rows - 1, rows)
                        : 0;
    }
    return own;
  }
  // What the counts divide.
  constexpr int extent(const WorkShape& shape) const {
    return shape.grouping == Grouping::kDepth ? k : m;
  }
};

}  // namespace tilepipe
