// Epilogues: they write an MMA role's result to global memory. Each warp writes its own rows in
// slabs of 16 rows by 128 bytes, so no barrier between warps is needed.
//
//   using Out = TmaEpilogue<bf16, Math>;   // Params hold an Out::Sink, and Smem an Out::Storage
//   Out epilogue(p.d, smem.out, consumer.warp());
//   epilogue.write(mma.finish(), origin);
#pragma once

#include <tilepipe/pipeline/epilogue/slab_store.h>
#include <tilepipe/pipeline/registers/shared_io.h>

namespace tilepipe {

// A slab is 16 rows of 128 bytes.
constexpr int slab_cols(int element_bytes) { return 128 / element_bytes; }
constexpr Layout slab_layout(int element_bytes) {
  return k_major(element_bytes, kWarpRows, slab_cols(element_bytes), 128);
}

// Slabs go through `Slots` swizzled buffers of each warp, and leave by TMA.
template <class Out, int Warps, int Slots, bool Clips, bool Ragged = false> class TmaSlabWriter {
  static constexpr Layout kSlab = slab_layout(sizeof(Out));
  using Store = SlabStore<Out, kSlab, Warps, Slots, Clips, Ragged>;

 public:
  using Element = Out;
  using Sink = typename Store::Sink;
  using Storage = typename Store::Storage;

  TILEPIPE_DEVICE TmaSlabWriter(const Sink& sink, Storage& storage, int warp, Site site)
      : store_(sink, storage, warp, site) {}

  template <class From>
  TILEPIPE_DEVICE void write(const From& from, int first_col, Coord to, const OutputPlace& place,
                             Site site) {
    store_.send(
        to, place, [&](auto slab) { store_rows(slab, from, first_col, site); }, site,
        min_of(slab_cols(sizeof(Out)), From::kCols - first_col));
  }
  TILEPIPE_DEVICE void finish(Site site) const { store_.finish(site); }

 private:
  Store store_;
};

// Slabs go straight from registers, to a matrix with any strides and any row length.
template <class Out> class DirectSlabWriter {
 public:
  using Element = Out;
  using Sink = GlobalMatrix<Out>;
  struct Storage {};

  TILEPIPE_DEVICE DirectSlabWriter(const Sink& sink, Storage& /*none*/, int /*warp*/, Site /*site*/)
      : sink_(sink) {}

  template <class From>
  TILEPIPE_DEVICE void write(const From& from, int first_col, Coord to, const OutputPlace& place,
                             Site site) const {
    TILEPIPE_UNROLL
    for (int i = 0; i < slab_cols(sizeof(Out)) / 4; ++i) {
      if (first_col + AccumulatorMap::col_of(2 * i) >= From::kCols) continue;
      const Coord at = to + from.coord(2 * i);
      const Vector<Out, 2> pair =
          from.template pair<Out>(AccumulatorMap::pair_at(first_col) + i, site);
      const GlobalPtr<Out> first = sink_(at.row, at.col, place.batch);
      if (!place.has_row(at.row)) continue;
      if (sink_.contains(at.row, at.col)) first.store(pair[0], site);
      if (sink_.contains(at.row, at.col + 1)) (first + sink_.col_stride).store(pair[1], site);
    }
  }
  constexpr void finish(Site /*site*/) const {}

 private:
  const Sink& sink_;
};

// Writes results slab by slab. Name it as `TmaEpilogue` or `DirectEpilogue`; whole warps call it.
template <class Writer> class Epilogue {
 public:
  using Element = typename Writer::Element;
  using Sink = typename Writer::Sink;
  using Storage = typename Writer::Storage;
  static constexpr int kSlabCols = slab_cols(sizeof(Element));
  template <class Result>
  static constexpr int kSlabsPerChunk = ceil_div(Result::Chunk::kCols, kSlabCols);

  // `warp` is this warp's index in its role.
  TILEPIPE_DEVICE Epilogue(const Sink& sink, Storage& storage, int warp, Site site = Site::here())
      : Epilogue(sink, storage, warp, warp, site) {}
  // For a role of several teams, each with a whole tile of its own.
  TILEPIPE_DEVICE Epilogue(const Sink& sink, Storage& storage, int warp, int warp_in_team,
                           Site site = Site::here())
      : writer_(sink, storage, warp, site), warp_(warp_in_team) {}

  // `result` is a `WarpgroupTile`, and `to` is where the block's whole tile goes.
  template <class Result>
  TILEPIPE_DEVICE void write(const Result& result, OutputPlace to, Site site = Site::here()) {
    TILEPIPE_UNROLL
    for (int chunk = 0; chunk < Result::kChunks; ++chunk) write_chunk(result, chunk, to, site);
  }
  // The same for one register tile of each warp.
  template <class T, int Cols>
  TILEPIPE_DEVICE void write(const RegisterTile<T, Cols>& tile, OutputPlace to,
                             Site site = Site::here()) {
    WarpgroupTile<T, kWarpgroupRows, Cols> result;
    result.chunks[0].registers.assign(tile.registers, site);
    write(result, to, site);
  }
  template <class Result>
  TILEPIPE_DEVICE void write(const Outputs<Result>& out, Site site = Site::here()) {
    write(out.values, out.place, site);
  }
  template <class Result>
  TILEPIPE_DEVICE void write_chunk(const Result& result, int chunk, OutputPlace to,
                                   Site site = Site::here()) {
    TILEPIPE_UNROLL
    for (int i = 0; i < kSlabsPerChunk<Result>; ++i) {
      write_slab(result, chunk * kSlabsPerChunk<Result> + i, to, site);
    }
  }
  template <class Result>
  TILEPIPE_DEVICE void write_slab(const Result& result, int slab, OutputPlace to,
                                  Site site = Site::here()) {
    static_assert(Result::Chunk::kCols % 16 == 0,
                  "The tile does not fit its epilogue: give it a multiple of 16 columns.");
    const int chunk = slab / kSlabsPerChunk<Result>;
    const int col = slab % kSlabsPerChunk<Result> * kSlabCols;
    writer_.write(result.chunks[chunk], col,
                  to.origin + Result::origin(warp_, chunk) + Coord{0, col}, to, site);
  }

  // Call once, after the last write.
  TILEPIPE_DEVICE void finish(Site site = Site::here()) { writer_.finish(site); }

 private:
  Writer writer_;
  int warp_;
};

// See `SlabStore` for `Clips` and `Ragged`.
template <class Out, class MathRole, int Slots = 2, bool Clips = false, bool Ragged = false>
using TmaEpilogue = Epilogue<TmaSlabWriter<Out, MathRole::kWarps, Slots, Clips, Ragged>>;
template <class Out> using DirectEpilogue = Epilogue<DirectSlabWriter<Out>>;

// Keeps a finished tile in registers, so that the next tile's MMAs can start at once and its slabs
// leave between them. Of a large tile of 32 bits only a part fits, and `hold` writes the rest at
// once. Without `Defers`, it writes all.
template <class Out, class Result, bool Defers = sizeof(typename Out::Element) == 2>
class DeferredTile {
  static constexpr bool kRounds = sizeof(typename Out::Element) == 2;
  static constexpr int kAll = Result::kChunks * Out::template kSlabsPerChunk<Result>;
  static constexpr int kSlabRegisters = 16;
  static constexpr int kRoom = 192 - Result::kChunks * Result::Chunk::kElements;

