// What surrounds a report: seeds, JSON, late completion, a long history, timelines, bank conflicts.
#include <algorithm>
#include <map>
#include <set>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "tests/runtime/sim/mistakes/barrier_kernels.h"
#include "tests/runtime/sim/mistakes/harness.h"
#include "tests/runtime/sim/mistakes/mma_kernels.h"

namespace tilepipe::mistakes {
namespace {

using Json = nlohmann::json;

std::string place_of(const std::string& file, int line) { return absl::StrCat(file, ":", line); }

// Writes the order in which its warps ran.
struct Arrivals : Defaults {
  static constexpr BlockShape kShape{.threads = 256};
  static constexpr int kBlocks = 3;

  static void run(const Params& p, Smem& /*smem*/) {
    if (!isa::elect_one()) return;
    const int me = isa::block_index() * kShape.threads + isa::thread_index();
    (p.out + isa::atom_add_relaxed(p.flags, 1)).store(static_cast<float>(me));
  }
};

TEST_CASE("a seed replays its schedule and its report") {
  std::set<std::vector<double>> orders;
  for (u64 seed = 0; seed < kSeeds; ++seed) {
    const DeviceContext device = seeded(seed);
    const Outcome first = run<Arrivals>(device);
    REQUIRE_OK(first.status);
    CHECK(first.output == run<Arrivals>(device).output);
    orders.insert(first.output);

    const Report report = report_of(run<WiredProduct>(device, "every-thread-releases"));
    REQUIRE(report.seed == seed);
    const DeviceContext other = testing::simulator({.sms = kSms, .seed = seed, .host_threads = 3});
    CHECK_EQ(report_of(run<WiredProduct>(other, "every-thread-releases")).to_json(),
             report.to_json());
  }
  CHECK_EQ(orders.size(), kSeeds);
}

TEST_CASE("a report is a status, a struct and JSON") {
  const absl::Status status = run<WiredProduct>(seeded(5), "no-commit").status;
  CHECK(absl::IsAborted(status));
  const Report report = report_of({in_context("layer 3", status), {}});
  CHECK_EQ(report.to_text(), std::string(status.message()));
  CHECK(report.to_status() == status);

  const Json json = Json::parse(report.to_json());
  CHECK(json["version"] == 1);
  CHECK(json["kind"] == "deadlock");
  CHECK(json["seed"] == 5);
  CHECK(json["kernel"] == "tilepipe::mistakes::WiredProduct");
  REQUIRE_EQ(json["lines"].size(), 3);
  const Json& math = json["lines"][0];
  CHECK(math["role"] == "math");
  CHECK_EQ(std::ranges::count(blamed_lines("no-commit"), place_of(math["file"], math["line"])), 1);
  const int bytes = ATiles::storage_size + BTiles::storage_size;
  CHECK(math["barrier"] == Json{{"name", "operands.full"},
                                {"stage", 0},
                                {"parity", 0},
                                {"arrivals", 0},
                                {"expected_arrivals", 1},
                                {"bytes", bytes},
                                {"expected_bytes", bytes},
                                {"supplier", "load"}});

  CHECK(absl::IsUnimplemented(run<Reload>(seeded(0), "plain-member-of-smem").status));
  CHECK_FALSE(Report::from(absl::OkStatus()));
  CHECK_FALSE(Report::from(absl::AbortedError("something else")));
}

TEST_CASE("every kind survives a status, and the manual explains it") {
  std::ostringstream manual;
  manual << std::ifstream(TILEPIPE_SOURCE_DIR "/docs/debugging.md").rdbuf();
  for (int i = 0; i <= static_cast<int>(ReportKind::kUninitialized); ++i) {
    const Report report{.kind = static_cast<ReportKind>(i), .headline = "\"x\"\n", .lines = {}};
    CHECK_EQ(report_of({report.to_status(), {}}).to_text(), report.to_text());
    CHECK_MESSAGE(absl::StrContains(manual.str(), "| `" + name_of(report.kind) + "` |"), i);
  }
}

// With checks off: under how many seeds the numbers come out wrong.
template <class K> u64 unlucky_seeds(std::string_view mistake, u64 seeds) {
  u64 unlucky = 0;
  for (u64 seed = 0; seed < seeds; ++seed) {
    const Outcome outcome = run<K>(testing::simulator({.seed = seed, .checks = false}), mistake);
    REQUIRE_OK(outcome.status);
    unlucky += wrong_values<K>(outcome) > 0;
  }
  return unlucky;
}

TEST_CASE("asynchronous work completes later, so without checks a missing wait is a gamble") {
  constexpr u64 kTries = 48;
  const u64 early_reads = unlucky_seeds<EdgeLoad>("no-wait", kTries);
  CHECK_GT(early_reads, 0);
  CHECK_LT(early_reads, kTries);
  CHECK_GT(unlucky_seeds<StoreTile>("no-store-wait", kTries), 0);
  CHECK_GT(unlucky_seeds<OneMma>("refill-under-mma", kTries), 0);
  CHECK_EQ(unlucky_seeds<EdgeLoad>("", kSeeds), 0);
  CHECK_EQ(unlucky_seeds<StoreTile>("", kSeeds), 0);
  CHECK_EQ(unlucky_seeds<WiredProduct>("", kSeeds), 0);
}

TEST_CASE("hangs and faults are reported without checks too") {
  const DeviceContext device = testing::simulator({.checks = false});
  CHECK_REFUSED(run<EdgeLoad>(device, "nobody-arrives").status, "0 of 1 arrivals");
  CHECK_REFUSED(run<EdgeLoad>(device, "bytes-of-the-rows-inside").status, "2048 delivered");
  CHECK_REFUSED(run<WiredProduct>(device, "j-out-of-range").status, "out-of-bounds");
}

// Block 0 writes global memory and ends. In block 1, lane 0 then writes shared memory, and lane 1
// reads both, after more accesses than the history holds before it is compacted.
struct LongHistory : Defaults {
  struct Smem {
    SMemArray<float, 8>::Storage values;
  };
  static constexpr BlockShape kShape{.threads = 2};
  static constexpr int kBlocks = 2;
  static constexpr int kAccesses = (1 << 20) + 1000;
  static constexpr int kOutputs = 2;
  static double expected(int i) { return i == 0 ? 3 : 7; }

