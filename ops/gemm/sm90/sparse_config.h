// How a `GemmConfig` describes a 2:4 product. With the swapped schedule B is the sparse operand,
// and with the cooperative one A is.
#pragma once

#include <tilepipe/ops/gemm/device/config.h>
#include <tilepipe/pipeline/sm90/metadata_tile.h>

namespace tilepipe::detail {

// One operand's share of a config.
struct OperandTiling {
  DType type;
  int rows;
  Multicast shared;
  bool transposed;
};

constexpr OperandTiling tiling_of(const GemmConfig& c, bool is_a) {
  return is_a ? OperandTiling{c.input, c.tile_m, c.cluster().along_n(), c.a_transposed}
              : OperandTiling{c.input_b, c.tile_n, c.cluster().along_m(), c.b_transposed};
}
constexpr OperandTiling sparse_side(const GemmConfig& c) { return tiling_of(c, !c.swapped()); }
constexpr OperandTiling dense_side(const GemmConfig& c) { return tiling_of(c, c.swapped()); }

constexpr Layout values_layout(const GemmConfig& c) {
  return k_major(size_of(c.input), sparse_side(c).rows, c.tile_k() / 2, c.depth == 1 ? 64 : 128);
}
constexpr Layout dense_layout(const GemmConfig& c) {
  return c.stored_layout(dense_side(c).rows, dense_side(c).transposed);
}
constexpr Layout metadata_layout_of(const GemmConfig& c, MetadataWay way) {
  return metadata_layout(size_of(c.input), sparse_side(c).rows, c.tile_k(), way);
}

}  // namespace tilepipe::detail
