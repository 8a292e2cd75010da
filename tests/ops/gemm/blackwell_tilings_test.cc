// What Blackwell's tilings must have in common, and which of them a problem gets.
#include <tilepipe/ops/autodiff/gemm_adjoint.h>
#include <tilepipe/ops/default_kernels.h>
#include <tilepipe/runtime/module/cache_config.h>

#include "tests/ops/gemm/random_product.h"

namespace tilepipe::testing {
namespace {

GemmCandidate chosen(const DeviceContext& device, const RandomFormats& formats, i64 m, i64 n,
                     i64 k) {
  const GemmChoice choice = must(explain_gemm(
      must(placeholders_for({.m = m, .n = n, .k = k, .format = formats.b, .a_format = formats.a})),
      device, {.power_of_two_scales = formats.power_of_two_scales}));
  return choice.candidates[choice.chosen];
}

TEST_CASE("a few tokens give work to four fifths of a Blackwell card") {
  for (const auto& [name, sms] :
       {std::pair{"sim:sm100", 148}, {"sim:sm120", 170}, {"sim:sm120", 188}}) {
    const DeviceContext device = must(DeviceContext::open(name, {.sms = sms}));
    for (const RandomFormats& formats : kRandomFormats) {
      // The threads that widen such tokens take the room of a second block.
      if (!can_multiply(formats.a, formats.b, name) ||
          (formats.a.is_microscaled() && formats.a.scale != formats.b.scale))
        continue;
      const GemmCandidate plan = chosen(device, formats, 16, 4096, 7168);
      INFO(std::string(name), ": ", name_of(formats.a), " x ", name_of(formats.b), " by ",
           to_string(plan.tiling));
      CHECK_GE(5 * plan.blocks, 4 * sms);
    }
  }
}

TEST_CASE("a large product on SM100 takes MMAs of 256 x 256") {
  const DeviceContext device = must(DeviceContext::open("sim:sm100", {.sms = 148}));
  for (const RandomFormats& formats : std::span(kRandomFormats).first(6)) {
    const GemmTiling tiling = chosen(device, formats, 8192, 8192, 8192).tiling;
    CHECK_EQ(tiling.tile_m * tiling.cluster_m, 256);
    CHECK_EQ(tiling.tile_n, 256);
  }
}

TEST_CASE("every schedule gives a batch-invariant product of block-scaled FP8 the same bits") {
  const HostFp8 a = quantised(130, 400, Fp8Block::k1x128, 1);
  const HostFp8 b = quantised(264, 400, Fp8Block::k128x128, 2);
  for (const char* arch : {"sm100", "sm120"}) {
    const DeviceContext device = both_simulators(arch).back();
    const auto with = [&](GemmOptions options) {
      options.batch_invariant = true;
      return run_gemm(device, a, b, {DType::kF32, options});
    };
    const bool pairs = device.info().arch == "sm_100a";
    const HostTensor plain = with(tiled(128, 1));
    CHECK(must(check_gemm(must(dequantize(a)), must(dequantize(b)), plain, DType::kE4m3)).passed());
    CHECK(same_bits(plain, with(swapped(32, 128, 1, pairs ? 2 : 1))));
    CHECK(same_bits(
        plain, with({.tiling = {.schedule = pairs ? Schedule::kCooperative : Schedule::kPingPong,
                                .cluster_m = pairs ? 2 : 1,
                                .steal_work = true}})));
  }
}

TEST_CASE("a scale that is promised to be a power of two, and is none, spoils its own row") {
  HostFp8 a = scaled_integers(20, 256, Fp8Block::k1x128, 1);
  const HostFp8 b = scaled_integers(128, 256, Fp8Block::k128x128, 2);
  HostTensor expected = exact_product(a, b, DType::kF32);
  a.scales.set(2 * 7 + 1, 1.5);
  for (i64 col = 0; col < 128; ++col) expected.set(7 * 128 + col, NAN);
  GemmOptions options = tiled(128, 1);
  options.power_of_two_scales = true;
  for (const char* arch : {"sm100", "sm120"}) {
    const DeviceContext device = both_simulators(arch).back();
    CHECK(same_values(run_gemm(device, a, b, {DType::kF32, options}), expected));
    // The scales past the end of K load as 0.
    const HostTensor empty =
        run_gemm(device, scaled_integers(20, 0, Fp8Block::k1x128, 1),
                 scaled_integers(128, 0, Fp8Block::k128x128, 2), {DType::kF32, options});
    CHECK(same_values(empty, filled(DType::kF32, {20, 128}, 0)));
    CHECK_REFUSED(explain_gemm(must(placeholders_for({8, 8, 8})), device, options),
                  "power_of_two_scales is set, but a is bf16");
  }
}

TEST_CASE("the GEMM's adjoint on Blackwell reads its transposed operands by TMA") {
  const HostTensor a = small_integers(DType::kBf16, 136, 200, 1);
  const HostTensor b = small_integers(DType::kBf16, 264, 200, 2);
  const HostTensor d = small_integers(DType::kBf16, 136, 264, 3);
  const auto turned = [](const HostTensor& x) {
    return must(HostTensor::copy_of(x.view().transposed()));
  };
  for (const char* arch : {"sm100", "sm120"}) {
    const DeviceContext device = both_simulators(arch).back();
    const Placed left(device, a);
    const Placed right(device, b);
    const Placed incoming(device, d);
    const Placed of_a(device, filled(DType::kF32, a.shape(), 0));
    const Placed of_b(device, filled(DType::kF32, b.shape(), 0));
    REQUIRE_OK(gemm_adjoint({left.view(), of_a.view()}, {right.view(), of_b.view()},
                            incoming.view(), device.stream()));
    CHECK(same_values(of_a.read(), exact_product(d, turned(b), DType::kF32)));
    CHECK(same_values(of_b.read(), exact_product(turned(d), turned(a), DType::kF32)));
    const std::string kernel =
        must(explain_gemm({incoming.view().transposed(), left.view().transposed(), of_b.view()},
                          device))
            .kernel;
    CHECK_NE(kernel.find(".a_transposed = true, .b_transposed = true"), std::string::npos);
  }
}

TEST_CASE("with no compiler, a Blackwell product takes the best kernel that was precompiled") {
  const DeviceContext device = both_simulators("sm100").back();
  const HostTensor a = small_integers(DType::kF16, 5, 72, 1);
  const HostTensor b = small_integers(DType::kF16, 41, 72, 2);
  // Transposed and ragged, of a type that no other test has.
  const Call call{.output = DType::kF16,
                  .options = {.epilogue = {.activation = Activation::kRelu}},
                  .b = {1, 48}};
  GemmArguments general = must(placeholders_for(
      {.m = 256, .n = 256, .k = 256, .input = DType::kF16, .output = DType::kF16}));
  ++general.a.values.strides[0];
  ++general.b.values.strides[0];
  general.d.values.strides = {1, 256};
  GemmOptions options = tiled(128, 1);
  options.epilogue = call.options.epilogue;
  const std::filesystem::path folder = scratch_folder() / "general";
  REQUIRE_OK(precompile(must(gemm_kernels(general, device.info().name, 4, options)),
                        device.info().name, folder)
                 .status());

  set_cache_config(CacheConfig{
      .path = scratch_folder() / "empty", .precompiled = {folder}, .miss_is_error = true});
  const HostTensor got = run_gemm(device, a, b, call);
  set_cache_config(std::nullopt);
  HostTensor expected = exact_product(a, b, DType::kF16);
  for (i64 i = 0; i < expected.size(); ++i) expected.set(i, std::max(expected.get(i), 0.0));
  CHECK(same_values(got, expected));
}

}  // namespace
}  // namespace tilepipe::testing
