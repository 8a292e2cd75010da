#include <algorithm>

#include <tilepipe/ops/gemm/detail/launch.h>
#include <tilepipe/pipeline/epilogue/epilogue.h>
#include <tilepipe/pipeline/epilogue/transposing_epilogue.h>

namespace tilepipe::detail {

BoundPlan::BoundPlan(const GemmProblem& problem, const GemmPlan& plan,
                     const std::optional<CustomStep>& custom)
    : plan_(plan), kernel_(kernel_of(problem, plan.config, custom)) {
  using Way = MatrixAccess::Way;
  const GemmConfig& c = plan.config;
  std::ranges::transform(problem.family->tiles(problem, c), inputs_.begin(), &StageTile::access);
  const int width = size_of(c.output);
  output_ = {
      c.output, c.tma_output ? Way::kTmaStore : Way::kThreads,
      TmaBox::of(c.swapped() ? transposed_slab_layout(c.tile_m) : slab_layout(width), width)};
}

absl::StatusOr<BoundParams> BoundPlan::bind_call(const GemmCall& call, const CheckedGemm& checked,
                                                 const DeviceContext& device) const {
  const auto& [problem, shape, epilogue] = checked;
  BoundParams params;
  TILEPIPE_RETURN_IF_ERROR(
      problem.family->bind({device, call, shape, problem, plan_.config, inputs_}, params));

  GemmParams<>& p = *params.common;
  const bool sliced = plan_.slices > 1;
  const TensorRef partials{
      call.options.workspace.data, DType::kF32, {plan_.slices, shape.m, shape.n}};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "d", sliced ? partials : call.d.values, output_, p.d));
  p.schedule = schedule_for(plan_.config.work(), shape, call.groups);
  if (sliced) p.schedule.groups = plan_.slices;
  p.schedule.zigzag = plan_.zigzag;
  p.epilogue = epilogue;
  p.constant_weights = problem.constant_weights;
  return params;
}

absl::Status BoundPlan::launch(const GemmCall& call, const BoundParams& params,
                               const Stream& stream) const {
  const GemmParams<>& p = *params.common;
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                            kernel_.module.kernel(stream.device(), kernel_.type));
  // Two blocks that could share an SM may as well land on two, so `max_sms` limits the blocks.
  const int most = call.options.max_sms > 0
                       ? std::max(call.options.max_sms / kernel.shape().cluster, 1)
                       : std::numeric_limits<int>::max();
  const auto clusters = std::min<i64>(p.schedule.most_tiles(plan_.config.work()), most);
  TILEPIPE_RETURN_IF_ERROR(kernel.launch_bytes(stream,
                                               kernel.persistent_blocks(static_cast<int>(clusters)),
                                               {reinterpret_cast<const u8*>(&p), params.bytes}));
  if (plan_.slices == 1) return absl::OkStatus();
  // A tile workspace, with its tiles outermost in memory so that TMA can store them.
  const TensorRef slots{call.options.workspace.data,
                        DType::kF32,
                        {p.d.rows, p.d.cols, plan_.slices},
                        {p.d.row_stride, 1, p.d.batch_stride}};
  return finalize_tile_workspace(slots, true, call.d.values, stream);
}

}  // namespace tilepipe::detail
