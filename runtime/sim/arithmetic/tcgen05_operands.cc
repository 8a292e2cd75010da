#include <array>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/isa/ptx_text.h>
#include <tilepipe/runtime/sim/arithmetic/fragments.h>
#include <tilepipe/runtime/sim/arithmetic/tcgen05_operands.h>

namespace tilepipe::sim {
namespace {

using isa::MmaKind;

constexpr u32 kLane = kTmemLaneStride;
constexpr u32 kQuarter = kWarpThreads * kLane;
constexpr u32 kSparseBit = 1U << 2;

DType type_of(MmaKind kind, u32 code) {
  using enum DType;
  constexpr std::array kNarrow{kE4m3, kE5m2, kBool, kE2m3, kE3m2, kE2m1, kBool, kBool};
  if (kind == MmaKind::kPlain) return code > 1 ? kBool : std::array{kF16, kBf16}[code];
  if (kind >= MmaKind::kMxf4) return code == 1 ? kE2m1 : kBool;
  return kNarrow[code];
}

bool types_match(const isa::MmaOp& op) {
  if (op.kind != MmaKind::kPlain) return narrow_types_match(op);
  const auto is_byte = [](DType type) { return type == DType::kI8 || type == DType::kU8; };
  if (op.d == DType::kI32) return is_byte(op.a) && is_byte(op.b) && !op.negate_a && !op.negate_b;
  return op.a == op.b && is_float(op.a) && (op.d == DType::kF32 || op.d == op.a) &&
         op.d != DType::kBf16;
}

}  // namespace

Tcgen05Instruction Tcgen05Instruction::decode(MmaKind kind, u32 bits) {
  // Each field is taken out as it is read, which leaves the bits that must be 0.
  const auto take = [&](int first, int count) {
    const u32 value = bits >> first & ((1U << count) - 1);
    bits ^= value << first;
    return value;
  };
  Tcgen05Instruction result{.op = {.a = type_of(kind, take(7, 3)),
                                   .b = type_of(kind, take(10, 3)),
                                   .n = static_cast<int>(8 * take(17, 6)),
                                   .transpose_a = take(15, 1) != 0,
                                   .transpose_b = take(16, 1) != 0,
                                   .negate_a = take(13, 1) != 0,
                                   .negate_b = take(14, 1) != 0,
                                   .kind = kind},
                            .m = static_cast<int>(16 * take(24, 5))};
  isa::MmaOp& op = result.op;
  op.k = kind == MmaKind::kPlain ? 16 : 32 * op.elements_per_byte();
  if (op.block_scaled()) {
    op.scale = take(23, 1) != 0 ? DType::kUe8m0 : DType::kUe4m3;
    result.a_scale_id = static_cast<int>(take(29, 2));
    result.b_scale_id = static_cast<int>(take(4, 2));
  } else {
    op.d = take(4, 1) != 0 ? DType::kF32 : DType::kF16;
  }
  result.other_bits = bits;
  return result;
}

Tcgen05Instruction Tcgen05Instruction::decode(const isa::detail::Tcgen05Mma& mma) {
  Tcgen05Instruction result = decode(mma.kind, mma.instruction);
  result.blocks = mma.blocks;
  result.m /= mma.blocks;
  isa::MmaOp& op = result.op;
  op.short_blocks = op.kind == MmaKind::kMxf4nvf4 && mma.block == 16;
  if (mma.plain == DType::kF16) return result;
  const auto type_at = [&](int bit) {
    const u32 code = mma.instruction >> bit & 7;
    if (mma.plain == DType::kTf32) return code == 2 ? DType::kTf32 : DType::kBool;
    return code > 1 ? DType::kBool : code == 1 ? DType::kI8 : DType::kU8;
  };
  op.a = type_at(7);
  op.b = type_at(10);
  op.k = 32 / size_of(mma.plain);
  if (mma.plain == DType::kI8 && (mma.instruction >> 4 & 3) == 2) {
    op.d = DType::kI32;
    op.saturate = (mma.instruction >> 3 & 1) != 0;
    result.other_bits &= ~(1U << 5 | 1U << 3);
  }
  return result;
}

std::optional<Refusal> Tcgen05Instruction::refusal(int block, bool foreign) const {
  const auto misuse = [](std::string sentence) {
    return Refusal{ReportKind::kMisuse, std::move(sentence)};
  };
  const auto bits_of = [](DType type) { return is_float(type) ? format_of(type).bits() : 8; };
  if ((other_bits & kSparseBit) != 0)
    return Refusal{ReportKind::kUnsupported, "a sparse tcgen05 MMA"};
  if (other_bits != 0)
    return misuse(
        absl::StrFormat("an instruction descriptor sets the reserved bits %#x", other_bits));
  if (!types_match(op) || (op.block_scaled() && op.k / op.scales() != block)) {
    return misuse(
        absl::StrFormat("an instruction descriptor has types that an MMA of kind %s%s lacks",
                        isa::detail::ptx_name(op.kind),
                        block == 0 ? "" : absl::StrFormat(" with blocks of %d", block)));
  }
  if (blocks == 2 && ((m != 128 && m != 64) || op.n < 16 || op.n > 256 || op.n % 16 != 0)) {
    return misuse(absl::StrFormat(
        "an MMA is %d x %d; a pair takes M of 128 or 256, and N of 16 to 256 in steps of 16", 2 * m,
        op.n));
  }
  if (halves() == 2 && op.block_scaled())
    return Refusal{ReportKind::kUnsupported, "the scales of a pair's MMA with M of 128"};
  if ((m != 128 && (m != 64 || op.block_scaled())) || op.n < 8 || op.n > 256) {
    return misuse(absl::StrFormat(
        "an MMA is %d x %d; one block takes M of 128, or 64 without scales, and N of 8 to 256", m,
        op.n));
  }
  // One table of the manual forbids it, but Triton does it where an element has a byte to itself.
  const bool transposes_narrow = foreign && op.elements_per_byte() == 1;
  if (!transposes_narrow &&
      ((op.transpose_a && bits_of(op.a) < 8) || (op.transpose_b && bits_of(op.b) < 8)))
    return misuse("an MMA's fp4 and fp6 operands must have K adjacent");
  if (op.transpose_b && bits_of(op.b) <= 8 && op.n / blocks % 16 != 0)
    return misuse("an MMA's 8-bit B with N adjacent needs a multiple of 16 for N");
  if (op.block_scaled() && (a_scale_id % op.scales() != 0 || b_scale_id % op.scales() != 0)) {
    return misuse(absl::StrFormat("an MMA's scale ids are %d and %d; they must be multiples of %d",
                                  a_scale_id, b_scale_id, op.scales()));
  }
  if (bits_of(op.a) == 6 || bits_of(op.b) == 6)
    return Refusal{ReportKind::kUnsupported,
                   "fp6 in shared memory, whose order of bits is unconfirmed"};
  return std::nullopt;
}

u32 Tcgen05Instruction::row_offset(int row) const {
  const auto per_quarter = static_cast<u32>(m * halves() / 4);
  const auto index = static_cast<u32>(row);
  return index / per_quarter * kQuarter + index % per_quarter * kLane;
}

TmemRegions Tcgen05Instruction::rows_at(u32 address, int columns) const {
  TmemRegions regions;
  for (u32 quarter = 0; quarter < 4; ++quarter)
    regions.push_back({address + quarter * kQuarter, static_cast<u32>(m * halves() / 4),
                       static_cast<u32>(columns)});
  return regions;
}

TmemRegions Tcgen05Instruction::accumulator(u32 address) const {
  return rows_at(address, op.n / halves());
}

TmemRegions Tcgen05Instruction::scales(u32 address, int rows, int id) const {
  const u32 bytes = ((1U << op.scales()) - 1) << id;
  const auto whole = static_cast<u32>(rows / kWarpThreads);
  const auto rest = static_cast<u32>(rows % kWarpThreads);
  TmemRegions regions;
  for (u32 quarter = 0; quarter < 4; ++quarter, address += kQuarter) {
    if (whole > 0) regions.push_back({address, kWarpThreads, whole, bytes});
    if (rest > 0) regions.push_back({address + whole, rest, 1, bytes});
  }
  return regions;
}

std::optional<Refusal> refusal_of_descriptor(u64 descriptor) {
  constexpr u64 kFields = 0xe00e3fff3fff3fff;
  const u64 swizzle = descriptor >> 61;
  if (swizzle == 1) return Refusal{ReportKind::kUnsupported, "the swizzle in units of 32 bytes"};
  if ((descriptor & ~kFields) == u64{1} << 46 && swizzle % 2 == 0) return std::nullopt;
  return Refusal{
      ReportKind::kMisuse,
      absl::StrFormat("%#018x is no tcgen05 descriptor: that has bit 46 set, no reserved "
                      "bit, and a swizzle of 0, 1, 2, 4 or 6",
                      descriptor)};
}

u32 move_offset(isa::TmemShape shape, u32 thread, u32 index) {
  const u32 quad = thread / 4;
  switch (shape) {
    case isa::TmemShape::k32x32b: return thread * kLane + index;
    case isa::TmemShape::k16x64b:
      return (quad + thread % 2 * 8) * kLane + 2 * index + thread / 2 % 2;
    case isa::TmemShape::k16x128b:
      return (quad + index % 2 * 8) * kLane + index / 2 * 4 + thread % 4;
    default: return (quad + index / 2 % 2 * 8) * kLane + index / 4 * 8 + thread % 4 * 2 + index % 2;
  }
}

u32 move_offset(const isa::detail::TmemMove& move, u32 thread, u32 index) {
  const bool split = move.second_half >= 0;
  const u32 offset = move_offset(move.shape, split ? thread % 16 : thread, index);
  return offset + (move.packs ? offset % kLane : 0) +
         (split && thread >= 16 ? move.second_half : 0);
}

TmemRegions move_regions(const isa::detail::TmemMove& move) {
  const u32 lanes = move.shape == isa::TmemShape::k32x32b ? 32 : 16;
  const u32 columns = static_cast<u32>(move.count) * kWarpThreads / lanes * (move.packs ? 2 : 1);
  if (move.second_half < 0) return {{move.address, lanes, columns}};
  return {{move.address, 16, columns}, {move.address + move.second_half, 16, columns}};
}

std::optional<std::vector<u8>> read_scales(TensorMemory& memory, u32 address, int rows, int id,
                                           int count) {
  std::vector<u8> scales;
  for (u32 row = 0; row < static_cast<u32>(rows); ++row) {
    const u32 word = address + row % kWarpThreads * kLane + row / kWarpThreads;
    for (int byte = id; byte < id + count; ++byte) {
      scales.push_back(static_cast<u8>(memory.at(word) >> 8 * byte));
      for (u32 quarter = 1; quarter < 4; ++quarter) {
        if (static_cast<u8>(memory.at(word + quarter * kQuarter) >> 8 * byte) != scales.back())
          return std::nullopt;
      }
    }
  }
  return scales;
}

std::vector<u8> elements_of(const isa::MmaOp& op, DType type, const SharedOperand& operand,
                            std::span<const u8> smem) {
  if (type == DType::kE2m1 && op.elements_per_byte() == 1)
    return operand.gather_nibbles(smem, kSmemStart);
  const std::vector<u8> stored = operand.gather(smem, kSmemStart);
  return type == DType::kE2m1 ? unpack_nibbles(stored) : stored;
}

}  // namespace tilepipe::sim
