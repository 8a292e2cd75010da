#include <algorithm>
#include <cstring>

#include <tilepipe/runtime/sim/units/encoded_map.h>

namespace tilepipe::sim {
namespace {

constexpr u64 kMagic = 0x70616d2e6d69737f;

struct Packed {
  u64 magic;
  u64 flags;  // Where a card's map has the bit `kLargeTensorBit`.
  const void* address;
  TensorMapSpec::PerDimension dims;
  decltype(TensorMapSpec::stride_bytes) stride_bytes;
  std::array<u16, TensorMapSpec::kMaxRank> box;
  std::array<u8, TensorMapSpec::kMaxRank> element_strides;
  DType dtype;
  u8 rank;
  u8 swizzle_bytes;
  u8 interleave_bytes;
  // Not bool, since a kernel can write any bytes over a map.
  u8 fill_nan;
  u8 flush_subnormals;
  u8 spread_nibbles;
  u8 packed_nibbles;
};
static_assert(sizeof(Packed) <= sizeof(TensorMap));

}  // namespace

TensorMap encode_map(const TensorMapSpec& spec) {
  Packed packed{kMagic,
                0,
                spec.address,
                spec.dims,
                spec.stride_bytes,
                {},
                {},
                spec.dtype,
                static_cast<u8>(spec.rank),
                static_cast<u8>(spec.swizzle_bytes),
                static_cast<u8>(spec.interleave_bytes),
                spec.fill_nan,
                spec.flush_subnormals,
                spec.spread_nibbles,
                spec.packed_nibbles};
  for (size_t i = 0; i < packed.box.size(); ++i) {
    packed.box[i] = static_cast<u16>(spec.box[i]);
    packed.element_strides[i] = static_cast<u8>(spec.element_strides[i]);
  }
  TensorMap map{};
  std::memcpy(map.words, &packed, sizeof packed);
  return map;
}

std::optional<TensorMapSpec> decode_map(const TensorMap& map) {
  if (map.words[0] != kMagic) return std::nullopt;
  Packed packed{};
  std::memcpy(&packed, map.words, sizeof packed);
  if (packed.dtype > DType::kU64) return std::nullopt;
  TensorMapSpec spec{.address = packed.address,
                     .dtype = packed.dtype,
                     .rank = packed.rank,
                     .dims = packed.dims,
                     .stride_bytes = packed.stride_bytes,
                     .swizzle_bytes = packed.swizzle_bytes,
                     .interleave_bytes = packed.interleave_bytes,
                     .fill_nan = packed.fill_nan != 0,
                     .flush_subnormals = packed.flush_subnormals != 0,
                     .spread_nibbles = packed.spread_nibbles != 0,
                     .packed_nibbles = packed.packed_nibbles != 0};
  std::ranges::copy(packed.box, spec.box.begin());
  std::ranges::copy(packed.element_strides, spec.element_strides.begin());
  return spec;
}

bool may_reach_past_tensor(const TensorMap& map) {
  if ((map.words[1] & detail::kLargeTensorBit) == 0) return false;
  const TensorMapSpec spec = detail::in_whole_bytes(*decode_map(map));
  i64 elements = 1;
  for (int i = 0; i < spec.rank && elements <= detail::kLargeTensorBytes; ++i)
    elements *= spec.dims[i];
  const i64 dense_bytes = elements * size_of(spec.dtype) / (spec.spread_nibbles ? 2 : 1);
  const i64 span = detail::span_bytes(spec);
  return span < detail::kLargeTensorBytes && span != dense_bytes;
}

}  // namespace tilepipe::sim
