// A kernel on SM100's bare instructions.
#pragma once

#include <tilepipe/runtime/isa/tcgen05.h>

#include "tests/runtime/sim/mistakes/mma_kernels.h"

namespace tilepipe::mistakes {

// Warp 4 loads and multiplies twice into one accumulator, and warps 0 to 3 add the two results.
struct TensorMemoryProduct : Defaults {
  struct Smem {
    ATiles::Storage a;
    BTiles::Storage b;
    SharedMemBarrier loaded;
    SharedMemBarrier full;
    SharedMemBarrier empty;
    SMemArray<u32, 1>::Storage address;
  };
  static constexpr BlockShape kShape{.threads = kWarpgroupThreads + kWarpThreads};
  static constexpr int kColumns = 32;
  static constexpr int kSteps = 2;
  static constexpr int kOutputs = kSums;
  static double expected(int i) { return product(i, 0, 256) + product(i, 64, 264); }

  static void allocate(const Params& p, SharedPtr<u32> address) {
    const int columns = p.makes("48-columns")            ? 48
                        : p.makes("1024-columns-in-two") ? 512
                                                         : kColumns;
    const bool allocates = !p.makes("one-lane-allocates") || isa::lane_index() == 0;
    // blame: 48-columns never-freed one-lane-allocates
    if (allocates) isa::tcgen05_alloc(address, columns);
    // blame: allocations-grow
    if (p.makes("allocations-grow")) isa::tcgen05_alloc(address, 2 * columns);
    // blame: 1024-columns-in-two
    if (p.makes("1024-columns-in-two")) isa::tcgen05_alloc(address, columns);
    // blame: allocation-without-permit
    isa::tcgen05_relinquish_alloc_permit();
    // blame: allocation-without-permit
    if (p.makes("allocation-without-permit")) isa::tcgen05_alloc(address, columns);
  }

  static void multiply(const Params& p, Smem& smem, isa::TmemAddress sums, int step) {
    const auto a = smem.a.view()[0];
    const auto b = smem.b.view()[0];
    smem.loaded.expect_bytes(ATiles::storage_size + BTiles::storage_size);
    p.a.at(64 * step, 0).start_tma(a, {smem.loaded.address()});
    p.b.at(256 + 8 * step, 0).start_tma(b, {smem.loaded.address()});
    smem.loaded.wait(step % 2);
    if (!p.makes("no-tensor-fence-for-mma")) isa::tcgen05_fence_after_thread_sync();
    for (int k = 0; k < kCols; k += 16) {
      auto left = isa::Tcgen05Descriptor::of(mma_operand(a).at_depth(k));
      const auto right = isa::Tcgen05Descriptor::of(mma_operand(b).at_depth(k));
      if (p.makes("wgmma-descriptor")) left.bits = mma_operand(a).at_depth(k).bits();
      // With no stride, the wider MMA reads the same 8 rows of B twice.
      const int n = p.makes("mmas-of-two-shapes") && k > 0 ? 16 : 8;
      const u32 shape = isa::instruction_descriptor({.n = n}, p.makes("256-rows") ? 256 : 64);
      const bool adds = k > 0 || p.makes("adds-to-fresh-columns");
      // blame: sums-loaded-before-wait no-wait-for-tensor-loads mmas-of-two-shapes
      // blame: no-fence-before-arrival no-fence-before-load no-tensor-fence-for-mma
      // blame: sums-past-allocation adds-to-fresh-columns 256-rows freed-before-last-load
      // blame: arrive-for-commit wgmma-descriptor
      isa::tcgen05_mma<isa::MmaKind::kPlain>(sums, left, right, shape, adds);
    }
    if (p.makes("arrive-for-commit")) return smem.full.arrive();
    if (!p.makes("no-tensor-commit")) isa::tcgen05_commit(smem.full.address());
    // blame: two-commits
    if (p.makes("two-commits")) isa::tcgen05_commit(smem.full.address());
  }

  static void add_up(const Params& p, Smem& smem, isa::TmemAddress sums) {
    int lane = p.makes("lanes-of-warp-0") ? 0 : isa::thread_index() / kWarpThreads * kWarpThreads;
    if (p.makes("address-of-each-lane")) lane = isa::thread_index();
    Sums total;
    for (int step = 0; step < kSteps; ++step) {
      // blame: no-tensor-commit
      if (!p.makes("sums-loaded-before-wait")) smem.full.wait(step % 2);
      if (!p.makes("no-fence-before-load")) isa::tcgen05_fence_after_thread_sync();
      // blame: sums-loaded-before-wait no-wait-for-tensor-loads no-fence-before-arrival
      // blame: no-fence-before-load no-tensor-fence-for-mma address-of-each-lane lanes-of-warp-0
      const auto part = isa::tcgen05_ld<isa::TmemShape::k16x256b, 4>(sums + lane * kTmemLaneStride);
      if (p.makes("sums-loaded-before-wait")) smem.full.wait(step % 2);
      for (int i = 0; i < 4; ++i) total[i] = (step == 0 ? 0 : total[i]) + bit_cast<float>(part[i]);
      if (!p.makes("no-wait-for-tensor-loads")) isa::tcgen05_wait_ld();
      if (!p.makes("no-fence-before-arrival")) isa::tcgen05_fence_before_thread_sync();
      smem.empty.arrive();
    }
    write_sums(p, total);
  }

  static void run(const Params& p, Smem& smem) {
    const bool multiplies = isa::thread_index() >= kWarpgroupThreads;
    if (isa::thread_index() == 0) {
      smem.loaded.init();
      smem.full.init();
      smem.full.name({"sums", "full"});
      smem.empty.init(kWarpgroupThreads);
    }
    if (multiplies) allocate(p, smem.address.view().ptr);
    isa::sync_block();
    const isa::TmemAddress sums{smem.address.view().ptr.load()};
    if (!multiplies) return add_up(p, smem, sums);

    for (int step = 0; step < kSteps; ++step) {
      if (isa::elect_one())
        multiply(p, smem, sums + (p.makes("sums-past-allocation") ? 28 : 0), step);
      if (step + 1 < kSteps || !p.makes("freed-before-last-load")) smem.empty.wait(step % 2);
    }
    // blame: freed-before-last-load
    if (!p.makes("never-freed")) isa::tcgen05_dealloc(sums, kColumns);
    // blame: freed-twice
    if (p.makes("freed-twice")) isa::tcgen05_dealloc(sums, kColumns);
  }
};

}  // namespace tilepipe::mistakes
