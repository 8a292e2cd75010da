// Compiles the SM100 kernels for sm_100a, and reads what comes out.
#include <absl/strings/match.h>

#include <tilepipe/ops/blackwell/sm100_gemm.h>

#include "tests/blackwell/formats.h"

namespace tilepipe::testing {
namespace {

using enum DType;

constexpr const char* kArch = "sm_100a";

constexpr Format kFormats[] = {
    {{kE2m1, kE2m1, 16}, "kind::mxf4nvf4.block_scale.scale_vec::4X ", "UTCOMMA.4X "},
    {{kE2m1, kE2m1, 32}, "kind::mxf4.block_scale.scale_vec::2X ", "UTCOMMA "},
    {{kE4m3, kE4m3, 32}, "kind::mxf8f6f4.block_scale.scale_vec::1X ", "UTCQMMA "},
    {{kE4m3, kE2m1, 32}, "kind::mxf8f6f4.block_scale.scale_vec::1X ", "UTCQMMA "},
    {{.a = kBf16, .b = kBf16, .tile_n = 256}, "kind::f16 ", "UTCHMMA "},
};

TEST_CASE("each format compiles for sm_100a with no local memory, by each way of loading") {
  const std::vector<KernelSpec> listed = detail::sm100_kernels();
  for (const Format& format : kFormats)
    check_each_way_of_loading(kArch, format.types, detail::sm100_kernel, listed);
}

TEST_CASE("each format's kernel has its instruction") {
  for (const Format& format : kFormats) {
    const std::string ptx = ptx_of(kArch, detail::sm100_kernel(format.types));
    const std::string mma = std::string("tcgen05.mma.cta_group::1.") + format.ptx;
    CHECK_MESSAGE(absl::StrContains(ptx, mma), mma);
    CHECK_EQ(absl::StrContains(ptx, "tcgen05.cp"), format.types.block_scaled());
  }
}

TEST_CASE("the kernel compiles for debug mode") {
  const KernelSpec kernel = detail::sm100_kernel(kFormats[0].types);
  REQUIRE_OK(kernel.module.compile_for_gpu(kernel.type, {.arch = kArch, .probed = true}).status());
}

TEST_CASE("the other instructions compile for each architecture that has them") {
  const Module module =
      must(Module::from_file(TILEPIPE_SOURCE_DIR "/tests/sm100/other_instructions.h"));
  for (const std::string sm : {"90", "100", "120"})
    check_clean("sm_" + sm + "a", {module, "tilepipe::testing::OtherInstructions<" + sm + ">"});
}

TEST_CASE("each format's machine code has its instruction" * doctest::test_suite("disassembly")) {
  for (const Format& format : kFormats) {
    const std::string listing = listing_of(kArch, detail::sm100_kernel(format.types));
    CHECK_MESSAGE(absl::StrContains(listing, format.sass), std::string(format.sass));
    CHECK_EQ(absl::StrContains(listing, "UTCCP"), format.types.block_scaled());
  }
}

}  // namespace
}  // namespace tilepipe::testing
