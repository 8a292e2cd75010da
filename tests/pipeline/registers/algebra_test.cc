#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>
#include <tilepipe/runtime/diagnostics/report.h>

#include "algebra_kernel.h"
#include "tests/support/integers.h"

namespace tilepipe::testing {
namespace {

// Element (r, c) of each of the kernel's expressions, in its order.
struct Expected {
  Numbers exact;
  Numbers approximate;
};

Expected expected_at(const Numbers& values, int r, int c) {
  constexpr double kNearOne = TileAlgebra::kNearOne;
  const auto x = [&](int i, int j) { return values[i * 32 + j]; };
  const auto row_of = [&](int i) { return Numbers(&values[i * 32], &values[i * 32] + 32); };
  const auto col_of = [&](int j) {
    Numbers col(16);
    for (int i = 0; i < 16; ++i) col[i] = x(i, j);
    return col;
  };
  const auto sum = [](const Numbers& of, int count) {
    return std::accumulate(of.begin(), of.begin() + count, 0.0);
  };
  const Numbers row = row_of(r);
  const Numbers col = col_of(c);
  const double positive = std::abs(x(r, c)) + 2;
  return {{
              x(r, c) + x(r, 0) - x(0, c) * 2,
              x(r, 0) * x(0, c),
              3 - x(r, c) * x(r, 0),
              -x(r, c) * x(r, c) / 4 + x(r, c) * x(0, c),
              ((x(r, c) + x(r, 0)) * 2 - x(r, c) * x(0, c)) / 8,
              std::max(x(r, c), x(r, 0)) + std::min(x(0, c), 1.0) + std::abs(x(r, c)),
              x(r, c) < 0 ? x(r, 0) : x(0, c),
              r * 100.0 + c,
              (c <= r + 3 ? x(r, c) : 99) + (c >= r - 2 ? x(r, c) : 0),
              r >= 11   ? 60
              : c >= 21 ? 50
                        : x(r, c),
              std::ranges::min(row) + 16 * std::ranges::max(row) +
                  256 * std::inner_product(row.begin(), row.end(), row.begin(), 0.0),
              std::ranges::min(col) + 16 * std::ranges::max(col) + 256 * sum(col, 16),
              sum(row, c + 1) + 512 * sum(row_of(0), c + 1),
              sum(col, r + 1) + 512 * sum(col_of(0), r + 1),
              c < 16 ? x(c, 16 + r) : x(c - 16, r) / 3,
              x(0, 16 + r) + 16 * x(0, 21) + 256 * x(13, 0),
              x(r, 27) + 16 * x(10, c),
              x(c % 16, 0),
              std::clamp(x(r, c) * 30, -128.0, 127.0) + 256 * std::clamp(x(r, c) * 60, 0.0, 255.0),
              x(r, c) + std::nearbyint(x(r, c) / 2),
              x(r, c) * 3 + x(r, 0) * 3,
              static_cast<float>(x(r, c) * kNearOne) - x(r, c),
              x(r, c) * 0x1p-23,
          },
          {std::exp2(x(r, c)), std::exp(x(r, c)), std::log2(positive), std::log(positive),
           std::sqrt(positive), 1 / std::sqrt(positive), 1 / positive}};
}

DEVICE_TEST("tile arithmetic, masks, reductions, scans and transposes are those of a matrix") {
  const HostTensor x = integers(DType::kF32, {16, 32}, -7, 7, 1);
  const Numbers values = values_of(x);
  const Expected first = expected_at(values, 0, 0);
  const i64 planes = std::ssize(first.exact) + std::ssize(first.approximate) + 1;
  const DeviceTensor input = must(device.upload(x));
  const DeviceTensor output = must(device.allocate(DType::kF32, {planes, 16, 32}));
  TileAlgebra::Params p{};
  p.one = 1;
  REQUIRE_OK(bind(device, "x", input, p.x));
  REQUIRE_OK(bind(device, "out", output, p.out));
  REQUIRE_OK(must(load_kernel<TileAlgebra>(device)).launch(device.stream(), 1, p));

  const Numbers out = values_of(must(output.download()));
  for (int i = 0; i < 16 * 32; ++i) {
    const Expected expected = expected_at(values, i / 32, i % 32);
    int plane = 0;
    INFO("element ", i, " of the expression before number ", plane);
    const auto next = [&] { return out[plane++ * 16 * 32 + i]; };
    for (const double exact : expected.exact) REQUIRE_EQ(next(), static_cast<float>(exact));
    // The greatest is that of exp, whose argument is rounded before ex2 takes it.
    for (const double exact : expected.approximate)
      REQUIRE_LE(std::abs(next() / exact - 1), 0x1p-20);
    REQUIRE_LE(std::abs(next() - std::tanh(values[i])), 0x1p-11);
  }
}

// Uses a whole tile while an MMA owns it, in way `Params`. Each way is on its own line.
struct TouchesInFlight {
  using Params = int;
  struct Smem {
    SMemTileArray<bf16, k_major<bf16>(64, 64), 1>::Storage operand;
  };
  static constexpr BlockShape kShape{};
  static constexpr int kMmaLine = __LINE__ + 10;

  static void run(const Params& way, Smem& smem) {
    WarpgroupTile<float, 64, 64> all;
    WarpgroupTile<float, 64, 64> others;
    auto& sums = all.chunks[0];
    auto& other = others.chunks[0] = 0;
    store_tile(warp_rows(smem.operand.view()[0], isa::warp_index()), other);
    isa::fence_proxy_async();
    isa::sync_block();
    mma_start(sums, smem.operand.view()[0], smem.operand.view()[0], false);
    if (way == 1) sums = other;
    if (way == 2) other = sums;
    if (way == 3) sums = 0;
    if (way == 4) sums = {};
    if (way == 5) sums = other * 2;
    if (way == 6) other = 1 - sums;
    if (way == 7) other = sums + other;
    if (way == 8) sums *= 2;
    if (way == 9) other = exp2(sums);
    if (way == 10) all = others;
    if (way == 11) others = all;
    mma_wait<0>(sums);
  }
};

TEST_CASE("a whole tile that is used during its MMA is reported with both lines") {
  const auto launch = [](int way) {
    const DeviceContext device = simulator();
    return must(load_kernel<TouchesInFlight>(device)).launch(device.stream(), 1, way);
  };
  REQUIRE_OK(launch(0));
  for (int way = 1; way <= 11; ++way) {
    const absl::Status status = launch(way);
    for (const int line : {TouchesInFlight::kMmaLine, TouchesInFlight::kMmaLine + way})
      CHECK_REFUSED(status, "algebra_test.cc:" + std::to_string(line));
  }
}

}  // namespace
}  // namespace tilepipe::testing
