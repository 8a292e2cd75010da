#include <bit>
#include <utility>

#include <tilepipe/ops/formats/affine/quantize.h>
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/formats/detail/parts.h>

namespace tilepipe {
namespace {

absl::Status needs_error_word() {
  return bad_argument("errors is null; a 2:4 conversion needs a SparseErrorWord for its verdict");
}

void announce(const ConversionOptions& options, const char* step) {
  if (options.on_step) options.on_step(step);
}

absl::StatusOr<HostOperand> to_plain(const HostOperand& operand, DType type) {
  if (operand.format() == Format::plain(type)) return operand;
  if (const auto* plain = operand.as<HostTensor>()) return HostOperand::of(plain->converted(type));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor values, operand.dequantized());
  return HostOperand::of(values.converted(type));
}

absl::StatusOr<DeviceOperand> upload_as(const DeviceContext& device, const HostOperand& operand,
                                        DType type) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostOperand plain, to_plain(operand, type));
  return DeviceOperand::upload(device, plain);
}

// The same numbers, with each block's scale repeated for its rows.
absl::StatusOr<HostFp8> with_row_scales(const HostFp8& blocks) {
  HostFp8 rows{{}, {}, Fp8Block::k1x128};
  TILEPIPE_ASSIGN_OR_RETURN(rows.values, HostTensor::copy_of(blocks.values.view()));
  TILEPIPE_ASSIGN_OR_RETURN(
      rows.scales, HostTensor::zeros(DType::kF32, scale_shape(rows.values.shape(), rows.block)));
  const TensorRef from = blocks.scales.view();
  const i64 height = rows.values.view().rows();
  for (i64 i = 0; i < rows.scales.size(); ++i) {
    const i64 row = i / from.cols();
    const i64 band = row / height * from.rows() + row % height / 128;
    rows.scales.set(i, blocks.scales.get(band * from.cols() + i % from.cols()));
  }
  return rows;
}

absl::StatusOr<HostOperand> to_scaled(const HostOperand& operand, Format format,
                                      const DeviceContext& device,
                                      const ConversionOptions& options) {
  const Format stored = operand.format();
  if (stored.is_block_fp8() && format == Format::fp8(Fp8Block::k1x128) &&
      options.rule == ScaleRule::kFloor)
    return HostOperand::of(with_row_scales(*operand.as<HostFp8>()));
  const bool narrow = stored == Format::plain(DType::kBf16) || stored == Format::plain(DType::kF16);
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceOperand x,
                            upload_as(device, operand, narrow ? stored.element : DType::kF32));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceOperand result,
                            DeviceOperand::allocate(device, format, operand.shape()));
  if (options.tensor_scale) {
    const auto bytes = std::bit_cast<std::array<u8, sizeof(float)>>(*options.tensor_scale);
    const GemmOperand& out = result.view();
    const TensorRef& scales = out.affine ? out.affine->scales : *out.tensor_scale;
    for (i64 i = 0; i < scales.shape[0]; ++i)
      TILEPIPE_RETURN_IF_ERROR(device.write(scales.slice(0, i, i + 1).data, bytes));
  }
  announce(options, "quantising");
  TILEPIPE_RETURN_IF_ERROR(quantize(x.view().values, result, device.stream(),
                                    {options.rule, options.tensor_scale.has_value()}));
  return result.download();
}

absl::StatusOr<HostOperand> compressed(const HostOperand& operand, DType type,
                                       const DeviceContext& device,
                                       const ConversionOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceOperand uploaded, upload_as(device, operand, type));
  const TensorRef& dense = uploaded.view().values;
  if (options.prune) {
    announce(options, "pruning");
    TILEPIPE_RETURN_IF_ERROR(prune(dense, dense, device.stream()));
  }
  announce(options, "compressing");
  TILEPIPE_ASSIGN_OR_RETURN(const SparseTensor result, compress(dense, device.stream()));
  return HostOperand::of(result.download());
}

