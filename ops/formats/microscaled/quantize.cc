#include <limits>

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/formats/detail/parts.h>
#include <tilepipe/ops/formats/microscaled/detail/binding.h>
#include <tilepipe/ops/formats/microscaled/device/detail/quantize_kernel.h>
#include <tilepipe/ops/formats/microscaled/quantize.h>

namespace tilepipe {
namespace {

using detail::PatchShape;

const Module& quantize_module() {
  static const Module kModule = Module::built_in(
      "microscaled_quantize",
      "#include <tilepipe/ops/formats/microscaled/device/detail/quantize_kernel.h>\n"
      "using namespace tilepipe;\nusing namespace tilepipe::detail;");
  return kModule;
}

std::string type_of(const char* kernel, MicroFormat format, DType floats) {
  return absl::StrFormat("%s<%s, %s>", kernel, detail::spelling_of(format),
                         detail::spelling_of(floats));
}

std::string finder_type(DType input) {
  return absl::StrFormat("FindTensorScale<%s>", detail::spelling_of(input));
}

absl::Status check_floats(const char* name, const TensorRef& floats, const char* other_name,
                          const MicroRef& other) {
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_matrices({name, floats}, {DType::kBf16, DType::kF16, DType::kF32}));
  TILEPIPE_RETURN_IF_ERROR(detail::check_micro(other_name, other));
  if (floats.shape == other.shape()) return absl::OkStatus();
  return bad_argument("%s has the shape %s and %s has %s; they must be the same", name,
                      to_string(floats.shape), other_name, to_string(other.shape()));
}

// The rows and the blocks that scales in this layout have room for.
std::pair<i64, i64> room_of(const MicroRef& tensor, ScaleLayout layout) {
  const i64 blocks = ceil_div<i64>(tensor.k, block_of(tensor.format));
  if (layout == ScaleLayout::kRowMajor) return {tensor.rows(), blocks};
  return {round_up<i64>(tensor.rows(), kScaleAtomRows), round_up<i64>(blocks, kScaleAtomCols)};
}

// Runs a block of threads for each patch of `batches` matrices of `rows` x `cols`.
template <class Params>
absl::Status launch(const Stream& stream, const std::string& type, PatchShape patch, i64 batches,
                    i64 rows, i64 cols, Params params) {
  const i64 down = ceil_div<i64>(rows, patch.rows());
  const i64 across = ceil_div<i64>(cols, patch.cols());
  if (batches == 0 || down * across == 0) return absl::OkStatus();
  if (down * across > std::numeric_limits<int>::max() / batches) {
    return bad_argument("the tensor has %d x %d x %d patches of %d x %d; the limit is 2^31 in all",
                        batches, down, across, patch.rows(), patch.cols());
  }
  params.grid.down = static_cast<u32>(down);
  params.grid.across = static_cast<u32>(across);
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, quantize_module().kernel(stream.device(), type));
  return kernel.launch(stream, batches * down * across, params);
}

// Whether each `width` elements of a row, as floats and as codes, can move in whole accesses.
bool has_vectors(const MatrixHandle& floats, DType type, const MatrixHandle& codes,
                 MicroFormat format, int width) {
  const auto aligned = [](const MatrixHandle& matrix, int element_bytes, int bytes) {
    const i64 starts = static_cast<i64>(matrix.address) | matrix.row_stride * element_bytes |
                       matrix.batch_stride * element_bytes;
    return matrix.col_stride == 1 && starts % bytes == 0;
  };
  return floats.cols % width == 0 && aligned(floats, size_of(type), 16) &&
         aligned(codes, 1, width / elements_per_byte(format));
}

}  // namespace

