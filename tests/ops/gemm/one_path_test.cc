// What every format gets on every architecture: experts, batches and fused steps, and a choice of
// kernel that can be explained, listed and tuned.
#include <tilepipe/ops/formats/convert.h>
#include <tilepipe/ops/formats/microscaled/reference.h>
#include <tilepipe/ops/gemm/detail/plan.h>
#include <tilepipe/ops/gemm/detail/problem.h>
#include <tilepipe/ops/gemm/fused_reference.h>
#include <tilepipe/ops/gemm/pairing.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

constexpr Format kBf16 = Format::plain(DType::kBf16);
constexpr Format kF16 = Format::plain(DType::kF16);
constexpr Format kMxFp8 = Format::microscaled(MicroFormat::kMxFp8);
constexpr Format kMxFp4 = Format::microscaled(MicroFormat::kMxFp4);
constexpr Format kNvFp4 = Format::microscaled(MicroFormat::kNvFp4);
constexpr FormatPair kBlackwellPairs[] = {{kBf16, kBf16},   {kF16, kF16},     {kMxFp8, kMxFp8},
                                          {kMxFp4, kMxFp4}, {kNvFp4, kNvFp4}, {kMxFp8, kMxFp4},
                                          {kMxFp4, kMxFp8}};

// Neighbouring rows, blocks and matrices differ in size, so that a wrong scale shows.
HostOperand random_operand(Format format, const Extents& shape, u64 seed) {
  HostTensor x = must(HostTensor::normal(DType::kF32, shape, seed));
  const i64 k = shape.back();
  const i64 matrix = k * shape.end()[-2];
  for (i64 i = 0; i < x.size(); ++i)
    x.set(i, std::ldexp(x.get(i), static_cast<int>((i / k * 3 + i % k / 16) % 4 + i / matrix) - 4));
  if (format.is_plain()) return HostOperand(must(x.converted(format.element)));
  return HostOperand(must(reference_quantize_microscaled(x, *format.micro_format())));
}

void check_result(const HostProduct& product, const HostTensor& d) {
  const GemmCheck check = must(check_gemm(product, d));
  CHECK_LE(check.error, check.bound);
}

DeviceTensor upload_counts(const DeviceContext& device, const std::vector<double>& counts) {
  return must(device.upload(must(HostTensor::of(DType::kI32, {std::ssize(counts)}, counts))));
}

constexpr i64 kN = 272;
constexpr i64 kK = 384;

// The counts end inside tiles, one is 0, and the last rows belong to no expert.
void check_experts(const DeviceContext& device, FormatPair formats, Activation activation,
                   Gate gate, DType output = DType::kBf16) {
  INFO(device.info().name, ": experts of ", name_of(formats.a), " x ", name_of(formats.b));
  const HostProduct product{.a = random_operand(formats.a, {170, kK}, 1),
                            .b = random_operand(formats.b, {3, kN, kK}, 2),
                            .bias = HostOperand(normal(DType::kBf16, 3, kN, 3)),
                            .counts = std::vector<i64>{21, 0, 140},
                            .activation = activation,
                            .gate = gate};
  const DeviceOperand bias = must(DeviceOperand::upload(device, *product.bias));
  const Placed d(device, filled(output, product.output_shape(), -1));
  REQUIRE_OK(grouped_gemm(
      must(DeviceOperand::upload(device, product.a)),
      must(DeviceOperand::upload_weights(device, product.b)), d.view(),
      {upload_counts(device, {21, 0, 140})}, device.stream(),
      {.epilogue = {.bias = bias.view().values, .activation = activation, .gate = gate}}));
  const HostTensor got = d.read();
  check_result(product, got);
  CHECK(same_bits(part_of(got, 0, 161, 170), filled(output, {9, got.shape()[1]}, -1)));
}

