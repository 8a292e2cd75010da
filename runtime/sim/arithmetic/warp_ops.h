// The values of votes, warp reductions and `movmatrix`.
#pragma once

#include <array>

#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe::sim {

using LaneWords = std::array<u32, kWarpThreads>;

// What each of `lanes` gets. A vote's words are 0 or 1.
LaneWords results_of(isa::detail::WarpOp op, const LaneWords& words, u32 lanes = ~0U);

}  // namespace tilepipe::sim
