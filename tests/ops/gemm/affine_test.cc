// Products with INT4, int8 and FP8 weights. Each kernel costs a compilation, so a case varies
// several things at once.
#include <random>

#include <tilepipe/ops/formats/affine/reference.h>
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/gemm/fused_reference.h>
#include <tilepipe/ops/gemm/pairing.h>
#include <tilepipe/ops/gemm/planning.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

using enum DType;

constexpr Format kInt4 = Format::affine(kI4, {1, 128}, kBf16);
constexpr Format kInt4WithZeros = Format::affine(kI4, {1, 32}, kBf16, true);
constexpr Format kFp8Rows = Format::affine(kE4m3, Format::kEachRow);
constexpr Format kInt8Rows = Format::affine(kI8, Format::kEachRow);
constexpr Format kFp8Blocks = Format::fp8(Fp8Block::k128x128);

// Every finite code, with scales and zero points that differ from block to block.
HostOperand random_weights(Format format, const Extents& shape, u64 seed) {
  std::mt19937_64 random(seed);
  const AffineRef parts = detail::affine_parts(format, shape);
  HostTensor values = must(HostTensor::zeros(parts.values.dtype, parts.values.shape));
  for (i64 i = 0; i < values.size(); ++i) {
    do {
      values.bytes()[i] = static_cast<u8>(random());
    } while (!(std::abs(values.get(i)) < 4000 &&
               (values.get(i) == 0 || std::abs(values.get(i)) > 1e-3)));
  }
  HostTensor scales = must(HostTensor::zeros(*format.scale, parts.scales.shape));
  for (i64 i = 0; i < scales.size(); ++i)
    scales.set(i, std::ldexp(1 + static_cast<double>(random() % 4096) / 4096,
                             -3 - static_cast<int>(random() % 14)));
  if (format.is_block_fp8())
    return HostOperand(HostFp8{std::move(values), std::move(scales), format.fp8_block()});
  HostAffine weights{parts.element, parts.block, std::move(values), std::move(scales), {}, parts.k};
  if (format.zero_points) {
    weights.zero_points = must(HostTensor::zeros(kI8, parts.scales.shape));
    for (u8& zero : weights.zero_points->bytes()) zero = static_cast<u8>(random());
  }
  return HostOperand(std::move(weights));
}

HostTensor product(const DeviceContext& device, const GemmOperand& a, const GemmOperand& b,
                   const GemmOptions& options = {}) {
  const i64 cols = b.values.rows() / (options.epilogue.gate == Gate::kNone ? 1 : 2);
  const Placed d(device, filled(kF32, {a.values.rows(), cols}, NAN));
  REQUIRE_OK(gemm(a, b, d.view(), device.stream(), options));
  return d.read();
}

void check_product(const HostProduct& given, const HostTensor& d) {
  const GemmCheck check = must(check_gemm(given, d));
  CHECK_LE(check.error, check.bound);
}

// Times the identity, each result is one weight.
void check_unpacking(const DeviceContext& device, Format format, DType tokens, bool prepared,
                     const GemmTiling& tiling = {.tile_m = 64, .tile_n = 64, .split_k = 1}) {
  INFO(name_of(format), " by ", name_of(tokens), prepared ? ", prepared" : "");
  constexpr i64 kRows = 131;
  constexpr i64 kCols = 645;
  const HostOperand weights = random_weights(format, {kRows, kCols}, 1);
  const DeviceOperand b = must(prepared ? DeviceOperand::upload_weights(device, weights)
                                        : DeviceOperand::upload(device, weights));
  CHECK_EQ(b.view().packed.has_value(), prepared);
  const auto column = [](i64 row) { return row < 128 ? row : 128 + (row - 128) * 12; };
  const Placed a(device,
                 matrix_of(tokens, 172, kCols, [&](i64 i, i64 j) { return j == column(i); }));
  const HostTensor exact = must(reference_unpack(weights.view().as_affine(), tokens));
  CHECK(same_values(
      product(device, a.view(), b, {.tiling = tiling}),
      matrix_of(kF32, 172, kRows, [&](i64 i, i64 j) { return exact.get(j * kCols + column(i)); })));
  // The two roundings, of the scale and of the product.
  CHECK_LE(relative_error(exact, must(weights.dequantized())), tokens == kBf16 ? 0x1p-8 : 0x1p-11);
}

HOPPER_TEST("every code unpacks to its rounded weight, stored or prepared") {
  check_unpacking(device, kInt4, kBf16, false);
  check_unpacking(device, kInt4WithZeros, kBf16, true);
  check_unpacking(device, Format::affine(kI8, {1, 256}, kF16, true), kF16, false);
  check_unpacking(device, kFp8Rows, kBf16, false);
  check_unpacking(device, kFp8Blocks, kF16, false, {.tile_m = 64, .tile_n = 256});
}

