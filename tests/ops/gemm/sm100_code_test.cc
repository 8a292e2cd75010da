// Compiles the SM100 kernels for sm_100a, and reads what comes out.
#include <absl/strings/match.h>

#include "tests/ops/gemm/blackwell_code.h"

namespace tilepipe::testing {
namespace {

constexpr const char* kArch = "sm_100a";

constexpr Pair kPairs[] = {
    {kNvFp4, kNvFp4, "kind::mxf4nvf4.block_scale.scale_vec::4X ", "UTCOMMA.2CTA.4X "},
    {kMxFp4, kMxFp4, "kind::mxf4.block_scale.scale_vec::2X ", "UTCOMMA.2CTA "},
    {kMxFp8, kMxFp8, "kind::mxf8f6f4.block_scale.scale_vec::1X ", "UTCQMMA.2CTA "},
    {kMxFp8, kMxFp4, "kind::mxf8f6f4.block_scale.scale_vec::1X ", "UTCQMMA.2CTA "},
    {kPlain, kPlain, "kind::f16 ", "UTCHMMA.2CTA "},
};

TEST_CASE("NVFP4 compiles for sm_100a with no local memory, by each way of loading") {
  check_each_way_of_loading(kArch, kPairs[0]);
}

TEST_CASE("so do the examples, and each kind of operand for many tokens and for a few") {
  check_examples(kArch);
  check_usual_kernels(kArch, kKindsOfOperand);
}

TEST_CASE("so do two that have few registers: int8 weights for 16 tokens, and MXFP4's quantiser") {
  const GemmArguments product =
      must(placeholders_for({.m = 16,
                             .n = 4096,
                             .k = 7168,
                             .format = Format::affine(DType::kI8, Format::kEachRow),
                             .a_format = kPlain}));
  check_clean(kArch, kernel_for(kArch, product, {.tiling = {.split_k = 4, .blocks_per_sm = 2}}));

  const std::vector<KernelSpec> listed =
      must(default_kernels(kArch, {.families = {KernelFamily::kMicroscaled}}));
  const auto quantiser = std::ranges::find(
      listed, "QuantizeMicro<MicroFormat::kMxFp4, DType::kBf16>", &KernelSpec::type);
  REQUIRE(quantiser != listed.end());
  check_clean(kArch, *quantiser);
}

TEST_CASE("so do the default kernels" * doctest::test_suite("exhaustive")) {
  check_usual_kernels(kArch, std::size(kRandomFormats) - 2);
  check_default_kernels(kArch);
}

TEST_CASE("so do the heaviest epilogues") { check_heavy_epilogues(kArch, kPairs[0]); }

TEST_CASE("so do they for every format" * doctest::test_suite("exhaustive")) {
  for (const Pair& pair : kPairs) {
    check_each_way_of_loading(kArch, pair);
    check_heavy_epilogues(kArch, pair);
  }
}

TEST_CASE("each format's kernel has its instruction") {
  for (const Pair& pair : kPairs) {
    const std::string ptx = ptx_of(kArch, kernel_for(kArch, pair.product()));
    const std::string mma = std::string("tcgen05.mma.cta_group::2.") + pair.ptx;
    CHECK_MESSAGE(absl::StrContains(ptx, mma), mma);
    CHECK_EQ(absl::StrContains(ptx, "tcgen05.cp"), pair.a.is_microscaled());
  }
}

TEST_CASE("the kernel compiles for debug mode") {
  const KernelSpec kernel = kernel_for(kArch, kPairs[0].product());
  REQUIRE_OK(kernel.module.compile_for_gpu(kernel.type, {.arch = kArch, .probed = true}).status());
}

TEST_CASE("the other instructions compile for each architecture that has them") {
  const Module module =
      must(Module::from_file(TILEPIPE_SOURCE_DIR "/tests/pipeline/sm100/other_instructions.h"));
  for (const std::string sm : {"90", "100", "120"})
    check_clean("sm_" + sm + "a", {module, "tilepipe::testing::OtherInstructions<" + sm + ">"});
}

TEST_CASE("each format's machine code has its instruction" * doctest::test_suite("disassembly")) {
  for (const Pair& pair : kPairs) {
    const std::string listing = listing_of(kArch, kernel_for(kArch, pair.product()));
    CHECK_MESSAGE(absl::StrContains(listing, pair.sass), std::string(pair.sass));
    CHECK_EQ(absl::StrContains(listing, "UTCCP"), pair.a.is_microscaled());
  }
}

}  // namespace
}  // namespace tilepipe::testing
