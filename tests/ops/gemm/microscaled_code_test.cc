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

detail::GemmProblem problem_of(const GemmConfig& given, detail::UnpackingConfig weights,
                               int tokens) {
  return {.family = &detail::kUnpackingFamily,
          .given = given,
          .unpacking = weights,
          .m = tokens,
          .expected_count = tokens};
}

// Tokens x rows / slices of K, then "shared" for multicast and "twice" for two blocks on an SM.
std::string name_of(const GemmConfig& c) {
  return absl::StrFormat("%dx%d/%d%s%s", c.tile_m, c.tile_n, c.cluster_k,
                         c.cluster_n == 2 ? " shared" : "", c.blocks_per_sm == 2 ? " twice" : "");
}

KernelSpec candidate(const GemmConfig& given, detail::UnpackingConfig weights,
                     const std::string& name) {
  const detail::GemmProblem problem = problem_of(given, weights, std::stoi(name));
  const std::vector<detail::GemmPlan> plans = problem.family->candidates(problem);
  const auto found =
      std::ranges::find(plans, name, [](const auto& plan) { return name_of(plan.config); });
  REQUIRE_MESSAGE(found != plans.end(), name);
  return kernel_of(problem, found->config);
}

constexpr GemmConfig kTwoLevels{.epilogue = {.b_scale = EpilogueConfig::Scales::kOne}};
constexpr GemmConfig kExperts{.grouping = Grouping::kRows,
                              .epilogue = {.bias = {true, DType::kBf16},
                                           .activation = Activation::kClampedSwiglu,
                                           .gate = Gate::kInterleaved}};
constexpr detail::UnpackingConfig kByThreads{.weights = kMxFp4,
                                             .tma_scales = false,
                                             .tma_tokens = false,
                                             .widens_tokens = true,
                                             .tokens = kMxFp8};

TEST_CASE("the tilings of the fastest raw kernels are candidates") {
  for (const char* name :
       {"8x128/4 twice", "16x128/4 twice", "64x128/4 shared twice", "128x64/2 shared twice",
        "8x64/2 twice", "16x64/2 twice", "64x64/2 twice", "128x64/2"})
    candidate({}, {kMxFp4, true}, name);
}

TEST_CASE("a product on part of the SMs has one block on each") {
  for (const int tokens : {8, 64, 128}) {
    detail::GemmProblem problem = problem_of({}, {kMxFp4, true}, tokens);
    problem.limits_sms = true;
    for (const detail::GemmPlan& plan : problem.family->candidates(problem))
      CHECK_EQ(plan.config.blocks_per_sm, 1);
  }
}

TEST_CASE("Hopper's products use no local memory, and keep wgmma asynchronous") {
  const std::vector<KernelSpec> listed = listed_kernels();
  const auto check_listed = [&](const KernelSpec& kernel) {
    CHECK_EQ(std::ranges::count(listed, kernel.type, &KernelSpec::type), 1);
    check_clean("sm_90a", kernel);
  };
  // These have the most rows, slices of K or blocks, and so the fewest registers to spare.
  check_listed(candidate({}, {kMxFp4, true}, "16x128/4 twice"));
  check_listed(candidate(kTwoLevels, {kNvFp4, true}, "128x256/1"));
  check_listed(candidate({}, {kMxFp8}, "128x256/1"));
  check_listed(candidate(kExperts, {kMxFp4, true}, "128x256/1"));
  check_clean("sm_90a", candidate(kTwoLevels, {kNvFp4}, "32x128/4 twice"));
  check_clean("sm_90a", candidate(kExperts, {kMxFp4, true}, "32x128/1 twice"));
  check_clean("sm_90a", candidate({}, {kMxFp4, true}, "64x128/4 shared twice"));
  check_clean("sm_90a", candidate({}, kByThreads, "128x256/1"));
}

TEST_CASE("every candidate compiles as cleanly" * doctest::test_suite("exhaustive")) {
  for (const auto& [given, weights] : {std::pair<GemmConfig, detail::UnpackingConfig>{{}, {kMxFp4}},
                                       {kTwoLevels, {kNvFp4, true}},
                                       {kTwoLevels, {.weights = kNvFp4, .scale_windows = true}},
                                       {{}, {kMxFp8}},
                                       {kExperts, {kMxFp4}},
                                       {{}, kByThreads}}) {
    for (const int tokens : {32, 64, 128}) {
      const detail::GemmProblem problem = problem_of(given, weights, tokens);
      for (const detail::GemmPlan& plan : problem.family->candidates(problem))
        check_clean("sm_90a", kernel_of(problem, plan.config));
    }
  }
}

TEST_CASE("every listed kernel compiles as cleanly" * doctest::test_suite("exhaustive")) {
  for (const KernelSpec& kernel : listed_kernels()) check_clean("sm_90a", kernel);
}

}  // namespace
}  // namespace tilepipe::testing