// With `masked`, the second matrix has only a few rows.
void check_batch(const DeviceContext& device, FormatPair formats, bool masked) {
  INFO(device.info().name, ": a batch of ", name_of(formats.a), " x ", name_of(formats.b));
  const HostOperand a = random_operand(formats.a, {2, 130, kK}, 4);
  const HostOperand b = random_operand(formats.b, {2, kN, kK}, 5);
  const DeviceOperand left = must(DeviceOperand::upload(device, a));
  const DeviceOperand right = must(DeviceOperand::upload(device, b));
  const DeviceTensor d = must(device.upload(filled(DType::kF32, {2, 130, kN}, -1)));
  const DeviceTensor counts = upload_counts(device, {130, 5});
  const GemmOptions options{.epilogue = {.activation = Activation::kGelu}};
  REQUIRE_OK(masked ? grouped_gemm(left, right, d, {counts, Groups::Layout::kMasked},
                                   device.stream(), options)
                    : gemm(left, right, d, device.stream(), options));
  const HostTensor got = must(d.download());
  for (const i64 i : {0, 1}) {
    const i64 rows = masked && i == 1 ? 5 : 130;
    const HostOperand tokens(part_of(must(must(a.matrix(i)).dequantized()), 0, 0, rows));
    check_result({.a = tokens, .b = must(b.matrix(i)), .activation = Activation::kGelu},
                 part_of(matrix_at(got, i), 0, 0, rows));
    CHECK(same_bits(part_of(matrix_at(got, i), 0, rows, 130),
                    filled(DType::kF32, {130 - rows, kN}, -1)));
  }
}

std::vector<DeviceContext> blackwell_devices() {
  std::vector<DeviceContext> devices = both_simulators("sm100", {.sms = 2});
  for (const DeviceContext& device : both_simulators("sm120", {.sms = 2}))
    devices.push_back(device);
  return devices;
}

TEST_CASE("Blackwell multiplies experts, with a bias and either gate") {
  for (const DeviceContext& device : blackwell_devices()) {
    check_experts(device, {kMxFp8, kMxFp4}, Activation::kClampedSwiglu, Gate::kInterleaved);
    check_experts(device, {kNvFp4, kNvFp4}, Activation::kSilu, Gate::kHalves);
  }
}

TEST_CASE("SM100 loads the scales of a gate's halves by TMA where they are whole atoms") {
  const DeviceContext device = both_simulators("sm100", {.sms = 2}).back();
  const HostProduct product{.a = random_operand(kNvFp4, {300, 256}, 1),
                            .b = random_operand(kNvFp4, {2, 512, 256}, 2),
                            .counts = std::vector<i64>{140, 160},
                            .activation = Activation::kSilu,
                            .gate = Gate::kHalves};
  const DeviceOperand a = must(DeviceOperand::upload(device, product.a));
  const DeviceOperand b = must(DeviceOperand::upload(device, product.b));
  const DeviceTensor d = must(device.allocate(DType::kBf16, product.output_shape()));
  const DeviceTensor counts = upload_counts(device, {140, 160});
  const GemmOptions options{.epilogue = {.activation = product.activation, .gate = product.gate},
                            .tiling = {.tile_n = 256}};
  CHECK_EQ(must(explain_gemm({a, b, d, Groups{counts}}, device, options)).kernel.find("tma_scales"),
           std::string::npos);
  REQUIRE_OK(grouped_gemm(a, b, d, {counts}, device.stream(), options));
  check_result(product, must(d.download()));
}

TEST_CASE("Blackwell multiplies batches, with an activation") {
  for (const DeviceContext& device : blackwell_devices())
    check_batch(device, {kNvFp4, kNvFp4}, false);
}

TEST_CASE("Blackwell does all of that in every format" * doctest::test_suite("exhaustive")) {
  for (const DeviceContext& device : blackwell_devices()) {
    for (const FormatPair& formats : kBlackwellPairs) {
      check_experts(device, formats, Activation::kRelu, Gate::kNone, DType::kF16);
      check_experts(device, formats, Activation::kGeluTanh, Gate::kInterleaved, DType::kF32);
      check_experts(device, formats, Activation::kSilu, Gate::kHalves);
      check_batch(device, formats, formats.a != kMxFp8);
    }
  }
}

