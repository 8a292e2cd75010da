#include <tilepipe/ops/gemm/detail/repack.h>

namespace tilepipe::detail {
namespace {

constexpr i64 kMostPieces = 1024;

// Whole lines of L2, so that no box of TMA straddles two.
i64 repacked_pitch(i64 length, DType type) { return round_up<i64>(length, 128 / size_of(type)); }

bool repack_transposes(const StoredOperand& operand, bool transposed) {
  return operand.order == StoredOrder::kAlongRows && !transposed;
}

// The length of each of `parts` even pieces, in whole `unit`s.
i64 piece_of(i64 extent, i64 parts, i64 unit) {
  return std::min(round_up(ceil_div(extent, parts), unit), extent);
}

// Sets the fewest pieces along K that fit, and says whether any do.
bool fit_depth(const GemmProblem& problem, GemmPlan& plan) {
  const auto fits = [&](i64 depth) {
    plan.repack->depth = depth;
    plan.config.carries = depth < problem.k;
    return plan.workspace_bytes(problem) <= problem.workspace_bytes;
  };
  if (fits(problem.k)) return true;
  if (!plan.config.can_carry() || !problem.family->is_on("sm_90a")) return false;
  const i64 unit = plan.config.tile_k();
  i64 most = 0;
  for (i64 step = std::bit_floor(static_cast<u64>(problem.k / unit)); step > 0; step /= 2) {
    if ((most + step) * unit < problem.k && fits((most + step) * unit)) most += step;
  }
  return most > 0 && fits(piece_of(problem.k, ceil_div(problem.k, most * unit), unit));
}

// The problem as it is once its operands have been repacked.
GemmProblem after_repack(const GemmProblem& problem) {
  GemmProblem inner = problem;
  GemmConfig& c = inner.given;
  // Tensor cores read 16-bit tiles either way, so those need only padding.
  const auto stays_transposed = [&](const StoredOperand& operand) {
    return size_of(c.input) == 2 && operand.order == StoredOrder::kAlongRows;
  };
  if (!c.tma_a()) c.a_transposed = stays_transposed(problem.a);
  if (!c.tma_b()) c.b_transposed = stays_transposed(problem.b) && !c.halves();
  c.tma_operands = true;
  c.copied = Copied::kBoth;
  return inner;
}

// The plan with the pieces that are best for the workspace, if any fit.
std::optional<GemmPlan> with_pieces(const GemmProblem& problem, GemmPlan plan) {
  plan.repack = {problem.m, problem.n, problem.k};
  if (plan.workspace_bytes(problem) <= problem.workspace_bytes) return plan;
  if (plan.slices > 1) return std::nullopt;

  GemmConfig& c = plan.config;
  c.windows = true;
  // Where a group's rows are is known only on the device, and a gate pairs the halves of B.
  const i64 height = i64{c.tile_m} * c.cluster_m;
  const i64 width = i64{c.tile_n} * c.cluster_n;
  const i64 most_down = c.work().clips_rows() ? 1 : ceil_div(problem.m, height);
  const i64 most_across = c.halves() ? 1 : ceil_div(problem.n, width);
  std::optional<GemmPlan> best;
  double least = 0;
  const auto more = [](i64 parts) { return parts + ceil_div<i64>(parts, 4); };
  for (i64 down = 1; down < 2 * most_down && down <= kMostPieces; down = more(down)) {
    for (i64 across = 1; across < 2 * most_across && down * across <= kMostPieces;
         across = more(across)) {
      plan.repack = {piece_of(problem.m, down, height), piece_of(problem.n, across, width)};
      if (!fit_depth(problem, plan)) continue;
      const i64 along = plan.repack->counts(problem)[2];
      const double time = problem.family->estimate(problem, plan).microseconds();
      if (down * across * along <= kMostPieces && (!best || time < least)) {
        best = plan;
        least = time;
      }
      if (along == 1) break;
    }
  }
  return best;
}

}  // namespace

void add_repacked(const GemmProblem& problem, std::vector<GemmPlan>& plans,
                  std::vector<GemmPlan> (*candidates)(const GemmProblem& repacked)) {
  if (problem.given.tma_operands || problem.k == 0 || problem.workspace_bytes == 0) return;
  for (const GemmPlan& other : candidates(after_repack(problem))) {
    if (const auto plan = with_pieces(problem, other)) plans.push_back(*plan);
  }
}

size_t repacked_bytes(i64 matrices, i64 rows, i64 depth, DType type, bool transposed) {
  if (transposed) std::swap(rows, depth);
  // In floating point, since an operand that repeats its elements can have any size.
  const double bytes = static_cast<double>(matrices) * static_cast<double>(rows) *
                       static_cast<double>(repacked_pitch(depth, type) * size_of(type));
  return static_cast<size_t>(std::min(bytes, 0x1p60));
}

TensorRef repacked_view(const TensorRef& operand, bool transposed, void* data) {
  TensorRef view = transposed ? operand.transposed() : operand;
  const i64 pitch = repacked_pitch(view.cols(), view.dtype);
  view.data = data;
  view.strides = {pitch, 1};
  if (view.rank() == 3) view.strides.insert(view.strides.begin(), view.shape[1] * pitch);
  return transposed ? view.transposed() : view;
}

KernelSpec repack_kernel(DType type, const StoredOperand& operand, bool transposed) {
  return {fused_module("ops/gemm/device/detail/repack_kernel.h", {}),
          absl::StrFormat("detail::RepackKernel<u%d, %s>", 8 * size_of(type),
                          repack_transposes(operand, transposed) ? "true" : "false")};
}

absl::StatusOr<i64> bind_repack(const DeviceContext& device, const TensorRef& from, Coord origin,
                                const TensorRef& to, const StoredOperand& operand, bool transposed,
                                RepackParams& params) {
  const MatrixAccess access{from.dtype};
  TILEPIPE_RETURN_IF_ERROR(
      bind(device, "an operand", transposed ? from.transposed() : from, access, params.from));
  TILEPIPE_RETURN_IF_ERROR(
      bind(device, "the workspace", transposed ? to.transposed() : to, access, params.to));
  const Coord tile = repack_tile(size_of(from.dtype), repack_transposes(operand, transposed));
  params.origin = transposed ? Coord{origin.col, origin.row} : origin;
  params.tiles = {ceil_div(params.to.rows, tile.row), ceil_div(params.to.cols, tile.col)};
  return i64{params.tiles.row} * params.tiles.col * params.to.batches;
}

}  // namespace tilepipe::detail
