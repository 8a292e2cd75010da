// Turns what a kernel in debug mode left behind (runtime/isa/probe_data.h) into a report or a
// timeline. Not part of the public interface.
#pragma once

#include <optional>

#include <tilepipe/runtime/isa/probe_data.h>
#include <tilepipe/runtime/sim/report.h>
#include <tilepipe/runtime/sim/timeline.h>

namespace tilepipe::detail {

// Nothing if no warp was stuck.
std::optional<Report> read_hang(const isa::detail::ProbeBoard& board);

Timeline read_timeline(const isa::detail::ProbeBoard& board, const isa::detail::ProbeTrace& trace);

}  // namespace tilepipe::detail
