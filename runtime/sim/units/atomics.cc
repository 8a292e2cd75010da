#include <array>
#include <cstring>

#include <tilepipe/runtime/sim/units/atomics.h>

namespace tilepipe::sim {
namespace {

Thread::Fences& fences_of(Thread& thread) {
  if (thread.fences == nullptr) thread.fences = std::make_unique<Thread::Fences>();
  return *thread.fences;
}

}  // namespace

AtomicUnit::Audience AtomicUnit::audience_of(const Thread& thread, Scope scope) {
  if (scope == Scope::kDevice) return {scope, 0};
  return {scope, scope == Scope::kBlock ? thread.block->index
                                        : static_cast<int>(thread.block->cluster->index)};
}

u32 AtomicUnit::atomic(AtomicOp op, u64 address, u32 value, Site site) {
  using enum AtomicOp;
  const Use use = op == kLoadAcquire    ? Use::kLoad
                  : op == kStoreRelease ? Use::kStore
                                        : Use::kUpdate;
  u32 old = 0;
  const auto action = [&](u8* bytes) {
    if (use != Use::kStore) std::memcpy(&old, bytes, sizeof old);
    const u32 sum = old + value;
    if (use != Use::kLoad) std::memcpy(bytes, &sum, sizeof sum);
  };
  access({AddressSpace::kGlobal, address, sizeof value}, use,
         {op == kLoadAcquire || op == kAddAcquireRelease,
          op == kStoreRelease || op == kAddAcquireRelease},
         action, site);
  return old;
}

u64 AtomicUnit::atomic_update(const MemoryOperand& word, isa::detail::AtomicUpdate update,
                              u64 operand, Site site) {
  u64 old = 0;
  const auto action = [&](u8* bytes) {
    std::memcpy(&old, bytes, word.bytes);
    const u64 value = update(old, operand);
    std::memcpy(bytes, &value, word.bytes);
  };
  access(word, Use::kUpdate, {}, action, site);
  return old;
}

void AtomicUnit::access(const MemoryOperand& word, Use use, Ordering ordering,
                        absl::FunctionRef<void(u8*)> action, Site site) {
  Thread& thread = core_.current();
  const bool is_global = word.space == AddressSpace::kGlobal;
  const Word key{word.address, is_global ? -1 : static_cast<int>(thread.block->cluster->index)};
  memory_.note_load(thread, word.address, site);
  if (use == Use::kUpdate && is_global) {
    accesses_.check_written(
        thread, memory_.locate_global(thread, word.address, word.bytes, word.bytes, site), word,
        site);
  } else if (use == Use::kUpdate && !core_.launch.foreign &&
             memory_.locate(thread, static_cast<u32>(word.address), word.bytes, word.bytes, site)
                     .block != thread.block) {
    core_.fail(ReportKind::kUnsupported, "an atomic in another block's shared memory",
               thread.at(site), "makes one");
  }
  if (core_.options.checks && use != Use::kStore) acquire(thread, key, ordering);
  MemoryOperand operand = word;
  operand.overwrites = use == Use::kStore;
  u8* bytes = memory_.access(thread, operand, Agent::kAtomic, use != Use::kLoad, site);
  std::array<u8, kCellBytes> before{};
  std::memcpy(before.data(), bytes, word.bytes);
  action(bytes);
  if (std::memcmp(before.data(), bytes, word.bytes) != 0) core_.scheduler.progress();
  if (!core_.options.checks) return;
  if (is_global) check_scope(thread, word.address, site);
  if (use == Use::kLoad) return;
  if (is_global && ordering.scope != Scope::kDevice)
    narrow_[word.address] = {audience_of(thread, ordering.scope), thread.knowledge.now,
                             thread.at(site)};
  // An update passes on what earlier releases published, and a store does not.
  if (use == Use::kStore) released_.erase(key);
  release(thread, key, ordering);
}

// Strong accesses are atomic to each other only where each one's scope holds the other's thread.
void AtomicUnit::check_scope(const Thread& thread, u64 address, Site site) {
  const auto found = narrow_.find(address);
  if (found == narrow_.end()) return;
  const auto& [audience, moment, who] = found->second;
  if (audience == audience_of(thread, audience.first) || thread.knowledge.knows(moment) ||
      !core_.findings.wants(ReportKind::kGlobalRace, ReportLevel::kError, who.site, site))
    return;
  core_.findings.add({.kind = ReportKind::kGlobalRace,
                      .headline = "two blocks reach the same global memory with too narrow a scope",
                      .lines = {line_of(who, audience.first == Scope::kBlock
                                                 ? "writes it for its own block alone"
                                                 : "writes it for its own cluster alone"),
                                line_of(thread.at(site), "uses it from outside")},
                      .advice = "Give both accesses the scope gpu."});
}

void AtomicUnit::acquire(Thread& thread, const Word& word, Ordering ordering) {
  const auto found = released_.find(word);
  if (found == released_.end()) return;
  for (size_t scope = 0; scope <= static_cast<size_t>(ordering.scope); ++scope) {
    const auto clock = found->second.find(audience_of(thread, static_cast<Scope>(scope)));
    if (clock == found->second.end()) continue;
    if (ordering.acquires) {
      core_.learn(thread, std::make_shared<const Clock>(
                              clock->second.imported(thread.knowledge.now.cluster)));
    } else {
      fences_of(thread).pending[scope].join(clock->second);
    }
  }
}

SharedClock AtomicUnit::publish(Thread& thread) {
  const u32 cluster = thread.knowledge.now.cluster;
  Clock known;
  thread.knowledge.add_to(known);
  ++thread.knowledge.now.step;
  core_.checker.published(cluster);
  return std::make_shared<const Clock>(known.exported(cluster));
}

void AtomicUnit::release(Thread& thread, const Word& word, Ordering ordering) {
  if (!ordering.releases && thread.fences == nullptr) return;
  const SharedClock now = ordering.releases ? publish(thread) : nullptr;
  for (size_t scope = 0; scope <= static_cast<size_t>(ordering.scope); ++scope) {
    if (const SharedClock& clock = ordering.releases ? now : thread.fences->released[scope])
      released_[word][audience_of(thread, static_cast<Scope>(scope))].join(*clock);
  }
}

void AtomicUnit::fence(Ordering ordering) {
  Thread& thread = core_.current();
  if (!core_.options.checks) return;
  AccessChecks::drain_loads(thread);
  Thread::Fences& fences = fences_of(thread);
  const size_t scopes = static_cast<size_t>(ordering.scope) + 1;
  for (size_t scope = 0; scope < scopes && ordering.acquires; ++scope) {
    core_.learn(
        thread,
        std::make_shared<const Clock>(
            std::exchange(fences.pending[scope], {}).imported(thread.knowledge.now.cluster)));
  }
  if (ordering.releases) std::fill_n(fences.released.begin(), scopes, publish(thread));
}

}  // namespace tilepipe::sim
