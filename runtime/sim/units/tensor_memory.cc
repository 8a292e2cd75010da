#include <algorithm>
#include <bit>
#include <utility>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/arithmetic/tcgen05_operands.h>
#include <tilepipe/runtime/sim/units/tensor_memory.h>

namespace tilepipe::sim {
namespace {

constexpr u32 kUnwrittenWord = ~0U;  // A NaN.
constexpr u64 kMoveCycles = 20;

struct WarpCall {
  u64 operands;
  u32* registers;
};

WarpCall& call_of(const Thread& thread) { return *static_cast<WarpCall*>(thread.operands); }

}  // namespace

TensorMemory& TensorMemoryUnit::tensor_memory(Site site) {
  core_.require_feature(&detail::Architecture::tensor_memory, "tensor memory or tcgen05", site);
  std::shared_ptr<TensorMemory>& memory = core_.current().block->tensor_memory;
  if (memory == nullptr) memory = std::make_shared<TensorMemory>();
  return *memory;
}

TensorMemory::Queue& TensorMemoryUnit::tensor_queue(Block& block,
                                                    const TensorMemory::QueueKey& key) {
  const auto [entry, added] = block.tensor_memory->queues.try_emplace(key);
  if (added) entry->second.actor = std::exchange(block.cluster->actors, block.cluster->actors + 2);
  return entry->second;
}

void TensorMemoryUnit::gather_for_tensor_memory(u64 operands, u32* registers, Site site,
                                                absl::FunctionRef<void()> action) {
  Warp& warp = *core_.current().warp;
  WarpCall mine{operands, registers};
  collectives_.gather(Collective::kTensorMemory, site, &mine, [&] {
    if (std::ranges::any_of(
            warp.threads, [&](const Thread& lane) { return call_of(lane).operands != operands; })) {
      core_.fail(ReportKind::kDivergentCollective,
                 "the lanes of a warp give a tcgen05 instruction different operands",
                 warp.leader().at(site), "does so here",
                 "Give every lane the warp's first address.");
    }
    action();
  });
}

void TensorMemoryUnit::tcgen05_alloc(u32 result, int columns, int blocks, Site site) {
  TensorMemory& memory = tensor_memory(site);
  Thread& thread = core_.current();
  Warp& warp = *thread.warp;
  const auto count = static_cast<u32>(columns);
  gather_for_tensor_memory(u64{result} << 32 | count, nullptr, site, [&] {
    if (count < TensorMemory::kLeastColumns || count > memory.allocation_limit ||
        !std::has_single_bit(count)) {
      core_.fail(
          ReportKind::kMisuse,
          "tensor memory comes in a power of two of 32 to 512 columns, and never more than the "
          "block's allocation before",
          thread.at(site), absl::StrFormat("asks for %d", columns));
    }
    if (memory.relinquished) {
      core_.findings.add({.kind = ReportKind::kMisuse,
                          .headline = "a block allocates tensor memory after giving up its permit",
                          .lines = {line_of(*memory.relinquished, "gives it up"),
                                    line_of(thread.at(site), "allocates")}});
      throw Fault();
    }
    memory.allocation_limit = count;
    memory.wanted.push_back({count, thread.at(site), &warp, blocks == 2});
    Core::hold(warp, Thread::State::kWaitingForTensorMemory);
    grant_tensor_memory(memory);
  });
  if (thread.lane() == 0)
    memory_.store({AddressSpace::kShared, result, 4}, &warp.granted_column, site);
  collectives_.sync_warp(site);
}

// The seed picks the place, since another block on the SM may hold the first columns. The blocks
// of a pair need the same place, and get the highest. A foreign kernel gets the lowest, as one that
// has its SM alone does: some libraries rely on that.
void TensorMemoryUnit::grant_tensor_memory(TensorMemory& memory) {
  std::erase_if(memory.wanted, [&](const TensorMemory::Allocation& wanted) {
    std::vector<u32> places;
    for (u32 first = 0; first < kTmemColumns; first += wanted.columns) {
      if (!memory.holds(first) && memory.allocations.lower_bound(first) ==
                                      memory.allocations.lower_bound(first + wanted.columns))
        places.push_back(first);
    }
    if (places.empty()) return false;
    const u32 first = wanted.warp->granted_column =
        core_.launch.foreign ? places.front()
        : wanted.by_pair     ? places.back()
                             : places[core_.scheduler.random_below(places.size())];
    memory.allocations[first] = wanted;
    for (u32 lane = 0; lane < kTmemLanes; ++lane) {
      const size_t index = TensorMemory::index_of(lane * kTmemLaneStride + first);
      std::fill_n(&memory.words[index], wanted.columns, kUnwrittenWord);
      std::fill_n(&memory.cells[index / TensorMemory::kColumnsPerCell],
                  wanted.columns / TensorMemory::kColumnsPerCell, Cell{});
    }
    core_.scheduler.wake(*wanted.warp);
    return true;
  });
}

void TensorMemoryUnit::tcgen05_relinquish(Site site) {
  TensorMemory& memory = tensor_memory(site);
  Warp& warp = *core_.current().warp;
  gather_for_tensor_memory(0, nullptr, site, [&] {
    memory.relinquished = warp.leader().at(site);
    core_.scheduler.wake(warp);
  });
}

void TensorMemoryUnit::tcgen05_dealloc(u32 address, int columns, Site site) {
  TensorMemory& memory = tensor_memory(site);
  Warp& warp = *core_.current().warp;
  const auto count = static_cast<u32>(columns);
  gather_for_tensor_memory(u64{address} << 32 | count, nullptr, site, [&] {
    const auto found = memory.allocations.find(address);
    if (found == memory.allocations.end() || found->second.columns != count) {
      core_.fail(ReportKind::kMisuse, "tensor memory is freed once, as it was allocated",
                 warp.leader().at(site),
                 absl::StrFormat("frees %d columns at %#x", columns, address));
    }
    tensor_checks_.access_tensor_memory(
        *warp.block, warp.threads.first(1),
        core_.checker.access_by(warp.leader(), Agent::kTmemFree, true, site),
        {{address, kTmemLanes, count}}, site);
    memory.allocations.erase(found);
    core_.scheduler.wake(warp);
    grant_tensor_memory(memory);
  });
}

// The data moves at once. The access lasts until the warp has waited for it.
void TensorMemoryUnit::tcgen05_move(const isa::detail::TmemMove& move, Site site) {
  TensorMemory& memory = tensor_memory(site);
  Warp& warp = *core_.current().warp;
  if (core_.options.checks) accesses_.check_lease(core_.current(), move.lease, site);
  gather_for_tensor_memory(move.address, move.registers, site, [&] {
    const TmemRegion region = move_regions(move)[0];
    const auto own = static_cast<u32>(warp.index % 4 * kWarpThreads);
    // By DeepGEMM's account, the card takes the quarter from the warp.
    isa::detail::TmemMove own_move = move;
    own_move.address = (own + region.lane() % kWarpThreads) * kTmemLaneStride + region.column();
    if (region.lane() != own && region.lane() + region.lanes != own + kWarpThreads) {
      const bool only_quarter = region.lane() < kTmemLanes && region.lane() % region.lanes == 0;
      (core_.*(only_quarter ? &Core::warn_or_fail : &Core::fail))(
          ReportKind::kOutOfBounds,
          absl::StrFormat(
              "warp %d reaches only lanes %d to %d of tensor memory, whole or by halves",
              warp.index, own, own + kWarpThreads - 1),
          warp.leader().at(site),
          absl::StrFormat("reaches for %d from lane %d", region.lanes, region.lane()),
          "Give the address the warp's own first lane.");
    }
    const Agent agent = move.store ? Agent::kTmemStore : Agent::kTmemLoad;
    TensorMemory::Queue& queue = tensor_queue(*warp.block, {agent, warp.index});
    Access access = core_.checker.access_by(warp.leader(), agent, move.store, site);
    access.done = {access.done.cluster, queue.actor, ++queue.issued};
    tensor_checks_.access_tensor_memory(*warp.block, warp.threads, access, move_regions(own_move),
                                        site);
    for (const Thread& thread : warp.threads) {
      for (u32 i = 0; i < static_cast<u32>(move.count); ++i) {
        u32* words =
            &memory.at(own_move.address + move_offset(move, static_cast<u32>(thread.lane()), i));
        u32& held = call_of(thread).registers[i];
        if (!move.packs) {
          (move.store ? words[0] : held) = move.store ? held : words[0];
        } else if (move.store) {
          words[0] = held & 0xffff;
          words[1] = held >> 16;
        } else {
          held = (words[0] & 0xffff) | words[1] << 16;
        }
      }
    }
    core_.scheduler.wake(warp);
  });
  core_.current().time += kMoveCycles;
}

void TensorMemoryUnit::tcgen05_wait(bool stores, Site site) {
  tensor_memory(site);
  Warp& warp = *core_.current().warp;
  gather_for_tensor_memory(0, nullptr, site, [&] {
    TensorMemory::Queue& queue =
        tensor_queue(*warp.block, {stores ? Agent::kTmemStore : Agent::kTmemLoad, warp.index});
    queue.awaited = queue.issued;
    core_.learn(warp.leader(), queue.actor + 1, queue.awaited);
    for (Thread& thread : warp.threads) thread.knowledge.seen = warp.leader().knowledge.seen;
    core_.scheduler.wake(warp);
  });
}

void TensorMemoryUnit::tcgen05_fence_before(Site site) {
  const TensorMemory& memory = tensor_memory(site);
  Thread& thread = core_.current();
  for (const auto& [key, queue] : memory.queues) {
    if (!key.is_of(thread)) continue;
    if (key.is_move()) {
      core_.learn(thread, queue.actor, queue.awaited);
    } else {
      core_.learn(thread, queue.actor + 1, queue.issued);
    }
  }
}

void TensorMemoryUnit::tcgen05_fence_after(Site site) {
  tensor_memory(site);
  core_.current().seen_at_tensor_fence = core_.current().knowledge.seen;
}

}  // namespace tilepipe::sim
