// The literals of PTX, and its constant expressions of integers.
#pragma once

#include <tilepipe/runtime/sim/ptx/lexer.h>
#include <tilepipe/runtime/sim/ptx/syntax.h>

namespace tilepipe::sim::ptx {

// Of braces, brackets and operators.
inline constexpr int kMaxNesting = 64;
void check_depth(const Lexer& in, int depth);

// Reads a float, or an expression such as `(1 << 4) + 3`. `depth` is the nesting around it.
Operand parse_constant(Lexer& in, int depth);

}  // namespace tilepipe::sim::ptx
