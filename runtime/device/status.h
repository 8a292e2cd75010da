// Early returns for code that passes `absl::Status` up.
//
//   TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor a, device.upload(host_a));
//   TILEPIPE_RETURN_IF_ERROR(gemm(a, b, d, stream));
#pragma once

#include <utility>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_format.h>

#define TILEPIPE_RETURN_IF_ERROR(...)                                          \
  do {                                                                         \
    if (absl::Status tilepipe_status = (__VA_ARGS__); !tilepipe_status.ok()) { \
      return tilepipe_status;                                                  \
    }                                                                          \
  } while (false)

#define TILEPIPE_JOIN_TOKENS(a, b) a##b
#define TILEPIPE_JOIN(a, b) TILEPIPE_JOIN_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define TILEPIPE_ASSIGN_OR_RETURN(target, ...)                   \
  auto TILEPIPE_JOIN(tilepipe_result, __LINE__) = (__VA_ARGS__); \
  if (!TILEPIPE_JOIN(tilepipe_result, __LINE__).ok()) {          \
    return TILEPIPE_JOIN(tilepipe_result, __LINE__).status();    \
  }                                                              \
  target = *std::move(TILEPIPE_JOIN(tilepipe_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace tilepipe {

// An invalid-argument status from a format.
template <class... Args>
absl::Status bad_argument(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// `status` in other words. It keeps its code and its payloads, such as a `Report`.
inline absl::Status with_message(const absl::Status& status, const std::string& message) {
  absl::Status result(status.code(), message);
  status.ForEachPayload([&](auto type, const auto& payload) { result.SetPayload(type, payload); });
  return result;
}

// `status` with `context` and a colon before its message.
inline absl::Status in_context(const std::string& context, const absl::Status& status) {
  if (status.ok()) return status;
  return with_message(status, absl::StrFormat("%s: %s", context, status.message()));
}

}  // namespace tilepipe
