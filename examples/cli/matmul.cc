// `tilepipe matmul` and `demo`.
#include <cmath>

#include <absl/strings/escaping.h>

#include <tilepipe/ops/gemm/pairing.h>
#include <tilepipe/runtime/io/tensor_file.h>

#include "../timing/problem.h"
#include "commands.h"
#include "inputs.h"
#include "outputs.h"
#include "product.h"

namespace tilepipe::cli {
namespace {

// None for a flag that was not given.
absl::StatusOr<std::optional<Format>> parse_format(const char* flag, const std::string& text) {
  const std::optional<Format> format = format_named(text);
  if (format || text.empty()) return format;
  return bad_argument("%s is '%s'; it must be %s", flag, absl::CEscape(text), format_names());
}

absl::Status check_shapes(const MatmulFlags& flags, const HostOperand& a, const HostOperand& b) {
  if (const bool experts = b.shape().size() == 3; experts == flags.groups.empty()) {
    return bad_argument("--b is %s; %s", to_string(b),
                        experts
                            ? "as [E, N, K] it needs --groups, with the rows of A for each expert"
                            : "with --groups it must be [E, N, K]");
  }
  if (flags.epilogue.gate != Gate::kNone && b.rows() % 2 != 0)
    return bad_argument("--b is %s; --gate needs an even number of rows", to_string(b));
  if (a.cols() == b.cols()) return absl::OkStatus();
  return bad_argument(
      "--a is %s and --b is %s; as [M, K] and [N, K] they must have the same K, not %d and %d%s",
      to_string(a), to_string(b), a.cols(), b.cols(),
      a.cols() == b.rows() ? " (for a B stored as [K, N], add --transpose-b)" : "");
}

absl::StatusOr<HostProduct> read_product(const MatmulFlags& flags) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostOperand a,
                            read_operand("--a", flags.a, {flags.raw, flags.transpose_a}));
  TILEPIPE_ASSIGN_OR_RETURN(const HostOperand b,
                            read_operand("--b", flags.b, {flags.raw, flags.transpose_b, true}));
  TILEPIPE_RETURN_IF_ERROR(check_shapes(flags, a, b));
  HostProduct product{a, b, {}, {}, flags.epilogue.activation, flags.epilogue.gate};
  product.gate_limit = flags.epilogue.gate_limit.value_or(product.gate_limit);
  product.limit_gate = flags.epilogue.gate_limit.has_value();
  if (!flags.bias.empty()) {
    TILEPIPE_ASSIGN_OR_RETURN(product.bias, read_bias(flags.bias, b.shape()));
  }
  if (!flags.groups.empty()) {
    TILEPIPE_ASSIGN_OR_RETURN(product.counts,
                              read_counts(flags.groups, b.shape()[0], a.rows(), flags.padded));
  }
  return product;
}

// A tensor scale that is computed from A would make each row's bits depend on the other rows.
absl::StatusOr<float> batch_invariant_scale(const MatmulFlags& flags, const HostOperand& a,
                                            Format format) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::optional<float> calibrated, read_calibration(flags.b));
  if (calibrated && std::isnormal(*calibrated)) return *calibrated;
  if (!format.tensor_scale) {
    return bad_argument(
        "--batch-invariant needs a fixed scale for an A of %s; give every batch the same "
        "--a-tensor-scale",
        name_of(format));
  }
  // The blocks' scales are then normal e4m3 numbers, times e2m1's largest value.
  constexpr double kLeast = 6 * 0x1p-6;
  constexpr double kMost = 6 * 448;
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor values, a.dequantized());
  double largest = 0;
  for (i64 i = 0; i < values.size(); ++i) {
    if (std::isfinite(values.get(i))) largest = std::max(largest, std::abs(values.get(i)));
  }
  if (largest == 0 || (largest >= kLeast && largest <= kMost)) return 1;
  return bad_argument(
      "--batch-invariant needs a fixed NVFP4 scale for A, and 1 does not suit its largest "
      "magnitude, %g; give every batch the same --a-tensor-scale, such as %g",
      largest, largest / kMost);
}

