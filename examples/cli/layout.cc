// `tilepipe layout`
#include <algorithm>
#include <cstdlib>
#include <functional>

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <tilepipe/layout/notation.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/io/file.h>

#include "commands.h"
#include "drawing.h"
#include "outputs.h"

namespace tilepipe::cli {
namespace {

using Output = absl::StatusOr<std::string>;

constexpr int kMaxTable = 1 << 20;

struct Call {
  std::vector<std::string> words;  // After the operation's name.
  std::string svg_path;

  template <class T> absl::StatusOr<T> parsed(size_t i, const Parsed<T>& result) const {
    if (result.ok()) return result.value;
    return bad_argument("argument %d is '%s': %s", i + 1, words[i], result.error);
  }
  absl::StatusOr<Layout> layout(size_t i) const { return parsed(i, parse_layout(words[i])); }
  absl::StatusOr<int> integer(size_t i, int least) const {
    int value = 0;
    if (absl::SimpleAtoi(words[i], &value) && value >= least) return value;
    return bad_argument("argument %d is '%s'; it must be an integer from %d to 2147483647", i + 1,
                        words[i], least);
  }
  // The first three words.
  absl::StatusOr<Swizzle> swizzle() const {
    Swizzle result;
    TILEPIPE_ASSIGN_OR_RETURN(result.bits, integer(0, 0));
    TILEPIPE_ASSIGN_OR_RETURN(result.base, integer(1, 0));
    TILEPIPE_ASSIGN_OR_RETURN(result.shift, integer(2, -31));
    if (std::abs(result.shift) >= result.bits &&
        i64{result.bits} + result.base + std::abs(result.shift) <= 31)
      return result;
    return bad_argument(
        "the swizzle is %s %s %s; its two fields must not overlap, and must lie in 31 bits",
        words[0], words[1], words[2]);
  }
  absl::StatusOr<Layout> swizzled_layout() const {
    TILEPIPE_ASSIGN_OR_RETURN(const Swizzle by, swizzle());
    TILEPIPE_ASSIGN_OR_RETURN(const Layout plain, layout(3));
    return plain.swizzled(by);
  }
};

Output text_of(const Layout& result) {
  if (result.error == LayoutError::kTooLarge)
    return bad_argument("the result exceeds a layout's 16 leaves or 2147483647 offsets");
  if (result.error == LayoutError::kBadArgument)
    return bad_argument("the tiler has more modes than the layout");
  return to_string(result);
}

Output text_of(int value) { return std::to_string(value); }
Output text_of(const std::vector<int>& values) { return "(" + absl::StrJoin(values, ",") + ")"; }

Output table_of(const absl::StatusOr<Layout>& layout) {
  TILEPIPE_RETURN_IF_ERROR(layout.status());
  if (layout->size() > kMaxTable)
    return bad_argument("the layout has %d elements; a table has at most %d", layout->size(),
                        kMaxTable);
  std::vector<int> values(layout->size());
  for (int i = 0; i < layout->size(); ++i) values[i] = layout->swizzle((*layout)(i));
  return text_of(values);
}

Output draw(const Call& call, const absl::StatusOr<Drawing>& drawing) {
  TILEPIPE_RETURN_IF_ERROR(drawing.status());
  if (!call.svg_path.empty()) TILEPIPE_RETURN_IF_ERROR(write_file(call.svg_path, drawing->svg()));
  std::string text = drawing->text();
  text.pop_back();
  return text;
}

Output draw_offsets(const Call& call, const absl::StatusOr<Layout>& layout) {
  TILEPIPE_RETURN_IF_ERROR(layout.status());
  return draw(call, Drawing::of_offsets(*layout));
}

struct Operation {
  std::string name;
  std::string arguments;
  std::function<Output(const Call&)> run;
};

template <class F> Operation unary(const char* name, F apply) {
  return {name, "LAYOUT", [=](const Call& call) -> Output {
            TILEPIPE_ASSIGN_OR_RETURN(const Layout a, call.layout(0));
            return text_of(std::invoke(apply, a));
          }};
}

template <class F> Operation binary(const char* name, F apply) {
  constexpr bool kTakesTiler = std::is_invocable_v<F, Layout, Tiler>;
  return {name, kTakesTiler ? "LAYOUT LAYOUT|TILER" : "LAYOUT LAYOUT",
          [=](const Call& call) -> Output {
            TILEPIPE_ASSIGN_OR_RETURN(const Layout a, call.layout(0));
            if constexpr (kTakesTiler) {
              if (call.words[1].starts_with('[')) {
                TILEPIPE_ASSIGN_OR_RETURN(const Tiler tiler,
                                          call.parsed(1, parse_tiler(call.words[1])));
                return text_of(apply(a, tiler));
              }
            }
            TILEPIPE_ASSIGN_OR_RETURN(const Layout b, call.layout(1));
            return text_of(apply(a, b));
          }};
}

Output evaluate(const Call& call) {
  TILEPIPE_ASSIGN_OR_RETURN(const Layout a, call.layout(0));
  TILEPIPE_ASSIGN_OR_RETURN(const int offset, call.parsed(1, offset_of(a, call.words[1])));
  return text_of(offset);
}

Output complement_of(const Call& call) {
  TILEPIPE_ASSIGN_OR_RETURN(const Layout a, call.layout(0));
  TILEPIPE_ASSIGN_OR_RETURN(const int extent, call.integer(1, 1));
  return text_of(complement(a, extent));
}

Output swizzle_offsets(const Call& call) {
  TILEPIPE_ASSIGN_OR_RETURN(const Swizzle swizzle, call.swizzle());
  TILEPIPE_ASSIGN_OR_RETURN(std::vector<int> offsets,
                            call.parsed(3, parse_integers(call.words[3])));
  std::ranges::transform(offsets, offsets.begin(), swizzle);
  return text_of(offsets);
}

Output draw_threads(const Call& call) {
  TILEPIPE_ASSIGN_OR_RETURN(const Layout owners, call.layout(0));
  TILEPIPE_ASSIGN_OR_RETURN(const int rows, call.integer(1, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const int cols, call.integer(2, 1));
  return draw(call, Drawing::of_threads(owners, rows, cols));
}

std::vector<Operation> operations() {
  return {
      {"table", "LAYOUT", [](const Call& call) { return table_of(call.layout(0)); }},
      {"eval", "LAYOUT COORDINATE", evaluate},
      unary("size", &Layout::size),
      unary("cosize", &Layout::cosize),
      unary("coalesce", coalesce),
      unary("right_inverse", right_inverse),
      unary("left_inverse", left_inverse),
      {"complement", "LAYOUT EXTENT", complement_of},
      binary("composition", [](const Layout& a, const auto& b) { return composition(a, b); }),
      binary("logical_divide", [](const Layout& a, const auto& b) { return logical_divide(a, b); }),
      binary("zipped_divide", [](const Layout& a, const auto& b) { return zipped_divide(a, b); }),
      binary("logical_product", logical_product),
      binary("blocked_product", blocked_product),
      binary("raked_product", raked_product),
      {"swizzle", "BITS BASE SHIFT (OFFSET,...)", swizzle_offsets},
      {"swizzle_table", "BITS BASE SHIFT LAYOUT",
       [](const Call& call) { return table_of(call.swizzled_layout()); }},
      {"draw", "LAYOUT", [](const Call& call) { return draw_offsets(call, call.layout(0)); }},
      {"draw_swizzle", "BITS BASE SHIFT LAYOUT",
       [](const Call& call) { return draw_offsets(call, call.swizzled_layout()); }},
      {"draw_threads", "THREAD_VALUE_LAYOUT ROWS COLUMNS", draw_threads},
  };
}

absl::Status take_svg_path(std::vector<std::string>& words, std::string& path) {
  const auto flag = std::ranges::find_if(
      words, [](const std::string& word) { return word == "--svg" || word.starts_with("--svg="); });
  if (flag == words.end()) return absl::OkStatus();
  const bool apart = *flag == "--svg" && flag + 1 != words.end();
  path = apart ? flag[1] : flag->substr(std::min(flag->size(), sizeof "--svg"));
  words.erase(flag, flag + (apart ? 2 : 1));
  return path.empty() ? bad_argument("--svg needs a file") : absl::OkStatus();
}

}  // namespace

std::string layout_help() {
  std::string help = "Operations (a layout is shape:stride, and a tiler [layout;layout]):\n";
  for (const Operation& operation : operations())
    absl::StrAppendFormat(&help, "  %s %s\n", operation.name, operation.arguments);
  return help + "The draw operations also take --svg FILE.";
}

absl::Status run_layout(std::vector<std::string> words) {
  Call call;
  TILEPIPE_RETURN_IF_ERROR(take_svg_path(words, call.svg_path));
  // A whole line in quotes is as good as its words.
  if (words.size() == 1) words = absl::StrSplit(std::string(words[0]), ' ', absl::SkipWhitespace());
  if (words.empty()) return bad_argument("layout needs an operation.\n%s", layout_help());
  const std::vector<Operation> all = operations();
  const auto operation = std::ranges::find(all, words[0], &Operation::name);
  if (operation == all.end())
    return bad_argument("there is no layout operation '%s'.\n%s", words[0], layout_help());
  call.words.assign(words.begin() + 1, words.end());
  if (std::ssize(call.words) != std::ranges::count(operation->arguments, ' ') + 1) {
    return bad_argument("%s takes %s, but has %d arguments", operation->name, operation->arguments,
                        call.words.size());
  }
  if (!call.svg_path.empty() && !operation->name.starts_with("draw"))
    return bad_argument("--svg goes with the draw operations, not with %s", operation->name);
  TILEPIPE_RETURN_IF_ERROR(prepare_outputs(nullptr, {}, {{"--svg", call.svg_path, ".svg"}}));
  const Output output = operation->run(call);
  TILEPIPE_RETURN_IF_ERROR(in_context(operation->name, output.status()));
  absl::PrintF("%s\n", *output);
  return absl::OkStatus();
}

}  // namespace tilepipe::cli
