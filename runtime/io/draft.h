// A file or a folder that is written bit by bit, and appears whole or not at all.
//
//   TILEPIPE_ASSIGN_OR_RETURN(Draft draft, Draft::file("rows.txt"));
//   for (const std::string& row : rows) TILEPIPE_RETURN_IF_ERROR(draft.append(row));
//   return draft.publish();
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

namespace tilepipe {

// It lies beside its destination, under a hidden name. The destructor removes one that was not
// published, and so does a signal after `clean_up_on_signals`.
class Draft {
 public:
  // A link is followed, and a file that is replaced keeps its mode. A pipe, a device or one of the
  // process's descriptors, such as /dev/stdout, is written directly.
  static absl::StatusOr<Draft> file(const std::string& path);
  // Refuses a path that exists, unless it is an empty folder. Write its files under `path()`.
  static absl::StatusOr<Draft> folder(const std::string& path);

  Draft(Draft&&) noexcept;
  Draft& operator=(Draft&&) noexcept;
  ~Draft();

  // Where the draft lies.
  const std::string& path() const;
  // For a file. After a failure it cannot be published.
  absl::Status append(std::string_view bytes);
  // Waits for the disk, and renames it into place. A folder never replaces one with contents.
  absl::Status publish();

 private:
  struct State;
  explicit Draft(std::unique_ptr<State> state);
  static absl::StatusOr<Draft> beside(const std::string& path, bool is_folder);

  std::unique_ptr<State> state_;
};

}  // namespace tilepipe
