// Batches and experts.
#include <numeric>

#include <tilepipe/ops/gemm/padding.h>
#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

#include "experts_kernel.h"
#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

using Counts = std::vector<double>;
using Layout = Groups::Layout;

DeviceTensor upload_counts(const DeviceContext& device, const Counts& counts) {
  return must(device.upload(must(HostTensor::of(DType::kI32, {std::ssize(counts)}, counts))));
}

HostFp8 scaled_experts(i64 experts, i64 rows, i64 cols, Fp8Block block) {
  const Extents scales = scale_shape({experts, rows, cols}, block);
  std::mt19937_64 random(9);
  return {reshaped(small_integers(DType::kE4m3, experts * rows, cols, 8), {experts, rows, cols}),
          reshaped(matrix_of(DType::kF32, experts * scales[1], scales[2],
                             [&](i64, i64) { return 1 << random() % 4; }),
                   scales),
          block};
}

// Each expert's rows times its weights, plus its bias, and NaN in all other rows. A masked product
// is the same with each expert `alignment` rows after the one before.
HostTensor expected_rows(const HostTensor& a, const HostTensor& b, const Counts& counts,
                         i64 alignment, bool masked = false, const HostTensor* bias = nullptr) {
  const i64 n = b.shape()[1];
  HostTensor d = filled(DType::kBf16, {a.shape()[0], n}, NAN);
  i64 end = 0;
  for (i64 expert = 0; expert < std::ssize(counts); ++expert) {
    const i64 first = masked ? expert * alignment : round_up(end, alignment);
    end = first + static_cast<i64>(counts[expert]);
    const HostTensor rows = must(reference_gemm(part_of(a, 0, first, end), matrix_at(b, expert)));
    for (i64 i = 0; i < rows.size(); ++i)
      d.set(first * n + i, rows.get(i) + (bias == nullptr ? 0 : bias->get(expert * n + i % n)));
  }
  return d;
}

void check_contiguous(const DeviceContext& device, const Counts& counts, i64 rows, int alignment,
                      const GemmOptions& options) {
  INFO(rows, " rows, aligned to ", alignment, ", ", to_string(options.tiling));
  constexpr i64 kN = 264;
  constexpr i64 kK = 400;
  const i64 experts = std::ssize(counts);
  const DeviceTensor sizes = upload_counts(device, counts);
  const auto run = [&](const GemmOperand& a, const GemmOperand& b) {
    const Placed d(device, filled(DType::kBf16, {rows, kN}, NAN));
    REQUIRE_OK(grouped_gemm(a, b, d.view(), {.counts = sizes, .alignment = alignment},
                            device.stream(), options));
    return d.read();
  };
  const HostTensor a = small_integers(DType::kBf16, rows, kK, 1);
  const HostTensor b =
      reshaped(small_integers(DType::kBf16, experts * kN, kK, 2), {experts, kN, kK});
  CHECK(same_values(run(must(device.upload(a)), must(device.upload(b))),
                    expected_rows(a, b, counts, alignment)));
  const HostFp8 qa = scaled_integers(rows, kK, Fp8Block::k1x128, 3);
  const HostFp8 qb = scaled_experts(experts, kN, kK, Fp8Block::k128x128);
  CHECK(same_values(run(must(Fp8Tensor::upload(device, qa)), must(Fp8Tensor::upload(device, qb))),
                    expected_rows(must(dequantize(qa)), must(dequantize(qb)), counts, alignment)));
}

DEVICE_TEST("contiguous experts may be empty, and padding rows are left alone") {
  for (const GemmOptions& options : {tiled(256, 2), swapped(64, 64, 2)}) {
    check_contiguous(device, {0, 3, 0, 129}, 132 + 128, 1, options);
    check_contiguous(device, {0, 3, 0, 129}, 384 + 128, 128, options);
    check_contiguous(device, {0, 0, 0, 0}, 128, 1, options);
    std::mt19937_64 random(3);
    Counts counts(6);
    for (double& count : counts) count = random() % 3 == 0 ? 0 : static_cast<double>(random() % 90);
    counts.push_back(255);
    check_contiguous(device, counts, static_cast<i64>(std::reduce(counts.begin(), counts.end())), 1,
                     options);
  }
}

