#include <algorithm>
#include <cmath>

#include <tilepipe/ops/formats/fp8/reference.h>
#include <tilepipe/runtime/device/detail/float_environment.h>

namespace tilepipe {
namespace {

// Calls `visit(index of an element, index of its scale)`.
template <class F> void for_each_element(const HostFp8& tensor, F visit) {
  const TensorRef values = tensor.values.view();
  const TensorRef scales = tensor.scales.view();
  const i64 cols = values.cols();
  for (i64 row = 0; row * cols < tensor.values.size(); ++row) {
    const i64 within = row % values.rows() / (tensor.block == Fp8Block::k1x128 ? 1 : 128);
    const i64 first_scale = (row / values.rows() * scales.rows() + within) * scales.cols();
    for (i64 col = 0; col < cols; ++col) visit(row * cols + col, first_scale + col / 128);
  }
}

}  // namespace

absl::StatusOr<HostFp8> reference_quantize_fp8(const HostTensor& x, Fp8Block block,
                                               ScaleRule rule) {
  const detail::DefaultFloatEnvironment environment;
  if (x.shape().size() != 2 && x.shape().size() != 3)
    return bad_argument("x has the shape %s; it must have 2 dimensions, or 3",
                        to_string(x.shape()));
  HostFp8 out{{}, {}, block};
  TILEPIPE_ASSIGN_OR_RETURN(out.values, HostTensor::zeros(DType::kE4m3, x.shape()));
  TILEPIPE_ASSIGN_OR_RETURN(out.scales,
                            HostTensor::zeros(DType::kF32, scale_shape(x.shape(), block)));
  for_each_element(out, [&](i64 element, i64 scale) {
    if (std::isfinite(x.get(element)))
      out.scales.set(scale, std::max(out.scales.get(scale), std::abs(x.get(element))));
  });
  for (i64 i = 0; i < out.scales.size(); ++i) {
    const double scale = std::max(static_cast<float>(out.scales.get(i)), 1e-4F) / 448.0F;
    out.scales.set(i, rule == ScaleRule::kRoundUp ? std::exp2(std::ceil(std::log2(scale))) : scale);
  }
  for_each_element(out, [&](i64 element, i64 scale) {
    const auto value = static_cast<float>(x.get(element));
    out.values.set(element,
                   std::isfinite(value) ? value / static_cast<float>(out.scales.get(scale)) : NAN);
  });
  return out;
}

absl::StatusOr<HostTensor> dequantize(const HostFp8& tensor) {
  const detail::DefaultFloatEnvironment environment;
  TILEPIPE_RETURN_IF_ERROR(detail::check_fp8(
      "the values", "the scales", {tensor.values.view(), tensor.scales.view(), tensor.block}));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor out, HostTensor::zeros(DType::kF64, tensor.values.shape()));
  for_each_element(tensor, [&](i64 element, i64 scale) {
    out.set(element, tensor.values.get(element) * tensor.scales.get(scale));
  });
  return out;
}

}  // namespace tilepipe
