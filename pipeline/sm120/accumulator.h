// `WarpAccumulator`: one warp's share of C, as SM120's warp-level MMA sums it.
//
//   Emitter::Accumulator accumulator;
//   accumulator.clear();
//   ...
//   epilogue.write(accumulator, origin);  // Value i belongs at coord(warp, i).
#pragma once

#include <tilepipe/pipeline/registers/register_tile.h>
#include <tilepipe/pipeline/sm120/config.h>

namespace tilepipe {
namespace detail {

template <int Cols> struct IntegerRegisterTile {
  isa::Registers<i32, Cols / 2> registers;
};

}  // namespace detail

// Values are in the order of A atom, B atom, half, and then the instruction's four. So each A atom
// is a `RegisterTile`, and the epilogues take f32 sums as they take a `WarpgroupTile`.
template <EmitterConfig C> struct WarpAccumulator {
 private:
  static constexpr bool kIntegers = C.accum_dtype == DType::kI32;
  static constexpr int kCols = C.warp_col_tiles;
  static constexpr int kChunkElements = kCols / 2;
  static constexpr int kIssueRegisters = size_of(C.accum_dtype);

 public:
  using Element = detail::Select<kIntegers, i32, FloatOf<C.accum_dtype>>;
  using Chunk =
      detail::Select<kIntegers, detail::IntegerRegisterTile<kCols>, RegisterTile<Element, kCols>>;
  static constexpr int kChunks = C.warp_rows();
  static constexpr int kElements = kChunks * kChunkElements;  // Of each thread.

  Chunk chunks[kChunks];

  // Where warp `warp` has its 16 rows of a chunk, within the block's tile.
  static constexpr Coord origin(int warp, int chunk) {
    const Coord place = lift<C>().place_of(warp);
    return {(place.row * kChunks + chunk) * kWarpRows, place.col * kCols};
  }
  // Where this thread's value is.
  TILEPIPE_DEVICE static Coord coord(int warp, int index) {
    return origin(warp, index / kChunkElements) +
           RegisterTile<float, kCols>::coord(index % kChunkElements);
  }

  // This thread's value at `coord(warp, index)`.
  TILEPIPE_DEVICE Element operator[](SitedIndex index) const {
    isa::require_inside(index.value >= 0 && index.value < kElements,
                        "the index is outside its accumulator", index.site);
    return get(index.value / kChunkElements, AccumulatorMap::group_of(index.value % kChunkElements),
               index.site)[index.value % 4];
  }

  // Sets every sum to 0.
  TILEPIPE_DEVICE void clear() {
    TILEPIPE_UNROLL
    for (int i = 0; i < kElements / 4; ++i) set(i / (kCols / 8), i % (kCols / 8), {});
  }

  // The four values of one issue, whose columns are `8 * group` onwards.
  TILEPIPE_DEVICE Vector<Element, 4> get(int chunk, int group, Site site = Site::here()) const {
    Vector<Register, kIssueRegisters> four;
    TILEPIPE_UNROLL
    for (int r = 0; r < kIssueRegisters; ++r) {
      four[r] = chunks[chunk].registers[{group * kIssueRegisters + r, site}];
    }
    return bit_cast<Vector<Element, 4>>(four);
  }
  TILEPIPE_DEVICE void set(int chunk, int group, Vector<Element, 4> values,
                           Site site = Site::here()) {
    const auto four = bit_cast<Vector<Register, kIssueRegisters>>(values);
    TILEPIPE_UNROLL
    for (int r = 0; r < kIssueRegisters; ++r) {
      chunks[chunk].registers[{group * kIssueRegisters + r, site}] = four[r];
    }
  }

 private:
  using Register = detail::Select<sizeof(Element) == 4, Element, u32>;
};

}  // namespace tilepipe
