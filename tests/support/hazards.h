// Faults that only machine code shows, since ptxas chooses the registers and the waits.
#pragma once

#include <string>

namespace tilepipe::testing {

// `listing` is nvdisasm's, with each instruction's encoding. Gives a line for each of these:
// - A load from a stage may still be pending at the arrival that releases the stage.
// - A register is written while a wgmma that reads it, as A or as metadata, may be running.
std::string hazards_in(const std::string& listing);

}  // namespace tilepipe::testing
