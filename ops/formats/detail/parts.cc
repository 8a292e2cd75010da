#include <algorithm>

#include <tilepipe/ops/formats/detail/parts.h>
#include <tilepipe/ops/formats/sparse/detail/checks.h>

namespace tilepipe::detail {

absl::Status check_format(Format format, const Extents& shape) {
  if (format.scale && std::ranges::count(kFormats, format, &NamedFormat::format) == 0)
    return bad_argument("the format is %s, which is none of kFormats", name_of(format));
  if (format.two_of_four ? shape.size() != 2 : shape.size() < 2 || shape.size() > 3) {
    return bad_argument("the shape is %s; for %s it must have 2 dimensions%s", to_string(shape),
                        name_of(format), format.two_of_four ? "" : ", or 3");
  }
  return byte_size(format.stored_type(), shape).status();
}

absl::Status check_parts(const std::string& name, const GemmOperand& operand) {
  if (operand.micro_format && operand.packed) {
    TILEPIPE_RETURN_IF_ERROR(check_micro_shape(name, *operand.micro_format, operand.shape()));
    return check_shape({(name + ".packed").c_str(), *operand.packed},
                       packed_shape(*operand.micro_format, operand.shape()), "to match its values");
  }
  if (operand.micro_format) return check_micro(name, operand.as_micro());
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
  if (operand.tensor_scale) status.Update(apart(".tensor_scale", *operand.tensor_scale));
  if (operand.packed) status.Update(apart(operand.meta ? ".packed_meta" : "", *operand.packed));
  if (operand.meta && !operand.packed) status.Update(apart(".meta", *operand.meta));
  return status;
}

Extents padded_for_tma(DType type, Extents shape) {
  shape.back() = round_up<i64>(shape.back(), 16 / size_of(type));
  return shape;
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

  if (format.is_block_fp8()) {
    Extents scales = scale_shape(shape, format.fp8_block());
    const bool column_major = format.fp8_block() == Fp8Block::k1x128;
    if (column_major) std::swap(scales.back(), scales.end()[-2]);
    const TensorRef stored = tensor(DType::kF32, scales);
    return GemmOperand::of(format, tensor(type, shape),
                           column_major ? stored.transposed() : stored);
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
