#include <cstdio>
#include <mutex>
#include <utility>

#include <tilepipe/runtime/tuning/warning.h>

namespace tilepipe {
namespace {

struct Sink {
  std::mutex mutex;
  TuningWarningHandler handler;
};

Sink& sink() {
  static Sink sink;
  return sink;
}

}  // namespace

TuningWarningHandler set_tuning_warning_handler(TuningWarningHandler handler) {
  const std::lock_guard lock(sink().mutex);
  return std::exchange(sink().handler, std::move(handler));
}

void detail::tuning_warning(const std::string& text) {
  const std::lock_guard lock(sink().mutex);
  if (sink().handler) return sink().handler(text);
  std::fprintf(stderr, "tilepipe: warning: %s\n", text.c_str());
}

}  // namespace tilepipe
