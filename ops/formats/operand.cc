#include <tilepipe/ops/detail/views.h>
#include <tilepipe/ops/formats/affine/reference.h>
#include <tilepipe/ops/formats/detail/parts.h>
#include <tilepipe/ops/formats/fp8/reference.h>
#include <tilepipe/ops/formats/microscaled/reference.h>
#include <tilepipe/ops/formats/operand.h>
#include <tilepipe/ops/formats/sparse/reference.h>

namespace tilepipe {
namespace {

absl::Status copy_into(HostTensor& to, const TensorRef& from) {
  TILEPIPE_ASSIGN_OR_RETURN(to, HostTensor::copy_of(from));
  return absl::OkStatus();
}

template <class Owner> GemmOperand view_of(const Owner& owner) { return owner; }
GemmOperand view_of(const detail::PackedAffine& owner) {
  return detail::as_packed(owner.tensor.view());
}

// Replaces each part that has a value for each block by `change` of it.
template <class F> void change_scales(GemmOperand& operand, F change) {
  if (operand.scales) operand.scales = change(*operand.scales);
  if (!operand.affine) return;
  operand.affine->scales = change(operand.affine->scales);
  if (auto& zero_points = operand.affine->zero_points) zero_points = change(*zero_points);
}

}  // namespace

absl::StatusOr<HostOperand> detail::copy_of(const GemmOperand& view) {
  if (view.affine) return HostOperand::of(HostAffine::copy_of(view.as_affine()));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor values, HostTensor::copy_of(view.values));
  if (view.meta) {
    TILEPIPE_ASSIGN_OR_RETURN(HostTensor meta, HostTensor::copy_of(*view.meta));
    return HostOperand(HostSparse{std::move(values), std::move(meta)});
  }
  if (!view.scales) return HostOperand(std::move(values));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor scales, HostTensor::copy_of(*view.scales));
  if (!view.micro_format)
    return HostOperand(HostFp8{std::move(values), std::move(scales), view.block});
  HostMicro micro{*view.micro_format, std::move(values), std::move(scales), view.k};
  if (has_tensor_scale(micro.format))
    TILEPIPE_RETURN_IF_ERROR(copy_into(micro.tensor_scale, *view.tensor_scale));
  return HostOperand(std::move(micro));
}

GemmOperand::GemmOperand(const MicroRef& micro)
    : values(micro.values),
      scales(micro.scales),
      micro_format(micro.format),
      scale_layout(micro.scale_layout),
      k(micro.k) {
  const TensorRef& whole = micro.tensor_scale;
  if (has_tensor_scale(micro.format) || (whole.data != nullptr && whole.cols() > 0))
    tensor_scale = whole;
}

GemmOperand::GemmOperand(const PreparedWeights& prepared) {
  const detail::PreparedForm& form = detail::form_of(prepared);
  if (const auto* blocks = std::get_if<detail::PackedTensor>(&form)) {
    values = {nullptr, DType::kU8, value_shape(prepared.format(), prepared.shape())};
    micro_format = prepared.format();
    k = prepared.shape().back();
    packed = blocks->blocks.view();
    if (blocks->tensor_scale) tensor_scale = blocks->tensor_scale->view();
  } else {
    *this = std::get<MicroTensor>(form);
  }
  constant = true;
}

GemmOperand::GemmOperand(const AffineRef& parts) : values(parts.values) {
  const Format format = parts.format();
  if (format.is_block_fp8()) {
    *this = Fp8Ref{parts.values, parts.scales, format.fp8_block()};
    return;
  }
  k = TensorRef{.shape = parts.shape()}.cols();
  affine = {parts.element, parts.block, parts.scales, parts.zero_points};
}

GemmOperand GemmOperand::of(Format format, const TensorRef& values, const TensorRef& beside,
                            const TensorRef& tensor_scale) {
  if (format.two_of_four) return SparseRef{values, beside};
  if (const std::optional<MicroFormat> micro = format.micro_format()) {
    return MicroRef{
        *micro,      values, beside, values.cols() * format.packing(), ScaleLayout::kRowMajor,
        tensor_scale};
  }
  if (format.is_affine()) return AffineRef{format.element, format.scale_block, values, beside};
  return format.scale ? GemmOperand(Fp8Ref{values, beside, format.fp8_block()}) : values;
}

