#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>

#include <tilepipe/ops/detail/views.h>
#include <tilepipe/ops/formats/detail/parts.h>
#include <tilepipe/ops/formats/microscaled/tensor.h>
#include <tilepipe/pipeline/load/bind.h>

namespace tilepipe {
namespace {

const char* enumerator_of(MicroFormat format) {
  constexpr std::array<const char*, kMicroFormats.size()> kNames{"MxFp8", "MxFp4", "NvFp4"};
  const auto index = static_cast<size_t>(format);
  return index < kNames.size() ? kNames[index] : "unknown";
}

Extents with_matrix(Extents shape, i64 rows, i64 cols) {
  if (shape.size() < 2) return shape;
  shape[shape.size() - 2] = rows;
  shape.back() = cols;
  return shape;
}

i64 rows_of(const Extents& shape) { return shape.size() < 2 ? 1 : shape[shape.size() - 2]; }
i64 cols_of(const Extents& shape) { return shape.empty() ? 1 : shape.back(); }

Extents padded(const Extents& shape) {
  return with_matrix(shape, rows_of(shape), round_up<i64>(cols_of(shape), 16));
}

TensorRef first_cols(const TensorRef& tensor, const Extents& shape) {
  return tensor.slice(tensor.rank() - 1, 0, shape.back());
}

TensorRef matrix_of(const TensorRef& tensor, i64 index) {
  if (tensor.rank() != 3 || tensor.strides.size() != 3 || index < 0 || index >= tensor.shape[0]) {
    return {};
  }
  return detail::matrix_in(tensor, index);
}

// Calls `visit(index in a row-major tensor of the shape `plain`, index in one that is `stored`,
// length)` for each run of bytes that are neighbours in both.
template <class F>
void for_each_run(const Extents& plain, const Extents& stored, ScaleLayout layout, F visit) {
  const i64 rows = rows_of(plain);
  const auto cols = static_cast<int>(cols_of(plain));
  const int run = layout == ScaleLayout::kRowMajor ? cols : kScaleAtomCols;
  const i64 all_rows = cols == 0 ? 0 : rows * (plain.size() == 3 ? plain[0] : 1);
  for (i64 line = 0; line < all_rows; ++line) {
    const auto row = static_cast<int>(line % rows);
    const i64 top = line / rows * rows_of(stored);
    for (int col = 0; col < cols; col += run) {
      const Coord at =
          layout == ScaleLayout::kRowMajor ? Coord{row, col} : interleaved_position(row, col);
      visit(line * cols + col, (top + at.row) * cols_of(stored) + at.col,
            std::min(run, cols - col));
    }
  }
}

absl::StatusOr<DeviceTensor> upload_part(const DeviceContext& device, const HostTensor& plain,
                                         DType type, const Extents& shape, ScaleLayout layout) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor stored, HostTensor::zeros(type, padded(shape)));
  for_each_run(plain.shape(), stored.shape(), layout, [&](i64 from, i64 to, int length) {
    std::copy_n(plain.bytes().data() + from, length, stored.bytes().data() + to);
  });
  return device.upload(stored);
}

absl::StatusOr<HostTensor> download_part(const DeviceTensor& part, const Extents& shape,
                                         ScaleLayout layout) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor stored, part.download());
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor plain, HostTensor::zeros(stored.dtype(), shape));
  for_each_run(shape, stored.shape(), layout, [&](i64 to, i64 from, int length) {
    std::copy_n(stored.bytes().data() + from, length, plain.bytes().data() + to);
  });
  return plain;
}

absl::Status check_part(const std::string& name, const TensorRef& part, DType type,
                        const Extents& shape, const MicroRef& tensor) {
  const bool alias =
      part.dtype == DType::kU8 || (type == DType::kUe4m3 && part.dtype == DType::kE4m3);
  TILEPIPE_RETURN_IF_ERROR(check_matrix(name.c_str(), part, alias ? part.dtype : type));
  if (part.shape == shape) return absl::OkStatus();
  return bad_argument("%s has the shape %s; it must be %s for %s of %s with %s scales", name,
                      to_string(part.shape), to_string(shape), name_of(tensor.format),
                      to_string(tensor.shape()),
                      tensor.scale_layout == ScaleLayout::kRowMajor ? "row-major" : "interleaved");
}

