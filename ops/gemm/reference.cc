#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include <tilepipe/ops/gemm/detail/error_bound.h>
#include <tilepipe/ops/gemm/reference.h>
#include <tilepipe/runtime/device/detail/float_environment.h>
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

double distance_between(const HostTensor& got, const HostTensor& expected) {
  constexpr double kInfinite = std::numeric_limits<double>::infinity();
  if (got.shape() != expected.shape()) return kInfinite;
  long double squares = 0;
  for (i64 i = 0; i < got.size(); ++i) {
    const long double x = got.get(i);
    const long double y = expected.get(i);
    if (std::isfinite(x) != std::isfinite(y)) return kInfinite;
    if (std::isfinite(x)) squares += (x - y) * (x - y);
  }
  return static_cast<double>(std::sqrt(squares));
}

}  // namespace

double detail::summing_allowance(const HostTensor& a, const HostTensor& b,
                                 const HostTensor& product, DType input) {
  const auto depth = static_cast<double>(a.shape()[1]);
  // About the product's norm, for unrelated operands. Where their products cancel, the error stays.
  const double operands = finite_norm(a) * finite_norm(b);
  if (operands == 0) return 0;
  const double summing = size_of(input) == 1 ? 0x1p-7 : (depth + 64) * 0x1p-24;
  // Each instruction, of at least 8 products, cuts a subnormal sum to f32's least step.
  const double underflow =
      std::ceil(depth / 8) * 0x1p-149 * std::sqrt(static_cast<double>(product.size()));
  return summing * std::max(finite_norm(product), operands / std::sqrt(depth)) + underflow;
}

GemmCheck detail::judge(const HostTensor& got, HostTensor expected, double allowance,
                        DType output) {
  const FloatFormat format = format_of(output);
  const double rounding = std::ldexp(1.0, -1 - format.mantissa_bits);
  const double underflow = std::ldexp(std::sqrt(static_cast<double>(expected.size())),
                                      format.least_exponent() - format.mantissa_bits);
  const double norm = finite_norm(expected);
  const double unit = norm == 0 ? 1 : norm;
  const double error = distance_between(got, expected) / unit;
  return {std::move(expected), error, (rounding * norm + allowance + underflow) / unit};
}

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
  const double distance = distance_between(got, expected);
  return distance == 0 ? 0 : distance / finite_norm(expected);
}

absl::StatusOr<GemmCheck> check_gemm(const HostTensor& a, const HostTensor& b, const HostTensor& d,
                                     DType input, const ProgressFunction& progress) {
  if (!is_float(d.dtype()) || d.dtype() == DType::kUe8m0)
    return bad_argument("d is %s; it must be a float with a sign", name_of(d.dtype()));
  const detail::DefaultFloatEnvironment environment;
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor expected, reference_gemm(a, b, progress));
  const double allowance = detail::summing_allowance(a, b, expected, input);
  return detail::judge(d, std::move(expected), allowance, d.dtype());
}

}  // namespace tilepipe
