// Cluster launch control: a cluster takes over the work of one that has not started.
#include <tilepipe/runtime/sim/ptx/decoder.h>

namespace tilepipe::sim::ptx {
namespace {

u32 first_block(Context& thread, const Slots& answer, size_t axis) {
  if (thread.get<u64>(answer[1]) != TmaUnit::kCancelled)
    thread.fail(ReportKind::kMisuse, "an answer that has cancelled no cluster is asked for one");
  u64 cluster = thread.get<u32>(answer[0]);
  for (size_t inner = 0; inner < axis; ++inner) cluster /= thread.base(Base::kClusters, inner);
  return static_cast<u32>(cluster % thread.base(Base::kClusters, axis) *
                          thread.base(Base::kBlocksInCluster, axis));
}

void decode_query(Decoder& in) {
  if (in.take("is_canceled")) {
    in.require("pred");
    const Slot d = in.write();
    return in.execute([=, answer = in.read_wide()](Context& thread) {
      thread.set(d, thread.machine().with_units([&](Hardware& units) {
        return units.tma.has_cancelled(thread.get<u64>(answer[1]), thread.site());
      }));
    });
  }
  in.require("b32");
  const int only =
      in.take_one_of({"get_first_ctaid::x", "get_first_ctaid::y", "get_first_ctaid::z"});
  if (only < 0) in.require_all({"get_first_ctaid", "v4"});
  const Slots d = in.write_vector(only < 0 ? 4 : 1);
  in.execute([=, answer = in.read_wide()](Context& thread) {
    for (size_t i = 0; i < d.size() && i < 3; ++i)
      thread.set(d[i], first_block(thread, answer, only < 0 ? i : only));
  });
}

void decode_launch_control(Decoder& in) {
  in.require("b128");
  if (in.take("query_cancel")) return decode_query(in);
  in.require_all({"try_cancel", "async", "mbarrier::complete_tx::bytes"});
  const Space space = in.take_space();
  const Address answer = in.address(space);
  in.execute([=, barrier = in.address(space),
              to_all = in.take("multicast::cluster::all")](Context& thread) {
    const u32 to = thread.shared(answer);
    thread.machine().try_cancel(to, thread.shared(barrier), to_all, thread.site());
  });
}

constexpr auto kLaunchControlInstructions =
    std::to_array<Mnemonic>({{"clusterlaunchcontrol", decode_launch_control}});

}  // namespace

std::span<const Mnemonic> launch_control_instructions() { return kLaunchControlInstructions; }

}  // namespace tilepipe::sim::ptx
