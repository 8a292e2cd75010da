// The kernels between floats and the microscaled formats, for any architecture.
#pragma once

#include <tilepipe/ops/formats/microscaled/device/detail/quantize_parts.h>
#include <tilepipe/runtime/isa/atomic.h>

namespace tilepipe::detail {

// The host fills these with a plain handle, since it has the float type only as a run-time value.
template <class X = MatrixHandle> struct MicroQuantizeParams {
  X x;
  MicroMatrix<u8> out;
  PatchGrid grid;
  ScaleRule rule;
};
template <class X = MatrixHandle> struct MicroDequantizeParams {
  X out;
  MicroMatrix<const u8> in;
  PatchGrid grid;
};

// The values stay in registers between finding a scale and using it. The grid covers the padding of
// interleaved scales, which becomes 0.
template <MicroFormat Format, DType Input> struct QuantizeMicro {
  using Params = MicroQuantizeParams<GlobalMatrix<const FloatOf<Input>>>;
  struct Smem {};
  static constexpr BlockShape kShape = kPatchBlock;
  static constexpr int kWidth = quantize_patch(Input).width;
  static constexpr int kPerByte = elements_per_byte(Format);
  static constexpr int kBlock = block_of(Format);
  using Codes = Vector<u8, kWidth / kPerByte>;

  TILEPIPE_DEVICE static Codes narrow(const InputPiece& x) {
    if constexpr (elements_per_byte(Format) == 1) {
      Vector<Vector<e4m3, 2>, kWidth / 2> pairs;
      TILEPIPE_UNROLL
      for (int i = 0; i < kWidth / 2; ++i) pairs[i] = isa::cvt<e4m3>(x[2 * i], x[2 * i + 1]);
      return bit_cast<Codes>(pairs);
    } else {
      return bit_cast<Codes>(Vector<u32, 2>{{isa::cvt_e2m1x8(&x[0]), isa::cvt_e2m1x8(&x[8])}});
    }
  }

  // The first `columns` elements. In a block of NaN, the nibble after them is not 0 by itself.
  TILEPIPE_DEVICE static void store_some(GlobalPtr<u8> to, i64 stride, Codes codes, int columns) {
    TILEPIPE_UNROLL
    for (int i = 0; i < kWidth / kPerByte; ++i) {
      if (i * kPerByte >= columns) break;
      (to + i * stride).store((i + 1) * kPerByte > columns ? codes[i] & 0xf : codes[i]);
    }
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*smem*/) {
    const PatchGrid::Place at = p.grid.enter(quantize_patch(Input));
    const auto values = Strip<u8>::of(p.out.values, at.row, at.col / kPerByte, at.batch);
    const auto scales = Strip<u8>::of(p.out.scales, at.row, at.col / kBlock, at.batch);
    const float given = has_tensor_scale(Format) ? p.out.tensor_scale(at.batch).load() : 1;

    for_each_piece(p.x, p.grid, at, [&](int pass, InputPiece& x, bool vectors) {
      float largest = 0;
      TILEPIPE_UNROLL
      for (int i = 0; i < kWidth; ++i) largest = isa::max_nan(largest, isa::magnitude(x[i]));
      largest = finite_or_nan(reduce_lanes<kBlock / kWidth>(
          largest, [](float a, float b) { return isa::max_nan(a, b); }));
      u8 scale = 0;
      if (values.has(pass)) {
        scale = has_tensor_scale(Format) ? apply_nv_scale(x, largest, given, p.rule)
                                         : apply_mx_scale<Format>(x, largest, p.rule);
        const Codes codes = narrow(x);
        vectors ? values[pass].store(codes)
                : store_some(values[pass], p.out.values.col_stride, codes, p.x.cols - at.col);
      }
      if (at.col % kBlock == 0 && scales.has(pass)) scales[pass].store(scale);
    });
  }
};

// Raises NVFP4's tensor scale, which starts at 0, to what each patch needs. Positive floats are
// ordered like their bits, and a maximum does not depend on the order of its terms.
template <DType Input> struct FindTensorScale {
  using Params = MicroQuantizeParams<GlobalMatrix<const FloatOf<Input>>>;
  static constexpr int kWarps = PatchShape::kThreads / kWarpThreads;
  struct Smem {
    SMemArray<float, kWarps>::Storage warp_largest;
  };
  static constexpr BlockShape kShape{.threads = PatchShape::kThreads, .blocks_per_sm = 8};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const PatchGrid::Place at = p.grid.enter(quantize_patch(Input));
    float largest = 0;
    for_each_piece(p.x, p.grid, at, [&](int /*pass*/, const InputPiece& x, bool /*vectors*/) {
      TILEPIPE_UNROLL
      for (int i = 0; i < quantize_patch(Input).width; ++i)
        largest = isa::max(largest, isa::magnitude(finite_or_nan(x[i])));
    });
    largest = reduce_lanes(largest, Maximum{});
    const auto warp_largest = smem.warp_largest.view();
    if (isa::lane_index() == 0) warp_largest[isa::thread_index() / kWarpThreads].store(largest);
    isa::sync_block();
    if (isa::thread_index() != 0) return;
    TILEPIPE_UNROLL
    for (int warp = 1; warp < kWarps; ++warp)
      largest = isa::max(largest, warp_largest[warp].load());
    const float scale = isa::max(isa::div_rn(largest, 6.0F * 448.0F), kLeastTensorScale);
    isa::red<Combine::kMax>(p.out.tensor_scale(at.batch).template as<u32>(), bit_cast<u32>(scale));
  }
};

