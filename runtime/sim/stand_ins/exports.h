// The stand-ins' symbols. This header has none of NVIDIA's declarations, which those would
// contradict.
#pragma once

#include <string>
#include <string_view>

namespace tilepipe::sim::stand_ins {

struct Export {
  void* address = nullptr;  // Null for a name that CUDA does not have.
  bool modelled = false;
};

Export find_export(std::string_view symbol, bool per_thread_stream);

// Ends the process, for `tilepipe run` to say what it lacked.
[[noreturn]] void give_up(const std::string& sentence);

}  // namespace tilepipe::sim::stand_ins
