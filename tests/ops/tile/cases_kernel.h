// One kernel that runs any of cases.h, so that each block size takes one compile.
#pragma once

#include <tilepipe/ops/tile/device/operations.h>

#include "cases.h"

namespace tilepipe::testing {

template <DType Type> using Number = detail::Select<Type == DType::kF64, double, FloatOf<Type>>;

template <class T> TILEPIPE_DEVICE GlobalMatrix<T> matrix(const CaseParams& p, int i) {
  return {p.matrices[i]};
}

// Matrix 0 goes at `origin` through a shared tile to matrix 1, and through registers, doubled, onto
// matrix 2. Matrix 3 gets five reductions, and below them the sums of the columns.
struct MoveCase {
  using Registers = BlockTile<float, kMovedRows, kMovedCols>;
  struct Smem {
    TileStorage<float, kMovedRows, kMovedCols> tile;
    TileStorage<float, kMovedCols> sums;
    ReduceScratch<Registers> scratch;
  };

  TILEPIPE_DEVICE static void run(const CaseParams& p, Smem& smem) {
    const auto shared = smem.tile.view();
    Registers registers;
    tile_load(shared, matrix<const float>(p, 0), p.origin);
    tile_store(matrix<float>(p, 1), shared, p.origin);
    tile_load(registers, matrix<const float>(p, 0), p.origin);
    tile_map(registers, registers, shared, TileSum{});
    tile_add_to(matrix<float>(p, 2), registers, p.origin);

    const auto larger_size = [](float a, float b) { return a * a < b * b ? b : a; };
    const float results[] = {tile_reduce(shared, TileSum{}), tile_reduce(shared, TileMin{}),
                             tile_reduce(shared, larger_size),
                             tile_reduce(registers, TileSum{}, smem.scratch.view()),
                             tile_reduce(registers, TileMax{}, smem.scratch.view())};
    if (isa::thread_index() == kBlockDim - 1) {
      TILEPIPE_UNROLL
      for (int i = 0; i < 5; ++i) matrix<float>(p, 3)(0, i).store(results[i]);
    }
    tile_reduce_rows(smem.sums.view(), shared.transposed(), TileSum{});
    tile_store(matrix<float>(p, 3), smem.sums.view().transposed(), {1, 0});
  }
};

template <class T, int Rows, int Cols, Stored How> struct Operand : TileStorage<T, Rows, Cols> {};
template <class T, int Rows, int Cols> struct Operand<T, Rows, Cols, Stored::kColumns> {
  TileStorage<T, Cols, Rows> storage;
  TILEPIPE_DEVICE auto view() { return storage.view().transposed(); }
};
template <class T, int Rows, int Cols> struct Operand<T, Rows, Cols, Stored::kSwizzled> {
  static constexpr Layout kLayout = k_major<T>(Rows, Cols, 64);
  typename SMemTileArray<T, kLayout, 1>::Storage storage;
  TILEPIPE_DEVICE auto view() { return storage.view()[0]; }
};

// Matrix 2 = alpha * matrix 0 * matrix 1 + beta * matrix 2.
template <int I> struct Product {
  static constexpr ProductCase kCase = kProducts[I];
  using A = Number<kCase.a>;
  using B = Number<kCase.b>;
  using Out = Number<kCase.out>;
  struct Smem {
    Operand<A, kCase.m, kCase.k, kCase.a_stored> a;
    Operand<B, kCase.k, kCase.n, kCase.b_stored> b;
    TileStorage<Out, kCase.m, kCase.n> out;
  };

  TILEPIPE_DEVICE static void run(const CaseParams& p, Smem& smem) {
    const auto out = smem.out.view();
    tile_load(smem.a.view(), matrix<const A>(p, 0));
    tile_load(smem.b.view(), matrix<const B>(p, 1));
    if (p.beta != 0) tile_load(out, matrix<Out>(p, 2));
    if constexpr (kCase.in_registers) {
      const auto product = tile_matmul(smem.a.view(), smem.b.view(), p.alpha);
      if (p.beta == 0) return tile_store(matrix<Out>(p, 2), product);
      tile_map(out, out, product, [&](double before, double x) { return p.beta * before + x; });
    } else {
      tile_matmul(smem.a.view(), smem.b.view(), out, p.alpha, p.beta);
    }
    tile_store(matrix<Out>(p, 2), out);
  }
};

// From A and y in matrices 0 and 1: the factor, A^-1 * y, and y solved with the triangle of A.
// Matrix 5 gets their statuses, as the last thread has them.
template <int I> struct System {
  static constexpr SystemCase kCase = kSystems[I];
  using T = Number<kCase.type>;
  struct Smem {
    TileStorage<T, kCase.n, kCase.n> a, factor;
    TileStorage<T, kCase.n, kCase.sides> y, x;
  };

  TILEPIPE_DEVICE static void run(const CaseParams& p, Smem& smem) {
    const auto a = smem.a.view();
    const auto factor = smem.factor.view();
    const auto y = smem.y.view();
    const auto x = smem.x.view();
    const auto report = [&](int i, TileStatus status, auto result) {
      if (isa::thread_index() == kBlockDim - 1) matrix<i32>(p, 5)(0, i).store(status.info);
      tile_store(matrix<T>(p, 2 + i), result);
    };
    tile_load(a, matrix<const T>(p, 0));
    tile_load(y, matrix<const T>(p, 1));
    report(0, tile_cholesky(a, factor, FillMode<kCase.lower>{}), factor);
    report(1, tile_cholesky_solve(factor, y, x, FillMode<kCase.lower>{}), x);
    if constexpr (kCase.lower) {
      report(2, tile_lower_solve(a, y, x), x);
    } else {
      report(2, tile_upper_solve(a, y, x), x);
    }
  }
};

// Matrix 1 is the transform of matrix 0, and matrix 2 its inverse.
template <int I> struct Fft {
  static constexpr FftCase kCase = kFfts[I];
  using T = Number<kCase.type>;
  using Signal = BlockTile<Complex<T>, kCase.rows, kCase.n>;
  struct Smem {
    FftScratch<Signal> scratch;
  };

  TILEPIPE_DEVICE static void run(const CaseParams& p, Smem& smem) {
    Signal signal;
    tile_load(signal, matrix<const T>(p, 0));
    tile_fft(signal, smem.scratch.view());
    tile_store(matrix<T>(p, 1), signal);
    tile_ifft(signal, smem.scratch.view());
    tile_store(matrix<T>(p, 2), signal);
  }
};

struct AnyCase {
  using Params = CaseParams;
  struct alignas(1024) Smem {
    u8 bytes[32 * 1024];
  };

