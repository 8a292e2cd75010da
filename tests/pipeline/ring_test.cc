// Shared-memory arrays, barriers, rings, roles, the scheduler and `bind`.
#include <array>
#include <random>
#include <set>
#include <type_traits>

#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

#include "tests/pipeline/ring_kernels.h"
#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

using Numbers = std::vector<double>;

constexpr Layout kOperand = k_major<e4m3>(128, 128);
constexpr Layout kScales = scale_factor_layout(128, 4);
using Scaled = BlockScaledTilePipeline<e4m3, e5m2, ue8m0, ue4m3, kOperand, kOperand, kScales,
                                       kScales, 6, 3, 2>;
using Plain = TilePipeline<e4m3, e5m2, kOperand, kOperand, 4, 4, 1>;

template <class T>
constexpr bool kTrivial =
    std::is_trivially_copy_constructible_v<T> && std::is_trivially_move_constructible_v<T> &&
    std::is_trivially_destructible_v<T>;
template <class T>
constexpr bool kMoveOnly = std::is_move_constructible_v<T> && !std::is_copy_constructible_v<T>;

static_assert(sizeof(SharedMemBarrier) == 8 && alignof(SharedMemBarrier) == 8);
static_assert(ProducerConsumerPipeline<3>::smem_bytes() == 48);
static_assert(std::is_same_v<SMemArrayType<float, 3>, SMemArray<float, 3>>);
static_assert(
    std::is_same_v<SMemTileArrayType<e4m3, kOperand, 3, 128>, SMemTileArray<e4m3, kOperand, 3>>);

static_assert(std::is_same_v<Scaled::Pipeline, ProducerConsumerPipeline<3>>);
static_assert(std::is_same_v<Scaled::BarrierArray, SMemArray<SharedMemBarrier, 6>>);
static_assert(std::is_same_v<Scaled::ATileArray, SMemTileArray<e4m3, kOperand, 6, 128>>);
static_assert(std::is_same_v<Scaled::BTileArray, SMemTileArray<e5m2, kOperand, 6, 128>>);
static_assert(std::is_same_v<Scaled::SFATileArray, SMemTileArray<ue8m0, kScales, 6, 128>>);
static_assert(std::is_same_v<Scaled::SFBTileArray, SMemTileArray<ue4m3, kScales, 6, 128>>);
static_assert(std::is_same_v<Scaled::ATile, Scaled::ATileArray::Tile>);
static_assert(std::is_same_v<Scaled::BTile, Scaled::BTileArray::Tile>);
static_assert(std::is_same_v<Scaled::SFATile, Scaled::SFATileArray::Tile>);
static_assert(std::is_same_v<Scaled::SFBTile, Scaled::SFBTileArray::Tile>);
static_assert(std::is_same_v<Plain::BTileArray, SMemTileArray<e5m2, kOperand, 4, 128>>);
static_assert(Scaled::num_pipeline_stages == 6 && Scaled::num_group_stages == 3 &&
              Scaled::k_group_size == 2);

static_assert(kTrivial<Scaled> && kTrivial<Plain> && kTrivial<Scaled::ATileArray> &&
              kTrivial<Scaled::BarrierArray>);
static_assert(kMoveOnly<Scaled::Producer::Stage> && kMoveOnly<Scaled::Consumer::Stage> &&
              kMoveOnly<Scaled::Pipeline::ConsumerStage>);

TEST_CASE("arrays space their elements by size, and their tiles by cosize and alignment") {
  const SMemArray<double, 5> array{{1024}};
  CHECK_EQ(array[3].address, 1024 + 24);
  CHECK_EQ(array.storage_size, 40);

  const SMemTileArray<i32, kBytes64, 3, 128> small{{0}};
  for (int i = 0; i < 3; ++i) CHECK_EQ(small[i].ptr.address, 128 * i);
  CHECK_EQ(small.storage_size, 384);

  constexpr Layout kPadded = Layout::tuple(Layout::leaf(4, 33), Layout::leaf(32, 1));
  CHECK_EQ(SMemTileArray<float, kPadded, 2, 16>{{0}}[1].ptr.address, round_up(131 * 4, 16));

  constexpr Layout kNarrow = k_major<bf16>(8, 32, 64);
  CHECK_EQ(alignof(SMemTileArray<bf16, kNarrow, 2>::Storage), 512);
  CHECK_EQ(alignof(Scaled::ATileArray::Storage), 1024);
  CHECK_EQ(alignof(Scaled::SFATileArray::Storage), 128);
  // Three groups of MXFP8 tiles, and then the barriers.
  CHECK_EQ(sizeof(Scaled::Storage), round_up(3 * 67584 + 48, 1024));
}

