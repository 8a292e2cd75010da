#include <memory>
#include <mutex>
#include <set>
#include <tuple>

#include <absl/container/flat_hash_map.h>

#include <tilepipe/ops/sparse/bind.h>
#include <tilepipe/ops/sparse/checks.h>
#include <tilepipe/ops/sparse/choice.h>
#include <tilepipe/ops/sparse/compress.h>
#include <tilepipe/ops/sparse/gemm.h>
#include <tilepipe/ops/sparse/gemm_kernel.h>

namespace tilepipe {
namespace {

using detail::Argument;
using detail::GemmProblem;
using Way = MatrixAccess::Way;

// A server sees a new M now and then for as long as it runs.
constexpr size_t kMaxPlans = 8192;

struct Call {
  const SparseRef& sparse;
  const TensorRef& dense;
  const TensorRef& d;
  const GemmOptions& options;
  bool swapped;  // B is the sparse operand.

  const char* sparse_name() const { return swapped ? "b" : "a"; }
  Argument values() const { return {swapped ? "b.values" : "a.values", sparse.values}; }
  Argument other() const { return {swapped ? "a" : "b", dense}; }
  Argument metadata() const {
    if (sparse.packed_meta)
      return {swapped ? "b.packed_meta" : "a.packed_meta", *sparse.packed_meta};
    return {swapped ? "b.meta" : "a.meta", sparse.meta};
  }
};

absl::Status check_tensors(const Call& call) {
  TILEPIPE_RETURN_IF_ERROR(call.sparse.packed_meta
                               ? detail::check_packed(call.sparse_name(), call.sparse)
                               : detail::check_natural(call.sparse_name(), call.sparse));
  TILEPIPE_RETURN_IF_ERROR(detail::check_plain_inputs(call.values(), call.other()));
  TILEPIPE_RETURN_IF_ERROR(detail::check_argument(call.other(), {call.dense.dtype}));
  if (call.d.dtype == DType::kI32 && !is_float(call.dense.dtype))
    return detail::check_argument({"d", call.d}, {DType::kI32});
  return detail::check_argument({"d", call.d}, {DType::kBf16, DType::kF16, DType::kF32});
}

// The config's members that the tensors fix.
GemmConfig given_by(const Call& call, const EpilogueConfig& epilogue) {
  const auto multiplied = [](DType type) { return type == DType::kF32 ? DType::kTf32 : type; };
  const DType type = call.dense.dtype;
  const bool fp8 = is_float(type) && size_of(type) == 1;
  const bool fits = fits_tma(call.dense, Way::kTmaLoad);
  const bool fits_transposed =
      size_of(type) == 2 && fits_tma(call.dense.transposed(), Way::kTmaLoad);
  const bool by_tma = (fits || fits_transposed) && fits_tma(call.sparse.values, Way::kTmaLoad);
  return {.input = multiplied(call.swapped ? type : call.sparse.values.dtype),
          .input_b = multiplied(call.swapped ? call.sparse.values.dtype : type),
          .output = call.d.dtype,
          .summing =
              fp8 && !call.options.fast_accumulation ? Summing::kPromoted : Summing::kTensorCores,
          .a_transposed = by_tma && !fits && call.swapped,
          .b_transposed = by_tma && !fits && !call.swapped,
          .tma_operands = by_tma,
          .tma_output = fits_tma(call.d, Way::kTmaStore),
          .epilogue = epilogue,
          .schedule = call.swapped ? Schedule::kSwapped : Schedule::kCooperative};
}

// All that the launches of one problem share, since working it out takes longer than they do.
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
    const int width = size_of(c.output);
    d = {c.output, c.tma_output ? Way::kTmaStore : Way::kThreads,
         TmaBox::of(c.swapped() ? transposed_slab_layout(c.tile_m) : slab_layout(width), width)};
    metadata =
        detail::MetadataAccess::of(way, size_of(c.input), detail::metadata_layout_of(c, way));
  }
};

absl::StatusOr<std::shared_ptr<const Plan>> plan_of(const GemmProblem& problem, MetadataWay way,
                                                    const std::optional<CustomStep>& custom) {
  using Key = std::tuple<GemmProblem, MetadataWay, std::string, std::string>;
  static std::mutex mutex;
  static absl::flat_hash_map<Key, std::shared_ptr<const Plan>> plans;
  const Key key{problem, way, custom ? custom->source : "", custom ? custom->type : ""};
  const std::lock_guard lock(mutex);
  if (const auto known = plans.find(key); known != plans.end()) return known->second;
  TILEPIPE_ASSIGN_OR_RETURN(const GemmConfig config, detail::choose_sparse(problem, way));
  if (plans.size() >= kMaxPlans) plans.clear();
  return plans[key] = std::make_shared<const Plan>(config, way, custom);
}

absl::Status bind_tensors(const DeviceContext& device, const Call& call, const Plan& plan,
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

absl::Status multiply(const char* op, const Call& call, const Stream& stream) {
  const DeviceContext& device = stream.device();
  const GemmOptions& options = call.options;
  TILEPIPE_RETURN_IF_ERROR(detail::require_arch(device, op, "sm_90a"));
  TILEPIPE_RETURN_IF_ERROR(check_tensors(call));
  TILEPIPE_ASSIGN_OR_RETURN(const int sms, detail::usable_sms(device.info().sms, options));
  const Extents expanded{call.sparse.rows(), call.sparse.cols()};
  TILEPIPE_ASSIGN_OR_RETURN(
      const detail::GroupedShape shape,
      detail::shape_of_product({"a", call.swapped ? call.dense.shape : expanded},
                               {"b", call.swapped ? expanded : call.dense.shape}, call.d, nullptr));
  TILEPIPE_ASSIGN_OR_RETURN(const detail::Fusion fusion,
                            detail::fuse(options.epilogue, shape, call.d));
  if (fusion.config.gate == Gate::kHalves) {
    return absl::UnimplementedError(absl::StrFormat(
        "%s has no gate of two halves: interleave the rows of b, and use Gate::kInterleaved", op));
  }
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_output({"d", call.d}, {call.values(), call.metadata(), call.other()}));
  if (shape.empty()) return absl::OkStatus();

  const GemmProblem problem{.given = given_by(call, fusion.config),
                            .m = shape.m,
                            .n = shape.n,
                            .k = shape.k,
                            .sms = sms,
                            .one_order = detail::needs_one_order(options),
                            .pinned = options.tiling};
  TILEPIPE_ASSIGN_OR_RETURN(
      const auto plan, plan_of(problem, best_metadata_way(call.sparse), options.epilogue.custom));
  detail::SparseParams<> p{};
  TILEPIPE_RETURN_IF_ERROR(bind_tensors(device, call, *plan, p));
  p.schedule = detail::schedule_for(plan->config.work(), shape, nullptr);
  p.epilogue = fusion.params;
  p.constant_weights = options.constant_weights && call.swapped;
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                            plan->kernel.module.kernel(device, plan->kernel.type));
  return kernel.launch(stream, detail::persistent_grid(kernel, p.schedule.tiles.count(), options),
                       p);
}

}  // namespace

absl::Status sparse_gemm(const SparseRef& a, const TensorRef& b, const TensorRef& d,
                         const Stream& stream, const GemmOptions& options) {
  return multiply("sparse_gemm", {a, b, d, options, false}, stream);
}

absl::Status sparse_linear(const TensorRef& a, const SparseRef& b, const TensorRef& d,
                           const Stream& stream, const GemmOptions& options) {
  return multiply("sparse_linear", {b, a, d, options, true}, stream);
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
