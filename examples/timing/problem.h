// One product of the benchmark: its operands on the device, and the check of a result.
#pragma once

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

enum class Weights : u8 { kDense, kSparse, kMxFp4, kNvFp4 };

// K is a multiple of 512, so that nothing has padding but the rows that `padded_m` adds.
struct Shape {
  bool fp8 = false;
  i64 m = 0;  // For each expert, if there are any.
  i64 n = 0;
  i64 k = 0;
  i64 experts = 0;
  Weights weights = Weights::kDense;

  Format format() const;  // Of the weights.
  std::string op() const;
  std::string text() const;
  bool block_scaled() const { return fp8 && weights == Weights::kDense; }
  i64 groups() const { return std::max<i64>(experts, 1); }
  // cuBLASLt's block-scaled mode needs this many rows.
  i64 padded_m() const { return block_scaled() ? round_up<i64>(m, 4) : m; }
  i64 weight_bytes() const;
  // What our kernel must read and write.
  i64 bytes() const { return weight_bytes() + groups() * m * (k * (fp8 ? 1 : 2) + 2 * n); }
};

// Those of the dense, middle, fp8, decode, grouped and sparse suites.
std::vector<Shape> product_shapes();

// A and D have `padded_m` rows for each expert. B is dense, whatever form our kernel takes it in.
// Only a block-scaled shape has scales.
struct Operands {
  Fp8Ref a;
  Fp8Ref b;
  TensorRef d;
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
  // A's scales as [experts, K / 128, M], for a peer that takes one expert at a time.
  const TensorRef& scales_by_expert() const { return scales_by_expert_; }

  // Every element of D must be finite, and one in each 64 x 64 near its float64 value.
  Contender contender(decltype(Contender::launch) launch, bool writes_transposed = false) const;
  // The library's op for the shape. It is given a full workspace.
  Contender ours(GemmOptions options = {}) const;
  absl::StatusOr<GemmCandidate> our_choice(GemmOptions options) const;

 private:
  struct Patterns;

  absl::Status fill(i64 rotation_bytes);
  absl::Status add_copy(const Patterns& patterns);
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
  mutable std::vector<u16> result_;  // Kept, since fresh pages cost more than the copy.
};

}  // namespace tilepipe::timing
