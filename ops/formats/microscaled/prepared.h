// Microscaled weights in the form that one device multiplies fastest. Make them once, as a model
// loads.
//
//   TILEPIPE_ASSIGN_OR_RETURN(PreparedWeights w, PreparedWeights::upload(device, stored));
//   TILEPIPE_RETURN_IF_ERROR(microscaled_gemm(x, w, y, stream));
//
// On Hopper, 4-bit weights are reordered so that they unpack in fewer instructions. They keep
// their size, apart from padding to 128 rows and 64 columns. Elsewhere this is a `MicroTensor`.
#pragma once

#include <optional>
#include <variant>

#include <tilepipe/ops/formats/microscaled/tensor.h>

namespace tilepipe {

class PreparedWeights;

namespace detail {

// The blocks of pipeline/sm90/detail/packing.h.
struct PackedTensor {
  DeviceTensor blocks;  // [E * bands of 64 rows, lines along K, 256]
  // What the sums are multiplied by, as for `MicroRef::tensor_scale`.
  std::optional<DeviceTensor> tensor_scale;
};

using PreparedForm = std::variant<MicroTensor, PackedTensor>;
const PreparedForm& form_of(const PreparedWeights& weights);

// Whether `arch` reorders weights of this format and shape, unless their scales prevent it.
bool can_pack(MicroFormat format, const Extents& shape, const std::string& arch);
// Of `PackedTensor::blocks`.
Extents packed_shape(MicroFormat format, const Extents& shape);

}  // namespace detail

class PreparedWeights {
 public:
  static absl::StatusOr<PreparedWeights> upload(const DeviceContext& device,
                                                const HostMicro& weights);

  MicroFormat format() const { return format_; }
  // [N, K] or [E, N, K]
  const Extents& shape() const { return shape_; }
  // Whether the weights were reordered. MXFP4 stays as stored if its scales span more powers of two
  // than the packed form holds.
  bool is_packed() const { return std::holds_alternative<detail::PackedTensor>(form_); }

 private:
  friend const detail::PreparedForm& detail::form_of(const PreparedWeights& weights);
  PreparedWeights(detail::PreparedForm form, const HostMicro& weights)
      : form_(std::move(form)), format_(weights.format), shape_(weights.shape()) {}

  detail::PreparedForm form_;
  MicroFormat format_;
  Extents shape_;
};

}  // namespace tilepipe
