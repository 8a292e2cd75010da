#include "race.h"

#include <algorithm>

namespace tilepipe::cli {
namespace {

// Whole turns through the copies. The rates are an H100's, and only set the length of a sample.
i64 launches_per_sample(const Problem& problem, double sample_seconds) {
  const Shape& shape = problem.shape();
  const double flops = 2.0 * static_cast<double>(shape.m * shape.n) * static_cast<double>(shape.k);
  const double seconds = std::max(flops / (shape.fp8 ? 1300e12 : 700e12),
                                  2e-6 + static_cast<double>(shape.bytes()) / 3e12);
  return round_up<i64>(std::max<i64>(static_cast<i64>(sample_seconds / seconds), 1),
                       std::ssize(problem.copies()));
}

absl::StatusOr<double> time_replay(const Stream& stream, const Graph& graph) {
  TILEPIPE_ASSIGN_OR_RETURN(const Event start, stream.record());
  TILEPIPE_RETURN_IF_ERROR(stream.launch(graph));
  TILEPIPE_ASSIGN_OR_RETURN(const Event stop, stream.record());
  return stop.seconds_since(start);
}

}  // namespace

absl::StatusOr<std::vector<double>> race(const Problem& problem,
                                         std::span<const Contender> contenders,
                                         const Stream& stream, Timing timing) {
  const i64 launches = launches_per_sample(problem, timing.sample_seconds);
  std::vector<Graph> graphs;
  for (const Contender& contender : contenders) {
    TILEPIPE_ASSIGN_OR_RETURN(Graph graph, stream.capture([&]() -> absl::Status {
      for (i64 i = 0; i < launches; ++i)
        TILEPIPE_RETURN_IF_ERROR(
            contender.run(problem.copies()[i % problem.copies().size()], stream));
      return absl::OkStatus();
    }));
    TILEPIPE_RETURN_IF_ERROR(
        problem.check(stream, contender.name + "'s graph", [&] { return stream.launch(graph); }));
    graphs.push_back(std::move(graph));
  }

  std::vector<std::vector<double>> samples(graphs.size());
  for (int round = -timing.warm_up_rounds; round < timing.rounds; ++round) {
    for (size_t turn = 0; turn < graphs.size(); ++turn) {
      // Two simply alternate. More take turns in both directions, so that none always runs hottest.
      const size_t who = graphs.size() > 2 && round % 2 != 0 ? graphs.size() - 1 - turn : turn;
      TILEPIPE_ASSIGN_OR_RETURN(const double seconds, time_replay(stream, graphs[who]));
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

}  // namespace tilepipe::cli
