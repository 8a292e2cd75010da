// The clusters of a launch that have yet to start.
#pragma once

#include <optional>
#include <vector>

#include <tilepipe/runtime/sim/core/scheduler.h>

namespace tilepipe::sim {

class ClusterQueue {
 public:
  ClusterQueue(Scheduler& scheduler, u32 clusters) : scheduler_(scheduler), clusters_(clusters) {}

  // The card starts blocks in order, so only those that fit at once may trade places.
  std::optional<u32> start(size_t room) {
    while (queued_ < clusters_ && wave_.size() < room) wave_.push_back(queued_++);
    if (wave_.empty()) return std::nullopt;
    std::swap(wave_[scheduler_.random_below(wave_.size())], wave_.back());
    const u32 next = wave_.back();
    wave_.pop_back();
    return next;
  }

  // Takes one away for good. One that has room may or may not have started on a card.
  std::optional<u32> cancel() {
    std::optional<u32> victim;
    if (queued_ < clusters_) {
      victim = queued_++;
    } else if (scheduler_.random_below(4) != 0) {
      victim = start(0);
    }
    cancelled_ += victim ? 1 : 0;
    return victim;
  }
  int cancelled() const { return cancelled_; }

 private:
  Scheduler& scheduler_;
  u32 clusters_;
  u32 queued_ = 0;
  std::vector<u32> wave_;  // Those that may start next.
  int cancelled_ = 0;
};

}  // namespace tilepipe::sim
