// Checks that the ops share.
#pragma once

#include <initializer_list>

#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/pipeline/schedule/work.h>

namespace tilepipe::detail {

struct Argument {
  const char* name;
  const TensorRef& tensor;
};

absl::Status check_type(Argument argument, std::initializer_list<DType> types);
// A matrix of two dimensions, of one of these types.
absl::Status check_argument(Argument argument, std::initializer_list<DType> types);
// The same, or a batch of them.
absl::Status check_matrices(Argument argument, std::initializer_list<DType> types);
// `why` ends the sentence: "to match a and b". The first checks only the last two dimensions.
absl::Status check_shape(Argument argument, i64 rows, i64 cols, const char* why);
absl::Status check_shape(Argument argument, const Extents& shape, const char* why);
// No two elements of the output may share an address, with each other or with the others. Each
// has 1 to 3 dimensions.
absl::Status check_output(Argument output, std::initializer_list<Argument> others);

// "sm_90a", for that name or for one of its simulated devices.
absl::StatusOr<std::string> target_of(const std::string& arch);

// How a kernel's source spells them.
const char* spelling_of(DType type);
const char* spelling_of(Grouping grouping);

}  // namespace tilepipe::detail
