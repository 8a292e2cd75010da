// Atomics in shared memory, and non-coherent loads.
#include "tests/runtime/sim/mistakes/harness.h"
#include "tests/runtime/sim/mistakes/memory_kernels.h"

namespace tilepipe::mistakes {
namespace {

using namespace testing;

TEST_CASE("shared atomics race with nothing but other accesses") {
  using enum Counting;
  on_both_devices<Histogram>(
      "memory_kernels.h", "Histogram", [](const DeviceContext& device, const Kernel& kernel) {
        const DeviceTensor words = zeros_on(device, DType::kU32, Histogram::kWords);
        const auto with = [&](Counting how) {
          return kernel.launch(device.stream(), 1, Histogram::Params{start_of<u32>(words), how});
        };
        REQUIRE_OK(with(kRight));
        CHECK(values_of(must(words.download())) ==
              std::vector<double>{32, 32, 32, 32, 125, 126, 127, 128, 7, 1, 3, 3 * 127});
        check_blames(with(kNeverZeroed), ReportKind::kUninitialized, "bad-shared-atomic");
        check_blames(with(kMisaligned), ReportKind::kMisaligned, "bad-shared-atomic");
        check_blames(with(kNoSyncBefore), ReportKind::kSharedRace);
        check_blames(with(kNoFence), ReportKind::kMissingProxyFence);
        CHECK_REFUSED(with(kNoSyncAfter), "writes shared memory with an atomic");
      });
}

TEST_CASE("an f32 addition keeps subnormals only in shared memory") {
  on_both_devices<SubnormalSums>(
      "memory_kernels.h", "SubnormalSums", [](const DeviceContext& device, const Kernel& kernel) {
        const DeviceTensor bits = zeros_on(device, DType::kU32, 8);
        REQUIRE_OK(kernel.launch(device.stream(), 1, start_of<float>(bits)));
        CHECK(values_of(must(bits.download())) == std::vector<double>{1, 0, 0, 0, 0, 0, 0, 0});
      });
}

TEST_CASE("no order lets a launch write what it reads with a non-coherent load") {
  using enum Writing;
  const HostTensor given =
      must(HostTensor::of(DType::kU32, {6}, std::vector<double>{1, 2, 3, 4, 5, 0}));
  on_both_devices<ReadOnlyWords>(
      "memory_kernels.h", "ReadOnlyWords", [&](const DeviceContext& device, const Kernel& kernel) {
        const DeviceTensor words = must(device.upload(given));
        const auto with = [&](Writing when) {
          return kernel.launch(device.stream(), 1,
                               ReadOnlyWords::Params{start_of<u32>(words), when});
        };
        REQUIRE_OK(with(kBeside));
        CHECK_EQ(must(words.download()).get(5), 20);
        check_blames(with(kBefore), ReportKind::kGlobalRace, "written-before-nc");
        check_blames(with(kAfter), ReportKind::kGlobalRace, "written-after-nc");
        CHECK_REFUSED(with(kAtomicAfter), "a non-coherent load reads global memory that the same");
        // What an earlier launch wrote is fine.
        REQUIRE_OK(with(kBeside));
      });
}

}  // namespace
}  // namespace tilepipe::mistakes
