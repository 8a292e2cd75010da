// Arithmetic and masks on the values of values.h, element by element.
//
//   const auto weights = exp2(tril(scores, first_row, kMinusInfinity) * scale - largest);
//   out *= factor;
//
// Each operation rounds to f32, with the same bits on every device, except that a tile's product is
// fused into a sum or difference that takes it: `a * b + c` rounds once. To keep a product and
// change it later, name its type: `RegisterTile<float, 64> c = a * b`.
#pragma once

#include <tilepipe/pipeline/registers/values.h>
#include <tilepipe/runtime/isa/approximate.h>

namespace tilepipe {

// What reductions and `mapped` can combine with. NaN takes no part in the first two.
struct Maximum {
  TILEPIPE_DEVICE float operator()(float a, float b) const { return isa::max(a, b); }
};
struct Minimum {
  TILEPIPE_DEVICE float operator()(float a, float b) const { return isa::min(a, b); }
};
struct Plus {
  TILEPIPE_DEVICE float operator()(float a, float b) const { return isa::add_rn(a, b); }
};
struct Times {
  TILEPIPE_DEVICE float operator()(float a, float b) const { return isa::mul_rn(a, b); }
};

// log2(e), to turn `exp` into `exp2` where a factor is there anyway.
inline constexpr float kLog2E = 1.4426950408889634F;

namespace detail {

// A tile's partner in an operator. Being converted to this gives it the caller's line.
template <int Cols, bool TakesTiles> struct Partner {
  RegisterTile<float, Cols> tile;
  Site site;

  template <TileValues X>
    requires(!kIsProduct<X> && (TakesTiles || !kIsRegisterTile<X>))
  // NOLINTNEXTLINE(google-explicit-constructor)
  TILEPIPE_DEVICE Partner(const X& x, Site at = Site::here())
      : tile(broadcast<RegisterTile<float, Cols>>(x, at)), site(at) {}
  TILEPIPE_DEVICE Partner(float x, Site at = Site::here())  // NOLINT(google-explicit-constructor)
      : tile(broadcast<RegisterTile<float, Cols>>(x)), site(at) {}
};
template <int Cols> using RightOf = typename Identity<Partner<Cols, true>>::Type;
template <int Cols> using LeftOf = typename Identity<Partner<Cols, false>>::Type;

// Operands that need no partner: a product knows its line, and no MMA can own a vector.
template <class A, class B>
concept KnownLine = TileValues<A> && TileValues<B> &&
                    (kIsProduct<A> || kIsProduct<B> || !(WholeTile<A> || WholeTile<B>));
template <class A, class B>
constexpr Site line_of([[maybe_unused]] const A& a, [[maybe_unused]] const B& b) {
  if constexpr (kIsProduct<A>) return a.site;
  if constexpr (kIsProduct<B>) return b.site;
  return Site::here();
}

template <char Op, class A, class B>
TILEPIPE_DEVICE auto operate(const A& a, const B& b, Site site) {
  using Result = ResultOf<A, B>;
  if constexpr (Op == '*' && kIsRegisterTile<Result>) {
    Product<Result::kCols> product;
    product.site = site;
    TILEPIPE_UNROLL
    for (int i = 0; i < Result::kElements; ++i) {
      product.left[i] = element_in(a, i, site);
      product.right[i] = element_in(b, i, site);
    }
    return product;
  } else {
    return generate<Result>([&](int i) {
      const auto with_sign = [](float x) { return Op == '-' ? -x : x; };
      if constexpr (Op == '*') {
        return isa::mul_rn(element_in(a, i, site), element_in(b, i, site));
      } else if constexpr (Op == '/') {
        return isa::div_rn(element_in(a, i, site), element_in(b, i, site));
      } else if constexpr (kIsProduct<A>) {
        return isa::fma_rn(a.left[i], a.right[i], with_sign(element_in(b, i, site)));
      } else if constexpr (kIsProduct<B>) {
        return isa::fma_rn(with_sign(b.left[i]), b.right[i], element_in(a, i, site));
      } else {
        return isa::add_rn(element_in(a, i, site), with_sign(element_in(b, i, site)));
      }
    });
  }
}

template <class A, class Result>
TILEPIPE_DEVICE A& update(A& a, const Result& result, [[maybe_unused]] Site site) {
  static_assert(
      kSame<A, ResultOf<A, Result>>,
      "The result does not fit the left side: that is f32, and varies wherever the right does.");
  if constexpr (kIsRegisterTile<Result>) return a = Sited<A>(result, site);
  return a = result;
}

}  // namespace detail

#define TILEPIPE_TILE_OPERATOR(OP, ASSIGN)                                        \
  template <class T, int Cols>                                                    \
  TILEPIPE_DEVICE auto operator OP(const RegisterTile<T, Cols>& a,                \
                                   const detail::RightOf<Cols>& b) {              \
    return detail::operate<#OP[0]>(a, b.tile, b.site);                            \
  }                                                                               \
  template <class T, int Cols>                                                    \
  TILEPIPE_DEVICE auto operator OP(const detail::LeftOf<Cols>& a,                 \
                                   const RegisterTile<T, Cols>& b) {              \
    return detail::operate<#OP[0]>(a.tile, b, a.site);                            \
  }                                                                               \
  template <class A, class B>                                                     \
    requires detail::KnownLine<A, B>                                              \
  TILEPIPE_DEVICE auto operator OP(const A& a, const B& b) {                      \
    return detail::operate<#OP[0]>(a, b, detail::line_of(a, b));                  \
  }                                                                               \
  template <class A>                                                              \
    requires detail::KnownLine<A, A>                                              \
  TILEPIPE_DEVICE auto operator OP(const A& a, float b) {                         \
    return detail::operate<#OP[0]>(a, b, detail::line_of(a, b));                  \
  }                                                                               \
  template <class B>                                                              \
    requires detail::KnownLine<B, B>                                              \
  TILEPIPE_DEVICE auto operator OP(float a, const B& b) {                         \
    return detail::operate<#OP[0]>(a, b, detail::line_of(a, b));                  \
  }                                                                               \
  template <class T, int Cols>                                                    \
  TILEPIPE_DEVICE auto& operator ASSIGN(RegisterTile<T, Cols>& a,                 \
                                        const detail::RightOf<Cols>& b) {         \
    return detail::update(a, detail::operate<#OP[0]>(a, b.tile, b.site), b.site); \
  }                                                                               \
  template <class A, class B>                                                     \
    requires detail::KnownLine<A, B>                                              \
  TILEPIPE_DEVICE A& operator ASSIGN(A & a, const B & b) {                        \
    return detail::update(a, a OP b, detail::line_of(a, b));                      \
  }                                                                               \
  template <class A>                                                              \
    requires detail::KnownLine<A, A>                                              \
  TILEPIPE_DEVICE A& operator ASSIGN(A & a, float b) {                            \
    return detail::update(a, a OP b, Site::here());                               \
  }

// For any two values, of which one may be a number. Division is slow: for a tile, multiply by a
// `reciprocal`.
TILEPIPE_TILE_OPERATOR(+, +=)
TILEPIPE_TILE_OPERATOR(-, -=)
TILEPIPE_TILE_OPERATOR(*, *=)
TILEPIPE_TILE_OPERATOR(/, /=)
#undef TILEPIPE_TILE_OPERATOR

// Minus `x`.
template <TileValues X> TILEPIPE_DEVICE auto operator-(const X& x) {
  return mapped(x, [](float each) { return -each; });
}

// The greater and the lesser of two values, and a magnitude. NaN loses to a number.
template <TileValues A, TileValues B>
TILEPIPE_DEVICE auto max(const A& a, const B& b, Site site = Site::here()) {
  return mapped(a, b, Maximum{}, site);
}
template <TileValues A> TILEPIPE_DEVICE auto max(const A& a, float b, Site site = Site::here()) {
  return mapped(a, [&](float each) { return isa::max(each, b); }, site);
}
template <TileValues A, TileValues B>
TILEPIPE_DEVICE auto min(const A& a, const B& b, Site site = Site::here()) {
  return mapped(a, b, Minimum{}, site);
}
template <TileValues A> TILEPIPE_DEVICE auto min(const A& a, float b, Site site = Site::here()) {
  return mapped(a, [&](float each) { return isa::min(each, b); }, site);
}
template <TileValues X> TILEPIPE_DEVICE auto abs(const X& x, Site site = Site::here()) {
  return mapped(x, [](float each) { return isa::abs(each); }, site);
}

// One instruction each, or two for `exp` and `log`, with the errors that approximate.h states.
// Their last bits may differ between a GPU and the simulator.
template <TileValues X> TILEPIPE_DEVICE auto exp2(const X& x, Site site = Site::here()) {
  return mapped(x, [](float each) { return isa::ex2_approx(each); }, site);
}
template <TileValues X> TILEPIPE_DEVICE auto exp(const X& x, Site site = Site::here()) {
  return mapped(x, [](float each) { return isa::ex2_approx(isa::mul_rn(each, kLog2E)); }, site);
}
template <TileValues X> TILEPIPE_DEVICE auto log2(const X& x, Site site = Site::here()) {
  return mapped(x, [](float each) { return isa::lg2_approx(each); }, site);
}
template <TileValues X> TILEPIPE_DEVICE auto log(const X& x, Site site = Site::here()) {
  return mapped(x, [](float each) { return isa::mul_rn(isa::lg2_approx(each), 1 / kLog2E); }, site);
}
template <TileValues X> TILEPIPE_DEVICE auto reciprocal(const X& x, Site site = Site::here()) {
  return mapped(x, [](float each) { return isa::rcp_approx(each); }, site);
}
template <TileValues X> TILEPIPE_DEVICE auto sqrt(const X& x, Site site = Site::here()) {
  return mapped(x, [](float each) { return isa::sqrt_approx(each); }, site);
}
template <TileValues X> TILEPIPE_DEVICE auto rsqrt(const X& x, Site site = Site::here()) {
  return mapped(x, [](float each) { return isa::rsqrt_approx(each); }, site);
}
template <TileValues X> TILEPIPE_DEVICE auto tanh(const X& x, Site site = Site::here()) {
  return mapped(x, [](float each) { return isa::tanh_approx(each); }, site);
}

// `x` where `keep(Coord)` holds, and else `fill`, whatever `x` is there. Rows count from the warp's
// first.
template <WholeTile X, class F>
TILEPIPE_DEVICE auto masked(const X& x, F keep, float fill = 0, Site site = Site::here()) {
  return detail::generate<detail::ResultOf<X>>([&](int i) {
    const float each = detail::element_in(x, i, site);
    return keep(detail::own_coord(i)) ? each : fill;
  });
}

// `tril` keeps `col <= row + diagonal`, and `triu` keeps `col >= row + diagonal`. For a causal mask
// `diagonal` is the position of the warp's first row, less that of the tile's first column.
template <WholeTile X>
TILEPIPE_DEVICE auto tril(const X& x, int diagonal = 0, float fill = 0, Site site = Site::here()) {
  return masked(x, [&](Coord at) { return at.col <= at.row + diagonal; }, fill, site);
}
template <WholeTile X>
TILEPIPE_DEVICE auto triu(const X& x, int diagonal = 0, float fill = 0, Site site = Site::here()) {
  return masked(x, [&](Coord at) { return at.col >= at.row + diagonal; }, fill, site);
}

// Keeps the first `count` columns, or rows of the warp. Any count will do.
template <WholeTile X>
TILEPIPE_DEVICE auto first_cols(const X& x, int count, float fill = 0, Site site = Site::here()) {
  return masked(x, [&](Coord at) { return at.col < count; }, fill, site);
}
template <WholeTile X>
TILEPIPE_DEVICE auto first_rows(const X& x, int count, float fill = 0, Site site = Site::here()) {
  return masked(x, [&](Coord at) { return at.row < count; }, fill, site);
}

}  // namespace tilepipe
