#include <tilepipe/ops/gemm/launch.h>
#include <tilepipe/pipeline/epilogue.h>
#include <tilepipe/pipeline/transposing_epilogue.h>

namespace tilepipe::detail {
namespace {

using Way = MatrixAccess::Way;

// The boxes come from the same layouts as the kernel's tiles. Working them out takes microseconds.
TmaBox box_of(const Layout& tile, DType type, int blocks) {
  return TmaBox::of(tile, size_of(type), blocks);
}

}  // namespace

MatrixAccess output_access(const GemmConfig& c) {
  const Layout slab =
      c.swapped() ? transposed_slab_layout(c.tile_m) : slab_layout(size_of(c.output));
  return {c.output, c.tma_output ? Way::kTmaStore : Way::kThreads, box_of(slab, c.output, 1)};
}

BoundPlan::BoundPlan(const GemmPlan& chosen, const std::optional<CustomStep>& custom)
    : plan(chosen),
      kernel{fused_module(gemm_header(plan.config), custom),
             gemm_kernel_type(plan.config, custom ? custom->type : "")} {
  const GemmConfig& c = plan.config;
  const Way operands = c.tma_operands ? Way::kTmaLoad : Way::kThreads;
  const Way scales = c.tma_scales ? Way::kTmaLoad : Way::kThreads;
  const int parts = c.halves() ? 2 : 1;
  a_ = {c.input, operands, box_of(c.stored_layout(c.tile_m, c.a_transposed), c.input, c.cluster_n)};
  b_ = {c.input_b, operands,
        box_of(c.stored_layout(c.tile_n / parts, c.b_transposed), c.input_b, c.cluster_m)};
  d_ = output_access(c);
  sfa_ = {DType::kF32, scales, box_of(c.sfa_layout(), DType::kF32, 1)};
  sfb_ = {DType::kF32, scales,
          box_of(c.halves() ? b_scale_layout(kScaleBlock) : c.sfb_layout(), DType::kF32, 1)};
}

absl::StatusOr<GemmParams<>> BoundPlan::bind_call(const GemmCall& call, const CheckedGemm& checked,
                                                  const DeviceContext& device) const {
  const GemmConfig& c = plan.config;
  const GroupedShape& shape = checked.shape;
  GemmParams<> p{};
  const auto bind_input = [&](const char* name, const TensorRef& tensor, bool transposed,
                              const MatrixAccess& access, MatrixHandle& matrix) {
    TensorRef bound = as_bound(tensor, transposed, shape);
    bound.dtype = access.dtype;  // An f32 operand is multiplied as tf32.
    return bind(device, name, bound, access, matrix);
  };
  TILEPIPE_RETURN_IF_ERROR(bind_input("a", call.a.values, c.a_transposed, a_, p.a));
  TILEPIPE_RETURN_IF_ERROR(bind_input("b", call.b.values, c.b_transposed, b_, p.b));
  if (c.scaled()) {
    TILEPIPE_RETURN_IF_ERROR(bind_input("a.scales", *call.a.scales, true, sfa_, p.sfa));
    TILEPIPE_RETURN_IF_ERROR(
        bind_input("b.scales", *call.b.scales, c.summing == Summing::kLineScales, sfb_, p.sfb));
  }
  const bool sliced = plan.slices > 1;
  const TensorRef partials{
      call.options.workspace.data, DType::kF32, {plan.slices, shape.m, shape.n}};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "d", sliced ? partials : call.d.values, d_, p.d));
  p.schedule = schedule_for(c.work(), shape, call.groups);
  if (sliced) p.schedule.groups = plan.slices;
  p.schedule.zigzag = plan.zigzag;
  p.epilogue = checked.epilogue;
  p.constant_weights = checked.problem.constant_weights;
  return p;
}

absl::Status BoundPlan::launch(const GemmCall& call, const GemmParams<>& p,
                               const Stream& stream) const {
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel loaded,
                            kernel.module.kernel(stream.device(), kernel.type));
  TILEPIPE_RETURN_IF_ERROR(loaded.launch(
      stream, persistent_grid(loaded, p.schedule.most_tiles(plan.config.work()), call.options), p));
  if (plan.slices == 1) return absl::OkStatus();
  // A tile workspace, with its tiles outermost in memory so that TMA can store them.
  const TensorRef slots{call.options.workspace.data,
                        DType::kF32,
                        {p.d.rows, p.d.cols, plan.slices},
                        {p.d.row_stride, 1, p.d.batch_stride}};
  return finalize_tile_workspace(slots, true, call.d.values, stream);
}

}  // namespace tilepipe::detail
