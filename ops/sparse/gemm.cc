#include <memory>
#include <set>
#include <utility>

#include <tilepipe/ops/gemm/launch.h>
#include <tilepipe/ops/plan_cache.h>
#include <tilepipe/ops/sparse/bind.h>
#include <tilepipe/ops/sparse/choice.h>
#include <tilepipe/ops/sparse/compress.h>
#include <tilepipe/ops/sparse/gemm.h>
#include <tilepipe/ops/sparse/gemm_kernel.h>
#include <tilepipe/ops/sparse/problem.h>

namespace tilepipe {
namespace {

using detail::Argument;
using detail::GemmProblem;
using detail::SparseCall;
using Way = MatrixAccess::Way;

// All that the launches of one problem share.
struct Plan {
  GemmConfig config;
  KernelSpec kernel;
  MatrixAccess values;
  MatrixAccess dense;
  MatrixAccess d;
  detail::MetadataAccess metadata;

  Plan(const GemmConfig& c, MetadataWay way, const std::optional<CustomStep>& custom)
      : config(c), kernel(detail::sparse_kernel(c, way, custom)) {
    const auto load = [&](detail::OperandTiling side, const Layout& tile) {
      return MatrixAccess{side.type, c.tma_operands ? Way::kTmaLoad : Way::kThreads,
                          TmaBox::of(tile, size_of(side.type), side.shared.blocks)};
    };
    values = load(detail::sparse_side(c), detail::values_layout(c));
    dense = load(detail::dense_side(c), detail::dense_layout(c));
    d = detail::output_access(c);
    metadata =
        detail::MetadataAccess::of(way, size_of(c.input), detail::metadata_layout_of(c, way));
  }
};

absl::StatusOr<std::shared_ptr<const Plan>> plan_of(const GemmProblem& problem, MetadataWay way,
                                                    const std::optional<CustomStep>& custom) {
  static detail::PlanCache<std::pair<GemmProblem, MetadataWay>, Plan> plans;
  return plans.find_or_make({problem, way}, custom, [&]() -> absl::StatusOr<Plan> {
    TILEPIPE_ASSIGN_OR_RETURN(const GemmConfig config, detail::choose_sparse(problem, way));
    return Plan(config, way, custom);
  });
}

absl::Status bind_tensors(const DeviceContext& device, const SparseCall& call, const Plan& plan,
                          detail::SparseParams<>& p) {
  const auto bind_input = [&](Argument input, bool transposed, const MatrixAccess& access,
                              MatrixHandle& matrix) {
    TensorRef bound = transposed ? input.tensor.transposed() : input.tensor;
    bound.dtype = access.dtype;  // An f32 operand is multiplied as tf32.
    return bind(device, input.name, bound, access, matrix);
  };
  TILEPIPE_RETURN_IF_ERROR(bind_input(call.values(), false, plan.values, p.a));
  TILEPIPE_RETURN_IF_ERROR(
      bind_input(call.other(), detail::dense_side(plan.config).transposed, plan.dense, p.b));
  TILEPIPE_RETURN_IF_ERROR(detail::bind_metadata(device, call.sparse_name(), call.sparse,
                                                 plan.metadata, p.meta.tiles, p.meta.natural));
  return bind(device, "d", call.d, plan.d, p.d);
}

absl::Status multiply(const SparseCall& call, const Stream& stream) {
  const DeviceContext& device = stream.device();
  const GemmOptions& options = call.options;
  TILEPIPE_ASSIGN_OR_RETURN(const detail::CheckedGemm checked, detail::check_call(call, device));
  if (checked.shape.empty()) return absl::OkStatus();
  TILEPIPE_ASSIGN_OR_RETURN(
      const auto plan,
      plan_of(checked.problem, best_metadata_way(call.sparse), options.epilogue.custom));
  detail::SparseParams<> p{};
  TILEPIPE_RETURN_IF_ERROR(bind_tensors(device, call, *plan, p));
  p.schedule = detail::schedule_for(plan->config.work(), checked.shape, nullptr);
  p.epilogue = checked.epilogue;
  p.constant_weights = options.constant_weights && call.swapped;
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                            plan->kernel.module.kernel(device, plan->kernel.type));
  return kernel.launch(stream, detail::persistent_grid(kernel, p.schedule.tiles.count(), options),
                       p);
}

absl::StatusOr<GemmChoice> explain(const SparseCall& call, const DeviceContext& device) {
  TILEPIPE_ASSIGN_OR_RETURN(const detail::CheckedGemm checked, detail::check_call(call, device));
  if (checked.shape.empty()) return GemmChoice{{}, 0, "d is empty, so nothing runs", ""};
  const MetadataWay way = best_metadata_way(call.sparse);
  TILEPIPE_ASSIGN_OR_RETURN(const auto ranked, detail::rank_sparse(checked.problem, way));
  GemmChoice choice{
      {},
      0,
      "it has the lowest estimate" + detail::what_narrows(checked.problem),
      detail::sparse_kernel(ranked[0].plan.config, way, call.options.epilogue.custom).type};
  if (way == MetadataWay::kThreads)
    choice.reason += "; TMA cannot address the metadata, which pack_metadata would mend";
  for (const auto& [plan, estimate] : ranked) {
    choice.candidates.push_back({plan.tiling(), estimate.blocks, estimate.waves,
                                 estimate.cycles / detail::kCyclesPerMicrosecond, estimate.limit});
  }
  return choice;
}

}  // namespace

