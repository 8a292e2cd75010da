// Times contenders against each other. Power limits make a card's clock drift, so only figures
// taken in turns in one process can be compared.
#pragma once

#include <span>
#include <vector>

#include "problem.h"

namespace tilepipe::cli {

struct Timing {
  double sample_seconds = 0.02;  // A sample is one replay of a graph of about this length.
  int rounds = 15;
  int warm_up_rounds = 2;
};

// The median microseconds of one launch of each. Each one's graph is checked too, since launches
// overlap in it.
absl::StatusOr<std::vector<double>> race(const Problem& problem,
                                         std::span<const Contender> contenders,
                                         const Stream& stream, Timing timing);

// cuBLASLt's best guesses for the shape, up to eight. kNotFound where the library is missing.
absl::StatusOr<std::vector<Contender>> cublaslt_contenders(const Problem& problem,
                                                           const DeviceContext& device);

}  // namespace tilepipe::cli
