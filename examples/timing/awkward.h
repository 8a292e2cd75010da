// Ordinary products whose sizes, layouts or steps are not what the kernels like best. The suite
// "awkward" times them, and "counts" counts their instructions.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "problem.h"

namespace tilepipe::timing {

struct Awkward {
  using Sizes = std::array<i64, 3>;  // M, N and K

  // What is awkward about it.
  enum class Kind : u8 { kOperand, kOutput, kExperts, kScales, kStep };

  std::string name;
  Kind kind;
  Shape shape;
  // For counting. The sizes over which its extra work is spread stay as they are, or nearly, and
  // the SMs are few enough that the tile stays too.
  Sizes counted;
  int sms = 4;
  std::optional<Sizes> small = {};  // For the few that `--small` runs.

  Shape resized(const Sizes& sizes) const;
};

std::vector<Awkward> awkward_inputs();

// The nearest sizes and layouts that TMA addresses, with no step and no idle expert.
Shape round_neighbour(Shape shape);

struct Nearest {
  Shape shape;
  std::string change;  // Empty if cuBLASLt is asked for just the same.
};

Nearest nearest_for_cublaslt(const Shape& shape);

}  // namespace tilepipe::timing
