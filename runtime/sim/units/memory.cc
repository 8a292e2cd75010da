#include <cstring>
#include <utility>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/checks/places.h>
#include <tilepipe/runtime/sim/units/memory.h>

namespace tilepipe::sim {
namespace {

// Most threads wait or end sooner, and so never pay for the search for a spin.
constexpr u64 kLoadsBeforeWatching = 256;
constexpr size_t kMaxWatched = 1024;

}  // namespace

u32 MemoryUnit::shared_address(const void* member_of_smem, Site site) {
  const Block& block = *core_.current().block;
  const u64 offset = reinterpret_cast<u64>(member_of_smem) - reinterpret_cast<u64>(block.decoy);
  if (offset >= core_.smem_bytes) {
    core_.fail(ReportKind::kOutOfBounds, "a barrier or an array is not inside the kernel's Smem",
               core_.current().at(site), "uses it here", "Pass Smem and its members by reference.");
  }
  return static_cast<u32>(block.rank) << kRankShift | (kSmemStart + static_cast<u32>(offset));
}

void* MemoryUnit::shared_object(u32 address) {
  return host_pointer(reinterpret_cast<u64>(core_.current().block->decoy) +
                      address % (1U << kRankShift) - kSmemStart);
}

u32 MemoryUnit::map_to_block(u32 address, int rank, Site site) {
  if (rank < 0 || rank >= core_.shape.cluster) {
    core_.fail(ReportKind::kOutOfBounds,
               absl::StrFormat("a cluster of %d has no block %d", core_.shape.cluster, rank),
               core_.current().at(site), "addresses it");
  }
  return static_cast<u32>(rank) << kRankShift | address % (1U << kRankShift);
}

SharedPlace MemoryUnit::locate(const Thread& thread, u32 address, u32 bytes, u32 alignment,
                               Site site) {
  const u32 rank = address >> kRankShift;
  const u32 offset = address % (1U << kRankShift);
  if (rank >= static_cast<u32>(core_.shape.cluster) || offset < kSmemStart ||
      u64{offset} + bytes > kSmemStart + core_.smem_bytes) {
    core_.fail(ReportKind::kOutOfBounds, "an access is outside shared memory", thread.at(site),
               absl::StrFormat("reaches for %d bytes at offset %d of %d", bytes,
                               i64{offset} - kSmemStart, core_.smem_bytes));
  }
  const SharedPlace place{&thread.block->cluster->blocks[rank], offset};
  if (offset % alignment != 0) {
    core_.fail_at(
        shared_place(place), ReportKind::kMisaligned,
        absl::StrFormat("this access to shared memory must be aligned to %d bytes", alignment),
        thread.at(site), absl::StrFormat("uses offset %d", offset - kSmemStart));
  }
  return place;
}

const GlobalMemory::Allocation& MemoryUnit::locate_global(const Thread& thread, u64 address,
                                                          u64 bytes, u32 alignment, Site site) {
  const GlobalMemory::Allocation* allocation = core_.memory.find(address, bytes);
  if (allocation == nullptr) {
    const GlobalMemory::Allocation* near = core_.memory.before(address);
    const bool overrun = near != nullptr && address - near->begin < 2 * near->bytes + 4096;
    core_.fail(ReportKind::kOutOfBounds, "an access is outside every buffer of this device",
               thread.at(site),
               overrun ? absl::StrFormat("reaches for %d bytes at offset %d of a buffer of %d",
                                         bytes, address - near->begin, near->bytes)
                       : absl::StrFormat("reaches for %d bytes at address %#x", bytes, address));
  }
  if (address % alignment != 0) {
    core_.fail_at(
        global_place(core_.memory, address), ReportKind::kMisaligned,
        absl::StrFormat("this access to global memory must be aligned to %d bytes", alignment),
        thread.at(site),
        absl::StrFormat("uses offset %d of its buffer", address - allocation->begin));
  }
  return *allocation;
}

u8* MemoryUnit::access(Thread& thread, const MemoryOperand& operand, Agent agent, bool writes,
                       Site site) {
  if (operand.space == AddressSpace::kGlobal) {
    const auto& allocation = locate_global(thread, operand.address, operand.bytes,
                                           agent == Agent::kCpAsync ? 1 : operand.bytes, site);
    if (core_.profile != nullptr) core_.profiler->add_access(thread, operand, site);
    accesses_.check_global(thread, allocation, operand, agent, writes, site);
    return host_pointer(operand.address);
  }

  const SharedPlace place =
      locate(thread, static_cast<u32>(operand.address), operand.bytes, operand.bytes, site);
  if (writes) accesses_.refuse_overwriting_barriers(thread, place, operand.bytes, site);
  if (core_.profiler) core_.profiler->add_access(thread, operand, site);
  accesses_.check_shared(thread, place, operand, agent, writes, site);
  return place.bytes();
}

// After each lap over addresses that it has read before, a thread lets the others run.
void MemoryUnit::note_load(Thread& thread, u64 address, Site site) {
  if (++thread.loads <= kLoadsBeforeWatching) return;
  if (thread.loads == kLoadsBeforeWatching + 1 || thread.watched.size() > kMaxWatched)
    thread.watched.clear();
  if (thread.watched.insert(address).second) {
    thread.repeats = 0;
  } else if (++thread.repeats >= thread.watched.size()) {
    thread.repeats = 0;
    core_.scheduler.poll(site);
  }
}

void MemoryUnit::load(const MemoryOperand& from, void* value, Site site) {
  Thread& thread = core_.current();
  note_load(thread, from.address, site);
  const Agent agent = from.non_coherent ? Agent::kNonCoherent : Agent::kThread;
  std::memcpy(value, access(thread, from, agent, false, site), from.bytes);
  ++thread.time;
}

void MemoryUnit::store(const MemoryOperand& to, const void* value, Site site) {
  Thread& thread = core_.current();
  MemoryOperand operand = to;
  operand.stored = value;
  u8* bytes = access(thread, operand, Agent::kThread, true, site);
  ++thread.time;
  if (std::memcmp(bytes, value, to.bytes) == 0) return;
  std::memcpy(bytes, value, to.bytes);
  core_.scheduler.progress();
}

void MemoryUnit::move_matrices(const MatrixMove& move, Site site) {
  if (move.spreads_nibbles)
    core_.require_feature(&detail::Architecture::narrow_moves, "ldmatrix of nibbles", site);
  MatrixMove mine = move;
  Warp& warp = *core_.current().warp;
  collectives_.gather(Collective::kMatrixMove, site, &mine, [&] {
    const auto lane_of = [&](int lane) -> Thread& {
      return warp.threads[static_cast<size_t>(lane)];
    };
    const auto move_of = [&](int lane) { return static_cast<MatrixMove*>(lane_of(lane).operands); };
    for (int line = 0; line < 8 * move.count; ++line) {
      MemoryOperand operand{AddressSpace::kShared, move_of(line)->address, 16,
                            move_of(line)->lease};
      const auto half_of = [&](int i) {
        const auto [row, col] = move.transposed ? Coord{i, line % 8} : Coord{line % 8, i};
        return reinterpret_cast<u8*>(&move_of(4 * row + col / 2)->registers[line / 8]) +
               static_cast<ptrdiff_t>(col % 2 * 2);
      };
      std::array<u8, 16> spread{};
      u8* bytes = spread.data();
      if (move.store) {
        for (int i = 0; i < 8; ++i, bytes += 2) std::memcpy(bytes, half_of(i), 2);
        operand.stored = spread.data();
        std::ranges::copy(spread, access(lane_of(line), operand, Agent::kThread, true, site));
        continue;
      }
      if (move.spreads_nibbles) {
        locate(lane_of(line), move_of(line)->address, 16, 16, site);
        operand.bytes = 8;
        const u8* packed = access(lane_of(line), operand, Agent::kThread, false, site);
        for (size_t i = 0; i < spread.size(); ++i)
          spread[i] = e2m1x2{packed[i / 2]}[static_cast<int>(i % 2)].bits;
      } else {
        bytes = access(lane_of(line), operand, Agent::kThread, false, site);
      }
      for (int i = 0; i < 8; ++i, bytes += 2) std::memcpy(half_of(i), bytes, 2);
    }
    if (move.store) core_.scheduler.progress();
    core_.scheduler.wake(warp);
  });
  core_.current().time += 4 * static_cast<u64>(move.count);
}

void MemoryUnit::fence_proxy_async() {
  Thread& thread = core_.current();
  if (std::exchange(thread.stored_since_fence, false))
    thread.proxy_fences.push_back(++thread.knowledge.now.step);
  if (thread.copies != nullptr) {
    auto& fences = thread.copies->proxy_fences;
    const u32 known = thread.knowledge.seen->at(thread.copies->actor);
    if (known > (fences.empty() ? 0 : fences.back().copies))
      fences.push_back({known, ++thread.knowledge.now.step});
  }
  if (core_.launch.foreign && core_.options.checks)
    thread.block->cluster->proxy_fences.add(thread.knowledge);
  AccessChecks::drain_loads(thread);
}

}  // namespace tilepipe::sim
