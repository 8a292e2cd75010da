// Dense [M, K] matrices that are 2:4 (1:2 for f32), for tests and benchmarks. In each group the
// larger half by signed value is zeroed, and of two equals the later one.
//
//   TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor a, randn_semi_sparse(device, 128, 256, /*key=*/7));
//   TILEPIPE_ASSIGN_OR_RETURN(HostTensor b, arange_semi_sparse(2, 8, {.transposed = true}));
//
// A key gives the same bits on the host and on every device.
#pragma once

#include <optional>

#include <tilepipe/ops/formats/sparse/format.h>

namespace tilepipe {

struct SemiSparseOptions {
  std::optional<DType> dtype = std::nullopt;  // By default f16, and i32 for `randint`.
  bool transposed = false;                    // Gives the row-major [K, M] transpose.
};

// Standard normal values in f32, pruned and then rounded to the type.
absl::StatusOr<HostTensor> randn_semi_sparse(i64 m, i64 k, u64 key,
                                             const SemiSparseOptions& options = {});
absl::StatusOr<DeviceTensor> randn_semi_sparse(const DeviceContext& device, i64 m, i64 k, u64 key,
                                               const SemiSparseOptions& options = {});

// Uniform integers from `low` to below `high`, all of which the type must hold exactly. i32 is 2:4.
absl::StatusOr<HostTensor> randint_semi_sparse(i64 m, i64 k, i64 low, i64 high, u64 key,
                                               const SemiSparseOptions& options = {});
absl::StatusOr<DeviceTensor> randint_semi_sparse(const DeviceContext& device, i64 m, i64 k, i64 low,
                                                 i64 high, u64 key,
                                                 const SemiSparseOptions& options = {});

// Each element's row-major index, pruned and then rounded. No survivor may overflow the type.
absl::StatusOr<HostTensor> arange_semi_sparse(i64 m, i64 k, const SemiSparseOptions& options = {});
absl::StatusOr<DeviceTensor> arange_semi_sparse(const DeviceContext& device, i64 m, i64 k,
                                                const SemiSparseOptions& options = {});

}  // namespace tilepipe
