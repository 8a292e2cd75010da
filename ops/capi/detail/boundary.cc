#include <algorithm>
#include <cstring>
#include <exception>
#include <new>
#include <string>

#include <tilepipe/ops/capi/detail/boundary.h>

namespace tilepipe::capi {
namespace {

static_assert(TILEPIPE_INVALID_ARGUMENT == static_cast<int>(absl::StatusCode::kInvalidArgument));
static_assert(TILEPIPE_INTERNAL == static_cast<int>(absl::StatusCode::kInternal));

// Far above any real struct, so that a size which was never set is not taken for one.
constexpr size_t kMaxStructBytes = 4096;
constexpr const char* kNoMemory = "the host is out of memory";

thread_local std::string error_text;
thread_local const char* last_error = "";

tilepipe_code fail(tilepipe_code code, absl::string_view message) noexcept {
  try {
    last_error = error_text.assign(message.data(), message.size()).c_str();
  } catch (const std::bad_alloc&) {
    last_error = kNoMemory;
  }
  return code;
}

}  // namespace

tilepipe_code guarded(absl::FunctionRef<absl::Status()> body) noexcept {
  try {
    const absl::Status status = body();
    return status.ok() ? TILEPIPE_OK : fail(status.raw_code(), status.message());
  } catch (const std::bad_alloc&) {
    return fail(TILEPIPE_RESOURCE_EXHAUSTED, kNoMemory);
  } catch (const std::exception& error) {
    return fail(TILEPIPE_INTERNAL, error.what());
  } catch (...) {
    return fail(TILEPIPE_INTERNAL, "an exception of an unknown type was thrown");
  }
}

absl::Status check_given(std::initializer_list<std::pair<const char*, const void*>> pointers) {
  for (const auto& [name, pointer] : pointers) {
    if (pointer == nullptr) return bad_argument("%s is null; it must not be", name);
  }
  return absl::OkStatus();
}

absl::Status read_struct(const char* name, const void* given, std::span<u8> own,
                         size_t first_size) {
  if (given == nullptr) return absl::OkStatus();
  const size_t size = *static_cast<const size_t*>(given);
  if (size < first_size || size > kMaxStructBytes) {
    return bad_argument("%s.size is %d; it must be the struct's sizeof, which here is %d", name,
                        size, own.size());
  }
  const std::span bytes(static_cast<const u8*>(given), size);
  const size_t known = std::min(size, own.size());
  if (std::ranges::any_of(bytes.subspan(known), [](u8 byte) { return byte != 0; })) {
    return absl::UnimplementedError(
        absl::StrFormat("%s sets a member that tilepipe %s does not have; it needs a later library",
                        name, tilepipe_version()));
  }
  std::memcpy(own.data(), given, known);
  return absl::OkStatus();
}

}  // namespace tilepipe::capi

int32_t tilepipe_abi_version() { return TILEPIPE_ABI_VERSION; }
const char* tilepipe_version() { return TILEPIPE_VERSION; }
const char* tilepipe_last_error() { return tilepipe::capi::last_error; }
