#include <tilepipe/ops/detail/views.h>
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

// Of a view of host memory whose scales, if it has any, are row-major. It is not 2:4.
absl::StatusOr<HostOperand> copy_of(const GemmOperand& view) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor values, HostTensor::copy_of(view.values));
  if (!view.scales) return HostOperand(std::move(values));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor scales, HostTensor::copy_of(*view.scales));
  if (!view.micro_format)
    return HostOperand(HostFp8{std::move(values), std::move(scales), view.block});
  HostMicro micro{*view.micro_format, std::move(values), std::move(scales), view.k};
  if (has_tensor_scale(micro.format))
    TILEPIPE_RETURN_IF_ERROR(copy_into(micro.tensor_scale, *view.tensor_scale));
  return HostOperand(std::move(micro));
}

}  // namespace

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

GemmOperand GemmOperand::of(Format format, const TensorRef& values, const TensorRef& beside,
                            const TensorRef& tensor_scale) {
  if (format.two_of_four) return SparseRef{values, beside};
  if (const std::optional<MicroFormat> micro = format.micro_format()) {
    return MicroRef{
        *micro,      values, beside, values.cols() * format.packing(), ScaleLayout::kRowMajor,
        tensor_scale};
  }
  return format.scale ? GemmOperand(Fp8Ref{values, beside, format.fp8_block()}) : values;
}

Format GemmOperand::format() const {
  if (micro_format) return Format::microscaled(*micro_format);
  if (scales) return Format::fp8(block);
  return meta ? Format::sparse(values.dtype) : Format::plain(values.dtype);
}

Extents GemmOperand::shape() const {
  Extents shape = values.shape;
  if (!shape.empty()) shape.back() = micro_format ? k : shape.back() * (meta ? 2 : 1);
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

GemmOperand HostOperand::view() const {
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
  return decompress(*as<HostSparse>());
}

absl::StatusOr<HostOperand> HostOperand::matrix(i64 index) const {
  GemmOperand one = view();
  TILEPIPE_RETURN_IF_ERROR(detail::check_parts("the operand", one));
  const i64 matrices = one.values.rank() == 3 ? one.values.shape[0] : 1;
  if (index < 0 || index >= matrices)
    return bad_argument("the index is %d; the operand has %d matrices", index, matrices);
  if (one.values.rank() == 2) return *this;
  if (one.micro_format) return copy_of(one.as_micro().matrix(index));
  one.values = detail::matrix_in(one.values, index);
  if (one.scales) one.scales = detail::matrix_in(*one.scales, index);
  return copy_of(one);
}

absl::StatusOr<HostOperand> HostOperand::transposed() const {
  GemmOperand turned = view();
  if (const Coord block = format().scale_block; turned.meta || block.row != block.col) {
    return bad_argument("%s cannot be transposed, as its blocks lie along its rows",
                        to_string(*this));
  }
  turned.values = turned.values.transposed();
  if (turned.scales) turned.scales = turned.scales->transposed();
  return copy_of(turned);
}

std::string to_string(const HostOperand& operand) {
  const Format format = operand.format();
  return to_string(operand.shape()) + " " + name_of(format) +
         (format.is_block_fp8() ? " " + name_of(format.fp8_block()) : "");
}

DeviceOperand::DeviceOperand(Owner owner)
    : owner_(std::make_shared<const Owner>(std::move(owner))),
      view_(std::visit([](const auto& tensor) { return GemmOperand(tensor); }, *owner_)) {}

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
  if (const auto* sparse = operand.as<HostSparse>())
    return of(SparseTensor::upload(device, *sparse));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor padded, operand.as<HostTensor>()->with_padded_rows());
  return cropped(device.upload(padded), operand.shape());
}

absl::StatusOr<DeviceOperand> DeviceOperand::upload_weights(const DeviceContext& device,
                                                            const HostOperand& operand) {
  if (const auto* micro = operand.as<HostMicro>())
    return of(PreparedWeights::upload(device, *micro));
  const auto* sparse = operand.as<HostSparse>();
  if (sparse == nullptr) return upload(device, operand);
  TILEPIPE_ASSIGN_OR_RETURN(SparseTensor tensor, SparseTensor::upload(device, *sparse));
  TILEPIPE_RETURN_IF_ERROR(tensor.prepare(device.stream()));
  return DeviceOperand(std::move(tensor));
}

absl::StatusOr<HostOperand> DeviceOperand::download() const {
  return std::visit(
      [&]<class T>(const T& tensor) -> absl::StatusOr<HostOperand> {
        if constexpr (std::is_same_v<T, PreparedWeights>) {
          return bad_argument("these %s weights are prepared for a kernel; keep the host's copy",
                              name_of(tensor.format()));
        } else if constexpr (std::is_same_v<T, DeviceTensor>) {
          TILEPIPE_ASSIGN_OR_RETURN(const HostTensor padded, tensor.download());
          TensorRef part = view_.values;
          part.data = padded.view().data;
          return copy_of(part);
        } else {
          return HostOperand::of(tensor.download());
        }
      },
      *owner_);
}

}  // namespace tilepipe