absl::Status quantize_microscaled(const TensorRef& x, const MicroRef& out, const Stream& stream,
                                  const MicroQuantizeOptions& options) {
  TILEPIPE_RETURN_IF_ERROR(check_floats("x", x, "out", out));
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_quantize_options(Format::microscaled(out.format), options));
  const detail::Argument values{"out.values", out.values};
  const detail::Argument scales{"out.scales", out.scales};
  TILEPIPE_RETURN_IF_ERROR(detail::check_output(values, {{"x", x}, scales}));
  TILEPIPE_RETURN_IF_ERROR(detail::check_output(scales, {{"x", x}}));
  const bool two_levels = has_tensor_scale(out.format);
  const bool computed = two_levels && !options.given_tensor_scale;
  if (const detail::Argument whole{"out.tensor_scale", out.tensor_scale}; computed) {
    TILEPIPE_RETURN_IF_ERROR(detail::check_output(whole, {{"x", x}, values, scales}));
  } else if (two_levels) {
    TILEPIPE_RETURN_IF_ERROR(detail::check_output(values, {whole}));
    TILEPIPE_RETURN_IF_ERROR(detail::check_output(scales, {whole}));
  }

  detail::MicroQuantizeParams<> params{};
  params.rule = options.rule;
  TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "x", x, {x.dtype}, params.x));
  TILEPIPE_RETURN_IF_ERROR(detail::bind_micro(stream.device(), out, params.out));
  const PatchShape patch = detail::quantize_patch(x.dtype);
  params.grid.vectors = has_vectors(params.x, x.dtype, params.out.values, out.format, patch.width);
  if (computed) {
    TILEPIPE_RETURN_IF_ERROR(detail::clear_scales(out.tensor_scale, stream));
    // An empty matrix gets the scale of one that holds zeros.
    TILEPIPE_RETURN_IF_ERROR(launch(stream, finder_type(x.dtype), patch, out.batches(),
                                    std::max<i64>(out.rows(), 1), std::max<i64>(out.k, 1), params));
  }
  const auto [rows, blocks] = room_of(out, out.scale_layout);
  return launch(stream, type_of("QuantizeMicro", out.format, x.dtype), patch, out.batches(), rows,
                blocks * block_of(out.format), params);
}

absl::Status dequantize_microscaled(const MicroRef& tensor, const TensorRef& out,
                                    const Stream& stream) {
  TILEPIPE_RETURN_IF_ERROR(check_floats("out", out, "tensor", tensor));
  TILEPIPE_RETURN_IF_ERROR(detail::check_output_beside({"out", out}, "tensor", tensor));
  detail::MicroDequantizeParams<> params{};
  TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "out", out, {out.dtype}, params.out));
  TILEPIPE_RETURN_IF_ERROR(detail::bind_micro(stream.device(), tensor, params.in));
  const PatchShape patch = detail::dequantize_patch(out.dtype);
  params.grid.vectors =
      has_vectors(params.out, out.dtype, params.in.values, tensor.format, patch.width);
  return launch(stream, type_of("DequantizeMicro", tensor.format, out.dtype), patch,
                tensor.batches(), tensor.rows(), tensor.k, params);
}

absl::Status convert_scales(const MicroRef& tensor, const TensorRef& scales, ScaleLayout layout,
                            const Stream& stream) {
  MicroRef out = tensor;
  out.scales = scales;
  out.scale_layout = layout;
  TILEPIPE_RETURN_IF_ERROR(detail::check_micro("tensor", tensor));
  TILEPIPE_RETURN_IF_ERROR(detail::check_micro("the result", out));
  TILEPIPE_RETURN_IF_ERROR(detail::check_output_beside({"scales", scales}, "tensor", tensor));
  detail::CopyScales::Params params{};
  TILEPIPE_RETURN_IF_ERROR(detail::bind_scales(stream.device(), tensor, params.from));
  TILEPIPE_RETURN_IF_ERROR(detail::bind_scales(stream.device(), out, params.to));
  const auto [real_rows, real_blocks] = room_of(tensor, ScaleLayout::kRowMajor);
  params.end = {static_cast<int>(real_rows), static_cast<int>(real_blocks)};
  const auto [rows, blocks] = room_of(tensor, layout);
  return launch(stream, "CopyScales", detail::scale_patch(), tensor.batches(), rows, blocks,
                params);
}

std::vector<KernelSpec> detail::micro_quantize_kernels(MicroFormat format, bool all_types) {
  std::vector<KernelSpec> kernels{{quantize_module(), "CopyScales"}};
  for (const DType floats : {DType::kBf16, DType::kF16, DType::kF32}) {
    if (has_tensor_scale(format)) kernels.push_back({quantize_module(), finder_type(floats)});
    kernels.push_back({quantize_module(), type_of("QuantizeMicro", format, floats)});
    if (!all_types) break;
    kernels.push_back({quantize_module(), type_of("DequantizeMicro", format, floats)});
  }
  return kernels;
}

}  // namespace tilepipe
