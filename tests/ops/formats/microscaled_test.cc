// The quantisers, the layouts of scales, and checkpoints.
#include <cfloat>
#include <fstream>
#include <random>
#include <sstream>

#include <tilepipe/ops/formats/checkpoint.h>
#include <tilepipe/ops/formats/microscaled/quantize.h>
#include <tilepipe/ops/formats/microscaled/reference.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

using enum MicroFormat;
using enum ScaleLayout;

bool same_parts(const HostMicro& a, const HostMicro& b) {
  return a.format == b.format && a.k == b.k && same_bits(a.values, b.values) &&
         same_bits(a.scales, b.scales) && same_bits(a.tensor_scale, b.tensor_scale);
}

// NaN equals NaN, and -0 differs from 0.
bool same_signed_values(const HostTensor& a, const HostTensor& b) {
  return a.shape() == b.shape() &&
         std::ranges::equal(values_of(a), values_of(b), [](double x, double y) {
           return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
         });
}

// One input type for each format, so that few kernels are compiled.
DType floats_for(MicroFormat format) {
  return format == kMxFp8 ? DType::kBf16 : format == kMxFp4 ? DType::kF16 : DType::kF32;
}

struct Recipe {
  MicroFormat format;
  ScaleRule rule = ScaleRule::kFloor;
  std::optional<float> tensor_scale = std::nullopt;
  ScaleLayout layout = kInterleaved;
};

// On the device, after a check that the reference agrees both ways.
HostMicro quantized(const DeviceContext& device, const HostTensor& given, const Recipe& recipe) {
  INFO(name_of(recipe.format), " of ", to_string(given.shape()));
  const HostTensor x = must(given.converted(floats_for(recipe.format)));
  const MicroTensor out =
      must(MicroTensor::allocate(device, recipe.format, x.shape(), recipe.layout));
  if (recipe.tensor_scale) {
    REQUIRE_OK(device.write(out.view().tensor_scale.data,
                            filled(DType::kF32, {1}, *recipe.tensor_scale).bytes()));
  }
  const DeviceTensor floats = must(device.upload(x));
  REQUIRE_OK(quantize_microscaled(floats, out, device.stream(),
                                  {recipe.rule, recipe.tensor_scale.has_value()}));
  HostMicro got = must(out.download());
  CHECK(same_parts(got, must(reference_quantize_microscaled(x, recipe.format, recipe.rule,
                                                            recipe.tensor_scale))));
  REQUIRE_OK(dequantize_microscaled(out, floats, device.stream()));
  CHECK(same_signed_values(
      must(floats.download()),
      must(must(must(dequantize(got)).converted(DType::kF32)).converted(x.dtype()))));
  return got;
}

HostTensor row_of(const std::vector<double>& values) {
  return must(HostTensor::of(DType::kF64, {1, std::ssize(values)}, values));
}

std::vector<double> round_trip(const DeviceContext& device, const std::vector<double>& values,
                               const Recipe& recipe) {
  return values_of(must(dequantize(quantized(device, row_of(values), recipe))));
}

DEVICE_TEST("the quantisers give the reference's bytes at any shape and size of value") {
  std::mt19937 random(6);
  for (const MicroFormat format : kMicroFormats) {
    int round = 0;
    for (const Extents& shape :
         {Extents{37, 288}, {130, 32}, {3, 5, 71}, {2, 1}, {0, 32}, {3, 0}}) {
      HostTensor x = must(HostTensor::normal(DType::kF64, shape, 1));
      // From below the least subnormal to past the largest value.
      const int range = floats_for(format) == DType::kF16 ? 22 : 140;
      for (i64 i = 0, exponent = 0; i < x.size(); ++i) {
        if (i % 32 == 0) exponent = static_cast<i64>(random() % (2 * range)) - range - 4;
        x.set(i,
              std::ldexp(x.get(i), static_cast<int>(format == kNvFp4 ? exponent / 12 : exponent)));
      }
      for (const ScaleRule rule : {ScaleRule::kFloor, ScaleRule::kRoundUp}) {
        quantized(device, x, {format, rule, {}, ++round % 4 < 2 ? kRowMajor : kInterleaved});
      }
    }
  }
}

