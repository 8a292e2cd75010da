// Tile layouts, swizzles, views and the text notation.
#include <set>
#include <stdexcept>

#include <tilepipe/layout/element_types.h>
#include <tilepipe/layout/notation.h>
#include <tilepipe/layout/tensor_view.h>
#include <tilepipe/layout/tile_layouts.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

// A pointer to one-byte elements that is nothing but its address.
struct Address {
  using Element = u8;
  using ReadOnly = Address;
  int value = 0;

  Address operator+(int offset) const { return {value + offset}; }
  template <Swizzle S> Address swizzled() const { return {S(value)}; }
  static void require(bool condition, const char* sentence, Site /*site*/) {
    if (!condition) throw std::out_of_range(sentence);
  }
};

TEST_CASE("row-major and column-major layouts count the first mode fastest") {
  constexpr Layout kRows = Layout::row_major(2, 3);
  CHECK_EQ(to_string(kRows), "(2,3):(3,1)");
  CHECK_EQ(to_string(Layout::col_major(2, 3)), "(2,3):(1,2)");
  CHECK_EQ(to_string(Layout::row_major(2, 3, 4)), "(2,3,4):(12,4,1)");
  int index = 0;
  for (const int offset : {0, 3, 1, 4, 2, 5}) CHECK_EQ(kRows(index++), offset);
  CHECK(equivalent(transpose(kRows), Layout::col_major(3, 2)));
  CHECK_FALSE(equivalent(kRows, Layout::col_major(2, 3)));
}

TEST_CASE("a K-major tile is panels of one swizzle span") {
  constexpr Layout kTile = k_major<bf16>(128, 128);
  CHECK_EQ(to_string(kTile), "((8,16),(64,2)):((64,512),(1,8192))");
  CHECK_EQ(kTile(9, 70), 8774);
  CHECK_EQ(kTile.swizzle, Swizzle{3, 4, 3});
  CHECK_EQ(to_string(k_major<bf16>(16, 16, 16)), "((8,2),(8,2)):((8,64),(1,128))");
  for (int index = 0; index < kTile.size(); index += 37) {
    CHECK_EQ(offset_in<kTile>(index), kTile(index));
    CHECK_EQ(offset_in<kTile>(index % 128, index / 128), kTile(index));
  }
  CHECK_FALSE(k_major<bf16>(12, 64).valid());
  CHECK_FALSE(k_major<bf16>(8, 32).valid());
  CHECK_FALSE(k_major<bf16>(8, 96, 48).valid());
  CHECK_EQ(panel_major(4, 512, 256)(3, 257), 4 * 256 + 3 * 256 + 1);
  CHECK_FALSE(panel_major(4, 500, 256).valid());
}

TEST_CASE("scale factors come in atoms of 128 rows by 4 scales") {
  CHECK_EQ(scale_factor_layout(128, 4)(33, 2), 22);
  const Layout scales = scale_factor_layout(256, 12);
  for (int r = 0; r < 256; r += 3) {
    for (int c = 0; c < 12; ++c) {
      CHECK_EQ(scales(r, c), (r / 128 * 3 + c / 4) * 512 + r % 32 * 16 + r % 128 / 32 * 4 + c % 4);
    }
  }
  CHECK_FALSE(scale_factor_layout(64, 4).valid());
  CHECK_FALSE(scale_factor_layout(128, 6).valid());
}

TEST_CASE("a hardware swizzle moves 16-byte pieces within their span, by the 128-byte row") {
  for (const int span : {16, 32, 64, 128}) {
    const Swizzle swizzle = Swizzle::of_bytes(span);
    CHECK_EQ(swizzle.span_bytes(), span);
    CHECK_EQ(swizzle.period(), span == 16 ? 1 : 8 * span);
    for (int address = 0; address < 4096; address += 7) {
      CHECK_EQ(swizzle(address), address ^ (address / 128 % (span / 16) * 16));
      CHECK_EQ(swizzle(swizzle(address)), address);
    }
  }
  CHECK_EQ(Swizzle{2, 0, -3}(0b00011), 0b11011);
}

