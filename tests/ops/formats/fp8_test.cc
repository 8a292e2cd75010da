#include <tilepipe/ops/formats/checkpoint.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

constexpr std::array kBlocks{Fp8Block::k1x128, Fp8Block::k128x128};

DEVICE_TEST("quantising gives the reference's bytes for every type and ragged shapes") {
  for (const DType type : {DType::kBf16, DType::kF16, DType::kF32}) {
    for (const Fp8Block block : kBlocks) {
      for (const auto& [rows, cols] : {std::pair{1, 1}, {130, 257}, {64, 384}}) {
        INFO(name_of(type), " ", name_of(block), " ", rows, "x", cols);
        const HostTensor x = normal(type, rows, cols, 5);
        CHECK(same_bits(run_quantize(device, Placed(device, x).view(), block),
                        must(reference_quantize_fp8(x, block))));
      }
    }
  }
}

DEVICE_TEST("a block's largest value becomes 448") {
  const HostTensor x =
      must(HostTensor::of(DType::kF32, {1, 4}, std::array{-896.0, 2.0, 34.0, -0.0}));
  const HostFp8 q = run_quantize(device, Placed(device, x).view(), Fp8Block::k1x128);
  CHECK_EQ(q.scales.get(0), 2);
  // 17 lies halfway between 16 and 18.
  CHECK(same_bits(q.values,
                  must(HostTensor::of(DType::kE4m3, {1, 4}, std::array{-448.0, 1.0, 16.0, -0.0}))));
}

DEVICE_TEST("a transposed view and a slice of columns give the bytes of a contiguous copy") {
  const HostTensor x = normal(DType::kBf16, 5, 512, 1);
  const DeviceTensor whole = must(device.upload(x));
  for (const Fp8Block block : kBlocks) {
    const auto expected = [&](const TensorRef& view) {
      return must(reference_quantize_fp8(must(HostTensor::copy_of(view)), block));
    };
    CHECK(same_bits(run_quantize(device, whole.view().transposed(), block),
                    expected(x.view().transposed())));
    CHECK(same_bits(run_quantize(device, whole.view().slice(1, 128, 384), block),
                    expected(x.view().slice(1, 128, 384))));
    CHECK(same_bits(run_quantize(device, whole.view().slice(1, 3, 200), block),
                    expected(x.view().slice(1, 3, 200))));
  }
}

DEVICE_TEST("quantising writes only its own elements, at any strides") {
  const HostTensor x = normal(DType::kBf16, 7, 131, 1);
  const Placed values(device, filled(DType::kE4m3, {7, 131}, 0), {133, 1, 1});
  const Placed scales(device, filled(DType::kF32, {7, 2}, 0), {3});
  REQUIRE_OK(
      quantize_fp8(Placed(device, x).view(), {values.view(), scales.view()}, device.stream()));
  CHECK(
      same_bits({values.read(), scales.read()}, must(reference_quantize_fp8(x, Fp8Block::k1x128))));
}

DEVICE_TEST("NaN and infinity become NaN, and change no other value") {
  for (const Fp8Block block : kBlocks) {
    HostTensor x = filled(DType::kBf16, {2, 128}, 3);
    x.set(5, NAN);
    x.set(200, -INFINITY);
    const HostTensor back = must(dequantize(run_quantize(device, Placed(device, x).view(), block)));
    for (i64 i = 0; i < back.size(); ++i)
      CHECK((i == 5 || i == 200 ? std::isnan(back.get(i)) : std::abs(back.get(i) - 3) < 1e-6));
  }
}

TEST_CASE("the quantiser names bad arguments") {
  const DeviceContext device = simulator();
  const Fp8Tensor out = must(Fp8Tensor::allocate(device, 4, 128, Fp8Block::k1x128));
  CHECK_REFUSED(quantize_fp8(must(device.allocate(DType::kI8, {4, 128})), out, device.stream()),
                "x is i8; it must be bf16 or f16 or f32");
  CHECK_REFUSED(quantize_fp8(must(device.allocate(DType::kF32, {4, 120})), out, device.stream()),
                "it must be [4, 120] to match x");
  CHECK_REFUSED(
      quantize_fp8({out.view().values.data, DType::kBf16, {4, 128}}, out, device.stream()),
      "out.values overlaps x");
  CHECK_REFUSED(Fp8Tensor::allocate(device, -1, 128, Fp8Block::k1x128), "negative size");
}

TEST_CASE("a written tensor reads back with its block, even with one row") {
  const std::string path = scratch_folder() / "q.safetensors";
  for (const Fp8Block block : kBlocks) {
    for (const i64 rows : {1, 130}) {
      const HostFp8 q = must(reference_quantize_fp8(normal(DType::kF32, rows, 200, 1), block));
      REQUIRE_OK(write_fp8(path, q));
      const TensorFile file = must(TensorFile::open(path));
      CHECK_EQ(file.metadata().at("tilepipe_format_version"), "1");
      CHECK((names_without_scales(file) == std::vector<std::string>{"weight"}));
      const HostFp8 back = must(read_fp8(file, "weight"));
      CHECK((same_bits(back, q) && back.block == block));
    }
  }
}

TEST_CASE("checkpoints may store scales in 16 bits, and other quantised forms are refused") {
  const std::string path = scratch_folder() / "model.safetensors";
  const HostTensor values = filled(DType::kE4m3, {130, 64}, 2);
  const HostTensor scales = filled(DType::kBf16, {2, 1}, 0.5);
  const HostTensor wrong = filled(DType::kF32, {3, 1}, 1);
  REQUIRE_OK(write_safetensors(path, {{"a.weight", &values},
                                      {"a.weight_scale_inv", &scales},
                                      {"b.weight", &values},
                                      {"b.weight_scale", &scales},
                                      {"c.weight", &values},
                                      {"c.weight_scale_inv", &wrong},
                                      {"d.weight", &values}}));
  const TensorFile file = must(TensorFile::open(path));
  CHECK(same_bits(must(dequantize(must(read_fp8(file, "a.weight")))),
                  filled(DType::kF64, {130, 64}, 1)));
  CHECK(must(is_stored_as_fp8(file, "b.weight")));
  CHECK_REFUSED(read_fp8(file, "c.weight"),
                "c.weight_scale_inv has the shape [3, 1]; it must be [2, 1]");
  CHECK_FALSE(must(is_stored_as_fp8(file, "d.weight")));

  REQUIRE_OK(write_safetensors(path, {{"weight", &values}, {"weight_scale_inv", &scales}},
                               {{"tilepipe_format_version", "2"}}));
  CHECK_REFUSED(read_fp8(must(TensorFile::open(path)), "weight"), "version 2");
}

}  // namespace
}  // namespace tilepipe::testing
