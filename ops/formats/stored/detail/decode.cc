#include <algorithm>
#include <cmath>

#include <tilepipe/ops/formats/stored/detail/stored_weight.h>
#include <tilepipe/runtime/device/detail/float_environment.h>

namespace tilepipe::detail::stored {
namespace {

// Field `index` of a stream of fields of at most 8 bits.
int field_of(const u8* bytes, i64 index, int bits) {
  const i64 first = index * bits;
  const int next = first % 8 + bits > 8 ? bytes[first / 8 + 1] : 0;
  return (bytes[first / 8] | next << 8) >> first % 8 & ((1 << bits) - 1);
}

i64 lines_of(const HostTensor& tensor) {
  return tensor.size() == 0 ? 0 : tensor.size() / tensor.shape().back();
}

// One element in each byte.
absl::StatusOr<HostTensor> unpacked(const HostTensor& stored, const StoredWeight& weight) {
  if (weight.coding == Coding::kOneEach) return relabelled(stored, weight.element, weight.shape);
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor elements, HostTensor::zeros(weight.element, weight.shape));
  const i64 rows = lines_of(elements);
  const i64 k = weight.shape.back();
  const int offset = weight.element == DType::kI8 ? 1 << (weight.bits - 1) : 0;
  const u8* const from = stored.bytes().data();
  u8* to = elements.bytes().data();
  for (i64 row = 0; row < rows; ++row) {
    const u8* const line = from + row * (std::ssize(stored.bytes()) / rows);
    for (i64 col = 0; col < k; ++col) {
      const int code = weight.coding == Coding::kRowPairs
                           ? field_of(from + row / 2 * k + col, row % 2, 4) ^ 8
                           : field_of(line, col, weight.bits);
      *to++ = static_cast<u8>(code - offset);
    }
  }
  return elements;
}

// As `weight.format` stores them.
absl::StatusOr<HostTensor> read_values(const TensorFile& file, const StoredWeight& weight) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor stored, file.read(weight.parts.values));
  if (weight.format.packing() == 1) {
    const bool as_it_is = stored.dtype() == weight.element && stored.shape() == weight.shape;
    return as_it_is ? std::move(stored) : unpacked(stored, weight);
  }
  Extents shape = weight.shape;
  const i64 k = shape.back();
  shape.back() = ceil_div<i64>(k, 2);
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor values, HostTensor::zeros(DType::kU8, shape));
  const i64 rows = lines_of(values);
  u8* const to = values.bytes().data();
  if (weight.coding == Coding::kBitStream && weight.bits == 4) {
    for (i64 row = 0; row < rows; ++row) {
      std::copy_n(stored.bytes().data() + row * (std::ssize(stored.bytes()) / rows), shape.back(),
                  to + row * shape.back());
    }
    return values;
  }
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor elements, unpacked(stored, weight));
  const int offset = weight.element == DType::kI8 ? 8 : 0;
  for (i64 i = 0; i < elements.size(); ++i)
    to[i / k * shape.back() + i % k / 2] |=
        static_cast<u8>(((elements.bytes().data()[i] + offset) & 15) << i % k % 2 * 4);
  return values;
}

// In the shape of the stored blocks.
absl::StatusOr<HostTensor> read_scales(const TensorFile& file, const StoredWeight& weight) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor stored, file.read(weight.parts[Role::kScales]));
  TILEPIPE_ASSIGN_OR_RETURN(
      HostTensor grid, HostTensor::zeros(weight.scale, scale_shape(weight.shape, weight.block)));
  const i64 cols = grid.shape().back();
  const i64 width = size_of(weight.scale);
  const i64 band_bytes = round_up<i64>(cols, kScaleAtomCols) * kScaleAtomRows;
  for (i64 i = 0; i < grid.size(); ++i) {
    i64 from = i % stored.size();
    if (weight.swizzled) {
      const Coord at = interleaved_position(static_cast<int>(i / cols % kScaleAtomRows),
                                            static_cast<int>(i % cols));
      from = i / cols / kScaleAtomRows * band_bytes + at.col;
    }
    std::copy_n(stored.bytes().data() + from * width, width, grid.bytes().data() + i * width);
  }
  return grid;
}

// The index in the grid of the stored blocks of an element, whose row counts those of all matrices.
i64 block_index(const StoredWeight& weight, const HostTensor& grid, i64 row, i64 col) {
  const i64 n = weight.shape.end()[-2];
  const auto block = [](i64 index, int size) { return size == 0 ? 0 : index / size; };
  return (row / n * grid.shape().end()[-2] + block(row % n, weight.block.row)) *
             grid.shape().back() +
         block(col, weight.block.col);
}

