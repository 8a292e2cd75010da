// Which formats multiply together, and which to convert two stored operands to.
//
//   TILEPIPE_ASSIGN_OR_RETURN(FormatPair formats, choose_formats({x.format(), weights.format()}));
#pragma once

#include <optional>
#include <string>

#include <tilepipe/ops/formats/format.h>

namespace tilepipe {

// Whether `gemm` multiplies them on `arch`, which is as for `precompile`, or by default on any
// architecture.
bool can_multiply(Format a, Format b, const std::string& arch = "");

// What an A that is stored as `stored` is best multiplied in, by weights of the format `b`.
Format usual_format_of_a(Format stored, Format b);

struct FormatPair {
  Format a;
  Format b;
};

// Weights stay as they are stored if a kernel takes them so, and otherwise become bf16. `both` is a
// format for A and B, or for B alone if tokens cannot have it. `of_a` overrides A's.
absl::StatusOr<FormatPair> choose_formats(FormatPair stored, std::optional<Format> both = {},
                                          std::optional<Format> of_a = {});

}  // namespace tilepipe