// Sparse tf32 is stored as f32, whose low bits the tensor cores would cut off rather than round.
absl::StatusOr<HostOperand> to_sparse(HostOperand operand, DType element,
                                      const DeviceContext& device,
                                      const ConversionOptions& options) {
  const DType stored = element == DType::kTf32 ? DType::kF32 : element;
  const auto* sparse = operand.as<HostSparse>();
  // f32 is 1:2 and the others are 2:4, so the metadata of one does not serve the other.
  if (sparse == nullptr || (sparse->values.dtype() == DType::kF32) != (stored == DType::kF32)) {
    TILEPIPE_ASSIGN_OR_RETURN(operand, compressed(operand, stored, device, options));
    sparse = operand.as<HostSparse>();
  }
  if (sparse->values.dtype() == element) return operand;
  HostSparse result;
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor rounded, sparse->values.converted(element));
  TILEPIPE_ASSIGN_OR_RETURN(result.values, rounded.converted(stored));
  TILEPIPE_ASSIGN_OR_RETURN(result.meta, HostTensor::copy_of(sparse->meta.view()));
  return HostOperand(std::move(result));
}

}  // namespace

absl::Status quantize(const TensorRef& x, const GemmOperand& out, const Stream& stream,
                      const MicroQuantizeOptions& options, const SparseErrorWord* errors) {
  if (out.packed) return bad_argument("out is prepared for a kernel, and cannot be written");
  if (out.micro_format) return quantize_microscaled(x, out.as_micro(), stream, options);
  if (out.affine) return quantize_affine(x, out.as_affine(), stream, options);
  TILEPIPE_RETURN_IF_ERROR(detail::check_quantize_options(out.format(), options));
  if (out.scales) return quantize_fp8(x, out.as_fp8(), stream, options.rule);
  if (!out.meta) return bad_argument("out is plain; it must have another format");
  return errors != nullptr ? compress(x, out.as_sparse(), *errors, stream) : needs_error_word();
}

absl::Status dequantize(const GemmOperand& x, const TensorRef& out, const Stream& stream,
                        const SparseErrorWord* errors) {
  if (x.meta)
    return errors != nullptr ? decompress(x.as_sparse(), out, *errors, stream) : needs_error_word();
  if (x.packed) return bad_argument("x is prepared for a kernel; dequantise its stored form");
  if (x.micro_format) return dequantize_microscaled(x.as_micro(), out, stream);
  if (!x.affine && !x.scales) return bad_argument("x is plain; it must have another format");
  TILEPIPE_RETURN_IF_ERROR(detail::check_parts("x", x));
  return dequantize_affine(x.as_affine(), out, stream);
}

absl::StatusOr<HostOperand> convert(const HostOperand& operand, Format format,
                                    const DeviceContext& device, const ConversionOptions& options) {
  if (options.tensor_scale && !format.has_one_scale())
    return bad_argument("tensor_scale is %g, but %s has none", *options.tensor_scale,
                        name_of(format));
  if (options.prune && !format.two_of_four)
    return bad_argument("prune is set, but %s is not sparse", name_of(format));
  if (format == operand.format()) return operand;
  if (format.is_plain()) return to_plain(operand, format.element);
  TILEPIPE_RETURN_IF_ERROR(detail::check_parts("the operand", operand.view()));
  return format.two_of_four ? to_sparse(operand, format.element, device, options)
                            : to_scaled(operand, format, device, options);
}

std::vector<KernelSpec> conversion_kernels(Format format, bool all_types) {
  if (format.two_of_four) return detail::sparse_conversion_kernels(size_of(format.element));
  if (const auto micro = format.micro_format())
    return detail::micro_quantize_kernels(*micro, all_types);
  if (format.is_plain()) return {};
  std::vector<KernelSpec> kernels = detail::affine_quantize_kernels(format, all_types);
  if (format.is_affine()) return kernels;
  const Module module = Module::built_in("quantize", detail::quantize_source());
  for (const DType input : {DType::kBf16, DType::kF16, DType::kF32}) {
    for (const Fp8Block block : {Fp8Block::k1x128, Fp8Block::k128x128})
      kernels.push_back({module, detail::quantize_kernel_type(input, block)});
    if (!all_types) break;
  }
  return kernels;
}

}  // namespace tilepipe
