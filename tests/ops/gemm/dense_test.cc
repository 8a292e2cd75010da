#include <random>
#include <thread>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

// Both kernels, on inputs whose product is exact, so the result must be the rounded reference.
void check_exact(const DeviceContext& device, i64 m, i64 n, i64 k, const Call& call) {
  INFO(m, "x", n, "x", k, " to ", name_of(call.output), ", tile ", to_string(call.options.tiling));
  const HostTensor a = small_integers(DType::kBf16, m, k, 1);
  const HostTensor b = small_integers(DType::kBf16, n, k, 2);
  CHECK(same_values(run_gemm(device, a, b, call), exact_product(a, b, call.output)));
  const HostFp8 qa = scaled_integers(m, k, Fp8Block::k1x128, 3);
  const HostFp8 qb = scaled_integers(n, k, Fp8Block::k128x128, 4);
  CHECK(same_values(run_gemm(device, qa, qb, call), exact_product(qa, qb, call.output)));
}

DEVICE_TEST("every tiling is exact over several waves, ragged in M, N and K") {
  for (const auto& [tile_n, cluster_m] : {std::pair{128, 1}, {192, 2}, {256, 2}})
    check_exact(device, 260, 520, 650, {.options = tiled(tile_n, cluster_m)});
  check_exact(device, 130, 520, 650,
              {.options = {.tiling = {Schedule::kCooperative, 64, 128, 0, 0, 1, 2, 1, false}}});
  check_exact(device, 130, 264, 650, {.options = tiled(64, 1)});
}

DEVICE_TEST("a K shorter than the deferred epilogue still writes every tile") {
  for (const i64 k : {1, 64, 130, 256, 320})
    check_exact(device, 257, 520, k, {.options = tiled(256, 2)});
}

DEVICE_TEST("small batches give the exact integer product in f32") {
  for (const i64 m : {1, 8, 9, 64, 65})
    check_exact(device, m, 192, 192, {.output = DType::kF32, .options = tiled(128, 1)});
  check_exact(device, 130, 260, 192, {.output = DType::kF32, .options = tiled(256, 2)});
}

DEVICE_TEST("the swapped kernel is exact for any tokens, split of K and sharing") {
  for (const i64 m : {1, 9, 16, 37})
    check_exact(device, m, 200, 1100, {.options = swapped(16, 64, 2)});
  // Fewer stages of K than slices, and an output that only threads can write.
  check_exact(device, 5, 131, 300, {.options = swapped(8, 128, 4), .d = {133}});
  check_exact(device, 5, 131, 2100, {.options = swapped(8, 128, 4), .d = {133}});
  check_exact(device, 100, 328, 900, {.options = swapped(128, 128, 2, 2)});
  check_exact(device, 70, 136, 600, {.options = swapped(64, 64, 1), .row_major_scales = true});
}

DEVICE_TEST("constant weights are loaded ahead, with the same result") {
  for (GemmOptions options : {swapped(16, 64, 2), swapped(128, 128, 2, 2)}) {
    options.constant_weights = true;
    for (const i64 k : {128, 7000}) check_exact(device, 11, 264, k, {.options = options});
  }
}

DEVICE_TEST("ping-pong, tall tiles and zigzag are exact for odd and even numbers of tiles") {
  const HostTensor b = small_integers(DType::kBf16, 392, 450, 2);
  for (const GemmTiling& tiling :
       {GemmTiling{Schedule::kPingPong, 128, 128, 0, 0, 2, 1, 1},
        GemmTiling{Schedule::kCooperative, 256, 128, 0, 0, 1, 2, 1, true}}) {
    for (const auto& [m, max_sms] : {std::pair{100, 0}, {520, 0}, {260, 2}}) {
      for (const i64 n : {120, 392}) {
        const HostTensor a = small_integers(DType::kBf16, m, 450, 1);
        const HostTensor rows = part_of(b, 0, 0, n);
        CHECK(same_values(
            run_gemm(device, a, rows, {.options = {.max_sms = max_sms, .tiling = tiling}}),
            exact_product(a, rows, DType::kBf16)));
      }
    }
  }
}

DEVICE_TEST("operands stored either way come by TMA") {
  const HostTensor b = small_integers(DType::kBf16, 192, 192, 2);
  for (const i64 m : {1, 8, 9, 64, 65}) {
    const HostTensor a = small_integers(DType::kBf16, m, 192, 1);
    CHECK(same_values(
        run_gemm(device, a, b,
                 {.output = DType::kF32, .options = swapped(32, 128, 1), .b = {1, 192}}),
        exact_product(a, b, DType::kF32)));
  }
  const HostTensor a = small_integers(DType::kBf16, 260, 192, 1);
  CHECK(
      same_values(run_gemm(device, a, b, {.options = tiled(192, 2), .a = {1, 264}, .b = {1, 200}}),
                  exact_product(a, b, DType::kBf16)));
}

