// What one TMA instruction moves: the walk over a box, and what happens to its elements.
#pragma once

#include <array>
#include <span>
#include <vector>

#include <tilepipe/layout/swizzle.h>
#include <tilepipe/runtime/device/tensor_map.h>
#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe::sim {

class BoxWalk {
 public:
  // One run of the innermost dimension.
  struct Row {
    u32 shared = 0;  // Offset of its first byte, before the swizzle.
    // The bytes `skipped` to `skipped + bytes` of it are inside the tensor, from `global` on.
    u32 skipped = 0;
    u32 bytes = 0;
    u64 global = 0;
  };

  // A store clips the innermost dimension in whole 16-byte pieces, as the card does. With
  // `four_rows` the box is one row, and is walked at each of the four coordinates after the first.
  BoxWalk(const TensorMapSpec& spec, const int* coords, u32 shared_offset, bool is_store,
          bool four_rows = false);

  std::span<const Row> rows() const { return rows_; }
  u32 row_bytes() const { return row_bytes_; }
  // As a barrier counts them.
  u32 total_bytes() const {
    return row_bytes_ * static_cast<u32>(rows_.size()) / (spec_.spread_nibbles ? 2 : 1);
  }
  // Where the 16 bytes from `byte` of a row lie in shared memory.
  u32 piece(const Row& row, u32 byte) const { return swizzle_(row.shared + byte); }

  // Fills `out` with the row as a load delivers it.
  void read(const Row& row, std::span<u8> out) const;
  // Stores or reduces the row's bytes `from`.
  void write(const Row& row, std::span<const u8> from, isa::TmaReduce reduce) const;

 private:
  TensorMapSpec spec_;
  Swizzle swizzle_;
  u32 row_bytes_;
  std::vector<Row> rows_;
};

// Whether the card has this reduction for this type.
bool can_reduce(isa::TmaReduce reduce, DType type);

}  // namespace tilepipe::sim
