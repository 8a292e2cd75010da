// Named, cluster and memory barriers, and the fences.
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

void decode_barrier(Decoder& in) {
  in.take("aligned");
  if (in.take("cluster")) return decode_cluster_barrier(in);
  if (in.take("warp")) {
    in.require("sync");
    return in.execute([members = in.read()](Context& thread) {
      thread.require_whole_warp(members);
      thread.machine().sync_warp(thread.site());
    });
  }
  in.take("cta");
  const bool waits = in.require_one_of({"arrive", "sync"}) == 1;
  const Slot id = in.read();
  in.execute(
      [=, threads = in.has_operand() ? in.read() : in.symbols().constant(0)](Context& thread) {
        thread.machine().named_barrier(thread.get<int>(id), thread.get<int>(threads), waits,
                                       thread.site());
      });
}

// Whether the statement after this one branches back to it for as long as `ready` is false.
bool is_retried(const Decoder& in, std::string_view ready) {
  const std::vector<Statement>& statements = in.symbols().function().statements;
  if (in.statement().guard || in.index() + 1 == statements.size()) return false;
  const Statement& next = statements[in.index() + 1];
  return (next.opcode == "bra" || next.opcode == "bra.uni") && next.operands.size() == 1 &&
         next.guard && next.guard->negated && next.guard->name == ready &&
         in.symbols().label(next, next.operands[0].name) == in.index();
}

void decode_wait(Decoder& in, Space space, bool may_suspend) {
  in.require("parity");
  in.take("acquire");
  const bool blocks = is_retried(in, in.peek().name);
  const Slot ready = in.write();
  const Address barrier = in.address(space);
  const Slot parity = in.read();
  if (may_suspend && in.has_operand()) in.read();  // A hint of how long.
  in.execute([=, next = in.index() + (blocks ? 2 : 1)](Context& thread) {
    Seam& machine = thread.machine();
    const bool passed = machine.mbarrier_wait(thread.shared(barrier), thread.get<u32>(parity),
                                              blocks, thread.site());
    if (!passed && may_suspend) machine.yield(thread.site());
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
  const int arrival = in.take_one_of({"arrive", "arrive_drop"});
  const bool arrives = arrival >= 0;
  const bool expects = in.take("expect_tx");
  if (!arrives && !expects) in.require("complete_tx");
  in.take(arrives ? "release" : "relaxed");
  // Only a wait without `.parity` reads an arrival's result, and that is not modelled.
  if (arrives) in.write();
  const Address barrier = in.address(space);
  in.execute([=, operand = in.has_operand() ? in.read() : kTrue](Context& thread) {
    const u32 count = thread.get<u32>(operand);
    thread.machine().mbarrier_update(thread.shared(barrier),
                                     {.arrivals = !arrives  ? 0
                                                  : expects ? 1
                                                            : count,
                                      .expect_bytes = expects ? count : 0,
                                      .complete_bytes = arrives || expects ? 0 : count,
                                      .drop = arrival == 1},
                                     thread.site());
  });
}

void decode_fence(Decoder& in) {
  if (in.take("mbarrier_init")) {
    in.require_all({"release", "cluster"});
    return in.execute([](Context& thread) { thread.machine().fence_mbarrier_init(); });
  }
  if (in.take("proxy")) {
    in.require("async");
    const Space space = in.take_space();  // With none, it covers both.
    const bool shared = space == Space::kShared || space == Space::kCluster;
    if (!shared && space != Space::kGlobal && space != Space::kGeneric) throw Unmodelled();
    return in.execute([=](Context& thread) {
      if (space != Space::kGlobal) thread.machine().fence_proxy_async();
      if (!shared) thread.machine().fence_proxy_async_global();
    });
  }
  // The machine's accesses are in one order already. Its checks learn nothing from these fences.
  in.take_one_of({"sc", "acq_rel"});
  in.require_one_of({"cta", "cluster", "gpu", "gl", "sys"});
  in.execute([](Context& /*thread*/) {});
}

constexpr auto kBarrierInstructions = std::to_array<Mnemonic>({
    {"bar", decode_barrier},
    {"barrier", decode_barrier},
    {"mbarrier", decode_mbarrier},
    {"fence", decode_fence},
    {"membar", decode_fence},
});

}  // namespace

std::span<const Mnemonic> barrier_instructions() { return kBarrierInstructions; }

}  // namespace tilepipe::sim::ptx
