#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include <tilepipe/ops/gemm/reference.h>
#include <tilepipe/runtime/device/status.h>

namespace tilepipe {
namespace {

constexpr i64 kPatch = 4;  // Rows and columns whose sums stay in registers together.

// `kPatch` rows from `first`, as [K][kPatch], with zeros past the last row.
void read_patch(const HostTensor& matrix, i64 first, double* patch) {
  const i64 depth = matrix.shape()[1];
  for (i64 row = 0; row < kPatch; ++row) {
    for (i64 k = 0; k < depth; ++k)
      patch[k * kPatch + row] =
          first + row < matrix.shape()[0] ? matrix.get((first + row) * depth + k) : 0;
  }
}

std::array<double, kPatch * kPatch> multiply_patches(const double* a, const double* b, i64 depth) {
  std::array<double, kPatch * kPatch> sums{};
  for (i64 k = 0; k < depth; ++k, a += kPatch, b += kPatch) {
#pragma GCC unroll 16
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += a[i / kPatch] * b[i % kPatch];
  }
  return sums;
}

double finite_norm(const HostTensor& tensor) {
  long double squares = 0;
  for (i64 i = 0; i < tensor.size(); ++i) {
    if (const long double x = tensor.get(i); std::isfinite(x)) squares += x * x;
  }
  return static_cast<double>(std::sqrt(squares));
}

}  // namespace

absl::StatusOr<HostTensor> reference_gemm(const HostTensor& a, const HostTensor& b,
                                          const ProgressFunction& progress) {
  if (a.shape().size() != 2 || b.shape().size() != 2 || a.shape()[1] != b.shape()[1]) {
    return bad_argument("a is %s and b is %s; they must be [M, K] and [N, K]", to_string(a.shape()),
                        to_string(b.shape()));
  }
  const i64 m = a.shape()[0];
  const i64 n = b.shape()[0];
  const i64 depth = a.shape()[1];
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor d, HostTensor::zeros(DType::kF64, {m, n}));
  // All of A, and then room for one patch of B.
  const i64 padded_m = round_up(m, kPatch);
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor patches,
                            HostTensor::zeros(DType::kF64, {padded_m + kPatch, depth}));
  auto* a_patches = static_cast<double*>(patches.view().data);
  double* b_patch = a_patches + padded_m * depth;
  for (i64 row = 0; row < m; row += kPatch) read_patch(a, row, a_patches + row * depth);
  for (i64 col = 0; col < n; col += kPatch) {
    read_patch(b, col, b_patch);
    for (i64 row = 0; row < m; row += kPatch) {
      const auto sums = multiply_patches(a_patches + row * depth, b_patch, depth);
      for (i64 i = 0; i < kPatch * kPatch; ++i) {
        if (row + i / kPatch < m && col + i % kPatch < n)
          d.set((row + i / kPatch) * n + col + i % kPatch, sums[static_cast<size_t>(i)]);
      }
    }
    if (progress) progress(static_cast<double>(std::min(col + kPatch, n)) / static_cast<double>(n));
  }
  return d;
}

double relative_error(const HostTensor& got, const HostTensor& expected) {
  constexpr double kInfinite = std::numeric_limits<double>::infinity();
  if (got.shape() != expected.shape()) return kInfinite;
  long double squares = 0;
  for (i64 i = 0; i < got.size(); ++i) {
    const long double x = got.get(i);
    const long double y = expected.get(i);
    if (std::isfinite(x) != std::isfinite(y)) return kInfinite;
    if (std::isfinite(x)) squares += (x - y) * (x - y);
  }
  return squares == 0 ? 0 : static_cast<double>(std::sqrt(squares) / finite_norm(expected));
}

absl::StatusOr<GemmCheck> check_gemm(const HostTensor& a, const HostTensor& b, const HostTensor& d,
                                     DType input, const ProgressFunction& progress) {
  if (!is_float(d.dtype()) || d.dtype() == DType::kUe8m0)
    return bad_argument("d is %s; it must be a float with a sign", name_of(d.dtype()));
  GemmCheck check;
  TILEPIPE_ASSIGN_OR_RETURN(check.expected, reference_gemm(a, b, progress));
  check.error = relative_error(d, check.expected);

  const FloatFormat output = format_of(d.dtype());
  const auto depth = static_cast<double>(a.shape()[1]);
  check.bound = std::ldexp(1.0, -1 - output.mantissa_bits);
  const double norm = finite_norm(check.expected);
  if (norm == 0) return check;
  const double summing = size_of(input) == 1 ? 0x1p-7 : (depth + 64) * 0x1p-24;
  // Near 1 for unrelated operands. Where their products cancel, the same error weighs more.
  const double cancellation = finite_norm(a) * finite_norm(b) / (std::sqrt(depth) * norm);
  // Each instruction, of at least 8 products, cuts a subnormal sum to f32's least step.
  const double least = std::ldexp(1.0, output.least_exponent() - output.mantissa_bits) +
                       std::ceil(depth / 8) * 0x1p-149;
  const double underflow = least * std::sqrt(static_cast<double>(check.expected.size())) / norm;
  check.bound += summing * std::max(1.0, cancellation) + underflow;
  return check;
}

}  // namespace tilepipe
