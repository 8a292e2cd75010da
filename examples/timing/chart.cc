// A line for each series, with a dot for each shape's ratio on a logarithmic axis.
#include <algorithm>
#include <array>
#include <cmath>
#include <locale>
#include <set>

#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <tilepipe/runtime/device/status.h>

#include "report.h"

namespace tilepipe::timing {
namespace {

constexpr double kWidth = 900;
constexpr double kMargin = 20;
constexpr double kPeerColumn = 280;
constexpr double kLeft = 440;
constexpr double kRight = 815;
constexpr double kTop = 116;
constexpr double kLineHeight = 22;

// It paints its own background, so it also reads on a page whose theme is not the system's. A dot's
// fill repeats what its colour says.
constexpr const char* kStyle = R"(<style>
text{font:13px system-ui,sans-serif;fill:#1f2328}.title{font-size:16px;font-weight:600}
.faint{fill:#59636e}.page{fill:#fff}.band{fill:#f3f5f7}.grid{stroke:#d1d9e0}
.ink{stroke:#1f2328}.yes{fill:#0969da}.no{fill:none;stroke:#c2490a;stroke-width:2}.none{fill:#8c959f}
@media(prefers-color-scheme:dark){text{fill:#f0f6fc}.faint{fill:#9198a1}.page{fill:#0d1117}
.band{fill:#161c24}.grid{stroke:#3d444d}.ink{stroke:#f0f6fc}.yes{fill:#58a6ff}.no{stroke:#f0883e}
.none{fill:#768390}}
</style>
)";

std::string escaped(std::string text) {
  // One byte that is not UTF-8 would make the whole file unreadable.
  const std::u8string bytes(text.begin(), text.end());
  std::mbstate_t state{};
  const int valid =
      std::use_facet<std::codecvt<char32_t, char8_t, std::mbstate_t>>(std::locale::classic())
          .length(state, bytes.data(), bytes.data() + bytes.size(), bytes.size());
  if (valid != std::ssize(bytes)) text = absl::CHexEscape(text);
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' '; }, ' ');
  return absl::StrReplaceAll(text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}});
}

std::string label(double x, double y, const std::string& text, const char* style = "",
                  const char* anchor = "start") {
  return absl::StrFormat("<text x='%.1f' y='%.1f' class='%s' text-anchor='%s'>%s</text>\n", x,
                         y + 4.5, style, anchor, escaped(text));
}

std::string upright(double x, double top, double bottom, const char* style, int width) {
  return absl::StrFormat("<path d='M%.1f %.1fV%.1f' class='%s' stroke-width='%d'/>\n", x, top,
                         bottom, style, width);
}

std::string dot(double x, double y, const char* style, const std::string& tip) {
  return absl::StrFormat(
      "<circle cx='%.1f' cy='%.1f' r='4' class='%s'><title>%s</title></circle>\n", x, y, style,
      escaped(tip));
}

std::string legend(double y) {
  std::string svg;
  double x = kMargin + 4;
  for (const auto& [style, text] : std::to_array<std::pair<const char*, const char*>>(
           {{"yes", "Target met"}, {"no", "Target missed"}, {"none", "No target"}})) {
    svg += dot(x, y, style, text);
    svg += label(x + 10, y, text);
    x += 130;
  }
  return svg + upright(x, y - 8, y + 8, "ink", 2) + label(x + 10, y, "Geometric mean");
}

class Axis {
 public:
  explicit Axis(std::span<const Series> all) {
    for (const Series& series : all) {
      for (const Row& row : series.rows) {
        low_ = std::min(low_, *row.ratio() / 1.05);
        high_ = std::max(high_, *row.ratio() * 1.05);
      }
    }
    // A far outlier would squeeze the rest together, so it is drawn at the edge.
    low_ = std::max(low_, 0.25);
    high_ = std::min(high_, 4.0);
  }

  double x(double ratio) const {
    const double share = std::log(std::clamp(ratio, low_, high_) / low_) / std::log(high_ / low_);
    return kLeft + share * (kRight - kLeft);
  }

  std::string draw(double bottom) const {
    std::string svg;
    for (const double tick : {0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 4.0}) {
      if (tick < low_ || tick > high_) continue;
      svg += upright(x(tick), kTop, bottom, tick == 1 ? "ink" : "grid", 1);
      const char* beyond = tick == 0.25 ? "≤" : tick == 4 ? "≥" : "";
      for (const double y : {kTop - 12, bottom + 12})
        svg += label(x(tick), y, absl::StrFormat("%s%gx", beyond, tick), "faint", "middle");
    }
    return svg;
  }

 private:
  double low_ = 0.7;
  double high_ = 1.6;
};

}  // namespace

absl::StatusOr<std::string> chart(std::span<const Row> rows) {
  const std::vector<Series> all = series_of(rows);
  if (all.empty()) return bad_argument("no row has a GPU's time beside a peer's, so none is drawn");
  const Axis axis(all);
  std::set<std::string> devices;
  std::string bands;
  std::string marks;
  bool footnote = false;
  double top = kTop;
  for (size_t i = 0; i < all.size(); ++i, top += kLineHeight) {
    const double y = top + kLineHeight / 2;
    if (i % 2 == 0) {
      absl::StrAppendFormat(&bands, "<rect x='%g' y='%g' width='%g' height='%g' class='band'/>\n",
                            kMargin / 2, top, kWidth - kMargin, kLineHeight);
    }
    bool apart = false;
    for (const Row& row : all[i].rows) {
      devices.insert(row.device);
      apart |= row.informs();
      const char* style = !row.min_ratio ? "none" : *row.ratio() >= *row.min_ratio ? "yes" : "no";
      marks += dot(axis.x(*row.ratio()), y, style,
                   absl::StrFormat("%s %s: %.3fx", row.op, row.shape, *row.ratio()));
    }
    footnote |= apart;
    const double mean = all[i].geometric_mean();
    marks += label(kMargin, y, all[i].name);
    marks += label(kPeerColumn, y, all[i].peer + (apart ? " *" : ""), "faint");
    marks += upright(axis.x(mean), y - 8, y + 8, "ink", 2);
    marks += label(kWidth - kMargin, y, absl::StrFormat("%.2fx", mean), "", "end");
  }
  const std::string headings =
      label(kMargin, 26, "tilepipe on " + absl::StrJoin(devices, ", "), "title") +
      label(kMargin, 48,
            "The peer's time over ours, a dot for each shape. Above 1x, ours is faster.", "faint") +
      legend(74) + label(kMargin, kTop - 12, "Suite", "faint") +
      label(kPeerColumn, kTop - 12, "Peer", "faint") +
      label(kWidth - kMargin, kTop - 12, "Mean", "faint", "end") +
      (footnote ? label(kMargin, top + 12, "* Timed in another process", "faint") : "");
  return absl::StrFormat(
      "<svg xmlns='http://www.w3.org/2000/svg' width='%g' height='%g' viewBox='0 0 %g %g'>\n%s"
      "<rect width='100%%' height='100%%' rx='6' class='page'/>\n%s%s%s%s</svg>\n",
      kWidth, top + 34, kWidth, top + 34, kStyle, bands, axis.draw(top), headings, marks);
}

}  // namespace tilepipe::timing
