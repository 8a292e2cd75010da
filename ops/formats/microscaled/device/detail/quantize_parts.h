// What the quantising kernels share: the patch that a block of threads covers, and the arithmetic
// of one scale.
#pragma once

#include <tilepipe/pipeline/dependent_launch.h>
#include <tilepipe/pipeline/load/micro_matrix.h>
#include <tilepipe/pipeline/registers/register_math.h>

namespace tilepipe::detail {

// A block of threads takes a patch in passes: 16 lanes to a row, with `width` elements each. All of
// a thread's loads start before it uses the first.
struct PatchShape {
  static constexpr int kThreads = 128;
  static constexpr int kRowLanes = 16;
  static constexpr int kPassRows = kThreads / kRowLanes;

  int width;
  int passes;

  constexpr int rows() const { return passes * kPassRows; }
  constexpr int cols() const { return width * kRowLanes; }
};

// 128 bytes in flight for each thread, and at most one other lane in its block of the format.
constexpr PatchShape quantize_patch(DType input) { return {16, 8 / size_of(input)}; }
// A warp's stores cover whole sectors.
constexpr PatchShape dequantize_patch(DType output) { return {16 / size_of(output), 4}; }
// A thread moves what one row has in an atom.
constexpr PatchShape scale_patch() { return {kScaleAtomCols, 1}; }

// One block of threads for each patch of each matrix.
struct PatchGrid {
  struct Place {
    int batch;
    int row;
    int col;
  };

  u32 down;
  u32 across;
  // Every piece of a row is whole and aligned. Otherwise elements move one by one, and slowly.
  bool vectors;

  // Of this thread's first pass. It returns once the kernel before has ended.
  TILEPIPE_DEVICE Place enter(PatchShape patch) const {
    const auto block = static_cast<u32>(isa::block_index());
    const auto thread = static_cast<u32>(isa::thread_index());
    const u32 band = block / across;
    const Place place{static_cast<int>(band / down),
                      static_cast<int>(band % down) * patch.rows() +
                          static_cast<int>(thread / PatchShape::kRowLanes),
                      static_cast<int>(block % across) * patch.cols() +
                          static_cast<int>(thread % PatchShape::kRowLanes) * patch.width};
    wait_for_previous_kernel();
    return place;
  }
};

inline constexpr BlockShape kPatchBlock{
    .threads = PatchShape::kThreads, .blocks_per_sm = 7, .overlaps_previous = true};

// One place in a matrix for each of a thread's passes.
template <class T> struct Strip {
  GlobalPtr<T> first;
  i64 step;
  int rows;  // From the first pass to the matrix's edge; none if the column is outside.

  static constexpr Strip of(const GlobalMatrix<T>& matrix, int row, int col, int batch) {
    return {matrix(row, col, batch), matrix.row_stride * PatchShape::kPassRows,
            col < matrix.cols ? matrix.rows - row : 0};
  }
  // Interleaved rows are evenly spaced within each 32, which no patch crosses.
  static constexpr Strip of(const ScaleMatrix<T>& scales, int row, int block, int batch) {
    if (scales.layout == ScaleLayout::kRowMajor) return of(scales.bytes, row, block, batch);
    constexpr int kStep = interleaved_position(PatchShape::kPassRows, 0).col;
    return {scales(row, block, batch), kStep * scales.bytes.col_stride,
            scales.contains(row, block) ? kScaleAtomRows : 0};
  }

  constexpr bool has(int pass) const { return pass * PatchShape::kPassRows < rows; }
  constexpr GlobalPtr<T> operator[](int pass) const { return first + pass * step; }
};

using InputPiece = Vector<float, 16>;

// Calls `visit(pass, piece, grid.vectors)` for a thread's share of a patch, with zeros past the
// edges. The last argument is a constant in each copy of `visit`.
template <class In, class F>
TILEPIPE_DEVICE void for_each_piece(const GlobalMatrix<const In>& x, PatchGrid grid,
                                    PatchGrid::Place at, F visit) {
  constexpr PatchShape kPatch = quantize_patch(kDTypeOf<In>);
  constexpr int kVector = 16 / sizeof(In);
  constexpr int kLoads = kPatch.width / kVector;
  const auto strip = Strip<const In>::of(x, at.row, at.col, at.batch);
  if (!grid.vectors) {
    TILEPIPE_NO_UNROLL
    for (int pass = 0; pass < kPatch.passes; ++pass) {
      InputPiece piece{};
      TILEPIPE_UNROLL
      for (int i = 0; i < kPatch.width; ++i) {
        // With `at.col + i`, each of the sums would keep a register through all the passes.
        if (strip.has(pass) && i < x.cols - at.col)
          piece[i] = isa::cvt<float>((strip[pass] + i * x.col_stride).load());
      }
      visit(pass, piece, false);
    }
    return;
  }
  Vector<u32, 4> words[kPatch.passes][kLoads] = {};
  TILEPIPE_UNROLL
  for (int pass = 0; pass < kPatch.passes; ++pass) {
    TILEPIPE_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (strip.has(pass))
        words[pass][i] = (strip[pass].template as<u32>() + 4 * i).template load<4>();
    }
  }
  TILEPIPE_UNROLL
  for (int pass = 0; pass < kPatch.passes; ++pass) {
    InputPiece piece;
    TILEPIPE_UNROLL
    for (int i = 0; i < kPatch.width; ++i) {
      u32 word = words[pass][i / kVector][i % kVector * 4 / kVector];
      if constexpr (kSame<In, bf16>) word = i % 2 == 0 ? word << 16 : word & 0xffff0000;
      piece[i] = kSame<In, f16> ? isa::cvt<float>(bit_cast<Vector<f16, 2>>(word)[i % 2])
                                : bit_cast<float>(word);
    }
    visit(pass, piece, true);
  }
}

