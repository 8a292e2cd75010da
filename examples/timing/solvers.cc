// cuSOLVER's batched Cholesky factorisation and cuFFT as contenders.
#include <cufft.h>
#include <cusolverDn.h>

#include <tilepipe/runtime/device/shared_library.h>

#include "peers.h"

// Declares a pointer to the library's function, under the function's own name.
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a variable.
#define TILEPIPE_FIND_SOLVER(function)      \
  decltype(&::function) function = nullptr; \
  TILEPIPE_RETURN_IF_ERROR(file.find(#function, function))
// NOLINTEND(bugprone-macro-parentheses)
#define CALL(function, ...) status_of(function(__VA_ARGS__), #function)

namespace tilepipe::timing {

absl::StatusOr<Launch> cusolver_cholesky(const std::vector<TensorRef>& matrices,
                                         const TensorRef& info, Arena& arena) {
  TILEPIPE_ASSIGN_OR_RETURN(
      const SharedLibrary file,
      SharedLibrary::open_from_toolkit("libcusolver.so." TILEPIPE_QUOTE(CUSOLVER_VER_MAJOR)));
  TILEPIPE_FIND_SOLVER(cusolverDnCreate);
  TILEPIPE_FIND_SOLVER(cusolverDnDestroy);
  TILEPIPE_FIND_SOLVER(cusolverDnSetStream);
  TILEPIPE_FIND_SOLVER(cusolverDnSpotrfBatched);
  const auto batch = static_cast<int>(matrices[0].shape[0]);
  const auto n = static_cast<int>(matrices[0].cols());

  // It takes an array of pointers in device memory.
  std::vector<float*> pointers;
  for (const TensorRef& copy : matrices) {
    for (int i = 0; i < batch; ++i)
      pointers.push_back(static_cast<float*>(copy.data) + i * copy.strides[0]);
  }
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef table,
                            arena.allocate(DType::kI64, {std::ssize(pointers)}));
  TILEPIPE_RETURN_IF_ERROR(arena.stream().device().write(
      table.data, {reinterpret_cast<const u8*>(pointers.data()), span_bytes(table)}));

  cusolverDnHandle_t made = nullptr;
  TILEPIPE_RETURN_IF_ERROR(CALL(cusolverDnCreate, &made));
  const std::shared_ptr<cusolverDnContext> handle(made, cusolverDnDestroy);
  TILEPIPE_RETURN_IF_ERROR(
      CALL(cusolverDnSetStream, made, static_cast<cudaStream_t>(arena.stream().native())));
  return Launch([=](size_t copy) {
    return CALL(cusolverDnSpotrfBatched, handle.get(), CUBLAS_FILL_MODE_LOWER, n,
                static_cast<float**>(table.data) + copy * batch, n, static_cast<int*>(info.data),
                batch);
  });
}

absl::StatusOr<Launch> cufft_forward(const std::vector<TensorRef>& x,
                                     const std::vector<TensorRef>& y, const Stream& stream) {
  TILEPIPE_ASSIGN_OR_RETURN(
      const SharedLibrary file,
      SharedLibrary::open_from_toolkit("libcufft.so." TILEPIPE_QUOTE(CUFFT_VER_MAJOR)));
  TILEPIPE_FIND_SOLVER(cufftPlan1d);
  TILEPIPE_FIND_SOLVER(cufftDestroy);
  TILEPIPE_FIND_SOLVER(cufftSetStream);
  TILEPIPE_FIND_SOLVER(cufftExecC2C);
  cufftHandle plan = 0;
  TILEPIPE_RETURN_IF_ERROR(CALL(cufftPlan1d, &plan, static_cast<int>(x[0].shape[1]), CUFFT_C2C,
                                static_cast<int>(x[0].shape[0])));
  const std::shared_ptr<void> owner(nullptr, [=](void* /*none*/) { cufftDestroy(plan); });
  TILEPIPE_RETURN_IF_ERROR(CALL(cufftSetStream, plan, static_cast<cudaStream_t>(stream.native())));
  return Launch([owner, cufftExecC2C, plan, x, y](size_t copy) {
    return CALL(cufftExecC2C, plan, static_cast<cufftComplex*>(x[copy].data),
                static_cast<cufftComplex*>(y[copy].data), CUFFT_FORWARD);
  });
}

}  // namespace tilepipe::timing
