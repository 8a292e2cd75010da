// The tensor cores. A wgmma is checked when the whole warpgroup has issued it. Its group reads
// shared memory at some step after the commit, and ends at some later one.
#include <algorithm>
#include <cstring>
#include <utility>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/fragments.h>
#include <tilepipe/runtime/sim/machine.h>

namespace tilepipe::sim {
namespace {

using isa::detail::MmaOperands;

// No kernel gets by with fewer registers beside its accumulator.
constexpr int kLeastOtherRegisters = 24;
constexpr u64 kMmaLatencyCycles = 30;

SharedOperand shared_a(const MmaOperands& x) {
  return {x.a_descriptor, 64, x.op.a_row_bytes(), x.op.transpose_a};
}
SharedOperand shared_b(const MmaOperands& x) {
  return {x.b_descriptor, x.op.n, x.op.b_row_bytes(), x.op.transpose_b};
}

const MmaOperands& operands_of(const Thread& thread) {
  return *static_cast<const MmaOperands*>(thread.operands);
}

std::vector<u32> registers_of(ThreadOperands threads, const u32* MmaOperands::* which, int each) {
  std::vector<u32> registers;
  for (const MmaOperands& thread : threads)
    registers.insert(registers.end(), thread.*which, thread.*which + each);
  return registers;
}

struct Product {
  MmaMatrices matrices;
  ThreadOperands threads;
};

// Products into the same registers stay in one matrix from the first to the last.
void compute(std::span<const Product> products) {
  std::vector<u32> d;
  for (size_t i = 0; i < products.size(); ++i) {
    const auto& [matrices, threads] = products[i];
    const auto shares_with = [&](size_t j) {
      return j < products.size() && products[j].threads[0].d == products[i].threads[0].d;
    };
    if (!shares_with(i - 1)) {
      d.resize(static_cast<size_t>(matrices.m) * static_cast<size_t>(matrices.op.n));
      if (matrices.accumulate) gather_accumulator(threads, d);
    }
    multiply(matrices, d);
    if (!shares_with(i + 1)) scatter_accumulator(d, threads);
  }
}

MmaMatrices matrices_for(ThreadOperands threads) {
  const MmaOperands& first = threads[0];
  MmaMatrices matrices{.op = first.op,
                       .m = static_cast<int>(threads.size()) / 2,
                       .accumulate = first.accumulate,
                       .a = {},
                       .b = {},
                       .b_index = {}};
  if (first.op.sparse)
    matrices.b_index = b_index_from_metadata(first.op, threads).value_or(std::vector<u8>());
  return matrices;
}

}  // namespace

void Machine::check_instruction(std::span<const MmaOperands> threads, const Culprit& who) {
  const MmaOperands& first = threads[0];
  const bool uniform = std::ranges::all_of(threads, [&](const MmaOperands& x) {
    return x.op == first.op && x.a_descriptor == first.a_descriptor &&
           x.b_descriptor == first.b_descriptor && x.accumulate == first.accumulate &&
           (x.a == nullptr) == (first.a == nullptr);
  });
  if (!uniform) {
    fail(ReportKind::kDivergentCollective,
         "the threads of one MMA give it different instructions or tiles", who, "issues it",
         "Choose tiles by warpgroup, not by warp or by lane.");
  }
  if (const auto why =
          why_no_instruction(first.op, static_cast<int>(threads.size()) / 2, first.a != nullptr)) {
    fail(ReportKind::kMisuse, *why, who, "issues one");
  }
  if (first.op.sparse && !b_index_from_metadata(first.op, threads)) {
    fail(ReportKind::kUnsupported, "sparse metadata with a code that PTX leaves undefined", who,
         "multiplies with it", "The codes are 4, 8, 9, 12, 13 and 14, and for tf32 only 4 and 14.");
  }
  if (profile_ != nullptr) profiler_->add_mma(who, first.op, static_cast<int>(threads.size()) / 2);
}

void Machine::mma(const MmaOperands& operands, Site site) {
  if (operands.op.kind != isa::MmaKind::kPlain) {
    require_feature(
        &detail::Architecture::narrow_mma,
        operands.op.block_scaled() ? "block-scaled mma.sync" : "mma.sync of kind f8f6f4", site);
  }
  MmaOperands mine = operands;
  Warp& warp = *current().warp;
  gather(Collective::kMma, site, &mine, [&] {
    std::array<MmaOperands, kWarpThreads> threads;
    std::ranges::transform(warp.threads, threads.begin(), operands_of);
    check_instruction(threads, warp.leader().at(site));
    Product product{matrices_for(threads), threads};
    product.matrices.a =
        a_from_fragments(mine.op, registers_of(threads, &MmaOperands::a, mine.op.a_registers()));
    product.matrices.b =
        b_from_fragments(mine.op, registers_of(threads, &MmaOperands::b, mine.op.b_registers()));
    product.matrices.blackwell = architecture_.narrow_mma;
    if (const auto why = unpack_narrow_fragments(threads, product.matrices))
      fail(ReportKind::kMisuse, *why, warp.leader().at(site), "issues the MMA");
    compute({&product, 1});
    scheduler_.wake(warp);
  });
  current().time += kMmaLatencyCycles;
}

void Machine::wgmma_fence(Site site) {
  require_feature(&detail::Architecture::wgmma, "wgmma", site);
  Warp& warp = *current().warp;
  gather(Collective::kWgmmaFence, site, nullptr, [&] { scheduler_.wake(warp); });
}

void Machine::wgmma(const MmaOperands& operands, Site site) {
  require_feature(&detail::Architecture::wgmma, "wgmma", site);
  MmaOperands mine = operands;
  Warp& warp = *current().warp;
  gather(Collective::kWgmma, site, &mine, [&] {
    Warpgroup& warpgroup = *warp.group;
    warpgroup.at_mma.push_back(&warp);
    if (warpgroup.at_mma.size() < 4) return hold(warp, Thread::State::kWaitingForWarpgroup);
    std::ranges::sort(warpgroup.at_mma);
    issue_wgmma(warpgroup, site);
    for (Warp* each : std::exchange(warpgroup.at_mma, {})) scheduler_.wake(*each);
  });
}

void Machine::issue_wgmma(Warpgroup& warpgroup, Site site) {
  auto instruction = std::make_unique<MmaGroup::Instruction>();
  auto& threads = instruction->threads;
  auto* next = threads.begin();
  for (const Warp* warp : warpgroup.at_mma)
    next = std::ranges::transform(warp->threads, next, operands_of).out;
  const Warp& first_warp = *warpgroup.at_mma[0];
  const Culprit who = first_warp.leader().at(site);
  const MmaOperands& first = threads[0];
  check_instruction(threads, who);

  // One instruction must fit what the kernel is launched with, whatever setmaxnreg grants later.
  const int budget = std::min(first_warp.registers, shape_.launch_registers());
  if (first.op.d_registers() + kLeastOtherRegisters > budget) {
    fail(ReportKind::kBudget,
         absl::StrFormat("an accumulator of %d registers does not fit a thread's %d",
                         first.op.d_registers(), budget),
         who, "issues the MMA",
         "Use fewer columns, fewer threads in the block, or more registers for this role.");
  }
  read_operands(warpgroup, first, site);
  for (const MmaOperands& thread : threads) take_registers(thread, who);
  if (first.a != nullptr) instruction->a_fragments = registers_of(threads, &MmaOperands::a, 4);
  warpgroup.open.instructions.push_back(std::move(instruction));
}

void Machine::take_registers(const MmaOperands& operands, const Culprit& who) {
  for (isa::detail::RegisterState* state : {operands.d_state, operands.a_state}) {
    if (state == nullptr) continue;
    if (options_.checks && !state->fenced && findings_.wants(ReportKind::kMissingMmaFence)) {
      note(ReportKind::kMissingMmaFence,
           "an MMA takes registers that were used since their last fence", who, "issues it",
           "Call mma_fence on them first.");
    }
    const bool is_read = state == operands.a_state || operands.accumulate;
    if (options_.checks && is_read && !state->defined &&
        findings_.wants(ReportKind::kUninitialized)) {
      note(ReportKind::kUninitialized, "an MMA reads registers that nothing has written", who,
           "issues it", "Let the first MMA of a sum overwrite its accumulator.");
    }
    state->defined = true;
    state->owner = who.site;
    ++state->in_flight;
  }
}

void Machine::read_operands(Warpgroup& warpgroup, const MmaOperands& operands, Site site) {
  const Thread& leader = warpgroup.at_mma[0]->leader();
  Block& block = *leader.block;
  absl::InlinedVector<SharedOperand, 2> tiles{shared_b(operands)};
  if (operands.a == nullptr) tiles.push_back(shared_a(operands));
  for (const SharedOperand& tile : tiles) {
    const auto [first, last] = std::ranges::minmax(tile.pieces());
    locate(leader, first, last + kCellBytes - first, 1, site);
  }
  if (!options_.checks) return;

  check_lease(leader, operands.a_lease, site);
  check_lease(leader, operands.b_lease, site);
  // Each warp reads for itself, so each must know that the tiles are there.
  std::array<Knowledge, 4> witnesses;
  std::ranges::transform(warpgroup.at_mma, witnesses.begin(),
                         [](const Warp* warp) { return warp->leader().knowledge; });
  Access access = checker_.access_by(leader, Agent::kMma, false, site);
  access.done = {block.cluster->index, warpgroup.actor, warpgroup.commits + 1};
  History::Visit visit = checker_.visit(access, witnesses);
  for (const SharedOperand& tile : tiles) {
    for (const u32 piece : tile.pieces())
      RaceChecker::touch_shared(visit, block, piece, kCellBytes);
  }
  checker_.conclude_shared(visit, *block.cluster);
}

void Machine::wgmma_commit(Site site) {
  require_feature(&detail::Architecture::wgmma, "wgmma", site);
  Warp& warp = *current().warp;
  gather(Collective::kWgmmaCommit, site, nullptr, [&] {
    scheduler_.wake(warp);
    Warpgroup& warpgroup = *warp.group;
    if (++warp.mma_commits <= warpgroup.commits) return;
    MmaGroup& group = warpgroup.committed.emplace_back(std::exchange(warpgroup.open, {}));
    group.number = ++warpgroup.commits;

    u64& free_time = warp.block->tensor_free_time;
    const u64 begin = free_time = std::max(free_time, warp.leader().time);
    for (const auto& instruction : group.instructions)
      free_time += static_cast<u64>(instruction->threads[0].op.n / 2);
    group.end_time = free_time + kMmaLatencyCycles;
    // On one track, whichever of the four warps commits first.
    const Warp& first_warp = *(&warp - warp.index % 4);
    trace(first_warp.threads[0], Timeline::Activity::kMma, begin, free_time,
          [&] { return absl::StrFormat("%d wgmma", group.instructions.size()); });
    start_next_group(*warp.block, warpgroup);
  });
}

void Machine::start_next_group(Block& block, Warpgroup& warpgroup) {
  if (warpgroup.running || warpgroup.finished == warpgroup.commits) return;
  warpgroup.running = true;
  scheduler_.post([this, &block, &warpgroup] {
    MmaGroup& group = warpgroup.group(warpgroup.finished + 1);
    std::vector<Product> products;
    for (const auto& instruction : group.instructions) {
      const MmaOperands& first = instruction->threads[0];
      MmaMatrices& matrices =
          products.emplace_back(Product{matrices_for(instruction->threads), instruction->threads})
              .matrices;
      matrices.a = first.a == nullptr ? shared_a(first).gather(block.smem, kSmemStart)
                                      : a_from_fragments(first.op, instruction->a_fragments);
      matrices.b = shared_b(first).gather(block.smem, kSmemStart);
    }
    group.arithmetic = workers_->submit([products = std::move(products)] { compute(products); });
    scheduler_.post_late([this, &block, &warpgroup, &group] {
      workers_->wait(group.arithmetic);
      ++warpgroup.finished;
      warpgroup.running = false;
      for (Warp* warp : std::exchange(warpgroup.waiters, {})) retire_groups(*warp);
      start_next_group(block, warpgroup);
    });
  });
}

void Machine::wgmma_wait(int pending, Site site) {
  require_feature(&detail::Architecture::wgmma, "wgmma", site);
  Warp& warp = *current().warp;
  gather(Collective::kWgmmaWait, site, nullptr, [&] {
    warp.mma_awaited = warp.mma_commits - std::min(warp.mma_commits, static_cast<u32>(pending));
    retire_groups(warp);
  });
}

void Machine::retire_groups(Warp& warp) {
  Warpgroup& warpgroup = *warp.group;
  if (warpgroup.finished < warp.mma_awaited) {
    hold(warp, Thread::State::kWaitingForMma);
    warpgroup.waiters.push_back(&warp);
    return;
  }
  u64 end_time = 0;
  while (warp.mma_retired < warp.mma_awaited) {
    MmaGroup& group = warpgroup.group(++warp.mma_retired);
    end_time = group.end_time;
    for (const auto& instruction : group.instructions) {
      const auto first_lane = static_cast<size_t>(warp.index % 4) * kWarpThreads;
      for (const MmaOperands& thread :
           std::span(instruction->threads).subspan(first_lane, kWarpThreads)) {
        --thread.d_state->in_flight;
        if (thread.a_state != nullptr) --thread.a_state->in_flight;
      }
    }
    if (++group.retired_warps == 4) warpgroup.committed.pop_front();
  }
  learn(warp.leader(), warpgroup.actor, warp.mma_retired);
  warp.for_each(warp.live, [&](Thread& thread) {
    thread.knowledge.seen = warp.leader().knowledge.seen;
    wait_until(thread, end_time, [] { return "wgmma"; }, "the tensor cores");
  });
  scheduler_.wake(warp);
}

void Machine::touched_in_flight(const isa::detail::RegisterState& state, bool dying, Site site) {
  const Thread& thread = current();
  Report report{.kind = ReportKind::kRegistersInFlight,
                .headline = dying ? "registers go out of scope while an MMA owns them"
                                  : "registers are touched while an MMA owns them",
                .lines = {line_of(thread.at(state.owner), "gives them to an MMA")},
                .advice = "Commit, and wait until that group is no longer pending."};
  if (!dying)
    report.lines.push_back(
        line_of(thread.at(site), "touches them before the wait that retires it"));
  findings_.add(std::move(report));
  throw Fault();
}

}  // namespace tilepipe::sim
