// The TMA unit. An instruction is checked when it is issued, and moves its bytes at some later
// step.
#include <algorithm>
#include <cstring>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/device/tensor.h>
#include <tilepipe/runtime/sim/encoded_map.h>
#include <tilepipe/runtime/sim/machine.h>

namespace tilepipe::sim {
namespace {

constexpr u32 kPieceBytes = 16;
constexpr u64 kBytesPerCycle = 64;
constexpr u64 kLatencyCycles = 700;

}  // namespace

struct Machine::Copy {
  BoxWalk walk;
  Knowledge issuer;
  Culprit who;
  Access access;  // As it reads its source.
  u64 end_time = 0;
  bool may_load_unwritten = false;

  // Calls `visit(offset in shared memory, byte of the row)` for every 16 bytes of a row.
  template <class F> void for_each_piece(const BoxWalk::Row& row, F visit) const {
    for (u32 byte = 0; byte < walk.row_bytes(); byte += kPieceBytes)
      visit(walk.piece(row, byte), byte);
  }
};

TensorMapSpec Machine::checked_map(const TensorCopy& copy, bool is_store, Site site) {
  const Culprit who = current().at(site);
  if (reinterpret_cast<u64>(copy.map) - reinterpret_cast<u64>(launch_.params().data()) >=
      launch_.params().size()) {
    fail(ReportKind::kMisuse, "TMA can use only a tensor map that is in the kernel's Params", who,
         "uses a copy of one", "Pass Params and its matrices by reference.");
  }
  const std::optional<TensorMapSpec> spec = decode_map(*copy.map);
  if (!spec) misuse("the tensor map was never encoded, or was encoded for another device", site);
  if (may_reach_past_tensor(*copy.map)) {
    fail(ReportKind::kOutOfBounds,
         "a Blackwell driver's map of a tensor under 128 KiB that is not dense can fault", who,
         "uses one", "Clear bit 85 of the map after cuTensorMapEncodeTiled.");
  }
  if (spec->interleave_bytes != 0 || spec->element_strides[0] != 1) {
    fail(ReportKind::kUnsupported,
         "an interleaved tensor map, or one that steps over its innermost elements", who,
         "uses one");
  }
  if (copy.rank != spec->rank) {
    fail(ReportKind::kMisuse, absl::StrFormat("the tensor map has %d dimensions", spec->rank), who,
         absl::StrFormat("gives %d coordinates", copy.rank));
  }
  if (i64{copy.coords[0]} * size_of(spec->dtype) % kPieceBytes != 0) {
    fail(ReportKind::kMisaligned, "a TMA box must start a multiple of 16 bytes along its row", who,
         absl::StrFormat("starts it at %s element %d", name_of(spec->dtype), copy.coords[0]));
  }
  if (spec->spread_nibbles) {
    require_feature(&detail::Architecture::narrow_moves, "TMA that spreads nibbles", site);
    if (is_store || copy.coords[0] % 128 != 0)
      misuse("TMA spreads nibbles only in a load, from a multiple of 128 of them", site);
  }
  if (is_store && std::ranges::any_of(copy.coords, [](int coord) { return coord < 0; })) {
    fail(ReportKind::kOutOfBounds, "a TMA store may not start at a negative coordinate", who,
         "starts one there");
  }
  if (!can_reduce(copy.reduce, spec->dtype)) {
    fail(ReportKind::kMisuse, "TMA has no such reduction of " + name_of(spec->dtype), who,
         "asks for it");
  }
  return *spec;
}

std::shared_ptr<Machine::Copy> Machine::begin_copy(const TensorCopy& copy, bool is_store,
                                                   Site site) {
  Thread& thread = current();
  const TensorMapSpec spec = checked_map(copy, is_store, site);
  const SharedPlace start = locate(thread, copy.shared, kPieceBytes, 128, site);
  auto begun = std::make_shared<Copy>(Copy{
      BoxWalk(spec, copy.coords, start.offset, is_store), thread.knowledge, thread.at(site), {}});
  u32 end = start.offset;
  for (const BoxWalk::Row& row : begun->walk.rows()) {
    if (row.bytes > 0) locate_global(thread, row.global, row.bytes, 1, site);
    begun->for_each_piece(
        row, [&](u32 offset, u32 /*byte*/) { end = std::max(end, offset + kPieceBytes); });
  }
  locate(thread, copy.shared, end - start.offset, 1, site);
  if (!is_store) refuse_overwriting_barriers(thread, start, end - start.offset, site);
  if (options_.checks) {
    check_lease(thread, copy.lease, site);
    begun->may_load_unwritten = thread.may_load_unwritten;
    begun->access =
        checker_.access_by(thread, is_store ? Agent::kTmaStore : Agent::kTmaLoad, false, site);
    ++thread.knowledge.now.step;
  }

  const u32 bytes = begun->walk.total_bytes();
  if (profile_ != nullptr) {
    Profile::Counts& counts = profiler_->at(thread.role, site);
    (is_store ? counts.tma_store_bytes : counts.tma_load_bytes) += bytes;
  }
  u64& free_time = thread.block->tma_free_time;
  free_time = std::max(free_time, thread.time) + bytes / kBytesPerCycle;
  begun->end_time = free_time + kLatencyCycles;
  trace(thread, Timeline::Activity::kCopy, thread.time, begun->end_time,
        [&] { return absl::StrFormat("%s %d bytes", is_store ? "store" : "load", bytes); });
  thread.time += 8;
  return begun;
}

void Machine::record_shared(const Copy& copy, Block& block, Moment done) {
  Access access = copy.access;
  access.done = done;
  access.writes = access.agent == Agent::kTmaLoad;
  History::Visit visit = checker_.visit(access, {&copy.issuer, 1});
  for (const BoxWalk::Row& row : copy.walk.rows()) {
    copy.for_each_piece(row, [&](u32 offset, u32 byte) {
      // What a store clips, it does not read.
      if (access.writes || byte < row.bytes)
        RaceChecker::touch_shared(visit, block, offset, kPieceBytes);
    });
  }
  checker_.conclude_shared(visit, *block.cluster);
  note_visitor(
      block, {done, copy.who,
              access.writes ? "has a TMA load under way into" : "has a TMA store under way from"});
}

void Machine::record_global(const Copy& copy, const Cluster& cluster, Moment done, bool reduces) {
  Access access = copy.access;
  access.done = done;
  access.writes = access.agent == Agent::kTmaStore;
  if (reduces) access.agent = Agent::kAtomic;
  const Touch how = reduces ? Touch::kAtomic : access.writes ? Touch::kWrite : Touch::kRead;
  History::Visit visit = checker_.visit(access, {&copy.issuer, 1});
  for (const BoxWalk::Row& row : copy.walk.rows()) {
    if (row.bytes == 0) continue;
    const GlobalMemory::Allocation& allocation = *memory_.find(row.global, row.bytes);
    if (!allocation.checked) continue;
    check_other_work(row.global, row.bytes, how, copy.issuer, cluster, copy.who);
    checker_.touch_global(visit, row.global, row.bytes);
    const bool reads = reduces || (!access.writes && !copy.may_load_unwritten);
    if (reads && !allocation.is_written(row.global, row.bytes))
      checker_.report_unwritten(copy.access, "global memory");
    if (access.writes) allocation.mark_written(row.global, row.bytes);
  }
  checker_.conclude_global(visit);
}

void Machine::tma_load(const TensorCopy& copy, Site site) {
  Thread& thread = current();
  if (copy.block_mask != 0)
    require_feature(&detail::Architecture::multicast, "TMA multicast", site);
  const u32 own = copy.shared >> kRankShift;
  if (copy.barrier >> kRankShift != own)
    misuse("a TMA load's tile and barrier must be in one block", site);
  const u32 targets = copy.block_mask != 0 ? copy.block_mask : 1U << own % 32;
  const std::shared_ptr<const Copy> begun = begin_copy(copy, false, site);
  // The issuer's own barrier is the likeliest way for anyone to learn that the source is free.
  const int witness = (targets >> own & 1) != 0 ? static_cast<int>(own) : __builtin_ctz(targets);
  for (int rank = 0; targets >> rank != 0; ++rank) {
    if ((targets >> rank & 1) == 0) continue;
    Barrier& barrier = find_barrier(thread, map_to_block(copy.barrier, rank, site), site);
    if (options_.checks) check_reload(barrier, copy.shared % (1U << kRankShift), site);
    scheduler_.post([this, begun, &barrier, records_source = rank == witness] {
      land_load(*begun, barrier, records_source);
    });
  }
}

void Machine::land_load(const Copy& copy, Barrier& barrier, bool records_source) {
  Block& block = *barrier.block;
  std::vector<u8> bytes(copy.walk.row_bytes());
  for (const BoxWalk::Row& row : copy.walk.rows()) {
    copy.walk.read(row, bytes);
    copy.for_each_piece(row, [&](u32 offset, u32 byte) {
      std::memcpy(&block.smem[offset - kSmemStart], &bytes[byte], kPieceBytes);
    });
  }
  if (options_.checks) {
    const Moment done{block.cluster->index, barrier.actor, barrier.completed + 2};
    record_shared(copy, block, done);
    if (records_source) record_global(copy, *block.cluster, done, false);
  }
  deliver(barrier, copy.walk.total_bytes(), copy.issuer, copy.who, copy.end_time);
}

Thread::StoreQueue& Machine::store_queue() {
  Thread& thread = current();
  if (thread.stores == nullptr) {
    thread.stores = std::make_unique<Thread::StoreQueue>();
    thread.stores->read_actor = thread.block->cluster->actors++;
    thread.stores->write_actor = thread.block->cluster->actors++;
  }
  return *thread.stores;
}

void Machine::tma_store(const TensorCopy& copy, Site site) {
  Thread& thread = current();
  if (copy.shared >> kRankShift != static_cast<u32>(thread.block->rank))
    misuse("a TMA store reads its own block's memory", site);
  const std::shared_ptr<const Copy> begun = begin_copy(copy, true, site);
  Thread::StoreQueue& queue = store_queue();
  const u32 group = queue.committed + 1;
  ++queue.unfinished[group];
  queue.end_time[group] = begun->end_time;
  if (options_.checks) {
    const u32 cluster = thread.block->cluster->index;
    record_shared(*begun, *thread.block, {cluster, queue.read_actor, group});
    record_global(*begun, *thread.block->cluster, {cluster, queue.write_actor, group},
                  copy.reduce != isa::TmaReduce::kNone);
  }
  scheduler_.post([this, begun, &thread, group, reduce = copy.reduce] {
    std::vector<u8> bytes(begun->walk.row_bytes());
    for (const BoxWalk::Row& row : begun->walk.rows()) {
      begun->for_each_piece(row, [&](u32 offset, u32 byte) {
        std::memcpy(&bytes[byte], &thread.block->smem[offset - kSmemStart], kPieceBytes);
      });
      begun->walk.write(row, bytes, reduce);
    }
    if (--thread.stores->unfinished[group] == 0) thread.stores->unfinished.erase(group);
    if (thread.state == Thread::State::kWaitingForStores) scheduler_.wake(thread);
  });
}

void Machine::tma_store_commit() { ++store_queue().committed; }

void Machine::tma_store_wait(int pending, bool source_only, Site site) {
  Thread& thread = current();
  if (thread.stores == nullptr || thread.stores->committed <= static_cast<u32>(pending)) return;
  Thread::StoreQueue& queue = *thread.stores;
  const u32 group = queue.committed - static_cast<u32>(pending);
  while (!queue.unfinished.empty() && queue.unfinished.begin()->first <= group) {
    sleep(thread, Thread::State::kWaitingForStores, site);
  }
  learn(thread, queue.read_actor, group);
  if (!source_only) learn(thread, queue.write_actor, group);
  while (!queue.end_time.empty() && queue.end_time.begin()->first <= group) {
    const u64 written = queue.end_time.extract(queue.end_time.begin()).mapped();
    wait_until(
        thread, source_only ? written - kLatencyCycles : written, [] { return "TMA store"; },
        "TMA stores");
  }
}

}  // namespace tilepipe::sim
