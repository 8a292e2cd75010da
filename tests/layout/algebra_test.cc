// The algebra against recorded results, and its laws against enumeration.
#include <algorithm>
#include <fstream>
#include <iterator>
#include <map>
#include <random>
#include <sstream>

#include <tilepipe/layout/notation.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

using Values = std::vector<int>;
using Words = std::vector<std::string>;

template <class T> T parsed(const Parsed<T>& result) {
  REQUIRE_EQ(result.error, "");
  return result.value;
}

template <class F> Values tabulate(int count, F function) {
  Values values(count);
  for (int i = 0; i < count; ++i) values[i] = function(i);
  return values;
}

Values table(const Layout& a) { return tabulate(a.size(), a); }
Values iota(int count) { return tabulate(count, std::identity()); }
Values sorted(Values values) {
  std::ranges::sort(values);
  return values;
}
Values mode_sizes(const Layout& a) {
  return tabulate(a.rank(), [&](int i) { return a.mode(i).size(); });
}
// outer(inner(i)) for each i.
Values through(const Layout& outer, const Layout& inner) {
  return tabulate(inner.size(), [&](int i) { return outer(inner(i)); });
}

// A record whose result is a number or a list. Empty for other records.
Values numbers_of(const Words& words) {
  const std::string& op = words[0];
  if (op.starts_with("swizzle")) {
    const Swizzle swizzle{std::stoi(words[1]), std::stoi(words[2]), std::stoi(words[3])};
    Values values =
        op == "swizzle" ? parsed(parse_integers(words[4])) : table(parsed(parse_layout(words[4])));
    for (int& value : values) value = swizzle(value);
    return values;
  }
  const Layout a = parsed(parse_layout(words[1]));
  if (op == "table") return table(a);
  if (op == "eval") return {parsed(offset_of(a, words[2]))};
  if (op == "size") return {a.size()};
  if (op == "cosize") return {a.cosize()};
  return {};
}

template <class B> Layout divide_or_compose(const std::string& op, const Layout& a, const B& b) {
  if (op == "composition") return composition(a, b);
  if (op == "logical_divide") return logical_divide(a, b);
  REQUIRE_EQ(op, "zipped_divide");
  return zipped_divide(a, b);
}

Layout layout_of(const Words& words) {
  const std::string& op = words[0];
  const Layout a = parsed(parse_layout(words[1]));
  if (op == "coalesce") return coalesce(a);
  if (op == "right_inverse") return right_inverse(a);
  if (op == "left_inverse") return left_inverse(a);
  if (op == "complement") return complement(a, std::stol(words[2]));
  if (words[2].starts_with('[')) return divide_or_compose(op, a, parsed(parse_tiler(words[2])));
  const Layout b = parsed(parse_layout(words[2]));
  if (op == "logical_product") return logical_product(a, b);
  if (op == "blocked_product") return blocked_product(a, b);
  if (op == "raked_product") return raked_product(a, b);
  return divide_or_compose(op, a, b);
}

// `words` is `op argument... = result`. A function has many spellings, so values are compared.
void check_record(const Words& words) {
  const std::string& op = words[0];
  if (const Values numbers = numbers_of(words); !numbers.empty()) {
    CHECK_EQ(numbers, parsed(parse_integers(words.back())));
    return;
  }
  const Layout result = layout_of(words);
  INFO("the result is ", to_string(result));
  CHECK_EQ(result.valid(), words.back() != "none");
  if (!result.valid() || words.back() == "none") return;
  if (op == "left_inverse") {
    const Layout a = parsed(parse_layout(words[1]));
    CHECK_EQ(through(result, a), iota(a.size()));
    return;
  }
  const Layout expected = parsed(parse_layout(words.back()));
  CHECK_EQ(table(result), table(expected));
  if (op == "coalesce") CHECK_EQ(result.leaves, expected.leaves);
  const bool has_modes = op.ends_with("_divide") || op.ends_with("_product") ||
                         (op == "composition" && words[2].find_first_of("([") == 0);
  if (has_modes) CHECK_EQ(mode_sizes(result), mode_sizes(expected));
}

