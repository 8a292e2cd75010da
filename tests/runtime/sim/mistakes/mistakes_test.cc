// Every mistake is reported with its cause and its lines under every seed, and its twin is clean.
#include <algorithm>
#include <cstdlib>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>

#include "tests/runtime/sim/mistakes/barrier_kernels.h"
#include "tests/runtime/sim/mistakes/block_kernels.h"
#include "tests/runtime/sim/mistakes/harness.h"
#include "tests/runtime/sim/mistakes/mma_kernels.h"
#include "tests/runtime/sim/mistakes/tensor_memory_kernels.h"
#include "tests/runtime/sim/mistakes/thread_kernels.h"

namespace tilepipe::mistakes {
namespace {

using enum ReportKind;

struct Case {
  std::string mistake;
  ReportKind kind;
  std::vector<std::string> says = {};
  bool has_lines = true;
};

bool is_about_memory(ReportKind kind) {
  return kind >= kUseAfterRelease && kind <= kMissingTensorFence;
}

void check_report(const Case& expected, const std::vector<std::string>& lines,
                  const Outcome& outcome) {
  const std::string text(outcome.status.message());
  INFO(expected.mistake, " gave ", text);
  const std::optional<Report> report = Report::from(outcome.status);
  CHECK_EQ(report ? name_of(report->kind) : "no report", name_of(expected.kind));
  if (report && is_about_memory(report->kind)) {
    CHECK(report->place);
    for (const Report::Line& line : report->lines)
      CHECK((line.line > 0 && line.thread >= 0 && line.warp == line.thread / kWarpThreads));
  }
  for (const std::string& line : lines) CHECK_MESSAGE(absl::StrContains(text, line + ":"), line);
  for (const std::string& words : expected.says)
    CHECK_MESSAGE(absl::StrContains(text, words), words);
}

// TILEPIPE_SEEDS asks for a longer search.
u64 seeds() {
  const char* text = std::getenv("TILEPIPE_SEEDS");
  u64 count = 0;
  return text != nullptr && absl::SimpleAtoi(text, &count) ? std::max(count, kSeeds) : kSeeds;
}

// The twin runs last on each device, which so must have survived all the reports.
template <class K>
void check_twins(const std::vector<Case>& cases, const std::string& name = "sim:sm90") {
  std::vector<std::vector<std::string>> lines;
  for (const Case& each : cases) {
    INFO(each.mistake);
    REQUIRE_EQ(!lines.emplace_back(blamed_lines(each.mistake)).empty(), each.has_lines);
  }
  for (u64 seed = 0; seed < seeds(); ++seed) {
    INFO("seed ", seed);
    const DeviceContext device = seeded(seed, name);
    for (size_t i = 0; i < cases.size(); ++i)
      check_report(cases[i], lines[i], run<K>(device, cases[i].mistake));
    const Outcome twin = run<K>(device);
    REQUIRE_OK(twin.status);
    CHECK_EQ(wrong_values<K>(twin), 0);
  }
}

TEST_CASE("mistakes in loading a box over a tensor's edge") {
  check_twins<EdgeLoad>({
      {"bytes-of-the-rows-inside",
       kByteCount,
       {"'rows.full' of stage 0", "1024 bytes expected and 2048 delivered"}},
      {"bytes-as-floats", kByteCount, {"4096 bytes expected and 2048 delivered"}},
      {"no-bytes-expected", kByteCount, {" 0 bytes expected and 2048 delivered"}},
      {"no-copy", kByteCount, {"2048 bytes expected and 0 delivered"}},
      {"nobody-arrives",
       kDeadlock,
       {"'read' of block 0 (128 threads)", "0 of 1 arrivals, 2048 of 2048 bytes"}},
      {"count-too-high", kDeadlock, {"1 of 2 arrivals"}},
      {"count-of-zero", kMisuse},
      {"no-init", kBarrierInit},
      {"no-sync-after-init", kBarrierInit},
      {"init-by-every-thread", kBarrierInit, {"twice"}},
      {"every-lane-loads", kSurplusArrival},
      {"no-wait", kSharedRace},
      {"first-parity-of-one", kPhaseSkipped},
      {"parity-of-two", kMisuse},
      {"map-by-value", kMisuse},
      {"box-off-16-bytes", kMisaligned},
      {"tile-off-128-bytes", kMisaligned},
      {"tile-over-barrier", kOutOfBounds, {"'rows.full'"}},
  });
}

TEST_CASE("mistakes with one barrier over many steps") {
  check_twins<OneBarrier>({
      {"parity-of-a-ring-of-three", kPhaseSkipped, {"races"}},
      {"parity-never-flips", kPhaseSkipped},
      {"no-sync-between-steps", kPhaseSkipped},
      {"bytes-of-one-copy", kByteCount, {"2048 bytes expected and 4096 delivered"}},
  });
}

TEST_CASE("mistakes with tensor memory") {
  check_twins<TensorMemoryProduct>(
      {
          {"sums-loaded-before-wait", kTensorMemoryRace, {"with an MMA", "with a load"}},
          {"no-wait-for-tensor-loads", kTensorMemoryRace, {"with an MMA", "with a load"}},
          {"mmas-of-two-shapes", kTensorMemoryRace},
          {"freed-before-last-load", kTensorMemoryRace, {"frees tensor memory"}},
          {"arrive-for-commit", kReleasedUnderMma},
          {"two-commits", kSurplusArrival, {"'sums.full'"}},
          {"no-tensor-commit", kDeadlock, {"'sums.full'", "0 of 1 arrivals"}},
          {"no-fence-before-arrival", kMissingTensorFence},
          {"no-fence-before-load", kMissingTensorFence},
          {"no-tensor-fence-for-mma", kMissingTensorFence},
          {"never-freed", kTensorMemoryLeak, {"32 columns"}},
          {"freed-twice", kMisuse, {"freed once"}},
          {"48-columns", kMisuse, {"asks for 48"}},
          {"allocations-grow", kMisuse, {"asks for 64"}},
          {"allocation-without-permit", kMisuse, {"permit"}},
          {"1024-columns-in-two", kDeadlock, {"holds 512 columns"}},
          {"one-lane-allocates", kDivergentCollective},
          {"address-of-each-lane", kDivergentCollective, {"different operands"}},
          {"lanes-of-warp-0", kOutOfBounds, {"reaches only lanes"}},
          {"sums-past-allocation", kOutOfBounds, {"tensor memory"}},
          {"adds-to-fresh-columns", kUninitialized, {"tensor memory"}},
          {"wgmma-descriptor", kMisuse, {"bit 46"}},
          {"256-rows", kMisuse, {"256 x 8"}},
      },
      "sim:sm100");
}

TEST_CASE("an instruction that the architecture lacks is named, with those that have it") {
  const auto lacks = [](const Outcome& outcome, const std::string& headline,
                        const std::string& advice) {
    check_report({headline, kMissingInstruction, {headline, advice}}, {}, outcome);
  };
  lacks(run<WiredProduct>(seeded(0, "sim:sm100")), "sm_100a has no wgmma", "needs sm_90a.");
  lacks(run<WiredProduct>(seeded(0, "sim:sm120")), "sm_120a has no wgmma", "needs sm_90a.");
  lacks(run<TensorMemoryProduct>(seeded(0)), "sm_90a has no tensor memory", "needs sm_100a.");
  lacks(run<TensorMemoryProduct>(seeded(0, "sim:sm120")), "sm_120a has no tensor memory",
        "needs sm_100a.");
  lacks(run<SquareCluster>(seeded(0, "sim:sm120")), "sm_120a has no TMA multicast",
        "sm_90a or sm_100a");
  REQUIRE_OK(run<SquareCluster>(seeded(0, "sim:sm100")).status);
}

TEST_CASE("mistakes with a bare ring") {
  check_twins<BareRing>({
      {"full-count-of-one", kSurplusArrival, {"'pipeline.full'"}},
      {"empty-count-of-one-warp", kSurplusArrival, {"'pipeline.empty'"}},
      {"empty-count-too-high", kDeadlock, {"64 of 96 arrivals", "0 of 32 arrivals"}},
      {"no-wait-for-empty", kSurplusArrival, {"no wait"}},
      {"arrive-before-store", kSharedRace},
      {"read-after-arrive", kSharedRace},
  });
}

TEST_CASE("mistakes in storing a tile by TMA") {
  check_twins<StoreTile>({
      {"no-proxy-fence", kMissingProxyFence},
      {"fence-by-the-issuer-alone", kMissingProxyFence},
      {"no-sync-before-store", kSharedRace},
      {"no-store-wait", kReusedUnderStore},
      {"no-store-commit", kReusedUnderStore},
      {"no-sync-after-store-wait", kSharedRace},
      {"no-last-store-wait", kEarlyExit},
      {"negative-row", kOutOfBounds},
      {"same-rows-twice", kGlobalRace},
      {"half-a-tile", kUninitialized},
  });
}

TEST_CASE("mistakes in loading what the launch wrote") {
  check_twins<Reload>({
      {"wait-for-the-source-alone", kGlobalRace},
      {"polls-the-next-phase", kEndlessSpin, {"parity 1: 0 of 1 arrivals"}},
      {"tma-after-global-stores", kMissingProxyFence, {"fence_proxy_async_global"}},
      {.mistake = "plain-member-of-smem", .kind = kUnsupported, .has_lines = false},
  });
}

TEST_CASE("mistakes of wired roles") {
  check_twins<WiredProduct>({
      {"release-before-mma-wait",
       kReleasedUnderMma,
       {"'math' thread 0 (warp 0) of block 0 reads shared memory with an MMA",
        "'load' thread 128 (warp 4) of block 0 writes shared memory with a TMA load",
        ", tile 0, row 0, column 0"}},
      {"producer-stops-early",
       kDeadlock,
       {"'math' of block 0 (128 threads) waits on 'operands.full' of stage 1 in block 0 with "
        "parity 1: 0 of 1 arrivals, 0 of 0 bytes; owed by 'load', which has returned"}},
      {"no-release",
       kDeadlock,
       {"(warp 4) of block 0 waits on 'operands.empty' of stage 0 in block 0 with parity 0: 0 of 4 "
        "arrivals, 0 of 0 bytes; owed by 'math'",
        "'math' of block 0 acquired a stage here, and dropped its handle without signalling "
        "'operands.empty' of stage 0"}},
      {"no-commit",
       kDeadlock,
       {"0 of 1 arrivals, 9216 of 9216 bytes; owed by 'load'",
        "'load' warp 4 of block 0 acquired a stage here, and dropped its handle without signalling "
        "'operands.full' of stage 0"}},
      {"every-thread-releases", kSurplusArrival, {"'operands.empty'", "its 4 arrivals"}},
      {"j-out-of-range", kOutOfBounds, {"j is outside"}},
      {"tile-outside-its-guard", kUseAfterRelease},
      {"acquire-after-drain", kMisuse, {"after drain"}},
      {"released-twice", kMisuse},
      {"view-of-the-other-role", kMisuse},
  });
}

TEST_CASE("mistakes around an asynchronous MMA") {
  check_twins<OneMma>({
      {"no-fence-before-mma", kMissingProxyFence},
      {"no-sync-before-mma", kSharedRace},
      {"refill-under-mma", kReleasedUnderMma},
      {"no-mma-fence", kMissingMmaFence},
      {"zeroed-after-the-fence", kMissingMmaFence},
      {"adds-to-nothing", kUninitialized},
      {"no-mma-commit", kRegistersInFlight},
      {"no-mma-wait", kRegistersInFlight},
      {"one-group-pending", kRegistersInFlight},
      {"return-under-mma", kRegistersInFlight, {"out of scope"}},
      {"tile-by-warp", kDivergentCollective},
      {"three-warps", kDivergentCollective, {"3 of its warpgroup's 4 warps"}},
  });
}

TEST_CASE("mistakes in register budgets") {
  check_twins<MovedRegisters>({
      {"too-many-registers", kBudget, {"wants 240, with 56 to spare"}},
      {"shrinks-upwards", kBudget},
      {"mma-in-the-small-role", kBudget, {"32 registers does not fit a thread's 40"}},
  });
}

TEST_CASE("mistakes of plain threads") {
  check_twins<Reverse>({
      {"no-sync", kSharedRace},
      {"warp-sync-for-block-sync", kSharedRace},
      {"no-sync-before-reuse", kSharedRace},
      {"threads-share-an-output", kGlobalRace},
      {"named-count-too-high", kDeadlock, {"128 of 160 threads"}},
      {"named-count-too-low", kSurplusArrival, {"named barrier 1"}},
      {"named-count-of-warps", kMisuse},
      {"named-counts-differ", kMisuse},
      {"shuffle-in-a-branch", kDivergentCollective},
      {"lanes-return-early", kDivergentCollective, {"only 24 lanes"}},
      {"index-past-array", kOutOfBounds},
      {"pointer-past-smem", kOutOfBounds, {"offset 512 of 512"}},
      {"store-past-buffer", kOutOfBounds, {"of a buffer of 32768"}},
      {"misaligned-shared-vector", kMisaligned},
      {"misaligned-global-vector", kMisaligned},
      {"half-written", kUninitialized, {"shared memory"}},
      {"unwritten-global", kUninitialized, {"global memory"}},
  });
}

TEST_CASE("mistakes in taking turns") {
  check_twins<PingPong>({
      {"nobody-serves", kDeadlock, {"named barrier 1: 128 of 256", "named barrier 2: 128 of 256"}},
      {"hands-over-too-soon", kSharedRace},
  });
}

TEST_CASE("mistakes in signalling across a cluster") {
  check_twins<Signal>({
      {"no-last-cluster-sync", kEarlyExit, {"block 0 may exit", "of block 1 arrives"}},
      {"no-init-fence", kBarrierInit},
      {"block-sync-for-cluster-sync", kBarrierInit},
      {"rank-outside-cluster", kOutOfBounds},
      {"cluster-arrive-twice", kMisuse},
      {"waits-in-the-wrong-block", kDeadlock, {"cluster barrier: 1 of 2 warps"}},
  });
}

TEST_CASE("mistakes in a peer's shared memory") {
  check_twins<Exchange>({
      {"no-cluster-sync", kClusterRace, {"of block 0", "of block 1"}},
      {"relaxed-arrive", kClusterRace},
      {"peer-may-not-have-started", kClusterRace, {"started"}},
      {"exit-under-a-remote-read", kEarlyExit},
  });
}

TEST_CASE("mistakes in multicast") {
  check_twins<Broadcast>({
      {"mask-omits-a-block", kByteCount, {"in block 1 has 2048 bytes expected and 0 delivered"}},
      {"multicast-over-a-peer's-tile", kClusterRace, {"block 1"}},
  });
  check_twins<SquareCluster>({
      {"polls-for-a-step-too-many", kEndlessSpin, {"'rows.full' of stage 1", "owed by 'load'"}},
  });
}

TEST_CASE("mistakes with flags between blocks") {
  check_twins<Chain>({
      {"no-wait-for-the-flag", kGlobalRace},
      {"plain-read-of-the-flag", kGlobalRace},
      {"relaxed-read-of-the-flag", kGlobalRace},
      {"relaxed-write-of-the-flag", kGlobalRace},
      {"no-sync-after-acquire", kGlobalRace},
      {"no-sync-before-release", kGlobalRace},
      {"flag-never-set", kEndlessSpin},
      {"waits-for-a-block-that-cannot-start", kEndlessSpin, {"2 blocks cannot start"}},
  });
  check_twins<Gather<false>>({{"counts-itself", kEndlessSpin}});
  check_twins<Gather<true>>({});
}

TEST_CASE("mistakes with a counter of finished blocks") {
  check_twins<LastBlockDone>({
      {"relaxed-counter", kGlobalRace},
      {"blocks-share-an-output", kGlobalRace},
      {"counter-never-zeroed", kUninitialized},
  });
}

}  // namespace
}  // namespace tilepipe::mistakes