TEST_CASE("a pipeline is built without touching memory, and a copy has its own cursors") {
  const Scaled::BarrierArray barriers{{8}};
  Scaled pipe(barriers, Scaled::ATileArray{{1024}}, Scaled::BTileArray{{2048}},
              Scaled::SFATileArray{{3072}}, Scaled::SFBTileArray{{4096}});
  CHECK_EQ(pipe.a_tiles.ptr.address, 1024);
  CHECK_EQ(pipe.b_tiles.ptr.address, 2048);
  CHECK_EQ(pipe.sfa_tiles.ptr.address, 3072);
  CHECK_EQ(pipe.sfb_tiles.ptr.address, 4096);
  CHECK_EQ(pipe.pipeline.producer_mbar(2).address, barriers[2].address);
  CHECK_EQ(pipe.pipeline.consumer_mbar(2).address, barriers[5].address);

  pipe.pipeline.producer_step();
  Scaled copy = pipe;
  copy.pipeline.producer_step();
  copy.pipeline.consumer_step();
  CHECK_EQ(pipe.producer_stage(), 1);
  CHECK_EQ(pipe.consumer_stage(), 0);
  CHECK_EQ(copy.producer_stage(), 2);
  CHECK_EQ(copy.consumer_stage(), 1);

  const Plain plain(Plain::BarrierArray{{8}}, Plain::ATileArray{{1024}}, Plain::BTileArray{{2048}});
  CHECK_EQ(plain.b_tiles[1].ptr.address, 2048 + 128 * 128);
}

// 0, 1, 2 and so on.
DeviceTensor counting(const DeviceContext& device, const Extents& shape) {
  HostTensor tensor = filled(DType::kI32, shape, 0);
  for (i64 i = 0; i < tensor.size(); ++i) tensor.set(i, static_cast<double>(i));
  return must(device.upload(tensor));
}

// Runs a kernel that keeps a log of two rows, and gives what it wrote in each.
template <class K>
std::array<Numbers, 2> run_logged(const DeviceContext& device, const typename K::Params& given) {
  typename K::Params params = given;
  constexpr int kLength = 64;
  constexpr double kUnwritten = -1;
  const DeviceTensor log = must(device.upload(filled(DType::kI32, {2, kLength}, kUnwritten)));
  REQUIRE_OK(bind(device, "log", log, params.log));
  REQUIRE_OK(must(load_kernel<K>(device)).launch(device.stream(), K::kShape.cluster, params));
  const Numbers all = values_of(must(log.download()));
  std::array rows{Numbers(all.begin(), all.begin() + kLength),
                  Numbers(all.begin() + kLength, all.end())};
  for (Numbers& row : rows) std::erase(row, kUnwritten);
  return rows;
}

