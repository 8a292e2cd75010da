#include <cstdlib>
#include <filesystem>
#include <mutex>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/module/cache_config.h>

namespace tilepipe {
namespace {

namespace fs = std::filesystem;

struct Chosen {
  std::mutex mutex;
  std::optional<CacheConfig> config;
};

Chosen& chosen() {
  static Chosen chosen;
  return chosen;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

absl::Status bad_variable(const char* name, const char* rule) {
  return absl::FailedPreconditionError(
      absl::StrFormat("%s is '%s'; it must be %s", name, absl::CEscape(variable(name)), rule));
}

fs::path default_path() {
  if (fs::path path = variable("TILEPIPE_CACHE_PATH"); !path.empty()) return path;
  if (const fs::path cache = variable("XDG_CACHE_HOME"); cache.is_absolute())
    return cache / "tilepipe";
  const fs::path home = variable("HOME");
  return home.empty() ? home : home / ".cache" / "tilepipe";
}

absl::StatusOr<u64> bytes_from(const char* name, u64 otherwise) {
  std::string text = absl::AsciiStrToUpper(variable(name));
  if (text.empty()) return otherwise;
  // With no suffix, `find` gives the value before 0.
  const size_t shift = 10 * (std::string_view("KMG").find(text.back()) + 1);
  if (shift > 0) text.pop_back();
  u64 count = 0;
  if (absl::SimpleAtoi(text, &count) && count <= ~u64{0} >> shift) return count << shift;
  return bad_variable(name, "a number of bytes, such as 500000, 512M or 2G");
}

absl::StatusOr<bool> switch_from(const char* name) {
  const std::string text = variable(name);
  bool on = false;
  if (text.empty() || absl::SimpleAtob(text, &on)) return on;
  return bad_variable(name, "0 or 1");
}

}  // namespace

absl::StatusOr<CacheConfig> get_cache_config() {
  if (const std::lock_guard lock(chosen().mutex); chosen().config) return *chosen().config;
  CacheConfig config{.path = default_path()};
  config.precompiled = absl::StrSplit(variable("TILEPIPE_PRECOMPILED"), ':', absl::SkipEmpty());
  TILEPIPE_ASSIGN_OR_RETURN(config.max_bytes,
                            bytes_from("TILEPIPE_CACHE_MAX_BYTES", config.max_bytes));
  TILEPIPE_ASSIGN_OR_RETURN(config.miss_is_error, switch_from("TILEPIPE_MISS_IS_ERROR"));
  return config;
}

void set_cache_config(std::optional<CacheConfig> config) {
  const std::lock_guard lock(chosen().mutex);
  chosen().config = std::move(config);
}

}  // namespace tilepipe
