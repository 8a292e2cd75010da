// What NVRTC makes of the sparse kernels. None of it needs a GPU.
#include <algorithm>
#include <regex>

#include <tilepipe/ops/default_kernels.h>
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/gemm/detail/plan.h>
#include <tilepipe/ops/gemm/sparse.h>

#include "tests/support/machine_code.h"

namespace tilepipe::testing {
namespace {

using enum DType;
using enum MetadataWay;

constexpr const char* kArch = "sm_90a";
constexpr EpilogueConfig kScalesAndBias{.a_scale = EpilogueConfig::Scales::kEachRow,
                                        .b_scale = EpilogueConfig::Scales::kEachRow,
                                        .bias = {true, kBf16}};

GemmConfig given(DType input, Schedule schedule = Schedule::kSwapped, DType output = kBf16,
                 const EpilogueConfig& epilogue = {}) {
  return {.input = input,
          .output = output,
          .summing = input == kE4m3 ? Summing::kPromoted : Summing::kTensorCores,
          .epilogue = epilogue,
          .schedule = schedule};
}

detail::GemmProblem problem_of(const GemmConfig& config, MetadataWay way, i64 m = 4096) {
  return {.family = &detail::kSparseFamily,
          .given = config,
          .metadata = way,
          .m = m,
          .n = 4096,
          .k = 4096,
          .sms = 132};
}

KernelSpec kernel_for(const GemmConfig& config, MetadataWay way, GemmTiling pinned, i64 m = 4096) {
  detail::GemmProblem problem = problem_of(config, way, m);
  problem.pinned = pinned;
  return kernel_of(problem, must(rank_plans(problem))[0].plan.config);
}

TEST_CASE("each kind of sparse product has no local memory and no serialized wgmma") {
  GemmConfig strided = given(kE4m3);
  strided.tma_operands = strided.tma_output = false;
  const EpilogueConfig residual{
      .bias = {true, kBf16}, .activation = Activation::kGelu, .residual = {true, kBf16}};
  EpilogueConfig scaled_residual = kScalesAndBias;
  scaled_residual.residual = {true, kBf16};
  for (const KernelSpec& kernel :
       {kernel_for(given(kBf16), kPacked, {.tile_m = 256}),
        kernel_for(given(kBf16, Schedule::kSwapped, kBf16, residual), kNatural, {}),
        kernel_for(given(kE4m3, Schedule::kSwapped, kBf16, scaled_residual), kPacked, {}),
        kernel_for(given(kF16), kNatural, {.tile_m = 192, .tile_n = 256}),
        kernel_for(given(kE4m3, Schedule::kSwapped, kBf16, kScalesAndBias), kNatural,
                   {.tile_m = 256}),
        kernel_for(given(kE4m3, Schedule::kCooperative, kBf16, kScalesAndBias), kPacked,
                   {.tile_n = 256}),
        kernel_for(given(kI8, Schedule::kCooperative, kI32), kNatural, {.tile_n = 256}),
        kernel_for(given(kTf32, Schedule::kSwapped, kF32), kPacked, {.tile_m = 256}),
        kernel_for(given(kBf16), kNatural, {.tile_n = 64, .split_k = 2}, 16),
        kernel_for(given(kE4m3), kPacked, {.tile_n = 128, .split_k = 4}, 128),
        kernel_for(given(kBf16), kThreads, {}), kernel_for(strided, kThreads, {})}) {
    check_clean(kArch, kernel);
  }
}

TEST_CASE("a small tile still launches with all the registers that its roles share out") {
  // With fewer, setmaxnreg would wait for ever.
  const KernelSpec kernel = kernel_for(given(kBf16), kPacked, {.tile_m = 16, .tile_n = 128}, 16);
  CHECK(absl::StrContains(compiled(kArch, kernel).log, "Used 168 registers"));
}

TEST_CASE("the conversions have no local memory, and are among the default kernels") {
  const std::vector<KernelSpec> defaults =
      must(default_kernels(kArch, {.families = {KernelFamily::kSparse}, .all_types = true}));
  const auto is_default = [&](const KernelSpec& kernel) {
    return std::ranges::count(defaults, kernel.type, &KernelSpec::type) == 1;
  };
  for (const DType type : {kE4m3, kBf16, kF32}) {
    for (const KernelSpec& kernel : conversion_kernels(Format::sparse(type))) {
      check_clean(kArch, kernel);
      CHECK(is_default(kernel));
    }
  }
  CHECK(is_default(kernel_for(given(kBf16), kPacked, {})));
  CHECK(is_default(kernel_for(given(kE4m3), kNatural, {}, 1)));
}

TEST_CASE("every tile is as clean, for each type and way" * doctest::test_suite("exhaustive")) {
  for (const Schedule form : {Schedule::kSwapped, Schedule::kCooperative}) {
    for (const GemmConfig& config : {given(kBf16, form), given(kE4m3, form, kBf16, kScalesAndBias),
                                     given(kI8, form, kI32), given(kTf32, form, kF32)}) {
      for (const MetadataWay way : {kPacked, kNatural, kThreads}) {
        const detail::GemmProblem problem = problem_of(config, way);
        for (const detail::GemmPlan& plan : problem.family->candidates(problem))
          check_clean(kArch, kernel_of(problem, plan.config));
      }
    }
  }
}

// ptxas does not see to it that a metadata register keeps its value until its MMA has ended.
void check_metadata_is_left_alone(const Lines& loop) {
  const std::regex mma(R"(GMMA\.SP.*, (R\d+)(, 0x\d)?(, gsb0)? ;)");
  Lines in_use;
  for (const std::string& line : loop) {
    std::smatch match;
    if (absl::StrContains(line, "GMMA.")) {
      REQUIRE_MESSAGE(std::regex_search(line, match, mma), line);
      in_use.push_back(match.str(1));
    } else if (absl::StrContains(line, "WARPGROUP.DEPBAR.LE gsb0, 0x0")) {
      in_use.clear();
    } else {
      for (const std::string& name : in_use)
        CHECK_MESSAGE(!absl::StrContains(line, " " + name + ","), line);
    }
  }
  CHECK(in_use.empty());
}

TEST_CASE("the main loops hold nothing but their work" * doctest::test_suite("disassembly")) {
  for (const auto& [kernel, expected] :
       {std::pair{kernel_for(given(kBf16), kPacked, {.tile_m = 256}), "BLFMMWA"},
        {kernel_for(given(kBf16), kNatural, {.tile_m = 256}), "BLLFMMWA"},
        {kernel_for(given(kBf16), kPacked, {.tile_m = 192, .tile_n = 256}), "BLLFMMMMWA"},
        {kernel_for(given(kE4m3), kPacked, {.tile_m = 256}), "BLLFMMWFMMWA"},
        {kernel_for(given(kBf16), kPacked, {.tile_n = 64}, 16), "BLLLLFMMMMMMMMWA"}}) {
    const std::string type = kernel.type;
    INFO(type);
    const Lines loop = main_loop_in(listing_of(kArch, kernel));
    // There must be no Division, and no move to a uniform Register.
    CHECK_EQ(letters_of(loop, {{"MUFU", 'D'}, {"R2UR", 'R'}}), std::string(expected));
    check_metadata_is_left_alone(loop);
  }
}

}  // namespace
}  // namespace tilepipe::testing
