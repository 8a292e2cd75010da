// Says why nothing can run any more.
#pragma once

#include <tilepipe/runtime/sim/core/core.h>

namespace tilepipe::sim {

void report_stuck(Core& core, std::span<const std::unique_ptr<Cluster>> resident, int blocks_ended);

}  // namespace tilepipe::sim
