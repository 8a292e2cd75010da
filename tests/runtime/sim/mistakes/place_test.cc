// What a report says of who, and of where in memory.
#include <array>

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>
#include <nlohmann/json.hpp>

#include "tests/runtime/sim/mistakes/harness.h"
#include "tests/runtime/sim/mistakes/place_kernels.h"

namespace tilepipe::mistakes {
namespace {

using namespace testing;

Report::Place place_in(const absl::Status& status) {
  const std::optional<Report::Place> place = report_of({status, {}}).place;
  if (!place) FAIL("no place: ", status.ToString());
  return *place;
}

TEST_CASE("a race names its threads, and the element of a swizzled tile") {
  on_both_devices<TwoWriters>(
      "place_kernels.h", "TwoWriters", [](const DeviceContext& device, const Kernel& kernel) {
        for (const Coord at : {Coord{0, 0}, Coord{13, 27}, Coord{7, 100}}) {
          const absl::Status status = kernel.launch(device.stream(), 1, at);
          check_blames(status, ReportKind::kSharedRace, "two-writers");
          CHECK_REFUSED(status, "thread 3 (warp 0) of block 0 writes");
          CHECK_REFUSED(status, "thread 70 (warp 2) of block 0 writes");
          // Panels of 64 columns, whose 16-byte pieces trade places by the row.
          const int byte = 1024 + 2 * 4096 + at.col / 64 * 2048 + at.row * 128 +
                           (at.col % 64 * 2 ^ at.row % 8 * 16);
          const std::string where = absl::StrFormat("at byte %d of block 0's shared memory", byte);
          CHECK_REFUSED(status, where);
          if (device.info().ptx) continue;
          CHECK_REFUSED(status, absl::StrFormat("%s: smem.keys, tile 2, row %d, column %d\n", where,
                                                at.row, at.col));
          const nlohmann::json json = nlohmann::json::parse(report_of({status, {}}).to_json());
          CHECK(json["place"] == nlohmann::json{{"memory", "shared"},
                                                {"address", byte},
                                                {"text", place_in(status).text},
                                                {"member", "smem.keys"},
                                                {"tile", 2},
                                                {"row", at.row},
                                                {"column", at.col}});
          CHECK_EQ(json["lines"][0]["thread"].get<int>() + json["lines"][1]["thread"].get<int>(),
                   73);
          CHECK_EQ(json["lines"][0]["warp"].get<int>() + json["lines"][1]["warp"].get<int>(), 2);
        }
      });
}

// Reads one byte of `Members`, which nothing has written.
template <class Members> struct ReadByte {
  using Params = u32;
  using Smem = Members;
  static constexpr BlockShape kShape{.threads = 1};

  static void run(const Params& offset, Smem& smem) {
    SharedPtr<u8>{isa::shared_address(&smem) + offset}.load();
  }
};

// What follows the address.
template <class Members> std::string name_of_byte(u32 offset) {
  const DeviceContext device = simulator();
  const Report::Place place =
      place_in(must(load_kernel<ReadByte<Members>>(device)).launch(device.stream(), 1, offset));
  CHECK_EQ(place.address, offset);
  const size_t colon = place.text.find(": ");
  return colon == std::string::npos ? "" : place.text.substr(colon + 2);
}

using Four = SMemArray<float, 4>::Storage;
struct Nothing {};
struct Inner {
  Four first;
  Four second2;
};

TEST_CASE("a report finds its way through the members of Smem") {
  struct Smem : Nothing {
    SharedMemBarrier full[2];
    Inner halves[2];
    u8 raw[2][8];
    alignas(128) Inner inner;
    SMemTileArray<float, Layout::tuple(Layout::leaf(2, 8), Layout::leaf(3, 1)), 2>::Storage padded;
    SMemStorage<SMemTile<float, Layout::col_major(2, 2)>, 16, 16> single;
    SharedMemBarrier last;
  };
  for (const auto& [offset, name] : std::vector<std::pair<u32, std::string>>{
           {8, "smem.full[1]"},
           {16, "smem.halves[0].first[0]"},
           {79, "smem.halves[1].second2[3]"},
           {91, "smem.raw[1][3]"},
           {100, ""},
           {148, "smem.inner.second2[1]"},
           {256 + 128 + 40, "smem.padded, tile 1, row 1, column 2"},
           {256 + 12, "smem.padded, tile 0, in its padding"},
           {516, "smem.single, tile 0, row 1, column 0"},
           {528, "smem.last"}})
    CHECK_EQ(name_of_byte<Smem>(offset), name);
  CHECK_EQ(name_of_byte<Four>(8), "smem[2]");
}

TEST_CASE("it stops at what it cannot look into, which still compiles") {
  struct Anonymous {
    Four before;
    union {
      Four a;
      Inner b;
    };
  };
  struct Derived : Inner {
    Four own;
  };
  struct Large {
    Four small;
    u8 bytes[4096];
  };
  union Either {
    Four a;
    Inner b;
  };
  struct Smem {
    Anonymous anonymous;
    Derived derived;
    Either either;
    std::array<Four, 2> array;
    Large large;
  };
  CHECK_EQ(name_of_byte<Smem>(0), "smem.anonymous");
  CHECK_EQ(name_of_byte<Smem>(48), "smem.derived");
  CHECK_EQ(name_of_byte<Smem>(96), "smem.either");
  CHECK_EQ(name_of_byte<Smem>(128), "smem.array");
  CHECK_EQ(name_of_byte<Smem>(160), "smem.large");
  CHECK_EQ(name_of_byte<Anonymous>(0), "");
}

// Reads four words, of which only the first two are written, or writes over another thread's.
struct GlobalWords : Defaults {
  static constexpr BlockShape kShape{.threads = 64};

