// What the GEMM kernels of every architecture share: the work queue, the load role, and how the MMA
// role takes a stage.
#pragma once

#include <tilepipe/ops/gemm/device/params.h>
#include <tilepipe/pipeline/concepts.h>
#include <tilepipe/pipeline/dependent_launch.h>
#include <tilepipe/pipeline/load/early_loader.h>
#include <tilepipe/pipeline/stage_mask.h>

namespace tilepipe::detail {

// All that a kind of operand tells a kernel:
//   Tiles          the payload of a stage
//   kLoadThreads   1 if TMA loads everything, or else the threads that copy
//   Params<Sink>   the kernel's parameters, derived from `GemmParams`
//   prefetch(p)    fetches the tensor maps
//   boxes(p, work, origin, k)   where each tile of the stage at column `k` comes from
//   kWeightTiles   the `tile_mask` of B
// On Hopper and SM120 it also names its MMA role, `Mma<Ring>`. A
// swapped kernel zigzags only if it has `kZigzags = true`.
template <class T, class Work>
concept KernelOperands =
    requires(const typename T::template Params<MatrixHandle>& p, const Work& work) {
      T::Tiles::kTiles;
      T::kLoadThreads;
      p.schedule;
      p.epilogue;
      T::boxes(p, work, Coord{}, 0);
    };

template <GemmConfig C, class OperandsT> struct MainLoop {
  using Operands = OperandsT;
  static constexpr WorkShape kWork = C.work();
  static constexpr EpilogueConfig kEpilogue = C.epilogue;
  using Queue = WorkQueue<kWork>;
  using Work = typename Queue::Work;
  static_assert(KernelOperands<Operands, Work>, "The operands lack a member of `KernelOperands`.");

  static constexpr bool kZigzags =
      C.grouping == Grouping::kNone && (!C.swapped() || requires { requires Operands::kZigzags; });

  // The base of a kernel's `Smem`, which takes no room unless it has an index.
  struct WithIndex {
    typename Queue::Index::Storage groups;
  };
  struct WithNoIndex {};
  using IndexStorage = Select<C.indexes_groups, WithIndex, WithNoIndex>;

  // Every thread calls it, between the wiring and the roles.
  template <class Params>
  TILEPIPE_DEVICE static Queue queue(const Params& p, [[maybe_unused]] IndexStorage& smem) {
    if constexpr (C.indexes_groups) {
      const typename Queue::Index index(smem.groups);
      wait_and_hold_next_kernel();
      index.build(p.schedule);
      return {p.schedule, index};
    } else {
      return Queue(p.schedule);
    }
  }

  // Which of the work's steps is loaded and multiplied in this turn.
  TILEPIPE_DEVICE static int step_of(const Work& work, int turn) {
    return kZigzags ? work.zigzag(turn) : turn;
  }

  // A group's tiles hang over into padding, which may never have been written.
  TILEPIPE_DEVICE static void allow_padding() {
    if constexpr (kWork.has_counts()) isa::allow_unwritten_loads();
  }

  // `queue` may also be a walk of `WorkStealing`.
  template <class Producer, class Range, class Params>
  TILEPIPE_DEVICE static void load(Producer producer, Range queue, const Params& p) {
    allow_padding();
    for (const Work work : queue) {
      const Coord origin = work.origin();
      for (int step = 0; step < work.k_tiles(); ++step) {
        const int k = work.k(step_of(work, step));
        producer.acquire().load(Operands::boxes(p, work, origin, k));
      }
    }
  }

  // The same for a kernel that is wired early: constant weights load before the wait.
  template <class Ring, class Params>
  TILEPIPE_DEVICE static void load_early(InputProducer<Ring> producer, Queue queue,
                                         const Params& p) {
    allow_padding();
    EarlyLoader<Ring, Operands::kWeightTiles> loader(producer);
    if constexpr (kWork.has_counts()) wait_and_hold_next_kernel();
    // A tile's origin takes divisions, which the wait hides for the first.
    auto work = queue.begin();
    Coord origin = work != queue.end() ? work.origin() : Coord{};
    for (int step = 0; p.constant_weights && step < work.k_tiles() && loader.has_room(); ++step)
      loader.preload(Operands::boxes(p, work, origin, work.k(step)));
    wait_and_hold_next_kernel();
    if (p.lead < 0) release_next_kernel();
    while (work != queue.end()) {
      const int k_tiles = work.k_tiles();
      const int handover = work.is_last() ? max_of(k_tiles - 1 - p.lead, 0) : -1;
      for (int step = 0; step < k_tiles; ++step) {
        loader.load(Operands::boxes(p, work, origin, work.k(step_of(work, step))));
        if (step == handover) release_next_kernel();
      }
      ++work;
      if (work != queue.end()) origin = work.origin();
    }
  }

  // The stage of this step, with only the work's own columns in it.
  template <class Consumer>
  TILEPIPE_DEVICE static auto acquire(Consumer consumer, [[maybe_unused]] const Work& work,
                                      [[maybe_unused]] int step, Site site = Site::here()) {
    auto stage = consumer.acquire(site);
    if constexpr (C.grouping == Grouping::kDepth) {
      const int k = work.k(step);
      keep_columns(stage, consumer.warp(), work.k_begin() - k, work.k_end() - k, site);
    }
    return stage;
  }
};

}  // namespace tilepipe::detail
