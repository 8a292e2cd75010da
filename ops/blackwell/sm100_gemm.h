// SM100's products, for the ops to call. `microscaled_gemm_sm100` is declared with its argument in
// ops/microscaled/product.h. Not part of the public interface.
#pragma once

#include <vector>

#include <tilepipe/ops/blackwell/config.h>
#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe::detail {

// D = A * B^T + bias, for checked matrices of bf16 or f16 at any strides. `bias` is [N] of bf16,
// f16 or f32, or null. A `max_sms` of 0 is all of them.
absl::Status sm100_gemm(const TensorRef& a, const TensorRef& b, const TensorRef& d,
                        const TensorRef* bias, const Stream& stream, int max_sms = 0);

// The kernel for these types and ways of access, and a `tile_n` of 128 or 256.
KernelSpec sm100_kernel(const BlackwellConfig& access);
// Every kernel that the two products can launch.
std::vector<KernelSpec> sm100_kernels();

}  // namespace tilepipe::detail
