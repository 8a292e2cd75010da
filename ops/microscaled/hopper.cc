#include <array>
#include <memory>

#include <tilepipe/ops/gemm/launch.h>
#include <tilepipe/ops/microscaled/binding.h>
#include <tilepipe/ops/microscaled/hopper.h>
#include <tilepipe/ops/microscaled/hopper_kernel.h>
#include <tilepipe/ops/plan_cache.h>

namespace tilepipe::detail {
namespace {

using Way = MatrixAccess::Way;

// A plan with all that its launches share. The boxes come from the layouts of the kernel's tiles.
struct Bound {
  UnpackingPlan plan;
  KernelSpec kernel;
  MatrixAccess tokens;
  MatrixAccess values;
  MatrixAccess scales;
  MatrixAccess d;

  Bound(const UnpackingPlan& chosen, const std::optional<CustomStep>& custom)
      : plan(chosen), kernel(unpacking_kernel(plan, custom)) {
    const auto& [c, u] = plan;
    const auto access = [](DType type, bool by_tma, const Layout& tile) {
      return MatrixAccess{type, by_tma ? Way::kTmaLoad : Way::kThreads,
                          TmaBox::of(tile, size_of(type))};
    };
    tokens = access(DType::kBf16, u.tma_tokens, c.stored_layout(c.tile_m, false));
    values = access(
        DType::kU8, u.tma_values,
        u.packed ? packed_band_layout(u.weights) : stored_values_layout(u.weights, c.tile_n));
    scales = access(u.tma_scales ? DType::kU32 : DType::kU8, u.tma_scales,
                    scale_atoms_layout(kWeightStageCols / block_of(u.weights)));
    d = output_access(c);
  }
};

// All that a plan depends on, beside a custom step.
struct Key {
  UnpackingPlan given;
  std::array<i64, 6> sizes;
  bool one_order;
  GemmTiling pinned;

