#include <atomic>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <string_view>

#include <absl/cleanup/cleanup.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/cleanup.h>
#include <tilepipe/runtime/module/detail/cache.h>
#include <tilepipe/runtime/tuning/detail/table_file.h>
#include <tilepipe/runtime/tuning/table.h>
#include <tilepipe/runtime/tuning/warning.h>

namespace tilepipe {
namespace {

using detail::LockedTuningTable;

std::atomic<u64> generation = 1;

// The most work that a batch loses when its process is killed outright.
constexpr std::chrono::seconds kLongestUnsaved(30);

TuningTable table_from_environment() {
  const char* named = std::getenv("TILEPIPE_TUNING_TABLE");
  const char* pin = std::getenv("TILEPIPE_TUNING_PINNED");
  const TuningTableOptions options{.pinned = pin != nullptr && std::string_view(pin) == "1"};
  if (named != nullptr && *named != '\0') return TuningTable(named, options);
  const std::filesystem::path folder = detail::cache_folder();
  return TuningTable(folder.empty() ? folder : folder / detail::cached_tuning_table_name(),
                     options);
}

struct DefaultTable {
  std::mutex mutex;
  TuningTable table = table_from_environment();
};

DefaultTable& default_table() {
  static DefaultTable table;
  return table;
}

}  // namespace

struct TuningTable::State {
  struct Change {
    TuningEntry entry;
    bool replace = false;
  };
  using Changes = std::map<TuningKey, Change>;

  std::string path;
  bool pinned = false;

  // Held across work on the file, so that `mutex` never is, and lookups do not wait for a writer.
  std::mutex file_mutex;
  std::atomic<bool> loaded = false;
  int batches = 0;  // That are running.
  Changes unsaved;
  std::chrono::steady_clock::time_point saved_at = std::chrono::steady_clock::now();

  std::mutex mutex;
  TuningEntries stored;  // As in the file, with what is unsaved. It changes under both locks.
  TuningEntries remembered;

  absl::StatusOr<TuningEntries> read() const {
    absl::StatusOr<TuningEntries> entries = detail::read_tuning_table(path);
    if (pinned) return entries;
    if (absl::IsNotFound(entries.status())) return TuningEntries();
    if (!absl::IsDataLoss(entries.status())) return entries;
    // Under the lock it is read again, since another process may have replaced it already.
    if (const auto file = LockedTuningTable::lock(path); file.ok()) entries = file->read();
    if (!absl::IsDataLoss(entries.status())) return entries;
    detail::tuning_warning(absl::StrFormat("%s; the damaged file cannot be moved, and is ignored",
                                           entries.status().message()));
    return TuningEntries();
  }

  void adopt(TuningEntries entries) {
    const std::lock_guard lock(mutex);
    if (entries != stored) {
      stored = std::move(entries);
      ++generation;
    }
    loaded = true;
  }

  absl::Status load(bool again) {
    if (path.empty() || (loaded && !again)) return absl::OkStatus();
    const std::lock_guard lock(file_mutex);
    if (loaded && (!again || batches > 0)) return absl::OkStatus();
    TILEPIPE_ASSIGN_OR_RETURN(TuningEntries entries, read());
    adopt(std::move(entries));
    return absl::OkStatus();
  }

  // Under `file_mutex`.
  absl::Status write(const Changes& changes) {
    TILEPIPE_ASSIGN_OR_RETURN(const LockedTuningTable file, LockedTuningTable::lock(path));
    TILEPIPE_ASSIGN_OR_RETURN(TuningEntries entries, file.read());
    bool changed = false;
    for (const auto& [key, change] : changes) {
      if (!change.replace && entries.contains(key)) continue;
      entries.insert_or_assign(key, change.entry);
      changed = true;
    }
    if (changed) TILEPIPE_RETURN_IF_ERROR(file.write(entries));
    adopt(std::move(entries));
    return absl::OkStatus();
  }