DEVICE_TEST("NVFP4 rounds the true quotient, also beside a tie and at the ends of f32") {
  const std::array ties{0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0};
  std::mt19937 random(7);
  for (const float whole : {0.0123F, 3.7F, FLT_MIN, 1.1e-30F, 1e35F}) {
    HostTensor x = must(HostTensor::zeros(DType::kF32, {8, 256}));
    for (i64 first = 0; first < x.size(); first += 16) {
      const float divisor = ue4m3{static_cast<u8>(1 + random() % 126)}.to_float() * whole;
      x.set(first, 6 * divisor);
      for (i64 i = 1; i < 16; ++i) {
        const auto tie = static_cast<float>(ties[random() % ties.size()] * divisor);
        x.set(first + i, (i % 2 == 0 ? 1 : -1) *
                             (i % 3 == 0 ? tie : std::nextafter(tie, i % 3 == 1 ? 0 : FLT_MAX)));
      }
    }
    x.set(1, -0.0);
    x.set(17, -FLT_MAX);
    x.set(33, -FLT_TRUE_MIN);
    quantized(device, x, {.format = kNvFp4, .tensor_scale = whole});
  }
  for (const float bad : {0.0F, -1.0F, INFINITY, NAN}) {
    CHECK(std::isnan(round_trip(device, {0, 0}, {.format = kNvFp4, .tensor_scale = bad})[0]));
  }
}

DEVICE_TEST("known blocks get known scales and values") {
  const HostMicro floor = quantized(device, row_of({500, 1}), {kMxFp8});
  const HostMicro up = quantized(device, row_of({500, 1}), {kMxFp8, ScaleRule::kRoundUp});
  CHECK_EQ(floor.scales.get(0), 1);
  CHECK_EQ(must(dequantize(floor)).get(0), 448);
  CHECK_EQ(up.scales.get(0), 2);
  CHECK_EQ(must(dequantize(up)).get(0), 512);
  CHECK((round_trip(device, {7, 0.25, 0.75, 1.25, -1.75, 2.5, 3.5, 5}, {kMxFp4}) ==
         std::vector<double>{6, 0, 1, 1, -2, 2, 4, 4}));
  CHECK((round_trip(device, {7, 1}, {kMxFp4, ScaleRule::kRoundUp}) == std::vector<double>{8, 1}));

  const HostMicro two_level = quantized(device, row_of({5376, -896}), {kNvFp4});
  CHECK_EQ(two_level.tensor_scale.get(0), 2);
  CHECK_EQ(two_level.scales.get(0), 448);
  CHECK_EQ(two_level.values.bytes()[0], 0xa7);
  // A scale that would round to 0 is raised to the least.
  CHECK_EQ(quantized(device, row_of({0.002}), {.format = kNvFp4, .tensor_scale = 1}).scales.get(0),
           0x1p-9);
}

DEVICE_TEST("zeros keep finite scales, and a NaN or an infinity spoils only its block") {
  for (const MicroFormat format : kMicroFormats) {
    for (const double other_row : {1.0, 0.0}) {
      const HostTensor x =
          matrix_of(DType::kF32, 2, 256, [&](i64 row, i64) { return row == 0 ? 0 : other_row; });
      const HostMicro q = quantized(device, x, {format});
      CHECK(std::ranges::all_of(values_of(q.scales), [](double s) { return std::isfinite(s); }));
      CHECK(same_signed_values(must(must(dequantize(q)).converted(DType::kBf16)), x));
    }
    const int block = block_of(format);
    for (const double bad : {NAN, -INFINITY}) {
      const auto ones_but = [&](const std::function<bool(i64, i64)>& hit, double value) {
        return matrix_of(DType::kF32, block, 3 * block,
                         [&](i64 row, i64 col) { return hit(row, col) ? value : 1; });
      };
      const HostMicro q = quantized(
          device, ones_but([&](i64 row, i64 col) { return col == block + row; }, bad), {format});
      CHECK_EQ(q.scales.bytes()[1], format == kNvFp4 ? 0x7f : 0xff);
      CHECK(same_signed_values(must(must(dequantize(q)).converted(DType::kBf16)),
                               ones_but([&](i64, i64 col) { return col / block == 1; }, NAN)));
    }
  }
  CHECK_EQ(quantized(device, row_of({NAN}), {kMxFp4}).values.bytes()[0] >> 4, 0);
}

