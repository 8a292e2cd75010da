// The kernels that compress, expand and prune a 2:4 matrix, and that pack its metadata. `Bytes` is
// the size of an element.
#pragma once

#include <tilepipe/ops/formats/sparse/device/detail/pieces.h>

namespace tilepipe::detail {

// One pass: each byte is read once or written once. An overfull group gets an illegal code, so the
// outputs of a refused matrix cannot pass for a compressed one.
template <int Bytes> struct CompressSparse : Pieces<Bytes> {
  using P = Pieces<Bytes>;
  using Params = typename P::Params;
  using Group = typename P::Group;
  using Codes = Select<P::kGroups == 8, u32, u16>;

  struct Piece {
    typename P::Kept kept;
    u32 codes = 0;
  };

  TILEPIPE_DEVICE static Piece compress(const Params& p, const typename P::Dense& dense, int row,
                                        int col) {
    Piece piece{};
    TILEPIPE_UNROLL
    for (int i = 0; i < P::kGroups; ++i) {
      const u32 code = Group::code_of(dense[i], p.kind);
      piece.kept[i] = Group::gather(dense[i], code);
      piece.codes |= code << (4 * i);
    }
    // Every legal code has one of its upper two bits set.
    constexpr u32 kTops = static_cast<Codes>(0x88888888);
    if (((piece.codes | piece.codes << 1) & kTops) != kTops) {
      report_codes<Bytes>(p.error_word, piece.codes, P::kGroups, {row, col / Group::kSize}, false);
    }
    return piece;
  }

  // All of the run's loads are in flight before the first is used.
  TILEPIPE_DEVICE static void whole_run(const Params& p, typename P::Run run) {
    const auto dense = p.dense(run.row, 0);
    const auto values = p.values(run.row, 0);
    const auto meta = p.meta.byte(run.row, 0).template as<Codes>();
    Vector<Vector<u32, 4>, 2> pieces[P::kPerRun];
    TILEPIPE_UNROLL
    for (int i = 0; i < P::kPerRun; ++i) {
      const auto words = (dense + run.col(i)).template as<u32>();
      pieces[i] = {{words.template load<4>(), (words + 4).template load<4>()}};
    }
    TILEPIPE_UNROLL
    for (int i = 0; i < P::kPerRun; ++i) {
      const auto col = static_cast<u32>(run.col(i));
      const Piece piece = compress(p, bit_cast<typename P::Dense>(pieces[i]), run.row, run.col(i));
      (values + col / 2).template as<u32>().store(bit_cast<Vector<u32, 4>>(piece.kept));
      (meta + col / P::kElements).store(static_cast<Codes>(piece.codes));
    }
  }

  // The zeros past the edge fill the row's last word with empty codes.
  TILEPIPE_DEVICE static void any_piece(const Params& p, int row, int col) {
    const Piece piece = compress(p, P::load(p.dense, row, col), row, col);
    p.values.store(bit_cast<typename P::Half>(piece.kept), row, col / 2);
    const int first = col / Group::kSize / 2;
    TILEPIPE_NO_UNROLL
    for (int i = 0; i < min_of(P::kGroups / 2, p.meta.row_bytes() - first); ++i)
      p.meta.byte(row, first + i).store(static_cast<u8>(piece.codes >> (8 * i)));
  }

  TILEPIPE_DEVICE static void run(const Params& p, typename P::Smem& /*none*/) {
    P::for_each_run(p, [&](typename P::Run run) {
      if (p.aligned && run.col(P::kPerRun - 1) + P::kElements <= p.dense.cols)
        return whole_run(p, run);
      TILEPIPE_NO_UNROLL
      for (int i = 0; i < P::kPerRun; ++i) any_piece(p, run.row, run.col(i));
    });
  }
};

template <int Bytes> struct DecompressSparse : Pieces<Bytes> {
  using P = Pieces<Bytes>;

  TILEPIPE_DEVICE static void expand(const typename P::Params& p, int row, int col) {
    const int group = col / P::Group::kSize;
    const auto kept =
        bit_cast<typename P::Kept>(p.values.template load<P::kElements / 2>(row, col / 2));
    u32 codes = p.meta.four_codes(row, group);
    if constexpr (P::kGroups == 8) codes |= p.meta.four_codes(row, group + 4) << 16;
    report_codes<Bytes>(p.error_word, codes, P::kGroups, {row, group}, true);
    typename P::Dense dense;
    TILEPIPE_UNROLL
    for (int i = 0; i < P::kGroups; ++i)
      dense[i] = P::Group::scatter(kept[i], codes >> (4 * i) & 0xf);
    P::store(p.dense, dense, row, col);
  }

  TILEPIPE_DEVICE static void run(const typename P::Params& p, typename P::Smem& /*none*/) {
    P::for_each_run(p, [&](typename P::Run run) {
      TILEPIPE_NO_UNROLL
      for (int i = 0; i < P::kPerRun; ++i) expand(p, run.row, run.col(i));
    });
  }
};

template <int Bytes> struct PruneSparse : Pieces<Bytes> {
  using P = Pieces<Bytes>;

  TILEPIPE_DEVICE static void run(const typename P::Params& p, typename P::Smem& /*none*/) {
    P::for_each_run(p, [&](typename P::Run run) {
      TILEPIPE_NO_UNROLL
      for (int i = 0; i < P::kPerRun; ++i) {
        typename P::Dense piece = P::load(p.dense, run.row, run.col(i));
        TILEPIPE_UNROLL
        for (int j = 0; j < P::kGroups; ++j) piece[j] = P::Group::pruned(piece[j], p.kind);
        P::store(p.values, piece, run.row, run.col(i));
      }
    });
  }
};

struct PackParams {
  MetadataMatrix meta;
  GlobalPtr<u32> packed;  // Null only checks the codes.
  GlobalPtr<u64> error_word;
  int spans;  // Of each row.
  i64 warps;
};

// A warp for each span.
template <int Bytes> struct PackMetadata {
  using Params = PackParams;
  struct Smem {};
  static constexpr int kWarps = 8;
  static constexpr BlockShape kShape{.threads = kWarps * kWarpThreads, .blocks_per_sm = 4};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*none*/) {
    const i64 warp = i64{isa::block_index()} * kWarps + isa::thread_index() / kWarpThreads;
    if (warp >= p.warps) return;
    const int lane = isa::lane_index();
    const int row = static_cast<int>(warp / p.spans) * kSpanRows;
    const auto span = static_cast<int>(warp % p.spans);
    const u32 codes = p.meta.lane_register(Bytes, row, span, lane);
    TILEPIPE_UNROLL
    for (int half = 0; half < 2; ++half) {
      report_codes<Bytes>(p.error_word, codes >> (16 * half), 4,
                          Coord{row, span * kSpanGroups} + place_of_half(Bytes, lane, half), true);
    }
    if (p.packed.address != 0)
      (p.packed + (warp * kWarpThreads + lane)).store(packed_register(codes));
  }
};

}  // namespace tilepipe::detail
