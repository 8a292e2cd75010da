// `microscaled_gemm`. Each kernel costs a compilation, so a case varies several things at once.
#include <random>
#include <set>

#include <tilepipe/ops/formats/microscaled/quantize.h>
#include <tilepipe/ops/formats/microscaled/reference.h>
#include <tilepipe/ops/gemm/microscaled.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

using enum MicroFormat;

// With scales that differ from block to block, so that a misplaced one shows.
HostMicro random_micro(MicroFormat format, const Extents& shape, u64 seed, double size = 0.25) {
  HostTensor x = must(HostTensor::normal(DType::kF32, shape, seed));
  for (i64 i = 0; i < x.size(); ++i)
    x.set(i, size * std::ldexp(x.get(i), -static_cast<int>(i / 16 * 7 % 5)));
  return must(reference_quantize_microscaled(x, format));
}

void check_product(const HostTensor& a, const HostTensor& b, const HostTensor& d) {
  const GemmCheck check = must(check_gemm(a, b, d, DType::kBf16));
  CHECK_LE(check.error, check.bound);
}

HostTensor product(const DeviceContext& device, const MicroActivations& a, const MicroWeights& b,
                   DType type, i64 m, i64 n, const GemmOptions& options = {}) {
  const Placed d(device, filled(type, {m, n}, NAN));
  REQUIRE_OK(microscaled_gemm(a, b, d.view(), device.stream(), options));
  return d.read();
}

// The candidates on a whole H100.
std::vector<GemmTiling> tilings_for(const GemmShape& shape, const GemmOptions& options = {}) {
  const GemmChoice choice =
      must(explain_gemm(must(placeholders_for(shape)), simulator({.sms = 132}), options));
  std::vector<GemmTiling> tilings;
  tilings.reserve(choice.candidates.size());
  for (const GemmCandidate& each : choice.candidates) tilings.push_back(each.tiling);
  return tilings;
}

// Row i of the result is column i of the weights, with no rounding.
HostTensor times_identity(const DeviceContext& device, const MicroWeights& b, i64 n, i64 k) {
  const Placed a(device, matrix_of(DType::kBf16, k, k, [](i64 i, i64 j) { return i == j; }));
  const HostTensor d = product(device, a.view(), b, DType::kF32, k, n,
                               {.tiling = {.tile_m = 16, .tile_n = 64, .split_k = 2}});
  return must(HostTensor::copy_of(d.view().transposed()));
}

HOPPER_TEST("every code times every scale unpacks exactly, stored or prepared") {
  constexpr i64 kRows = 131;
  constexpr i64 kCols = 160;
  std::mt19937 random(8);
  for (const MicroFormat format : kMicroFormats) {
    INFO(name_of(format));
    HostMicro weights = random_micro(format, {kRows, kCols}, 1);
    // Below 2^-124, a product with an e4m3 would be rounded to a subnormal bf16.
    const u32 least = format == kMxFp8 ? 3 : 0;
    const u32 most = format == kMxFp8 ? 245 : format == kMxFp4 ? 128 : 126;
    for (u8& byte : weights.values.bytes()) {
      byte = static_cast<u8>(random());
      if (format == kMxFp8 && (byte & 0x7f) == 0x7f) byte = 0;
    }
    u32 next = 0;
    for (u8& code : weights.scales.bytes())
      code = static_cast<u8>(least + next++ % (most - least + 1));
    if (format == kNvFp4) weights.tensor_scale.set(0, 0.5);
    // The last row's last block is NaN.
    weights.scales.bytes().back() = format == kNvFp4 ? 0x7f : 0xff;

    const HostTensor expected = must(dequantize(weights));
    const auto check_unpacked = [&](const MicroWeights& form) {
      const HostTensor got = times_identity(device, form, kRows, kCols);
      CHECK((values_of(part_of(got, 0, 0, kRows - 1)) ==
             values_of(part_of(expected, 0, 0, kRows - 1))));
      CHECK(std::ranges::all_of(values_of(part_of(got, 0, kRows - 1, kRows)),
                                [](double x) { return std::isnan(x); }));
    };
    const PreparedWeights prepared = must(PreparedWeights::upload(device, weights));
    CHECK_EQ(prepared.is_packed(), format != kMxFp8);
    check_unpacked(prepared);
    check_unpacked(must(MicroTensor::upload(device, weights)));
  }
}

