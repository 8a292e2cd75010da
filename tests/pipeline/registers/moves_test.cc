#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

#include "moves_kernels.h"
#include "tests/support/integers.h"

namespace tilepipe::testing {
namespace {

template <class T> void check_moves(const DeviceContext& device, int cols, Coord origin) {
  constexpr int kRows = 60;
  const HostTensor x = integers(kDTypeOf<T>, {kRows, cols}, -15, 15, 1);
  const DeviceTensor input = must(device.upload(x));
  const DeviceTensor output =
      must(device.upload(filled(kDTypeOf<T>, {Moves<T>::kBatches, 64, 128}, 32)));
  typename Moves<T>::Params p{};
  p.origin = origin;
  REQUIRE_OK(bind(device, "x", input, p.x));
  REQUIRE_OK(bind(device, "out", output, p.out));
  REQUIRE_OK(must(load_kernel<Moves<T>>(device)).launch(device.stream(), 1, p));

  const auto at = [&](Coord place) {
    const auto [row, col] = place;
    return row >= 0 && row < kRows && col >= 0 && col < cols ? x.get(row * cols + col) : 0;
  };
  const auto expected = [&](int batch, Coord to) {
    if (batch < 6) return at(batch % 2 == 0 ? to + origin : to);
    if (to.row < 32 && to.col < 15) return at(to + Coord{1, 2});
    if (to.row < 16 && to.col == 20) return at({5 + to.row, 3});
    return to.row < 16 && to.col == 21 ? at({7, 10 + to.row}) : 32;
  };
  const HostTensor out = must(output.download());
  for (int i = 0; i < out.size(); ++i) {
    if (out.get(i) != expected(i / 128 / 64, {i / 128 % 64, i % 128}))
      FAIL(name_of(x.dtype()), ": batch ", i / 128 / 64, " is wrong at element ", i % (64 * 128));
  }
}

DEVICE_TEST(
    "tiles and vectors move between registers and memory in any layout, and over any edge") {
  for (const auto& [cols, origin] : {std::pair{120, Coord{-3, -4}}, {125, Coord{2, 1}}}) {
    check_moves<float>(device, cols, origin);
    check_moves<bf16>(device, cols, origin);
    check_moves<e4m3>(device, cols, origin);
  }
}

TEST_CASE("swizzled tiles move with no bank conflict") {
  const DeviceContext device = simulator({.trace = true, .sms = 4});
  check_moves<float>(device, 128, {});
  check_moves<bf16>(device, 128, {});
  check_moves<e4m3>(device, 128, {});
  int fast = 0;
  u64 other_conflicts = 0;
  for (const Timeline& launch : device.take_timelines()) {
    for (const Timeline::BankUse& use : launch.bank_use) {
      if (use.file == "fast") CHECK_EQ(use.conflicts, 0);
      fast += use.file == "fast";
      other_conflicts += use.conflicts;
    }
  }
  CHECK_EQ(fast, 5);
  CHECK_GT(other_conflicts, 0);
}

template <class T> void check_products(const DeviceContext& device) {
  const HostTensor a = integers(DType::kF32, {64, 64}, -4, 4, 1);
  const HostTensor b = integers(kDTypeOf<T>, {32, 64}, -4, 4, 2);
  const DeviceTensor inputs[] = {must(device.upload(a)), must(device.upload(b))};
  const DeviceTensor output = must(device.allocate(DType::kF32, {3, 64, 32}));
  typename Products<T>::Params p{};
  REQUIRE_OK(bind(device, "a", inputs[0], p.a));
  REQUIRE_OK(bind(device, "b", inputs[1], p.b));
  REQUIRE_OK(bind(device, "out", output, p.out));
  REQUIRE_OK(must(load_kernel<Products<T>>(device)).launch(device.stream(), 1, p));
  Numbers expected;
  for (int form = 0; form < 3; ++form) append_product(expected, values_of(a), values_of(b), 64);
  CHECK_EQ(values_of(must(output.download())), expected);
}

HOPPER_TEST("tiles of f16, FP8 and integers are operands of a warp's MMA and a warpgroup's") {
  check_products<f16>(device);
  check_products<e4m3>(device);
  check_products<i8>(device);
}

}  // namespace
}  // namespace tilepipe::testing
