// The routing in float64 on the host. The library has the reference of the rest.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>
#include <vector>

#include <tilepipe/ops/gemm/reference.h>

#include "weights.h"

namespace tilepipe {

// The weight of each choice. Two logits may be closer than f32 can tell, so the device's choices
// are taken, after a check that each has its rank.
inline absl::StatusOr<HostTensor> reference_routing(const Weights& weights, const HostTensor& x,
                                                    const HostTensor& chosen) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor logits, reference_gemm(x, weights.router));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor shares, HostTensor::zeros(DType::kF32, chosen.shape()));
  const i64 experts = logits.shape()[1];
  const i64 top_k = chosen.shape()[1];
  for (i64 token = 0; token < x.shape()[0]; ++token) {
    const i64 first = token * experts;
    std::vector<double> ranked;
    for (i64 at = first; at < first + experts; ++at) ranked.push_back(logits.get(at));
    std::ranges::sort(ranked, std::greater());
    const double slack = 0x1p-14 * std::max(ranked.front(), -ranked.back());
    double total = 0;
    for (i64 k = 0; k < top_k; ++k) total += std::exp(ranked[k] - ranked[0]);
    std::set<i64> seen;
    for (i64 k = 0; k < top_k; ++k) {
      const auto expert = static_cast<i64>(chosen.get(token * top_k + k));
      if (expert < 0 || expert >= experts || !seen.insert(expert).second ||
          !(std::abs(logits.get(first + expert) - ranked[k]) <= slack)) {
        return absl::AbortedError(absl::StrFormat("choice %d of token %d is wrong", k, token));
      }
      shares.set(token * top_k + k, std::exp(logits.get(first + expert) - ranked[0]) / total);
    }
  }
  return shares;
}

}  // namespace tilepipe