HOPPER_TEST("stored MX scales are exact up to the largest, beside small ones or not") {
  constexpr i64 kRows = 256;
  for (const MicroFormat format : {kMxFp4, kMxFp8}) {
    HostMicro weights = random_micro(format, {kRows, 128}, 23);
    // Of each sign, and at most 1, so that no product overflows or is rounded.
    const std::array<u8, 4> codes = format == kMxFp4 ? std::array<u8, 4>{0x21, 0x9a, 0x02, 0xa1}
                                                     : std::array<u8, 4>{0x38, 0xb0, 0x00, 0xb8};
    size_t next = 0;
    for (u8& byte : weights.values.bytes()) byte = codes[next++ % 7 % 4];
    next = 0;
    for (u8& code : weights.scales.bytes()) {
      const size_t row = next / 4;
      code = static_cast<u8>((next++ % 4 < 3 ? row : 255 - row) % 255);
    }
    CHECK((values_of(times_identity(device, must(MicroTensor::upload(device, weights)), kRows,
                                    128)) == values_of(must(dequantize(weights)))));
  }
}

HOPPER_TEST("large MX scales are lowered for packing, and very distant ones are not packed") {
  for (const auto& [small, large, packs] :
       {std::tuple{100, 150, true}, {2, 150, false}, {120, 252, false}}) {
    HostMicro weights = random_micro(kMxFp4, {2, 64}, 2);
    weights.scales.bytes()[0] = static_cast<u8>(small);
    weights.scales.bytes()[3] = static_cast<u8>(large);
    const PreparedWeights prepared = must(PreparedWeights::upload(device, weights));
    CHECK_EQ(prepared.is_packed(), packs);
    CHECK((values_of(times_identity(device, prepared, 2, 64)) ==
           values_of(must(dequantize(weights)))));
  }
}

HOPPER_TEST("a few tokens agree with float64 when each slice of K goes round the ring") {
  const HostTensor x = normal(DType::kBf16, 7, 4800, 19);
  const HostMicro weights = random_micro(kMxFp4, {130, 4800}, 20);
  check_product(x, must(dequantize(weights)),
                product(device, must(device.upload(x)),
                        must(PreparedWeights::upload(device, weights)), DType::kF32, 7, 130,
                        {.tiling = {.tile_m = 16, .tile_n = 128, .stages = 8, .split_k = 4}}));
}

TEST_CASE("every tiling agrees with float64" * doctest::test_suite("exhaustive")) {
  const DeviceContext device = simulator({.sms = 8});
  const HostTensor x = normal(DType::kBf16, 133, 648, 21);
  const DeviceTensor a = must(device.upload(x));
  for (const int tokens : {8, 16, 32, 64, 128}) {
    for (const MicroFormat format : kMicroFormats) {
      auto turn = static_cast<size_t>(format);
      const HostMicro weights = random_micro(format, {264, 648}, 22);
      const PreparedWeights b = must(PreparedWeights::upload(device, weights));
      for (const GemmTiling& tiling : tilings_for({.m = 133,
                                                   .n = 264,
                                                   .k = 648,
                                                   .format = Format::microscaled(format),
                                                   .prepared_for = "sm_90a"},
                                                  {.tiling = {.tile_m = tokens}})) {
        // Each tiling in one of the formats.
        if (turn++ % kMicroFormats.size() != 0) continue;
        INFO(name_of(format), ": ", to_string(tiling));
        check_product(x, must(dequantize(weights)),
                      product(device, a, b, DType::kBf16, 133, 264, {.tiling = tiling}));
      }
    }
  }
}

HOPPER_TEST("TMA loads row-major scales where it can, and threads gather the others") {
  constexpr i64 kM = 11, kN = 200, kK = 1024;
  const HostTensor x = normal(DType::kBf16, kM, kK, 24);
  const DeviceTensor a = must(device.upload(x));
  const DeviceTensor d = must(device.allocate(DType::kF32, {kM, kN}));
  const auto with = [&](const MicroWeights& b, int tokens) {
    return product(device, a, b, DType::kF32, kM, kN,
                   {.tiling = {.tile_m = tokens, .tile_n = 64, .split_k = 2}});
  };
  // The padding lets TMA load the rows, or threads take words, or only bytes.
  for (const auto& [format, padding] : {std::pair{kNvFp4, 16}, {kMxFp4, 4}, {kMxFp4, 2}}) {
    INFO(name_of(format), " with a padding of ", padding);
    const HostMicro weights = random_micro(format, {kN, kK}, 25);
    const MicroTensor stored = must(MicroTensor::upload(device, weights, ScaleLayout::kRowMajor));
    const Placed scales(device, weights.scales, {kK / block_of(format) + padding});
    MicroRef b = stored.view();
    b.scales = scales.view();
    const std::string explanation = must(explain_microscaled_gemm(a, b, d, device));
    CHECK_EQ(explanation.find("load b's scales") == std::string::npos, padding == 16);
    const HostTensor got = with(b, 8);
    check_product(x, must(dequantize(weights)), got);
    CHECK(same_bits(got, with(must(PreparedWeights::upload(device, weights)), 16)));
  }
}

