// Microscaled tensors (MXFP8, MXFP4 and NVFP4), of the shape [N, K] or [E, N, K].
//
//   TILEPIPE_ASSIGN_OR_RETURN(MicroTensor q,
//                             MicroTensor::allocate(device, MicroFormat::kMxFp4, {n, k}));
//   TILEPIPE_RETURN_IF_ERROR(quantize_microscaled(x, q, stream));
//   TILEPIPE_ASSIGN_OR_RETURN(HostMicro stored, q.download());
#pragma once

#include <array>
#include <optional>
#include <string>

#include <tilepipe/layout/microscaled.h>
#include <tilepipe/runtime/device/context.h>

namespace tilepipe {

inline constexpr std::array kMicroFormats{MicroFormat::kMxFp8, MicroFormat::kMxFp4,
                                          MicroFormat::kNvFp4};
inline constexpr i64 kMaxMicroK = i64{1} << 27;

// "mxfp8", "mxfp4" or "nvfp4", and back.
std::string name_of(MicroFormat format);
absl::StatusOr<MicroFormat> micro_format_named(const std::string& name);

// Of the parts of a tensor of this logical shape, which has 2 or 3 dimensions.
Extents value_shape(MicroFormat format, const Extents& shape);
Extents scale_shape(MicroFormat format, const Extents& shape, ScaleLayout layout);

// A view of the parts. Values and scales may have any strides, and either may be typed u8.
struct MicroRef {
  MicroFormat format = MicroFormat::kMxFp8;
  // [.., N, K] of e4m3, or [.., N, ceil(K / 2)] of u8 with the even element in the low nibble.
  // After an odd K, the spare nibble is 0.
  TensorRef values;
  // ue8m0, or ue4m3 for NVFP4. Row-major: [.., N, ceil(K / block)]. Interleaved:
  // [.., ceil(N / 128), 512 * ceil(K / block / 4)], padded with zeros.
  TensorRef scales;
  i64 k = 0;
  ScaleLayout scale_layout = ScaleLayout::kRowMajor;
  // For NVFP4 alone: f32 of the shape [1], or [E] with one for each matrix.
  TensorRef tensor_scale = {};

  i64 rows() const { return values.rows(); }
  i64 batches() const { return values.rank() == 3 ? values.shape[0] : 1; }
  // [N, K] or [E, N, K]
  Extents shape() const;
  // One [N, K] of an [E, N, K]. An index outside it gives a view that every op refuses.
  MicroRef matrix(i64 index) const;
};

// The parts on the host, with row-major scales.
struct HostMicro {
  MicroFormat format = MicroFormat::kMxFp8;
  HostTensor values;
  HostTensor scales;
  i64 k = 0;
  HostTensor tensor_scale = {};

  // Of host memory. Ops need device memory instead.
  MicroRef view() const;
  Extents shape() const { return view().shape(); }
};

// The parts on a device, with rows 16 bytes apart as the fastest kernels want.
class MicroTensor {
 public:
  // The contents are undefined until written. NVFP4 gets one tensor scale.
  static absl::StatusOr<MicroTensor> allocate(const DeviceContext& device, MicroFormat format,
                                              const Extents& shape,
                                              ScaleLayout layout = ScaleLayout::kInterleaved);
  static absl::StatusOr<MicroTensor> upload(const DeviceContext& device, const HostMicro& tensor,
                                            ScaleLayout layout = ScaleLayout::kInterleaved);

  const MicroRef& view() const { return view_; }
  operator const MicroRef&() const { return view_; }  // NOLINT(google-explicit-constructor)
  // Waits for the device's work.
  absl::StatusOr<HostMicro> download() const;

 private:
  MicroTensor(DeviceTensor values, DeviceTensor scales, std::optional<DeviceTensor> tensor_scale,
              MicroFormat format, const Extents& shape, ScaleLayout layout);

  DeviceTensor values_;
  DeviceTensor scales_;
  std::optional<DeviceTensor> tensor_scale_;
  MicroRef view_;
};

namespace detail {

// The type that `values` has unless it is u8.
constexpr DType stored_type_of(MicroFormat format) {
  return elements_per_byte(format) == 1 ? DType::kE4m3 : DType::kU8;
}
absl::Status check_micro_shape(const std::string& name, MicroFormat format, const Extents& shape);
// The types and the shapes of the parts. Messages call them `name.values` and so on.
absl::Status check_micro(const std::string& name, const MicroRef& tensor);
// With values and scales typed u8.
MicroRef as_bytes(MicroRef tensor);
// "MicroFormat::kMxFp4", as a kernel's source spells it.
std::string spelling_of(MicroFormat format);

}  // namespace detail
}  // namespace tilepipe