  template <class Case> TILEPIPE_DEVICE static void run_case(const Params& p, Smem& smem) {
    static_assert(sizeof(typename Case::Smem) <= sizeof(Smem));
    Case::run(p, reinterpret_cast<typename Case::Smem&>(smem));
  }

  template <int I> TILEPIPE_DEVICE static void run_if_chosen(const Params& p, Smem& smem) {
    const auto chosen = [&](Family family) { return p.family == family && p.index == I; };
    if constexpr (I < sizeof(kSystems) / sizeof(SystemCase)) {
      if (chosen(Family::kSystem)) run_case<System<I>>(p, smem);
    }
    if constexpr (I < sizeof(kFfts) / sizeof(FftCase)) {
      if constexpr (suits(kFfts[I], kBlockDim)) {
        if (chosen(Family::kFft)) run_case<Fft<I>>(p, smem);
      }
    }
    if constexpr (I < sizeof(kProducts) / sizeof(ProductCase)) {
      if (chosen(Family::kProduct)) run_case<Product<I>>(p, smem);
      run_if_chosen<I + 1>(p, smem);
    }
  }

  TILEPIPE_DEVICE static void block_item(const Params& p, i64 /*item*/, Smem& smem) {
    p.family == Family::kMove ? run_case<MoveCase>(p, smem) : run_if_chosen<0>(p, smem);
  }
};

}  // namespace tilepipe::testing
