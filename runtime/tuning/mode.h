// Deterministic mode: one switch for the whole process, which every op asks at every call.
//
//   set_deterministic_mode(true);          // From now on, on every thread
//   set_deterministic_mode(std::nullopt);  // Back to the environment and the global config
#pragma once

#include <optional>

#include <tilepipe/runtime/isa/options.h>

namespace tilepipe {

// The first of these that applies decides. It takes no lock and allocates nothing.
//   1. The value given to `set_deterministic_mode`.
//   2. TILEPIPE_DETERMINISTIC, unless it is empty: true only if it starts with 1.
//   3. Whether the global config's `deterministic` promises anything.
bool use_deterministic_mode();
void set_deterministic_mode(std::optional<bool> value);

// What a call that asks for `asked` must keep. In deterministic mode that is at least run-to-run,
// and at least the global config's level.
DeterministicMode deterministic_level(DeterministicMode asked = DeterministicMode::kNotGuaranteed);

}  // namespace tilepipe