Format GemmOperand::format() const {
  if (micro_format) return Format::microscaled(*micro_format);
  if (scales) return Format::fp8(block);
  if (affine) {
    return Format::affine(affine->element, affine->block, affine->scales.dtype,
                          affine->zero_points.has_value());
  }
  return meta ? Format::sparse(values.dtype) : Format::plain(values.dtype);
}

Extents GemmOperand::shape() const {
  Extents shape = values.shape;
  if (!shape.empty()) shape.back() = micro_format || affine ? k : shape.back() * (meta ? 2 : 1);
  return shape;
}

MicroRef GemmOperand::as_micro() const {
  return {*micro_format,
          values,
          scales.value_or(TensorRef{}),
          k,
          scale_layout,
          tensor_scale.value_or(TensorRef{})};
}

AffineRef GemmOperand::as_affine() const {
  if (!affine) return {values.dtype, format().scale_block, values, scales.value_or(TensorRef{})};
  return {affine->element, affine->block, values, affine->scales, affine->zero_points, k};
}

GemmOperand HostOperand::view() const {
  if (const auto* affine = as<HostAffine>()) return affine->view();
  if (const auto* plain = as<HostTensor>()) return plain->view();
  if (const auto* micro = as<HostMicro>()) return micro->view();
  if (const auto* fp8 = as<HostFp8>())
    return Fp8Ref{fp8->values.view(), fp8->scales.view(), fp8->block};
  return SparseRef{as<HostSparse>()->values.view(), as<HostSparse>()->meta.view()};
}

absl::StatusOr<HostTensor> HostOperand::dequantized() const {
  if (const auto* plain = as<HostTensor>()) return HostTensor::copy_of(plain->view());
  if (const auto* fp8 = as<HostFp8>()) return dequantize(*fp8);
  if (const auto* micro = as<HostMicro>()) return dequantize(*micro);
  if (const auto* affine = as<HostAffine>()) return dequantize(*affine);
  return decompress(*as<HostSparse>());
}

absl::StatusOr<HostOperand> HostOperand::matrix(i64 index) const {
  GemmOperand one = view();
  TILEPIPE_RETURN_IF_ERROR(detail::check_parts("the operand", one));
  const i64 matrices = one.values.rank() == 3 ? one.values.shape[0] : 1;
  if (index < 0 || index >= matrices)
    return bad_argument("the index is %d; the operand has %d matrices", index, matrices);
  if (one.values.rank() == 2) return *this;
  if (one.micro_format) return detail::copy_of(one.as_micro().matrix(index));
  one.values = detail::matrix_in(one.values, index);
  change_scales(one, [&](const TensorRef& part) { return detail::matrix_in(part, index); });
  return detail::copy_of(one);
}

absl::StatusOr<HostOperand> HostOperand::row_range(i64 begin, i64 end) const {
  GemmOperand part = view();
  TILEPIPE_RETURN_IF_ERROR(detail::check_parts("the operand", part));
  const int block = format().scale_block.row;
  if (part.values.rank() != 2 || begin < 0 || begin > end || end > rows() ||
      begin % std::max(block, 1) != 0) {
    return bad_argument("rows %d to %d are no range of %s that starts a block", begin, end,
                        to_string(*this));
  }
  part.values = part.values.slice(0, begin, end);
  if (part.meta) part.meta = part.meta->slice(0, begin, end);
  change_scales(part, [&](const TensorRef& grid) {
    return block == 0
               ? grid
               : grid.slice(0, begin / block, begin / block + ceil_div<i64>(end - begin, block));
  });
  return detail::copy_of(part);
}

absl::StatusOr<HostOperand> HostOperand::transposed() const {
  GemmOperand turned = view();
  if (const Coord block = format().scale_block;
      turned.meta || block.row != block.col || format().packing() > 1) {
    return bad_argument("%s cannot be transposed, as its blocks lie along its rows",
                        to_string(*this));
  }
  turned.values = turned.values.transposed();
  turned.k = turned.values.cols();
  change_scales(turned, [](const TensorRef& part) { return part.transposed(); });
  return detail::copy_of(turned);
}

