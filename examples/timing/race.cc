#include "race.h"

#include <algorithm>

namespace tilepipe::timing {
namespace {

constexpr i64 kRotationBytes = i64{1} << 30;
constexpr Timing kSimulatorTiming{.sample_seconds = 0, .rounds = 3, .warm_up_rounds = 0};

// Whole turns through the copies. The rates are an H100's, and only set the length of a sample.
i64 launches_per_sample(const Problem& problem, double sample_seconds) {
  const Shape& shape = problem.shape();
  const double flops = 2.0 * static_cast<double>(shape.m * shape.n) * static_cast<double>(shape.k);
  const double seconds = std::max(flops / (shape.fp8 ? 1300e12 : 700e12),
                                  2e-6 + static_cast<double>(shape.bytes()) / 3e12);
  return round_up<i64>(std::max<i64>(static_cast<i64>(sample_seconds / seconds), 1),
                       std::ssize(problem.copies()));
}

absl::Status check_once(const Problem& problem, const Contender& contender, const Stream& stream) {
  return problem.check(stream, contender.name,
                       [&] { return contender.run(problem.copies()[0], stream); });
}

// Each one's graph is checked too, since launches overlap in it.
absl::StatusOr<std::vector<double>> race_on(const Problem& problem,
                                            std::span<const Contender> contenders,
                                            const Stream& stream, Timing timing) {
  const i64 launches = launches_per_sample(problem, timing.sample_seconds);
  const std::vector<Operands>& copies = problem.copies();
  std::vector<Graph> graphs;
  for (const Contender& contender : contenders) {
    TILEPIPE_ASSIGN_OR_RETURN(Graph graph, capture_launches(stream, launches, [&](i64 i) {
                                return contender.run(copies[i % copies.size()], stream);
                              }));
    TILEPIPE_RETURN_IF_ERROR(
        problem.check(stream, contender.name + "'s graph", [&] { return stream.launch(graph); }));
    graphs.push_back(std::move(graph));
  }
  return race(graphs, launches, stream, timing);
}

}  // namespace

absl::StatusOr<double> seconds_of(const Stream& stream, absl::FunctionRef<absl::Status()> work) {
  TILEPIPE_ASSIGN_OR_RETURN(const Event start, stream.record());
  TILEPIPE_RETURN_IF_ERROR(work());
  TILEPIPE_ASSIGN_OR_RETURN(const Event stop, stream.record());
  return stop.seconds_since(start);
}

absl::StatusOr<Graph> capture_launches(const Stream& stream, i64 launches,
                                       absl::FunctionRef<absl::Status(i64)> launch) {
  return stream.capture([&]() -> absl::Status {
    for (i64 i = 0; i < launches; ++i) TILEPIPE_RETURN_IF_ERROR(launch(i));
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<double>> race(std::span<const Graph> graphs, i64 launches,
                                         const Stream& stream, Timing timing) {
  std::vector<std::vector<double>> samples(graphs.size());
  for (int round = -timing.warm_up_rounds; round < timing.rounds; ++round) {
    for (size_t turn = 0; turn < graphs.size(); ++turn) {
      // Two simply alternate. More take turns in both directions, so that none always runs hottest.
      const size_t who = graphs.size() > 2 && round % 2 != 0 ? graphs.size() - 1 - turn : turn;
      TILEPIPE_ASSIGN_OR_RETURN(const double seconds,
                                seconds_of(stream, [&] { return stream.launch(graphs[who]); }));
      if (round >= 0) samples[who].push_back(1e6 * seconds / static_cast<double>(launches));
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& times : samples) {
    std::ranges::sort(times);
    medians.push_back(times[times.size() / 2]);
  }
  return medians;
}

absl::StatusOr<Contender> best_cublaslt(const Problem& problem, const Stream& stream) {
  TILEPIPE_ASSIGN_OR_RETURN(std::vector<Contender> peers,
                            cublaslt_contenders(problem, stream.device()));
  std::erase_if(peers,
                [&](const Contender& peer) { return !check_once(problem, peer, stream).ok(); });
  if (peers.empty()) return absl::NotFoundError("no algorithm of cuBLASLt gives the right result");
  TILEPIPE_ASSIGN_OR_RETURN(
      const std::vector<double> times,
      race_on(problem, peers, stream, {.sample_seconds = 0.005, .rounds = 5}));
  return peers[std::ranges::min_element(times) - times.begin()];
}

absl::StatusOr<Result> time_product(const DeviceContext& device, const Shape& shape,
                                    const Contender& ours) {
  const bool simulated = device.info().simulated;
  TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device.create_stream());
  TILEPIPE_ASSIGN_OR_RETURN(const Problem problem,
                            Problem::create(stream, shape, simulated ? 0 : kRotationBytes));
  // A GPU must load the kernel before a capture.
  if (!simulated) TILEPIPE_RETURN_IF_ERROR(check_once(problem, ours, stream));
  const absl::StatusOr<Contender> peer =
      simulated ? absl::NotFoundError("it needs a GPU") : best_cublaslt(problem, stream);
  std::vector<Contender> field{ours};
  if (peer.ok()) field.push_back(*peer);
  TILEPIPE_ASSIGN_OR_RETURN(
      std::vector<double> us,
      race_on(problem, field, stream, simulated ? kSimulatorTiming : Timing{}));
  return Result{std::move(us), peer.status()};
}

}  // namespace tilepipe::timing
