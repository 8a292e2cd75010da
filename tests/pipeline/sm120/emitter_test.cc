#include <array>
#include <cstring>
#include <map>
#include <random>

#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

#include "tests/pipeline/sm120/emitter_kernel.h"
#include "tests/pipeline/sm120/records.h"
#include "tests/pipeline/sm120/role_kernel.h"

namespace tilepipe::testing {
namespace {

const DeviceContext& sm120() {
  static const DeviceContext kDevice = must(DeviceContext::open("sim:sm120", {.sms = 1}));
  return kDevice;
}

HostTensor drawn(DType type, i64 rows, i64 cols, const std::vector<double>& from,
                 std::mt19937& random) {
  HostTensor matrix = must(HostTensor::zeros(type, {rows, cols}));
  for (i64 i = 0; i < matrix.size(); ++i) matrix.set(i, from[random() % from.size()]);
  return matrix;
}

HostTensor as_stored(const HostTensor& matrix, bool k_major) {
  if (matrix.dtype() != DType::kE2m1) {
    return must(HostTensor::copy_of(k_major ? matrix.view() : matrix.view().transposed()));
  }
  HostTensor packed =
      must(HostTensor::zeros(DType::kU8, {matrix.shape()[0], matrix.shape()[1] / 2}));
  for (i64 i = 0; i < packed.size(); ++i) {
    packed.bytes()[i] = e2m1x2::pack({matrix.bytes()[2 * i]}, {matrix.bytes()[2 * i + 1]}).bits;
  }
  return packed;
}

// Small integers and short scales, so that every sum is exact in any order.
class Problem {
 public:
  Problem(const EmitterConfig& config, Kernel kernel, unsigned seed = 1)
      : config_(config), kernel_(std::move(kernel)), k_(config.chunk * config.reduce_k) {
    std::mt19937 random(seed);
    const std::vector<double> values{-4, -3, -2, -1, 0, 1, 2, 3, 4};
    std::vector<double> scales{0.5, 1, 2, 4};
    if (config.stype == DType::kUe4m3) scales.insert(scales.end(), {0.75, 1.5, 3});
    a = drawn(config.a_dtype, config.tile_m(), k_, values, random);
    b = drawn(config.b_dtype, config.tile_n(), k_, values, random);
    sfa = drawn(config.stype, config.tile_m(), scales_of(config), scales, random);
    sfb = drawn(config.stype, config.tile_n(), scales_of(config), scales, random);
  }

  // One product for each set of warps.
  std::vector<double> expected() const {
    const std::vector<double> left = scaled(a, sfa);
    const std::vector<double> right = scaled(b, sfb);
    std::vector<double> sums;
    for (int first = 0; first < k_; first += config_.chunk) {
      for (int i = 0; i < config_.tile_m() * config_.tile_n(); ++i) {
        const double* row = &left[i / config_.tile_n() * k_ + first];
        const double* col = &right[i % config_.tile_n() * k_ + first];
        double sum = 0;
        for (int k = 0; k < config_.chunk; ++k) sum += row[k] * col[k];
        sums.push_back(sum);
      }
    }
    return sums;
  }

  std::vector<double> run(Calls calls) {
    const DeviceContext& device = sm120();
    const std::array inputs{must(device.upload(as_stored(a, !config_.a_transposed))),
                            must(device.upload(as_stored(b, config_.b_transposed))),
                            must(device.upload(sfa)), must(device.upload(sfb))};
    const DeviceTensor c =
        must(device.allocate(DType::kF32, {config_.reduce_k, config_.tile_m(), config_.tile_n()}));
    const DeviceTensor seen = must(device.allocate(DType::kU8, {sizeof registers}));
    const auto at = [](const DeviceTensor& x) { return reinterpret_cast<u64>(x.view().data); };
    REQUIRE_OK(kernel_.launch(device.stream(), 1,
                              EmitterParams{{at(inputs[0])},
                                            {at(inputs[1])},
                                            {at(inputs[2])},
                                            {at(inputs[3])},
                                            {at(c)},
                                            {at(seen)},
                                            calls}));
    std::memcpy(registers.data(), must(seen.download()).bytes().data(), sizeof registers);
    return values_of(must(c.download()));
  }

