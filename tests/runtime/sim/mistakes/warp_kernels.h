// A kernel that uses the votes, the reductions and `movmatrix`, for `sim:` and `ptx:` devices
// alike.
#pragma once

#include <tilepipe/runtime/isa/isa.h>

namespace tilepipe::mistakes {

enum class WarpMistake : u8 { kNone, kLaneReturns, kTwoReductions, kTwoTransposes };

struct AcrossWarp {
  static constexpr int kResults = 14;
  struct Params {
    GlobalPtr<const u32> words;  // [lane]
    GlobalPtr<u32> results;      // [kResults][lane]
    WarpMistake mistake;
  };
  struct Smem {};
  static constexpr BlockShape kShape{.threads = kWarpThreads};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*smem*/) {
    using enum Combine;
    using enum WarpMistake;
    const int lane = isa::lane_index();
    const u32 word = (p.words + lane).load();
    GlobalPtr<u32> next = p.results + lane;
    const auto give = [&](auto result) {
      next.store(static_cast<u32>(result));
      next = next + kWarpThreads;
    };
    if (p.mistake == kLaneReturns && lane == 5) return;
    // blame: vote-without-a-lane
    give(isa::vote_any(lane == 31));
    give(isa::vote_any(word == 0));
    give(isa::vote_all(lane != 31));
    give(isa::vote_all(word != 0));
    give(isa::vote_ballot((word & 64) != 0));
    give(p.mistake == kTwoReductions && lane < 7 ? isa::redux<kXor>(word) : isa::redux<kAdd>(word));
    give(isa::redux<kMin>(word));
    give(isa::redux<kMax>(word));
    give(isa::redux<kMin>(static_cast<i32>(word)));
    give(isa::redux<kMax>(static_cast<i32>(word)));
    give(isa::redux<kAnd>(word));
    give(isa::redux<kOr>(word));
    give(isa::redux<kXor>(word));
    if (p.mistake == kTwoTransposes && lane < 7) {
      give(isa::movmatrix(isa::movmatrix(word)));
    } else {
      give(isa::movmatrix(word));
    }
  }
};

}  // namespace tilepipe::mistakes
