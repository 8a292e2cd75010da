// Compiles the SM100 kernels for sm_100a, and reads what comes out.
#include "tests/blackwell/machine_code.h"

#include <algorithm>

#include <tilepipe/ops/blackwell/sm100_gemm.h>

namespace tilepipe::testing {
namespace {

using detail::BlackwellConfig;
using enum DType;

constexpr const char* kArch = "sm_100a";

struct Format {
  BlackwellConfig types;
  const char* ptx;
  const char* sass;
};

constexpr Format kFormats[] = {
    {{kE2m1, kE2m1, 16}, "kind::mxf4nvf4.block_scale.block16 ", "UTCOMMA.4X "},
    {{kE2m1, kE2m1, 32}, "kind::mxf4.block_scale.block32 ", "UTCOMMA "},
    {{kE4m3, kE4m3, 32}, "kind::mxf8f6f4.block_scale.block32 ", "UTCQMMA "},
    {{kE4m3, kE2m1, 32}, "kind::mxf8f6f4.block_scale.block32 ", "UTCQMMA "},
    {{.a = kBf16, .b = kBf16, .tile_n = 256}, "kind::f16 ", "UTCHMMA "},
};

void check_listed_and_clean(const BlackwellConfig& config) {
  static const std::vector<KernelSpec> kAll = detail::sm100_kernels();
  const KernelSpec kernel = detail::sm100_kernel(config);
  CHECK_EQ(std::ranges::count(kAll, kernel.type, &KernelSpec::type), 1);
  check_clean(kArch, kernel);
}

TEST_CASE("each format compiles for sm_100a with no local memory, by each way of loading") {
  for (const Format& format : kFormats) {
    BlackwellConfig config = format.types;
    check_listed_and_clean(config);
    config.tile_n = 128;
    config.tma_scales = !config.block_scaled();
    config.output = kF32;
    check_listed_and_clean(config);
    config.tma_operands = config.tma_scales = config.tma_output = false;
    config.output = kF16;
    check_listed_and_clean(config);
  }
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