absl::Status check_layout(const std::string& name, ScaleLayout layout) {
  if (layout <= ScaleLayout::kInterleaved) return absl::OkStatus();
  return bad_argument("%s has the scale layout %d; it must be kRowMajor or kInterleaved", name,
                      static_cast<int>(layout));
}

}  // namespace

std::string name_of(MicroFormat format) { return absl::AsciiStrToLower(enumerator_of(format)); }

absl::StatusOr<MicroFormat> micro_format_named(const std::string& name) {
  for (const MicroFormat format : kMicroFormats) {
    if (name == name_of(format)) return format;
  }
  return bad_argument("'%s' is no microscaled format; use mxfp8, mxfp4 or nvfp4",
                      absl::CEscape(name));
}

Extents value_shape(MicroFormat format, const Extents& shape) {
  return with_matrix(shape, rows_of(shape),
                     ceil_div<i64>(cols_of(shape), elements_per_byte(format)));
}

Extents scale_shape(MicroFormat format, const Extents& shape, ScaleLayout layout) {
  const i64 blocks = ceil_div<i64>(cols_of(shape), block_of(format));
  if (layout == ScaleLayout::kRowMajor) return with_matrix(shape, rows_of(shape), blocks);
  return with_matrix(shape, ceil_div<i64>(rows_of(shape), kScaleAtomRows),
                     ceil_div<i64>(blocks, kScaleAtomCols) * kScaleAtomBytes);
}

Extents MicroRef::shape() const { return with_matrix(values.shape, rows(), k); }

MicroRef MicroRef::matrix(i64 index) const {
  return {format,
          matrix_of(values, index),
          matrix_of(scales, index),
          k,
          scale_layout,
          tensor_scale.cols() > 1 ? tensor_scale.slice(0, index, index + 1) : tensor_scale};
}

MicroRef HostMicro::view() const {
  return {format, values.view(), scales.view(), k, ScaleLayout::kRowMajor, tensor_scale.view()};
}

MicroTensor::MicroTensor(DeviceTensor values, DeviceTensor scales,
                         std::optional<DeviceTensor> tensor_scale, MicroFormat format,
                         const Extents& shape, ScaleLayout layout)
    : values_(std::move(values)),
      scales_(std::move(scales)),
      tensor_scale_(std::move(tensor_scale)),
      view_{format,
            first_cols(values_, value_shape(format, shape)),
            first_cols(scales_, scale_shape(format, shape, layout)),
            shape.back(),
            layout,
            tensor_scale_ ? tensor_scale_->view() : TensorRef{}} {}

absl::StatusOr<MicroTensor> MicroTensor::allocate(const DeviceContext& device, MicroFormat format,
                                                  const Extents& shape, ScaleLayout layout) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_micro_shape("the tensor", format, shape));
  TILEPIPE_RETURN_IF_ERROR(check_layout("the tensor", layout));
  TILEPIPE_ASSIGN_OR_RETURN(
      DeviceTensor values,
      device.allocate(detail::stored_type_of(format), padded(value_shape(format, shape))));
  TILEPIPE_ASSIGN_OR_RETURN(
      DeviceTensor scales,
      device.allocate(scale_type_of(format), padded(scale_shape(format, shape, layout))));
  std::optional<DeviceTensor> tensor_scale;
  if (has_tensor_scale(format)) {
    TILEPIPE_ASSIGN_OR_RETURN(tensor_scale, device.allocate(DType::kF32, {1}));
  }
  return MicroTensor(std::move(values), std::move(scales), std::move(tensor_scale), format, shape,
                     layout);
}

