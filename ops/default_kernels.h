// The kernels that a serving process is likely to ask the built-in ops for, to compile ahead of
// time. `gemm_kernels` gives those of one product exactly.
//
//   TILEPIPE_ASSIGN_OR_RETURN(const std::vector<KernelSpec> kernels, default_kernels("sm_90a"));
//   TILEPIPE_RETURN_IF_ERROR(precompile(kernels, "sm_90a", "kernels").status());
#pragma once

#include <array>
#include <string>
#include <vector>

#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe {

enum class KernelFamily : u8 {
  kDense,        // 16-bit products, with experts.
  kFp8Block,     // Block-scaled FP8 products, with experts, and their quantisers.
  kMicroscaled,  // MXFP8, MXFP4 and NVFP4 products, and their quantisers.
  kSparse,       // 2:4 products and conversions.
  kReductions,   // Column sums and scatter-add.
  // The expert layer's own kernels. With `all_types`, also the products of DeepSeek-V3's layer in
  // bf16 and FP8, and of gpt-oss's in MXFP4.
  kExperts,
};

inline constexpr std::array kKernelFamilies{KernelFamily::kDense,       KernelFamily::kFp8Block,
                                            KernelFamily::kMicroscaled, KernelFamily::kSparse,
                                            KernelFamily::kReductions,  KernelFamily::kExperts};

// "dense", "fp8-block", "microscaled", "sparse", "reductions" or "experts"
std::string name_of(KernelFamily family);

struct DefaultKernelOptions {
  std::vector<KernelFamily> families = {kKernelFamilies.begin(), kKernelFamilies.end()};
  int sms = 132;  // Of the card, since the choice of a kernel depends on them.
  bool batch_invariant = false;
  // If false, it lists only products with bf16 inputs or output, prepared MXFP4 (on Hopper) and
  // sparse weights, and on Blackwell strides that suit TMA. True gives several times as many.
  bool all_types = false;
};

// Those of `quantize_fp8`, for every type and block.
std::vector<KernelSpec> quantize_fp8_kernels();

// `arch` is as for `precompile`. A family that it lacks adds nothing, and no kernel comes twice.
absl::StatusOr<std::vector<KernelSpec>> default_kernels(const std::string& arch,
                                                        const DefaultKernelOptions& options = {});

}  // namespace tilepipe
