// INT4 weights whose rows are reordered for Hopper, so that they unpack in fewer instructions.
#pragma once

#include <tilepipe/ops/formats/affine/tensor.h>

namespace tilepipe::detail {

// Its view has the values as `AffineScheme::packed_nibble` orders them, in whole stages.
struct PackedAffine {
  AffineTensor tensor;
};

// Whether `upload_weights` reorders weights of this format.
bool can_pack(Format format);
// Of the values, for weights of this logical shape.
Extents packed_int4_shape(Extents shape);

absl::StatusOr<PackedAffine> upload_packed(const DeviceContext& device, const HostAffine& weights);

}  // namespace tilepipe::detail
