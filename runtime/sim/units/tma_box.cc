#include <algorithm>
#include <cmath>
#include <cstring>

#include <tilepipe/runtime/isa/arithmetic.h>
#include <tilepipe/runtime/sim/core/global_memory.h>
#include <tilepipe/runtime/sim/units/tma_box.h>

namespace tilepipe::sim {
namespace {

using isa::TmaReduce;

constexpr u16 kNanFill = 0x7ff7;
constexpr u8 kGapFill = 0xff;  // The card leaves anything there.

u64 reduce_integers(TmaReduce reduce, DType type, u64 old, u64 value) {
  // With the sign bit flipped, signed values order as unsigned ones do.
  const bool is_signed = type == DType::kI32 || type == DType::kI64;
  const u64 flip = is_signed ? u64{1} << (8 * size_of(type) - 1) : 0;
  switch (reduce) {
    case TmaReduce::kAdd: return old + value;
    case TmaReduce::kMin: return std::min(old ^ flip, value ^ flip) ^ flip;
    case TmaReduce::kMax: return std::max(old ^ flip, value ^ flip) ^ flip;
    case TmaReduce::kAnd: return old & value;
    case TmaReduce::kOr: return old | value;
    default: return old ^ value;
  }
}

u64 reduce_floats(TmaReduce reduce, const TensorMapSpec& spec, u64 old, u64 value) {
  if (spec.dtype == DType::kF64)
    return bit_cast<u64>(bit_cast<double>(old) + bit_cast<double>(value));
  const auto flushed = [&](float x) {
    return spec.flush_subnormals && std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x;
  };
  const auto widen = [&](u64 bits) {
    return flushed(bit_cast<float>(
        static_cast<u32>(detail::encode(DType::kF32, detail::decode(spec.dtype, bits)))));
  };
  const float a = widen(old);
  const float b = widen(value);
  // f32 has more than twice the precision of a 16-bit type, so rounding twice changes nothing.
  float result = isa::add_rn(a, b);
  if (reduce == TmaReduce::kMax) result = isa::max(a, b);
  if (reduce == TmaReduce::kMin) result = -isa::max(-a, -b);
  return detail::encode(spec.dtype, detail::decode(DType::kF32, bit_cast<u32>(flushed(result))));
}

}  // namespace

bool can_reduce(TmaReduce reduce, DType type) {
  const bool half = type == DType::kF16 || type == DType::kBf16;
  const bool word = type == DType::kU32 || type == DType::kI32 || type == DType::kU64;
  switch (reduce) {
    case TmaReduce::kNone: return true;
    case TmaReduce::kAdd: return word || half || type == DType::kF32;
    case TmaReduce::kMin:
    case TmaReduce::kMax: return word || half || type == DType::kI64;
    default: return word || type == DType::kI64;
  }
}

BoxWalk::BoxWalk(const TensorMapSpec& spec, const int* coords, u32 shared_offset, bool is_store,
                 bool four_rows)
    : spec_(spec),
      swizzle_(Swizzle::of_bytes(spec.swizzle_bytes)),
      row_bytes_(static_cast<u32>(spec.box[0] * size_of(spec.dtype))) {
  const i64 width = size_of(spec.dtype);
  const auto bytes_of = [&](i64 elements) {
    return spec.spread_nibbles ? elements / 2 : elements * width;
  };
  const i64 row_end = round_up<i64>(bytes_of(spec.dims[0]), is_store ? 16 : 1);
  const i64 first = bytes_of(coords[0]);
  const i64 begin = std::clamp<i64>(first, 0, row_end);
  const i64 end = std::clamp<i64>(first + bytes_of(spec.box[0]), begin, row_end);
  // Swizzled rows are a whole span apart, however narrow they are.
  const u32 pitch = spec.swizzle_bytes > 16 ? static_cast<u32>(spec.swizzle_bytes) : row_bytes_;

  const auto rank = static_cast<size_t>(spec.rank);
  TensorMapSpec::PerDimension at{};
  for (bool more = true; more; shared_offset += pitch) {
    Row row{.shared = shared_offset};
    bool inside = end > begin;
    u64 address = reinterpret_cast<u64>(spec.address) + static_cast<u64>(begin);
    for (size_t i = 1; i < rank; ++i) {
      const i64 index = four_rows ? coords[1 + rows_.size()] : coords[i] + at[i];
      inside = inside && index >= 0 && index < spec.dims[i];
      address += static_cast<u64>(index) * static_cast<u64>(spec.stride_bytes[i - 1]);
    }
    if (inside)
      row = {shared_offset, static_cast<u32>(begin - first), static_cast<u32>(end - begin),
             address};
    rows_.push_back(row);
    more = four_rows && rows_.size() < 4;
    for (size_t i = 1; i < rank && !more; ++i) {
      at[i] += spec.element_strides[i];
      more = at[i] < spec.box[i];
      if (!more) at[i] = 0;
    }
  }
}

void BoxWalk::read(const Row& row, std::span<u8> out) const {
  if (row.bytes < row_bytes_) {
    const u16 fill = spec_.fill_nan ? kNanFill : 0;
    for (u32 at = 0; at < row_bytes_; at += sizeof fill) std::memcpy(&out[at], &fill, sizeof fill);
  }
  if (row.bytes == 0) return;
  std::memcpy(&out[row.skipped], host_pointer(row.global), row.bytes);
  if (spec_.spread_nibbles) {
    for (size_t at = out.size(); at-- > 0;)
      out[at] = at % 16 < 8 ? out[at / 16 * 8 + at % 8] : kGapFill;
  }
  if (spec_.dtype != DType::kTf32) return;
  for (u32 at = row.skipped; at < row.skipped + row.bytes; at += sizeof(u32)) {
    u32 bits = 0;
    std::memcpy(&bits, &out[at], sizeof bits);
    bits = static_cast<u32>(detail::encode(DType::kTf32, detail::decode(DType::kF32, bits)));
    std::memcpy(&out[at], &bits, sizeof bits);
  }
}

void BoxWalk::write(const Row& row, std::span<const u8> from, TmaReduce reduce) const {
  if (row.bytes == 0) return;
  u8* to = host_pointer(row.global);
  if (reduce == TmaReduce::kNone) {
    std::memcpy(to, &from[row.skipped], row.bytes);
    return;
  }
  const auto width = static_cast<u32>(size_of(spec_.dtype));
  for (u32 at = 0; at < row.bytes; at += width) {
    u64 old = 0;
    u64 value = 0;
    std::memcpy(&old, to + at, width);
    std::memcpy(&value, &from[row.skipped + at], width);
    value = is_float(spec_.dtype) ? reduce_floats(reduce, spec_, old, value)
                                  : reduce_integers(reduce, spec_.dtype, old, value);
    std::memcpy(to + at, &value, width);
  }
}

}  // namespace tilepipe::sim
