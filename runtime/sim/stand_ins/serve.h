// How a function of CUDA is served. Its body has the function's parameters, and either returns the
// driver's result or returns nothing and throws a `Refusal`. The runtime's errors have the numbers
// of the driver's, and its handles are the driver's.
//
//   TILEPIPE_SERVE(cudaStreamCreate, [](CUstream* stream) { return cu().cuStreamCreate(stream, 0);
//   })
#pragma once

#include <type_traits>

#include <tilepipe/runtime/sim/driver/card.h>
#include <tilepipe/runtime/sim/stand_ins/exports.h>

namespace tilepipe::sim::stand_ins {

using driver::Api;
using driver::pointee;
using driver::refuse;

inline const Api& cu() { return driver::simulated_driver(); }

// Throws for an error of the driver.
void check(CUresult result);

// Opens the card if this is the first call, runs the body, and tells `tilepipe run` what came of
// it. A call of the runtime also gets a context, and leaves its error in `last_error`.
int run_call(const char* name, bool per_thread_stream, absl::FunctionRef<CUresult()> body);
bool has_per_thread_stream();
int& last_error();

// As a body: the driver's function that takes the same arguments.
template <auto Member, class = std::remove_cvref_t<decltype(cu().*Member)>> struct Forward;
template <auto Member, class... Args> struct Forward<Member, CUresult (*)(Args...)> {
  static CUresult call(Args... args) { return (cu().*Member)(args...); }
};
template <auto Member> constexpr auto kSameAs = &Forward<Member>::call;

// As a body: for a hint that changes no result.
inline void ignore_hint() {}

template <auto Body, const char* Name> struct Served;
template <class Result, class... Args, Result (*Body)(Args...), const char* Name>
struct Served<Body, Name> {
  template <bool PerThreadStream> static int call(Args... args) {
    return run_call(Name, PerThreadStream, [&] {
      if constexpr (std::is_void_v<Result>) {
        Body(args...);
        return CUDA_SUCCESS;
      } else {
        return Body(args...);
      }
    });
  }
};

}  // namespace tilepipe::sim::stand_ins

// The name is the symbol's, and so has any _v2. The build looks for these two macros.
#define TILEPIPE_SERVE(name, ...)                                                               \
  constexpr auto kBody_##name = +(__VA_ARGS__);                                                 \
  constexpr char kName_##name[] = #name;                                                        \
  extern "C" TILEPIPE_LINKAGE void* serve_##name(bool per_thread_stream) {                      \
    using Call = Served<kBody_##name, kName_##name>;                                            \
    return reinterpret_cast<void*>(per_thread_stream ? &Call::call<true> : &Call::call<false>); \
  }
// For a function that returns no error, or needs no card: the body is all of it.
#define TILEPIPE_EXPORT(name, ...)                                      \
  constexpr auto kBody_##name = +(__VA_ARGS__);                         \
  extern "C" TILEPIPE_LINKAGE void* serve_##name(bool /*per_thread*/) { \
    return reinterpret_cast<void*>(kBody_##name);                       \
  }
#ifndef TILEPIPE_LINKAGE
#define TILEPIPE_LINKAGE [[gnu::visibility("hidden")]]
#endif
