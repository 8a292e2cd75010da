// What the tile tests share: inputs, and the float64 arithmetic that they compare with.
#pragma once

#include <cmath>
#include <complex>
#include <numbers>

#include <tilepipe/ops/gemm/reference.h>
#include <tilepipe/runtime/module/module.h>

#include "tests/support/paths.h"
#include "tests/support/testing.h"

namespace tilepipe::testing {

inline DeviceTensor on(const DeviceContext& device, const HostTensor& tensor) {
  return must(device.upload(tensor));
}
inline HostTensor normal(DType type, const Extents& shape, u64 seed) {
  return must(HostTensor::normal(type, shape, seed));
}
inline HostTensor tensor_of(const Extents& shape, const std::vector<double>& values) {
  return must(HostTensor::of(DType::kF32, shape, values));
}
inline std::vector<double> values_in(const DeviceTensor& tensor) {
  return values_of(must(tensor.download()));
}

inline HostTensor copy_of(const TensorRef& view) { return must(HostTensor::copy_of(view)); }
inline HostTensor transposed(const HostTensor& a) { return copy_of(a.view().transposed()); }
inline HostTensor times(const HostTensor& a, const HostTensor& b) {
  return must(reference_gemm(a, transposed(b)));
}
inline double epsilon_of(DType type) { return std::ldexp(1, -format_of(type).mantissa_bits); }

// With `other` in the other triangle.
inline HostTensor triangle_of(const HostTensor& a, bool lower, double other = 0) {
  HostTensor part = copy_of(a.view());
  const i64 n = a.shape()[0];
  for (i64 i = 0; i < a.size(); ++i) {
    if (lower ? i % n > i / n : i % n < i / n) part.set(i, other);
  }
  return part;
}

// Its condition number is below 6 or so.
inline HostTensor positive_definite(DType type, i64 n, u64 seed) {
  const HostTensor root = must(HostTensor::normal(DType::kF64, {n, n}, seed));
  HostTensor a = must(reference_gemm(root, root));
  for (i64 i = 0; i < n; ++i) a.set(i * n + i, a.get(i * n + i) + static_cast<double>(n));
  return must(a.converted(type));
}

// Of each run of n real and imaginary parts, by the definition.
inline HostTensor dft_of(const HostTensor& x, i64 n, int sign = -1) {
  std::vector<double> roots;
  for (i64 k = 0; k < n; ++k) {
    const long double angle = sign * 2 * std::numbers::pi_v<long double> * k / n;
    roots.insert(roots.end(),
                 {static_cast<double>(std::cos(angle)), static_cast<double>(std::sin(angle))});
  }
  const std::vector<double> values = values_of(x);
  HostTensor y = must(HostTensor::zeros(DType::kF64, x.shape()));
  for (i64 out = 0; out < x.size(); out += 2) {
    const double* row = values.data() + out / (2 * n) * 2 * n;
    long double re = 0;
    long double im = 0;
    for (i64 j = 0; j < n; ++j) {
      const double* root = roots.data() + out / 2 * j % n * 2;
      re += row[2 * j] * root[0] - row[2 * j + 1] * root[1];
      im += row[2 * j] * root[1] + row[2 * j + 1] * root[0];
    }
    y.set(out, static_cast<double>(re));
    y.set(out + 1, static_cast<double>(im));
  }
  return y;
}

// Built quickly, and on a GPU from the built-in code alone, whose bits the tests know.
inline Module test_module(const std::string& file) {
  Module module = must(Module::from_file(source_file("tests/ops/tile/" + file)));
  REQUIRE_OK(set_module_options({.enable_mathdx_gemm = false,
                                 .enable_mathdx_solver = false,
                                 .enable_mathdx_fft = false,
                                 .optimization_level = 0},
                                module));
  return module;
}

}  // namespace tilepipe::testing
