// The simulator as a host-compiled kernel sees it. It is an interface so that a kernel compiled at
// run time needs no symbol from the program that loads it. Every call acts for the simulated thread
// that is running.
#pragma once

#include <tilepipe/layout/base.h>
#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/operands.h>

#if !TILEPIPE_GPU
namespace tilepipe::isa::detail {

struct ThreadPlace {
  int thread = 0;
  int block = 0;
  int blocks = 0;
  int cluster_rank = 0;
  int threads = 0;
};

struct MemoryOperand {
  AddressSpace space = AddressSpace::kGlobal;
  u64 address = 0;
  u32 bytes = 0;
  u32 lease = 0;  // See `Lease` in annotate.h; 0 is none.
  bool non_coherent = false;
  const void* stored = nullptr;  // The simulator sets it for an ordinary store.
  bool overwrites =
      false;  // And this for a strong one, which unlike an atomic update reads nothing.
};

enum class AtomicOp : u8 { kLoadAcquire, kStoreRelease, kAddRelaxed, kAddAcquireRelease };
using AtomicUpdate = u64 (*)(u64 old, u64 operand);

// What a warp makes of one word from each lane: a vote, a reduction, or a transposed matrix.
enum class WarpOp : u8 {
  kAny,
  kAll,
  kBallot,
  kAdd,
  kMin,
  kMax,
  kSignedMin,
  kSignedMax,
  kAnd,
  kOr,
  kXor,
  kTranspose,
};

// Any of the mbarrier updates: bytes are expected, then completed, and then the arrivals count.
struct BarrierUpdate {
  u32 arrivals = 0;
  u32 expect_bytes = 0;
  u32 complete_bytes = 0;
  bool drop = false;
};

// The global side of a copy with no tensor map.
struct BulkRange {
  u64 address = 0;
  u32 bytes = 0;
  DType dtype = DType::kU8;  // Of a reduction.
};

struct TensorCopy {
  const TensorMap* map = nullptr;  // Null for a copy of `bulk`.
  int rank = 0;
  int coords[5] = {};
  u32 shared = 0;
  u32 lease = 0;
  u32 barrier = 0;                      // Loads only.
  u32 block_mask = 0;                   // Loads only; 0 is no multicast.
  TmaReduce reduce = TmaReduce::kNone;  // Stores only.
  BulkRange bulk = {};
  bool signals_pair = false;  // The barrier may be in the other block of a pair.
  bool four_rows = false;     // The coordinates are a column, and then four rows of a matrix.
};

// What the simulator knows about one `Registers`.
struct RegisterState {
  int in_flight = 0;    // MMAs that were given them and have not been waited for.
  bool fenced = false;  // Untouched since a `wgmma_fence`.
  bool defined = false;
  Site owner;  // The latest of those MMAs.
};

struct MmaOperands {
  MmaOp op;
  void* d = nullptr;
  const u32* a = nullptr;  // Null where A is in shared memory.
  const u32* b = nullptr;  // `mma` only.
  u64 a_descriptor = 0;
  u64 b_descriptor = 0;
  u32 a_lease = 0;
  u32 b_lease = 0;
  u32 metadata = 0;
  bool accumulate = true;
  RegisterState* d_state = nullptr;  // `wgmma` only.
  RegisterState* a_state = nullptr;
  MmaScales a_scales = {};  // `mma_block_scaled` only.
  MmaScales b_scales = {};
};

struct MatrixMove {
  bool store = false;
  bool transposed = false;
  int count = 0;
  u32 address = 0;
  u32 lease = 0;
  u32* registers = nullptr;
  bool spreads_nibbles = false;
};

struct TmemMove {
  bool store = false;
  TmemShape shape = TmemShape::k32x32b;
  int count = 0;
  u32 address = 0;
  u32 lease = 0;
  u32* registers = nullptr;
  int second_half = -1;  // For the shape 16x32bx2: the columns from lanes 0 to 15 to the others.
  bool packs = false;    // A register is the low halves of two columns.
};

struct Tcgen05Mma {
  MmaKind kind = MmaKind::kPlain;
  u32 instruction = 0;
  u32 d = 0;
  u64 a = 0;
  u64 b = 0;
  bool accumulate = true;
  u32 leases[3] = {};
  int block = 0;  // Elements to a scale.
  u32 a_scales = 0;
  u32 b_scales = 0;
  int blocks = 1;  // 2 for a pair.
  bool a_in_tensor_memory = false;
  DType plain = DType::kF16;  // Of the plain kind: f16 for 16 bits, tf32 or i8.
};

class Simulator {
 public:
  virtual const ThreadPlace& place() = 0;

  virtual u32 shared_address(const void* member_of_smem, Site site) = 0;
  virtual void* shared_object(u32 address) = 0;  // The inverse.
  virtual u32 map_to_block(u32 address, int rank, Site site) = 0;
  virtual void load(const MemoryOperand& from, void* value, Site site) = 0;
  virtual void store(const MemoryOperand& to, const void* value, Site site) = 0;
  virtual u32 atomic(AtomicOp op, u64 address, u32 value, Site site) = 0;
  // A relaxed atomic on 2, 4 or 8 bytes, which stores `update(old, operand)` and returns `old`.
  virtual u64 atomic_update(const MemoryOperand& word, AtomicUpdate update, u64 operand,
                            Site site) = 0;
  virtual void move_matrices(const MatrixMove& move, Site site) = 0;

