// `PromotedMma` in tilings that no product chooses, and its main loop and `UnpackingMma`'s in
// machine code. None of it needs a GPU.
#include <regex>

#include <tilepipe/ops/gemm/detail/launch.h>
#include <tilepipe/ops/gemm/detail/problem.h>

#include "tests/support/machine_code.h"
#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

// By the kernel of `config`, whose output is bf16.
HostTensor product(const DeviceContext& device, const HostFp8& a, const HostFp8& b,
                   const GemmConfig& config) {
  const Fp8Tensor left = must(Fp8Tensor::upload(device, a));
  const Fp8Tensor right = must(Fp8Tensor::upload(device, b));
  const Placed d(device, filled(DType::kBf16, {a.values.shape()[0], b.values.shape()[0]}, NAN));
  const GemmArguments arguments{left, right, d.view()};
  const GemmOptions options;
  const detail::GemmCall call{arguments.a, arguments.b, arguments.d, nullptr, options};
  const detail::CheckedGemm checked = must(detail::check_call(call, "sm_90a", 4));
  const detail::BoundPlan plan(checked.problem, {config}, std::nullopt);
  REQUIRE_OK(must(plan.bind_call(call, checked, device)).launch(device.stream()));
  return d.read();
}

constexpr GemmConfig kLineScaled{
    .input = DType::kE4m3, .summing = Summing::kLineScales, .tile_n = 128};

GemmConfig swapped_config(DType input, int tokens, int rows, int depth, int stages,
                          int blocks_per_sm) {
  return {.input = input,
          .tma_output = tokens > 32,
          .schedule = Schedule::kSwapped,
          .tile_m = tokens,
          .tile_n = rows,
          .depth = depth,
          .stages = stages,
          .cluster_m = 1,
          .cluster_k = 2,
          .output_slots = 1,
          .blocks_per_sm = blocks_per_sm};
}

// The tokens are the role's columns, and the direct epilogue takes any number of them.
GemmConfig line_scaled(int tokens, int stages = 4) {
  GemmConfig config = swapped_config(DType::kE4m3, tokens, 128, 1, stages, 1);
  config.summing = Summing::kLineScales;
  config.tma_output = false;
  return config;
}

TEST_CASE("promotion is exact for narrow tiles, a ring of one stage, and two blocks on an SM") {
  for (const DeviceContext& device : both_simulators("sm90")) {
    for (const GemmConfig& config :
         {line_scaled(80), line_scaled(16, 1), swapped_config(DType::kE4m3, 128, 64, 1, 3, 2)}) {
      for (const i64 k : {128, 1152}) {
        INFO(device.info().name, ": ", config.tile_m, " tokens, K = ", k);
        const HostFp8 a = scaled_integers(140, k, Fp8Block::k1x128, 1);
        const bool by_lines = config.summing == Summing::kLineScales;
        const HostFp8 b =
            scaled_integers(168, k, by_lines ? Fp8Block::k1x128 : Fp8Block::k128x128, 2);
        CHECK(same_values(product(device, a, b, config), exact_product(a, b, DType::kBf16)));
      }
    }
  }
}

TEST_CASE("a sum of zeros keeps the sign that its scales give it") {
  const auto zeros = [](double scale) {
    return HostFp8{filled(DType::kE4m3, {8, 256}, 0), filled(DType::kF32, {8, 2}, scale),
                   Fp8Block::k1x128};
  };
  for (const double scale : {1.0, -1.0}) {
    CHECK(same_bits(product(simulator(), zeros(scale), zeros(1), line_scaled(80)),
                    filled(DType::kBf16, {8, 8}, std::copysign(0.0, scale))));
  }
}

// With P for a proxy fence, x for an FFMA, * for an FMUL, and a dot for any other instruction.
std::string loop_of(const detail::GemmProblem& problem, const GemmConfig& config) {
  const KernelSpec kernel = detail::kernel_of(problem, config);
  INFO(kernel.type);
  check_clean("sm_90a", kernel);
  return letters_of(main_loop_in(listing_of("sm_90a", kernel)),
                    {{"FENCE.VIEW", 'P'}, {"FFMA", 'x'}, {"FMUL", '*'}, {";", '.'}});
}

std::string fp8_loop(const GemmConfig& config) {
  return loop_of({.family = &detail::kDenseFamily}, config);
}

void check_shape(std::string loop, const std::string& pattern) {
  std::erase(loop, '.');
  CHECK_MESSAGE(std::regex_match(loop, std::regex(pattern)), loop, " is not ", pattern);
}

TEST_CASE("with line scales only the promotion lies between two stages' MMAs" *
          doctest::test_suite("disassembly")) {
  for (const GemmConfig& config : {kLineScaled, line_scaled(80)}) {
    const int width = config.swapped() ? config.tile_m : config.tile_n;
    const std::string loop = fp8_loop(config);
    // A product and a sum for each element, a load for each 8 columns, and two for the rows.
    check_shape(loop,
                absl::StrFormat("BWx{%d}FMMMMA[L*]{%d}", width / 2, width / 2 + width / 8 + 2));
  }
}

TEST_CASE("the swapped FP8 kernel waits for a stage and loads its scales while MMAs run" *
          doctest::test_suite("disassembly")) {
  const auto check = [](int tokens, int depth, int stages, int blocks_per_sm, const char* pattern,
                        size_t most) {
    const std::string loop =
        fp8_loop(swapped_config(DType::kE4m3, tokens, 64, depth, stages, blocks_per_sm));
    check_shape(loop, pattern);
    CHECK_LE(loop.size(), most);
  };
  check(128, 1, 3, 2, "BW[Lx*]+FMMMMA[L*]+", 185);
  // No load lies among the MMAs of a deep stage.
  check(64, 2, 6, 1, "BL+W[^BLP]+", 196);
}

TEST_CASE("a stage of stored weights takes few loads and instructions" *
          doctest::test_suite("disassembly")) {
  const std::string loop =
      loop_of({.family = &detail::kUnpackingFamily, .unpacking = {MicroFormat::kMxFp4}},
              swapped_config(DType::kBf16, 16, 128, 2, 4, 2));
  CHECK_EQ(std::ranges::count(loop, 'L'), 12);
  CHECK_LE(loop.size(), 310);  // Of which 50 run only for scales above 1.
}

}  // namespace
}  // namespace tilepipe::testing
