// What the tests of SM100's and SM120's machine code share.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <tilepipe/ops/default_kernels.h>
#include <tilepipe/ops/gemm/detail/blackwell_family.h>
#include <tilepipe/ops/gemm/planning.h>

#include "tests/ops/gemm/random_product.h"
#include "tests/support/machine_code.h"

namespace tilepipe::testing {

inline constexpr Format kPlain = Format::plain(DType::kBf16);
inline constexpr Format kMxFp8 = Format::microscaled(MicroFormat::kMxFp8);
inline constexpr Format kMxFp4 = Format::microscaled(MicroFormat::kMxFp4);
inline constexpr Format kNvFp4 = Format::microscaled(MicroFormat::kNvFp4);

// A pair of formats, and the instruction that multiplies them.
struct Pair {
  Format a;
  Format b;
  const char* ptx;
  const char* sass;

  GemmArguments product(DType output = DType::kBf16, i64 experts = 0) const {
    return must(placeholders_for({.m = 4096,
                                  .n = 4096,
                                  .k = 4096,
                                  .experts = experts,
                                  .output = output,
                                  .format = b,
                                  .a_format = a}));
  }
};

inline KernelSpec kernel_for(const std::string& arch, const GemmArguments& product,
                             const GemmOptions& options = {}) {
  return must(gemm_kernels(product, arch, 132, options)).at(0);
}

// With TMA for all, for all but the scales, and for nothing. Each has a default kernel.
inline void check_each_way_of_loading(const std::string& arch, const Pair& pair) {
  const std::vector<KernelSpec> listed = must(default_kernels(arch, {.all_types = true}));
  const auto check_listed_and_clean = [&](const GemmArguments& product) {
    const KernelSpec general =
        kernel_for(arch, product, {.tiling = detail::kGeneralBlackwellTiling});
    CHECK_EQ(std::ranges::count(listed, general.type, &KernelSpec::type), 1);
    check_clean(arch, kernel_for(arch, product));
  };
  check_listed_and_clean(pair.product());
  GemmArguments product = pair.product(DType::kF32);
  if (product.a.scales) ++product.a.scales->strides[0];
  check_listed_and_clean(product);
  product = pair.product(DType::kF16);
  ++product.a.values.strides[0];
  ++product.b.values.strides[0];
  product.d.values.strides = {1, 4096};
  check_listed_and_clean(product);
}

// The steps that need the most registers: experts with a gate, and two matrices to add.
inline void check_heavy_epilogues(const std::string& arch, const Pair& pair) {
  const auto far = [](u64 place) { return bit_cast<void*>(place << 50); };
  const TensorRef bias{far(1), DType::kBf16, {4096}};
  for (const Gate gate : {Gate::kInterleaved, Gate::kHalves}) {
    GemmArguments experts = pair.product(DType::kBf16, 8);
    experts.d.values.shape.back() /= 2;
    check_clean(
        arch,
        kernel_for(arch, experts,
                   {.epilogue = {.bias = bias, .activation = Activation::kSilu, .gate = gate}}));
  }
  const TensorRef residual{far(2), DType::kBf16, {4096, 4096}};
  check_clean(
      arch,
      kernel_for(
          arch, pair.product(),
          {.epilogue = {
               .beta = 1, .bias = bias, .activation = Activation::kGelu, .residual = residual}}));
}

// The kernels that the first `count` of the random tests' formats get for many tokens and for a
// few.
inline void check_usual_kernels(const std::string& arch, size_t count) {
  for (const RandomFormats& formats : std::span(kRandomFormats).first(count)) {
    for (const i64 m : {16, 4096}) {
      const GemmArguments product = must(placeholders_for(
          {.m = m, .n = 4096, .k = 7168, .format = formats.b, .a_format = formats.a}));
      check_clean(arch,
                  kernel_for(arch, product, {.power_of_two_scales = formats.power_of_two_scales}));
    }
  }
}

inline void check_default_kernels(const std::string& arch) {
  const DefaultKernelOptions options{
      .families = {KernelFamily::kDense, KernelFamily::kFp8Block, KernelFamily::kMicroscaled}};
  for (const KernelSpec& kernel : must(default_kernels(arch, options))) check_clean(arch, kernel);
}

inline void check_examples(const std::string& arch) {
  const std::string sm = arch.substr(3, 3);
  for (const auto& [folder, type] :
       {std::pair{"small_gemm", "SmallGemm"}, {"scaled_gemm", "ScaledGemm"}}) {
    const Module module = must(Module::from_file(
        absl::StrFormat("%s/examples/%s/sm%s.h", TILEPIPE_SOURCE_DIR, folder, sm)));
    check_clean(arch, {module, absl::StrCat(type, "Sm", sm)});
  }
}

}  // namespace tilepipe::testing
