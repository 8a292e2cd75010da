// For tests of Blackwell's roles on both simulators: operands whose sums are exact in any order.
#pragma once

#include <numeric>
#include <random>
#include <string>
#include <vector>

#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/module/module.h>

#include "tests/support/paths.h"
#include "tests/support/testing.h"

namespace tilepipe::testing {

// `name` is K's in `header`. The host's build is the test's own, which saves a compilation.
template <class K>
Kernel kernel_on(const DeviceContext& device, const std::string& header, const std::string& name) {
  if (device.info().runs_host_code()) return must(load_kernel<K>(device));
  return must(
      must(Module::from_file(source_file(header))).kernel(device, "tilepipe::testing::" + name));
}

// Small integers, and if `scaled`, a power of two for each 32 of them.
struct ExactOperand {
  static constexpr int kBlock = 32;
  HostTensor values;
  HostTensor scales;

  ExactOperand(DType type, i64 rows, i64 cols, bool scaled, unsigned seed)
      : values(must(HostTensor::zeros(type, {rows, cols}))),
        scales(must(HostTensor::zeros(DType::kUe8m0, {rows, cols / kBlock}))) {
    std::mt19937 random(seed);
    for (i64 i = 0; i < values.size(); ++i) values.set(i, static_cast<int>(random() % 9) - 4);
    for (i64 i = 0; i < scales.size(); ++i) scales.set(i, scaled ? 1 << random() % 3 : 1);
  }

  std::vector<int> integers() const {
    std::vector<int> all(values.size());
    for (i64 i = 0; i < values.size(); ++i)
      all[i] = static_cast<int>(values.get(i) * scales.get(i / kBlock));
    return all;
  }
};

// A * B^T over their first `depth` columns.
inline std::vector<double> exact_product(const ExactOperand& a, const ExactOperand& b, i64 depth) {
  const std::vector<int> left = a.integers();
  const std::vector<int> right = b.integers();
  const i64 cols = a.values.shape()[1];
  std::vector<double> sums;
  for (const int* row = left.data(); row != left.data() + left.size(); row += cols) {
    for (const int* col = right.data(); col != right.data() + right.size(); col += cols)
      sums.push_back(std::inner_product(row, row + depth, col, 0));
  }
  return sums;
}

}  // namespace tilepipe::testing
