// The step that makes a result block-scaled FP8 for the next product: it writes a scale for each
// 1 x 128, and divides by it. An epilogue of e4m3 then rounds and stores the values.
//
//   epilogue.write(apply_steps(outputs, Gated<Glu<Silu>>{}, p.requantize));
#pragma once

#include <tilepipe/pipeline/epilogue/outputs.h>
#include <tilepipe/pipeline/load/block_scales.h>
#include <tilepipe/pipeline/load/step_input.h>
#include <tilepipe/pipeline/registers/register_math.h>
#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe {

// The rule of block-scaled FP8, for one block.
class Fp8Scale {
 public:
  static constexpr float kLeastMagnitude = 1e-4F;

  // An infinity becomes NaN: it then stays visible, and leaves its block's scale alone.
  TILEPIPE_DEVICE static float admit(float x) { return isa::fma_rn(x, 0.0F, x); }

  // `largest` is the block's largest magnitude, and at least `kLeastMagnitude`.
  TILEPIPE_DEVICE explicit Fp8Scale(float largest, bool power_of_two = false)
      : value_(power_of_two ? raised(isa::div_rn(largest, 448.0F)) : isa::div_rn(largest, 448.0F)),
        inverse_(isa::div_rn(1.0F, value_)) {}

  // The least power of two that is not below a positive, normal `x`.
  static constexpr float raised(float x) {
    return bit_cast<float>((bit_cast<u32>(x) + 0x7fffff) & 0x7f800000);
  }

  // The scale itself: a stored e4m3 times this is the value.
  TILEPIPE_DEVICE float value() const { return value_; }
  // Another lane's scale. The whole warp calls it.
  TILEPIPE_DEVICE Fp8Scale of_lane(int lane, Site site = Site::here()) const {
    Fp8Scale other = *this;
    other.value_ = isa::shfl(value_, lane, site);
    other.inverse_ = isa::shfl(inverse_, lane, site);
    return other;
  }
  // x / value in three instructions. It rounds to the same e4m3 as the true f32 quotient does.
  TILEPIPE_DEVICE float divide(float x) const {
    const float near = isa::mul_rn(x, inverse_);
    return isa::fma_rn(-isa::fma_rn(near, value_, -x), inverse_, near);
  }

 private:
  float value_;
  float inverse_;
};

// Make it the last step. The host gives it the scales' tensor with `bind_step`.
struct Requantize {
  using Element = float;
  static constexpr Per kPer = Per::kElement;
  StepInput input;  // Where the scales go, as [M, N / 128].

  template <class Out> TILEPIPE_DEVICE Out apply(Out out) const {
    using Tile = typename Out::Tile;
    static_assert(Out::kForm == OutputForm::kPlain && Tile::kCols % kScaleBlock == 0,
                  "Requantising needs a tile that is not transposed, of whole blocks of 128.");
    TILEPIPE_UNROLL
    for (int i = 0; i < Tile::kRows / kWarpgroupRows * 2; ++i) {
      TILEPIPE_UNROLL
      for (int col = 0; col < Tile::kCols; col += kScaleBlock) {
        scale_block(out, i / 2, AccumulatorMap::value_at(i % 2, col / 8));
      }
    }
    return out;
  }

 private:
  // This thread's quarter of 128 columns of one row, from element `first`.
  template <class Out> TILEPIPE_DEVICE void scale_block(Out& out, int block, int first) const {
    constexpr int kElements = Out::Chunk::kElements;
    const auto index = [&](int i) { return first + AccumulatorMap::value_at(0, i / 2, i % 2); };
    const auto point = [&](int i) {
      return out.point(block * Out::Tile::kChunksPerRow + index(i) / kElements,
                       index(i) % kElements);
    };
    float largest = Fp8Scale::kLeastMagnitude;
    TILEPIPE_UNROLL
    for (int i = 0; i < kScaleBlock / 4; ++i) {
      float& x = out.values.at(block, index(i));
      x = point(i).col_inside ? Fp8Scale::admit(x) : 0.0F;
      largest = isa::max(largest, isa::abs(x));
    }
    const Fp8Scale scale(reduce_lanes<AccumulatorMap::kLanesPerRow>(largest, Maximum{}));
    TILEPIPE_UNROLL
    for (int i = 0; i < kScaleBlock / 4; ++i) {
      float& x = out.values.at(block, index(i));
      x = scale.divide(x);
    }
    if (const OutputPoint at = point(0); at.inside() && at.col % kScaleBlock == 0) {
      (GlobalPtr<float>{input.address} +
       (at.batch * input.batch_stride + at.row * input.row_stride +
        detail::scale_index(at.col) * input.col_stride))
          .store(scale.value());
    }
  }
};

}  // namespace tilepipe
