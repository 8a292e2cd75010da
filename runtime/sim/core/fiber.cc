#include <atomic>
#include <sys/mman.h>

#include <absl/base/config.h>

#include <tilepipe/runtime/sim/core/fiber.h>

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

namespace tilepipe::sim {
namespace {

constexpr size_t kGuardBytes = size_t{64} * 1024;
constexpr size_t kStackBytes = size_t{512} * 1024;
constexpr size_t kSpareFibers = 4096;
// Each guard page splits a mapping, and Linux allows a process about 65,000 of them.
constexpr int kGuardedFibers = 16384;

std::atomic<int> live_fibers = 0;

// The fiber's memory is the `Fiber`'s to free.
struct BorrowedStack {
  void deallocate(boost::context::stack_context& /*stack*/) {}
};

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
void leave_stack(void** saved, const void* to, size_t bytes) {
  __sanitizer_start_switch_fiber(saved, to, bytes);
}
void enter_stack(void* saved, const void** from, size_t* bytes) {
  __sanitizer_finish_switch_fiber(saved, from, bytes);
}
void forget_frames(void* stack) { __asan_unpoison_memory_region(stack, kStackBytes); }
#else
void leave_stack(void** /*saved*/, const void* /*to*/, size_t /*bytes*/) {}
void enter_stack(void* /*saved*/, const void** /*from*/, size_t* /*bytes*/) {}
void forget_frames(void* /*stack*/) {}
#endif

}  // namespace

std::unique_ptr<Fiber> Fiber::create() {
  void* mapping = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  madvise(mapping, kGuardBytes + kStackBytes, MADV_NOHUGEPAGE);
  if (++live_fibers <= kGuardedFibers) mprotect(mapping, kGuardBytes, PROT_NONE);
  return std::unique_ptr<Fiber>(new Fiber(static_cast<char*>(mapping)));
}

Fiber::~Fiber() {
  forget_frames(mapping_ + kGuardBytes);
  munmap(mapping_, kGuardBytes + kStackBytes);
  --live_fibers;
}

void Fiber::reset(void (*body)(void*), void* argument) {
  namespace context = boost::context;
  forget_frames(mapping_ + kGuardBytes);
  // Stacks that all began at one offset in their pages would fight over the same cache sets.
  const size_t bytes = kStackBytes - reinterpret_cast<size_t>(mapping_) / kGuardBytes % 13 * 256;
  context::stack_context stack;
  stack.size = bytes;
  stack.sp = mapping_ + kGuardBytes + bytes;
  std::construct_at(&other_.context, std::allocator_arg,
                    context::preallocated(stack.sp, bytes, stack), BorrowedStack(),
                    [this, body, argument](context::fiber&& caller) {
                      enter_stack(nullptr, &outer_stack_, &outer_stack_bytes_);
                      other_.context = std::move(caller);
                      body(argument);
                      return std::move(other_.context);
                    });
}

void Fiber::resume() {
  void* saved = nullptr;
  leave_stack(&saved, mapping_ + kGuardBytes, kStackBytes);
  other_.context = std::move(other_.context).resume();
  enter_stack(saved, nullptr, nullptr);
}

void Fiber::suspend() {
  void* saved = nullptr;
  leave_stack(&saved, outer_stack_, outer_stack_bytes_);
  other_.context = std::move(other_.context).resume();
  enter_stack(saved, &outer_stack_, &outer_stack_bytes_);
}

std::unique_ptr<Fiber> FiberPool::take() {
  if (spare_.empty()) return Fiber::create();
  std::unique_ptr<Fiber> fiber = std::move(spare_.back());
  spare_.pop_back();
  return fiber;
}

void FiberPool::give_back(std::unique_ptr<Fiber> fiber) {
  if (fiber != nullptr && spare_.size() < kSpareFibers) spare_.push_back(std::move(fiber));
}

}  // namespace tilepipe::sim
