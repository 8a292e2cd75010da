#include <algorithm>
#include <cstdio>
#include <mutex>
#include <numeric>
#include <shared_mutex>

#include <absl/container/flat_hash_map.h>

#include <tilepipe/runtime/module/detail/cache.h>
#include <tilepipe/runtime/module/detail/recipe.h>
#include <tilepipe/runtime/tuning/autotuner.h>
#include <tilepipe/runtime/tuning/detail/trials.h>
#include <tilepipe/runtime/tuning/mode.h>
#include <tilepipe/runtime/tuning/warning.h>

namespace tilepipe {
namespace {

using Reason = TuningChoice::Reason;

constexpr int kMaxRounds = 1000;
constexpr size_t kMaxCachedProblems = 1 << 16;

// No choice made without a card's real time can have a card's name.
std::string target_of(const DeviceInfo& device) {
  return absl::StrFormat("%s, %s, %d SMs%s", device.name, device.arch, device.sms,
                         device.probed ? ", debug mode" : "");
}

std::string compiler_for(const DeviceInfo& device) {
  if (device.simulated) return "host";
  const absl::StatusOr<std::string> nvrtc = detail::nvrtc_version();
  return nvrtc.ok() ? "NVRTC " + *nvrtc : "none";
}

absl::Status check(const TuningWork& work, const TuningOptions& options) {
  if (!work.launch) return bad_argument("work.launch is null; it must launch a configuration");
  if (!(work.tolerance.value_or(0) >= 0))
    return bad_argument("work.tolerance is %g; it must be 0 or more", *work.tolerance);
  if (options.rounds < 1 || options.rounds > kMaxRounds)
    return bad_argument("rounds is %d; it must be 1 to %d", options.rounds, kMaxRounds);
  if (!(options.sample_seconds >= 0 && options.sample_seconds <= 10))
    return bad_argument("sample_seconds is %g; it must be 0 to 10", options.sample_seconds);
  return absl::OkStatus();
}

// Two tunings at once would spoil each other's times. A launch may itself call a tuned op.
std::recursive_mutex tuning_mutex;

}  // namespace

struct Autotuner::State {
  struct Cached {
    DeviceInfo device;
    u64 generation;
    TuningChoice choice;

    bool is_for(const DeviceInfo& other) const {
      return device.sms == other.sms && device.probed == other.probed && device.name == other.name;
    }
  };

  TuningSpace space;
  std::vector<std::string> spellings;
  std::vector<size_t> by_cost;
  std::string configs_hash;

  std::atomic<bool> filter_miss_reported = false;
  std::atomic<bool> stray_entry_reported = false;
  std::shared_mutex mutex;
  absl::flat_hash_map<std::string, std::vector<Cached>> cache;

  TuningTable table() const { return space.table ? *space.table : default_tuning_table(); }

  TuningKey key_for(const std::string& problem, const DeviceInfo& device) const {
    return {space.name,           problem,           target_of(device),
            compiler_for(device), space.kernel_hash, configs_hash};
  }

  // An entry that was edited by hand may name no candidate, and then counts for nothing.
  TuningChoice choice_of(const std::optional<TuningEntry>& entry) {
    if (!entry) return {by_cost.front(), Reason::kCost};
    const size_t index = std::ranges::find(spellings, entry->config) - spellings.begin();
    if (index < spellings.size()) return {index, Reason::kTable, entry->microseconds};
    if (!stray_entry_reported.exchange(true)) {
      detail::tuning_warning(
          absl::StrFormat("the tuning table '%s' names '%s', which is no configuration of %s",
                          table().path(), entry->config, space.name));
    }
    return {by_cost.front(), Reason::kCost};
  }

  std::optional<TuningChoice> cached(const std::string& problem, const DeviceInfo& device,
                                     u64 generation) {
    const std::shared_lock lock(mutex);
    const auto found = cache.find(problem);
    if (found == cache.end()) return std::nullopt;
    for (const Cached& item : found->second) {
      if (item.generation == generation && item.is_for(device)) return item.choice;
    }
    return std::nullopt;
  }

  void keep(const std::string& problem, Cached item) {
    const std::lock_guard lock(mutex);
    if (cache.size() >= kMaxCachedProblems) cache.clear();
    std::vector<Cached>& items = cache[problem];
    std::erase_if(items, [&](const Cached& old) { return old.is_for(item.device); });
    items.push_back(std::move(item));
  }

  absl::StatusOr<TuningChoice> tune(const std::string& problem, const TuningWork& work,
                                    const Stream& stream, const TuningOptions& options,
                                    bool must_store) {
    TILEPIPE_ASSIGN_OR_RETURN(const bool capturing, stream.is_capturing());
    if (capturing) {
      return absl::FailedPreconditionError(
          "the stream is being captured, and tuning must wait for it; run the problem once before "
          "the capture");
    }
    const TuningTable into = table();
    if (into.pinned())
      return absl::FailedPreconditionError("the tuning table '" + into.path() + "' is pinned");
    const std::lock_guard lock(tuning_mutex);
    const TuningKey key = key_for(problem, stream.device().info());
    TILEPIPE_RETURN_IF_ERROR(into.reload());
    TILEPIPE_ASSIGN_OR_RETURN(const std::optional<TuningEntry> before, into.find(key));
    if (TuningChoice known = choice_of(before); known.reason == Reason::kTable && !options.retune)
      return known;

    TILEPIPE_ASSIGN_OR_RETURN(
        TuningChoice choice,
        detail::run_trials({key, space.configs, by_cost, work, options}, stream));
    const TuningEntry ours{spellings[choice.index], choice.microseconds};
    const absl::StatusOr<TuningEntry> winner =
        into.publish(key, ours, options.retune || before.has_value());
    if (!winner.ok()) {
      if (must_store) return winner.status();
      detail::tuning_warning(absl::StrFormat("%s; the choice for %s lasts only for this process",
                                             winner.status().message(), space.name));
      into.remember(key, ours);
    } else if (*winner != ours) {
      TuningChoice theirs = choice_of(*winner);
      theirs.trials = std::move(choice.trials);
      choice = std::move(theirs);
    }
    if (options.progress) {
      const std::string time =
          choice.microseconds ? absl::StrFormat("%.2f us", *choice.microseconds) : "by cost";
      options.progress({key, by_cost.size(), by_cost.size(),
                        absl::StrFormat("chose %s (%s)", spellings[choice.index], time)});
    }
    return choice;
  }