inline constexpr float kGpuNan = bit_cast<float>(0x7fffffff);
inline constexpr float kLeastTensorScale = 0x1p-126F;

// Divides a block by its MX scale, and gives that scale. `largest` is finite or NaN.
template <MicroFormat Format, int N>
TILEPIPE_DEVICE u8 apply_mx_scale(Vector<float, N>& x, float largest, ScaleRule rule) {
  constexpr bool kFp8 = elements_per_byte(Format) == 1;
  const int field = bit_cast<i32>(largest) >> 23;
  int code = max_of(field - (kFp8 ? 8 : 2), 0);
  if (rule == ScaleRule::kRoundUp) {
    code = isa::cvt_ue8m0<true>(isa::div_rn(largest, kFp8 ? 448.0F : 6.0F)).bits;
  }
  const bool is_nan = field == 255;
  const float inverse = is_nan ? kGpuNan : bit_cast<float>((254 - code) << 23);
  TILEPIPE_UNROLL
  for (int i = 0; i < N; ++i) x[i] = isa::mul_rn(x[i], inverse);
  return is_nan ? ue8m0::kNan : static_cast<u8>(code);
}

// The same for NVFP4. A tensor scale that is not positive and normal counts as NaN.
template <int N>
TILEPIPE_DEVICE u8 apply_nv_scale(Vector<float, N>& x, float largest, float tensor_scale,
                                  ScaleRule rule) {
  tensor_scale = tensor_scale >= kLeastTensorScale ? finite_or_nan(tensor_scale) : kGpuNan;
  // A block of zeros gets the scale 1.
  const float limit = isa::mul_rn(6.0F, tensor_scale);
  const float ratio =
      largest == 0 ? isa::fma_rn(tensor_scale, 0.0F, 1.0F) : isa::div_rn(largest, limit);
  u8 scale = isa::cvt<e4m3>(isa::max_nan(ratio, 0x1p-9F), 0.0F)[0].bits;
  constexpr u8 kLargestScale = 0x7e;
  if (rule == ScaleRule::kRoundUp && scale < kLargestScale &&
      widen_scale<MicroFormat::kNvFp4>(scale) < ratio)
    ++scale;
  float divisor = isa::mul_rn(widen_scale<MicroFormat::kNvFp4>(scale), tensor_scale);
  // Rare: moves the operands into the range where no step below underflows or overflows. Quotients
  // above 8 clamp anyway.
  if (divisor < 0x1p-80F || largest > isa::mul_rn(divisor, 1024.0F)) {
    const float boost = divisor < 0x1p-80F ? 0x1p64F : 1.0F;
    divisor = isa::mul_rn(divisor, boost);
    const float least = isa::mul_rn(divisor, -8.0F);
    TILEPIPE_UNROLL
    for (int i = 0; i < N; ++i) x[i] = -isa::max(-isa::max(isa::mul_rn(x[i], boost), least), least);
  }
  // A product with the rounded inverse, corrected once by its remainder, is the rounded quotient.
  const float inverse = isa::div_rn(1.0F, divisor);
  TILEPIPE_UNROLL
  for (int i = 0; i < N; ++i) {
    const float guess = isa::mul_rn(x[i], inverse);
    x[i] = isa::fma_rn(-isa::fma_rn(divisor, guess, -x[i]), inverse, guess);
  }
  return scale;
}

}  // namespace tilepipe::detail