  static void run(const Params& p, Smem& smem) {
    const SMemArray<float, 8> values = smem.values.view();
    const bool leads = isa::thread_index() == 0;
    if (isa::block_index() == 0) {
      if (!leads) return;
      // blame: old-global-store
      p.out.store(3);
      if (!p.makes("old-global-store")) isa::st_release(p.flags, 1);
      return;
    }
    if (leads) {
      // blame: old-shared-store
      values[0].store(4);
      return isa::st_release(p.flags + 1, 1);
    }
    while (isa::atom_add_relaxed(p.flags + 1, 0) == 0) {
    }
    for (int i = 0; i < kAccesses; ++i) values[4].store(0);
    // The history is compacted only while no thread runs.
    isa::sync_warp();
    isa::ld_acquire(p.flags);
    if (!p.makes("old-shared-store")) isa::ld_acquire(p.flags + 1);
    // blame: old-global-store old-shared-store
    (p.out + 1).store(p.out.load() + values[0].load());
  }
};

TEST_CASE("a race is found across a compaction of the history") {
  const DeviceContext device = testing::simulator({.sms = 1});
  for (const auto& [mistake, kind] : {std::pair("old-global-store", "global-race"),
                                      std::pair("old-shared-store", "shared-race")}) {
    const absl::Status status = run<LongHistory>(device, mistake).status;
    CHECK_REFUSED(status, kind);
    const std::vector<std::string> lines = blamed_lines(mistake);
    CHECK_EQ(lines.size(), 2);
    for (const std::string& line : lines) CHECK_REFUSED(status, line + ":");
  }
  const Outcome twin = run<LongHistory>(device);
  REQUIRE_OK(twin.status);
  CHECK_EQ(wrong_values<LongHistory>(twin), 0);
}

template <class K> Timeline traced(std::string_view variant = "") {
  const DeviceContext device = testing::simulator({.trace = true});
  const Outcome outcome = run<K>(device, variant);
  REQUIRE_OK(outcome.status);
  CHECK_EQ(wrong_values<K>(outcome), 0);
  std::vector<Timeline> timelines = device.take_timelines();
  REQUIRE_EQ(timelines.size(), 1);
  CHECK(device.take_timelines().empty());
  return timelines[0];
}

// One warp writes a 32x32 tile by rows, and reads it by columns, `Width` floats at a time.
template <Swizzle S, int Width> struct Columns : Defaults {
  static constexpr Layout kTile = Layout::row_major(32, 32).swizzled(S);
  using Tiles = SMemTileArray<float, kTile, 1>;
  struct Smem {
    typename Tiles::Storage tile;
  };
  static constexpr BlockShape kShape{.threads = 32};
  static constexpr int kOutputs = 32 * 32;
  static double expected(int i) { return input(i); }

  static void run(const Params& p, Smem& smem) {
    const auto tile = smem.tile.view()[0];
    const int lane = isa::lane_index();
    for (int row = 0; row < 32; ++row) tile(row, lane).store(p.read(row * 32 + lane));
    isa::sync_warp();
    for (int col = 0; col < 32; col += Width) {
      // blame: column-read
      (p.out + lane * 32 + col).store(tile(lane, col).template load<Width>());
    }
  }
};

TEST_CASE("bank conflicts are counted for each line") {
  const Timeline plain = traced<Columns<Swizzle{}, 1>>();
  REQUIRE_EQ(plain.bank_use.size(), 2);
  const Timeline::BankUse& columns = plain.bank_use[0];
  CHECK_EQ(place_of(columns.file, columns.line), blamed_lines("column-read").at(0));
  CHECK_EQ(columns.accesses, 32);
  CHECK_EQ(columns.conflicts, 32 * 31);
  CHECK_EQ(plain.bank_use[1].accesses, 32);
  CHECK_EQ(plain.bank_use[1].conflicts, 0);
  CHECK(absl::StrContains(plain.summary(), "992 bank conflicts in 32 accesses"));

  // Eight lanes of 16 bytes go together: 8 accesses of 4 quarters, each in 8 passes and not 1.
  CHECK_EQ(traced<Columns<Swizzle{}, 4>>().bank_use.at(0).conflicts, 8 * 4 * 7);
  const Timeline swizzled = traced<Columns<Swizzle::of_bytes(128), 4>>();
  CHECK_EQ(swizzled.bank_use.at(0).conflicts, 0);
  CHECK(absl::StrContains(swizzled.summary(), "no bank conflicts"));
}

// A ring whose consumer reads one row of each tile, or all of it many times over.
struct Unbalanced : Defaults {
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Add = Role<"add", RoleShape{.threads = 32}>;
  using Team = Roles<Add, Load>;
  using Pipe = InputTilePipeline<Payload<Rows::Tile>, 2>;
  using Ring = Link<Team, Load, Pipe, Add>;
  struct Smem {
    Pipe::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;
  static constexpr int kSteps = 8;
  static constexpr int kOutputs = kSteps * 32;
  static double expected(int i) { return input(i / 32 * 16, i % 32); }