 public:
  static constexpr int kSlabs = !Defers ? 0 : kRounds ? kAll : min_of(kAll, kRoom / kSlabRegisters);

  constexpr explicit DeferredTile(Out& epilogue) : epilogue_(epilogue) {}

  // Every slab of the tile before must have been written.
  TILEPIPE_DEVICE void hold(const Result& result, OutputPlace to, Site site = Site::here()) {
    if constexpr (Defers) {
      if constexpr (kRounds) {
        TILEPIPE_UNROLL
        for (int i = 0; i < Result::kChunks; ++i)
          held_.chunks[i] = convert<typename Out::Element>(result.chunks[i], site);
      } else {
        TILEPIPE_UNROLL
        for (int slab = kSlabs; slab < kAll; ++slab) epilogue_.write_slab(result, slab, to, site);
        held_ = result;
      }
      to_ = to;
      holding_ = true;
    } else {
      epilogue_.write(result, to, site);
    }
  }
  TILEPIPE_DEVICE void hold(const Outputs<Result>& out, Site site = Site::here()) {
    hold(out.values, out.place, site);
  }
  // In place of `hold`, for work that has no output.
  TILEPIPE_DEVICE void hold_nothing() {
    held_ = {};  // So that the compiler knows its registers to be free.
    holding_ = false;
  }
  TILEPIPE_DEVICE void write_slab([[maybe_unused]] int slab, Site site = Site::here()) {
    if constexpr (Defers) {
      if (holding_) epilogue_.write_slab(held_, slab, to_, site);
    }
  }
  TILEPIPE_DEVICE void write_all(Site site = Site::here()) {
    TILEPIPE_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) write_slab(slab, site);
  }
  // Writes the last tile, and finishes the epilogue.
  TILEPIPE_DEVICE void finish(Site site = Site::here()) {
    write_all(site);
    epilogue_.finish(site);
  }

 private:
  Out& epilogue_;
  detail::Select<kRounds,
                 typename Result::template As<detail::Select<kRounds, typename Out::Element, bf16>>,
                 Result>
      held_;
  OutputPlace to_;
  bool holding_ = false;
};

}  // namespace tilepipe
