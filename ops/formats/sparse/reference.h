// The 2:4 conversions on the host. The kernels of compress.h give the same bits and the same
// errors.
//
//   TILEPIPE_ASSIGN_OR_RETURN(HostTensor pruned, reference_prune(weight));
//   TILEPIPE_ASSIGN_OR_RETURN(HostSparse compressed, reference_compress(pruned));
#pragma once

#include <optional>

#include <tilepipe/ops/formats/sparse/format.h>

namespace tilepipe {

// Refuses the first group, in row-major order, with too many nonzeros. -0 counts as zero.
absl::StatusOr<HostSparse> reference_compress(const HostTensor& dense,
                                              std::optional<DType> meta_dtype = {});

// Refuses illegal metadata.
absl::StatusOr<HostTensor> decompress(const HostTensor& values, const HostTensor& meta);
inline absl::StatusOr<HostTensor> decompress(const HostSparse& matrix) {
  return decompress(matrix.values, matrix.meta);
}

// Keeps the larger half of each group by magnitude. NaN is the largest, and of two equals the
// first stays. A matrix that is already 2:4 keeps every bit.
absl::StatusOr<HostTensor> reference_prune(const HostTensor& dense);

}  // namespace tilepipe
