#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/formats/affine/tensor.h>
#include <tilepipe/ops/formats/detail/padded.h>

namespace tilepipe {

Extents scale_shape(Extents shape, Coord block) {
  if (shape.size() < 2) return shape;
  const auto blocks = [](i64 size, int each) { return each < 1 ? 1 : ceil_div<i64>(size, each); };
  shape.end()[-2] = blocks(shape.end()[-2], block.row);
  shape.back() = blocks(shape.back(), block.col);
  return shape;
}

Extents AffineRef::shape() const {
  Extents shape = values.shape;
  if (!shape.empty()) shape.back() = k != 0 ? k : shape.back() * format().packing();
  return shape;
}

AffineRef HostAffine::view() const {
  return {element,
          block,
          values.view(),
          scales.view(),
          zero_points ? std::optional(zero_points->view()) : std::nullopt,
          k};
}

absl::StatusOr<HostAffine> HostAffine::copy_of(const AffineRef& host) {
  HostAffine copy{host.element, host.block, {}, {}, {}, host.k};
  TILEPIPE_ASSIGN_OR_RETURN(copy.values, HostTensor::copy_of(host.values));
  TILEPIPE_ASSIGN_OR_RETURN(copy.scales, HostTensor::copy_of(host.scales));
  if (host.zero_points) {
    TILEPIPE_ASSIGN_OR_RETURN(copy.zero_points, HostTensor::copy_of(*host.zero_points));
  }
  return copy;
}

absl::StatusOr<AffineTensor> detail::place_affine(const DeviceContext& device, AffineRef parts,
                                                  MakePart make) {
  AffineTensor tensor;
  const auto place = [&](TensorRef& part, bool column_major) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor owner,
                              make(device, column_major ? part.transposed() : part));
    const TensorRef whole = tensor.owners_.emplace_back(std::move(owner)).view();
    part = detail::cropped(column_major ? whole.transposed() : whole, part.shape);
    return absl::OkStatus();
  };
  TILEPIPE_RETURN_IF_ERROR(place(parts.values, false));
  TILEPIPE_RETURN_IF_ERROR(place(parts.scales, parts.block.row == 1));
  if (parts.zero_points) TILEPIPE_RETURN_IF_ERROR(place(*parts.zero_points, true));
  tensor.view_ = std::move(parts);
  return tensor;
}

absl::StatusOr<AffineTensor> AffineTensor::allocate(const DeviceContext& device, Format format,
                                                    const Extents& shape) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_affine_format("the tensor", format));
  if (shape.size() != 2 && shape.size() != 3)
    return bad_argument("the shape is %s; it must have 2 dimensions, or 3", to_string(shape));
  TILEPIPE_RETURN_IF_ERROR(byte_size(format.stored_type(), shape).status());
  return detail::place_affine(device, detail::affine_parts(format, shape), detail::allocate_padded);
}

absl::StatusOr<AffineTensor> AffineTensor::upload(const DeviceContext& device,
                                                  const HostAffine& tensor) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_affine("tensor", tensor.view()));
  return detail::place_affine(device, tensor.view(), detail::upload_padded);
}

absl::StatusOr<HostAffine> AffineTensor::download() const {
  HostAffine host{view_.element, view_.block, {}, {}, {}, view_.k};
  TILEPIPE_ASSIGN_OR_RETURN(host.values, detail::download_part(owners_[0], view_.values));
  TILEPIPE_ASSIGN_OR_RETURN(host.scales, detail::download_part(owners_[1], view_.scales));
  if (view_.zero_points) {
    TILEPIPE_ASSIGN_OR_RETURN(host.zero_points,
                              detail::download_part(owners_[2], *view_.zero_points));
  }
  return host;
}

absl::Status detail::check_affine_format(const std::string& name, Format format) {
  using enum DType;
  const DType element = format.element;
  if (element != kI4 && element != kI8 && element != kE4m3 && element != kE5m2)
    return bad_argument("%s has elements of %s; they must be i4, i8, e4m3 or e5m2", name,
                        name_of(element));
  if (format.scale != kBf16 && format.scale != kF16 && format.scale != kF32) {
    return bad_argument("%s.scales is %s; it must be bf16, f16 or f32", name,
                        format.scale ? name_of(*format.scale) : "missing");
  }
  if (const auto [rows, cols] = format.scale_block; rows < 0 || cols < 0) {
    return bad_argument("%s has blocks of %dx%d; each size must be positive, or 0 for all", name,
                        rows, cols);
  }
  if (format.zero_points && is_float(element))
    return bad_argument("%s has zero points, which only integers can have", name);
  return absl::OkStatus();
}

absl::Status detail::check_affine(const std::string& name, const AffineRef& tensor) {
  const Format format = tensor.format();
  TILEPIPE_RETURN_IF_ERROR(check_affine_format(name, format));
  TILEPIPE_RETURN_IF_ERROR(
      check_matrices({(name + ".values").c_str(), tensor.values}, {format.stored_type()}));
  const i64 k = tensor.shape().back();
  if (k < 0 || k > kMaxMatrixExtent || ceil_div<i64>(k, format.packing()) != tensor.values.cols()) {
    return bad_argument("%s.k is %d; it must be what its values of %s hold, and at most %d", name,
                        k, to_string(tensor.values.shape), kMaxMatrixExtent);
  }
  const auto check_grid = [&](const char* part, const TensorRef& grid, DType type) {
    const std::string full = name + part;
    TILEPIPE_RETURN_IF_ERROR(check_matrices({full.c_str(), grid}, {type}));
    const Extents wanted = scale_shape(tensor.shape(), tensor.block);
    if (grid.shape == wanted) return absl::OkStatus();
    return check_shape({full.c_str(), grid}, wanted, ("for " + name_of(format)).c_str());
  };
  TILEPIPE_RETURN_IF_ERROR(check_grid(".scales", tensor.scales, tensor.scales.dtype));
  return tensor.zero_points ? check_grid(".zero_points", *tensor.zero_points, DType::kI8)
                            : absl::OkStatus();
}

AffineRef detail::affine_parts(Format format, const Extents& shape) {
  Extents values = shape;
  values.back() = ceil_div<i64>(shape.back(), format.packing());
  const Extents grid = scale_shape(shape, format.scale_block);
  AffineRef parts{format.element,
                  format.scale_block,
                  {nullptr, format.stored_type(), values},
                  {nullptr, *format.scale, grid},
                  {},
                  shape.back()};
  if (format.zero_points) parts.zero_points = {nullptr, DType::kI8, grid};
  return parts;
}

}  // namespace tilepipe
