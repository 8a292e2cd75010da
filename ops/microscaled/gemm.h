// Products with microscaled weights: D[M, N] = A[M, K] * B[N, K]^T, on any architecture.
//
//   TILEPIPE_RETURN_IF_ERROR(microscaled_gemm(qa, qb, d, stream));  // Two `MicroTensor`s
//   TILEPIPE_RETURN_IF_ERROR(microscaled_grouped_gemm(x, experts, y, {counts}, stream));
//
// Every device multiplies two NVFP4 or two MX operands, with a bias. Hopper also takes bf16 for A,
// any two formats, batches, groups and the whole epilogue. What a device lacks is refused by name.
//
// D is bf16, f16 or f32. Any sizes and strides work, and sums have a fixed order. The calls are
// asynchronous and thread-safe. The first use of a kernel compiles it; after that they neither
// allocate device memory nor synchronise.
#pragma once

#include <tilepipe/ops/gemm/options.h>
#include <tilepipe/ops/microscaled/prepared.h>

namespace tilepipe {

// NOLINTBEGIN(google-explicit-constructor): callers pass their tensors as they are.

// A: bf16, or microscaled.
struct MicroActivations {
  std::variant<TensorRef, MicroRef> form;

  MicroActivations(const TensorRef& plain) : form(plain) {}
  MicroActivations(const DeviceTensor& plain) : form(plain.view()) {}
  MicroActivations(const MicroRef& scaled) : form(scaled) {}
  MicroActivations(const MicroTensor& scaled) : form(scaled.view()) {}
};

// B: as it is stored, or prepared.
struct MicroWeights {
  std::variant<MicroRef, const PreparedWeights*> form;

  MicroWeights(const MicroRef& stored) : form(stored) {}
  MicroWeights(const MicroTensor& stored) : form(stored.view()) {}
  MicroWeights(const PreparedWeights& prepared) : form(&prepared) {}
};

// NOLINTEND(google-explicit-constructor)

// With a D of three dimensions it is a batch, and an operand of two is shared by all.
absl::Status microscaled_gemm(const MicroActivations& a, const MicroWeights& b, const TensorRef& d,
                              const Stream& stream, const GemmOptions& options = {});

// B is [E, N, K], and the groups are contiguous or masked.
absl::Status microscaled_grouped_gemm(const MicroActivations& a, const MicroWeights& b,
                                      const TensorRef& d, const Groups& groups,
                                      const Stream& stream, const GemmOptions& options = {});

// Lines of text on the kernel that such a call gets, and why. It launches nothing.
absl::StatusOr<std::string> explain_microscaled_gemm(
    const MicroActivations& a, const MicroWeights& b, const TensorRef& d,
    const DeviceContext& device, const GemmOptions& options = {},
    const std::optional<Groups>& groups = std::nullopt);

}  // namespace tilepipe
