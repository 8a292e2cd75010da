// The quantisers of the affine formats, and scales that are rounded up in every format.
#include <tilepipe/ops/formats/affine/quantize.h>
#include <tilepipe/ops/formats/affine/reference.h>
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/formats/microscaled/reference.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

using enum DType;

Format called(const char* name) { return format_named(name).value(); }

// Rows of very different sizes, the first all zeros.
HostTensor uneven(const Extents& shape, DType type = kBf16) {
  HostTensor x = must(HostTensor::normal(type, shape, 1));
  for (i64 i = 0; i < x.size(); ++i) {
    const i64 row = i / shape.back();
    x.set(i, row == 0 ? 0 : std::ldexp(x.get(i), static_cast<int>(row * 5 % 19) - 12));
  }
  return x;
}

HostAffine quantized(const DeviceContext& device, const TensorRef& x, Format format,
                     const MicroQuantizeOptions& options = {}) {
  const AffineTensor out = must(AffineTensor::allocate(device, format, x.shape));
  REQUIRE_OK(quantize_affine(x, out, device.stream(), options));
  return must(out.download());
}

void check_same(const HostAffine& got, const HostAffine& expected) {
  CHECK(same_values(got.scales, expected.scales));
  CHECK(same_values(got.values, expected.values));
}

DEVICE_TEST("the affine quantisers give the reference's bytes, with either rule") {
  for (const char* name : {"fp8-row", "fp8-tensor", "int8-row", "int8-tensor", "int4-group32"}) {
    for (const Extents& shape : {Extents{5, 2101}, {2, 3, 64}, {3, 0}}) {
      for (const ScaleRule rule : {ScaleRule::kFloor, ScaleRule::kRoundUp}) {
        INFO(std::string(name), " ", to_string(shape));
        const HostTensor x = uneven(shape);
        check_same(quantized(device, must(device.upload(x)), called(name), {rule}),
                   must(reference_quantize_affine(x, called(name), rule)));
      }
    }
  }
}

DEVICE_TEST("a row's scale is its largest magnitude over the format's, at any strides") {
  const HostTensor x =
      must(HostTensor::of(kBf16, {2, 3}, std::vector<double>{254, -3, 5, 0, -63.5, 1}));
  const HostAffine q = quantized(device, Placed(device, x, {1, 7, 1}).view(), called("int8-row"));
  CHECK((values_of(q.scales) == std::vector<double>{2, 0.5}));
  CHECK((values_of(q.values) == std::vector<double>{127, -2, 2, 0, -127, 2}));
}

DEVICE_TEST("what is not finite stays visible: as an FP8 value, and as an integer's scale") {
  HostTensor x = filled(kBf16, {3, 40}, 2);
  x.set(1, NAN);
  x.set(45, -INFINITY);
  const DeviceTensor uploaded = must(device.upload(x));
  for (const char* name : {"fp8-row", "int8-row", "int8-tensor"}) {
    const HostTensor back = must(dequantize(quantized(device, uploaded, called(name))));
    const auto spoiled =
        std::ranges::count_if(values_of(back), [](double y) { return std::isnan(y); });
    CHECK_EQ(spoiled, called(name).element == kE4m3       ? 2
                      : called(name).scale_block.row == 1 ? 80
                                                          : 120);
    CHECK((std::isnan(back.get(1)) && std::isnan(back.get(45))));
  }
}

DEVICE_TEST("a given scale is kept, and larger values clamp") {
  const HostOperand x(must(HostTensor::of(kBf16, {1, 3}, std::vector<double>{1, -100, 100})));
  const HostOperand q = must(convert(x, called("int8-tensor"), device, {.tensor_scale = 0.5}));
  CHECK((values_of(must(q.dequantized())) == std::vector<double>{1, -64, 63.5}));
}

