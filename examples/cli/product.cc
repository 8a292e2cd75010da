#include "product.h"

#include <cmath>

#include <tilepipe/ops/gemm/planning.h>

namespace tilepipe::cli {
namespace {

// Beyond this many multiplications, the float64 product covers only some rows.
constexpr double kMaxCheckedWork = 0x1p35;

// Owns a product's tensors on the device.
class Uploads {
 public:
  Uploads(DeviceContext device, bool padded) : device_(std::move(device)), padded_(padded) {}

  absl::StatusOr<GemmOperand> add(const HostOperand& operand, bool transposed = false,
                                  bool weights = false) {
    if (const auto* plain = operand.as<HostTensor>(); plain != nullptr && !padded_) {
      if (!transposed) return packed(*plain);
      TILEPIPE_ASSIGN_OR_RETURN(const HostTensor stored,
                                HostTensor::copy_of(plain->view().transposed()));
      TILEPIPE_ASSIGN_OR_RETURN(const TensorRef view, packed(stored));
      return view.transposed();
    }
    if (const auto* fp8 = operand.as<HostFp8>(); fp8 != nullptr && !padded_) {
      TILEPIPE_ASSIGN_OR_RETURN(const TensorRef values, packed(fp8->values));
      TILEPIPE_ASSIGN_OR_RETURN(const TensorRef scales, packed(fp8->scales));
      return Fp8Ref{values, scales, fp8->block};
    }
    TILEPIPE_ASSIGN_OR_RETURN(DeviceOperand owner,
                              weights ? DeviceOperand::upload_weights(device_, operand)
                                      : DeviceOperand::upload(device_, operand));
    return operands_.emplace_back(std::move(owner)).view();
  }

  absl::StatusOr<TensorRef> packed(const HostTensor& tensor) {
    TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor owner, device_.upload(tensor));
    return tensors_.emplace_back(std::move(owner)).view();
  }

 private:
  DeviceContext device_;
  bool padded_;
  std::vector<DeviceTensor> tensors_;
  std::vector<DeviceOperand> operands_;
};

absl::StatusOr<double> seconds_of(const GemmArguments& x, const Stream& stream,
                                  const GemmOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(const Event start, stream.record());
  TILEPIPE_RETURN_IF_ERROR(x.groups ? grouped_gemm(x.a, x.b, x.d, *x.groups, stream, options)
                                    : gemm(x.a, x.b, x.d, stream, options));
  TILEPIPE_ASSIGN_OR_RETURN(const Event stop, stream.record());
  return stop.seconds_since(start);
}

}  // namespace

absl::StatusOr<HostOperand> convert(const Workbench& bench, const HostOperand& operand,
                                    Format format, ConversionOptions options) {
  if (const Format stored = operand.format(); stored.is_plain() && !format.is_plain()) {
    // One launch reads it all, as a 16-bit float or else f32, and writes half a byte or more for
    // each.
    const bool narrow = stored.element == DType::kBf16 || stored.element == DType::kF16;
    const u64 width = format.two_of_four ? size_of(format.element) : narrow ? 2 : 4;
    const auto count = static_cast<u64>(operand.as<HostTensor>()->size());
    TILEPIPE_RETURN_IF_ERROR(bench.device.check_launch_size(count * width + count / 2));
  }
  std::string_view step;
  options.on_step = [&](const char* next) { bench.progress.begin(std::string(step = next)); };
  absl::StatusOr<HostOperand> result = convert(operand, format, bench.device, options);
  if (step != "compressing" || !absl::IsInvalidArgument(result.status())) return result;
  const bool wide = size_of(format.element) == 4;
  TILEPIPE_ASSIGN_OR_RETURN(const GroupConfig pattern,
                            get_group_config(wide ? DType::kF32 : format.element));
  if (operand.cols() % pattern.group != 0) return result;
  return bad_argument("%s (with `tilepipe compress --prune`%s)", result.status().message(),
                      wide ? "; for 2:4, give that command --dtype bf16 or f16" : "");
}

