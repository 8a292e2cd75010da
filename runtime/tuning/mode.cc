#include <algorithm>
#include <atomic>
#include <cstdlib>

#include <tilepipe/runtime/module/options.h>
#include <tilepipe/runtime/tuning/mode.h>

namespace tilepipe {
namespace {

enum class Override : u8 { kNone, kOff, kOn };

std::atomic<Override> deterministic_override = Override::kNone;

}  // namespace

bool use_deterministic_mode() {
  if (const Override chosen = deterministic_override; chosen != Override::kNone)
    return chosen == Override::kOn;
  const char* variable = std::getenv("TILEPIPE_DETERMINISTIC");
  if (variable != nullptr && *variable != '\0') return *variable == '1';
  return global_deterministic_mode() != DeterministicMode::kNotGuaranteed;
}

void set_deterministic_mode(std::optional<bool> value) {
  deterministic_override = !value ? Override::kNone : *value ? Override::kOn : Override::kOff;
}

DeterministicMode deterministic_level(DeterministicMode asked) {
  if (!use_deterministic_mode()) return asked;
  return std::max({asked, DeterministicMode::kRunToRun, global_deterministic_mode()});
}

}  // namespace tilepipe
