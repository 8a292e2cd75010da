// Block-scaled FP8: e4m3 values with one f32 scale for each block, so that x = value * scale.
//
//   TILEPIPE_ASSIGN_OR_RETURN(Fp8Tensor q, Fp8Tensor::allocate(device, m, k, Fp8Block::k1x128));
//   TILEPIPE_RETURN_IF_ERROR(quantize_fp8(x, q, stream));
#pragma once

#include <tilepipe/layout/microscaled.h>
#include <tilepipe/runtime/device/context.h>

namespace tilepipe {

// Activations have a scale for each 128 columns of a row, and weights for each 128 x 128.
enum class Fp8Block : u8 { k1x128, k128x128 };

// "1x128"
std::string name_of(Fp8Block block);
// Ragged blocks at the edges count.
Extents scale_shape(i64 rows, i64 cols, Fp8Block block);
Extents scale_shape(Extents values, Fp8Block block);

// A view of both parts on a device, with any strides: a matrix, or one for each expert. The values
// are e4m3; a product also takes e5m2.
struct Fp8Ref {
  TensorRef values;
  TensorRef scales;
  Fp8Block block = Fp8Block::k1x128;
};

// Both parts on the host, row-major.
struct HostFp8 {
  HostTensor values;
  HostTensor scales;
  Fp8Block block = Fp8Block::k1x128;
};

// Both parts on a device, with the strides that the fastest GEMM kernel wants: rows of values 16
// bytes apart, 1 x 128 scales column-major, and either kind of scales padded to 16 bytes.
class Fp8Tensor {
 public:
  static absl::StatusOr<Fp8Tensor> allocate(const DeviceContext& device, i64 rows, i64 cols,
                                            Fp8Block block);
  // `shape` is [rows, cols] or [G, rows, cols].
  static absl::StatusOr<Fp8Tensor> allocate(const DeviceContext& device, const Extents& shape,
                                            Fp8Block block);
  static absl::StatusOr<Fp8Tensor> upload(const DeviceContext& device, const HostFp8& tensor);

  const Fp8Ref& view() const { return view_; }
  operator const Fp8Ref&() const { return view_; }  // NOLINT(google-explicit-constructor)
  absl::StatusOr<HostFp8> download() const;

 private:
  Fp8Tensor(DeviceTensor values, DeviceTensor scales, const Extents& shape, Fp8Block block);

  DeviceTensor values_;
  DeviceTensor scales_;
  Fp8Ref view_;
};

// scale = max(the block's largest magnitude, 1e-4) / 448, and value = e4m3(x / scale). `x` is bf16,
// f16 or f32, with any strides. NaN and infinities become NaN, and change no other value.
// `kRoundUp` raises each scale to a power of two, as checkpoints with UE8M0 scales have them.
absl::Status quantize_fp8(const TensorRef& x, const Fp8Ref& out, const Stream& stream,
                          ScaleRule rule = ScaleRule::kFloor);

namespace detail {

// The types and the shapes of the two parts.
absl::Status check_fp8(const char* values_name, const char* scales_name, const Fp8Ref& tensor);

// The source of the kernel, and its type in that source.
const char* quantize_source();
std::string quantize_kernel_type(DType input, Fp8Block block, ScaleRule rule = ScaleRule::kFloor);

}  // namespace detail
}  // namespace tilepipe