absl::Status check_scale_rule(ScaleRule rule, FormatPair given, FormatPair formats) {
  const auto gets_scales = [](Format from, Format to) { return from != to && to.scale; };
  if (rule == ScaleRule::kFloor || gets_scales(given.a, formats.a) ||
      gets_scales(given.b, formats.b))
    return absl::OkStatus();
  return bad_argument(
      "--scale-rule round-up is for an operand that is converted to a format with scales; A goes "
      "from %s to %s, and B from %s to %s",
      name_of(given.a), name_of(formats.a), name_of(given.b), name_of(formats.b));
}

absl::StatusOr<ConversionOptions> conversion_of_a(const MatmulFlags& flags, const HostOperand& a,
                                                  Format format) {
  ConversionOptions options{flags.scale_rule.value_or(ScaleRule::kFloor), flags.a_tensor_scale};
  if (!format.has_one_scale() || format == a.format()) {
    if (!options.tensor_scale) return options;
    return bad_argument(
        "--a-tensor-scale is for an A that is converted to nvfp4, fp8-tensor or int8-tensor; A is "
        "%s, and is multiplied as %s",
        to_string(a), name_of(format));
  }
  if (!options.tensor_scale && flags.device.batch_invariant) {
    TILEPIPE_ASSIGN_OR_RETURN(options.tensor_scale, batch_invariant_scale(flags, a, format));
  }
  return options;
}

bool has_power_of_two_scales(const HostOperand& operand) {
  const auto* fp8 = operand.as<HostFp8>();
  for (i64 i = 0; fp8 != nullptr && i < fp8->scales.size(); ++i) {
    const auto scale = static_cast<float>(fp8->scales.get(i));
    int exponent = 0;
    if (!std::isnormal(scale) || std::frexp(scale, &exponent) != 0.5F) return false;
  }
  return fp8 != nullptr;
}

struct Converted {
  HostProduct product;
  bool power_of_two_scales = false;
};

absl::StatusOr<Converted> converted(const Workbench& bench, HostProduct product, FormatPair formats,
                                    ConversionOptions of_a, const MatmulFlags& flags) {
  absl::PrintF(
      "a: %s, multiplied as %s%s\n", to_string(product.a), name_of(formats.a),
      of_a.tensor_scale ? absl::StrFormat(" with the tensor scale %g", *of_a.tensor_scale) : "");
  absl::PrintF("b: %s, multiplied as %s\n", to_string(product.b), name_of(formats.b));
  absl::PrintF("d: %s %s\n", to_string(product.output_shape()), name_of(flags.epilogue.out_dtype));
  TILEPIPE_RETURN_IF_ERROR(flush_text());
  const absl::StatusOr<HostOperand> b = convert(bench, product.b, formats.b, {of_a.rule});
  TILEPIPE_RETURN_IF_ERROR(in_context("--b", b.status()));
  const bool blackwell = timing::is_blackwell(bench.device.info().arch);
  const bool b_suits = formats.a.is_block_fp8() && has_power_of_two_scales(*b);
  const bool quantises_a = !product.a.format().is_block_fp8();
  if (blackwell && b_suits && quantises_a && !flags.scale_rule) {
    of_a.rule = ScaleRule::kRoundUp;
    absl::PrintF("scales: B's are powers of two, so A's are rounded up to such\n");
  }
  const absl::StatusOr<HostOperand> a = convert(bench, product.a, formats.a, of_a);
  TILEPIPE_RETURN_IF_ERROR(in_context("--a", a.status()));
  product.a = *a;
  product.b = *b;
  // The option changes the bits, so one row's scales must not decide it for another.
  const bool rounded_up = quantises_a && of_a.rule == ScaleRule::kRoundUp;
  const bool powers =
      b_suits && (flags.device.batch_invariant ? rounded_up : has_power_of_two_scales(*a));
  if (blackwell && powers)
    absl::PrintF("scales: all are powers of two, which the tensor cores apply\n");
  return Converted{std::move(product), powers};
}

// Adds the flag that would help to an op's refusal of what the device lacks.
absl::Status with_advice(const absl::Status& status, FormatPair formats, const std::string& arch) {
  const auto [a, b] = formats;
  if (!absl::IsUnimplemented(status) || can_multiply(a, b, arch) ||
      !can_multiply(Format::plain(DType::kBf16), b, arch))
    return status;
  return with_message(status, absl::StrFormat("%s; --a-format bf16 runs there", status.message()));
}

}  // namespace

