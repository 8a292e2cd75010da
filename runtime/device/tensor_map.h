// The description of a tensor and a box that TMA works from. `DeviceContext::encode` turns one
// into a `TensorMap`; `bind` in pipeline/load/bind.h derives one from a tile's type.
#pragma once

#include <array>

#include <absl/status/status.h>

#include <tilepipe/layout/element_types.h>

namespace tilepipe {

// Dimensions are innermost first, as the hardware counts them.
struct TensorMapSpec {
  static constexpr int kMaxRank = 5;
  using PerDimension = std::array<i64, kMaxRank>;

  const void* address = nullptr;
  DType dtype = DType::kU8;  // Loads of kTf32 round; other types matter to reductions and NaN fill.
  int rank = 2;
  PerDimension dims{};
  std::array<i64, kMaxRank - 1> stride_bytes{};  // Of dimensions 1 and up.
  PerDimension box{};
  PerDimension element_strides{1, 1, 1, 1, 1};
  int swizzle_bytes = 16;         // 32, 64 or 128, or 16 for none.
  int interleave_bytes = 0;       // 16 or 32, or 0 for none.
  bool fill_nan = false;          // Outside the tensor, load NaN instead of 0.
  bool flush_subnormals = false;  // For kF32 and kTf32.
  // Blackwell only, for loads of fp4 packed in kU8: every 8 bytes arrive with a gap of 8 after
  // them. The innermost size, box and coordinate count nibbles; a barrier counts no gaps.
  bool spread_nibbles = false;
  // Blackwell only: the same with no gaps, for stores too.
  bool packed_nibbles = false;
};

// The rules of the card, each as a sentence.
absl::Status validate(const TensorMapSpec& spec);

namespace detail {

// A map of packed nibbles as one of their bytes, and any other as it is.
TensorMapSpec in_whole_bytes(TensorMapSpec spec);

// Bit 85 of a Blackwell's map, in its second word, says that the tensor spans at least 128 KiB.
// Drivers set it for smaller tensors too, and TMA can then fault on one that is not dense.
inline constexpr u64 kLargeTensorBit = u64{1} << 21;
inline constexpr i64 kLargeTensorBytes = i64{128} * 1024;

// From the first byte of a valid spec's tensor to its last, but no more than `kLargeTensorBytes`.
i64 span_bytes(const TensorMapSpec& spec);

}  // namespace detail

}  // namespace tilepipe
