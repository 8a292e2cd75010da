// `tilepipe matmul`, `quantize` and `demo`.
#include <tilepipe/ops/quantize/checkpoint.h>
#include <tilepipe/runtime/io/tensor_file.h>

#include "commands.h"
#include "product.h"

namespace tilepipe::cli {
namespace {

// B as it is stored, where the tensor cores can take that.
Format stored_format(const Operand& b) {
  if (b.scaled) return Format::kFp8Block;
  return b.plain.dtype() == DType::kF16 ? Format::kF16 : Format::kBf16;
}

absl::StatusOr<std::optional<Format>> optional_format(const char* flag, const std::string& text) {
  if (text.empty()) return std::optional<Format>();
  TILEPIPE_ASSIGN_OR_RETURN(const Format format, parse_format(flag, text));
  return std::optional(format);
}

absl::Status check_shapes(const Operand& a, const Operand& b) {
  if (a.cols() == b.cols()) return absl::OkStatus();
  return bad_argument(
      "--a is %s and --b is %s; as [M, K] and [N, K] they must have the same K, not %d and %d%s",
      a.describe(), b.describe(), a.cols(), b.cols(),
      a.cols() == b.rows() ? " (for a B stored as [K, N], add --transpose-b)" : "");
}

absl::Status write_result(const std::string& path, const HostTensor& d) {
  if (!path.ends_with(".npy")) return write_safetensors(path, {{"d", &d}});
  if (d.dtype() != DType::kBf16) return write_npy(path, d);
  absl::FPrintF(stderr, "NumPy has no bf16, so '%s' holds the same values as f32\n", path);
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor wide, d.converted(DType::kF32));
  return write_npy(path, wide);
}

void print_formats(const Operand& a, const Operand& b, const Product& product) {
  absl::PrintF("a: %s, multiplied as %s\n", a.describe(), name_of(product.format));
  absl::PrintF("b: %s, multiplied as %s\n", b.describe(), name_of(product.format));
  absl::PrintF("d: %s %s\n", to_string(product.d.shape()), name_of(product.d.dtype()));
}

}  // namespace

absl::Status run_matmul(const MatmulFlags& flags) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::optional<Format> both,
                            optional_format("--format", flags.format));
  TILEPIPE_ASSIGN_OR_RETURN(const std::optional<Format> of_a,
                            optional_format("--a-format", flags.a_format));
  TILEPIPE_RETURN_IF_ERROR(in_context("--out", check_writable(flags.out)));
  TILEPIPE_ASSIGN_OR_RETURN(const Operand a, read_operand("--a", flags.a, flags.transpose_a));
  TILEPIPE_ASSIGN_OR_RETURN(const Operand b, read_operand("--b", flags.b, flags.transpose_b));
  TILEPIPE_RETURN_IF_ERROR(check_shapes(a, b));
  const Format format = both.value_or(stored_format(b));
  if (of_a.value_or(format) != format) {
    return bad_argument(
        "--a-format is %s and B is %s; no kernel multiplies those two, so give both one --format",
        flags.a_format, name_of(format));
  }
  if (format == Format::kFp8Block && b.scaled && b.scaled->block == Fp8Block::k1x128 &&
      b.rows() > 1 && !both) {
    return bad_argument(
        "--b is %s, and B needs 128x128 scales; quantise it with --block 128x128, or pass --format "
        "fp8-block "
        "to have that done again here",
        b.describe());
  }
  const DType output = flags.out_dtype == "f32"   ? DType::kF32
                       : flags.out_dtype == "f16" ? DType::kF16
                                                  : DType::kBf16;

  return on_device(flags.device, [&](const Workbench& bench) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const Product product, multiply(bench, a, b, format, output, false));
    print_formats(a, b, product);
    TILEPIPE_RETURN_IF_ERROR(write_result(flags.out, product.d));
    return flags.check ? check(bench, a, b, product) : absl::OkStatus();
  });
}

absl::Status run_quantize(const QuantizeFlags& flags) {
  if (flags.format != name_of(Format::kFp8Block))
    return bad_argument("--format is '%s'; this tilepipe quantises to fp8-block", flags.format);
  if (flags.out.ends_with(".npy"))
    return bad_argument("--out is '%s'; values and scales need a .safetensors file", flags.out);
  TILEPIPE_RETURN_IF_ERROR(in_context("--out", check_writable(flags.out)));
  TILEPIPE_ASSIGN_OR_RETURN(const Operand x, read_operand("--in", flags.in, flags.transpose));
  const Fp8Block block =
      flags.block == name_of(Fp8Block::k1x128) ? Fp8Block::k1x128 : Fp8Block::k128x128;

  return on_device(flags.device, [&](const Workbench& bench) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const Fp8Tensor quantised, to_fp8(bench, x, block));
    Operand result;
    TILEPIPE_ASSIGN_OR_RETURN(result.scaled, quantised.download());
    TILEPIPE_RETURN_IF_ERROR(write_fp8(flags.out, *result.scaled));
    absl::PrintF("in: %s\nout: %s\n", x.describe(), result.describe());
    return absl::OkStatus();
  });
}

absl::Status run_demo(const DeviceFlags& flags) {
  return on_device(flags, [&](const Workbench& bench) -> absl::Status {
    const bool simulated = bench.device.info().simulated;
    const i64 size = simulated ? 512 : 2048;
    Operand a;
    Operand b;
    TILEPIPE_ASSIGN_OR_RETURN(a.plain, HostTensor::normal(DType::kBf16, {size, size}, 1));
    TILEPIPE_ASSIGN_OR_RETURN(b.plain, HostTensor::normal(DType::kBf16, {size, size}, 2));
    TILEPIPE_ASSIGN_OR_RETURN(const Product product,
                              multiply(bench, a, b, Format::kFp8Block, DType::kBf16, true));
    print_formats(a, b, product);
    absl::PrintF("time: %.3f ms%s\n", 1e3 * product.seconds,
                 simulated ? " on the CPU, which says nothing of a GPU's" : "");
    return check(bench, a, b, product);
  });
}

}  // namespace tilepipe::cli
