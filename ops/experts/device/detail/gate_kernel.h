// The expert layer's gate, where the first product's epilogue does not apply it. It takes that
// product's f32 sums through the epilogue's own steps: scale, bias, gate and quantiser.
//
// Launch a block for each strip of each choice.
#pragma once

#include <tilepipe/ops/experts/device/detail/pieces.h>
#include <tilepipe/ops/gemm/device/fused.h>

namespace tilepipe::detail {

struct GateParams {
  static constexpr int kThreads = 128;
  static constexpr int kStripCols = kThreads * kPieceCols;

  // The gates, or the values. A scale or a bias with no address is left out.
  struct Side {
    MatrixHandle sums;  // [rows, inner]
    StepInput scale;    // A column for each expert.
    AnyFloats bias;     // [experts, inner]
  };

  Side gates;
  Side values;
  StagedRows activated;
  Routes routes;
  float gate_limit;
  int strips;
};

template <EpilogueConfig E, class Staged, bool PowersOfTwo> struct ExpertGate {
  using Params = GateParams;
  using Sums = GlobalMatrix<const float>;
  struct Smem {};
  static constexpr BlockShape kShape{
      .threads = Params::kThreads, .blocks_per_sm = 8, .overlaps_previous = true};

  TILEPIPE_DEVICE static void finish(PieceOf<float>& sums, const Params::Side& side, int expert,
                                     int col) {
    if (side.scale.address != 0) {
      const float scale =
          (GlobalPtr<const float>{side.scale.address} + expert * side.scale.col_stride).load();
      TILEPIPE_UNROLL
      for (int i = 0; i < kPieceCols; ++i) sums[i] = isa::mul_rn(sums[i], scale);
    }
    if (side.bias.handle.address == 0) return;
    const PieceOf<float> bias = side.bias.visit(
        [&](const auto& all) { return widened(load_piece<false>(all, expert, col)); });
    TILEPIPE_UNROLL
    for (int i = 0; i < kPieceCols; ++i) sums[i] = isa::add_rn(sums[i], bias[i]);
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*smem*/) {
    const int choice = quotient(isa::block_index(), p.strips);
    const int col = (isa::block_index() - choice * p.strips) * Params::kStripCols +
                    isa::thread_index() * kPieceCols;
    wait_for_previous_kernel();
    const int row = (p.routes.rows + choice).load();
    const int expert = (p.routes.experts + choice).load();
    if (row < 0) return;

    PieceOf<float> gates;
    PieceOf<float> values;
    if (has_wide_pieces(Sums{p.values.sums})) {
      gates = load_piece<true>(Sums{p.gates.sums}, row, col);
      values = load_piece<true>(Sums{p.values.sums}, row, col);
    } else {
      gates = load_piece<false>(Sums{p.gates.sums}, row, col);
      values = load_piece<false>(Sums{p.values.sums}, row, col);
    }
    finish(gates, p.gates, expert, col);
    finish(values, p.values, expert, col);
    // Past the edge both are 0, and so is every gate of them.
    const auto gate = activation_step<E.activation, E.gate, E.limit_gate>(p.gate_limit).function;
    TILEPIPE_UNROLL
    for (int i = 0; i < kPieceCols; ++i) values[i] = gate(gates[i], values[i]);
    StagedPiece<Staged, PowersOfTwo>(values).store(p.activated, row, col);
  }
};

}  // namespace tilepipe::detail
