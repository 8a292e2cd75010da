// `TuningTable`: the tuner's choices, in a JSON file that any number of processes can share.
//
//   set_default_tuning_table(TuningTable("h100.json", {.pinned = true}));
//   TILEPIPE_ASSIGN_OR_RETURN(auto entries, default_tuning_table().entries());
//
// The file is read at first use, and again only by `reload` and `publish`. A damaged table is
// reported as a warning and renamed to PATH.damaged. One of a newer version, or a file that is no
// table, is an error and is left alone. Copies of a table are the same table, and any thread may
// use one.
#pragma once

#include <compare>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <tilepipe/layout/base.h>

namespace tilepipe {

// All that a choice depends on. `Autotuner` fills it in.
struct TuningKey {
  std::string kernel;
  std::string problem;
  std::string target;  // The card or simulator, its architecture and its SMs.
  std::string compiler;
  std::string kernel_hash;
  std::string configs_hash;

  friend auto operator<=>(const TuningKey&, const TuningKey&) = default;
};

struct TuningEntry {
  std::string config;                       // As `to_string` spells it.
  std::optional<double> microseconds = {};  // None where it was chosen by cost.

  friend bool operator==(const TuningEntry&, const TuningEntry&) = default;
};

using TuningEntries = std::map<TuningKey, TuningEntry>;

struct TuningTableOptions {
  // The file must be there and sound, and is never written or renamed. Nothing more is tuned.
  bool pinned = false;
};

class TuningTable {
 public:
  // An empty path makes a table that lives in memory.
  explicit TuningTable(std::string path = "", TuningTableOptions options = {});

  const std::string& path() const;
  bool pinned() const;

  absl::StatusOr<std::optional<TuningEntry>> find(const TuningKey& key) const;
  absl::StatusOr<TuningEntries> entries() const;
  // Learns what other processes have published.
  absl::Status reload() const;

  // Returns the entry that holds from now on: the first that any process published under `key`,
  // unless this one is to `replace` it.
  absl::StatusOr<TuningEntry> publish(const TuningKey& key, const TuningEntry& entry,
                                      bool replace = false) const;
  // Runs `work`, which may publish many entries, and writes them in a few batches: when their
  // number matches the file's, after half a minute, when `work` returns or fails, and at a signal
  // after `clean_up_on_signals`. Only then is the file read again, so another process's entry may
  // still take the place of one that `publish` has returned.
  absl::Status batch(absl::FunctionRef<absl::Status()> work) const;
  // Keeps an entry for this process alone. One in the file goes before it.
  void remember(const TuningKey& key, const TuningEntry& entry) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// The built-in ops' table, and that of any tuner that names none. At first it is the file
// $TILEPIPE_TUNING_TABLE, or tuning-v1.json in the kernel cache, and is pinned if
// $TILEPIPE_TUNING_PINNED is 1.
TuningTable default_tuning_table();
void set_default_tuning_table(TuningTable table);

// Grows whenever a table changes or the default is replaced. A choice may be cached for as long as
// this and `use_deterministic_mode()` stay the same. It is one atomic load.
u64 tuning_generation();

}  // namespace tilepipe
