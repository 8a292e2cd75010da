// Tensor memory: its allocation, its loads and stores, and what orders its accesses.
//
// A thread's accesses are ordered only after what it knew at its last fence after a barrier. So a
// conflict that its plain knowledge would explain is a missing fence, and any other is a race.
#include <algorithm>
#include <bit>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/machine.h>
#include <tilepipe/runtime/sim/tcgen05_operands.h>

namespace tilepipe::sim {
namespace {

constexpr u32 kLeastColumns = 32;
constexpr u32 kUnwrittenWord = ~0U;  // A NaN.
constexpr u64 kMoveCycles = 20;

struct WarpCall {
  u64 operands;
  u32* registers;
};

WarpCall& call_of(const Thread& thread) { return *static_cast<WarpCall*>(thread.operands); }

void touch(History::Visit& visit, TensorMemory& memory, const TmemRegion& region) {
  constexpr u32 kWidth = TensorMemory::kColumnsPerCell;
  const u32 end = region.column() + region.columns;
  for (u32 first = region.column(); first < end; first = first / kWidth * kWidth + kWidth) {
    u32 mask = 0;
    for (u32 column = first; column < end && column / kWidth == first / kWidth; ++column)
      mask |= region.bytes << column % kWidth * 4;
    for (u32 lane = region.lane(); lane < region.lane() + region.lanes; ++lane)
      visit.touch(memory.cells[(lane * kTmemColumns + first) / kWidth], static_cast<u16>(mask));
  }
}

}  // namespace

TensorMemory& Machine::tensor_memory(Site site) {
  require_feature(&detail::Architecture::tensor_memory, "tensor memory or tcgen05", site);
  std::shared_ptr<TensorMemory>& memory = current().block->tensor_memory;
  if (memory == nullptr) memory = std::make_shared<TensorMemory>();
  return *memory;
}

TensorMemory::Queue& Machine::tensor_queue(Block& block, const TensorMemory::QueueKey& key) {
  const auto [entry, added] = block.tensor_memory->queues.try_emplace(key);
  if (added) entry->second.actor = std::exchange(block.cluster->actors, block.cluster->actors + 2);
  return entry->second;
}

void Machine::gather_for_tensor_memory(u64 operands, u32* registers, Site site,
                                       absl::FunctionRef<void()> action) {
  Warp& warp = *current().warp;
  WarpCall mine{operands, registers};
  gather(Collective::kTensorMemory, site, &mine, [&] {
    if (std::ranges::any_of(
            warp.threads, [&](const Thread& lane) { return call_of(lane).operands != operands; })) {
      fail(ReportKind::kDivergentCollective,
           "the lanes of a warp give a tcgen05 instruction different operands",
           warp.leader().at(site), "does so here", "Give every lane the warp's first address.");
    }
    action();
  });
}

Knowledge Machine::tensor_knowledge(const Thread& thread, bool fenced,
                                    std::optional<u64> accumulator) {
  const SharedClock& start = fenced ? thread.seen_at_tensor_fence : thread.knowledge.seen;
  auto clock = start == nullptr ? std::make_shared<Clock>() : std::make_shared<Clock>(*start);
  for (const auto& [key, queue] : thread.block->tensor_memory->queues) {
    const u32 told = clock->at(queue.actor + 1);
    if (key.is_move()) {
      if (key.is_of(thread)) clock->raise(queue.actor, queue.awaited);
      if (!fenced) clock->raise(queue.actor, told);
    } else if (accumulator && (key.agent == Agent::kTmemCopy ||
                               (key.agent == Agent::kMma && key.accumulator == accumulator))) {
      // The pairs that the card keeps in order: a copy or a like MMA, and then an MMA.
      clock->raise(queue.actor, key.is_of(thread) ? queue.issued : told);
    }
  }
  return {std::move(clock), thread.knowledge.now};
}

void Machine::access_tensor_memory(std::span<const Thread> threads, const Access& access,
                                   const TmemRegions& regions, Site site,
                                   std::optional<u64> accumulator) {
  const Thread& first = threads[0];
  TensorMemory& memory = *first.block->tensor_memory;
  const auto refuse = [&](const TmemRegion& region, const char* headline) {
    fail(ReportKind::kOutOfBounds, headline, first.at(site),
         absl::StrFormat("reaches for columns %d to %d of lanes %d to %d", region.column(),
                         region.column() + region.columns - 1, region.lane(),
                         region.lane() + region.lanes - 1));
  };
  for (const TmemRegion& region : regions) {
    if (region.lane() + region.lanes > kTmemLanes ||
        region.column() + region.columns > kTmemColumns)
      refuse(region, "an access is outside tensor memory");
  }
  if (options_.checks) {
    // Freeing is not asynchronous, and needs no fence.
    const bool fenced = access.agent != Agent::kTmemFree;
    std::vector<Knowledge> witnesses;
    for (const Thread& thread : threads) {
      if (&thread == &first || thread.seen_at_tensor_fence != (&thread - 1)->seen_at_tensor_fence)
        witnesses.push_back(tensor_knowledge(thread, fenced, accumulator));
    }
    History::Visit visit = checker_.visit(access, witnesses);
    for (const TmemRegion& region : regions) touch(visit, memory, region);
    const std::optional<Access>& earlier = visit.race();
    checker_.conclude_tensor(
        visit, earlier && tensor_knowledge(first, false, accumulator).knows(earlier->done));
  }
  // After the race check, which says more of columns that another warp has just freed.
  for (const TmemRegion& region : regions) {
    for (u32 column = region.column() / kLeastColumns * kLeastColumns;
         column < region.column() + region.columns; column += kLeastColumns) {
      if (!memory.holds(column))
        refuse(region, "an access is to tensor memory that is not allocated");
    }
  }
}

void Machine::tcgen05_alloc(u32 result, int columns, Site site) {
  TensorMemory& memory = tensor_memory(site);
  Thread& thread = current();
  Warp& warp = *thread.warp;
  const auto count = static_cast<u32>(columns);
  gather_for_tensor_memory(u64{result} << 32 | count, nullptr, site, [&] {
    if (count < kLeastColumns || count > memory.allocation_limit || !std::has_single_bit(count)) {
      fail(ReportKind::kMisuse,
           "tensor memory comes in a power of two of 32 to 512 columns, and never more than the "
           "block's allocation before",
           thread.at(site), absl::StrFormat("asks for %d", columns));
    }
    if (memory.relinquished) {
      findings_.add({.kind = ReportKind::kMisuse,
                     .headline = "a block allocates tensor memory after giving up its permit",
                     .lines = {line_of(*memory.relinquished, "gives it up"),
                               line_of(thread.at(site), "allocates")}});
      throw Fault();
    }
    memory.allocation_limit = count;
    memory.wanted.push_back({count, thread.at(site), &warp});
    hold(warp, Thread::State::kWaitingForTensorMemory);
    grant_tensor_memory(memory);
  });
  if (thread.lane() == 0) store({AddressSpace::kShared, result, 4}, &warp.granted_column, site);
  sync_warp(site);
}

// The seed picks the place, since another block on the SM may hold the first columns.
void Machine::grant_tensor_memory(TensorMemory& memory) {
  std::erase_if(memory.wanted, [&](const TensorMemory::Allocation& wanted) {
    std::vector<u32> places;
    for (u32 first = 0; first < kTmemColumns; first += wanted.columns) {
      if (!memory.holds(first) && memory.allocations.lower_bound(first) ==
                                      memory.allocations.lower_bound(first + wanted.columns))
        places.push_back(first);
    }
    if (places.empty()) return false;
    const u32 first = wanted.warp->granted_column = places[scheduler_.random_below(places.size())];
    memory.allocations[first] = wanted;
    for (u32 lane = 0; lane < kTmemLanes; ++lane) {
      const size_t index = TensorMemory::index_of(lane * kTmemLaneStride + first);
      std::fill_n(&memory.words[index], wanted.columns, kUnwrittenWord);
      std::fill_n(&memory.cells[index / TensorMemory::kColumnsPerCell],
                  wanted.columns / TensorMemory::kColumnsPerCell, Cell{});
    }
    scheduler_.wake(*wanted.warp);
    return true;
  });
}

void Machine::tcgen05_relinquish(Site site) {
  TensorMemory& memory = tensor_memory(site);
  Warp& warp = *current().warp;
  gather_for_tensor_memory(0, nullptr, site, [&] {
    memory.relinquished = warp.leader().at(site);
    scheduler_.wake(warp);
  });
}

void Machine::tcgen05_dealloc(u32 address, int columns, Site site) {
  TensorMemory& memory = tensor_memory(site);
  Warp& warp = *current().warp;
  const auto count = static_cast<u32>(columns);
  gather_for_tensor_memory(u64{address} << 32 | count, nullptr, site, [&] {
    const auto found = memory.allocations.find(address);
    if (found == memory.allocations.end() || found->second.columns != count) {
      fail(ReportKind::kMisuse, "tensor memory is freed once, as it was allocated",
           warp.leader().at(site), absl::StrFormat("frees %d columns at %#x", columns, address));
    }
    access_tensor_memory(warp.threads.first(1),
                         checker_.access_by(warp.leader(), Agent::kTmemFree, true, site),
                         {{address, kTmemLanes, count}}, site);
    memory.allocations.erase(found);
    scheduler_.wake(warp);
    grant_tensor_memory(memory);
  });
}

void Machine::report_tensor_memory_leak(const Block& block) {
  if (block.tensor_memory == nullptr || block.tensor_memory->allocations.empty()) return;
  const TensorMemory::Allocation& leaked = block.tensor_memory->allocations.begin()->second;
  note(ReportKind::kTensorMemoryLeak,
       absl::StrFormat("block %d ends with %d columns of tensor memory allocated", block.index,
                       leaked.columns),
       leaked.who, "allocates them",
       "One warp must call isa::tcgen05_dealloc after the last access.");
}

// The data moves at once. The access lasts until the warp has waited for it.
void Machine::tcgen05_move(const isa::detail::TmemMove& move, Site site) {
  TensorMemory& memory = tensor_memory(site);
  Warp& warp = *current().warp;
  if (options_.checks) check_lease(current(), move.lease, site);
  gather_for_tensor_memory(move.address, move.registers, site, [&] {
    const TmemRegion region = move_region(move);
    const auto own = static_cast<u32>(warp.index % 4 * kWarpThreads);
    if (region.lane() != own && region.lane() + region.lanes != own + kWarpThreads) {
      fail(ReportKind::kOutOfBounds,
           absl::StrFormat(
               "warp %d reaches only lanes %d to %d of tensor memory, whole or by halves",
               warp.index, own, own + kWarpThreads - 1),
           warp.leader().at(site),
           absl::StrFormat("reaches for %d from lane %d", region.lanes, region.lane()));
    }
    const Agent agent = move.store ? Agent::kTmemStore : Agent::kTmemLoad;
    TensorMemory::Queue& queue = tensor_queue(*warp.block, {agent, warp.index});
    Access access = checker_.access_by(warp.leader(), agent, move.store, site);
    access.done = {access.done.cluster, queue.actor, ++queue.issued};
    access_tensor_memory(warp.threads, access, {region}, site);
    for (const Thread& thread : warp.threads) {
      for (u32 i = 0; i < static_cast<u32>(move.count); ++i) {
        u32& word =
            memory.at(move.address + move_offset(move.shape, static_cast<u32>(thread.lane()), i));
        u32& held = call_of(thread).registers[i];
        (move.store ? word : held) = move.store ? held : word;
      }
    }
    scheduler_.wake(warp);
  });
  current().time += kMoveCycles;
}

void Machine::tcgen05_wait(bool stores, Site site) {
  tensor_memory(site);
  Warp& warp = *current().warp;
  gather_for_tensor_memory(0, nullptr, site, [&] {
    TensorMemory::Queue& queue =
        tensor_queue(*warp.block, {stores ? Agent::kTmemStore : Agent::kTmemLoad, warp.index});
    queue.awaited = queue.issued;
    learn(warp.leader(), queue.actor + 1, queue.awaited);
    for (Thread& thread : warp.threads) thread.knowledge.seen = warp.leader().knowledge.seen;
    scheduler_.wake(warp);
  });
}

void Machine::tcgen05_fence_before(Site site) {
  const TensorMemory& memory = tensor_memory(site);
  Thread& thread = current();
  for (const auto& [key, queue] : memory.queues) {
    if (!key.is_of(thread)) continue;
    if (key.is_move()) {
      learn(thread, queue.actor, queue.awaited);
    } else {
      learn(thread, queue.actor + 1, queue.issued);
    }
  }
}

void Machine::tcgen05_fence_after(Site site) {
  tensor_memory(site);
  current().seen_at_tensor_fence = current().knowledge.seen;
}

}  // namespace tilepipe::sim
