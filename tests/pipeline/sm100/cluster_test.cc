// Pairs of blocks that share an MMA, and blocks that multicast, on both simulators.
#include "tests/pipeline/sm100/cluster_kernel.h"
#include "tests/pipeline/sm100/exact_product.h"

namespace tilepipe::testing {
namespace {

// One cluster takes all the tiles, so the rings of operands and of accumulators both wrap.
template <class K> void check_product(const std::string& name, int m, int n) {
  constexpr int kCols = 5 * K::kDepth;  // Two whole groups and a short one.
  constexpr bool kScaled = K::Pipe::PayloadType::kHasScales;
  const ExactOperand a(kDTypeOf<typename K::Element>, m, kCols, kScaled, 1);
  const ExactOperand b(kDTypeOf<typename K::Element>, n, kCols, kScaled, 2);
  const std::vector<double> expected = exact_product(a, b, kCols);
  for (const u64 seed : {0, 1}) {
    for (const DeviceContext& device : both_simulators("sm100", {.sms = 4, .seed = seed})) {
      INFO(device.info().name, " with seed ", seed);
      const DeviceTensor inputs[] = {must(device.upload(a.values)), must(device.upload(b.values)),
                                     must(device.upload(a.scales)), must(device.upload(b.scales))};
      const DeviceTensor d = must(device.allocate(DType::kF32, {m, n}));
      typename K::Params p{};
      REQUIRE_OK(bind(device, "a", inputs[0], p.a));
      REQUIRE_OK(bind(device, "b", inputs[1], p.b));
      REQUIRE_OK(bind(device, "sfa", inputs[2], p.sfa));
      REQUIRE_OK(bind(device, "sfb", inputs[3], p.sfb));
      REQUIRE_OK(bind(device, "d", d, p.d));
      p.schedule = K::Tiles::over(m, n);
      const Kernel kernel = kernel_on<K>(device, "tests/pipeline/sm100/cluster_kernel.h", name);
      REQUIRE_OK(kernel.launch(device.stream(), K::kShape.cluster, p));
      CHECK((values_of(must(d.download())) == expected));
    }
  }
}

TEST_CASE("a pair sums 256 x 256 over groups of tiles, the last one short") {
  SUBCASE("dense") { check_product<DensePair>("DensePair", 256, 264); }
  SUBCASE("block-scaled") { check_product<ScaledPair>("ScaledPair", 256, 264); }
}

TEST_CASE("two pairs multicast A") { check_product<TwoPairs>("TwoPairs", 256, 160); }

TEST_CASE("blocks that are no pairs multicast A and B") {
  check_product<FourUnpaired>("FourUnpaired", 256, 160);
}

}  // namespace
}  // namespace tilepipe::testing
