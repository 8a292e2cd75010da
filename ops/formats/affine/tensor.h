// Affine tensors: INT4, int8 or FP8 values with float scales, so that x = (value - zero) * scale.
// A scale belongs to a whole matrix, to a row, or to a group of columns in a row.
//
//   const Format format = Format::affine(DType::kE4m3, Format::kEachRow);  // For tokens
//   TILEPIPE_ASSIGN_OR_RETURN(AffineTensor q, AffineTensor::allocate(device, format, {m, k}));
//   TILEPIPE_RETURN_IF_ERROR(quantize_affine(x, q, stream));
#pragma once

#include <optional>
#include <string>

#include <tilepipe/ops/formats/format.h>

namespace tilepipe {

// Of the scales, and of the zero points, of a tensor of this logical shape.
Extents scale_shape(Extents shape, Coord block);

// A view of the parts of [N, K] or [E, N, K], with any strides.
struct AffineRef {
  DType element = DType::kI4;  // Or i8, e4m3 or e5m2.
  Coord block = {1, 128};      // The rows and the columns that share a scale. 0 is all.
  // INT4 is [.., N, ceil(K / 2)] of u8. Each nibble is its value plus 8, the even element lowest.
  TensorRef values;
  TensorRef scales;                           // bf16, f16 or f32
  std::optional<TensorRef> zero_points = {};  // i8, for integers alone.
  i64 k = 0;                                  // 0 is as many as `values` has room for.

  Format format() const {
    return Format::affine(element, block, scales.dtype, zero_points.has_value());
  }
  // [N, K] or [E, N, K]
  Extents shape() const;
};

// The parts on the host, row-major.
struct HostAffine {
  DType element = DType::kI4;
  Coord block = {1, 128};
  HostTensor values;
  HostTensor scales;
  std::optional<HostTensor> zero_points = {};
  i64 k = 0;

  // Of host memory. Ops need device memory instead.
  AffineRef view() const;
  static absl::StatusOr<HostAffine> copy_of(const AffineRef& host);
};

class AffineTensor;

namespace detail {
// Gives each of the parts the memory that `make` returns for it.
using MakePart = absl::StatusOr<DeviceTensor> (*)(const DeviceContext&, const TensorRef&);
absl::StatusOr<AffineTensor> place_affine(const DeviceContext& device, AffineRef parts,
                                          MakePart make);
}  // namespace detail

// The parts on a device, with the strides that the fastest kernels want: rows of values 16 bytes
// apart, and scales and zero points column-major.
class AffineTensor {
 public:
  // The contents are undefined until written.
  static absl::StatusOr<AffineTensor> allocate(const DeviceContext& device, Format format,
                                               const Extents& shape);
  static absl::StatusOr<AffineTensor> upload(const DeviceContext& device, const HostAffine& tensor);

  const AffineRef& view() const { return view_; }
  operator const AffineRef&() const { return view_; }  // NOLINT(google-explicit-constructor)
  // Waits for the device's work.
  absl::StatusOr<HostAffine> download() const;

 private:
  friend absl::StatusOr<AffineTensor> detail::place_affine(const DeviceContext& device,
                                                           AffineRef parts, detail::MakePart make);
  AffineTensor() = default;

  std::vector<DeviceTensor> owners_;  // In the order of the view's parts.
  AffineRef view_;
};

namespace detail {

// Refuses an element, a block or a type of scales that no affine tensor has.
absl::Status check_affine_format(const std::string& name, Format format);
// The types and the shapes of the parts. Messages call them `name.values` and so on.
absl::Status check_affine(const std::string& name, const AffineRef& tensor);
// Row-major parts with no memory behind them.
AffineRef affine_parts(Format format, const Extents& shape);

}  // namespace detail
}  // namespace tilepipe
