// Checks that the ops share. Not part of the public interface.
#pragma once

#include <initializer_list>

#include <tilepipe/pipeline/bind.h>

namespace tilepipe::detail {

struct Argument {
  const char* name;
  const TensorRef& tensor;
};

// A matrix of two dimensions, of one of these types.
absl::Status check_argument(Argument argument, std::initializer_list<DType> types);
// `why` ends the sentence: "to match a and b".
absl::Status check_shape(Argument argument, i64 rows, i64 cols, const char* why);
// No two elements of the output may share an address, with each other or with the others.
absl::Status check_output(Argument output, std::initializer_list<Argument> others);

// How a kernel's source spells the type.
const char* spelling_of(DType type);

}  // namespace tilepipe::detail
