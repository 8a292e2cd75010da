// `Layout`: a function from coordinates to offsets, given by a nested shape and stride. It is a
// plain value, so the same code runs in a template argument, a test and a debugger.
//
//   constexpr Layout kTile = Layout::row_major(2, 3);  // (2,3):(3,1)
//   static_assert(kTile(1, 2) == 5);
//   int offset = offset_in<kTile>(row, col);           // In a kernel: shifts and masks
//
// An operation with no answer stops a constant expression with a sentence. At run time it gives a
// layout that is not `valid()`, and later operations pass that on.
#pragma once

#include <tilepipe/layout/base.h>
#include <tilepipe/layout/swizzle.h>

namespace tilepipe {

// Why a layout is not `valid()`.
enum class LayoutError : u8 {
  kNone,
  kBadArgument,  // A shape below 1, a negative stride, or a mode that is not there.
  kTooLarge,     // More than 16 leaves, or a size or an offset of 2^31 or more.
  kNoAnswer,     // No layout is the function asked for.
};

namespace detail {
// Not constexpr: a compiler that reaches it in a constant expression shows the call's sentence.
inline void layout_error(const char* /*why*/) {}
}  // namespace detail

struct Layout {
  static constexpr int kMaxLeaves = 16;
  static constexpr i64 kMaxExtent = 0x7fffffff;

  // The leaves from left to right, each with the brackets that open before it and close after it.
  // These are public because a template argument's members must be; build layouts with the
  // functions below.
  int leaves = 0;
  int shape[kMaxLeaves] = {};
  int stride[kMaxLeaves] = {};
  int opens[kMaxLeaves] = {};
  int closes[kMaxLeaves] = {};
  Swizzle swizzle;  // A view applies it to the byte address, after the offset is added.
  LayoutError error = LayoutError::kNone;

  // A layout that is not `valid()`. In a constant expression, it stops the build with `why`.
  static constexpr Layout failure(LayoutError error, const char* why) {
    if (__builtin_is_constant_evaluated()) detail::layout_error(why);
    Layout none;
    none.error = error;
    return none;
  }

  // `extent:step`
  static constexpr Layout leaf(i64 extent, i64 step) {
    if (extent < 1 || step < 0) {
      return failure(LayoutError::kBadArgument, "Shapes start at 1 and strides at 0.");
    }
    if (extent > kMaxExtent || step > kMaxExtent) return too_large();
    Layout result;
    result.leaves = 1;
    result.shape[0] = static_cast<int>(extent);
    result.stride[0] = static_cast<int>(step);
    return result.cosize_wide() > kMaxExtent ? too_large() : result;
  }

  // `(mode, mode, ...)`
  template <class... Modes> static constexpr Layout tuple(const Modes&... modes) {
    Layout result;
    ((result = result.appended(modes)), ...);
    return result;
  }

  // One mode for each extent, with no gaps. The first has stride 1.
  template <class... Ints> static constexpr Layout col_major(Ints... extents) {
    Layout result;
    ((result = result.appended(leaf(extents, result.size()))), ...);
    return result;
  }

  // The same, but the last has stride 1.
  template <class... Ints> static constexpr Layout row_major(Ints... extents) {
    const Layout columns = col_major(extents...);
    Layout result = columns;
    for (int i = 0; i < result.leaves; ++i) {
      result.stride[i] = columns.size() / (columns.stride[i] * columns.shape[i]);
    }
    return result;
  }

  constexpr bool valid() const { return error == LayoutError::kNone; }
  constexpr bool is_tuple() const { return opens[0] > 0; }              // Not a bare leaf.
  constexpr int size() const { return static_cast<int>(size_wide()); }  // How many indices.
  // The largest offset plus 1.
  constexpr int cosize() const { return static_cast<int>(cosize_wide()); }

  // The number of top-level modes. A bare leaf is its own only mode.
  constexpr int rank() const {
    int count = 0;
    for (int first = 0; first < leaves; first = end_of_mode(first)) ++count;
    return count;
  }

  // Top-level mode `index`, without the swizzle.
  constexpr Layout mode(int index) const {
    if (!valid()) return *this;
    if (index < 0 || index >= rank()) {
      return failure(LayoutError::kBadArgument, "The layout has no such mode.");
    }
    int first = 0;
    for (int i = 0; i < index; ++i) first = end_of_mode(first);
    const int end = end_of_mode(first);
    Layout result;
    result.copy_leaves(*this, first, end);
    if (is_tuple() && first == 0) --result.opens[0];
    if (is_tuple() && end == leaves) --result.closes[result.leaves - 1];
    return result;
  }

