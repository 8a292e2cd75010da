// A TMA instruction between its issue and its end.
#pragma once

#include <tilepipe/runtime/sim/core/state.h>
#include <tilepipe/runtime/sim/units/tma_box.h>

namespace tilepipe::sim {

inline constexpr u32 kPieceBytes = 16;

struct TmaCopy {
  BoxWalk walk;
  Knowledge issuer;
  Culprit who;
  Access access;  // As it reads its source.
  u64 end_time = 0;
  bool may_load_unwritten = false;

  // Calls `visit(offset in shared memory, byte of the row)` for every 16 bytes of a row.
  template <class F> void for_each_piece(const BoxWalk::Row& row, F visit) const {
    for (u32 byte = 0; byte < walk.row_bytes(); byte += kPieceBytes)
      visit(walk.piece(row, byte), byte);
  }
};

}  // namespace tilepipe::sim
