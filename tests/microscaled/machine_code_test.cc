// Compiles the microscaled kernels with NVRTC, and reads ptxas's account. None of it needs a GPU.
#include "tests/support/machine_code.h"

#include <algorithm>

#include <absl/strings/match.h>

#include <tilepipe/ops/microscaled/hopper.h>
#include <tilepipe/ops/microscaled/kernels.h>

namespace tilepipe::testing {
namespace {

using enum MicroFormat;

TEST_CASE("the quantisers use no local memory") {
  for (const KernelSpec& kernel : detail::micro_quantize_kernels()) {
    const bool two_levels = absl::StrContains(kernel.type, "kNvFp4");
    if (absl::StrContains(kernel.type, "kBf16")) check_clean("sm_90a", kernel);
    if (two_levels && absl::StrContains(kernel.type, "kF32")) check_clean("sm_100a", kernel);
    if (two_levels && absl::StrContains(kernel.type, "kF16")) check_clean("sm_120a", kernel);
  }
}

TEST_CASE("Hopper's products use no local memory, and keep wgmma asynchronous") {
  const std::vector<KernelSpec> listed = detail::micro_hopper_kernels();
  const auto check_tile = [&](const detail::UnpackingPlan& given, int tokens, bool is_listed) {
    // The last has the most rows or the most slices of K, and so the fewest registers to spare.
    std::vector<detail::UnpackingPlan> plans = detail::unpacking_candidates(given);
    std::erase_if(plans, [&](const auto& plan) { return plan.gemm.tile_m != tokens; });
    const KernelSpec kernel = detail::unpacking_kernel(plans.back());
    CHECK_EQ(std::ranges::count(listed, kernel.type, &KernelSpec::type), is_listed ? 1 : 0);
    check_clean("sm_90a", kernel);
  };
  const GemmConfig two_levels{.epilogue = {.b_scale = EpilogueConfig::Scales::kOne}};
  const GemmConfig experts{.grouping = Grouping::kRows,
                           .epilogue = {.bias = {true, DType::kBf16},
                                        .activation = Activation::kClampedSwiglu,
                                        .gate = Gate::kInterleaved}};
  check_tile({{}, {kMxFp4, true}}, 16, true);
  check_tile({two_levels, {kNvFp4, true}}, 128, true);
  check_tile({two_levels, {kNvFp4}}, 32, true);
  check_tile({{}, {kMxFp8}}, 128, true);
  check_tile({experts, {kMxFp4, true}}, 32, true);
  check_tile({experts, {kMxFp4, true}}, 128, true);
  check_tile({{},
              {.weights = kMxFp4,
               .tma_scales = false,
               .tma_tokens = false,
               .widens_tokens = true,
               .tokens = kMxFp8}},
             128, false);
}

TEST_CASE("every listed kernel compiles as cleanly" * doctest::test_suite("exhaustive")) {
  for (const KernelSpec& kernel : detail::micro_quantize_kernels()) check_clean("sm_90a", kernel);
  for (const KernelSpec& kernel : detail::micro_hopper_kernels()) check_clean("sm_90a", kernel);
}

}  // namespace
}  // namespace tilepipe::testing
