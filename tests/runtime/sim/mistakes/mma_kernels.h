// Kernels with wired roles, asynchronous MMAs and register budgets.
#pragma once

#include "tests/runtime/sim/mistakes/params.h"

namespace tilepipe::mistakes {

using Sums = RegisterTile<float, 8>;
inline constexpr int kSums = 64 * Sums::kCols;

// Element `index` of the product of 64 rows from `a_row` and 8 rows from `b_row`.
inline double product(int index, int a_row, int b_row) {
  double sum = 0;
  for (int k = 0; k < kCols; ++k) sum += input(a_row + index / 8, k) * input(b_row + index % 8, k);
  return sum;
}

inline void write_sums(const Params& p, const Sums& sums, Site site = Site::here()) {
  for (int i = 0; i < Sums::kElements; ++i) {
    const Coord at = Sums::coord(i);
    const int row = isa::thread_index() / kWarpThreads * kWarpRows + at.row;
    (p.out + row * Sums::kCols + at.col).store(sums[{i, site}]);
  }
}

// Four steps through a ring of two stages.
struct WiredProduct : Defaults {
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Math = Role<"math", RoleShape{.threads = 128}>;
  using Team = Roles<Math, Load>;
  using Pipe = InputTilePipeline<Payload<ATiles::Tile, BTiles::Tile>, 2>;
  using Ring = Link<Team, Load, Pipe, Math>;
  struct Smem {
    Pipe::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;
  static constexpr int kSteps = 4;
  static constexpr int kOutputs = kSums;
  static double expected(int i) {
    double sum = 0;
    for (int k = 0; k < kSteps; ++k) sum += product(i, 64 * k, 256 + 8 * k);
    return sum;
  }

  static void load(const Params& p, Ring::Producer producer) {
    for (int k = 0; k < kSteps - p.makes("producer-stops-early"); ++k) {
      if (k == kSteps - 1 && p.makes("acquire-after-drain")) producer.drain();
      // blame: acquire-after-drain no-release no-commit
      auto stage = producer.acquire();
      // blame: release-before-mma-wait
      stage.add(0, p.a.at(64 * k, 0), p.b.at(256 + 8 * k, 0));
      if (!p.makes("no-commit")) stage.commit();
    }
    producer.drain();
  }

  static void multiply(const Params& p, Ring::Consumer consumer) {
    Sums sums;
    for (int k = 0; k < kSteps; ++k) {
      // blame: producer-stops-early no-release no-commit
      auto stage = consumer.acquire();
      // blame: j-out-of-range
      const auto [a, b] = stage.tiles(p.makes("j-out-of-range") ? 1 : 0);
      // blame: tile-outside-its-guard
      if (p.makes("tile-outside-its-guard")) stage.release();
      mma_fence(sums);
      // blame: release-before-mma-wait tile-outside-its-guard
      mma_async(sums, a, b, k > 0);
      mma_commit();
      if (p.makes("release-before-mma-wait")) stage.release();
      mma_wait<0>(sums);
      if (p.makes("no-release")) stage.release_without_signal();
      if (p.makes("released-twice")) stage.release();
      // blame: released-twice
      if (p.makes("released-twice")) stage.release();
      if (p.makes("every-thread-releases")) {
        stage.release_without_signal();
        // blame: every-thread-releases
        stage.mbar()->arrive();
      }
    }
    write_sums(p, sums);
  }

  static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "operands");
    const auto math = [&](Math) {
      // blame: view-of-the-other-role
      if (p.makes("view-of-the-other-role")) load(p, ring.producer());
      multiply(p, ring.consumer());
    };
    Team::wire(ring).run([&](Load) { load(p, ring.producer()); }, math);
  }
};

// The threads fill both tiles, and multiply them once.
struct OneMma : Defaults {
  struct Smem {
    ATiles::Storage a;
    BTiles::Storage b;
    BTiles::Storage other_b;
  };
  static constexpr int kOutputs = kSums;
  static double expected(int i) { return product(i, 0, 64); }

  template <class Tile> static void fill(const Params& p, Tile tile, int row) {
    for (int i = isa::thread_index(); i < Tile::kSize; i += kShape.threads) {
      // blame: no-fence-before-mma no-sync-before-mma refill-under-mma
      tile(i / kCols, i % kCols).store((p.in + row * kCols + i).load());
    }
  }

  static void run(const Params& p, Smem& smem) {
    const int warp = isa::warp_index();
    const ATiles::Tile a = smem.a.view()[0];
    const bool other = p.makes("tile-by-warp") && warp == 1;
    const BTiles::Tile b = (other ? smem.other_b : smem.b).view()[0];
    fill(p, a, 0);
    fill(p, smem.b.view()[0], 64);
    if (!p.makes("no-fence-before-mma")) isa::fence_proxy_async();
    if (!p.makes("no-sync-before-mma")) isa::sync_block();
    if (p.makes("three-warps") && warp == 3) return;

    Sums sums;
    if (!p.makes("no-mma-fence")) mma_fence(sums);
    if (p.makes("zeroed-after-the-fence")) sums[0] = 0;
    // blame: no-fence-before-mma no-sync-before-mma refill-under-mma tile-by-warp three-warps
    // blame: no-mma-fence zeroed-after-the-fence adds-to-nothing no-mma-commit no-mma-wait
    // blame: one-group-pending return-under-mma
    mma_async(sums, a, b, p.makes("adds-to-nothing"));
    if (!p.makes("no-mma-commit")) mma_commit();
    if (p.makes("return-under-mma")) return;
    if (p.makes("refill-under-mma")) {
      isa::sync_block();
      fill(p, a, 128);
    }
    if (!p.makes("no-mma-wait"))
      p.makes("one-group-pending") ? mma_wait<1>(sums) : mma_wait<0>(sums);
    // blame: no-mma-commit no-mma-wait one-group-pending
    write_sums(p, sums);
  }
};

// Three warpgroups start with 168 registers each. The last gives its own to the first two.
struct MovedRegisters : Defaults {
  struct Smem {
    ATiles::Storage a;
    SharedMemBarrier full;
  };
  static constexpr BlockShape kShape{.threads = 384};
  static constexpr int kOutputs = 1;
  static double expected(int /*index*/) { return product(0, 0, 0); }

  static void run(const Params& p, Smem& smem) {
    const ATiles::Tile a = smem.a.view()[0];
    const int warpgroup = isa::warp_index() / 4;
    if (isa::thread_index() == 0) {
      smem.full.init();
      smem.full.expect_bytes(ATiles::storage_size);
      isa::tma_load(a.ptr, p.a.map, {0, 0, 0}, smem.full.address());
    }
    if (warpgroup == 2) {
      // blame: shrinks-upwards
      p.makes("shrinks-upwards") ? isa::setmaxnreg_dec<200>() : isa::setmaxnreg_dec<40>();
    } else {
      // blame: too-many-registers
      p.makes("too-many-registers") ? isa::setmaxnreg_inc<240>() : isa::setmaxnreg_inc<232>();
    }
    isa::sync_block();
    smem.full.wait();
    if (warpgroup != (p.makes("mma-in-the-small-role") ? 2 : 0)) return;
    RegisterTile<float, 64> sums;
    mma_fence(sums);
    // blame: mma-in-the-small-role
    mma_async(sums, a, a, false);
    mma_commit();
    mma_wait<0>(sums);
    if (isa::thread_index() == 0) p.out.store(sums[0]);
  }
};

}  // namespace tilepipe::mistakes
