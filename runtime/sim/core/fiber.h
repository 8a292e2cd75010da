// A stack for each simulated thread.
#pragma once

#include <memory>
#include <vector>

#include <boost/context/fiber.hpp>

namespace tilepipe::sim {

// A suspended fiber is never unwound: it may be parked inside a stage's destructor, and a kernel
// owns nothing that needs freeing. It is dropped, and its stack is used again.
class Fiber {
 public:
  // Null when the host has no memory for the stack.
  static std::unique_ptr<Fiber> create();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // Forgets what ran before. The next `resume` calls `body(argument)`, which must never return.
  void reset(void (*body)(void*), void* argument);
  // From outside: runs the fiber until it suspends.
  void resume();
  // From inside.
  void suspend();

 private:
  explicit Fiber(char* mapping) : mapping_(mapping) {}

  char* mapping_;
  // The side that is not running. In a union, so that its destructor does not unwind it.
  union Parked {
    Parked() : context() {}
    ~Parked() {}
    boost::context::fiber context;
  } other_;
  // AddressSanitizer must be told of every switch of stacks.
  const void* outer_stack_ = nullptr;
  size_t outer_stack_bytes_ = 0;
};

// Mapping a stack costs far more than running a short thread on it, so stacks are kept.
class FiberPool {
 public:
  std::unique_ptr<Fiber> take();
  void give_back(std::unique_ptr<Fiber> fiber);

 private:
  std::vector<std::unique_ptr<Fiber>> spare_;
};

}  // namespace tilepipe::sim
