// Compiles the SM120 kernels for sm_120a, and reads what comes out. None of it needs a GPU.
#include <absl/strings/match.h>

#include "tests/ops/gemm/blackwell_code.h"

namespace tilepipe::testing {
namespace {

constexpr const char* kArch = "sm_120a";

constexpr Pair kPairs[] = {
    {kNvFp4, kNvFp4,
     "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3",
     "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"},
    {kMxFp4, kMxFp4,
     "m16n8k64.row.col.kind::mxf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0",
     "OMMA.SF.16864.F32.E2M1.E2M1.E8"},
    {kMxFp8, kMxFp8,
     "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0",
     "QMMA.SF.16832.F32.E4M3.E4M3.E8"},
    {kMxFp8, kMxFp4,
     "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e2m1.f32.ue8m0",
     "QMMA.SF.16832.F32.E4M3.E2M1.E8"},
    {kMxFp4, kMxFp8,
     "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e2m1.e4m3.f32.ue8m0",
     "QMMA.SF.16832.F32.E2M1.E4M3.E8"},
    {kPlain, kPlain, "m16n8k16.row.col.f32.bf16.bf16.f32", "HMMA.16816.F32.BF16"},
};

TEST_CASE("NVFP4 compiles for sm_120a with no local memory, by each way of loading") {
  check_each_way_of_loading(kArch, kPairs[0]);
}

TEST_CASE("so do the examples, and each kind of operand for many tokens and for a few") {
  check_examples(kArch);
  check_usual_kernels(kArch, kKindsOfOperand);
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

TEST_CASE("each format's kernel has its instruction, and no multicast") {
  for (const Pair& pair : kPairs) {
    const std::string ptx = ptx_of(kArch, kernel_for(kArch, pair.product()));
    CHECK_MESSAGE(absl::StrContains(ptx, pair.ptx), std::string(pair.ptx));
    CHECK_FALSE(absl::StrContains(ptx, "multicast"));
  }
}

TEST_CASE("every call of the emitter compiles for sm_120a with no local memory") {
  const Module module =
      must(Module::from_file(TILEPIPE_SOURCE_DIR "/tests/pipeline/sm120/emitter_kernel.h"));
  for (const std::string config : {"kNvFp4", "kMxFp8", "kPlainF16"}) {
    check_clean(kArch,
                {module, "tilepipe::testing::EmitterProduct<tilepipe::testing::" + config + ">"});
  }
}

TEST_CASE("each format's machine code has its instruction" * doctest::test_suite("disassembly")) {
  for (const Pair& pair : kPairs) {
    const std::string listing = listing_of(kArch, kernel_for(kArch, pair.product()));
    CHECK_MESSAGE(absl::StrContains(listing, pair.sass), std::string(pair.sass));
  }
}

}  // namespace
}  // namespace tilepipe::testing
