// An operand that TMA cannot address is copied to the workspace in a layout that it can. One that
// does not fit goes piece by piece, with a launch of the product for each.
#pragma once

#include <tilepipe/ops/gemm/detail/family.h>
#include <tilepipe/ops/gemm/device/detail/repack_kernel.h>

namespace tilepipe::detail {

// Adds the `candidates` of the problem that the kernel sees once TMA reaches both operands, each
// with its cheapest pieces, if any fit the workspace.
void add_repacked(const GemmProblem& problem, std::vector<GemmPlan>& plans,
                  std::vector<GemmPlan> (*candidates)(const GemmProblem& repacked));

// Where a piece of `operand` lies from `data` on. A piece that is not `transposed` has K adjacent.
TensorRef repacked_view(const TensorRef& operand, bool transposed, void* data);
size_t repacked_bytes(i64 matrices, i64 rows, i64 depth, DType type, bool transposed);

KernelSpec repack_kernel(DType type, const StoredOperand& operand, bool transposed);
// For the piece `to` of `from`, which starts at `origin`. Gives the number of blocks.
absl::StatusOr<i64> bind_repack(const DeviceContext& device, const TensorRef& from, Coord origin,
                                const TensorRef& to, const StoredOperand& operand, bool transposed,
                                RepackParams& params);

}  // namespace tilepipe::detail