  friend bool operator==(const Key&, const Key&) = default;
  template <class H> friend H AbslHashValue(H state, const Key& key) {
    return H::combine(std::move(state), key.sizes, key.given.unpacking.weights);
  }
};

absl::StatusOr<std::shared_ptr<const Bound>> remembered(const UnpackingPlan& given,
                                                        const GroupedShape& shape, int sms,
                                                        const GemmOptions& options) {
  static PlanCache<Key, Bound> plans;
  const Key key{given,
                {shape.m, shape.n, shape.k, shape.groups, shape.expected_count, sms},
                needs_one_order(options),
                options.tiling};
  return plans.find_or_make(key, options.epilogue.custom, [&]() -> absl::StatusOr<Bound> {
    TILEPIPE_ASSIGN_OR_RETURN(const UnpackingPlan plan,
                              choose_unpacking(given, shape, sms, options));
    return Bound(plan, options.epilogue.custom);
  });
}

// Interleaved scales as `TmaScales` takes them, if they lie so that it can.
std::optional<TensorRef> atoms_of(const MicroRef& weights) {
  const TensorRef& scales = weights.scales;
  const i64 bands = weights.batches() * scales.rows();
  if (weights.scale_layout != ScaleLayout::kInterleaved || !fits_tma(scales, Way::kTmaLoad) ||
      bands > kMaxMatrixExtent / kScaleAtomRows) {
    return std::nullopt;
  }
  const i64 step = scales.rows() > 1 ? scales.strides.end()[-2] : scales.strides[0];
  if (weights.batches() > 1 && scales.strides[0] != scales.rows() * step) return std::nullopt;
  return TensorRef{scales.data,
                   DType::kU32,
                   {bands, scales.cols() / kScaleAtomBytes, kScaleAtomWords},
                   {step / 4, kScaleAtomWords, 1}};
}

// With the shared operand of a batch repeated.
MicroRef repeated(const MicroRef& tensor, const GroupedShape& shape) {
  MicroRef bytes = as_bytes(tensor);
  bytes.values = as_bound(bytes.values, false, shape);
  bytes.scales = as_bound(bytes.scales, false, shape);
  return bytes;
}

absl::StatusOr<std::shared_ptr<const Bound>> bound_for(const UnpackingCall& call,
                                                       const TensorRef& d,
                                                       const DeviceContext& device,
                                                       const GemmOptions& options) {
  const bool widens = call.micro_tokens != nullptr;
  const bool packed = call.packed != nullptr;
  UnpackingPlan given{{.output = d.dtype,
                       .grouping = call.shape.grouping,
                       .tma_output = fits_tma(d, Way::kTmaStore),
                       .epilogue = call.fusion.config},
                      {.weights = call.format,
                       .packed = packed,
                       .tma_values = packed || fits_tma(call.stored->values, Way::kTmaLoad),
                       .tma_scales = packed || atoms_of(*call.stored).has_value(),
                       .tma_tokens = !widens && fits_tma(*call.plain_tokens, Way::kTmaLoad),
                       .widens_tokens = widens,
                       .tokens = widens ? call.micro_tokens->format : call.format}};
  // A transposed tile loads no pairs, so this must not tell kernels apart.
  given.gemm.epilogue.paired = true;
  TILEPIPE_ASSIGN_OR_RETURN(const int sms, usable_sms(device.info().sms, options));
  return remembered(given, call.shape, sms, options);
}

}  // namespace

absl::StatusOr<std::string> explain_sm90(const UnpackingCall& call, const TensorRef& d,
                                         const DeviceContext& device, const GemmOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(const auto bound, bound_for(call, d, device, options));
  const UnpackingConfig& u = bound->plan.unpacking;
  const auto by_threads = [](bool by_tma, const char* what) {
    return by_tma ? "" : absl::StrFormat("threads, not TMA, load %s\n", what);
  };
  return absl::StrCat(to_string(GemmPlan{bound->plan.gemm}.tiling()),
                      "\nbecause a model of an H100 ranks it first for ",
                      u.packed ? "packed " : "stored ", name_of(u.weights), " weights\n",
                      by_threads(u.tma_tokens, "a"), by_threads(u.tma_values, "b's values"),
                      by_threads(u.tma_scales, "b's scales"), bound->kernel.type, "\n");
}

absl::Status microscaled_gemm_sm90(const UnpackingCall& call, const TensorRef& d,
                                   const Groups* groups, const Stream& stream,
                                   const GemmOptions& options) {
  const DeviceContext& device = stream.device();
  const GroupedShape& shape = call.shape;
  const bool widens = call.micro_tokens != nullptr;
  const bool packed = call.packed != nullptr;
  const MicroRef stored = packed ? MicroRef{} : repeated(*call.stored, shape);
  const TensorRef& values = packed ? call.packed->blocks.view() : stored.values;
  const std::optional<TensorRef> atoms = packed ? std::nullopt : atoms_of(*call.stored);

  TILEPIPE_ASSIGN_OR_RETURN(const auto bound, bound_for(call, d, device, options));
  const UnpackingPlan& plan = bound->plan;

  UnpackingParams<> p{};
  TILEPIPE_RETURN_IF_ERROR(
      widens ? bind_micro(device, repeated(*call.micro_tokens, shape), p.micro_tokens)
             : bind(device, "a", as_bound(*call.plain_tokens, false, shape), bound->tokens, p.a));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "b.values", values, bound->values, p.b));
  if (!packed) {
    p.scales.layout = stored.scale_layout;
    TILEPIPE_RETURN_IF_ERROR(
        bind(device, "b.scales", atoms ? *atoms : stored.scales, bound->scales, p.scales.matrix));
  }
  TILEPIPE_RETURN_IF_ERROR(bind(device, "d", d, bound->d, p.d));
  const i64 padded_rows = round_up<i64>(shape.n, kScaleAtomRows);
  const bool stacked =
      packed ? values.shape[0] * kScaleAtomRows > padded_rows : atoms && call.stored->batches() > 1;
  p.batch_rows = stacked ? static_cast<int>(padded_rows) : 0;
  p.schedule = schedule_for(plan.gemm.work(), shape, groups);
  p.epilogue = call.fusion.params;
  // The kernel before may be writing the counts.
  p.constant_weights = call.constant_weights && groups == nullptr && plan.unpacking.only_tma();

  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                            bound->kernel.module.kernel(device, bound->kernel.type));
  return kernel.launch(
      stream, persistent_grid(kernel, p.schedule.most_tiles(plan.gemm.work()), options), p);
}

}  // namespace tilepipe::detail
