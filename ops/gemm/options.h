// What a matrix product can be asked besides its operands. The dense, block-scaled, microscaled and
// sparse products all take these.
//
//   gemm(a, b, d, stream, {.epilogue = {.bias = bias, .activation = Activation::kGelu}});
#pragma once

#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include <tilepipe/ops/gemm/device/config.h>
#include <tilepipe/ops/reduce/tile_workspace.h>
#include <tilepipe/runtime/device/context.h>

namespace tilepipe {

// A step of your own, compiled into the kernel: a type callable as `float(float)` or
// `float(float, OutputPoint)`; see pipeline/epilogue/steps.h.
struct CustomStep {
  std::string source;            // Defines the type. It may include tilepipe's device headers.
  std::string type;              // "Clamp"
  std::vector<u8> members = {};  // The bytes of the value that is called, at most 64.

  template <class T> static CustomStep of(std::string source, std::string type, const T& value) {
    static_assert(std::is_trivially_copyable_v<T>, "A custom step must be plain data.");
    const auto* bytes = reinterpret_cast<const u8*>(&value);
    return {std::move(source), std::move(type), {bytes, bytes + sizeof value}};
  }
};

// Steps between the sums and D, all in f32, in the order of these members:
//
//   D = custom(activation(sums * a_scale * b_scale * alpha + beta * C + bias) + residual)
//
// A vector has one value, or one for each row of its operand. With groups or a batch it may also be
// [G, 1] or [G, rows].
struct GemmEpilogue {
  std::optional<TensorRef> a_scale = {};  // f32
  std::optional<TensorRef> b_scale = {};
  float alpha = 1;
  float beta = 0;                      // With 0, C is not read.
  std::optional<TensorRef> c = {};     // None is D itself.
  std::optional<TensorRef> bias = {};  // bf16, f16 or f32, as are C and the residual.
  Activation activation = Activation::kNone;
  // Makes it activation(gate) * value, so that D has N / 2 columns.
  Gate gate = Gate::kNone;
  // Before the activation, limits the gate from above and the value on both sides. The default
  // limits only `kClampedSwiglu`, unless `limit_gate` is set; any other value limits any gate.
  float gate_limit = 7;
  std::optional<TensorRef> residual = {};  // It may be D itself.
  std::optional<CustomStep> custom = {};
  bool limit_gate = false;  // Applies `gate_limit` to any gate, even at its default of 7.
};

// How a product is cut up. In `GemmOptions`, each member that is set narrows the choice.
struct GemmTiling {
  std::optional<Schedule> schedule = {};
  int tile_m = 0;
  int tile_n = 0;
  int tile_k = 0;
  int stages = 0;
  // On SM100, 2 along the MMA's rows (M, or N if swapped) is a pair of blocks that share each MMA.
  int cluster_m = 0;
  int cluster_n = 0;
  // Slices of K. The swapped schedule sums them in a cluster, and the others in the workspace.
  int split_k = 0;
  // Every other wave walks K backwards, and so starts on what is still in L2.
  std::optional<bool> zigzag = {};
  int blocks_per_sm = 0;
  // The SMs that the last wave would leave idle begin its sums. It changes no bit.
  std::optional<bool> split_tail = {};
  // An operand that TMA cannot address goes through the workspace. It changes no bit.
  std::optional<bool> repack = {};
  int band_rows = 0;                       // Tiles go through D in bands of this many rows.
  std::optional<bool> evict_weights = {};  // L2 drops B first.
  // A swapped kernel lets the next one start this many stages before its last load. -1 is at once.
  std::optional<int> lead = {};
  // On Blackwell: running clusters take over the tiles of those that have not started, which pays
  // on a card that other work shares. It changes no bit.
  std::optional<bool> steal_work = {};

  friend bool operator==(const GemmTiling&, const GemmTiling&) = default;
};

// "cooperative", "ping-pong" or "swapped"
std::string name_of(Schedule schedule);
// "swapped 16x64x256, 11 stages, cluster 1x1, K in 2"
std::string to_string(const GemmTiling& tiling);

// No product asks for more.
inline constexpr size_t kMaxWorkspaceBytes = size_t{32} << 20;

struct GemmOptions {
  GemmEpilogue epilogue = {};
  // A row's bits depend on nothing but that row and B: not on M, the row's position, the SMs or the
  // tuner.
  bool batch_invariant = false;
  // No kernel that is still running in the stream writes B or its scales, so their loads may begin
  // before the kernel before has ended.
  bool constant_weights = false;
  // FP8 without block scales: sum in the tensor cores alone. That is faster, and loses terms below
  // about 2^-13 of the running sum.
  bool fast_accumulation = false;
  int max_sms = 0;         // Leaves the other SMs to other streams. 0 is all.
  Scratch workspace = {};  // See `gemm_workspace_bytes`. Give each stream its own.
  GemmTiling tiling = {};
  // Block-scaled FP8: every scale of A and B is a power of two, as `ScaleRule::kRoundUp` makes
  // them. Blackwell's tensor cores then apply them, and any other scale gives NaN there.
  bool power_of_two_scales = false;
};

// The experts of a grouped product. Their sizes stay on the device, so a captured graph follows
// them.
struct Groups {
  enum class Layout : u8 {
    kContiguous,  // A[M, K], B[G, N, K], D[M, N]: each expert has the next counts[g] rows.
    kMasked,      // A[G, M, K], B[G, N, K], D[G, M, N]: each has the first counts[g] of its own.
    kAlongK,      // A[M, K], B[N, K], D[G, M, N]: each has the next counts[g] columns of K.
  };

  TensorRef counts;  // i32 [G]
  Layout layout = Layout::kContiguous;
  // Each expert starts at a multiple of this power of two. Rows that no expert has are padding:
  // they may hold anything, and D's are not written.
  int alignment = 1;
  // A typical count, to choose the kernel by. 0 is an even share, or for `kMasked` all the rows.
  int expected_count = 0;
};

// Waits for the stream, reads the counts, and refuses one that is negative or runs past `extent`:
// M, or K for `kAlongK`. A GPU's product cannot wait, so it cuts such counts to the tensors; the
// simulator's makes this check itself.
absl::Status check_counts(const Groups& groups, i64 extent, const Stream& stream);

}  // namespace tilepipe
