#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <span>

#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

#include "register_math_kernel.h"
#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

DEVICE_TEST("row reductions and maps are exact, and approximate functions keep their bounds") {
  std::mt19937_64 random(1);
  std::vector<double> x(64 * 32);
  // Odd sixteenths: never 0, and every sum and product is exact.
  for (double& value : x) value = (2 * static_cast<double>(random() % 128) - 127) / 16;
  const DeviceTensor input = must(device.upload(must(HostTensor::of(DType::kF32, {64, 32}, x))));
  const DeviceTensor output = must(device.allocate(DType::kF32, {RegisterMath::kPlanes, 64, 32}));
  RegisterMath::Params p{};
  REQUIRE_OK(bind(device, "x", input, p.x));
  REQUIRE_OK(bind(device, "out", output, p.out));
  REQUIRE_OK(must(load_kernel<RegisterMath>(device)).launch(device.stream(), 1, p));

  const std::vector<double> out = values_of(must(output.download()));
  for (size_t i = 0; i < x.size(); ++i) {
    const auto error = [&](RegisterMath::Plane plane, double exact) {
      return std::abs(out[plane * x.size() + i] / exact - 1);
    };
    const std::span<const double> row = std::span(x).subspan(i / 32 * 32, 32);
    CHECK_EQ(out[RegisterMath::kLargest * x.size() + i], std::ranges::max(row));
    CHECK_EQ(out[RegisterMath::kSum * x.size() + i], std::accumulate(row.begin(), row.end(), 0.0));
    CHECK_EQ(out[RegisterMath::kProduct * x.size() + i], x[i] * x[i]);
    // PTX counts units in the last place from the rounded value, which is half of one more.
    CHECK_LE(error(RegisterMath::kEx2, std::exp2(x[i])), 2.5 * 0x1p-23);
    CHECK_LE(error(RegisterMath::kRcp, 1 / x[i]), 1.5 * 0x1p-23);
    CHECK_LE(error(RegisterMath::kRsqrt, 1 / std::sqrt(std::abs(x[i]))), std::exp2(-22.9));
    CHECK_LE(error(RegisterMath::kTanh, std::tanh(x[i])), 0x1p-11);
  }
}

}  // namespace
}  // namespace tilepipe::testing