TEST_CASE("two blocks share the tokens, on whole SMs or halves") {
  constexpr i64 kM = 130, kN = 136, kK = 1104;
  const HostTensor x = normal(DType::kBf16, kM, kK, 26);
  const HostMicro weights = random_micro(kMxFp4, {kN, kK}, 27);
  for (const DeviceContext& device : both_simulators("sm90", {.sms = 8})) {
    const DeviceTensor a = must(device.upload(x));
    const PreparedWeights b = must(PreparedWeights::upload(device, weights));
    for (const GemmTiling& tiling :
         {GemmTiling{.tile_m = 64, .tile_n = 128, .stages = 3, .cluster_n = 2, .split_k = 4},
          GemmTiling{.tile_m = 128, .tile_n = 64, .stages = 2, .cluster_n = 2, .split_k = 2}}) {
      INFO(device.info().name, ": ", to_string(tiling));
      check_product(x, must(dequantize(weights)),
                    product(device, a, b, DType::kBf16, kM, kN, {.tiling = tiling}));
    }
  }
}

HOPPER_TEST("experts have tiles of 64 rows too") {
  // Three of a matrix's four bands of 64 rows are used.
  constexpr i64 kM = 21, kN = 136, kK = 1024;
  const HostTensor tokens = normal(DType::kBf16, kM, kK, 28);
  const HostMicro stored = random_micro(kMxFp4, {2, kN, kK}, 29);
  const HostTensor exact = must(dequantize(stored));
  const DeviceTensor x = must(device.upload(tokens));
  const DeviceTensor counts =
      must(device.upload(must(HostTensor::of(DType::kI32, {2}, std::array{3.0, 18.0}))));
  const auto check_form = [&](const MicroWeights& b) {
    const Placed y(device, filled(DType::kF32, {kM, kN}, NAN));
    REQUIRE_OK(microscaled_grouped_gemm(x, b, y.view(), {counts}, device.stream(),
                                        {.tiling = {.tile_m = 8, .tile_n = 64}}));
    check_product(part_of(tokens, 0, 0, 3), matrix_at(exact, 0), part_of(y.read(), 0, 0, 3));
    check_product(part_of(tokens, 0, 3, kM), matrix_at(exact, 1), part_of(y.read(), 0, 3, kM));
  };
  check_form(must(PreparedWeights::upload(device, stored)));
  check_form(must(MicroTensor::upload(device, stored)));
  check_form(must(MicroTensor::upload(device, stored, ScaleLayout::kRowMajor)));
}

TEST_CASE("unpacking meets no bank twice") {
  const DeviceContext device = simulator({.trace = true, .sms = 4});
  const DeviceTensor a = must(device.upload(normal(DType::kBf16, 8, 512, 30)));
  for (const auto& [format, layout] : {std::pair{kMxFp4, ScaleLayout::kInterleaved},
                                       {kMxFp8, ScaleLayout::kInterleaved},
                                       {kNvFp4, ScaleLayout::kRowMajor}}) {
    product(device, a,
            must(MicroTensor::upload(device, random_micro(format, {128, 512}, 31), layout)),
            DType::kF32, 8, 128,
            {.tiling = {.tile_m = format == kNvFp4 ? 8 : 16, .tile_n = 64, .split_k = 2}});
  }
  const std::vector<Timeline> launches = device.take_timelines();
  CHECK_EQ(launches.size(), 3);
  for (const Timeline& launch : launches) {
    CHECK_FALSE(launch.bank_use.empty());
    for (const Timeline::BankUse& use : launch.bank_use) CHECK_EQ(use.conflicts, 0);
  }
}

