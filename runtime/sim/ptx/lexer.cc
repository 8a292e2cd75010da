#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/ptx/lexer.h>
#include <tilepipe/runtime/sim/ptx/syntax.h>

namespace tilepipe::sim::ptx {
namespace {

// Each token can take a hundred times its text in memory.
constexpr int kMaxTokens = 1 << 24;

bool is_in_name(char c) { return absl::ascii_isalnum(c) || c == '_' || c == '$' || c == '%'; }

}  // namespace

Token Lexer::take() {
  const Token token = next_;
  advance();
  return token;
}

bool Lexer::accept(std::string_view text) {
  if (next_.text != text || next_.kind == Token::Kind::kString) return false;
  advance();
  return true;
}

void Lexer::expect(std::string_view text) {
  if (!accept(text)) fail(absl::StrFormat("'%s'", std::string(text)));
}

std::string_view Lexer::expect(Token::Kind kind, const char* what) {
  if (next_.kind != kind) fail(what);
  return take().text;
}

void Lexer::fail(const std::string& expected) const {
  const std::string found =
      next_.kind == Token::Kind::kEnd
          ? "the text ends"
          : "there is '" + absl::CEscape(std::string(next_.text.substr(0, 40))) + "'";
  throw Malformed{next_.line, absl::StrFormat("%s where %s should be", found, expected)};
}

void Lexer::skip_space() {
  while (!rest_.empty()) {
    size_t length = 1;
    if (rest_.starts_with("// ") && rest_.substr(3).starts_with(kAnnotation)) {
      length = 3;
    } else if (rest_.starts_with("//")) {
      if (rest_.starts_with("// begin inline asm")) in_asm_ = true;
      if (rest_.starts_with("// end inline asm")) in_asm_ = false;
      length = std::min(rest_.find('\n'), rest_.size());
    } else if (rest_.starts_with("/*")) {
      const size_t end = rest_.find("*/", 2);
      if (end == std::string_view::npos) throw Malformed{line_, "a comment never ends"};
      length = end + 2;
    } else if (!absl::ascii_isspace(rest_[0])) {
      return;
    }
    line_ += static_cast<int>(std::ranges::count(rest_.substr(0, length), '\n'));
    rest_.remove_prefix(length);
  }
}

// An opcode takes in its modifiers, but each dot starts a new directive.
size_t Lexer::length_of_word() const {
  const bool decimal = next_.kind == Token::Kind::kNumber &&
                       !(rest_.size() > 1 && rest_[0] == '0' && absl::ascii_isalpha(rest_[1]));
  size_t length = 1;
  while (length < rest_.size()) {
    const char c = rest_[length];
    const bool exponent_sign =
        decimal && (c == '-' || c == '+') && absl::ascii_tolower(rest_[length - 1]) == 'e';
    if (rest_.substr(length).starts_with("::")) {
      length += 2;
    } else if (is_in_name(c) || exponent_sign ||
               (c == '.' && next_.kind != Token::Kind::kDirective)) {
      ++length;
    } else {
      break;
    }
  }
  return length;
}

void Lexer::advance() {
  using enum Token::Kind;
  skip_space();
  next_ = {kEnd, {}, line_, in_asm_};
  if (rest_.empty()) return;
  if (++tokens_ > kMaxTokens) throw Malformed{line_, "the text has more than 2^24 tokens"};
  const char first = rest_[0];
  if (first == '"') {
    size_t end = rest_.find_first_of("\"\n\\", 1);
    while (end < rest_.size() - 1 && rest_[end] == '\\' && rest_[end + 1] != '\n')
      end = rest_.find_first_of("\"\n\\", end + 2);
    if (end == std::string_view::npos || rest_[end] != '"')
      throw Malformed{line_, "a string never ends"};
    next_ = {kString, rest_.substr(1, end - 1), line_};
    rest_.remove_prefix(end + 1);
    return;
  }
  next_.kind = absl::ascii_isdigit(first) ? kNumber
               : first == '.'             ? kDirective
               : is_in_name(first)        ? kWord
                                          : kSymbol;
  next_.text = rest_.substr(0, next_.kind == kSymbol ? 1 : length_of_word());
  rest_.remove_prefix(next_.text.size());
}

}  // namespace tilepipe::sim::ptx
