// What the lanes of a warp do together with their registers.
#include <tilepipe/runtime/sim/ptx/decoder.h>

namespace tilepipe::sim::ptx {
namespace {

using isa::detail::WarpOp;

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
    thread.require_whole_warp(members);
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
               thread.machine().shuffle(thread.get<u32>(a), inside ? source : lane, thread.site()));
    thread.set(results.second, inside);
  });
}

void decode_elect(Decoder& in) {
  in.require("sync");
  const std::pair<Slot, Slot> results = in.write_pair();
  in.execute([=, members = in.read()](Context& thread) {
    thread.require_whole_warp(members);
    thread.set(results.second, thread.machine().elect(thread.site()));
    thread.set(results.first, 0);
  });
}

void decode_activemask(Decoder& in) {
  in.require("b32");
  in.execute([d = in.write()](Context& thread) {
    thread.set(d, thread.machine().active_lanes(thread.site()));
  });
}

void decode_vote(Decoder& in) {
  constexpr std::array kModes{WarpOp::kAny, WarpOp::kAll, WarpOp::kBallot};
  in.require("sync");
  const WarpOp op = kModes[in.require_one_of({"any", "all", "ballot"})];
  in.require(op == WarpOp::kBallot ? "b32" : "pred");
  const Slot d = in.write();
  const std::pair<Slot, bool> predicate = in.read_predicate();
  in.execute([=, members = in.read()](Context& thread) {
    thread.require_whole_warp(members);
    const bool holds = thread.get<bool>(predicate.first) != predicate.second;
    thread.set(d, thread.machine().across_warp(op, holds ? 1 : 0, thread.site()));
  });
}

WarpOp take_reduction(Decoder& in) {
  using enum WarpOp;
  if (in.take("b32")) return std::array{kAnd, kOr, kXor}[in.require_one_of({"and", "or", "xor"})];
  const bool is_signed = in.require_one_of({"u32", "s32"}) == 1;
  const std::array ops{kAdd, is_signed ? kSignedMin : kMin, is_signed ? kSignedMax : kMax};
  return ops[in.require_one_of({"add", "min", "max"})];
}

void decode_redux(Decoder& in) {
  in.require("sync");
  const WarpOp op = take_reduction(in);
  const Slot d = in.write();
  const Slot a = in.read();
  in.execute([=, members = in.read()](Context& thread) {
    thread.require_whole_warp(members);
    thread.set(d, thread.machine().across_warp(op, thread.get<u32>(a), thread.site()));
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
    {"elect", decode_elect},
    {"activemask", decode_activemask},
    {"vote", decode_vote},
    {"redux", decode_redux},
    {"movmatrix", decode_movmatrix},
});

}  // namespace

std::span<const Mnemonic> warp_instructions() { return kWarpInstructions; }

}  // namespace tilepipe::sim::ptx
