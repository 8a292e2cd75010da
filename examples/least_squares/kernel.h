// A linear model and its mean squared error, each with an adjoint. One block does it all.
#pragma once

#include <tilepipe/ops/autodiff/device/adjoints.h>

using namespace tilepipe;

inline constexpr int kSamples = 64;
inline constexpr int kFeatures = 4;

// y = x * w
struct Predict {
  struct Params {
    GlobalVariable<const float> x;
    GlobalVariable<const float> w;
    GlobalVariable<float> y;
  };
  struct Smem {
    TileStorage<float, kSamples, kFeatures> x, d_x;
    TileStorage<float, kFeatures> w, d_w;
    TileStorage<float, kSamples> d_y;
  };

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 /*item*/, Smem& smem) {
    tile_load(smem.x.view(), p.x.value);
    tile_load(smem.w.view(), p.w.value);
    tile_store(p.y.value, tile_matmul(smem.x.view(), smem.w.view()));
  }
};

struct PredictAdjoint : Predict {
  TILEPIPE_DEVICE static void block_item(const Params& p, i64 /*item*/, Smem& smem) {
    const auto d_x = smem.d_x.view();
    const auto d_w = smem.d_w.view();
    tile_load(smem.x.view(), p.x.value);
    tile_load(smem.w.view(), p.w.value);
    tile_fill(d_x, 0);
    tile_fill(d_w, 0);
    tile_store_adjoint(p.y, smem.d_y.view());
    tile_matmul_adjoint(smem.x.view(), smem.w.view(), smem.d_y.view(), d_x, d_w);
    tile_load_adjoint(p.x, d_x);
    tile_load_adjoint(p.w, d_w);
  }
};

// loss = mean((y - targets)^2)
struct MeanSquare {
  using Column = BlockTile<float, kSamples, 1>;
  struct Params {
    GlobalVariable<const float> y;
    GlobalMatrix<const float> targets;
    GlobalVariable<float> loss;
  };
  struct Smem {
    ReduceScratch<Column> scratch;
  };

  // `f` of each error.
  template <class F> TILEPIPE_DEVICE static Column of_errors(const Params& p, F f) {
    Column y;
    Column targets;
    tile_load(y, p.y.value);
    tile_load(targets, p.targets);
    tile_map(y, y, targets, [&](float got, float wanted) { return f(got - wanted); });
    return y;
  }

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 /*item*/, Smem& smem) {
    const Column squares = of_errors(p, [](float error) { return error * error; });
    const float sum = tile_reduce(squares, TileSum{}, smem.scratch.view());
    if (isa::thread_index() == 0) p.loss.value(0, 0).store(sum / kSamples);
  }
};

struct MeanSquareAdjoint : MeanSquare {
  TILEPIPE_DEVICE static void block_item(const Params& p, i64 /*item*/, Smem& /*smem*/) {
    const float scale = 2 * p.loss.gradient(0, 0).load() / kSamples;
    tile_load_adjoint(p.y, of_errors(p, [&](float error) { return scale * error; }));
  }
};

// One step of gradient descent, with a thread to each weight.
struct Descend {
  struct Params {
    GlobalVariable<float> w;
    float rate;
  };

  TILEPIPE_DEVICE static void item(const Params& p, i64 item) {
    const int i = static_cast<int>(item);
    p.w.value(i, 0).store(p.w.value(i, 0).load() - p.rate * p.w.gradient(i, 0).load());
  }
};
