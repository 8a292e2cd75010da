// Checks a call, and finds the family of kernels that serves it.
#pragma once

#include <tilepipe/ops/gemm/detail/family.h>

namespace tilepipe::detail {

// Null if no kernel multiplies those formats on `arch`, or with an empty one on any.
const GemmFamily* family_for(Format a, Format b, const std::string& arch);

absl::StatusOr<CheckedGemm> check_call(const GemmCall& call, const std::string& arch,
                                       int device_sms);

}  // namespace tilepipe::detail
