// Turns what a kernel in debug mode left behind (runtime/isa/probe_data.h) into a report or a
// timeline.
#pragma once

#include <optional>

#include <tilepipe/runtime/diagnostics/report.h>
#include <tilepipe/runtime/diagnostics/timeline.h>
#include <tilepipe/runtime/isa/probe_data.h>

namespace tilepipe::detail {

// Nothing if no warp was stuck.
std::optional<Report> read_hang(const isa::detail::ProbeBoard& board);

Timeline read_timeline(const isa::detail::ProbeBoard& board, const isa::detail::ProbeTrace& trace);

}  // namespace tilepipe::detail
