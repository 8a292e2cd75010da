// Ordinary loads and stores, atomics, and the matrix moves.
#include <algorithm>
#include <cstring>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/machine.h>

namespace tilepipe::sim {
namespace {

// Most threads wait or end sooner, and so never pay for the search for a spin.
constexpr u64 kLoadsBeforeWatching = 256;
constexpr size_t kMaxWatched = 1024;

}  // namespace

u32 Machine::shared_address(const void* member_of_smem, Site site) {
  const Block& block = *current().block;
  const u64 offset = reinterpret_cast<u64>(member_of_smem) - reinterpret_cast<u64>(block.decoy);
  if (offset >= smem_bytes_) {
    fail(ReportKind::kOutOfBounds, "a barrier or an array is not inside the kernel's Smem",
         current().at(site), "uses it here", "Pass Smem and its members by reference.");
  }
  return static_cast<u32>(block.rank) << kRankShift | (kSmemStart + static_cast<u32>(offset));
}

void* Machine::shared_object(u32 address) {
  return host_pointer(reinterpret_cast<u64>(current().block->decoy) + address % (1U << kRankShift) -
                      kSmemStart);
}

u32 Machine::map_to_block(u32 address, int rank, Site site) {
  if (rank < 0 || rank >= shape_.cluster) {
    fail(ReportKind::kOutOfBounds,
         absl::StrFormat("a cluster of %d has no block %d", shape_.cluster, rank),
         current().at(site), "addresses it");
  }
  return static_cast<u32>(rank) << kRankShift | address % (1U << kRankShift);
}

Machine::SharedPlace Machine::locate(const Thread& thread, u32 address, u32 bytes, u32 alignment,
                                     Site site) {
  const u32 rank = address >> kRankShift;
  const u32 offset = address % (1U << kRankShift);
  if (rank >= static_cast<u32>(shape_.cluster) || offset < kSmemStart ||
      offset + bytes > kSmemStart + smem_bytes_) {
    fail(ReportKind::kOutOfBounds, "an access is outside shared memory", thread.at(site),
         absl::StrFormat("reaches for %d bytes at offset %d of %d", bytes, i64{offset} - kSmemStart,
                         smem_bytes_));
  }
  if (offset % alignment != 0) {
    fail(ReportKind::kMisaligned,
         absl::StrFormat("this access to shared memory must be aligned to %d bytes", alignment),
         thread.at(site), absl::StrFormat("uses offset %d", offset - kSmemStart));
  }
  return {&thread.block->cluster->blocks[rank], offset};
}

const GlobalMemory::Allocation& Machine::locate_global(const Thread& thread, u64 address, u64 bytes,
                                                       u32 alignment, Site site) {
  const GlobalMemory::Allocation* allocation = memory_.find(address, bytes);
  if (allocation == nullptr) {
    const GlobalMemory::Allocation* near = memory_.before(address);
    const bool overrun = near != nullptr && address - near->begin < 2 * near->bytes + 4096;
    fail(ReportKind::kOutOfBounds, "an access is outside every buffer of this device",
         thread.at(site),
         overrun ? absl::StrFormat("reaches for %d bytes at offset %d of a buffer of %d", bytes,
                                   address - near->begin, near->bytes)
                 : absl::StrFormat("reaches for %d bytes at address %#x", bytes, address));
  }
  if (address % alignment != 0) {
    fail(ReportKind::kMisaligned,
         absl::StrFormat("this access to global memory must be aligned to %d bytes", alignment),
         thread.at(site),
         absl::StrFormat("uses offset %d of its buffer", address - allocation->begin));
  }
  return *allocation;
}

void Machine::refuse_overwriting_barriers(const Thread& thread, SharedPlace place, u32 bytes,
                                          Site site) {
  const auto next = place.block->barriers.lower_bound(place.offset / 8 * 8);
  if (next != place.block->barriers.end() && next->first < place.offset + bytes) {
    fail(ReportKind::kOutOfBounds, "a store lands on the barrier " + title_of(*next->second),
         thread.at(site), "writes there");
  }
}

u8* Machine::access(Thread& thread, const MemoryOperand& operand, Agent agent, bool writes,
                    Site site) {
  const auto begin_visit = [&] {
    return checker_.visit(checker_.access_by(thread, agent, writes, site), {&thread.knowledge, 1});
  };
  if (operand.space == AddressSpace::kGlobal) {
    const auto& allocation =
        locate_global(thread, operand.address, operand.bytes, operand.bytes, site);
    if (profile_ != nullptr) profiler_->add_access(thread, operand, site);
    if (options_.checks && allocation.checked) {
      const Touch how = !writes                   ? Touch::kRead
                        : agent == Agent::kAtomic ? Touch::kAtomic
                                                  : Touch::kWrite;
      check_other_work(operand.address, operand.bytes, how, thread.knowledge,
                       *thread.block->cluster, thread.at(site));
      History::Visit visit = begin_visit();
      checker_.touch_global(visit, operand.address, operand.bytes);
      checker_.conclude_global(visit);
      if (writes) allocation.mark_written(operand.address, operand.bytes);
      if (!thread.may_load_unwritten && !allocation.is_written(operand.address, operand.bytes))
        checker_.report_unwritten(visit.access(), "global memory");
    }
    return host_pointer(operand.address);
  }

  const SharedPlace place =
      locate(thread, static_cast<u32>(operand.address), operand.bytes, operand.bytes, site);
  if (writes) refuse_overwriting_barriers(thread, place, operand.bytes, site);
  if (profiler_) profiler_->add_access(thread, operand, site);
  if (options_.checks) {
    check_lease(thread, operand.lease, site);
    History::Visit visit = begin_visit();
    RaceChecker::touch_shared(visit, *place.block, place.offset, operand.bytes);
    checker_.conclude_shared(visit, *place.block->cluster);
    thread.stored_since_fence |= writes;
    if (!writes)
      thread.warp->loads.load(thread.lane(), thread.knowledge.now.step, thread.warp->meetings);
    if (place.block != thread.block) {
      check_started(thread, *place.block, site);
      note_visitor(*place.block,
                   {thread.knowledge.now, thread.at(site), "reaches into the shared memory of"});
    }
  }
  return place.bytes();
}

// A block has started once a cluster barrier is over, or once it has been heard from.
void Machine::check_started(const Thread& thread, const Block& peer, Site site) {
  const auto heard = [&](const Thread& other) {
    return thread.knowledge.seen->at(other.knowledge.now.actor) > 0;
  };
  if (thread.cluster_waits > 0 || !findings_.wants(ReportKind::kClusterRace) ||
      std::ranges::any_of(peer.threads, heard))
    return;
  note(ReportKind::kClusterRace, absl::StrFormat("block %d may not have started yet", peer.index),
       thread.at(site), "reaches into its shared memory", "Begin with isa::sync_cluster().");
}

// After each lap over addresses that it has read before, a thread lets the others run.
void Machine::note_load(Thread& thread, u64 address, Site site) {
  if (++thread.loads <= kLoadsBeforeWatching) return;
  if (thread.loads == kLoadsBeforeWatching + 1 || thread.watched.size() > kMaxWatched)
    thread.watched.clear();
  if (thread.watched.insert(address).second) {
    thread.repeats = 0;
  } else if (++thread.repeats >= thread.watched.size()) {
    thread.repeats = 0;
    scheduler_.poll(site);
  }
}

void Machine::load(const MemoryOperand& from, void* value, Site site) {
  Thread& thread = current();
  note_load(thread, from.address, site);
  std::memcpy(value, access(thread, from, Agent::kThread, false, site), from.bytes);
  ++thread.time;
}

void Machine::store(const MemoryOperand& to, const void* value, Site site) {
  Thread& thread = current();
  u8* bytes = access(thread, to, Agent::kThread, true, site);
  ++thread.time;
  if (std::memcmp(bytes, value, to.bytes) == 0) return;
  std::memcpy(bytes, value, to.bytes);
  scheduler_.progress();
}

u32 Machine::atomic(AtomicOp op, u64 address, u32 value, Site site) {
  Thread& thread = current();
  note_load(thread, address, site);
  const u32 cluster = thread.knowledge.now.cluster;
  const bool acquires = op == AtomicOp::kLoadAcquire || op == AtomicOp::kAddAcquireRelease;
  const bool releases = op == AtomicOp::kStoreRelease || op == AtomicOp::kAddAcquireRelease;
  if (const auto found = released_.find(address); acquires && found != released_.end()) {
    learn(thread, std::make_shared<const Clock>(found->second.imported(cluster)));
  }
  u32 old = 0;
  const MemoryOperand word{AddressSpace::kGlobal, address, sizeof value};
  if (op == AtomicOp::kLoadAcquire) {
    std::memcpy(&old, access(thread, word, Agent::kAtomic, false, site), sizeof old);
  } else if (op == AtomicOp::kStoreRelease) {
    u8* bytes = access(thread, word, Agent::kAtomic, true, site);
    if (std::memcmp(bytes, &value, sizeof value) != 0) scheduler_.progress();
    std::memcpy(bytes, &value, sizeof value);
  } else {
    old = static_cast<u32>(modify(word, [](u64 a, u64 b) { return a + b; }, value, site));
  }
  if (releases && options_.checks) {
    Clock known;
    thread.knowledge.add_to(known);
    ++thread.knowledge.now.step;
    // An addition passes on what earlier releases published, and a store does not.
    if (op == AtomicOp::kStoreRelease) released_.erase(address);
    released_[address].join(known.exported(cluster));
    checker_.published(cluster);
  }
  return old;
}

u64 Machine::atomic_update(u64 address, u32 bytes, isa::detail::AtomicUpdate update, u64 operand,
                           Site site) {
  note_load(current(), address, site);
  return modify({AddressSpace::kGlobal, address, bytes}, update, operand, site);
}

u64 Machine::modify(const MemoryOperand& word, isa::detail::AtomicUpdate update, u64 operand,
                    Site site) {
  Thread& thread = current();
  const auto& allocation = locate_global(thread, word.address, word.bytes, word.bytes, site);
  if (options_.checks && allocation.checked && !allocation.is_written(word.address, word.bytes)) {
    checker_.report_unwritten(checker_.access_by(thread, Agent::kAtomic, false, site),
                              "global memory");
  }
  u8* bytes = access(thread, word, Agent::kAtomic, true, site);
  u64 old = 0;
  std::memcpy(&old, bytes, word.bytes);
  const u64 value = update(old, operand);
  if (std::memcmp(bytes, &value, word.bytes) != 0) scheduler_.progress();
  std::memcpy(bytes, &value, word.bytes);
  return old;
}

void Machine::move_matrices(const MatrixMove& move, Site site) {
  if (move.spreads_nibbles)
    require_feature(&detail::Architecture::narrow_moves, "ldmatrix of nibbles", site);
  MatrixMove mine = move;
  Warp& warp = *current().warp;
  gather(Collective::kMatrixMove, site, &mine, [&] {
    const auto lane_of = [&](int lane) -> Thread& {
      return warp.threads[static_cast<size_t>(lane)];
    };
    const auto move_of = [&](int lane) { return static_cast<MatrixMove*>(lane_of(lane).operands); };
    for (int line = 0; line < 8 * move.count; ++line) {
      MemoryOperand operand{AddressSpace::kShared, move_of(line)->address, 16,
                            move_of(line)->lease};
      std::array<u8, 16> spread{};
      u8* bytes = spread.data();
      if (move.spreads_nibbles) {
        locate(lane_of(line), move_of(line)->address, 16, 16, site);
        operand.bytes = 8;
        const u8* packed = access(lane_of(line), operand, Agent::kThread, false, site);
        for (size_t i = 0; i < spread.size(); ++i)
          spread[i] = e2m1x2{packed[i / 2]}[static_cast<int>(i % 2)].bits;
      } else {
        bytes = access(lane_of(line), operand, Agent::kThread, move.store, site);
      }
      for (int i = 0; i < 8; ++i, bytes += 2) {
        const auto [row, col] = move.transposed ? Coord{i, line % 8} : Coord{line % 8, i};
        u8* half = reinterpret_cast<u8*>(&move_of(4 * row + col / 2)->registers[line / 8]) +
                   static_cast<ptrdiff_t>(col % 2 * 2);
        std::memcpy(move.store ? bytes : half, move.store ? half : bytes, 2);
      }
    }
    if (move.store) scheduler_.progress();
    scheduler_.wake(warp);
  });
  current().time += 4 * static_cast<u64>(move.count);
}

void Machine::fence_proxy_async() {
  Thread& thread = current();
  if (std::exchange(thread.stored_since_fence, false))
    thread.proxy_fences.push_back(++thread.knowledge.now.step);
  drain_loads(thread);
}

void Machine::drain_loads(Thread& thread) {
  thread.warp->loads.drain(thread.lane(), thread.knowledge.now, thread.warp->meetings);
}

u32 Machine::open_lease(Site /*site*/) {
  Thread& thread = current();
  return options_.checks ? thread.leases.emplace_back(++thread.leases_opened) : 0;
}

void Machine::close_lease(u32 lease, Site site) {
  Thread& thread = current();
  thread.leases.erase(std::remove(thread.leases.begin(), thread.leases.end(), lease),
                      thread.leases.end());
  thread.closed_leases[lease % thread.closed_leases.size()] = {lease, site};
}

void Machine::check_lease(const Thread& thread, u32 lease, Site site) {
  if (lease == 0 || std::ranges::find(thread.leases, lease) != thread.leases.end()) return;
  if (!findings_.wants(ReportKind::kUseAfterRelease)) return;
  Report report{.kind = ReportKind::kUseAfterRelease,
                .headline = "a tile is used after its stage's handle has ended",
                .lines = {line_of(thread.at(site), "uses the tile")},
                .advice = "Keep the handle in a variable for as long as its tiles are in use."};
  if (const auto& [closed, where] = thread.closed_leases[lease % thread.closed_leases.size()];
      closed == lease) {
    report.lines.push_back(line_of(thread.at(where), "had let go of this stage"));
  }
  findings_.add(std::move(report));
}

}  // namespace tilepipe::sim
