// The metadata of a 2:4 matrix, and how the tensor cores want it.
//
// Each group of 4 elements (2 for f32) has a code of 4 bits, which names the two quarters of the
// group that are stored. In the natural form a row's codes follow each other from the low bits up.
// A warp's MMAs take a span, 16 groups of 16 rows, as one register in each lane:
//
//   u32 mine = metadata.lane_register(element_bytes, first_row, span, isa::lane_index());
#pragma once

#include <tilepipe/runtime/isa/memory.h>

namespace tilepipe {

// The size of a span.
inline constexpr int kSpanGroups = 16;
inline constexpr int kSpanRows = 16;
// The codes of groups that hold nothing. They are legal for every type.
inline constexpr u32 kEmptyCodes = 0xeeeeeeee;

// The elements in a group.
constexpr int sparse_group(int element_bytes) { return element_bytes == 4 ? 2 : 4; }

// The quarters must ascend, and an f32 must stay whole.
constexpr bool is_legal_code(u32 code, int element_bytes) {
  return element_bytes == 4 ? code == 0x4 || code == 0xe : (code & 3) < (code >> 2);
}

namespace detail {

// Half of a lane's register is four groups of one row: that row, and the first group, in the span.
constexpr Coord place_of_half(int element_bytes, int lane, int half) {
  if (element_bytes == 1) return {(lane >> 2) + (lane & 1) * 8, (lane & 2) * 4 + half * 4};
  return {(lane >> 2) + half * 8, (lane & 3) * 4};
}

// Four codes, of which only the first `valid` are believed.
constexpr u32 with_empty_rest(u32 codes, int valid) {
  const u32 kept = (1U << (4 * min_of(max_of(valid, 0), 4))) - 1;
  return (codes & kept) | (kEmptyCodes & 0xffff & ~kept);
}

}  // namespace detail

// Natural metadata in global memory, with words of any width at any strides.
struct MetadataMatrix {
  u64 address;
  i64 row_stride_bytes;
  i64 word_stride_bytes;
  int word_shift;  // A word has 2^word_shift bytes.
  int rows;
  int groups;  // Of each row.

  // With the rest of the last word.
  constexpr int row_bytes() const { return ceil_div(groups, 2 << word_shift) << word_shift; }
  constexpr GlobalPtr<u8> byte(int row, int index) const {
    return GlobalPtr<u8>{address} +
           (row * row_stride_bytes + (index >> word_shift) * word_stride_bytes +
            (index & ((1 << word_shift) - 1)));
  }

  // Four codes from a group that is a multiple of 4. Past the edges they are empty.
  TILEPIPE_DEVICE u32 four_codes(int row, int group, Site site = Site::here()) const {
    const int valid = row < rows ? groups - group : 0;
    const u32 low = valid > 0 ? byte(row, group >> 1).load(site) : 0;
    const u32 high = valid > 2 ? byte(row, (group >> 1) + 1).load(site) : 0;
    return detail::with_empty_rest(low | high << 8, valid);
  }

  // What `lane` gives the MMAs of span number `span` of the 16 rows from `first_row`.
  TILEPIPE_DEVICE u32 lane_register(int element_bytes, int first_row, int span, int lane,
                                    Site site = Site::here()) const {
    const Coord origin{first_row, span * kSpanGroups};
    const Coord low = origin + detail::place_of_half(element_bytes, lane, 0);
    const Coord high = origin + detail::place_of_half(element_bytes, lane, 1);
    return four_codes(low.row, low.col, site) | four_codes(high.row, high.col, site) << 16;
  }
};

// The packed form is a matrix of u32 with a row for each 16 rows, and 32 columns, the lanes'
// registers, for each span. They are stored XOR the empty codes, so that the zeros which TMA reads
// past an edge are legal. The function is its own inverse.
constexpr u32 packed_register(u32 codes) { return codes ^ kEmptyCodes; }

}  // namespace tilepipe