absl::StatusOr<MicroTensor> MicroTensor::upload(const DeviceContext& device,
                                                const HostMicro& tensor, ScaleLayout layout) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_micro("tensor", tensor.view()));
  TILEPIPE_RETURN_IF_ERROR(check_layout("the tensor", layout));
  const MicroFormat format = tensor.format;
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor values,
                            upload_part(device, tensor.values, detail::stored_type_of(format),
                                        tensor.values.shape(), ScaleLayout::kRowMajor));
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor scales,
                            upload_part(device, tensor.scales, scale_type_of(format),
                                        scale_shape(format, tensor.shape(), layout), layout));
  std::optional<DeviceTensor> tensor_scale;
  if (has_tensor_scale(format)) {
    TILEPIPE_ASSIGN_OR_RETURN(tensor_scale, device.upload(tensor.tensor_scale));
  }
  return MicroTensor(std::move(values), std::move(scales), std::move(tensor_scale), format,
                     tensor.shape(), layout);
}

absl::StatusOr<HostMicro> MicroTensor::download() const {
  HostMicro host{view_.format, {}, {}, view_.k};
  TILEPIPE_ASSIGN_OR_RETURN(host.values,
                            download_part(values_, view_.values.shape, ScaleLayout::kRowMajor));
  TILEPIPE_ASSIGN_OR_RETURN(
      host.scales,
      download_part(scales_, scale_shape(view_.format, view_.shape(), ScaleLayout::kRowMajor),
                    view_.scale_layout));
  if (tensor_scale_) {
    TILEPIPE_ASSIGN_OR_RETURN(host.tensor_scale, tensor_scale_->download());
  }
  return host;
}

absl::Status detail::check_micro_shape(const std::string& name, MicroFormat format,
                                       const Extents& shape) {
  if (format > kMicroFormats.back()) {
    return bad_argument("%s has the format %d; it must be kMxFp8, kMxFp4 or kNvFp4", name,
                        static_cast<int>(format));
  }
  if (shape.size() != 2 && shape.size() != 3) {
    return bad_argument("%s has the shape %s; it must be [N, K] or [E, N, K]", name,
                        to_string(shape));
  }
  for (const i64 size : shape) {
    if (size < 0 || size > kMaxMatrixExtent || shape.back() > kMaxMicroK) {
      return bad_argument("%s has the shape %s; K must be 0 to %d, and the other sizes 0 to %d",
                          name, to_string(shape), kMaxMicroK, kMaxMatrixExtent);
    }
  }
  return absl::OkStatus();
}

absl::Status detail::check_micro(const std::string& name, const MicroRef& tensor) {
  const MicroFormat format = tensor.format;
  const Extents shape = tensor.shape();
  TILEPIPE_RETURN_IF_ERROR(check_micro_shape(name, format, shape));
  TILEPIPE_RETURN_IF_ERROR(check_layout(name, tensor.scale_layout));
  TILEPIPE_RETURN_IF_ERROR(check_part(name + ".values", tensor.values, stored_type_of(format),
                                      value_shape(format, shape), tensor));
  TILEPIPE_RETURN_IF_ERROR(check_part(name + ".scales", tensor.scales, scale_type_of(format),
                                      scale_shape(format, shape, tensor.scale_layout), tensor));
  const TensorRef& scale = tensor.tensor_scale;
  if (!has_tensor_scale(format)) {
    if (scale.rank() == 0 ? scale.data == nullptr : scale.cols() == 0) return absl::OkStatus();
    return bad_argument("%s.tensor_scale is set, but %s has none", name, name_of(format));
  }
  return check_tensor_scale(name, tensor);
}

absl::Status detail::check_tensor_scale(const std::string& name, const MicroRef& tensor) {
  const TensorRef& scale = tensor.tensor_scale;
  if (scale.rank() != 1 || (scale.cols() != 1 && scale.cols() != tensor.batches())) {
    return bad_argument(
        "%s.tensor_scale has the shape %s; nvfp4 needs [1], or [E] with one for each matrix", name,
        to_string(scale.shape));
  }
  return check_matrix((name + ".tensor_scale").c_str(), scale, DType::kF32);
}

MicroRef detail::as_bytes(MicroRef tensor) {
  tensor.values.dtype = tensor.scales.dtype = DType::kU8;
  return tensor;
}

std::string detail::spelling_of(MicroFormat format) {
  return std::string("MicroFormat::k") + enumerator_of(format);
}

}  // namespace tilepipe
