// Tensors of small whole numbers, whose sums and products are exact in any order.
#pragma once

#include <random>
#include <vector>

#include "tests/support/testing.h"

namespace tilepipe::testing {

using Numbers = std::vector<double>;

inline HostTensor integers(DType type, const Extents& shape, int least, int most, unsigned seed) {
  std::mt19937 engine(seed);
  HostTensor tensor = filled(type, shape, 0);
  for (i64 i = 0; i < tensor.size(); ++i) {
    tensor.set(i, least + static_cast<int>(engine() % (most - least + 1)));
  }
  return tensor;
}

// Appends a * b^T, for rows of `k` numbers.
inline void append_product(Numbers& d, const Numbers& a, const Numbers& b, size_t k) {
  for (const double* x = a.data(); x < a.data() + a.size(); x += k) {
    for (const double* y = b.data(); y < b.data() + b.size(); y += k) {
      double sum = 0;
      for (size_t i = 0; i < k; ++i) sum += x[i] * y[i];
      d.push_back(sum);
    }
  }
}

}  // namespace tilepipe::testing
