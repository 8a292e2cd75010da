#include <bit>

#include <absl/strings/str_join.h>

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/formats/sparse/compress.h>
#include <tilepipe/ops/formats/sparse/detail/checks.h>

namespace tilepipe {
namespace {

absl::Status check_elements(const char* name, const TensorRef& matrix) {
  TILEPIPE_RETURN_IF_ERROR(in_context(name, get_group_config(matrix.dtype).status()));
  return detail::check_argument({name, matrix}, {matrix.dtype});
}

absl::Status check_values(const std::string& name, const SparseRef& matrix) {
  const std::string values = name + ".values";
  TILEPIPE_RETURN_IF_ERROR(check_elements(values.c_str(), matrix.values));
  const DType dtype = matrix.values.dtype;
  return in_context(values,
                    detail::check_whole_groups(matrix.cols(), dtype, *get_group_config(dtype)));
}

absl::StatusOr<DeviceTensor> allocate_rows(const DeviceContext& device, DType dtype, i64 rows,
                                           i64 cols) {
  return device.allocate(dtype, {rows, round_up<i64>(cols, 16 / size_of(dtype))});
}

absl::StatusOr<DeviceTensor> upload_rows(const DeviceContext& device, const HostTensor& matrix) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor padded, matrix.with_padded_rows());
  return device.upload(padded);
}

absl::StatusOr<HostTensor> download_rows(const DeviceTensor& padded, i64 cols) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor host, padded.download());
  return HostTensor::copy_of(host.view().slice(1, 0, cols));
}

}  // namespace

absl::StatusOr<GroupConfig> get_group_config(DType a_dtype) {
  for (const auto& [dtype, config] : GROUP_CONFIG) {
    if (dtype == a_dtype) return config;
  }
  const auto append_name = [](std::string* out, const auto& row) { *out += name_of(row.first); };
  return bad_argument("the element type is %s; a sparse matrix is %s", name_of(a_dtype),
                      absl::StrJoin(GROUP_CONFIG, " or ", append_name));
}

absl::StatusOr<int> get_e_factor(DType a_dtype, DType meta_dtype) {
  TILEPIPE_ASSIGN_OR_RETURN(const GroupConfig config, get_group_config(a_dtype));
  if (meta_dtype < DType::kI8 || meta_dtype > DType::kU32) {
    return bad_argument("the metadata type is %s; it must be an integer of 8, 16 or 32 bits",
                        name_of(meta_dtype));
  }
  return 2 * size_of(meta_dtype) * config.group;
}

absl::StatusOr<int> get_e_replicate_factor(DType a_dtype) {
  TILEPIPE_RETURN_IF_ERROR(get_group_config(a_dtype).status());
  return size_of(a_dtype) == 1 ? 1 : 2;
}

absl::Status check_metadata(const HostSparse& matrix) {
  const SparseRef view{matrix.values.view(), matrix.meta.view()};
  TILEPIPE_RETURN_IF_ERROR(detail::check_natural("matrix", view));
  const int width = size_of(matrix.values.dtype());
  const i64 groups = view.cols() / sparse_group(width);
  for (i64 row = 0; groups > 0 && row < view.rows(); ++row) {
    for (i64 group = 0; group < groups; ++group) {
      if (!is_legal_code(detail::code_at(matrix.meta, row, group), width))
        return detail::refusal({row, group, sparse_group(width), true});
    }
  }
  return absl::OkStatus();
}

SparseTensor::SparseTensor(DeviceTensor values, DeviceTensor meta, i64 value_cols, i64 meta_cols)
    : values_(std::move(values)),
      meta_(std::move(meta)),
      view_{values_.view().slice(1, 0, value_cols), meta_.view().slice(1, 0, meta_cols)} {}

absl::StatusOr<SparseTensor> SparseTensor::allocate(const DeviceContext& device, DType dtype,
                                                    i64 rows, i64 k,
                                                    std::optional<DType> meta_dtype) {
  const DType word = meta_dtype.value_or(default_meta_dtype(dtype));
  TILEPIPE_RETURN_IF_ERROR(byte_size(dtype, {rows, k}).status());
  TILEPIPE_ASSIGN_OR_RETURN(const i64 words, detail::meta_cols(dtype, word, k));
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor values, allocate_rows(device, dtype, rows, k / 2));
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor meta, allocate_rows(device, word, rows, words));
  return SparseTensor(std::move(values), std::move(meta), k / 2, words);
}

absl::StatusOr<SparseTensor> SparseTensor::upload(const DeviceContext& device,
                                                  const HostSparse& matrix) {
  TILEPIPE_RETURN_IF_ERROR(check_metadata(matrix));
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor values, upload_rows(device, matrix.values));
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor meta, upload_rows(device, matrix.meta));
  return SparseTensor(std::move(values), std::move(meta), matrix.values.shape()[1],
                      matrix.meta.shape()[1]);
}

