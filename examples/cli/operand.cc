#include "operand.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include <tilepipe/ops/quantize/checkpoint.h>
#include <tilepipe/ops/quantize/reference.h>
#include <tilepipe/runtime/io/tensor_file.h>

namespace tilepipe::cli {
namespace {

constexpr std::array kFormatNames{"bf16", "f16", "fp8-block"};

// Both a path and a name may hold colons, so the path is the longest start that exists.
std::pair<std::string, std::optional<std::string>> split_source(const std::string& source) {
  std::error_code ignored;
  if (std::filesystem::exists(source, ignored)) return {source, std::nullopt};
  for (size_t colon = source.rfind(':'); colon != std::string::npos && colon > 0;
       colon = source.rfind(':', colon - 1)) {
    if (std::filesystem::exists(source.substr(0, colon), ignored))
      return {source.substr(0, colon), source.substr(colon + 1)};
  }
  return {source.substr(0, source.rfind(':')), std::nullopt};
}

absl::StatusOr<Operand> read_stored(const std::string& source) {
  auto [path, name] = split_source(source);
  TILEPIPE_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::open(path));
  if (!name) {
    const std::vector<std::string> names = names_without_scales(file);
    if (names.size() != 1)
      return bad_argument("'%s' holds %s; name one tensor, as in %s:NAME", path, file.list_names(),
                          path);
    name = names[0];
  }
  Operand operand;
  TILEPIPE_ASSIGN_OR_RETURN(const bool is_fp8, is_stored_as_fp8(file, *name));
  if (is_fp8) {
    TILEPIPE_ASSIGN_OR_RETURN(operand.scaled, read_fp8(file, *name));
  } else {
    TILEPIPE_ASSIGN_OR_RETURN(operand.plain, file.read(*name));
  }
  if (operand.stored().shape().size() != 2) {
    return bad_argument("'%s' has the shape %s; it must be a matrix, with 2 dimensions", source,
                        to_string(operand.stored().shape()));
  }
  return operand;
}

absl::Status transpose(HostTensor& matrix) {
  TILEPIPE_ASSIGN_OR_RETURN(matrix, HostTensor::copy_of(matrix.view().transposed()));
  return absl::OkStatus();
}

absl::StatusOr<Operand> transposed(Operand operand) {
  if (!operand.scaled) {
    TILEPIPE_RETURN_IF_ERROR(transpose(operand.plain));
  } else if (operand.scaled->block == Fp8Block::k128x128) {
    TILEPIPE_RETURN_IF_ERROR(transpose(operand.scaled->values));
    TILEPIPE_RETURN_IF_ERROR(transpose(operand.scaled->scales));
  } else {
    return bad_argument(
        "a matrix with 1x128 scales cannot be transposed, as its blocks lie along its rows");
  }
  return operand;
}

// The same numbers, with each block's scale repeated for its rows.
absl::StatusOr<HostFp8> with_row_scales(const HostFp8& blocks) {
  HostFp8 rows{{}, {}, Fp8Block::k1x128};
  TILEPIPE_ASSIGN_OR_RETURN(rows.values, HostTensor::copy_of(blocks.values.view()));
  const i64 across = blocks.scales.shape()[1];
  TILEPIPE_ASSIGN_OR_RETURN(rows.scales,
                            HostTensor::zeros(DType::kF32, {blocks.values.shape()[0], across}));
  for (i64 i = 0; i < rows.scales.size(); ++i)
    rows.scales.set(i, blocks.scales.get(i / across / 128 * across + i % across));
  return rows;
}

}  // namespace

const char* name_of(Format format) { return kFormatNames.at(static_cast<size_t>(format)); }

absl::StatusOr<Format> parse_format(const char* flag, const std::string& text) {
  const auto* found = std::ranges::find(kFormatNames, text);
  if (found != kFormatNames.end()) return static_cast<Format>(found - kFormatNames.begin());
  return bad_argument("%s is '%s'; this tilepipe has bf16, f16 and fp8-block", flag, text);
}

std::string Operand::describe() const {
  return to_string(stored().shape()) + " " +
         (scaled ? "fp8-block " + name_of(scaled->block) : name_of(plain.dtype()));
}

absl::StatusOr<HostTensor> Operand::values() const {
  return scaled ? dequantize(*scaled) : HostTensor::copy_of(plain.view());
}

absl::StatusOr<Operand> read_operand(const char* flag, const std::string& source,
                                     bool is_transposed) {
  absl::StatusOr<Operand> operand = read_stored(source);
  if (operand.ok() && is_transposed) operand = transposed(*std::move(operand));
  TILEPIPE_RETURN_IF_ERROR(in_context(flag, operand.status()));
  return operand;
}

absl::StatusOr<DeviceMatrix> upload_matrix(const DeviceContext& device, const HostTensor& matrix) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor padded, matrix.with_padded_rows());
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor storage, device.upload(padded));
  TensorRef view = storage.view().slice(1, 0, matrix.shape()[1]);
  return DeviceMatrix{std::move(storage), std::move(view)};
}

absl::StatusOr<Fp8Tensor> to_fp8(const Workbench& bench, const Operand& operand, Fp8Block block) {
  const DeviceContext& device = bench.device;
  if (operand.scaled && operand.scaled->block == block)
    return Fp8Tensor::upload(device, *operand.scaled);
  if (operand.scaled && block == Fp8Block::k1x128) {
    TILEPIPE_ASSIGN_OR_RETURN(const HostFp8 rows, with_row_scales(*operand.scaled));
    return Fp8Tensor::upload(device, rows);
  }
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor values, operand.values());
  if (values.dtype() != DType::kBf16 && values.dtype() != DType::kF16 &&
      values.dtype() != DType::kF32) {
    TILEPIPE_ASSIGN_OR_RETURN(values, values.converted(DType::kF32));
  }
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceMatrix x, upload_matrix(device, values));
  TILEPIPE_ASSIGN_OR_RETURN(Fp8Tensor result,
                            Fp8Tensor::allocate(device, operand.rows(), operand.cols(), block));
  bench.progress.begin("quantising");
  TILEPIPE_RETURN_IF_ERROR(quantize_fp8(x.view, result, device.stream()));
  TILEPIPE_RETURN_IF_ERROR(device.stream().synchronize());
  return result;
}

}  // namespace tilepipe::cli
