// The kernels that reduce and scatter, and users' kernels on them, as NVRTC builds them for Hopper.
#include <tilepipe/ops/reduce/column_sum.h>
#include <tilepipe/ops/scatter/scatter_add.h>

#include "tests/runtime/tuning/fixtures.h"

namespace tilepipe::testing {
namespace {

TEST_CASE("reductions, records and counters compile for a GPU without local memory") {
  std::vector<KernelSpec> kernels = scatter_kernels();
  for (const KernelSpec& kernel : column_sum_kernels()) kernels.push_back(kernel);
  for (const char* type : {"Reserve", "RawAtomics", "PutParts", "Accumulate<f16, Combine::kMin>",
                           "Accumulate<double, Combine::kAdd>"})
    kernels.push_back({test_module(), type});
  const auto built = must(precompile(kernels, "sm_90a", scratch_folder() / "reductions", 1));
  CHECK_EQ(built.size(), kernels.size());
  for (const PrecompiledKernel& kernel : built) {
    CAPTURE(kernel.type);
    CHECK_GT(kernel.registers, 0);
    CHECK_EQ(kernel.spill_bytes + kernel.stack_bytes, 0);
  }
}

}  // namespace
}  // namespace tilepipe::testing
