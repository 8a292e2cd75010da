// The suites that time the host: the simulator, and the compiler with its cache.
#pragma once

#include <vector>

#include "../timing/session.h"
#include "commands.h"

namespace tilepipe::cli {

std::vector<timing::Case> simulator_cases(DeviceFlags flags, bool small);

// Each sample is a new process, forked from the caller's. `gpu` also times a load onto the card.
std::vector<timing::Row> time_compiler(bool gpu, bool small, int timeout_seconds);

}  // namespace tilepipe::cli
