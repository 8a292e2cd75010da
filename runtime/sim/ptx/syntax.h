// PTX text, parsed. It holds what the text says, and knows nothing of what an instruction does.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/sim/ptx/types.h>

namespace tilepipe::sim::ptx {

enum class Space : u8 {
  kGeneric,
  kRegister,
  kGlobal,
  kConstant,
  kShared,  // Of the thread's own block.
  kCluster,
  kLocal,
  kParam
};

struct Operand {
  enum class Kind : u8 {
    kName,  // Plus `integer`.
    kInteger,
    kFloat,
    kVector,   // {a, b}
    kAddress,  // [a + 4], or [map, {x, y}]
    kPair,     // a|b
    kList,     // (a, b)
  };

  Kind kind = Kind::kName;
  std::string_view name = {};
  i64 integer = 0;      // Of a float, its bits.
  bool single = false;  // The float is an f32, and not an f64.
  bool negated = false;
  std::vector<Operand> items = {};
};

struct Variable {
  std::string_view name;
  Space space = Space::kRegister;
  const Type* type = nullptr;
  u64 bytes = 0;  // 0 for an array of unknown size.
  u32 alignment = 1;
  u32 range = 0;  // `%r<8>` declares %r0 to %r7.
  bool external = false;
  std::vector<Operand> initial = {};  // Element by element.
};

// From a `.loc`.
struct Location {
  int file = 0;
  int line = 0;
  int caller = -1;  // The location at which this was inlined.
  int depth = 0;    // Its count of callers.
};

struct Statement {
  std::string_view opcode;
  std::optional<Operand> guard;
  std::vector<Operand> operands;
  int line = 0;  // Of the PTX.
  int location = -1;
  int scope = 0;
};

// A pair of braces.
struct Scope {
  int parent = -1;
  std::unordered_map<std::string_view, Variable> variables = {};
  std::unordered_map<std::string_view, size_t> labels = {};  // To the statement that follows.
  std::unordered_map<std::string_view, std::vector<Operand>> branch_targets = {};
};

struct Function {
  std::string_view name;
  bool is_entry = false;
  std::vector<Variable> params;
  std::vector<Variable> results;
  // Such as "maxntid", with their numbers.
  std::map<std::string_view, std::vector<i64>> directives;
  std::vector<Scope> scopes;  // Empty for a function that is only declared.
  std::vector<Statement> statements;
};

struct Syntax {
  std::string text;  // Which all the views point into.
  std::string_view target;
  bool debug = false;  // Compiled with no optimisation.
  std::map<std::string_view, Variable> variables;
  std::map<std::string_view, Function> functions;
  std::map<int, std::string> files;
  std::vector<Location> locations;
};

// A comment that starts like this is read as an instruction; see runtime/isa/annotate.h.
inline constexpr std::string_view kAnnotation = "tilepipe.";

// Takes up to 256 MiB of text, of 2^24 tokens. The message of an error names its line.
absl::StatusOr<std::shared_ptr<const Syntax>> parse(std::string text);

// A variable's initial bytes. `addresses` has those of the variables that it may point to.
absl::StatusOr<std::vector<u8>> initial_bytes(const Variable& variable,
                                              const std::map<std::string_view, u64>& addresses);
// A literal as a value of a type of so many bits.
u64 bits_of(const Operand& literal, int bits);

}  // namespace tilepipe::sim::ptx
