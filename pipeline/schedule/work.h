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
#include <tilepipe/pipeline/schedule/group_index.h>

namespace tilepipe {

// The range of this block's `Work`. It keeps a pointer to its schedule.
template <WorkShape Shape> class WorkQueue {
  static constexpr Grouping kGrouping = Shape.grouping;
  static constexpr int kTileK = Shape.tile_k;
  static constexpr bool kClips = Shape.clips_rows();
  static constexpr bool kCounts = Shape.has_counts();
  static constexpr bool kCarries = Shape.carries;
  static_assert(Shape.cluster.k == 1 ||
                    (kGrouping != Grouping::kDepth && kGrouping != Grouping::kSlices),
                "Groups along K cannot be split across a cluster as well.");
  static_assert(!kCarries || (kGrouping == Grouping::kNone && Shape.cluster.k == 1),
                "Sums are carried only in a single product with no other split of K.");

 public:
  using Index = GroupIndex<Shape>;

  // One block's tile of the output, and its range of K. It is its own iterator.
  class Work {
   public:
    // In a cluster it may lie past the edge.
    TILEPIPE_DEVICE Coord origin() const {
      const Coord place = tiles().place(tile());
      const Coord own{
          WorkSchedule::first_row(shape(), span_) +
              (place.row * Shape.cluster.m + Shape.cluster.along_m().position(rank())) *
                  Shape.tile_m,
          (place.col * Shape.cluster.n + Shape.cluster.along_n().position(rank())) * Shape.tile_n};
      return Shape.windows ? own + schedule_->origin : own;
    }
    // The matrix of A, and that of B, to load from.
    constexpr int a_batch() const {
      return kGrouping == Grouping::kBatch || kGrouping == Grouping::kMasked ? group_ : 0;
    }
    constexpr int b_batch() const { return kGrouping == Grouping::kBatch || kClips ? group_ : 0; }
    // Where the result goes, with its group's bounds, for `outputs_of`.
    TILEPIPE_DEVICE OutputPlace place() const {
      OutputPlace place(origin(), kGrouping == Grouping::kRows ? 0 : group_);
      place.group = group_;
      place.row_begin = kGrouping == Grouping::kRows ? span_.begin : 0;
      place.row_end = kClips ? span_.end : schedule_->m;
      place.col_end = schedule_->n;
      return place;
    }

    // At least 1: an empty range is one tile past the end of K, which loads as zeros.
    TILEPIPE_DEVICE int k_tiles() const {
      if constexpr (!kWholeK) return max_of(k_tile(1) - k_tile(0), 1);
      return helps() ? schedule_->tail.k_tiles : schedule_->k_tiles - skipped();
    }
    // The first column of the tile of this step.
    TILEPIPE_DEVICE int k(int step) const {
      if constexpr (kWholeK)
        return (skipped() + step) * kTileK + (kCarries ? schedule_->first_k : 0);
      return (k_tile(1) > k_tile(0) ? k_tile(0) + step : schedule_->k_tiles) * kTileK;
    }
    // `step`, or with zigzag its mirror. Every role that minds a stage's columns must use it.
    TILEPIPE_DEVICE int zigzag(int step) const {
      return (backwards_ ? k_tiles() - 1 : 0) + step * (backwards_ ? -1 : 1);
    }
    // What this step's stage holds, for an MMA role's `start` and `add`.
    TILEPIPE_DEVICE StagePlace stage(int step) const {
      return {origin(), k(step), {schedule_->m, schedule_->n}, schedule_->k};
    }
    // For `Grouping::kDepth`, the group's columns. Its first and last tiles can hold others too.
    constexpr int k_begin() const { return span_.begin; }
    constexpr int k_end() const { return span_.end; }

    // Whether another block has begun this sum, and whether another will go on with it.
    TILEPIPE_DEVICE bool resumes() const { return kCarries && k(0) > 0; }
    TILEPIPE_DEVICE bool suspends() const { return kCarries && (schedule_->suspends || helps()); }
    // The slot of `CarriedSums` that this sum passes through.
    TILEPIPE_DEVICE int carry_slot() const {
      const int first = schedule_->tail.tiles > 0 ? schedule_->tail.first : 0;
      return (tile() - first) * Shape.cluster.size() + rank();
    }

    TILEPIPE_DEVICE Work operator*() const { return *this; }
    TILEPIPE_DEVICE void operator++() {
      if (helps()) {
        helped_ += schedule_->tail.helpers;
        return;
      }
      backwards_ = backwards_ != schedule_->zigzag;
      advance(clusters(isa::block_count()));
      // The helpers are the first clusters, so that they are running whenever one waits for them.
      const TailSplit& tail = schedule_->tail;
      if (kCarries && index_ >= tail.first)
        index_ = index_ - tail.first < tail.helpers ? tiles().count() : index_ - tail.helpers;
    }
    constexpr bool operator!=(int /*end*/) const {
      return kGrouping == Grouping::kNone ? index_ < schedule_->tiles.count()
                                          : group_ < schedule_->groups;
    }
    // Whether it is sure to be the block's last. With counts, that is never known.
    TILEPIPE_DEVICE bool is_last() const {
      if constexpr (kCounts) return false;
      Work next = *this;
      ++next;
      return !(next != end());
    }

   private:
    friend WorkQueue;
    static constexpr bool kWholeK =
        Shape.cluster.k == 1 && kGrouping != Grouping::kDepth && kGrouping != Grouping::kSlices;

    TILEPIPE_DEVICE Work(const WorkSchedule* schedule, Index index, int block)
        : schedule_(schedule), groups_(index) {
      const int cluster = clusters(block);
      if constexpr (kCarries) helped_ = cluster < schedule->tail.helpers ? cluster : kNoTile;
      if constexpr (kCounts && !Shape.indexes_groups) open_group();
      advance(cluster);
    }

    // A copy, since a reference to the template's argument would have to be in a GPU's memory.
    static constexpr WorkShape shape() { return Shape; }
    TILEPIPE_DEVICE static int rank() { return Shape.cluster.rank_of_block(isa::block_index()); }
    static constexpr int clusters(int blocks) {
      return detail::quotient(blocks, Shape.cluster.size());
    }
    constexpr TileSchedule tiles() const { return schedule_->tiles_of(shape(), span_); }

    // A helper does its share just before its last whole tile, so until then it keeps in step with
    // the clusters that read the same operands.
    TILEPIPE_DEVICE bool helps() const {
      return kCarries && helped_ < schedule_->tail.tiles &&
             index_ >= schedule_->tail.first - clusters(isa::block_count());
    }
    TILEPIPE_DEVICE int tile() const { return helps() ? schedule_->tail.first + helped_ : index_; }
    // The steps that a helper has taken.
    constexpr int skipped() const {
      return kCarries && index_ >= schedule_->tail.first ? schedule_->tail.k_tiles : 0;
    }

    // Where this block's range of K begins (side 0) or ends (side 1), in tiles.
    TILEPIPE_DEVICE int k_tile(int side) const {
      if constexpr (kGrouping == Grouping::kDepth) {
        const auto [first, last] = span_;
        return detail::quotient(side == 1 && last > first ? last + kTileK - 1 : first, kTileK);
      } else if constexpr (kGrouping == Grouping::kSlices) {
        return detail::quotient(schedule_->k_tiles * (group_ + side), schedule_->groups);
      } else {
        return detail::quotient(schedule_->k_tiles * (Shape.cluster.slice(rank()) + side),
                                Shape.cluster.k);
      }
    }

    TILEPIPE_DEVICE void open_group() {
      if (group_ < schedule_->groups)
        span_ = schedule_->span_after(shape(), span_.end, (schedule_->counts + group_).load());
    }
    // Skips to the run of groups that has the tile, unless it is there already.
    TILEPIPE_DEVICE void look_up() {
      if (index_ < tiles().count()) return;
      const GroupStart start = groups_.find(among_all_);
      if (start.group <= group_) return;
      group_ = start.group;
      index_ = among_all_ - start.tile;
      span_.end = start.row;
      open_group();
    }
    TILEPIPE_DEVICE void advance(int tiles_to_skip) {
      index_ += tiles_to_skip;
      if constexpr (Shape.indexes_groups) {
        among_all_ += tiles_to_skip;
        look_up();
      }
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

    static constexpr int kNoTile = OutputPlace::kNoEnd;

    const WorkSchedule* schedule_;
    Index groups_;
    int index_ = 0;  // Among the group's tiles.
    int among_all_ = 0;
    int helped_ = kNoTile;  // Among the last wave's tiles, the next that this cluster begins.
    int group_ = Shape.indexes_groups ? -1 : 0;
    GroupSpan span_;
    bool backwards_ = false;
  };

  constexpr explicit WorkQueue(const WorkSchedule& schedule) : schedule_(&schedule) {
    static_assert(!Shape.indexes_groups, "This queue finds its groups by an index: pass it one.");
  }
  // For a shape with `indexes_groups`. Build the index before any role walks the queue.
  constexpr WorkQueue(const WorkSchedule& schedule, Index index)
      : schedule_(&schedule), index_(index) {}
  TILEPIPE_DEVICE Work begin() const { return begin_of(isa::block_index()); }
  // The first work of the cluster that has this block, as this block's place in it would see it.
  TILEPIPE_DEVICE Work begin_of(int block) const { return Work(schedule_, index_, block); }
  static constexpr int end() { return 0; }

 private:
  const WorkSchedule* schedule_;
  Index index_;
};

}  // namespace tilepipe
