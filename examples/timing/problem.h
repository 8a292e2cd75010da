// One shape of the benchmark: its operands on the device, and the check of a result.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <tilepipe/ops/quantize/quantize.h>

namespace tilepipe::timing {

struct Shape {
  bool fp8 = false;
  i64 m = 0;
  i64 n = 0;
  i64 k = 0;

  const char* op() const { return fp8 ? "fp8 block-scaled" : "bf16"; }
  std::string text() const { return absl::StrFormat("%dx%dx%d", m, n, k); }
  // cuBLASLt's block-scaled mode needs this many rows.
  i64 padded_m() const { return fp8 ? round_up<i64>(m, 4) : m; }
  i64 bytes() const { return (m + n) * k * (fp8 ? 1 : 2) + 2 * m * n; }
};

// With `padded_m` rows. For bf16 the scales are empty.
struct Operands {
  Fp8Ref a;
  Fp8Ref b;
  TensorRef d;
};

struct Contender {
  std::string name;
  std::function<absl::Status(const Operands&, const Stream&)> run;
};

Contender our_kernel(const Shape& shape);

class Problem {
 public:
  // Standard normal inputs, in as many copies as add up to `rotation_bytes`, so that a launch does
  // not find its inputs in L2.
  static absl::StatusOr<Problem> create(const Stream& stream, const Shape& shape,
                                        i64 rotation_bytes);

  const Shape& shape() const { return shape_; }
  const std::vector<Operands>& copies() const { return copies_; }

  // Fills the first copy's output with NaN and runs `work`. Every element must then be finite, and
  // one in each 64 x 64 must be within a bf16 step plus 0.5% of sqrt(K) of its float64 value.
  absl::Status check(const Stream& stream, const std::string& name,
                     absl::FunctionRef<absl::Status()> work) const;

 private:
  absl::Status add_copy(const Stream& stream, const DeviceTensor& a, const DeviceTensor& b);
  absl::StatusOr<Fp8Ref> add_operand(const Stream& stream, const DeviceTensor& source,
                                     Fp8Block block);
  void sample(const HostTensor& a, const HostTensor& b);

  Shape shape_;
  std::vector<DeviceTensor> outputs_;
  std::vector<DeviceTensor> plain_;
  std::vector<Fp8Tensor> scaled_;
  std::vector<Operands> copies_;
  std::vector<std::pair<i64, double>> samples_;  // Index in D, and its value.
};

}  // namespace tilepipe::timing