  virtual void sync_warp(Site site) = 0;
  virtual bool elect(Site site) = 0;
  virtual u32 shuffle(u32 value, int source_lane, Site site) = 0;
  virtual u32 across_warp(WarpOp op, u32 value, Site site) = 0;
  virtual void named_barrier(int id, int threads, bool wait, Site site) = 0;  // 0 threads is all.
  virtual void cluster_arrive(bool relaxed, Site site) = 0;
  virtual void cluster_wait(Site site) = 0;
  virtual void set_max_registers(int count, bool grow, Site site) = 0;
  virtual void launch_dependents() = 0;
  virtual void wait_for_previous_kernels() = 0;

  virtual void mbarrier_init(u32 barrier, u32 count, Site site) = 0;
  virtual void mbarrier_update(u32 barrier, const BarrierUpdate& update, Site site) = 0;
  virtual bool mbarrier_wait(u32 barrier, u32 parity, bool block, Site site) = 0;
  virtual void fence_mbarrier_init() = 0;
  virtual void fence_proxy_async() = 0;
  virtual void fence_proxy_async_global() = 0;

  virtual void tma_load(const TensorCopy& copy, Site site) = 0;
  virtual void tma_store(const TensorCopy& copy, Site site) = 0;
  virtual void tma_store_commit() = 0;
  virtual void tma_store_wait(int pending, bool source_only, Site site) = 0;

  virtual void cp_async(const MemoryOperand& to, u64 from, bool inside, Site site) = 0;
  virtual void cp_async_commit() = 0;
  virtual void cp_async_wait(int pending, Site site) = 0;
  virtual void cp_async_arrive(u32 barrier, Site site) = 0;

  virtual void wgmma_fence(Site site) = 0;
  virtual void wgmma(const MmaOperands& operands, Site site) = 0;
  virtual void wgmma_commit(Site site) = 0;
  virtual void wgmma_wait(int pending, Site site) = 0;
  virtual void mma(const MmaOperands& operands, Site site) = 0;
  // `dying`: the registers go out of scope, so the thread cannot go on.
  virtual void touched_in_flight(const RegisterState& state, bool dying, Site site) = 0;

  virtual void tcgen05_alloc(u32 result, int columns, int blocks, Site site) = 0;
  virtual void tcgen05_relinquish(Site site) = 0;
  virtual void tcgen05_dealloc(u32 address, int columns, Site site) = 0;
  virtual void tcgen05_move(const TmemMove& move, Site site) = 0;
  virtual void tcgen05_wait(bool stores, Site site) = 0;
  virtual void tcgen05_fence_before(Site site) = 0;
  virtual void tcgen05_fence_after(Site site) = 0;
  virtual void tcgen05_cp(u32 to, u64 from, u32 lease, int blocks, Site site) = 0;
  virtual void tcgen05_mma(const Tcgen05Mma& mma, Site site) = 0;
  virtual void tcgen05_commit(u32 barrier, Site site) = 0;
  virtual void tcgen05_commit_to_each(u32 barrier, u32 block_mask, Site site) = 0;

  virtual void try_cancel(u32 answer, u32 barrier, bool to_all, Site site) = 0;
  virtual int cancelled_block(u64 low, u64 high, Site site) = 0;

  virtual void print(const char* format, __builtin_va_list values) = 0;
  virtual void name_role(const char* name) = 0;
  virtual void name_barrier(u32 barrier, const BarrierName& name) = 0;
  virtual void allow_unwritten_loads() = 0;
  virtual void assume_loads_over() = 0;
  virtual void defer_update(u64 address, u32 bytes, Site site) = 0;
  virtual u32 open_lease(Site site) = 0;
  virtual void close_lease(u32 lease, Site site) = 0;
  virtual void owe_arrival(u32 lease, u32 barrier, Site site) = 0;
  virtual void out_of_bounds(const char* sentence, Site site) = 0;
  virtual void misuse(const char* sentence, Site site) = 0;

 protected:
  Simulator() = default;
  Simulator(const Simulator&) = default;
  Simulator& operator=(const Simulator&) = default;
  ~Simulator() = default;
};

// Set by a kernel's entry. A launch keeps all its simulated threads on one host thread.
inline thread_local Simulator* current_simulator = nullptr;

inline Simulator& simulator() { return *current_simulator; }

class SmemPath;
using SmemFinder = void (*)(const void* smem, u32 offset, SmemPath& path);

// A kernel compiled by the host compiler.
struct SimulatedKernel {
  KernelFacts facts;
  void (*run)(Simulator& simulator, const void* params, void* smem) = nullptr;
  SmemFinder find_in_smem = nullptr;
};

}  // namespace tilepipe::isa::detail
#endif