TEST_CASE("so does every scheme, by either type of tokens" * doctest::test_suite("exhaustive")) {
  for (const DeviceContext& device : both_simulators("sm90")) {
    for (const DType tokens : {kBf16, kF16}) {
      for (const Format format :
           {kInt4, kInt4WithZeros, Format::affine(kI4, {1, 16}, kF16),
            Format::affine(kI4, Format::kEachRow, kF32, true), kInt8Rows,
            Format::affine(kI8, Format::kWholeMatrix), Format::affine(kI8, {1, 64}, kF32, true),
            kFp8Rows, Format::affine(kE5m2, Format::kEachRow), Format::affine(kE5m2, {1, 32}),
            kFp8Blocks, Format::fp8(Fp8Block::k1x128)}) {
        check_unpacking(device, format, tokens, false);
        if (format.element == kI4) check_unpacking(device, format, tokens, true);
      }
    }
  }
}

TEST_CASE("every tiling of affine weights agrees with float64" *
          doctest::test_suite("exhaustive")) {
  const DeviceContext device = simulator({.sms = 8});
  const HostProduct given{HostOperand(normal(kBf16, 133, 648, 2)),
                          random_weights(kInt4WithZeros, {300, 648}, 3)};
  const DeviceOperand a = must(DeviceOperand::upload(device, given.a));
  const DeviceOperand b = must(DeviceOperand::upload_weights(device, given.b));
  for (const i64 tokens : {8, 32, 64, 128}) {
    const GemmArguments shape = must(placeholders_for(
        {.m = tokens, .n = 4096, .k = 4096, .format = kInt4WithZeros, .prepared_for = "sm_90a"}));
    for (const GemmCandidate& each :
         must(explain_gemm(shape, simulator({.sms = 132}))).candidates) {
      GemmTiling tiling = each.tiling;
      INFO(to_string(tiling));
      tiling.zigzag = tiling.evict_weights = std::nullopt;
      tiling.lead = std::nullopt;
      tiling.band_rows = 0;
      check_product(given, product(device, a, b, {.tiling = tiling}));
    }
  }
}

HOPPER_TEST("a few tokens agree with float64 when each slice of K goes round the ring") {
  const HostProduct given{HostOperand(normal(kBf16, 7, 4800, 4)),
                          random_weights(kInt4, {130, 4800}, 5)};
  check_product(given, product(device, must(DeviceOperand::upload(device, given.a)),
                               must(DeviceOperand::upload_weights(device, given.b)),
                               {.tiling = {.tile_m = 16, .tile_n = 128, .split_k = 4}}));
}

HOPPER_TEST("parts at any strides give the same bits, as a checkpoint's row-major scales do") {
  const HostTensor x = normal(kBf16, 40, 203, 6);
  const HostOperand weights = random_weights(kInt4WithZeros, {70, 203}, 7);
  const HostAffine& stored = *weights.as<HostAffine>();
  const Placed values(device, stored.values, {102, 1, 1});
  const Placed scales(device, stored.scales, {7});
  const Placed zeros(device, *stored.zero_points, {7});
  const GemmOptions options{.tiling = {.tile_m = 64, .tile_n = 64, .split_k = 1}};
  const HostTensor d =
      product(device, Placed(device, x, {203}).view(),
              AffineRef{kI4, {1, 32}, values.view(), scales.view(), zeros.view(), 203}, options);
  check_product({HostOperand(must(HostTensor::copy_of(x.view()))), weights}, d);
  CHECK(same_bits(d, product(device, Placed(device, x).view(),
                             must(DeviceOperand::upload_weights(device, weights)), options)));
}

HOPPER_TEST("experts have their own scales, with a bias and a gate") {
  const std::vector<i64> counts{3, 0, 21, 9};
  const DeviceTensor on_device = must(device.upload(
      must(HostTensor::of(kI32, {4}, std::vector<double>(counts.begin(), counts.end())))));
  for (const Format format : {kInt4WithZeros, kInt8Rows}) {
    INFO(name_of(format));
    const HostProduct given{HostOperand(normal(kBf16, 33, 200, 8)),
                            random_weights(format, {4, 72, 200}, 9),
                            HostOperand(normal(kBf16, 4, 72, 10)),
                            counts,
                            Activation::kSilu,
                            Gate::kInterleaved};
    const DeviceOperand bias = must(DeviceOperand::upload(device, *given.bias));
    const Placed d(device, filled(kF32, {33, 36}, NAN));
    REQUIRE_OK(grouped_gemm(
        must(DeviceOperand::upload(device, given.a)),
        must(DeviceOperand::upload_weights(device, given.b)), d.view(), {on_device.view()},
        device.stream(),
        {.epilogue = {
             .bias = bias.view().values, .activation = given.activation, .gate = given.gate}}));
    check_product(given, d.read());
  }
}

