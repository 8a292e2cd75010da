#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/sim/ptx/constants.h>
#include <tilepipe/runtime/sim/ptx/syntax.h>

namespace tilepipe::sim::ptx {
namespace {

using enum Token::Kind;

constexpr size_t kMaxTextBytes = size_t{256} << 20;
constexpr size_t kMaxParams = 8192;
constexpr size_t kMaxPathBytes = 4096;
constexpr int kMaxInlining = 1024;
constexpr i64 kMaxCount = i64{1} << 30;  // Of a variable's bytes, and any other count.

// As a compiler escapes it, but safe to print.
std::string file_name(std::string_view quoted) {
  std::string name;
  if (!absl::CUnescape({quoted.data(), quoted.size()}, &name)) name = quoted;
  std::ranges::replace_if(name, absl::ascii_iscntrl, '?');
  return name;
}

class Parser {
 public:
  explicit Parser(Syntax& syntax) : syntax_(syntax), in_(syntax.text) {}

  void parse_module() {
    in_.expect(".version");
    in_.expect(kNumber, "a version");
    in_.expect(".target");
    syntax_.target = in_.expect(kWord, "a target");
    while (in_.accept(",")) syntax_.debug |= in_.expect(kWord, "an option") == "debug";
    in_.expect(".address_size");
    in_.expect("64");
    while (in_.peek().kind != kEnd) parse_top_level();
  }

 private:
  void parse_top_level() {
    if (in_.accept(".file")) {
      std::string& name = syntax_.files[count()];
      name = file_name(in_.expect(kString, "a file's name"));
      if (in_.peek().kind == kString) {  // That was its folder.
        const std::string own = file_name(in_.take().text);
        name = own.starts_with('/') ? own : name + "/" + own;
      }
      if (name.size() > kMaxPathBytes)
        throw Malformed{in_.peek().line, "a file's name is over 4096 bytes"};
      while (in_.accept(",")) in_.expect(kNumber, "a number");
    } else if (in_.accept(".section")) {
      while (!in_.accept("}")) skip("'}'");
    } else if (in_.accept(".pragma")) {
      skip_statement();
    } else {
      const bool external = in_.accept(".extern");
      std::ignore = in_.accept(".visible") || in_.accept(".weak") || in_.accept(".common");
      if (in_.peek().text == ".entry" || in_.peek().text == ".func") return parse_function();
      for (Variable& variable : parse_declaration()) {
        variable.external = external;
        module_bytes_ += external ? 0 : variable.bytes;
        if (module_bytes_ > kMaxCount)
          throw Malformed{in_.peek().line, "the module's variables are over 1 GiB"};
        syntax_.variables[variable.name] = std::move(variable);
      }
    }
  }

  void parse_function() {
    Function function;
    function.is_entry = in_.take().text == ".entry";
    skip_attribute();
    if (!function.is_entry) function.results = parse_params();
    function.name = in_.expect(kWord, "a function's name");
    function.params = parse_params();
    while (in_.peek().kind == kDirective) {
      if (in_.accept(".pragma")) {
        skip_statement();
        continue;
      }
      std::vector<i64>& numbers = function.directives[in_.take().text.substr(1)];
      while (in_.peek().kind == kNumber || in_.accept(",")) numbers.push_back(count());
    }
    if (in_.accept(";")) {
      syntax_.functions.try_emplace(function.name, function);
      return;
    }
    in_.expect("{");
    location_ = -1;
    parse_scope(function, -1, 0);
    syntax_.functions[function.name] = std::move(function);
  }

  std::vector<Variable> parse_params() {
    std::vector<Variable> params;
    if (!in_.accept("(") || in_.accept(")")) return params;
    do {
      if (params.size() == kMaxParams)
        throw Malformed{in_.peek().line, "a function has more than 8192 params"};
      params.push_back(parse_declarator(parse_attributes()));
    } while (in_.accept(","));
    in_.expect(")");
    return params;
  }

  void parse_scope(Function& function, int parent, int depth) {
    check_depth(in_, depth);
    const auto index = static_cast<int>(function.scopes.size());
    function.scopes.push_back({parent});
    while (!in_.accept("}")) {
      if (in_.accept("{")) {
        parse_scope(function, index, depth + 1);
      } else if (const bool in_asm = in_.peek().in_asm; in_.accept(".loc")) {
        parse_location(in_asm);
      } else if (in_.accept(".pragma")) {
        skip_statement();
      } else if (in_.peek().kind == kDirective) {
        for (Variable& variable : parse_declaration())
          function.scopes[index].variables[variable.name] = std::move(variable);
      } else {
        parse_statement(function, index);
      }
    }
  }

