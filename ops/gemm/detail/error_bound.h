// The terms of the bound in docs/ops.md, which both forms of `check_gemm` use.
#pragma once

#include <tilepipe/ops/gemm/reference.h>

namespace tilepipe::detail {

// How far the tensor cores' sums may be from `product`, which is A * B^T, in the Frobenius norm.
double summing_allowance(const HostTensor& a, const HostTensor& b, const HostTensor& product,
                         DType input);

// `allowance` is how far the kernel may be from `expected` before it rounds to `output`.
GemmCheck judge(const HostTensor& got, HostTensor expected, double allowance, DType output);

}  // namespace tilepipe::detail
