// The kernels that the microscaled ops choose by default, to compile them ahead of time. Not part
// of the public interface.
#pragma once

#include <vector>

#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe::detail {

// For any architecture.
std::vector<KernelSpec> micro_quantize_kernels();
// For sm_90a: bf16 in and out with each form of weights, and the two layers of gpt-oss's experts.
std::vector<KernelSpec> micro_hopper_kernels();

}  // namespace tilepipe::detail
