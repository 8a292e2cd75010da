#include <algorithm>
#include <cstdlib>

#include <tilepipe/ops/reduce/detail/operands.h>

namespace tilepipe::detail {
namespace {

constexpr double kMaxSpanBytes = 0x1p48;

}  // namespace

absl::Status check_summable(Argument argument) {
  const auto& [name, tensor] = argument;
  if (size_of(tensor.dtype) < (is_float(tensor.dtype) ? 2 : 4) || tensor.dtype == DType::kTf32) {
    return bad_argument("%s is %s; it must be f16, bf16, f32, f64, or an integer of 32 or 64 bits",
                        name, name_of(tensor.dtype));
  }
  return check_tensor(argument);
}

absl::Status check_tensor(Argument argument) {
  const auto& [name, tensor] = argument;
  const int width = size_of(tensor.dtype);
  TILEPIPE_RETURN_IF_ERROR(in_context(name, byte_size(tensor.dtype, tensor.shape).status()));
  double span = 0;
  for (size_t i = 0; i < std::min(tensor.shape.size(), tensor.strides.size()); ++i) {
    span += std::abs(static_cast<double>(tensor.strides[i])) *
            static_cast<double>(std::max<i64>(tensor.shape[i] - 1, 0) * width);
  }
  if (tensor.strides.size() != tensor.shape.size() || span > kMaxSpanBytes) {
    return bad_argument(
        "%s has the shape %s and the strides %s; it needs a stride for each size, and a span of at "
        "most 2^48 bytes",
        name, to_string(tensor.shape), to_string(tensor.strides));
  }
  if (element_count(tensor) > 0 &&
      (tensor.data == nullptr || reinterpret_cast<u64>(tensor.data) % width != 0)) {
    return bad_argument("%s is at %p; it must be device memory aligned to %d bytes", name,
                        tensor.data, width);
  }
  return absl::OkStatus();
}

std::string element_name(DType type) {
  return type == DType::kF32 ? "float" : type == DType::kF64 ? "double" : name_of(type);
}

i64 element_count(const TensorRef& tensor) {
  return byte_size(tensor.dtype, tensor.shape).value_or(0) / size_of(tensor.dtype);
}

bool is_contiguous(const TensorRef& tensor) {
  if (element_count(tensor) == 0) return true;
  const Extents packed = row_major_strides(tensor.shape);
  for (size_t i = 0; i < packed.size(); ++i) {
    if (tensor.shape[i] > 1 && tensor.strides[i] != packed[i]) return false;
  }
  return true;
}

TensorRef span_of(const TensorRef& tensor) {
  if (element_count(tensor) == 0) return {nullptr, tensor.dtype, {0, 0}};
  i64 lowest = 0;
  i64 highest = 0;
  for (size_t i = 0; i < tensor.shape.size(); ++i)
    (tensor.strides[i] < 0 ? lowest : highest) += tensor.strides[i] * (tensor.shape[i] - 1);
  return {static_cast<u8*>(tensor.data) + lowest * size_of(tensor.dtype),
          tensor.dtype,
          {1, highest - lowest + 1}};
}

absl::Status refuse_capture(const Stream& stream, const char* op, const char* remedy) {
  TILEPIPE_ASSIGN_OR_RETURN(const bool capturing, stream.is_capturing());
  if (!capturing) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s would allocate and wait, which a captured stream cannot; give it %s", op, remedy));
}

}  // namespace tilepipe::detail
