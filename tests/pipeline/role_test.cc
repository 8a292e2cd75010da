#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

#include "tests/pipeline/role_kernels.h"
#include "tests/support/integers.h"

namespace tilepipe::testing {
namespace {

TEST_CASE("small roles share a warpgroup, and the blocks to an SM set the registers") {
  using Math = Role<"math", RoleShape{.threads = 256, .registers = 240}>;
  using Rest = Role<"math", RoleShape{.threads = 128}>;
  using Load = Role<"load", RoleShape{.threads = 1, .registers = 24}>;
  using Store = Role<"store", RoleShape{.threads = 1, .registers = 24}>;
  using Three = Roles<Math, Load, Store>;
  CHECK_EQ(Three::kShape.threads, 384);
  CHECK_EQ(Three::first_warp<Store>(), 9);
  CHECK_EQ(Roles<Rest, Load>::registers<Rest>(), 256);
  CHECK_EQ(Roles<BlocksPerSm<2>, Rest, Load>::registers<Rest>(), 232);
  CHECK_EQ(Roles<BlocksPerSm<3>, Rest, Load>::registers<Rest>(), 136);
  CHECK_EQ(Roles<BlocksPerSm<3>, Rest, Load>::kShape.blocks_per_sm, 3);
  CHECK_EQ(SharedRing::Team::registers<SharedRing::Load>(), 64);
}

DEVICE_TEST("one ring feeds two roles, of which one writes to its stage") {
  constexpr int kRows = 400;
  const HostTensor x = integers(DType::kBf16, {kRows, 64}, -50, 50, 1);
  const DeviceTensor input = must(device.upload(x));
  const DeviceTensor doubled = must(device.allocate(DType::kBf16, {kRows, 64}));
  const DeviceTensor sums = must(device.allocate(DType::kF32, {kRows, 1}));
  SharedRing::Params p{};
  REQUIRE_OK(bind(device, "x", input, p.x));
  REQUIRE_OK(bind(device, "doubled", doubled, p.doubled));
  REQUIRE_OK(bind(device, "sums", sums, p.sums));
  REQUIRE_OK(must(load_kernel<SharedRing>(device)).launch(device.stream(), 1, p));

  Numbers expected = values_of(x);
  Numbers expected_sums;
  append_product(expected_sums, expected, Numbers(64, 1), 64);
  for (double& value : expected) value *= 2;
  CHECK_EQ(values_of(must(doubled.download())), expected);
  CHECK_EQ(values_of(must(sums.download())), expected_sums);
}

template <class K> void check_grouped(const DeviceContext& device, DType b_type) {
  constexpr int kK = 6 * 128;
  const HostTensor a = integers(DType::kE4m3, {64, kK}, -2, 2, 1);
  const HostTensor b = integers(b_type, {16, kK}, -2, 2, 2);
  const HostTensor a_scales = integers(DType::kF32, {1, 8}, 1, 9, 3);
  const HostTensor b_scales = integers(DType::kF32, {6, 16}, 1, 9, 4);
  const DeviceTensor inputs[] = {must(device.upload(a)), must(device.upload(b)),
                                 must(device.upload(a_scales)), must(device.upload(b_scales))};
  const DeviceTensor d = must(device.allocate(DType::kF32, {64, 16}));
  Numbers scaled_a = values_of(a);
  Numbers scaled_b = values_of(b);
  for (int i = 0; i < 64 * kK; ++i) scaled_a[i] *= a_scales.get(i % kK / 128);

  typename K::Params p{};
  TensorRef bytes = inputs[0];
  bytes.dtype = decltype(p.in.a)::kAccess.dtype;
  REQUIRE_OK(bind(device, "a", bytes, p.in.a));
  REQUIRE_OK(bind(device, "b", inputs[1], p.in.b));
  REQUIRE_OK(bind(device, "a_scales", inputs[2], p.in.a_scales));
  if constexpr (requires { p.in.b_scales; }) {
    REQUIRE_OK(bind(device, "b_scales", inputs[3], p.in.b_scales));
    for (int i = 0; i < 16 * kK; ++i) scaled_b[i] *= b_scales.get(i % kK / 128 * 16 + i / kK);
  }
  REQUIRE_OK(bind(device, "d", d, p.d));
  REQUIRE_OK(must(load_kernel<K>(device)).launch(device.stream(), 1, p));
  Numbers expected;
  append_product(expected, scaled_a, scaled_b, kK);
  CHECK_EQ(values_of(must(d.download())), expected);
}

HOPPER_TEST("the promoting and the unpacking MMA role take a bare pipeline's groups") {
  check_grouped<GroupedPromoted>(device, DType::kE4m3);
  check_grouped<GroupedUnpacking>(device, DType::kBf16);
}

}  // namespace
}  // namespace tilepipe::testing
