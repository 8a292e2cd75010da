// `tilepipe quantize` and `compress`: they write weights as `matmul` reads them.
#include <tilepipe/ops/quantize/checkpoint.h>
#include <tilepipe/ops/sparse/checkpoint.h>

#include "commands.h"
#include "conversion.h"
#include "inputs.h"

namespace tilepipe::cli {
namespace {

using Kind = Format::Kind;

absl::Status check_output(const std::string& path) {
  if (path.ends_with(".npy"))
    return bad_argument(
        "--out is '%s'; the values and what goes with them need a .safetensors file", path);
  return in_context("--out", check_writable(path));
}

absl::Status write(const std::string& path, const Operand& weight) {
  if (const auto* fp8 = weight.as<HostFp8>()) return write_fp8(path, *fp8);
  if (const auto* sparse = weight.as<HostSparse>()) return write_sparse(path, *sparse);
  const HostMicro& micro = *weight.as<HostMicro>();
  HostMicro copy{micro.format, {}, {}, micro.k};
  TILEPIPE_ASSIGN_OR_RETURN(copy.values, HostTensor::copy_of(micro.values.view()));
  TILEPIPE_ASSIGN_OR_RETURN(copy.scales, HostTensor::copy_of(micro.scales.view()));
  TILEPIPE_ASSIGN_OR_RETURN(copy.tensor_scale, HostTensor::copy_of(micro.tensor_scale.view()));
  return write_quantized(path, std::move(copy));
}

absl::Status convert_and_write(const WeightFlags& flags, const Operand& x, Format format,
                               const ConversionOptions& options) {
  return on_device(flags.device, [&](const Workbench& bench) -> absl::Status {
    const absl::StatusOr<Operand> result = convert(bench, x, format, options);
    TILEPIPE_RETURN_IF_ERROR(in_context("--in", result.status()));
    TILEPIPE_RETURN_IF_ERROR(write(flags.out, *result));
    absl::PrintF("in: %s\nout: %s\n", x.describe(), result->describe());
    return absl::OkStatus();
  });
}

absl::Status check_applies(const char* flag, bool given, bool applies, const char* formats,
                           Format format) {
  if (!given || applies) return absl::OkStatus();
  return bad_argument("%s is for %s, and --format is %s", flag, formats, name_of(format));
}

}  // namespace

absl::Status run_quantize(const QuantizeFlags& flags) {
  const Format format = format_named(flags.format).value_or(Format{});
  if (format.kind != Kind::kFp8Block && format.kind != Kind::kMicro) {
    return bad_argument("--format is '%s'; it must be fp8-block, mxfp8, mxfp4 or nvfp4%s",
                        flags.format,
                        format.kind == Kind::kSparse ? " (see `tilepipe compress`)" : "");
  }
  const bool fp8 = format.kind == Kind::kFp8Block;
  const bool nvfp4 = format == Format::microscaled(MicroFormat::kNvFp4);
  TILEPIPE_RETURN_IF_ERROR(
      check_applies("--block", flags.block.has_value(), fp8, "fp8-block", format));
  TILEPIPE_RETURN_IF_ERROR(check_applies("--scale-rule", flags.scale_rule.has_value(),
                                         !fp8 && !nvfp4, "mxfp8 and mxfp4", format));
  TILEPIPE_RETURN_IF_ERROR(
      check_applies("--tensor-scale", flags.tensor_scale.has_value(), nvfp4, "nvfp4", format));
  TILEPIPE_RETURN_IF_ERROR(check_output(flags.out));
  TILEPIPE_ASSIGN_OR_RETURN(Operand x, read_operand("--in", flags.in, flags.transpose, true));
  // What is stored in this format would be kept as it is, whatever scales are asked for.
  if (x.format() == format && (flags.scale_rule || flags.tensor_scale)) {
    TILEPIPE_ASSIGN_OR_RETURN(x, operand_of(x.values()));
  }
  return convert_and_write(flags, x, format,
                           {flags.block.value_or(Fp8Block::k128x128),
                            flags.scale_rule.value_or(ScaleRule::kFloor), flags.tensor_scale});
}

absl::Status run_compress(const CompressFlags& flags) {
  TILEPIPE_RETURN_IF_ERROR(check_output(flags.out));
  TILEPIPE_ASSIGN_OR_RETURN(const Operand x,
                            read_operand("--in", flags.in, flags.transpose, false));
  const Format stored = x.format();
  const bool scaled = stored.kind == Kind::kFp8Block || stored.kind == Kind::kMicro;
  if (!flags.dtype && (scaled || !get_group_config(stored.element).ok())) {
    return bad_argument(
        "--in is %s; a sparse matrix is f32, f16, bf16, e4m3, e5m2, i8 or u8, so round it with "
        "--dtype",
        x.describe());
  }
  return convert_and_write(flags, x, Format::sparse(flags.dtype.value_or(stored.element)),
                           {.prune = flags.prune});
}

}  // namespace tilepipe::cli
