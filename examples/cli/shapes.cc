#include "shapes.h"

#include <algorithm>
#include <cmath>
#include <iconv.h>
#include <map>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <tilepipe/runtime/io/file.h>

#include "../timing/problem.h"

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

// The cells of a line of CSV, without their quotes. Other text is one cell.
Words cells_of(std::string_view line) {
  const size_t first = line.find_first_of("\t;");
  const char delimiter = first == std::string_view::npos ? ',' : line[first];
  Words cells(1);
  bool in_quotes = false;
  for (const char c : line) {
    if (c == '"') {
      in_quotes = !in_quotes;
    } else if (c == delimiter && !in_quotes) {
      cells.emplace_back();
    } else {
      cells.back() += absl::ascii_tolower(c);
    }
  }
  for (std::string& cell : cells) absl::StripAsciiWhitespace(&cell);
  return cells;
}

// Reads lines one after another, since a header gives the meaning of those below it.
class ShapeList {
 public:
  explicit ShapeList(Format usual) : usual_(usual) {}

  absl::Status add_line(const std::string& line) {
    const std::string text = absl::StrReplaceAll(
        line.substr(0, line.find('#')), {{"\u00d7", "x"}, {"\u00a0", " "}, {"\ufeff", ""}});
    Words cells = cells_of(text);
    if (std::ranges::all_of(cells, &std::string::empty) || cells[0].starts_with("sep="))
      return absl::OkStatus();
    if (cells.size() == 1 && (!columns_.empty() || is_header(words_of(cells[0]))))
      cells = words_of(cells[0]);
    if (!is_header(cells)) return columns_.empty() ? add_free(cells) : add_row(cells);
    columns_ = cells;
    return absl::OkStatus();
  }

  std::vector<ProductShape> take() { return std::move(shapes_); }

 private:
  static Words words_of(const std::string& cell) {
    return absl::StrSplit(cell, absl::ByAnyChar(" :"), absl::SkipEmpty());
  }

  static bool is_header(const Words& cells) {
    const auto count = [&](const char* name) { return std::ranges::count(cells, name); };
    return count("m") == 1 && count("n") == 1 && count("k") == 1;
  }

  absl::Status add_row(const Words& cells) {
    std::map<std::string, std::string> named;
    for (size_t i = 0; i < cells.size(); ++i) {
      if (i < columns_.size()) {
        const std::string& name = columns_[i];
        named[name == "e" || name == "g" || name == "groups" ? "experts"
              : name == "dtype"                              ? "format"
                                                             : name] = cells[i];
      } else if (!cells[i].empty()) {
        return bad_argument("it has more cells than the %d of the header", columns_.size());
      }
    }
    Words sizes{named["m"], named["n"], named["k"]};
    if (const std::string& experts = named["experts"]; !experts.empty() && experts != "0")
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
  std::vector<ProductShape> shapes_;
};

// Windows saves text as UTF-16, with a mark at its start.
absl::StatusOr<std::string> read_text(const std::string& path) {
  TILEPIPE_ASSIGN_OR_RETURN(const InputFile file, InputFile::open(path));
  if (file.size() > kMaxFileBytes)
    return bad_argument("'%s' has %d bytes; the limit is %d", path, file.size(), kMaxFileBytes);
  TILEPIPE_ASSIGN_OR_RETURN(std::string bytes, file.read(0, file.size()));
  if (!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff")) return bytes;
  iconv_t decoder = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(decoder) == -1)
    return bad_argument("'%s' is UTF-16, which this system cannot decode; save it as UTF-8", path);
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(decoder, &from, &unread, &to, &room);
  iconv_close(decoder);
  if (unread != 0) return bad_argument("'%s' begins as UTF-16, but is not; save it as UTF-8", path);
  text.resize(text.size() - room);
  return text;
}

absl::Status add_file(const std::string& path, ShapeList& list) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string text, read_text(path));
  const Words lines =
      absl::StrSplit(absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}}), '\n');
  for (size_t i = 0; i < lines.size(); ++i) {
    TILEPIPE_RETURN_IF_ERROR(
        in_context(absl::StrFormat("line %d of '%s' is %s", i + 1, path, shown(lines[i])),
                   list.add_line(lines[i])));
  }
  return absl::OkStatus();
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
    TILEPIPE_RETURN_IF_ERROR(in_context("the shape " + shown(word), list.add_line(word)));
  if (!flags.file.empty())
    TILEPIPE_RETURN_IF_ERROR(in_context("--shapes", add_file(flags.file, list)));
  std::vector<ProductShape> shapes = list.take();
  if (shapes.empty() && (!flags.shapes.empty() || !flags.file.empty()))
    return bad_argument("the list has no shape; %s", kSyntax);
  if (flags.a_format.empty()) return shapes;
  const absl::StatusOr<Format> of_a = parse_shape_format(flags.a_format);
  TILEPIPE_RETURN_IF_ERROR(in_context("--a-format", of_a.status()));
  if (shapes.empty()) return bad_argument("--a-format describes shapes, and none is given");
  for (ProductShape& shape : shapes)
    shape.a_format = of_a->is_block_fp8() ? Format::fp8(Fp8Block::k1x128) : *of_a;
  return shapes;
}

std::vector<ProductShape> benchmark_shapes() {
  std::vector<ProductShape> shapes;
  for (const timing::Shape& s : timing::product_shapes())
    shapes.push_back({s.format(), s.m, s.n, s.k, s.experts, std::nullopt, false});
  return shapes;
}

}  // namespace tilepipe::cli
