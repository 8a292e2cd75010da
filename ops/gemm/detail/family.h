// One path serves every product: check the call (problem.cc), list its family's candidates and rank
// them (plan.cc), tune and cache the choice (plan_cache.cc), bind and launch it (launch.cc).
//
// A `GemmFamily` says what is particular to one kind of kernel. Each is in a *_family.cc.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include <tilepipe/ops/gemm/detail/groups.h>
#include <tilepipe/ops/gemm/device/params.h>
#include <tilepipe/ops/gemm/planning.h>
#include <tilepipe/ops/gemm/sm90/unpacking_config.h>
#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/pipeline/load/detail/scale_source.h>
#include <tilepipe/pipeline/sm90/metadata_tile.h>

namespace tilepipe::detail {

struct GemmFamily;

struct GemmCall {
  const GemmOperand& a;
  const GemmOperand& b;
  const GemmOperand& d;
  const Groups* groups;  // May be null.
  const GemmOptions& options;
};

// Which elements of an operand are neighbours in memory.
enum class StoredOrder : u8 { kAlongK, kAlongRows, kScattered };

struct StoredOperand {
  StoredOrder order = StoredOrder::kAlongK;
  i64 matrices = 1;

  friend bool operator==(const StoredOperand&, const StoredOperand&) = default;
};

// All that the choice of a kernel depends on.
struct GemmProblem {
  const GemmFamily* family = nullptr;
  GemmConfig given = {};  // With the members that the tensors fix. A plan sets the tiling.
  UnpackingConfig unpacking = {};
  MetadataWay metadata = MetadataWay::kPacked;
  i64 m = 0;
  i64 n = 0;
  i64 k = 0;
  i64 groups = 1;
  i64 expected_count = 0;
  int sms = 0;
  bool limits_sms = false;        // To fewer than the device has.
  bool constant_weights = false;  // Never with groups: the kernel before may be writing the counts.
  bool one_order = false;         // Each sum must run straight along K, with no split.
  bool deterministic = false;
  size_t workspace_bytes = 0;
  GemmTiling pinned = {};
  // Set only for an operand that TMA cannot address.
  StoredOperand a = {};
  StoredOperand b = {};

  friend bool operator==(const GemmProblem&, const GemmProblem&) = default;
  template <class H> friend H AbslHashValue(H state, const GemmProblem& p) {
    return H::combine(std::move(state), p.family, p.m, p.n, p.k, p.groups, p.given.input);
  }
};

struct CheckedGemm {
  GemmProblem problem;
  GroupedShape shape;
  EpilogueParams epilogue;
};

// The part of a product that one launch takes, with its operands in the workspace.
struct Repack {
  i64 rows = 0;
  i64 cols = 0;
  i64 depth = 0;

  // Along M, N and K.
  std::array<i64, 3> counts(const GemmProblem& p) const {
    return {ceil_div(p.m, rows), ceil_div(p.n, cols), ceil_div(p.k, depth)};
  }
};

// The bytes of each part of the workspace, in their order there.
struct Workspace {
  size_t sums = 0;  // Slices of K, or carried sums.
  size_t flags = 0;
  size_t a = 0;
  size_t b = 0;
};

// A kernel's config, and the run-time choices that go with it.
struct GemmPlan {
  GemmConfig config;
  int slices = 1;  // Of K, summed in the workspace.
  bool split_tail = false;
  std::optional<Repack> repack = {};
  // See settings.h.
  bool zigzag = false;
  int band_rows = TileSchedule::kBandRows;
  bool evict_weights = false;
  int lead = -1;

  GemmTiling tiling() const;
  Workspace workspace(const GemmProblem& problem) const;
  size_t workspace_bytes(const GemmProblem& problem) const;
};

struct GemmEstimate {
  double cycles = 0;  // Of an SM.
  i64 blocks = 0;
  i64 waves = 0;
  const char* limit = "";
  double mhz = 1;

  double microseconds() const { return cycles / mhz; }
};

// A tile of a stage, by the layout that the kernel gives it. Both its TMA box and its share of
// shared memory follow from this.
struct StageTile {
  DType type = DType::kU8;
  Layout layout = {};
  bool by_tma = false;
  int pieces = 0;   // Of that layout, each loaded on its own.
  int sharers = 1;  // The blocks that multicast it.

  int bytes() const {
    return pieces == 0 ? 0 : pieces * round_up(layout.cosize() * size_of(type), 128);
  }
  MatrixAccess access() const;
};
using StageTiles = std::array<StageTile, 4>;
using StageAccess = std::array<MatrixAccess, 4>;

// A kernel's `Params`, whose type only its family knows.
struct BoundParams {
  std::shared_ptr<GemmParams<>> common;
  size_t bytes = 0;

