#include "drawing.h"

#include <algorithm>
#include <array>

#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include <tilepipe/layout/notation.h>
#include <tilepipe/runtime/device/status.h>

namespace tilepipe::cli {
namespace {

constexpr i64 kMaxCells = 1 << 16;

absl::StatusOr<Drawing> blank(std::string title, int rows, int cols) {
  const i64 cells = i64{rows} * cols;
  if (cells < 1 || cells > kMaxCells)
    return bad_argument("the drawing has %d x %d cells; it must have 1 to %d", rows, cols,
                        kMaxCells);
  return Drawing{std::move(title), rows, cols, std::vector<Drawing::Cell>(cells, {".", -1})};
}

int label_width(const Drawing& drawing) {
  size_t width = std::to_string(drawing.cols - 1).size();
  for (const Drawing::Cell& cell : drawing.cells) width = std::max(width, cell.label.size());
  return static_cast<int>(width);
}

}  // namespace

absl::StatusOr<Drawing> Drawing::of_offsets(const Layout& layout) {
  const Swizzle swizzle = layout.swizzle;
  const int rows = layout.rank() == 1 ? 1 : layout.mode(0).size();
  std::string title = to_string(layout);
  if (swizzle.bits > 0)
    absl::StrAppendFormat(&title, " under swizzle %d %d %d", swizzle.bits, swizzle.base,
                          swizzle.shift);
  TILEPIPE_ASSIGN_OR_RETURN(Drawing drawing, blank(title, rows, layout.size() / rows));
  for (int index = 0; index < layout.size(); ++index) {
    const int offset = swizzle(layout(index));
    // A swizzle moves runs of 2^base offsets, so each run has one colour.
    drawing.cells[index % rows * drawing.cols + index / rows] = {std::to_string(offset),
                                                                 (offset >> swizzle.base) % 8};
  }
  return drawing;
}

absl::StatusOr<Drawing> Drawing::of_threads(const Layout& owners, int rows, int cols) {
  TILEPIPE_ASSIGN_OR_RETURN(Drawing drawing, blank("threads " + to_string(owners), rows, cols));
  if (owners.rank() != 2 || owners.cosize() > rows * cols || owners.size() > kMaxCells) {
    return bad_argument(
        "the mapping is %s; it must have two modes (thread, value), at most %d pairs, and offsets "
        "below %d x %d",
        to_string(owners), kMaxCells, rows, cols);
  }
  const int threads = owners.mode(0).size();
  // Downward, so that an element with several owners shows the first.
  for (int index = owners.size() - 1; index >= 0; --index) {
    const int at = owners(index);
    drawing.cells[at % rows * cols + at / rows] = {
        absl::StrFormat("T%dV%d", index % threads, index / threads), index % threads % 8};
  }
  return drawing;
}

std::string Drawing::text() const {
  const int width = label_width(*this);
  const auto margin = static_cast<int>(std::to_string(rows - 1).size());
  std::string out = absl::StrFormat("%s\n%*s  ", title, margin, "");
  for (int col = 0; col < cols; ++col) absl::StrAppendFormat(&out, " %*d", width, col);
  absl::StrAppendFormat(&out, "\n%*s +%s\n", margin, "", std::string(cols * (width + 1), '-'));
  for (int row = 0; row < rows; ++row) {
    absl::StrAppendFormat(&out, "%*d |", margin, row);
    for (int col = 0; col < cols; ++col)
      absl::StrAppendFormat(&out, " %*s", width, cells[row * cols + col].label);
    out += '\n';
  }
  return out;
}

std::string Drawing::svg() const {
  constexpr int kLeft = 44;
  constexpr int kTop = 52;
  constexpr int kHeight = 24;
  constexpr int kCharacter = 8;
  constexpr std::array kColours{"#a6cee3", "#b2df8a", "#fb9a99", "#fdbf6f",
                                "#cab2d6", "#ffff99", "#8dd3c7", "#d9d9d9"};
  const int width = kCharacter * label_width(*this) + 12;
  std::string out = absl::StrFormat(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
      "font-family=\"monospace\" font-size=\"12\" "
      "text-anchor=\"middle\">\n<rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>\n"
      "<text x=\"8\" y=\"20\" text-anchor=\"start\">%s</text>\n",
      std::max(kLeft + cols * width, kCharacter * static_cast<int>(title.size())) + 12,
      kTop + rows * kHeight + 12, absl::StrReplaceAll(title, {{"&", "&amp;"}, {"<", "&lt;"}}));
  const auto write = [&](int row, int col, const std::string& label, const char* colour) {
    absl::StrAppendFormat(&out, "<text x=\"%d\" y=\"%d\" fill=\"%s\">%s</text>\n",
                          col < 0 ? kLeft / 2 : kLeft + col * width + width / 2,
                          kTop + row * kHeight + 16, colour, label);
  };
  for (int col = 0; col < cols; ++col) write(-1, col, std::to_string(col), "gray");
  for (int row = 0; row < rows; ++row) {
    write(row, -1, std::to_string(row), "gray");
    for (int col = 0; col < cols; ++col) {
      const Cell& cell = cells[row * cols + col];
      absl::StrAppendFormat(
          &out, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" fill=\"%s\" stroke=\"gray\"/>",
          kLeft + col * width, kTop + row * kHeight, width, kHeight,
          cell.colour < 0 ? "white" : kColours.at(cell.colour));
      write(row, col, cell.label, "black");
    }
  }
  return out + "</svg>\n";
}

}  // namespace tilepipe::cli
