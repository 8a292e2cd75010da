// Carries unfinished sums from one block to another, through global memory: to the owner of a tile
// of a split last wave, or to the launch that takes the next part of K. The second block goes on
// from the first one's registers, so the bits are those of one block that had all of K.
//
//   if (work.resumes()) p.carry.load<Math>(mma.result(0), work.carry_slot(), warp);
//   ...
//   if (work.suspends()) p.carry.store<Math>(mma.finish(), work.carry_slot(), warp);
#pragma once

#include <tilepipe/pipeline/registers/register_tile.h>
#include <tilepipe/runtime/isa/atomic.h>

namespace tilepipe {

// A member of `Params`, for a `WorkShape` with `carries`.
struct CarriedSums {
  static constexpr int kFlagsPerSlot = 8;  // One for each warp of the MMA role.

  GlobalPtr<u32> sums = {};  // A block's tile for each slot, on 16 bytes.
  // Zero at the launch. Null where the sums go from one launch to the next.
  GlobalPtr<u32> ready = {};

  // `Result` is a `WarpgroupTile` of f32 or i32. Each warp of the role calls these.
  template <class Math, class Result>
  TILEPIPE_DEVICE void store(const Result& result, int slot, int warp,
                             Site site = Site::here()) const {
    TILEPIPE_UNROLL
    for (int i = 0; i < Result::kChunks * Result::Chunk::kElements; i += 4) {
      const auto& own = result.chunks[i / Result::Chunk::kElements].registers;
      Vector<u32, 4> words;
      TILEPIPE_UNROLL
      for (int j = 0; j < 4; ++j)
        words[j] = bit_cast<u32>(own[{i % Result::Chunk::kElements + j, site}]);
      quad<Math, Result>(slot, warp, i).store(words, site);
    }
    if (ready.address == 0) return;
    isa::sync_warp(site);
    if (isa::elect_one(site)) isa::st_release(flag(slot, warp), 1, site);
  }

  // Replaces `result` by the slot's sums. With `ready`, it first waits until they have been stored.
  template <class Math, class Result>
  TILEPIPE_DEVICE void load(Result& result, int slot, int warp, Site site = Site::here()) const {
    TILEPIPE_UNROLL
    for (int chunk = 0; chunk < Result::kChunks; ++chunk)
      load_chunk<Math>(result, chunk, slot, warp, site);
  }
  // The same for each chunk in order.
  template <class Math, class Result>
  TILEPIPE_DEVICE void load_chunk(Result& result, int chunk, int slot, int warp,
                                  Site site = Site::here()) const {
    using Word = detail::Select<Result::Chunk::kFloat, float, u32>;
    constexpr int kElements = Result::Chunk::kElements;
    if (chunk == 0 && ready.address != 0) {
      while (isa::ld_acquire(flag(slot, warp), site) == 0) {
      }
      isa::sync_warp(site);
    }
    TILEPIPE_UNROLL
    for (int i = 0; i < kElements; i += 4) {
      const Vector<Word, 4> words = quad<Math, Result>(slot, warp, chunk * kElements + i)
                                        .template as<Word>()
                                        .template load<4>(site);
      TILEPIPE_UNROLL
      for (int j = 0; j < 4; ++j) result.chunks[chunk].registers[{i + j, site}] = words[j];
    }
  }

 private:
  constexpr GlobalPtr<u32> flag(int slot, int warp) const {
    return ready + (slot * kFlagsPerSlot + warp);
  }

  // Where a thread's four registers from `first` on go. A warp's lie side by side.
  template <class Math, class Result>
  TILEPIPE_DEVICE GlobalPtr<u32> quad(int slot, int warp, int first) const {
    static_assert(Math::kWarps <= kFlagsPerSlot, "Sums are carried by at most two warpgroups.");
    constexpr int kOfWarp = Result::kChunks * Result::Chunk::kElements * kWarpThreads;
    return sums + ((slot * Math::kWarps + warp) * kOfWarp + isa::lane_index() * 4) +
           first * kWarpThreads;
  }
};

}  // namespace tilepipe
