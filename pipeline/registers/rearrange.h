// Transposes and slices within a warp's registers. To transpose more than 16 x 16, store to a
// `transposed()` view of a shared tile.
//
//   const RowValues mine = transpose(columns<16>(along_64, role.warp));
#pragma once

#include <tilepipe/pipeline/registers/values.h>
#include <tilepipe/runtime/isa/matrix.h>

namespace tilepipe {

// The transpose of a tile of 16 x 16. The whole warp calls it.
template <class T, int Cols>
TILEPIPE_DEVICE RegisterTile<T, 16> transpose(const RegisterTile<T, Cols>& x,
                                              Site site = Site::here()) {
  static_assert(
      Cols == 16,
      "Registers transpose 16 x 16: take columns<16>(), or store to a transposed() view.");
  RegisterTile<T, 16> result;
  TILEPIPE_UNROLL
  for (int from = 0; from < 4; ++from) {
    const int to = from / 2 + from % 2 * 2;  // The 8 x 8 blocks off the diagonal change places.
    if constexpr (sizeof(T) == 2) {
      result.registers[to] = isa::movmatrix(x.registers[{from, site}], site);
    } else {
      // movmatrix moves 16 bits, so the low and the high halves go separately.
      using Word = detail::Select<detail::kSame<T, float>, float, u32>;
      const auto [left, right] = bit_cast<Vector<u32, 2>>(x.template pair<T>(from, site)).values;
      const u32 low = isa::movmatrix(isa::prmt(left, right, 0x5410), site);
      const u32 high = isa::movmatrix(isa::prmt(left, right, 0x7632), site);
      result.registers[2 * to] = bit_cast<Word>(isa::prmt(low, high, 0x5410));
      result.registers[2 * to + 1] = bit_cast<Word>(isa::prmt(low, high, 0x7632));
    }
  }
  return result;
}

// The values of 16 rows as those of 16 columns, and back. The whole warp calls it.
TILEPIPE_DEVICE ColValues<16> transpose(RowValues rows, Site site = Site::here()) {
  return detail::generate<ColValues<16>>([&](int i) {
    const int lane = (detail::own_coord(i).col & 7) * AccumulatorMap::kLanesPerRow;
    return isa::shfl(rows[AccumulatorMap::group_of(i)], lane, site);
  });
}
TILEPIPE_DEVICE RowValues transpose(const ColValues<16>& cols, Site site = Site::here()) {
  return detail::generate<RowValues>([&](int i) {
    const int row = detail::own_coord(0).row;
    const int first = 2 * AccumulatorMap::half_of(i);
    // Read before the choice, or NVVM chooses an address and puts `cols` in local memory.
    const float even = cols[first];
    const float odd = cols[first + 1];
    // The lane on the diagonal has this row's value, and shares the row with this one.
    const float own = (row & 1) == 0 ? even : odd;
    return isa::shfl(own, row * AccumulatorMap::kLanesPerRow + row / 2, site);
  });
}

namespace detail {

template <int Width, int Cols> TILEPIPE_DEVICE void check_columns(int index, Site site) {
  static_assert(Cols % Width == 0, "The width must divide the columns.");
  isa::require_inside(index >= 0 && index < Cols / Width, "the columns are outside their tile",
                      site);
}

}  // namespace detail

// The columns from `index * Width` on. An index that is known only at run time costs a select for
// each register.
template <int Width, class T, int Cols>
TILEPIPE_DEVICE RegisterTile<T, Width> columns(const RegisterTile<T, Cols>& x, int index,
                                               Site site = Site::here()) {
  detail::check_columns<Width, Cols>(index, site);
  RegisterTile<T, Width> part;
  constexpr int kCount = decltype(part.registers)::kCount;
  TILEPIPE_UNROLL
  for (int r = 0; r < kCount * (Cols / Width); ++r) {
    const auto each = x.registers[{r, site}];
    part.registers[r % kCount] =
        r < kCount || r / kCount == index ? each : part.registers[r % kCount];
  }
  return part;
}
template <int Width, int Cols>
TILEPIPE_DEVICE ColValues<Width> columns(const ColValues<Cols>& x, int index,
                                         Site site = Site::here()) {
  detail::check_columns<Width, Cols>(index, site);
  ColValues<Width> part;
  constexpr int kCount = Width / 4;
  TILEPIPE_UNROLL
  for (int i = 0; i < Cols / 4; ++i)
    part[i % kCount] = i < kCount || i / kCount == index ? x[i] : part[i % kCount];
  return part;
}

// Replaces those columns of a tile.
template <class T, int Cols, int Width>
TILEPIPE_DEVICE void set_columns(RegisterTile<T, Cols>& x, int index,
                                 const RegisterTile<T, Width>& part, Site site = Site::here()) {
  detail::check_columns<Width, Cols>(index, site);
  constexpr int kCount = decltype(part.registers)::kCount;
  TILEPIPE_UNROLL
  for (int r = 0; r < kCount * (Cols / Width); ++r) {
    const auto each = part.registers[{r % kCount, site}];
    x.registers[{r, site}] = r / kCount == index ? each : x.registers[{r, site}];
  }
}

// Column `col` of a tile, and row `row` of the warp's 16. The whole warp calls each.
template <WholeTile X>
TILEPIPE_DEVICE RowValues tile_col(const X& x, int col, Site site = Site::here()) {
  const auto group = columns<8>(convert<float>(x, site), col >> 3, site);
  return detail::generate<RowValues>([&](int i) {
    return isa::shfl((col & 1) == 0 ? group[i] : group[i + 1],
                     (isa::lane_index() & ~3) + (col >> 1 & 3), site);
  });
}
template <WholeTile X>
TILEPIPE_DEVICE ColValues<X::kCols> tile_row(const X& x, int row, Site site = Site::here()) {
  isa::require_inside(row >= 0 && row < kWarpRows, "the row is outside the warp's 16", site);
  return detail::generate<ColValues<X::kCols>>([&](int i) {
    const float upper = detail::element_in(x, i, site);
    const float lower = detail::element_in(x, i + AccumulatorMap::value_at(1, 0), site);
    return isa::shfl(row < 8 ? upper : lower, (row & 7) * 4 + (isa::lane_index() & 3), site);
  });
}

// One of `ColValues` or `RowValues` as a number in every lane. The whole warp calls it.
template <int Cols>
TILEPIPE_DEVICE float value_at(const ColValues<Cols>& cols, int col, Site site = Site::here()) {
  const ColValues<8> group = columns<8>(cols, col >> 3, site);
  return isa::shfl((col & 1) == 0 ? group[0] : group[1], col >> 1 & 3, site);
}
TILEPIPE_DEVICE float value_at(RowValues rows, int row, Site site = Site::here()) {
  return tile_row(broadcast<RegisterTile<float, 8>>(rows), row, site)[0];
}

}  // namespace tilepipe
