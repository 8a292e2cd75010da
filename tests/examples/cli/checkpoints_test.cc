// The command on checkpoints: `matmul` from a folder, `list`, `dequantize`, and whole models.
#include <filesystem>

#include <tilepipe/ops/formats/stored/checkpoint.h>

#include "command.h"

namespace tilepipe::testing {
namespace {

using enum DType;
namespace fs = std::filesystem;

constexpr const char* kDown = "model.layers.0.mlp.down_proj.weight";

std::string tiny_model(const char* name, const std::string& config = R"({"model_type": "llama"})") {
  const fs::path folder = path(name);
  fs::create_directory(folder);
  const HostTensor small = normal(kBf16, 128, 128, 1);
  const HostTensor large =
      matrix_of(kBf16, 128, 128, [&](i64 i, i64 j) { return 4 * small.get(i * 128 + j); });
  const HostTensor ragged = normal(kBf16, 8, 40, 2);
  REQUIRE_OK(write_safetensors(folder / "model.safetensors",
                               {{"model.embed_tokens.weight", &small},
                                {kDown, &small},
                                {"model.layers.0.mlp.gate_proj.weight", &small},
                                {"model.layers.0.mlp.up_proj.weight", &large},
                                {"model.layers.0.mlp.gate.weight", &small},
                                {"model.layers.0.odd.weight", &ragged}}));
  REQUIRE_OK(write_file(folder / "config.json", config));
  return folder;
}

TEST_CASE("scales are applied or refused, and --raw leaves them out on purpose") {
  const HostTensor values = filled(kE4m3, {256, 128}, 128);
  const HostTensor scales = must(HostTensor::of(kUe8m0, {2, 1}, std::vector{0x1p-7, 0x1p-9}));
  const std::string ones = saved("ones.safetensors", filled(kBf16, {1, 128}, 1));
  const std::string file = path("layer.safetensors");
  REQUIRE_OK(write_safetensors(file, {{"l.weight", &values}, {"l.scale", &scales}}));
  succeeds(matmul(ones, file + ":l.weight", {"--check"}));
  CHECK((result().get(0) == 128 && result().get(255) == 32));
  refuses({"dequantize", "--in", file, "--raw", "--out", file}, "holds other data");
  refuses({"dequantize", "--in", file + ":l.scale", "--out", file}, "holds other data");

  REQUIRE_OK(write_safetensors(file, {{"l.weight", &values}, {"l.factors", &scales}}));
  refuses(matmul(ones, file + ":l.weight"),
          "'l.factors', in a way that tilepipe does not know (--raw");
  refuses({"list", file}, "1 of the 1 weights");
  succeeds({"dequantize", "--in", file + ":l.weight", "--raw", "--out", path("raw.npy")});
  CHECK_EQ(must(must(TensorFile::open(path("raw.npy"))).read("")).get(0), 128);
  refuses({"dequantize", "--in", file, "--raw", "--out", file}, "would replace");
}

TEST_CASE("a model is quantised, listed, multiplied and dequantised") {
  const std::string model = tiny_model("tiny");
  const std::string out = path("tiny-nvfp4");
  const Outcome done = command(
      {"quantize", "--in", model, "--format", "nvfp4", "--out", out, "--ignore", "down_proj"});
  REQUIRE_MESSAGE(done.status == 0, done.err);
  CHECK(absl::StrContains(done.out, "2 weights as nvfp4"));
  CHECK(absl::StrContains(done.err, "not quantised, 'model.layers.0.odd.weight'"));
  const Checkpoint written = must(Checkpoint::open(out));
  for (const std::string& name : written.names())
    CHECK_EQ(must(written.describe(name)).format.is_plain(),
             !absl::StrContains(name, "gate_proj") && !absl::StrContains(name, "up_proj"));
  // Engines fuse the two, and need one scale for both.
  CHECK(same_bits(must(written.file().read("model.layers.0.mlp.gate_proj.weight_global_scale")),
                  must(written.file().read("model.layers.0.mlp.up_proj.weight_global_scale"))));
  says({"list", out}, "model.layers.0.mlp.up_proj.weight    [128, 128]            nvfp4");

  const std::string x = saved("x.safetensors", normal(kBf16, 8, 128, 3));
  says(matmul(x, out + ":model.layers.0.mlp.up_proj.weight", {"--check"}), "multiplied as nvfp4");
  says({"dequantize", "--in", out, "--out", path("tiny-plain")}, "2 weights dequantised");
  const auto weight_of = [](const std::string& folder) {
    return must(must(TensorFile::open_model(folder)).read("model.layers.0.mlp.up_proj.weight"));
  };
  CHECK_LT(relative_error(weight_of(path("tiny-plain")), weight_of(model)), 0.11);
}

TEST_CASE("quantising a model loses nothing and ignores no flag") {
  const std::string model = tiny_model("guarded");
  const std::string before = must(read_file(model + "/model.safetensors"));
  const Words quantize{"quantize", "--in", model, "--format", "mxfp4", "--out"};
  const Words words = quantize + Words{path("never")};
  refuses(quantize + Words{model}, "must be a new or an empty folder");
  refuses(quantize + Words{path("one.safetensors")}, "a model is written to a folder");
  refuses(words + Words{"--ignore", "*.attention"}, "the pattern '*.attention' matches no weight");
  refuses(words + Words{"--ignore", "re:("}, "is no regular expression");
  refuses(words + Words{"--ignore", "*_proj"}, "no linear layer left");
  refuses(words + Words{"--transpose"}, "--transpose is for one weight");
  refuses(words + Words{"--trace", model + "/config.json"}, "would replace");
  refuses({"quantize", "--in", model, "--format", "fp8-tensor", "--out", path("never")},
          "a model is written in");
  refuses({"quantize", "--in", tiny_model("gpt2", R"({"model_type": "gpt2"})"), "--format", "mxfp4",
           "--out", path("never")},
          "Conv1D");
  const Words one{"quantize", "--in", model + ":" + kDown, "--format", "mxfp4", "--out"};
  refuses(one + Words{model + "/../guarded/model.safetensors"}, "holds other data");
  refuses(one + Words{path("never"), "--ignore", "x"}, "--ignore is for a model's folder");
  CHECK_FALSE(fs::exists(path("never")));
  CHECK_EQ(must(read_file(model + "/model.safetensors")), before);
}

TEST_CASE("tokens are quantised for 8-bit weights on request, and --scale-rule has an effect") {
  const std::string x = saved("x.safetensors", normal(kBf16, 8, 128, 3));
  const std::string w = path("w.safetensors");
  says({"quantize", "--in", x, "--format", "int8-row", "--out", w}, "out: [8, 128] int8-row");
  says(matmul(x, w, {"--a-format", "int8-row", "--check"}), "bf16, multiplied as int8-row");
  refuses(matmul(x, w, {"--a-format", "fp8-row"}),
          "so A must be bf16, f16, int8-row or int8-tensor");
  refuses(matmul(x, w, {"--a-format", "int8-tensor", "--batch-invariant"}), "--a-tensor-scale");
  refuses(matmul(x, w, {"--scale-rule", "round-up"}), "is for an operand that is converted");
  succeeds({"quantize", "--in", saved("four.safetensors", filled(kBf16, {2, 8}, 4)), "--format",
            "fp8-block", "--scale-rule", "round-up", "--out", w});
  CHECK_EQ(must(must(TensorFile::open(w)).read("weight_scale_inv")).get(0), 0x1p-6);
}

GOLDEN_TEST("the command multiplies each sample as it is stored") {
  for (const fs::directory_entry& entry : fs::directory_iterator(golden_folder() / "checkpoints")) {
    const std::string stem = fs::path(entry.path()).replace_extension();
    if (entry.path().extension() != ".npy" || absl::StrContains(stem, "/s24")) continue;
    INFO(stem);
    const HostTensor weights = must(must(TensorFile::open(entry.path())).read(""));
    const HostTensor x = small_integers(kBf16, 5, weights.shape()[1], 4);
    const std::string source =
        fs::is_directory(stem) ? stem + ":" + kDown : stem + ".safetensors:down_proj.weight";
    const std::string out =
        succeeds(matmul(saved("x.safetensors", x), source, {"--check", "--out-dtype", "f32"}));
    CHECK_FALSE(absl::StrContains(out.substr(out.find("\nb: ")), "multiplied as bf16"));
    CHECK_LT(relative_error(result(), must(reference_gemm(x, weights))), 0x1p-8);
  }
}

}  // namespace
}  // namespace tilepipe::testing
