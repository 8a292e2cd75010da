#include <algorithm>
#include <climits>

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/experts/detail/layer.h>
#include <tilepipe/ops/experts/device/detail/combine_kernel.h>
#include <tilepipe/ops/experts/device/detail/dispatch_kernel.h>
#include <tilepipe/ops/experts/device/detail/gate_kernel.h>
#include <tilepipe/ops/gemm/detail/fusion.h>
#include <tilepipe/ops/gemm/planning.h>

namespace tilepipe {
namespace detail {
namespace {

// Up to so many rows for each expert, the kernel for few tokens gains more than a launch for the
// gate costs. The cost model puts that point at about 32 on all three architectures.
constexpr i64 kFewTokensEach = 32;

const Module& expert_module() {
  static const Module kModule =
      Module::built_in("experts",
                       "#include <tilepipe/ops/experts/device/detail/combine_kernel.h>\n"
                       "#include <tilepipe/ops/experts/device/detail/dispatch_kernel.h>\n"
                       "#include <tilepipe/ops/experts/device/detail/gate_kernel.h>\n"
                       "using namespace tilepipe;");
  return kModule;
}

// Whether the kernels for many tokens can apply a gate that the one for few cannot, and still load
// the weights by TMA.
bool wide_tiles_can_gate(const Experts& experts, const LayerSizes& sizes, bool powers_of_two) {
  const auto by_tma = [](const TensorRef& t) { return fits_tma(t, MatrixAccess::Way::kTmaLoad); };
  const GemmOperand& up = experts.up;
  const bool requantizes = experts.down.format().is_block_fp8();
  if (up.format().is_plain()) return !requantizes && by_tma(up.values);
  // An epilogue does not round its scales up.
  return up.format() == Format::fp8(Fp8Block::k128x128) && by_tma(up.values) &&
         !(requantizes && powers_of_two) &&
         (experts.gate == Gate::kInterleaved || sizes.inner % kScaleBlock == 0);
}

// The gates, or the values, among the columns of a matrix that has both.
TensorRef side_of(const TensorRef& both, Gate gate, bool values) {
  const i64 inner = both.cols() / 2;
  if (gate == Gate::kHalves) return both.slice(1, values ? inner : 0, values ? 2 * inner : inner);
  return {both.slice(1, values ? 1 : 0, 2).data,
          both.dtype,
          {both.rows(), inner},
          {both.strides[0], 2 * both.strides[1]}};
}

// The launches of a checked call that has tokens.
class ExpertLaunches {
 public:
  ExpertLaunches(const LayerCall& call, const LayerSizes& sizes, const LayerWorkspace& workspace)
      : call_(call),
        experts_(call.experts),
        sizes_(sizes),
        workspace_(workspace),
        expected_count_(ceil_div(sizes.choices(), std::max(experts_.total_experts,
                                                           experts_.first_expert + sizes.experts))),
        fused_(is_always_fused(experts_) ||
               (expected_count_ > kFewTokensEach && !call.options.batch_invariant &&
                wide_tiles_can_gate(experts_, sizes, call.options.power_of_two_scales))) {}

  absl::Status launch(const Stream& stream) const {
    TILEPIPE_RETURN_IF_ERROR(dispatch(stream));
    TILEPIPE_RETURN_IF_ERROR(in_context("the product by experts.up", up().launch(stream)));
    if (!fused_) TILEPIPE_RETURN_IF_ERROR(gate(stream));
    TILEPIPE_RETURN_IF_ERROR(in_context("the product by experts.down", down().launch(stream)));
    return combine(stream);
  }

  absl::StatusOr<std::vector<KernelSpec>> kernels(const std::string& arch, int sms) const {
    std::vector<KernelSpec> all{{expert_module(), dispatch_type()},
                                {expert_module(), combine_type()}};
    if (!fused_) all.push_back({expert_module(), gate_type()});
    for (const Product& product : {up(), down()}) {
      TILEPIPE_ASSIGN_OR_RETURN(const std::vector<KernelSpec> kernels,
                                gemm_kernels(product.arguments, arch, sms, product.options));
      for (const KernelSpec& kernel : kernels) {
        if (std::ranges::count(all, kernel.type, &KernelSpec::type) == 0) all.push_back(kernel);
      }
    }
    return all;
  }

 private:
  struct Product {
    GemmArguments arguments;
    GemmOptions options;

    absl::Status launch(const Stream& stream) const {
      const auto& [a, b, d, groups] = arguments;
      return grouped_gemm(a, b, d, *groups, stream, options);
    }
  };

  bool rounds_scales(const GemmOperand& a) const {
    return call_.options.power_of_two_scales && a.format().is_block_fp8();
  }

