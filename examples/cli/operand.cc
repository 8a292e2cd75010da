#include "operand.h"

#include <tilepipe/ops/microscaled/reference.h>
#include <tilepipe/ops/quantize/reference.h>
#include <tilepipe/ops/sparse/reference.h>

namespace tilepipe::cli {
namespace {

absl::StatusOr<HostTensor> matrix_of(const HostTensor& tensor, i64 index) {
  const TensorRef one = tensor.view().slice(0, index, index + 1);
  return HostTensor::copy_of({one.data, one.dtype, {one.rows(), one.cols()}});
}

}  // namespace

Format Operand::format() const {
  if (const auto* plain = as<HostTensor>()) return Format::plain(plain->dtype());
  if (const auto* micro = as<HostMicro>()) return Format::microscaled(micro->format);
  if (const auto* sparse = as<HostSparse>()) return Format::sparse(sparse->values.dtype());
  return Format::fp8_block();
}

Extents Operand::shape() const {
  if (const auto* plain = as<HostTensor>()) return plain->shape();
  if (const auto* fp8 = as<HostFp8>()) return fp8->values.shape();
  if (const auto* micro = as<HostMicro>()) return micro->shape();
  const TensorRef kept = as<HostSparse>()->values.view();
  return {kept.rows(), 2 * kept.cols()};
}

std::string Operand::describe() const {
  const auto* fp8 = as<HostFp8>();
  return to_string(shape()) + " " + name_of(format()) +
         (fp8 != nullptr ? " " + name_of(fp8->block) : "");
}

absl::StatusOr<HostTensor> Operand::values() const {
  if (const auto* plain = as<HostTensor>()) return HostTensor::copy_of(plain->view());
  if (const auto* fp8 = as<HostFp8>()) return dequantize(*fp8);
  if (const auto* micro = as<HostMicro>()) return dequantize(*micro);
  return decompress(*as<HostSparse>());
}

absl::StatusOr<HostTensor> Operand::values_of_matrix(i64 index) const {
  if (shape().size() == 2) return values();
  if (const auto* plain = as<HostTensor>()) return matrix_of(*plain, index);
  if (const auto* fp8 = as<HostFp8>()) {
    HostFp8 one{{}, {}, fp8->block};
    TILEPIPE_ASSIGN_OR_RETURN(one.values, matrix_of(fp8->values, index));
    TILEPIPE_ASSIGN_OR_RETURN(one.scales, matrix_of(fp8->scales, index));
    return dequantize(one);
  }
  const MicroRef view = as<HostMicro>()->view().matrix(index);
  HostMicro one{view.format, {}, {}, view.k};
  TILEPIPE_ASSIGN_OR_RETURN(one.values, HostTensor::copy_of(view.values));
  TILEPIPE_ASSIGN_OR_RETURN(one.scales, HostTensor::copy_of(view.scales));
  if (view.format == MicroFormat::kNvFp4) {
    TILEPIPE_ASSIGN_OR_RETURN(one.tensor_scale, HostTensor::copy_of(view.tensor_scale));
  }
  return dequantize(one);
}

absl::StatusOr<Operand> transposed(const Operand& operand) {
  if (const auto* plain = operand.as<HostTensor>())
    return operand_of(HostTensor::copy_of(plain->view().transposed()));
  const auto* fp8 = operand.as<HostFp8>();
  if (fp8 == nullptr || fp8->block != Fp8Block::k128x128) {
    return bad_argument("%s cannot be transposed, as its blocks lie along its rows",
                        operand.describe());
  }
  HostFp8 result{{}, {}, fp8->block};
  TILEPIPE_ASSIGN_OR_RETURN(result.values, HostTensor::copy_of(fp8->values.view().transposed()));
  TILEPIPE_ASSIGN_OR_RETURN(result.scales, HostTensor::copy_of(fp8->scales.view().transposed()));
  return Operand(std::move(result));
}

}  // namespace tilepipe::cli
