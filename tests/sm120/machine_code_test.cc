// Compiles the SM120 kernels for sm_120a, and reads what comes out. None of it needs a GPU.
#include <absl/strings/match.h>

#include <tilepipe/ops/blackwell/sm120_gemm.h>

#include "tests/blackwell/formats.h"

namespace tilepipe::testing {
namespace {

using enum DType;

constexpr const char* kArch = "sm_120a";

constexpr Format kFormats[] = {
    {{kE2m1, kE2m1, 16},
     "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3",
     "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"},
    {{kE2m1, kE2m1, 32},
     "m16n8k64.row.col.kind::mxf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0",
     "OMMA.SF.16864.F32.E2M1.E2M1.E8"},
    {{kE4m3, kE4m3, 32},
     "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0",
     "QMMA.SF.16832.F32.E4M3.E4M3.E8"},
    {{kE4m3, kE2m1, 32},
     "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e2m1.f32.ue8m0",
     "QMMA.SF.16832.F32.E4M3.E2M1.E8"},
    {{kE2m1, kE4m3, 32},
     "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e2m1.e4m3.f32.ue8m0",
     "QMMA.SF.16832.F32.E2M1.E4M3.E8"},
    {{kBf16, kBf16}, "m16n8k16.row.col.f32.bf16.bf16.f32", "HMMA.16816.F32.BF16"},
};

TEST_CASE("each format compiles for sm_120a with no local memory, by each way of loading") {
  const std::vector<KernelSpec> listed = detail::sm120_kernels();
  for (const Format& format : kFormats)
    check_each_way_of_loading(kArch, format.types, detail::sm120_kernel, listed);
}

TEST_CASE("each format's kernel has its instruction, and no multicast") {
  for (const Format& format : kFormats) {
    const std::string ptx = ptx_of(kArch, detail::sm120_kernel(format.types));
    CHECK_MESSAGE(absl::StrContains(ptx, format.ptx), std::string(format.ptx));
    CHECK_FALSE(absl::StrContains(ptx, "multicast"));
  }
}

TEST_CASE("every call of the emitter compiles for sm_120a with no local memory") {
  const Module module =
      must(Module::from_file(TILEPIPE_SOURCE_DIR "/tests/sm120/emitter_kernel.h"));
  for (const std::string config : {"kNvFp4", "kMxFp8", "kPlainF16"}) {
    check_clean(kArch,
                {module, "tilepipe::testing::EmitterProduct<tilepipe::testing::" + config + ">"});
  }
}

TEST_CASE("each format's machine code has its instruction" * doctest::test_suite("disassembly")) {
  for (const Format& format : kFormats) {
    const std::string listing = listing_of(kArch, detail::sm120_kernel(format.types));
    CHECK_MESSAGE(absl::StrContains(listing, format.sass), std::string(format.sass));
  }
}

}  // namespace
}  // namespace tilepipe::testing
