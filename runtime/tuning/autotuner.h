// `Autotuner`: picks the fastest of a kernel's configurations for each problem, and remembers it.
//
//   static const Autotuner tuner({.name = "axpy", .kernel_hash = hash_of(module), .configs = all});
//   const auto launch = [&](const TuningConfig& config, const Stream& on) { ... };
//   TILEPIPE_RETURN_IF_ERROR(tuner.run("n=4096", {.launch = launch, .outputs = {y}}, stream));
//
// The simulator has no real time, so there the cheapest configuration that works is chosen. In
// deterministic mode the choice follows `autotune_configs`. Any thread may use a tuner.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tilepipe/runtime/device/context.h>
#include <tilepipe/runtime/tuning/config.h>
#include <tilepipe/runtime/tuning/table.h>

namespace tilepipe {

class Module;

// A digest of a module's source, headers and options. It compiles nothing.
std::string hash_of(const Module& module);

// A kernel and its candidates.
struct TuningSpace {
  std::string name;
  // Must change when the kernel's code does, as `hash_of` its module will.
  std::string kernel_hash = {};
  std::vector<TuningConfig> configs = {};
  // The configs are already in the order of the caller's own cost, cheapest first. Otherwise
  // `estimate_config_cost` orders them.
  bool ranked = false;
  std::optional<TuningTable> table = {};  // None is `default_tuning_table()`.
};

// How to run one problem. Wrong results are found by `check`, or else by comparing the outputs with
// those of `reference`, or else by comparing the candidates: the largest group that agrees is
// right.
struct TuningWork {
  // Gives the work to the stream that it is passed, and can be captured once it has run once.
  std::function<absl::Status(const TuningConfig&, const Stream&)> launch;
  // All that a launch writes. They are saved, and put back before each trial and after the last.
  std::vector<TensorRef> outputs = {};
  // A launch writes every element of the outputs and reads none. Trials then start from NaN, which
  // exposes a candidate that skips some, and are timed back to back.
  bool overwrites = false;

  std::function<absl::Status()> check = nullptr;  // Looks at the outputs after one launch.
  std::function<absl::Status(const Stream&)> reference = nullptr;
  // Floats agree within this share of (the element's size + the output's root mean square). The
  // default suits each output's type. Integers must be equal.
  std::optional<double> tolerance = {};

  // Compiles a candidate ahead of its trial. Several threads call it at once.
  std::function<absl::Status(const TuningConfig&)> prepare = nullptr;
};

struct TuningProgress {
  const TuningKey& key;
  size_t done;
  size_t total;
  std::string text;  // "trying BLOCK_M=64", "timing", "chose BLOCK_M=64 (12.3 us)"
};

// A line on standard error.
void print_tuning_progress(const TuningProgress& progress);

struct TuningOptions {
  std::function<void(const TuningProgress&)> progress = print_tuning_progress;  // Null is silent.
  bool retune = false;  // Replaces the table's entry.

  int rounds = 7;                 // The candidates take turns, and each one's median counts.
  double sample_seconds = 0.002;  // About how long a turn lasts.
  // Writes this much before each timed launch, to push its operands out of the L2 cache.
  size_t flush_bytes = 0;
  // False takes the cheapest on trust where there is no real time, and launches nothing.
  bool run_on_simulator = true;
  // Measures the seconds of some work in place of the stream's events, on the simulator too.
  std::function<absl::StatusOr<double>(const Stream&, absl::FunctionRef<absl::Status()>)>
      stopwatch = nullptr;
};

struct TuningTrial {
  size_t index = 0;                         // Into the configs.
  absl::Status status = {};                 // Why it was dropped.
  std::optional<double> microseconds = {};  // Of one launch.
};

struct TuningChoice {
  enum class Reason : u8 {
    kCost,    // The cheapest, untried: the table has nothing, or deterministic mode ignores it.
    kFilter,  // By TILEPIPE_AUTOTUNE_BLOCK..., in deterministic mode.
    kTable,   // By an earlier tuning, or by another process that finished first.
    kTuned,   // By this call.
  };

  size_t index = 0;
  Reason reason = Reason::kCost;
  std::optional<double> microseconds = {};  // None unless it was timed.
  std::vector<TuningTrial> trials = {};     // That this call ran.
};

// "cost", "filter", "table", "tuned"
std::string name_of(TuningChoice::Reason reason);

class Autotuner {
 public:
  explicit Autotuner(TuningSpace space);

  const std::vector<TuningConfig>& configs() const;
  // Of a config that this tuner has passed to a callback.
  size_t index_of(const TuningConfig& config) const;

  // `problem` names all else that the best choice depends on: "m=128 n=4096 bf16".
  //
  // Launches nothing, and once warm reads no file and allocates nothing.
  absl::StatusOr<TuningChoice> choose(const std::string& problem,
                                      const DeviceContext& device) const;

  // Tunes unless the table has the problem, and leaves the outputs as they were. It waits for the
  // device, so it refuses a stream that is being captured. It fails if the choice cannot be stored.
  absl::StatusOr<TuningChoice> tune(const std::string& problem, const TuningWork& work,
                                    const Stream& stream, const TuningOptions& options = {}) const;

  // Tunes the first time, and then launches the choice once. With a pinned table it never tunes. A
  // table that cannot be written only costs a warning, unless deterministic mode relies on it.
  absl::Status run(const std::string& problem, const TuningWork& work, const Stream& stream,
                   const TuningOptions& options = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace tilepipe