  // With no workspace of its own, a product is one launch.
  Product product(const GemmOperand& a, const GemmOperand& b, const GemmOperand& d,
                  GemmEpilogue epilogue) const {
    return {
        {a, b, d,
         Groups{.counts = workspace_.counts, .expected_count = static_cast<int>(expected_count_)}},
        {.epilogue = std::move(epilogue),
         .batch_invariant = call_.options.batch_invariant,
         .max_sms = call_.options.max_sms,
         .power_of_two_scales = rounds_scales(a)}};
  }

  Product up() const {
    if (fused_) {
      GemmEpilogue steps = gate_steps(experts_);
      steps.bias = experts_.up_bias;
      return product(workspace_.gathered, experts_.up, workspace_.activated, std::move(steps));
    }
    // A product has one tensor scale, so the gate kernel applies both of two.
    GemmOperand weights = experts_.up;
    if (experts_.value_tensor_scale) weights.tensor_scale = workspace_.one;
    return product(workspace_.gathered, weights, workspace_.sums, {});
  }

  Product down() const {
    return product(workspace_.activated, experts_.down, workspace_.results,
                   {.bias = experts_.down_bias});
  }

  // The last two arguments of a kernel that writes the A of a product.
  std::string staged_type(const GemmOperand& a) const {
    return name_of(a.values.dtype) + (rounds_scales(a) ? ", true" : ", false");
  }
  std::string dispatch_type() const {
    return absl::StrFormat("detail::ExpertDispatch<%s, %s, %s>", name_of(call_.tokens.dtype),
                           name_of(call_.ids.dtype), staged_type(workspace_.gathered));
  }
  std::string gate_type() const {
    // The kernel gets the two sides as views, so one serves both kinds of gate.
    const EpilogueConfig steps{.activation = experts_.activation,
                               .gate = Gate::kHalves,
                               .limit_gate = experts_.activation != Activation::kClampedSwiglu &&
                                             is_gate_limited(gate_steps(experts_)).value_or(false)};
    return absl::StrFormat("detail::ExpertGate<EpilogueConfig%s, %s>", spelling_of(steps),
                           staged_type(workspace_.activated));
  }
  std::string combine_type() const {
    const DType out = call_.out.dtype;
    return absl::StrFormat("detail::ExpertCombine<%s, %s>", name_of(call_.tokens.dtype),
                           out == DType::kF32 ? "float" : name_of(out));
  }

  Routes routes() const {
    return {{bit_cast<u64>(workspace_.rows.data)},
            {bit_cast<u64>(workspace_.local_experts.data)},
            {bit_cast<u64>(workspace_.weights.data)}};
  }

  static absl::Status bind_view(const Stream& stream, const TensorRef& tensor, MatrixHandle& to) {
    return bind(stream.device(), "a tensor of the layer", tensor, {tensor.dtype}, to);
  }
  static absl::Status bind_view(const Stream& stream, const TensorRef& tensor, AnyFloats& to) {
    to.type = tensor.dtype;
    return bind_view(stream, tensor, to.handle);
  }
  static absl::Status bind_view(const Stream& stream, const GemmOperand& a, StagedRows& to) {
    TILEPIPE_RETURN_IF_ERROR(bind_view(stream, a.values, to.values));
    return a.scales ? bind_view(stream, *a.scales, to.scales) : absl::OkStatus();
  }

  template <class Params>
  static absl::Status start(const std::string& type, i64 blocks, const Params& params,
                            const Stream& stream) {
    TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, expert_module().kernel(stream.device(), type));
    return kernel.launch(stream, blocks, params);
  }

  absl::Status dispatch(const Stream& stream) const {
    // Each block reads all the ids, so there is at most one to an SM. Where the tokens are fewer,
    // strips of their columns make up the rest.
    constexpr i64 kLeastStripRuns = 4;
    const int most = call_.options.max_sms;
    const i64 sms = std::min(stream.device().info().sms, most > 0 ? most : INT_MAX);
    const i64 slice_tokens = ceil_div(sizes_.tokens, sms);
    const i64 slices = ceil_div(sizes_.tokens, slice_tokens);
    const i64 runs = ceil_div<i64>(sizes_.hidden, DispatchParams::kRunCols);
    const i64 strip_runs = std::min(std::max(ceil_div(runs, sms / slices), kLeastStripRuns), runs);

    DispatchParams p{};
    TILEPIPE_RETURN_IF_ERROR(bind_view(stream, call_.tokens, p.tokens));
    TILEPIPE_RETURN_IF_ERROR(bind_view(stream, call_.ids, p.ids));
    TILEPIPE_RETURN_IF_ERROR(bind_view(stream, call_.weights, p.weights));
    TILEPIPE_RETURN_IF_ERROR(bind_view(stream, workspace_.gathered, p.gathered));
    p.routes = routes();
    p.counts = {bit_cast<u64>(workspace_.counts.data)};
    p.one = {bit_cast<u64>(workspace_.one.data)};
    p.first_expert = experts_.first_expert;
    p.experts = static_cast<int>(sizes_.experts);
    p.slice_tokens = static_cast<int>(slice_tokens);
    p.strips = static_cast<int>(ceil_div(runs, strip_runs));
    p.strip_runs = static_cast<int>(strip_runs);
    return start(dispatch_type(), slices * p.strips, p, stream);
  }