  void parse_statement(Function& function, int scope) {
    Statement statement{{}, {}, {}, in_.peek().line, location_, scope};
    if (in_.accept("@")) {
      const bool negated = in_.accept("!");
      statement.guard = Operand{.name = in_.expect(kWord, "a predicate"), .negated = negated};
    }
    statement.opcode = in_.expect(kWord, "an instruction");
    if (!statement.guard && in_.accept(":")) return parse_label(function, scope, statement.opcode);
    takes_lists_ = statement.opcode.starts_with("call");
    statement.operands = parse_operands(";", 0);
    takes_lists_ = false;
    function.statements.push_back(std::move(statement));
  }

  void parse_label(Function& function, int scope, std::string_view name) {
    if (in_.accept(".branchtargets")) {
      function.scopes[scope].branch_targets[name] = parse_operands(";", 0);
    } else if (in_.accept(".callprototype") || in_.accept(".calltargets")) {
      skip_statement();
    } else {
      function.scopes[scope].labels[name] = function.statements.size();
    }
  }

  // A `.loc` names the place where it was inlined by its position, which an earlier one has had.
  // Within an `asm`, LLVM adds the line of the asm's text to that of the source, so there it is
  // wrong.
  void parse_location(bool in_asm) {
    const Position position = parse_position();
    Location location{get<0>(position), get<1>(position)};
    while (in_.accept(",")) {
      if (in_.accept("inlined_at")) {
        const auto caller = latest_at_.find(parse_position());
        if (caller != latest_at_.end() && syntax_.locations[caller->second].depth < kMaxInlining) {
          location.caller = caller->second;
          location.depth = syntax_.locations[caller->second].depth + 1;
        }
      } else {
        in_.expect("function_name");
        skip("a label");
        if (in_.accept("+")) count();
      }
    }
    if (in_asm) return;
    latest_at_[position] = location_ = static_cast<int>(syntax_.locations.size());
    syntax_.locations.push_back(location);
  }
  using Position = std::tuple<int, int, int>;
  Position parse_position() { return {count(), count(), count()}; }

  std::vector<Variable> parse_declaration() {
    const Variable shared = parse_attributes();
    std::vector<Variable> variables;
    do {
      variables.push_back(parse_declarator(shared));
    } while (in_.accept(","));
    in_.expect(";");
    return variables;
  }

  Variable parse_attributes() {
    static const std::map<std::string_view, Space> kSpaces{
        {".reg", Space::kRegister},  {".global", Space::kGlobal}, {".const", Space::kConstant},
        {".shared", Space::kShared}, {".local", Space::kLocal},   {".param", Space::kParam}};
    const auto space = kSpaces.find(in_.peek().text);
    if (space == kSpaces.end()) in_.fail("a declaration");
    in_.take();
    Variable variable{.name = {}, .space = space->second};
    u32 lanes = 1;
    while (in_.peek().kind == kDirective) {
      if (skip_attribute()) continue;
      if (in_.accept(".ptr")) {  // What follows is of the memory that it points to.
        if (kSpaces.contains(in_.peek().text)) in_.take();
        if (in_.accept(".align")) count();
      } else if (in_.accept(".align")) {
        variable.alignment = count();
      } else if (in_.peek().text == ".v2" || in_.peek().text == ".v4") {
        lanes = in_.take().text[2] - '0';
      } else {
        variable.type = find_type(in_.peek().text.substr(1));
        if (variable.type == nullptr) in_.fail("a type");
        in_.take();
      }
    }
    if (variable.type == nullptr) in_.fail("a type");
    if (!std::has_single_bit(variable.alignment) || variable.alignment > 4096)
      throw Malformed{in_.peek().line, "an alignment is no power of two up to 4096"};
    variable.bytes = lanes * variable.type->bytes();
    variable.alignment = std::max(variable.alignment, static_cast<u32>(variable.bytes));
    return variable;
  }

  Variable parse_declarator(Variable variable) {
    variable.name = in_.expect(kWord, "a name");
    if (in_.accept("<")) {
      variable.range = count();
      in_.expect(">");
    }
    while (in_.accept("[")) {
      const Token size = in_.peek();
      variable.bytes *= size.text == "]" ? 0 : checked_count(parse_constant(in_, 0), size.line);
      if (variable.bytes > kMaxCount) throw Malformed{in_.peek().line, "a variable is over 1 GiB"};
      in_.expect("]");
    }
    if (!in_.accept("=")) return variable;
    flatten(parse_operand(0), variable.initial);
    const u64 given = variable.initial.size() * variable.type->bytes();
    if (variable.bytes == 0) variable.bytes = given;
    if (given > variable.bytes)
      throw Malformed{in_.peek().line, "a variable has too many initial values"};
    return variable;
  }

  static void flatten(Operand operand, std::vector<Operand>& into) {
    if (operand.kind != Operand::Kind::kVector) return into.push_back(std::move(operand));
    for (Operand& item : operand.items) flatten(std::move(item), into);
  }

