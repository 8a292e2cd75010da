#define XXH_INLINE_ALL
#include <absl/strings/str_format.h>
#include <xxhash.h>

#include <tilepipe/runtime/device/detail/digest.h>

namespace tilepipe::detail {
namespace {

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

}  // namespace tilepipe::detail
