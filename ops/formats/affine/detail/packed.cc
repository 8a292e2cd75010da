#include <array>

#include <tilepipe/ops/formats/affine/detail/packed.h>
#include <tilepipe/ops/formats/detail/padded.h>
#include <tilepipe/pipeline/sm90/affine_scheme.h>

namespace tilepipe::detail {

bool can_pack(Format format) { return format.element == DType::kI4; }

Extents packed_int4_shape(Extents shape) {
  shape.back() = round_up<i64>(shape.back(), AffineScheme::kStageCols) / 2;
  return shape;
}

absl::StatusOr<PackedAffine> upload_packed(const DeviceContext& device, const HostAffine& weights) {
  constexpr int kCols = AffineScheme::kStageCols;
  AffineRef parts = weights.view();
  TILEPIPE_RETURN_IF_ERROR(check_affine("weights", parts));
  parts.k = parts.shape().back();
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor packed,
                            HostTensor::zeros(DType::kU8, packed_int4_shape(parts.shape())));
  std::array<int, kCols> places{};
  for (int col = 0; col < kCols; ++col) places[col] = AffineScheme::packed_nibble(col);
  const i64 row_bytes = parts.values.cols();
  for (i64 row = 0; row * row_bytes < weights.values.size(); ++row) {
    const u8* const from = weights.values.bytes().data() + row * row_bytes;
    u8* const to = packed.bytes().data() + row * packed.shape().back();
    for (i64 col = 0; col < parts.k; ++col) {
      const i64 nibble = col / kCols * kCols + places[col % kCols];
      to[nibble / 2] |= static_cast<u8>((from[col / 2] >> col % 2 * 4 & 15) << nibble % 2 * 4);
    }
  }
  parts.values = packed.view();
  TILEPIPE_ASSIGN_OR_RETURN(AffineTensor tensor, place_affine(device, parts, upload_padded));
  return PackedAffine{std::move(tensor)};
}

}  // namespace tilepipe::detail
