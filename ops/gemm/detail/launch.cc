#include <algorithm>

#include <tilepipe/ops/detail/spelling.h>
#include <tilepipe/ops/gemm/detail/launch.h>
#include <tilepipe/ops/gemm/detail/repack.h>
#include <tilepipe/ops/gemm/device/detail/slice_sum_kernel.h>
#include <tilepipe/pipeline/epilogue/epilogue.h>
#include <tilepipe/pipeline/epilogue/transposing_epilogue.h>

namespace tilepipe::detail {

// The launches of one call, in order.
class BoundPlan::Binder {
 public:
  Binder(const BoundPlan& bound, const GemmCall& call, const CheckedGemm& checked,
         const DeviceContext& device)
      : bound_(bound),
        plan_(bound.plan_),
        work_(plan_.config.work()),
        call_(call),
        checked_(checked),
        device_(device),
        workspace_(plan_.workspace(checked.problem)),
        schedule_(schedule_for(work_, checked.shape, call.groups, plan_.band_rows)) {
    if (plan_.slices > 1) schedule_.groups = plan_.slices;
    schedule_.zigzag = plan_.zigzag;
  }

  absl::StatusOr<BoundCall> bind_all() && {
    if (plan_.split_tail) TILEPIPE_RETURN_IF_ERROR(split_tail());
    TILEPIPE_RETURN_IF_ERROR(plan_.repack ? add_pieces() : add_product(call_, schedule_));
    if (plan_.slices > 1) TILEPIPE_RETURN_IF_ERROR(add_slice_sum());
    return std::move(result_);
  }

 private:
  // What the workspace holds of an operand.
  struct Piece {
    GemmOperand operand;
    Coord origin = {};
    bool filled = false;
  };

  u8* in_workspace(size_t offset) const {
    return static_cast<u8*>(call_.options.workspace.data) + offset;
  }
  // TMA stores whole pieces of 16 bytes.
  TensorRef slices() const {
    return {in_workspace(0),
            DType::kF32,
            {plan_.slices, checked_.shape.m, round_up<i64>(checked_.shape.n, 4)}};
  }
  // Two blocks that could share an SM may as well land on two, so `max_sms` limits the blocks.
  i64 most_clusters() const {
    if (call_.options.max_sms == 0 && !plan_.split_tail) return std::numeric_limits<int>::max();
    const int blocks = plan_.split_tail ? checked_.problem.sms : call_.options.max_sms;
    return std::max(blocks / work_.cluster.size(), 1);
  }

  absl::Status split_tail() {
    const KernelSpec& spec = bound_.kernel_;
    TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, spec.module.kernel(device_, spec.type));
    const int blocks = kernel.persistent_blocks(static_cast<int>(most_clusters()));
    schedule_.tail =
        TailSplit::of(schedule_.tiles.count(), blocks / work_.cluster.size(), schedule_.k_tiles);
    if (schedule_.tail.tiles > 0)
      result_.cleared = {in_workspace(workspace_.sums), workspace_.flags};
    return absl::OkStatus();
  }

  absl::Status add_product(const GemmCall& call, const WorkSchedule& schedule, Coord a_origin = {},
                           Coord b_origin = {}) {
    const auto& [problem, shape, epilogue] = checked_;
    BoundParams params;
    TILEPIPE_RETURN_IF_ERROR(problem.family->bind(
        {device_, call, shape, problem, plan_.config, bound_.inputs_}, params));
    GemmParams<>& p = *params.common;
    TILEPIPE_RETURN_IF_ERROR(
        bind(device_, "d", plan_.slices > 1 ? slices() : call.d.values, bound_.output_, p.d));
    // A sparse product has its 2:4 operand first.
    const bool weights_first = problem.family == &kSparseFamily && plan_.config.swapped();
    if (plan_.evict_weights) (weights_first ? p.a : p.b).policy = isa::L2Policy::kEvictFirst;
    p.schedule = schedule;
    p.epilogue = epilogue;
    p.constant_weights = problem.constant_weights && !bound_.repack_b_;
    p.lead = plan_.lead;
    p.a_origin = a_origin;
    p.b_origin = b_origin;
    p.carry = {{reinterpret_cast<u64>(call.options.workspace.data)},
               {reinterpret_cast<u64>(result_.cleared.data)}};
    const bool steals = plan_.config.steals;
    const i64 clusters =
        std::min(schedule.most_tiles(work_), most_clusters() / (steals ? work_.cluster.size() : 1));
    result_.launches.push_back({&bound_.kernel_, std::move(params.common), params.bytes,
                                steals ? clusters * work_.cluster.size() : clusters, !steals});
    return absl::OkStatus();
  }

  // Repacks `size` of an operand from `origin` on, unless that is done already.
  absl::Status add_repack(bool is_a, Coord origin, Coord size, Piece& piece) {
    const std::optional<KernelSpec>& kernel = is_a ? bound_.repack_a_ : bound_.repack_b_;
    if (!kernel || (piece.filled && piece.origin == origin)) return absl::OkStatus();
    const TensorRef& whole = (is_a ? call_.a : call_.b).values;
    const auto cut = [](const TensorRef& tensor, int dimension, i64 first, i64 count) {
      return tensor.slice(dimension, first, std::min(first + count, tensor.shape[dimension]));
    };
    const TensorRef from = cut(cut(whole, whole.rank() - 2, origin.row, size.row), whole.rank() - 1,
                               origin.col, size.col);
    const bool transposed = is_a ? plan_.config.a_transposed : plan_.config.b_transposed;
    piece.operand.values =
        repacked_view(from, transposed, in_workspace(workspace_.sums + (is_a ? 0 : workspace_.a)));
    piece.origin = origin;
    piece.filled = true;
    auto params = std::make_shared<RepackParams>();
    TILEPIPE_ASSIGN_OR_RETURN(
        const i64 blocks,
        bind_repack(device_, whole, origin, piece.operand.values,
                    is_a ? checked_.problem.a : checked_.problem.b, transposed, *params));
    params->has_padding = work_.has_counts();
    result_.launches.push_back({&*kernel, std::move(params), sizeof(RepackParams), blocks});
    return absl::OkStatus();
  }

