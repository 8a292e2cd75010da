#include <algorithm>
#include <atomic>
#include <thread>

#include <absl/cleanup/cleanup.h>

#include <tilepipe/runtime/tuning/detail/saved_outputs.h>
#include <tilepipe/runtime/tuning/detail/trials.h>

namespace tilepipe::detail {
namespace {

constexpr int kMaxLaunchesInGraph = 256;
constexpr int kMaxSamplesInTurn = 8;
constexpr unsigned kMaxCompilers = 16;
constexpr size_t kFailuresNamed = 3;
// The handles of CUDA's default streams, none of which a caller has to itself.
constexpr u64 kLastDefaultStream = 2;

bool has_real_time(const DeviceInfo& device, const TuningOptions& options) {
  return options.stopwatch || !(device.simulated || device.probed);
}

bool passed(const TuningTrial& trial) { return trial.status.ok(); }

class Trials {
 public:
  Trials(const Contest& contest, const Stream& stream, const SavedOutputs& outputs)
      : contest_(contest),
        work_(contest.work),
        options_(contest.options),
        stream_(stream),
        outputs_(outputs),
        timed_(has_real_time(stream.device().info(), contest.options)) {
    for (const size_t index : contest.by_cost) trials_.push_back({index});
  }

  absl::StatusOr<TuningChoice> run() {
    if (timed_ && work_.prepare) prepare_all();
    TILEPIPE_RETURN_IF_ERROR(screen());
    for (const TuningTrial& trial : trials_) {
      if (!passed(trial)) report(trials_.size(), "dropped " + account_of(trial));
    }
    if (timed_) TILEPIPE_RETURN_IF_ERROR(race());
    // Of equals the first is taken, which is the cheapest.
    const TuningTrial& best = *std::ranges::min_element(trials_, {}, [](const TuningTrial& trial) {
      return std::pair(!passed(trial), trial.microseconds.value_or(0));
    });
    if (!passed(best)) return all_failed();
    return TuningChoice{best.index, TuningChoice::Reason::kTuned, best.microseconds, trials_};
  }

 private:
  // Candidates whose results agree.
  struct Group {
    SavedOutputs::Contents result;
    std::vector<TuningTrial*> members = {};
  };
  struct Runner {
    TuningTrial* trial;
    Graph graph;
    int launches;  // In the graph.
    int samples;   // In a turn.
    std::vector<double> seconds = {};
  };

  const TuningConfig& config_of(const TuningTrial& trial) const {
    return contest_.configs[trial.index];
  }
  std::string account_of(const TuningTrial& trial) const {
    return absl::StrFormat("%s: %s", to_string(config_of(trial)), trial.status.message());
  }
  void report(size_t done, std::string text) const {
    if (options_.progress)
      options_.progress({contest_.key, done, contest_.configs.size(), std::move(text)});
  }
  absl::Status all_failed() const {
    std::string text = absl::StrFormat("none of the %d configurations works", trials_.size());
    for (size_t i = 0; i < std::min(trials_.size(), kFailuresNamed); ++i)
      text += "\n  " + account_of(trials_[i]);
    for (const TuningTrial& trial : trials_) {
      if (Report::from(trial.status)) return with_message(trial.status, text);
    }
    return absl::FailedPreconditionError(text);
  }

  void prepare_all() {
    report(0, "compiling");
    std::atomic<size_t> next = 0;
    const auto prepare = [&] {
      for (size_t i = next++; i < trials_.size(); i = next++)
        trials_[i].status = work_.prepare(config_of(trials_[i]));
    };
    const size_t count = std::clamp(std::thread::hardware_concurrency(), 1U, kMaxCompilers);
    std::vector<std::jthread> threads(std::min(count, trials_.size()));
    for (std::jthread& thread : threads) thread = std::jthread(prepare);
  }

  absl::Status reset() const { return work_.overwrites ? outputs_.poison() : outputs_.restore(); }