Numbers joined(std::initializer_list<Numbers> parts) {
  Numbers all;
  for (const Numbers& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

DEVICE_TEST("a barrier's phase ends when its arrivals and its bytes are all in") {
  const DeviceTensor data = counting(device, {24});
  BarrierCalls::Params params{};
  REQUIRE_OK(bind(device, "first", data, params.first));
  REQUIRE_OK(bind(device, "second", data, params.second));
  const auto logs = run_logged<BarrierCalls>(device, params);
  for (int rank = 0; rank < 2; ++rank) {
    CHECK_EQ(logs[rank], joined({{1, 0},              // Fresh: only a wait on 1 passes.
                                 {0},                 // 64 of 96 bytes.
                                 {1, 0, 15, 23},      // All of them, and the data.
                                 {0},                 // 32 of 35 arrivals.
                                 {0, 8.0 * rank}}));  // The other block announced 32 bytes.
  }
}

DEVICE_TEST("a ring's cursors step and flip as its calls and scopes say") {
  const auto [producer, consumer] = run_logged<RingWalk>(device, {});
  // Stage and phase. After the first pair: an empty stage is ready, and a full one is not. The last
  // pair is this copy's other cursor.
  CHECK_EQ(producer, joined({{0, 1}, {1, 0}, {1, 1}, {0, 0}, {1, 0}, {0, 1}, {0, 0}}));
  // Stage, phase and message.
  CHECK_EQ(consumer, joined({{0, 0, 10}, {1, 0, 11}, {0, 1, 12}, {1, 1, 13}, {0, 0}, {1}}));
}

DEVICE_TEST("the expert calls carry groups of four tiles round a bare pipeline") {
  constexpr int kRow = 48;
  const DeviceTensor data = counting(device, {2 * ExpertStages::kGroups, kRow});
  ExpertStages::Params params{};
  REQUIRE_OK(bind(device, "operands", data, params.operands));
  REQUIRE_OK(bind(device, "scales", data, params.scales));
  const auto [producer, consumer] = run_logged<ExpertStages>(device, params);

  // The first three are ready at once, and a drain goes once round.
  CHECK_EQ(producer, joined({{1, 0}, {1, 1}, {1, 2}, {5 % 3, ExpertStages::kGroups}}));
  const auto group = [](int index) {
    Numbers seen{index % 3 * 1.0, (index + 1) % 3 * 1.0};
    for (const int row : {2 * index, 2 * index + 1}) {
      for (const int col : {0, 16, 32, 40}) seen.push_back(row * kRow + col);
    }
    return seen;
  };
  CHECK_EQ(consumer, joined({{ExpertStages::kGroups},
                             group(0),
                             group(1),
                             group(2),
                             {1},  // Member 1 of stage 2 is tile 5.
                             group(3),
                             group(4),
                             {0}}));  // No sixth group comes.
}

void check_three_roles(const DeviceContext& device) {
  constexpr int kRows = 70;
  constexpr int kCols = 76;
  const DeviceTensor x = counting(device, {kRows, kCols});
  const DeviceTensor y = counting(device, {kCols, kRows});
  const DeviceTensor out = must(device.allocate(DType::kI32, {kRows, kCols}));
  ThreeRoles::Params params{};
  params.schedule = ThreeRoles::Tiles::over(kRows, kCols);
  REQUIRE_OK(bind(device, "x", x, params.x));
  REQUIRE_OK(bind(device, "y", y.view().transposed(), params.y));
  REQUIRE_OK(bind(device, "out", out, params.out));
  REQUIRE_OK(must(load_kernel<ThreeRoles>(device)).launch(device.stream(), 2, params));
  Numbers expected;
  for (int row = -ThreeRoles::kShift; row < kRows - ThreeRoles::kShift; ++row) {
    for (int col = -ThreeRoles::kShift; col < kCols - ThreeRoles::kShift; ++col) {
      expected.push_back(row < 0 || col < 0 ? 0 : 2 * (row * kCols + col) + col * kRows + row);
    }
  }
  CHECK_EQ(values_of(must(out.download())), expected);
}

DEVICE_TEST("a middle role takes from one link and commits to the next") {
  check_three_roles(device);
}

TEST_CASE("three roles are clean under other schedules") {
  for (u64 seed = 1; seed <= 4; ++seed) check_three_roles(simulator({.sms = 4, .seed = seed}));
}

TEST_CASE("a block's peers are the blocks that multicast to it") {
  for (int m = 1; m <= kMaxClusterBlocks; ++m) {
    for (int n = 1; m * n <= kMaxClusterBlocks; ++n) {
      const ClusterShape cluster{m, n};
      for (int rank = 0; rank < m * n; ++rank) {
        int in_line = 0;
        for (int other = 0; other < m * n; ++other) {
          if (other % m == rank % m || other / m == rank / m) in_line |= 1 << other;
        }
        int peers = 0;
        for (int i = 0; i < cluster.peers(); ++i) peers += 1 << cluster.peer(rank, i);
        CHECK_EQ(peers, in_line);
        CHECK_EQ(cluster.along_m().mask(rank) | cluster.along_n().mask(rank), in_line);
      }
    }
  }
}

TEST_CASE("a schedule places each tile once, band by band") {
  std::mt19937 engine(1);
  const auto up_to = [&](unsigned most) { return static_cast<int>(1 + engine() % most); };
  for (int trial = 0; trial < 300; ++trial) {
    const Coord size{up_to(2000), up_to(1000)};
    const ClusterShape cluster{up_to(4), up_to(2)};
    const auto schedule = TileSchedule::over(size.row, size.col, {64, 32}, cluster, up_to(1024));
    const int rows = ceil_div(size.row, 64 * cluster.m);
    const int cols = ceil_div(size.col, 32 * cluster.n);
    std::set<std::pair<int, int>> seen;
    for (int i = 0; i < schedule.count(); ++i) {
      const auto [row, col] = schedule.place(i);
      const bool in_band = row / schedule.band == i / (schedule.band * cols);
      if (in_band && row >= 0 && row < rows && col >= 0 && col < cols) seen.emplace(row, col);
    }
    CHECK_EQ(schedule.count(), rows * cols);
    CHECK_EQ(seen.size(), rows * cols);
  }
  CHECK_EQ(PersistentTiles<64, 32>::over(0, 100).count(), 0);
}

DEVICE_TEST("persistent clusters visit each tile once, however many there are") {
  const Kernel kernel = must(load_kernel<VisitTiles>(device));
  const Extents tiles{2 * ceil_div(150, 32), 2 * ceil_div(41, 16)};
  for (const int clusters : {1, 4, 15, 20}) {
    const DeviceTensor visits = must(device.upload(filled(DType::kU32, tiles, 0)));
    VisitTiles::Params params{};
    params.schedule = VisitTiles::Tiles::over(150, 41, 64);
    REQUIRE_OK(bind(device, "visits", visits, params.visits));
    REQUIRE_OK(kernel.launch(device.stream(), 4 * clusters, params));
    CHECK(same_bits(must(visits.download()), filled(DType::kU32, tiles, 1)));
  }
}

DEVICE_TEST("bind names the matrix and the rule that it breaks") {
  const DeviceTensor tensor = must(device.allocate(DType::kI32, {8, 32}));
  const TensorRef& whole = tensor.view();
  const auto view = [&](Extents shape, Extents strides) {
    return TensorRef{whole.data, DType::kI32, std::move(shape), std::move(strides)};
  };
  ThreeRoles::Params p{};

  // No kernel can take these.
  CHECK_REFUSED(bind(device, "y", {whole.data, DType::kF32, {8, 32}}, p.y),
                "y is f32; it must be i32");
  CHECK_REFUSED(bind(device, "y", view({}, {}), p.y), "1 to 3 of each");
  CHECK_REFUSED(bind(device, "y", view({1, 1, 8, 32}, {0, 0, 32, 1}), p.y), "1 to 3 of each");
  CHECK_REFUSED(bind(device, "y", view({8, 32}, {1}), p.y), "1 to 3 of each");
  CHECK_REFUSED(bind(device, "y", view({-1, 32}, {32, 1}), p.y), "each size must be");
  CHECK_REFUSED(bind(device, "y", view({i64{1} << 31, 32}, {32, 1}), p.y), "each size must be");
  CHECK_REFUSED(bind(device, "y", view({8, 32}, {i64{1} << 60, 1}), p.y), "more than 2^56");
  CHECK_REFUSED(bind(device, "y", {nullptr, DType::kI32, {8, 32}}, p.y), "needs an address");
  CHECK_REFUSED(bind(device, "y", {static_cast<u8*>(whole.data) + 2, DType::kI32, {4}}, p.y),
                "element's 4 bytes");

  // Threads can take these, but TMA cannot.
  const std::pair<TensorRef, const char*> awkward[] = {
      {whole.slice(0, 0, 0), "at least one element"},
      {whole.transposed(), "x has a column stride of 32 elements"},
      {whole.slice(1, 1, 32), "TMA needs a multiple of 16"},
      {view({8, 30}, {30, 1}), "x has a row stride of 120 bytes"},
      {view({8, 32}, {-32, 1}), "row stride of -128 bytes"},
      {view({2, 2, 32}, {65, 32, 1}), "batch stride of 260 bytes"},
  };
  for (const auto& [matrix, sentence] : awkward) {
    CHECK_REFUSED(bind(device, "x", matrix, p.x), sentence);
    CHECK_FALSE(fits_tma(matrix, MatrixAccess::Way::kTmaLoad));
    REQUIRE_OK(bind(device, "y", matrix, p.y));
  }

  REQUIRE_OK(bind(device, "x", whole.slice(1, 0, 30), p.x));
  CHECK_REFUSED(bind(device, "out", whole.slice(1, 0, 30), p.out), "out has rows of 120 bytes");
  // The stride of a lone row is never used.
  REQUIRE_OK(bind(device, "x", view({1, 30}, {7, 1}), p.x));
}

}  // namespace
}  // namespace tilepipe::testing
