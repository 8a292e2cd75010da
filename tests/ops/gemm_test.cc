#include <random>
#include <thread>

#include <tilepipe/ops/gemm/choice.h>

#include "matrices.h"

namespace tilepipe::testing {
namespace {

HostTensor small_integers(DType type, i64 rows, i64 cols, u64 seed) {
  std::mt19937_64 random(seed);
  return matrix_of(type, rows, cols,
                   [&](i64, i64) { return static_cast<double>(random() % 5) - 2; });
}

// With scales that are powers of two, every sum is exact, and a wrong scale shows.
HostFp8 scaled_integers(i64 rows, i64 cols, Fp8Block block, u64 seed) {
  std::mt19937_64 random(seed);
  const Extents shape = scale_shape(rows, cols, block);
  return {small_integers(DType::kE4m3, rows, cols, seed),
          matrix_of(DType::kF32, shape[0], shape[1], [&](i64, i64) { return 1 << random() % 4; }),
          block};
}

HostFp8 quantised(i64 rows, i64 cols, Fp8Block block, u64 seed) {
  return must(reference_quantize_fp8(normal(DType::kBf16, rows, cols, seed), block));
}

// Both kernels, on inputs whose product is exact, so the result must be the rounded reference.
void check_exact(const DeviceContext& device, i64 m, i64 n, i64 k, const Call& call) {
  INFO(m, "x", n, "x", k, " to ", name_of(call.output), ", tile ", call.options.tile_n,
       ", cluster ", call.options.cluster_m);
  const auto rounded = [&](const HostTensor& a, const HostTensor& b) {
    return values_of(must(must(reference_gemm(a, b)).converted(call.output)));
  };
  const HostTensor a = small_integers(DType::kBf16, m, k, 1);
  const HostTensor b = small_integers(DType::kBf16, n, k, 2);
  CHECK((values_of(run_gemm(device, a, b, call)) == rounded(a, b)));
  const HostFp8 qa = scaled_integers(m, k, Fp8Block::k1x128, 3);
  const HostFp8 qb = scaled_integers(n, k, Fp8Block::k128x128, 4);
  CHECK((values_of(run_gemm(device, qa, qb, call)) ==
         rounded(must(dequantize(qa)), must(dequantize(qb)))));
}

DEVICE_TEST("every tiling is exact over several waves, ragged in M, N and K") {
  for (const int tile_n : {128, 192, 256}) {
    for (const int cluster_m : {1, 2})
      check_exact(device, 260, 520, 650, {.options = {tile_n, cluster_m}});
  }
}

DEVICE_TEST("a K shorter than the deferred epilogue still writes every tile") {
  for (const i64 k : {1, 64, 130, 256, 320})
    check_exact(device, 257, 520, k, {.options = {256, 2}});
}

DEVICE_TEST("small batches give the exact integer product in f32") {
  for (const i64 m : {1, 8, 9, 64, 65})
    check_exact(device, m, 192, 192, {.output = DType::kF32, .options = {128, 1}});
  check_exact(device, 130, 260, 192, {.output = DType::kF32, .options = {256, 2}});
}

DEVICE_TEST("a row that is no multiple of 16 bytes is not overrun") {
  check_exact(device, 6, 33, 64, {.options = {128, 1}, .d = {40}});
  check_exact(device, 140, 201, 200, {.options = {128, 1}, .d = {1, 141}});
}

DEVICE_TEST("seeded strides that TMA cannot address take the slower path") {
  std::mt19937_64 random(7);
  const auto place = [&](i64 rows, i64 cols) {
    const auto extra = static_cast<i64>(random() % 3);
    return random() % 2 == 0 ? Placement{2 * cols + extra, 1 + extra % 2, 1}
                             : Placement{1, rows + extra, 1};
  };
  for (int round = 0; round < 5; ++round) {
    const auto m = static_cast<i64>(1 + random() % 150);
    const auto n = static_cast<i64>(1 + random() % 150);
    const auto k = static_cast<i64>(1 + random() % 300);
    check_exact(device, m, n, k,
                {.a = place(m, k), .b = place(n, k), .d = place(m, n), .row_major_scales = true});
  }
}

DEVICE_TEST("row-major scales work beside operands that come by TMA") {
  check_exact(device, 260, 392, 700, {.options = {192, 2}, .row_major_scales = true});
}

DEVICE_TEST("K = 0 gives zeros, and an empty output is no error") {
  const Call odd{.a = {3}, .b = {3}, .d = {41}, .row_major_scales = true};
  check_exact(device, 5, 33, 0, odd);
  check_exact(device, 0, 33, 3, odd);
  check_exact(device, 5, 0, 3, odd);
}

DEVICE_TEST("ragged scale blocks apply to their own rows and columns") {
  const HostFp8 a{filled(DType::kE4m3, {3, 192}, 1), filled(DType::kF32, {3, 2}, 1),
                  Fp8Block::k1x128};
  const HostFp8 b{filled(DType::kE4m3, {192, 192}, 1),
                  must(HostTensor::of(DType::kF32, {2, 2}, std::array{1.0, 2.0, 4.0, 8.0})),
                  Fp8Block::k128x128};
  CHECK(same_bits(run_gemm(device, a, b), matrix_of(DType::kBf16, 3, 192, [](i64, i64 col) {
                    return col < 128 ? 256 : 1024;
                  })));
}

DEVICE_TEST("small terms survive beside large ones") {
  const HostFp8 a{
      matrix_of(DType::kE4m3, 1, 4096, [](i64, i64 k) { return k < 128 ? 256 : 1.0 / 16; }),
      filled(DType::kF32, {1, 32}, 1), Fp8Block::k1x128};
  const HostFp8 b{filled(DType::kE4m3, {8, 4096}, 1), filled(DType::kF32, {1, 32}, 1),
                  Fp8Block::k128x128};
  CHECK(same_bits(run_gemm(device, a, b, {.output = DType::kF32}),
                  filled(DType::kF32, {1, 8}, 33016)));
}

DEVICE_TEST("zeros quantise to finite scales and multiply to zero") {
  for (const double second_row : {1.0, 0.0}) {
    const HostTensor x =
        matrix_of(DType::kBf16, 2, 256, [&](i64 row, i64) { return row == 0 ? 0 : second_row; });
    const Placed placed(device, x);
    const HostFp8 a = run_quantize(device, placed.view(), Fp8Block::k1x128);
    CHECK_EQ(a.scales.get(0), 1e-4F / 448);
    CHECK_EQ(must(dequantize(a)).get(0), 0);
    const HostTensor expected = matrix_of(
        DType::kBf16, 2, 8, [&](i64 row, i64) { return row == 0 ? 0 : 256 * second_row; });
    const HostTensor ones = filled(DType::kBf16, {8, 256}, 1);
    CHECK(same_bits(run_gemm(device, a, must(reference_quantize_fp8(ones, Fp8Block::k128x128))),
                    expected));
    CHECK(same_bits(run_gemm(device, x, ones), expected));
  }
}

DEVICE_TEST("rows 2^30 elements apart give the bytes that packed rows do") {
  constexpr i64 kStride = (i64{1} << 30) + 128;
  const HostTensor x = normal(DType::kBf16, 3, 256, 1);
  const DeviceBuffer far = must(device.allocate(2 * (2 * kStride + 256)));
  const TensorRef wide{far.data(), DType::kBf16, {3, 256}, {kStride, 1}};
  for (int row = 0; row < 3; ++row)
    REQUIRE_OK(device.write(wide.slice(0, row, row + 1).data, x.bytes().subspan(row * 512, 512)));
  const HostFp8 packed = must(reference_quantize_fp8(x, Fp8Block::k1x128));
  const HostFp8 b = quantised(8, 256, Fp8Block::k128x128, 2);
  const Fp8Tensor weights = must(Fp8Tensor::upload(device, b));

  // The quantised rows, and the output's, lie as far apart, side by side in another buffer.
  const Fp8Tensor scales = must(Fp8Tensor::allocate(device, 3, 256, Fp8Block::k1x128));
  const DeviceBuffer outputs = must(device.allocate(4 * kStride + 1024));
  const Fp8Ref q{{outputs.data(), DType::kE4m3, {3, 256}, {2 * kStride, 1}}, scales.view().scales};
  const TensorRef d{static_cast<u8*>(outputs.data()) + 512, DType::kBf16, {3, 8}, {kStride, 1}};
  const auto read_rows = [&](const TensorRef& from) {
    HostTensor rows = must(HostTensor::zeros(from.dtype, from.shape));
    const size_t bytes = rows.bytes().size() / 3;
    for (int row = 0; row < 3; ++row)
      REQUIRE_OK(
          device.read(rows.bytes().subspan(row * bytes, bytes), from.slice(0, row, row + 1).data));
    return rows;
  };
  REQUIRE_OK(quantize_fp8(wide, q, device.stream()));
  CHECK(same_bits(read_rows(q.values), packed.values));
  REQUIRE_OK(block_scaled_gemm(q, weights, d, device.stream()));
  CHECK(same_bits(read_rows(d), run_gemm(device, packed, b)));
  const HostTensor dense = normal(DType::kBf16, 8, 256, 3);
  REQUIRE_OK(gemm(wide, must(device.upload(dense)), d, device.stream()));
  CHECK(same_bits(read_rows(d), run_gemm(device, x, dense)));
}

DEVICE_TEST("random values stay within the bound in f16 and in FP8") {
  const HostTensor a = normal(DType::kF16, 70, 1000, 1);
  const HostTensor b = normal(DType::kF16, 136, 1000, 2);
  const Call call{.output = DType::kF16, .options = {128, 1}};
  CHECK(must(check_gemm(a, b, run_gemm(device, a, b, call), DType::kF16)).passed());
  const HostFp8 qa = quantised(70, 1000, Fp8Block::k1x128, 3);
  const HostFp8 qb = quantised(136, 1000, Fp8Block::k128x128, 4);
  CHECK(must(check_gemm(must(dequantize(qa)), must(dequantize(qb)), run_gemm(device, qa, qb, call),
                        DType::kE4m3))
            .passed());
}

TEST_CASE("the check fails a result that lacks one product of each sum, or holds a NaN") {
  const HostTensor a = normal(DType::kBf16, 16, 512, 1);
  const HostTensor b = normal(DType::kBf16, 16, 512, 2);
  const auto shorter = [](const HostTensor& x) {
    return must(HostTensor::copy_of(x.view().slice(1, 0, 511)));
  };
  HostTensor d = must(must(reference_gemm(shorter(a), shorter(b))).converted(DType::kBf16));
  CHECK_FALSE(must(check_gemm(a, b, d, DType::kBf16)).passed());
  CHECK_FALSE(must(check_gemm(a, b, d, DType::kE4m3)).passed());
  d = must(must(reference_gemm(a, b)).converted(DType::kBf16));
  CHECK(must(check_gemm(a, b, d, DType::kBf16)).passed());
  d.set(3, NAN);
  CHECK_FALSE(must(check_gemm(a, b, d, DType::kBf16)).passed());
}

// On a GPU this is the comparison of the card with the simulator.
DEVICE_TEST("the bits are the simulator's, whatever the tiling, the SMs, the seed and the batch") {
  const HostTensor a = normal(DType::kBf16, 257, 392, 1);
  const HostTensor b = normal(DType::kBf16, 264, 392, 2);
  const HostFp8 qa = must(reference_quantize_fp8(a, Fp8Block::k1x128));
  const HostFp8 qb = must(reference_quantize_fp8(b, Fp8Block::k128x128));
  const Call wide{.output = DType::kF32, .options = {256, 2}};
  const Call narrow{.output = DType::kF32, .options = {128, 1}};
  const HostTensor dense = run_gemm(device, a, b, wide);
  const HostTensor scaled = run_gemm(device, qa, qb, wide);
  for (const auto& [sms, seed] : {std::pair<int, u64>{device.info().sms, 1}, {2, 2}, {3, 3}}) {
    const DeviceContext other = simulator({.sms = sms, .seed = seed});
    CHECK(same_bits(run_gemm(other, a, b, sms == 3 ? narrow : wide), dense));
    CHECK(same_bits(run_gemm(other, qa, qb, sms == 3 ? narrow : wide), scaled));
  }
  const auto last_row = [](const HostTensor& x) {
    return must(HostTensor::copy_of(x.view().slice(0, 256, 257)));
  };
  CHECK(same_bits(run_gemm(device, last_row(a), b, narrow), last_row(dense)));
  CHECK(
      same_bits(run_gemm(device, {last_row(qa.values), last_row(qa.scales), qa.block}, qb, narrow),
                last_row(scaled)));
}

DEVICE_TEST("threads multiply on their own streams at once") {
  const HostTensor a = small_integers(DType::kBf16, 8, 64, 1);
  const DeviceTensor input = must(device.upload(a));
  std::vector<DeviceTensor> outputs;
  std::array<absl::Status, 3> results;
  std::vector<Stream> streams;
  for (size_t i = 0; i < results.size(); ++i) {
    outputs.push_back(must(device.allocate(DType::kBf16, {8, 8})));
    streams.push_back(must(device.create_stream()));
  }
  {
    std::vector<std::jthread> threads(results.size());
    for (size_t i = 0; i < results.size(); ++i)
      threads[i] =
          std::jthread([&, i] { results[i] = gemm(input, input, outputs[i], streams[i]); });
  }
  for (size_t i = 0; i < results.size(); ++i) {
    REQUIRE_OK(results[i]);
    CHECK((values_of(must(outputs[i].download())) == values_of(must(reference_gemm(a, a)))));
  }
}

TEST_CASE("bad arguments are named") {
  const DeviceContext device = simulator();
  const Stream stream = device.stream();
  const DeviceTensor owner = must(device.upload(filled(DType::kBf16, {16, 32}, 1)));
  const TensorRef a = owner.view().slice(1, 0, 16);
  const TensorRef d = owner.view().slice(1, 16, 32);
  CHECK_REFUSED(gemm(a, a.slice(1, 0, 8), d, stream), "a is [16, 16] and b is [16, 8]");
  CHECK_REFUSED(gemm(a, a, d.slice(0, 0, 4), stream),
                "d has the shape [4, 16]; it must be [16, 16]");
  CHECK_REFUSED(gemm(a, {a.data, DType::kF16, {16, 16}}, d, stream), "b is f16; it must be bf16");
  CHECK_REFUSED(gemm({a.data, DType::kBf16, {16}}, a, d, stream),
                "a has the shape [16]; it must have 2 dimensions");
  CHECK_REFUSED(gemm({nullptr, DType::kBf16, {16, 16}}, a, d, stream), "a is at");
  CHECK_REFUSED(gemm({a.data, DType::kBf16, {i64{1} << 31, 16}}, a, d, stream),
                "each size must be 0 to");
  CHECK_REFUSED(gemm(a, a, owner.view().slice(1, 8, 24), stream), "d overlaps a");
  CHECK_REFUSED(gemm(a, a, {d.data, DType::kBf16, {16, 16}, {0, 1}}, stream),
                "must not share an address");
  CHECK_REFUSED(gemm(a, a, d, stream, {.tile_n = 100}), "tile_n = 100");
  REQUIRE_OK(gemm(a, a, d, stream));

  const Fp8Tensor rows = must(Fp8Tensor::allocate(device, 16, 256, Fp8Block::k1x128));
  const Fp8Tensor blocks = must(Fp8Tensor::allocate(device, 16, 256, Fp8Block::k128x128));
  CHECK_REFUSED(block_scaled_gemm(rows, rows, d, stream), "they must be 1x128 and 128x128");
  CHECK_REFUSED(block_scaled_gemm({rows.view().values, blocks.view().scales}, blocks, d, stream),
                "a.scales has the shape [1, 2]; it must be [16, 2]");
}

TEST_CASE("the choice on 132 SMs is the tiling that was fastest in raw kernels") {
  const auto chosen = [](DType input, i64 m, i64 n) {
    const GemmConfig config = must(detail::choose_gemm({.input = input}, m, n, 132, {}));
    return absl::StrFormat("%d x%d, %d stages", config.tile_n, config.cluster_m, config.stages);
  };
  for (const i64 n : {4096, 7168, 24576, 32768})
    CHECK_EQ(chosen(DType::kE4m3, 4096, n), "256 x2, 4 stages");
  CHECK_EQ(chosen(DType::kE4m3, 4096, 2112), "192 x2, 5 stages");
  for (const i64 size : {2048, 4096, 8192})
    CHECK_EQ(chosen(DType::kBf16, size, size), "256 x2, 4 stages");
  CHECK_EQ(chosen(DType::kBf16, 4096, 14336), "256 x2, 4 stages");
  CHECK_EQ(chosen(DType::kBf16, 16, 4096), "128 x1, 6 stages");
}

}  // namespace
}  // namespace tilepipe::testing
