// `tilepipe quantize` and `compress`: they write weights as `matmul` reads them.

#include <absl/strings/str_replace.h>

#include "commands.h"
#include "inputs.h"
#include "models.h"
#include "outputs.h"
#include "product.h"

namespace tilepipe::cli {
namespace {

absl::Status check_output(const WeightFlags& flags) {
  if (flags.out.ends_with(".npy"))
    return bad_argument(
        "--out is '%s'; the values and what goes with them need a .safetensors file", flags.out);
  return prepare_outputs(&flags.device, {tensor_input("--in", flags.in, flags.raw)},
                         {{"--out", flags.out, ".safetensors", true}});
}

absl::Status convert_and_write(const WeightFlags& flags, const HostOperand& x, Format format,
                               const ConversionOptions& options) {
  return on_device(flags.device, [&](const Workbench& bench) -> absl::Status {
    const absl::StatusOr<HostOperand> result = convert(bench, x, format, options);
    TILEPIPE_RETURN_IF_ERROR(in_context("--in", result.status()));
    TILEPIPE_RETURN_IF_ERROR(write_operand(flags.out, *result));
    absl::PrintF("in: %s\nout: %s\n", to_string(x), to_string(*result));
    return absl::OkStatus();
  });
}

absl::Status check_applies(const char* flag, bool given, bool applies, const char* formats,
                           Format format) {
  if (!given || applies) return absl::OkStatus();
  return bad_argument("%s is for %s, and --format is %s", flag, formats, name_of(format));
}

}  // namespace

std::string scaled_format_names() {
  return absl::StrReplaceAll(format_names(), {{"bf16, f16, tf32, ", ""}, {"sparse, ", ""}});
}

absl::Status run_quantize(const QuantizeFlags& flags) {
  Format format = format_named(flags.format).value_or(Format{});
  if (!format.scale) {
    return bad_argument("--format is '%s'; it must be %s%s", flags.format, scaled_format_names(),
                        format.two_of_four ? " (see `tilepipe compress`)" : "");
  }
  const bool fp8 = format.is_block_fp8();
  if (fp8 && flags.block) format = Format::fp8(*flags.block);
  TILEPIPE_RETURN_IF_ERROR(
      check_applies("--block", flags.block.has_value(), fp8, "fp8-block", format));
  TILEPIPE_RETURN_IF_ERROR(check_applies("--scale-rule floor",
                                         flags.scale_rule == ScaleRule::kFloor,
                                         format.scale == DType::kUe8m0, "mxfp8 and mxfp4", format));
  TILEPIPE_RETURN_IF_ERROR(check_applies("--tensor-scale", flags.tensor_scale.has_value(),
                                         format.has_one_scale(),
                                         "nvfp4, fp8-tensor and int8-tensor", format));
  if (Source::of(flags.in).is_model()) return quantize_model(flags, format);
  if (!flags.ignore.empty())
    return bad_argument("--ignore is for a model's folder, and --in is '%s'", flags.in);
  TILEPIPE_RETURN_IF_ERROR(check_output(flags));
  TILEPIPE_ASSIGN_OR_RETURN(HostOperand x,
                            read_operand("--in", flags.in, {flags.raw, flags.transpose, true}));
  // What is stored in this format would be kept as it is, whatever scales are asked for.
  if (x.format() == format && (flags.scale_rule || flags.tensor_scale)) {
    TILEPIPE_ASSIGN_OR_RETURN(x, HostOperand::of(x.dequantized()));
  }
  return convert_and_write(flags, x, format,
                           {flags.scale_rule.value_or(ScaleRule::kFloor), flags.tensor_scale});
}

absl::Status run_compress(const CompressFlags& flags) {
  TILEPIPE_RETURN_IF_ERROR(check_output(flags));
  TILEPIPE_ASSIGN_OR_RETURN(const HostOperand x,
                            read_operand("--in", flags.in, {flags.raw, flags.transpose}));
  const Format stored = x.format();
  if (!flags.dtype && (stored.scale || !get_group_config(stored.element).ok())) {
    return bad_argument(
        "--in is %s; a sparse matrix is f32, f16, bf16, e4m3, e5m2, i8 or u8, so round it with "
        "--dtype",
        to_string(x));
  }
  return convert_and_write(flags, x, Format::sparse(flags.dtype.value_or(stored.element)),
                           {.prune = flags.prune});
}

}  // namespace tilepipe::cli
