#include <algorithm>
#include <charconv>
#include <utility>

#include <tilepipe/layout/notation.h>

namespace tilepipe {
namespace {

constexpr int kMaxDepth = 16;

// An integer, or a tuple of these.
struct Nest {
  int value = 0;
  std::vector<Nest> parts;
};

class NestReader {
 public:
  explicit NestReader(std::string_view text) : text_(text) {}

  Parsed<Nest> read_all() {
    Nest nest = read(0);
    skip_spaces();
    if (at_ < text_.size()) fail("the end");
    return {std::move(nest), error_};
  }

 private:
  Nest read(int depth) {
    Nest nest;
    if (!take('(')) {
      nest.value = read_integer();
    } else if (depth == kMaxDepth) {
      fail("at most 16 levels of brackets");
    } else {
      nest.parts.push_back(read(depth + 1));
      while (error_.empty() && take(',')) nest.parts.push_back(read(depth + 1));
      if (!take(')')) fail("',' or ')'");
    }
    return nest;
  }

  int read_integer() {
    int value = 0;
    const char* begin = text_.data() + at_;
    const auto [end, status] = std::from_chars(begin, text_.data() + text_.size(), value);
    if (status != std::errc() || value < 0) {
      fail("an integer from 0 to 2147483647");
      return 0;
    }
    at_ += static_cast<size_t>(end - begin);
    return value;
  }

  void skip_spaces() { at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size()); }

  bool take(char wanted) {
    skip_spaces();
    if (at_ == text_.size() || text_[at_] != wanted) return false;
    ++at_;
    return true;
  }

  void fail(const std::string& expected) {
    if (!error_.empty()) return;
    error_ = "expected " + expected + " at character " + std::to_string(at_ + 1) + " of '" +
             std::string(text_) + "'";
  }

  std::string_view text_;
  size_t at_ = 0;
  std::string error_;
};

Parsed<Layout> checked(const Layout& layout) {
  if (layout.error == LayoutError::kBadArgument) return {{}, "every shape must be at least 1"};
  if (!layout.valid()) return {{}, "a layout has at most 16 leaves and 2147483647 offsets"};
  return {layout, ""};
}

Parsed<Layout> pair_up(const Nest& shape, const Nest& stride) {
  if (shape.parts.size() != stride.parts.size()) {
    return {{}, "the shape and the stride must be nested alike"};
  }
  if (shape.parts.empty()) return checked(Layout::leaf(shape.value, stride.value));
  Layout result;
  for (size_t i = 0; i < shape.parts.size(); ++i) {
    Parsed<Layout> mode = pair_up(shape.parts[i], stride.parts[i]);
    if (!mode.ok()) return mode;
    result = result.appended(mode.value);
  }
  return checked(result);
}

Parsed<int> evaluate(const Layout& layout, const Nest& coordinate) {
  if (coordinate.parts.empty()) {
    if (coordinate.value < layout.size()) return {layout(coordinate.value), ""};
    return {0, "index " + std::to_string(coordinate.value) + " is outside " + to_string(layout) +
                   ", whose size is " + std::to_string(layout.size())};
  }
  if (std::ssize(coordinate.parts) != layout.rank()) {
    return {0, "a coordinate has " + std::to_string(coordinate.parts.size()) + " parts where " +
                   to_string(layout) + " has " + std::to_string(layout.rank())};
  }
  int offset = 0;
  for (int i = 0; i < layout.rank(); ++i) {
    Parsed<int> part = evaluate(layout.mode(i), coordinate.parts[static_cast<size_t>(i)]);
    if (!part.ok()) return part;
    offset += part.value;
  }
  return {offset, ""};
}

std::string nested(const Layout& layout, const int* values) {
  std::string text;
  for (int i = 0; i < layout.leaves; ++i) {
    if (i > 0) text += ',';
    text.append(static_cast<size_t>(layout.opens[i]), '(');
    text += std::to_string(values[i]);
    text.append(static_cast<size_t>(layout.closes[i]), ')');
  }
  return text;
}

}  // namespace

Parsed<Layout> parse_layout(std::string_view text) {
  const size_t colon = text.find(':');
  if (colon == std::string_view::npos) return {{}, "a layout is shape:stride, as in (2,3):(3,1)"};
  const Parsed<Nest> shape = NestReader(text.substr(0, colon)).read_all();
  if (!shape.ok()) return {{}, shape.error};
  const Parsed<Nest> stride = NestReader(text.substr(colon + 1)).read_all();
  if (!stride.ok()) return {{}, stride.error};
  return pair_up(shape.value, stride.value);
}

Parsed<Tiler> parse_tiler(std::string_view text) {
  if (!text.starts_with('[') || !text.ends_with(']')) {
    return {{}, "a tiler is [layout;layout], as in [4:1;2:1]"};
  }
  Layout modes;
  for (size_t begin = 1; begin < text.size();) {
    const size_t end = std::min(text.find(';', begin), text.size() - 1);
    Parsed<Layout> entry = parse_layout(text.substr(begin, end - begin));
    if (entry.ok()) entry = checked(modes.appended(entry.value));
    if (!entry.ok()) return {{}, entry.error};
    modes = entry.value;
    begin = end + 1;
  }
  return {{modes}, ""};
}

Parsed<std::vector<int>> parse_integers(std::string_view text) {
  const Parsed<Nest> nest = NestReader(text).read_all();
  if (!nest.ok()) return {{}, nest.error};
  if (nest.value.parts.empty()) return {{nest.value.value}, ""};
  std::vector<int> values;
  for (const Nest& part : nest.value.parts) {
    if (!part.parts.empty()) return {{}, "a list of integers has no inner brackets"};
    values.push_back(part.value);
  }
  return {values, ""};
}

Parsed<int> offset_of(const Layout& layout, std::string_view coordinate) {
  const Parsed<Nest> nest = NestReader(coordinate).read_all();
  return nest.ok() ? evaluate(layout, nest.value) : Parsed<int>{0, nest.error};
}

std::string to_string(const Layout& layout) {
  if (!layout.valid()) return "none";
  return nested(layout, layout.shape) + ":" + nested(layout, layout.stride);
}

}  // namespace tilepipe
