// Layouts as text, in CuTe's notation. Host code only.
//
//   Parsed<Layout> a = parse_layout("(2,(3,4)):(1,(2,6))");
//   if (a.ok()) std::puts(to_string(coalesce(a.value)).c_str());  // 24:1
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <tilepipe/layout/algebra.h>
#include <tilepipe/layout/layout.h>

namespace tilepipe {

// A value, or a sentence that says why there is none.
template <class T> struct Parsed {
  T value{};
  std::string error;

  bool ok() const { return error.empty(); }
};

// `shape:stride`. Spaces are skipped, and brackets nest at most 16 deep.
Parsed<Layout> parse_layout(std::string_view text);
// `[layout;layout]`
Parsed<Tiler> parse_tiler(std::string_view text);
// `7` or `(1,2,3)`
Parsed<std::vector<int>> parse_integers(std::string_view text);
// The offset of a coordinate such as `(1,(0,2))`. An integer may stand for any nested part.
Parsed<int> offset_of(const Layout& layout, std::string_view coordinate);

// `shape:stride`, or `none` for a layout that is not valid. The swizzle is not shown.
std::string to_string(const Layout& layout);

}  // namespace tilepipe