  absl::Status about(const std::string& problem, const absl::Status& status) const {
    return in_context(absl::StrFormat("tuning %s for '%s'", space.name, problem), status);
  }
};

std::string hash_of(const Module& module) {
  // Any one type and target will do, since the key names both apart from this.
  const absl::StatusOr<detail::Recipe> recipe =
      detail::ModuleAccess::recipe(module, "Tuned", {.arch = "sm_90a"}, {});
  // Such a module compiles nothing, and says why when it is asked to.
  return recipe.ok() ? recipe->key() : "";
}

void print_tuning_progress(const TuningProgress& progress) {
  absl::FPrintF(stderr, "tilepipe: tuning %s, %s [%d/%d]: %s\n", progress.key.kernel,
                progress.key.problem, progress.done, progress.total, progress.text);
}

std::string name_of(Reason reason) {
  switch (reason) {
    case Reason::kCost: return "cost";
    case Reason::kFilter: return "filter";
    case Reason::kTable: return "table";
    default: return "tuned";
  }
}

Autotuner::Autotuner(TuningSpace space) : state_(std::make_shared<State>()) {
  state_->space = std::move(space);
  for (const TuningConfig& config : configs()) {
    state_->spellings.push_back(to_string(config));
    state_->configs_hash = detail::digest_of({state_->configs_hash, state_->spellings.back()});
  }
  state_->by_cost.resize(configs().size());
  std::iota(state_->by_cost.begin(), state_->by_cost.end(), 0);
  if (state_->space.ranked) return;
  std::ranges::stable_sort(state_->by_cost, {},
                           [&](size_t index) { return estimate_config_cost(configs()[index]); });
}

const std::vector<TuningConfig>& Autotuner::configs() const { return state_->space.configs; }

size_t Autotuner::index_of(const TuningConfig& config) const {
  const TuningConfig* first = configs().data();
  if (!std::less()(&config, first) && std::less()(&config, first + configs().size()))
    return &config - first;
  return std::ranges::find(configs(), config) - configs().begin();
}

absl::StatusOr<TuningChoice> Autotuner::choose(const std::string& problem,
                                               const DeviceContext& device) const {
  State& state = *state_;
  if (configs().empty())
    return bad_argument("the tuner of %s has no configs; it needs one or more", state.space.name);
  if (detail::tuning_is_forbidden()) {
    TILEPIPE_ASSIGN_OR_RETURN(const std::optional<size_t> match,
                              detail::filter_and_warn(configs(), state.filter_miss_reported));
    return TuningChoice{match.value_or(state.by_cost.front()),
                        match ? Reason::kFilter : Reason::kCost};
  }
  // Read first, so that a change during the lookup leaves the cached choice stale.
  const u64 generation = tuning_generation();
  if (auto choice = state.cached(problem, device.info(), generation)) return *std::move(choice);
  TILEPIPE_ASSIGN_OR_RETURN(const std::optional<TuningEntry> entry,
                            state.table().find(state.key_for(problem, device.info())));
  TuningChoice choice = state.choice_of(entry);
  state.keep(problem, {device.info(), generation, choice});
  return choice;
}

absl::StatusOr<TuningChoice> Autotuner::tune(const std::string& problem, const TuningWork& work,
                                             const Stream& stream,
                                             const TuningOptions& options) const {
  TILEPIPE_RETURN_IF_ERROR(check(work, options));
  TILEPIPE_ASSIGN_OR_RETURN(TuningChoice known, choose(problem, stream.device()));
  if (detail::tuning_is_forbidden() || (known.reason == Reason::kTable && !options.retune))
    return known;
  absl::StatusOr<TuningChoice> tuned = state_->tune(problem, work, stream, options, true);
  if (!tuned.ok()) return state_->about(problem, tuned.status());
  return tuned;
}

absl::Status Autotuner::run(const std::string& problem, const TuningWork& work,
                            const Stream& stream, const TuningOptions& options) const {
  TILEPIPE_RETURN_IF_ERROR(check(work, options));
  absl::StatusOr<TuningChoice> choice = choose(problem, stream.device());
  TILEPIPE_RETURN_IF_ERROR(choice.status());
  const bool wanted = choice->reason == Reason::kCost || options.retune;
  if (wanted && configs().size() > 1 && !detail::tuning_is_forbidden() &&
      !state_->table().pinned()) {
    choice = state_->tune(problem, work, stream, options, use_deterministic_mode());
    if (!choice.ok()) return state_->about(problem, choice.status());
  }
  return work.launch(configs()[choice->index], stream);
}

}  // namespace tilepipe
