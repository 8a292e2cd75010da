// The expert layer in float64 on the host. It quantises where the device does, since FP8's own loss
// of a few percent would hide small mistakes.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include <tilepipe/ops/gemm/reference.h>

#include "weights.h"

namespace tilepipe {

// Each token's weight for each expert, and NaN where it did not choose it. Two logits may be closer
// than f32 can tell, so the device's choices are taken, after a check that each has its rank.
inline absl::StatusOr<HostTensor> reference_routing(const Weights& weights, const HostTensor& x,
                                                    const HostTensor& chosen) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor logits, reference_gemm(x, weights.router));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor shares, HostTensor::zeros(DType::kF64, logits.shape()));
  const i64 experts = logits.shape()[1];
  const i64 top_k = chosen.size() / x.shape()[0];
  for (i64 token = 0; token < x.shape()[0]; ++token) {
    const i64 first = token * experts;
    std::vector<double> ranked;
    for (i64 at = first; at < first + experts; ++at) {
      ranked.push_back(logits.get(at));
      shares.set(at, NAN);
    }
    std::ranges::sort(ranked, std::greater());
    const double slack = 0x1p-14 * std::max(ranked.front(), -ranked.back());
    double total = 0;
    for (i64 k = 0; k < top_k; ++k) total += std::exp(ranked[k] - ranked[0]);
    for (i64 k = 0; k < top_k; ++k) {
      const auto expert = static_cast<i64>(chosen.get(token * top_k + k));
      if (expert < 0 || expert >= experts || !std::isnan(shares.get(first + expert)) ||
          !(std::abs(logits.get(first + expert) - ranked[k]) <= slack)) {
        return absl::AbortedError(absl::StrFormat("choice %d of token %d is wrong", k, token));
      }
      shares.set(first + expert, std::exp(logits.get(first + expert) - ranked[0]) / total);
    }
  }
  return shares;
}

inline absl::StatusOr<HostTensor> reference_projection(const HostTensor& x, const HostFp8& weight) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostFp8 quantized, reference_quantize_fp8(x, Fp8Block::k1x128));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor a, dequantize(quantized));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor b, dequantize(weight));
  return reference_gemm(a, b);
}

inline absl::StatusOr<HostTensor> reference_expert(const HostTensor& x,
                                                   const std::array<HostFp8, 3>& expert) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor gate, reference_projection(x, expert[kGate]));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor up, reference_projection(x, expert[kUp]));
  for (i64 i = 0; i < up.size(); ++i)
    up.set(i, up.get(i) * gate.get(i) / (1 + std::exp(-gate.get(i))));
  return reference_projection(up, expert[kDown]);
}

inline absl::StatusOr<HostTensor> reference_layer(const Weights& weights, const HostTensor& x,
                                                  const HostTensor& chosen) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor shares, reference_routing(weights, x, chosen));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor out, HostTensor::zeros(DType::kF64, x.shape()));
  const i64 experts = std::ssize(weights.experts);
  const i64 hidden = weights.hidden;
  for (i64 expert = 0; expert < experts; ++expert) {
    std::vector<i64> tokens;
    for (i64 token = 0; token < x.shape()[0]; ++token) {
      if (!std::isnan(shares.get(token * experts + expert))) tokens.push_back(token);
    }
    if (tokens.empty()) continue;
    const auto place = [&](i64 i) { return tokens[i / hidden] * hidden + i % hidden; };
    TILEPIPE_ASSIGN_OR_RETURN(HostTensor rows,
                              HostTensor::zeros(DType::kF64, {std::ssize(tokens), hidden}));
    for (i64 i = 0; i < rows.size(); ++i) rows.set(i, x.get(place(i)));
    TILEPIPE_ASSIGN_OR_RETURN(rows, reference_expert(rows, weights.experts[expert]));
    for (i64 i = 0; i < rows.size(); ++i) {
      const double share = shares.get(tokens[i / hidden] * experts + expert);
      out.set(place(i), out.get(place(i)) + share * rows.get(i));
    }
  }
  return out;
}

}  // namespace tilepipe
