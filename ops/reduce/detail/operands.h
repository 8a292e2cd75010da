// What the ops that reduce and scatter ask of their tensors.
#pragma once

#include <string>

#include <tilepipe/ops/detail/arguments.h>

namespace tilepipe::detail {

// A tensor of any rank, with memory that is aligned to its elements.
absl::Status check_tensor(Argument argument);
// The same, of a type that `isa::combine` takes.
absl::Status check_summable(Argument argument);

// The C++ type of one of those: "float", "bf16", "i64".
std::string element_name(DType type);

i64 element_count(const TensorRef& tensor);
bool is_contiguous(const TensorRef& tensor);
// The bytes from the lowest element to the highest, as a matrix of one row, for `check_output`.
TensorRef span_of(const TensorRef& tensor);

// For a call that is about to allocate and wait. `remedy` is the option that avoids both.
absl::Status refuse_capture(const Stream& stream, const char* op, const char* remedy);

}  // namespace tilepipe::detail