  absl::Status launch_and_check(const TuningTrial& trial) const {
    if (!timed_ && work_.prepare) TILEPIPE_RETURN_IF_ERROR(work_.prepare(config_of(trial)));
    TILEPIPE_RETURN_IF_ERROR(work_.launch(config_of(trial), stream_));
    TILEPIPE_RETURN_IF_ERROR(stream_.synchronize());
    return work_.check ? in_context("wrong result", work_.check()) : absl::OkStatus();
  }

  // Runs each candidate once, and drops those that fail or are wrong. Without real time it stops
  // as soon as the cheapest right one is known.
  absl::Status screen() {
    const bool has_reference = !work_.check && work_.reference;
    std::vector<Group> groups;
    if (has_reference) {
      TILEPIPE_RETURN_IF_ERROR(reset());
      TILEPIPE_RETURN_IF_ERROR(in_context("the reference", work_.reference(stream_)));
      TILEPIPE_ASSIGN_OR_RETURN(groups.emplace_back().result, outputs_.read());
    }
    const auto votes = [](const Group& group) { return group.members.size(); };
    for (size_t i = 0; i < trials_.size(); ++i) {
      TuningTrial& trial = trials_[i];
      if (!passed(trial)) continue;
      report(i, "trying " + to_string(config_of(trial)));
      TILEPIPE_RETURN_IF_ERROR(reset());
      trial.status = launch_and_check(trial);
      // A fault on a GPU ends the context, and so every later trial.
      if (!passed(trial))
        TILEPIPE_RETURN_IF_ERROR(in_context(account_of(trial), stream_.synchronize()));
      if (!passed(trial)) continue;
      if (!work_.check) TILEPIPE_RETURN_IF_ERROR(classify(trial, groups, !has_reference));
      const bool settled =
          work_.check || has_reference
              ? passed(trial)
              : 2 * votes(*std::ranges::max_element(groups, {}, votes)) > trials_.size();
      if (settled && !timed_) trials_.resize(i + 1);
    }
    if (groups.size() < 2) return absl::OkStatus();
    const Group& right = *std::ranges::max_element(groups, {}, votes);
    for (const Group& group : groups) {
      const absl::Status verdict = compare_outputs(group.result, right.result, work_.tolerance);
      if (&group != &right && votes(group) == votes(right)) {
        return absl::FailedPreconditionError(absl::StrFormat(
            "as many configurations agree with '%s' as with '%s' (%s); give a check or a reference",
            to_string(config_of(*group.members[0])), to_string(config_of(*right.members[0])),
            verdict.message()));
      }
      for (TuningTrial* trial : group.members) trial->status = verdict;
    }
    return absl::OkStatus();
  }

  // Puts the trial in the first group whose result it has. Failing that, it is wrong or founds one.
  absl::Status classify(TuningTrial& trial, std::vector<Group>& groups, bool may_found) const {
    TILEPIPE_ASSIGN_OR_RETURN(SavedOutputs::Contents result, outputs_.read());
    for (Group& group : groups) {
      const absl::Status verdict = compare_outputs(result, group.result, work_.tolerance);
      if (!may_found) trial.status = verdict;
      if (!verdict.ok()) continue;
      group.members.push_back(&trial);
      return absl::OkStatus();
    }
    if (may_found) groups.push_back({std::move(result), {&trial}});
    return absl::OkStatus();
  }

  absl::StatusOr<double> sample(const Graph& graph, const DeviceBuffer& flush) const {
    if (!work_.overwrites) TILEPIPE_RETURN_IF_ERROR(outputs_.restore());
    TILEPIPE_RETURN_IF_ERROR(stream_.fill(flush.data(), 0, flush.size()));
    const auto replay = [&] { return stream_.launch(graph); };
    if (options_.stopwatch) return options_.stopwatch(stream_, replay);
    TILEPIPE_ASSIGN_OR_RETURN(const Event start, stream_.record());
    TILEPIPE_RETURN_IF_ERROR(replay());
    TILEPIPE_ASSIGN_OR_RETURN(const Event stop, stream_.record());
    return stop.seconds_since(start);
  }

