// Registers that an asynchronous MMA can own. On a GPU this is a plain array; the simulator also
// reports any use between the MMA's issue and the wait that retires it.
#pragma once

#include <tilepipe/runtime/isa/annotate.h>
#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe::isa {

namespace detail {
struct RegisterAccess;
}  // namespace detail

// Index these with constants only, as in a loop under TILEPIPE_UNROLL.
template <class T, int N> class Registers {
  static_assert(sizeof(T) == 4, "A register holds 32 bits.");

 public:
  static constexpr int kCount = N;

#if TILEPIPE_GPU
  TILEPIPE_DEVICE T& operator[](SitedIndex i) { return values_[i.value]; }
  TILEPIPE_DEVICE const T& operator[](SitedIndex i) const { return values_[i.value]; }
  TILEPIPE_DEVICE void assign(const Registers& other, Site /*site*/) { *this = other; }
#else
  Registers() = default;
  Registers(const Registers& other, Site site = Site::here()) { assign(other, site); }
  Registers& operator=(const Registers& other) {
    if (this != &other)
      assign(other, other.state_.in_flight > 0 ? other.state_.owner : state_.owner);
    return *this;
  }
  ~Registers() {
    if (state_.in_flight > 0) detail::simulator().touched_in_flight(state_, true, state_.owner);
  }

  T& operator[](SitedIndex i) {
    touch(i);
    state_.defined = true;
    return values_[i.value];
  }
  const T& operator[](SitedIndex i) const {
    touch(i);
    return values_[i.value];
  }
  // Assignment, with the line for a report.
  void assign(const Registers& other, Site site) {
    other.touch({0, site});
    touch({0, site});
    for (int i = 0; i < N; ++i) values_[i] = other.values_[i];
    state_.defined = other.state_.defined;
  }
#endif

 private:
  friend struct detail::RegisterAccess;

#if TILEPIPE_GPU
  T values_[N];
#else
  void touch(SitedIndex i) const {
    require_inside(i.value >= 0 && i.value < N, "the index is outside its registers", i.site);
    if (state_.in_flight > 0) detail::simulator().touched_in_flight(state_, false, i.site);
    state_.fenced = false;
  }

  T values_[N] = {};
  mutable detail::RegisterState state_;
#endif
};

namespace detail {

// The instructions' way in, which does not count as a touch.
struct RegisterAccess {
  template <class R> static constexpr auto& values(R& registers) { return registers.values_; }
#if !TILEPIPE_GPU
  template <class R> static RegisterState* state(R& registers) { return &registers.state_; }
#endif
};

}  // namespace detail

// Emits nothing, but keeps the compiler from moving the making or the use of these values across
// this point, and so across an MMA's fence or wait.
template <class T, int N> TILEPIPE_DEVICE void pin([[maybe_unused]] T (&values)[N]) {
#if TILEPIPE_GPU
  // By index: nvcc can leave a long range-for rolled, which moves the values to local memory.
  TILEPIPE_UNROLL
  for (int i = 0; i < N; ++i) {
    if constexpr (tilepipe::detail::kSame<T, float>) {
      asm volatile("" : "+f"(values[i])::"memory");
    } else {
      asm volatile("" : "+r"(values[i])::"memory");
    }
  }
#endif
}

// The same for one 64-bit value.
TILEPIPE_DEVICE void pin([[maybe_unused]] u64& value) {
#if TILEPIPE_GPU
  asm volatile("" : "+l"(value));
#endif
}

// The same for a tile's registers.
template <class T, int N> TILEPIPE_DEVICE void pin(Registers<T, N>& registers) {
  pin(detail::RegisterAccess::values(registers));
}

}  // namespace tilepipe::isa
