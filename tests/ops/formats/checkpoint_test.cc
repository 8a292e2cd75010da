// `Checkpoint`: shards, what it refuses, and samples that other tools wrote. The Python tests have
// those tools write many more.
#include <filesystem>

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include <tilepipe/ops/formats/checkpoint.h>
#include <tilepipe/ops/formats/stored/model.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

using enum DType;
namespace fs = std::filesystem;
using Tensors = std::map<std::string, const HostTensor*>;

fs::path fresh_folder() {
  static int count = 0;
  fs::path folder = scratch_folder() / absl::StrCat("model", ++count);
  fs::create_directory(folder);
  return folder;
}

std::string shard_name(size_t index, size_t count) {
  return absl::StrFormat("model-%05d-of-%05d.safetensors", index + 1, count);
}

fs::path sharded(const std::vector<Tensors>& shards) {
  fs::path folder = fresh_folder();
  std::vector<std::string> entries;
  for (size_t i = 0; i < shards.size(); ++i) {
    REQUIRE_OK(write_safetensors(folder / shard_name(i, shards.size()), shards[i]));
    for (const auto& [name, tensor] : shards[i])
      entries.push_back(absl::StrFormat(R"("%s": "%s")", name, shard_name(i, shards.size())));
  }
  REQUIRE_OK(write_file(folder / "model.safetensors.index.json",
                        R"({"weight_map": {)" + absl::StrJoin(entries, ", ") + "}}"));
  return folder;
}

Checkpoint model_of(const Tensors& tensors, const std::string& quantization = "") {
  const fs::path folder = fresh_folder();
  REQUIRE_OK(write_safetensors(folder / "model.safetensors", tensors));
  if (!quantization.empty())
    REQUIRE_OK(write_file(folder / "config.json",
                          R"({"limit": Infinity, "quantization_config": )" + quantization + "}"));
  return must(Checkpoint::open(folder));
}

HostTensor numbers(DType type, const Extents& shape, const std::vector<double>& values) {
  return must(HostTensor::of(type, shape, values));
}

// The first and the last element.
std::pair<double, double> ends_of(const absl::StatusOr<HostOperand>& weight) {
  const HostTensor values = must(must(weight).dequantized());
  return {values.get(0), values.get(values.size() - 1)};
}

struct Halves {
  HostTensor values = filled(kE4m3, {256, 128}, 128);
  HostTensor scales = numbers(kF32, {2, 1}, {0x1p-7, 0x1p-9});
  std::pair<double, double> ends{1, 0.25};
};

TEST_CASE_FIXTURE(Halves, "FP8 finds its scales under each name, and in each type") {
  for (const char* name : {"l.weight_scale_inv", "l.weight_scale", "l.scale"}) {
    for (const DType type : {kF32, kBf16, kUe8m0}) {
      INFO(std::string(name), " ", name_of(type));
      const HostTensor typed = must(scales.converted(type));
      const Checkpoint model = model_of({{"l.weight", &values}, {name, &typed}});
      CHECK((model.names() == std::vector<std::string>{"l.weight"}));
      CHECK(must(model.describe("l.weight")).format == Format::fp8(Fp8Block::k128x128));
      CHECK((ends_of(model.read("l.weight")) == ends));
      CHECK_EQ(ends_of(model.read("l.weight", {.raw = true})).first, 128);
    }
  }
}

