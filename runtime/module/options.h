// `ModuleOptions`: how a module's kernels are compiled, and the global config behind every module.
//
//   TILEPIPE_RETURN_IF_ERROR(set_global_config({.lineinfo = true}));
//   TILEPIPE_RETURN_IF_ERROR(set_module_options({.fast_math = true, .block_dim = 128}, module));
//   TILEPIPE_RETURN_IF_ERROR(set_module_options({{"mode", "debug"}}, module));
//
// An option without a value is not given: setting leaves it as it was.
#pragma once

#include <map>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/isa/options.h>

namespace tilepipe {

enum class CudaOutput : u8 { kAuto, kPtx, kCubin };
enum class BuildMode : u8 { kRelease, kDebug };

// Brackets give the default. A new module copies the global config, apart from the options marked
// "late", which stay unset and are looked up when the module is next used after a change.
struct ModuleOptions {
  // [16] The most trips for which `for_range` unrolls.
  std::optional<int> max_unroll = {};
  // [true] Whether adjoints are built.
  std::optional<bool> enable_backward = {};
  // [true, late] Whether a GPU's tile operations use libmathdx, where it is present.
  std::optional<bool> enable_mathdx_gemm = {};
  std::optional<bool> enable_mathdx_solver = {};
  std::optional<bool> enable_mathdx_fft = {};
  // [false] Approximate division, roots and functions, and no subnormals. GPU only.
  std::optional<bool> fast_math = {};
  // [true] Whether a * b + c may round once.
  std::optional<bool> fuse_fp = {};
  // [false] Source lines in GPU code, for profilers.
  std::optional<bool> lineinfo = {};
  // [auto, late] Auto is cubin. A GPU that NVRTC does not know always gets PTX.
  std::optional<CudaOutput> cuda_output = {};
  // [release, late] Debug has symbols, no optimisation, and _DEBUG in place of NDEBUG.
  std::optional<BuildMode> mode = {};
  // [2 for the simulator, 3 for a GPU, late] 0 to 3.
  std::optional<int> optimization_level = {};
  // ["-march=native", late] For the simulator's compiler, split at spaces.
  std::optional<std::string> cpu_compiler_flags = {};
  // [not guaranteed] What accumulators and counters promise.
  std::optional<DeterministicMode> deterministic = {};
  // [0] Room for this many of their records from each item.
  std::optional<int> deterministic_max_records = {};
  // [256] The threads in a block of a per-item kernel, 1 to 1024.
  std::optional<int> block_dim = {};
  // [false] A Chrome trace of NVRTC's work, beside the cache entry.
  std::optional<bool> compile_time_trace = {};
  // [false] No hash in the names of files. Their contents are checked all the same.
  std::optional<bool> strip_hash = {};
  // [true, late] Whether per-item kernels loop over items, or are lean, with one to a thread.
  std::optional<bool> default_grid_stride = {};

  friend bool operator==(const ModuleOptions&, const ModuleOptions&) = default;
};

// Options by their names, with values such as "true", "16", "debug" and "run_to_run". The value
// "unset" takes an option's value away.
using OptionText = std::map<std::string, std::string>;

OptionText to_text(const ModuleOptions& options);
// `base` with these changes.
absl::StatusOr<ModuleOptions> parse_options(const OptionText& text, ModuleOptions base = {});

// An unknown key or a bad value is refused, and changes nothing.
absl::Status set_global_config(const ModuleOptions& options);
absl::Status set_global_config(const OptionText& text);
// Every option has a value, but for `optimization_level` until it is set.
ModuleOptions get_global_config();
// Its `deterministic`, without a lock, to ask at each launch.
DeterministicMode global_deterministic_mode();

namespace detail {

absl::Status check_options(const ModuleOptions& options);
// `first`, and `second` where that has no value.
ModuleOptions merged(ModuleOptions first, const ModuleOptions& second);
// The options that have a value, for a key.
std::string brief_text(const ModuleOptions& options);
ModuleOptions default_options();
ModuleOptions options_of_new_module();

}  // namespace detail
}  // namespace tilepipe
