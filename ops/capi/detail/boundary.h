// What every function of the C interface does on the way in and out.
#pragma once

#include <algorithm>
#include <climits>
#include <span>

#include <absl/functional/function_ref.h>

#include <tilepipe/layout/base.h>
#include <tilepipe/ops/capi/tilepipe.h>
#include <tilepipe/runtime/device/status.h>

namespace tilepipe::capi {

// Turns the status of `body`, or an exception, into a code and this thread's last error.
tilepipe_code guarded(absl::FunctionRef<absl::Status()> body) noexcept;

// Refuses the first of these named pointers that is null.
absl::Status check_given(std::initializer_list<std::pair<const char*, const void*>> pointers);

absl::Status read_struct(const char* name, const void* given, std::span<u8> own, size_t first_size);

// The size of each struct in the first release of this ABI version. A struct that grows gets a
// specialisation with that number.
template <class T> inline constexpr size_t kFirstSize = sizeof(T);
template <>
inline constexpr size_t kFirstSize<tilepipe_device_options> =
    offsetof(tilepipe_device_options, trace);
template <>
inline constexpr size_t kFirstSize<tilepipe_operand> = offsetof(tilepipe_operand, zero_points);
template <>
inline constexpr size_t kFirstSize<tilepipe_gemm_options> =
    offsetof(tilepipe_gemm_options, limit_gate);
template <>
inline constexpr size_t kFirstSize<tilepipe_read_options> =
    offsetof(tilepipe_read_options, dequantize);

// The caller's struct as this library knows it. Null is all defaults, as are the members that an
// older caller lacks. A newer caller's further members must be 0.
template <class T> absl::StatusOr<T> read_struct(const char* name, const T* given) {
  T own{};
  TILEPIPE_RETURN_IF_ERROR(
      read_struct(name, given, {reinterpret_cast<u8*>(&own), sizeof own}, kFirstSize<T>));
  return own;
}

// For an int of the C++ interface, whose op then refuses what is out of its range.
inline int clamped(i64 value) { return static_cast<int>(std::clamp<i64>(value, INT_MIN, INT_MAX)); }

// The C constants have the values of the C++ enums.
template <class Enum> absl::StatusOr<Enum> read_enum(const char* name, i64 value, Enum last) {
  if (value >= 0 && value <= static_cast<i64>(last)) return static_cast<Enum>(value);
  return bad_argument("%s is %d; it must be 0 to %d", name, value, static_cast<int>(last));
}

}  // namespace tilepipe::capi