  static void run(const Params& p, Smem& /*smem*/) {
    if (isa::thread_index() == 33 && p.makes("race")) (p.unwritten + 9).store(1);
    if (isa::thread_index() != 2) return;
    (p.unwritten + 8).store(Vector<u32, 2>{});
    (p.unwritten + 8).load<4>();
  }
};

TEST_CASE("in global memory a report names the first byte at fault") {
  const absl::Status race = run<GlobalWords>(seeded(0), "race").status;
  CHECK_REFUSED(race, "thread 33 (warp 1)");
  CHECK_REFUSED(race, "of global memory: byte 36 of a buffer of 256");
  CHECK_EQ(place_in(race).address % 256, 36);
  CHECK_REFUSED(run<GlobalWords>(seeded(0)).status, "byte 40 of a buffer of 256");
}

// Block 0 fills a row. Block 1 reads it after so many accesses that the history has been compacted.
struct LongAgo : Defaults {
  struct Smem {
    Four values;
  };
  static constexpr BlockShape kShape{.threads = 64};
  static constexpr int kBlocks = 2;

  static void run(const Params& p, Smem& smem) {
    if (isa::block_index() == 0) return (p.out + 4 * isa::thread_index()).store(Vector<float, 4>{});
    if (isa::thread_index() != 0) return;
    for (int i = 0; i < (1 << 20) + 1000; ++i) smem.values.view()[0].store(0);
    isa::sync_block();
    (p.out + 4 * 40).load();
  }
};

TEST_CASE("a thread that the history no longer tells apart is named by its warp") {
  CHECK_REFUSED(run<LongAgo>(simulator({.sms = 1})).status, ": warp 1 of block 0 writes");
}

// A ring of two stages that carries ten.
struct Hoarder : Defaults {
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Use = Role<"use", RoleShape{.threads = 64}>;
  using Team = Roles<Use, Load>;
  using Ring = Link<Team, Load, InputTilePipeline<Payload<Rows::Tile>, 2>, Use>;
  struct Smem {
    Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;
  static constexpr int kSteps = 10;

  static void load(const Params& p, Ring::Producer producer) {
    for (int k = 0; k < kSteps - p.makes("stops-early"); ++k) {
      // A handle that issues its own copy ends with no commit, and is no mistake.
      const auto stage = producer.acquire();
      stage.expect_bytes(kRowsBytes);
      isa::tma_load(stage.tile<0>().ptr, p.rows.map, {0, 16 * k, 0}, stage.barrier().address);
    }
  }

  static void use(const Params& p, Use role, Ring::Consumer consumer) {
    // blame: holds-the-first-stage tile-of-long-ago
    auto first = consumer.acquire();
    const auto tile = first.tile<0>();
    if (role.warp != 1 || !p.makes("holds-the-first-stage")) first.release();
    for (int k = 1; k < kSteps; ++k) consumer.acquire().release();
    // blame: tile-of-long-ago
    if (p.makes("tile-of-long-ago")) tile(1, 2).load();
  }

  static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "rows");
    Team::wire(ring).run([&](Load) { load(p, ring.producer()); },
                         [&](Use role) { use(p, role, ring.consumer()); });
  }
};

TEST_CASE("a report points at the acquire of the stage at fault, and of no other") {
  for (u64 seed = 0; seed < kSeeds; ++seed) {
    const DeviceContext device = seeded(seed);
    const absl::Status held = run<Hoarder>(device, "holds-the-first-stage").status;
    check_blames(held, ReportKind::kDeadlock, "holds-the-first-stage");
    CHECK_REFUSED(held,
                  "'use' warp 1 of block 0 acquired a stage here, and still holds it without "
                  "signalling 'rows.empty' of stage 0");
    const absl::Status stale = run<Hoarder>(device, "tile-of-long-ago").status;
    check_blames(stale, ReportKind::kUseAfterRelease, "tile-of-long-ago");
    CHECK_REFUSED(stale, "smem.ring.first, tile 0, row 1, column 2");
    const absl::Status stopped = run<Hoarder>(device, "stops-early").status;
    check_blames(stopped, ReportKind::kDeadlock);
    CHECK_FALSE(absl::StrContains(stopped.message(), "acquired"));
    REQUIRE_OK(run<Hoarder>(device).status);
  }
}

}  // namespace
}  // namespace tilepipe::mistakes