// Each matrix stored with its rows or its columns together.
void check_storage_order(const DeviceContext& device, const Counts& counts, DType type,
                         bool a_by_columns, bool b_by_columns, const GemmOptions& options) {
  INFO(name_of(type), " by columns: A ", a_by_columns, ", B ", b_by_columns, ", ",
       to_string(options.tiling));
  constexpr i64 kN = 72;
  constexpr i64 kK = 80;
  const i64 experts = std::ssize(counts);
  const auto rows = static_cast<i64>(std::reduce(counts.begin(), counts.end()));
  const HostTensor a = small_integers(type, rows, kK, 1);
  const HostTensor b = reshaped(small_integers(type, experts * kN, kK, 2), {experts, kN, kK});
  const Placed left(device, a, a_by_columns ? Placement{1, round_up<i64>(rows, 16)} : Placement{});
  const DeviceTensor right = must(
      device.upload(must(HostTensor::copy_of(b_by_columns ? b.view().transposed() : b.view()))));
  const Placed d(device, filled(DType::kBf16, {rows, kN}, NAN));
  REQUIRE_OK(grouped_gemm(left.view(), b_by_columns ? right.view().transposed() : right.view(),
                          d.view(), {upload_counts(device, counts)}, device.stream(), options));
  CHECK(same_values(d.read(), expected_rows(a, b, counts, 1)));
}

DEVICE_TEST("contiguous experts start at any row, in every storage order") {
  check_storage_order(device, {3, 253}, DType::kBf16, true, false, {});
  std::mt19937_64 random(5);
  for (int order = 0; order < 4; ++order) {
    Counts counts(4);
    for (double& count : counts) count = static_cast<double>(1 + random() % 150);
    for (const GemmOptions& options : {tiled(128, 1), GemmOptions{}})
      check_storage_order(device, counts, DType::kBf16, order % 2 == 1, order / 2 == 1, options);
  }
}

TEST_CASE("so do those of every type" * doctest::test_suite("exhaustive")) {
  std::mt19937_64 random(6);
  for (int i = 0; i < 48; ++i) {
    Counts counts(1 + random() % 6);
    for (double& count : counts) count = static_cast<double>(1 + random() % (i % 3 == 0 ? 9 : 200));
    constexpr std::array kTypes{DType::kF16, DType::kE4m3, DType::kTf32};
    check_storage_order(simulator(), counts, kTypes[i / 16], i % 2 == 1, i / 2 % 2 == 1, {});
  }
}

DEVICE_TEST("experts of three rows write only their 33 columns") {
  const HostFp8 a{matrix_of(DType::kE4m3, 6, 64, [](i64 row, i64) { return 1 << row; }),
                  filled(DType::kF32, {6, 1}, 1), Fp8Block::k1x128};
  const HostFp8 b{filled(DType::kE4m3, {2, 33, 64}, 1), filled(DType::kF32, {2, 1, 1}, 1),
                  Fp8Block::k128x128};
  for (const GemmOptions& options : {GemmOptions{}, tiled(128, 1)}) {
    const Placed d(device, filled(DType::kBf16, {6, 33}, NAN), {40});
    REQUIRE_OK(grouped_gemm(must(Fp8Tensor::upload(device, a)), must(Fp8Tensor::upload(device, b)),
                            d.view(), {upload_counts(device, {3, 3})}, device.stream(), options));
    CHECK(same_bits(d.read(),
                    matrix_of(DType::kBf16, 6, 33, [](i64 row, i64) { return 64 << row; })));
  }
}