  template <class Params> Params& emplace() {
    bytes = sizeof(Params);
    return static_cast<Params&>(*(common = std::make_shared<Params>()));
  }
};

struct Binding {
  const DeviceContext& device;
  const GemmCall& call;
  const GroupedShape& shape;
  const GemmProblem& problem;
  const GemmConfig& config;
  StageAccess access;  // In the order of `tiles`.

  // Binds the source of tile `tile`, repeated over a batch that shares it.
  absl::Status input(int tile, const char* name, const TensorRef& tensor, MatrixHandle& matrix,
                     bool transposed = false) const;
  // The same for the scales of a microscaled operand.
  absl::Status scales(int tile, const char* name, const GemmOperand& operand,
                      ScaleHandle<>& handle) const;
};

struct KernelName {
  const char* header;
  const char* type;  // A template of a `GemmConfig`, `arguments` and a custom step.
  std::string arguments = {};
};

struct GemmFamily {
  const char* name;  // In tuning tables.
  const char* arch;
  bool (*multiplies)(Format a, Format b);
  // Refuses what its kernels lack. The operands' parts have been checked, and nothing else.
  absl::Status (*check)(const GemmCall& call);
  // Sets how its kernels can reach the tensors of a checked call, and how they sum.
  void (*describe)(const GemmCall& call, GemmProblem& problem);
  StageTiles (*tiles)(const GemmProblem& problem, const GemmConfig& config);
  // Of two that have the same estimate, the earlier wins.
  std::vector<GemmPlan> (*candidates)(const GemmProblem& problem);
  GemmEstimate (*estimate)(const GemmProblem& problem, const GemmPlan& plan);
  KernelName (*kernel)(const GemmProblem& problem, const GemmConfig& config);
  // Makes the params, with A, B and whatever belongs to them. The rest is the same for all.
  absl::Status (*bind)(const Binding& binding, BoundParams& params);
  // Clauses for an explanation, each after a semicolon, on its own slow ways of loading.
  std::string (*notes)(const GemmProblem& problem) = nullptr;
  bool unpacks = false;  // Whether its MMA role unpacks the weights, as `problem.unpacking` says.
  bool repacks = false;  // Whether what TMA cannot address may go through the workspace.
  bool narrows_output = false;  // Whether D may be 8 bits wide.

  bool is_on(std::string_view target) const { return arch == target; }
};

extern const GemmFamily kDenseFamily;
extern const GemmFamily kSparseFamily;
extern const GemmFamily kUnpackingFamily;
extern const GemmFamily kAffineFamily;
// Those of SM100 and SM120. Of two that take the same formats, the earlier is the faster.
std::span<const GemmFamily> blackwell_families();

// What the families share.

// Whether `tiling` has all that `pinned` sets.
bool allows(const GemmTiling& pinned, const GemmTiling& tiling);
// Without its run-time settings.
GemmTiling kernel_in(GemmTiling tiling);

constexpr bool is_fp8(DType type) { return type == DType::kE4m3 || type == DType::kE5m2; }
constexpr DType as_multiplied(DType type) { return type == DType::kF32 ? DType::kTf32 : type; }
// Whether Hopper's tensor cores multiply these elements together.
bool are_partners(DType a, DType b);

// Refuses a D that is not bf16, f16 or f32.
absl::Status check_wide_output(const GemmCall& call);

inline bool tma_loads(const TensorRef& tensor) {
  return fits_tma(tensor, MatrixAccess::Way::kTmaLoad);
}

// An operand that a batch shares, as one that has a stride of 0 between its matrices.
TensorRef over_batch(const TensorRef& operand, const GroupedShape& shape);

// Interleaved scales as `TmaScales` takes them, if they lie so that it can.
std::optional<TensorRef> scale_atoms(const GemmOperand& operand);
// The rows from one matrix of those, or of packed weights, to the next. 0 if there is only one.
int batch_rows(const GemmOperand& operand);

// The tokens of a swapped tile. A group's count varies, so there it is twice what is expected.
int token_tile(const GemmProblem& problem, int least);
// Whether a swapped kernel can take these operands and steps.
bool can_swap(const GemmConfig& given);
// Whether a tile that is not swapped is wide enough for B's storage and for the steps.
bool fits_columns(const GemmConfig& config);

inline bool gates_to_fp8(const GemmConfig& c) {
  return c.epilogue.gate != Gate::kNone && size_of(c.output) == 1;
}

// Makes the kernel of a plan with `slices` write them to the workspace, if it can.
bool slice_in_workspace(const GemmProblem& problem, GemmPlan& plan);

// The most stages, up to `most`, that fit beside the epilogue's slabs and a cluster's partial sums.
// Each may have `unloaded_bytes` besides its `tiles`.
int stages_that_fit(const GemmProblem& problem, const GemmConfig& config, int most,
                    int smem_bytes = kMaxSmemBytes, int unloaded_bytes = 0);

}  // namespace tilepipe::detail