std::string to_string(const HostOperand& operand) {
  return to_string(operand.shape()) + " " + full_name_of(operand.format());
}

DeviceOperand::DeviceOperand(Owner owner)
    : owner_(std::make_shared<const Owner>(std::move(owner))),
      view_(std::visit([](const auto& tensor) { return view_of(tensor); }, *owner_)) {}

template <class T> absl::StatusOr<DeviceOperand> DeviceOperand::of(absl::StatusOr<T> owner) {
  TILEPIPE_RETURN_IF_ERROR(owner.status());
  return DeviceOperand(Owner(std::in_place_type<T>, *std::move(owner)));
}

absl::StatusOr<DeviceOperand> DeviceOperand::cropped(absl::StatusOr<DeviceTensor> padded,
                                                     const Extents& shape) {
  TILEPIPE_ASSIGN_OR_RETURN(DeviceOperand operand, of(std::move(padded)));
  operand.view_.values.shape = shape;
  return operand;
}

absl::StatusOr<DeviceOperand> DeviceOperand::allocate(const DeviceContext& device, Format format,
                                                      const Extents& shape) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_format(format, shape));
  if (format.is_block_fp8()) return of(Fp8Tensor::allocate(device, shape, format.fp8_block()));
  if (format.is_affine()) return of(AffineTensor::allocate(device, format, shape));
  if (format.scale) return of(MicroTensor::allocate(device, *format.micro_format(), shape));
  if (format.two_of_four)
    return of(SparseTensor::allocate(device, format.element, shape[0], shape[1]));
  return cropped(device.allocate(format.element, detail::padded_for_tma(format.element, shape)),
                 shape);
}

absl::StatusOr<DeviceOperand> DeviceOperand::upload(const DeviceContext& device,
                                                    const HostOperand& operand) {
  if (const auto* fp8 = operand.as<HostFp8>()) return of(Fp8Tensor::upload(device, *fp8));
  if (const auto* micro = operand.as<HostMicro>()) return of(MicroTensor::upload(device, *micro));
  if (const auto* affine = operand.as<HostAffine>())
    return of(AffineTensor::upload(device, *affine));
  if (const auto* sparse = operand.as<HostSparse>())
    return of(SparseTensor::upload(device, *sparse));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor padded, operand.as<HostTensor>()->with_padded_rows());
  return cropped(device.upload(padded), operand.shape());
}

absl::StatusOr<DeviceOperand> DeviceOperand::upload_weights(const DeviceContext& device,
                                                            const HostOperand& operand) {
  if (const auto* micro = operand.as<HostMicro>())
    return of(PreparedWeights::upload(device, *micro));
  if (const auto* affine = operand.as<HostAffine>();
      affine != nullptr && detail::can_pack(operand.format()))
    return of(detail::upload_packed(device, *affine));
  const auto* sparse = operand.as<HostSparse>();
  if (sparse == nullptr) return upload(device, operand);
  TILEPIPE_ASSIGN_OR_RETURN(SparseTensor tensor, SparseTensor::upload(device, *sparse));
  TILEPIPE_RETURN_IF_ERROR(tensor.prepare(device.stream()));
  return DeviceOperand(std::move(tensor));
}

absl::StatusOr<HostOperand> DeviceOperand::download() const {
  return std::visit(
      [&]<class T>(const T& tensor) -> absl::StatusOr<HostOperand> {
        if constexpr (std::is_same_v<T, PreparedWeights> ||
                      std::is_same_v<T, detail::PackedAffine>) {
          return bad_argument("these %s weights are prepared for a kernel; keep the host's copy",
                              name_of(view_.format()));
        } else if constexpr (std::is_same_v<T, DeviceTensor>) {
          return HostOperand::of(detail::download_part(tensor, view_.values));
        } else {
          return HostOperand::of(tensor.download());
        }
      },
      *owner_);
}

}  // namespace tilepipe