DEVICE_TEST("masked experts have their own rows and bias, and padding need not be written") {
  const Counts counts{70, 0, 1, 33};
  const HostTensor a = small_integers(DType::kBf16, 4 * 70, 136, 1);
  const HostTensor b = reshaped(small_integers(DType::kBf16, 4 * 136, 136, 2), {4, 136, 136});
  const HostTensor bias = small_integers(DType::kBf16, 4, 136, 3);
  const DeviceTensor tokens = must(device.allocate(DType::kBf16, {4, 70, 136}));
  for (i64 expert = 0; expert < 4; ++expert) {
    const HostTensor rows =
        part_of(a, 0, 70 * expert, 70 * expert + static_cast<i64>(counts[expert]));
    REQUIRE_OK(device.write(tokens.view().slice(0, expert, expert + 1).data, rows.bytes()));
  }
  const DeviceTensor biases = must(device.upload(bias));
  for (GemmOptions options : {tiled(128, 1), swapped(32, 128, 1)}) {
    options.epilogue.bias = biases;
    const DeviceTensor d = must(device.upload(filled(DType::kBf16, {4, 70, 136}, NAN)));
    REQUIRE_OK(grouped_gemm(tokens, must(device.upload(b)), d,
                            {upload_counts(device, counts), Layout::kMasked}, device.stream(),
                            options));
    CHECK(same_values(reshaped(must(d.download()), {280, 136}),
                      expected_rows(a, b, counts, 70, true, &bias)));
  }
}

DEVICE_TEST("clear_padding writes zeros to the rows that no expert has, and to no other") {
  std::mt19937_64 random(4);
  for (int i = 0; i < 24; ++i) {
    const bool masked = i % 3 == 0;
    const int alignment = masked ? 1 : 1 << random() % 4;
    const i64 rows = 1 + static_cast<i64>(random() % (masked ? 6 : 90));
    // Up to more experts than a warp has lanes. A GPU cuts counts that are negative or too large.
    Counts counts(i == 1 ? 0 : 1 + random() % 40);
    for (double& count : counts) count = static_cast<double>(random() % 7) - 2;
    const i64 experts = std::ssize(counts);
    const i64 cols = i % 2 == 0 ? 264 : 5;
    INFO("case ", i);

    const Extents shape = masked ? Extents{experts, rows, cols} : Extents{rows, cols};
    HostTensor expected = filled(DType::kBf16, shape, 0);
    i64 end = 0;
    for (i64 expert = 0; expert < experts; ++expert) {
      const i64 first = masked ? expert * rows : round_up<i64>(end, alignment);
      end = std::min(first + std::max<i64>(static_cast<i64>(counts[expert]), 0),
                     masked ? first + rows : rows);
      for (i64 at = first * cols; at < end * cols; ++at) expected.set(at, 7);
    }
    const DeviceTensor d = must(device.upload(filled(DType::kBf16, shape, 7)));
    const DeviceTensor sizes = upload_counts(device, counts);
    REQUIRE_OK(clear_padding(d, {sizes, masked ? Layout::kMasked : Layout::kContiguous, alignment},
                             device.stream()));
    CHECK(same_values(must(d.download()), expected));
  }
  const DeviceTensor d = must(device.allocate(DType::kBf16, {4, 8}));
  CHECK_REFUSED(clear_padding(d, {upload_counts(device, {1, 2}), Layout::kMasked}, device.stream()),
                "d has the shape [4, 8]");
}

DEVICE_TEST("groups along K give each expert's weight gradient, and can accumulate") {
  const DeviceTensor counts = upload_counts(device, {5, 0, 130, 0});
  // As a backward pass has them: a row for each token, and then padding.
  const DeviceTensor tokens = must(device.upload(
      matrix_of(DType::kBf16, 150, 64, [](i64 row, i64) { return row < 135 ? 1 : NAN; })));
  const TensorRef columns = tokens.view().transposed();
  const DeviceTensor d = must(device.upload(filled(DType::kF32, {4, 64, 64}, NAN)));
  const auto each_is = [&](std::array<double, 4> sums) {
    return same_values(
        reshaped(must(d.download()), {4, 4096}),
        matrix_of(DType::kF32, 4, 4096, [&](i64 expert, i64) { return sums[expert]; }));
  };
  GemmOptions options = tiled(128, 1);
  REQUIRE_OK(
      grouped_gemm(columns, columns, d, {counts, Layout::kAlongK}, device.stream(), options));
  CHECK(each_is({5, 0, 130, 0}));
  options.epilogue.beta = 1;
  REQUIRE_OK(device.write(d.view().data, filled(DType::kF32, {4, 64, 64}, 7).bytes()));
  REQUIRE_OK(
      grouped_gemm(columns, columns, d, {counts, Layout::kAlongK}, device.stream(), options));
  CHECK(each_is({12, 7, 137, 7}));
}

