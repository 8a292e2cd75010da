#include <algorithm>

#include <tilepipe/layout/swizzle.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/device/tensor.h>
#include <tilepipe/runtime/device/tensor_map.h>

namespace tilepipe {
namespace {

constexpr i64 kMaxBoxBytes = i64{228} * 1024;

absl::Status validate_dimension(const TensorMapSpec& spec, size_t i, i64 alignment) {
  if (spec.dims[i] < 1 || spec.dims[i] > i64{1} << 32) {
    return bad_argument("dimension %d has size %d; TMA needs 1 to 2^32", i, spec.dims[i]);
  }
  if (spec.box[i] < 1 || spec.box[i] > 256) {
    return bad_argument("dimension %d has a box of %d; TMA needs 1 to 256", i, spec.box[i]);
  }
  if (spec.element_strides[i] < 1 || spec.element_strides[i] > 8) {
    return bad_argument("dimension %d has an element stride of %d; TMA needs 1 to 8", i,
                        spec.element_strides[i]);
  }
  const i64 stride = i == 0 ? 0 : spec.stride_bytes[i - 1];
  if (stride < 0 || stride % alignment != 0 || stride >= i64{1} << 40) {
    return bad_argument(
        "dimension %d has a stride of %d bytes; TMA needs a multiple of %d from 0 "
        "to below 2^40",
        i, stride, alignment);
  }
  return absl::OkStatus();
}

absl::Status validate_modes(const TensorMapSpec& spec) {
  if (spec.swizzle_bytes > 128 ||
      Swizzle::of_bytes(spec.swizzle_bytes).span_bytes() != spec.swizzle_bytes) {
    return bad_argument("swizzle_bytes is %d; TMA needs 16, 32, 64 or 128", spec.swizzle_bytes);
  }
  if (spec.interleave_bytes != 0 && spec.interleave_bytes != 16 && spec.interleave_bytes != 32) {
    return bad_argument("interleave_bytes is %d; TMA needs 0, 16 or 32", spec.interleave_bytes);
  }
  if (spec.fill_nan && (!is_float(spec.dtype) || size_of(spec.dtype) == 1)) {
    return bad_argument("NaN fill needs a float of 16 bits or more, not %s", name_of(spec.dtype));
  }
  if (spec.flush_subnormals && spec.dtype != DType::kF32 && spec.dtype != DType::kTf32) {
    return bad_argument("flushing subnormals needs f32 or tf32, not %s", name_of(spec.dtype));
  }
  const int least_rank = spec.interleave_bytes == 0 ? 1 : 3;
  if (spec.rank < least_rank || spec.rank > TensorMapSpec::kMaxRank) {
    return bad_argument("the rank is %d; TMA needs %d to 5", spec.rank, least_rank);
  }
  return absl::OkStatus();
}

absl::Status validate_spreading(const TensorMapSpec& spec) {
  if (spec.dtype != DType::kU8 || spec.interleave_bytes != 0 ||
      (spec.swizzle_bytes != 16 && spec.swizzle_bytes != 128)) {
    return bad_argument(
        "spreading nibbles needs u8, no interleave, and a swizzle of 128 bytes or none");
  }
  if (spec.box[0] != 128 || spec.dims[0] % 128 != 0) {
    return bad_argument(
        "rows have %d nibbles and the box %d; spreading needs a multiple of 128, and 128",
        spec.dims[0], spec.box[0]);
  }
  return absl::OkStatus();
}

}  // namespace

TensorMapSpec detail::in_whole_bytes(TensorMapSpec spec) {
  if (!spec.packed_nibbles) return spec;
  spec.packed_nibbles = false;
  spec.dims[0] /= 2;
  spec.box[0] /= 2;
  return spec;
}

absl::Status validate(const TensorMapSpec& spec) {
  if (spec.packed_nibbles) {
    if (spec.dtype != DType::kU8 || spec.spread_nibbles || spec.dims[0] % 2 != 0 ||
        spec.box[0] % 2 != 0 || spec.box[0] > 256)
      return bad_argument(
          "rows have %d nibbles and the box %d; packed nibbles need u8, even counts, and a box of "
          "at most 256",
          spec.dims[0], spec.box[0]);
    return validate(detail::in_whole_bytes(spec));
  }
  TILEPIPE_RETURN_IF_ERROR(validate_modes(spec));
  if (spec.spread_nibbles) TILEPIPE_RETURN_IF_ERROR(validate_spreading(spec));
  const i64 alignment = spec.interleave_bytes == 32 || spec.spread_nibbles ? 32 : 16;
  if (reinterpret_cast<u64>(spec.address) % static_cast<u64>(alignment) != 0) {
    return bad_argument("the address is %p; TMA needs a multiple of %d", spec.address, alignment);
  }
  i64 box_bytes = size_of(spec.dtype);
  for (size_t i = 0; i < static_cast<size_t>(spec.rank); ++i) {
    TILEPIPE_RETURN_IF_ERROR(validate_dimension(spec, i, alignment));
    box_bytes *= spec.box[i] / spec.element_strides[i];
  }
  const i64 row_bytes = spec.box[0] * size_of(spec.dtype);
  if (row_bytes % 16 != 0) {
    return bad_argument("the box's rows are %d bytes; TMA needs a multiple of 16", row_bytes);
  }
  if (spec.interleave_bytes == 0 && spec.swizzle_bytes > 16 && row_bytes > spec.swizzle_bytes) {
    return bad_argument("the box's rows are %d bytes; TMA needs them to fit the swizzle's %d",
                        row_bytes, spec.swizzle_bytes);
  }
  if (box_bytes > kMaxBoxBytes) {
    return bad_argument("the box is %d bytes; TMA needs at most %d", box_bytes, kMaxBoxBytes);
  }
  return absl::OkStatus();
}

i64 detail::span_bytes(const TensorMapSpec& spec) {
  i64 span =
      spec.dims[0] * size_of(spec.dtype) / (spec.spread_nibbles || spec.packed_nibbles ? 2 : 1);
  for (int i = 1; i < spec.rank; ++i)
    span += (spec.dims[i] - 1) * std::min(spec.stride_bytes[i - 1], kLargeTensorBytes);
  return std::min(span, kLargeTensorBytes);
}

}  // namespace tilepipe
