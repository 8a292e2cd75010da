// The persistent walk over a whole problem: one product, a batch of them, or experts whose sizes
// are in device memory. Every role walks the same work.
//
//   using Queue = WorkQueue<WorkShape{128, 256, 64, {}, Grouping::kRows}>;
//   for (const auto work : Queue(p.schedule)) {
//     for (int step = 0; step < work.k_tiles(); ++step)
//       producer.acquire().load(p.a.at(work.origin().row, work.k(step), work.a_batch()), ...);
//   }
//
// The host makes the schedule with `WorkSchedule::over`.
#pragma once

#include <tilepipe/pipeline/concepts.h>
#include <tilepipe/pipeline/epilogue/outputs.h>
#include <tilepipe/pipeline/schedule/scheduler.h>
#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe {

enum class Grouping : u8 {
  kNone,    // D[M, N] = A[M, K] B[N, K]
  kBatch,   // The same for each of G matrices.
  kRows,    // Group g has the next counts[g] rows of A and D, and B[g].
  kMasked,  // Group g has the first counts[g] rows of A[g] and D[g], and B[g].
  kDepth,   // Group g has the next counts[g] columns of A and B, and D[g].
  kSlices,  // The same for G even slices of K, to be summed afterwards.
};

struct WorkShape {
  int tile_m = 128;
  int tile_n = 128;
  int tile_k = 64;
  ClusterShape cluster = {};  // Its blocks along k each take a slice of K.
  Grouping grouping = Grouping::kNone;
  // A group's first tile starts at a multiple of this, as TMA needs for whatever is stored along M.
  int row_step = 1;

  constexpr bool has_counts() const { return clips_rows() || grouping == Grouping::kDepth; }
  constexpr bool clips_rows() const {
    return grouping == Grouping::kRows || grouping == Grouping::kMasked;
  }
};

struct WorkSchedule {
  TileSchedule tiles;  // Of one whole matrix.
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

  static constexpr WorkSchedule over(const WorkShape& shape, int m, int n, int k, int groups = 1) {
    return {TileSchedule::over(m, n, {shape.tile_m, shape.tile_n}, shape.cluster),
            m,
            n,
            k,
            max_of(ceil_div(k, shape.tile_k), 1),  // With K = 0, one tile of zeros is multiplied.
            groups};
  }

  // The most work that there can be, in tiles of a cluster.
  constexpr i64 most_tiles(const WorkShape& shape) const {
    if (shape.grouping == Grouping::kRows)
      return (i64{tiles.tiles_m} + 2L * groups) * tiles.tiles_n;
    return i64{tiles.count()} * groups;
  }
};

