// Bulk copies, the proxy fence for global memory, reducing stores, and boxes of high rank.
#include <algorithm>
#include <numeric>
#include <optional>

#include <tilepipe/runtime/device/status.h>

#include "tests/runtime/sim/mistakes/bulk_kernels.h"
#include "tests/runtime/sim/mistakes/harness.h"

namespace tilepipe::mistakes {
namespace {

using namespace testing;

std::vector<double> ramp(double first, double step) {
  std::vector<double> values(kWarpThreads);
  for (int i = 0; i < kWarpThreads; ++i) values[i] = first + step * i;
  return values;
}

TEST_CASE("a bulk load of ordinary stores needs a fence on the way between them") {
  using enum Handover;
  on_both_devices<StoreThenBulkLoad>(
      "bulk_kernels.h", "StoreThenBulkLoad", [](const DeviceContext& device, const Kernel& kernel) {
        const auto with = [&](Handover how) {
          const DeviceTensor row = zeros_on(device, DType::kF32, kWarpThreads);
          const DeviceTensor out = zeros_on(device, DType::kF32, kWarpThreads);
          const DeviceTensor flag = zeros_on(device, DType::kU32, 1);
          const StoreThenBulkLoad::Params p{start_of<float>(row), start_of<float>(out),
                                            start_of<u32>(flag), how};
          absl::Status status = kernel.launch(device.stream(), 2, p);
          return Outcome{std::move(status), values_of(must(out.download()))};
        };
        for (const Handover how : {kWritersFence, kSignallerFences, kIssuerFences}) {
          const Outcome outcome = with(how);
          REQUIRE_OK(outcome.status);
          CHECK(outcome.output == ramp(1, 1));
        }
        for (const Handover how : {kNoFence, kSharedFence, kFenceBeforeStore, kFenceAfterSignal,
                                   kFenceBeforeWait, kFenceByBystander}) {
          INFO(static_cast<int>(how));
          check_blames(with(how).status, ReportKind::kMissingProxyFence, "unfenced-global-store");
        }
        check_blames(with(kFenceWithoutWait).status, ReportKind::kGlobalRace,
                     "unfenced-global-store");
        for (const Handover how : {kOddBytes, kSourceOff16, kTargetOff16})
          check_blames(with(how).status, ReportKind::kMisaligned, "bad-bulk-load");
        for (const Handover how : {kPastTheBuffer, kPastSmem})
          check_blames(with(how).status, ReportKind::kOutOfBounds, "bad-bulk-load");
        check_blames(with(kNoBarrierWait).status, ReportKind::kSharedRace, "bad-bulk-load");
      });
}

void check_sums(const DeviceContext& device, const Kernel& kernel, bool mapped) {
  using enum Summing;
  INFO("mapped: ", mapped);
  const auto with = [&](Summing how) {
    const DeviceTensor sum = zeros_on(device, DType::kF32, kWarpThreads);
    const DeviceTensor out = zeros_on(device, DType::kF32, kWarpThreads);
    const DeviceTensor turn = zeros_on(device, DType::kU32, 1);
    const TensorMap map = must(device.encode({.address = sum.view().data,
                                              .dtype = DType::kF32,
                                              .rank = 1,
                                              .dims = {kWarpThreads},
                                              .box = {kWarpThreads}}));
    const SumOfBlocks::Params p{
        map, start_of<float>(sum), start_of<float>(out), start_of<u32>(turn), mapped, how};
    absl::Status status = kernel.launch(device.stream(), SumOfBlocks::kBlocks, p);
    return Outcome{std::move(status), values_of(must((how == kInTurn ? out : sum).download()))};
  };
  for (const Summing how : {kInAnyOrder, kInTurn}) {
    const Outcome outcome = with(how);
    REQUIRE_OK(outcome.status);
    CHECK(outcome.output == ramp(21, SumOfBlocks::kBlocks));
  }
  for (const Summing how : {kStoreAmongReductions, kSignalAfterSourceWait, kLoadWithoutWait}) {
    const absl::Status status = with(how).status;
    check_blames(status, ReportKind::kGlobalRace);
    CHECK_REFUSED(status, "with a TMA reduction");
  }
  CHECK_REFUSED(with(kZeroedWithoutFence).status, "may miss an ordinary store to global memory");
  CHECK_REFUSED(with(kNoSharedFence).status, "may miss an ordinary store to shared memory");
}

TEST_CASE("reductions of many blocks need no order, and a store or a load among them does") {
  on_both_devices<SumOfBlocks>("bulk_kernels.h", "SumOfBlocks",
                               [](const DeviceContext& device, const Kernel& kernel) {
                                 check_sums(device, kernel, false);
                                 check_sums(device, kernel, true);
                               });
}

// A tensor of 8 x 3 x 3 ..., innermost first, in boxes of 4 x 2 x 2 ...
template <int Rank> struct Boxes {
  using Origin = std::array<int, Rank>;
  static constexpr int kSize = Rank == 4 ? 8 * 27 : 8 * 81;

  static TensorMap map_of(const DeviceContext& device, const DeviceTensor& tensor) {
    return must(device.encode({.address = tensor.view().data,
                               .dtype = DType::kI32,
                               .rank = Rank,
                               .dims = {8, 3, 3, 3, 3},
                               .stride_bytes = {32, 96, 288, 864},
                               .box = {4, 2, 2, 2, 2}}));
  }

  // Of an element of the box, if it is inside the tensor.
  static std::optional<int> index_of(const Origin& origin, int element) {
    int index = 0;
    for (int d = Rank - 1; d >= 0; --d) {
      const int at = origin[d] + (d == 0 ? element % 4 : element >> (d + 1) & 1);
      const int extent = d == 0 ? 8 : 3;
      if (at < 0 || at >= extent) return std::nullopt;
      index = index * extent + at;
    }
    return index;
  }

  // Checks the box and the target unless the launch fails.
  static absl::Status move(const DeviceContext& device, const Kernel& kernel, const Origin& from,
                           const Origin& stored_at, const Origin& added_at) {
    using K = MoveBox<Rank>;
    std::vector<double> expected(kSize);
    std::iota(expected.begin(), expected.end(), 1);
    const HostTensor counting = must(HostTensor::of(DType::kI32, {kSize}, expected));
    const DeviceTensor source = must(device.upload(counting));
    const DeviceTensor target = must(device.upload(counting));
    const DeviceTensor box = zeros_on(device, DType::kI32, K::kElements);
    typename K::Params p{
        map_of(device, source), map_of(device, target), start_of<i32>(box), {}, {}, {}};
    std::ranges::copy(from, p.from);
    std::ranges::copy(stored_at, p.stored_at);
    std::ranges::copy(added_at, p.added_at);
    TILEPIPE_RETURN_IF_ERROR(kernel.launch(device.stream(), 1, p));

    std::vector<double> loaded(K::kElements);
    for (int i = 0; i < K::kElements; ++i) {
      loaded[i] = index_of(from, i).value_or(-1) + 1;
      if (const std::optional<int> at = index_of(stored_at, i)) expected[*at] = loaded[i];
    }
    for (int i = 0; i < K::kElements; ++i) {
      if (const std::optional<int> at = index_of(added_at, i)) expected[*at] += loaded[i];
    }
    CHECK(values_of(must(box.download())) == loaded);
    CHECK(values_of(must(target.download())) == expected);
    return absl::OkStatus();
  }

  static void check(const DeviceContext& device, const Kernel& kernel) {
    for (int d = 0; d < Rank; ++d) {
      // Inside the tensor but along `d`.
      const auto at = [&](int step) {
        Origin origin{4, 1, 0, 1};
        origin[d] = d == 0 ? 4 * step : step;
        return origin;
      };
      for (const int step : {-2, -1, 0, 1, 2, 3}) {
        INFO("dimension ", d, ", step ", step);
        REQUIRE_OK(move(device, kernel, at(step), at(2), at(1)));
        REQUIRE_OK(move(device, kernel, at(1), at(std::abs(step)), at(step + 2)));
      }
      check_blames(move(device, kernel, at(0), at(0), at(-1)), ReportKind::kOutOfBounds,
                   "negative-outer-coordinate");
    }
  }
};

TEST_CASE("boxes of rank 4 and 5 hang over each side of their tensor") {
  on_both_devices<MoveBox<4>>("bulk_kernels.h", "MoveBox<4>", Boxes<4>::check);
  on_both_devices<MoveBox<5>>("bulk_kernels.h", "MoveBox<5>", Boxes<5>::check);
}

}  // namespace
}  // namespace tilepipe::mistakes
