#include <tilepipe/ops/formats/sparse/bind.h>
#include <tilepipe/ops/formats/sparse/detail/checks.h>

namespace tilepipe {
namespace {

using Way = MatrixAccess::Way;

// The bytes are the same at every width of word. Words that are not adjacent keep a stride that TMA
// refuses.
TensorRef metadata_bytes(const SparseRef& matrix) {
  const MetadataMatrix meta = detail::natural_metadata(matrix);
  const bool adjacent = meta.word_stride_bytes == size_of(matrix.meta.dtype);
  return {matrix.meta.data,
          DType::kU8,
          {meta.rows, meta.row_bytes()},
          {meta.row_stride_bytes, adjacent ? 1 : matrix.meta.strides[1]}};
}

}  // namespace

MetadataWay best_metadata_way(const SparseRef& matrix) {
  if (matrix.rows() == 0 || matrix.cols() == 0) return MetadataWay::kThreads;
  if (matrix.packed_meta) return MetadataWay::kPacked;
  return detail::check_natural("", matrix).ok() && fits_tma(metadata_bytes(matrix), Way::kTmaLoad)
             ? MetadataWay::kNatural
             : MetadataWay::kThreads;
}

absl::Status detail::bind_metadata(const DeviceContext& device, const std::string& name,
                                   const SparseRef& matrix, const MetadataAccess& access,
                                   MatrixHandle& tiles, MetadataMatrix& natural) {
  if (size_of(matrix.values.dtype) != access.element_bytes) {
    return bad_argument("%s is %s; the kernel takes elements of %d bytes", name,
                        name_of(matrix.values.dtype), access.element_bytes);
  }
  if (access.way == MetadataWay::kPacked) {
    TILEPIPE_RETURN_IF_ERROR(check_packed(name, matrix));
    return bind(device, (name + ".packed_meta").c_str(), *matrix.packed_meta,
                {DType::kU32, Way::kTmaLoad, access.box}, tiles);
  }
  natural = {};
  if (access.way == MetadataWay::kThreads && matrix.values.cols() == 0) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(check_natural(name, matrix));
  natural = natural_metadata(matrix);
  if (access.way == MetadataWay::kThreads) return absl::OkStatus();
  return bind(device, (name + ".meta").c_str(), metadata_bytes(matrix),
              {DType::kU8, Way::kTmaLoad, access.box}, tiles);
}

}  // namespace tilepipe
