#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/arithmetic/fragments.h>
#include <tilepipe/runtime/sim/units/mma.h>

namespace tilepipe::sim {
namespace {

constexpr u64 kMmaLatencyCycles = 30;

SharedOperand shared_a(const MmaOperands& x) {
  return {x.a_descriptor, 64, x.op.a_row_bytes(), x.op.transpose_a};
}
SharedOperand shared_b(const MmaOperands& x) {
  return {x.b_descriptor, x.op.n, x.op.b_row_bytes(), x.op.transpose_b};
}

const MmaOperands& operands_of(const Thread& thread) {
  return *static_cast<const MmaOperands*>(thread.operands);
}

std::vector<u32> registers_of(ThreadOperands threads, const u32* MmaOperands::* which, int each) {
  std::vector<u32> registers;
  for (const MmaOperands& thread : threads)
    registers.insert(registers.end(), thread.*which, thread.*which + each);
  return registers;
}

struct Product {
  MmaMatrices matrices;
  ThreadOperands threads;
};

// Products into the same registers stay in one matrix from the first to the last.
void compute(std::span<const Product> products) {
  std::vector<u32> d;
  for (size_t i = 0; i < products.size(); ++i) {
    const auto& [matrices, threads] = products[i];
    const auto shares_with = [&](size_t j) {
      return j < products.size() && products[j].threads[0].d == products[i].threads[0].d;
    };
    if (!shares_with(i - 1)) {
      d.resize(static_cast<size_t>(matrices.m) * static_cast<size_t>(matrices.op.n));
      if (matrices.accumulate) gather_accumulator(threads, d);
    }
    multiply(matrices, d);
    if (!shares_with(i + 1)) scatter_accumulator(d, threads);
  }
}

MmaMatrices matrices_for(ThreadOperands threads) {
  const MmaOperands& first = threads[0];
  MmaMatrices matrices{.op = first.op,
                       .m = static_cast<int>(threads.size()) / 2,
                       .accumulate = first.accumulate,
                       .a = {},
                       .b = {},
                       .b_index = {}};
  if (first.op.sparse) matrices.b_index = b_index_from_metadata(first.op, threads);
  return matrices;
}

}  // namespace

void MmaUnit::begin_instruction(std::span<const MmaOperands> threads, const Culprit& who) {
  tensor_checks_.check_instruction(threads, who);
  if (core_.profile != nullptr)
    core_.profiler->add_mma(who, threads[0].op, static_cast<int>(threads.size()) / 2);
}

void MmaUnit::mma(const MmaOperands& operands, Site site) {
  if (operands.op.kind != isa::MmaKind::kPlain) {
    core_.require_feature(
        &detail::Architecture::narrow_mma,
        operands.op.block_scaled() ? "block-scaled mma.sync" : "mma.sync of kind f8f6f4", site);
  }
  MmaOperands mine = operands;
  Warp& warp = *core_.current().warp;
  collectives_.gather(Collective::kMma, site, &mine, [&] {
    std::array<MmaOperands, kWarpThreads> threads;
    std::ranges::transform(warp.threads, threads.begin(), operands_of);
    begin_instruction(threads, warp.leader().at(site));
    Product product{matrices_for(threads), threads};
    product.matrices.a =
        a_from_fragments(mine.op, registers_of(threads, &MmaOperands::a, mine.op.a_registers()));
    product.matrices.b =
        b_from_fragments(mine.op, registers_of(threads, &MmaOperands::b, mine.op.b_registers()));
    product.matrices.blackwell = core_.architecture.narrow_mma;
    if (const auto why = unpack_narrow_fragments(threads, product.matrices))
      core_.fail(ReportKind::kMisuse, *why, warp.leader().at(site), "issues the MMA");
    compute({&product, 1});
    core_.scheduler.wake(warp);
  });
  core_.current().time += kMmaLatencyCycles;
}

void MmaUnit::wgmma_fence(Site site) {
  core_.require_feature(&detail::Architecture::wgmma, "wgmma", site);
  Warp& warp = *core_.current().warp;
  collectives_.gather(Collective::kWgmmaFence, site, nullptr, [&] { core_.scheduler.wake(warp); });
}

void MmaUnit::wgmma(const MmaOperands& operands, Site site) {
  core_.require_feature(&detail::Architecture::wgmma, "wgmma", site);
  MmaOperands mine = operands;
  Warp& warp = *core_.current().warp;
  collectives_.gather(Collective::kWgmma, site, &mine, [&] {
    Warpgroup& warpgroup = *warp.group;
    warpgroup.at_mma.push_back(&warp);
    if (warpgroup.at_mma.size() < 4) return Core::hold(warp, Thread::State::kWaitingForWarpgroup);
    std::ranges::sort(warpgroup.at_mma);
    issue_wgmma(warpgroup, site);
    for (Warp* each : std::exchange(warpgroup.at_mma, {})) core_.scheduler.wake(*each);
  });
}

void MmaUnit::issue_wgmma(Warpgroup& warpgroup, Site site) {
  auto instruction = std::make_unique<MmaGroup::Instruction>();
  auto& threads = instruction->threads;
  auto* next = threads.begin();
  for (const Warp* warp : warpgroup.at_mma)
    next = std::ranges::transform(warp->threads, next, operands_of).out;
  const Warp& first_warp = *warpgroup.at_mma[0];
  const Culprit who = first_warp.leader().at(site);
  const MmaOperands& first = threads[0];
  begin_instruction(threads, who);

  tensor_checks_.check_budget(first_warp, first, who);
  read_operands(warpgroup, first, site);
  for (const MmaOperands& thread : threads) take_registers(thread, who);
  if (first.a != nullptr) instruction->a_fragments = registers_of(threads, &MmaOperands::a, 4);
  warpgroup.open.instructions.push_back(std::move(instruction));
}

void MmaUnit::take_registers(const MmaOperands& operands, const Culprit& who) {
  for (isa::detail::RegisterState* state : {operands.d_state, operands.a_state}) {
    if (state == nullptr) continue;
    tensor_checks_.check_registers(*state, state == operands.a_state || operands.accumulate, who);
    state->defined = true;
    state->owner = who.site;
    ++state->in_flight;
  }
}

void MmaUnit::read_operands(Warpgroup& warpgroup, const MmaOperands& operands, Site site) {
  const Thread& leader = warpgroup.at_mma[0]->leader();
  absl::InlinedVector<SharedOperand, 2> tiles{shared_b(operands)};
  if (operands.a == nullptr) tiles.push_back(shared_a(operands));
  for (const SharedOperand& tile : tiles) {
    const auto [first, last] = std::ranges::minmax(tile.pieces());
    memory_.locate(leader, first, last + kCellBytes - first, 1, site);
  }
  tensor_checks_.check_wgmma_reads(warpgroup, operands, tiles, site);
}

void MmaUnit::wgmma_commit(Site site) {
  core_.require_feature(&detail::Architecture::wgmma, "wgmma", site);
  Warp& warp = *core_.current().warp;
  collectives_.gather(Collective::kWgmmaCommit, site, nullptr, [&] {
    core_.scheduler.wake(warp);
    Warpgroup& warpgroup = *warp.group;
    if (++warp.mma_commits <= warpgroup.commits) return;
    MmaGroup& group = warpgroup.committed.emplace_back(std::exchange(warpgroup.open, {}));
    group.number = ++warpgroup.commits;

    u64& free_time = warp.block->tensor_free_time;
    const u64 begin = free_time = std::max(free_time, warp.leader().time);
    for (const auto& instruction : group.instructions)
      free_time += static_cast<u64>(instruction->threads[0].op.n / 2);
    group.end_time = free_time + kMmaLatencyCycles;
    // On one track, whichever of the four warps commits first.
    const Warp& first_warp = *(&warp - warp.index % 4);
    core_.trace(first_warp.threads[0], Timeline::Activity::kMma, begin, free_time,
                [&] { return absl::StrFormat("%d wgmma", group.instructions.size()); });
    start_next_group(*warp.block, warpgroup);
  });
}

void MmaUnit::start_next_group(Block& block, Warpgroup& warpgroup) {
  if (warpgroup.running || warpgroup.finished == warpgroup.commits) return;
  warpgroup.running = true;
  core_.scheduler.post([this, &block, &warpgroup] {
    MmaGroup& group = warpgroup.group(warpgroup.finished + 1);
    std::vector<Product> products;
    for (const auto& instruction : group.instructions) {
      const MmaOperands& first = instruction->threads[0];
      MmaMatrices& matrices =
          products.emplace_back(Product{matrices_for(instruction->threads), instruction->threads})
              .matrices;
      matrices.a = first.a == nullptr ? shared_a(first).gather(block.smem, kSmemStart)
                                      : a_from_fragments(first.op, instruction->a_fragments);
      matrices.b = shared_b(first).gather(block.smem, kSmemStart);
    }
    group.arithmetic =
        core_.workers->submit([products = std::move(products)] { compute(products); });
    core_.scheduler.post_late([this, &block, &warpgroup, &group] {
      core_.workers->wait(group.arithmetic);
      ++warpgroup.finished;
      warpgroup.running = false;
      for (Warp* warp : std::exchange(warpgroup.waiters, {})) retire_groups(*warp);
      start_next_group(block, warpgroup);
    });
  });
}

void MmaUnit::wgmma_wait(int pending, Site site) {
  core_.require_feature(&detail::Architecture::wgmma, "wgmma", site);
  Warp& warp = *core_.current().warp;
  collectives_.gather(Collective::kWgmmaWait, site, nullptr, [&] {
    warp.mma_awaited = warp.mma_commits - std::min(warp.mma_commits, static_cast<u32>(pending));
    retire_groups(warp);
  });
}

void MmaUnit::retire_groups(Warp& warp) {
  Warpgroup& warpgroup = *warp.group;
  if (warpgroup.finished < warp.mma_awaited) {
    Core::hold(warp, Thread::State::kWaitingForMma);
    warpgroup.waiters.push_back(&warp);
    return;
  }
  u64 end_time = 0;
  while (warp.mma_retired < warp.mma_awaited) {
    MmaGroup& group = warpgroup.group(++warp.mma_retired);
    end_time = group.end_time;
    for (const auto& instruction : group.instructions) {
      const auto first_lane = static_cast<size_t>(warp.index % 4) * kWarpThreads;
      for (const MmaOperands& thread :
           std::span(instruction->threads).subspan(first_lane, kWarpThreads)) {
        --thread.d_state->in_flight;
        if (thread.a_state != nullptr) --thread.a_state->in_flight;
      }
    }
    if (++group.retired_warps == 4) warpgroup.committed.pop_front();
  }
  core_.learn(warp.leader(), warpgroup.actor, warp.mma_retired);
  warp.for_each(warp.live, [&](Thread& thread) {
    thread.knowledge.seen = warp.leader().knowledge.seen;
    core_.wait_until(thread, end_time, [] { return "wgmma"; }, "the tensor cores");
  });
  core_.scheduler.wake(warp);
}

}  // namespace tilepipe::sim