  // A graph leaves the host's time out. It repeats the launch only where nothing has to happen
  // between two.
  absl::StatusOr<Runner> enter(TuningTrial& trial, const DeviceBuffer& flush) const {
    const auto capture = [&](int launches) {
      return stream_.capture([&]() -> absl::Status {
        for (int i = 0; i < launches; ++i)
          TILEPIPE_RETURN_IF_ERROR(work_.launch(config_of(trial), stream_));
        return absl::OkStatus();
      });
    };
    TILEPIPE_ASSIGN_OR_RETURN(Graph once, capture(1));
    TILEPIPE_ASSIGN_OR_RETURN(const double seconds, sample(once, flush));
    const double fitting = seconds > 0 ? options_.sample_seconds / seconds : kMaxLaunchesInGraph;
    const auto repeats = static_cast<int>(std::clamp<double>(fitting, 1, kMaxLaunchesInGraph));
    if (!work_.overwrites || flush.size() > 0)
      return Runner{&trial, std::move(once), 1, std::min(repeats, kMaxSamplesInTurn)};
    TILEPIPE_ASSIGN_OR_RETURN(Graph many, capture(repeats));
    return Runner{&trial, std::move(many), repeats, 1};
  }

  absl::Status race() {
    TILEPIPE_ASSIGN_OR_RETURN(const DeviceBuffer flush,
                              stream_.device().allocate(options_.flush_bytes));
    std::vector<Runner> runners;
    for (TuningTrial& trial : trials_) {
      if (!passed(trial)) continue;
      absl::StatusOr<Runner> runner = enter(trial, flush);
      trial.status = in_context("in a graph", runner.status());
      if (runner.ok()) {
        runners.push_back(*std::move(runner));
      } else {
        report(trials_.size(), "dropped " + account_of(trial));
      }
    }
    report(trials_.size(), absl::StrFormat("timing %d configurations", runners.size()));
    // A card's clock drifts with its power, so they take turns, forwards and backwards. The first
    // round only warms up.
    for (int round = -1; round < options_.rounds; ++round) {
      for (Runner& runner : runners) {
        for (int i = 0; i < runner.samples; ++i) {
          TILEPIPE_ASSIGN_OR_RETURN(const double seconds, sample(runner.graph, flush));
          if (round >= 0) runner.seconds.push_back(seconds / runner.launches);
        }
      }
      std::ranges::reverse(runners);
    }
    for (Runner& runner : runners) {
      std::ranges::sort(runner.seconds);
      runner.trial->microseconds = 1e6 * runner.seconds[runner.seconds.size() / 2];
    }
    return absl::OkStatus();
  }

  const Contest& contest_;
  const TuningWork& work_;
  const TuningOptions& options_;
  const Stream& stream_;
  const SavedOutputs& outputs_;
  bool timed_;
  std::vector<TuningTrial> trials_;  // Cheapest first.
};

}  // namespace

absl::StatusOr<TuningChoice> run_trials(const Contest& contest, const Stream& stream) {
  if (!has_real_time(stream.device().info(), contest.options) && !contest.options.run_on_simulator)
    return TuningChoice{contest.by_cost.front(), TuningChoice::Reason::kTuned};
  TILEPIPE_RETURN_IF_ERROR(stream.synchronize());
  Stream own = stream;
  if (reinterpret_cast<u64>(stream.native()) <= kLastDefaultStream) {
    TILEPIPE_ASSIGN_OR_RETURN(own, stream.device().create_stream());
  }
  TILEPIPE_ASSIGN_OR_RETURN(const SavedOutputs outputs,
                            SavedOutputs::save(contest.work.outputs, own));
  const auto put_back = [&] {
    TILEPIPE_RETURN_IF_ERROR(outputs.restore());
    return own.synchronize();
  };
  absl::Cleanup after_exception = [&] { put_back().IgnoreError(); };
  absl::StatusOr<TuningChoice> choice = Trials(contest, own, outputs).run();
  std::move(after_exception).Cancel();
  absl::Status restored = put_back();
  if (choice.ok() && !restored.ok()) return restored;
  return choice;
}

}  // namespace tilepipe::detail
