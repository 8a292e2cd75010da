#include <algorithm>
#include <cstring>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/isa/ptx_text.h>
#include <tilepipe/runtime/sim/arithmetic/fragments.h>

namespace tilepipe::sim {
namespace {

constexpr size_t kPieceBytes = 16;

// A thread's upper row; its other one is 8 below. Its quad of four threads shares both.
size_t upper_row(size_t thread) { return thread / 32 * 16 + thread % 32 / 4; }

bool types_match(const isa::MmaOp& op) {
  if (op.kind != isa::MmaKind::kPlain) return narrow_types_match(op);
  const auto either = [&](DType x, DType y) {
    return (op.a == x || op.a == y) && (op.b == x || op.b == y);
  };
  const bool float_sum = op.d == DType::kF32 || op.d == DType::kF16;
  if (either(DType::kI8, DType::kU8)) return op.d == DType::kI32 && !op.negate_a && !op.negate_b;
  if (op.saturate) return false;
  if (either(DType::kE4m3, DType::kE5m2) || either(DType::kF16, DType::kF16)) return float_sum;
  return op.a == op.b && (op.a == DType::kBf16 || op.a == DType::kTf32) && op.d == DType::kF32;
}

bool shape_exists(const isa::MmaOp& op, int m, bool a_in_registers) {
  const int row_bytes = op.a_row_bytes();
  if (op.kind != isa::MmaKind::kPlain && (m != 16 || op.sparse || row_bytes != 32)) return false;
  const int selectors = !op.sparse ? 1 : (size_of(op.a) == 1 ? 32 : 64) / std::max(row_bytes, 1);
  if (op.selector < 0 || op.selector >= selectors) return false;
  if (m == 16) {
    const bool sparse_fp8 = op.sparse && is_float(op.a) && size_of(op.a) == 1;
    if (sparse_fp8 && (op.k != 64 || op.d != DType::kF32)) return false;
    return op.n == 8 && (row_bytes == 16 || row_bytes == 32) && !op.transpose_a &&
           !op.transpose_b && !op.negate_a && !op.negate_b;
  }
  const bool transposable = size_of(op.a) == 2 && !(op.transpose_a && a_in_registers);
  return row_bytes == 32 && op.n >= 8 && op.n <= 256 &&
         op.n % (is_float(op.a) || op.n <= 32 ? 8 : 16) == 0 &&
         (transposable || (!op.transpose_a && !op.transpose_b));
}

// The four bits that place the stored elements of group `group` of a row.
u32 metadata_code(const isa::MmaOp& op, ThreadOperands threads, size_t row, size_t group) {
  const size_t quad = row / 16 * 32 + row % 8 * 4;
  const size_t lower = row / 8 % 2;
  const auto selector = static_cast<size_t>(op.selector);
  if (size_of(op.a) == 1) {
    return threads[quad + 2 * (selector + group / 8) + lower].metadata >> (group % 8 * 4) & 0xf;
  }
  const size_t first = op.a_row_bytes() == 32 ? 2 * selector : selector;
  return threads[quad + first + group / 4].metadata >> (16 * lower + group % 4 * 4) & 0xf;
}

// Calls `visit(element's bytes, index in the matrix)`.
template <class F> void for_each_accumulator(ThreadOperands threads, size_t width, F visit) {
  const auto n = static_cast<size_t>(threads[0].op.n);
  for (size_t thread = 0; thread < threads.size(); ++thread) {
    u8* element = static_cast<u8*>(threads[thread].d);
    const size_t first = upper_row(thread) * n + thread % 4 * 2;
    for (size_t col = 0; col < n; col += 8, element += 4 * width) {
      visit(element, first + col);
      visit(element + width, first + col + 1);
      visit(element + 2 * width, first + 8 * n + col);
      visit(element + 3 * width, first + 8 * n + col + 1);
    }
  }
}

// Moves each element down from the bits of its byte that the instruction reads. False if others are
// set, since PTX does not say what then happens.
bool strip_containers(DType type, std::vector<u8>& elements) {
  const int shift = type == DType::kE2m1 ? 2 : 0;
  const int used = ((1 << format_of(type).bits()) - 1) << shift;
  for (u8& element : elements) {
    if ((element & ~used) != 0) return false;
    element = static_cast<u8>(element >> shift);
  }
  return true;
}

bool selectors_exist(ThreadOperands threads, isa::MmaScales isa::detail::MmaOperands::* which,
                     int thread_ids) {
  const isa::MmaScales& first = threads[0].*which;
  const auto agrees = [&](const isa::detail::MmaOperands& x) {
    return (x.*which).byte_id == first.byte_id && (x.*which).thread_id == first.thread_id;
  };
  return first.byte_id >= 0 && first.byte_id < 4 && first.byte_id % threads[0].op.scales() == 0 &&
         first.thread_id >= 0 && first.thread_id < thread_ids &&
         std::ranges::all_of(threads, agrees);
}

void append_scales(const isa::MmaScales& from, int count, std::vector<u8>& to) {
  for (int i = 0; i < count; ++i)
    to.push_back(static_cast<u8>(from.word >> 8 * (from.byte_id + i)));
}

}  // namespace

bool narrow_types_match(const isa::MmaOp& op) {
  const auto is_narrow = [&](DType type) {
    return op.elements_per_byte() == 2 ? type == DType::kE2m1
                                       : type >= DType::kE4m3 && type <= DType::kE2m1;
  };
  const bool scale_fits = op.scale == DType::kUe8m0 ||
                          (op.scale == DType::kUe4m3 && op.kind == isa::MmaKind::kMxf4nvf4);
  return is_narrow(op.a) && is_narrow(op.b) && scale_fits && !op.saturate &&
         (op.d == DType::kF32 || (op.d == DType::kF16 && !op.block_scaled()));
}

std::vector<u8> unpack_nibbles(std::span<const u8> packed) {
  std::vector<u8> elements(2 * packed.size());
  for (size_t i = 0; i < packed.size(); ++i) {
    elements[2 * i] = packed[i] & 0xf;
    elements[2 * i + 1] = packed[i] >> 4;
  }
  return elements;
}

std::optional<std::string> unpack_narrow_fragments(ThreadOperands threads, MmaMatrices& matrices) {
  using isa::detail::MmaOperands;
  const isa::MmaOp& op = matrices.op;
  if (op.kind == isa::MmaKind::kPlain) return std::nullopt;
  if (op.elements_per_byte() == 2) {
    matrices.a = unpack_nibbles(matrices.a);
    matrices.b = unpack_nibbles(matrices.b);
  } else if (!strip_containers(op.a, matrices.a) || !strip_containers(op.b, matrices.b)) {
    return "an MMA takes e2m1 in bits 2 to 5 of a byte and fp6 in bits 0 to 5, with the others 0";
  }
  if (!op.block_scaled()) return std::nullopt;
  if (!selectors_exist(threads, &MmaOperands::a_scales, 2) ||
      !selectors_exist(threads, &MmaOperands::b_scales, 4)) {
    return absl::StrFormat(
        "a warp must agree on an MMA's scale selectors: a byte id below 4 that is a multiple of "
        "%d, and a thread id below 2 for A and below 4 for B",
        op.scales());
  }
  const auto a_id = static_cast<size_t>(threads[0].a_scales.thread_id);
  const auto b_id = static_cast<size_t>(threads[0].b_scales.thread_id);
  for (size_t row = 0; row < 16; ++row)
    append_scales(threads[row % 8 * 4 + 2 * a_id + row / 8].a_scales, op.scales(),
                  matrices.a_scales);
  for (size_t col = 0; col < 8; ++col)
    append_scales(threads[4 * col + b_id].b_scales, op.scales(), matrices.b_scales);
  return std::nullopt;
}

std::optional<std::string> why_no_instruction(const isa::MmaOp& op, int m, bool a_in_registers) {
  if (types_match(op) && shape_exists(op, m, a_in_registers)) return std::nullopt;
  using isa::detail::ptx_name;
  return absl::StrFormat("there is no %sm%dn%dk%d MMA of %s by %s into %s with these options",
                         op.sparse ? "sparse " : "", m, op.n, op.k, ptx_name(op.a), ptx_name(op.b),
                         ptx_name(op.d));
}

SharedOperand::SharedOperand(u64 descriptor, int rows, int row_bytes, bool transposed,
                             int element_bytes)
    : rows_(static_cast<size_t>(rows)),
      row_bytes_(static_cast<size_t>(row_bytes)),
      element_bytes_(static_cast<size_t>(element_bytes)),
      transposed_(transposed) {
  const auto field = [&](int first_bit) {
    return static_cast<u32>(descriptor >> first_bit & 0x3fff) * 16;
  };
  const auto mode = static_cast<u32>(descriptor >> 62);
  const u32 span = mode == 0 ? 16 : 256 >> mode;
  const auto base_offset = static_cast<u32>(descriptor >> 49 & 7);
  u32 to_next_panel = field(16);
  u32 to_next_rows = field(32);
  if (transposed && mode == 0) std::swap(to_next_panel, to_next_rows);

  // As stored: a transposed operand has a line for each k.
  const auto lines = static_cast<u32>(transposed ? row_bytes / element_bytes : rows);
  const auto line_bytes = static_cast<u32>(transposed ? rows * element_bytes : row_bytes);
  const int span_bits = detail::floor_log2(span);
  pieces_.reserve(size_t{lines} * line_bytes / kPieceBytes);
  for (u32 line = 0; line < lines; ++line) {
    const u32 start = field(0) + line / 8 * to_next_rows + line % 8 * span;
    for (u32 byte = 0; byte < line_bytes; byte += kPieceBytes) {
      const u32 at = start + (byte >> span_bits) * to_next_panel + (byte & (span - 1));
      pieces_.push_back(at ^ ((at / 128 - base_offset) & (span / 16 - 1)) * 16);
    }
  }
}

std::vector<u8> SharedOperand::gather(std::span<const u8> smem, u32 first_offset) const {
  std::vector<u8> stored(rows_ * row_bytes_);
  for (size_t i = 0; i < pieces_.size(); ++i) {
    std::memcpy(&stored[i * kPieceBytes], &smem[pieces_[i] - first_offset], kPieceBytes);
  }
  return by_rows(std::move(stored));
}

std::vector<u8> SharedOperand::gather_nibbles(std::span<const u8> smem, u32 first_offset) const {
  std::vector<u8> packed;
  for (const u32 piece : pieces_) {
    const std::span<const u8> used = smem.subspan(piece - first_offset, kPieceBytes / 2);
    packed.insert(packed.end(), used.begin(), used.end());
  }
  return by_rows(unpack_nibbles(packed));
}

std::vector<u8> SharedOperand::by_rows(std::vector<u8> stored) const {
  if (!transposed_) return stored;
  std::vector<u8> by_row(stored.size());
  for (size_t k = 0; k < row_bytes_ / element_bytes_; ++k) {
    for (size_t row = 0; row < rows_; ++row) {
      std::memcpy(&by_row[row * row_bytes_ + element_bytes_ * k],
                  &stored[(k * rows_ + row) * element_bytes_], element_bytes_);
    }
  }
  return by_row;
}

std::vector<u8> a_from_fragments(const isa::MmaOp& op, std::span<const u32> registers) {
  const auto each = static_cast<size_t>(op.a_registers());
  const auto row_bytes = static_cast<size_t>(op.a_row_bytes());
  std::vector<u8> a(registers.size_bytes());
  for (size_t i = 0; i < registers.size(); ++i) {
    const size_t thread = i / each;
    const size_t which = i % each;
    const size_t row = upper_row(thread) + which % 2 * 8;
    std::memcpy(&a[row * row_bytes + which / 2 * 16 + thread % 4 * 4], &registers[i], 4);
  }
  return a;
}

std::vector<u8> b_from_fragments(const isa::MmaOp& op, std::span<const u32> registers) {
  const auto each = static_cast<size_t>(op.b_registers());
  std::vector<u8> b(registers.size_bytes());
  for (size_t i = 0; i < registers.size(); ++i) {
    const size_t thread = i / each;
    std::memcpy(&b[(thread / 4 * each + i % each) * 16 + thread % 4 * 4], &registers[i], 4);
  }
  return b;
}

std::vector<u8> b_index_from_metadata(const isa::MmaOp& op, ThreadOperands threads,
                                      bool* undefined) {
  const bool one_of_two = op.a == DType::kTf32;
  const auto groups = static_cast<size_t>(op.k / (one_of_two ? 2 : 4));
  std::vector<u8> index;
  for (size_t row = 0; row < threads.size() / 2; ++row) {
    for (size_t group = 0; group < groups; ++group) {
      const u32 code = metadata_code(op, threads, row, group);
      const u32 first = code & 3;
      const u32 second = code >> 2;
      if (undefined != nullptr)
        *undefined |= one_of_two ? code != 4 && code != 14 : first >= second;
      index.push_back(static_cast<u8>(one_of_two ? 2 * group + first / 2 : 4 * group + first));
      if (!one_of_two) index.push_back(static_cast<u8>(4 * group + second));
    }
  }
  return index;
}

void gather_accumulator(ThreadOperands threads, std::span<u32> matrix) {
  if (threads[0].op.d == DType::kF16) {
    for_each_accumulator(
        threads, 2, [&](const u8* from, size_t at) { matrix[at] = from[0] | u32{from[1]} << 8; });
  } else {
    for_each_accumulator(threads, 4,
                         [&](const u8* from, size_t at) { std::memcpy(&matrix[at], from, 4); });
  }
}

void scatter_accumulator(std::span<const u32> matrix, ThreadOperands threads) {
  if (threads[0].op.d == DType::kF16) {
    for_each_accumulator(threads, 2, [&](u8* to, size_t at) { std::memcpy(to, &matrix[at], 2); });
  } else {
    for_each_accumulator(threads, 4, [&](u8* to, size_t at) { std::memcpy(to, &matrix[at], 4); });
  }
}

}  // namespace tilepipe::sim
