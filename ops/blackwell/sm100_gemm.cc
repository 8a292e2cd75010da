#include <tilepipe/ops/blackwell/launch.h>
#include <tilepipe/ops/blackwell/sm100_gemm.h>
#include <tilepipe/ops/blackwell/sm100_kernel.h>

namespace tilepipe::detail {
namespace {

constexpr const char* kKernel = "Sm100Gemm";
constexpr int kWideTile = 256;

const Module& module() {
  static const Module kModule =
      Module::built_in("sm100_gemm", "#include <tilepipe/ops/blackwell/sm100_kernel.h>");
  return kModule;
}

// Two wide accumulators leave no tensor memory for scales.
bool may_be_wide(const BlackwellConfig& config) {
  return config.tma_operands && !config.block_scaled();
}

bool is_mixed(DType a, DType b) { return (a == DType::kE2m1) != (b == DType::kE2m1); }

// Each element is summed alike in any tile, so its bits depend on its two rows alone.
BlackwellConfig with_tiling(BlackwellConfig config) {
  config.spread_fp4 = is_mixed(config.a, config.b);
  // One swizzle span.
  config.tile_k = config.a == DType::kE2m1 && !config.spread_fp4 ? 256 : 128 / size_of(config.a);
  const int slab_bytes = kSm100OutputSlots * kWarpgroupRows * 128;
  // Each ring's barriers are padded to the tiles' alignment.
  const int other_bytes = (config.tma_output ? slab_bytes : 0) + 2 * 1024;
  config.stages = (kMaxSmemBytes - other_bytes) / config.stage_bytes();
  return config;
}

}  // namespace

absl::Status sm100_gemm(const TensorRef& a, const TensorRef& b, const TensorRef& d,
                        const TensorRef* bias, const Stream& stream, int max_sms) {
  const BlackwellProduct product = BlackwellProduct::dense(a, b, d, bias, max_sms);
  BlackwellConfig config = product.access();
  // A wider tile reads less shared memory for each product, which pays once it fills the SMs.
  const i64 wide_tiles = ceil_div<i64>(d.rows(), config.tile_m) * (d.cols() / kWideTile);
  if (may_be_wide(config) && wide_tiles >= stream.device().info().sms) config.tile_n = kWideTile;
  return product.launch(module(), kKernel, with_tiling(config), stream);
}

absl::Status microscaled_gemm_sm100(const MicroProduct& checked, const Stream& stream) {
  const BlackwellProduct product = BlackwellProduct::microscaled(checked);
  const BlackwellConfig config = product.access(is_mixed(product.a.element, product.b.element));
  return product.launch(module(), kKernel, with_tiling(config), stream);
}

KernelSpec sm100_kernel(const BlackwellConfig& access) {
  return {module(), blackwell_kernel_type(kKernel, with_tiling(access))};
}

std::vector<KernelSpec> sm100_kernels() {
  std::vector<KernelSpec> kernels;
  for (BlackwellConfig access : blackwell_accesses()) {
    kernels.push_back(sm100_kernel(access));
    if (!may_be_wide(access)) continue;
    access.tile_n = kWideTile;
    kernels.push_back(sm100_kernel(access));
  }
  return kernels;
}

}  // namespace tilepipe::detail
