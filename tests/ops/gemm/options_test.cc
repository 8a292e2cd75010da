// An option takes effect or is refused, and neither it nor the program's own floating-point modes
// change anything else.
#include <cfenv>
#include <limits>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <absl/cleanup/cleanup.h>

#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/gemm/fused_reference.h>
#include <tilepipe/runtime/module/module.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

DeviceContext simulator_of(const std::string& arch) {
  return must(DeviceContext::open("sim:" + arch, {.sms = 2}));
}

// Every gate sums to 16 and every value to -32, or with a `sign` of -1 the other way about.
HostProduct gated_product(double sign = 1) {
  return {.a = HostOperand(filled(DType::kBf16, {8, 64}, sign)),
          .b = HostOperand(matrix_of(DType::kBf16, 128, 64,
                                     [](i64 row, i64 /*col*/) { return row % 2 ? -0.5 : 0.25; })),
          .activation = Activation::kSilu,
          .gate = Gate::kInterleaved};
}

HostTensor multiplied(const DeviceContext& device, const HostProduct& product) {
  const DeviceTensor d = must(device.allocate(DType::kF32, product.output_shape()));
  REQUIRE_OK(gemm(must(DeviceOperand::upload(device, product.a)),
                  must(DeviceOperand::upload_weights(device, product.b)), d, device.stream(),
                  {.epilogue = {.activation = product.activation,
                                .gate = product.gate,
                                .gate_limit = product.gate_limit,
                                .limit_gate = product.limit_gate}}));
  return must(d.download());
}

void check_limits(const DeviceContext& device) {
  INFO(device.info().name);
  const auto check = [&](double sign, float limit, bool meant, double expected) {
    INFO("the limit is ", limit);
    HostProduct product = gated_product(sign);
    product.gate_limit = limit;
    product.limit_gate = meant;
    const HostTensor d = multiplied(device, product);
    CHECK_LT(relative_error(d, filled(DType::kF64, d.shape(), expected)), 1e-5);
    CHECK_LT(must(check_gemm(product, d)).error, 1e-5);
  };
  const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
  check(1, 10, false, -99.9955);
  check(1, 7, false, -512);
  check(1, 7, true, silu(7) * -7);
  check(-1, 10, false, silu(-16) * 10);
}

DEVICE_TEST("a limit applies to SiLU's gate from above, and to its value on both sides") {
  check_limits(device);
}

TEST_CASE("Blackwell limits a gate too") { check_limits(simulator_of("sm120")); }

TEST_CASE("a limit that cannot take effect is refused") {
  const DeviceContext device = simulator();
  const DeviceTensor a = must(device.upload(filled(DType::kBf16, {16, 16}, 1)));
  const DeviceTensor d = must(device.allocate(DType::kF32, {16, 16}));
  const auto run = [&](const GemmEpilogue& epilogue) {
    return gemm(a, a, d, device.stream(), {.epilogue = epilogue});
  };
  CHECK_REFUSED(run({.gate_limit = 10}), "gate_limit is 10, but there is no gate");
  CHECK_REFUSED(run({.limit_gate = true}), "gate_limit is 7, but there is no gate");
  for (const float limit : {0.0F, -1.0F, NAN})
    CHECK_REFUSED(run({.gate = Gate::kHalves, .gate_limit = limit}), "it must be positive");
}

TEST_CASE("tiny and huge NVFP4 operands are as accurate as any, on every architecture") {
  const auto operand = [](const DeviceContext& device, i64 rows, u64 seed, double size) {
    const HostTensor x = normal(DType::kF32, rows, 128, seed);
    const HostOperand scaled(matrix_of(
        DType::kF32, rows, 128, [&](i64 row, i64 col) { return size * x.get(row * 128 + col); }));
    return must(convert(scaled, Format::microscaled(MicroFormat::kNvFp4), device));
  };
  const DeviceContext hopper = simulator();
  for (const auto& [of_a, of_b] :
       {std::pair{1.0, 1.0}, {1e-19, 1e-19}, {2e18, 2e18}, {1e-33, 1e33}, {1e33, 1e-33}}) {
    const HostProduct product{operand(hopper, 8, 1, of_a), operand(hopper, 64, 2, of_b)};
    for (const char* arch : {"sm90", "sm100", "sm120"}) {
      INFO(std::string(arch), ": a is near ", of_a, " and b near ", of_b);
      CHECK_LT(must(check_gemm(product, multiplied(simulator_of(arch), product))).error, 5e-7);
    }
  }
}

// What this thread's arithmetic shows of its modes.
std::vector<u64> signs_of_modes() {
  const volatile float least = std::numeric_limits<float>::denorm_min();
  const volatile float third = 3;
  const volatile long double step = 0x1p-60L;
  return {bit_cast<u32>(least * 2), bit_cast<u32>(1 / third), 1 + step > 1 ? 1U : 0U};
}

void check_tiny_block(const DeviceContext& device) {
  const HostOperand x(must(HostTensor::of(DType::kF32, {1, 2}, std::vector{0x1p-120, 0x1p-127})));
  const HostOperand q = must(convert(x, Format::microscaled(MicroFormat::kMxFp8), device));
  const auto bytes = q.as<HostMicro>()->values.bytes();
  CHECK_EQ(+bytes[0], 0x70);
  CHECK_EQ(+bytes[1], 0x38);
}

TEST_CASE("loading a module changes no floating-point mode, whatever its flags") {
  const std::vector<u64> before = signs_of_modes();
  const DeviceContext device = simulator();
  const Module module("empty.h", R"(#include <tilepipe/layout/base.h>
    struct Empty {
      struct Params {};
      TILEPIPE_DEVICE static void item(const Params&, tilepipe::i64) {}
    };)");
#ifdef __x86_64__
  const char* others = "-Ofast -funsafe-math-optimizations -mpc32";
#else
  const char* others = "-Ofast -funsafe-math-optimizations";
#endif
  for (const char* flags : {"-ffast-math", others}) {
    must(module.kernel(device, "Empty", {.cpu_compiler_flags = flags}));
    CHECK(signs_of_modes() == before);
    check_tiny_block(device);
  }
}

TEST_CASE("the program's own floating-point modes change no result, and stay its own") {
  HostProduct product = gated_product();
  product.a = HostOperand(normal(DType::kBf16, 8, 64, 1));
  product.b = HostOperand(normal(DType::kBf16, 128, 64, 2));
  const HostTensor usual = multiplied(simulator(), product);
  const double error = must(check_gemm(product, usual)).error;
  std::fenv_t saved{};
  std::fegetenv(&saved);
  const absl::Cleanup restore = [&] { std::fesetenv(&saved); };
  std::fesetround(FE_DOWNWARD);
#ifdef __x86_64__
  _mm_setcsr(_mm_getcsr() | 0x8040);  // Subnormal results and operands are zeros.
#endif
  const std::vector<u64> own = signs_of_modes();
  for (const DeviceContext& device : both_simulators("sm90", {.sms = 4, .host_threads = 3})) {
    CHECK(same_bits(multiplied(device, product), usual));
    check_tiny_block(device);
  }
  CHECK_EQ(must(check_gemm(product, usual)).error, error);
  CHECK(signs_of_modes() == own);
}

}  // namespace
}  // namespace tilepipe::testing