  absl::Status gate(const Stream& stream) const {
    GateParams p{};
    for (const bool values : {false, true}) {
      GateParams::Side& side = values ? p.values : p.gates;
      TILEPIPE_RETURN_IF_ERROR(
          bind_view(stream, side_of(workspace_.sums, experts_.gate, values), side.sums));
      if (const auto& bias = experts_.up_bias)
        TILEPIPE_RETURN_IF_ERROR(
            bind_view(stream, side_of(*bias, experts_.gate, values), side.bias));
      if (const auto& own = experts_.value_tensor_scale)
        side.scale = step_input(values ? *own : *experts_.up.tensor_scale);
    }
    TILEPIPE_RETURN_IF_ERROR(bind_view(stream, workspace_.activated, p.activated));
    p.routes = routes();
    p.gate_limit = experts_.gate_limit;
    p.strips = static_cast<int>(ceil_div<i64>(sizes_.inner, GateParams::kStripCols));
    return start(gate_type(), sizes_.choices() * p.strips, p, stream);
  }

  absl::Status combine(const Stream& stream) const {
    CombineParams p{};
    TILEPIPE_RETURN_IF_ERROR(bind_view(stream, workspace_.results, p.results));
    TILEPIPE_RETURN_IF_ERROR(bind_view(stream, call_.out, p.out));
    p.routes = routes();
    p.top_k = static_cast<int>(sizes_.top_k);
    p.strips = static_cast<int>(ceil_div<i64>(sizes_.hidden, CombineParams::kStripCols));
    return start(combine_type(), sizes_.tokens * p.strips, p, stream);
  }

  const LayerCall& call_;
  const Experts& experts_;
  const LayerSizes& sizes_;
  const LayerWorkspace& workspace_;
  i64 expected_count_;  // Of an expert's rows, if all are chosen alike.
  bool fused_;          // Whether the first product applies the gate.
};

}  // namespace
}  // namespace detail

absl::Status expert_layer(const TensorRef& tokens, const TensorRef& ids, const TensorRef& weights,
                          const Experts& experts, const TensorRef& out, const Stream& stream,
                          const ExpertLayerOptions& options) {
  const detail::LayerCall call{tokens, ids, weights, experts, out, options};
  TILEPIPE_ASSIGN_OR_RETURN(const detail::LayerSizes sizes,
                            detail::check_layer(call, stream.device().info().arch));
  const auto workspace =
      detail::LayerWorkspace::at(options.workspace.data, sizes, experts, tokens.dtype);
  TILEPIPE_RETURN_IF_ERROR(detail::check_layer_memory(call, workspace.bytes));
  if (sizes.tokens == 0) return absl::OkStatus();
  return detail::ExpertLaunches(call, sizes, workspace).launch(stream);
}

absl::StatusOr<size_t> expert_layer_workspace_bytes(i64 tokens, i64 top_k, const Experts& experts) {
  TILEPIPE_ASSIGN_OR_RETURN(const auto sizes, detail::LayerSizes::of(tokens, top_k, experts));
  return detail::LayerWorkspace::at(nullptr, sizes, experts, DType::kBf16).bytes;
}

absl::StatusOr<std::vector<KernelSpec>> expert_layer_kernels(
    const TensorRef& tokens, const TensorRef& ids, const TensorRef& weights, const Experts& experts,
    const TensorRef& out, const std::string& arch, int sms, const ExpertLayerOptions& options) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string target, detail::target_of(arch));
  if (sms < 1) return bad_argument("sms is %d; it must be positive", sms);
  const detail::LayerCall call{tokens, ids, weights, experts, out, options};
  TILEPIPE_ASSIGN_OR_RETURN(const detail::LayerSizes sizes, detail::check_layer(call, target));
  if (sizes.tokens == 0) return std::vector<KernelSpec>();
  // Nothing is launched, so any address that no tensor has will do.
  const auto workspace =
      detail::LayerWorkspace::at(bit_cast<void*>(u64{1} << 62), sizes, experts, tokens.dtype);
  return detail::ExpertLaunches(call, sizes, workspace).kernels(target, sms);
}

}  // namespace tilepipe
