// The knobs of the GEMM kernels. One value names a kernel for nvcc, NVRTC and the simulator, and
// tells the host how to bind its matrices.
//
//   using Kernel = DenseGemm<GemmConfig{.tile_n = 128, .stages = 6}>;
#pragma once

#include <tilepipe/layout/microscaled.h>
#include <tilepipe/layout/tile_layouts.h>
#include <tilepipe/ops/gemm/device/epilogue_config.h>
#include <tilepipe/pipeline/load/block_scales.h>
#include <tilepipe/pipeline/schedule/work.h>

namespace tilepipe {

// How the MMA role's warpgroups share the work.
enum class Schedule : u8 {
  kCooperative,  // They split each tile's rows.
  kPingPong,     // They take whole tiles in turn, so one's epilogue hides behind the other's MMAs.
  kSwapped,      // They split its columns: B fills the MMA's 64 rows, and A may have as few as 8.
};

// How the products are summed.
enum class Summing : u8 {
  kTensorCores,
  kPromoted,     // FP8: each 128 of K is added to the total in f32.
  kBlockScales,  // The same, with scales for 1 x 128 of A and 128 x 128 of B.
  kLineScales,   // The same, with scales for 1 x 128 of both.
};

// Which operands the threads copy, where TMA cannot address both.
enum class Copied : u8 { kBoth, kA, kB };

// The types and the storage of a product, and then its tiling.
struct GemmConfig {
  DType input = DType::kBf16;  // Of A.
  DType input_b = input;
  DType output = DType::kBf16;
  Summing summing = input == DType::kE4m3 ? Summing::kBlockScales : Summing::kTensorCores;
  Grouping grouping = Grouping::kNone;
  bool a_transposed = false;  // Stored as [K, M].
  bool b_transposed = false;
  // What TMA cannot address goes through the threads' own loads and stores.
  bool tma_operands = true;
  bool tma_scales = true;
  bool tma_output = true;
  EpilogueConfig epilogue = {};

  // The tiling. A block has `tile_m` x `tile_n` of D, and a ring of `stages`.
  Schedule schedule = Schedule::kCooperative;
  int tile_m = 128;
  int tile_n = 256;
  int depth = 1;  // Of a stage, in swizzle spans of 128 bytes.
  int stages = 4;
  int cluster_m = 2;
  int cluster_n = 1;
  int cluster_k = 1;
  int output_slots = 2;  // Slabs of shared memory for each warp's stores.
  int blocks_per_sm = 1;

  // For Blackwell, whose tensor cores apply one-byte scales themselves.
  int scale_block = 0;  // The elements that share a scale, or 0 for none.
  int stage_k = 0;      // The elements of K in a stage, in place of `depth`.

  Copied copied = Copied::kBoth;  // Without `tma_operands`.
  bool ragged_output = false;     // With `tma_output`: the warps copy what TMA cannot store.
  // As in `WorkShape`.
  bool indexes_groups = false;
  bool windows = false;
  bool carries = false;

  // Only on Blackwell.
  bool paired = false;               // SM100: two blocks along the MMA's rows share each MMA.
  bool steals = false;               // By `WorkStealing`, in a grid of a cluster for each tile.
  bool power_of_two_scales = false;  // The tensor cores apply the f32 scales, with no promotion.
  bool spreads_fp4 = false;  // Beside fp8, it takes a byte of shared memory for each element.