HOPPER_TEST("many tokens agree with float64, and a row's bits do not depend on the tile") {
  constexpr i64 kM = 150, kN = 296, kK = 328;
  const HostTensor x = normal(DType::kBf16, kM, kK, 3);
  const HostMicro weights = random_micro(kNvFp4, {kN, kK}, 4);
  const DeviceTensor a = must(device.upload(x));
  const PreparedWeights prepared = must(PreparedWeights::upload(device, weights));
  const GemmOptions largest{.max_sms = 1, .tiling = {.tile_m = 128, .tile_n = 256}};
  const HostTensor all = product(device, a, prepared, DType::kBf16, kM, kN, largest);
  check_product(x, must(dequantize(weights)), all);
  CHECK(same_bits(all, product(device, a, must(MicroTensor::upload(device, weights)), DType::kBf16,
                               kM, kN, largest)));
  CHECK(same_bits(part_of(all, 0, 140, 141),
                  product(device, a.view().slice(0, 140, 141), prepared, DType::kBf16, 1, kN,
                          {.batch_invariant = true, .tiling = {.tile_n = 64}})));
}

HOPPER_TEST("what TMA cannot address is copied by threads, and K may be odd or 0") {
  for (const i64 k : {203, 0}) {
    const HostTensor x = normal(DType::kBf16, 5, k, 5);
    const HostMicro weights = random_micro(kMxFp4, {33, k}, 6);
    const Placed a(device, x, {1, 5});
    const Placed values(device, weights.values, {.offset = 3});
    const Placed scales(device, weights.scales, {7});
    const MicroRef b{kMxFp4, values.view(), scales.view(), k};
    const DeviceTensor d = must(device.allocate(DType::kF16, {5, 33}));
    CHECK_NE(must(explain_microscaled_gemm(a.view(), b, d, device)).find("load b's scales"),
             std::string::npos);
    check_product(
        x, must(dequantize(weights)),
        product(device, a.view(), b, DType::kF16, 5, 33, {.tiling = {.tile_m = 16, .split_k = 1}}));
  }
}

void check_two_microscaled(const DeviceContext& device, MicroFormat a_format,
                           MicroFormat b_format) {
  INFO(device.info().name, ": ", name_of(a_format), " x ", name_of(b_format));
  constexpr i64 kM = 19, kN = 136, kK = 203;
  const HostMicro a = random_micro(a_format, {kM, kK}, 7, 3);
  const HostMicro b = random_micro(b_format, {kN, kK}, 8);
  const HostTensor bias = must(HostTensor::normal(DType::kBf16, {kN}, 9));
  const DeviceTensor device_bias = must(device.upload(bias));
  HostTensor d = product(device, must(MicroTensor::upload(device, a)),
                         must(PreparedWeights::upload(device, b)), DType::kF32, kM, kN,
                         {.epilogue = {.bias = device_bias.view()}});
  for (i64 i = 0; i < d.size(); ++i) d.set(i, d.get(i) - bias.get(i % kN));
  check_product(must(dequantize(a)), must(dequantize(b)), d);
}

DEVICE_TEST("two microscaled operands of each format agree with float64") {
  for (const MicroFormat format : kMicroFormats) check_two_microscaled(device, format, format);
}

TEST_CASE("the same call multiplies them on Blackwell") {
  for (const char* name : {"sim:sm100", "sim:sm120"}) {
    const DeviceContext device = must(DeviceContext::open(name, {.sms = 4}));
    for (const MicroFormat format : kMicroFormats) check_two_microscaled(device, format, format);
  }
}

HOPPER_TEST("gpt-oss's experts run from 4 bits, with their bias and their gate") {
  constexpr i64 kExperts = 3, kM = 24, kN = 144, kK = 2880;
  const std::array<double, kExperts> sizes{3, 0, 19};
  const HostTensor tokens = normal(DType::kBf16, kM, kK, 10);
  const HostMicro stored = random_micro(kMxFp4, {kExperts, kN, kK}, 11);
  const HostTensor bias = normal(DType::kBf16, kExperts, kN, 12);
  const DeviceTensor x = must(device.upload(tokens));
  const DeviceTensor device_bias = must(device.upload(bias));
  const DeviceTensor counts =
      must(device.upload(must(HostTensor::of(DType::kI32, {kExperts}, sizes))));
  const DeviceTensor y = must(device.upload(filled(DType::kF32, {kM, kN / 2}, -1)));

  const PreparedWeights weights = must(PreparedWeights::upload(device, stored));
  const GemmOptions options{.epilogue = {.bias = device_bias.view(),
                                         .activation = Activation::kClampedSwiglu,
                                         .gate = Gate::kInterleaved}};
  REQUIRE_OK(microscaled_grouped_gemm(x, weights, y, {counts}, device.stream(), options));

  const HostTensor exact = must(dequantize(stored));
  HostTensor expected = filled(DType::kF64, {kM, kN / 2}, -1);
  for (i64 expert = 0, first = 0; expert < kExperts; ++expert) {
    const i64 end = first + static_cast<i64>(sizes[expert]);
    const HostTensor sums =
        must(reference_gemm(part_of(tokens, 0, first, end), matrix_at(exact, expert)));
    for (i64 i = 0; i < sums.size(); i += 2) {
      const double gate = std::min(sums.get(i) + bias.get(expert * kN + i % kN), 7.0);
      const double up = std::clamp(sums.get(i + 1) + bias.get(expert * kN + i % kN + 1), -7.0, 7.0);
      expected.set((first * kN + i) / 2, gate / (1 + std::exp(-1.702 * gate)) * (up + 1));
    }
    first = end;
  }
  CHECK_LT(relative_error(must(y.download()), expected), 1e-4);
}

