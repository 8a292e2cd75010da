#include <algorithm>
#include <array>
#include <optional>

#include <absl/strings/str_cat.h>

#include <tilepipe/pipeline/load/bind.h>

namespace tilepipe {
namespace {

using Way = MatrixAccess::Way;

// The last are batch, row and column. A dimension of one element may come with any stride, and is
// given one that TMA takes.
constexpr size_t kCol = kMaxTensorRank - 1;
constexpr size_t kRow = kCol - 1;
constexpr size_t kBatch = kRow - 1;

struct Dimensions {
  std::array<i64, kMaxTensorRank> sizes{1, 1, 1, 1, 1};
  std::array<i64, kMaxTensorRank> strides{16, 16, 16, 16, 1};

  explicit Dimensions(const TensorRef& tensor) {
    for (size_t i = 0, to = kMaxTensorRank - tensor.shape.size(); to <= kCol; ++i, ++to) {
      sizes[to] = tensor.shape[i];
      if (sizes[to] > 1) strides[to] = tensor.strides[i];
    }
  }
  bool empty() const { return std::ranges::count(sizes, 0) > 0; }

  // The innermost dimension, of rows or further out, whose stride TMA does not take.
  std::optional<size_t> bad_stride(i64 width) const {
    for (size_t i = kCol; i-- > 0;) {
      if (strides[i] < 0 || strides[i] * width % 16 != 0 || strides[i] * width >= i64{1} << 40)
        return i;
    }
    return std::nullopt;
  }
};

enum class Obstacle : u8 { kNone, kEmpty, kColumnStride, kAddress, kStride, kRowLength };

Obstacle obstacle_to_tma(const TensorRef& tensor, Way way) {
  const Dimensions dims(tensor);
  const i64 width = size_of(tensor.dtype);
  if (way == Way::kThreads) return Obstacle::kNone;
  if (way == Way::kRaggedStore)
    return dims.strides[kCol] == 1 ? Obstacle::kNone : Obstacle::kColumnStride;
  if (dims.empty()) return Obstacle::kEmpty;
  if (dims.strides[kCol] != 1) return Obstacle::kColumnStride;
  if (reinterpret_cast<u64>(tensor.data) % 16 != 0) return Obstacle::kAddress;
  if (dims.bad_stride(width)) return Obstacle::kStride;
  return way == Way::kTmaStore && dims.sizes[kCol] * width % 16 != 0 ? Obstacle::kRowLength
                                                                     : Obstacle::kNone;
}

// For a tensor that has passed `check_matrix`.
absl::Status check_tma(const char* name, const TensorRef& tensor, Way way) {
  const Dimensions dims(tensor);
  const i64 width = size_of(tensor.dtype);
  switch (obstacle_to_tma(tensor, way)) {
    case Obstacle::kNone: break;
    case Obstacle::kEmpty:
      return bad_argument("%s has the shape %s; TMA needs at least one element", name,
                          to_string(tensor.shape));
    case Obstacle::kColumnStride:
      return bad_argument("%s has a column stride of %d elements; TMA needs 1", name,
                          dims.strides[kCol]);
    case Obstacle::kAddress:
      return bad_argument("%s is at %p; TMA needs a multiple of 16", name, tensor.data);
    case Obstacle::kStride: {
      const size_t bad = dims.bad_stride(width).value_or(kRow);
      return bad_argument(
          "%s has a %s stride of %d bytes; TMA needs a multiple of 16, from 0 to below 2^40", name,
          bad == kRow ? "row" : "batch", dims.strides[bad] * width);
    }
    case Obstacle::kRowLength:
      return bad_argument(
          "%s has rows of %d bytes; a TMA store needs a multiple of 16, or it writes past them",
          name, dims.sizes[kCol] * width);
  }
  return absl::OkStatus();
}

absl::Status check_tensor(const char* name, const TensorRef& tensor, DType dtype, int least_rank,
                          int most_rank) {
  if (tensor.dtype != dtype)
    return bad_argument("%s is %s; it must be %s", name, name_of(tensor.dtype), name_of(dtype));
  if (tensor.rank() < least_rank || tensor.rank() > most_rank ||
      tensor.strides.size() != tensor.shape.size()) {
    return bad_argument("%s has the shape %s and the strides %s; it needs %s of each", name,
                        to_string(tensor.shape), to_string(tensor.strides),
                        least_rank == most_rank ? absl::StrCat(most_rank)
                                                : absl::StrCat(least_rank, " to ", most_rank));
  }
  const Dimensions dims(tensor);
  for (size_t i = 0; i <= kCol; ++i) {
    if (dims.sizes[i] < 0 || dims.sizes[i] > kMaxMatrixExtent) {
      return bad_argument("%s has the shape %s; each size must be 0 to %d", name,
                          to_string(tensor.shape), kMaxMatrixExtent);
    }
    const i64 limit = (i64{1} << 56) / std::max<i64>(dims.sizes[i], 1);
    if (dims.strides[i] > limit || dims.strides[i] < -limit) {
      return bad_argument("%s has the strides %s, which span more than 2^56 elements", name,
                          to_string(tensor.strides));
    }
  }
  if (!dims.empty() &&
      (tensor.data == nullptr ||
       reinterpret_cast<u64>(tensor.data) % static_cast<u64>(size_of(dtype)) != 0)) {
    return bad_argument(
        "%s is at %p; it needs an address that is a multiple of its element's %d bytes", name,
        tensor.data, size_of(dtype));
  }
  return absl::OkStatus();
}

// A map of the last `rank` dimensions, with a box of one row.
TensorMapSpec map_spec(const TensorRef& tensor, const Dimensions& dims, int rank, TmaBox box) {
  const i64 width = size_of(tensor.dtype);
  TensorMapSpec spec{.address = tensor.data,
                     .dtype = tensor.dtype,
                     .rank = rank,
                     .dims = {dims.sizes[kCol]},
                     .box = {box.cols},
                     .swizzle_bytes = box.swizzle_bytes};
  // A stride for a dimension of one element is never used, but the driver documents that each
  // must span the dimension before it.
  constexpr i64 kLongest = (i64{1} << 40) - 16;
  i64 span = round_up<i64>(dims.sizes[kCol] * width, 16);
  for (int i = 1; i < rank; ++i) {
    const i64 size = dims.sizes[kCol - i];
    const i64 stride = size > 1 ? dims.strides[kCol - i] * width : span;
    spec.dims[i] = size;
    spec.stride_bytes[i - 1] = stride;
    spec.box[i] = 1;
    span = std::min(stride * size, kLongest);
  }
  return spec;
}

}  // namespace

absl::Status check_matrix(const char* name, const TensorRef& tensor, DType dtype) {
  return check_tensor(name, tensor, dtype, 1, 3);
}

bool fits_tma(const TensorRef& tensor, Way way) {
  return check_matrix("", tensor, tensor.dtype).ok() &&
         obstacle_to_tma(tensor, way) == Obstacle::kNone;
}

StepInput step_input(const TensorRef& tensor) {
  const Dimensions dims(tensor);
  const auto stride = [&](size_t i) { return dims.sizes[i] > 1 ? dims.strides[i] : 0; };
  return {reinterpret_cast<u64>(tensor.data), stride(kBatch), stride(kRow), stride(kCol)};
}

absl::Status bind(const DeviceContext& device, const char* name, const TensorRef& tensor,
                  const MatrixAccess& access, MatrixHandle& matrix) {
  TILEPIPE_RETURN_IF_ERROR(check_matrix(name, tensor, access.dtype));
  const Dimensions dims(tensor);
  const auto [sizes, strides] = dims;
  matrix = {{},
            reinterpret_cast<u64>(tensor.data),
            strides[kBatch],
            strides[kRow],
            strides[kCol],
            static_cast<int>(sizes[kBatch]),
            static_cast<int>(sizes[kRow]),
            static_cast<int>(sizes[kCol])};
  if (access.way == Way::kThreads) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(check_tma(name, tensor, access.way));
  if (access.way == Way::kBulk) return absl::OkStatus();
  if (access.way == Way::kPagedLoad && (tensor.rank() != 3 || matrix.rows % access.box.rows != 0)) {
    return bad_argument(
        "%s has the shape %s; it must be [pages, rows, columns], with a multiple of %d rows", name,
        to_string(tensor.shape), access.box.rows);
  }
  const i64 width = size_of(tensor.dtype);
  matrix.tma_cols = matrix.cols;
  if (access.way == Way::kRaggedStore) {
    const bool addressable = obstacle_to_tma(tensor, Way::kTmaLoad) == Obstacle::kNone;
    matrix.tma_cols = addressable ? static_cast<int>(sizes[kCol] - sizes[kCol] % (16 / width)) : 0;
    if (matrix.tma_cols == 0) return absl::OkStatus();
  }
  TensorMapSpec spec = map_spec(tensor, dims, 3, access.box);
  spec.dims[0] = matrix.tma_cols;
  spec.box[1] = access.box.rows;
  TILEPIPE_ASSIGN_OR_RETURN(matrix.map, device.encode(spec));
  return absl::OkStatus();
}

absl::Status bind(const DeviceContext& device, const char* name, const TensorRef& tensor,
                  const TensorAccess& access, TensorHandle& handle) {
  TILEPIPE_RETURN_IF_ERROR(
      check_tensor(name, tensor, access.matrix.dtype, access.rank, access.rank));
  TILEPIPE_RETURN_IF_ERROR(check_tma(name, tensor, access.matrix.way));
  TensorMapSpec spec = map_spec(tensor, Dimensions(tensor), access.rank, access.matrix.box);
  for (int i = 1; i < access.rank; ++i) spec.box[i] = access.extents[access.rank - 1 - i];
  handle = {};
  for (int i = 0; i < access.rank; ++i) handle.shape[i] = static_cast<int>(tensor.shape[i]);
  TILEPIPE_ASSIGN_OR_RETURN(handle.map, device.encode(spec));
  return absl::OkStatus();
}

}  // namespace tilepipe
