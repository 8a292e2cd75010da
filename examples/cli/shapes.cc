#include "shapes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <tilepipe/runtime/io/file.h>

#include "../timing/problem.h"
#include "csv/sheet.h"

namespace tilepipe::cli {
namespace {

using Words = std::vector<std::string>;

constexpr i64 kMaxShapes = 1 << 16;
constexpr u64 kMaxFileBytes = 1 << 22;
constexpr double kMaxSize = 0x1p30;
constexpr size_t kShownCharacters = 80;
constexpr const char* kSyntax = "a shape is [FORMAT:]MxNxK, or [FORMAT:]ExMxNxK for E experts";

std::string shown(const std::string& text) {
  return "'" + absl::Utf8SafeCHexEscape(text.substr(0, kShownCharacters)) + "'";
}

absl::StatusOr<Format> parse_shape_format(const std::string& name) {
  if (name == "fp8") return kPerTensorFp8;
  if (const std::optional<Format> format = format_named(name)) return *format;
  return bad_argument("the format is %s; it must be fp8, %s", shown(name), format_names());
}

// Spreadsheets also write 16 as 16.0 or 1.6E+01.
absl::StatusOr<i64> parse_size(const std::string& text) {
  // "4.000", or what is left of "4,096" that was cut at its comma.
  const bool has_thousands = text.starts_with('0') || (text.size() > 4 && text.end()[-4] == '.');
  double size = 0;
  if (!has_thousands && absl::SimpleAtod(text, &size) && size >= 1 && size <= kMaxSize &&
      size == std::floor(size)) {
    return static_cast<i64>(size);
  }
  return bad_argument(
      "%s is no size; it must be a whole number from 1 to 2^30, with no thousands separator",
      shown(text));
}

Words words_of(const std::string& cell) {
  return absl::StrSplit(cell, absl::ByAnyChar(" :"), absl::SkipEmpty());
}

// What a column holds, or nothing if it is ignored.
std::string meaning_of(const std::string& name) {
  if (name == "e" || name == "g" || name == "groups" || name == "experts") return "experts";
  if (name == "dtype" || name == "format") return "format";
  return name == "m" || name == "n" || name == "k" ? name : "";
}

std::string before_comment(const std::string& text) {
  return sheet::folded(text.substr(0, text.find('#')));
}

// What a spreadsheet shows for a formula that failed, which is no comment.
bool is_error_cell(const std::string& cell) {
  constexpr std::array kErrors{"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"};
  return std::ranges::count(kErrors, cell) > 0;
}

// The cells of a line that no header describes, where any `#` begins a comment.
Words free_cells(const std::string& line) {
  Words cells = sheet::split(line.substr(0, line.find('#'))).cells;
  for (std::string& cell : cells) cell = sheet::folded(cell);
  return cells;
}

// The names of a header's columns, or none if it is no header. A first cell of `#` alone is the
// name of a column of row numbers.
Words columns_of(const Words& cells) {
  Words names;
  for (const std::string& cell : cells) {
    const std::string name = sheet::folded(cell);
    const std::string start = before_comment(name);
    const bool is_first_comment = names.empty() && start.empty() && name.size() > 1;
    const bool ends =
        start != name && (is_first_comment || cells.size() == 1 || !meaning_of(start).empty());
    names.push_back(ends ? start : name);
    if (ends) break;
  }
  if (names.size() == 1) names = words_of(names[0]);
  const auto count = [&](const char* name) { return std::ranges::count(names, name); };
  return count("m") == 1 && count("n") == 1 && count("k") == 1 ? names : Words{};
}

bool is_header(const Words& cells) { return !columns_of(cells).empty(); }

// Reads records one after another, since a header gives the meaning of those below it.
class ShapeList {
 public:
  explicit ShapeList(Format usual) : usual_(usual) {}

  // kCancelled is for a row that is passed over, but that the user may have meant.
  absl::Status add_record(const sheet::Record& record) {
    if (is_header(record.cells)) {
      columns_ = columns_of(record.cells);
      may_be_comment_ = is_numbered();
      return absl::OkStatus();
    }
    if (columns_.empty() || record.cells.size() < sized_columns() ||
        std::ranges::all_of(record.cells, &std::string::empty, before_comment))
      return add_line(record.text);
    const std::string text = sheet::folded(record.text);
    if (text.starts_with(is_numbered() ? "# " : "#"))
      return absl::CancelledError(
          "it is taken as a comment; if it is a shape, quote its first cell");
    if (sheet::folded(record.cells[0]) == "total")
      return absl::CancelledError("it is taken as a total; if it is a shape, rename it");
    may_be_comment_ = false;
    absl::Status status = add_row(record.cells);
    // The separators may all be those of a comment.
    const bool has_comment =
        !is_numbered() && absl::StrContains(text, '#') &&
        (free_cells(text).size() == 1 || record.cells.size() != columns_.size());
    return !status.ok() && has_comment && add_line(text).ok() ? absl::OkStatus() : status;
  }