GOLDEN_TEST("the algebra gives every recorded result") {
  std::ifstream file(golden_folder() / "layout" / "cases.txt");
  int records = 0;
  for (std::string line; std::getline(file, line);) {
    std::istringstream stream(line);
    const Words words(std::istream_iterator<std::string>(stream), {});
    if (words.empty()) continue;
    INFO(line);
    REQUIRE_GE(words.size(), 4);
    check_record(words);
    ++records;
  }
  MESSAGE(records, " records");
  CHECK_GT(records, 0);
}

class Generator {
 public:
  explicit Generator(unsigned seed) : engine_(seed) {}

  int below(int limit) { return static_cast<int>(engine_() % limit); }

  // Strides may be 0, and offsets may repeat.
  Layout any() {
    return nested(1 + below(4), [&](int /*leaf*/) { return any_leaf(); });
  }

  // No offset repeats. Without `gaps`, the offsets are 0 to size - 1.
  Layout injective(bool gaps) {
    Values order = iota(1 + below(4));
    std::ranges::shuffle(order, engine_);
    std::vector<Layout> leaves(order.size());
    int stride = 1;
    for (const int leaf : order) {
      if (gaps) stride *= 1 + below(3);
      leaves[leaf] = Layout::leaf(1 + below(4), stride);
      stride *= leaves[leaf].size();
    }
    return nested(static_cast<int>(leaves.size()), [&](int leaf) { return leaves[leaf]; });
  }

 private:
  Layout any_leaf() {
    const int shape = 1 + below(6);
    return Layout::leaf(shape, below(13));
  }

  template <class F> Layout nested(int leaves, F make) {
    Layout result;
    for (int i = 0; i < leaves; ++i) {
      Layout mode = make(i);
      if (i + 1 < leaves && below(3) == 0) mode = Layout::tuple(mode, make(++i));
      result = result.appended(mode);
    }
    return result;
  }

  std::mt19937 engine_;
};

constexpr int kTrials = 500;

TEST_CASE("text, size and coalescing keep a layout's function") {
  Generator random(1);
  for (int trial = 0; trial < kTrials; ++trial) {
    const Layout a = random.any();
    INFO(to_string(a));
    CHECK_EQ(parsed(parse_layout(to_string(a))), a);
    CHECK_EQ(a.cosize(), std::ranges::max(table(a)) + 1);
    const Layout flat = coalesce(a);
    CHECK_EQ(table(flat), table(a));
    CHECK_EQ(coalesce(flat), flat);
    for (int i = 1; i < flat.leaves; ++i) {
      CHECK_NE(flat.stride[i], flat.shape[i - 1] * flat.stride[i - 1]);
    }
  }
}

TEST_CASE("a composition is a(b(i)) with the modes of b, or is refused") {
  Generator random(2);
  std::map<bool, int> outcomes;
  for (int trial = 0; trial < 20 * kTrials; ++trial) {
    const Layout a = random.any();
    const Layout b = trial % 2 == 0 ? random.any() : random.injective(true);
    if (b.cosize() > a.size()) continue;
    const Layout result = composition(a, b);
    ++outcomes[result.valid()];
    if (!result.valid()) continue;
    INFO(to_string(a), " after ", to_string(b));
    CHECK_EQ(table(result), through(a, b));
    CHECK_EQ(mode_sizes(result), mode_sizes(b));
  }
  CHECK_GT(outcomes[true], kTrials);
  CHECK_GT(outcomes[false], 0);
}

TEST_CASE("a layout and its complement fill the least range that is long enough") {
  Generator random(3);
  for (int trial = 0; trial < kTrials; ++trial) {
    const Layout a = random.injective(true);
    const int extent = 1 + random.below(600);
    INFO(to_string(a), " in ", extent);
    const Layout rest = complement(a, extent);
    REQUIRE(rest.valid());
    const Layout both = Layout::tuple(a, rest);
    CHECK(std::ranges::is_sorted(table(rest)));
    CHECK_EQ(sorted(table(both)), iota(both.size()));
    CHECK_EQ(both.size(), round_up(extent, a.size() * complement(a, 1).size()));
  }
}

