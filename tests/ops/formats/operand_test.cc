// `Format` and the operand types, the same for every format; and the reference with fused steps.
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/formats/stored/checkpoint.h>
#include <tilepipe/ops/gemm/fused_reference.h>
#include <tilepipe/ops/gemm/pairing.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

constexpr Format kBf16 = Format::plain(DType::kBf16);

Format named(const std::string& name) { return format_named(name).value(); }

TEST_CASE("a format is described by its properties") {
  CHECK(named("nvfp4") == Format{DType::kE2m1, DType::kUe4m3, {1, 16}, true});
  CHECK(named("mxfp8") == Format{DType::kE4m3, DType::kUe8m0, {1, 32}});
  CHECK(named("fp8-block") == Format{DType::kE4m3, DType::kF32, {128, 128}});
  CHECK_EQ(named("mxfp4").packing(), 2);
  CHECK_EQ(name_of(Format::sparse(DType::kF16)), "sparse f16");
  CHECK(named("int4-group64") == Format::affine(DType::kI4, {1, 64}, DType::kBf16));
  CHECK(named("int4-group-asym") == Format::affine(DType::kI4, {1, 128}, DType::kBf16, true));
  for (const char* name : {"fp8-row-asym", "int4", "int4-group0", "int4-group+64", "fp8-row1"})
    CHECK_FALSE(format_named(name).has_value());
  CHECK_EQ(format_names(),
           "bf16, f16, tf32, fp8-block, mxfp8, mxfp4, nvfp4, sparse, fp8-row, fp8-tensor, "
           "fp8-group, int8-row, int8-tensor, int8-group, int4-row or int4-group");
}

TEST_CASE("an operand of each format converts, travels and is stored with no change") {
  const DeviceContext device = simulator();
  const HostOperand x(normal(DType::kBf16, 130, 160, 1));
  for (const auto& [name, format] : kFormats) {
    INFO(name_of(format));
    const HostOperand converted = must(convert(x, format, device, {.prune = format.two_of_four}));
    CHECK(converted.format() == format);
    CHECK(converted.shape() == x.shape());
    const HostTensor numbers = must(converted.dequantized());
    const double bound = format.two_of_four ? 0.4 : format.packing() == 2 ? 0.13 : 0.04;
    CHECK_LT(relative_error(numbers, *x.as<HostTensor>()), bound);
    CHECK(must(convert(converted, format, device)).is_copy_of(converted));

    const HostOperand back = must(must(DeviceOperand::upload(device, converted)).download());
    CHECK(same_bits(must(back.dequantized()), numbers));

    const std::string path = scratch_folder() / "operand.safetensors";
    REQUIRE_OK(write_operand(path, converted));
    const Checkpoint file = must(Checkpoint::open(path));
    CHECK((file.names() == std::vector<std::string>{"weight"}));
    const HostOperand stored = must(file.read("weight"));
    CHECK(stored.format() == format);
    CHECK(same_bits(must(stored.dequantized()), numbers));
  }
}

TEST_CASE("an operand gives each expert's matrix, and refuses what its format lacks") {
  const DeviceContext device = simulator();
  const HostOperand experts(must(HostTensor::normal(DType::kBf16, {2, 8, 160}, 2)));
  for (const char* name : {"bf16", "fp8-block", "nvfp4"}) {
    const HostOperand all = must(convert(experts, named(name), device));
    CHECK((values_of(must(must(all.matrix(1)).dequantized())) ==
           values_of(part_of(must(all.dequantized()), 0, 1, 2))));
    CHECK_REFUSED(all.matrix(2), "the index is 2");
  }
  const HostOperand mx = must(convert(must(experts.matrix(0)), named("mxfp4"), device));
  CHECK_REFUSED(mx.transposed(), "cannot be transposed");
  CHECK_REFUSED(must(DeviceOperand::upload_weights(device, mx)).download(), "prepared");
  CHECK_REFUSED(convert(mx, kBf16, device, {.prune = true}), "bf16 is not sparse");
  CHECK_REFUSED(convert(mx, named("mxfp8"), device, {.tensor_scale = 1}), "mxfp8 has none");
  CHECK_REFUSED(DeviceOperand::allocate(device, named("sparse"), {2, 8, 160}), "[2, 8, 160]");
  CHECK_REFUSED(
      DeviceOperand::allocate(device, Format{DType::kBf16, DType::kUe8m0, {1, 7}}, {8, 8}),
      "bf16 with scales of");
}

TEST_CASE("formats pair up as each architecture multiplies them") {
  CHECK(can_multiply(kBf16, named("mxfp4"), "sm_90a"));
  CHECK(can_multiply(kBf16, named("mxfp4"), "sm_120a"));
  CHECK_FALSE(can_multiply(kBf16, named("sparse"), "sm_120a"));
  CHECK(can_multiply(named("mxfp8"), named("mxfp4"), "sim:sm100"));
  CHECK(can_multiply(named("mxfp4"), named("nvfp4"), "sm_100a"));
  CHECK_FALSE(can_multiply(named("sparse"), named("sparse")));
  CHECK(must(choose_formats({Format::plain(DType::kF32), named("fp8-block")})).a ==
        Format::fp8(Fp8Block::k1x128));
  CHECK_REFUSED(choose_formats({kBf16, kBf16}, {}, named("nvfp4")), "so A must be bf16");
}

TEST_CASE("the reference has experts, a bias and a gate, and fails a wrong result") {
  const auto plain = [](const Extents& shape, const std::vector<double>& values) {
    return HostOperand(must(HostTensor::of(DType::kF32, shape, values)));
  };
  HostProduct product{.a = plain({3, 1}, {1, 2, 100}),
                      .b = plain({2, 4, 1}, {1, -2, 3, 4, 5, 6, -7, 8}),
                      .bias = plain({2, 4}, {1, 1, 1, 1, 0, 0, 0, 0}),
                      .counts = std::vector<i64>{1, 1},
                      .activation = Activation::kRelu,
                      .gate = Gate::kInterleaved};
  const auto passes = [&](const std::vector<double>& d) {
    return must(check_gemm(product, *plain({3, 2}, d).as<HostTensor>())).passed();
  };
  CHECK(passes({2 * -1, 4 * 5, 10 * 12, 0, NAN, NAN}));
  CHECK_FALSE(passes({2 * -1, 4 * 5, 10 * 12, 0.01, 0, 0}));
  product.gate = Gate::kHalves;
  CHECK(passes({2 * 4, 0, 10 * -14, 12 * 16, 0, 0}));
  product.counts = {2, 2};
  CHECK_REFUSED(check_gemm(product, filled(DType::kF32, {3, 2}, 0)), "a count is 2");
}

}  // namespace
}  // namespace tilepipe::testing
