// Kernels' symbols, as a report names them.
#pragma once

#include <string>

namespace tilepipe::sim::driver {

// Demangled, with no result or parameters, and with only as many levels of template arguments as
// fit a line. A symbol that is not mangled stays as it is.
std::string readable_name(const std::string& symbol);

}  // namespace tilepipe::sim::driver