  std::vector<Operand> parse_operands(std::string_view end, int depth) {
    std::vector<Operand> operands;
    if (in_.accept(end)) return operands;
    do {
      operands.push_back(parse_operand(depth));
    } while (in_.accept(","));
    in_.expect(end);
    return operands;
  }

  Operand parse_operand(int depth) {
    using Kind = Operand::Kind;
    check_depth(in_, depth);
    if (in_.accept("{")) return {.kind = Kind::kVector, .items = parse_operands("}", depth + 1)};
    if (in_.accept("[")) return {.kind = Kind::kAddress, .items = parse_operands("]", depth + 1)};
    if (takes_lists_ && in_.accept("("))
      return {.kind = Kind::kList, .items = parse_operands(")", depth + 1)};
    Operand operand{.negated = in_.accept("!")};
    if (in_.peek().kind != kWord) {
      Operand constant = parse_constant(in_, depth);
      if (operand.negated) constant = {Kind::kInteger, {}, constant.integer == 0 ? 1 : 0};
      return constant;
    }
    operand.name = in_.take().text;
    // A global variable's generic address is its own.
    if (operand.name == "generic" && in_.accept("(")) {
      operand.name = in_.expect(kWord, "a name");
      in_.expect(")");
    }
    if (in_.accept("|")) return {.kind = Kind::kPair, .items = {operand, parse_operand(depth + 1)}};
    if (in_.accept("+") || in_.peek().text == "-")
      operand.integer = parse_constant(in_, depth).integer;
    return operand;
  }

  // A bare number: in a `.loc` or in `<8>`, what follows it is no operator.
  int count() {
    const Token number = in_.peek();
    if (number.kind != kNumber) in_.fail("a count");
    in_.take();
    Lexer alone(number.text, number.line);
    return checked_count(parse_constant(alone, 0), number.line);
  }
  static int checked_count(const Operand& number, int line) {
    if (number.kind != Operand::Kind::kInteger || number.integer < 0 || number.integer > kMaxCount)
      throw Malformed{line, "a count is no integer from 0 to 2^30"};
    return static_cast<int>(number.integer);
  }

  // Such as `.attribute(.managed)`, which changes nothing on a simulator.
  bool skip_attribute() {
    if (!in_.accept(".attribute")) return false;
    in_.expect("(");
    for (int open = 1; open > 0; skip("')'"))
      open += in_.peek().text == "(" ? 1 : in_.peek().text == ")" ? -1 : 0;
    return true;
  }
  void skip(const char* expected) {
    if (in_.peek().kind == kEnd) in_.fail(expected);
    in_.take();
  }
  void skip_statement() {
    while (!in_.accept(";")) skip("';'");
  }

  Syntax& syntax_;
  Lexer in_;
  int location_ = -1;
  u64 module_bytes_ = 0;
  bool takes_lists_ = false;  // Elsewhere, round brackets are of an expression.
  std::map<Position, int> latest_at_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const Syntax>> parse(std::string text) {
  if (text.size() > kMaxTextBytes)
    return bad_argument("the PTX has %d bytes; the limit is 256 MiB", text.size());
  auto syntax = std::make_shared<Syntax>();
  syntax->text = std::move(text);
  try {
    Parser(*syntax).parse_module();
  } catch (const Malformed& fault) {
    return bad_argument("line %d of the PTX: %s", fault.line, fault.reason);
  }
  return std::shared_ptr<const Syntax>(std::move(syntax));
}

u64 bits_of(const Operand& literal, int bits) {
  const auto own = static_cast<u64>(literal.integer);
  if (literal.kind != Operand::Kind::kFloat || literal.single == (bits <= 32)) return own;
  return literal.single ? bit_cast<u64>(double{bit_cast<float>(static_cast<u32>(own))})
                        : bit_cast<u32>(static_cast<float>(bit_cast<double>(own)));
}

absl::StatusOr<std::vector<u8>> initial_bytes(const Variable& variable,
                                              const std::map<std::string_view, u64>& addresses) {
  std::vector<u8> bytes(variable.bytes);
  const u32 width = variable.type->bytes();
  for (size_t i = 0; i < variable.initial.size(); ++i) {
    const Operand& element = variable.initial[i];
    u64 value = bits_of(element, variable.type->bits);
    if (element.kind != Operand::Kind::kInteger && element.kind != Operand::Kind::kFloat) {
      const auto found = addresses.find(element.name);
      if (found == addresses.end()) {
        return absl::UnimplementedError(
            absl::StrFormat("the initial value of %s is not modelled: it is no number, and no "
                            "address of a global variable",
                            std::string(variable.name)));
      }
      value += found->second;
    }
    std::memcpy(&bytes[i * width], &value, std::min<size_t>(width, sizeof value));
  }
  return bytes;
}

}  // namespace tilepipe::sim::ptx
