// What docs/how-to/layouts.md shows.
#include <doctest/doctest.h>

#include <tilepipe/layout/element_types.h>
#include <tilepipe/layout/tile_layouts.h>

namespace tilepipe {
namespace {

TEST_CASE("the manual's layouts are as it says") {
  constexpr Layout kPlain = Layout::row_major(4, 8);
  CHECK(kPlain(2, 3) == 2 * 8 + 3);
  constexpr Layout kPadded = Layout::tuple(Layout::leaf(4, 9), Layout::leaf(8, 1));
  CHECK(kPadded(2, 3) == 2 * 9 + 3);
  CHECK(kPadded.size() == 32);
  CHECK(kPadded.cosize() == 35);  // The room that it takes

  CHECK(transpose(kPlain)(3, 2) == kPlain(2, 3));
  constexpr Layout kSameRows = Layout::tuple(Layout::leaf(4, 0), Layout::leaf(8, 1));
  CHECK(kSameRows(2, 3) == 3);

  constexpr Layout kPanels = panel_major(4, 8, 4);
  CHECK(kPanels.mode(1) == Layout::tuple(Layout::leaf(4, 1), Layout::leaf(2, 16)));
  CHECK(kPanels(2, 5) == 16 + 2 * 4 + 1);

  constexpr Layout kTiled = zipped_divide(kPlain, Tiler::of_shape(2, 4));
  CHECK(kTiled.mode(0)(1, 3) + kTiled.mode(1)(1, 1) == kPlain(2 + 1, 4 + 3));

  constexpr Layout kOperand = k_major<bf16>(64, 128);
  CHECK(kOperand(1, 64) == 64 * 64 + 64);     // Row 1 of the second panel
  CHECK(kOperand.swizzle(128U) == 128 + 16);  // Row 1 starts with its second piece
}

}  // namespace
}  // namespace tilepipe
