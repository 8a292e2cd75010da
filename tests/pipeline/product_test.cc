// The MMA roles and operands. Inputs are small integers, so every product is exact.
#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

#include "tests/pipeline/product_kernels.h"
#include "tests/support/integers.h"

namespace tilepipe::testing {
namespace {

Numbers values_in(const TensorRef& view) { return values_of(must(HostTensor::copy_of(view))); }

DEVICE_TEST("groups of two, with two Bs and multicast both ways, drop no tail") {
  constexpr int kM = 150;
  constexpr int kN = 72;
  const Kernel kernel = must(load_kernel<TwinProducts>(device));
  for (const int k : {40, 128, 296}) {
    CAPTURE(k);
    const HostTensor a = integers(DType::kBf16, {kM, k}, -4, 4, 1);
    const HostTensor b = integers(DType::kBf16, {2, kN, k}, -4, 4, 2);
    const DeviceTensor device_a = must(device.upload(a));
    const DeviceTensor device_b = must(device.upload(b));
    const DeviceTensor d = must(device.allocate(DType::kF32, {2, kM, kN}));
    TwinProducts::Params params{};
    params.schedule = TwinProducts::Tiles::over(kM, kN);
    params.k_tiles = ceil_div(k, 64);
    REQUIRE_OK(bind(device, "a", device_a, params.a));
    REQUIRE_OK(bind(device, "b", device_b, params.b));
    REQUIRE_OK(bind(device, "d", d, params.d));
    // One cluster, so that the ring carries on from one tile to the next.
    REQUIRE_OK(kernel.launch(device.stream(), kernel.persistent_blocks(1), params));

    Numbers expected;
    for (int i = 0; i < 2; ++i) {
      append_product(expected, values_of(a), values_in(b.view().slice(0, i, i + 1)), k);
    }
    CHECK_EQ(values_of(must(d.download())), expected);
  }
}

DEVICE_TEST("each member of a block-scaled group takes its own scales") {
  constexpr int kM = 72;
  constexpr int kN = 270;
  constexpr int kMostKTiles = 8;
  const Kernel kernel = must(load_kernel<GroupedScaledProduct>(device));
  for (const int k_tiles : {1, 2, 5}) {
    CAPTURE(k_tiles);
    const int k = k_tiles * kScaleBlock - 16;
    const HostTensor a = integers(DType::kE4m3, {kM, k}, -2, 2, 1);
    const HostTensor b = integers(DType::kE4m3, {kN, k}, -2, 2, 2);
    const HostTensor sfa = integers(DType::kF32, {k_tiles, kM}, 1, 9, 3);
    const HostTensor sfb = integers(DType::kF32, {ceil_div(kN, kScaleBlock), kMostKTiles}, 1, 9, 4);
    const DeviceTensor inputs[] = {must(device.upload(a)), must(device.upload(b)),
                                   must(device.upload(sfa)), must(device.upload(sfb))};
    const DeviceTensor d = must(device.allocate(DType::kF32, {kM, kN}));
    GroupedScaledProduct::Params params{};
    params.schedule = GroupedScaledProduct::Tiles::over(kM, kN);
    params.k_tiles = k_tiles;
    REQUIRE_OK(bind(device, "a", inputs[0], params.a));
    REQUIRE_OK(bind(device, "b", inputs[1], params.b));
    REQUIRE_OK(bind(device, "sfa", inputs[2], params.sfa));
    REQUIRE_OK(bind(device, "sfb", inputs[3], params.sfb));
    REQUIRE_OK(bind(device, "d", d, params.d));
    REQUIRE_OK(kernel.launch(device.stream(), 2, params));

    Numbers scaled_a = values_of(a);
    Numbers scaled_b = values_of(b);
    for (int i = 0; i < kM * k; ++i) scaled_a[i] *= sfa.get(i % k / kScaleBlock * kM + i / k);
    for (int i = 0; i < kN * k; ++i) {
      scaled_b[i] *= sfb.get(i / k / kScaleBlock * kMostKTiles + i % k / kScaleBlock);
    }
    Numbers expected;
    append_product(expected, scaled_a, scaled_b, k);
    CHECK_EQ(values_of(must(d.download())), expected);
  }
}

DEVICE_TEST("an MMA reads plain, transposed and register operands under each swizzle") {
  constexpr int kSize = OperandForms::kSize;
  constexpr int kForms = OperandForms::kForms;
  constexpr int kBlocks = OperandForms::kSwizzles * kForms;
  const HostTensor x = integers(DType::kBf16, {kSize, kSize}, -4, 4, 1);
  const DeviceTensor device_x = must(device.upload(x));
  const DeviceTensor d = must(device.allocate(DType::kF32, {kBlocks, kSize, kSize}));
  OperandForms::Params params{};
  REQUIRE_OK(bind(device, "x", device_x, params.x16));
  REQUIRE_OK(bind(device, "x", device_x, params.x32));
  REQUIRE_OK(bind(device, "x", device_x, params.x64));
  REQUIRE_OK(bind(device, "x", device_x, params.x128));
  REQUIRE_OK(bind(device, "d", d, params.d));
  REQUIRE_OK(must(load_kernel<OperandForms>(device)).launch(device.stream(), kBlocks, params));

  const HostTensor results = must(d.download());
  const Numbers plain = values_of(x);
  const Numbers transposed = values_in(x.view().transposed());
  for (int form = 0; form < kForms; ++form) {
    Numbers expected;
    append_product(expected, form / 2 == 1 ? transposed : plain, form % 2 == 1 ? transposed : plain,
                   kSize);
    for (int block = form; block < kBlocks; block += kForms) {
      INFO("form ", form, " with a swizzle of ", 16 << block / kForms, " bytes");
      CHECK_EQ(values_in(results.view().slice(0, block, block + 1)), expected);
    }
  }
}

}  // namespace
}  // namespace tilepipe::testing