HOPPER_TEST("masked experts and batches each use their own scales") {
  constexpr i64 kM = 70, kN = 136, kK = 64;
  const HostTensor tokens = must(HostTensor::normal(DType::kBf16, {2, kM, kK}, 13));
  HostMicro stored = random_micro(kNvFp4, {2, kN, kK}, 14);
  stored.tensor_scale = must(HostTensor::of(DType::kF32, {2}, std::array{0.01, 0.3}));
  const HostTensor exact = must(dequantize(stored));
  const DeviceTensor x = must(device.upload(tokens));
  const DeviceTensor y = must(device.upload(filled(DType::kBf16, {2, kM, kN}, -1)));
  const DeviceTensor counts =
      must(device.upload(must(HostTensor::of(DType::kI32, {2}, std::array{70.0, 5.0}))));
  REQUIRE_OK(microscaled_grouped_gemm(x, must(MicroTensor::upload(device, stored)), y,
                                      {counts, Groups::Layout::kMasked}, device.stream(),
                                      {.tiling = {.tile_m = 64, .tile_n = 256}}));
  HostTensor got = must(y.download());
  check_product(matrix_at(tokens, 0), matrix_at(exact, 0), matrix_at(got, 0));
  check_product(part_of(matrix_at(tokens, 1), 0, 0, 5), matrix_at(exact, 1),
                part_of(matrix_at(got, 1), 0, 0, 5));
  CHECK(same_bits(part_of(matrix_at(got, 1), 0, 5, kM), filled(DType::kBf16, {kM - 5, kN}, -1)));

  const HostMicro shared = random_micro(kMxFp8, {kM, kK}, 15);
  REQUIRE_OK(microscaled_gemm(must(MicroTensor::upload(device, shared, ScaleLayout::kRowMajor)),
                              must(MicroTensor::upload(device, stored, ScaleLayout::kRowMajor)), y,
                              device.stream()));
  got = must(y.download());
  for (const i64 i : {0, 1})
    check_product(must(dequantize(shared)), matrix_at(exact, i), matrix_at(got, i));
}

TEST_CASE("quantising and multiplying reach rows that are 2^31 bytes apart") {
  constexpr i64 kStride = (i64{1} << 30) + 128;
  const DeviceContext device = simulator();
  const HostTensor x = normal(DType::kBf16, 3, 256, 16);
  const DeviceBuffer memory = must(device.allocate(2 * (2 * kStride + 256)));
  const TensorRef far{memory.data(), DType::kBf16, {3, 256}, {kStride, 1}};
  for (i64 row = 0; row < 3; ++row)
    REQUIRE_OK(device.write(far.slice(0, row, row + 1).data, x.bytes().subspan(512 * row, 512)));
  const MicroTensor q = must(MicroTensor::allocate(device, kMxFp8, {3, 256}));
  REQUIRE_OK(quantize_microscaled(far, q, device.stream()));
  const HostMicro expected = must(reference_quantize_microscaled(x, kMxFp8));
  CHECK(same_bits(must(q.download()).values, expected.values));
  check_product(
      x, must(dequantize(expected)),
      product(device, far, q, DType::kF32, 3, 3, {.tiling = {.tile_m = 16, .split_k = 4}}));
}

