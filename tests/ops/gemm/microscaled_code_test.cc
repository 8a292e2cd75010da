// Compiles the microscaled kernels with NVRTC, and reads ptxas's account. None of it needs a GPU.
#include <algorithm>

#include <absl/strings/match.h>

#include <tilepipe/ops/default_kernels.h>
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/gemm/detail/plan.h>

#include "tests/support/machine_code.h"

namespace tilepipe::testing {
namespace {

using enum MicroFormat;

std::vector<KernelSpec> listed_kernels() {
  return must(
      default_kernels("sm_90a", {.families = {KernelFamily::kMicroscaled}, .all_types = true}));
}

TEST_CASE("the quantisers use no local memory") {
  for (const MicroFormat format : kMicroFormats) {
    for (const KernelSpec& kernel : conversion_kernels(Format::microscaled(format))) {
      const bool two_levels = format == kNvFp4;
      if (absl::StrContains(kernel.type, "kBf16")) check_clean("sm_90a", kernel);
      if (two_levels && absl::StrContains(kernel.type, "kF32")) check_clean("sm_100a", kernel);
      if (two_levels && absl::StrContains(kernel.type, "kF16")) check_clean("sm_120a", kernel);
    }
  }
}

TEST_CASE("Hopper's products use no local memory, and keep wgmma asynchronous") {
  const std::vector<KernelSpec> listed = listed_kernels();
  const auto check_tile = [&](const GemmConfig& given, detail::UnpackingConfig weights, int tokens,
                              bool is_listed) {
    // The last has the most rows or the most slices of K, and so the fewest registers to spare.
    const detail::GemmProblem problem{
        .family = &detail::kUnpackingFamily, .given = given, .unpacking = weights};
    std::vector<detail::GemmPlan> plans = problem.family->candidates(problem);
    std::erase_if(plans, [&](const auto& plan) { return plan.config.tile_m != tokens; });
    const KernelSpec kernel = kernel_of(problem, plans.back().config);
    CHECK_EQ(std::ranges::count(listed, kernel.type, &KernelSpec::type), is_listed ? 1 : 0);
    check_clean("sm_90a", kernel);
  };
  const GemmConfig two_levels{.epilogue = {.b_scale = EpilogueConfig::Scales::kOne}};
  const GemmConfig experts{.grouping = Grouping::kRows,
                           .epilogue = {.bias = {true, DType::kBf16},
                                        .activation = Activation::kClampedSwiglu,
                                        .gate = Gate::kInterleaved}};
  check_tile({}, {kMxFp4, true}, 16, true);
  check_tile(two_levels, {kNvFp4, true}, 128, true);
  check_tile(two_levels, {kNvFp4}, 32, true);
  check_tile({}, {kMxFp8}, 128, true);
  check_tile(experts, {kMxFp4, true}, 32, true);
  check_tile(experts, {kMxFp4, true}, 128, true);
  check_tile({},
             {.weights = kMxFp4,
              .tma_scales = false,
              .tma_tokens = false,
              .widens_tokens = true,
              .tokens = kMxFp8},
             128, false);
}

TEST_CASE("every listed kernel compiles as cleanly" * doctest::test_suite("exhaustive")) {
  for (const KernelSpec& kernel : listed_kernels()) check_clean("sm_90a", kernel);
}

}  // namespace
}  // namespace tilepipe::testing
