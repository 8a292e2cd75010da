// libmathdx's C interface, which is declared here because its packages have no headers.
#pragma once

#include <map>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include <tilepipe/layout/base.h>

namespace tilepipe::detail {

// One device function to generate. Operators and traits go by the library's numbers.
struct MathdxDescriptor {
  std::string prefix;  // "cublasdx", "cusolverdx" or "cufftdx"
  std::string symbol;
  std::map<int, std::vector<long long>> operators;
  // Generation fails if a trait, such as the shared memory that it needs, is above its limit. Each
  // entry has the traits by which different versions tell the same, and the first known one counts.
  std::vector<std::map<int, long long>> limits = {};
};

// Changes with the library, which is not opened for this. Empty if there is none.
const std::string& mathdx_identity();

// These keep their results in the kernel cache, since one takes seconds.
absl::StatusOr<std::string> mathdx_lto_ir(const MathdxDescriptor& descriptor);
// The fatbin that every solver's function calls into.
absl::StatusOr<std::string> mathdx_solver_fatbin(const MathdxDescriptor& any_solver);

}  // namespace tilepipe::detail
