// Times contenders against each other. Power limits make a card's clock drift, so only figures
// taken in turns in one process can be compared.
#pragma once

#include <span>
#include <vector>

#include "problem.h"

namespace tilepipe::timing {

struct Timing {
  double sample_seconds = 0.02;  // A sample is one replay of a graph of about this length.
  int rounds = 15;
  int warm_up_rounds = 2;
};

absl::StatusOr<double> seconds_of(const Stream& stream, absl::FunctionRef<absl::Status()> work);
absl::StatusOr<Graph> capture_launches(const Stream& stream, i64 launches,
                                       absl::FunctionRef<absl::Status(i64)> launch);

// The median microseconds of one of each graph's `launches`.
absl::StatusOr<std::vector<double>> race(std::span<const Graph> graphs, i64 launches,
                                         const Stream& stream, Timing timing);

// cuBLASLt's best guesses for the shape, up to eight. kNotFound where the library is missing.
absl::StatusOr<std::vector<Contender>> cublaslt_contenders(const Problem& problem,
                                                           const DeviceContext& device);
// The fastest of those that give the right result.
absl::StatusOr<Contender> best_cublaslt(const Problem& problem, const Stream& stream);

struct Result {
  std::vector<double> us;  // Ours, and then the peer's if it ran.
  absl::Status peer;
};

// Checks `ours`, and times it beside cuBLASLt. The simulator has no peer.
absl::StatusOr<Result> time_product(const DeviceContext& device, const Shape& shape,
                                    const Contender& ours);

}  // namespace tilepipe::timing
