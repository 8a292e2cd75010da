// Calls into NVIDIA's libmathdx.
//
// A call is to a function that nothing defines, whose template arguments describe it. A `Module`
// reads them back from the mangled name, has libmathdx generate that function, and links it in.
#pragma once

#include <tilepipe/runtime/isa/memory.h>

#if TILEPIPE_GPU
template <int... Description, class... T> __device__ void tilepipe_mathdx(T*... operands);
#endif

namespace tilepipe::isa::detail {

// The first number of a description. The second is the block's threads, and the comments give the
// rest. A matrix is three numbers: its DType, 1 if it is row-major, and its leading dimension.
enum MathdxFunction : u8 {
  kMathdxGemm,           // M, N, K, a, b, out
  kMathdxCholesky,       // N, a
  kMathdxCholeskySolve,  // N, columns, the lower factor, x
  kMathdxLowerSolve,     // N, columns, the triangle, x
  kMathdxUpperSolve,     // N, columns, the triangle, x
  kMathdxFft,            // N, DType, bytes of scratch
};

// The families that this build may call, as bits. A `Module` sets it where the switches are on and
// the library is there.
enum MathdxFamily : u8 { kMathdxGemms = 1, kMathdxSolvers = 2, kMathdxFfts = 4 };
#if TILEPIPE_GPU && defined(TILEPIPE_MATHDX_FAMILIES)
constexpr bool has_mathdx(MathdxFamily family) { return (TILEPIPE_MATHDX_FAMILIES & family) != 0; }
#else
constexpr bool has_mathdx(MathdxFamily /*family*/) { return false; }
#endif

#if TILEPIPE_GPU
template <class T> TILEPIPE_DEVICE T* generic_pointer(T* local) { return local; }
template <class T> TILEPIPE_DEVICE T* generic_pointer(SharedPtr<T> shared) {
  return static_cast<T*>(__cvta_shared_to_generic(shared.address));
}
#endif

// Each operand is a `SharedPtr`, or points to a thread's own values.
template <int... Description, class... Operands>
TILEPIPE_DEVICE void call_mathdx([[maybe_unused]] Operands... operands) {
#if TILEPIPE_GPU
  tilepipe_mathdx<Description...>(generic_pointer(operands)...);
#else
  static_assert(tilepipe::detail::kNever<Operands...>, "The simulator has no libmathdx.");
#endif
}

}  // namespace tilepipe::isa::detail
