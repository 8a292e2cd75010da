#include "sheet.h"

#include <algorithm>
#include <array>
#include <csv.h>
#include <iconv.h>
#include <optional>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>

#include <tilepipe/runtime/device/status.h>

namespace tilepipe::sheet {
namespace {

absl::StatusOr<std::string> decoded(std::string bytes) {
  if (!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff")) return bytes;
  iconv_t decoder = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(decoder) == -1)
    return bad_argument("it is UTF-16, which this system cannot decode; save it as UTF-8");
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(decoder, &from, &unread, &to, &room);
  iconv_close(decoder);
  if (unread != 0) return bad_argument("it begins as UTF-16, but is not; save it as UTF-8");
  text.resize(text.size() - room);
  return text;
}

// Apostrophes are skipped, so that text with one of its own comes back too.
bool is_formula(std::string_view text) {
  const size_t first = text.find_first_not_of("' \t\r\n");
  return first != std::string_view::npos && absl::StrContains("=+-@", text[first]);
}

size_t line_end(std::string_view text, size_t from) {
  return std::min(text.find_first_of("\r\n", from), text.size());
}

// The record that `text` starts with. If `strict`, there is none unless its quotes are in order.
// Otherwise it is one line, so that a stray quote cannot swallow those below.
std::optional<Record> parse(std::string_view text, char separator, bool strict) {
  struct Progress {
    Cells cells;
    bool ended = false;
  } progress;
  const auto on_cell = [](void* bytes, size_t size, void* state) {
    std::string_view cell(static_cast<const char*>(bytes), size);
    if (cell.starts_with('\'') && is_formula(cell)) cell.remove_prefix(1);
    static_cast<Progress*>(state)->cells.emplace_back(cell);
  };
  const auto on_end = [](int /*terminator*/, void* state) {
    static_cast<Progress*>(state)->ended = true;
  };
  csv_parser parser{};
  csv_init(&parser, CSV_REPALL_NL | (strict ? CSV_STRICT | CSV_STRICT_FINI : 0));
  csv_set_delim(&parser, static_cast<unsigned char>(separator));
  size_t end = 0;
  size_t fed = 0;
  bool valid = true;
  do {
    end = line_end(text, fed);
    const std::string_view line = text.substr(fed, end - fed + (strict ? 1 : 0));
    valid = csv_parse(&parser, line.data(), line.size(), on_cell, on_end, &progress) == line.size();
    fed += line.size();
  } while (strict && valid && !progress.ended && fed < text.size());
  valid = valid && csv_fini(&parser, on_cell, on_end, &progress) == 0;
  csv_free(&parser);
  if (!valid) return std::nullopt;
  return Record{1, std::string(text.substr(0, end)), std::move(progress.cells), separator};
}

// By the separator that makes it a header, or else by the first that splits it. Commas come last,
// since they are also in numbers and in prose.
Record first_record(std::string_view text, char usual,
                    absl::FunctionRef<bool(const Cells&)> is_header) {
  std::optional<Record> best;
  for (const char separator : {usual, '\t', ';', ','}) {
    std::optional<Record> record = parse(text, separator, true);
    if (!record) record = parse(text, separator, false);
    if (!record) continue;
    if (record->cells.size() > 1 && is_header(record->cells)) return *std::move(record);
    if (!best || (best->cells.size() <= 1 && record->cells.size() > 1)) best = std::move(record);
  }
  return best.value_or(Record{});
}

}  // namespace

absl::StatusOr<std::vector<Record>> read(std::string bytes,
                                         absl::FunctionRef<bool(const Cells&)> is_header) {
  TILEPIPE_ASSIGN_OR_RETURN(std::string text, decoded(std::move(bytes)));
  if (absl::StrContains(text, '\0'))
    return bad_argument("it has zero bytes, which text has not; save it as CSV in UTF-8");
  // Files that were joined have a mark each.
  absl::StrReplaceAll({{"\ufeff", ""}}, &text);
  std::vector<Record> records;
  char usual = '\t';
  int line = 1;
  for (std::string_view rest = text; !rest.empty();) {
    Record record = first_record(rest, usual, is_header);
    record.line = line;
    const size_t size = record.text.size();
    const std::string_view whole =
        rest.substr(0, size + (rest.substr(size).starts_with("\r\n") ? 2 : 1));
    rest.remove_prefix(whole.size());
    line += static_cast<int>(std::ranges::count(
        absl::StrReplaceAll(std::string(whole), {{"\r\n", "\n"}, {"\r", "\n"}}), '\n'));
    if (std::ranges::all_of(record.cells, &std::string::empty, folded)) continue;
    if (folded(record.cells[0]).starts_with("sep=")) {
      usual = record.text[record.text.find('=') + 1];
      continue;
    }
    if (is_header(record.cells)) usual = record.separator;
    records.push_back(std::move(record));
  }
  return records;
}

Record split(std::string_view line, char separator) {
  return first_record(line, separator, [](const Cells& /*cells*/) { return false; });
}

std::string folded(std::string_view cell) {
  std::string text = absl::StrReplaceAll(std::string(cell), {{"\u00d7", "x"}, {"\u00a0", " "}});
  absl::StripAsciiWhitespace(&text);
  return absl::AsciiStrToLower(text);
}

std::string text_cell(const std::string& text) {
  std::string cell = is_formula(text) ? "'" + text : text;
  if (cell.find_first_of(",;\t\"\r\n") == std::string::npos && !cell.starts_with(' ') &&
      !cell.ends_with(' '))
    return cell;
  std::string quoted(csv_write(nullptr, 0, cell.data(), cell.size()), '\0');
  csv_write(quoted.data(), quoted.size(), cell.data(), cell.size());
  return quoted;
}

}  // namespace tilepipe::sheet
