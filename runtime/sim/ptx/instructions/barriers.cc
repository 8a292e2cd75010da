// Named, cluster and memory barriers.
#include <tilepipe/runtime/sim/ptx/decoder.h>

namespace tilepipe::sim::ptx {
namespace {

void decode_cluster_barrier(Decoder& in) {
  if (in.take("wait")) {
    in.take("acquire");
    return in.execute([](Context& thread) { thread.machine().cluster_wait(thread.site()); });
  }
  in.require("arrive");
  in.execute([relaxed = in.take_one_of({"release", "relaxed"}) == 1](Context& thread) {
    thread.machine().cluster_arrive(relaxed, thread.site());
  });
}

void decode_voting_barrier(Decoder& in) {
  const int op = in.require_one_of({"popc", "and", "or"});
  in.require(op == 0 ? "u32" : "pred");
  const Slot d = in.write();
  const Slot id = in.read();
  const Slot threads = in.statement().operands.size() > 3 ? in.read() : in.symbols().constant(0);
  in.execute([=, vote = in.read_predicate()](Context& thread) {
    const auto [votes, voters] = thread.machine().with_units([&](Hardware& units) {
      return units.collectives.vote_at_barrier(thread.get<int>(id), thread.get<int>(threads),
                                               thread.get<bool>(vote.first) != vote.second,
                                               thread.site());
    });
    thread.set(d, op == 0 ? votes : static_cast<int>(op == 1 ? votes == voters : votes > 0));
  });
}

void decode_barrier(Decoder& in) {
  in.take("aligned");
  if (in.take("cluster")) return decode_cluster_barrier(in);
  if (in.take("warp")) return decode_sync_warp(in);
  in.take("cta");
  if (in.take("red")) return decode_voting_barrier(in);
  const bool waits = in.require_one_of({"arrive", "sync"}) == 1;
  const Slot id = in.read();
  in.execute(
      [=, threads = in.has_operand() ? in.read() : in.symbols().constant(0)](Context& thread) {
        thread.machine().named_barrier(thread.get<int>(id), thread.get<int>(threads), waits,
                                       thread.site());
      });
}

// Where a wait goes on, if the statements after it only branch back to it until `ready` holds.
std::optional<size_t> end_of_retries(const Decoder& in, std::string_view ready) {
  const std::vector<Statement>& statements = in.symbols().function().statements;
  const auto target_of = [&](size_t index) -> std::optional<size_t> {
    if (index >= statements.size()) return std::nullopt;
    const Statement& each = statements[index];
    if ((each.opcode != "bra" && each.opcode != "bra.uni") || each.operands.size() != 1)
      return std::nullopt;
    return in.symbols().label(each, each.operands[0].name);
  };
  const size_t next = in.index() + 1;
  const std::optional<size_t> first = target_of(next);
  if (in.statement().guard || !first) return std::nullopt;
  const std::optional<Operand>& guard = statements[next].guard;
  if (!guard || guard->name != ready) return std::nullopt;
  if (guard->negated) return first == in.index() ? std::optional(next + 1) : std::nullopt;
  return target_of(next + 1) == in.index() && !statements[next + 1].guard ? first : std::nullopt;
}

// An arrival's token is the count of phases that had ended, and so has the parity to wait for.
void decode_wait(Decoder& in, Space space, bool may_suspend) {
  const u32 parity_bits = in.take("parity") ? ~0U : 1;
  in.take_one_of({"acquire", "relaxed"});
  const std::optional<size_t> end = end_of_retries(in, in.peek().name);
  const Slot ready = in.write();
  const Address barrier = in.address(space);
  const Slot parity = in.read();
  if (may_suspend && in.has_operand()) in.read();  // A hint of how long.
  in.execute(
      [=, next = end.value_or(in.index() + 1), loops = end && *end <= in.index()](Context& thread) {
        Seam& machine = thread.machine();
        // A card reads one bit of a parity, and other libraries pass a whole count.
        const u32 phase = thread.get<u32>(parity) & (thread.is_foreign() ? 1 : parity_bits);
        const bool passed =
            machine.mbarrier_wait(thread.shared(barrier), phase, end.has_value(), thread.site());
        if (!passed && may_suspend) machine.yield(thread.site());
        if (loops) thread.count_loop();
        thread.set(ready, passed);
        return thread.instruction_at(next);
      });
}

void decode_mbarrier(Decoder& in) {
  in.require("b64");
  in.take_one_of({"cta", "cluster"});
  const Space space = in.take_space();
  if (const int wait = in.take_one_of({"test_wait", "try_wait"}); wait >= 0)
    return decode_wait(in, space, wait == 1);
  if (in.take("init")) {
    const Address barrier = in.address(space);
    return in.execute([=, count = in.read()](Context& thread) {
      thread.machine().mbarrier_init(thread.shared(barrier), thread.get<u32>(count), thread.site());
    });
  }
  if (in.take("inval")) {
    return in.execute([barrier = in.address(space)](Context& thread) {
      const u32 address = thread.shared(barrier);
      thread.machine().with_units(
          [&](Hardware& units) { units.mbarriers.invalidate(address, thread.site()); });
    });
  }
  const int arrival = in.take_one_of({"arrive", "arrive_drop"});
  const bool arrives = arrival >= 0;
  const bool expects = in.take("expect_tx");
  if (!arrives && !expects) in.require("complete_tx");
  in.take_one_of({"release", "relaxed"});
  in.take("noComplete");
  const Slot token = arrives ? in.write() : kSink;
  const Address barrier = in.address(space);
  in.execute([=, operand = in.has_operand() ? in.read() : kTrue](Context& thread) {
    const u32 count = thread.get<u32>(operand);
    const u32 address = thread.shared(barrier);
    if (token != kSink) {
      thread.set(token, thread.machine().with_units([&](Hardware& units) {
        return units.mbarriers.find_barrier(units.core.current(), address, thread.site()).completed;
      }));
    }
    thread.machine().mbarrier_update(address,
                                     {.arrivals = !arrives  ? 0
                                                  : expects ? 1
                                                            : count,
                                      .expect_bytes = expects ? count : 0,
                                      .complete_bytes = arrives || expects ? 0 : count,
                                      .drop = arrival == 1},
                                     thread.site());
  });
}

constexpr auto kBarrierInstructions = std::to_array<Mnemonic>({
    {"bar", decode_barrier},
    {"barrier", decode_barrier},
    {"mbarrier", decode_mbarrier},
});

}  // namespace

std::span<const Mnemonic> barrier_instructions() { return kBarrierInstructions; }

}  // namespace tilepipe::sim::ptx
