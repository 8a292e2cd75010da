#include <algorithm>
#include <bit>

#include <tilepipe/ops/gemm/detail/family.h>
#include <tilepipe/pipeline/epilogue/cluster_sum.h>
#include <tilepipe/pipeline/epilogue/transposing_epilogue.h>

namespace tilepipe::detail {

bool are_partners(DType a, DType b) {
  const auto kind = [](DType type) {
    return is_fp8(type) ? DType::kE4m3 : type == DType::kU8 ? DType::kI8 : as_multiplied(type);
  };
  constexpr std::array kKinds{DType::kBf16, DType::kF16, DType::kTf32, DType::kE4m3, DType::kI8};
  return kind(a) == kind(b) && std::ranges::count(kKinds, kind(a)) > 0;
}

bool allows(const GemmTiling& pinned, const GemmTiling& t) {
  const auto agree = [](int wanted, int value) { return wanted == 0 || wanted == value; };
  const auto matches = [](const auto& wanted, const auto& value) {
    return !wanted || wanted == value;
  };
  return matches(pinned.schedule, t.schedule) && agree(pinned.tile_m, t.tile_m) &&
         agree(pinned.tile_n, t.tile_n) && agree(pinned.tile_k, t.tile_k) &&
         agree(pinned.stages, t.stages) && agree(pinned.cluster_m, t.cluster_m) &&
         agree(pinned.cluster_n, t.cluster_n) && agree(pinned.split_k, t.split_k) &&
         matches(pinned.zigzag, t.zigzag) && agree(pinned.blocks_per_sm, t.blocks_per_sm) &&
         matches(pinned.split_tail, t.split_tail) && matches(pinned.repack, t.repack) &&
         agree(pinned.band_rows, t.band_rows) && matches(pinned.evict_weights, t.evict_weights) &&
         matches(pinned.lead, t.lead) && matches(pinned.steal_work, t.steal_work.value_or(false));
}

GemmTiling kernel_in(GemmTiling tiling) {
  tiling.zigzag = tiling.evict_weights = std::nullopt;
  tiling.lead = std::nullopt;
  tiling.band_rows = 0;
  return tiling;
}

absl::Status check_wide_output(const GemmCall& call) {
  return check_type({"d", call.d.values}, {DType::kBf16, DType::kF16, DType::kF32});
}

TensorRef over_batch(const TensorRef& operand, const GroupedShape& shape) {
  if (shape.grouping != Grouping::kBatch || (operand.rank() == 3 && operand.shape[0] > 1))
    return operand;
  return {operand.data,
          operand.dtype,
          {shape.groups, operand.rows(), operand.cols()},
          {0, operand.strides.end()[-2], operand.strides.back()}};
}

absl::Status Binding::input(int tile, const char* name, const TensorRef& tensor,
                            MatrixHandle& matrix, bool transposed) const {
  TensorRef bound = over_batch(tensor, shape);
  bound.dtype = access[tile].dtype;  // f32 is multiplied as tf32, and narrow types move as bytes.
  return bind(device, name, transposed ? bound.transposed() : bound, access[tile], matrix);
}

absl::Status Binding::scales(int tile, const char* name, const GemmOperand& operand,
                             ScaleHandle<>& handle) const {
  handle.layout = operand.scale_layout;
  if (access[tile].way == MatrixAccess::Way::kTmaLoad)
    return bind(device, name, *scale_atoms(operand), access[tile], handle.matrix);
  return bind(device, name, over_batch(as_bytes(operand.as_micro()).scales, shape), {DType::kU8},
              handle.matrix);
}

MatrixAccess StageTile::access() const {
  if (!by_tma) return {type};
  return {type, MatrixAccess::Way::kTmaLoad, TmaBox::of(layout, size_of(type), sharers)};
}

std::optional<TensorRef> scale_atoms(const GemmOperand& operand) {
  const TensorRef& scales = *operand.scales;
  const i64 batches = operand.as_micro().batches();
  const i64 bands = batches * scales.rows();
  const i64 step = scales.rows() > 1 ? scales.strides.end()[-2] : scales.strides[0];
  if (operand.scale_layout != ScaleLayout::kInterleaved || !tma_loads(scales) ||
      bands > kMaxMatrixExtent / kScaleAtomRows ||
      (batches > 1 && scales.strides[0] != scales.rows() * step))
    return std::nullopt;
  return TensorRef{scales.data,
                   DType::kU32,
                   {bands, scales.cols() / kScaleAtomBytes, kScaleAtomWords},
                   {step / 4, kScaleAtomWords, 1}};
}

int batch_rows(const GemmOperand& operand) {
  const bool stacked = operand.as_micro().batches() > 1;
  return stacked ? static_cast<int>(round_up<i64>(operand.values.rows(), kScaleAtomRows)) : 0;
}

int token_tile(const GemmProblem& problem, int least) {
  const bool counted = problem.given.work().clips_rows();
  const i64 rows = counted ? std::min(2 * problem.expected_count, problem.m) : problem.m;
  return static_cast<int>(std::bit_ceil(static_cast<u64>(std::clamp<i64>(rows, least, 128))));
}

bool can_swap(const GemmConfig& given) {
  return given.tma_operands && !given.a_transposed && !given.halves() &&
         !given.epilogue.requantize && given.grouping != Grouping::kDepth;
}

bool fits_columns(const GemmConfig& c) {
  // A tile that is stored [K, N] has whole spans of its swizzle.
  if (c.b_transposed && c.held_n() % 64 != 0) return false;
  if (c.epilogue.gate == Gate::kNone && size_of(c.output) > 1) return true;
  // Gates and FP8 outputs need whole slabs, and whole blocks of scales.
  const int cols = c.epilogue.gate == Gate::kNone ? c.tile_n : c.tile_n / 2;
  return c.tile_n % 64 == 0 && cols * size_of(c.output) % 128 == 0 &&
         !(c.halves() && (c.tile_n < 128 || c.tile_n == 192));
}

bool slice_in_workspace(const GemmProblem& problem, GemmPlan& plan) {
  GemmConfig& c = plan.config;
  if (plan.slices == 1) return true;
  // Another kernel sums the slices and takes the steps, in tiles too narrow for these two.
  if (c.epilogue.gate != Gate::kNone || size_of(c.output) < 2 || c.grouping != Grouping::kNone ||
      !is_float(c.input) || plan.slices > ceil_div<i64>(problem.k, c.tile_k()))
    return false;
  c.grouping = Grouping::kSlices;
  c.output = DType::kF32;
  c.tma_output = true;
  c.ragged_output = false;
  c.epilogue = {};
  return true;
}

int stages_that_fit(const GemmProblem& problem, const GemmConfig& c, int most, int smem_bytes,
                    int unloaded_bytes) {
  constexpr int kBarrierBytes = 16;
  constexpr int kRingAlignment = 1024;
  int stage = kBarrierBytes + unloaded_bytes;
  for (const StageTile& tile : problem.family->tiles(problem, c)) stage += tile.bytes();
  const int slab = c.swapped() ? 2 * transposed_slab_layout(c.tile_m).size() : kWarpRows * 128;
  const Coord of_mma = c.swapped() ? Coord{c.tile_n, c.tile_m} : Coord{c.tile_m, c.tile_n};
  // Even an empty struct takes a byte.
  const int before_ring = (c.tma_output ? 4 * c.warpgroups() * c.output_slots * slab : 1) +
                          cluster_sum_bytes(c.cluster_k, of_mma.row, of_mma.col);
  // The index comes first, and the slabs after it are aligned as the ring is.
  const int index = c.indexes_groups ? kRingAlignment : 0;
  // An SM keeps 1 KB for each block.
  const int room = ((smem_bytes + 1024) / c.blocks_per_sm - 1024) / kRingAlignment * kRingAlignment;
  return std::min((room - index - round_up(before_ring, kRingAlignment)) / stage, most);
}

}  // namespace tilepipe::detail
