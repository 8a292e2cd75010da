#include <array>
#include <cstdlib>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/cache.h>

namespace tilepipe::detail {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 32;

fs::path from_environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

std::string hex_digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return absl::StrFormat("%016x%016x", hash.high64, hash.low64);
}

}  // namespace

std::string digest_of(std::initializer_list<std::string_view> pieces) {
  std::string digests;
  for (const std::string_view piece : pieces) digests += hex_digest(piece);
  return hex_digest(digests);
}

fs::path cache_folder() {
  if (fs::path chosen = from_environment("TILEPIPE_CACHE_PATH"); !chosen.empty()) return chosen;
  if (const fs::path cache = from_environment("XDG_CACHE_HOME"); cache.is_absolute())
    return cache / "tilepipe";
  const fs::path home = from_environment("HOME");
  return home.empty() ? home : home / ".cache" / "tilepipe";
}

absl::StatusOr<CacheEntry> find_or_build(const std::string& key, const char* extension,
                                         absl::FunctionRef<absl::StatusOr<std::string>()> build) {
  const fs::path folder = cache_folder();
  const fs::path path = folder.empty() ? folder : folder / ("tp_" + key + extension);
  if (std::string stored = read_file(path).value_or(""); stored.size() > kDigestLength) {
    const std::string digest = stored.substr(stored.size() - kDigestLength);
    stored.resize(stored.size() - kDigestLength);
    if (digest == digest_of({key, stored})) return CacheEntry{std::move(stored), path};
  }
  TILEPIPE_ASSIGN_OR_RETURN(std::string binary, build());
  const std::string digest = digest_of({key, binary});
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  // A cache that is full or read-only only costs time.
  const bool kept = write_file(path, std::array<std::string_view, 2>{binary, digest}).ok();
  return CacheEntry{std::move(binary), kept ? path : fs::path()};
}

}  // namespace tilepipe::detail
