// Cuts PTX text into tokens.
#pragma once

#include <string>
#include <string_view>

#include <tilepipe/layout/base.h>

namespace tilepipe::sim::ptx {

// Thrown for text that ptxas would refuse as well.
struct Malformed {
  int line = 0;
  std::string reason;
};

struct Token {
  enum class Kind : u8 { kEnd, kWord, kDirective, kNumber, kString, kSymbol };

  Kind kind = Kind::kEnd;
  std::string_view text;  // A string's lacks its quotes.
  int line = 0;
  bool in_asm = false;  // Between the comments that a compiler puts around an `asm` statement.
};

class Lexer {
 public:
  explicit Lexer(std::string_view text, int line = 1) : rest_(text), line_(line) { advance(); }

  const Token& peek() const { return next_; }
  Token take();
  // Takes the next token if it is this one, and no string.
  bool accept(std::string_view text);
  void expect(std::string_view text);
  std::string_view expect(Token::Kind kind, const char* what);
  [[noreturn]] void fail(const std::string& expected) const;

 private:
  void advance();
  void skip_space();
  size_t length_of_word() const;

  std::string_view rest_;
  int line_;
  int tokens_ = 0;
  bool in_asm_ = false;
  Token next_;
};

}  // namespace tilepipe::sim::ptx