DEVICE_TEST("the kernel dequantises as the host does, with zero points and with blocks") {
  const HostTensor x = uneven({2, 130, 267}, kF32);
  HostAffine grouped = must(reference_quantize_affine(x, Format::affine(kI4, {1, 12}, kF16)));
  grouped.zero_points =
      must(must(HostTensor::normal(kF32, grouped.scales.shape(), 2)).converted(kI8));
  for (const HostOperand& stored :
       {HostOperand(std::move(grouped)),
        HostOperand(must(reference_quantize_fp8(x, Fp8Block::k128x128))),
        HostOperand(must(reference_quantize_affine(x, called("fp8-tensor"))))}) {
    const DeviceTensor out = must(device.allocate(kF32, x.shape()));
    REQUIRE_OK(dequantize(must(DeviceOperand::upload(device, stored)), out, device.stream()));
    CHECK(same_bits(must(out.download()), must(must(stored.dequantized()).converted(kF32))));
  }
}

DEVICE_TEST("rounding scales up makes FP8's powers of two, and keeps NVFP4 from clamping") {
  const HostOperand x(uneven({130, 200}));
  const HostTensor& plain = *x.as<HostTensor>();
  for (const Fp8Block block : {Fp8Block::k1x128, Fp8Block::k128x128}) {
    const HostOperand q = must(convert(x, Format::fp8(block), device, {ScaleRule::kRoundUp}));
    CHECK(same_bits(*q.as<HostFp8>(),
                    must(reference_quantize_fp8(plain, block, ScaleRule::kRoundUp))));
    for (const double scale : values_of(q.as<HostFp8>()->scales))
      CHECK_EQ(scale, std::exp2(std::ilogb(scale)));
  }
  // 6.3 / 6 rounds to the scale 1, and up to 1.125.
  const HostOperand block(filled(kBf16, {1, 16}, 6.3));
  for (const auto& [rule, scale] :
       {std::pair{ScaleRule::kFloor, 1.0}, {ScaleRule::kRoundUp, 1.125}})
    CHECK_EQ(
        must(convert(block, called("nvfp4"), device, {rule, 1})).as<HostMicro>()->scales.get(0),
        scale);
  CHECK(same_bits(
      must(must(convert(x, called("nvfp4"), device, {ScaleRule::kRoundUp})).dequantized()),
      must(dequantize(
          must(reference_quantize_microscaled(plain, MicroFormat::kNvFp4, ScaleRule::kRoundUp))))));
}

TEST_CASE("a quantiser refuses an option that means nothing, and parts that disagree") {
  const DeviceContext device = simulator();
  const DeviceTensor x = must(device.upload(filled(kBf16, {4, 64}, 1)));
  const auto into = [&](Format format, const MicroQuantizeOptions& options = {}) {
    return quantize(x, must(DeviceOperand::allocate(device, format, {4, 64})), device.stream(),
                    options);
  };
  for (const char* name : {"fp8-block", "mxfp4", "fp8-row", "sparse"})
    CHECK_REFUSED(into(called(name), {.given_tensor_scale = true}), "a tensor scale is given, but");
  CHECK_REFUSED(into(called("sparse"), {ScaleRule::kRoundUp}), "sparse bf16 has none");
  CHECK_REFUSED(into(called("fp8-tensor"), {ScaleRule::kRoundUp, true}),
                "the one of fp8-tensor is given");
  CHECK_REFUSED(into(Format::affine(kI4, {1, 32}, kBf16, true)), "with no zero points");
  CHECK_REFUSED(
      DeviceOperand::allocate(device, Format::affine(kE4m3, {1, 32}, kF32, true), {4, 64}),
      "only integers");

  const AffineTensor q = must(AffineTensor::allocate(device, called("int4-group32"), {4, 64}));
  AffineRef wrong = q;
  wrong.block.col = 16;
  CHECK_REFUSED(quantize_affine(x, wrong, device.stream()),
                "out.scales has the shape [4, 2]; it must be [4, 4]");
  wrong = q;
  wrong.k = 62;
  CHECK_REFUSED(dequantize_affine(wrong, x, device.stream()), "x.k is 62");
}

}  // namespace
}  // namespace tilepipe::testing
