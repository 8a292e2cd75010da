#include <algorithm>
#include <atomic>
#include <limits>
#include <mutex>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/module/options.h>

namespace tilepipe {
namespace {

constexpr const char* kUnset = "unset";
constexpr size_t kMaxFlagBytes = 4096;

struct Rule {
  const char* name;
  bool late = false;  // A new module does not copy it.
  int least = 0;
  int most = std::numeric_limits<int>::max();
};

// Calls `visit(rule, member)` for each option.
template <class Visit> void for_each_option(Visit visit) {
  using O = ModuleOptions;
  constexpr bool kLate = true;
  visit(Rule{"max_unroll"}, &O::max_unroll);
  visit(Rule{"enable_backward"}, &O::enable_backward);
  visit(Rule{"enable_mathdx_gemm", kLate}, &O::enable_mathdx_gemm);
  visit(Rule{"enable_mathdx_solver", kLate}, &O::enable_mathdx_solver);
  visit(Rule{"enable_mathdx_fft", kLate}, &O::enable_mathdx_fft);
  visit(Rule{"fast_math"}, &O::fast_math);
  visit(Rule{"fuse_fp"}, &O::fuse_fp);
  visit(Rule{"lineinfo"}, &O::lineinfo);
  visit(Rule{"cuda_output", kLate}, &O::cuda_output);
  visit(Rule{"mode", kLate}, &O::mode);
  visit(Rule{"optimization_level", kLate, 0, 3}, &O::optimization_level);
  visit(Rule{"cpu_compiler_flags", kLate}, &O::cpu_compiler_flags);
  visit(Rule{"deterministic"}, &O::deterministic);
  visit(Rule{"deterministic_max_records"}, &O::deterministic_max_records);
  visit(Rule{"block_dim", !kLate, 1, kMaxBlockThreads}, &O::block_dim);
  visit(Rule{"compile_time_trace"}, &O::compile_time_trace);
  visit(Rule{"strip_hash"}, &O::strip_hash);
  visit(Rule{"default_grid_stride", kLate}, &O::default_grid_stride);
}

// The words for a type's values, in their order.
using Words = std::vector<std::string>;
Words words_for(bool /*any*/) { return {"false", "true"}; }
Words words_for(CudaOutput /*any*/) { return {"auto", "ptx", "cubin"}; }
Words words_for(BuildMode /*any*/) { return {"release", "debug"}; }
Words words_for(DeterministicMode /*any*/) {
  return {"not_guaranteed", "run_to_run", "gpu_to_gpu"};
}

std::string text_of(const std::string& value) { return value; }
std::string text_of(int value) { return std::to_string(value); }
template <class T> std::string text_of(T value) {
  const Words words = words_for(value);
  const auto index = static_cast<size_t>(value);
  return index < words.size() ? words[index] : std::to_string(index);
}

absl::Status refusal(const Rule& rule, const std::string& text, const std::string& wanted) {
  return bad_argument("%s is '%s'; it must be %s", rule.name, absl::CEscape(text.substr(0, 100)),
                      wanted);
}

absl::Status parse(const Rule& rule, const std::string& text, std::string& value) {
  value = text;
  if (text.size() <= kMaxFlagBytes && std::ranges::none_of(text, absl::ascii_iscntrl))
    return absl::OkStatus();
  return refusal(rule, text,
                 absl::StrFormat("at most %d bytes, with no control characters", kMaxFlagBytes));
}

absl::Status parse(const Rule& rule, const std::string& text, int& value) {
  if (absl::SimpleAtoi(text, &value) && value >= rule.least && value <= rule.most)
    return absl::OkStatus();
  return refusal(rule, text, absl::StrFormat("an integer from %d to %d", rule.least, rule.most));
}

template <class T> absl::Status parse(const Rule& rule, const std::string& text, T& value) {
  constexpr bool kNumbered = std::is_same_v<T, bool> || std::is_same_v<T, DeterministicMode>;
  std::string word = absl::AsciiStrToLower(text);
  std::ranges::replace(word, '-', '_');
  const Words words = words_for(value);
  for (size_t i = 0; i < words.size(); ++i) {
    if (word != words[i] && !(kNumbered && word == std::to_string(i))) continue;
    value = static_cast<T>(i);
    return absl::OkStatus();
  }
  return refusal(rule, text, "one of " + absl::StrJoin(words, ", "));
}

struct GlobalConfig {
  std::mutex mutex;
  ModuleOptions options = detail::default_options();
};

GlobalConfig& global() {
  static GlobalConfig config;
  return config;
}

constinit std::atomic<DeterministicMode> global_mode{DeterministicMode::kNotGuaranteed};

// With the lock held.
void publish(const ModuleOptions& options) {
  global().options = detail::merged(options, detail::default_options());
  global_mode = *global().options.deterministic;
}

}  // namespace

OptionText to_text(const ModuleOptions& options) {
  OptionText text;
  for_each_option([&](const Rule& rule, auto member) {
    text[rule.name] = options.*member ? text_of(*(options.*member)) : kUnset;
  });
  return text;
}

absl::StatusOr<ModuleOptions> parse_options(const OptionText& text, ModuleOptions base) {
  absl::Status status;
  Words names;
  for_each_option([&](const Rule& rule, auto member) {
    names.emplace_back(rule.name);
    const auto given = text.find(rule.name);
    if (given == text.end()) return;
    if (given->second == kUnset) return (base.*member).reset();
    status.Update(parse(rule, given->second, (base.*member).emplace()));
  });
  for (const auto& [key, value] : text) {
    if (std::ranges::count(names, key) == 0) {
      return bad_argument("there is no option '%s'; the options are %s", absl::CEscape(key),
                          absl::StrJoin(names, ", "));
    }
  }
  TILEPIPE_RETURN_IF_ERROR(status);
  return base;
}

absl::Status set_global_config(const ModuleOptions& options) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_options(options));
  const std::lock_guard lock(global().mutex);
  publish(detail::merged(options, global().options));
  return absl::OkStatus();
}

