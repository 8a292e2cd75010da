// The expert layer's last launch: the weighted sum of each token's rows. One thread adds all of an
// element's terms, in f32 and in the order of the choices, so it needs no atomics.
//
// Launch a block for each strip of each token.
#pragma once

#include <tilepipe/ops/experts/device/detail/pieces.h>

namespace tilepipe::detail {

struct CombineParams {
  static constexpr int kThreads = 128;
  static constexpr int kStripCols = kThreads * kPieceCols;

  MatrixHandle results;
  MatrixHandle out;
  Routes routes;
  int top_k;
  int strips;
};

template <class In, class Out> struct ExpertCombine {
  using Params = CombineParams;
  using Results = GlobalMatrix<const In>;
  struct Smem {};
  static constexpr BlockShape kShape{
      .threads = Params::kThreads, .blocks_per_sm = 4, .overlaps_previous = true};

  template <bool Wide>
  TILEPIPE_DEVICE static PieceOf<float> sum(const Params& p, int token, int col) {
    constexpr int kInFlight = Wide ? 8 : 1;
    const int end = (token + 1) * p.top_k;
    PieceOf<float> sums{};
    TILEPIPE_NO_UNROLL
    for (int first = token * p.top_k; first < end; first += kInFlight) {
      // A row of -1 reads as zeros, and has a weight of 0.
      int rows[kInFlight];
      float weights[kInFlight];
      TILEPIPE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        rows[i] = first + i < end ? (p.routes.rows + first + i).load() : -1;
        weights[i] = first + i < end ? (p.routes.weights + first + i).load() : 0.0F;
      }
      LoadedPiece<In> terms[kInFlight];
      TILEPIPE_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        terms[i].template load<Wide>(Results{p.results}, rows[i], col);
      TILEPIPE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const PieceOf<float> term = widened(terms[i].get());
        TILEPIPE_UNROLL
        for (int j = 0; j < kPieceCols; ++j) sums[j] = isa::fma_rn(weights[i], term[j], sums[j]);
      }
    }
    return sums;
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*smem*/) {
    const int token = quotient(isa::block_index(), p.strips);
    const int col = (isa::block_index() - token * p.strips) * Params::kStripCols +
                    isa::thread_index() * kPieceCols;
    wait_for_previous_kernel();
    if (col >= p.out.cols) return;
    const PieceOf<float> sums =
        has_wide_pieces(Results{p.results}) ? sum<true>(p, token, col) : sum<false>(p, token, col);

    constexpr int kAccess = kWidestAccess<Out>;
    const auto parts =
        bit_cast<Vector<Vector<Out, kAccess>, kPieceCols / kAccess>>(narrowed<Out>(sums));
    TILEPIPE_UNROLL
    for (int i = 0; i < kPieceCols / kAccess; ++i)
      GlobalMatrix<Out>{p.out}.store(parts[i], token, col + i * kAccess);
  }
};

}  // namespace tilepipe::detail
