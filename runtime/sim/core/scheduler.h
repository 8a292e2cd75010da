// Decides what runs next: a warp's ready lanes, or an asynchronous operation's next step. Every
// choice comes from the seed.
#pragma once

#include <deque>
#include <functional>
#include <random>
#include <vector>

#include <tilepipe/runtime/sim/core/state.h>

namespace tilepipe::sim {

class Scheduler {
 public:
  explicit Scheduler(u64 seed) : random_(seed) {}

  // One warp or one event. False when nothing can run but polling threads.
  bool step();
  // Ends the current step after its running thread suspends.
  void halt() { halted_ = true; }
  bool halted() const { return halted_; }
  u64 random_below(u64 bound) { return random_() % bound; }

  Thread& current() { return *current_; }
  // The running thread stops until `wake`, which may come before this call returns control.
  void suspend() { current_->fiber->suspend(); }
  void wake(Thread& thread);
  void wake(Warp& warp) {
    warp.for_each(warp.live, [&](Thread& thread) { wake(thread); });
  }

  // Runs at some later step.
  void post(std::function<void()> action);
  // The same for an action that waits for a host thread, and so is best left until the last.
  void post_late(std::function<void()> action);

  // The running thread steps aside until something changes.
  void poll(Site site);
  // Memory or a barrier has changed.
  void progress() {
    idle_rounds_ = 0;
    if (!polling_.empty()) wake_polling();
  }
  // Lets the polling threads try again, although nothing has changed. False once that is hopeless.
  bool retry_polling();

 private:
  using Event = std::function<void()>;

  void run(Warp& warp);
  void wake_polling();

  std::mt19937_64 random_;
  std::vector<Warp*> ready_;
  std::vector<Event> events_;
  std::deque<Event> late_events_;
  std::vector<Thread*> polling_;
  u64 idle_rounds_ = 0;
  Thread* current_ = nullptr;
  bool halted_ = false;
};

}  // namespace tilepipe::sim
