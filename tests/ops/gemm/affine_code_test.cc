// Compiles the kernels for affine formats with NVRTC, and reads their code. None of it needs a GPU.
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/gemm/planning.h>

#include "tests/support/machine_code.h"

namespace tilepipe::testing {
namespace {

using enum DType;

constexpr Format kZeros = Format::affine(kI4, {1, 32}, kF16, true);

void check_products(Format format, DType tokens, i64 m, i64 experts, bool all,
                    const std::string& prepared_for = "sm_90a") {
  const GemmShape shape{.m = m,
                        .n = 4096,
                        .k = 4096,
                        .experts = experts,
                        .format = format,
                        .a_format = Format::plain(tokens),
                        .prepared_for = prepared_for};
  for (const KernelSpec& kernel : must(gemm_kernels(must(placeholders_for(shape)), 132, {}, all))) {
    check_clean("sm_90a", kernel);
    listing_of("sm_90a", kernel);
  }
}

TEST_CASE("affine products have no spills and no hazards" * doctest::test_suite("disassembly")) {
  check_products(kZeros, kF16, 16, 0, false);
  check_products(*format_named("int4-group"), kBf16, 4096, 0, false);
  check_products(*format_named("fp8-row"), kBf16, 16, 32, false);
}

TEST_CASE("nor has any candidate" * doctest::test_suite("exhaustive")) {
  for (const i64 m : {16, 64, 128, 4096}) {
    check_products(kZeros, kF16, m, 0, true);
    check_products(*format_named("int4-group"), kBf16, m, 0, true, "");
    check_products(*format_named("int8-row"), kBf16, m, 0, true);
    check_products(*format_named("fp8-block"), kBf16, m, 0, true);
    check_products(*format_named("int4-group"), kBf16, m / 2, 32, true);
  }
}

TEST_CASE("the affine quantisers use no local memory") {
  for (const auto& [name, arch] :
       {std::pair{"fp8-row", "sm_90a"}, {"int8-row", "sm_100a"}, {"int4-group", "sm_120a"}}) {
    for (const KernelSpec& kernel : conversion_kernels(*format_named(name))) {
      if (absl::EndsWith(kernel.type, "kBf16>") || absl::StrContains(kernel.type, "kBf16, 256") ||
          absl::StrContains(kernel.type, "kBf16, 16"))
        check_clean(arch, kernel);
    }
  }
}

TEST_CASE("a form of weights needs only a static unpack") {
  const Module module("own_form.h", R"(
    #include <tilepipe/ops/gemm/sm90/unpacking_kernel.h>
    using namespace tilepipe;
    constexpr GemmConfig kConfig{.tma_output = false, .schedule = Schedule::kSwapped, .tile_m = 16,
                                 .tile_n = 64, .depth = 2, .cluster_m = 1};
    struct OwnForm {
      static constexpr MicroFormat kFormat = MicroFormat::kMxFp4;
      static constexpr int kRows = 64;
      template <class Stage>
      TILEPIPE_DEVICE static void unpack(UnpackedWeights& out, const Stage& stage, int row, int col, Site site) {
        StoredWeights<kFormat, kRows>::unpack(out, stage, row, col, site);
      }
    };
    struct OwnOperands : detail::UnpackingOperands<kConfig, detail::UnpackingConfig{}> {
      template <class Ring> using Mma = UnpackingMma<Ring, OwnForm>;
    };
    using Own = SwappedGemm<kConfig, NoStep, OwnOperands>;)");
  check_clean("sm_90a", {module, "Own"});
}

}  // namespace
}  // namespace tilepipe::testing
