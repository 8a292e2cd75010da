// Layout text, tuning tables, module options and cache entries.
#include <algorithm>
#include <array>

#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include <tilepipe/layout/notation.h>
#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/detail/cache.h>
#include <tilepipe/runtime/module/options.h>
#include <tilepipe/runtime/tuning/detail/table_file.h>

#include "targets.h"

namespace tilepipe::fuzz {
namespace {

constexpr int kMaxTextDepth = 16;

// A layout may have 2^31 indices, so laws are checked at both ends and at a few places between.
std::array<int, 8> indices_of(const Layout& a) {
  const int last = a.size() - 1;
  return {
      0,   std::min(1, last), last / 7, last / 3, last / 2, last - last / 5, std::max(last - 1, 0),
      last};
}

int depth_of(const Layout& a) {
  int deepest = 0;
  for (int i = 0, depth = 0; i < a.leaves; depth -= a.closes[i++]) {
    depth += a.opens[i];
    deepest = std::max(deepest, depth);
  }
  return deepest;
}

// Whether the operation has an answer, which must then be sound and read back from its text.
bool answered(const Layout& result) {
  if (!result.valid()) return false;
  require(result.size() >= 1 && result(result.size() - 1) == result.cosize() - 1,
          "the last offset is the largest");
  const Parsed<Layout> again = parse_layout(to_string(result));
  // An operation may add brackets to a layout that has all that the text allows.
  require(again.ok() ? again.value == result : depth_of(result) > kMaxTextDepth,
          "a layout reads back from its text");
  return true;
}

void check_unary(const Layout& a) {
  const Layout flat = coalesce(a);
  const Layout left = left_inverse(a);
  const Layout right = right_inverse(a);
  require(answered(a) && answered(flat) && answered(right), "these always have an answer");
  require(flat.size() == a.size(), "coalescing keeps the size");
  const bool invertible = answered(left);
  for (const int i : indices_of(a)) {
    require(flat(i) == a(i), "coalescing keeps the function");
    require(!invertible || (a(i) < left.size() && left(a(i)) == i), "the left inverse undoes");
  }
  for (const int i : indices_of(right))
    require(right(i) < a.size() && a(right(i)) == i, "the right inverse is undone");
}

void check_complement(const Layout& a, int extent) {
  const Layout gaps = complement(a, extent);
  if (!answered(gaps)) return;
  require(i64{a.cosize()} + gaps.cosize() > extent, "the copies reach the extent");
  for (const int i : indices_of(gaps))
    require(i == 0 || gaps(i - 1) < gaps(i), "a complement increases");
}

template <class Tile> void check_divides(const Layout& a, const Tile& tile) {
  for (const Layout& divided : {logical_divide(a, tile), zipped_divide(a, tile)})
    require(!answered(divided) || divided.cosize() == a.cosize(), "dividing keeps the offsets");
}

void check_binary(const Layout& a, const Layout& b) {
  if (const Layout both = composition(a, b); answered(both)) {
    require(both.size() == b.size(), "a composition has the inner size");
    for (const int i : indices_of(b))
      require(b(i) >= a.size() || both(i) == a(b(i)), "a composition is a(b(i))");
  }
  check_divides(a, b);
  for (const Layout& product : {logical_product(a, b), blocked_product(a, b), raked_product(a, b)})
    require(!answered(product) || product.size() == i64{a.size()} * b.size(), "sizes multiply");
}

// A layout, a space, and whatever the command takes as a second argument.
bool run_layout(const std::string& input) {
  const std::pair<std::string, std::string> words = absl::StrSplit(input, absl::MaxSplits(' ', 1));
  const Parsed<Layout> a = parse_layout(words.first);
  if (!a.ok()) return false;
  check_unary(a.value);
  if (const Parsed<Layout> b = parse_layout(words.second); b.ok()) check_binary(a.value, b.value);
  if (const Parsed<Tiler> tiler = parse_tiler(words.second); tiler.ok()) {
    const Layout both = composition(a.value, tiler.value);
    require(!answered(both) || both.rank() == a.value.rank(), "a tiler keeps the modes");
    check_divides(a.value, tiler.value);
  }
  if (const Parsed<int> offset = offset_of(a.value, words.second); offset.ok())
    require(offset.value >= 0 && offset.value < a.value.cosize(), "an offset is in the layout");
  if (const auto extents = parse_integers(words.second); extents.ok())
    check_complement(a.value, extents.value.at(0));
  return true;
}

bool run_tuning_table(const std::string& input) {
  const std::string path = file_with("table", input);
  const absl::StatusOr<TuningEntries> entries = detail::read_tuning_table(path);
  if (!accepted(entries)) {
    require(absl::IsDataLoss(entries.status()) || absl::IsFailedPrecondition(entries.status()) ||
                input.empty(),
            "a table that is refused is damaged, newer, or no table");
    return false;
  }
  for (const auto& [key, entry] : *entries)
    require(entry.microseconds.value_or(0) >= 0, "a time is not negative");
  require_ok(value_of(detail::LockedTuningTable::lock(path)).write(*entries));
  require(value_of(detail::read_tuning_table(path)) == *entries, "a table repeats");
  return true;
}

// Lines of `NAME=VALUE`.
bool run_options(const std::string& input) {
  OptionText text;
  for (const absl::string_view line : absl::StrSplit(input, '\n'))
    text.insert(std::pair<std::string, std::string>(absl::StrSplit(line, absl::MaxSplits('=', 1))));
  const absl::StatusOr<ModuleOptions> options = parse_options(text);
  if (!accepted(options)) return false;
  require_ok(detail::check_options(*options));
  require(value_of(parse_options(to_text(*options), detail::default_options())) == *options,
          "options repeat");
  for (const auto& [name, value] : to_text(*options))
    require(text.contains(name) || value == "unset", "only what is named is set");
  return true;
}

// No edit gets past the checksum, so the input is also tried with a true footer. The binary is what
// stands before its first zero byte.
bool run_cache_entry(const std::string& input) {
  const auto read = [](const std::string& bytes) {
    return detail::read_entry(file_with("entry", bytes), "key");
  };
  const std::string binary = input.substr(0, input.find('\0'));
  const std::string digest = detail::digest_of({binary, input.substr(binary.size())});
  std::string sealed =
      absl::StrFormat("%s\ntilepipe-entry 1 %012d %s\n", input, binary.size(), digest);
  if (const auto bare = read(input)) require(input.starts_with(bare->binary), "no made-up binary");
  std::optional<detail::CacheEntry> entry = read(sealed);
  if (!entry) return false;
  require(entry->binary == binary, "the binary is as stored");

  const std::string path = fresh_path("copy");
  require_ok(detail::write_entry(path, *entry));
  const detail::CacheEntry copy = detail::read_entry(path, "key").value();
  require(copy.binary == binary && copy.log == entry->log && copy.linked == entry->linked &&
              copy.tools == entry->tools,
          "an entry repeats");
  require(!detail::read_entry(path, "other"), "an entry has one key");

  const size_t noise = std::hash<std::string>()(input);
  const size_t at = noise / 8 % sealed.size();
  sealed[at] = static_cast<char>(sealed[at] ^ (1 << noise % 8));
  require(!read(sealed), "any flipped bit is noticed");
  return true;
}

std::vector<std::string> words(const char* text) { return absl::StrSplit(text, ' '); }

std::string table(const std::string& entries) {
  return R"({"format": "tilepipe tuning table", "version": 1, "entries": [)" + entries + "]}";
}

}  // namespace

std::vector<Target> text_targets() {
  using namespace std::string_literals;
  const std::string entry =
      R"({"kernel": "k", "problem": "8x8", "target": "t", "compiler": "c", "kernel_hash": "0",)"
      R"( "configs_hash": "1", "config": "BLOCK=64", "microseconds": )";
  return {
      {"layout",
       run_layout,
       {"(2,(3,4)):(1,(2,6)) (4,3):(3,1)", "(128,64):(64,1) [64:1;(2,4):(1,8)]", "24:2 4:2",
        "((2,2),(4,2)):((1,16),(2,8)) ((1,1),5)", "(4,2):(1,8) 64",
        "(65536,32767):(32767,1) (2,(1,4)):(0,(7,2))",
        "(((((((((((((((2,2))))))))))))))):(((((((((((((((1,4))))))))))))))) 2:1"},
       words("( ) , : ; [ ] ,1 ,2 (2,2) (1,(4,0)) ;1:0")},
      {"tuning_table",
       run_tuning_table,
       {table(""), table(entry + "12.5}"), table(entry + "null}, " + entry + "3}")},
       words(R"(null true 1e999 -0.0 1e-320 version entries config \u0000 \ud800 \" [ { , -)")},
      {"options",
       run_options,
       {"max_unroll=16\nfast_math=true\nmode=debug", "deterministic=run-to-run\nblock_dim=128",
        "cpu_compiler_flags=-O1 -g\ncuda_output=unset\noptimization_level=3"},
       words("unset false PTX gpu_to_gpu lineinfo strip_hash deterministic_max_records = + \n \t")},
      {"cache_entry",
       run_cache_entry,
       {"binary\0\nkey\ntools\none\ttwo\nthe log\nof 2 lines"s, "\0\nkey\n\n\n"s},
       {"\n", "\t", "\0"s, "key",
        "\ntilepipe-entry 1 000000000004 0123456789abcdef0123456789abcdef\n"}},
  };
}

}  // namespace tilepipe::fuzz