absl::Status set_global_config(const OptionText& text) {
  const std::lock_guard lock(global().mutex);
  TILEPIPE_ASSIGN_OR_RETURN(const ModuleOptions options, parse_options(text, global().options));
  publish(options);
  return absl::OkStatus();
}

ModuleOptions get_global_config() {
  const std::lock_guard lock(global().mutex);
  return global().options;
}

DeterministicMode global_deterministic_mode() { return global_mode; }

namespace detail {

absl::Status check_options(const ModuleOptions& options) {
  absl::Status status;
  for_each_option([&](const Rule& rule, auto member) {
    if (auto value = options.*member) status.Update(parse(rule, text_of(*value), *value));
  });
  return status;
}

ModuleOptions merged(ModuleOptions first, const ModuleOptions& second) {
  for_each_option([&](const Rule& /*rule*/, auto member) {
    if (!(first.*member)) first.*member = second.*member;
  });
  return first;
}

std::string brief_text(const ModuleOptions& options) {
  std::string text;
  for_each_option([&](const Rule& rule, auto member) {
    if (options.*member) absl::StrAppend(&text, rule.name, "=", text_of(*(options.*member)), "\n");
  });
  return text;
}

ModuleOptions default_options() {
  constexpr CompiledOptions kCompiled;
  return {.max_unroll = kCompiled.max_unroll,
          .enable_backward = kCompiled.enable_backward,
          .enable_mathdx_gemm = kCompiled.enable_mathdx_gemm,
          .enable_mathdx_solver = kCompiled.enable_mathdx_solver,
          .enable_mathdx_fft = kCompiled.enable_mathdx_fft,
          .fast_math = false,
          .fuse_fp = true,
          .lineinfo = false,
          .cuda_output = CudaOutput::kAuto,
          .mode = BuildMode::kRelease,
          .cpu_compiler_flags = "-march=native",
          .deterministic = kCompiled.deterministic,
          .deterministic_max_records = kCompiled.deterministic_max_records,
          .block_dim = kCompiled.block_dim,
          .compile_time_trace = false,
          .strip_hash = false,
          .default_grid_stride = kCompiled.default_grid_stride};
}

ModuleOptions options_of_new_module() {
  ModuleOptions options = get_global_config();
  for_each_option([&](const Rule& rule, auto member) {
    if (rule.late) (options.*member).reset();
  });
  return options;
}

}  // namespace detail
}  // namespace tilepipe
