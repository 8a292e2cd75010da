// The steps between the sums and D.
#include <numbers>

#include <tilepipe/pipeline/epilogue/activations.h>
#include <tilepipe/pipeline/epilogue/requantize.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

double silu(double x) { return x / (1 + std::exp(-x)); }
double gelu(double x) { return x / 2 * std::erfc(-x / std::numbers::sqrt2); }
double gelu_tanh(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

GemmOptions with(GemmOptions options, GemmEpilogue epilogue) {
  options.epilogue = std::move(epilogue);
  return options;
}

TEST_CASE("the activations are within 4e-7 of their argument's size, and keep NaN") {
  const auto check = [](auto function, double (*exact)(double)) {
    double worst = 0;
    for (int i = -30000; i <= 30000; ++i) {
      const float x = std::sinh(static_cast<float>(i) / 5000);
      worst =
          std::max(worst, std::abs(function(x) - exact(x)) / std::max(std::abs(double{x}), 1e-30));
    }
    CHECK_LT(worst, 4e-7);
    CHECK(std::isnan(function(NAN)));
    CHECK_EQ(function(-3e38F), 0);
    CHECK_EQ(function(3e38F), 3e38F);
    CHECK_EQ(function(INFINITY), INFINITY);
  };
  check(Silu{}, silu);
  check(Gelu{}, gelu);
  check(GeluTanh{}, gelu_tanh);
  check(Relu{}, [](double x) { return std::max(x, 0.0); });
}

TEST_CASE("the quick division rounds to the e4m3 of the true one, even beside a tie") {
  std::mt19937_64 random(1);
  int wrong = 0;
  for (int i = 0; i < 20000; ++i) {
    const Fp8Scale scale(std::ldexp(1 + static_cast<float>(random() % (1 << 23)) * 0x1p-23F,
                                    static_cast<int>(random() % 100) - 13));
    const float tie = std::ldexp(static_cast<float>(17 + 2 * (random() % 6)),
                                 static_cast<int>(random() % 15) - 10) *
                      scale.value();
    for (const float x :
         {std::nextafter(tie, 0.0F), tie, -tie, std::nextafter(tie, INFINITY), -0.0F})
      wrong += e4m3::from(scale.divide(x)).bits != e4m3::from(x / scale.value()).bits ? 1 : 0;
  }
  CHECK_EQ(wrong, 0);
}

DEVICE_TEST("scales, alpha, beta, bias, ReLU and a residual compose in their order") {
  constexpr i64 kM = 140;
  const HostTensor a = small_integers(DType::kI8, kM, 200, 1);
  // An odd N, whose columns cannot be loaded in pairs, and an even one.
  for (const auto& [n, tiling] :
       {std::pair{i64{264}, tiled(256, 2)}, {131, tiled(128, 1)}, {264, swapped(64, 64, 2)}}) {
    const HostTensor b = small_integers(DType::kI8, n, 200, 2);
    const HostTensor of_a = small_integers(DType::kF32, kM, 1, 3);
    const HostTensor of_b = small_integers(DType::kF32, 1, n, 4);
    const HostTensor c = small_integers(DType::kF32, kM, n, 5);
    const HostTensor bias = small_integers(DType::kF16, 1, n, 6);
    const HostTensor residual = small_integers(DType::kBf16, kM, n, 7);
    const std::array placed{Placed(device, of_a, {1}), Placed(device, of_b), Placed(device, c),
                            Placed(device, bias), Placed(device, residual)};
    const HostTensor sums = must(reference_gemm(a, b));
    const GemmOptions options = with(tiling, {.a_scale = placed[0].view(),
                                              .b_scale = placed[1].view(),
                                              .alpha = 0.5F,
                                              .beta = -3,
                                              .c = placed[2].view(),
                                              .bias = placed[3].view(),
                                              .activation = Activation::kRelu,
                                              .residual = placed[4].view()});
    CHECK(same_values(run_gemm(device, a, b, {.options = options}),
                      matrix_of(DType::kBf16, kM, n, [&, cols = n](i64 row, i64 col) {
                        const i64 i = row * cols + col;
                        return std::max(sums.get(i) * of_a.get(row) * of_b.get(col) / 2 -
                                            3 * c.get(i) + bias.get(col),
                                        0.0) +
                               residual.get(i);
                      })));
  }
}

DEVICE_TEST("with beta = 0 a C of NaN is not read, and with beta = 1 D is updated in place") {
  const DeviceTensor ones = must(device.upload(filled(DType::kBf16, {64, 64}, 1)));
  const DeviceTensor d = must(device.upload(filled(DType::kBf16, {64, 64}, NAN)));
  REQUIRE_OK(gemm(ones, ones, d, device.stream(), with(tiled(128, 1), {.beta = 0, .c = d})));
  CHECK(same_bits(must(d.download()), filled(DType::kBf16, {64, 64}, 64)));
  REQUIRE_OK(gemm(ones, ones, d, device.stream(), with(tiled(128, 1), {.beta = 1})));
  CHECK(same_bits(must(d.download()), filled(DType::kBf16, {64, 64}, 128)));
}

DEVICE_TEST("per-tensor scales and GELU give FP8 within its rounding") {
  const HostTensor a = normal(DType::kE4m3, 130, 256, 1);
  const HostTensor b = normal(DType::kE4m3, 272, 256, 2);
  const DeviceTensor of_a = must(device.upload(filled(DType::kF32, {}, 0.25)));
  const DeviceTensor of_b = must(device.upload(filled(DType::kF32, {1}, 0.5)));
  const HostTensor sums = run_gemm(device, a, b, {.output = DType::kF32, .options = tiled(128, 1)});
  const HostTensor d = run_gemm(
      device, a, b,
      {.output = DType::kE4m3,
       .options = with(tiled(128, 1),
                       {.a_scale = of_a, .b_scale = of_b, .activation = Activation::kGelu})});
  CHECK(same_bits(d, matrix_of(DType::kE4m3, 130, 272, [&](i64 row, i64 col) {
                    return Gelu{}(static_cast<float>(sums.get(row * 272 + col) / 8));
                  })));
}

// From the sums, with a bias.
HostTensor gated(const HostTensor& sums, const HostTensor& bias, Gate gate,
                 double (*function)(double, double)) {
  const i64 n = sums.shape()[1];
  return matrix_of(DType::kF64, sums.shape()[0], n / 2, [&](i64 row, i64 col) {
    const auto at = [&](i64 i) { return sums.get(row * n + i) + bias.get(i); };
    return gate == Gate::kHalves ? function(at(col), at(col + n / 2))
                                 : function(at(2 * col), at(2 * col + 1));
  });
}

DEVICE_TEST("a gate joins interleaved columns or halves, after the bias") {
  const HostTensor a = normal(DType::kBf16, 70, 72, 1);
  const HostTensor b = normal(DType::kBf16, 400, 72, 2);
  const HostTensor bias = normal(DType::kBf16, 1, 400, 3);
  const HostTensor sums = must(reference_gemm(a, b));
  const Placed left(device, a);
  const Placed right(device, b);
  const Placed biases(device, bias);
  for (const auto& [gate, tiling] : {std::pair{Gate::kInterleaved, tiled(256, 1)},
                                     {Gate::kInterleaved, swapped(32, 128, 1)},
                                     {Gate::kHalves, tiled(128, 2)}}) {
    const bool clamped = tiling.tiling.schedule == Schedule::kSwapped;
    const Placed d(device, filled(DType::kF16, {70, 200}, NAN));
    REQUIRE_OK(
        gemm(left.view(), right.view(), d.view(), device.stream(),
             with(tiling, {.bias = biases.view(),
                           .activation = clamped ? Activation::kClampedSwiglu : Activation::kSilu,
                           .gate = gate})));
    const auto plain = +[](double g, double u) { return silu(g) * u; };
    const auto limited = +[](double g, double u) {
      return silu(1.702 * std::min(g, 7.0)) / 1.702 * (std::clamp(u, -7.0, 7.0) + 1);
    };
    CHECK_LT(relative_error(d.read(), gated(sums, bias, gate, clamped ? limited : plain)), 0x1p-11);
  }
}

DEVICE_TEST("requantising gives the bytes that quantising the f32 result does") {
  const HostFp8 a = quantised(140, 256, Fp8Block::k1x128, 1);
  const Fp8Tensor left = must(Fp8Tensor::upload(device, a));
  for (const auto& [n, gate] : {std::pair{i64{336}, Gate::kNone}, {512, Gate::kHalves}}) {
    const HostFp8 b = quantised(n, 256, Fp8Block::k128x128, 2);
    HostTensor wide = run_gemm(device, a, b, {.output = DType::kF32, .options = tiled(128, 1)});
    GemmOptions options = tiled(256, 2);
    if (gate != Gate::kNone) {
      options.epilogue = {.activation = Activation::kSilu, .gate = gate};
      wide = must(gated(wide, filled(DType::kF32, {n}, 0), gate, [](double g, double u) -> double {
                    return Glu<Silu>{}(static_cast<float>(g), static_cast<float>(u));
                  }).converted(DType::kF32));
    }
    const HostFp8 expected = must(reference_quantize_fp8(wide, Fp8Block::k1x128));
    const Fp8Tensor d = must(Fp8Tensor::allocate(device, wide.shape(), Fp8Block::k1x128));
    REQUIRE_OK(gemm(left, must(Fp8Tensor::upload(device, b)), d, device.stream(), options));
    CHECK(same_bits(must(d.download()), expected));
  }
}

DEVICE_TEST("a custom step has members and knows its place, and its errors come back") {
  const HostTensor a = small_integers(DType::kBf16, 20, 64, 1);
  const HostTensor b = small_integers(DType::kBf16, 72, 64, 2);
  const std::string source = R"(
    struct Causal {
      float hidden;
      TILEPIPE_DEVICE float operator()(float x, OutputPoint at) const { return at.col > at.row ? hidden : x; }
    };)";
  const HostTensor sums = must(reference_gemm(a, b));
  for (const float hidden : {-99.0F, 5.0F}) {
    const GemmOptions options =
        with(swapped(16, 64, 1), {.custom = CustomStep::of(source, "Causal", hidden)});
    CHECK(same_values(run_gemm(device, a, b, {.options = options}),
                      matrix_of(DType::kBf16, 20, 72, [&](i64 row, i64 col) {
                        return col > row ? hidden : sums.get(row * 72 + col);
                      })));
  }
  const DeviceTensor x = must(device.upload(a));
  const DeviceTensor d = must(device.allocate(DType::kBf16, {20, 20}));
  CHECK_REFUSED(gemm(x, x, d, device.stream(),
                     {.epilogue = {.custom = CustomStep{"\n#error unfinished", "Causal"}}}),
                "custom_step.h");
}

