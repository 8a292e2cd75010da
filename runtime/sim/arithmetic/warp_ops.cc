#include <algorithm>
#include <bit>

#include <tilepipe/runtime/sim/arithmetic/warp_ops.h>

namespace tilepipe::sim {
namespace {

// `so_far` covers the lanes before `lane`.
u32 with_lane(isa::detail::WarpOp op, u32 so_far, u32 word, size_t lane) {
  using enum isa::detail::WarpOp;
  const bool signed_less = static_cast<i32>(word) < static_cast<i32>(so_far);
  switch (op) {
    case kBallot: return so_far | word << lane;
    case kAdd: return so_far + word;
    case kMin: return std::min(so_far, word);
    case kMax: return std::max(so_far, word);
    case kSignedMin: return signed_less ? word : so_far;
    case kSignedMax: return signed_less ? so_far : word;
    case kAll:
    case kAnd: return so_far & word;
    case kAny:
    case kOr: return so_far | word;
    default: return so_far ^ word;
  }
}

}  // namespace

LaneWords results_of(isa::detail::WarpOp op, const LaneWords& words, u32 lanes) {
  LaneWords results{};
  if (op == isa::detail::WarpOp::kTranspose) {
    for (size_t row = 0; row < 8; ++row) {
      for (size_t col = 0; col < 8; ++col) {
        const u32 element = words[4 * row + col / 2] >> col % 2 * 16 & 0xffff;
        results[4 * col + row / 2] |= element << row % 2 * 16;
      }
    }
    return results;
  }
  const int first = std::countr_zero(lanes);
  u32 all = op == isa::detail::WarpOp::kBallot ? words[first] << first : words[first];
  for (size_t lane = first + 1; lane < words.size(); ++lane) {
    if ((lanes >> lane & 1) != 0) all = with_lane(op, all, words[lane], lane);
  }
  results.fill(all);
  return results;
}

}  // namespace tilepipe::sim
