// The members of a plain struct and their names, for the simulator's reports. C++20 has no
// reflection, so this counts them by which initialisers the struct takes, reaches them by a
// structured binding, and has the compiler spell their addresses.
#pragma once

#include <tilepipe/runtime/isa/backend.h>

#if !TILEPIPE_GPU
namespace tilepipe::isa::detail::reflection {

using tilepipe::detail::Indices;
using tilepipe::detail::IndicesBelow;

inline constexpr int kMaxMembers = 16;
// A slot is one initialiser: a base, a member, or an element of a member that is a C array.
inline constexpr int kMaxSlots = 64;

// The compiler's words for a type or a value, inside a function's signature.
template <class T> constexpr const char* spelled_type() { return __PRETTY_FUNCTION__; }
template <auto Value> const char* spelled_value() { return __PRETTY_FUNCTION__; }

constexpr bool contains(const char* text, const char* part) {
  for (; *text != '\0'; ++text) {
    int same = 0;
    while (part[same] != '\0' && text[same] == part[same]) ++same;
    if (part[same] == '\0') return true;
  }
  return false;
}

template <class T> constexpr bool is_unnamed_union() {
  if constexpr (__is_union(T)) {
    return contains(spelled_type<T>(), "unnamed ") ||
           contains(spelled_type<T>(), "anonymous union");
  }
  return false;
}

// Initialisers for a slot of any type, and for those of one kind.
// NOLINTBEGIN(google-explicit-constructor)
template <int> struct Any {
  template <class U> operator U() const;
};
template <class T, bool OnlyEmpty> struct BaseOf {
  template <class U>
    requires(__is_base_of(U, T) && (!OnlyEmpty || __is_empty(U)))
  operator U() const;
};
struct UnnamedUnion {
  template <class U>
    requires(is_unnamed_union<U>())
  operator U() const;
};
// NOLINTEND(google-explicit-constructor)

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
template <class T, int... I> constexpr bool takes(Indices<I...> /*slots*/) {
  return requires { T{Any<I>{}...}; };
}
template <class T, int... I> constexpr bool has_slot_after(Indices<I...> /*slots*/) {
  return requires { T{Any<I>{}..., {}}; };
}
template <class T, class One, int... I, int... K>
constexpr bool takes_between(Indices<I...> /*before*/, Indices<K...> /*after*/) {
  return requires { T{Any<I>{}..., One{}, Any<K>{}...}; };
}
template <class T, int... I, int... J, int... K>
constexpr bool takes_braces(Indices<I...> /*before*/, Indices<J...> /*inside*/,
                            Indices<K...> /*after*/) {
  return requires { T{Any<I>{}..., {Any<J>{}...}, Any<K>{}...}; };
}
#pragma GCC diagnostic pop

// 0 if they cannot be counted. Too few initialisers fail too, where a member has no default.
template <class T, int Count = 1> constexpr int count_slots() {
  if constexpr (Count > kMaxSlots) {
    return 0;
  } else if constexpr (takes<T>(IndicesBelow<Count>{}) && !takes<T>(IndicesBelow<Count + 1>{})) {
    return has_slot_after<T>(IndicesBelow<Count>{}) ? 0 : Count;
  } else {
    return count_slots<T, Count + 1>();
  }
}

// Of the member that starts at slot `At`. Braces around a whole array leave exactly the rest.
template <class T, int Slots, int At, int Span = 2> constexpr int count_span() {
  constexpr IndicesBelow<At> kBefore;
  constexpr IndicesBelow<Span> kInside;
  if constexpr (At + Span > Slots) {
    return 1;
  } else if constexpr (takes_braces<T>(kBefore, kInside, IndicesBelow<Slots - At - Span>{}) &&
                       !takes_braces<T>(kBefore, kInside, IndicesBelow<Slots - At - Span + 1>{})) {
    return Span;
  } else {
    return count_span<T, Slots, At, Span + 1>();
  }
}

template <class T, int Slots, int At, class One> constexpr bool slot_takes() {
  return takes_between<T, One>(IndicesBelow<At>{}, IndicesBelow<Slots - At - 1>{});
}

// 0 for what a structured binding would refuse, which would be no soft error.
template <class T, int Slots, int At = 0, int Members = 0> constexpr int count_from() {
  if constexpr (At == Slots) {
    return Members <= kMaxMembers ? Members : 0;
  } else if constexpr (Members == 0 && slot_takes<T, Slots, At, BaseOf<T, true>>()) {
    return count_from<T, Slots, At + 1>();
  } else if constexpr (slot_takes<T, Slots, At, BaseOf<T, false>>() ||
                       slot_takes<T, Slots, At, UnnamedUnion>()) {
    return 0;
  } else {
    return count_from<T, Slots, At + count_span<T, Slots, At>(), Members + 1>();
  }
}

// 0 for a type whose members cannot be reached. A `std::array` binds its elements instead.
template <class T> constexpr int count_members() {
  if constexpr (__is_class(T) && __is_aggregate(T) && !requires { typename T::value_type; }) {
    return count_from<T, count_slots<T>()>();
  } else {
    return 0;
  }
}

// Returns `visit(members...)`.
template <class T, class F> constexpr auto with_members(const T& object, F visit) {
  constexpr int kCount = count_members<T>();
#define TILEPIPE_BIND(COUNT, ...)       \
  if constexpr (kCount == (COUNT)) {    \
    const auto& [__VA_ARGS__] = object; \
    return visit(__VA_ARGS__);          \
  }
  TILEPIPE_BIND(1, a)
  TILEPIPE_BIND(2, a, b)
  TILEPIPE_BIND(3, a, b, c)
  TILEPIPE_BIND(4, a, b, c, d)
  TILEPIPE_BIND(5, a, b, c, d, e)
  TILEPIPE_BIND(6, a, b, c, d, e, f)
  TILEPIPE_BIND(7, a, b, c, d, e, f, g)
  TILEPIPE_BIND(8, a, b, c, d, e, f, g, h)
  TILEPIPE_BIND(9, a, b, c, d, e, f, g, h, i)
  TILEPIPE_BIND(10, a, b, c, d, e, f, g, h, i, j)
  TILEPIPE_BIND(11, a, b, c, d, e, f, g, h, i, j, k)
  TILEPIPE_BIND(12, a, b, c, d, e, f, g, h, i, j, k, l)
  TILEPIPE_BIND(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  TILEPIPE_BIND(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  TILEPIPE_BIND(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  TILEPIPE_BIND(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
#undef TILEPIPE_BIND
}

// A T that is never made, whose members have constant addresses.
template <class T> union Unmade {
  constexpr Unmade() : nothing() {}
  char nothing;
  T object;
};
template <class T> inline Unmade<T> unmade;

template <class M> struct Address {
  const M* of;
};

template <int I, class First, class... Rest>
constexpr auto address_of(const First& first, const Rest&... rest) {
  if constexpr (I == 0) {
    return Address<First>{&first};
  } else {
    return address_of<I - 1>(rest...);
  }
}

template <int I, class T> constexpr auto address_of_member(const T& object) {
  return with_members(object, [](const auto&... members) { return address_of<I>(members...); });
}

// A text whose last identifier is the name of member I; null where the compiler gives none.
template <class T, int I> const char* spelled_member() {
  if constexpr (requires { Unmade<T>{}; }) {
    if constexpr (requires { spelled_value<address_of_member<I>(unmade<T>.object)>(); })
      return spelled_value<address_of_member<I>(unmade<T>.object)>();
  }
  return nullptr;
}

}  // namespace tilepipe::isa::detail::reflection
#endif