DEVICE_TEST("8-bit integers sum exactly past 2^24, and the two kinds of FP8 mix") {
  std::mt19937_64 random(5);
  const HostTensor a = matrix_of(DType::kI8, 20, 2000,
                                 [&](i64, i64) { return 127 - static_cast<double>(random() % 9); });
  const HostTensor b = matrix_of(
      DType::kU8, 72, 2000, [&](i64, i64) { return 255 - static_cast<double>(random() % 99); });
  const DeviceTensor left = must(device.upload(a));
  const DeviceTensor right = must(device.upload(b));
  for (const GemmOptions& options : {tiled(128, 1), swapped(32, 64, 2)}) {
    const DeviceTensor d = must(device.allocate(DType::kI32, {20, 72}));
    REQUIRE_OK(gemm(left, right, d, device.stream(), options));
    CHECK(same_values(must(d.download()), must(reference_gemm(a, b))));
  }
  const HostTensor wide = small_integers(DType::kE5m2, 20, 300, 1);
  const HostTensor fine = small_integers(DType::kE4m3, 72, 300, 2);
  CHECK(same_values(run_gemm(device, wide, fine, {.options = swapped(32, 64, 1)}),
                    exact_product(wide, fine, DType::kBf16)));
}

DEVICE_TEST("f32 operands are rounded to tf32, by TMA and by threads alike") {
  const HostTensor a = normal(DType::kF32, 70, 100, 1);
  const HostTensor b = normal(DType::kF32, 72, 100, 2);
  const HostTensor d = run_gemm(device, a, b, {.output = DType::kF32, .options = tiled(128, 1)});
  CHECK(must(check_gemm(must(a.converted(DType::kTf32)), must(b.converted(DType::kTf32)), d,
                        DType::kTf32))
            .passed());
  CHECK(same_bits(run_gemm(device, a, b, {.output = DType::kF32, .b = {1, 73}}), d));
}

DEVICE_TEST("scales for each 1 x 128 of both operands") {
  const HostFp8 a = scaled_integers(140, 650, Fp8Block::k1x128, 3);
  const HostFp8 b = scaled_integers(264, 650, Fp8Block::k1x128, 4);
  for (const GemmOptions& options : {tiled(128, 2), swapped(64, 128, 1)})
    CHECK(same_values(run_gemm(device, a, b, {.options = options}),
                      exact_product(a, b, DType::kBf16)));
}

DEVICE_TEST("FP8 without block scales loses small terms only when asked to") {
  const HostTensor a =
      matrix_of(DType::kE4m3, 1, 4096, [](i64, i64 k) { return k < 128 ? 256 : 1.0 / 16; });
  const HostTensor b = filled(DType::kE4m3, {8, 4096}, 1);
  Call call{.output = DType::kF32, .options = tiled(128, 1)};
  CHECK_EQ(run_gemm(device, a, b, call).get(0), 33016);
  call.options.fast_accumulation = true;
  CHECK_EQ(run_gemm(device, a, b, call).get(0), 32768);
}

DEVICE_TEST("a row that is no multiple of 16 bytes is not overrun") {
  check_exact(device, 6, 33, 64, {.options = tiled(128, 1), .d = {40}});
  check_exact(device, 140, 201, 200, {.options = tiled(128, 1), .d = {1, 141}});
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
  check_exact(device, 260, 392, 700, {.options = tiled(192, 2), .row_major_scales = true});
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
  const Call call{.output = DType::kF16, .options = tiled(128, 1)};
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
  const Call wide{.output = DType::kF32, .options = tiled(256, 2)};
  const Call narrow{.output = DType::kF32, .options = tiled(128, 1)};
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
  CHECK_REFUSED(gemm(a, a, {d.data, DType::kI32, {16, 8}}, stream), "d is i32; it must be bf16");
  CHECK_REFUSED(gemm(a, a, d, stream, {.max_sms = -1}), "max_sms is -1");
  CHECK_REFUSED(gemm(a, a, d, stream, {.workspace = {a.data, 64}}), "the workspace overlaps a");
  CHECK_REFUSED(gemm({a.data, DType::kBf16, {16}}, a, d, stream),
                "a has the shape [16]; it must have 2 dimensions");
  CHECK_REFUSED(gemm({nullptr, DType::kBf16, {16, 16}}, a, d, stream), "a is at");
  CHECK_REFUSED(gemm({a.data, DType::kBf16, {i64{1} << 31, 16}}, a, d, stream),
                "each size must be 0 to");
  CHECK_REFUSED(gemm(a, a, owner.view().slice(1, 8, 24), stream), "d overlaps a");
  CHECK_REFUSED(gemm(a, a, {d.data, DType::kBf16, {16, 16}, {0, 1}}, stream),
                "must not share an address");
  CHECK_REFUSED(gemm(a, a, d, stream, {.tiling = {.tile_n = 100}}), "the tiling is '* *x100x*");
  REQUIRE_OK(gemm(a, a, d, stream));

  const Fp8Tensor rows = must(Fp8Tensor::allocate(device, 16, 256, Fp8Block::k1x128));
  const Fp8Tensor blocks = must(Fp8Tensor::allocate(device, 16, 256, Fp8Block::k128x128));
  const DeviceTensor plain = must(device.allocate(DType::kBf16, {16, 256}));
  CHECK_REFUSED(gemm(rows, plain, d, stream), "a has block scales and b has none");
  CHECK_REFUSED(block_scaled_gemm(blocks, rows, d, stream),
                "a has blocks of 128x128; they must be 1x128");
  CHECK_REFUSED(block_scaled_gemm({rows.view().values, blocks.view().scales}, blocks, d, stream),
                "a.scales has the shape [1, 2]; it must be [16, 2]");
}

}  // namespace
}  // namespace tilepipe::testing
