#include <algorithm>
#include <utility>

#include <tilepipe/runtime/sim/units/cp_async.h>

namespace tilepipe::sim {
namespace {

constexpr u64 kCpAsyncLatencyCycles = 600;

}  // namespace

Thread::CopyQueue& CpAsyncUnit::copy_queue() {
  Thread& thread = core_.current();
  if (thread.copies == nullptr) {
    thread.copies = std::make_unique<Thread::CopyQueue>();
    thread.copies->actor = thread.block->cluster->actors++;
  }
  return *thread.copies;
}

void CpAsyncUnit::cp_async(const MemoryOperand& to, u64 from, u32 source_bytes, Site site) {
  Thread& thread = core_.current();
  if (memory_.locate(thread, static_cast<u32>(to.address), to.bytes, to.bytes, site).block !=
      thread.block)
    core_.misuse("cp.async writes its own block's memory", site);
  if (source_bytes > to.bytes) core_.misuse("cp.async reads no more bytes than it writes", site);
  Thread::CopyQueue& queue = copy_queue();
  queue.issued = {queue.issued.copies + 1, ++thread.time + kCpAsyncLatencyCycles};
  const u8* source = nullptr;
  if (source_bytes > 0) {
    memory_.locate_global(thread, from, source_bytes, to.bytes, site);
    source = memory_.access(thread, {AddressSpace::kGlobal, from, source_bytes}, Agent::kCpAsync,
                            false, site);
  }
  Warp& warp = *thread.warp;
  // Lanes may fetch one value to one place, whether or not the first copy has landed.
  MemoryOperand written = to;
  if (source_bytes == to.bytes) written.stored = source;
  if (core_.launch.foreign) {
    const u8* there =
        memory_.locate(thread, static_cast<u32>(to.address), to.bytes, to.bytes, site).bytes();
    if (std::ranges::any_of(warp.copies, [&](const Warp::Copy& other) {
          return other.to == there && other.from == source && other.source_bytes == source_bytes;
        }))
      written.stored = there;
  }
  u8* destination = memory_.access(thread, written, Agent::kCpAsync, true, site);
  if (warp.copies.empty()) core_.scheduler.post([this, &warp] { land(warp); });
  warp.copies.push_back({&thread, destination, source, to.bytes, source_bytes});
}

void CpAsyncUnit::land(Warp& warp) {
  for (const auto& [thread, to, from, bytes, source_bytes] : warp.copies) {
    std::fill(std::copy_n(from, source_bytes, to), to + bytes, 0);
    ++thread->copies->landed;
    if (thread->state == Thread::State::kWaitingForCopies) core_.scheduler.wake(*thread);
  }
  warp.copies.clear();
  for (Barrier* barrier : warp.held_barriers) mbarriers_.let_go(*barrier);
  warp.held_barriers.clear();
}

void CpAsyncUnit::cp_async_commit() {
  Thread::CopyQueue& queue = copy_queue();
  queue.groups.push_back(queue.issued);
}

void CpAsyncUnit::cp_async_wait(int pending, Site site) {
  Thread& thread = core_.current();
  if (pending < 0) core_.misuse("a wait cannot leave fewer than no groups under way", site);
  if (thread.copies == nullptr || std::ssize(thread.copies->groups) <= pending) return;
  Thread::CopyQueue& queue = *thread.copies;
  const auto end = queue.groups.end() - pending;
  const Thread::CopyQueue::Mark last = end[-1];
  queue.groups.erase(queue.groups.begin(), end);
  while (queue.landed < last.copies) core_.sleep(thread, Thread::State::kWaitingForCopies, site);
  core_.learn(thread, queue.actor, last.copies);
  core_.wait_until(thread, last.end_time, [] { return "cp.async"; }, "its copies");
}

void CpAsyncUnit::cp_async_arrive(u32 address, Site site) {
  Thread& thread = core_.current();
  Barrier& barrier = mbarriers_.find_barrier(thread, address, site);
  if (barrier.block != thread.block)
    core_.misuse("cp.async signals a barrier of its own block", site);
  const Thread::CopyQueue& queue = copy_queue();
  mbarriers_.hold(barrier, queue, site);
  if (queue.landed == queue.issued.copies) return mbarriers_.let_go(barrier);
  thread.warp->held_barriers.push_back(&barrier);
}

// The thread arrives at once, and its hold keeps the phase open until the copies have landed.
void CpAsyncUnit::cp_async_arrive_counted(u32 address, Site site) {
  cp_async_arrive(address, site);
  mbarriers_.mbarrier_update(address, {.arrivals = 1}, site);
}

}  // namespace tilepipe::sim