DEVICE_TEST("block-scaled groups along K may begin anywhere") {
  const Counts counts{5, 0, 300, 1, 78};
  const HostFp8 a = scaled_integers(140, 384, Fp8Block::k1x128, 1);
  const HostFp8 b = scaled_integers(136, 384, Fp8Block::k1x128, 2);
  const DeviceTensor d = must(device.allocate(DType::kF32, {5, 140, 136}));
  REQUIRE_OK(grouped_gemm(must(Fp8Tensor::upload(device, a)), must(Fp8Tensor::upload(device, b)), d,
                          {upload_counts(device, counts), Layout::kAlongK}, device.stream(),
                          tiled(128, 2)));
  for (i64 expert = 0, first = 0; expert < 5; first += static_cast<i64>(counts[expert++])) {
    const auto own = [&](const HostFp8& x) {
      return part_of(must(dequantize(x)), 1, first, first + static_cast<i64>(counts[expert]));
    };
    CHECK(same_values(matrix_at(must(d.download()), expert),
                      exact_product(own(a), own(b), DType::kF32)));
  }
}

DEVICE_TEST("a batch may share an operand, and interleave its matrices") {
  const HostTensor a = reshaped(small_integers(DType::kBf16, 7 * 130, 72, 1), {7, 130, 72});
  const HostTensor b = reshaped(small_integers(DType::kBf16, 7 * 40, 72, 2), {7, 40, 72});
  const DeviceTensor owner = must(device.allocate(DType::kBf16, {130, 7, 40}));
  const auto by_head = [](void* data) {
    return TensorRef{data, DType::kBf16, {7, 130, 40}, {40, 280, 1}};
  };
  for (const bool shared : {false, true}) {
    const DeviceTensor right = must(shared ? device.upload(matrix_at(b, 0)) : device.upload(b));
    REQUIRE_OK(gemm(must(device.upload(a)), right, by_head(owner.view().data), device.stream(),
                    tiled(64, 1)));
    const HostTensor stored = must(owner.download());
    const HostTensor d = must(HostTensor::copy_of(by_head(stored.view().data)));
    for (i64 i = 0; i < 7; ++i)
      CHECK(
          same_values(matrix_at(d, i),
                      exact_product(matrix_at(a, i), matrix_at(b, shared ? 0 : i), DType::kBf16)));
  }
}

DEVICE_TEST("a captured quantisation and grouped product follow new counts, and cut bad ones") {
  const Stream stream = must(device.create_stream());
  const DeviceTensor x = must(device.upload(normal(DType::kBf16, 13, 256, 1)));
  const Fp8Tensor q = must(Fp8Tensor::allocate(device, 13, 256, Fp8Block::k1x128));
  const Fp8Tensor b = must(Fp8Tensor::allocate(device, {3, 136, 256}, Fp8Block::k128x128));
  const HostTensor weights = must(HostTensor::normal(DType::kBf16, {3, 136, 256}, 2));
  REQUIRE_OK(quantize_fp8(must(device.upload(weights)), b, device.stream()));
  CHECK(same_bits(must(b.download()), must(reference_quantize_fp8(weights, Fp8Block::k128x128))));
  const DeviceTensor counts = upload_counts(device, {4, 0, 9});
  const Placed d(device, filled(DType::kBf16, {13, 136}, NAN));
  const auto layer = [&] {
    TILEPIPE_RETURN_IF_ERROR(quantize_fp8(x, q, stream));
    return grouped_gemm(q, b, d.view(), {counts}, stream, swapped(64, 64, 2));
  };
  const auto set_counts = [&](const Counts& next) {
    REQUIRE_OK(
        device.write(counts.view().data, must(HostTensor::of(DType::kI32, {3}, next)).bytes()));
  };
  REQUIRE_OK(layer());
  const HostTensor before = d.read();
  const Graph graph = must(stream.capture(layer));
  set_counts({0, 13, 0});
  REQUIRE_OK(stream.launch(graph));
  const HostTensor replayed = d.read();
  REQUIRE_OK(layer());
  CHECK(same_bits(replayed, d.read()));
  CHECK_FALSE(same_bits(replayed, before));
  set_counts({-5, 2147483647, 7});
  REQUIRE_OK(stream.launch(graph));
  CHECK(same_bits(d.read(), replayed));
  CHECK_REFUSED(check_counts({counts}, 13, stream), "counts[0] is -5");
}