HOPPER_TEST("two 8-bit operands meet in the tensor cores, and their scales in the epilogue") {
  for (const auto& [of_a, of_b] :
       {std::pair{kInt8Rows, kInt8Rows}, {Format::affine(kE4m3, Format::kWholeMatrix), kFp8Rows}}) {
    const HostProduct given{random_weights(of_a, {9, 272}, 11),
                            random_weights(of_b, {136, 272}, 12)};
    check_product(given, product(device, must(DeviceOperand::upload(device, given.a)),
                                 must(DeviceOperand::upload(device, given.b))));
  }
}

HOPPER_TEST("a NaN among FP8 weights spoils its own row alone") {
  HostAffine weights = must(reference_quantize_affine(filled(kF32, {64, 128}, 1), kFp8Rows));
  weights.values.set(5 * 128 + 77, NAN);
  const HostTensor d = product(device, Placed(device, filled(kBf16, {1, 128}, 1)).view(),
                               must(AffineTensor::upload(device, weights)),
                               {.tiling = {.tile_m = 64, .tile_n = 64, .split_k = 1}});
  for (i64 i = 0; i < d.size(); ++i) CHECK_EQ(std::isnan(d.get(i)), i == 5);
}

TEST_CASE("unpacking affine weights meets no bank twice") {
  const DeviceContext device = simulator({.trace = true, .sms = 4});
  const Placed a(device, normal(kBf16, 8, 512, 13));
  for (const auto& [format, prepared] :
       {std::pair{kInt4, false}, {kInt4WithZeros, true}, {kFp8Rows, false}}) {
    const HostOperand weights = random_weights(format, {128, 512}, 14);
    product(device, a.view(),
            must(prepared ? DeviceOperand::upload_weights(device, weights)
                          : DeviceOperand::upload(device, weights)),
            {.tiling = {.tile_m = 64, .tile_n = 64, .split_k = 1}});
  }
  const std::vector<Timeline> launches = device.take_timelines();
  CHECK_EQ(launches.size(), 3);
  for (const Timeline& launch : launches) {
    CHECK_FALSE(launch.bank_use.empty());
    for (const Timeline::BankUse& use : launch.bank_use) CHECK_EQ(use.conflicts, 0);
  }
}

TEST_CASE("a product says what it lacks for affine operands") {
  const DeviceContext device = simulator();
  const auto refusal = [&](Format a, Format b, const GemmOptions& options = {}) {
    return explain_gemm(
               must(placeholders_for({.m = 8, .n = 64, .k = 192, .format = b, .a_format = a})),
               device, options)
        .status();
  };
  const Format bf16 = Format::plain(kBf16);
  const TensorRef one{bit_cast<void*>(u64{1} << 40), kF32, {1}};
  CHECK_REFUSED(refusal(Format::plain(kF32), kInt4), "a is f32; it must be bf16 or f16");
  CHECK_REFUSED(refusal(bf16, Format::affine(kI4, {1, 48})), "b is int4-group48; a product takes");
  CHECK_REFUSED(refusal(kInt8Rows, kFp8Rows), "no product takes those formats together");
  CHECK_REFUSED(refusal(kInt8Rows, kInt4), "no product takes those formats together");
  CHECK_REFUSED(refusal(bf16, kFp8Rows, {.epilogue = {.b_scale = one}}), "brings its own scales");
  CHECK_REFUSED(refusal(bf16, kInt4, {.epilogue = {.gate = Gate::kHalves}}), "kInterleaved");
  // Values that have lost their scales are not taken for weights.
  CHECK_REFUSED(refusal(bf16, Format::plain(kE4m3)), "b is e4m3; it must be bf16");
  CHECK(can_multiply(bf16, kInt4, "sm_100a"));
  CHECK_FALSE(can_multiply(kInt8Rows, kInt8Rows, "sm_100a"));
  CHECK(must(choose_formats({Format::plain(kF16), kInt4})).a == Format::plain(kF16));
  CHECK(must(choose_formats({bf16, bf16}, kInt4)).a == bf16);
  CHECK(must(choose_formats({bf16, bf16}, kInt8Rows)).a == kInt8Rows);
}

}  // namespace
}  // namespace tilepipe::testing
