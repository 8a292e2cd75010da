#include <algorithm>
#include <array>

#include <tilepipe/pipeline/load/bind.h>

namespace tilepipe {
namespace {

using Way = MatrixAccess::Way;

// Batch, row, column. A dimension of one element may come with any stride, and is given one that
// TMA takes.
struct Dimensions {
  std::array<i64, 3> sizes{1, 1, 1};
  std::array<i64, 3> strides{16, 16, 1};

  explicit Dimensions(const TensorRef& tensor) {
    for (size_t i = 0, to = 3 - tensor.shape.size(); to < 3; ++i, ++to) {
      sizes[to] = tensor.shape[i];
      if (sizes[to] > 1) strides[to] = tensor.strides[i];
    }
  }
  bool empty() const { return std::ranges::count(sizes, 0) > 0; }
};

enum class Obstacle : u8 {
  kNone,
  kEmpty,
  kColumnStride,
  kAddress,
  kBatchStride,
  kRowStride,
  kRowLength
};

Obstacle obstacle_to_tma(const TensorRef& tensor, Way way) {
  const Dimensions dims(tensor);
  const i64 width = size_of(tensor.dtype);
  const auto bad_stride = [&](i64 stride) {
    return stride < 0 || stride * width % 16 != 0 || stride * width >= i64{1} << 40;
  };
  if (way == Way::kThreads) return Obstacle::kNone;
  if (way == Way::kRaggedStore)
    return dims.strides[2] == 1 ? Obstacle::kNone : Obstacle::kColumnStride;
  if (dims.empty()) return Obstacle::kEmpty;
  if (dims.strides[2] != 1) return Obstacle::kColumnStride;
  if (reinterpret_cast<u64>(tensor.data) % 16 != 0) return Obstacle::kAddress;
  if (bad_stride(dims.strides[1])) return Obstacle::kRowStride;
  if (bad_stride(dims.strides[0])) return Obstacle::kBatchStride;
  return way == Way::kTmaStore && dims.sizes[2] * width % 16 != 0 ? Obstacle::kRowLength
                                                                  : Obstacle::kNone;
}

// For a tensor that has passed `check_matrix`.
absl::Status check_tma(const char* name, const TensorRef& tensor, Way way) {
  const Dimensions dims(tensor);
  const i64 width = size_of(tensor.dtype);
  const auto bad_stride = [&](const char* of, i64 stride) {
    return bad_argument(
        "%s has a %s stride of %d bytes; TMA needs a multiple of 16, from 0 to below 2^40", name,
        of, stride * width);
  };
  switch (obstacle_to_tma(tensor, way)) {
    case Obstacle::kNone: break;
    case Obstacle::kEmpty:
      return bad_argument("%s has the shape %s; TMA needs at least one element", name,
                          to_string(tensor.shape));
    case Obstacle::kColumnStride:
      return bad_argument("%s has a column stride of %d elements; TMA needs 1", name,
                          dims.strides[2]);
    case Obstacle::kAddress:
      return bad_argument("%s is at %p; TMA needs a multiple of 16", name, tensor.data);
    case Obstacle::kRowStride: return bad_stride("row", dims.strides[1]);
    case Obstacle::kBatchStride: return bad_stride("batch", dims.strides[0]);
    case Obstacle::kRowLength:
      return bad_argument(
          "%s has rows of %d bytes; a TMA store needs a multiple of 16, or it writes past them",
          name, dims.sizes[2] * width);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status check_matrix(const char* name, const TensorRef& tensor, DType dtype) {
  if (tensor.dtype != dtype)
    return bad_argument("%s is %s; it must be %s", name, name_of(tensor.dtype), name_of(dtype));
  if (tensor.rank() < 1 || tensor.rank() > 3 || tensor.strides.size() != tensor.shape.size()) {
    return bad_argument("%s has the shape %s and the strides %s; it needs 1 to 3 of each", name,
                        to_string(tensor.shape), to_string(tensor.strides));
  }
  const Dimensions dims(tensor);
  for (size_t i = 0; i < 3; ++i) {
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

bool fits_tma(const TensorRef& tensor, Way way) {
  return check_matrix("", tensor, tensor.dtype).ok() &&
         obstacle_to_tma(tensor, way) == Obstacle::kNone;
}

StepInput step_input(const TensorRef& tensor) {
  const Dimensions dims(tensor);
  const auto stride = [&](size_t i) { return dims.sizes[i] > 1 ? dims.strides[i] : 0; };
  return {reinterpret_cast<u64>(tensor.data), stride(0), stride(1), stride(2)};
}

absl::Status bind(const DeviceContext& device, const char* name, const TensorRef& tensor,
                  const MatrixAccess& access, MatrixHandle& matrix) {
  TILEPIPE_RETURN_IF_ERROR(check_matrix(name, tensor, access.dtype));
  const Dimensions dims(tensor);
  const auto [sizes, strides] = dims;
  matrix = {{},
            reinterpret_cast<u64>(tensor.data),
            strides[0],
            strides[1],
            strides[2],
            static_cast<int>(sizes[0]),
            static_cast<int>(sizes[1]),
            static_cast<int>(sizes[2])};
  if (access.way == Way::kThreads) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(check_tma(name, tensor, access.way));
  const i64 width = size_of(tensor.dtype);
  matrix.tma_cols = matrix.cols;
  if (access.way == Way::kRaggedStore) {
    const bool addressable = obstacle_to_tma(tensor, Way::kTmaLoad) == Obstacle::kNone;
    matrix.tma_cols = addressable ? static_cast<int>(sizes[2] - sizes[2] % (16 / width)) : 0;
    if (matrix.tma_cols == 0) return absl::OkStatus();
  }
  // A stride for a dimension of one element is never used, but the driver documents that each
  // must span the dimension before it.
  const i64 row_bytes = sizes[1] > 1 ? strides[1] * width : round_up<i64>(sizes[2] * width, 16);
  const i64 batch_bytes =
      sizes[0] > 1 ? strides[0] * width : std::min(row_bytes * sizes[1], (i64{1} << 40) - 16);
  TILEPIPE_ASSIGN_OR_RETURN(matrix.map,
                            device.encode({.address = tensor.data,
                                           .dtype = tensor.dtype,
                                           .rank = 3,
                                           .dims = {matrix.tma_cols, sizes[1], sizes[0]},
                                           .stride_bytes = {row_bytes, batch_bytes},
                                           .box = {access.box.cols, access.box.rows, 1},
                                           .swizzle_bytes = access.box.swizzle_bytes}));
  return absl::OkStatus();
}

}  // namespace tilepipe
