// The kernels between floats and the affine formats, for any architecture.
#pragma once

#include <tilepipe/pipeline/dependent_launch.h>
#include <tilepipe/pipeline/epilogue/requantize.h>
#include <tilepipe/pipeline/load/micro_matrix.h>
#include <tilepipe/runtime/isa/atomic.h>
#include <tilepipe/runtime/isa/entry.h>

namespace tilepipe::detail {

inline constexpr int kAffineThreads = 256;
inline constexpr int kAffineWidth = 8;  // The elements that a thread moves at once.
inline constexpr int kGroupLanes = 16;  // The threads that share a group. A row has them all.

enum class AffinePass : u8 {
  kWhole,  // Finds each group's scale, and uses it.
  kFind,   // Raises a matrix's one scale, which starts at 0, to what each row needs.
  kApply,  // Uses that scale.
};

// The host fills these with plain handles, since it has the types only as run-time values.
template <class Floats = MatrixHandle, class Values = MatrixHandle, class Scales = MatrixHandle>
struct AffineQuantizeParams {
  Floats x;
  Values values;  // As bytes.
  Scales scales;
  int group;  // Its columns.
  AffinePass pass;
  bool powers_of_two;
};

// A team of `Lanes` threads reads its group twice, the second time from the cache.
template <DType Element, DType Scale, DType Input, int Lanes> struct QuantizeAffine {
  using Params = AffineQuantizeParams<GlobalMatrix<const FloatOf<Input>>, GlobalMatrix<u8>,
                                      GlobalMatrix<FloatOf<Scale>>>;
  static constexpr int kWarps = kAffineThreads / kWarpThreads;
  struct Smem {
    SMemArray<float, kWarps>::Storage warp_largest;
  };
  static constexpr BlockShape kShape{
      .threads = kAffineThreads, .blocks_per_sm = 4, .overlaps_previous = true};
  static constexpr int kPerByte = Element == DType::kI4 ? 2 : 1;
  static constexpr float kLargest = is_float(Element) ? 448 : kPerByte == 2 ? 7 : 127;
  static constexpr float kLeastScale = Scale == DType::kF16 ? 0x1p-14F : 0x1p-126F;
  using Piece = Vector<float, kAffineWidth>;
  using Codes = Vector<u8, kAffineWidth / kPerByte>;

  // FP8 holds a NaN itself. An integer cannot, so there it spoils the scale.
  TILEPIPE_DEVICE static float larger(float a, float b) {
    return is_float(Element) ? isa::max(a, b) : isa::max_nan(a, b);
  }

  TILEPIPE_DEVICE static Piece read(const Params& p, int row, int col, int batch) {
    constexpr int kVector = 16 / size_of(Input);
    Piece piece;
    TILEPIPE_UNROLL
    for (int first = 0; first < kAffineWidth; first += kVector) {
      const auto raw = p.x.template load<kVector>(row, col + first, batch);
      TILEPIPE_UNROLL
      for (int i = 0; i < kVector; ++i) piece[first + i] = isa::cvt<float>(raw[i]);
    }
    return piece;
  }

  TILEPIPE_DEVICE static float largest_of_team(float largest, Smem& smem) {
    largest = reduce_lanes<min_of(Lanes, kWarpThreads)>(largest, larger);
    if constexpr (Lanes > kWarpThreads) {
      const auto warp_largest = smem.warp_largest.view();
      if (isa::lane_index() == 0) warp_largest[isa::thread_index() / kWarpThreads].store(largest);
      isa::sync_block();
      TILEPIPE_UNROLL
      for (int warp = 0; warp < kWarps; ++warp)
        largest = larger(largest, warp_largest[warp].load());
    }
    return largest;
  }

  TILEPIPE_DEVICE static FloatOf<Scale> scale_for(float largest, bool power_of_two) {
    const float scale = isa::max_nan(isa::div_rn(largest, kLargest), kLeastScale);
    const bool is_nan = bit_cast<u32>(scale) > 0x7f800000;
    return isa::cvt<FloatOf<Scale>>(power_of_two && !is_nan ? Fp8Scale::raised(scale) : scale);
  }

  TILEPIPE_DEVICE static Codes narrow(const Piece& x, float scale) {
    Codes codes{};
    TILEPIPE_UNROLL
    for (int i = 0; i < kAffineWidth; i += 2) {
      const auto quotient = [&](int at) { return isa::div_rn(finite_or_nan(x[at]), scale); };
      if constexpr (is_float(Element)) {
        const Vector<e4m3, 2> pair = isa::cvt<e4m3>(quotient(i), quotient(i + 1));
        codes[i] = pair[0].bits;
        codes[i + 1] = pair[1].bits;
      } else if constexpr (kPerByte == 1) {
        codes[i] = static_cast<u8>(isa::cvt_to_integer<i8>(quotient(i)));
        codes[i + 1] = static_cast<u8>(isa::cvt_to_integer<i8>(quotient(i + 1)));
      } else {
        const auto nibble = [&](int at) {
          return min_of(max_of(isa::cvt_to_integer<i32>(quotient(at)), -8), 7) + 8;
        };
        codes[i / 2] = static_cast<u8>(nibble(i) | nibble(i + 1) << 4);
      }
    }
    return codes;
  }

  // The grid has, for each row of each matrix, enough blocks for its groups.
  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    constexpr int kTeams = kAffineThreads / Lanes;
    const int across = ceil_div(p.scales.cols, kTeams);
    const int line = isa::block_index() / across;
    const int batch = line / p.x.rows;
    const int row = line - batch * p.x.rows;
    const int group = (isa::block_index() - line * across) * kTeams + isa::thread_index() / Lanes;
    const int lane = isa::thread_index() % Lanes;
    const bool inside = group < p.scales.cols;
    const int begin = inside ? group * p.group : 0;
    const int end = inside ? begin + min_of(p.group, p.x.cols - begin) : 0;
    const auto stored = p.scales(min_of(row, p.scales.rows - 1), group, batch);
    wait_for_previous_kernel();

    FloatOf<Scale> scale{};
    if (p.pass == AffinePass::kApply) {
      if (inside) scale = stored.load();
    } else {
      float largest = 0;
      for (int col = begin + lane * kAffineWidth; col < end; col += Lanes * kAffineWidth) {
        const Piece x = read(p, row, col, batch);
        TILEPIPE_UNROLL
        for (int i = 0; i < kAffineWidth; ++i)
          largest = larger(largest, isa::abs(finite_or_nan(x[i])));
      }
      scale = scale_for(largest_of_team(largest, smem), p.powers_of_two);
    }
    if constexpr (Scale == DType::kF32) {
      // Positive floats are ordered like their bits, with NaN last.
      if (p.pass == AffinePass::kFind) {
        if (lane == 0) isa::red<Combine::kMax>(stored.template as<u32>(), bit_cast<u32>(scale));
        return;
      }
    }
    if (p.pass == AffinePass::kWhole && inside && lane == 0) stored.store(scale);
    for (int col = begin + lane * kAffineWidth; col < end; col += Lanes * kAffineWidth) {
      p.values.store(narrow(read(p, row, col, batch), isa::cvt<float>(scale)), row, col / kPerByte,
                     batch);
    }
  }
};

