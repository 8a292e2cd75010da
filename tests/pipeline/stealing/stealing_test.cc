// `WorkStealing` over `PersistentTiles`, on both simulators of both Blackwell architectures.
#include "tests/pipeline/sm100/exact_product.h"
#include "tests/pipeline/stealing/stealing_kernel.h"

namespace tilepipe::testing {
namespace {

constexpr Coord kClusterTiles{7, 9};

template <int Blocks> void check_stealing(const DeviceContext& device, int clusters) {
  using K = StolenTiles<Blocks>;
  const Extents tiles{kClusterTiles.row * Blocks, kClusterTiles.col};
  const Extents shape{tiles[0] * K::Tile::kRows, tiles[1] * K::Tile::kCols};
  HostTensor input = filled(DType::kI32, shape, 0);
  for (i64 i = 0; i < input.size(); ++i) input.set(i, static_cast<double>(i + 1));
  const DeviceTensor x = must(device.upload(input));
  const DeviceTensor y = must(device.upload(filled(DType::kI32, shape, 0)));
  const DeviceTensor doers = must(device.allocate(DType::kI32, tiles));
  const DeviceTensor started = must(device.upload(filled(DType::kI32, {clusters * Blocks}, 0)));
  typename K::Params p{};
  REQUIRE_OK(bind(device, "x", x, p.x));
  REQUIRE_OK(bind(device, "y", y, p.y));
  REQUIRE_OK(bind(device, "doers", doers, p.doers));
  REQUIRE_OK(bind(device, "started", started, p.started));
  p.schedule = K::Tiles::over(p.y.rows, p.y.cols);
  const Kernel kernel = kernel_on<K>(device, "tests/pipeline/stealing/stealing_kernel.h",
                                     "StolenTiles<" + std::to_string(Blocks) + ">");
  REQUIRE_OK(kernel.launch(device.stream(), clusters * Blocks, p));

  // A tile that was done twice would be doubled, and one that was left out would be 0.
  REQUIRE(same_bits(must(y.download()), input));
  const std::vector<double> doer_of = values_of(must(doers.download()));
  const std::vector<double> ran = values_of(must(started.download()));
  int stolen = 0;
  for (int index = 0; index < p.schedule.count(); ++index) {
    const Coord place = p.schedule.place(index);
    for (int rank = 0; rank < Blocks; ++rank) {
      const int owner = index % clusters * Blocks + rank;
      const int doer =
          static_cast<int>(doer_of[(place.row * Blocks + rank) * tiles[1] + place.col]);
      // Another block has a tile exactly if its owner never started.
      CHECK_EQ(doer != owner, ran[owner] == 0);
      CHECK_EQ(doer % Blocks, rank);
      stolen += doer != owner ? 1 : 0;
    }
  }
  CHECK_GT(stolen, 0);
}

template <int Blocks> void check_stealing() {
  for (const std::string arch : {"sm100", "sm120"}) {
    for (u64 seed = 0; seed < 4; ++seed) {
      for (const DeviceContext& device : both_simulators(arch, {.sms = 4, .seed = seed})) {
        for (const int clusters : {kClusterTiles.row * kClusterTiles.col, 25}) {
          INFO(device.info().name, " with seed ", seed, " and ", clusters, " clusters");
          check_stealing<Blocks>(device, clusters);
        }
      }
    }
  }
}

TEST_CASE("blocks take over the tiles of those that they cancel") { check_stealing<1>(); }

TEST_CASE("so do clusters") { check_stealing<2>(); }

}  // namespace
}  // namespace tilepipe::testing
