// Two ways to fetch a residual, or any other matrix that a step adds, while the tile's MMAs run.
// After the last of them, the tensor cores would wait for it.
//
//   prefetch_input<bf16, Math::kThreads>(p.residual.input, work.place(), {128, 256},
//   role.thread());
//
//   PreloadedInput<bf16, Mma::Result> residual;
//   residual.load_slab(p.residual.input, work.place(), warp, slab);  // For each, between stages
//   apply_steps(outputs, residual);
#pragma once

#include <tilepipe/pipeline/epilogue/steps.h>

namespace tilepipe {

// Into L2, for a tile of `size`. It needs no registers. Every thread of the role calls it.
template <class T, int Threads>
TILEPIPE_DEVICE void prefetch_input(const StepInput& input, const OutputPlace& place, Coord size,
                                    int thread) {
  constexpr int kLine = 128 / sizeof(T);
  const int lines = ceil_div(size.col, kLine);
  if (input.col_stride != 1) return;
  TILEPIPE_NO_UNROLL
  for (int i = thread; i < size.row * lines; i += Threads) {
    const Coord at = place.origin + Coord{i / lines, i % lines * kLine};
    if (place.has_row(at.row) && at.col < place.col_end) {
      isa::prefetch_l2(GlobalPtr<const T>{input.address} +
                       (place.batch * input.batch_stride + at.row * input.row_stride + at.col));
    }
  }
}

// Into registers, as the step x + factor * input. A slab takes the registers that a `DeferredTile`
// has just freed. Columns 2i and 2i + 1 of the input must be one aligned word.
template <class T, class Result> class PreloadedInput {
  static_assert(sizeof(T) == 2, "Only a 16-bit input fits beside the sums: use prefetch_input.");
  using Tile = typename Result::template As<T>;
  static constexpr int kSlabCols = 64;
  static constexpr int kSlabsPerChunk = ceil_div(Tile::Chunk::kCols, kSlabCols);

 public:
  static constexpr int kSlabs = Tile::kChunks * kSlabsPerChunk;
  float factor = 1;

  // Call it for each slab below `kSlabs` before the step runs. `warp` is the index in the role.
  TILEPIPE_DEVICE void load_slab(const StepInput& input, const OutputPlace& place, int warp,
                                 int slab, Site site = Site::here()) {
    const int chunk = slab / kSlabsPerChunk;
    const int first = slab % kSlabsPerChunk * kSlabCols;
    TILEPIPE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Coord at = place.origin + Tile::origin(warp, chunk) +
                       Tile::Chunk::coord(AccumulatorMap::value_at(half, 0));
      const int width = place.has_row(at.row) ? place.col_end - at.col : 0;
      GlobalPtr<const T> run =
          GlobalPtr<const T>{input.address} +
          (place.batch * input.batch_stride + at.row * input.row_stride + at.col);
      isa::pin(run.address);
      TILEPIPE_UNROLL
      for (int col = first; col < first + kSlabCols; col += 8) {
        if (col >= Tile::Chunk::kCols) continue;
        u32 pair = 0;
        if (col < width) pair = (run + col).template as<u32>().load(site);
        tile_.chunks[chunk].registers[{AccumulatorMap::value_at(half, col / 8) / 2, site}] = pair;
      }
    }
  }

  template <class Out> TILEPIPE_DEVICE Out apply(Out out) const {
    static_assert(Out::kForm == OutputForm::kPlain, "A preloaded input is for a plain tile.");
    Out::for_each([&](int chunk, int i) {
      float& x = out.values.chunks[chunk][i];
      const u32 pair = tile_.chunks[chunk].registers[i / 2];
      x = isa::fma_rn(factor, detail::floats_of<2, T>(pair)[i % 2], x);
    });
    return out;
  }

 private:
  Tile tile_;
};

}  // namespace tilepipe
