// Matrices for the ops' tests, placed in device memory with any strides.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>

#include <tilepipe/ops/formats/fp8/reference.h>
#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/ops/gemm/reference.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {

inline HostTensor matrix_of(DType type, i64 rows, i64 cols,
                            const std::function<double(i64, i64)>& value) {
  HostTensor matrix = must(HostTensor::zeros(type, {rows, cols}));
  for (i64 i = 0; i < matrix.size(); ++i) matrix.set(i, value(i / cols, i % cols));
  return matrix;
}

inline HostTensor normal(DType type, i64 rows, i64 cols, u64 seed) {
  return must(HostTensor::normal(type, {rows, cols}, seed));
}

inline HostTensor small_integers(DType type, i64 rows, i64 cols, u64 seed) {
  std::mt19937_64 random(seed);
  return matrix_of(type, rows, cols,
                   [&](i64, i64) { return static_cast<double>(random() % 5) - 2; });
}

// With scales that are powers of two, every sum is exact, and a wrong scale shows.
inline HostFp8 scaled_integers(i64 rows, i64 cols, Fp8Block block, u64 seed) {
  std::mt19937_64 random(seed);
  const Extents shape = scale_shape(rows, cols, block);
  return {small_integers(DType::kE4m3, rows, cols, seed),
          matrix_of(DType::kF32, shape[0], shape[1], [&](i64, i64) { return 1 << random() % 4; }),
          block};
}

inline HostFp8 quantised(i64 rows, i64 cols, Fp8Block block, u64 seed) {
  return must(reference_quantize_fp8(normal(DType::kBf16, rows, cols, seed), block));
}

inline GemmOptions tiled(int tile_n, int cluster_m) {
  return {.tiling = {Schedule::kCooperative, 128, tile_n, 0, 0, cluster_m, 1, 1, false}};
}

// Where a matrix lies in a larger buffer, in elements.
struct Placement {
  i64 row_stride = 0;  // 0 is the row's length, rounded up to 16.
  i64 col_stride = 1;
  i64 offset = 0;
};

// Every byte around the matrix is 0xff, which is NaN in every float type.
class Placed {
 public:
  Placed(const DeviceContext& device, const HostTensor& matrix, Placement at = {})
      : width_(size_of(matrix.dtype())),
        offset_(at.offset),
        view_{nullptr, matrix.dtype(), matrix.shape()},
        buffer_(must(device.allocate(0))) {
    view_.strides = {at.row_stride != 0 ? at.row_stride : round_up<i64>(view_.cols(), 16),
                     at.col_stride};
    std::vector<u8> bytes(
        (offset_ + (view_.rows() + 1) * view_.strides[0] + (view_.cols() + 16) * at.col_stride) *
            width_,
        0xff);
    for (i64 i = 0; i < matrix.size(); ++i)
      std::memcpy(&bytes[byte_of(i)], &matrix.bytes()[i * width_], width_);
    buffer_ = must(device.allocate(bytes.size()));
    REQUIRE_OK(device.write(buffer_.data(), bytes));
    view_.data = static_cast<u8*>(buffer_.data()) + offset_ * width_;
  }

  const TensorRef& view() const { return view_; }

  // The matrix, after a check that nothing around it has changed.
  HostTensor read() const {
    std::vector<u8> bytes(buffer_.size());
    REQUIRE_OK(buffer_.device().read(bytes, buffer_.data()));
    HostTensor matrix = must(HostTensor::zeros(view_.dtype, view_.shape));
    for (i64 i = 0; i < matrix.size(); ++i) {
      std::memcpy(&matrix.bytes()[i * width_], &bytes[byte_of(i)], width_);
      std::memset(&bytes[byte_of(i)], 0xff, width_);
    }
    CHECK_EQ(std::ranges::count(bytes, 0xff), std::ssize(bytes));
    return matrix;
  }

