// How reports name an mbarrier and tell its state.
#pragma once

#include <string>

#include <tilepipe/runtime/sim/checks/findings.h>

namespace tilepipe::sim {

// "operands.full"
std::string short_name(const Barrier& barrier);
// "'operands.full' of stage 2 in block 0"
std::string title_of(const Barrier& barrier);
Report::Barrier state_of(const Barrier& barrier, u32 parity);
Report byte_count_report(const Barrier& barrier, i64 expected, i64 delivered);

// The phases that are over, as far as this knowledge goes.
u32 known_phases(const Knowledge& knowledge, const Barrier& barrier);

}  // namespace tilepipe::sim
