// Kernels whose mistakes a card shows only now and then: work that overtakes other work. They are
// compiled at run time, for `sim:` and `ptx:` devices alike.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

namespace tilepipe::mistakes {

using Row = SMemTile<float, Layout::row_major(1, 32)>;

struct RowParams {
  TmaSource<Row> x;
  GlobalPtr<float> y;
};

// One warp sums 4 rows through 2 buffers.
template <bool Fences> struct SumRows {
  using Params = RowParams;
  struct Smem {
    alignas(128) float rows[2][32];
    u64 full[2];
  };
  static constexpr BlockShape kShape{.threads = kWarpThreads};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const int lane = isa::lane_index();
    const SharedPtr<float> rows{isa::shared_address(smem.rows)};
    const auto full = [&](int row) { return isa::shared_address(&smem.full[row % 2]); };
    const auto fetch = [&](int row) {
      isa::mbarrier_arrive_expect_tx(full(row), sizeof smem.rows[0]);
      // blame: refill-without-fence
      isa::tma_load(rows + row % 2 * 32, p.x.map, {0, row, 0}, full(row));
    };
    for (int row = 0; lane == 0 && row < 2; ++row) {
      isa::mbarrier_init(full(row), 1);
      isa::fence_mbarrier_init();
      fetch(row);
    }
    isa::sync_warp();
    float sum = 0;
    for (int row = 0; row < 4; ++row) {
      isa::mbarrier_wait(full(row), row / 2);
      // blame: refill-without-fence
      sum += (rows + row % 2 * 32 + lane).load();
      if (Fences) isa::fence_proxy_async();
      isa::sync_warp();
      if (lane == 0 && row < 2) fetch(row + 2);
    }
    (p.y + lane).store(sum);
  }
};

enum class Start : u8 { kWaits, kLoadsEarly, kReleasesEarly };

// y = x + 1, for one row.
template <Start How> struct AddOne {
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Add = Role<"add", RoleShape{.threads = kWarpThreads}>;
  using Team = Roles<Add, Load>;
  using Ring = Link<Team, Load, InputTilePipeline<Payload<Row>, 2>, Add>;
  using Params = RowParams;
  using Smem = typename Ring::Storage;
  static constexpr BlockShape kShape = Team::kShape;

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    Ring ring(smem, "rows");
    if (How == Start::kReleasesEarly) isa::griddepcontrol_launch_dependents();
    Team::wire_early(ring).run(
        [&](Load) {
          if (How != Start::kLoadsEarly) wait_for_previous_kernel();
          // blame: load-before-wait
          ring.producer().acquire().load(p.x.at(0, 0));
        },
        [&](Add role) {
          wait_for_previous_kernel();
          const auto stage = ring.consumer().acquire();
          const float x = stage.template tile<0>()(0, role.thread()).load();
          // blame: load-before-wait
          (p.y + role.thread()).store(x + 1);
        });
  }
};

}  // namespace tilepipe::mistakes
