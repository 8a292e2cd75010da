// Loads that are pending at a stage's release, and writes to a running wgmma's registers.
#include <set>

#include <tilepipe/ops/default_kernels.h>

#include "tests/support/machine_code.h"

namespace tilepipe::testing {
namespace {

using absl::StrContains;

TEST_CASE("the checks see both hazards" * doctest::test_suite("disassembly")) {
  const Module module("hazards.h", R"(
    #include <tilepipe/pipeline/pipeline.h>
    using namespace tilepipe;
    // The values are used after the release, so nothing else makes it wait for them.
    template <bool Fences> struct LateUse {
      using Tile = SMemTile<float, Layout::row_major(8, 128)>;
      using Load = Role<"load", RoleShape{.threads = 1}>;
      using Sum = Role<"sum", RoleShape{.threads = 128}>;
      using Team = Roles<Sum, Load>;
      using Ring = Link<Team, Load, InputTilePipeline<Payload<Tile>, 2>, Sum>;
      struct Params { TmaSource<Tile> x; GlobalPtr<float> y; int steps; };
      using Smem = typename Ring::Storage;
      static constexpr BlockShape kShape = Team::kShape;
      TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
        Ring ring(smem, "tiles");
        Team::wire(ring).run(
            [&](Load) { for (int i = 0; i < p.steps; ++i) ring.producer().acquire().load(p.x.at(8 * i, 0)); },
            [&](Sum role) {
              for (int i = 0; i < p.steps; ++i) {
                auto stage = ring.consumer().acquire();
                const float x = stage.template tile<0>()(0, role.thread()).load();
                if constexpr (Fences) stage.release(); else stage.release_after_use();
                (p.y + i * 128 + role.thread()).store(x);
              }
            });
      }
    };
    template <int Pending> struct Refills {
      struct Params { GlobalPtr<u32> words; int steps; };
      struct Smem { alignas(1024) u8 b[4096]; };
      static constexpr BlockShape kShape{};
      TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
        isa::Registers<float, 4> d;
        isa::Registers<u32, 4> a;
        TILEPIPE_NO_UNROLL
        for (int step = 0; step < p.steps; ++step) {
          for (int i = 0; i < 4; ++i) a[i] = (p.words + 4 * step + i).load();
          isa::wgmma_fence_also(a);
          isa::wgmma_fence(d);
          isa::wgmma<isa::MmaOp{}>(d, a, 0, isa::MatrixDescriptor::make(isa::shared_address(smem.b), 128, 128, 16), step > 0);
          isa::wgmma_commit();
          isa::wgmma_wait<Pending>();
        }
        isa::wgmma_wait<0>(d);
        p.words.store(bit_cast<u32>(d[0]));
      }
    };)");
  const auto listing = [&](const char* type) {
    return listing_of(compiled("sm_90a", {module, type}));
  };
  CHECK(StrContains(hazards_in(listing("LateUse<false>")), "is pending at"));
  CHECK_EQ(hazards_in(listing("LateUse<true>")), "");
  CHECK(StrContains(hazards_in(listing("Refills<1>")), "writes what"));
  CHECK_EQ(hazards_in(listing("Refills<0>")), "");
}

void check_default_kernels(const std::string& arch, bool all) {
  std::set<std::string> kinds;
  for (const KernelSpec& kernel : must(default_kernels(arch))) {
    const std::string kind = kernel.type.substr(0, kernel.type.find('<')) +
                             (StrContains(kernel.type, "kE4m3") ? " of FP8" : "");
    if (kinds.insert(kind).second || all) listing_of(arch, kernel);
  }
}

TEST_CASE("each kind of built-in kernel is free of them" * doctest::test_suite("disassembly")) {
  check_default_kernels("sm_90a", false);
}

TEST_CASE("so is every default kernel" * doctest::test_suite("exhaustive")) {
  for (const char* arch : {"sm_90a", "sm_100a", "sm_120a"}) check_default_kernels(arch, true);
}

}  // namespace
}  // namespace tilepipe::testing
