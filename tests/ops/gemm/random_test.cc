// Seeded random products of every format, on every architecture, against float64.
#include "tests/ops/gemm/random_product.h"

namespace tilepipe::testing {
namespace {

constexpr u64 kFormatCount = std::size(kRandomFormats);

// The seed also picks the formats.
void check_seed(const DeviceContext& device, u64 seed) {
  const RandomFormats& formats = kRandomFormats[seed % kFormatCount];
  if (!can_multiply(formats.a, formats.b, device.info().arch)) return;
  INFO("seed ", seed);
  RandomProduct product(device, formats, seed);
  REQUIRE(product.choose_kernel());
  product.check();
}

DEVICE_TEST("random products are exact") {
  for (const u64 seed : {0, 1, 2, 6, 9, 22, 23, 26}) check_seed(device, seed);
}

TEST_CASE("so are those of each kind of operand on Blackwell") {
  for (const char* arch : {"sm100", "sm120"}) {
    for (const DeviceContext& device : both_simulators(arch)) {
      for (u64 seed = 0; seed < kKindsOfOperand; ++seed) check_seed(device, seed);
    }
  }
}

// This seed gates microscaled operands into FP8, on a tile of 256 columns.
TEST_CASE("so is one whose SM120 tile has two atoms of B's scales") {
  constexpr u64 kSeed = 83;
  for (const DeviceContext& device : both_simulators("sm120", {.sms = 8, .seed = kSeed}))
    check_seed(device, kSeed);
}

// One seed runs alone with --subcase="seed 84".
TEST_CASE("many more random products are exact" * doctest::test_suite("exhaustive")) {
  for (u64 seed = kKindsOfOperand; seed < 5 * kFormatCount; ++seed) {
    SUBCASE(absl::StrCat("seed ", seed).c_str()) {
      for (const char* arch : {"sm90", "sm100", "sm120"}) {
        const std::vector<DeviceContext> devices =
            both_simulators(arch, {.sms = 2 + static_cast<int>(seed % 7), .seed = seed});
        // Each format takes the two simulators in turn.
        check_seed(devices[seed / kFormatCount % devices.size()], seed);
      }
    }
  }
}

}  // namespace
}  // namespace tilepipe::testing
