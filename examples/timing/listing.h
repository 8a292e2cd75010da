// Counts instructions in a kernel's machine code, as nvdisasm lists it.
#pragma once

#include <string>

#include <absl/status/statusor.h>

namespace tilepipe::timing {

// kNotFound if there is no nvdisasm on PATH.
absl::StatusOr<std::string> disassemble(const std::string& cubin);

// Of the shortest loop that both multiplies and releases a stage. Where it branches around
// arithmetic, the shorter way counts.
absl::StatusOr<int> main_loop_length(const std::string& listing);

// Of a thread's shortest way through the kernel that loads and stores so many bytes of global
// memory, in words or wider.
absl::StatusOr<int> path_length(const std::string& listing, int loaded_bytes, int stored_bytes);

}  // namespace tilepipe::timing
