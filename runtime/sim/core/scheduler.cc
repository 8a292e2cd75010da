#include <bit>
#include <utility>

#include <tilepipe/runtime/sim/core/scheduler.h>

namespace tilepipe::sim {
namespace {

// A loop that gives up by itself after fewer tries than this is no endless spin.
constexpr u64 kMaxIdleRounds = 1 << 15;
// When thousands of threads spin, that many rounds would take minutes.
constexpr u64 kMaxIdleTries = 1 << 20;
constexpr u64 kLeastIdleRounds = 128;
constexpr u64 kLateEventOdds = 128;

template <class T> T take_at(std::vector<T>& items, size_t index) {
  std::swap(items[index], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

}  // namespace

void Scheduler::wake(Thread& thread) {
  thread.state = Thread::State::kRunning;
  Warp& warp = *thread.warp;
  warp.ready |= 1U << thread.lane();
  if (!std::exchange(warp.queued, true)) ready_.push_back(&warp);
}

void Scheduler::post(std::function<void()> action) { events_.push_back(std::move(action)); }

void Scheduler::post_late(std::function<void()> action) {
  late_events_.push_back(std::move(action));
}

void Scheduler::poll(Site site) {
  current_->state = Thread::State::kPolling;
  current_->site = site;
  polling_.push_back(current_);
  suspend();
}

void Scheduler::wake_polling() {
  for (Thread* thread : polling_) wake(*thread);
  polling_.clear();
}

bool Scheduler::retry_polling() {
  if (polling_.empty() || ++idle_rounds_ > kMaxIdleRounds) return false;
  if (idle_rounds_ > kLeastIdleRounds && idle_rounds_ * polling_.size() > kMaxIdleTries)
    return false;
  wake_polling();
  return true;
}

void Scheduler::run(Warp& warp) {
  warp.queued = false;
  const int first = static_cast<int>(random_below(kWarpThreads));
  for (u32 lanes = std::rotr(std::exchange(warp.ready, 0), first); lanes != 0 && !halted_;
       lanes &= lanes - 1) {
    current_ = &warp.threads[static_cast<size_t>((std::countr_zero(lanes) + first) % kWarpThreads)];
    current_->fiber->resume();
  }
  current_ = nullptr;
}

bool Scheduler::step() {
  const size_t choices = ready_.size() + events_.size();
  Event event;
  if (!late_events_.empty() && (choices == 0 || random_below(kLateEventOdds) == 0)) {
    event = std::move(late_events_.front());
    late_events_.pop_front();
  } else if (choices == 0) {
    return false;
  } else if (const size_t choice = random_below(choices); choice >= ready_.size()) {
    event = take_at(events_, choice - ready_.size());
  } else {
    run(*take_at(ready_, choice));
    return true;
  }
  event();
  progress();
  return true;
}

}  // namespace tilepipe::sim
