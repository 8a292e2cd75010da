// `WarpMma` in the ways that the built-in kernel does not use it, on both simulators.
#include "tests/pipeline/sm100/exact_product.h"
#include "tests/pipeline/sm120/resumed_kernel.h"

namespace tilepipe::testing {
namespace {

// Each 16 values are 8 bytes, and the gap after them holds rubbish.
HostTensor spread(const HostTensor& fp4) {
  HostTensor bytes = filled(DType::kU8, fp4.shape(), 0x77);
  for (i64 i = 0; i < fp4.size(); i += 2)
    bytes.bytes()[i - i % 16 / 2] = e2m1x2::pack({fp4.bytes()[i]}, {fp4.bytes()[i + 1]}).bits;
  return bytes;
}

template <class K> void check_running_sums(const std::string& name) {
  constexpr EmitterConfig kC = K::kConfig;
  constexpr int kStages = 5;
  constexpr u32 kShown = 0b10011;  // So that a `finish` is followed by one `add`, and by several.
  const ExactOperand a(kC.a_dtype, kC.tile_m(), kStages * kC.chunk, kC.is_blockscaled, 1);
  const ExactOperand b(kC.b_dtype, kC.tile_n(), kStages * kC.chunk, kC.is_blockscaled, 2);
  std::vector<double> expected;
  for (int k = 0; k < kStages; ++k) {
    const int depth = (kShown >> k & 1) != 0 ? (k + 1) * kC.chunk : 0;
    std::ranges::copy(exact_product(a, b, depth), std::back_inserter(expected));
  }
  for (const DeviceContext& device : both_simulators("sm120")) {
    INFO(device.info().name);
    const DeviceTensor inputs[] = {
        must(device.upload(a.values)),
        must(kC.spread_fp4 ? device.upload(spread(b.values)) : device.upload(b.values)),
        must(device.upload(a.scales)), must(device.upload(b.scales))};
    const DeviceTensor d =
        must(device.upload(filled(DType::kF32, {kStages, kC.tile_m(), kC.tile_n()}, 0)));
    typename K::Params p{};
    p.shown = kShown;
    REQUIRE_OK(bind(device, "a", inputs[0], p.a));
    REQUIRE_OK(bind(device, "b", inputs[1], p.b));
    REQUIRE_OK(bind(device, "sfa", inputs[2], p.sfa));
    REQUIRE_OK(bind(device, "sfb", inputs[3], p.sfb));
    REQUIRE_OK(bind(device, "d", d, p.d));
    const Kernel kernel = kernel_on<K>(device, "tests/pipeline/sm120/resumed_kernel.h", name);
    REQUIRE_OK(kernel.launch(device.stream(), 1, p));
    CHECK((values_of(must(d.download())) == expected));
  }
}

TEST_CASE("warps of 48 x 24 go on adding after a finish") {
  SUBCASE("bf16") { check_running_sums<OddWarps>("OddWarps"); }
  SUBCASE("MXFP8 by spread fp4") { check_running_sums<SpreadFp4>("SpreadFp4"); }
}

}  // namespace
}  // namespace tilepipe::testing