TEST_CASE_FIXTURE(Halves, "scales in the next shard are found from a folder, an index or a shard") {
  const fs::path folder =
      sharded({{{"l.weight", &values}}, {{"l.weight_scale_inv", &scales}, {"other", &scales}}});
  const fs::path index = folder / "model.safetensors.index.json";
  const fs::path first = folder / shard_name(0, 2);
  for (const fs::path& path : {folder, index, first}) {
    const Checkpoint model = must(Checkpoint::open(path));
    CHECK((ends_of(model.read("l.weight")) == ends));
    CHECK_EQ(model.names().size(), path == first ? 1 : 2);
  }
  CHECK(same_bits(must(read_fp8(must(TensorFile::open(first)), "l.weight")).scales, scales));

  SUBCASE("with the index missing") {
    fs::remove(index);
    CHECK_REFUSED(must(Checkpoint::open(first)).read("l.weight"),
                  "needs 'l.weight_scale_inv' from another shard");
    CHECK_REFUSED(read_quantized(must(TensorFile::open(first)), "l.weight"),
                  "index.json' is missing");
    CHECK_REFUSED(Checkpoint::open(folder), "but no 'model.safetensors.index.json'");
    fs::remove(folder / shard_name(1, 2));
    CHECK_REFUSED(must(Checkpoint::open(first)).read("l.weight"), "with no scales in its shard");
  }
  SUBCASE("with that shard missing") {
    fs::remove(folder / shard_name(1, 2));
    CHECK_REFUSED(must(Checkpoint::open(folder)).read("l.weight"), shard_name(1, 2));
  }
  SUBCASE("with an index that is damaged, or leads out of the folder") {
    REQUIRE_OK(write_file(index, R"({"weight_map": {"l.we)"));
    CHECK_REFUSED(Checkpoint::open(first), "is not valid JSON");
    REQUIRE_OK(write_file(index, R"({"weight_map": {"l.weight": "../x.safetensors"}})"));
    CHECK_REFUSED(Checkpoint::open(folder), "a shard must be a file in the index's folder");
  }
}

TEST_CASE_FIXTURE(Halves, "narrow values with a companion that is not understood are refused") {
  for (const char* name : {"l.wscale", "l.weight_factors", "l.alpha", "l.weight.absmax", "l.SCB",
                           "l.quantizer.scale"}) {
    CHECK_REFUSED(model_of({{"l.weight", &values}, {name, &scales}}).read("l.weight"), name);
    CHECK_REFUSED(
        model_of({{"l.weight", &values}, {"l.weight_scale_inv", &scales}, {name, &scales}})
            .read("l.weight"),
        name);
  }
  const HostTensor words = filled(kI32, {16, 256}, 0);
  CHECK_REFUSED(model_of({{"l.qweight", &words}, {"l.qzeros", &words}, {"l.scales", &scales}})
                    .read("l.weight"),
                "'l.qzeros', 'l.scales'");
  CHECK_REFUSED(model_of({{"l.weight", &values}}, R"({"quant_method": "fp8"})").read("l.weight"),
                "says that it is quantised");
  CHECK_REFUSED(model_of({{"l.weight", &values}, {"l.input_scale", &scales}}).read("l.weight"),
                "no scales of its own");
  CHECK_REFUSED(
      model_of({{"l._weight_qdata", &values}, {"l._weight_scale", &scales}}).read("l.weight"),
      "the metadata that describes it is missing");
  CHECK_REFUSED(
      model_of({{"l.weight", &values}, {"l.weight_scale", &scales}}, "{,").read("l.weight"),
      "config.json' is no JSON object");
}

TEST_CASE_FIXTURE(Halves, "neighbours that are tensors of their own leave plain values plain") {
  const HostTensor wide = filled(kBf16, {256, 128}, 128);
  const Checkpoint model = model_of({{"a", &values},
                                     {"a_ref", &wide},
                                     {"b", &values},
                                     {"b_scale_inv", &scales},
                                     {"bias", &scales},
                                     {"l.weight", &values},
                                     {"l.bias", &scales},
                                     {"norm.weight", &wide},
                                     {"norm.scale", &scales}});
  CHECK_EQ(absl::StrJoin(model.names(), " "),
           "a a_ref b bias l.bias l.weight norm.scale norm.weight");
  for (const char* name : {"a", "l.weight", "norm.weight"})
    CHECK_EQ(ends_of(model.read(name)).first, 128);
  CHECK((ends_of(model.read("b")) == ends));
}

TEST_CASE("blocks that the shapes leave in doubt come from the config, or are refused") {
  const HostTensor values = filled(kI8, {1, 192}, 1);
  const HostTensor scales = numbers(kBf16, {1, 2}, {1, 2});
  const Tensors tensors{{"l.weight", &values}, {"l.weight_scale", &scales}};
  const auto in_groups = [&](int size, const char* more = "") {
    return model_of(tensors, absl::StrFormat(
                                 R"({"config_groups": {"g": {"weights": {"group_size": %d%s}}}})",
                                 size, more))
        .read("l.weight");
  };
  CHECK_REFUSED(model_of(tensors).read("l.weight"), "does not tell the blocks");
  CHECK_EQ(must(must(in_groups(96)).dequantized()).get(100), 2);
  CHECK_EQ(name_of(must(in_groups(96)).format()), "int8-group32");
  CHECK_EQ(must(must(in_groups(128)).dequantized()).get(100), 1);
  CHECK_REFUSED(in_groups(64), "it must be [1, 3]");
  CHECK_REFUSED(in_groups(128, R"(, "symmetric": false)"), "no tensor 'l.weight_zero_point'");
}

TEST_CASE("what no product takes is read as its numbers, with a warning") {
  const HostTensor values = numbers(kI8, {1, 32}, std::vector<double>(32, 3));
  const HostTensor scales = numbers(kF32, {1, 2}, {1, 10});
  const HostTensor scattered =
      reshaped(matrix_of(kI32, 1, 32, [](i64, i64 i) { return 1 - i % 2; }), {32});
  const HostTensor halves = filled(kBf16, {32}, 0.5);
  std::string warning;
  const ReadOptions options{.on_warning = [&](const std::string& text) { warning = text; }};
  const auto with = [&](const char* name, const HostTensor& part) {
    return model_of({{"l.weight", &values}, {"l.weight_scale", &scales}, {name, &part}})
        .read("l.weight", options);
  };
  CHECK((ends_of(with("l.weight_g_idx", scattered)) == std::pair(30.0, 3.0)));
  CHECK(absl::StrContains(warning,
                          "is read as f32, since no product takes the order of 'l.weight_g_idx'"));
  CHECK((ends_of(with("l.pre_quant_scale", halves)) == std::pair(1.5, 15.0)));
  CHECK_REFUSED(with("l.weight_g_idx", filled(kI32, {31}, 0)), "lacks one value for each column");
  CHECK_REFUSED(with("l.weight_g_idx", filled(kI32, {32}, 2)), "names groups that it lacks");
  CHECK_REFUSED(with("l.weight_zero_point", filled(kF32, {1, 2}, 0.5)),
                "a zero point must be an int8");
}

TEST_CASE("F4 is read as its numbers, and with scales as MXFP4") {
  const HostTensor values =
      matrix_of(kE2m1, 2, 32, [](i64 row, i64 col) { return row + col == 0 ? 1.5 : -4; });
  const HostTensor scales = numbers(kUe8m0, {2, 1}, {2, 4});
  const Checkpoint model = model_of({{"w", &values}, {"w_scale", &scales}, {"alone", &values}});
  CHECK_EQ(name_of(must(model.describe("w")).format), "mxfp4");
  CHECK((ends_of(model.read("w")) == std::pair(3.0, -16.0)));
  CHECK(same_bits(must(model.file().read("alone")), values));
}

TEST_CASE("tensors that are streamed stay aligned, and must fill their headers") {
  const std::string path = scratch_folder() / "streamed.safetensors";
  const auto stream = [&](i64 length) {
    return stream_safetensors(path, {{"odd", {nullptr, kU8, {3}}}, {"wide", {nullptr, kF32, {2}}}},
                              [&](const std::string& name, TensorSink sink) {
                                if (name == "odd") return sink(filled(kU8, {length}, 7));
                                TILEPIPE_RETURN_IF_ERROR(sink(filled(kF32, {1}, 1)));
                                return sink(filled(kF32, {1}, 2));
                              });
  };
  CHECK_REFUSED(stream(2), "the pieces of 'odd' have 2 bytes");
  CHECK_FALSE(fs::exists(path));
  REQUIRE_OK(stream(3));
  CHECK(absl::EndsWith(must(read_file(path)), "\x07\x07\x07"));
  CHECK((values_of(must(must(TensorFile::open(path)).read("wide"))) == std::vector<double>{1, 2}));
}

TEST_CASE_FIXTURE(Halves, "a dequantised model keeps its shards, its config and its other files") {
  const fs::path folder =
      sharded({{{"l.weight", &values}}, {{"l.weight_scale_inv", &scales}, {"norm", &scales}}});
  REQUIRE_OK(write_file(
      folder / "config.json",
      R"({"z": [NaN, "NaN"], "dtype": "float16", "quantization_config": {"quant_method": "fp8"}})"));
  REQUIRE_OK(write_file(folder / "tokenizer.json", "{}"));
  REQUIRE_OK(write_file(folder / "pytorch_model.bin", "stale"));
  const Checkpoint model = must(Checkpoint::open(folder));
  const fs::path out = folder / "plain";
  CHECK_EQ(must(dequantize_model(model, out)).converted, 1);
  CHECK_EQ(must(read_file(out / "config.json")),
           "{\n  \"z\": [\n    NaN,\n    \"NaN\"\n  ],\n  \"dtype\": \"float16\"\n}\n");
  CHECK((fs::exists(out / "tokenizer.json") && !fs::exists(out / "pytorch_model.bin")));
  const Checkpoint plain = must(Checkpoint::open(out));
  CHECK_EQ(plain.file().paths().size(), 3);
  CHECK(must(plain.describe("l.weight")).format == Format::plain(kF16));
  CHECK((ends_of(plain.read("l.weight")) == ends));

  CHECK_REFUSED(dequantize_model(model, folder), "it must be a new or an empty folder");
  CHECK_REFUSED(dequantize_model(model, folder / "." / shard_name(1, 2)), "is the model's own");
  CHECK_REFUSED(
      dequantize_model(must(Checkpoint::open(folder / shard_name(0, 2))), folder / "lost"),
      "is one shard");
  const HostTensor huge = filled(kF32, {2, 1}, 1000);
  CHECK_REFUSED(dequantize_model(model_of({{"l.weight", &values}, {"l.scale", &huge}}),
                                 folder / "lost", {kF16}),
                "128000, which f16 cannot hold");
  for (const fs::directory_entry& entry : fs::directory_iterator(folder))
    CHECK_FALSE(
        (entry.path().filename() == "lost" || entry.path().filename().string().starts_with('.')));
}

GOLDEN_TEST("each sample has the values that its own tool gives") {
  int samples = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(golden_folder() / "checkpoints")) {
    if (entry.path().extension() != ".npy") continue;
    const fs::path stem = fs::path(entry.path()).replace_extension();
    INFO(stem.string());
    const bool is_model = fs::is_directory(stem);
    const Checkpoint model =
        must(Checkpoint::open(is_model ? stem : fs::path(stem.string() + ".safetensors")));
    const std::string name = is_model ? "model.layers.0.mlp.down_proj.weight" : model.names().at(0);
    bool warned = false;
    const HostOperand weight =
        must(model.read(name, {.on_warning = [&](const std::string& /*text*/) { warned = true; }}));
    CHECK_EQ(warned, weight.format().two_of_four);
    if (warned) continue;
    CHECK(weight.format().scale.has_value());
    const HostTensor expected = must(must(TensorFile::open(entry.path())).read(""));
    // NVFP4's two scales are multiplied in another order.
    CHECK_LE(relative_error(must(dequantized_as(weight, kF32)), expected),
             weight.format().tensor_scale ? 0x1p-23 : 0);
    for (const std::string& each : model.names()) REQUIRE_OK(model.read(each).status());
    ++samples;
  }
  CHECK_GE(samples, 10);
}

}  // namespace
}  // namespace tilepipe::testing
