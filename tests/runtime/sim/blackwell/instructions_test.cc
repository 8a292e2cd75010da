// Blackwell's instructions outside tcgen05, and its limits.
#include <array>
#include <cmath>
#include <map>
#include <random>

#include <tilepipe/runtime/sim/arithmetic/tensor_core.h>

#include "tests/pipeline/sm120/records.h"
#include "tests/runtime/sim/blackwell/script.h"

namespace tilepipe::testing {
namespace {

using enum DType;
using isa::MmaKind;

constexpr isa::MmaOp kNvFp4{
    .a = kE2m1, .b = kE2m1, .k = 64, .kind = MmaKind::kMxf4nvf4, .scale = kUe4m3};
constexpr isa::MmaOp kMxFp4{.a = kE2m1, .b = kE2m1, .k = 64, .kind = MmaKind::kMxf4};
constexpr isa::MmaOp kMixed{.a = kE4m3, .b = kE2m1, .k = 32, .kind = MmaKind::kMxf8f6f4};

// One operand of an MMA, as a matrix and as each lane's registers.
struct Fragments {
  std::map<std::pair<int, int>, double> matrix;
  std::array<Vector<u32, 4>, kWarpThreads> lanes{};
};

// Values that keep every sum exact, and differ with their place.
u8 code_at(DType type, int row, int col) {
  const auto noise = static_cast<u32>(std::minstd_rand(1 + row * 64 + col)() * 2654435761U) >> 16;
  if (type == kUe8m0) return 126 + noise % 4;
  if (type == kUe4m3) return static_cast<u8>(0x34 + noise % 4 * 4);
  return static_cast<u8>(type == kE2m1 ? noise % 16 : (0x38 + noise % 4 * 4) | (noise & 0x80));
}

double value_of(DType type, u8 code) {
  if (type == kUe8m0) return ue8m0{code}.to_float();
  return type == kE2m1 ? e2m1{code}.to_float() : e4m3{code}.to_float();
}

template <isa::MmaOp Op> void check_fragments(const std::string& atom) {
  std::map<std::string, Fragments> operands;
  std::map<std::pair<int, int>, Coord> results;
  for_each_record("sm120_fragments", [&](Record& r) {
    const bool wanted = r.word() == atom;
    const std::string name = r.word();
    const int lane = r.number();
    const int index = r.number();
    const Coord at{r.number(), r.number()};
    if (!wanted) return;
    if (name == "C") return void(results[{lane, index}] = at);
    const bool scales = name[0] == 'S';
    const DType type = scales ? Op.scale : name == "A" ? Op.a : Op.b;
    const u8 code = code_at(type, at.row + (name.back() == 'B' ? 16 : 0), at.col);
    const int bits = scales ? 8 : 8 / Op.elements_per_byte();
    const int shift = index * bits % 32 + (type == kE2m1 && bits == 8 ? 2 : 0);
    operands[name].matrix[{at.row, at.col}] = value_of(type, code);
    operands[name].lanes[lane][index * bits / 32] |= u32{code} << shift;
  });
  REQUIRE_EQ(results.size(), 128);

  const auto expected = [&](Coord at) {
    double sum = 1;
    for (int k = 0; k < Op.k; ++k) {
      const int block = k * Op.scales() / Op.k;
      sum += operands["A"].matrix.at({at.row, k}) * operands["SFA"].matrix.at({at.row, block}) *
             operands["B"].matrix.at({at.col, k}) * operands["SFB"].matrix.at({at.col, block});
    }
    return sum;
  };
  // Each lane's result under every selector, with NaN in all that the selector leaves out.
  int wrong = 0;
  REQUIRE_OK(run_script(simulated("sm120"), [&](const auto&, auto&) {
    if (isa::thread_index() >= kWarpThreads) return;
    const int lane = isa::lane_index();
    const auto scales = [&](const char* name, int byte_id, int thread_id, bool read) {
      const u32 used = ~0U >> (32 - 8 * Op.scales()) << 8 * byte_id;
      const u32 word = operands[name].lanes[lane][0] << 8 * byte_id | ~used;
      return isa::MmaScales{read ? word : ~0U, byte_id, thread_id};
    };
    const Vector<u32, 4> b = operands["B"].lanes[lane];
    for (int ids = 0; ids < 8 * 4 / Op.scales(); ++ids) {
      const int byte_id = ids / 8 * Op.scales();
      const auto d = isa::mma_block_scaled<Op>(
          operands["A"].lanes[lane], {b[0], b[1]}, {1, 1, 1, 1},
          scales("SFA", byte_id, ids % 2, lane % 4 / 2 == ids % 2),
          scales("SFB", 4 - Op.scales() - byte_id, ids / 2 % 4, lane % 4 == ids / 2 % 4));
      for (int i = 0; i < 4; ++i) wrong += d[i] == expected(results.at({lane, i})) ? 0 : 1;
    }
  }));
  CHECK_EQ(wrong, 0);
}

GOLDEN_TEST("the block-scaled mma.sync reads the recorded fragments, under every selector") {
  check_fragments<kNvFp4>("mxf4nvf4_4X");
  check_fragments<kMxFp4>("mxf4_2X");
  check_fragments<kMixed>("mxf8f6f4_1X");
}

template <isa::MmaOp Op>
absl::Status issue(const std::string& device, u32 b, isa::MmaScales scales) {
  return run_script(simulated(device), [&](const auto&, auto&) {
    isa::mma_block_scaled<Op>({}, {b, b}, {}, scales, {});
  });
}

TEST_CASE("the block-scaled mma.sync is refused where its result is undefined") {
  REQUIRE_OK(issue<kMixed>("sm120", 0x3c3c3c3c, {0, 3, 1}));
  CHECK_REFUSED(issue<kMixed>("sm120", 0x0f0f0f0f, {}), "e2m1 in bits 2 to 5");
  CHECK_REFUSED(issue<kMixed>("sm120", 0, {0, 0, 2}), "thread id below 2");
  CHECK_REFUSED(issue<kMxFp4>("sm120", 0, {0, 1, 0}), "a multiple of 2");
  CHECK_REFUSED(issue<kMxFp4>("sm100", 0, {}), "sm_100a has no block-scaled mma.sync");
  CHECK_REFUSED(issue<kMxFp4>("sm90", 0, {}), "sm_90a has no block-scaled mma.sync");
}

// The product of two rows whose elements and scales are 0 past those given.
float dot(isa::MmaOp op, std::vector<u8> a, std::vector<u8> b, std::vector<u8> scales, float c) {
  a.resize(op.k);
  b.resize(op.k);
  scales.resize(op.scales());
  const std::vector<u8> ones(op.scales(), op.scale == kUe4m3 ? 0x38 : 127);
  return bit_cast<float>(
      sim::multiply_element({op, 16, true, a, b, {}, scales, ones, true}, 0, 0, bit_cast<u32>(c)));
}

TEST_CASE("Blackwell's sums keep 25 bits of fp8 products and 35 of fp4, and round toward zero") {
  constexpr u8 kOne = 0x38;
  constexpr u8 kOneInFp4 = 2;
  constexpr u8 kMinusOneInFp4 = 10;
  CHECK_EQ(dot(kMixed, {kOne}, {kMinusOneInFp4}, {127 - 25}, 1), 1 - 0x1p-24F);
  CHECK_EQ(dot(kMixed, {kOne}, {kMinusOneInFp4}, {127 - 26}, 1), 1);
  CHECK_EQ(dot(kMixed, {kOne}, {kOneInFp4}, {127 - 24}, 1), 1);
  CHECK_EQ(dot(kMxFp4, {kOneInFp4}, {kMinusOneInFp4}, {127 - 35}, 1), 1 - 0x1p-24F);
  CHECK_EQ(dot(kMxFp4, {kOneInFp4}, {kMinusOneInFp4}, {127 - 36}, 1), 1);
  // Bit 7 of a ue4m3 is no sign, and a NaN scale spoils a block of zeros.
  CHECK_EQ(dot(kNvFp4, {kOneInFp4}, {kOneInFp4}, {0x80 | kOne}, 0), 1);
  CHECK(std::isnan(dot(kNvFp4, {}, {}, {kOne, 0x7f}, 0)));
  CHECK(std::isnan(dot(kMixed, {}, {}, {ue8m0::kNan}, 0)));
}

TEST_CASE("the conversions to and from e2m1 and ue8m0 are exact at and beside every boundary") {
  int wrong = 0;
  for (u32 high = 0; high < 1 << 13; ++high) {
    for (const u32 bits : {(high << 19) - 1, high << 19, (high << 19) + 1}) {
      const auto x = bit_cast<float>(bits);
      wrong +=
          isa::cvt_e2m1x2(x, 1).bits == e2m1x2::pack(e2m1::from(x), e2m1::from(1)).bits ? 0 : 1;
      const double exponent = std::clamp(std::log2(std::abs(double{x})), -127.0, 127.0) + 127;
      wrong += isa::cvt_ue8m0<true>(x).bits == (std::isnan(x) ? 255 : std::ceil(exponent)) ? 0 : 1;
      wrong +=
          isa::cvt_ue8m0<false>(x).bits == (std::isnan(x) ? 255 : std::floor(exponent)) ? 0 : 1;
    }
  }
  for (int bits = 0; bits < 512; ++bits) {
    const e2m1x2 pair{static_cast<u8>(bits / 2)};
    wrong +=
        isa::cvt<f16>(pair)[bits % 2].bits == f16::from(pair[bits % 2].to_float()).bits ? 0 : 1;
  }
  CHECK_EQ(wrong, 0);
}

TEST_CASE("TMA and then ldmatrix give each nibble a byte") {
  const DeviceContext device = simulated("sm120");
  HostTensor packed = must(HostTensor::zeros(kU8, {7, 128}));
  for (int i = 0; i < packed.size(); ++i) packed.set(i, (i * 37 + i / 128) % 256);
  const DeviceTensor source = must(device.upload(packed));
  TensorMapSpec spec{.address = source.view().data,
                     .dims = {256, 7},
                     .stride_bytes = {128},
                     .box = {128, 8},
                     .spread_nibbles = true};
  std::array<Vector<u8, 4>, kWarpThreads> lanes{};
  const auto load = [&](const DeviceContext& on, int first) {
    return run_script(
        on,
        [&](const Script::Params& p, Script::Smem& smem) {
          const SharedPtr<u8> tile = smem.bytes.view().ptr;
          if (isa::thread_index() >= kWarpThreads) return;
          if (isa::elect_one()) {
            smem.barrier.init();
            smem.barrier.expect_bytes(8 * 64);
            isa::tma_load(tile, p.map, {first, 0}, smem.barrier.address());
          }
          isa::sync_warp();
          smem.barrier.wait();
          const int lane = isa::lane_index();
          lanes[lane] =
              bit_cast<Vector<u8, 4>>(isa::ldmatrix_nibbles<1>(tile + lane % 8 * 128 + 48));
        },
        must(on.encode(spec)));
  };
  REQUIRE_OK(load(device, 128));
  for (int i = 0; i < 8 * 16; ++i) {
    const int col = 128 + 48 + i % 16;
    CHECK_EQ(lanes[i / 4][i % 4],
             i / 16 < 7 ? e2m1x2{packed.bytes()[i / 16 * 128 + col / 2]}[col % 2].bits : 0);
  }
  CHECK_REFUSED(load(device, 64), "from a multiple of 128");
  CHECK_REFUSED(load(simulated("sm90"), 0), "sm_90a has no TMA that spreads nibbles");
  spec.dims[0] = 192;
  CHECK_REFUSED(device.encode(spec), "rows have 192 nibbles");
}

template <int Bytes> struct Holds {
  struct Params {};
  struct Smem {
    typename SMemArray<u8, Bytes>::Storage bytes;
  };
  static constexpr BlockShape kShape{};
  static void run(const Params& /*p*/, Smem& /*smem*/) {}
};

TEST_CASE("each architecture has its own name and shared memory") {
  const DeviceContext sm100 = simulated("sm100");
  const DeviceContext sm120 = simulated("sm120");
  CHECK_EQ(sm100.info().arch, "sm_100a");
  CHECK_EQ(sm100.info().smem_bytes, 232448);
  CHECK_EQ(sm120.info().arch, "sm_120a");
  REQUIRE_OK(load_kernel<Holds<101376>>(sm120).status());
  REQUIRE_OK(load_kernel<Holds<101377>>(sm100).status());
  CHECK_REFUSED(load_kernel<Holds<101377>>(sm120), "the card has 101376");
  CHECK_REFUSED(detail::require_arch(sm120, "this op", "sm_90a"),
                "this op needs an sm_90a device, and sim:sm120 is sm_120a");
}

}  // namespace
}  // namespace tilepipe::testing