// Small integers make every step exact.
TEST_CASE("Blackwell splits K among experts, and has the other steps") {
  const HostTensor a = small_integers(DType::kBf16, 130, 200, 1);
  const HostTensor b = small_integers(DType::kBf16, 136, 200, 2);
  const HostTensor c = small_integers(DType::kF32, 130, 136, 3);
  const HostTensor scales = reshaped(small_integers(DType::kF32, 1, 130, 4), {130});
  const CustomStep step{.source =
                            "struct AddRow { TILEPIPE_DEVICE float operator()(float x, "
                            "tilepipe::OutputPoint at) const {"
                            " return x + static_cast<float>(at.row); } };",
                        .type = "AddRow"};
  for (const DeviceContext& device : blackwell_devices()) {
    INFO(device.info().name);
    const DeviceTensor addend = must(device.upload(c));
    const DeviceTensor a_scale = must(device.upload(scales));
    const DeviceTensor d = must(device.allocate(DType::kF32, {2, 130, 136}));
    REQUIRE_OK(grouped_gemm(must(device.upload(a)), must(device.upload(b)), d,
                            {upload_counts(device, {75, 120}), Groups::Layout::kAlongK},
                            device.stream(),
                            {.epilogue = {.a_scale = a_scale.view(),
                                          .alpha = 2,
                                          .beta = 3,
                                          .c = addend.view(),
                                          .residual = addend.view(),
                                          .custom = step}}));
    const HostTensor got = must(d.download());
    for (const auto& [expert, begin, end] : {std::array{0, 0, 75}, {1, 75, 195}}) {
      const HostTensor sums =
          must(reference_gemm(part_of(a, 1, begin, end), part_of(b, 1, begin, end)));
      CHECK(same_values(matrix_at(got, expert), matrix_of(DType::kF32, 130, 136, [&](i64 i, i64 j) {
                          return 2 * scales.get(i) * sums.get(i * 136 + j) +
                                 4 * c.get(i * 136 + j) + static_cast<double>(i);
                        })));
    }
  }
}

struct Served {
  const char* device;
  GemmShape shape;
};

std::vector<Served> one_of_each_family() {
  const auto shape = [](Format b, std::optional<Format> a = {}) {
    return GemmShape{.m = 16, .n = 256, .k = 512, .format = b, .a_format = a};
  };
  return {{"sim:sm90", shape(Format::fp8(Fp8Block::k128x128))},
          {"sim:sm90", shape(Format::sparse(DType::kBf16))},
          {"sim:sm90", shape(kMxFp4)},
          {"sim:sm100", shape(kMxFp4, kMxFp8)},
          {"sim:sm100", shape(kBf16)},
          {"sim:sm120", shape(kNvFp4, kNvFp4)}};
}

TEST_CASE("each family's kernel is explained and listed alike") {
  for (const auto& [name, shape] : one_of_each_family()) {
    const DeviceContext device = must(DeviceContext::open(name, {.sms = 4}));
    const GemmArguments product = must(placeholders_for(shape));
    const GemmChoice choice = must(explain_gemm(product, device));
    INFO(to_string(choice));
    CHECK_EQ(must(gemm_kernels(product, name, 4)).at(0).type, choice.kernel);
    CHECK_EQ(must(gemm_workspace_bytes(product, device)), 0);
    const GemmTiling last = choice.candidates.back().tiling;
    CHECK(must(explain_gemm(product, device, {.tiling = last})).candidates.at(0).tiling == last);
  }
}

// The planner counts a kernel's shared memory before any compiler has seen its `Smem`.
TEST_CASE("each family's plan has as many stages as fit") {
  for (const auto& [name, shape] : one_of_each_family()) {
    const DeviceContext device = must(DeviceContext::open(name, {.sms = 4}));
    const GemmArguments product = must(placeholders_for(shape));
    const GemmOptions options;
    const detail::GemmProblem problem =
        must(detail::check_call({product.a, product.b, product.d, nullptr, options},
                                device.info().arch, 4))
            .problem;
    GemmConfig config = must(rank_plans(problem))[0].plan.config;
    const KernelSpec spec = kernel_of(problem, config);
    INFO(spec.type);
    const int bytes = must(spec.module.kernel(device, spec.type)).smem_bytes();
    config.blocks_per_sm = 1;
    // The planner aligns a ring to 1 KB, which SM120's narrow swizzles do not need.
    const int slack = problem.family->is_on("sm_120a") ? 1024 : 0;
    CHECK_EQ(stages_that_fit(problem, config, 99, bytes + slack), config.stages);
  }
}

}  // namespace
}  // namespace tilepipe::testing