  HostTensor a;  // [M, K]
  HostTensor b;  // [N, K]
  HostTensor sfa;
  HostTensor sfb;
  std::array<LaneRegisters, 32> registers{};

 private:
  std::vector<double> scaled(const HostTensor& matrix, const HostTensor& scales) const {
    std::vector<double> values = values_of(matrix);
    const std::vector<double> factors = values_of(scales);
    const int block = config_.instruction().sf_vec_size;
    for (int i = 0; config_.is_blockscaled && i < matrix.size(); ++i) {
      values[i] *= factors[i / k_ * scales_of(config_) + i % k_ / block];
    }
    return values;
  }

  EmitterConfig config_;
  Kernel kernel_;
  int k_;
};

template <EmitterConfig C> Problem problem(unsigned seed = 1) {
  return {C, must(load_kernel<EmitterProduct<C>>(sm120())), seed};
}

void check_every_call(const EmitterConfig& config, Problem problem) {
  std::vector<Calls> all{Calls::kMma};
  if (config.is_blockscaled) all.push_back(Calls::kSingleAtoms);
  if (has_chunks(config)) all.insert(all.end(), {Calls::kMmaFromChunks, Calls::kAliasesFromChunks});
  if (has_full_tile(config)) all.push_back(Calls::kFullTile);
  if (has_stacked_atoms(config)) all.push_back(Calls::kFullTileFromAtoms);
  const std::vector<double> expected = problem.expected();
  for (const Calls calls : all) {
    INFO("calls ", static_cast<int>(calls));
    CHECK((problem.run(calls) == expected));
  }
}
template <EmitterConfig C> void check_every_call() { check_every_call(C, problem<C>()); }

TEST_CASE("every call of the emitter gives the exact product, with each block-scaled atom") {
  SUBCASE("NVFP4") { check_every_call<kNvFp4>(); }
  SUBCASE("MXFP4") { check_every_call<kMxFp4>(); }
  SUBCASE("MXFP8") { check_every_call<kMxFp8>(); }
  SUBCASE("one K block, more than 128 rows, and warps along N first") {
    check_every_call<EmitterConfig{.block_row_warps = 3,
                                   .warp_row_tiles = 32,
                                   .warp_col_tiles = 96,
                                   .chunk = 64,
                                   .is_m_first = true}
                         .with(BlockScaleMmaConfig::nvfp4())>();
  }
  SUBCASE("atoms 8 wide, K split between warps, and fp4 beside fp8") {
    check_every_call<
        EmitterConfig{.warp_row_tiles = 16, .warp_col_tiles = 24, .chunk = 96, .reduce_k = 2}.with(
            BlockScaleMmaConfig::mxfp8(DType::kE5m2, DType::kE2m1))>();
  }
}

constexpr EmitterConfig plain(DType input, DType sums, bool b_transposed) {
  return {.a_dtype = input,
          .b_dtype = input,
          .accum_dtype = sums,
          .b_transposed = b_transposed,
          .warp_row_tiles = 16,
          .chunk = 32};
}

TEST_CASE("the plain emitter gives the exact product, however its operands are stored") {
  SUBCASE("f16") { check_every_call<kPlainF16>(); }
  SUBCASE("f16 sums") { check_every_call<plain(DType::kF16, DType::kF16, true)>(); }
  SUBCASE("e4m3") { check_every_call<plain(DType::kE4m3, DType::kF16, false)>(); }
  SUBCASE("tf32") { check_every_call<plain(DType::kTf32, DType::kF32, true)>(); }
  SUBCASE("i8") { check_every_call<plain(DType::kI8, DType::kI32, false)>(); }
}

TEST_CASE("consecutive warps advance along M, unless is_m_first") {
  CHECK((EmitterConfig{.block_row_warps = 3}.place_of(4) == Coord{1, 1}));
  CHECK((EmitterConfig{.block_row_warps = 3, .is_m_first = true}.place_of(4) == Coord{2, 0}));
}

TEST_CASE("the MMA role sums groups of tiles, the last one short") {
  constexpr int kTiles = 7;
  EmitterConfig whole = GroupedStages::kConfig;
  whole.chunk = 64 * kTiles;
  const Kernel kernel = must(load_kernel<GroupedStages>(sm120()));
  const Problem problem(whole, kernel);
  const auto words_of = [](const HostTensor& scales) {
    const Layout chunks = sf_tile_layout(SfLayout::kBlockscaledChunkKMajor, 64, 4 * kTiles);
    HostTensor words = must(HostTensor::zeros(DType::kU32, {kTiles, 64}));
    for (int i = 0; i < scales.size(); ++i) {
      words.bytes()[chunks(i / (4 * kTiles), i % (4 * kTiles))] = scales.bytes()[i];
    }
    return must(sm120().upload(words));
  };
  const DeviceTensor a = must(sm120().upload(as_stored(problem.a, true)));
  const DeviceTensor b = must(sm120().upload(as_stored(problem.b, true)));
  const DeviceTensor sfa = words_of(problem.sfa);
  const DeviceTensor sfb = words_of(problem.sfb);
  const DeviceTensor d = must(sm120().allocate(DType::kF32, {64, 64}));
  GroupedStages::Params params{};
  params.k_tiles = kTiles;
  REQUIRE_OK(bind(sm120(), "a", a, params.a));
  REQUIRE_OK(bind(sm120(), "b", b, params.b));
  REQUIRE_OK(bind(sm120(), "sfa", sfa, params.sfa));
  REQUIRE_OK(bind(sm120(), "sfb", sfb, params.sfb));
  REQUIRE_OK(bind(sm120(), "d", d, params.d));
  REQUIRE_OK(kernel.launch(sm120().stream(), 1, params));
  CHECK((values_of(must(d.download())) == problem.expected()));
}

// Value `index` of some registers, from the low bits of the first.
u32 field_of(const u32* registers, int index, int bits) {
  return registers[index * bits / 32] >> (index * bits % 32) & ((1U << bits) - 1);
}

GOLDEN_TEST("the emitter's registers hold the recorded fragments") {
  // Two draws, as one may hold equal values in two places.
  for (const unsigned seed : {1U, 2U}) {
    std::map<std::string, Problem> problems{};
    problems.emplace("mxf4nvf4_4X", problem<kNvFp4>(seed));
    problems.emplace("mxf4_2X", problem<kMxFp4>(seed));
    problems.emplace("mxf8f6f4_1X", problem<kMxFp8>(seed));
    std::map<std::string, std::vector<double>> sums;
    for (auto& [atom, each] : problems) {
      each.run(Calls::kSingleAtoms);
      sums[atom] = each.expected();
    }
    for_each_record("sm120_fragments", [&](Record& r) {
      const std::string atom = r.word();
      const std::string operand = r.word();
      const Problem& p = problems.at(atom);
      const LaneRegisters& lane = p.registers.at(r.number());
      const int value = r.number();
      const Coord at{r.number(), r.number()};
      const auto code_in = [&](const HostTensor& matrix) {
        return u32{matrix.bytes()[at.row * matrix.shape()[1] + at.col]};
      };
      const int bits = p.a.dtype() == DType::kE2m1 ? 4 : 8;
      if (operand == "A") {
        CHECK_EQ(field_of(lane.a, value, bits), code_in(p.a));
      } else if (operand == "B") {
        CHECK_EQ(field_of(lane.b, value, bits), code_in(p.b));
      } else if (operand == "SFA") {
        CHECK_EQ(field_of(&lane.sfa, value, 8), code_in(p.sfa));
      } else if (operand == "SFB") {
        CHECK_EQ(field_of(&lane.sfb, value, 8), code_in(p.sfb));
      } else {
        CHECK_EQ(bit_cast<float>(lane.c[value]), sums[atom][at.row * p.b.shape()[0] + at.col]);
      }
    });
  }
}

}  // namespace
}  // namespace tilepipe::testing
