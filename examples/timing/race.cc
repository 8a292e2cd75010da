#include "race.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "data.h"

namespace tilepipe::timing {
namespace {

constexpr double kMaxLaunches = 4000;
constexpr Timing kHeat{.sample_seconds = 0.004, .rounds = 5, .warm_up_rounds = 1};

// A contender's sample: whole turns through the copies.
struct Lap {
  Contender contender;
  size_t copies = 1;
  size_t launches = copies;
  std::optional<Graph> graph = {};

  absl::Status run(const Stream& stream) const {
    if (graph) return stream.launch(*graph);
    for (size_t i = 0; i < launches; ++i) TILEPIPE_RETURN_IF_ERROR(contender.launch(i % copies));
    return absl::OkStatus();
  }
};

absl::Status check(const Lap& lap, const Stream& stream) {
  for (const TensorRef& output : lap.contender.outputs)
    TILEPIPE_RETURN_IF_ERROR(stream.fill(output.data, 0xff, span_bytes(output)));
  TILEPIPE_RETURN_IF_ERROR(lap.run(stream));
  TILEPIPE_RETURN_IF_ERROR(stream.synchronize());
  return lap.contender.verify();
}

// The contender has run before, since a kernel must be loaded before a capture. A peer that cannot
// be captured is launched from the host.
absl::StatusOr<Lap> plan_lap(const Contender& contender, bool ours, size_t copies,
                             const Stream& stream, double sample_seconds) {
  Lap lap{contender, copies};
  if (sample_seconds > 0) {
    // The first turn may find the card idle, and the host with plans to make.
    TILEPIPE_RETURN_IF_ERROR(lap.run(stream));
    TILEPIPE_ASSIGN_OR_RETURN(const double turn,
                              seconds_of(stream, [&] { return lap.run(stream); }));
    const double most = std::max(1.0, kMaxLaunches / static_cast<double>(copies));
    lap.launches *= static_cast<size_t>(std::clamp(sample_seconds / turn + 0.5, 1.0, most));
  }
  absl::StatusOr<Graph> graph = stream.capture([&] { return lap.run(stream); });
  if (!graph.ok() && ours) return in_context("in a graph", graph.status());
  if (graph.ok()) lap.graph = *std::move(graph);
  return lap;
}

// Every sample is queued before the first is read, so the card never idles or waits for the host.
absl::StatusOr<std::vector<double>> medians_of(std::span<const Lap> laps, const Stream& stream,
                                               Timing timing) {
  struct Sample {
    size_t who;
    Event start;
    Event stop;
  };
  std::vector<Sample> samples;
  for (int round = -timing.warm_up_rounds; round < timing.rounds; ++round) {
    for (size_t turn = 0; turn < laps.size(); ++turn) {
      // Two simply alternate. More take turns in both directions, so that none always runs hottest.
      const size_t who = laps.size() > 2 && round % 2 != 0 ? laps.size() - 1 - turn : turn;
      TILEPIPE_ASSIGN_OR_RETURN(Event start, stream.record());
      TILEPIPE_RETURN_IF_ERROR(laps[who].run(stream));
      TILEPIPE_ASSIGN_OR_RETURN(Event stop, stream.record());
      if (round >= 0) samples.push_back({who, std::move(start), std::move(stop)});
    }
  }
  std::vector<std::vector<double>> times(laps.size());
  for (const auto& [who, start, stop] : samples) {
    TILEPIPE_ASSIGN_OR_RETURN(const double seconds, stop.seconds_since(start));
    times[who].push_back(1e6 * seconds / static_cast<double>(laps[who].launches));
  }
  std::vector<double> medians(laps.size());
  std::ranges::transform(times, medians.begin(), median);
  return medians;
}

// Those that run at all.
Candidates fastest_first(const std::vector<Contender>& all, size_t copies, const Stream& stream) {
  std::vector<Lap> laps;
  absl::Status refusal;
  for (const Contender& each : all) {
    const absl::Status runs = each.launch(0);
    absl::StatusOr<Lap> lap =
        runs.ok() ? plan_lap(each, false, copies, stream, kHeat.sample_seconds) : runs;
    refusal.Update(lap.status());
    if (lap.ok()) laps.push_back(*std::move(lap));
  }
  if (laps.empty()) return refusal;
  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<double> times, medians_of(laps, stream, kHeat));
  std::vector<size_t> order(laps.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return times[i]; });
  std::vector<Contender> ranked(order.size());
  std::ranges::transform(order, ranked.begin(), [&](size_t i) { return laps[i].contender; });
  return ranked;
}

absl::StatusOr<Lap> qualify(const Entry& entry, size_t copies, const Stream& stream,
                            Timing timing) {
  TILEPIPE_ASSIGN_OR_RETURN(const Contender best, best_of(entry, copies, stream));
  TILEPIPE_ASSIGN_OR_RETURN(Lap lap,
                            plan_lap(best, entry.ours, copies, stream, timing.sample_seconds));
  TILEPIPE_RETURN_IF_ERROR(in_context("in a graph", check(lap, stream)));
  return lap;
}

}  // namespace

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

absl::StatusOr<double> seconds_of(const Stream& stream, absl::FunctionRef<absl::Status()> work) {
  TILEPIPE_ASSIGN_OR_RETURN(const Event start, stream.record());
  TILEPIPE_RETURN_IF_ERROR(work());
  TILEPIPE_ASSIGN_OR_RETURN(const Event stop, stream.record());
  return stop.seconds_since(start);
}

absl::StatusOr<Contender> best_of(const Entry& entry, size_t copies, const Stream& stream) {
  TILEPIPE_ASSIGN_OR_RETURN(std::vector<Contender> all, entry.candidates());
  if (all.size() > 1) {
    TILEPIPE_ASSIGN_OR_RETURN(all, fastest_first(all, copies, stream));
  }
  absl::Status refusal = absl::NotFoundError("it has no algorithm for this");
  for (const Contender& each : all) {
    refusal = check({each}, stream);
    if (refusal.ok()) return each;
  }
  return refusal;
}

std::vector<Time> race(std::span<const Entry> entries, size_t copies, const Stream& stream,
                       Timing timing, const Announce& announce) {
  std::vector<Time> times(entries.size());
  std::vector<Lap> laps;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (announce) announce(entries[i]);
    absl::StatusOr<Lap> lap = qualify(entries[i], copies, stream, timing);
    times[i].status = lap.status();
    if (!lap.ok()) continue;
    if (!lap->graph) times[i].note = "launched from the host, since it cannot be captured";
    laps.push_back(*std::move(lap));
  }
  const absl::StatusOr<std::vector<double>> medians = medians_of(laps, stream, timing);
  size_t next = 0;
  for (Time& time : times) {
    time.status.Update(medians.status());
    if (time.status.ok()) time.us = (*medians)[next++];
  }
  return times;
}

}  // namespace tilepipe::timing
