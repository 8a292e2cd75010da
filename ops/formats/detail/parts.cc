#include <algorithm>

#include <tilepipe/ops/formats/detail/parts.h>
#include <tilepipe/ops/formats/sparse/detail/checks.h>

namespace tilepipe::detail {

absl::Status check_format(Format format, const Extents& shape) {
  if (format.is_affine()) {
    TILEPIPE_RETURN_IF_ERROR(check_affine_format("the format", format));
  } else if (format.scale && std::ranges::count(kFormats, format, &NamedFormat::format) == 0) {
    return bad_argument("the format is %s, which is none of kFormats", name_of(format));
  }
  if (format.two_of_four ? shape.size() != 2 : shape.size() < 2 || shape.size() > 3) {
    return bad_argument("the shape is %s; for %s it must have 2 dimensions%s", to_string(shape),
                        name_of(format), format.two_of_four ? "" : ", or 3");
  }
  return byte_size(format.stored_type(), shape).status();
}

absl::Status check_parts(const std::string& name, const GemmOperand& operand) {
  if (operand.micro_format && operand.packed) {
    TILEPIPE_RETURN_IF_ERROR(check_micro_shape(name, *operand.micro_format, operand.shape()));
    if (operand.tensor_scale)
      TILEPIPE_RETURN_IF_ERROR(check_tensor_scale(name, operand.as_micro()));
    return check_shape({(name + ".packed").c_str(), *operand.packed},
                       packed_shape(*operand.micro_format, operand.shape()), "to match its values");
  }
  if (operand.micro_format) return check_micro(name, operand.as_micro());
  if (operand.affine && operand.packed) {
    TILEPIPE_RETURN_IF_ERROR(check_affine(name, operand.as_affine()));
    if (operand.affine->element != DType::kI4)
      return bad_argument("%s is packed; only i4 can be", name);
    return check_shape({(name + ".packed").c_str(), *operand.packed},
                       packed_int4_shape(operand.shape()), "to match its values");
  }
  if (operand.affine) return check_affine(name, operand.as_affine());
  if (operand.scales)
    return check_fp8((name + ".values").c_str(), (name + ".scales").c_str(), operand.as_fp8());
  if (!operand.meta) return check_matrices({name.c_str(), operand.values}, {operand.values.dtype});
  return operand.packed ? check_packed(name, operand.as_sparse())
                        : check_natural(name, operand.as_sparse());
}

absl::Status check_apart(Argument output, const std::string& name, const GemmOperand& operand) {
  const auto apart = [&](const char* part, const TensorRef& tensor) {
    return check_output(output, {{(name + part).c_str(), tensor}});
  };
  if (operand.format().is_plain()) return apart("", operand.values);
  absl::Status status;
  if (operand.meta || !operand.packed) status = apart(".values", operand.values);
  if (operand.scales) status.Update(apart(".scales", *operand.scales));
  if (const auto& affine = operand.affine) {
    status.Update(apart(".scales", affine->scales));
    if (affine->zero_points) status.Update(apart(".zero_points", *affine->zero_points));
  }
  if (operand.tensor_scale) status.Update(apart(".tensor_scale", *operand.tensor_scale));
  if (operand.packed) status.Update(apart(operand.meta ? ".packed_meta" : "", *operand.packed));
  if (operand.meta && !operand.packed) status.Update(apart(".meta", *operand.meta));
  return status;
}

GemmOperand as_packed(const AffineRef& parts) {
  GemmOperand operand = parts;
  operand.packed = parts.values;
  operand.values.shape.back() = ceil_div<i64>(parts.k, 2);
  operand.constant = true;
  return operand;
}

absl::Status check_quantize_options(Format format, const MicroQuantizeOptions& options) {
  if (options.rule > ScaleRule::kRoundUp) {
    return bad_argument("options.rule is %d; it must be kFloor or kRoundUp",
                        static_cast<int>(options.rule));
  }
  const bool rounds = options.rule == ScaleRule::kRoundUp;
  if (options.given_tensor_scale && !format.has_one_scale())
    return bad_argument("a tensor scale is given, but %s has none", name_of(format));
  if (rounds && !format.scale)
    return bad_argument("scales are to be rounded up, but %s has none", name_of(format));
  if (rounds && options.given_tensor_scale && !format.tensor_scale)
    return bad_argument("scales are to be rounded up, but the one of %s is given", name_of(format));
  return absl::OkStatus();
}

absl::Status clear_scales(const TensorRef& scales, const Stream& stream) {
  const i64 run = scales.strides[0] == 1 ? scales.shape[0] : 1;
  for (i64 i = 0; i < scales.shape[0]; i += run) {
    TILEPIPE_RETURN_IF_ERROR(
        stream.fill(scales.slice(0, i, i + 1).data, 0, static_cast<size_t>(run) * sizeof(float)));
  }
  return absl::OkStatus();
}

TensorRef Placeholders::tensor(DType type, const Extents& shape) {
  address_ += u64{1} << 53;
  return {bit_cast<void*>(address_), type, shape, row_major_strides(padded_for_tma(type, shape))};
}

absl::StatusOr<GemmOperand> Placeholders::operand(Format format, const Extents& shape,
                                                  const std::string& arch) {
  TILEPIPE_RETURN_IF_ERROR(check_format(format, shape));
  const DType type = format.stored_type();
  if (format.is_plain()) return GemmOperand(tensor(type, shape));

  if (format.two_of_four) {
    const DType stored = type == DType::kTf32 ? DType::kF32 : type;
    const DType word = default_meta_dtype(stored);
    TILEPIPE_ASSIGN_OR_RETURN(const i64 words, meta_cols(stored, word, shape[1]));
    SparseRef sparse{tensor(stored, {shape[0], shape[1] / 2}), tensor(word, {shape[0], words})};
    if (!arch.empty()) sparse.packed_meta = tensor(DType::kU32, packed_meta_shape(sparse.values));
    return GemmOperand(sparse);
  }

  if (!format.is_microscaled()) {
    AffineRef parts = affine_parts(format, shape);
    const auto place = [&](TensorRef& part, bool column_major) {
      part = column_major ? tensor(part.dtype, part.transposed().shape).transposed()
                          : tensor(part.dtype, part.shape);
    };
    const bool packs = !arch.empty() && can_pack(format);
    if (packs) parts.values.shape = packed_int4_shape(shape);
    place(parts.values, false);
    place(parts.scales, parts.block.row == 1);
    if (parts.zero_points) place(*parts.zero_points, true);
    return packs ? as_packed(parts) : GemmOperand(parts);
  }

  const MicroFormat micro = *format.micro_format();
  constexpr ScaleLayout kLayout = ScaleLayout::kInterleaved;
  GemmOperand operand =
      MicroRef{micro, tensor(type, value_shape(micro, shape)),
               tensor(*format.scale, scale_shape(micro, shape, kLayout)), shape.back(), kLayout};
  if (format.tensor_scale) operand.tensor_scale = tensor(DType::kF32, {1});
  operand.constant = !arch.empty();
  if (can_pack(micro, shape, arch)) {
    operand.packed = tensor(DType::kU8, packed_shape(micro, shape));
    operand.scales.reset();
  }
  return operand;
}

}  // namespace tilepipe::detail
