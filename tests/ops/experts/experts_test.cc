// The expert layer against float64, and its promises.
#include <tilepipe/ops/experts/detail/layer.h>

#include "layers.h"

namespace tilepipe::testing {
namespace {

DeviceContext tracing_simulator() { return simulator({.trace = true, .sms = 4}); }

void check_launches(const HostExperts& experts, size_t launches, const BatchShape& shape = {}) {
  DeviceLayer layer(tracing_simulator(), experts);
  const Batch batch = random_batch(experts, shape);
  check_layer(layer.run(batch), experts, batch);
  CHECK_EQ(layer.device.take_timelines().size(), launches);
}

TEST_CASE("bf16 experts in halves take five launches") {
  check_launches(random_experts("bf16"), 5);
}

TEST_CASE("so do FP8 ones") { check_launches(random_experts("fp8-block"), 5); }

TEST_CASE("gpt-oss's experts take four") { check_launches(as_gpt_oss(random_experts("mxfp4")), 4); }

TEST_CASE("each half of NVFP4 experts has its own tensor scale") {
  HostExperts experts = with_two_scales(random_experts("nvfp4"));
  experts.up_bias = with_biases(experts, DType::kF32).up_bias;
  check_launches(experts, 5);
  // The reference is no use if it ignores that scale too.
  const Batch batch = random_batch(experts);
  const HostTensor with_two = expected_of(experts, batch);
  experts.value_tensor_scale.reset();
  CHECK_GT(relative_error(expected_of(experts, batch), with_two), 0.1);
}

TEST_CASE("INT4 experts are unpacked") { check_launches(random_experts("int4-group32"), 5); }

TEST_CASE("rows go by expert and then by choice, with the bytes of quantize_fp8") {
  // The blocks have several rounds of choices each, and most ids are another rank's.
  HostExperts experts = random_experts("fp8-block");
  experts.first_expert = 100;
  Batch batch = random_batch(experts, {.tokens = 300, .top_k = 15, .ids = 1000});
  batch.ids.set(0, 100);
  batch.tokens.set(3, INFINITY);
  batch.tokens.set(130, NAN);
  DeviceLayer layer(simulator(), experts);
  layer.experts.total_experts = 1200;
  const Scratch workspace = layer.workspace_for(300, 15);
  check_layer(layer.run(batch, {{workspace}}), experts, batch);

  std::vector<u8> bytes(workspace.bytes);
  REQUIRE_OK(layer.device.read(bytes, workspace.data));
  const auto parts =
      detail::LayerWorkspace::at(bytes.data(), must(detail::LayerSizes::of(300, 15, layer.experts)),
                                 layer.experts, DType::kBf16);
  const HostFp8 expected = must(reference_quantize_fp8(batch.tokens, Fp8Block::k1x128));
  const HostTensor counts = must(HostTensor::copy_of(parts.counts));
  const auto same_row = [](const TensorRef& all, i64 row, const HostTensor& of_tokens, i64 token) {
    return same_values(must(HostTensor::copy_of(all.slice(0, row, row + 1))),
                       part_of(of_tokens, 0, token, token + 1));
  };
  i64 row = 0;
  for (i64 expert = 0; expert < counts.size(); ++expert) {
    const i64 first = row;
    for (i64 choice = 0; choice < batch.ids.size(); ++choice) {
      if (batch.ids.get(choice) != static_cast<double>(100 + expert)) continue;
      CHECK(same_row(parts.gathered.values, row, expected.values, choice / 15));
      CHECK(same_row(*parts.gathered.scales, row++, expected.scales, choice / 15));
    }
    CHECK_EQ(counts.get(expert), row - first);
  }
  CHECK_GT(row, 30);
}

TEST_CASE("ids outside the rank add nothing, and a token with no other gets zeros") {
  HostExperts experts = random_experts("bf16");
  experts.first_expert = 20;
  Batch batch = random_batch(experts);
  const double aliased = 0x1p32 + 21;  // Its low word is an id of this rank.
  const std::array<double, 12> ids{19, 30, -1, aliased, -0x1p63, 0x1p62, 20, 29, 20, 25, 25, 25};
  for (i64 i = 0; i < std::ssize(ids); ++i) {
    batch.ids.set(i, ids[i]);
    batch.weights.set(i, i < 6 ? NAN : static_cast<double>(i));
  }
  batch.tokens.set(0, NAN);
  DeviceLayer layer(simulator(), experts);
  const HostTensor out = layer.run(batch);
  CHECK(same_bits(part_of(out, 0, 0, 2), filled(DType::kBf16, {2, out.shape()[1]}, 0)));
  check_layer(out, experts, batch);

  layer.experts.first_expert = 40;
  CHECK(same_bits(layer.run(batch), filled(DType::kBf16, out.shape(), 0)));
}

TEST_CASE("the shares of two ranks add up to the whole") {
  const HostExperts experts = random_experts("bf16", {.experts = 20});
  const Batch batch = random_batch(experts, {.ids = 20});
  DeviceLayer layer(simulator(), experts);
  const Experts all = layer.experts;
  const HostTensor whole = layer.run(batch, {.output = DType::kF32});
  HostTensor sum = filled(DType::kF64, whole.shape(), 0);
  for (const i64 first : {0, 10}) {
    layer.experts = {.up = all.up.values.slice(0, first, first + 10),
                     .down = all.down.values.slice(0, first, first + 10),
                     .first_expert = first,
                     .total_experts = 20};
    const HostTensor share = layer.run(batch, {.output = DType::kF32});
    CHECK_GT(relative_error(share, whole), 0.1);
    for (i64 i = 0; i < sum.size(); ++i) sum.set(i, sum.get(i) + share.get(i));
  }
  CHECK_LE(relative_error(sum, whole), 0x1p-22);
}

TEST_CASE("strides, the weights' type and an output over the tokens change no bit") {
  const HostExperts experts = random_experts("bf16");
  Batch batch = random_batch(experts, {.weight_type = DType::kBf16});
  DeviceLayer layer(simulator(), experts);
  const HostTensor usual = layer.run(batch);
  CHECK(same_bits(layer.run(batch, {.wide = {1, 13, 1}, .narrow = {1, 12, 1}}), usual));
  for (const DType type : {DType::kF16, DType::kF32}) {
    batch.weights = must(batch.weights.converted(type));
    CHECK(same_bits(layer.run(batch, {.wide = {.row_stride = 195}}), usual));
  }

  const DeviceTensor tokens = must(layer.device.upload(batch.tokens));
  REQUIRE_OK(expert_layer(tokens, must(layer.device.upload(batch.ids)),
                          must(layer.device.upload(batch.weights)), layer.experts, tokens,
                          layer.device.stream(), {layer.workspace_for(11, 3)}));
  CHECK(same_bits(must(tokens.download()), usual));
}

void check_sizes(const std::string& format, const LayerShape& shape, i64 tokens) {
  const HostExperts experts = random_experts(format, shape);
  const Batch batch = random_batch(experts, {.tokens = tokens, .top_k = 9, .ids = shape.experts});
  check_layer(DeviceLayer(simulator(), experts).run(batch), experts, batch);
}

TEST_CASE("one token is spread along its columns") { check_sizes("bf16", {2, 1064, 8}, 1); }

DEVICE_TEST("a captured expert layer follows new tokens, ids and weights") {
  const HostExperts experts = random_experts("fp8-block");
  DeviceLayer layer(device, experts);
  const Batch first = random_batch(experts);
  const DeviceTensor tokens = must(device.upload(first.tokens));
  const DeviceTensor ids = must(device.upload(first.ids));
  const DeviceTensor weights = must(device.upload(first.weights));
  const DeviceTensor out = must(device.allocate(DType::kBf16, first.tokens.shape()));
  const Stream stream = must(device.create_stream());
  const ExpertLayerOptions options{layer.workspace_for(11, 3)};
  const auto call = [&] {
    return expert_layer(tokens, ids, weights, layer.experts, out, stream, options);
  };
  REQUIRE_OK(device.synchronize());
  REQUIRE_OK(call());
  const Graph graph = must(stream.capture(call));
  // The second crowds into one expert, which then needs several tiles.
  for (const i64 chosen : {10, 1}) {
    const Batch batch = random_batch(experts, {.ids = chosen, .seed = 9});
    REQUIRE_OK(device.write(tokens.view().data, batch.tokens.bytes()));
    REQUIRE_OK(device.write(ids.view().data, batch.ids.bytes()));
    REQUIRE_OK(device.write(weights.view().data, batch.weights.bytes()));
    REQUIRE_OK(stream.launch(graph));
    check_layer(must(out.download()), experts, batch);
  }
}

TEST_CASE("an expert layer has the simulator's bits (Hopper GPU)" * doctest::test_suite("gpu")) {
  const HostExperts experts = random_experts("fp8-block");
  const Batch batch = random_batch(experts);
  const DeviceContext device = gpu();
  CHECK(same_bits(DeviceLayer(device, experts).run(batch),
                  DeviceLayer(simulator({.sms = device.info().sms}), experts).run(batch)));
}

struct Arguments {
  TensorRef tokens;
  TensorRef ids;
  TensorRef weights;
  Experts experts;
  TensorRef out;
  ExpertLayerOptions options;
};

TEST_CASE("a bad expert layer is refused before any launch, and no tokens launch nothing") {
  const HostExperts experts = with_biases(random_experts("bf16"));
  DeviceLayer layer(tracing_simulator(), experts);
  const DeviceContext& device = layer.device;
  const Batch batch = random_batch(experts);
  const DeviceTensor tokens = must(device.upload(batch.tokens));
  const DeviceTensor ids = must(device.upload(batch.ids));
  const DeviceTensor weights = must(device.upload(batch.weights));
  const DeviceTensor out = must(device.upload(batch.tokens));
  const Arguments good{tokens, ids, weights, layer.experts, out, {layer.workspace_for(11, 3)}};
  const auto call = [&](const std::function<void(Arguments&)>& change) {
    Arguments a = good;
    change(a);
    return expert_layer(a.tokens, a.ids, a.weights, a.experts, a.out, device.stream(), a.options);
  };
#define CHECK_SPOILED(change, text) CHECK_REFUSED(call([&](Arguments& a) { change; }), text)
  CHECK_SPOILED(a.tokens.dtype = DType::kF32, "tokens is f32; it must be bf16 or f16");
  CHECK_SPOILED(a.tokens.dtype = DType::kF16, "experts.up is bf16 and tokens is f16");
  CHECK_SPOILED(a.ids.dtype = DType::kF32, "ids is f32; it must be i32 or i64");
  CHECK_SPOILED(a.weights.dtype = DType::kI32, "weights is i32");
  CHECK_SPOILED(a.out.dtype = DType::kE4m3, "out is e4m3");
  CHECK_SPOILED(a.tokens.shape[1] = 64, "tokens has the shape [11, 64]; it must be [11, 192]");
  CHECK_SPOILED(a.ids.shape[0] = 5, "ids has the shape [5, 3]; it must be [11, 3]");
  CHECK_SPOILED(a.weights.shape[1] = 2, "weights has the shape [11, 2]; it must be [11, 3]");
  CHECK_SPOILED(a.out.shape[0] = 2, "out has the shape [2, 192]");
  CHECK_SPOILED(a.ids.shape[1] = 0, "top_k is 0; it must be 1 to 512");
  CHECK_SPOILED(a.experts.down = a.experts.up, "they must be [E, 2 * inner, hidden] and");
  CHECK_SPOILED(a.experts.up_bias = a.experts.down_bias, "experts.up_bias has the shape [10, 192]");
  CHECK_SPOILED(a.experts.down_bias->dtype = DType::kI16, "experts.down_bias is i16");
  CHECK_SPOILED(a.experts.gate = Gate::kNone, "experts.gate is 0");
  CHECK_SPOILED(a.experts.activation = Activation{9}, "experts.activation is 9");
  CHECK_SPOILED(a.experts.gate_limit = -1, "gate_limit is -1");
  CHECK_SPOILED(a.experts.value_tensor_scale = a.weights, "it must be nvfp4 in halves");
  CHECK_SPOILED(a.experts.first_expert = -1, "experts.first_expert is -1");
  CHECK_SPOILED(a.experts.total_experts = 9, "experts.total_experts is 9");
  CHECK_SPOILED(a.options.power_of_two_scales = true, "it needs block-scaled FP8");
  CHECK_SPOILED(a.options.max_sms = -2, "max_sms is -2");
  CHECK_SPOILED(--a.options.workspace.bytes, "as expert_layer_workspace_bytes says");
  CHECK_SPOILED(a.options.workspace.data = nullptr, "a multiple of 16");
  CHECK_SPOILED(a.out.data = a.options.workspace.data, "the workspace overlaps out");
  CHECK_SPOILED(a.ids.data = a.options.workspace.data, "the workspace overlaps ids");
  CHECK_SPOILED(a.out.data = a.experts.down.values.data, "out overlaps experts.down");
  CHECK_SPOILED(a.out.data = a.tokens.slice(1, 8, 9).data, "out overlaps tokens");
  CHECK_SPOILED((a.tokens.strides[0] = 0, a.out = a.tokens), "must not share an address");
#undef CHECK_SPOILED
  CHECK_REFUSED(expert_layer_workspace_bytes(-1, 3, layer.experts), "the number of tokens is -1");
  CHECK_REFUSED(expert_layer_workspace_bytes(i64{1} << 40, 8, layer.experts), "0 to 2097152");

  CHECK_EQ(must(expert_layer_workspace_bytes(0, 3, layer.experts)), 0);
  REQUIRE_OK(call([](Arguments& a) {
    for (TensorRef* empty : {&a.tokens, &a.ids, &a.weights, &a.out})
      *empty = {nullptr, empty->dtype, {0, empty->cols()}};
    a.options = {};
  }));
  CHECK(device.take_timelines().empty());
}

void check_everywhere(const HostExperts& experts, const BatchShape& shape = {},
                      const LayerCall& call = {}) {
  const Batch batch = random_batch(experts, shape);
  for (const std::string arch : {"sm90", "sm100", "sm120"}) {
    CAPTURE(arch);
    std::vector<HostTensor> outs;
    for (const DeviceContext& device : both_simulators(arch))
      outs.push_back(DeviceLayer(device, experts).run(batch, call));
    check_layer(outs[0], experts, batch, call.options);
    CHECK(same_bits(outs.front(), outs.back()));
  }
}

TEST_SUITE("exhaustive") {
  TEST_CASE("everywhere: bf16") { check_everywhere(random_experts("bf16")); }
  TEST_CASE("everywhere: FP8") { check_everywhere(random_experts("fp8-block")); }
  TEST_CASE("everywhere: MXFP4") { check_everywhere(as_gpt_oss(random_experts("mxfp4"))); }
  TEST_CASE("everywhere: NVFP4") { check_everywhere(with_two_scales(random_experts("nvfp4"))); }
  TEST_CASE("everywhere: INT4") { check_everywhere(random_experts("int4-group32")); }
  TEST_CASE("everywhere: many tokens, whose gate is in the FP8 product") {
    const HostExperts experts = random_experts("fp8-block", {.experts = 2, .inner = 128});
    check_everywhere(experts, {.tokens = 100, .ids = 2});
    check_launches(experts, 4, {.tokens = 100, .ids = 2});
  }
  TEST_CASE("everywhere: many tokens, whose gate of halves is in the bf16 product") {
    const HostExperts experts = with_biases(random_experts("bf16", {.experts = 2}));
    check_everywhere(experts, {.tokens = 100, .ids = 2});
    check_launches(experts, 4, {.tokens = 100, .ids = 2});
  }
  TEST_CASE("everywhere: many tokens, whose interleaved gate requantises a ragged block") {
    const HostExperts experts = as_gpt_oss(random_experts("fp8-block", {.experts = 2}));
    check_everywhere(experts, {.tokens = 100, .ids = 2});
    check_launches(experts, 4, {.tokens = 100, .ids = 2});
  }
  TEST_CASE("everywhere: scales that are powers of two") {
    HostExperts experts = as_gpt_oss(random_experts("fp8-block"));
    for (HostOperand* weights : {&experts.up, &experts.down}) {
      *weights = HostOperand(must(reference_quantize_fp8(must(weights->dequantized()),
                                                         Fp8Block::k128x128, ScaleRule::kRoundUp)));
    }
    check_everywhere(experts, {}, {{.power_of_two_scales = true}});
  }

  TEST_CASE("a thread may count several experts") { check_sizes("bf16", {4096, 24, 8}, 40); }
  TEST_CASE("gpt-oss's 2880 may be either size") {
    for (const char* format : {"fp8-block", "mxfp4"}) {
      check_sizes(format, {2, 2880, 64}, 2);
      check_sizes(format, {2, 64, 2880}, 2);
    }
  }
  TEST_CASE("odd sizes in f16, with i32 ids, biases and a limited GELU") {
    HostExperts experts = with_biases(random_experts("f16", {3, 45, 13}), DType::kF16);
    experts.activation = Activation::kGelu;
    experts.gate_limit = 1;
    const Batch batch =
        random_batch(experts, {.ids = 3, .token_type = DType::kF16, .id_type = DType::kI32});
    for (const DeviceContext& device : both_simulators("sm90"))
      check_layer(DeviceLayer(device, experts).run(batch, {.output = DType::kF16}), experts, batch);
  }
  TEST_CASE("the two matrices may differ in format, and be as they are stored") {
    const Format fp8 = Format::fp8(Fp8Block::k128x128);
    for (const HostExperts& experts :
         {random_experts(fp8, *format_named("int8-row")),
          with_two_scales(random_experts(*format_named("nvfp4"), fp8))}) {
      const Batch batch = random_batch(experts);
      check_layer(DeviceLayer(simulator(), experts, false).run(batch), experts, batch);
    }
  }
  TEST_CASE("weights that TMA cannot address add no launch") {
    const HostExperts experts = random_experts("bf16", {3, 45, 13});
    DeviceLayer layer(tracing_simulator(), experts);
    const DeviceTensor up = must(layer.device.upload(*experts.up.as<HostTensor>()));
    const DeviceTensor down = must(layer.device.upload(*experts.down.as<HostTensor>()));
    layer.experts = {up, down};
    const Batch batch = random_batch(experts, {.ids = 3});
    check_layer(layer.run(batch), experts, batch);
    CHECK_EQ(layer.device.take_timelines().size(), 5);
  }
  TEST_CASE("a batch-invariant token has the same bits alone, among many, and on fewer SMs") {
    const HostExperts experts = random_experts("fp8-block", {2, 1024, 128});
    const Batch batch = random_batch(experts, {.tokens = 100, .ids = 2});
    const auto one = [](const HostTensor& all) { return part_of(all, 0, 57, 58); };
    DeviceLayer layer(simulator(), experts);
    const HostTensor alone = layer.run({one(batch.tokens), one(batch.ids), one(batch.weights)},
                                       {{.batch_invariant = true}});
    CHECK_FALSE(same_values(alone, filled(DType::kBf16, alone.shape(), 0)));
    CHECK(same_bits(one(layer.run(batch, {{.batch_invariant = true, .max_sms = 1}})), alone));
  }
}

}  // namespace
}  // namespace tilepipe::testing
