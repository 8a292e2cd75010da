// Many small Cholesky factorisations or FFTs, one to a block, on f32 or f64.
//
//   TILEPIPE_RETURN_IF_ERROR(batched_cholesky(a, factor, info, stream));
//   TILEPIPE_RETURN_IF_ERROR(batched_fft(x, y, stream, {.module = {.enable_mathdx_fft = false}}));
//
// An output is either the very same view as its input, or shares no memory with it. The calls are
// asynchronous and thread-safe. The first use of a size compiles its kernel; after that they
// neither allocate device memory nor synchronise. For kernels of your own, see device/operations.h.
#pragma once

#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe {

inline constexpr int kMaxCholeskySize = 96;
inline constexpr int kMaxFftSize = 4096;

struct CholeskyOptions {
  bool upper = false;  // Read the upper triangle, and give U with U^T * U = A.
  // The op chooses `block_dim` if it is unset, and the global config the libmathdx switch.
  ModuleOptions module = {};
};

// `a` and `factor` are [batch, n, n] or [n, n], at any strides. `info` is i32 [batch], and gets 0
// for a positive definite matrix, or else the order of its first leading minor that is not.
absl::Status batched_cholesky(const TensorRef& a, const TensorRef& factor, const TensorRef& info,
                              const Stream& stream, const CholeskyOptions& options = {});

struct FftOptions {
  bool inverse = false;       // Neither way normalises.
  ModuleOptions module = {};  // As above.
};

// `x` and `y` are [batch, n, 2] or [n, 2]: real and imaginary parts, with each signal contiguous. n
// is a power of two.
absl::Status batched_fft(const TensorRef& x, const TensorRef& y, const Stream& stream,
                         const FftOptions& options = {});

// The kernel that such a call runs, for `precompile`, or to see its `linked()`.
absl::StatusOr<KernelSpec> batched_cholesky_kernel(DType type, i64 n,
                                                   const CholeskyOptions& options = {});
absl::StatusOr<KernelSpec> batched_fft_kernel(DType type, i64 n, const FftOptions& options = {});

}  // namespace tilepipe