  static void run(const Params& p, Smem& smem) {
    Ring ring(smem.ring, "rows");
    const auto load = [&](Load) {
      for (int k = 0; k < kSteps; ++k) ring.producer().acquire().load(p.rows.at(16 * k, 0));
    };
    const auto add = [&](Add role) {
      for (int k = 0; k < kSteps; ++k) {
        const auto stage = ring.consumer().acquire();
        const float value = stage.tile<0>()(0, role.thread()).load().to_float();
        for (int i = p.makes("slow-consumer") ? 2000 : 1; i > 0; --i)
          (p.out + k * 32 + role.thread()).store(value);
      }
    };
    Team::wire(ring).run(load, add);
  }
};

TEST_CASE("the summary names the role that starves") {
  const Timeline fast = traced<Unbalanced>();
  const auto share = [](const Timeline& timeline, const std::string& role) {
    double sum = 0;
    for (const auto& starved : timeline.starvation())
      sum += starved.role == role ? starved.share : 0;
    return sum;
  };
  CHECK_EQ(fast.starvation().at(0).role, "add");
  CHECK_EQ(fast.starvation().at(0).supplier, "'load'");
  CHECK_GT(share(fast, "add"), 0.8);

  const Timeline slow = traced<Unbalanced>("slow-consumer");
  CHECK_EQ(slow.starvation().at(0).role, "load");
  CHECK_EQ(slow.starvation().at(0).supplier, "'add'");
  CHECK_LT(share(slow, "add"), 0.1);
  CHECK(absl::StrContains(slow.summary(), "of the time for 'add'"));
}

TEST_CASE("a trace has a track for each role's waits, copies and MMAs") {
  const Timeline timeline = traced<WiredProduct>();
  const Json trace = Json::parse(to_perfetto_json(std::vector{timeline, timeline}));
  std::map<std::pair<int, int>, std::string> tracks;
  std::map<std::pair<int, int>, double> busy_until;
  std::map<std::string, double> open_copies;
  std::map<std::string, int> counts;
  for (const Json& event : trace.at("traceEvents")) {
    const std::pair<int, int> track(event.at("pid"), event.at("tid"));
    const std::string phase = event.at("ph");
    if (phase == "M") {
      if (event.at("name") == "thread_name") tracks[track] = event.at("args").at("name");
      continue;
    }
    const double time = event.at("ts");
    if (phase == "X") {
      // Perfetto drops slices of one track that overlap.
      CHECK_GE(time + 1e-9, busy_until[track]);
      busy_until[track] = time + event.at("dur").get<double>();
      ++counts[tracks.at(track)];
    } else if (phase == "b") {
      CHECK(open_copies.emplace(event.at("id2").dump(), time).second);
      ++counts[event.at("name")];
    } else {
      REQUIRE_EQ(phase, "e");
      CHECK_GT(time, open_copies.at(event.at("id2").dump()));
      open_copies.erase(event.at("id2").dump());
    }
  }
  CHECK(open_copies.empty());
  CHECK_EQ(counts["load (warp 4) copies"], 2 * 2 * WiredProduct::kSteps);
  CHECK_EQ(counts["math (warp 0) MMAs"], 2 * WiredProduct::kSteps);
  CHECK_GT(counts["load (warp 4) waits"], 0);
  CHECK_GT(counts["math (warp 0) waits"], 0);
}

}  // namespace
}  // namespace tilepipe::mistakes