DEVICE_TEST("zeros multiply to zero, whatever the scales' padding held before quantising") {
  const MicroTensor weights = must(MicroTensor::upload(device, random_micro(kNvFp4, {16, 48}, 17)));
  const DeviceTensor bias = must(device.upload(filled(DType::kBf16, {16}, 0)));
  const auto result = [&](const HostTensor& x, u8 before) {
    const MicroTensor q = must(MicroTensor::allocate(device, kNvFp4, x.shape()));
    REQUIRE_OK(device.stream().fill(q.view().scales.data, before, kScaleAtomBytes));
    const DeviceTensor floats = must(device.upload(x));
    REQUIRE_OK(quantize_microscaled(floats, q, device.stream()));
    return product(device, q, weights, DType::kF32, 3, 16, {.epilogue = {.bias = bias.view()}});
  };
  const HostTensor x = normal(DType::kF32, 3, 48, 18);
  CHECK(same_bits(result(x, 0x7f), result(x, 0)));
  CHECK((values_of(result(filled(DType::kF32, {3, 48}, 0), 0x7f)) == std::vector<double>(48, 0)));
}

TEST_CASE("the candidates are few, and have the tile of tokens that fits or is asked for") {
  const auto tilings = [](i64 m, const GemmOptions& options = {}) {
    return tilings_for({.m = m,
                        .n = 7168,
                        .k = 16384,
                        .format = Format::microscaled(kMxFp4),
                        .prepared_for = "sm_90a"},
                       options);
  };
  for (const auto& [m, tokens] :
       {std::pair{1, 8}, {16, 16}, {17, 32}, {64, 64}, {65, 128}, {4096, 128}}) {
    std::set<std::string> names;
    for (const GemmTiling& tiling : tilings(m)) {
      CHECK_EQ(tiling.tile_m, tokens);
      // A tuning table could not tell two of one name apart.
      CHECK(names.insert(to_string(tiling)).second);
    }
    const GemmTiling one_setting{
        .zigzag = false, .band_rows = 2048, .evict_weights = false, .lead = -1};
    CHECK_LE(tilings(m, {.tiling = one_setting}).size(), 16);
    for (const int pinned : {8, 16, 32, 64, 128})
      CHECK_EQ(tilings(m, {.tiling = {.tile_m = pinned}}).at(0).tile_m, pinned);
    CHECK_EQ(tilings(m, {.tiling = {.tile_n = 256}}).at(0).tile_n, 256);
    CHECK_EQ(tilings(m, {.tiling = {.split_k = 4}}).at(0).split_k, 4);
    CHECK_EQ(tilings(m, {.batch_invariant = true}).at(0).split_k, 1);
  }
}

TEST_CASE("bad products are refused by name, as is what a device lacks") {
  const auto refusal =
      [](const char* name,
         const std::function<absl::Status(const DeviceTensor&, const MicroTensor&,
                                          const DeviceTensor&, const Stream&)>& call) {
        const DeviceContext device = must(DeviceContext::open(name));
        return call(must(device.allocate(DType::kBf16, {8, 64})),
                    must(MicroTensor::allocate(device, kMxFp4, {8, 64})),
                    must(device.allocate(DType::kF32, {8, 8})), device.stream());
      };
  const auto with = [&](const char* name, const GemmOptions& options) {
    return refusal(name, [&](auto&, auto& q, auto& d, auto& stream) {
      return microscaled_gemm(q, q, d, stream, options);
    });
  };
  CHECK_REFUSED(with("sim:sm90", {.epilogue = {.gate = Gate::kHalves}}), "need kInterleaved");
  CHECK_REFUSED(with("sim:sm90", {.epilogue = {.gate = Gate::kInterleaved}}), "half of b");
  CHECK_REFUSED(with("sim:sm90", {.epilogue = {.b_scale = TensorRef{}}}), "its own scales");
  CHECK_REFUSED(with("sim:sm90", {.tiling = {.tile_n = 192}}), "which no kernel has here");
  CHECK_REFUSED(with("sim:sm120", {.max_sms = -1}), "max_sms is -1");
  CHECK_REFUSED(with("sim:sm100", {.tiling = {.tile_m = 8}}), "which no kernel has here");
  CHECK_REFUSED(refusal("sim:sm90", [](auto&, auto& q, auto& d,
                                       auto& stream) { return microscaled_gemm(d, q, d, stream); }),
                "a is f32; it must be bf16");
  CHECK_REFUSED(refusal("sim:sm90",
                        [](auto& x, auto& q, auto& d, auto& stream) {
                          return microscaled_gemm(x.view().slice(1, 0, 32), q, d, stream);
                        }),
                "the same K");
  CHECK_REFUSED(refusal("sim:sm90",
                        [](auto& x, auto& q, auto&, auto& stream) {
                          return microscaled_gemm(x, q, x.view().slice(1, 0, 8), stream);
                        }),
                "d overlaps a");
}

}  // namespace
}  // namespace tilepipe::testing