  absl::Status add_pieces() {
    const Coord size{static_cast<int>(plan_.repack->rows), static_cast<int>(plan_.repack->cols)};
    const auto depth = static_cast<int>(plan_.repack->depth);
    const auto [down, across, along] = plan_.repack->counts(checked_.problem);
    Piece a{call_.a};
    Piece b{call_.b};
    for (i64 i = 0; i < down * across * along; ++i) {
      const Coord corner{static_cast<int>(i / along / across) * size.row,
                         static_cast<int>(i / along % across) * size.col};
      const int k = static_cast<int>(i % along) * depth;
      TILEPIPE_RETURN_IF_ERROR(add_repack(true, {corner.row, k}, {size.row, depth}, a));
      TILEPIPE_RETURN_IF_ERROR(add_repack(false, {corner.col, k}, {size.col, depth}, b));
      TILEPIPE_RETURN_IF_ERROR(
          add_product({a.operand, b.operand, call_.d, call_.groups, call_.options},
                      schedule_.window(work_, corner, size, k, depth), a.origin, b.origin));
    }
    return absl::OkStatus();
  }

  absl::Status add_slice_sum() {
    const TensorRef& d = call_.d.values;
    auto params = std::make_shared<SliceSumParams>();
    TILEPIPE_RETURN_IF_ERROR(
        bind(device_, "the workspace", slices(), {DType::kF32}, params->slices));
    TILEPIPE_RETURN_IF_ERROR(bind(device_, "d", d, {d.dtype}, params->d));
    params->epilogue = checked_.epilogue;
    constexpr Coord kBlock = SliceSumParams::kBlock;
    const i64 blocks = ceil_div<i64>(d.rows(), kBlock.row) * ceil_div<i64>(d.cols(), kBlock.col);
    result_.launches.push_back(
        {&*bound_.slice_sum_, std::move(params), sizeof(SliceSumParams), blocks});
    return absl::OkStatus();
  }

  const BoundPlan& bound_;
  const GemmPlan& plan_;
  WorkShape work_;
  const GemmCall& call_;
  const CheckedGemm& checked_;
  const DeviceContext& device_;
  Workspace workspace_;
  WorkSchedule schedule_;
  BoundCall result_;
};

BoundPlan::BoundPlan(const GemmProblem& problem, const GemmPlan& plan,
                     const std::optional<CustomStep>& custom)
    : plan_(plan), kernel_(kernel_of(problem, plan.config, custom)) {
  using Way = MatrixAccess::Way;
  const GemmConfig& c = plan.config;
  const GemmConfig& given = problem.given;
  if (plan.repack && !given.tma_a()) repack_a_ = repack_kernel(c.input, problem.a, c.a_transposed);
  if (plan.repack && !given.tma_b()) repack_b_ = repack_kernel(c.input, problem.b, c.b_transposed);
  if (plan.slices > 1) {
    slice_sum_ = {
        fused_module("ops/gemm/device/detail/slice_sum_kernel.h", custom),
        absl::StrCat("detail::SliceSum<", spelling_of(given.output), ", EpilogueConfig",
                     spelling_of(given.epilogue), custom ? ", " + custom->type : "", ">")};
  }
  std::ranges::transform(problem.family->tiles(problem, c), inputs_.begin(), &StageTile::access);
  const int width = size_of(c.output);
  output_ = {
      c.output,
      !c.tma_output     ? Way::kThreads
      : c.ragged_output ? Way::kRaggedStore
                        : Way::kTmaStore,
      TmaBox::of(c.swapped() ? transposed_slab_layout(c.tile_m) : slab_layout(width), width)};
}

std::vector<KernelSpec> BoundPlan::kernels() const {
  std::vector<KernelSpec> all{kernel_};
  for (const std::optional<KernelSpec>& other : {repack_a_, repack_b_, slice_sum_}) {
    if (other) all.push_back(*other);
  }
  return all;
}

absl::StatusOr<BoundCall> BoundPlan::bind_call(const GemmCall& call, const CheckedGemm& checked,
                                               const DeviceContext& device) const {
  return Binder(*this, call, checked, device).bind_all();
}

absl::Status BoundCall::launch(const Stream& stream) const {
  if (cleared.bytes > 0) TILEPIPE_RETURN_IF_ERROR(stream.fill(cleared.data, 0, cleared.bytes));
  for (const auto& [spec, params, bytes, blocks, persistent] : launches) {
    TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                              spec->module.kernel(stream.device(), spec->type));
    TILEPIPE_RETURN_IF_ERROR(kernel.launch_bytes(
        stream, persistent ? kernel.persistent_blocks(static_cast<int>(blocks)) : blocks,
        {static_cast<const u8*>(params.get()), bytes}));
  }
  return absl::OkStatus();
}

}  // namespace tilepipe::detail
