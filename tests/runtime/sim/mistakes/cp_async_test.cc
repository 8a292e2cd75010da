// cp.async lands late, and only its own waits and arrivals order what it writes.
#include <tilepipe/runtime/module/module.h>

#include "tests/runtime/sim/mistakes/cp_async_kernels.h"
#include "tests/runtime/sim/mistakes/harness.h"

namespace tilepipe::mistakes {
namespace {

using namespace testing;

constexpr int kCopied = CopiesInRing::kRows * 64 - 21;

Outcome copy_with(const DeviceContext& device, const std::string& type,
                  CopyMistake mistake = CopyMistake::kNone) {
  static const Module kModule =
      must(Module::from_file(TILEPIPE_SOURCE_DIR "/tests/runtime/sim/mistakes/cp_async_kernels.h"));
  HostTensor values = filled(DType::kF32, {kCopied}, 0);
  for (int i = 0; i < kCopied; ++i) values.set(i, i + 1);
  const DeviceTensor x = must(device.upload(values));
  const DeviceTensor y = must(device.upload(filled(DType::kF32, {64}, 0)));
  const CopyParams p{
      must(device.encode(
          {.address = y.view().data, .dtype = DType::kF32, .rank = 1, .dims = {32}, .box = {32}})),
      {bit_cast<u64>(x.view().data)},
      {bit_cast<u64>(y.view().data)},
      kCopied,
      mistake};
  absl::Status status =
      must(kModule.kernel(device, "tilepipe::mistakes::" + type)).launch(device.stream(), 1, p);
  return {std::move(status), values_of(must(y.download()))};
}

std::vector<double> sums_of_the_ring() {
  std::vector<double> sums(64);
  for (int i = 0; i < kCopied; ++i) sums[i % 64 / 2] += i + 1;
  return sums;
}

TEST_CASE("cp.async feeds a ring through its barriers") {
  using enum CopyMistake;
  for (u64 seed = 0; seed < kSeeds; ++seed) {
    for (const DeviceContext& device : both_simulators("sm90", {.sms = kSms, .seed = seed})) {
      const auto with = [&](CopyMistake m) { return copy_with(device, "CopiesInRing", m); };
      check_blames(with(kNoArrival).status, ReportKind::kSharedRace, "copies-without-arrival");
      check_blames(with(kNoSyncBeforeArrival).status, ReportKind::kPhaseSkipped,
                   "arrival-before-copies");
      check_blames(with(kNoWaitForRelease).status, ReportKind::kSurplusArrival);
      check_blames(with(kPastTheEnd).status, ReportKind::kOutOfBounds, "copy-past-the-end");
      const Outcome twin = with(kNone);
      REQUIRE_OK(twin.status);
      CHECK(twin.output == sums_of_the_ring());
    }
  }
}

TEST_CASE("cp.async is waited for in groups") {
  using enum CopyMistake;
  for (u64 seed = 0; seed < kSeeds; ++seed) {
    for (const DeviceContext& device : both_simulators("sm90", {.sms = kSms, .seed = seed})) {
      const auto with = [&](CopyMistake m) { return copy_with(device, "CopiesInGroups", m); };
      for (const CopyMistake mistake : {kNoCommit, kOneGroupShort, kNoWait})
        check_blames(with(mistake).status, ReportKind::kSharedRace, "copy-not-awaited");
      check_blames(with(kSourceOverwritten).status, ReportKind::kGlobalRace, "source-overwritten");
      check_blames(with(kFenceBeforeWait).status, ReportKind::kMissingProxyFence,
                   "fence-before-copy-lands");
      check_blames(with(kMisaligned).status, ReportKind::kMisaligned, "copy-misaligned");
      const Outcome twin = with(kNone);
      REQUIRE_OK(twin.status);
      for (int i = 0; i < 64; ++i) CHECK_EQ(twin.output[i], i < 32 ? i + 1 : 96 - i);
    }
  }
}

TEST_CASE("cp.async lands late with the checks off too") {
  int stale = 0;
  for (u64 seed = 0; seed < kSeeds; ++seed) {
    const DeviceContext device =
        must(DeviceContext::open("sim:sm90", {.sms = kSms, .seed = seed, .checks = false}));
    CHECK(copy_with(device, "CopiesInRing").output == sums_of_the_ring());
    stale +=
        copy_with(device, "CopiesInRing", CopyMistake::kNoArrival).output != sums_of_the_ring();
  }
  CHECK_GT(stale, 0);
}

TEST_CASE("cp.async counts as an ordinary access to both memories") {
  for (const DeviceContext& device : both_simulators("sm90")) {
    if (!device.info().ptx) continue;
    const DeviceContext counting = must(DeviceContext::open("ptx:sm90", {.profile = true}));
    REQUIRE_OK(copy_with(counting, "CopiesInRing").status);
    const Profile::Counts counts = counting.take_profiles().at(0).total();
    CHECK_EQ(counts.global_bytes, 4 * (kCopied + kWarpThreads));
    CHECK_EQ(counts.shared_accesses, 3 * CopiesInRing::kRows);
    CHECK_EQ(counts.bank_conflicts, 0);
  }
}

}  // namespace
}  // namespace tilepipe::mistakes