template <WorkShape Shape> class WorkQueue {
  static constexpr Grouping kGrouping = Shape.grouping;
  static constexpr int kTileK = Shape.tile_k;
  static constexpr int kClusterRows = Shape.tile_m * Shape.cluster.m;
  static constexpr bool kClips = Shape.clips_rows();
  static constexpr bool kCounts = Shape.has_counts();
  static_assert(Shape.cluster.k == 1 ||
                    (kGrouping != Grouping::kDepth && kGrouping != Grouping::kSlices),
                "Groups along K cannot be split across a cluster as well.");

 public:
  // One block's tile of the output, and its range of K. It is its own iterator.
  class Work {
   public:
    // In a cluster it may lie past the edge.
    TILEPIPE_DEVICE Coord origin() const {
      const Coord place = tiles().place(index_);
      return {
          first_row() + (place.row * Shape.cluster.m + Shape.cluster.along_m().position(rank())) *
                            Shape.tile_m,
          (place.col * Shape.cluster.n + Shape.cluster.along_n().position(rank())) * Shape.tile_n};
    }
    constexpr int a_batch() const {
      return kGrouping == Grouping::kBatch || kGrouping == Grouping::kMasked ? group_ : 0;
    }
    constexpr int b_batch() const { return kGrouping == Grouping::kBatch || kClips ? group_ : 0; }
    TILEPIPE_DEVICE OutputPlace place() const {
      OutputPlace place(origin(), kGrouping == Grouping::kRows ? 0 : group_);
      place.group = group_;
      place.row_begin = kGrouping == Grouping::kRows ? begin_ : 0;
      place.row_end = kClips ? end_ : schedule_->m;
      place.col_end = schedule_->n;
      return place;
    }

    // At least 1: an empty range is one tile past the end of K, which loads as zeros.
    TILEPIPE_DEVICE int k_tiles() const {
      return kWholeK ? schedule_->k_tiles : max_of(k_tile(1) - k_tile(0), 1);
    }
    // The first column of the tile of this step.
    TILEPIPE_DEVICE int k(int step) const {
      if constexpr (kWholeK) return step * kTileK;
      return (k_tile(1) > k_tile(0) ? k_tile(0) + step : schedule_->k_tiles) * kTileK;
    }
    // For a loader whose MMA role does not mind the order: `step`, or with zigzag its mirror.
    TILEPIPE_DEVICE int zigzag(int step) const { return backwards_ ? k_tiles() - 1 - step : step; }
    TILEPIPE_DEVICE StagePlace stage(int step) const {
      return {origin(), k(step), {schedule_->m, schedule_->n}, schedule_->k};
    }
    // For `Grouping::kDepth`, the group's columns. Its first and last tiles can hold others too.
    constexpr int k_begin() const { return begin_; }
    constexpr int k_end() const { return end_; }

    TILEPIPE_DEVICE Work operator*() const { return *this; }
    TILEPIPE_DEVICE void operator++() {
      backwards_ = backwards_ != schedule_->zigzag;
      advance(clusters(isa::block_count()));
    }
    constexpr bool operator!=(int /*end*/) const {
      return kGrouping == Grouping::kNone ? index_ < schedule_->tiles.count()
                                          : group_ < schedule_->groups;
    }

   private:
    friend WorkQueue;
    static constexpr bool kWholeK =
        Shape.cluster.k == 1 && kGrouping != Grouping::kDepth && kGrouping != Grouping::kSlices;

    TILEPIPE_DEVICE explicit Work(const WorkSchedule* schedule) : schedule_(schedule) {
      if constexpr (kCounts) open_group();
      advance(clusters(isa::block_index()));
    }

    TILEPIPE_DEVICE static int rank() { return Shape.cluster.rank_of_block(isa::block_index()); }
    static constexpr int clusters(int blocks) {
      return detail::quotient(blocks, Shape.cluster.size());
    }
    constexpr int first_row() const {
      return kGrouping == Grouping::kRows ? begin_ & -Shape.row_step : 0;
    }
    constexpr TileSchedule tiles() const {
      TileSchedule tiles = schedule_->tiles;
      if constexpr (kClips) {
        tiles.tiles_m = end_ > begin_
                            ? detail::quotient(end_ - first_row() + kClusterRows - 1, kClusterRows)
                            : 0;
      }
      return tiles;
    }
    // Where this block's range of K begins (side 0) or ends (side 1), in tiles.
    TILEPIPE_DEVICE int k_tile(int side) const {
      if constexpr (kGrouping == Grouping::kDepth) {
        return detail::quotient(side == 1 && end_ > begin_ ? end_ + kTileK - 1 : begin_, kTileK);
      } else if constexpr (kGrouping == Grouping::kSlices) {
        return detail::quotient(schedule_->k_tiles * (group_ + side), schedule_->groups);
      } else {
        return detail::quotient(schedule_->k_tiles * (Shape.cluster.slice(rank()) + side),
                                Shape.cluster.k);
      }
    }

    TILEPIPE_DEVICE void open_group() {
      if (group_ >= schedule_->groups) return;
      const int limit = kGrouping == Grouping::kDepth ? schedule_->k : schedule_->m;
      if constexpr (kGrouping != Grouping::kMasked) {
        begin_ = min_of((end_ + schedule_->alignment - 1) & -schedule_->alignment, limit);
      }
      end_ = begin_ + min_of(max_of((schedule_->counts + group_).load(), 0), limit - begin_);
    }
    TILEPIPE_DEVICE void advance(int tiles_to_skip) {
      index_ += tiles_to_skip;
      if constexpr (kCounts) {
        while (group_ < schedule_->groups && index_ >= tiles().count()) {
          index_ -= tiles().count();
          ++group_;
          open_group();
        }
      } else if constexpr (kGrouping != Grouping::kNone) {
        const int passed = detail::quotient(index_, schedule_->tiles.count());
        group_ += passed;
        index_ -= passed * schedule_->tiles.count();
      }
    }

    const WorkSchedule* schedule_;
    int index_ = 0;  // Among the group's tiles.
    int group_ = 0;
    int begin_ = 0;  // The group's rows, or its columns of K.
    int end_ = 0;
    bool backwards_ = false;
  };

  constexpr explicit WorkQueue(const WorkSchedule& schedule) : schedule_(&schedule) {}
  TILEPIPE_DEVICE Work begin() const { return Work(schedule_); }
  static constexpr int end() { return 0; }

 private:
  const WorkSchedule* schedule_;
};

}  // namespace tilepipe
