// Each name in calls.inc is exported, also in its forms for a per-thread default stream. The loader
// asks for its address, which is that of the function in another file, if one serves it.
#include <tilepipe/runtime/sim/stand_ins/exports.h>

namespace tilepipe::sim::stand_ins {
namespace {

using Server = void* (*)(bool per_thread_stream);
using Function = void (*)();

[[noreturn]] [[gnu::noinline]] void refuse_call(const char* name) {
  give_up(std::string("the program calls ") + name + ", which is not modelled");
}

// The loader may run this before any constructor.
Function choose(Server server, Function missing, bool per_thread_stream) {
  return server == nullptr ? missing : reinterpret_cast<Function>(server(per_thread_stream));
}

}  // namespace

extern "C" {
#define TILEPIPE_CALL(name)                                                              \
  [[gnu::weak, gnu::visibility("hidden")]] void* serve_##name(bool);                     \
  static void missing_##name() { refuse_call(#name); }                                   \
  static Function plain_##name() { return choose(serve_##name, missing_##name, false); } \
  static Function own_##name() { return choose(serve_##name, missing_##name, true); }    \
  [[gnu::ifunc("plain_" #name)]] void name();                                            \
  [[gnu::ifunc("own_" #name)]] void name##_ptsz();                                       \
  [[gnu::ifunc("own_" #name)]] void name##_ptds();
#include <calls.inc>
#undef TILEPIPE_CALL
}

Export find_export(std::string_view symbol, bool per_thread_stream) {
  struct Call {
    std::string_view name;
    Server server;
    Function missing;
  };
  static const Call kCalls[] = {
#define TILEPIPE_CALL(name) {#name, serve_##name, missing_##name},
#include <calls.inc>
#undef TILEPIPE_CALL
  };
  for (const auto& [name, server, missing] : kCalls) {
    if (name == symbol)
      return {reinterpret_cast<void*>(choose(server, missing, per_thread_stream)),
              server != nullptr};
  }
  return {};
}

}  // namespace tilepipe::sim::stand_ins
