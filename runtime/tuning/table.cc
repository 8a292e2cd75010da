#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <string_view>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/module/detail/cache.h>
#include <tilepipe/runtime/tuning/detail/table_file.h>
#include <tilepipe/runtime/tuning/table.h>
#include <tilepipe/runtime/tuning/warning.h>

namespace tilepipe {
namespace {

using detail::LockedTuningTable;

std::atomic<u64> generation = 1;

TuningTable table_from_environment() {
  const char* named = std::getenv("TILEPIPE_TUNING_TABLE");
  const char* pin = std::getenv("TILEPIPE_TUNING_PINNED");
  const TuningTableOptions options{.pinned = pin != nullptr && std::string_view(pin) == "1"};
  if (named != nullptr && *named != '\0') return TuningTable(named, options);
  // With the version in the name, two releases can share a cache.
  const std::filesystem::path folder = detail::cache_folder();
  const std::string name = absl::StrFormat("tuning-v%d.json", detail::kTuningTableVersion);
  return TuningTable(folder.empty() ? folder : folder / name, options);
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
  std::string path;
  bool pinned = false;

  // Held across work on the file, so that `mutex` never is, and lookups do not wait for a writer.
  std::mutex file_mutex;
  std::atomic<bool> loaded = false;

  std::mutex mutex;
  TuningEntries stored;  // As in the file.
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
    if (loaded && !again) return absl::OkStatus();
    TILEPIPE_ASSIGN_OR_RETURN(TuningEntries entries, read());
    adopt(std::move(entries));
    return absl::OkStatus();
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
  const auto add_to = [&](TuningEntries& entries) {
    return (replace ? entries.insert_or_assign(key, entry) : entries.emplace(key, entry))
        .first->second;
  };
  if (path().empty()) {
    const std::lock_guard lock(state_->mutex);
    ++generation;
    return add_to(state_->stored);
  }
  const std::lock_guard lock(state_->file_mutex);
  TILEPIPE_ASSIGN_OR_RETURN(const LockedTuningTable file, LockedTuningTable::lock(path()));
  TILEPIPE_ASSIGN_OR_RETURN(TuningEntries entries, file.read());
  const bool changes = replace || !entries.contains(key);
  TuningEntry winner = add_to(entries);
  if (changes) TILEPIPE_RETURN_IF_ERROR(file.write(entries));
  state_->adopt(std::move(entries));
  return winner;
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