absl::Status sparse_gemm(const SparseRef& a, const TensorRef& b, const TensorRef& d,
                         const Stream& stream, const GemmOptions& options) {
  return multiply({a, b, d, options, false}, stream);
}

absl::Status sparse_linear(const TensorRef& a, const SparseRef& b, const TensorRef& d,
                           const Stream& stream, const GemmOptions& options) {
  return multiply({b, a, d, options, true}, stream);
}

absl::StatusOr<GemmChoice> explain_sparse_gemm(const SparseRef& a, const TensorRef& b,
                                               const TensorRef& d, const DeviceContext& device,
                                               const GemmOptions& options) {
  return explain({a, b, d, options, false}, device);
}

absl::StatusOr<GemmChoice> explain_sparse_linear(const TensorRef& a, const SparseRef& b,
                                                 const TensorRef& d, const DeviceContext& device,
                                                 const GemmOptions& options) {
  return explain({b, a, d, options, true}, device);
}

std::vector<KernelSpec> detail::default_sparse_kernels(int sms) {
  std::vector<KernelSpec> kernels = sparse_conversion_kernels();
  std::set<std::string> seen;
  const auto add = [&](const GemmProblem& problem) {
    for (const MetadataWay way : {MetadataWay::kPacked, MetadataWay::kNatural}) {
      const auto config = choose_sparse(problem, way);
      if (!config.ok()) continue;
      KernelSpec kernel = sparse_kernel(*config, way);
      if (seen.insert(kernel.type).second) kernels.push_back(std::move(kernel));
    }
  };
  for (const DType type : {DType::kBf16, DType::kF16, DType::kE4m3}) {
    const bool fp8 = type == DType::kE4m3;
    const GemmConfig given{.input = type,
                           .output = fp8 ? DType::kBf16 : type,
                           .summing = fp8 ? Summing::kPromoted : Summing::kTensorCores,
                           .schedule = Schedule::kSwapped};
    for (const auto& [n, k] : {std::pair{4096, 4096}, {14336, 4096}, {4096, 14336}, {8192, 8192}}) {
      for (i64 m = 16; m <= 8192; m *= 2)
        add({.given = given, .m = m, .n = n, .k = k, .sms = sms, .pinned = {}});
    }
  }
  return kernels;
}

}  // namespace tilepipe
