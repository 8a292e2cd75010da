// The libraries' headers that nearly every source includes. Parsing them once halves the build.
// A source with an optimisation level of its own opts out: g++ 12 can crash on the mismatch.
#ifndef TILEPIPE_NO_COMMON_HEADERS
#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <ostream>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#endif
