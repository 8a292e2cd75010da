// Products of two microscaled operands, whose scales Blackwell's tensor cores apply.
#include <tilepipe/ops/gemm/detail/blackwell_family.h>
#include <tilepipe/ops/gemm/device/detail/microscaled_operands.h>

namespace tilepipe::detail::microscaled {
namespace {

// Packed fp4 as `TmaSpreadSource` wants it.
TensorMapSpec spreading(const TensorRef& values, int box_rows) {
  const i64 batches = values.rank() == 3 ? values.shape[0] : 1;
  const i64 row_bytes = values.rows() > 1 ? values.strides.end()[-2] : values.cols();
  return {.address = values.data,
          .rank = 3,
          .dims = {2 * values.cols(), values.rows(), batches},
          .stride_bytes = {row_bytes, batches > 1 ? values.strides[0] : row_bytes * values.rows()},
          .box = {kSpreadElements, box_rows, 1},
          .swizzle_bytes = 128,
          .spread_nibbles = true};
}

bool multiplies(Format a, Format b) {
  return a.is_microscaled() && a.scale == b.scale && a.scale_block == b.scale_block;
}

absl::Status check(const GemmCall& call) {
  if (call.b.packed) return absl::UnimplementedError("b was prepared for sm_90a, and needs sm_90a");
  return kDenseFamily.check(call);
}

void describe(const GemmCall& call, GemmProblem& problem) {
  const auto& [a, b, d, groups, options] = call;
  GemmConfig& c = problem.given;
  c.scale_block = a.format().scale_block.col;
  c.tma_operands = tma_loads(a.values) && tma_loads(b.values);
  if (c.input != c.input_b) {
    // SM100 multiplies fp4 by fp8 only when it is spread, and SM120 does so faster then.
    const TensorRef& nibbles = (c.input == DType::kE2m1 ? a : b).values;
    const bool by_tma = c.tma_operands && validate(spreading(nibbles, kScaleAtomRows)).ok();
    c.spreads_fp4 = by_tma || problem.family->is_on("sm_100a");
    if (c.spreads_fp4) c.tma_operands = by_tma;
  }
  // TMA loads no less than an atom of scales, which only SM100's widest tile has for each half.
  const bool whole_atoms = !c.halves() || (problem.family->is_on("sm_100a") &&
                                           problem.n % (i64{2} * kScaleAtomRows) == 0);
  c.tma_scales = c.tma_operands && whole_atoms && scale_atoms(a) && scale_atoms(b);
  problem.constant_weights &= c.tma_scales;
}

StageTiles tiles(const GemmProblem& /*problem*/, const GemmConfig& c) {
  const MicroscaledTiles of{c};
  const int halves = c.holds_halves() ? 2 : 1;
  const auto scales = [&](int rows) {
    return StageTile{DType::kU32, scale_atoms_layout(of.scales_per_row()), c.tma_scales,
                     ceil_div(rows, kScaleAtomRows)};
  };
  return {{{DType::kU8, of.values(c.input, c.held_m()), c.tma_operands, 1, c.share_a().blocks},
           {DType::kU8, of.values(c.input_b, c.held_n() / halves), c.tma_operands, halves},
           scales(c.tile_m),
           scales(c.tile_n)}};
}

absl::Status bind_values(const Binding& bind, int tile, const char* name,
                         const GemmOperand& operand, MatrixHandle& matrix) {
  TILEPIPE_RETURN_IF_ERROR(bind.input(tile, name, operand.values, matrix));
  if (bind.config.tma_operands && MicroscaledTiles{bind.config}.spreads(operand.format().element)) {
    TILEPIPE_ASSIGN_OR_RETURN(matrix.map,
                              bind.device.encode(spreading(over_batch(operand.values, bind.shape),
                                                           bind.access[tile].box.rows)));
  }
  return absl::OkStatus();
}

absl::Status bind_operands(const Binding& bind, BoundParams& params) {
  const auto& [a, b, d, groups, options] = bind.call;
  auto& p = params.emplace<MicroscaledParams<>>();
  TILEPIPE_RETURN_IF_ERROR(bind_values(bind, 0, "a", a, p.a));
  TILEPIPE_RETURN_IF_ERROR(bind_values(bind, 1, "b", b, p.b));
  p.a_batch_rows = batch_rows(a);
  p.b_batch_rows = batch_rows(b);
  TILEPIPE_RETURN_IF_ERROR(bind.scales(2, "a.scales", a, p.a_scales));
  return bind.scales(3, "b.scales", b, p.b_scales);
}

constexpr GemmFamily kOperands{.name = "",
                               .arch = "",
                               .multiplies = multiplies,
                               .check = check,
                               .describe = describe,
                               .tiles = tiles,
                               .candidates = nullptr,
                               .estimate = nullptr,
                               .kernel = nullptr,
                               .bind = bind_operands,
                               .narrows_output = true};

}  // namespace
}  // namespace tilepipe::detail::microscaled

const tilepipe::detail::GemmFamily tilepipe::detail::kMicroscaledOperands = microscaled::kOperands;