TEST_CASE("bad epilogues are named") {
  const DeviceContext device = simulator();
  const DeviceTensor owner = must(device.upload(filled(DType::kBf16, {16, 48}, 1)));
  const TensorRef a = owner.view().slice(1, 0, 16);
  const TensorRef d = owner.view().slice(1, 16, 32);
  const auto run = [&](GemmEpilogue epilogue) {
    return gemm(a, a, d, device.stream(), {.epilogue = std::move(epilogue)});
  };
  CHECK_REFUSED(run({.bias = a.slice(0, 0, 1).slice(1, 0, 5)}),
                "bias has the shape [1, 5]; it must be [1] or [16]");
  CHECK_REFUSED(run({.bias = d.slice(0, 0, 1)}), "d overlaps bias");
  CHECK_REFUSED(run({.a_scale = a.slice(0, 0, 1)}), "a_scale is bf16; it must be f32");
  CHECK_REFUSED(run({.beta = 1, .c = a.slice(0, 0, 4)}),
                "c has the shape [4, 16]; it must be [16, 16]");
  CHECK_REFUSED(run({.residual = owner.view().slice(1, 24, 40)}), "d overlaps residual");
  CHECK_REFUSED(run({.gate = Gate::kHalves}), "it must be [16, 8] to match a and half of b");
  CHECK_REFUSED(run({.activation = Activation::kClampedSwiglu}), "there is no gate");
  CHECK_REFUSED(run({.custom = CustomStep{"", "T", std::vector<u8>(65)}}), "65 bytes of members");
}

}  // namespace
}  // namespace tilepipe::testing
