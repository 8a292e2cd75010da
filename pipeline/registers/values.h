// What tile arithmetic works on, and how shapes broadcast.
//
// A value is a `RegisterTile` of 16 or 32 bits, `RowValues`, `ColValues` or a number. Together,
// each is repeated along the direction that it lacks, as in NumPy, and the result is in f32:
//
//   const auto decay = mapped(rows, cols, [](float i, float j) { return i - j; });  // A tile
#pragma once

#include <tilepipe/pipeline/registers/register_tile.h>
#include <tilepipe/runtime/isa/arithmetic.h>

namespace tilepipe {

inline constexpr float kMinusInfinity = bit_cast<float>(0xff800000U);

// One value for each of a warp's 16 rows. A thread holds two: its upper row's, and the one 8 below.
using RowValues = Vector<float, 2>;

// One value for each of a tile's columns. A thread holds those of its own elements.
template <int Cols> struct ColValues {
  static_assert(Cols >= 8 && Cols % 8 == 0, "ColValues have a multiple of 8 columns.");
  static constexpr int kCols = Cols;

  float values[Cols / 4];

  constexpr float& operator[](int i) { return values[i]; }
  constexpr float operator[](int i) const { return values[i]; }
};

namespace detail {

// A tile times a value, not yet rounded, so that a sum can fuse it. It holds copies and cannot
// change.
template <int Cols> struct Product {
  using Element = float;
  static constexpr int kCols = Cols;

  Vector<float, Cols / 2> left;
  Vector<float, Cols / 2> right;
  Site site;

  // NOLINTNEXTLINE(google-explicit-constructor)
  TILEPIPE_DEVICE operator RegisterTile<float, Cols>() const {
    RegisterTile<float, Cols> tile;
    TILEPIPE_UNROLL
    for (int i = 0; i < Cols / 2; ++i) tile[i] = isa::mul_rn(left[i], right[i]);
    return tile;
  }
};

template <class X> inline constexpr bool kIsProduct = false;
template <int Cols> inline constexpr bool kIsProduct<Product<Cols>> = true;
template <class X> inline constexpr bool kIsRegisterTile = false;
template <class T, int Cols> inline constexpr bool kIsRegisterTile<RegisterTile<T, Cols>> = true;

// The directions in which a value varies. A thread's i-th slot of it stands for a tile's element
// `element_of(i)`, and for those that repeat it.
template <bool Rows, int Cols> struct Extent {
  static constexpr bool kRows = Rows;
  static constexpr int kCols = Cols;
  static constexpr int kSlots = (Rows ? 2 : 1) * (Cols > 0 ? Cols / 4 : 1);

  static constexpr int element_of(int slot) {
    if (Rows) return Cols > 0 ? slot : AccumulatorMap::value_at(slot, 0);
    return AccumulatorMap::value_at(0, slot / 2, slot % 2);
  }
  static constexpr int slot_of(int element) {
    if (Rows) return Cols > 0 ? element : AccumulatorMap::half_of(element);
    return 2 * AccumulatorMap::group_of(element) + AccumulatorMap::side_of(element);
  }
};

template <class X> struct ExtentOf {};
template <> struct ExtentOf<float> : Extent<false, 0> {};
template <> struct ExtentOf<RowValues> : Extent<true, 0> {};
template <int Cols> struct ExtentOf<ColValues<Cols>> : Extent<false, Cols> {};
template <int Cols> struct ExtentOf<Product<Cols>> : Extent<true, Cols> {};
template <class T, int Cols> struct ExtentOf<RegisterTile<T, Cols>> : Extent<true, Cols> {};

}  // namespace detail

// A tile, `RowValues` or `ColValues`.
template <class X>
concept TileValues = detail::ExtentOf<X>::kSlots > 1;
// A tile, or a product of one.
template <class X>
concept WholeTile = detail::kIsRegisterTile<X> || detail::kIsProduct<X>;

namespace detail {

template <class... Xs> struct Joined {
  static constexpr int widest() {
    int cols = 0;
    ((cols = max_of(cols, ExtentOf<Xs>::kCols)), ...);
    return cols;
  }
  static constexpr int kCols = widest();
  static constexpr bool kRows = (ExtentOf<Xs>::kRows || ...);
  static_assert(((ExtentOf<Xs>::kCols == 0 || ExtentOf<Xs>::kCols == kCols) && ...),
                "These values differ in their columns: give them the same width.");
  using Type =
      Select<kCols == 0, RowValues, Select<kRows, RegisterTile<float, kCols>, ColValues<kCols>>>;
};
template <class... Xs> using ResultOf = typename Joined<Xs...>::Type;

// What `x` gives a tile's element.
template <class X>
TILEPIPE_DEVICE float element_in(const X& x, [[maybe_unused]] int element,
                                 [[maybe_unused]] Site site) {
  if constexpr (kIsProduct<X>) {
    return isa::mul_rn(x.left[element], x.right[element]);
  } else if constexpr (kIsRegisterTile<X>) {
    static_assert(sizeof(typename X::Element) > 1,
                  "An 8-bit tile is laid out for an MMA: convert<float>() it for arithmetic.");
    return x.get(element, site);
  } else if constexpr (TileValues<X>) {
    return x[ExtentOf<X>::slot_of(element)];
  } else {
    return x;
  }
}

// The values whose element i is `f(i)`.
template <class Result, class F> TILEPIPE_DEVICE Result generate(F f) {
  Result result;
  TILEPIPE_UNROLL
  for (int i = 0; i < ExtentOf<Result>::kSlots; ++i) result[i] = f(ExtentOf<Result>::element_of(i));
  return result;
}

TILEPIPE_DEVICE Coord own_coord(int element) {
  return AccumulatorMap::coord(isa::lane_index(), element);
}

}  // namespace detail

// `f` of each element of one, two or three tiles or vectors. `f` takes and returns f32; use `isa::`
// functions in it for the same bits on every device.
template <TileValues X, class F>
TILEPIPE_DEVICE auto mapped(const X& x, F f, Site site = Site::here()) {
  return detail::generate<detail::ResultOf<X>>(
      [&](int i) { return f(detail::element_in(x, i, site)); });
}
template <TileValues X, TileValues Y, class F>
TILEPIPE_DEVICE auto mapped(const X& x, const Y& y, F f, Site site = Site::here()) {
  return detail::generate<detail::ResultOf<X, Y>>(
      [&](int i) { return f(detail::element_in(x, i, site), detail::element_in(y, i, site)); });
}
template <TileValues X, TileValues Y, TileValues Z, class F>
TILEPIPE_DEVICE auto mapped(const X& x, const Y& y, const Z& z, F f, Site site = Site::here()) {
  return detail::generate<detail::ResultOf<X, Y, Z>>([&](int i) {
    return f(detail::element_in(x, i, site), detail::element_in(y, i, site),
             detail::element_in(z, i, site));
  });
}

// `x` repeated to fill an f32 tile, `RowValues` or `ColValues`: `broadcast<RowValues>(1.0F)`.
template <TileValues Result, TileValues X>
TILEPIPE_DEVICE Result broadcast(const X& x, Site site = Site::here()) {
  static_assert(detail::kSame<Result, detail::ResultOf<Result, X>>,
                "This does not broadcast: the result is f32, and varies wherever the value does.");
  return detail::generate<Result>([&](int i) { return detail::element_in(x, i, site); });
}

template <TileValues Result>
TILEPIPE_DEVICE Result broadcast(float x, Site /*site*/ = Site::here()) {
  return detail::generate<Result>([&](int /*element*/) { return x; });
}

// `convert` for a product.
template <class To, int Cols>
TILEPIPE_DEVICE RegisterTile<To, Cols> convert(const detail::Product<Cols>& from,
                                               Site site = Site::here()) {
  return convert<To>(RegisterTile<float, Cols>(from), site);
}

// 0 to 15 down the warp's rows, and 0 to Cols - 1 along the columns.
TILEPIPE_DEVICE RowValues row_indices() {
  return detail::generate<RowValues>(
      [](int i) { return static_cast<float>(detail::own_coord(i).row); });
}
template <int Cols> TILEPIPE_DEVICE ColValues<Cols> col_indices() {
  return detail::generate<ColValues<Cols>>(
      [](int i) { return static_cast<float>(detail::own_coord(i).col); });
}

}  // namespace tilepipe