DEVICE_TEST("views at any strides give a copy's bytes, and padding is written as zeros") {
  const HostTensor x = normal(DType::kF32, 3, 72, 2);
  const HostMicro expected = must(reference_quantize_microscaled(x, kNvFp4));
  const DeviceTensor whole = must(device.allocate(DType::kF32, {1}));
  for (const Placement at : {Placement{}, {1, 3}, {512, 1, 129}}) {
    const Placed from(device, x, at);
    const Placed values(device, filled(DType::kU8, {3, 36}, 0x77), at);
    const Placed scales(device, filled(DType::kU8, {1, 1024}, 0x7f), {0, at.col_stride});
    const MicroRef out{kNvFp4, values.view(), scales.view(), 72, kInterleaved, whole};
    REQUIRE_OK(quantize_microscaled(from.view(), out, device.stream()));
    CHECK(same_bits(values.read(), expected.values));
    HostTensor interleaved = filled(DType::kU8, {1, 1024}, 0);
    const Layout layout = scale_layout(kInterleaved, 3, 5);
    for (int i = 0; i < 15; ++i) interleaved.set(layout(i / 5, i % 5), expected.scales.bytes()[i]);
    CHECK(same_bits(scales.read(), interleaved));

    const Placed plain(device, filled(DType::kUe4m3, {3, 5}, 1), at);
    REQUIRE_OK(convert_scales(out, plain.view(), kRowMajor, device.stream()));
    CHECK(same_bits(plain.read(), expected.scales));
    const Placed again(device, filled(DType::kU8, {1, 1024}, 0x7f));
    REQUIRE_OK(convert_scales({kNvFp4, values.view(), plain.view(), 72, kRowMajor, whole},
                              again.view(), kInterleaved, device.stream()));
    CHECK(same_bits(again.read(), interleaved));
  }
}

DEVICE_TEST("each matrix can have a tensor scale of its own") {
  HostTensor x = filled(DType::kF32, {2, 1, 16}, 2688);
  x.set(20, 4 * 2688);
  const MicroTensor q = must(MicroTensor::allocate(device, kNvFp4, x.shape()));
  const DeviceTensor wholes = must(device.allocate(DType::kF32, {2}));
  MicroRef out = q;
  out.tensor_scale = wholes;
  const DeviceTensor floats = must(device.upload(x));
  REQUIRE_OK(quantize_microscaled(floats, out, device.stream()));
  CHECK((values_of(must(wholes.download())) == std::vector<double>{1, 4}));
  const DeviceTensor second = must(device.allocate(DType::kF32, {1, 16}));
  REQUIRE_OK(dequantize_microscaled(out.matrix(1), second, device.stream()));
  CHECK_EQ(must(second.download()).get(4), 4 * 2688);
}

TEST_CASE("the quantisers run on Blackwell too") {
  for (const char* name : {"sim:sm100", "sim:sm120"}) {
    quantized(must(DeviceContext::open(name, {.sms = 4})), normal(DType::kF32, 3, 80, 3), {kNvFp4});
  }
}

TEST_CASE("the quantisers refuse bad arguments by name") {
  const DeviceContext device = simulator();
  const Stream stream = device.stream();
  const DeviceTensor x = must(device.allocate(DType::kBf16, {4, 64}));
  const MicroTensor q = must(MicroTensor::allocate(device, kNvFp4, {4, 64}));
  const auto with = [&](const std::function<void(MicroRef&)>& change) {
    MicroRef out = q;
    change(out);
    return quantize_microscaled(x, out, stream);
  };
  CHECK_REFUSED(with([](MicroRef& out) { out.k = 60; }), "out.values has the shape [4, 32]");
  CHECK_REFUSED(with([](MicroRef& out) { out.scale_layout = kRowMajor; }), "it must be [4, 4]");
  CHECK_REFUSED(with([](MicroRef& out) { out.tensor_scale = {}; }), "out.tensor_scale");
  CHECK_REFUSED(with([](MicroRef& out) { out.format = kMxFp4; }), "it must be ue8m0");
  CHECK_REFUSED(with([&](MicroRef& out) { out.values.data = x.view().data; }), "overlaps x");
  CHECK_REFUSED(with([](MicroRef& out) { out = out.matrix(0); }), "[N, K] or [E, N, K]");
  CHECK_REFUSED(quantize_microscaled(x.view().slice(0, 0, 3), q, stream), "must be the same");
  CHECK_REFUSED(dequantize_microscaled(q, q.view().values, stream), "out is u8");
  CHECK_REFUSED(convert_scales(q, q.view().scales, kInterleaved, stream), "overlaps");
  CHECK_REFUSED(MicroTensor::allocate(device, kMxFp8, {1, i64{1} << 40}), "K must be 0 to");
  CHECK_REFUSED(micro_format_named("fp4"), "use mxfp8, mxfp4 or nvfp4");
}

