// The few standard-library pieces that device headers need. NVRTC has no standard headers, so
// everything a kernel includes builds on this file instead.
#pragma once

namespace tilepipe {

// Integers of these widths in bits.
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long;
using i8 = signed char;
using i32 = int;
using i64 = long;
static_assert(sizeof(u64) == 8, "tilepipe needs a 64-bit Linux target.");

// The first two are for a count that is not negative, and a positive divisor.
template <class T> constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
template <class T> constexpr T round_up(T a, T b) { return ceil_div(a, b) * b; }
template <class T> constexpr T min_of(T a, T b) { return b < a ? b : a; }
template <class T> constexpr T max_of(T a, T b) { return a < b ? b : a; }
// The same bytes as another type of that size.
template <class To, class From> constexpr To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

// A line of source. As a default argument, `Site::here()` is the caller's line; the simulator puts
// it in its reports, and a GPU build discards it.
struct Site {
  const char* file = "";
  int line = 0;

  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

// An index with its caller's line, since `operator[]` can have no default argument.
struct SitedIndex {
  int value;
  Site site;

  // NOLINTNEXTLINE(google-explicit-constructor): callers write a plain int.
  constexpr SitedIndex(int index, Site at = Site::here()) : value(index), site(at) {}
};

// A position in a matrix, in elements.
struct Coord {
  int row = 0;
  int col = 0;

  friend constexpr Coord operator+(Coord a, Coord b) { return {a.row + b.row, a.col + b.col}; }
  friend constexpr bool operator==(Coord, Coord) = default;
};

// N values that move in one access.
template <class T, int N> struct Vector {
  T values[N];

  constexpr T& operator[](int i) { return values[i]; }
  constexpr const T& operator[](int i) const { return values[i]; }
};

namespace detail {

template <class A, class B> inline constexpr bool kSame = false;
template <class A> inline constexpr bool kSame<A, A> = true;
template <class T> inline constexpr bool kConst = false;
template <class T> inline constexpr bool kConst<const T> = true;
// For a static_assert that fires only when its template is used.
template <class...> inline constexpr bool kNever = false;

template <class T> struct Identity {
  using Type = T;
};
template <class T> struct WithoutConst : Identity<T> {};
template <class T> struct WithoutConst<const T> : Identity<T> {};
template <class T> using Mutable = typename WithoutConst<T>::Type;

template <bool First, class A, class B> struct Choose : Identity<A> {};
template <class A, class B> struct Choose<false, A, B> : Identity<B> {};
template <bool First, class A, class B> using Select = typename Choose<First, A, B>::Type;

template <int I, class T, class... Rest> struct Nth : Nth<I - 1, Rest...> {};
template <class T, class... Rest> struct Nth<0, T, Rest...> : Identity<T> {};
template <int I, class... Ts> using TypeAt = typename Nth<I, Ts...>::Type;

template <int... I> struct Indices {};
template <int N, int... I> struct CountDown : CountDown<N - 1, N - 1, I...> {};
template <int... I> struct CountDown<0, I...> : Identity<Indices<I...>> {};
template <int N> using IndicesBelow = typename CountDown<N>::Type;

// An operand with its caller's line, since an operator can have no default argument.
template <class T> struct Sited {
  const T& value;
  Site site;

  // NOLINTNEXTLINE(google-explicit-constructor): callers write the plain operand.
  constexpr Sited(const T& operand, Site at = Site::here()) : value(operand), site(at) {}
};

template <class T> constexpr T&& move(T& value) { return static_cast<T&&>(value); }

// The position of the highest set bit of a value above 0.
constexpr int floor_log2(u64 value) {
  int position = 0;
  for (int step = 32; step > 0; step /= 2) {
    if (value >> (position + step) != 0) position += step;
  }
  return position;
}

constexpr int gcd(int a, int b) { return b == 0 ? a : gcd(b, a % b); }

}  // namespace detail
}  // namespace tilepipe
