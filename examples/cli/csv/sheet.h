// CSV as people and spreadsheets save it. Every table that the command reads goes through here.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

namespace tilepipe::sheet {

using Cells = std::vector<std::string>;

struct Record {
  int line = 1;           // Where it begins. A quoted cell may run over several.
  std::string text = {};  // As it was written.
  Cells cells = {};
  char separator = ',';
};

// The records that are not empty. A byte-order mark gives the encoding. The separator is a comma, a
// semicolon or a tab: that of the `sep=` line or the header above, or else the record's own.
absl::StatusOr<std::vector<Record>> read(std::string bytes,
                                         absl::FunctionRef<bool(const Cells&)> is_header);

// One line on its own. `separator` is tried first.
Record split(std::string_view line, char separator = '\t');

// A cell as names are compared: in lower case, with no spaces at its ends, and x for a times sign.
std::string folded(std::string_view cell);

// A cell that a spreadsheet shows as text, never as a formula, and that `read` gives back.
std::string text_cell(const std::string& text);

}  // namespace tilepipe::sheet