absl::StatusOr<ProductResult> multiply(const Workbench& bench, const HostProduct& product,
                                       const RunOptions& options) {
  const DeviceContext& device = bench.device;
  // The result must fit the host too, and it is better to learn that now.
  const auto zeros = HostTensor::zeros(options.output, product.output_shape());
  TILEPIPE_RETURN_IF_ERROR(in_context("d", zeros.status()));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor d, device.upload(*zeros));
  Uploads uploads(device, options.padded);
  TILEPIPE_ASSIGN_OR_RETURN(const GemmOperand a, uploads.add(product.a, options.a_transposed));
  TILEPIPE_ASSIGN_OR_RETURN(const GemmOperand b,
                            uploads.add(product.b, options.b_transposed, true));
  GemmArguments arguments{a, b, d};
  GemmOptions chosen{.epilogue = {.activation = product.activation,
                                  .gate = product.gate,
                                  .gate_limit = product.gate_limit,
                                  .limit_gate = product.limit_gate},
                     .batch_invariant = options.batch_invariant,
                     .power_of_two_scales = options.power_of_two_scales};

  if (product.bias) {
    TILEPIPE_ASSIGN_OR_RETURN(const GemmOperand bias, uploads.add(*product.bias));
    chosen.epilogue.bias = bias.values;
  }
  if (product.counts) {
    const std::vector<double> numbers(product.counts->begin(), product.counts->end());
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor on_host,
                              HostTensor::of(DType::kI32, {std::ssize(numbers)}, numbers));
    TILEPIPE_ASSIGN_OR_RETURN(const TensorRef counts, uploads.packed(on_host));
    arguments.groups = Groups{counts};
  }
  std::optional<DeviceBuffer> workspace;
  TILEPIPE_ASSIGN_OR_RETURN(const size_t wanted, gemm_workspace_bytes(arguments, device, chosen));
  if (wanted > 0) {
    // All of it, since that is what `tune` chooses for.
    TILEPIPE_ASSIGN_OR_RETURN(workspace, device.allocate(kMaxWorkspaceBytes));
    chosen.workspace = {workspace->data(), workspace->size()};
  }

  bench.progress.begin("multiplying");
  if (options.warm)
    TILEPIPE_RETURN_IF_ERROR(seconds_of(arguments, device.stream(), chosen).status());
  TILEPIPE_ASSIGN_OR_RETURN(const double seconds, seconds_of(arguments, device.stream(), chosen));
  if (options.explain) {
    TILEPIPE_ASSIGN_OR_RETURN(const GemmChoice choice, explain_gemm(arguments, device, chosen));
    absl::PrintF("kernel: %s", to_string(choice));
  }
  TILEPIPE_ASSIGN_OR_RETURN(HostOperand result, HostOperand::of(d.download()));
  return ProductResult{std::move(result), seconds};
}

absl::Status check(const Workbench& bench, const HostProduct& given, const HostProduct& multiplied,
                   const HostTensor& d) {
  const double work = static_cast<double>(d.size()) * static_cast<double>(given.a.cols());
  // Odd, so that the rows fall on every position in a tile.
  const i64 step = work <= kMaxCheckedWork ? 1 : static_cast<i64>(work / kMaxCheckedWork + 1) | 1;
  if (step > 1) absl::PrintF("checking one row in %d\n", step);
  TILEPIPE_ASSIGN_OR_RETURN(
      const GemmCheck kernel,
      check_gemm(multiplied, d, step, bench.progress.begin("checking the kernel")));
  double loss = 0;
  if (!given.a.is_copy_of(multiplied.a) || !given.b.is_copy_of(multiplied.b)) {
    TILEPIPE_ASSIGN_OR_RETURN(
        const GemmCheck unconverted,
        check_gemm(given, d, step, bench.progress.begin("checking the conversion")));
    loss = relative_error(kernel.expected, unconverted.expected);
  }
  absl::PrintF("kernel error: %.2e against float64 (bound %.2e)\n", kernel.error, kernel.bound);
  absl::PrintF("conversion loss: %.2e\n", loss);
  TILEPIPE_RETURN_IF_ERROR(in_context("the check failed", check_conversion(given, multiplied)));
  if (kernel.passed()) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat(
      "the check failed: the kernel's error is %.2e, and the bound is %.2e%s", kernel.error,
      kernel.bound,
      std::isinf(kernel.error) ? "; results that overflow need a wider --out-dtype" : ""));
}

}  // namespace tilepipe::cli