template <class Floats = MatrixHandle, class Scales = MatrixHandle> struct AffineDequantizeParams {
  Floats out;
  GlobalMatrix<const u8> values;
  Scales scales;
  GlobalMatrix<const i8> zero_points;  // With no address there are none.
  Coord block;                         // Neither size is 0.
};

// The grid has, for each row of each matrix, enough blocks for its columns.
template <DType Element, DType Scale, DType Output> struct DequantizeAffine {
  using Out = FloatOf<Output>;
  using Params = AffineDequantizeParams<GlobalMatrix<Out>, GlobalMatrix<const FloatOf<Scale>>>;
  struct Smem {};
  static constexpr BlockShape kShape{
      .threads = kAffineThreads, .blocks_per_sm = 4, .overlaps_previous = true};
  static constexpr int kPerByte = Element == DType::kI4 ? 2 : 1;
  static constexpr int kVector = 16 / size_of(Output);
  using Codes = Vector<u8, kAffineWidth / kPerByte>;

  TILEPIPE_DEVICE static float element(const Codes& codes, int i) {
    if constexpr (is_float(Element)) {
      const auto pairs = bit_cast<Vector<Vector<FloatOf<Element>, 2>, kAffineWidth / 2>>(codes);
      return isa::cvt<float>(isa::cvt<f16>(pairs[i / 2])[i % 2]);
    } else {
      return static_cast<float>(kPerByte == 1 ? static_cast<i8>(codes[i / kPerByte])
                                              : (codes[i / 2] >> i % 2 * 4 & 15) - 8);
    }
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*smem*/) {
    const int across = ceil_div(p.out.cols, kAffineThreads * kAffineWidth);
    const int line = isa::block_index() / across;
    const int batch = line / p.out.rows;
    const int row = line - batch * p.out.rows;
    const int col = ((isa::block_index() - line * across) * kAffineThreads + isa::thread_index()) *
                    kAffineWidth;
    wait_for_previous_kernel();
    if (col >= p.out.cols) return;

    const Codes codes = p.values.template load<kAffineWidth / kPerByte>(row, col / kPerByte, batch);
    Coord at{row / p.block.row, col / p.block.col};
    int left = 0;  // The columns that the scale in hand has yet to serve.
    float scale = 0;
    float zero = 0;
    Vector<Out, kVector> piece;
    TILEPIPE_UNROLL
    for (int i = 0; i < kAffineWidth; ++i, --left) {
      if (left == 0 && at.col < p.scales.cols) {
        scale = isa::cvt<float>(p.scales(at.row, at.col, batch).load());
        if (p.zero_points.address != 0) zero = p.zero_points(at.row, at.col, batch).load();
        left = p.block.col - (col + i - at.col++ * p.block.col);
      }
      piece[i % kVector] = isa::cvt<Out>(isa::mul_rn(isa::add_rn(element(codes, i), -zero), scale));
      if ((i + 1) % kVector == 0) p.out.store(piece, row, col + i + 1 - kVector, batch);
    }
  }
};

}  // namespace tilepipe::detail
