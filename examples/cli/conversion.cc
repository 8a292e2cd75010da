#include "conversion.h"

#include <array>
#include <bit>

#include <tilepipe/ops/microscaled/quantize.h>
#include <tilepipe/ops/sparse/compress.h>

namespace tilepipe::cli {
namespace {

using Kind = Format::Kind;

absl::StatusOr<HostTensor> values_as(const Operand& operand, DType type) {
  if (const auto* plain = operand.as<HostTensor>()) return plain->converted(type);
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor values, operand.values());
  return values.converted(type);
}

absl::StatusOr<DeviceMatrix> upload_as(const DeviceContext& device, const Operand& operand,
                                       DType type) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor values, values_as(operand, type));
  return upload_matrix(device, values);
}

// In a type that the quantisers read.
absl::StatusOr<DeviceMatrix> upload_floats(const DeviceContext& device, const Operand& operand) {
  const Format stored = operand.format();
  const bool narrow = stored == Format::plain(DType::kBf16) || stored == Format::plain(DType::kF16);
  return upload_as(device, operand, narrow ? stored.element : DType::kF32);
}

// The same numbers, with each block's scale repeated for its rows.
absl::StatusOr<HostFp8> with_row_scales(const HostFp8& blocks) {
  HostFp8 rows{{}, {}, Fp8Block::k1x128};
  TILEPIPE_ASSIGN_OR_RETURN(rows.values, HostTensor::copy_of(blocks.values.view()));
  TILEPIPE_ASSIGN_OR_RETURN(
      rows.scales, HostTensor::zeros(DType::kF32, scale_shape(rows.values.shape(), rows.block)));
  const TensorRef from = blocks.scales.view();
  const i64 height = rows.values.view().rows();
  for (i64 i = 0; i < rows.scales.size(); ++i) {
    const i64 row = i / from.cols();
    const i64 band = row / height * from.rows() + row % height / 128;
    rows.scales.set(i, blocks.scales.get(band * from.cols() + i % from.cols()));
  }
  return rows;
}

absl::StatusOr<Operand> to_fp8(const Workbench& bench, const Operand& operand, Fp8Block block) {
  if (const auto* stored = operand.as<HostFp8>()) {
    if (stored->block == block) return operand;
    if (block == Fp8Block::k1x128) return operand_of(with_row_scales(*stored));
  }
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceMatrix x, upload_floats(bench.device, operand));
  TILEPIPE_ASSIGN_OR_RETURN(const Fp8Tensor result,
                            Fp8Tensor::allocate(bench.device, operand.shape(), block));
  bench.progress.begin("quantising");
  TILEPIPE_RETURN_IF_ERROR(quantize_fp8(x.view, result, bench.device.stream()));
  return operand_of(result.download());
}

absl::StatusOr<Operand> to_micro(const Workbench& bench, const Operand& operand, MicroFormat format,
                                 const ConversionOptions& options) {
  const DeviceContext& device = bench.device;
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceMatrix x, upload_floats(device, operand));
  TILEPIPE_ASSIGN_OR_RETURN(const MicroTensor result,
                            MicroTensor::allocate(device, format, operand.shape()));
  const bool given = format == MicroFormat::kNvFp4 && options.tensor_scale;
  if (given) {
    const auto bytes = std::bit_cast<std::array<u8, sizeof(float)>>(*options.tensor_scale);
    TILEPIPE_RETURN_IF_ERROR(device.write(result.view().tensor_scale.data, bytes));
  }
  bench.progress.begin("quantising");
  TILEPIPE_RETURN_IF_ERROR(quantize_microscaled(
      x.view, result, device.stream(), {.rule = options.rule, .given_tensor_scale = given}));
  return operand_of(result.download());
}

absl::StatusOr<Operand> compressed(const Workbench& bench, const Operand& operand, DType type,
                                   bool prune_first) {
  const Stream stream = bench.device.stream();
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceMatrix dense, upload_as(bench.device, operand, type));
  if (prune_first) {
    bench.progress.begin("pruning");
    TILEPIPE_RETURN_IF_ERROR(prune(dense.view, dense.view, stream));
  }
  bench.progress.begin("compressing");
  const absl::StatusOr<SparseTensor> result = compress(dense.view, stream);
  if (!absl::IsInvalidArgument(result.status())) {
    TILEPIPE_RETURN_IF_ERROR(result.status());
    return operand_of(result->download());
  }
  TILEPIPE_ASSIGN_OR_RETURN(const GroupConfig pattern, get_group_config(type));
  if (operand.cols() % pattern.group != 0) return result.status();
  return bad_argument(
      "%s (with `tilepipe compress --prune`%s)", result.status().message(),
      type == DType::kF32 ? "; for 2:4, give that command --dtype bf16 or f16" : "");
}

// Sparse tf32 is stored as f32, whose low bits the tensor cores would cut off rather than round.
absl::StatusOr<Operand> to_sparse(const Workbench& bench, Operand operand, DType element,
                                  bool prune_first) {
  const DType stored = element == DType::kTf32 ? DType::kF32 : element;
  const auto* sparse = operand.as<HostSparse>();
  if (sparse == nullptr || (sparse->values.dtype() == DType::kF32) != (stored == DType::kF32)) {
    TILEPIPE_ASSIGN_OR_RETURN(operand, compressed(bench, operand, stored, prune_first));
    sparse = operand.as<HostSparse>();
  }
  if (sparse->values.dtype() == element) return operand;
  HostSparse result;
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor rounded, sparse->values.converted(element));
  TILEPIPE_ASSIGN_OR_RETURN(result.values, rounded.converted(stored));
  TILEPIPE_ASSIGN_OR_RETURN(result.meta, HostTensor::copy_of(sparse->meta.view()));
  return Operand(std::move(result));
}

}  // namespace

absl::StatusOr<Operand> convert(const Workbench& bench, const Operand& operand, Format format,
                                const ConversionOptions& options) {
  if (format.kind == Kind::kFp8Block) return to_fp8(bench, operand, options.block);
  if (format == operand.format()) return operand;
  if (format.kind == Kind::kMicro) return to_micro(bench, operand, format.micro, options);
  if (format.kind == Kind::kSparse) return to_sparse(bench, operand, format.element, options.prune);
  return operand_of(values_as(operand, format.element));
}

absl::StatusOr<DeviceMatrix> upload_matrix(const DeviceContext& device, const HostTensor& matrix) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor padded, matrix.with_padded_rows());
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor storage, device.upload(padded));
  TensorRef view = storage.view();
  view.shape = matrix.shape();
  return DeviceMatrix{std::move(storage), std::move(view)};
}

}  // namespace tilepipe::cli