  // Whether TMA loads that operand.
  constexpr bool tma_a() const { return tma_operands || copied == Copied::kB; }
  constexpr bool tma_b() const { return tma_operands || copied == Copied::kA; }
  // Whether B fills the MMA's rows.
  constexpr bool swapped() const { return schedule == Schedule::kSwapped; }
  // Whether each 128 of K is added in f32, and whether it has f32 block scales too.
  constexpr bool promoted() const { return summing != Summing::kTensorCores; }
  constexpr bool scaled() const { return summing >= Summing::kBlockScales; }
  // Whether B is gate and up weights, one after the other.
  constexpr bool halves() const { return epilogue.gate == Gate::kHalves; }
  // The rows of A and of B in a block's stage: in a pair, half of the MMA's second operand.
  constexpr int held_m() const { return paired && swapped() ? tile_m / 2 : tile_m; }
  constexpr int held_n() const { return paired && !swapped() ? tile_n / 2 : tile_n; }
  // Whether a stage has both halves of B. In a pair, one block has the gates.
  constexpr bool holds_halves() const { return halves() && !paired; }
  // The blocks that multicast each operand.
  constexpr Multicast share_a() const {
    return paired && swapped() ? Multicast{} : cluster().along_n();
  }
  constexpr Multicast share_b() const { return paired ? Multicast{} : cluster().along_m(); }
  // Whether `BlockScaledGemm` runs it.
  constexpr bool looks_ahead() const {
    return promoted() && summing != Summing::kLineScales && !swapped() &&
           grouping != Grouping::kDepth;
  }
  // Whether `DenseGemm` holds a finished tile in registers. Direct stores, promotion, masks and
  // copying threads all need those registers themselves.
  constexpr bool defers() const {
    return tma_output && size_of(output) > 1 && !promoted() && grouping != Grouping::kDepth &&
           tile_m * tile_n <= (tma_operands ? 128 * 256 : 128 * 128);
  }
  // Whether it loads its one matrix to add into those registers, as they come free.
  constexpr bool preloads() const {
    return defers() && size_of(output) == 2 && epilogue.paired && epilogue.gate == Gate::kNone &&
           !(carries && epilogue.activation != Activation::kNone) &&
           epilogue.c.present != epilogue.residual.present && size_of(epilogue.addend_type()) == 2;
  }
  // Whether its kernel has the code for `carries`.
  constexpr bool can_carry() const {
    return schedule == Schedule::kCooperative && grouping == Grouping::kNone &&
           (tile_m <= 128 || !epilogue.has_steps()) &&
           (!promoted() || (looks_ahead() && tma_output));
  }
  // Of the MMA role.
  constexpr int warpgroups() const {
    return schedule != Schedule::kPingPong && (swapped() ? tile_n : tile_m) == 64 ? 1 : 2;
  }

  // The elements of K in a stage.
  constexpr int tile_k() const { return stage_k > 0 ? stage_k : depth * 128 / size_of(input); }
  // These knobs in the types of the pipeline layer.
  constexpr ClusterShape cluster() const { return {cluster_m, cluster_n, cluster_k}; }
  constexpr WorkShape work() const {
    // TMA starts a box only at these rows of what is stored along M.
    const int of_scales = scaled()                        ? kScaleWindow
                          : scale_block > 0 && tma_scales ? min_of(tile_m, kScaleAtomRows)
                                                          : 1;
    const int row_step = max_of(of_scales, a_transposed ? 16 / size_of(input) : 1);
    return {tile_m,   tile_n,         tile_k(), cluster(), grouping,
            row_step, indexes_groups, windows,  carries};
  }

  // As the operand is stored, so [K, rows] if it is transposed.
  constexpr Layout stored_layout(int rows, bool transposed) const {
    return transposed
               ? k_major(size_of(input), tile_k(), rows, 128)
               : k_major(size_of(input), rows, tile_k(), min_of(tile_k() * size_of(input), 128));
  }
  // A stage's f32 scales of A and of B.
  constexpr Layout sfa_layout() const { return a_scale_layout(tile_m, depth); }
  constexpr Layout sfb_layout() const {
    if (summing == Summing::kLineScales) return a_scale_layout(tile_n, depth);
    return halves() ? halves_scale_layout() : b_scale_layout(tile_n);
  }

  friend constexpr bool operator==(const GemmConfig&, const GemmConfig&) = default;
};

}  // namespace tilepipe