TEST_CASE("tiles, threads and vectors of a view address the view's own elements") {
  constexpr Layout kTile = k_major<u8>(16, 128, 64);
  constexpr Layout kThreads = Layout::row_major(4, 8);
  const TensorView<Address, kTile> view{{1024}};
  std::set<int> seen;
  for (int row = 0; row < 16; ++row) {
    for (int col = 0; col < 128; ++col) {
      const int address = view(row, col).value;
      seen.insert(address);
      CHECK_EQ(address, kTile.swizzle(1024 + kTile(row, col)));
      CHECK_EQ(view(row + 16 * col).value, address);
      CHECK_EQ(view.transposed()(col, row).value, address);
      CHECK_EQ(view.tile<4, 32>(row / 4, col / 32)(row % 4, col % 32).value, address);
      const int thread = kThreads(row % 4, col % 8);
      CHECK_EQ(view.distribute<kThreads>(thread)(row / 4, col / 8).value, address);
      CHECK_EQ(view.vectors<16>()(row, col / 16).value + col % 16, address);
      const auto mine = view.vectors<4>().distribute<kThreads>(kThreads(row % 4, col / 4 % 8));
      CHECK_EQ(mine(row / 4, col / 32).value + col % 4, address);
    }
  }
  CHECK_EQ(seen.size(), 2048);
  CHECK_EQ(*seen.rbegin() - *seen.begin(), 2047);

  CHECK_THROWS_WITH(view(2048), "the index is outside its view");
  CHECK_THROWS_WITH(view(0, -1), "the row or the column is outside its view");
  CHECK_THROWS_WITH((view.tile<4, 32>(4, 0)), "the tile is outside its view");
  CHECK_THROWS_WITH(view.distribute<kThreads>(32), "the thread is outside the thread layout");
}

template <class T> absl::Status status_of(const Parsed<T>& result) {
  return result.ok() ? absl::OkStatus() : absl::InvalidArgumentError(result.error);
}

TEST_CASE("text that is no layout is refused with a sentence") {
  const std::string deep = std::string(17, '(') + "1" + std::string(17, ')');
  const std::string wide = "(1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1)";
  const std::pair<std::string, const char*> cases[] = {
      {"", "shape:stride"},
      {"(2,3)", "shape:stride"},
      {"(2,3:(3,1)", "',' or ')' at character 5"},
      {"(2,):(1,2)", "an integer"},
      {"():()", "an integer"},
      {"4:-1", "an integer"},
      {"4:99999999999", "an integer"},
      {"4:1:2", "the end"},
      {"(2,3):1", "nested alike"},
      {"(2,(3,4)):((1,2),6)", "nested alike"},
      {"(2,0):(1,2)", "at least 1"},
      {"(65536,65536):(0,0)", "2147483647 offsets"},
      {"3:2147483647", "2147483647 offsets"},
      {deep + ":" + deep, "16 levels"},
      {wide + ":" + wide, "16 leaves"},
  };
  for (const auto& [text, sentence] : cases) CHECK_REFUSED(status_of(parse_layout(text)), sentence);
  CHECK_REFUSED(status_of(parse_tiler("4:1")), "a tiler is");
  CHECK_REFUSED(status_of(parse_tiler("[]")), "shape:stride");
  CHECK_REFUSED(status_of(parse_tiler("[4:1;]")), "shape:stride");
  CHECK_REFUSED(status_of(parse_integers("(1,(2))")), "no inner brackets");
}

TEST_CASE("an integer may stand for any nested part of a coordinate") {
  const Layout layout = parse_layout(" ( 2, (3, 4) ) : (100, (1, 10))").value;
  for (const char* coordinate : {"(1,(2,3))", "(1,11)", "23"}) {
    CHECK_EQ(offset_of(layout, coordinate).value, 132);
  }
  CHECK_REFUSED(status_of(offset_of(layout, "24")), "whose size is 24");
  CHECK_REFUSED(status_of(offset_of(layout, "(0,(3,0))")), "index 3 is outside 3:1");
  CHECK_REFUSED(status_of(offset_of(layout, "(0,0,0)")), "has 3 parts");
}

}  // namespace
}  // namespace tilepipe::testing