  std::vector<ProductShape> take() { return std::move(shapes_); }

 private:
  bool is_numbered() const { return !columns_.empty() && columns_[0] == "#"; }

  // A line that is not in the header's columns. `#,M,N,K` above such lines was only a comment.
  absl::Status add_line(const std::string& line) {
    const Words cells = free_cells(line);
    if (std::ranges::all_of(cells, &std::string::empty)) return absl::OkStatus();
    if (may_be_comment_) columns_.clear();
    if (columns_.empty()) return add_free(cells);
    return add_row(cells.size() == 1 ? words_of(cells[0]) : cells);
  }

  // As far as the last of M, N and K.
  size_t sized_columns() const {
    const auto end_of = [&](const char* name) { return std::ranges::find(columns_, name) + 1; };
    return std::max({end_of("m"), end_of("n"), end_of("k")}) - columns_.begin();
  }

  // A `#` is text in a column that is ignored, and elsewhere begins a comment.
  absl::Status add_row(const Words& cells) {
    std::map<std::string, std::string> named;
    bool saw_hash = false;
    for (size_t i = 0; i < cells.size(); ++i) {
      const bool has_hash = absl::StrContains(cells[i], '#');
      const std::string cell = before_comment(cells[i]);
      if (i >= columns_.size() && !cell.empty() && !saw_hash)
        return bad_argument("it has more cells than the %d of the header", columns_.size());
      saw_hash |= has_hash;
      const std::string meaning = i < columns_.size() ? meaning_of(columns_[i]) : "";
      if (meaning.empty()) continue;
      named[meaning] = is_error_cell(cells[i]) ? cells[i] : cell;
      if (has_hash) break;
    }
    Words sizes{named["m"], named["n"], named["k"]};
    const std::string& experts = named["experts"];
    if (double count = 0; !experts.empty() && !(absl::SimpleAtod(experts, &count) && count == 0))
      sizes.insert(sizes.begin(), experts);
    return add(named["format"], sizes);
  }

  absl::Status add_free(const Words& cells) {
    std::string format;
    Words sizes;
    size_t cells_with_sizes = 0;
    for (const std::string& cell : cells) {
      const size_t before = sizes.size();
      for (const std::string& word : words_of(cell)) {
        if (format.empty() && absl::ascii_isalpha(word[0]) && word[0] != 'x') {
          format = word;
          continue;
        }
        const Words parts = absl::StrSplit(word, 'x', absl::SkipEmpty());
        sizes.insert(sizes.end(), parts.begin(), parts.end());
      }
      cells_with_sizes += sizes.size() > before ? 1 : 0;
    }
    // Anything between may be a number with a thousands separator.
    const bool clear = cells_with_sizes == 1 || cells_with_sizes == sizes.size();
    if (!clear || sizes.size() < 3 || sizes.size() > 4) return bad_argument("%s", kSyntax);
    return add(format, sizes);
  }

  absl::Status add(const std::string& format, const Words& sizes) {
    ProductShape shape{usual_};
    if (!format.empty()) {
      TILEPIPE_ASSIGN_OR_RETURN(shape.format, parse_shape_format(format));
    }
    if (sizes.size() == 4) {
      TILEPIPE_ASSIGN_OR_RETURN(shape.experts, parse_size(sizes[0]));
    }
    const Words rows = absl::StrSplit(sizes.end()[-3], absl::MaxSplits("..", 1));
    TILEPIPE_ASSIGN_OR_RETURN(const i64 first, parse_size(rows.front()));
    TILEPIPE_ASSIGN_OR_RETURN(const i64 last, parse_size(rows.back()));
    TILEPIPE_ASSIGN_OR_RETURN(shape.n, parse_size(sizes.end()[-2]));
    TILEPIPE_ASSIGN_OR_RETURN(shape.k, parse_size(sizes.back()));
    if (last < first) return bad_argument("M is %d..%d; the smaller must come first", first, last);
    if (std::ssize(shapes_) + last - first >= kMaxShapes)
      return bad_argument("the limit is %d shapes in all", kMaxShapes);
    for (shape.m = first; shape.m <= last; ++shape.m) shapes_.push_back(shape);
    return absl::OkStatus();
  }