// For the blocks of `weight.format`, each of which lies in one stored block.
absl::StatusOr<HostTensor> regridded(HostTensor grid, const StoredWeight& weight, DType type) {
  const Coord block = weight.format.scale_block;
  const Extents shape = scale_shape(weight.shape, block);
  if (block == weight.block && type == grid.dtype()) return grid;
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor result, HostTensor::zeros(type, shape));
  if (grid.size() == 0 || std::ranges::count(weight.shape, 0) > 0) return result;
  const i64 bands = shape.end()[-2];
  for (i64 i = 0; i < result.size(); ++i) {
    const i64 band = i / shape.back();
    const i64 row = band / bands * weight.shape.end()[-2] + band % bands * block.row;
    const i64 from = block_index(weight, grid, row, i % shape.back() * block.col);
    if (size_of(type) == 1) {
      result.bytes().data()[i] = grid.bytes().data()[from];
    } else {
      result.set(i, grid.get(from));
    }
  }
  return result;
}

absl::StatusOr<HostTensor> read_tensor_scale(const TensorFile& file, const Companions& parts) {
  if (parts.has(Role::kTensorScale) || parts.has(Role::kInverseTensorScale))
    return read_factors(file, parts, Role::kTensorScale, Role::kInverseTensorScale);
  return HostTensor::of(DType::kF32, {1}, std::array{1.0});
}

// The numbers themselves, for a weight that no format holds.
absl::StatusOr<HostTensor> widened(const TensorFile& file, const StoredWeight& weight) {
  const Companions& parts = weight.parts;
  const auto optional = [&](Role role, bool wanted) {
    return wanted ? file.read(parts[role]) : HostTensor();
  };
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor elements, read_values(file, weight));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor scales, read_scales(file, weight));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor zeros,
                            weight.zero_points ? read_zero_points(file, weight) : HostTensor());
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor whole, weight.scale == DType::kUe4m3
                                                        ? read_tensor_scale(file, parts)
                                                        : HostTensor());
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor groups, optional(Role::kGroupIndex, weight.reordered));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor of_columns,
                            optional(Role::kColumnScales, parts.has(Role::kColumnScales)));
  if (whole.size() > 1 && (weight.shape.size() != 3 || whole.size() != weight.shape[0]))
    return bad_argument("%s has %d tensor scales; it needs 1, or one for each matrix",
                        file.describe(parts.values), whole.size());
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor out, HostTensor::zeros(DType::kF32, weight.shape));
  const i64 k = weight.shape.back();
  for (i64 i = 0; i < out.size(); ++i) {
    const i64 col =
        weight.reordered ? static_cast<i64>(groups.get(i % k)) * weight.block.col : i % k;
    const i64 at = block_index(weight, scales, i / k, col);
    double x = (elements.get(i) - (weight.zero_points ? zeros.get(at) : 0)) * scales.get(at);
    if (whole.size() > 0) x *= whole.get(i / (out.size() / whole.size()));
    out.set(i, of_columns.size() > 0 ? x * of_columns.get(i % k) : x);
  }
  return out;
}

absl::StatusOr<HostOperand::Parts> with_scales(const TensorFile& file, const StoredWeight& weight) {
  const Format format = weight.format;
  const i64 k = weight.shape.back();
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor values, read_values(file, weight));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor scales, read_scales(file, weight));
  TILEPIPE_ASSIGN_OR_RETURN(scales, regridded(std::move(scales), weight, *format.scale));
  if (format.is_block_fp8())
    return HostOperand::Parts(HostFp8{std::move(values), std::move(scales), format.fp8_block()});
  if (format.is_affine()) {
    HostAffine tensor{
        format.element, format.scale_block, std::move(values), std::move(scales), {}, k};
    if (format.zero_points) {
      TILEPIPE_ASSIGN_OR_RETURN(HostTensor zeros, read_zero_points(file, weight));
      TILEPIPE_ASSIGN_OR_RETURN(tensor.zero_points,
                                regridded(std::move(zeros), weight, DType::kI8));
    }
    return HostOperand::Parts(std::move(tensor));
  }
  HostMicro tensor{*format.micro_format(), std::move(values), std::move(scales), k};
  if (format.tensor_scale) {
    TILEPIPE_ASSIGN_OR_RETURN(tensor.tensor_scale, read_tensor_scale(file, weight.parts));
  }
  TILEPIPE_RETURN_IF_ERROR(
      in_context(file.describe(weight.parts.values), check_micro("weight", tensor.view())));
  TILEPIPE_RETURN_IF_ERROR(
      in_context(file.describe(weight.parts.values), check_unused_bits(tensor)));
  return HostOperand::Parts(std::move(tensor));
}

}  // namespace

absl::StatusOr<HostTensor> relabelled(const HostTensor& tensor, DType type, Extents shape) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor result, HostTensor::zeros(type, std::move(shape)));
  std::ranges::copy(tensor.bytes(), result.bytes().begin());
  return result;
}

