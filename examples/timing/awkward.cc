#include "awkward.h"

#include "winners.h"

namespace tilepipe::timing {

Shape Awkward::resized(const Sizes& sizes) const {
  Shape other = shape;
  other.m = sizes[0];
  other.n = sizes[1];
  other.k = sizes[2];
  return other;
}

std::vector<Awkward> awkward_inputs() {
  using enum Awkward::Kind;
  using enum ScaleOrder;
  using Sizes = Awkward::Sizes;
  // GPT-2's head. The lesser vocabularies leave the same remainder by 128.
  constexpr i64 kTokens = 4096;
  constexpr i64 kWords = 50257;
  constexpr i64 kWidth = 768;
  constexpr i64 kSide = 4096;
  const auto stored_by_k = [](DType input, DType output) {
    return Shape{.m = kSide,
                 .n = kSide,
                 .k = kSide,
                 .plain = input,
                 .output = output,
                 .storage = {.b_transposed = true}};
  };
  const auto scaled = [](i64 m, i64 k, Storage storage) {
    return Shape{.fp8 = true, .m = m, .n = kSide, .k = k, .storage = storage};
  };
  const auto adding = [](Addend addend, i64 m, i64 n, i64 k) {
    return Shape{.m = m, .n = n, .k = k, .addend = addend};
  };
  return {
      {"head forward", kOutput, {.m = kTokens, .n = kWords, .k = kWidth}, {256, 4049, kWidth}},
      {"head forward, padded pitch",
       kOutput,
       {.m = kTokens, .n = kWords, .k = kWidth, .storage = {.padded_d = true}},
       {256, 4049, kWidth}},
      {"head dX",
       kOperand,
       {.m = kTokens, .n = kWidth, .k = kWords, .storage = {.b_transposed = true}},
       {256, kWidth, 2001},
       2},
      {"head dW",
       kOperand,
       {.m = kWords,
        .n = kWidth,
        .k = kTokens,
        .storage = {.a_transposed = true, .b_transposed = true}},
       {2001, kWidth, 1024},
       2,
       Sizes{81, 128, 200}},
      {"e4m3, B stored [K, N]",
       kOperand,
       stored_by_k(DType::kE4m3, DType::kBf16),
       {kSide, 256, 1024}},
      {"i8, B stored [K, N]", kOperand, stored_by_k(DType::kI8, DType::kI32), {kSide, 256, 2048}},
      {"tf32, B stored [K, N]",
       kOperand,
       stored_by_k(DType::kTf32, DType::kF32),
       {kSide, 256, 512}},
      {"fp8, row-major A scales",
       kScales,
       scaled(kSide, 7168, {.a_scales = kRowMajor}),
       {256, kSide, 2048}},
      {"fp8, unpadded A scales",
       kScales,
       scaled(kSide - 1, 7168, {.a_scales = kColumnMajor}),
       {255, kSide, 2048}},
      {"fp8, packed B scales",
       kScales,
       scaled(kSide, 768, {.b_scales = kRowMajor}),
       {1024, 1024, 768}},
      {"fp8, packed B scales",
       kScales,
       scaled(kSide, 2880, {.b_scales = kRowMajor}),
       {1024, 512, 2880},
       4,
       Sizes{16, 256, 320}},
      {"fp8, column-major B scales",
       kScales,
       scaled(kSide, 7168, {.b_scales = kColumnMajor}),
       {512, 512, 7168}},
      // These three are counted as they are, since their kernels depend on a whole card's SMs.
      {"8 busy experts of 256",
       kExperts,
       {.m = 4, .n = 1024, .k = 2048, .experts = 8, .spacing = 32},
       {4, 1024, 2048},
       kH100Sms},
      {"bf16, bias",
       kStep,
       adding(Addend::kBias, 16, 256, 7168),
       {16, 256, 7168},
       kH100Sms,
       Sizes{16, 128, 512}},
      {"bf16, alpha and beta",
       kStep,
       adding(Addend::kAlphaAndBeta, 256, 256, 65536),
       {256, 256, 65536},
       kH100Sms},
      {"bf16, residual", kStep, adding(Addend::kResidual, kSide, kSide, kSide), {512, 512, kSide}},
      {"bf16, C", kStep, adding(Addend::kC, kSide, kSide, kSide), {512, 512, kSide}},
      {"bf16, f32 output",
       kStep,
       {.m = kSide, .n = kSide, .k = kSide, .output = DType::kF32},
       {512, 512, kSide}},
  };
}

Shape round_neighbour(Shape shape) {
  const bool sixteen_bits = size_of(shape.input()) == 2;
  const i64 unit = 16 / size_of(shape.input());
  shape.storage = {.a_transposed = sixteen_bits && shape.storage.a_transposed,
                   .b_transposed = sixteen_bits && shape.storage.b_transposed};
  if (shape.storage.a_transposed) shape.m = round_up(shape.m, unit);
  shape.n = round_up(shape.n, unit);
  shape.k = round_up(shape.k, unit);
  if (sixteen_bits) shape.output = shape.input();
  shape.addend = Addend::kNone;
  shape.spacing = 1;
  return shape;
}

Nearest nearest_for_cublaslt(const Shape& shape) {
  Nearest nearest{shape, ""};
  Storage& storage = nearest.shape.storage;
  const auto note = [&](const std::string& change) {
    nearest.change += (nearest.change.empty() ? "" : ", and ") + change;
  };
  if (size_of(shape.input()) == 1) {
    if (std::exchange(storage.a_transposed, false)) note("A stored [M, K]");
    if (std::exchange(storage.b_transposed, false)) note("B stored [N, K]");
  }
  if (std::exchange(storage.a_scales, ScaleOrder::kPadded) != ScaleOrder::kPadded)
    note(absl::StrFormat("column-major A scales, with M = %d", nearest.shape.padded_m()));
  if (std::exchange(storage.b_scales, ScaleOrder::kPadded) != ScaleOrder::kPadded)
    note("row-major B scales, padded to 16 bytes");
  if (std::exchange(nearest.shape.spacing, 1) > 1) note("a batch of the busy experts alone");
  if (shape.addend == Addend::kResidual) note("the residual as C");
  return nearest;
}

}  // namespace tilepipe::timing