absl::Status run_matmul(const MatmulFlags& flags) {
  TILEPIPE_ASSIGN_OR_RETURN(const auto both, parse_format("--format", flags.format));
  TILEPIPE_ASSIGN_OR_RETURN(const auto only_a, parse_format("--a-format", flags.a_format));
  if (flags.epilogue.activation == Activation::kClampedSwiglu && flags.epilogue.gate == Gate::kNone)
    return bad_argument("--activation clamped-swiglu needs --gate; gpt-oss's is interleaved");
  TILEPIPE_RETURN_IF_ERROR(prepare_outputs(
      &flags.device,
      {tensor_input("--a", flags.a, flags.raw), tensor_input("--b", flags.b, flags.raw),
       tensor_input("--bias", flags.bias), tensor_input("--groups", flags.groups)},
      {tensor_output(flags.out)}));
  TILEPIPE_ASSIGN_OR_RETURN(const HostProduct given, read_product(flags));
  if (only_a && only_a->two_of_four)
    return bad_argument("--a-format is sparse, which applies to B alone; use --format sparse");
  const absl::StatusOr<FormatPair> chosen =
      choose_formats({given.a.format(), given.b.format()}, both, only_a);
  TILEPIPE_RETURN_IF_ERROR(in_context("--a-format", chosen.status()));
  const FormatPair formats = *chosen;
  TILEPIPE_RETURN_IF_ERROR(check_scale_rule(flags.scale_rule.value_or(ScaleRule::kFloor),
                                            {given.a.format(), given.b.format()}, formats));
  if (given.counts && formats.b.two_of_four)
    return bad_argument("--format is sparse, which has no kernel for --groups");
  TILEPIPE_ASSIGN_OR_RETURN(const ConversionOptions of_a,
                            conversion_of_a(flags, given.a, formats.a));

  return on_device(flags.device, [&](const Workbench& bench) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const Converted operands,
                              converted(bench, given, formats, of_a, flags));
    const HostProduct& product = operands.product;
    const absl::StatusOr<ProductResult> result =
        multiply(bench, product,
                 {.output = flags.epilogue.out_dtype,
                  .batch_invariant = flags.device.batch_invariant,
                  .explain = flags.explain,
                  .a_transposed = flags.transpose_a,
                  .b_transposed = flags.transpose_b,
                  .power_of_two_scales = operands.power_of_two_scales});
    TILEPIPE_RETURN_IF_ERROR(with_advice(result.status(), formats, bench.device.info().arch));
    const HostTensor& d = *result->d.as<HostTensor>();
    TILEPIPE_RETURN_IF_ERROR(write_tensor(flags.out, "d", d));
    return flags.check ? check(bench, given, product, d) : absl::OkStatus();
  });
}

absl::Status run_demo(const DeviceFlags& flags) {
  TILEPIPE_RETURN_IF_ERROR(prepare_outputs(&flags, {}, {}));
  return on_device(flags, [&](const Workbench& bench) -> absl::Status {
    const DeviceInfo& info = bench.device.info();
    const Extents shape(2, info.simulated ? 512 : 2048);
    TILEPIPE_ASSIGN_OR_RETURN(const HostOperand a,
                              HostOperand::of(HostTensor::normal(DType::kBf16, shape, 1)));
    TILEPIPE_ASSIGN_OR_RETURN(const HostOperand b,
                              HostOperand::of(HostTensor::normal(DType::kBf16, shape, 2)));
    FormatPair formats{Format::fp8(Fp8Block::k1x128), Format::fp8(Fp8Block::k128x128)};
    if (timing::is_blackwell(info.arch))
      formats.a = formats.b = Format::microscaled(MicroFormat::kMxFp8);
    TILEPIPE_ASSIGN_OR_RETURN(const Converted operands, converted(bench, {a, b}, formats, {}, {}));
    const HostProduct& product = operands.product;
    TILEPIPE_ASSIGN_OR_RETURN(
        const ProductResult result,
        multiply(bench, product,
                 {.batch_invariant = flags.batch_invariant, .warm = true, .padded = true}));
    absl::PrintF("time: %.3f ms%s\n", 1e3 * result.seconds,
                 info.simulated ? " on the CPU, which says nothing of a GPU's" : "");
    return check(bench, {a, b}, product, *result.d.as<HostTensor>());
  });
}

}  // namespace tilepipe::cli
