#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include <tilepipe/ops/formats/microscaled/reference.h>
#include <tilepipe/runtime/device/detail/float_environment.h>

namespace tilepipe {
namespace {

// The byte that is stored, and what the block's elements are divided by.
struct BlockScale {
  u8 code;
  float divisor;
};

BlockScale mx_scale(float largest, MicroFormat format, ScaleRule rule) {
  if (!std::isfinite(largest)) return {ue8m0::kNan, NAN};
  const float limit = elements_per_byte(format) == 1 ? 448 : 6;
  int exponent = -127;
  if (const float ratio = largest / limit; rule == ScaleRule::kRoundUp && ratio > 0) {
    exponent = std::ilogb(ratio);
    if (std::ldexp(1.0F, exponent) < ratio) ++exponent;
  } else if (rule == ScaleRule::kFloor && largest > 0) {
    exponent = std::ilogb(largest) - std::ilogb(limit);
  }
  const ue8m0 scale = ue8m0::from_exponent(exponent);
  return {scale.bits, scale.to_float()};
}

BlockScale nv_scale(float largest, float tensor_scale, ScaleRule rule) {
  if (!std::isfinite(largest) || !std::isnormal(tensor_scale) || tensor_scale < 0) {
    return {ue4m3::from(NAN).bits, NAN};
  }
  const float ratio = largest == 0 ? 1 : std::max(largest / (6 * tensor_scale), 0x1p-9F);
  ue4m3 scale = ue4m3::from(ratio);
  if (rule == ScaleRule::kRoundUp && scale.to_float() < std::min(ratio, 448.0F)) ++scale.bits;
  return {scale.bits, scale.to_float() * tensor_scale};
}

float tensor_scale_of(const HostTensor& x) {
  float largest = 0;
  for (i64 i = 0; i < x.size(); ++i) {
    if (std::isfinite(x.get(i)))
      largest = std::max(largest, std::abs(static_cast<float>(x.get(i))));
  }
  return std::max(largest / (6 * 448), FLT_MIN);
}

template <class T> std::array<double, 256> values_of_codes() {
  std::array<double, 256> values{};
  for (size_t code = 0; code < values.size(); ++code) {
    values[code] = T{static_cast<u8>(code)}.to_float();
  }
  return values;
}

}  // namespace

absl::StatusOr<HostMicro> reference_quantize_microscaled(const HostTensor& x, MicroFormat format,
                                                         ScaleRule rule,
                                                         std::optional<float> tensor_scale) {
  const detail::DefaultFloatEnvironment environment;
  TILEPIPE_RETURN_IF_ERROR(detail::check_micro_shape("x", format, x.shape()));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor floats, x.converted(DType::kF32));
  const i64 k = x.shape().back();
  HostMicro out{format, {}, {}, k};
  TILEPIPE_ASSIGN_OR_RETURN(out.values, HostTensor::zeros(detail::stored_type_of(format),
                                                          value_shape(format, x.shape())));
  TILEPIPE_ASSIGN_OR_RETURN(
      out.scales, HostTensor::zeros(scale_type_of(format),
                                    scale_shape(format, x.shape(), ScaleLayout::kRowMajor)));
  float whole = 1;
  if (has_tensor_scale(format)) {
    whole = tensor_scale ? *tensor_scale : tensor_scale_of(floats);
    TILEPIPE_ASSIGN_OR_RETURN(out.tensor_scale,
                              HostTensor::of(DType::kF32, {1}, std::array<double, 1>{whole}));
  }

  const i64 blocks = out.scales.shape().back();
  for (i64 index = 0; index < out.scales.size(); ++index) {
    const i64 row = index / blocks;
    const i64 begin = index % blocks * block_of(format);
    const i64 end = std::min(begin + block_of(format), k);
    const auto at = [&](i64 col) { return static_cast<float>(floats.get(row * k + col)); };
    float largest = 0;
    for (i64 col = begin; col < end; ++col) {
      largest = std::max(largest, std::isnan(at(col)) ? INFINITY : std::abs(at(col)));
    }
    const BlockScale scale =
        has_tensor_scale(format) ? nv_scale(largest, whole, rule) : mx_scale(largest, format, rule);
    out.scales.bytes().data()[index] = scale.code;
    u8* const bytes = out.values.bytes().data() + row * out.values.shape().back();
    for (i64 col = begin; col < end; ++col) {
      const float scaled = at(col) / scale.divisor;
      if (elements_per_byte(format) == 1) {
        bytes[col] = e4m3::from(scaled).bits;
      } else {
        bytes[col / 2] |= static_cast<u8>(e2m1::from(scaled).bits << (col % 2 * 4));
      }
    }
  }
  return out;
}

absl::StatusOr<HostTensor> dequantize(const HostMicro& tensor) {
  const detail::DefaultFloatEnvironment environment;
  TILEPIPE_RETURN_IF_ERROR(detail::check_micro("tensor", tensor.view()));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor out, HostTensor::zeros(DType::kF64, tensor.shape()));
  const bool fp8 = elements_per_byte(tensor.format) == 1;
  const bool two_level = has_tensor_scale(tensor.format);
  const auto elements = fp8 ? values_of_codes<e4m3>() : values_of_codes<e2m1>();
  const auto scales = two_level ? values_of_codes<ue4m3>() : values_of_codes<ue8m0>();
  const i64 k = tensor.k;
  const i64 matrix_rows = tensor.values.view().rows();
  for (i64 row = 0; row * k < out.size(); ++row) {
    const HostTensor& wholes = tensor.tensor_scale;
    const double whole = two_level ? wholes.get(row / matrix_rows % wholes.size()) : 1;
    const u8* const bytes = tensor.values.bytes().data() + row * tensor.values.shape().back();
    const u8* const codes = tensor.scales.bytes().data() + row * tensor.scales.shape().back();
    for (i64 col = 0; col < k; ++col) {
      const u8 code = fp8 ? bytes[col] : e2m1x2{bytes[col / 2]}[static_cast<int>(col % 2)].bits;
      out.set(row * k + col, elements[code] * scales[codes[col / block_of(tensor.format)]] * whole);
    }
  }
  return out;
}

}  // namespace tilepipe
