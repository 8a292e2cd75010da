#include "problem.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/ops/quantize/reference.h>

namespace tilepipe::timing {
namespace {

constexpr i64 kMaxCopies = 128;
constexpr i64 kSamplePatch = 64;

// Drawing every value would take longer than the timing. The period is a prime, so no two rows
// agree.
absl::StatusOr<HostTensor> normal_matrix(i64 rows, i64 cols, u64 seed) {
  TILEPIPE_ASSIGN_OR_RETURN(
      const HostTensor pool,
      HostTensor::normal(DType::kBf16, {std::min<i64>(rows * cols, 1'000'003)}, seed));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor matrix, HostTensor::zeros(DType::kBf16, {rows, cols}));
  for (std::span<u8> rest = matrix.bytes(); !rest.empty();) {
    const size_t count = std::min(rest.size(), pool.bytes().size());
    std::copy_n(pool.bytes().begin(), count, rest.begin());
    rest = rest.subspan(count);
  }
  return matrix;
}

absl::StatusOr<HostTensor> values_of(const Fp8Tensor& tensor) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostFp8 host, tensor.download());
  return dequantize(host);
}

}  // namespace

Contender our_kernel(const Shape& shape) {
  return {"tilepipe", [shape](const Operands& x, const Stream& stream) {
            const TensorRef a = x.a.values.slice(0, 0, shape.m);
            const TensorRef d = x.d.slice(0, 0, shape.m);
            return shape.fp8 ? block_scaled_gemm({a, x.a.scales.slice(0, 0, shape.m), x.a.block},
                                                 x.b, d, stream)
                             : gemm(a, x.b.values, d, stream);
          }};
}

absl::StatusOr<Problem> Problem::create(const Stream& stream, const Shape& shape,
                                        i64 rotation_bytes) {
  Problem problem;
  problem.shape_ = shape;
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor host_a, normal_matrix(shape.padded_m(), shape.k, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor host_b, normal_matrix(shape.n, shape.k, 2));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor a, stream.device().upload(host_a));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor b, stream.device().upload(host_b));
  for (i64 i = 0; i < std::min(rotation_bytes / shape.bytes() + 1, kMaxCopies); ++i)
    TILEPIPE_RETURN_IF_ERROR(problem.add_copy(stream, a, b));
  TILEPIPE_RETURN_IF_ERROR(stream.synchronize());
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor wide_a, shape.fp8 ? values_of(problem.scaled_[0])
                                                               : host_a.converted(DType::kF64));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor wide_b, shape.fp8 ? values_of(problem.scaled_[1])
                                                               : host_b.converted(DType::kF64));
  problem.sample(wide_a, wide_b);
  return problem;
}

absl::StatusOr<Fp8Ref> Problem::add_operand(const Stream& stream, const DeviceTensor& source,
                                            Fp8Block block) {
  const TensorRef& from = source.view();
  if (shape_.fp8) {
    TILEPIPE_ASSIGN_OR_RETURN(
        Fp8Tensor scaled, Fp8Tensor::allocate(stream.device(), from.rows(), from.cols(), block));
    TILEPIPE_RETURN_IF_ERROR(quantize_fp8(from, scaled, stream));
    return scaled_.emplace_back(std::move(scaled)).view();
  }
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor plain, stream.device().allocate(from.dtype, from.shape));
  TILEPIPE_RETURN_IF_ERROR(stream.copy(plain.view().data, from.data, source.buffer().size()));
  return Fp8Ref{plain_.emplace_back(std::move(plain)).view(), {}, block};
}

absl::Status Problem::add_copy(const Stream& stream, const DeviceTensor& a, const DeviceTensor& b) {
  Operands& copy = copies_.emplace_back();
  TILEPIPE_ASSIGN_OR_RETURN(copy.a, add_operand(stream, a, Fp8Block::k1x128));
  TILEPIPE_ASSIGN_OR_RETURN(copy.b, add_operand(stream, b, Fp8Block::k128x128));
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor d,
                            stream.device().allocate(DType::kBf16, {shape_.padded_m(), shape_.n}));
  copy.d = outputs_.emplace_back(std::move(d)).view();
  return absl::OkStatus();
}

void Problem::sample(const HostTensor& a, const HostTensor& b) {
  std::mt19937_64 random(3);
  const auto within = [&](i64 first, i64 end) {
    return first + static_cast<i64>(random() % std::min(kSamplePatch, end - first));
  };
  const auto row_of = [&](const HostTensor& matrix, i64 row) {
    return static_cast<const double*>(matrix.view().data) + row * shape_.k;
  };
  for (i64 top = 0; top < shape_.m; top += kSamplePatch) {
    for (i64 left = 0; left < shape_.n; left += kSamplePatch) {
      const i64 row = within(top, shape_.m);
      const i64 col = within(left, shape_.n);
      samples_.emplace_back(
          row * shape_.n + col,
          std::inner_product(row_of(a, row), row_of(a, row + 1), row_of(b, col), 0.0));
    }
  }
}

absl::Status Problem::check(const Stream& stream, const std::string& name,
                            absl::FunctionRef<absl::Status()> work) const {
  const DeviceTensor& output = outputs_[0];
  TILEPIPE_RETURN_IF_ERROR(stream.fill(output.view().data, 0xff, output.buffer().size()));
  TILEPIPE_RETURN_IF_ERROR(work());
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor d, output.download());
  i64 wrong = 0;
  for (i64 i = 0; i < shape_.m * shape_.n; ++i) wrong += std::isfinite(d.get(i)) ? 0 : 1;
  const double slack = 0.005 * std::sqrt(static_cast<double>(shape_.k));
  for (const auto& [index, expected] : samples_)
    wrong += std::abs(d.get(index) - expected) > std::abs(expected) / 128 + slack ? 1 : 0;
  if (wrong == 0) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat("%s is wrong in %d checked elements of %s %s", name,
                                            wrong, shape_.op(), shape_.text()));
}

}  // namespace tilepipe::timing
