// What a card may run side by side. The simulator runs launches, copies and fills one after
// another, so this remembers the global memory that each touched, until the host has waited for it.
// It is a race if other work touches those bytes with no order between the two.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/flat_hash_map.h>

#include <tilepipe/runtime/diagnostics/report.h>
#include <tilepipe/runtime/sim/checks/clock.h>
#include <tilepipe/runtime/sim/core/global_memory.h>
#include <tilepipe/runtime/sim/core/state.h>

namespace tilepipe::sim {

enum class Touch : u8 { kRead, kWrite, kAtomic };

// Each stream is an actor, and each piece of its work a step.
class StreamOrder {
  // One line of one launch, or a copy or a fill. It outlives the kernel's own strings.
  struct Source {
    std::string work;
    u32 step = 0;
    Report::Line line;
  };
  struct Range {
    u64 begin = 0;
    int block = 0;
    std::shared_ptr<const Source> source;
  };
  // Disjoint, and keyed by their ends. A stream's latest access stands for its earlier ones.
  using Ranges = absl::btree_map<u64, Range>;

 public:
  class Queue {
   public:
    // What has ended once the work so far has.
    const Clock& done() const { return done_; }
    void wait_for(const Clock& other);
    // The next kernel cannot overlap the last one, as at either end of a graph.
    void serialize() { at_release_ = done_; }

   private:
    friend StreamOrder;
    u32 actor_ = 0;
    Clock done_;
    Clock at_release_;  // What has ended when a dependent kernel may start.
    std::array<Ranges, 3> touched_;
  };

  // One piece of work, as it runs.
  class Turn {
   public:
    // `dependent`: a kernel that may start before the one before it ends.
    Turn(StreamOrder& order, Queue& queue, std::string work, bool dependent);

    // Whether some earlier work of the stream can be running before `griddepcontrol.wait`.
    bool overlaps() const { return overlaps_; }
    // The next kernel may overlap this one, and with `transitively`, all that this one overlaps.
    void release_dependents(bool transitively);
    // Records an access, and describes its race, if it has one. A copy has no `who`.
    std::optional<Report> touch(const GlobalMemory& memory, u64 address, u64 bytes, Touch how,
                                bool waited, const Culprit& who = {});

   private:
    const std::shared_ptr<const Source>& source_of(const Culprit& who);
    Report describe(const Queue& other, const Range& earlier, Touch earlier_how, Touch how,
                    const Culprit& who) const;

    Queue& queue_;
    std::string work_;
    u32 step_;
    Clock at_start_;
    Clock after_wait_;
    bool overlaps_;
    std::vector<const Queue*> unordered_;  // Those with work that `at_start_` lacks.
    absl::flat_hash_map<std::tuple<const void*, const void*, int>, std::shared_ptr<const Source>>
        sources_;
  };

  std::shared_ptr<Queue> add_queue();
  // The host has waited for this work, so it comes before all that is yet to be given.
  void host_waits_for(const Clock& work);
  void host_waits_for_all();
  // The memory has been freed.
  void forget(u64 address, u64 bytes);

 private:
  static void erase(Ranges& ranges, u64 begin, u64 end);
  static void assign(Ranges& ranges, u64 end, Range range);

  Clock host_;
  u32 actors_ = 0;
  std::vector<std::shared_ptr<Queue>> queues_;
};

}  // namespace tilepipe::sim
