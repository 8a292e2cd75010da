// The algebra of layouts, with CuTe's names and meanings: coalesce, composition, complement,
// divides, products and inverses.
//
//   // 128x64 cut into 64x16 tiles: ((row, column) in a tile, (row, column) of the tile)
//   constexpr Layout kTiled = zipped_divide(Layout::row_major(128, 64), Tiler::of_shape(64, 16));
//
// Results that are offsets into the first argument keep its swizzle.
#pragma once

#include <tilepipe/layout/base.h>
#include <tilepipe/layout/layout.h>

namespace tilepipe {

// One layout for each leading top-level mode of another.
struct Tiler {
  Layout modes;

  // From a layout for each mode.
  template <class... Modes> static constexpr Tiler of(const Modes&... modes) {
    return {Layout::tuple(modes...)};
  }
  // From a tile's size in each mode: adjacent elements, with stride 1.
  template <class... Ints> static constexpr Tiler of_shape(Ints... extents) {
    return of(Layout::leaf(extents, 1)...);
  }
};

namespace detail {

// Gathers leaves into a flat layout, merging each into the one before where that changes nothing.
class FlatLayout {
 public:
  constexpr void add(i64 extent, i64 step) {
    if (extent == 1) return;
    if (extent_ > 1 && step == extent_ * step_) {
      extent_ *= extent;
      return;
    }
    if (extent_ > 1) done_ = done_.appended(Layout::leaf(extent_, step_));
    extent_ = extent;
    step_ = step;
  }
  constexpr Layout layout() const {
    const Layout last = Layout::leaf(extent_, step_);
    return done_.valid() && done_.leaves == 0 ? last : done_.appended(last);
  }

 private:
  Layout done_;
  i64 extent_ = 1;
  i64 step_ = 0;
};

struct SortedLeaves {
  struct Leaf {
    i64 shape = 1;
    i64 stride = 0;
    i64 index_step = 0;  // How far the layout's index moves for one step along this leaf.
  };
  Leaf leaf[Layout::kMaxLeaves];
  int count = 0;
};

// The leaves that move the offset, by increasing stride.
constexpr SortedLeaves by_stride(const Layout& a) {
  SortedLeaves sorted;
  i64 index_step = 1;
  for (int i = 0; i < a.leaves; index_step *= a.shape[i++]) {
    if (a.shape[i] == 1 || a.stride[i] == 0) continue;
    int at = sorted.count++;
    for (; at > 0 && sorted.leaf[at - 1].stride > a.stride[i]; --at) {
      sorted.leaf[at] = sorted.leaf[at - 1];
    }
    sorted.leaf[at] = {a.shape[i], a.stride[i], index_step};
  }
  return sorted;
}

// Composes a flat layout with one leaf after another. An index of `outer` is a number with one
// digit to each of its leaves, and `outer` is linear exactly while no digit carries. So each leaf
// is cut into runs that carry nowhere, and `reach_` checks that the runs' sums do not either.
class Composer {
 public:
  constexpr explicit Composer(const Layout& outer) : outer_(outer) {}

  constexpr Layout compose(const Layout& inner) {
    if (!inner.is_tuple()) return compose_leaf(inner.shape[0], inner.stride[0]);
    Layout result;
    for (int i = 0; i < inner.rank(); ++i) result = result.appended(compose(inner.mode(i)));
    return result;
  }

 private:
  constexpr Layout compose_leaf(i64 extent, i64 step) {
    FlatLayout result;
    const int last = outer_.leaves - 1;
    while (extent > 1) {
      i64 digits[Layout::kMaxLeaves] = {};
      i64 rest = step;
      i64 run = extent;
      i64 offset = 0;
      for (int i = 0; i < last; rest /= outer_.shape[i++]) {
        digits[i] = rest % outer_.shape[i];
        offset += digits[i] * outer_.stride[i];
        if (digits[i] > 0) run = min_of(run, ceil_div<i64>(outer_.shape[i], digits[i]));
      }
      bool linear = extent % run == 0;
      for (int i = 0; i < last; ++i) {
        reach_[i] += (run - 1) * digits[i];
        linear = linear && reach_[i] < outer_.shape[i];
      }
      if (!linear) {
        return Layout::failure(LayoutError::kNoAnswer,
                               "This composition is no layout: the shapes do not divide.");
      }
      result.add(run, offset + rest * outer_.stride[last]);
      extent /= run;
      step *= run;
    }
    return result.layout();
  }

