#include <algorithm>
#include <cstring>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/units/tma.h>
#include <tilepipe/runtime/sim/units/tma_copy.h>

namespace tilepipe::sim {
namespace {

constexpr u64 kBytesPerCycle = 64;
constexpr u64 kTmaLatencyCycles = 700;

bool is_empty(const TensorCopy& copy) { return copy.map == nullptr && copy.bulk.bytes == 0; }

}  // namespace

std::shared_ptr<TmaCopy> TmaUnit::begin_copy(const TensorCopy& copy, bool is_store, Site site) {
  Thread& thread = core_.current();
  const bool is_bulk = copy.map == nullptr;
  const TensorMapSpec spec = is_bulk ? tma_checks_.checked_range(copy.bulk, site)
                                     : tma_checks_.checked_map(copy, is_store, site);
  const SharedPlace start =
      memory_.locate(thread, copy.shared, is_bulk ? copy.bulk.bytes : kPieceBytes,
                     is_bulk ? kPieceBytes : 128, site);
  std::array coords = std::to_array(copy.coords);
  if (spec.packed_nibbles) coords[0] /= 2;
  auto begun = std::make_shared<TmaCopy>(TmaCopy{
      BoxWalk(detail::in_whole_bytes(spec), coords.data(), start.offset, is_store, copy.four_rows),
      thread.knowledge,
      thread.at(site),
      {}});
  u32 end = start.offset;
  for (const BoxWalk::Row& row : begun->walk.rows()) {
    if (row.bytes > 0)
      memory_.locate_global(thread, row.global, row.bytes, is_bulk ? kPieceBytes : 1, site);
    begun->for_each_piece(
        row, [&](u32 offset, u32 /*byte*/) { end = std::max(end, offset + kPieceBytes); });
  }
  memory_.locate(thread, copy.shared, end - start.offset, 1, site);
  if (!is_store) accesses_.refuse_overwriting_barriers(thread, start, end - start.offset, site);
  if (core_.options.checks) {
    accesses_.check_lease(thread, copy.lease, site, start);
    begun->may_load_unwritten = thread.may_load_unwritten;
    begun->access =
        core_.checker.access_by(thread, is_store ? Agent::kTmaStore : Agent::kTmaLoad, false, site);
    ++thread.knowledge.now.step;
  }

  const u32 bytes = begun->walk.total_bytes();
  if (core_.profile != nullptr) {
    Profile::Counts& counts = core_.profiler->at(thread.role, site);
    (is_store ? counts.tma_store_bytes : counts.tma_load_bytes) += bytes;
  }
  u64& free_time = thread.block->tma_free_time;
  free_time = std::max(free_time, thread.time) + bytes / kBytesPerCycle;
  begun->end_time = free_time + kTmaLatencyCycles;
  core_.trace(thread, Timeline::Activity::kCopy, thread.time, begun->end_time,
              [&] { return absl::StrFormat("%s %d bytes", is_store ? "store" : "load", bytes); });
  thread.time += 8;
  return begun;
}

void TmaUnit::tma_load(const TensorCopy& copy, Site site) {
  Thread& thread = core_.current();
  if (copy.block_mask != 0)
    core_.require_feature(&detail::Architecture::multicast, "TMA multicast", site);
  const u32 own = copy.shared >> kRankShift;
  const u32 signalled = copy.barrier >> kRankShift;
  if (copy.signals_pair)
    core_.require_feature(&detail::Architecture::tensor_memory, "pairs of blocks", site);
  if (!copy.signals_pair && signalled != own)
    core_.misuse("a TMA load's tile and barrier must be in one block", site);
  if (copy.block_mask == 0 && signalled / 2 != own / 2)
    core_.misuse("a TMA load's tile and barrier must be in one pair of blocks", site);
  if (is_empty(copy)) return;
  const u32 targets = copy.block_mask != 0 ? copy.block_mask : 1U << own % 32;
  const std::shared_ptr<const TmaCopy> begun = begin_copy(copy, false, site);
  // The issuer's own barrier is the likeliest way for anyone to learn that the source is free.
  const int witness = (targets >> own & 1) != 0 ? static_cast<int>(own) : __builtin_ctz(targets);
  for (int rank = 0; targets >> rank != 0; ++rank) {
    if ((targets >> rank & 1) == 0) continue;
    // In a pair, each target signals the block that has the parity of the barrier that was named.
    const int owner = copy.signals_pair ? rank / 2 * 2 + static_cast<int>(signalled % 2) : rank;
    const u32 tile = memory_.map_to_block(copy.shared, rank, site);
    Block& block = thread.block->cluster->blocks[rank];
    Barrier& barrier =
        mbarriers_.find_barrier(thread, memory_.map_to_block(copy.barrier, owner, site), site);
    if (core_.options.checks) barrier_checks_.check_reload(barrier, tile, site);
    core_.scheduler.post([this, begun, &block, &barrier, records_source = rank == witness] {
      land_load(*begun, block, barrier, records_source);
    });
  }
}

// The answer travels as a bulk copy does, but from the host's memory.
void TmaUnit::try_cancel(u32 answer, u32 barrier, bool to_all, Site site) {
  core_.require_feature(&detail::Architecture::cluster_launch_control, "cluster launch control",
                        site);
  Thread& thread = core_.current();
  Cluster& cluster = *thread.block->cluster;
  const SharedPlace place = memory_.locate(thread, answer, kPieceBytes, kPieceBytes, site);
  accesses_.refuse_overwriting_barriers(thread, place, kPieceBytes, site);
  if (cluster.saw_no_cluster_left) {
    core_.findings.add(
        {.kind = ReportKind::kMisuse,
         .headline = "a cluster tries to cancel another after it has seen a try fail",
         .lines = {line_of(*cluster.saw_no_cluster_left, "sees the failure"),
                   line_of(thread.at(site), "tries again")}});
  }
  const std::optional<u32> victim = core_.waiting.cancel();
  const auto words = std::make_shared<const std::array<u64, 2>>(
      std::array<u64, 2>{victim.value_or(0), victim ? kCancelled : 0});
  const TensorMapSpec spec{
      .address = words->data(), .rank = 1, .dims = {kPieceBytes}, .box = {kPieceBytes}};
  const auto copy = std::make_shared<const TmaCopy>(
      TmaCopy{BoxWalk(spec, std::array{0}.data(), place.offset, false), thread.knowledge,
              thread.at(site), core_.checker.access_by(thread, Agent::kTmaLoad, false, site),
              thread.time + kTmaLatencyCycles});
  ++thread.knowledge.now.step;
  for (Block& block : cluster.blocks) {
    if (!to_all && &block != place.block) continue;
    Barrier& signalled =
        mbarriers_.find_barrier(thread, memory_.map_to_block(barrier, block.rank, site), site);
    core_.scheduler.post(
        [this, words, copy, &block, &signalled] { land_load(*copy, block, signalled, false); });
  }
}

void TmaUnit::land_load(const TmaCopy& copy, Block& block, Barrier& barrier, bool records_source) {
  std::vector<u8> bytes(copy.walk.row_bytes());
  for (const BoxWalk::Row& row : copy.walk.rows()) {
    copy.walk.read(row, bytes);
    copy.for_each_piece(row, [&](u32 offset, u32 byte) {
      std::memcpy(&block.smem[offset - kSmemStart], &bytes[byte], kPieceBytes);
    });
  }
  if (core_.options.checks) {
    const Moment done{block.cluster->index, barrier.actor, barrier.completed + 2};
    tma_checks_.record_shared(copy, block, done);
    if (records_source) tma_checks_.record_global(copy, *block.cluster, done, false);
  }
  mbarriers_.deliver(barrier, copy.walk.total_bytes(), copy.issuer, copy.who, copy.end_time);
}

Thread::StoreQueue& TmaUnit::store_queue() {
  Thread& thread = core_.current();
  if (thread.stores == nullptr) {
    thread.stores = std::make_unique<Thread::StoreQueue>();
    thread.stores->read_actor = thread.block->cluster->actors++;
    thread.stores->write_actor = thread.block->cluster->actors++;
  }
  return *thread.stores;
}

void TmaUnit::tma_store(const TensorCopy& copy, Site site) {
  Thread& thread = core_.current();
  if (copy.shared >> kRankShift != static_cast<u32>(thread.block->rank))
    core_.misuse("a TMA store reads its own block's memory", site);
  if (is_empty(copy)) return;
  const std::shared_ptr<const TmaCopy> begun = begin_copy(copy, true, site);
  Thread::StoreQueue& queue = store_queue();
  const u32 group = queue.committed + 1;
  ++queue.unfinished[group];
  queue.end_time[group] = begun->end_time;
  if (core_.options.checks) {
    const u32 cluster = thread.block->cluster->index;
    tma_checks_.record_shared(*begun, *thread.block, {cluster, queue.read_actor, group});
    tma_checks_.record_global(*begun, *thread.block->cluster, {cluster, queue.write_actor, group},
                              copy.reduce != isa::TmaReduce::kNone);
  }
  core_.scheduler.post([this, begun, &thread, group, reduce = copy.reduce] {
    std::vector<u8> bytes(begun->walk.row_bytes());
    for (const BoxWalk::Row& row : begun->walk.rows()) {
      begun->for_each_piece(row, [&](u32 offset, u32 byte) {
        std::memcpy(&bytes[byte], &thread.block->smem[offset - kSmemStart], kPieceBytes);
      });
      begun->walk.write(row, bytes, reduce);
    }
    if (--thread.stores->unfinished[group] == 0) thread.stores->unfinished.erase(group);
    if (thread.state == Thread::State::kWaitingForStores) core_.scheduler.wake(thread);
  });
}

void TmaUnit::tma_store_commit() { ++store_queue().committed; }

void TmaUnit::tma_store_wait(int pending, bool source_only, Site site) {
  Thread& thread = core_.current();
  if (thread.stores == nullptr || thread.stores->committed <= static_cast<u32>(pending)) return;
  Thread::StoreQueue& queue = *thread.stores;
  const u32 group = queue.committed - static_cast<u32>(pending);
  while (!queue.unfinished.empty() && queue.unfinished.begin()->first <= group) {
    core_.sleep(thread, Thread::State::kWaitingForStores, site);
  }
  core_.learn(thread, queue.read_actor, group);
  if (!source_only) core_.learn(thread, queue.write_actor, group);
  while (!queue.end_time.empty() && queue.end_time.begin()->first <= group) {
    const u64 written = queue.end_time.extract(queue.end_time.begin()).mapped();
    core_.wait_until(
        thread, source_only ? written - kTmaLatencyCycles : written, [] { return "TMA store"; },
        "TMA stores");
  }
}

}  // namespace tilepipe::sim
