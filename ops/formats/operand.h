// A matrix, or one for each expert, in any format: a view, and its owners on the host and a device.
//
//   TILEPIPE_ASSIGN_OR_RETURN(HostOperand stored, read_operand(file, "up_proj.weight"));
//   TILEPIPE_ASSIGN_OR_RETURN(DeviceOperand weights, DeviceOperand::upload_weights(device,
//   stored)); TILEPIPE_RETURN_IF_ERROR(gemm(x, weights, y, stream));
//
// convert.h changes an operand's format, and stored/checkpoint.h reads and writes one.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <variant>

#include <tilepipe/ops/formats/affine/detail/packed.h>
#include <tilepipe/ops/formats/microscaled/prepared.h>
#include <tilepipe/ops/formats/sparse/format.h>

namespace tilepipe {

// The view that products take. Every kind of tensor converts to it.
struct GemmOperand {
  TensorRef values;
  std::optional<TensorRef> scales;
  Fp8Block block = Fp8Block::k1x128;  // Of f32 scales.

  // For a microscaled format, as in `MicroRef`.
  std::optional<MicroFormat> micro_format;
  ScaleLayout scale_layout = ScaleLayout::kRowMajor;
  i64 k = 0;
  std::optional<TensorRef> tensor_scale;

  std::optional<TensorRef> meta;  // For 2:4.

  // What a kernel reads faster than the stored form. It replaces `meta`, or else the memory of
  // `values` and any microscaled `scales`.
  std::optional<TensorRef> packed;
  bool constant = false;  // Whether no kernel can write it, as `constant_weights` promises.

  // For an affine format, as in `AffineRef`, which also sets `k`.
  struct Affine {
    DType element;
    Coord block;
    TensorRef scales;
    std::optional<TensorRef> zero_points;
  };
  std::optional<Affine> affine;

  // NOLINTBEGIN(google-explicit-constructor): callers pass their tensors as they are.
  GemmOperand(TensorRef plain) : values(std::move(plain)) {}
  GemmOperand(const DeviceTensor& plain) : values(plain.view()) {}
  GemmOperand(const Fp8Ref& fp8) : values(fp8.values), scales(fp8.scales), block(fp8.block) {}
  GemmOperand(const Fp8Tensor& fp8) : GemmOperand(fp8.view()) {}
  GemmOperand(const MicroRef& micro);
  GemmOperand(const MicroTensor& micro) : GemmOperand(micro.view()) {}
  GemmOperand(const PreparedWeights& prepared);
  GemmOperand(const SparseRef& sparse)
      : values(sparse.values), meta(sparse.meta), packed(sparse.packed_meta) {}
  GemmOperand(const SparseTensor& sparse) : GemmOperand(sparse.view()) {}
  GemmOperand(const AffineRef& parts);
  GemmOperand(const AffineTensor& parts) : GemmOperand(parts.view()) {}
  // NOLINTEND(google-explicit-constructor)
  GemmOperand(void* data, DType type, Extents shape) : values{data, type, std::move(shape)} {}
  GemmOperand(void* data, DType type, Extents shape, Extents strides)
      : values{data, type, std::move(shape), std::move(strides)} {}

  // Of these parts. `beside` is the scales or the metadata, and K is what `values` has room for.
  static GemmOperand of(Format format, const TensorRef& values, const TensorRef& beside,
                        const TensorRef& tensor_scale = {});

  Format format() const;
  // Of the numbers that it stands for.
  Extents shape() const;

  // Each is for an operand of that kind of format.
  Fp8Ref as_fp8() const { return {values, *scales, block}; }
  MicroRef as_micro() const;
  AffineRef as_affine() const;  // Also for block-scaled FP8.
  SparseRef as_sparse() const { return {values, *meta, packed}; }
};

// It never changes, so copies share their data.
class HostOperand {
 public:
  using Parts = std::variant<HostTensor, HostFp8, HostMicro, HostSparse, HostAffine>;

  explicit HostOperand(Parts parts) : parts_(std::make_shared<const Parts>(std::move(parts))) {}
  // From the tensor that a function has made, or that function's error.
  template <class T> static absl::StatusOr<HostOperand> of(absl::StatusOr<T> parts) {
    TILEPIPE_RETURN_IF_ERROR(parts.status());
    return HostOperand(*std::move(parts));
  }

  // Null unless it is held in that way.
  template <class T> const T* as() const { return std::get_if<T>(parts_.get()); }
  bool is_copy_of(const HostOperand& other) const { return parts_ == other.parts_; }

  // Of host memory. Ops need device memory instead.
  GemmOperand view() const;
  Format format() const { return view().format(); }
  Extents shape() const { return view().shape(); }
  i64 rows() const { return view().values.rows(); }
  i64 cols() const { return TensorRef{.shape = shape()}.cols(); }

  // Rows `begin` to before `end` of a matrix. Blocks of several rows are not cut.
  absl::StatusOr<HostOperand> row_range(i64 begin, i64 end) const;

  // The numbers that it stands for, exactly.
  absl::StatusOr<HostTensor> dequantized() const;
  // One [N, K] of an [E, N, K]. An operand of two dimensions gives itself.
  absl::StatusOr<HostOperand> matrix(i64 index) const;
  // With the last two dimensions exchanged, which needs square blocks or none.
  absl::StatusOr<HostOperand> transposed() const;

 private:
  std::shared_ptr<const Parts> parts_;
};

// "[768, 3072] f32" or "[256, 512] fp8-block 1x128"
std::string to_string(const HostOperand& operand);

// With the strides that the fastest kernels want. Copies share their memory.
class DeviceOperand {
 public:
  // The contents are undefined until written.
  static absl::StatusOr<DeviceOperand> allocate(const DeviceContext& device, Format format,
                                                const Extents& shape);
  static absl::StatusOr<DeviceOperand> upload(const DeviceContext& device,
                                              const HostOperand& operand);
  // In the form that this device multiplies fastest as B. Make it once, as a model loads.
  static absl::StatusOr<DeviceOperand> upload_weights(const DeviceContext& device,
                                                      const HostOperand& operand);

  const GemmOperand& view() const { return view_; }
  operator const GemmOperand&() const { return view_; }  // NOLINT(google-explicit-constructor)

  // Waits for the device's work. Microscaled and INT4 weights from `upload_weights` cannot come
  // back.
  absl::StatusOr<HostOperand> download() const;

 private:
  using Owner = std::variant<DeviceTensor, Fp8Tensor, MicroTensor, PreparedWeights, SparseTensor,
                             AffineTensor, detail::PackedAffine>;

  explicit DeviceOperand(Owner owner);
  template <class T> static absl::StatusOr<DeviceOperand> of(absl::StatusOr<T> owner);
  // Of a plain tensor whose rows are padded beyond those of `shape`.
  static absl::StatusOr<DeviceOperand> cropped(absl::StatusOr<DeviceTensor> padded,
                                               const Extents& shape);

  std::shared_ptr<const Owner> owner_;
  GemmOperand view_;
};

}  // namespace tilepipe