GOLDEN_TEST("interleaved scales lie where the records say") {
  const DeviceContext device = simulator();
  std::ifstream file(golden_folder() / "blackwell" / "scale_global.txt");
  std::map<std::array<int, 4>, std::pair<HostTensor, HostTensor>> converted;
  int records = 0;
  for (std::string line; std::getline(file, line);) {
    if (line.empty() || line[0] == '#') continue;
    INFO(line);
    std::istringstream fields(line);
    std::array<int, 4> key{};
    auto& [rows, k, block, batches] = key;
    int total = 0, batch = 0, row = 0;
    fields >> rows >> k >> block >> batches >> total >> batch >> row;
    const MicroFormat format = block == 16 ? kNvFp4 : kMxFp4;
    const int blocks = ceil_div(k, block);
    if (!converted.contains(key)) {
      const Extents shape{batches, rows, k};
      HostMicro host{format, filled(DType::kU8, value_shape(format, shape), 0),
                     filled(DType::kU8, {batches, rows, blocks}, 0), k};
      if (format == kNvFp4) host.tensor_scale = filled(DType::kF32, {1}, 1);
      std::ranges::generate(host.scales.bytes(), std::minstd_rand(1));
      const DeviceTensor out =
          must(device.allocate(DType::kU8, scale_shape(format, shape, kInterleaved)));
      REQUIRE_OK(convert_scales(must(MicroTensor::upload(device, host, kRowMajor)), out,
                                kInterleaved, device.stream()));
      converted[key] = {std::move(host.scales), must(out.download())};
    }
    const auto& [plain, interleaved] = converted[key];
    const Layout layout = scale_layout(kInterleaved, rows, blocks);
    REQUIRE_EQ(interleaved.size(), total);
    int col = 0;
    for (int offset = 0; fields >> offset; ++col) {
      REQUIRE_EQ(batch * layout.size() + layout(row, col), offset);
      REQUIRE_EQ(interleaved.get(offset), plain.get((batch * rows + row) * blocks + col));
    }
    REQUIRE_EQ(col, blocks);
    ++records;
  }
  CHECK_GT(records, 0);
}

TEST_CASE("a written tensor reads back, with its format and its version") {
  const std::string path = scratch_folder() / "written.safetensors";
  for (const MicroFormat format : kMicroFormats) {
    for (const Extents& shape : {Extents{3, 37}, {2, 3, 64}}) {
      const HostQuantized tensor = must(
          reference_quantize_microscaled(must(HostTensor::normal(DType::kF32, shape, 4)), format));
      REQUIRE_OK(write_quantized(path, tensor));
      const TensorFile file = must(TensorFile::open(path));
      CHECK((names_without_scales(file) == std::vector<std::string>{"weight"}));
      CHECK_EQ(file.metadata().at("tilepipe_format"), name_of(format));
      CHECK_EQ(file.metadata().at("tilepipe_format_version"), "1");
      CHECK_EQ(name_of(must(file.read("weight_scale")).dtype()), format == kNvFp4 ? "e4m3" : "u8");
      CHECK(same_parts(std::get<HostMicro>(must(read_quantized(file, "weight")).value()),
                       std::get<HostMicro>(tensor)));
    }
  }
}

