// The ops of the C interface. Each reads its arguments, and calls the C++ op that the formats mean.
#include <algorithm>
#include <limits>

#include <tilepipe/ops/capi/call.h>
#include <tilepipe/ops/capi/device.h>
#include <tilepipe/ops/microscaled/gemm.h>
#include <tilepipe/ops/microscaled/quantize.h>
#include <tilepipe/ops/reduce/column_sum.h>
#include <tilepipe/ops/scatter/scatter_add.h>
#include <tilepipe/ops/sparse/gemm.h>
#include <tilepipe/runtime/tuning/mode.h>

using namespace tilepipe;
using namespace tilepipe::capi;

namespace {

static_assert(TILEPIPE_GEMM_WORKSPACE_BYTES == kMaxWorkspaceBytes);
static_assert(TILEPIPE_ACTIVATION_CLAMPED_SWIGLU == static_cast<int>(Activation::kClampedSwiglu));
static_assert(TILEPIPE_GATE_HALVES == static_cast<int>(Gate::kHalves));
static_assert(TILEPIPE_GROUPS_ALONG_K == static_cast<int>(Groups::Layout::kAlongK));
static_assert(TILEPIPE_DETERMINISTIC_GPU_TO_GPU == static_cast<int>(DeterministicMode::kGpuToGpu));

absl::StatusOr<GemmOptions> plain_options(const tilepipe_gemm_options& given) {
  using Limits = std::numeric_limits<int>;
  GemmOptions options{
      .epilogue = {.beta = given.beta},
      .batch_invariant = given.batch_invariant != 0,
      .constant_weights = given.constant_weights != 0,
      .fast_accumulation = given.fast_accumulation != 0,
      .max_sms = static_cast<int>(std::clamp<i64>(given.max_sms, Limits::min(), Limits::max())),
      .workspace = {given.workspace, given.workspace_bytes}};
  GemmEpilogue& epilogue = options.epilogue;
  if (given.alpha != nullptr) epilogue.alpha = *given.alpha;
  if (given.gate_limit != 0) epilogue.gate_limit = given.gate_limit;
  TILEPIPE_ASSIGN_OR_RETURN(epilogue.activation,
                            read_enum("activation", given.activation, Activation::kClampedSwiglu));
  TILEPIPE_ASSIGN_OR_RETURN(epilogue.gate, read_enum("gate", given.gate, Gate::kHalves));
  return options;
}

absl::Status multiply(const Operand& a, const Operand& b, const Operand& d, const Groups* groups,
                      const Stream& stream, const GemmOptions& options) {
  const auto is_dense = [](const Operand& operand) {
    return operand.is_plain() || operand.is_fp8();
  };
  if (is_dense(a) && is_dense(b) && is_dense(d)) {
    return groups == nullptr
               ? gemm(a.dense(), b.dense(), d.dense(), stream, options)
               : grouped_gemm(a.dense(), b.dense(), d.dense(), *groups, stream, options);
  }
  if (b.is_micro() && (a.is_plain() || a.is_micro()) && d.is_plain()) {
    const MicroActivations x = a.is_plain() ? MicroActivations(a.values) : a.micro();
    return groups == nullptr
               ? microscaled_gemm(x, b.micro(), d.values, stream, options)
               : microscaled_grouped_gemm(x, b.micro(), d.values, *groups, stream, options);
  }
  if (groups == nullptr && d.is_plain()) {
    if (a.is_plain() && b.is_sparse())
      return sparse_linear(a.values, b.sparse(), d.values, stream, options);
    if (a.is_sparse() && b.is_plain())
      return sparse_gemm(a.sparse(), b.values, d.values, stream, options);
  }
  return absl::UnimplementedError(absl::StrFormat(
      "a is %s, b is %s and d is %s; no %sproduct takes those formats together", a.format_name(),
      b.format_name(), d.format_name(), groups == nullptr ? "" : "grouped "));
}

absl::StatusOr<DeterministicMode> read_level(i64 value) {
  return read_enum("deterministic", value, DeterministicMode::kGpuToGpu);
}

}  // namespace

tilepipe_code tilepipe_gemm(tilepipe_device* device, void* stream, const tilepipe_operand* a,
                            const tilepipe_operand* b, const tilepipe_operand* d,
                            const tilepipe_gemm_options* options) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("options", options));
    TILEPIPE_ASSIGN_OR_RETURN(GemmOptions chosen, plain_options(given));
    Groups groups{.counts = {},
                  .alignment = given.group_alignment == 0 ? 1 : given.group_alignment,
                  .expected_count = given.expected_count};
    TILEPIPE_ASSIGN_OR_RETURN(
        groups.layout, read_enum("group_layout", given.group_layout, Groups::Layout::kAlongK));
    Call call(device, stream);
    Operand left;
    Operand right;
    Operand result;
    call.bind("a", a, Use::kRead, left);
    call.bind("b", b, Use::kRead, right);
    call.bind("d", d, Use::kWrite, result);
    call.bind("a_scale", given.a_scale, chosen.epilogue.a_scale);
    call.bind("b_scale", given.b_scale, chosen.epilogue.b_scale);
    call.bind("c", given.c, chosen.epilogue.c);
    call.bind("bias", given.bias, chosen.epilogue.bias);
    call.bind("residual", given.residual, chosen.epilogue.residual);
    if (given.counts != nullptr) call.bind("counts", given.counts, Use::kRead, groups.counts);
    call.bind(chosen.workspace);
    return call.run([&](const Stream& in) {
      return multiply(left, right, result, given.counts == nullptr ? nullptr : &groups, in, chosen);
    });
  });
}

