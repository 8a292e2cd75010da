// A tuning table's file: its format and its lock.
#pragma once

#include <memory>
#include <string>

#include <tilepipe/runtime/tuning/table.h>

namespace tilepipe::detail {

inline constexpr int kTuningTableVersion = 1;

// kNotFound where there is no file, and kDataLoss where it is damaged.
absl::StatusOr<TuningEntries> read_tuning_table(const std::string& path);

// Shuts out every other writer of the table, in any process, while it lives. Readers need no lock,
// since the file is replaced by rename.
class LockedTuningTable {
 public:
  static absl::StatusOr<LockedTuningTable> lock(const std::string& path);

  // A damaged file is reported and set aside, and then reads as empty, like a missing one.
  absl::StatusOr<TuningEntries> read() const;
  absl::Status write(const TuningEntries& entries) const;

 private:
  LockedTuningTable(std::string path, std::shared_ptr<const int> descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

  std::string path_;
  std::shared_ptr<const int> descriptor_;
};

}  // namespace tilepipe::detail