  Layout outer_;
  i64 reach_[Layout::kMaxLeaves] = {};
};

// `op(mode of a, entry of the tiler)` for each entry; later modes stay as they are.
template <class Op> constexpr Layout by_mode(const Layout& a, const Tiler& tiler, Op op) {
  if (!a.valid()) return a;
  if (!tiler.modes.valid()) return tiler.modes;
  if (tiler.modes.rank() > a.rank()) {
    return Layout::failure(LayoutError::kBadArgument, "The tiler has more modes than the layout.");
  }
  Layout result;
  for (int i = 0; i < a.rank(); ++i) {
    result =
        result.appended(i < tiler.modes.rank() ? op(a.mode(i), tiler.modes.mode(i)) : a.mode(i));
  }
  return result.swizzled(a.swizzle);
}

constexpr Layout padded_to_rank(const Layout& a, int rank) {
  if (!a.valid()) return a;
  Layout result;
  for (int i = 0; i < rank; ++i) {
    result = result.appended(i < a.rank() ? a.mode(i) : Layout::leaf(1, 0));
  }
  return result;
}

}  // namespace detail

// The same function, flat, with the fewest leaves.
constexpr Layout coalesce(const Layout& a) {
  if (!a.valid()) return a;
  detail::FlatLayout flat;
  for (int i = 0; i < a.leaves; ++i) flat.add(a.shape[i], a.stride[i]);
  return flat.layout().swizzled(a.swizzle);
}

// Whether the two give the same offset for every coordinate of top-level modes.
constexpr bool equivalent(const Layout& a, const Layout& b) {
  if (!a.valid() || !b.valid() || a.rank() != b.rank() || a.swizzle != b.swizzle) return false;
  for (int i = 0; i < a.rank(); ++i) {
    if (coalesce(a.mode(i)) != coalesce(b.mode(i))) return false;
  }
  return true;
}

// A layout of two modes with the modes exchanged.
constexpr Layout transpose(const Layout& a) {
  if (a.valid() && a.rank() != 2) {
    return Layout::failure(LayoutError::kBadArgument, "Only a layout of two modes transposes.");
  }
  return Layout::tuple(a.mode(1), a.mode(0)).swizzled(a.swizzle);
}

// R(i) = a(b(i)), with the modes of b.
constexpr Layout composition(const Layout& a, const Layout& b) {
  if (!a.valid()) return a;
  if (!b.valid()) return b;
  return detail::Composer(coalesce(a)).compose(b).swizzled(a.swizzle);
}

// Each top-level mode of a is composed with the tiler's layout for it.
constexpr Layout composition(const Layout& a, const Tiler& tiler) {
  return detail::by_mode(a, tiler,
                         [](const Layout& x, const Layout& y) { return composition(x, y); });
}

// The increasing offsets at which copies of a's image fill 0..N-1 once, for the least N >= extent.
constexpr Layout complement(const Layout& a, i64 extent) {
  if (!a.valid()) return a;
  if (extent < 1) return Layout::failure(LayoutError::kBadArgument, "The extent starts at 1.");
  const detail::SortedLeaves sorted = detail::by_stride(a);
  detail::FlatLayout gaps;
  i64 filled = 1;
  for (int i = 0; i < sorted.count; ++i) {
    if (sorted.leaf[i].stride % filled != 0) {
      return Layout::failure(LayoutError::kNoAnswer, "Copies of this layout cannot tile a range.");
    }
    gaps.add(sorted.leaf[i].stride / filled, filled);
    filled = sorted.leaf[i].stride * sorted.leaf[i].shape;
  }
  gaps.add((extent - 1) / filled + 1, filled);
  return gaps.layout();
}

// (within the tile b, which tile)
constexpr Layout logical_divide(const Layout& a, const Layout& b) {
  const Layout tiled = Layout::tuple(b, complement(b, a.size()));
  if (a.valid() && tiled.valid() && tiled.cosize() != a.size()) {
    return Layout::failure(LayoutError::kNoAnswer, "The tile does not divide the layout.");
  }
  return composition(a, tiled);
}

// Each mode becomes (within the tile, which tile).
constexpr Layout logical_divide(const Layout& a, const Tiler& tiler) {
  return detail::by_mode(a, tiler,
                         [](const Layout& x, const Layout& y) { return logical_divide(x, y); });
}

// With one layout as the tile, the same as `logical_divide`.
constexpr Layout zipped_divide(const Layout& a, const Layout& b) { return logical_divide(a, b); }

// ((within the tile, by mode), (which tile, by mode, then the modes that the tiler leaves))
constexpr Layout zipped_divide(const Layout& a, const Tiler& tiler) {
  const Layout divided = logical_divide(a, tiler);
  if (!divided.valid()) return divided;
  Layout tiles;
  Layout rests;
  for (int i = 0; i < divided.rank(); ++i) {
    const bool tiled = i < tiler.modes.rank();
    if (tiled) tiles = tiles.appended(divided.mode(i).mode(0));
    rests = rests.appended(tiled ? divided.mode(i).mode(1) : divided.mode(i));
  }
  return Layout::tuple(tiles, rests).swizzled(a.swizzle);
}

// (a, copies of a arranged by b)
constexpr Layout logical_product(const Layout& a, const Layout& b) {
  const Layout copies = composition(complement(a, i64{a.size()} * b.cosize()), b);
  return Layout::tuple(a, copies).swizzled(a.swizzle);
}

namespace detail {

constexpr Layout zipped_product(const Layout& a, const Layout& b, bool copies_first) {
  const int rank = max_of(a.rank(), b.rank());
  const Layout product = logical_product(padded_to_rank(a, rank), padded_to_rank(b, rank));
  if (!product.valid()) return product;
  const Layout first = product.mode(copies_first ? 1 : 0);
  const Layout second = product.mode(copies_first ? 0 : 1);
  Layout result;
  for (int i = 0; i < rank; ++i)
    result = result.appended(Layout::tuple(first.mode(i), second.mode(i)));
  return result.swizzled(a.swizzle);
}

}  // namespace detail

// Mode i is (a's mode i, the copies' mode i): whole blocks side by side.
constexpr Layout blocked_product(const Layout& a, const Layout& b) {
  return detail::zipped_product(a, b, false);
}

// Mode i is (the copies' mode i, a's mode i): the copies interleaved.
constexpr Layout raked_product(const Layout& a, const Layout& b) {
  return detail::zipped_product(a, b, true);
}

// The longest R with a(R(i)) = i.
constexpr Layout right_inverse(const Layout& a) {
  if (!a.valid()) return a;
  const detail::SortedLeaves sorted = detail::by_stride(a);
  detail::FlatLayout inverse;
  i64 reached = 1;
  for (int i = 0; i < sorted.count; ++i) {
    if (sorted.leaf[i].stride != reached) continue;
    inverse.add(sorted.leaf[i].shape, sorted.leaf[i].index_step);
    reached *= sorted.leaf[i].shape;
  }
  return inverse.layout();
}

// An R with R(a(i)) = i. Each stride of a must divide the next larger one, with no overlap.
constexpr Layout left_inverse(const Layout& a) {
  if (!a.valid()) return a;
  const detail::SortedLeaves sorted = detail::by_stride(coalesce(a));
  detail::FlatLayout inverse;
  detail::SortedLeaves::Leaf below{.shape = 1, .stride = 1, .index_step = 0};
  i64 distinct = 1;
  bool separable = true;
  for (int i = 0; i < sorted.count; below = sorted.leaf[i++]) {
    const i64 room = sorted.leaf[i].stride / below.stride;
    separable = separable && room * below.stride == sorted.leaf[i].stride && room >= below.shape;
    inverse.add(room, below.index_step);
    distinct *= sorted.leaf[i].shape;
  }
  if (!separable || distinct != a.size()) {
    return Layout::failure(LayoutError::kNoAnswer,
                           "A left inverse needs strides that divide each other without overlap.");
  }
  inverse.add(below.shape, below.index_step);
  return inverse.layout();
}

}  // namespace tilepipe