  // This layout with one more top-level mode. `Layout{}` is the empty tuple.
  constexpr Layout appended(const Layout& last) const {
    if (!valid()) return *this;
    if (!last.valid()) return last;
    if (last.leaves == 0) return *this;
    if (leaves + last.leaves > kMaxLeaves) return too_large();
    Layout result = *this;
    result.copy_leaves(last, 0, last.leaves);
    if (is_tuple()) {
      --result.closes[leaves - 1];
    } else {
      ++result.opens[0];
    }
    ++result.closes[result.leaves - 1];
    const bool fits = size_wide() * last.size_wide() <= kMaxExtent &&
                      cosize_wide() + last.cosize_wide() - 1 <= kMaxExtent;
    return fits ? result : too_large();
  }

  // This layout with `by` in place of its swizzle.
  constexpr Layout swizzled(Swizzle by) const {
    Layout result = *this;
    result.swizzle = by;
    return result;
  }

  // The offset of an index, split with the leftmost leaf fastest. The swizzle is not applied.
  constexpr int operator()(int index) const {
    int offset = 0;
    for (int i = 0; i < leaves; ++i) {
      offset += (i + 1 < leaves ? index % shape[i] : index) * stride[i];
      index /= shape[i];
    }
    return offset;
  }

  // The offset of a coordinate with one index for each top-level mode.
  template <class... Ints> constexpr int operator()(int first, int second, Ints... rest) const {
    const int indices[] = {first, second, rest...};
    int offset = 0;
    for (int i = 0; i < 2 + static_cast<int>(sizeof...(rest)); ++i) offset += mode(i)(indices[i]);
    return offset;
  }

  // The same spelling. For the same function, see `equivalent` in algebra.h.
  friend constexpr bool operator==(const Layout&, const Layout&) = default;

 private:
  static constexpr Layout too_large() {
    return failure(LayoutError::kTooLarge, "A layout has at most 16 leaves and 2^31 - 1 offsets.");
  }
  constexpr i64 size_wide() const {
    i64 product = 1;
    for (int i = 0; i < leaves; ++i) product *= shape[i];
    return product;
  }
  constexpr i64 cosize_wide() const {
    i64 last = 0;
    for (int i = 0; i < leaves; ++i) last += i64{shape[i] - 1} * stride[i];
    return last + 1;
  }
  // One past the last leaf of the top-level mode that starts at leaf `first`.
  constexpr int end_of_mode(int first) const {
    int depth = first == 0 ? 0 : 1;
    for (int i = first; i < leaves; ++i) {
      depth += opens[i] - closes[i];
      if (depth <= 1) return i + 1;
    }
    return leaves;
  }
  constexpr void copy_leaves(const Layout& from, int first, int end) {
    for (int i = first; i < end; ++i, ++leaves) {
      shape[leaves] = from.shape[i];
      stride[leaves] = from.stride[i];
      opens[leaves] = from.opens[i];
      closes[leaves] = from.closes[i];
    }
  }
};

namespace detail {

// Unsigned, and one leaf to each instantiation, so that every division is by a constant.
template <Layout L, int Leaf = 0> constexpr u32 folded_offset(u32 index) {
  constexpr u32 kShape = L.shape[Leaf];
  constexpr u32 kStride = L.stride[Leaf];
  if constexpr (Leaf + 1 >= L.leaves) {
    return index * kStride;
  } else {
    return index % kShape * kStride + folded_offset<L, Leaf + 1>(index / kShape);
  }
}

}  // namespace detail

// `L(index)` for an index known only at run time, with no loop, table or division left.
template <Layout L> constexpr int offset_in(int index) {
  return static_cast<int>(detail::folded_offset<L>(static_cast<u32>(index)));
}

// The same for `L(row, col)`.
template <Layout L> constexpr int offset_in(int row, int col) {
  static_assert(L.rank() == 2, "A row and a column index a layout of two modes.");
  return offset_in<L.mode(0)>(row) + offset_in<L.mode(1)>(col);
}

}  // namespace tilepipe