TEST_CASE("checkpoints load as they are stored") {
  // Each byte is 1.5 and then -4.
  const HostTensor blocks = filled(DType::kU8, {2, 3, 2, 16}, 0xe3);
  const HostTensor exponents = filled(DType::kU8, {2, 3, 2}, 128);
  const HostTensor packed = filled(DType::kU8, {3, 16}, 0xe3);
  const HostTensor scales = filled(DType::kE4m3, {3, 2}, 8);
  const HostTensor quarter = filled(DType::kF32, {}, 0.25);
  const HostTensor four = filled(DType::kF32, {1}, 4);
  const HostTensor zero = filled(DType::kF32, {1}, 0);
  const HostTensor one_block = filled(DType::kF16, {1, 1}, 2);
  const std::string path = scratch_folder() / "checkpoint.safetensors";
  REQUIRE_OK(write_safetensors(path, {{"experts.down_proj_blocks", &blocks},
                                      {"experts.down_proj_scales", &exponents},
                                      {"mlp1_weight.blocks", &blocks},
                                      {"mlp1_weight.scales", &exponents},
                                      {"opt.weight", &packed},
                                      {"opt.weight_scale", &scales},
                                      {"opt.weight_scale_2", &quarter},
                                      {"opt.input_scale", &four},
                                      {"ct.weight_packed", &packed},
                                      {"ct.weight_scale", &scales},
                                      {"ct.weight_global_scale", &four},
                                      {"ct.input_global_scale", &four},
                                      {"qwen.weight", &scales},
                                      {"qwen.weight_scale_inv", &one_block},
                                      {"plain", &four}}));
  const TensorFile file = must(TensorFile::open(path));
  CHECK_EQ(names_without_scales(file).size(), 6);
  for (const char* name : {"experts.down_proj_blocks", "experts.down_proj", "mlp1_weight.blocks",
                           "mlp1_weight", "opt.weight", "ct.weight_packed", "ct.weight"}) {
    INFO(name);
    const HostMicro tensor = std::get<HostMicro>(must(read_quantized(file, name)).value());
    const HostTensor values = must(dequantize(tensor));
    CHECK_EQ(to_string(values.shape()), tensor.format == kMxFp4 ? "[2, 3, 64]" : "[3, 32]");
    CHECK_EQ(values.get(0), 3);
    CHECK_EQ(values.get(values.size() - 1), -8);
  }
  CHECK(std::holds_alternative<HostFp8>(must(read_quantized(file, "qwen.weight")).value()));
  CHECK_FALSE(must(read_quantized(file, "plain")).has_value());
  CHECK_EQ(must(read_input_scale(file, "opt.weight")).value(), 4);
  CHECK_EQ(must(read_input_scale(file, "ct.weight_packed")).value(), 0.25);
  CHECK_FALSE(must(read_input_scale(file, "qwen.weight")).has_value());

  const auto read = [&](const std::map<std::string, const HostTensor*>& tensors,
                        const Metadata& metadata = {}) {
    REQUIRE_OK(write_safetensors(path, tensors, metadata));
    return read_quantized(must(TensorFile::open(path)), tensors.begin()->first);
  };
  CHECK_REFUSED(read({{"weight", &packed}, {"weight_scale", &scales}}),
                "no tensor 'weight_scale_2'");
  CHECK_REFUSED(read({{"w", &packed}, {"w_scale", &scales}, {"w_global_scale", &zero}}), "finite");
  CHECK_REFUSED(read({{"w", &scales}, {"w_scale", &four}}), "is quantised with 'w_scale'");
  CHECK_REFUSED(read({{"w", &packed}, {"w_scale", &exponents}}), "it must be [3, 1]");
  CHECK_REFUSED(read({{"w_blocks", &packed}, {"w_scales", &exponents}}), "[.., N, K / 32, 16]");
  CHECK_REFUSED(read({{"w_blocks", &blocks}}), "no tensor 'w_scales'");
  CHECK_REFUSED(read({{"weight", &packed}}, {{"tilepipe_format", "mxfp4"}}),
                "has no 'weight_scale'");
  CHECK_REFUSED(
      read({{"blocks", &blocks}, {"scales", &exponents}}, {{"tilepipe_format_version", "2"}}),
      "version 2");
}

}  // namespace
}  // namespace tilepipe::testing