template <MicroFormat Format, DType Output> struct DequantizeMicro {
  using Out = FloatOf<Output>;
  using Params = MicroDequantizeParams<GlobalMatrix<Out>>;
  struct Smem {};
  // A thread reads few bytes, so it takes many threads to keep memory busy.
  static constexpr BlockShape kShape{
      .threads = PatchShape::kThreads, .blocks_per_sm = 12, .overlaps_previous = true};
  static constexpr int kWidth = dequantize_patch(Output).width;
  static constexpr int kPasses = dequantize_patch(Output).passes;
  using Piece = MicroPiece<Format, kWidth>;

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*smem*/) {
    const auto [batch, top, col] = p.grid.enter(dequantize_patch(Output));
    const float tensor_scale = p.in.tensor_scale.load(batch);
    if (!p.grid.vectors) {
      TILEPIPE_NO_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = top + pass * PatchShape::kPassRows;
        const Piece piece = p.in.template fetch<Format, kWidth>(row, col, batch);
        p.out.store(piece.template widen<Out>(tensor_scale), row, col, batch);
      }
      return;
    }
    const auto out = Strip<Out>::of(p.out, top, col, batch);
    const auto values =
        Strip<const u8>::of(p.in.values, top, col / elements_per_byte(Format), batch);
    const auto scales = Strip<const u8>::of(p.in.scales, top, col / block_of(Format), batch);
    Piece pieces[kPasses] = {};
    TILEPIPE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (out.has(pass))
        pieces[pass] = {
            values[pass].template as<typename Piece::Word>().template load<Piece::kWords>(),
            scales[pass].load()};
    }
    TILEPIPE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (out.has(pass)) out[pass].store(pieces[pass].template widen<Out>(tensor_scale));
    }
  }
};

// From either layout of scales to either. The grid covers the padding, which becomes 0.
struct CopyScales {
  struct Params {
    ScaleMatrix<const u8> from;
    ScaleMatrix<u8> to;
    PatchGrid grid;
    Coord end;  // The rows and the blocks that are not padding.
  };
  struct Smem {};
  static constexpr BlockShape kShape = kPatchBlock;

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*smem*/) {
    const auto [batch, row, first] = p.grid.enter(scale_patch());
    Vector<u8, kScaleAtomCols> scales{};
    TILEPIPE_UNROLL
    for (int i = 0; i < kScaleAtomCols; ++i) {
      if (row < p.end.row && first + i < p.end.col)
        scales[i] = p.from(row, first + i, batch).load();
    }
    const Coord at = p.to.position(row, first);
    p.to.bytes.store(scales, at.row, at.col, batch);
  }
};

}  // namespace tilepipe::detail
