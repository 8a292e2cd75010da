// What the lanes of a warp do together with their registers.
#include <algorithm>
#include <bit>

#include <tilepipe/runtime/sim/arithmetic/warp_ops.h>
#include <tilepipe/runtime/sim/ptx/decoder.h>

namespace tilepipe::sim::ptx {
namespace {

using isa::detail::WarpOp;

// The operations of an `Exchange`. Those of votes and reductions follow.
enum Meeting : u8 { kSyncLanes, kShuffleLanes, kElectLane, kMatch, kAcross };

u32 across(Context& thread, Slot members, WarpOp op, u32 word) {
  if (thread.is_whole_warp(members)) return thread.machine().across_warp(op, word, thread.site());
  const Exchange& met = thread.exchange(members, kAcross + static_cast<int>(op), word);
  LaneWords words{};
  std::ranges::copy(met.values, words.begin());
  return results_of(op, words, met.lanes)[0];
}

// A lane that takes no part gives anything: here a NaN.
u32 shuffled(Context& thread, Slot members, u32 word, int source) {
  if (thread.is_whole_warp(members)) return thread.machine().shuffle(word, source, thread.site());
  const Exchange& met = thread.exchange(members, kShuffleLanes, word);
  return (met.lanes >> source & 1) != 0 ? static_cast<u32>(met.values[source]) : ~0U;
}

void decode_shfl(Decoder& in) {
  in.require("sync");
  in.require("b32");
  enum Mode : u8 { kUp, kDown, kButterfly, kIndex };
  const int mode = in.require_one_of({"up", "down", "bfly", "idx"});
  const std::pair<Slot, Slot> results = in.write_pair();
  const Slot a = in.read();
  const Slot b = in.read();
  const Slot c = in.read();
  in.execute([=, members = in.read()](Context& thread) {
    const int lane = thread.lane();
    const int amount = thread.get<u8>(b) % 32;
    const int segment = thread.get<u16>(c) >> 8 & 31;
    const int bound = (lane & segment) | (thread.get<u8>(c) % 32 & ~segment);
    const int source = mode == kUp          ? lane - amount
                       : mode == kDown      ? lane + amount
                       : mode == kButterfly ? lane ^ amount
                                            : (lane & segment) | (amount & ~segment);
    const bool inside = mode == kUp ? source >= bound : source <= bound;
    thread.set(results.first,
               shuffled(thread, members, thread.get<u32>(a), inside ? source : lane));
    thread.set(results.second, inside);
  });
}

void decode_elect(Decoder& in) {
  in.require("sync");
  const std::pair<Slot, Slot> results = in.write_pair();
  in.execute([=, members = in.read()](Context& thread) {
    int leader = 0;
    if (thread.is_whole_warp(members)) {
      thread.machine().elect(thread.site());
    } else {
      leader = std::countr_zero(thread.exchange(members, kElectLane, 0).lanes);
    }
    thread.set(results.second, thread.lane() == leader);
    thread.set(results.first, leader);
  });
}

void decode_match(Decoder& in) {
  in.require("sync");
  const bool all = in.require_one_of({"any", "all"}) == 1;
  const Type& type = in.take_type();
  const std::pair<Slot, Slot> results = in.write_pair();
  const Slot a = in.read();
  in.execute([=, members = in.read()](Context& thread) {
    const u64 own = type.part(thread.get<u64>(a), 0);
    const Exchange& met = thread.exchange(members, kMatch, own);
    u32 same = 0;
    for (size_t lane = 0; lane < met.values.size(); ++lane)
      same |= (met.values[lane] == own ? 1U : 0U) << lane;
    same &= met.lanes;
    thread.set(results.first, all && same != met.lanes ? 0 : same);
    thread.set(results.second, same == met.lanes);
  });
}

void decode_activemask(Decoder& in) {
  in.require("b32");
  in.execute([d = in.write()](Context& thread) {
    thread.set(d, thread.machine().active_lanes(thread.site()));
  });
}

void decode_vote(Decoder& in) {
  constexpr std::array kModes{WarpOp::kAny, WarpOp::kAll, WarpOp::kBallot, WarpOp::kAll};
  in.require("sync");
  const int mode = in.require_one_of({"any", "all", "ballot", "uni"});
  const WarpOp op = kModes[mode];
  in.require(op == WarpOp::kBallot ? "b32" : "pred");
  const Slot d = in.write();
  const std::pair<Slot, bool> predicate = in.read_predicate();
  in.execute([=, members = in.read()](Context& thread) {
    const bool holds = thread.get<bool>(predicate.first) != predicate.second;
    const u32 result = across(thread, members, op, holds ? 1 : 0);
    thread.set(d, mode == 3 ? result | across(thread, members, op, holds ? 0 : 1) : result);
  });
}

WarpOp take_reduction(Decoder& in) {
  using enum WarpOp;
  if (in.take("b32")) return std::array{kAnd, kOr, kXor}[in.require_one_of({"and", "or", "xor"})];
  const bool is_signed = in.require_one_of({"u32", "s32"}) == 1;
  const std::array ops{kAdd, is_signed ? kSignedMin : kMin, is_signed ? kSignedMax : kMax};
  return ops[in.require_one_of({"add", "min", "max"})];
}

// Floats order as signed integers do, once a negative one's other bits are flipped. A NaN becomes
// the integer that always wins, or that always loses.
void decode_float_redux(Decoder& in) {
  constexpr u32 kSign = 0x8000'0000;
  constexpr u32 kInfinity = 0x7f80'0000;
  const bool largest = in.require_one_of({"min", "max"}) == 1;
  const u32 kept = in.take("abs") ? ~kSign : ~0U;
  const u32 nan_key = in.take("NaN") == largest ? ~kSign : kSign;
  const Slot d = in.write();
  const Slot a = in.read();
  in.execute([=, members = in.read()](Context& thread) {
    const auto flipped = [](u32 word) { return word >= kSign ? word ^ ~kSign : word; };
    const u32 own = thread.get<u32>(a) & kept;
    const u32 key = across(thread, members, largest ? WarpOp::kSignedMax : WarpOp::kSignedMin,
                           (own & ~kSign) > kInfinity ? nan_key : flipped(own));
    thread.set(d, key == nan_key ? ~kSign : flipped(key));
  });
}

void decode_redux(Decoder& in) {
  in.require("sync");
  if (in.take("f32")) return decode_float_redux(in);
  const WarpOp op = take_reduction(in);
  const Slot d = in.write();
  const Slot a = in.read();
  in.execute([=, members = in.read()](Context& thread) {
    thread.set(d, across(thread, members, op, thread.get<u32>(a)));
  });
}

void decode_movmatrix(Decoder& in) {
  in.require_all({"sync", "aligned", "m8n8", "trans", "b16"});
  const Slot d = in.write();
  in.execute([=, a = in.read()](Context& thread) {
    thread.set(d,
               thread.machine().across_warp(WarpOp::kTranspose, thread.get<u32>(a), thread.site()));
  });
}

constexpr auto kWarpInstructions = std::to_array<Mnemonic>({
    {"shfl", decode_shfl},
    {"match", decode_match},
    {"elect", decode_elect},
    {"activemask", decode_activemask},
    {"vote", decode_vote},
    {"redux", decode_redux},
    {"movmatrix", decode_movmatrix},
});

}  // namespace

void decode_sync_warp(Decoder& in) {
  in.require("sync");
  in.execute([members = in.read()](Context& thread) {
    if (thread.is_whole_warp(members)) return thread.machine().sync_warp(thread.site());
    thread.exchange(members, kSyncLanes, 0);
  });
}

std::span<const Mnemonic> warp_instructions() { return kWarpInstructions; }

}  // namespace tilepipe::sim::ptx
