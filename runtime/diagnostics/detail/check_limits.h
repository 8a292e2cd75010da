// The largest launch that the simulator checks, and its report of a larger one.
#pragma once

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/diagnostics/report.h>

namespace tilepipe::detail {

// Their history takes about 0.9 GiB at the worst moment, which is during a compaction.
inline constexpr u64 kMaxCheckedBytes = u64{1} << 30;  // Of global memory.
inline constexpr u64 kMaxCheckedAccesses = u64{3} << 20;

inline Report too_large_to_check() {
  return {
      .kind = ReportKind::kUnsupported,
      .headline = absl::StrFormat(
          "the launch is too large to check: the limits are %d GiB of global memory touched "
          "and %d million accesses remembered at once",
          kMaxCheckedBytes >> 30, kMaxCheckedAccesses >> 20),
      .lines = {},
      .advice = "Check a smaller problem, and run this one with the device option checks = false."};
}

}  // namespace tilepipe::detail
