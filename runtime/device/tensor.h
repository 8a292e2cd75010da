// Tensors whose type and shape are run-time values.
//
//   HostTensor x = *HostTensor::zeros(DType::kBf16, {128, 256});  // Owns host memory
//   TensorRef view{device_pointer, DType::kBf16, {128, 256}};     // Owns nothing; what ops take
//   TensorRef left = view.slice(1, 0, 128);
#pragma once

#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <absl/container/inlined_vector.h>
#include <absl/status/statusor.h>

#include <tilepipe/layout/element_types.h>

namespace tilepipe {

// Sizes, or strides in elements, outermost first.
using Extents = absl::InlinedVector<i64, 4>;

// "bf16", "e4m3", "i32"
std::string name_of(DType type);
// "[128, 256]"
std::string to_string(const Extents& extents);
Extents row_major_strides(const Extents& shape);
// Refuses a negative size, and more than 2^48 bytes.
absl::StatusOr<i64> byte_size(DType type, const Extents& shape);

// A view of memory that something else owns. For ops, that is memory of their device.
struct TensorRef {
  void* data = nullptr;
  DType dtype = DType::kF32;
  Extents shape;
  Extents strides = row_major_strides(shape);

  int rank() const { return static_cast<int>(shape.size()); }
  // Of the last two dimensions; 1 where there is none.
  i64 rows() const { return rank() < 2 ? 1 : shape[shape.size() - 2]; }
  i64 cols() const { return rank() < 1 ? 1 : shape.back(); }

  // With the last two dimensions exchanged, if it has two.
  TensorRef transposed() const;
  // Indices `begin` to before `end` of one dimension, both clamped to it. As in Python, a range
  // outside the tensor is empty, and so is any range of a dimension that it lacks.
  TensorRef slice(int dimension, i64 begin, i64 end) const;
};

// A row-major tensor in host memory.
class HostTensor {
 public:
  HostTensor() = default;
  static absl::StatusOr<HostTensor> zeros(DType type, Extents shape);
  // `values` in row-major order, each rounded to `type`.
  static absl::StatusOr<HostTensor> of(DType type, Extents shape, std::span<const double> values);
  // Standard normal values rounded to `type`. A seed gives the same ones on every run.
  static absl::StatusOr<HostTensor> normal(DType type, Extents shape, u64 seed);
  // A row-major copy of a view of host memory.
  static absl::StatusOr<HostTensor> copy_of(const TensorRef& view);

  DType dtype() const { return dtype_; }
  const Extents& shape() const { return shape_; }
  i64 size() const { return size_; }
  std::span<u8> bytes() { return {data_.get(), static_cast<size_t>(size_ * size_of(dtype_))}; }
  std::span<const u8> bytes() const {
    return {data_.get(), static_cast<size_t>(size_ * size_of(dtype_))};
  }
  // For `copy_of`. Ops need device memory instead.
  TensorRef view() const { return {data_.get(), dtype_, shape_}; }

  // By row-major index, which must be below `size()`. Floats round as in element_types.h; integers
  // round to nearest and clamp.
  double get(i64 index) const;
  void set(i64 index, double value);

  absl::StatusOr<HostTensor> converted(DType type) const;
  // With zeros after each row up to a multiple of 16 bytes, which is the stride that TMA needs.
  absl::StatusOr<HostTensor> with_padded_rows() const;

 private:
  struct Free {
    void operator()(u8* bytes) const { std::free(bytes); }
  };

  DType dtype_ = DType::kF32;
  Extents shape_ = {0};
  i64 size_ = 0;
  std::unique_ptr<u8, Free> data_;
};

}  // namespace tilepipe
