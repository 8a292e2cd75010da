#include <algorithm>
#include <array>
#include <charconv>

#include <tilepipe/runtime/sim/ptx/constants.h>

namespace tilepipe::sim::ptx {
namespace {

template <class T, class... Base> bool read_whole(std::string_view text, T& value, Base... base) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base...);
  return error == std::errc() && end == text.end();
}

std::optional<Operand> literal_of(std::string_view text) {
  const char prefix = text.size() > 2 && text[0] == '0' ? static_cast<char>(text[1] | ' ') : ' ';
  u64 bits = 0;
  if (prefix == 'f' || prefix == 'd') {
    if (!read_whole(text.substr(2), bits, 16)) return std::nullopt;
    return Operand{Operand::Kind::kFloat, {}, static_cast<i64>(bits), prefix == 'f'};
  }
  if (text.ends_with('U')) text.remove_suffix(1);
  const bool is_integer = prefix == 'x'   ? read_whole(text.substr(2), bits, 16)
                          : prefix == 'b' ? read_whole(text.substr(2), bits, 2)
                                          : read_whole(text, bits, text[0] == '0' ? 8 : 10);
  if (is_integer) return Operand{Operand::Kind::kInteger, {}, static_cast<i64>(bits)};
  double value = 0;
  if (text.find_first_of(".eE") == std::string_view::npos || !read_whole(text, value))
    return std::nullopt;
  return Operand{Operand::Kind::kFloat, {}, bit_cast<i64>(value)};
}

// By their first character, from the loosest to the tightest. A shift has its character twice.
constexpr std::array<std::string_view, 6> kOperators{"|", "^", "&", "<>", "+-", "*/%"};

int tightness_of(const Token& token) {
  if (token.text.size() != 1 || token.kind == Token::Kind::kString) return -1;
  const auto* found = std::ranges::find_if(
      kOperators, [&](std::string_view each) { return each.find(token.text[0]) != each.npos; });
  return found == kOperators.end() ? -1 : static_cast<int>(found - kOperators.begin());
}

// A value is unsigned if its literal says so or is too large, and then so is what it is part of.
struct Term {
  Operand value;
  bool is_unsigned = false;
};

Term applied(const Token& operation, const Term& left, const Term& right) {
  if (left.value.kind != Operand::Kind::kInteger || right.value.kind != Operand::Kind::kInteger)
    throw Malformed{operation.line, "a constant expression has a float; only integers are taken"};
  const auto a = static_cast<u64>(left.value.integer);
  const auto b = static_cast<u64>(right.value.integer);
  const char symbol = operation.text[0];
  const bool is_shift = symbol == '<' || symbol == '>';
  const bool is_unsigned = left.is_unsigned || (right.is_unsigned && !is_shift);
  if (b == 0 && (symbol == '/' || symbol == '%'))
    throw Malformed{operation.line, "a constant expression divides by zero"};
  const u64 result = [&]() -> u64 {
    switch (symbol) {
      case '|': return a | b;
      case '^': return a ^ b;
      case '&': return a & b;
      case '<': return b < 64 ? a << b : 0;
      case '>':
        if (is_unsigned) return b < 64 ? a >> b : 0;
        return left.value.integer >> std::min<u64>(b, 63);
      case '+': return a + b;
      case '-': return a - b;
      case '*': return a * b;
      case '%': return a % b;
      default:
        if (is_unsigned) return a / b;
        return right.value.integer == -1 ? 0 - a : left.value.integer / right.value.integer;
    }
  }();
  return {{Operand::Kind::kInteger, {}, static_cast<i64>(result)}, is_unsigned};
}

Term parse_expression(Lexer& in, int least_tightness, int depth);

Term parse_factor(Lexer& in, int depth) {
  check_depth(in, depth);
  if (in.accept("+")) return parse_factor(in, depth + 1);
  if (in.accept("(")) {
    Term inner = parse_expression(in, 0, depth + 1);
    in.expect(")");
    return inner;
  }
  if (const Token first = in.peek(); in.accept("~")) {
    return applied({Token::Kind::kSymbol, "^", first.line}, parse_factor(in, depth + 1),
                   {{Operand::Kind::kInteger, {}, -1}, true});
  }
  if (in.accept("-")) {
    Term term = parse_factor(in, depth + 1);
    const auto bits = static_cast<u64>(term.value.integer);
    const u64 sign = u64{1} << (term.value.single ? 31 : 63);
    term.value.integer =
        static_cast<i64>(term.value.kind == Operand::Kind::kFloat ? bits ^ sign : 0 - bits);
    return term;
  }
  std::optional<Operand> literal;
  if (in.peek().kind == Token::Kind::kNumber) literal = literal_of(in.peek().text);
  if (!literal) in.fail("an operand");
  return {*literal, in.take().text.ends_with('U') || literal->integer < 0};
}

Term parse_expression(Lexer& in, int least_tightness, int depth) {
  Term left = parse_factor(in, depth);
  while (tightness_of(in.peek()) >= least_tightness) {
    const Token operation = in.take();
    if (operation.text == "<" || operation.text == ">") in.expect(operation.text);
    left = applied(operation, left, parse_expression(in, tightness_of(operation) + 1, depth + 1));
  }
  return left;
}

}  // namespace

void check_depth(const Lexer& in, int depth) {
  if (depth > kMaxNesting) throw Malformed{in.peek().line, "brackets nest more than 64 deep"};
}

Operand parse_constant(Lexer& in, int depth) { return parse_expression(in, 0, depth).value; }

}  // namespace tilepipe::sim::ptx
