// One product of the benchmark: its operands on the device, and the check of a result.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tilepipe/ops/gemm/planning.h>

#include "data.h"
#include "race.h"

namespace tilepipe::timing {

// Copies of the operands add up to this, so that a launch does not find its inputs in L2.
inline constexpr i64 kRotationBytes = i64{1} << 30;

// The first is what `Fp8Tensor` has. The others have no padding.
enum class ScaleOrder : u8 { kPadded, kRowMajor, kColumnMajor };

// How a product's tensors lie in memory. By default each is packed, with K adjacent.
struct Storage {
  bool a_transposed = false;  // Stored as [K, M].
  bool b_transposed = false;
  bool padded_d = false;  // Its rows are a multiple of 16 bytes apart.
  ScaleOrder a_scales = ScaleOrder::kPadded;
  ScaleOrder b_scales = ScaleOrder::kPadded;

  friend bool operator==(const Storage&, const Storage&) = default;
};

// What is added to the sums. Only `kAlphaAndBeta` has factors other than 1.
enum class Addend : u8 { kNone, kBias, kResidual, kC, kAlphaAndBeta };

// Of FP8 operands. By default block scales are any floats, and plain operands have none.
enum class Scales : u8 { kDefault, kPowersOfTwo, kPerTensor };

// Whether `arch` is that of an SM100 or an SM120, as a device or `precompile` names it.
inline bool is_blackwell(const std::string& arch) {
  return !arch.ends_with("90") && !arch.ends_with("90a");
}

// With `weights`, K is a multiple of 512, and of the members after it only `tokens` is used.
struct Shape {
  bool fp8 = false;
  i64 m = 0;  // For each expert, if there are any.
  i64 n = 0;
  i64 k = 0;
  i64 experts = 0;                     // Those that have rows.
  std::optional<Format> weights = {};  // If they are sparse, microscaled or unpacked to bf16.
  DType plain = DType::kBf16;          // Of both operands, without `fp8`.
  DType output = DType::kBf16;
  Storage storage = {};
  Addend addend = Addend::kNone;
  i64 spacing = 1;  // One expert in so many has rows.
  Scales scales = Scales::kDefault;
  std::optional<Format> tokens = {};  // If they are microscaled, as `weights` then are.

  // Of the weights.
  Format format() const {
    return weights.value_or(fp8 ? Format::fp8(Fp8Block::k128x128) : Format::plain(plain));
  }
  Format a_format() const {
    return tokens.value_or(block_scaled() ? Format::fp8(Fp8Block::k1x128) : Format::plain(input()));
  }
  bool sparse() const { return weights && weights->two_of_four; }
  bool unpacked() const { return weights && !sparse() && !tokens; }
  DType input() const { return fp8 ? DType::kE4m3 : plain; }
  std::string op() const;
  std::string text() const;
  bool block_scaled() const { return fp8 && !weights; }
  // Whether cuBLASLt needs a call for each expert, since a batch would share its block scales.
  bool called_by_expert() const { return block_scaled() || tokens; }
  i64 groups() const { return std::max<i64>(experts, 1); }
  // cuBLASLt's block-scaled mode needs this many rows.
  i64 padded_m() const {
    return block_scaled() && storage.a_scales == ScaleOrder::kPadded ? round_up<i64>(m, 4) : m;
  }
  float alpha() const { return addend == Addend::kAlphaAndBeta ? 0.5F : 1; }
  float beta() const { return addend == Addend::kAlphaAndBeta ? 0.75F : 1; }  // Of any addend.
  i64 weight_bytes() const;
  // What our kernel must read and write, but for an addend.
  i64 bytes() const;

  friend bool operator==(const Shape&, const Shape&) = default;
};

// The weights that the suite "fp4" multiplies by bf16 tokens.
inline constexpr std::array kUnpackedFormats{
    Format::microscaled(MicroFormat::kMxFp4),
    Format::microscaled(MicroFormat::kNvFp4),
    Format::affine(DType::kI4, {1, 128}, DType::kBf16),
    Format::affine(DType::kI4, {1, 128}, DType::kBf16, true),
    Format::affine(DType::kI8, Format::kEachRow),
    Format::affine(DType::kE4m3, Format::kEachRow)};

// Those of the dense, middle, fp8, decode, grouped and sparse suites, and on a Blackwell of its
// own.
std::vector<Shape> product_shapes(const std::string& arch);

// What cuBLASLt multiplies its sums by for each NVFP4 operand. It keeps the values exact in bf16.
inline constexpr float kTensorScale = 0x1p-6F;

// A and D have `padded_m` rows for each expert. B is dense, whatever form our kernel takes it in,
// unless both operands are microscaled: then they are as stored, with interleaved scales.
struct Operands {
  Fp8Ref a;
  Fp8Ref b;
  TensorRef d;
  TensorRef addend;  // Of D's type: [N] for a bias, and otherwise packed [M, N].
};

// Contenders refer to it, so it stays in its place.
class Problem {
 public:
  static absl::StatusOr<std::unique_ptr<Problem>> create(const Stream& stream, const Shape& shape,
                                                         i64 rotation_bytes);
  Problem(const Stream& stream, const Shape& shape) : shape_(shape), arena_(stream) {}

  const Shape& shape() const { return shape_; }
  const Stream& stream() const { return arena_.stream(); }
  const std::vector<Operands>& copies() const { return copies_; }
  // A's scales as [experts, K / 128, M], or with whole atoms for each expert, for a peer that takes
  // one at a time.
  const TensorRef& scales_by_expert() const { return scales_by_expert_; }

  // Every element of D must be finite, and one in each 64 x 64 near its float64 value.
  Contender contender(decltype(Contender::launch) launch, bool writes_transposed = false) const;
  // The library's op for the shape, with its addend.
  Contender ours(const GemmOptions& options = {}, bool with_workspace = true) const;
  absl::StatusOr<GemmCandidate> our_choice(const GemmOptions& options,
                                           bool with_workspace = true) const;

 private:
  struct Patterns;

  absl::Status fill(i64 rotation_bytes);
  absl::Status add_copy(const Patterns& patterns);
  absl::Status add_inputs(const Patterns& patterns, Operands& x, GemmArguments& ours);
  absl::StatusOr<TensorRef> add_weights(const HostTensor& pattern);
  absl::StatusOr<Groups> add_groups();
  GemmOptions options_for(size_t copy, GemmOptions options, bool with_workspace) const;
  void sample(const Patterns& patterns);
  absl::Status verify(bool transposed) const;

  Shape shape_;
  Arena arena_;
  Scratch workspace_;
  TensorRef scales_by_expert_;
  std::vector<Operands> copies_;
  // Our kernel's view of each copy.
  std::vector<GemmArguments> arguments_;
  std::vector<DeviceOperand> weights_;  // Where they are not dense.

  struct Sample {
    i64 row;
    i64 col;
    double value;
  };
  std::vector<Sample> samples_;
  mutable std::vector<u8> result_;  // Kept, since fresh pages cost more than the copy.
};

}  // namespace tilepipe::timing
