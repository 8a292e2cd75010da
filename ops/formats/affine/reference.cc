#include <algorithm>
#include <cmath>

#include <tilepipe/ops/formats/affine/reference.h>
#include <tilepipe/runtime/device/detail/float_environment.h>

namespace tilepipe {
namespace {

// Calls `visit(row of all matrices, column, index of the scale)` for each element.
template <class F> void for_each_affine(const AffineRef& tensor, F visit) {
  const i64 rows = tensor.values.rows();
  const i64 cols = tensor.shape().back();
  const i64 matrices = tensor.values.rank() == 3 ? tensor.values.shape[0] : 1;
  const auto block_of = [](i64 index, int size) { return size == 0 ? 0 : index / size; };
  for (i64 row = 0; cols > 0 && row < matrices * rows; ++row) {
    const i64 band = row / rows * tensor.scales.rows() + block_of(row % rows, tensor.block.row);
    for (i64 col = 0; col < cols; ++col)
      visit(row, col, band * tensor.scales.cols() + block_of(col, tensor.block.col));
  }
}

// `product(value - zero, scale)` for each element.
template <class F> absl::StatusOr<HostTensor> widen_affine(const HostAffine& tensor, F product) {
  const detail::DefaultFloatEnvironment environment;
  const AffineRef view = tensor.view();
  TILEPIPE_RETURN_IF_ERROR(detail::check_affine("tensor", view));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor out, HostTensor::zeros(DType::kF64, view.shape()));
  const i64 cols = out.shape().back();
  const i64 stored = view.values.cols();
  for_each_affine(view, [&](i64 row, i64 col, i64 scale) {
    const double value =
        tensor.element == DType::kI4
            ? (tensor.values.bytes().data()[row * stored + col / 2] >> col % 2 * 4 & 15) - 8
            : tensor.values.get(row * stored + col);
    const double zero = tensor.zero_points ? tensor.zero_points->get(scale) : 0;
    out.set(row * cols + col, product(value - zero, tensor.scales.get(scale)));
  });
  return out;
}

}  // namespace

absl::StatusOr<HostAffine> reference_quantize_affine(const HostTensor& x, Format format,
                                                     ScaleRule rule) {
  const detail::DefaultFloatEnvironment environment;
  TILEPIPE_RETURN_IF_ERROR(detail::check_affine_format("the result", format));
  if ((x.shape().size() != 2 && x.shape().size() != 3) || format.zero_points ||
      format.element == DType::kE5m2) {
    return bad_argument("x has the shape %s and the format is %s; no quantiser takes those",
                        to_string(x.shape()), name_of(format));
  }
  const AffineRef parts = detail::affine_parts(format, x.shape());
  HostAffine out{parts.element, parts.block, {}, {}, {}, parts.k};
  TILEPIPE_ASSIGN_OR_RETURN(out.values, HostTensor::zeros(parts.values.dtype, parts.values.shape));
  TILEPIPE_ASSIGN_OR_RETURN(out.scales, HostTensor::zeros(*format.scale, parts.scales.shape));
  const auto at = [&](i64 row, i64 col) {
    const auto value = static_cast<float>(x.get(row * parts.k + col));
    return std::isfinite(value) ? value : NAN;
  };

  const bool fp8 = is_float(format.element);
  std::vector<float> largest(static_cast<size_t>(out.scales.size()));
  for_each_affine(parts, [&](i64 row, i64 col, i64 scale) {
    float& most = largest[static_cast<size_t>(scale)];
    if (const float size = std::abs(at(row, col)); size > most || (!fp8 && std::isnan(size)))
      most = size;
  });
  const float limit = fp8 ? 448 : format.packing() == 2 ? 7 : 127;
  for (size_t i = 0; i < largest.size(); ++i) {
    const float scale =
        std::max(largest[i] / limit, format.scale == DType::kF16 ? 0x1p-14F : 0x1p-126F);
    const double rounded =
        rule == ScaleRule::kRoundUp ? std::exp2(std::ceil(std::log2(double{scale}))) : scale;
    out.scales.set(static_cast<i64>(i), rounded);
  }

  // After an odd K, the spare nibble holds the value 0.
  if (format.packing() == 2) std::ranges::fill(out.values.bytes(), 0x88);
  for_each_affine(parts, [&](i64 row, i64 col, i64 scale) {
    const float value = at(row, col) / static_cast<float>(out.scales.get(scale));
    if (format.packing() == 1) return out.values.set(row * parts.k + col, value);
    const int code =
        std::isnan(value) ? 0 : static_cast<int>(std::clamp(std::rint(value), -8.F, 7.F));
    out.values.bytes().data()[row * parts.values.cols() + col / 2] ^=
        static_cast<u8>((code & 15) << col % 2 * 4);
  });
  return out;
}

absl::StatusOr<HostTensor> dequantize(const HostAffine& tensor) {
  return widen_affine(tensor, std::multiplies());
}

absl::StatusOr<HostTensor> reference_unpack(const AffineRef& host, DType tokens) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostAffine tensor, HostAffine::copy_of(host));
  if (host.format().has_outer_scales()) return dequantize(tensor);
  // f16 keeps a small scale's bits by holding it 2^9 times as large.
  return widen_affine(tensor, [tokens](double value, double scale) -> double {
    if (tokens == DType::kBf16) return bf16::from(value * bf16::from(scale).to_float()).to_float();
    return f16::from(value * f16::from(scale * 0x1p9).to_float() * 0x1p-9).to_float();
  });
}

}  // namespace tilepipe
