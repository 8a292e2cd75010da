// Semi-structured matrices: at most 2 nonzeros in each 4 elements along K, or for f32 1 in 2. A
// compressed [rows, K] matrix is its kept values, [rows, K / 2], and its metadata, 4 bits for each
// group, [rows, K / e_factor] rounded up. docs/sparse.md has the encoding.
//
//   TILEPIPE_ASSIGN_OR_RETURN(int e_factor, get_e_factor(DType::kF16, DType::kI16));  // 16
//   TILEPIPE_ASSIGN_OR_RETURN(SparseTensor weight, SparseTensor::upload(device, host_weight));
#pragma once

#include <array>
#include <optional>
#include <utility>

#include <tilepipe/runtime/device/context.h>

namespace tilepipe {

// At most `kept` nonzeros in each aligned run of `group` elements.
struct GroupConfig {
  int kept = 2;
  int group = 4;

  friend constexpr bool operator==(GroupConfig, GroupConfig) = default;
};

// NOLINTNEXTLINE(readability-identifier-naming): TileLang's name.
inline constexpr std::array<std::pair<DType, GroupConfig>, 7> GROUP_CONFIG{{
    {DType::kF32, {1, 2}},
    {DType::kF16, {2, 4}},
    {DType::kBf16, {2, 4}},
    {DType::kE4m3, {2, 4}},
    {DType::kE5m2, {2, 4}},
    {DType::kI8, {2, 4}},
    {DType::kU8, {2, 4}},
}};

// These refuse an element type that `GROUP_CONFIG` lacks, and metadata that is not an integer of
// 8, 16 or 32 bits.
absl::StatusOr<GroupConfig> get_group_config(DType a_dtype);
// The dense elements that one word of metadata describes.
absl::StatusOr<int> get_e_factor(DType a_dtype, DType meta_dtype);
// How many neighbouring lanes hold the same metadata in a sparse MMA. It never affects storage.
absl::StatusOr<int> get_e_replicate_factor(DType a_dtype);

constexpr DType default_meta_dtype(DType a_dtype) {
  return a_dtype == DType::kI8 ? DType::kI32 : DType::kI16;
}

// A view of a compressed matrix on a device, with any strides.
struct SparseRef {
  TensorRef values;
  TensorRef meta;
  // From `pack_metadata`. Where it is set, products read it and never `meta`.
  std::optional<TensorRef> packed_meta = std::nullopt;

  i64 rows() const { return values.rows(); }
  // Of the dense matrix.
  i64 cols() const { return 2 * values.cols(); }
};

// Both parts on the host, row-major.
struct HostSparse {
  HostTensor values;
  HostTensor meta;
};

// Refuses parts whose types or shapes disagree, and the first code that is not legal.
absl::Status check_metadata(const HostSparse& matrix);

// Both parts on a device, row-major with rows a multiple of 16 bytes apart, as TMA wants them.
class SparseTensor {
 public:
  static absl::StatusOr<SparseTensor> allocate(const DeviceContext& device, DType dtype, i64 rows,
                                               i64 k, std::optional<DType> meta_dtype = {});
  // Refuses what `check_metadata` does.
  static absl::StatusOr<SparseTensor> upload(const DeviceContext& device, const HostSparse& matrix);

  const SparseRef& view() const { return view_; }
  operator const SparseRef&() const { return view_; }  // NOLINT(google-explicit-constructor)
  // Waits for the device's work.
  absl::StatusOr<HostSparse> download() const;

  // For a matrix that will be multiplied often: keeps `pack_metadata`'s result in its view.
  absl::Status prepare(const Stream& stream);

 private:
  SparseTensor(DeviceTensor values, DeviceTensor meta, i64 value_cols, i64 meta_cols);

  DeviceTensor values_;
  DeviceTensor meta_;
  std::optional<DeviceTensor> packed_meta_;
  SparseRef view_;
};

}  // namespace tilepipe