absl::StatusOr<HostSparse> SparseTensor::download() const {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor values, download_rows(values_, view_.values.cols()));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor meta, download_rows(meta_, view_.meta.cols()));
  return HostSparse{std::move(values), std::move(meta)};
}

absl::Status SparseTensor::prepare(const Stream& stream) {
  if (packed_meta_) return absl::OkStatus();
  TILEPIPE_ASSIGN_OR_RETURN(packed_meta_, pack_metadata(view_, stream));
  view_.packed_meta = packed_meta_->view();
  return absl::OkStatus();
}

namespace detail {

absl::Status check_whole_groups(i64 k, DType dtype, GroupConfig config) {
  if (k % config.group != 0) {
    return bad_argument("K is %d; for %s it must be a multiple of %d", k, name_of(dtype),
                        config.group);
  }
  if (k > kMaxMatrixExtent) return bad_argument("K is %d; the limit is %d", k, kMaxMatrixExtent);
  return absl::OkStatus();
}

absl::Status check_dense(const char* name, const TensorRef& dense) {
  TILEPIPE_RETURN_IF_ERROR(check_elements(name, dense));
  return check_whole_groups(dense.cols(), dense.dtype, *get_group_config(dense.dtype));
}

absl::StatusOr<i64> meta_cols(DType dtype, DType meta_dtype, i64 k) {
  TILEPIPE_ASSIGN_OR_RETURN(const int e_factor, get_e_factor(dtype, meta_dtype));
  TILEPIPE_RETURN_IF_ERROR(check_whole_groups(k, dtype, *get_group_config(dtype)));
  return ceil_div<i64>(k, e_factor);
}

Extents packed_meta_shape(const TensorRef& values) {
  const i64 groups = 2 * values.cols() / sparse_group(size_of(values.dtype));
  return {ceil_div<i64>(values.rows(), kSpanRows),
          ceil_div<i64>(groups, kSpanGroups) * kWarpThreads};
}

absl::Status check_natural(const std::string& name, const SparseRef& matrix) {
  TILEPIPE_RETURN_IF_ERROR(check_values(name, matrix));
  const std::string meta_name = name + ".meta";
  const Argument meta{meta_name.c_str(), matrix.meta};
  TILEPIPE_RETURN_IF_ERROR(check_argument(meta, {matrix.meta.dtype}));
  const auto words = meta_cols(matrix.values.dtype, matrix.meta.dtype, matrix.cols());
  TILEPIPE_RETURN_IF_ERROR(in_context(meta_name, words.status()));
  return check_shape(meta, matrix.rows(), *words, "to match the values");
}

absl::Status check_packed(const std::string& name, const SparseRef& matrix) {
  TILEPIPE_RETURN_IF_ERROR(check_values(name, matrix));
  const std::string packed_name = name + ".packed_meta";
  if (!matrix.packed_meta) return bad_argument("%s is not set; see pack_metadata", packed_name);
  const TensorRef& packed = *matrix.packed_meta;
  TILEPIPE_RETURN_IF_ERROR(check_argument({packed_name.c_str(), packed}, {DType::kU32}));
  const Extents shape = packed_meta_shape(matrix.values);
  return check_shape({packed_name.c_str(), packed}, shape[0], shape[1], "to match the values");
}

MetadataMatrix natural_metadata(const SparseRef& matrix) {
  const TensorRef& meta = matrix.meta;
  const int width = size_of(meta.dtype);
  return {reinterpret_cast<u64>(meta.data),
          meta.rows() > 1 ? meta.strides[0] * width : 0,
          meta.cols() > 1 ? meta.strides[1] * width : width,
          std::countr_zero(static_cast<u32>(width)),
          static_cast<int>(matrix.rows()),
          static_cast<int>(matrix.cols() / sparse_group(size_of(matrix.values.dtype)))};
}

NumberKind kind_of(DType dtype) {
  if (is_float(dtype)) return NumberKind::kFloat;
  return dtype == DType::kI8 ? NumberKind::kSigned : NumberKind::kUnsigned;
}

absl::Status refusal(const SparseFault& fault) {
  const i64 first = fault.group * fault.group_size;
  const std::string place = absl::StrFormat("row %d, group %d (columns %d to %d)", fault.row,
                                            fault.group, first, first + fault.group_size - 1);
  const bool pairs = fault.group_size == 2;
  if (fault.illegal_code) {
    return bad_argument("illegal metadata at %s; the legal codes are %s", place,
                        pairs ? "4 and E" : "4, 8, 9, C, D and E");
  }
  return bad_argument("the matrix is not %s: %s has more than %s; prune it to drop the smallest",
                      pairs ? "1:2" : "2:4", place, pairs ? "1 nonzero" : "2 nonzeros");
}

u32 code_at(const HostTensor& meta, i64 row, i64 group) {
  const i64 row_bytes = meta.shape()[1] * size_of(meta.dtype());
  return meta.bytes()[row * row_bytes + group / 2] >> (group % 2 * 4) & 0xfU;
}

}  // namespace detail
}  // namespace tilepipe
