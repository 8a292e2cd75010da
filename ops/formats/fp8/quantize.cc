#include <algorithm>
#include <limits>

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/formats/detail/parts.h>
#include <tilepipe/ops/formats/fp8/device/kernel.h>
#include <tilepipe/ops/formats/fp8/quantize.h>
#include <tilepipe/runtime/module/module.h>

namespace tilepipe {
namespace {

using detail::allocate_padded;
using detail::cropped;
using detail::download_part;
using detail::upload_padded;

int block_rows(Fp8Block block) { return block == Fp8Block::k1x128 ? 1 : kScaleBlock; }

// How the scales are stored: for 1 x 128, transposed.
TensorRef as_stored(const TensorRef& scales, Fp8Block block) {
  return block == Fp8Block::k1x128 ? scales.transposed() : scales;
}

}  // namespace

std::string name_of(Fp8Block block) { return block == Fp8Block::k1x128 ? "1x128" : "128x128"; }

Extents scale_shape(i64 rows, i64 cols, Fp8Block block) {
  return {ceil_div<i64>(rows, block_rows(block)), ceil_div<i64>(cols, kScaleBlock)};
}

Extents scale_shape(Extents values, Fp8Block block) {
  if (values.size() >= 2) {
    std::ranges::copy(scale_shape(values.end()[-2], values.back(), block), values.end() - 2);
  }
  return values;
}

Fp8Tensor::Fp8Tensor(DeviceTensor values, DeviceTensor scales, const Extents& shape, Fp8Block block)
    : values_(std::move(values)), scales_(std::move(scales)) {
  view_ = {cropped(values_.view(), shape),
           cropped(as_stored(scales_.view(), block), scale_shape(shape, block)), block};
}

absl::StatusOr<Fp8Tensor> Fp8Tensor::allocate(const DeviceContext& device, i64 rows, i64 cols,
                                              Fp8Block block) {
  return allocate(device, Extents{rows, cols}, block);
}

absl::StatusOr<Fp8Tensor> Fp8Tensor::allocate(const DeviceContext& device, const Extents& shape,
                                              Fp8Block block) {
  if (shape.size() != 2 && shape.size() != 3)
    return bad_argument("the shape is %s; it must have 2 dimensions, or 3", to_string(shape));
  TILEPIPE_RETURN_IF_ERROR(byte_size(DType::kE4m3, shape).status());
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor values,
                            allocate_padded(device, {nullptr, DType::kE4m3, shape}));
  TILEPIPE_ASSIGN_OR_RETURN(
      DeviceTensor scales,
      allocate_padded(device, as_stored({nullptr, DType::kF32, scale_shape(shape, block)}, block)));
  return Fp8Tensor(std::move(values), std::move(scales), shape, block);
}

absl::StatusOr<Fp8Tensor> Fp8Tensor::upload(const DeviceContext& device, const HostFp8& tensor) {
  const Fp8Ref host{tensor.values.view(), tensor.scales.view(), tensor.block};
  TILEPIPE_RETURN_IF_ERROR(detail::check_fp8("the values", "the scales", host));
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor values, upload_padded(device, host.values));
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor scales,
                            upload_padded(device, as_stored(host.scales, host.block)));
  return Fp8Tensor(std::move(values), std::move(scales), host.values.shape, host.block);
}

absl::StatusOr<HostFp8> Fp8Tensor::download() const {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor values, download_part(values_, view_.values));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor scales, download_part(scales_, view_.scales));
  return HostFp8{std::move(values), std::move(scales), view_.block};
}

absl::Status detail::check_fp8(const char* values_name, const char* scales_name,
                               const Fp8Ref& tensor) {
  TILEPIPE_RETURN_IF_ERROR(
      check_matrices({values_name, tensor.values}, {DType::kE4m3, DType::kE5m2}));
  TILEPIPE_RETURN_IF_ERROR(check_matrices({scales_name, tensor.scales}, {DType::kF32}));
  return check_shape(
      {scales_name, tensor.scales}, scale_shape(tensor.values.shape, tensor.block),
      tensor.block == Fp8Block::k1x128 ? "for blocks of 1x128" : "for blocks of 128x128");
}

const char* detail::quantize_source() {
  return "#include <tilepipe/ops/formats/fp8/device/kernel.h>\nusing namespace tilepipe;";
}

std::string detail::quantize_kernel_type(DType input, Fp8Block block, ScaleRule rule) {
  return absl::StrFormat("QuantizeFp8<QuantizeConfig{.input = %s, .block_rows = %d%s}>",
                         spelling_of(input), block_rows(block),
                         rule == ScaleRule::kRoundUp ? ", .powers_of_two = true" : "");
}

absl::Status quantize_fp8(const TensorRef& x, const Fp8Ref& out, const Stream& stream,
                          ScaleRule rule) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_quantize_options(Format::fp8(out.block), {rule}));
  const detail::Argument values{"out.values", out.values};
  const detail::Argument scales{"out.scales", out.scales};
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_matrices({"x", x}, {DType::kBf16, DType::kF16, DType::kF32}));
  TILEPIPE_RETURN_IF_ERROR(detail::check_fp8(values.name, scales.name, out));
  TILEPIPE_RETURN_IF_ERROR(detail::check_type(values, {DType::kE4m3}));
  TILEPIPE_RETURN_IF_ERROR(detail::check_shape(values, x.shape, "to match x"));
  TILEPIPE_RETURN_IF_ERROR(detail::check_output(values, {{"x", x}, scales}));
  TILEPIPE_RETURN_IF_ERROR(detail::check_output(scales, {{"x", x}}));
  const QuantizeConfig config{x.dtype, block_rows(out.block)};
  const i64 patches = ceil_div<i64>(x.rows(), config.patch_rows()) * out.scales.cols();
  const i64 matrices = x.rank() == 3 ? x.shape[0] : 1;
  if (patches == 0 || matrices == 0) return absl::OkStatus();
  if (patches > std::numeric_limits<int>::max() / matrices)
    return bad_argument("x has the shape %s; the limit is 2^31 patches of 64 x 128",
                        to_string(x.shape));

  const DeviceContext& device = stream.device();
  detail::QuantizeParams<> params{};
  params.patches = static_cast<int>(patches);
  TILEPIPE_RETURN_IF_ERROR(bind(device, "x", x, {x.dtype}, params.x));
  TILEPIPE_RETURN_IF_ERROR(bind(device, values.name, out.values, {DType::kE4m3}, params.values));
  TILEPIPE_RETURN_IF_ERROR(bind(device, scales.name, out.scales, {DType::kF32}, params.scales));
  static const Module kModule = Module::built_in("quantize", detail::quantize_source());
  TILEPIPE_ASSIGN_OR_RETURN(
      const Kernel kernel,
      kModule.kernel(device, detail::quantize_kernel_type(x.dtype, out.block, rule)));
  return kernel.launch(stream, patches * matrices, params);
}

}  // namespace tilepipe
