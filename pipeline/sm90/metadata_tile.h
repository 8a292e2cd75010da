// Metadata as a tile of a stage: its two forms, its sources, and how a warp reads it.
//
//   using Meta = MetadataSource<bf16, 128, 64, MetadataWay::kNatural>;  // 128 rows by 64 of K
//   producer.acquire().load(p.values.at(row, k / 2), p.b.at(col, k), p.meta.at(row, k));
//
// The host fills a source with `bind` from ops/formats/sparse/bind.h.
#pragma once

#include <tilepipe/pipeline/load/matrix_io.h>
#include <tilepipe/pipeline/schedule/scheduler.h>
#include <tilepipe/pipeline/sm90/metadata.h>

namespace tilepipe {

// The element of a packed tile. That of a natural tile is u8.
struct PackedCodes {
  static constexpr DType kType = DType::kU32;
  u32 bits;
};

// How metadata is stored, and so how it reaches a stage.
enum class MetadataWay : u8 {
  kPacked,   // By TMA, from `pack_metadata`'s result. The fastest.
  kNatural,  // By TMA, which needs rows a multiple of 16 bytes apart.
  kThreads,  // Natural at any strides: the producer's threads pack it on the way.
};

// The tile for `rows` rows by `depth` of the dense K.
constexpr Layout metadata_layout(int element_bytes, int rows, int depth, MetadataWay way) {
  const int spans = depth / sparse_group(element_bytes) / kSpanGroups;
  // A span has 8 bytes in a row and TMA moves at least 16, so a lone one comes with its neighbour.
  return way == MetadataWay::kNatural ? Layout::row_major(rows, max_of(8 * spans, 16))
                                      : Layout::row_major(rows / kSpanRows, spans * kWarpThreads);
}

// What `Params` hold for metadata.
template <class Tiles = MatrixHandle> struct MetadataHandle {
  Tiles tiles;
  MetadataMatrix natural;
};

// A `TileSource` of its `Tile`: the codes of `Rows` rows by `Depth` dense columns of `T`.
template <class T, int Rows, int Depth, MetadataWay Way> struct MetadataSource {
  static constexpr MetadataWay kWay = Way;
  static constexpr int kElementBytes = sizeof(T);
  static constexpr int kSpanDepth = kSpanGroups * sparse_group(kElementBytes);
  static constexpr int kSpans = Depth / kSpanDepth;
  static_assert(Rows % kSpanRows == 0 && Depth % kSpanDepth == 0 &&
                    (kSpans == 1 || kSpans % 2 == 0),
                "A metadata tile is a multiple of 16 rows by 16 groups, or by a multiple of 32.");
  static constexpr Layout kLayout = metadata_layout(kElementBytes, Rows, Depth, Way);
  using Element = detail::Select<Way == MetadataWay::kNatural, u8, PackedCodes>;
  using Tile = SMemTile<Element, kLayout>;

  MetadataHandle<TmaSource<Tile>> handle;

  struct ThreadBox {
    static constexpr int kTmaBytes = 0;
    static constexpr Multicast kMulticast{};

    const MetadataMatrix& matrix;
    int row;
    int span;
    Site site;

    template <class Target>
    constexpr void start_tma(Target /*tile*/, MbarPtr /*full*/, int /*rank*/) const {}
    template <int Threads, class Target>
    TILEPIPE_DEVICE void copy_by_threads(Target tile, int thread) const {
      static_assert(detail::kSame<Target, Tile>,
                    "This matrix was declared for another tile: give both the same tile type.");
      TILEPIPE_NO_UNROLL
      for (int index = thread; index < Tile::kSize; index += Threads) {
        const Coord at{index / Tile::kCols, index % Tile::kCols};
        const u32 codes =
            matrix.lane_register(kElementBytes, row + at.row * kSpanRows,
                                 span + at.col / kWarpThreads, at.col % kWarpThreads, site);
        tile(at.row, at.col, site).store({packed_register(codes)}, site);
      }
    }
  };

  // The tile from row `row` and dense column `k`, which are multiples of `Rows` and `Depth`.
  constexpr auto at(int row, int k, Site site = Site::here()) const {
    const int span = detail::quotient(k, kSpanDepth);
    if constexpr (Way == MetadataWay::kPacked) {
      return handle.tiles.at(row >> 4, span * kWarpThreads, 0, site);
    } else if constexpr (Way == MetadataWay::kNatural) {
      return handle.tiles.at(row, (span & ~1) * 8, 0, site);
    } else {
      return ThreadBox{handle.natural, row, span, site};
    }
  }
  TILEPIPE_DEVICE void prefetch() const {
    if constexpr (Way != MetadataWay::kThreads) handle.tiles.prefetch();
  }
};

namespace detail {

// Where a tile lies in its matrix.
struct MetadataWindow {
  int rows;    // From the tile's first row to the matrix's end.
  int groups;  // Of a whole row.
  int span;    // The tile's first.
};

// This lane's registers for the 16 rows of a tile from `row`: one for each of the tile's spans.
template <class T, int Spans, class Tile>
TILEPIPE_DEVICE Vector<u32, Spans> load_metadata(Tile tile, int row, const MetadataWindow& window,
                                                 Site site = Site::here()) {
  const int lane = isa::lane_index();
  Vector<u32, Spans> codes;
  if constexpr (kSame<Mutable<typename Tile::Element>, PackedCodes>) {
    TILEPIPE_UNROLL
    for (int i = 0; i < Spans; ++i)
      codes[i] = packed_register(tile(row >> 4, i * kWarpThreads + lane, site).load(site).bits);
  } else {
    const Coord low = Coord{row, 0} + place_of_half(sizeof(T), lane, 0);
    const Coord high = Coord{row, 0} + place_of_half(sizeof(T), lane, 1);
    TILEPIPE_UNROLL
    for (int i = 0; i < Spans; ++i) {
      const int first = 8 * (Spans == 1 ? window.span & 1 : i);
      const auto at = [&](Coord half) { return tile(half.row, first + (half.col >> 1), site); };
      if constexpr (sizeof(T) == 1) {
        codes[i] = at(low).template as<u32>().load(site);
      } else {
        codes[i] = at(low).template as<u16>().load(site) |
                   u32{at(high).template as<u16>().load(site)} << 16;
      }
    }
    // TMA reads zeros past the edges, and zero is no legal code.
    const int groups = window.groups - window.span * kSpanGroups;
    if (row + kSpanRows > window.rows || groups < Spans * kSpanGroups) {
      TILEPIPE_UNROLL
      for (int i = 0; i < Spans; ++i) {
        const auto valid = [&](Coord half) {
          return half.row < window.rows ? groups - i * kSpanGroups - half.col : 0;
        };
        codes[i] = with_empty_rest(codes[i], valid(low)) |
                   with_empty_rest(codes[i] >> 16, valid(high)) << 16;
      }
    }
  }
  return codes;
}

}  // namespace detail
}  // namespace tilepipe