  absl::Status save() {
    return detail::uninterrupted([&] {
      const std::lock_guard lock(file_mutex);
      if (!unsaved.empty()) TILEPIPE_RETURN_IF_ERROR(write(unsaved));
      unsaved.clear();
      saved_at = std::chrono::steady_clock::now();
      return absl::OkStatus();
    });
  }
};

TuningTable::TuningTable(std::string path, TuningTableOptions options)
    : state_(std::make_shared<State>()) {
  // The table stays where it is if the process changes its folder.
  std::error_code error;
  const std::filesystem::path absolute = std::filesystem::absolute(path, error);
  state_->path = error ? std::move(path) : absolute.string();
  state_->pinned = options.pinned;
}

const std::string& TuningTable::path() const { return state_->path; }
bool TuningTable::pinned() const { return state_->pinned; }

absl::StatusOr<std::optional<TuningEntry>> TuningTable::find(const TuningKey& key) const {
  TILEPIPE_RETURN_IF_ERROR(state_->load(false));
  const std::lock_guard lock(state_->mutex);
  for (const TuningEntries* entries : {&state_->stored, &state_->remembered}) {
    if (const auto found = entries->find(key); found != entries->end()) return found->second;
  }
  return std::nullopt;
}

absl::StatusOr<TuningEntries> TuningTable::entries() const {
  TILEPIPE_RETURN_IF_ERROR(state_->load(false));
  const std::lock_guard lock(state_->mutex);
  TuningEntries all = state_->stored;
  all.insert(state_->remembered.begin(), state_->remembered.end());
  return all;
}

absl::Status TuningTable::reload() const { return state_->load(true); }

absl::StatusOr<TuningEntry> TuningTable::publish(const TuningKey& key, const TuningEntry& entry,
                                                 bool replace) const {
  if (pinned()) {
    return absl::FailedPreconditionError("the tuning table '" + path() +
                                         "' is pinned, so it takes no new entry");
  }
  const bool has_file = !path().empty();
  if (has_file) TILEPIPE_RETURN_IF_ERROR(detail::check_storable(key, entry));
  State& state = *state_;
  // First, so that a file that is no table gets no lock beside it.
  TILEPIPE_RETURN_IF_ERROR(state.load(false));
  std::unique_lock file_lock(state.file_mutex);
  if (has_file && state.batches == 0) {
    TILEPIPE_RETURN_IF_ERROR(state.write({{key, {entry, replace}}}));
    return state.stored.at(key);
  }
  if (!replace && state.stored.contains(key)) return state.stored.at(key);
  {
    const std::lock_guard lock(state.mutex);
    state.stored.insert_or_assign(key, entry);
    ++generation;
  }
  if (!has_file) return entry;
  state.unsaved.insert_or_assign(key, State::Change{entry, replace});
  // The file doubles with each write, so all of them together are linear in its size.
  const bool due = 2 * state.unsaved.size() >= state.stored.size() ||
                   std::chrono::steady_clock::now() - state.saved_at > kLongestUnsaved;
  file_lock.unlock();
  if (due) TILEPIPE_RETURN_IF_ERROR(state.save());
  return entry;
}

absl::Status TuningTable::batch(absl::FunctionRef<absl::Status()> work) const {
  State& state = *state_;
  const auto count = [&](int change) {
    const std::lock_guard lock(state.file_mutex);
    state.batches += change;
  };
  const auto save_or_warn = [&] {
    if (const absl::Status saved = state.save(); !saved.ok())
      detail::tuning_warning(absl::StrFormat("%s; the last choices are lost", saved.message()));
  };
  count(1);
  const absl::Cleanup end = [&] { count(-1); };
  const detail::SaveOnSignal on_signal(save_or_warn);
  absl::Cleanup on_failure = save_or_warn;
  TILEPIPE_RETURN_IF_ERROR(work());
  std::move(on_failure).Cancel();
  return state.save();
}

void TuningTable::remember(const TuningKey& key, const TuningEntry& entry) const {
  const std::lock_guard lock(state_->mutex);
  state_->remembered.insert_or_assign(key, entry);
  ++generation;
}

TuningTable default_tuning_table() {
  const std::lock_guard lock(default_table().mutex);
  return default_table().table;
}

void set_default_tuning_table(TuningTable table) {
  const std::lock_guard lock(default_table().mutex);
  default_table().table = std::move(table);
  ++generation;
}

u64 tuning_generation() { return generation; }

}  // namespace tilepipe
