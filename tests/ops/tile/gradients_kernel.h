// Each tile operation and its adjoint, chosen at run time. A matrix is 5 x 8, and b is 5 x 3.
#pragma once

#include <tilepipe/ops/autodiff/device/adjoints.h>

#include "cases.h"

namespace tilepipe::testing {

struct Tiles {
  using Params = StepParams;
  using Signal = BlockTile<Complex<double>, 5, 4>;
  struct Smem {
    TileStorage<double, 5, 5> a, d_a, result, d_result, scratch;
    TileStorage<double, 5, 3> b, d_b, x, d_x;
    FftScratch<Signal> fft;
  };

  // Calls `f` with the reduction that the step names, if it names one.
  template <class F> TILEPIPE_DEVICE static void with_reduction(Step step, F f) {
    if (step == Step::kSum || step == Step::kRowSum) f(TileSum{});
    if (step == Step::kMin) f(TileMin{});
    if (step == Step::kMax || step == Step::kRowMax) f(TileMax{});
  }
  static constexpr bool by_rows(Step step) {
    return step == Step::kRowSum || step == Step::kRowMax;
  }
  // Whether it leaves its result in `x`, and not in `result`.
  static constexpr bool gives_x(Step step) { return step >= Step::kMatmul; }

  TILEPIPE_DEVICE static void forward(const Params& p, Smem& smem) {
    const auto a = smem.a.view();
    const auto b = smem.b.view();
    const auto result = smem.result.view();
    const auto x = smem.x.view();
    tile_load(a, p.a.value);
    tile_load(b, p.b.value);
    tile_fill(result, 0);
    tile_copy(x, b);
    with_reduction(p.step, [&](auto op) {
      if (by_rows(p.step)) return tile_reduce_rows(result.tile<5, 1>(0, 0), a, op);
      tile_fill(result.tile<1, 1>(0, 0), tile_reduce(a, op));
    });
    switch (p.step) {
      case Step::kCube: return tile_map(result, a, [](double v) { return v * v * v; });
      case Step::kRatio:
        return tile_map(result, a, a.transposed(), [](double u, double v) { return u / (9 + v); });
      case Step::kMatmul: return tile_matmul(a, b, x, 1.5, -0.5);
      case Step::kFactorLower: return void(tile_cholesky(a, result));
      case Step::kFactorUpper: return void(tile_cholesky(a, result, kFillUpper));
      case Step::kSolveLower: return void(tile_lower_solve(a, b, x));
      case Step::kSolveUpper: return void(tile_upper_solve_inplace(a, x));
      case Step::kByLowerFactor: return void(tile_cholesky_solve(a, b, x));
      case Step::kByUpperFactor: return void(tile_cholesky_solve_inplace(a, x, kFillUpper));
      default: return;
    }
  }
};

struct Apply : Tiles {
  TILEPIPE_DEVICE static void block_item(const Params& p, i64 /*item*/, Smem& smem) {
    if (p.step == Step::kFft || p.step == Step::kIfft) {
      Signal signal;
      tile_load(signal, p.a.value);
      p.step == Step::kFft ? tile_fft(signal, smem.fft.view()) : tile_ifft(signal, smem.fft.view());
      return tile_store(p.out.value, signal);
    }
    forward(p, smem);
    if (gives_x(p.step)) return tile_store(p.out.value, smem.x.view());
    tile_store(p.out.value, smem.result.view());
  }
};

struct ApplyAdjoint : Tiles {
  TILEPIPE_DEVICE static void backward(Step step, Smem& smem) {
    const auto a = smem.a.view();
    const auto d_a = smem.d_a.view();
    const auto d_b = smem.d_b.view();
    const auto result = smem.result.view();
    const auto d_result = smem.d_result.view();
    const auto x = smem.x.view();
    const auto d_x = smem.d_x.view();
    const auto scratch = smem.scratch.view();
    with_reduction(step, [&](auto op) {
      if (by_rows(step)) {
        return tile_reduce_rows_adjoint(result.tile<5, 1>(0, 0), a, op, d_result.tile<5, 1>(0, 0),
                                        d_a);
      }
      tile_reduce_adjoint(a, op, result(0, 0).load(), d_result(0, 0).load(), d_a);
    });
    switch (step) {
      case Step::kCube:
        return tile_map_adjoint(a, [](double v) { return 3 * v * v; }, d_result, d_a);
      case Step::kRatio:
        tile_map_adjoint(
            a, a.transposed(), [](double, double v) { return 1 / (9 + v); }, d_result, d_a);
        return tile_map_adjoint(
            a, a.transposed(), [](double u, double v) { return -u / (9 + v) / (9 + v); }, d_result,
            d_a.transposed());
      case Step::kMatmul:
        tile_matmul_adjoint(a, smem.b.view(), d_x, d_a, d_b, 1.5, -0.5);
        return tile_copy_adjoint(d_x, d_b);
      case Step::kFactorLower: return void(tile_cholesky_adjoint(result, d_result, d_a, scratch));
      case Step::kFactorUpper:
        return void(tile_cholesky_adjoint(result, d_result, d_a, scratch, kFillUpper));
      case Step::kSolveLower: return void(tile_lower_solve_adjoint(a, x, d_x, d_a, d_b));
      case Step::kSolveUpper: return void(tile_upper_solve_adjoint(a, x, d_x, d_a, d_b));
      case Step::kByLowerFactor:
        return void(tile_cholesky_solve_adjoint(a, x, d_x, d_a, d_b, scratch));
      case Step::kByUpperFactor:
        return void(tile_cholesky_solve_adjoint(a, x, d_x, d_a, d_b, scratch, kFillUpper));
      default: return;
    }
  }

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 /*item*/, Smem& smem) {
    if (p.step == Step::kFft || p.step == Step::kIfft) {
      Signal d_signal;
      tile_store_adjoint(p.out, d_signal);
      p.step == Step::kFft ? tile_fft_adjoint(d_signal, smem.fft.view())
                           : tile_ifft_adjoint(d_signal, smem.fft.view());
      return tile_load_adjoint(p.a, d_signal);
    }
    forward(p, smem);
    const auto d_a = smem.d_a.view();
    const auto d_b = smem.d_b.view();
    tile_store_adjoint(p.out, smem.d_result.view());
    tile_store_adjoint(p.out, smem.d_x.view());
    // An adjoint that stored its gradient, and did not add it, would lose this offset.
    tile_fill(d_a, 1);
    tile_fill(d_b, 1);
    backward(p.step, smem);
    tile_map(d_a, d_a, [](double d) { return d - 1; });
    tile_map(d_b, d_b, [](double d) { return d - 1; });
    tile_load_adjoint(p.a, d_a);
    tile_load_adjoint(p.b, d_b);
  }
};

}  // namespace tilepipe::testing