DEVICE_TEST("a kernel of one's own can have experts and steps") {
  const Counts counts{70, 0, 9};
  const HostTensor a = small_integers(DType::kBf16, 80, 24, 1);
  const HostTensor b = reshaped(small_integers(DType::kBf16, 3 * 72, 24, 2), {3, 72, 24});
  const HostTensor bias = small_integers(DType::kBf16, 3, 72, 3);
  const HostTensor weights = reshaped(small_integers(DType::kF32, 1, 80, 4), {80});
  const std::array inputs{must(device.upload(a)), must(device.upload(b)), must(device.upload(bias)),
                          must(device.upload(weights)), upload_counts(device, counts)};
  const Placed d(device, filled(DType::kBf16, {80, 72}, NAN));
  Experts::Params p{};
  REQUIRE_OK(bind(device, "a", inputs[0], p.a));
  REQUIRE_OK(bind(device, "b", inputs[1], p.b));
  REQUIRE_OK(bind(device, "d", d.view(), p.d));
  REQUIRE_OK(bind_step("bias", inputs[2], p.bias));
  REQUIRE_OK(bind_step("weights", inputs[3], p.weights));
  CHECK_REFUSED(bind_step("bias", inputs[3], p.bias), "bias is f32; it must be bf16");
  p.schedule = WorkSchedule::over(Experts::kWork, 80, 72, 24, 3);
  p.schedule.counts = {reinterpret_cast<u64>(inputs[4].view().data)};
  REQUIRE_OK(must(load_kernel<Experts>(device)).launch(device.stream(), 3, p));
  const HostTensor sums = expected_rows(a, b, counts, 1, false, &bias);
  CHECK(same_values(d.read(), matrix_of(DType::kBf16, 80, 72, [&](i64 row, i64 col) {
                      return std::pow(std::max(sums.get(row * 72 + col), 0.0), 2) *
                             weights.get(row);
                    })));
}

TEST_CASE("bad groups are named") {
  const DeviceContext device = simulator();
  const Stream stream = device.stream();
  const DeviceTensor a = must(device.upload(filled(DType::kBf16, {8, 16}, 1)));
  const DeviceTensor b = must(device.upload(filled(DType::kBf16, {2, 16, 16}, 1)));
  const DeviceTensor d = must(device.allocate(DType::kBf16, {8, 16}));
  const DeviceTensor two = upload_counts(device, {3, 5});
  CHECK_REFUSED(gemm(a, b, d, stream), "b has the shape [2, 16, 16]; it must be [16, 16]");
  CHECK_REFUSED(grouped_gemm(a, b, d, {upload_counts(device, {1, 1, 1})}, stream),
                "it must be [3, 16, 16]");
  CHECK_REFUSED(grouped_gemm(a, b, d, {upload_counts(device, {3, 6})}, stream),
                "counts[1] is 6, which needs 9 rows; a has 8");
  CHECK_REFUSED(grouped_gemm(a, b, d, {.counts = two, .alignment = 4}, stream), "needs 9 rows");
  CHECK_REFUSED(grouped_gemm(a, b, d, {.counts = two, .alignment = 3}, stream), "alignment is 3");
  CHECK_REFUSED(grouped_gemm(a, b, d, {a}, stream), "counts is bf16; it must be i32");
  CHECK_REFUSED(grouped_gemm(a, b, d, {two, Layout::kMasked}, stream),
                "a has the shape [8, 16]; it must be [2, 8, 16]");
  CHECK_REFUSED(grouped_gemm(a, a, d, {two, Layout::kAlongK}, stream),
                "d has the shape [8, 16]; it must be [2, 8, 8]");
  CHECK_REFUSED(gemm(a, a, TensorRef{d.view().data, DType::kBf16, {2, 8, 8}, {56, 8, 1}}, stream),
                "must not share an address");
}

}  // namespace
}  // namespace tilepipe::testing
