// A tuning table's file: its format and its lock.
#pragma once

#include <memory>
#include <string>

#include <tilepipe/runtime/tuning/table.h>

namespace tilepipe::detail {

inline constexpr int kTuningTableVersion = 1;

// Of the table in the kernel cache. With the version in it, two releases can share a cache.
std::string cached_tuning_table_name();

// Refuses text that a file could not hold.
absl::Status check_storable(const TuningKey& key, const TuningEntry& entry);

// kNotFound where there is no file or an empty one, and kDataLoss for a table that is damaged. Only
// a file that states the format, or has the cache's name, is a table.
absl::StatusOr<TuningEntries> read_tuning_table(const std::string& path);

// Shuts out every other writer of the table, in any process, while it lives. Readers need no lock,
// since the file is replaced by rename.
class LockedTuningTable {
 public:
  static absl::StatusOr<LockedTuningTable> lock(const std::string& path);

  // A damaged file is reported and set aside, and then reads as empty, like a missing one.
  absl::StatusOr<TuningEntries> read() const;
  // Each entry was read from a table, or has passed `check_storable`.
  absl::Status write(const TuningEntries& entries) const;

 private:
  LockedTuningTable(std::string path, std::shared_ptr<const int> descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

  std::string path_;
  std::shared_ptr<const int> descriptor_;
};

}  // namespace tilepipe::detail
