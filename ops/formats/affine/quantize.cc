#include <limits>

#include <tilepipe/ops/formats/affine/device/detail/quantize_kernel.h>
#include <tilepipe/ops/formats/affine/quantize.h>
#include <tilepipe/ops/formats/detail/parts.h>

namespace tilepipe {
namespace {

constexpr std::initializer_list<DType> kAffineFloats{DType::kBf16, DType::kF16, DType::kF32};

KernelSpec affine_kernel(const char* name, Format format, DType floats, const std::string& more) {
  static const Module kModule =
      Module::built_in("affine_quantize",
                       "#include <tilepipe/ops/formats/affine/device/detail/quantize_kernel.h>\n"
                       "using namespace tilepipe;\nusing namespace tilepipe::detail;");
  return {kModule,
          absl::StrFormat("%s<%s, %s, %s%s>", name, detail::spelling_of(format.element),
                          detail::spelling_of(*format.scale), detail::spelling_of(floats), more)};
}

int team_lanes(Format format) {
  return format.scale_block.col == 0 ? detail::kAffineThreads : detail::kGroupLanes;
}
KernelSpec affine_quantizer(Format format, DType input) {
  return affine_kernel("QuantizeAffine", format, input, absl::StrCat(", ", team_lanes(format)));
}
KernelSpec affine_dequantizer(Format format, DType output) {
  return affine_kernel("DequantizeAffine", format, output, "");
}

absl::Status check_quantizable(Format format) {
  const auto [rows, cols] = format.scale_block;
  const bool whole = format.scale_block == Format::kWholeMatrix && format.scale == DType::kF32;
  if (format.element != DType::kE5m2 && !format.zero_points &&
      (whole || (rows == 1 && cols % detail::kAffineWidth == 0)))
    return absl::OkStatus();
  return absl::UnimplementedError(absl::StrFormat(
      "out is %s; the quantiser writes e4m3, int8 or int4 with no zero points, and a scale for "
      "each row, for each multiple of 8 columns, or in f32 for the matrix",
      name_of(format)));
}

absl::Status check_floats_for(const char* name, const TensorRef& floats, const char* other_name,
                              const AffineRef& other) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_matrices({name, floats}, kAffineFloats));
  TILEPIPE_RETURN_IF_ERROR(detail::check_affine(other_name, other));
  return detail::check_shape({name, floats}, other.shape(), "to match the quantised tensor");
}

absl::Status bind_bytes(const DeviceContext& device, TensorRef values, MatrixHandle& matrix) {
  values.dtype = DType::kU8;
  return bind(device, "the values", values, {DType::kU8}, matrix);
}

// Runs `across` blocks for each row of each matrix.
template <class Params>
absl::Status launch_on_rows(const Stream& stream, const KernelSpec& spec, const TensorRef& floats,
                            i64 across, const Params& params) {
  const i64 rows = floats.rows() * (floats.rank() == 3 ? floats.shape[0] : 1);
  if (rows == 0 || across == 0) return absl::OkStatus();
  if (rows > std::numeric_limits<int>::max() / across) {
    return bad_argument("the shape %s takes %d blocks for each row; the limit is 2^31 in all",
                        to_string(floats.shape), across);
  }
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, spec.module.kernel(stream.device(), spec.type));
  return kernel.launch(stream, rows * across, params);
}

}  // namespace

absl::Status quantize_affine(const TensorRef& x, const AffineRef& out, const Stream& stream,
                             const MicroQuantizeOptions& options) {
  TILEPIPE_RETURN_IF_ERROR(check_floats_for("x", x, "out", out));
  const Format format = out.format();
  TILEPIPE_RETURN_IF_ERROR(check_quantizable(format));
  TILEPIPE_RETURN_IF_ERROR(detail::check_quantize_options(format, options));
  const detail::Argument scales{"out.scales", out.scales};
  TILEPIPE_RETURN_IF_ERROR(detail::check_output({"out.values", out.values}, {{"x", x}, scales}));
  if (!options.given_tensor_scale)
    TILEPIPE_RETURN_IF_ERROR(detail::check_output(scales, {{"x", x}}));

  const DeviceContext& device = stream.device();
  detail::AffineQuantizeParams<> params{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "x", x, {x.dtype}, params.x));
  TILEPIPE_RETURN_IF_ERROR(bind_bytes(device, out.values, params.values));
  TILEPIPE_RETURN_IF_ERROR(bind(device, scales.name, out.scales, {*format.scale}, params.scales));
  params.group = out.block.col == 0 ? params.x.cols : out.block.col;
  params.powers_of_two = options.rule == ScaleRule::kRoundUp;
  const auto run = [&](detail::AffinePass pass) {
    params.pass = pass;
    const int teams = detail::kAffineThreads / team_lanes(format);
    return launch_on_rows(stream, affine_quantizer(format, x.dtype), x,
                          ceil_div<i64>(out.scales.cols(), teams), params);
  };
  if (out.block != Format::kWholeMatrix) return run(detail::AffinePass::kWhole);
  if (!options.given_tensor_scale) {
    TILEPIPE_RETURN_IF_ERROR(detail::clear_scales(out.scales, stream));
    TILEPIPE_RETURN_IF_ERROR(run(detail::AffinePass::kFind));
  }
  return run(detail::AffinePass::kApply);
}

absl::Status dequantize_affine(const AffineRef& tensor, const TensorRef& out,
                               const Stream& stream) {
  TILEPIPE_RETURN_IF_ERROR(check_floats_for("out", out, "x", tensor));
  TILEPIPE_RETURN_IF_ERROR(detail::check_apart({"out", out}, "x", tensor));
  const DeviceContext& device = stream.device();
  detail::AffineDequantizeParams<> params{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "out", out, {out.dtype}, params.out));
  TILEPIPE_RETURN_IF_ERROR(bind_bytes(device, tensor.values, params.values));
  TILEPIPE_RETURN_IF_ERROR(
      bind(device, "x.scales", tensor.scales, {tensor.scales.dtype}, params.scales));
  if (tensor.zero_points)
    TILEPIPE_RETURN_IF_ERROR(
        bind(device, "x.zero_points", *tensor.zero_points, params.zero_points));
  params.block = {tensor.block.row == 0 ? params.out.rows : tensor.block.row,
                  tensor.block.col == 0 ? params.out.cols : tensor.block.col};
  return launch_on_rows(stream, affine_dequantizer(tensor.format(), out.dtype), out,
                        ceil_div(params.out.cols, detail::kAffineThreads * detail::kAffineWidth),
                        params);
}

std::vector<KernelSpec> detail::affine_quantize_kernels(Format format, bool all_types) {
  std::vector<KernelSpec> kernels;
  for (const DType floats : kAffineFloats) {
    if (!format.is_block_fp8() && check_quantizable(format).ok())
      kernels.push_back(affine_quantizer(format, floats));
    if (!all_types) break;
    kernels.push_back(affine_dequantizer(format, floats));
  }
  return kernels;
}

}  // namespace tilepipe
