#include "results.h"

#include <algorithm>
#include <array>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <tilepipe/runtime/device/status.h>

#include "sheet.h"

namespace tilepipe::timing {
namespace {

using Number = std::optional<double>;
using sheet::Cells;

// One with neither member is computed from the others.
struct Column {
  const char* name;
  std::string Row::* text = nullptr;
  Number Row::* number = nullptr;
  int decimals = 3;
};

constexpr auto kColumns =
    std::to_array<Column>({{"op", &Row::op},
                           {"shape", &Row::shape},
                           {"us", nullptr, &Row::us},
                           {"peer", &Row::peer},
                           {"peer_us", nullptr, &Row::peer_us},
                           {"ratio"},
                           {"suite", &Row::suite},
                           {"variant", &Row::variant},
                           {"mib", nullptr, &Row::mib},
                           {"min_ratio", nullptr, &Row::min_ratio},
                           {"max_us", nullptr, &Row::max_us},
                           {"max_mib", nullptr, &Row::max_mib},
                           {"met"},
                           {"goal", &Row::goal},
                           {"device", &Row::device},
                           {"measured", &Row::measured},
                           {"note", &Row::note},
                           {"count", nullptr, &Row::count, 0},
                           {"peer_count", nullptr, &Row::peer_count, 0},
                           {"count_ratio"},
                           {"max_count_ratio", nullptr, &Row::max_count_ratio},
                           {"min_count", nullptr, &Row::min_count, 0},
                           {"max_count", nullptr, &Row::max_count, 0},
                           {"skipped", &Row::skipped}});

Cells column_names() {
  Cells names(kColumns.size());
  std::ranges::transform(kColumns, names.begin(), &Column::name);
  return names;
}

std::string line_of(const Row& row) {
  Cells cells;
  for (const Column& column : kColumns) {
    const std::string_view name = column.name;
    cells.push_back(column.text != nullptr     ? sheet::text_cell(row.*column.text)
                    : column.number != nullptr ? text_of(row.*column.number, column.decimals)
                    : name == "met"            ? row.met()
                                    : text_of(name == "ratio" ? row.ratio() : row.count_ratio()));
  }
  return absl::StrJoin(cells, ",");
}

// As in "1,234" and "12.500".
bool may_group_thousands(const std::string& number) {
  const size_t mark = number.find_first_of(",.");
  return mark >= 1 && mark <= 3 && number.size() == mark + 4 && number[0] != '0' &&
         std::ranges::all_of(number.substr(mark + 1), absl::ascii_isdigit);
}

// The cell of a column, or an empty one.
std::string cell_of(const Column& column, const Cells& names, const Cells& cells) {
  const size_t at = std::ranges::find(names, column.name, sheet::folded) - names.begin();
  return at < std::min(names.size(), cells.size()) ? cells[at] : "";
}

// The marks that the file's plain numbers show to be decimal. Without any it is the point, unless
// semicolons hint at a country that writes commas.
std::string decimal_marks(const sheet::Record& header, std::span<const sheet::Record> records) {
  std::string marks = header.separator == ',' ? "." : "";
  for (const sheet::Record& record : records) {
    for (const Column& column : kColumns) {
      if (column.number == nullptr) continue;
      const std::string number = sheet::folded(cell_of(column, header.cells, record.cells));
      const size_t mark = number.find_last_of(",.");
      if (mark != std::string::npos && !may_group_thousands(number) &&
          !absl::StrContains(marks, number[mark]))
        marks += number[mark];
    }
  }
  return marks.empty() && header.separator != ';' ? "." : marks;
}

absl::StatusOr<double> parse_number(const Column& column, const std::string& cell,
                                    const std::string& marks) {
  const std::string number = sheet::folded(cell);
  const std::string with_point = absl::StrReplaceAll(number, {{",", "."}});
  const std::string shown = absl::Utf8SafeCHexEscape(cell);
  if (may_group_thousands(number) && marks != number.substr(number.size() - 4, 1)) {
    return bad_argument("%s is '%s', which may have decimals or thousands; write %s0 or %s",
                        column.name, shown, number, absl::StrReplaceAll(with_point, {{".", ""}}));
  }
  double value = 0;
  const bool may_be_zero = column.number == &Row::mib || column.number == &Row::count;
  if (absl::SimpleAtod(with_point, &value) && value >= (may_be_zero ? 0 : 1e-3) && value < 1e15)
    return value;
  return bad_argument(
      "%s is '%s'; it must be a positive number, with no unit and no thousands separator",
      column.name, shown);
}

absl::StatusOr<Row> parse_row(const Cells& names, const Cells& cells, const std::string& marks) {
  if (cells.size() != names.size()) {
    return bad_argument(
        "it has %d cells, for %d columns%s", cells.size(), names.size(),
        cells.size() > names.size() ? "; quote a cell that has the separator in it" : "");
  }
  Row row;
  for (const Column& column : kColumns) {
    const std::string cell = cell_of(column, names, cells);
    if (column.text != nullptr) row.*column.text = cell;
    if (column.number == nullptr || sheet::folded(cell).empty()) continue;
    TILEPIPE_ASSIGN_OR_RETURN(row.*column.number, parse_number(column, cell, marks));
  }
  return row;
}

absl::StatusOr<std::vector<Row>> parse_rows(const std::string& bytes, const Cells& required,
                                            absl::Status (*finish)(Row&) = nullptr) {
  const auto first_missing = [&](const Cells& cells) {
    return std::ranges::find_if(required, [&](const std::string& name) {
      return std::ranges::count(cells, name, sheet::folded) == 0;
    });
  };
  const auto is_header = [&](const Cells& cells) { return first_missing(cells) == required.end(); };
  TILEPIPE_ASSIGN_OR_RETURN(const std::vector<sheet::Record> records,
                            sheet::read(bytes, is_header));
  // What is above the header is a title.
  auto header = std::ranges::find_if(records, is_header, &sheet::Record::cells);
  if (header == records.end()) {
    auto missing = required.begin();
    for (const sheet::Record& record : records)
      missing = std::max(missing, first_missing(record.cells));
    return bad_argument("it has no column '%s'; its header must name %s", *missing,
                        absl::StrJoin(required, ", "));
  }
  const std::string marks = decimal_marks(*header, {header + 1, records.end()});
  std::vector<Row> rows;
  for (auto record = header; record != records.end(); ++record) {
    if (is_header(record->cells)) {
      header = record;
      continue;
    }
    absl::StatusOr<Row> row = parse_row(header->cells, record->cells, marks);
    TILEPIPE_RETURN_IF_ERROR(
        in_context(absl::StrFormat("line %d", record->line),
                   row.ok() && finish != nullptr ? finish(*row) : row.status()));
    rows.push_back(*row);
  }
  return rows;
}

}  // namespace

std::string to_csv(const Row& row) {
  return absl::StrReplaceAll(line_of(row), {{"\n", " "}, {"\r", " "}}) + "\n";
}

absl::StatusOr<Row> row_from_csv(const std::string& line) {
  return parse_row(column_names(), sheet::split(line, ',').cells, ".");
}

std::string to_csv(std::span<const Row> rows) {
  std::string text = absl::StrJoin(column_names(), ",") + "\n";
  for (const Row& row : rows) text += line_of(row) + "\n";
  return text;
}

absl::StatusOr<std::vector<Row>> rows_from_csv(const std::string& bytes) {
  TILEPIPE_ASSIGN_OR_RETURN(std::vector<Row> given,
                            parse_rows(bytes, {"op", "shape", "us", "peer", "peer_us", "suite"}));
  std::vector<Row> rows;
  for (Row& row : given) {
    // Whatever a file says, a target stays open beside a figure from another process.
    if (row.informs() && (row.min_ratio || row.max_us || row.max_mib || !row.goal.empty())) {
      Row& open = rows.emplace_back(row);
      open.peer_us.reset();
      open.measured = "GPU time";
      row = without_targets(row);
    }
    rows.push_back(std::move(row));
  }
  return rows;
}

absl::StatusOr<std::vector<Row>> peers_from_csv(const std::string& bytes) {
  if (rows_from_csv(bytes).ok())
    return bad_argument("it holds tilepipe's own results, not a peer's; give it to --from");
  return parse_rows(bytes, {"op", "peer", "shape", "us"}, [](Row& row) {
    row.op = sheet::folded(row.op);
    row.shape = sheet::folded(row.shape);
    if (row.us && !row.peer.empty()) return absl::OkStatus();
    return bad_argument("the row of %s %s needs both a peer and a time", row.op, row.shape);
  });
}

}  // namespace tilepipe::timing
