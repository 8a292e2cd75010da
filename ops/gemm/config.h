// The knobs of the GEMM kernels. One value names a kernel for nvcc, NVRTC and the simulator, and
// tells the host how to bind its matrices.
//
//   using Kernel = DenseGemm<GemmConfig{.tile_n = 128, .stages = 6}>;
#pragma once

#include <tilepipe/layout/element_types.h>
#include <tilepipe/layout/tile_layouts.h>
#include <tilepipe/pipeline/cluster.h>

namespace tilepipe {

struct GemmConfig {
  DType input = DType::kBf16;  // kE4m3 is the block-scaled kernel.
  DType output = DType::kBf16;
  int tile_m = 128;
  int tile_n = 256;
  int stages = 4;
  int cluster_m = 2;
  int cluster_n = 1;
  int output_slots = 2;  // Slabs of shared memory for each warp's stores.
  // What TMA cannot address goes through the threads' own loads and stores.
  bool tma_operands = true;
  bool tma_scales = true;
  bool tma_output = true;

  constexpr bool block_scaled() const { return input == DType::kE4m3; }
  // One swizzle span.
  constexpr int tile_k() const { return 128 / size_of(input); }
  constexpr ClusterShape cluster() const { return {cluster_m, cluster_n}; }
  constexpr Layout a_layout() const { return k_major(size_of(input), tile_m, tile_k(), 128); }
  constexpr Layout b_layout() const { return k_major(size_of(input), tile_n, tile_k(), 128); }

  friend constexpr bool operator==(const GemmConfig&, const GemmConfig&) = default;
};

}  // namespace tilepipe