 private:
  i64 byte_of(i64 index) const {
    return (offset_ + index / view_.cols() * view_.strides[0] +
            index % view_.cols() * view_.strides[1]) *
           width_;
  }

  i64 width_;
  i64 offset_;
  TensorRef view_;
  DeviceBuffer buffer_;
};

struct Call {
  DType output = DType::kBf16;
  GemmOptions options = {};
  Placement a = {};
  Placement b = {};
  Placement d = {};
  bool row_major_scales = false;
};

inline HostTensor run_gemm(const DeviceContext& device, const HostTensor& a, const HostTensor& b,
                           const Call& call = {}) {
  const Placed d(device, filled(call.output, {a.shape()[0], b.shape()[0]}, NAN), call.d);
  const Placed left(device, a, call.a);
  const Placed right(device, b, call.b);
  REQUIRE_OK(gemm(left.view(), right.view(), d.view(), device.stream(), call.options));
  return d.read();
}

inline HostTensor run_gemm(const DeviceContext& device, const HostFp8& a, const HostFp8& b,
                           const Call& call = {}) {
  const i64 m = a.values.shape()[0];
  const i64 blocks = std::max<i64>(a.scales.shape()[1], 1);
  const Placed d(device, filled(call.output, {m, b.values.shape()[0]}, NAN), call.d);
  const Placed left(device, a.values, call.a);
  const Placed right(device, b.values, call.b);
  const Placed left_scales(
      device, a.scales,
      call.row_major_scales ? Placement{blocks} : Placement{1, round_up<i64>(m, 4)});
  const Placed right_scales(device, b.scales,
                            call.row_major_scales ? Placement{blocks}
                            : b.block == Fp8Block::k1x128
                                ? Placement{1, round_up<i64>(b.values.shape()[0], 4)}
                                : Placement{});
  REQUIRE_OK(block_scaled_gemm({left.view(), left_scales.view(), a.block},
                               {right.view(), right_scales.view(), b.block}, d.view(),
                               device.stream(), call.options));
  return d.read();
}

inline HostTensor part_of(const HostTensor& x, int dimension, i64 begin, i64 end) {
  return must(HostTensor::copy_of(x.view().slice(dimension, begin, end)));
}

// The same elements under another shape.
inline HostTensor reshaped(const HostTensor& x, const Extents& shape) {
  return must(HostTensor::copy_of({x.view().data, x.dtype(), shape}));
}

inline HostTensor matrix_at(const HostTensor& batch, i64 index) {
  return reshaped(part_of(batch, 0, index, index + 1), {batch.shape()[1], batch.shape()[2]});
}

inline HostTensor exact_product(const HostTensor& a, const HostTensor& b, DType output) {
  return must(must(reference_gemm(a, b)).converted(output));
}

inline HostTensor exact_product(const HostFp8& a, const HostFp8& b, DType output) {
  return exact_product(must(dequantize(a)), must(dequantize(b)), output);
}

// As numbers, so that the sign of a zero and the payload of a NaN do not count.
inline bool same_values(const HostTensor& a, const HostTensor& b) {
  return a.shape() == b.shape() &&
         std::ranges::equal(values_of(a), values_of(b), [](double x, double y) {
           return x == y || (std::isnan(x) && std::isnan(y));
         });
}

inline GemmOptions swapped(int tile_m, int tile_n, int split_k, int cluster_n = 1) {
  return {.tiling = {Schedule::kSwapped, tile_m, tile_n, 0, 0, 1, cluster_n, split_k}};
}

inline HostFp8 run_quantize(const DeviceContext& device, const TensorRef& x, Fp8Block block) {
  const Fp8Tensor out = must(Fp8Tensor::allocate(device, x.rows(), x.cols(), block));
  REQUIRE_OK(quantize_fp8(x, out, device.stream()));
  return must(out.download());
}

inline bool same_bits(const HostFp8& a, const HostFp8& b) {
  return same_bits(a.values, b.values) && same_bits(a.scales, b.scales);
}

}  // namespace tilepipe::testing
