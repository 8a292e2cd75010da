#include <algorithm>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/arithmetic/fragments.h>
#include <tilepipe/runtime/sim/checks/tensor_checks.h>

namespace tilepipe::sim {
namespace {

// No kernel gets by with fewer registers beside its accumulator.
constexpr int kLeastOtherRegisters = 24;

void touch(History::Visit& visit, TensorMemory& memory, const TmemRegion& region) {
  constexpr u32 kWidth = TensorMemory::kColumnsPerCell;
  const u32 end = region.column() + region.columns;
  for (u32 first = region.column(); first < end; first = first / kWidth * kWidth + kWidth) {
    u32 mask = 0;
    for (u32 column = first; column < end && column / kWidth == first / kWidth; ++column)
      mask |= region.bytes << column % kWidth * 4;
    for (u32 lane = region.lane(); lane < region.lane() + region.lanes; ++lane) {
      const u32 word = lane * kTmemColumns + first;
      visit.touch(memory.cells[word / kWidth], static_cast<u16>(mask), word * sizeof(u32));
    }
  }
}

}  // namespace

void TensorChecks::check_instruction(std::span<const MmaOperands> threads, const Culprit& who) {
  const MmaOperands& first = threads[0];
  const bool uniform = std::ranges::all_of(threads, [&](const MmaOperands& x) {
    return x.op == first.op && x.a_descriptor == first.a_descriptor &&
           x.b_descriptor == first.b_descriptor && x.accumulate == first.accumulate &&
           (x.a == nullptr) == (first.a == nullptr);
  });
  if (!uniform) {
    core_.fail(ReportKind::kDivergentCollective,
               "the threads of one MMA give it different instructions or tiles", who, "issues it",
               "Choose tiles by warpgroup, not by warp or by lane.");
  }
  if (const auto why =
          why_no_instruction(first.op, static_cast<int>(threads.size()) / 2, first.a != nullptr)) {
    core_.fail(ReportKind::kMisuse, *why, who, "issues one");
  }
  bool undefined = false;
  if (first.op.sparse) b_index_from_metadata(first.op, threads, &undefined);
  if (undefined) {
    core_.warn_or_fail(
        ReportKind::kUnsupported, "sparse metadata with a code that PTX leaves undefined", who,
        "multiplies with it", "The codes are 4, 8, 9, 12, 13 and 14, and for tf32 only 4 and 14.");
  }
}

void TensorChecks::touched_in_flight(const isa::detail::RegisterState& state, bool dying,
                                     Site site) {
  const Thread& thread = core_.current();
  Report report{.kind = ReportKind::kRegistersInFlight,
                .headline = dying ? "registers go out of scope while an MMA owns them"
                                  : "registers are touched while an MMA owns them",
                .lines = {line_of(thread.at(state.owner), "gives them to an MMA")},
                .advice = "Commit, and wait until that group is no longer pending."};
  if (!dying)
    report.lines.push_back(
        line_of(thread.at(site), "touches them before the wait that retires it"));
  core_.findings.add(std::move(report));
  throw Fault();
}

void TensorChecks::check_wgmma_reads(const Warpgroup& warpgroup, const MmaOperands& operands,
                                     std::span<const SharedOperand> tiles, Site site) {
  const Thread& leader = warpgroup.at_mma[0]->leader();
  Block& block = *leader.block;
  if (!core_.options.checks) return;

  // B is the first, since A may be in registers.
  for (const SharedOperand& tile : tiles) {
    accesses_.check_lease(leader, &tile == tiles.data() ? operands.b_lease : operands.a_lease, site,
                          SharedPlace{&block, tile.pieces()[0]});
  }
  // Each warp reads for itself, so each must know that the tiles are there.
  std::array<Knowledge, 4> witnesses;
  std::ranges::transform(warpgroup.at_mma, witnesses.begin(),
                         [](const Warp* warp) { return warp->leader().knowledge; });
  Access access = core_.checker.access_by(leader, Agent::kMma, false, site);
  access.done = {block.cluster->index, warpgroup.actor, warpgroup.commits + 1};
  History::Visit visit = core_.checker.visit(access, witnesses);
  for (const SharedOperand& tile : tiles) {
    for (const u32 piece : tile.pieces())
      RaceChecker::touch_shared(visit, block, piece, kCellBytes);
  }
  core_.checker.conclude_shared(visit, block);
}

void TensorChecks::check_registers(const isa::detail::RegisterState& state, bool is_read,
                                   const Culprit& who) {
  if (core_.options.checks && !state.fenced && core_.findings.wants(ReportKind::kMissingMmaFence)) {
    core_.note(ReportKind::kMissingMmaFence,
               "an MMA takes registers that were used since their last fence", who, "issues it",
               "Call mma_fence on them first.");
  }
  if (core_.options.checks && is_read && !state.defined &&
      core_.findings.wants(ReportKind::kUninitialized)) {
    core_.note(ReportKind::kUninitialized, "an MMA reads registers that nothing has written", who,
               "issues it", "Let the first MMA of a sum overwrite its accumulator.");
  }
}

void TensorChecks::check_budget(const Warp& first_warp, const MmaOperands& first,
                                const Culprit& who) {
  // One instruction must fit what the kernel is launched with, whatever setmaxnreg grants later.
  const int budget = std::min(first_warp.registers, core_.launch_registers);
  if (first.op.d_registers() + kLeastOtherRegisters > budget) {
    core_.fail(ReportKind::kBudget,
               absl::StrFormat("an accumulator of %d registers does not fit a thread's %d",
                               first.op.d_registers(), budget),
               who, "issues the MMA",
               "Use fewer columns, fewer threads in the block, or more registers for this role.");
  }
}

void TensorChecks::check_tcgen05_reads(Block& block, std::span<const u32> pieces, u32 piece_bytes,
                                       const Access& access, Site site) {
  const Thread& thread = core_.current();
  if (!core_.options.checks) return;
  History::Visit visit = core_.checker.visit(access, {&thread.knowledge, 1});
  for (const u32 piece : pieces) RaceChecker::touch_shared(visit, block, piece, piece_bytes);
  core_.checker.conclude_shared(visit, block);
  accesses_.note_visitor(block,
                         {access.done, thread.at(site), "has the tensor cores reading from"});
}

Knowledge TensorChecks::tensor_knowledge(const Thread& thread, const SharedClock& start,
                                         bool fenced, std::optional<u64> accumulator) {
  auto clock = start == nullptr ? std::make_shared<Clock>() : std::make_shared<Clock>(*start);
  for (const Block& block : thread.block->cluster->blocks) {
    if (block.rank / 2 != thread.block->rank / 2 || block.tensor_memory == nullptr) continue;
    for (const auto& [key, queue] : block.tensor_memory->queues) {
      const u32 told = clock->at(queue.actor + 1);
      const bool own = &block == thread.block && key.is_of(thread);
      if (key.is_move()) {
        if (own) clock->raise(queue.actor, queue.awaited);
        if (!fenced) clock->raise(queue.actor, told);
      } else if (accumulator && (key.agent == Agent::kTmemCopy ||
                                 (key.agent == Agent::kMma && key.accumulator == accumulator))) {
        // The pairs that the card keeps in order: a copy or a like MMA, and then an MMA.
        clock->raise(queue.actor, own ? queue.issued : told);
      }
    }
  }
  return {std::move(clock), thread.knowledge.now};
}

void TensorChecks::access_tensor_memory(Block& block, std::span<const Thread> threads,
                                        const Access& access, const TmemRegions& regions, Site site,
                                        std::optional<u64> accumulator) {
  const Thread& first = threads[0];
  TensorMemory& memory = *block.tensor_memory;
  const auto refuse = [&](const TmemRegion& region, const char* headline) {
    core_.fail(ReportKind::kOutOfBounds, headline, first.at(site),
               absl::StrFormat("reaches for columns %d to %d of lanes %d to %d", region.column(),
                               region.column() + region.columns - 1, region.lane(),
                               region.lane() + region.lanes - 1));
  };
  for (const TmemRegion& region : regions) {
    if (region.lane() + region.lanes > kTmemLanes ||
        region.column() + region.columns > kTmemColumns)
      refuse(region, "an access is outside tensor memory");
  }
  if (core_.options.checks) {
    // Freeing is not asynchronous, and needs no fence.
    const bool fenced = access.agent != Agent::kTmemFree;
    std::vector<Knowledge> witnesses;
    for (const Thread& thread : threads) {
      if (&thread == &first || thread.seen_at_tensor_fence != (&thread - 1)->seen_at_tensor_fence)
        witnesses.push_back(
            tensor_knowledge(thread, fenced ? thread.seen_at_tensor_fence : thread.knowledge.seen,
                             fenced, accumulator));
    }
    History::Visit visit = core_.checker.visit(access, witnesses);
    for (const TmemRegion& region : regions) touch(visit, memory, region);
    core_.checker.conclude_tensor(
        visit,
        visit.races().empty() ? first.knowledge
                              : tensor_knowledge(first, first.knowledge.seen, false, accumulator),
        block.cluster->relaxed_clock_of(first));
  }
  // After the race check, which says more of columns that another warp has just freed.
  for (const TmemRegion& region : regions) {
    for (u32 column = region.column() / TensorMemory::kLeastColumns * TensorMemory::kLeastColumns;
         column < region.column() + region.columns; column += TensorMemory::kLeastColumns) {
      if (!memory.holds(column))
        refuse(region, "an access is to tensor memory that is not allocated");
    }
  }
}

void TensorChecks::report_tensor_memory_leak(const Block& block) {
  if (block.tensor_memory == nullptr || block.tensor_memory->allocations.empty()) return;
  const TensorMemory::Allocation& leaked = block.tensor_memory->allocations.begin()->second;
  core_.note(ReportKind::kTensorMemoryLeak,
             absl::StrFormat("block %d ends with %d columns of tensor memory allocated",
                             block.index, leaked.columns),
             leaked.who, "allocates them",
             "One warp must call isa::tcgen05_dealloc after the last access.");
}

}  // namespace tilepipe::sim
