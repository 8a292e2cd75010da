// The check of a product, where its reference is 0 or its conversion overflows, and the refusal of
// one that the simulator cannot check.
#include <cmath>

#include <tilepipe/ops/gemm/fused_reference.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

HostOperand operand_of(DType type, const Extents& shape, const std::vector<double>& values) {
  return must(HostOperand::of(HostTensor::of(type, shape, values)));
}

TEST_CASE("where the reference is 0, the check allows the sums' rounding and no more") {
  const HostOperand a = operand_of(DType::kBf16, {1, 4}, {4096, 0x1p-14, -4096, -0x1p-14});
  const HostOperand ones = operand_of(DType::kBf16, {1, 4}, {1, 1, 1, 1});
  const HostOperand zeros = operand_of(DType::kBf16, {1, 4}, {0, 0, 0, 0});
  const HostOperand negatives = operand_of(DType::kBf16, {1, 4}, {-1, -2, -3, -4});
  const auto passes = [](const HostProduct& product, double result) {
    const HostTensor d = filled(DType::kF32, {1, 1}, result);
    const bool fused = must(check_gemm(product, d)).passed();
    if (product.activation == Activation::kNone && !product.bias) {
      CHECK_EQ(must(check_gemm(*product.a.as<HostTensor>(), *product.b.as<HostTensor>(), d,
                               DType::kBf16))
                   .passed(),
               fused);
    }
    return fused;
  };
  // What f32 leaves when it adds them in order.
  CHECK(passes({a, ones}, -0x1p-14));
  CHECK(passes({a, ones, operand_of(DType::kF32, {1}, {0x1p-20})}, 0x1p-20 - 0x1p-14));
  CHECK_FALSE(passes({a, ones}, 0.1));
  CHECK_FALSE(passes({a, ones}, NAN));
  CHECK(passes({zeros, ones}, 0));
  CHECK_FALSE(passes({zeros, ones}, 1e-30));
  const HostProduct rectified{.a = negatives, .b = ones, .activation = Activation::kRelu};
  CHECK(passes(rectified, 0));
  CHECK_FALSE(passes(rectified, 1e-3));
}

TEST_CASE("a conversion fails the check if a finite row in use does not stay finite") {
  const auto check = [](const std::vector<double>& a, const std::vector<double>& b,
                        const std::vector<i64>& counts) {
    const auto product = [&](DType type) {
      return HostProduct{operand_of(type, {2, 2}, a), operand_of(type, {2, 1, 2}, b), {}, counts};
    };
    return check_conversion(product(DType::kF32), product(DType::kF16));
  };
  const std::vector<double> small{1, 2, 3, 65504};
  const std::vector<double> large{1, 2, 3, 1e6};
  REQUIRE_OK(check(small, small, {1, 1}));
  CHECK_REFUSED(check(large, small, {1, 1}),
                "a has 1e+06 at row 1, column 1, which as f16 became inf");
  CHECK_REFUSED(check(small, large, {1, 1}), "b[1] has 1e+06 at row 0, column 1");
  REQUIRE_OK(check(large, large, {1, 0}));
  REQUIRE_OK(check({1, 2, NAN, 1e6}, small, {1, 1}));
}

TEST_CASE("only the experts that have rows count towards the simulator's limit") {
  constexpr i64 kExperts = 1100;  // Of 1 MiB each.
  const DeviceContext device = simulator();
  const DeviceTensor a = must(device.upload(filled(DType::kBf16, {kExperts, 1024}, 0)));
  const DeviceTensor b = must(device.allocate(DType::kBf16, {kExperts, 512, 1024}));
  const DeviceTensor d = must(device.allocate(DType::kBf16, {kExperts, 512}));
  const auto with_counts = [&](double count) {
    const DeviceTensor counts = must(device.upload(filled(DType::kI32, {kExperts}, count)));
    return grouped_gemm(a, b, d, {counts}, device.stream());
  };
  CHECK_REFUSED(with_counts(1), "it would touch at least");
  CHECK_REFUSED(with_counts(1), "checks = false");
  REQUIRE_OK(with_counts(0));
  REQUIRE_OK(simulator({.checks = false}).check_launch_size(u64{1} << 40));
}

}  // namespace
}  // namespace tilepipe::testing