absl::Status check_unused_bits(const HostMicro& tensor) {
  if (elements_per_byte(tensor.format) == 1) return absl::OkStatus();
  const std::span<const u8> values = tensor.values.bytes();
  const auto row_bytes = static_cast<size_t>(tensor.values.view().cols());
  for (size_t end = row_bytes; tensor.k % 2 == 1 && end <= values.size(); end += row_bytes) {
    if (values[end - 1] >> 4 != 0) {
      return bad_argument("row %d has a value after its %d columns; that nibble must be 0",
                          end / row_bytes - 1, tensor.k);
    }
  }
  if (!has_tensor_scale(tensor.format)) return absl::OkStatus();
  const std::span<const u8> scales = tensor.scales.bytes();
  const auto negative = std::ranges::find_if(scales, [](u8 code) { return code >= 0x80; });
  if (negative == scales.end()) return absl::OkStatus();
  return bad_argument("block scale %d has the code %#x; its sign bit must be clear",
                      negative - scales.begin(), *negative);
}

absl::StatusOr<HostTensor> read_factors(const TensorFile& file, const Companions& parts, Role plain,
                                        Role inverse) {
  const bool inverted = !parts.has(plain);
  const std::string& name = parts[inverted ? inverse : plain];
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor stored, file.read(name));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor factors, HostTensor::zeros(DType::kF32, {stored.size()}));
  for (i64 i = 0; i < stored.size(); ++i) {
    factors.set(i, inverted ? 1 / stored.get(i) : stored.get(i));
    if (!is_float(stored.dtype()) || !std::isfinite(factors.get(i)) || factors.get(i) < 0) {
      return bad_argument(
          "%s holds the %s %g; it must be a float that gives a finite scale of 0 or more",
          file.describe(name), name_of(stored.dtype()), stored.get(i));
    }
  }
  if (stored.size() == 0)
    return bad_argument("%s is empty; it must hold a scale", file.describe(name));
  return factors;
}

absl::StatusOr<HostTensor> read_zero_points(const TensorFile& file, const StoredWeight& weight) {
  const std::string& name = weight.parts[Role::kZeroPoints];
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor stored, file.read(name));
  const Extents shape = scale_shape(weight.shape, weight.block);
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor zeros, HostTensor::zeros(DType::kI8, shape));
  // compressed-tensors packs them as it does the values, but down each column.
  Extents packed = shape;
  packed.end()[-2] = ceil_div<i64>(shape.end()[-2] * weight.bits, 32);
  if (stored.dtype() == DType::kI32 && weight.coding == Coding::kBitStream &&
      stored.shape() == packed) {
    TILEPIPE_ASSIGN_OR_RETURN(const HostTensor columns,
                              HostTensor::copy_of(stored.view().transposed()));
    const auto [rows, cols] = std::pair(shape.end()[-2], shape.back());
    for (i64 i = 0; i < zeros.size(); ++i) {
      const u8* const column =
          columns.bytes().data() + (i / (rows * cols) * cols + i % cols) * packed.end()[-2] * 4;
      zeros.set(i, field_of(column, i / cols % rows, weight.bits) - (1 << (weight.bits - 1)));
    }
    return zeros;
  }
  const Extents scales = file.header_of(weight.parts[Role::kScales])->shape;
  if (stored.size() != 1 && (stored.shape() != scales || stored.size() != zeros.size())) {
    return bad_argument("%s has the shape %s; it must be that of the scales, %s",
                        file.describe(name), to_string(stored.shape()), to_string(scales));
  }
  for (i64 i = 0; i < zeros.size(); ++i) {
    const double zero = stored.get(i % stored.size());
    zeros.set(i, zero);
    if (zeros.get(i) != zero)
      return bad_argument("%s holds %g; a zero point must be an int8", file.describe(name), zero);
  }
  return zeros;
}

void warn(const std::string& text, const std::function<void(const std::string&)>& handler) {
  if (handler) return handler(text);
  absl::FPrintF(stderr, "tilepipe: warning: %s\n", text);
}

absl::StatusOr<HostOperand::Parts> decode(const TensorFile& file, const StoredWeight& weight) {
  const DefaultFloatEnvironment environment;
  const std::string& name = weight.parts.values;
  if (weight.format.two_of_four) {
    HostSparse matrix;
    TILEPIPE_ASSIGN_OR_RETURN(matrix.values, file.read(name));
    TILEPIPE_ASSIGN_OR_RETURN(matrix.meta, file.read(weight.parts[Role::kMeta]));
    TILEPIPE_RETURN_IF_ERROR(in_context(file.describe(name), check_metadata(matrix)));
    return HostOperand::Parts(std::move(matrix));
  }
  if (!weight.format.is_plain()) return with_scales(file, weight);
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor plain,
                            weight.is_widened ? widened(file, weight) : file.read(name));
  return HostOperand::Parts(std::move(plain));
}

}  // namespace tilepipe::detail::stored