  Format usual_;
  Words columns_;
  bool may_be_comment_ = false;  // The header, until a row fills its columns.
  std::vector<ProductShape> shapes_;
};

absl::Status add_file(const std::string& path, ShapeList& list) {
  TILEPIPE_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(path));
  if (file.size() > kMaxFileBytes)
    return bad_argument("'%s' has %d bytes; the limit is %d", path, file.size(), kMaxFileBytes);
  TILEPIPE_ASSIGN_OR_RETURN(std::string bytes, file.read(0, file.size()));
  const auto records = sheet::read(std::move(bytes), is_header);
  TILEPIPE_RETURN_IF_ERROR(in_context("'" + path + "'", records.status()));
  const auto header = std::ranges::find_if(*records, is_header, &sheet::Record::cells);
  for (const sheet::Record& record : *records) {
    const absl::Status status = list.add_record(record);
    if (status.ok()) continue;
    const std::string place =
        absl::StrFormat("line %d of '%s' is %s", record.line, path, shown(record.text));
    const bool is_title = header != records->end() && record.line < header->line;
    if (!is_title && !absl::IsCancelled(status)) return in_context(place, status);
    absl::FPrintF(stderr, "--shapes: %s: %s\n", place,
                  is_title ? "it is no shape, and is taken as a title" : status.message());
  }
  return absl::OkStatus();
}

absl::Status set_format_of_a(const std::string& name, std::vector<ProductShape>& shapes) {
  const absl::StatusOr<Format> of_a = parse_shape_format(name);
  TILEPIPE_RETURN_IF_ERROR(in_context("--a-format", of_a.status()));
  if (shapes.empty()) return bad_argument("--a-format describes shapes, and none is given");
  for (ProductShape& shape : shapes)
    shape.a_format = of_a->is_block_fp8() ? Format::fp8(Fp8Block::k1x128) : *of_a;
  return absl::OkStatus();
}

absl::Status set_powers_of_two(std::vector<ProductShape>& shapes) {
  for (ProductShape& shape : shapes) {
    shape.power_of_two_scales =
        shape.format.is_block_fp8() && shape.a_format.value_or(shape.format).is_block_fp8();
  }
  if (std::ranges::any_of(shapes, &ProductShape::power_of_two_scales)) return absl::OkStatus();
  return bad_argument(
      "--power-of-two-scales describes shapes whose A and B are both fp8-block, and none is given");
}

}  // namespace

std::string to_string(const ProductShape& shape) {
  const std::string name = shape.format == kPerTensorFp8 ? "fp8" : name_of(shape.format);
  return absl::StrFormat("%s:%s%dx%dx%d", name.substr(0, name.find(' ')),
                         shape.experts > 0 ? absl::StrFormat("%dx", shape.experts) : "", shape.m,
                         shape.n, shape.k);
}

absl::StatusOr<std::vector<ProductShape>> read_shapes(const ShapeFlags& flags) {
  const absl::StatusOr<Format> usual = parse_shape_format(flags.format);
  TILEPIPE_RETURN_IF_ERROR(in_context("--format", usual.status()));
  ShapeList list(*usual);
  for (const std::string& word : flags.shapes)
    TILEPIPE_RETURN_IF_ERROR(
        in_context("the shape " + shown(word), list.add_record(sheet::split(word))));
  if (!flags.file.empty())
    TILEPIPE_RETURN_IF_ERROR(in_context("--shapes", add_file(flags.file, list)));
  std::vector<ProductShape> shapes = list.take();
  if (shapes.empty() && (!flags.shapes.empty() || !flags.file.empty()))
    return bad_argument("the list has no shape; %s", kSyntax);
  if (!flags.a_format.empty()) TILEPIPE_RETURN_IF_ERROR(set_format_of_a(flags.a_format, shapes));
  if (flags.power_of_two_scales) TILEPIPE_RETURN_IF_ERROR(set_powers_of_two(shapes));
  return shapes;
}

std::vector<ProductShape> benchmark_shapes(const std::string& arch) {
  std::vector<ProductShape> shapes;
  for (const timing::Shape& s : timing::product_shapes(arch)) {
    shapes.push_back({s.format(), s.m, s.n, s.k, s.experts, s.tokens, false,
                      s.scales == timing::Scales::kPowersOfTwo});
  }
  return shapes;
}

}  // namespace tilepipe::cli