TEST_CASE("a divide starts with its tile, and only reorders the layout") {
  Generator random(4);
  int divided = 0;
  for (int trial = 0; trial < 10 * kTrials; ++trial) {
    const Layout a = random.any();
    const Layout tile = random.injective(true);
    const Layout result = logical_divide(a, tile);
    if (!result.valid()) continue;
    ++divided;
    INFO(to_string(a), " by ", to_string(tile));
    CHECK_EQ(table(result.mode(0)), through(a, tile));
    CHECK_EQ(sorted(table(result)), sorted(table(a)));
  }
  CHECK_GT(divided, kTrials);
}

TEST_CASE("products hold the same disjoint copies, in their own orders") {
  Generator random(5);
  for (int trial = 0; trial < kTrials; ++trial) {
    const Layout a = random.injective(false);
    const Layout b = random.injective(true);
    INFO(to_string(a), " by ", to_string(b));
    const Layout product = logical_product(a, b);
    REQUIRE(product.valid());
    const Values offsets = tabulate(
        a.size() * b.size(), [&](int i) { return a(i % a.size()) + a.size() * b(i / a.size()); });
    CHECK_EQ(table(product), offsets);
    const Layout blocked = blocked_product(a, b);
    const Layout raked = raked_product(a, b);
    CHECK_EQ(sorted(table(blocked)), sorted(offsets));
    CHECK_EQ(sorted(table(raked)), sorted(offsets));
    for (int i = 0; i < a.rank(); ++i) {
      CHECK_EQ(blocked.mode(i).mode(0), a.mode(i));
      CHECK_EQ(raked.mode(i).mode(1), a.mode(i));
    }
  }
}

TEST_CASE("inverses undo an injective layout") {
  Generator random(6);
  for (int trial = 0; trial < kTrials; ++trial) {
    const Layout a = random.injective(trial % 2 == 0);
    INFO(to_string(a));
    const Layout right = right_inverse(a);
    CHECK_EQ(through(a, right), iota(right.size()));
    CHECK_EQ(std::ranges::count(table(a), right.size()), 0);
    const Layout left = left_inverse(a);
    REQUIRE(left.valid());
    CHECK_EQ(through(left, a), iota(a.size()));
  }
}

TEST_CASE("an operation with no answer says so, and later ones pass that on") {
  const Layout matrix = Layout::row_major(4, 6);
  const Layout none = composition(matrix, Layout::leaf(6, 1));
  CHECK_EQ(none.error, LayoutError::kNoAnswer);
  for (const Layout& later :
       {coalesce(none), complement(none, 8), composition(matrix, none), transpose(none),
        logical_divide(none, matrix), logical_divide(matrix, none), logical_product(matrix, none),
        blocked_product(none, matrix), raked_product(matrix, none), right_inverse(none),
        left_inverse(none), zipped_divide(none, Tiler::of_shape(2)), none.mode(0)}) {
    CHECK_EQ(later.error, LayoutError::kNoAnswer);
  }
  CHECK_FALSE(logical_divide(matrix, Layout::leaf(5, 1)).valid());
  CHECK_FALSE(left_inverse(Layout::leaf(4, 0)).valid());
  CHECK_FALSE(complement(Layout::tuple(Layout::leaf(2, 1), Layout::leaf(2, 3)), 8).valid());
  CHECK_EQ(zipped_divide(matrix, Tiler::of_shape(2, 2, 2)).error, LayoutError::kBadArgument);
  CHECK_EQ(matrix.mode(2).error, LayoutError::kBadArgument);
  CHECK_EQ(Layout::row_major(4, 0).error, LayoutError::kBadArgument);
  CHECK_EQ(Layout::row_major(1 << 16, 1 << 16).error, LayoutError::kTooLarge);
}

}  // namespace
}  // namespace tilepipe::testing