tilepipe_code tilepipe_quantize(tilepipe_device* device, void* stream, const DLTensor* x,
                                const tilepipe_operand* out,
                                const tilepipe_quantize_options* options) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("options", options));
    Call call(device, stream);
    TensorRef plain;
    Operand result;
    call.bind("x", x, Use::kRead, plain);
    call.bind("out", out, Use::kWrite, result);
    return call.run([&](const Stream& in) {
      if (result.is_plain()) return bad_argument("out is plain; it must have another format");
      if (result.is_fp8()) return quantize_fp8(plain, result.fp8(), in);
      if (result.is_sparse()) {
        return device->convert(in, [&](const SparseErrorWord& errors) {
          return compress(plain, result.sparse(), errors, in);
        });
      }
      return quantize_microscaled(
          plain, result.micro(), in,
          {.rule = given.round_scales_up ? ScaleRule::kRoundUp : ScaleRule::kFloor,
           .given_tensor_scale = given.given_tensor_scale != 0});
    });
  });
}

tilepipe_code tilepipe_dequantize(tilepipe_device* device, void* stream, const tilepipe_operand* x,
                                  const DLTensor* out) {
  return guarded([&] {
    Call call(device, stream);
    Operand stored;
    TensorRef plain;
    call.bind("x", x, Use::kRead, stored);
    call.bind("out", out, Use::kWrite, plain);
    return call.run([&](const Stream& in) {
      if (stored.is_micro()) return dequantize_microscaled(stored.micro(), plain, in);
      if (!stored.is_sparse())
        return bad_argument("x is %s; it must be microscaled or sparse", stored.format_name());
      return device->convert(in, [&](const SparseErrorWord& errors) {
        return decompress(stored.sparse(), plain, errors, in);
      });
    });
  });
}

tilepipe_code tilepipe_prune(tilepipe_device* device, void* stream, const DLTensor* x,
                             const DLTensor* out) {
  return guarded([&] {
    Call call(device, stream);
    TensorRef dense;
    TensorRef pruned;
    call.bind("x", x, Use::kRead, dense);
    call.bind("out", out, Use::kWrite, pruned);
    return call.run([&](const Stream& in) { return prune(dense, pruned, in); });
  });
}

tilepipe_code tilepipe_scatter_add(tilepipe_device* device, void* stream, const DLTensor* out,
                                   const DLTensor* index, const DLTensor* source,
                                   const tilepipe_scatter_add_options* options) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("options", options));
    TILEPIPE_ASSIGN_OR_RETURN(const DeterministicMode asked, read_level(given.deterministic));
    Call call(device, stream);
    TensorRef sums;
    TensorRef places;
    TensorRef rows;
    call.bind("out", out, Use::kWrite, sums);
    call.bind("index", index, Use::kRead, places);
    call.bind("source", source, Use::kRead, rows);
    return call.run([&](const Stream& in) -> absl::Status {
      ScatterAddOptions chosen{.deterministic = deterministic_level(asked)};
      if (given.alpha != nullptr) chosen.alpha = *given.alpha;
      // Without a workspace it reports stray indices at once, which costs the simulator nothing.
      if (!in.device().info().simulated) {
        TILEPIPE_ASSIGN_OR_RETURN(
            chosen.workspace,
            device->workspace(in, chosen.deterministic != DeterministicMode::kNotGuaranteed));
      }
      return scatter_add(sums, places, rows, in, chosen);
    });
  });
}

tilepipe_code tilepipe_column_sum(tilepipe_device* device, void* stream, const DLTensor* x,
                                  const DLTensor* out, const tilepipe_column_sum_options* options) {
  return guarded([&]() -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, read_struct("options", options));
    ColumnSumOptions chosen{.scratch = {given.workspace, given.workspace_bytes}};
    TILEPIPE_ASSIGN_OR_RETURN(chosen.deterministic, read_level(given.deterministic));
    Call call(device, stream);
    TensorRef matrix;
    TensorRef sums;
    call.bind("x", x, Use::kRead, matrix);
    call.bind("out", out, Use::kWrite, sums);
    call.bind(chosen.scratch);
    return call.run([&](const Stream& in) { return column_sum(matrix, sums, in, chosen); });
  });
}
