#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/arithmetic/fragments.h>
#include <tilepipe/runtime/sim/arithmetic/tcgen05_operands.h>
#include <tilepipe/runtime/sim/units/tcgen05.h>

namespace tilepipe::sim {
namespace {

using isa::detail::Tcgen05Mma;

constexpr int kRowBytes = 32;
constexpr u64 kLatencyCycles = 60;

// A's rows are packed into 8 columns each.
std::vector<u8> a_from_tensor_memory(TensorMemory& memory, u32 address,
                                     const Tcgen05Instruction& what) {
  std::vector<u8> a(static_cast<size_t>(what.m) * kRowBytes);
  for (int row = 0; row < what.m; ++row)
    std::memcpy(&a[static_cast<size_t>(row) * kRowBytes],
                &memory.at(address + what.row_offset(row)), kRowBytes);
  if (what.op.a != DType::kE2m1) return a;
  if (what.op.elements_per_byte() == 2) return unpack_nibbles(a);
  for (u8& element : a) element = element >> 2 & 0xf;
  return a;
}

// False where the scales differ between the quarters of the lanes.
bool multiply_into(TensorMemory& memory, const Tcgen05Mma& mma, const Tcgen05Instruction& what,
                   std::vector<u8> a, std::vector<u8> b) {
  const isa::MmaOp& op = what.op;
  MmaMatrices matrices{.op = op,
                       .m = what.m,
                       .accumulate = mma.accumulate,
                       .a = std::move(a),
                       .b = std::move(b),
                       .b_index = {},
                       .blackwell = true};
  if (op.block_scaled()) {
    auto a_scales = read_scales(memory, mma.a_scales, what.m, what.a_scale_id, op.scales());
    auto b_scales = read_scales(memory, mma.b_scales, op.n, what.b_scale_id, op.scales());
    if (!a_scales || !b_scales) return false;
    matrices.a_scales = *std::move(a_scales);
    matrices.b_scales = *std::move(b_scales);
  }
  std::vector<u32> d(static_cast<size_t>(what.m) * static_cast<size_t>(op.n));
  const int width = op.n / what.halves();
  const auto for_each_run = [&](auto visit) {
    for (int run = 0; run < what.m * what.halves(); ++run) {
      const int row = run / what.halves() + run % what.halves() * what.m;
      visit(&memory.at(mma.d + what.row_offset(row)), &d[static_cast<size_t>(run) * width]);
    }
  };
  const u32 used = op.d == DType::kF16 ? 0xffff : ~0U;
  for_each_run([&](const u32* held, u32* sums) {
    std::transform(held, held + width, sums, [&](u32 word) { return word & used; });
  });
  multiply(matrices, d);
  for_each_run([&](u32* held, const u32* sums) { std::copy_n(sums, width, held); });
  return true;
}

}  // namespace

void Tcgen05Unit::post_tensor_work(TensorMemory& memory, std::function<void()> work) {
  memory.work.push_back(std::move(work));
  core_.scheduler.post([this, &memory] {
    try {
      memory.work.front()();
    } catch (const Fault&) {
      core_.scheduler.halt();
    }
    memory.work.pop_front();
  });
}

absl::InlinedVector<Block*, 2> Tcgen05Unit::blocks_of(int count, Site site) {
  Block& own = *core_.current().block;
  tensor_memory_unit_.tensor_memory(site);
  if (count == 1) return {&own};
  if (core_.shape.cluster % 2 != 0)
    core_.misuse("cta_group::2 needs a cluster of an even number of blocks", site);
  const size_t even = static_cast<size_t>(own.rank) / 2 * 2;
  absl::InlinedVector<Block*, 2> pair{&own.cluster->blocks[even], &own.cluster->blocks[even + 1]};
  for (const Block* block : pair) {
    if (block->tensor_memory == nullptr)
      core_.out_of_bounds("the other block of a pair has allocated no tensor memory", site);
  }
  return pair;
}

Access Tcgen05Unit::begin_tensor_work(Agent agent, u64 accumulator, Site site) {
  Thread& thread = core_.current();
  TensorMemory::Queue& queue =
      TensorMemoryUnit::tensor_queue(*thread.block, {agent, thread.place.thread, accumulator});
  Access access = core_.checker.access_by(thread, agent, false, site);
  access.done = {access.done.cluster, queue.actor, ++queue.issued};
  ++thread.knowledge.now.step;
  ++thread.time;
  return access;
}

void Tcgen05Unit::read_by_descriptor(Block& block, u64 descriptor, std::span<const u32> pieces,
                                     u32 piece_bytes, const Access& access, Site site) {
  const Thread& thread = core_.current();
  if (const std::optional<Refusal> refusal = refusal_of_descriptor(descriptor))
    core_.fail(refusal->kind, refusal->sentence, thread.at(site), "uses it");
  const auto [first, last] = std::ranges::minmax(pieces);
  memory_.locate(thread, first, last + kCellBytes - first, 1, site);
  tensor_checks_.check_tcgen05_reads(block, pieces, piece_bytes, access, site);
}

void Tcgen05Unit::tcgen05_cp(u32 to, u64 from, u32 lease, int blocks, Site site) {
  if (core_.options.checks) accesses_.check_lease(core_.current(), lease, site);
  copy(to, from, {.blocks = blocks}, site);
}

// In a pair, each block's shared memory goes to its own tensor memory.
void Tcgen05Unit::copy(u32 to, u64 from, TmemCopyShape shape, Site site) {
  const auto blocks = blocks_of(shape.blocks, site);
  const Thread& thread = core_.current();
  const SharedOperand source(from, shape.rows, shape.row_bytes, false);
  const auto row_bytes = static_cast<u32>(shape.row_bytes);
  Access access = begin_tensor_work(Agent::kTmemCopy, 0, site);
  for (Block* block : blocks)
    read_by_descriptor(*block, from, source.pieces(), kCellBytes, access, site);
  access.writes = true;
  for (Block* block : blocks) {
    tensor_checks_.access_tensor_memory(*block, {&thread, 1}, access,
                                        {{to, kTmemLanes, row_bytes / 4}}, site);
    post_tensor_work(*thread.block->tensor_memory, [block, source, to, shape, row_bytes] {
      const std::vector<u8> rows = source.gather(block->smem, kSmemStart);
      for (u32 lane = 0; lane < kTmemLanes; ++lane)
        std::memcpy(&block->tensor_memory->at(to + lane * kTmemLaneStride),
                    &rows[size_t{shape.row_of(lane)} * row_bytes], row_bytes);
    });
  }
}

// In a pair, each block gives its own rows of A and half of B's, and gets the sums of those rows.
void Tcgen05Unit::tcgen05_mma(Tcgen05Mma mma, Site site) {
  // CUTLASS leaves each scale's id in the top two bits of its address too.
  if (core_.launch.foreign) {
    mma.a_scales &= ~0U >> 2;
    mma.b_scales &= ~0U >> 2;
  }
  TensorMemory& memory = tensor_memory_unit_.tensor_memory(site);
  const Thread& thread = core_.current();
  const Culprit who = thread.at(site);
  const auto blocks = blocks_of(mma.blocks, site);
  const auto what = Tcgen05Instruction::decode(mma);
  const isa::MmaOp& op = what.op;
  if (const std::optional<Refusal> refusal = what.refusal(mma.block, core_.launch.foreign))
    core_.fail(refusal->kind, refusal->sentence, who, "issues it");
  if (mma.d / kTmemLaneStride % 16 != 0 || mma.a_scales >= kTmemLaneStride ||
      mma.b_scales >= kTmemLaneStride) {
    core_.fail(
        ReportKind::kMisaligned,
        "an MMA's scales start at lane 0, and its accumulator at lane 0 or, with M of 64, 16", who,
        "issues it");
  }
  for (const u32 lease : mma.leases) {
    if (core_.options.checks) accesses_.check_lease(thread, lease, site);
  }

  const u64 accumulator =
      u64{mma.d} << 32 | static_cast<u32>(what.m << 16 | op.n << 4) | static_cast<u32>(op.kind);
  Access access = begin_tensor_work(Agent::kMma, accumulator, site);
  const SharedOperand a(mma.a, what.m, kRowBytes, op.transpose_a, size_of(op.a));
  const SharedOperand b(mma.b, op.n / mma.blocks, kRowBytes, op.transpose_b, size_of(op.b));
  const auto piece_bytes = [&](DType type) {
    return type == DType::kE2m1 && op.elements_per_byte() == 1 ? kCellBytes / 2 : kCellBytes;
  };
  for (Block* block : blocks) {
    const auto touch = [&](const TmemRegions& regions) {
      tensor_checks_.access_tensor_memory(*block, {&thread, 1}, access, regions, site, accumulator);
    };
    access.writes = false;
    if (mma.a_in_tensor_memory) {
      touch(what.rows_at(static_cast<u32>(mma.a), kRowBytes / 4));
    } else {
      read_by_descriptor(*block, mma.a, a.pieces(), piece_bytes(op.a), access, site);
    }
    read_by_descriptor(*block, mma.b, b.pieces(), piece_bytes(op.b), access, site);
    if (op.block_scaled()) {
      touch(what.scales(mma.a_scales, what.m, what.a_scale_id));
      touch(what.scales(mma.b_scales, op.n, what.b_scale_id));
    }
    if (mma.accumulate) touch(what.accumulator(mma.d));
    access.writes = true;
    touch(what.accumulator(mma.d));
  }

  if (core_.profile != nullptr) core_.profiler->add_mma(who, op, what.m * mma.blocks);
  ++memory.uncommitted_mmas;
  memory.uncommitted_cycles += static_cast<u64>(op.n / 2);
  post_tensor_work(memory, [this, blocks, mma, what, a, b, who] {
    std::vector<u8> all_of_b;
    for (const Block* block : blocks)
      std::ranges::copy(elements_of(what.op, what.op.b, b, block->smem),
                        std::back_inserter(all_of_b));
    for (const Block* block : blocks) {
      TensorMemory& own = *block->tensor_memory;
      std::vector<u8> rows = mma.a_in_tensor_memory
                                 ? a_from_tensor_memory(own, static_cast<u32>(mma.a), what)
                                 : elements_of(what.op, what.op.a, a, block->smem);
      if (multiply_into(own, mma, what, std::move(rows), all_of_b)) continue;
      core_.fail(ReportKind::kMisuse,
                 "an MMA's scales must be the same in all four quarters of the lanes", who,
                 "issues it");
    }
  });
}

void Tcgen05Unit::commit_to_each(u32 address, u32 block_mask, Site site) {
  if (block_mask == 0) core_.misuse("a multicast names no block", site);
  for (int rank = 0; block_mask >> rank != 0; ++rank) {
    if ((block_mask >> rank & 1) != 0)
      tcgen05_commit(memory_.map_to_block(address, rank, site), site);
  }
}

void Tcgen05Unit::tcgen05_commit(u32 address, Site site) {
  TensorMemory& memory = tensor_memory_unit_.tensor_memory(site);
  Thread& thread = core_.current();
  Barrier& barrier = mbarriers_.find_barrier(thread, address, site);
  const Culprit who = thread.at(site);
  tensor_memory_unit_.tcgen05_fence_before(site);

  // The arrival tells of what the thread knows now, and of the end of all its work so far.
  Knowledge told = thread.knowledge;
  const Access commit = begin_tensor_work(Agent::kThread, 0, site);
  if (core_.options.checks) {
    auto clock = std::make_shared<Clock>(*told.seen);
    for (const auto& [key, queue] : memory.queues) {
      if (!key.is_move() && key.is_of(thread)) clock->raise(queue.actor, queue.issued);
    }
    told.seen = std::move(clock);
    accesses_.note_visitor(*barrier.block,
                           {commit.done, who, "has a commit under way to a barrier of"});
  }

  u64& free_time = thread.block->tensor_free_time;
  if (const int count = std::exchange(memory.uncommitted_mmas, 0); count > 0) {
    const u64 begin = std::max(free_time, thread.time);
    free_time = begin + std::exchange(memory.uncommitted_cycles, 0);
    core_.trace(thread, Timeline::Activity::kMma, begin, free_time,
                [&] { return absl::StrFormat("%d tcgen05.mma", count); });
  }
  const u64 time = std::max(free_time, thread.time) + kLatencyCycles;
  post_tensor_work(memory, [this, &barrier, told, who, time] {
    mbarriers_.update_barrier(barrier, {.arrivals = 1}, told, who, time);
  });
}

}  // namespace tilepipe::sim
