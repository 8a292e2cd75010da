#include <tilepipe/ops/blackwell/launch.h>
#include <tilepipe/ops/blackwell/sm120_gemm.h>
#include <tilepipe/ops/blackwell/sm120_kernel.h>

namespace tilepipe::detail {
namespace {

constexpr const char* kKernel = "Sm120Gemm";

const Module& module() {
  static const Module kModule =
      Module::built_in("sm120_gemm", "#include <tilepipe/ops/blackwell/sm120_kernel.h>");
  return kModule;
}

// One tile for every shape, so an element's bits depend on its two rows alone.
BlackwellConfig with_tiling(BlackwellConfig config) {
  // A stage must hold a whole word of MX scales. Dense stages are shallow, so that more of them
  // fit.
  config.tile_k = config.block_scaled() ? 128 : 32;
  // The direct epilogue's empty storage still pushes the ring to its next alignment.
  const int output_bytes = config.tma_output ? kSm120MathWarps * kWarpRows * 128 : 1024;
  config.stages = (kSm120SmemBytes - output_bytes) / config.stage_bytes();
  return config;
}

absl::Status run(const BlackwellProduct& product, const Stream& stream) {
  return product.launch(module(), kKernel, with_tiling(product.access()), stream);
}

}  // namespace

absl::Status sm120_gemm(const TensorRef& a, const TensorRef& b, const TensorRef& d,
                        const TensorRef* bias, const Stream& stream, int max_sms) {
  return run(BlackwellProduct::dense(a, b, d, bias, max_sms), stream);
}

absl::Status microscaled_gemm_sm120(const MicroProduct& product, const Stream& stream) {
  return run(BlackwellProduct::microscaled(product), stream);
}

KernelSpec sm120_kernel(const BlackwellConfig& access) {
  return {module(), blackwell_kernel_type(kKernel, with_tiling(access))};
}

std::vector<KernelSpec> sm120_kernels() {
  std::vector<KernelSpec> kernels;
  for (const BlackwellConfig& access : blackwell_accesses())
    kernels.push_back(sm120_kernel(access));
  return kernels;
}

}  // namespace tilepipe::detail
