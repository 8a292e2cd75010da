// Epilogues for a product whose operands were swapped, so that the MMA's rows are the output's
// columns. They take `Outputs` of a transposed form.
//
//   using Out = TransposingEpilogue<bf16, Math, 128>;  // For tiles of 128 of the output's rows
//   Out epilogue(p.d, smem.out, consumer.warp());
//   epilogue.write(outputs_of<OutputForm::kTransposed>(mma.finish(), work.place(), warp));
#pragma once

#include <tilepipe/pipeline/epilogue/slab_store.h>
#include <tilepipe/runtime/isa/matrix.h>

namespace tilepipe {

// A warp's 16 columns of the output, for up to 64 rows.
constexpr Layout transposed_slab_layout(int tile_rows) {
  return k_major(2, detail::gcd(tile_rows, 64), kWarpRows, 32);
}

// By TMA, for 16-bit outputs. `Clips` and `Ragged` are as for `SlabStore`.
template <class Out, class MathRole, int TileRows, int Slots = 1, bool Clips = false,
          bool Ragged = false>
class TransposingEpilogue {
  static_assert(sizeof(Out) == 2 && TileRows % 16 == 0,
                "TMA transposes 16-bit tiles of a multiple of 16 rows: use the direct epilogue.");
  static constexpr Layout kSlab = transposed_slab_layout(TileRows);
  using Store = SlabStore<Out, kSlab, MathRole::kWarps, Slots, Clips, Ragged>;

 public:
  using Element = Out;
  using Sink = typename Store::Sink;        // For the kernel's `Params`.
  using Storage = typename Store::Storage;  // For its `Smem`.

  // Each warp of the role makes one, with its index in the role.
  TILEPIPE_DEVICE TransposingEpilogue(const Sink& sink, Storage& storage, int warp,
                                      Site site = Site::here())
      : store_(sink, storage, warp, site) {}

  // The whole warp calls it. The stores may still be running when it returns.
  template <class Tile>
  TILEPIPE_DEVICE void write(const Outputs<Tile, OutputForm::kTransposed>& out,
                             Site site = Site::here()) {
    constexpr int kRows = kSlab.mode(0).size();
    static_assert(Tile::Chunk::kCols % kRows == 0, "The tile is not of this epilogue's rows.");
    TILEPIPE_UNROLL
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      const Coord corner = Tile::origin(out.warp, chunk);
      TILEPIPE_UNROLL
      for (int first = 0; first < Tile::Chunk::kCols; first += kRows) {
        store_.send(
            out.place.origin + Coord{corner.col + first, corner.row}, out.place,
            [&](auto slab) { fill(slab, out.values.chunks[chunk], first, site); }, site);
      }
    }
  }
  // Call it after the last `write`, before the role ends.
  TILEPIPE_DEVICE void finish(Site site = Site::here()) const { store_.finish(site); }

 private:
  template <class Slab, class Chunk>
  TILEPIPE_DEVICE static void fill(Slab slab, const Chunk& from, int first, Site site) {
    const Coord start = matrix_move_start<true>(isa::lane_index());
    TILEPIPE_UNROLL
    for (int row = 0; row < Slab::kRows; row += 16) {
      Vector<u32, 4> pairs;
      TILEPIPE_UNROLL
      for (int i = 0; i < 4; ++i)
        pairs[i] =
            bit_cast<u32>(from.template pair<Out>(AccumulatorMap::pair_at(first + row) + i, site));
      isa::stmatrix<true>(slab(row + start.row, start.col, site), pairs, site);
    }
  }

  Store store_;
};

// Straight from registers, of any type and to any strides. It is the faster one up to 16 rows.
template <class Out> class DirectTransposingEpilogue {
 public:
  using Element = Out;
  using Sink = GlobalMatrix<Out>;
  struct Storage {};

  constexpr DirectTransposingEpilogue(const Sink& sink, Storage& /*none*/, int /*warp*/)
      : sink_(sink) {}

  // Leaves out what is outside the matrix, or outside the place's bounds.
  template <class Tile, OutputForm Form>
  TILEPIPE_DEVICE void write(const Outputs<Tile, Form>& out, Site site = Site::here()) const {
    // For each of a thread's columns: its first element, and the distances from there to write.
    struct Run {
      GlobalPtr<Out> first;
      u32 begin;
      u32 count;
    } runs[2] = {};
    out.for_each([&](int chunk, int i) {
      Run& run = runs[AccumulatorMap::half_of(i)];
      if (i == out.run_of(i)) {
        const OutputPoint at = out.point(chunk, i);
        const int begin = max_of(out.place.row_begin, 0);
        const int end =
            at.col_inside && sink_.contains(0, at.col) ? min_of(out.place.row_end, sink_.rows) : 0;
        run = {sink_(at.row, at.col, at.batch), static_cast<u32>(begin - at.row),
               static_cast<u32>(max_of(end - begin, 0))};
        // Without the pin, the compiler multiplies by the strides again for every store.
        isa::pin(run.first.address);
      }
      const int distance = out.distance_of(i);
      const Out value = out.values.chunks[chunk].template pair<Out>(i / 2, site)[i % 2];
      const GlobalPtr<Out> to = run.first + distance * sink_.row_stride;
      if (static_cast<u32>(distance) - run.begin < run.count) to.store(value, site);
    });
  }
  // Does nothing. It is here so that either epilogue fits a kernel.
  constexpr void finish() const {}

 private:
  const Sink& sink_;
};

}  // namespace tilepipe
