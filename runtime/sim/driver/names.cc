#include <charconv>
#include <cstdlib>
#include <cxxabi.h>
#include <memory>
#include <string_view>

#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include <tilepipe/runtime/sim/driver/names.h>

namespace tilepipe::sim::driver {
namespace {

constexpr size_t kLongestName = 120;
constexpr int kDeepestArguments = 3;

// Takes a name such as N7cutlass6kernel from the front of a symbol.
std::string take_qualified_name(std::string_view& symbol) {
  std::string name;
  const bool nested = symbol.starts_with('N');
  if (nested) symbol.remove_prefix(1);
  // A reference to a scope that came before.
  if (symbol.starts_with("S_")) symbol.remove_prefix(2);
  do {
    size_t length = 0;
    const char* const start = std::from_chars(symbol.begin(), symbol.end(), length).ptr;
    if (length == 0 || length > static_cast<size_t>(symbol.end() - start)) break;
    name += (name.empty() ? "" : "::") + std::string(start, length);
    symbol = {start + length, symbol.end()};
  } while (nested);
  return name;
}

// For a symbol that the demangler gives up on, as it does past 1,024 characters: the kernel's name,
// and that of its first template argument.
std::string outline(std::string_view symbol) {
  symbol.remove_prefix(2);
  std::string kernel = take_qualified_name(symbol);
  if (kernel.empty() || !symbol.starts_with('I')) return kernel;
  symbol.remove_prefix(1);
  const std::string argument = take_qualified_name(symbol);
  return kernel + "<" + argument +
         (!argument.empty() && symbol.starts_with('I') ? "<...>>" : "...>");
}

// Up to its parameters, and with "..." for the template arguments below `depth`.
std::string shortened(std::string_view name, int depth) {
  std::string text;
  int level = 0;
  for (const char each : name) {
    if (each == '(' && level == 0) break;
    if (each == '>') --level;
    if (level <= depth) text += each;
    if (each == '<' && ++level == depth + 1) text += "...";
  }
  return absl::StrReplaceAll(text, {{" >", ">"}});
}

}  // namespace

std::string readable_name(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return symbol;
  const std::unique_ptr<char, decltype(&std::free)> demangled(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  if (demangled == nullptr) {
    const std::string name = outline(symbol);
    return name.empty() ? symbol : name;
  }
  const std::string whole = absl::StrReplaceAll(absl::StripPrefix(demangled.get(), "void "),
                                                {{"(anonymous namespace)::", ""}});
  for (int depth = kDeepestArguments;; --depth) {
    std::string name = shortened(whole, depth);
    if (name.size() <= kLongestName || depth == 0) return name;
  }
}

}  // namespace tilepipe::sim::driver
