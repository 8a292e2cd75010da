// `matmul`, `quantize` and `compress` in every format, with biases and experts.
#include <regex>

#include <tilepipe/ops/formats/checkpoint.h>
#include <tilepipe/ops/formats/microscaled/reference.h>
#include <tilepipe/ops/formats/sparse/checkpoint.h>
#include <tilepipe/ops/formats/sparse/reference.h>

#include "tests/examples/cli/command.h"

namespace tilepipe::testing {
namespace {

constexpr i64 kM = 9;
constexpr i64 kN = 40;
constexpr i64 kK = 160;
constexpr const char* kLossless = "conversion loss: 0.00e+00";

Words on(const char* device) { return {"--check", "--device", device}; }

double figure(const std::string& out, const std::string& label) {
  std::smatch found;
  REQUIRE_MESSAGE(std::regex_search(out, found, std::regex(label + " ([0-9.e+-]+)")), out);
  return std::stod(found[1]);
}

HostTensor vector_of(DType type, const std::vector<double>& values) {
  return must(HostTensor::of(type, {std::ssize(values)}, values));
}

HostTensor retyped(const HostTensor& x, DType type, const Extents& shape) {
  return must(HostTensor::copy_of({x.view().data, type, shape}));
}

// Row by row, with none of the command's code. `bias` is [N] or [E, N].
HostTensor expected_of(const HostTensor& a, const HostTensor& b, const std::vector<double>& counts,
                       const HostTensor& bias) {
  HostTensor d = filled(DType::kF64, {kM, kN}, 0);
  i64 row = 0;
  for (i64 expert = 0; expert < std::ssize(counts); ++expert) {
    for (const i64 end = row + static_cast<i64>(counts[expert]); row < end; ++row) {
      for (i64 col = 0; col < kN; ++col) {
        double sum = bias.get((expert * kN + col) % bias.size());
        for (i64 k = 0; k < kK; ++k)
          sum += a.get(row * kK + k) * b.get((expert * kN + col) * kK + k);
        d.set(row * kN + col, sum);
      }
    }
  }
  return d;
}

struct Layer {
  HostTensor a = normal(DType::kBf16, kM, kK, 1);
  HostTensor b = normal(DType::kBf16, kN, kK, 2);
  HostTensor bias = must(HostTensor::normal(DType::kBf16, {kN}, 3));
  std::string a_file = saved("a.safetensors", a);
  std::string b_file = saved("b.safetensors", b);
  std::string weights = path("w.safetensors");
  Words with_bias{"--bias", saved("bias.safetensors", bias)};

  // Rounding to bf16 alone gives about 2^-9.
  void check_result(const HostTensor& left, const HostTensor& right) const {
    CHECK_LT(relative_error(result(), expected_of(left, right, {kM}, bias)), 0x1p-8);
  }
};

HostMicro stored_micro(const std::string& file) {
  return std::get<HostMicro>(must(read_quantized(must(TensorFile::open(file)), "weight")).value());
}

TEST_CASE("each microscaled format is written as the reference has it, and read back") {
  const Layer in;
  for (const MicroFormat format : kMicroFormats) {
    const std::string name = name_of(format);
    INFO(name);
    succeeds(Words{"quantize", "--in", in.b_file, "--format", name, "--out", in.weights,
                   "--scale-rule", "round-up"});
    const HostMicro expected =
        must(reference_quantize_microscaled(in.b, format, ScaleRule::kRoundUp));
    CHECK(same_bits(must(dequantize(stored_micro(in.weights))), must(dequantize(expected))));

    const std::string out = succeeds(matmul(in.a_file, in.weights, on("sim:sm90") + in.with_bias));
    CHECK(absl::StrContains(
        out, absl::StrFormat("bf16, multiplied as bf16\nb: [40, 160] %s, multiplied as %s", name,
                             name)));
    CHECK(absl::StrContains(out, kLossless));
    in.check_result(in.a, must(dequantize(expected)));
  }
}

TEST_CASE("every architecture multiplies two microscaled operands, and bf16") {
  const Layer in;
  const auto rounded = [](const HostTensor& x, MicroFormat format) {
    return must(dequantize(must(reference_quantize_microscaled(x, format))));
  };
  for (const char* device : {"sim:sm90", "sim:sm100", "sim:sm120"}) {
    INFO(device);
    const Words words = matmul(in.a_file, in.b_file, on(device) + in.with_bias);
    const std::string out = succeeds(words + Words{"--format", "nvfp4"});
    CHECK_EQ(figure(out, "conversion loss:"), doctest::Approx(0.13).epsilon(0.03));
    in.check_result(rounded(in.a, MicroFormat::kNvFp4), rounded(in.b, MicroFormat::kNvFp4));
    says(words + Words{"--format", "mxfp4", "--a-format", "mxfp8", "--explain"}, "\nkernel: ");
    in.check_result(rounded(in.a, MicroFormat::kMxFp8), rounded(in.b, MicroFormat::kMxFp4));
    says(words, kLossless);
    in.check_result(in.a, in.b);
  }
}

TEST_CASE("scales that are powers of two go to Blackwell's tensor cores") {
  const Layer in;
  const auto quantised = [&](const std::string& file, const char* block, const char* out) {
    succeeds({"quantize", "--in", file, "--format", "fp8-block", "--block", block, "--scale-rule",
              "round-up", "--out", path(out)});
    return path(out);
  };
  const std::string a = quantised(in.a_file, "1x128", "qa.safetensors");
  const std::string b = quantised(in.b_file, "128x128", "qb.safetensors");
  // Whether A's were rounded up, and whether the kernel takes them as powers of two.
  const auto outcome = [](const Words& words, const char* device = "sim:sm120") {
    const std::string out = succeeds(words + on(device) + Words{"--explain"});
    const bool applied = absl::StrContains(out, ".power_of_two_scales = true");
    CHECK_EQ(absl::StrContains(out, "the tensor cores apply"), applied);
    return std::pair{absl::StrContains(out, "A's are rounded up"), applied};
  };
  CHECK((outcome(matmul(in.a_file, b), "sim:sm100") == std::pair{true, true}));
  CHECK((outcome(matmul(in.a_file, b), "sim:sm90") == std::pair{false, false}));
  CHECK((outcome(matmul(a, b)) == std::pair{false, true}));
  CHECK((outcome(matmul(in.a_file, b, {"--scale-rule", "floor"})) == std::pair{false, false}));
  CHECK((outcome(matmul(a, in.b_file, {"--format", "fp8-block"})) == std::pair{false, false}));
  // A's other rows must not choose the kernel.
  CHECK((outcome(matmul(a, b, {"--batch-invariant"})) == std::pair{false, false}));
  CHECK((outcome(matmul(in.a_file, b, {"--batch-invariant"})) == std::pair{true, true}));
}

TEST_CASE("what a device lacks is refused by name") {
  const Layer in;
  const Words words = matmul(in.a_file, in.b_file, {"--device", "sim:sm120"});
  refuses(words + Words{"--format", "tf32"}, "tf32 times tf32 needs sm_90a");
  refuses(words + Words{"--format", "int8-row"}, "--a-format bf16 runs there");
  refuses(words + Words{"--format", "nvfp4", "--a-format", "f16"}, "so A must be bf16, mxfp8");
  refuses(words + Words{"--a-format", "sparse"}, "applies to B alone");
  refuses(words + Words{"--a-tensor-scale", "1"}, "is for an A that is converted to nvfp4");
}

TEST_CASE("tf32 keeps what bf16 loses") {
  const std::string out = succeeds(matmul(saved("a.safetensors", normal(DType::kF64, kM, kK, 1)),
                                          saved("b.safetensors", normal(DType::kF32, kN, kK, 2)),
                                          {"--format", "tf32", "--out-dtype", "f32", "--check"}));
  CHECK_LT(figure(out, "conversion loss:"), 0x1p-11);
  CHECK_GT(figure(out, "conversion loss:"), 0x1p-13);
  CHECK_LT(figure(out, "\\(bound"), 2e-5);
}

TEST_CASE("the check allows for sums that are subnormal in f32") {
  const auto tiny = [](const char* name, i64 rows, u64 seed) {
    const HostTensor x = normal(DType::kF32, rows, kK, seed);
    return saved(name, matrix_of(DType::kF32, rows, kK, [&](i64 row, i64 col) {
                   return x.get(row * kK + col) * 0x1p-70;
                 }));
  };
  const std::string out =
      succeeds(matmul(tiny("a.safetensors", kM, 1), tiny("b.safetensors", kN, 2),
                      {"--format", "tf32", "--out-dtype", "f32", "--check"}));
  CHECK_LT(figure(out, "\\(bound"), 1e-2);
}

TEST_CASE("checkpoints are read under their own names") {
  const Layer in;
  const HostMicro q = must(reference_quantize_microscaled(in.b, MicroFormat::kNvFp4, {}, 0x1p-9F));
  const HostTensor scales = retyped(q.scales, DType::kE4m3, q.scales.shape());
  const HostTensor inverse = vector_of(DType::kF32, {512});
  const HostTensor input = vector_of(DType::kF32, {256});
  REQUIRE_OK(write_safetensors(in.weights, {{"up.weight_packed", &q.values},
                                            {"up.weight_scale", &scales},
                                            {"up.weight_global_scale", &inverse},
                                            {"up.input_global_scale", &input}}));
  for (const char* name : {"", ":up.weight", ":up.weight_packed"}) {
    says(matmul(in.a_file, in.weights + name, on("sim:sm90") + in.with_bias), kLossless);
    in.check_result(in.a, must(dequantize(q)));
  }
  says(matmul(in.a_file, in.weights,
              on("sim:sm120") + Words{"--a-format", "nvfp4", "--batch-invariant"}),
       "nvfp4 with the tensor scale 0.00390625");
  refuses(matmul(in.a_file, in.weights, {"--transpose-b"}), "cannot be transposed");
}

struct Experts {
  std::vector<double> counts{4, 0, 5};
  HostTensor a = normal(DType::kBf16, kM, kK, 1);
  HostTensor b = must(HostTensor::normal(DType::kBf16, {3, kN, kK}, 2));
  HostTensor bias = normal(DType::kBf16, 3, kN, 3);
  std::string a_file = saved("a.safetensors", a);
  std::string b_file = saved("b.safetensors", b);

  Words call(const std::string& weights, const HostTensor& groups) const {
    return matmul(a_file, weights, on("sim:sm90")) +
           Words{"--groups", saved("groups.safetensors", groups), "--bias",
                 saved("bias.safetensors", bias)};
  }
};

TEST_CASE("experts take counts of any integer type, and a bias each") {
  const Experts in;
  for (const DType type : {DType::kI64, DType::kU8, DType::kI32}) {
    says(in.call(in.b_file, vector_of(type, in.counts)), kLossless);
    CHECK_LT(relative_error(result(), expected_of(in.a, in.b, in.counts, in.bias)), 0x1p-8);
  }
  succeeds(in.call(in.b_file, vector_of(DType::kI32, {0, 2, 3})) + Words{"--padded"});
  CHECK_LT(relative_error(result(), expected_of(in.a, in.b, {0, 2, 3}, in.bias)), 0x1p-8);

  const std::string weights = path("w.safetensors");
  says({"quantize", "--in", in.b_file, "--format", "fp8-block", "--out", weights},
       "out: [3, 40, 160] fp8-block 128x128");
  succeeds(in.call(weights, vector_of(DType::kI32, in.counts)));
  CHECK_LT(relative_error(
               result(),
               expected_of(must(dequantize(must(reference_quantize_fp8(in.a, Fp8Block::k1x128)))),
                           must(dequantize(must(reference_quantize_fp8(in.b, Fp8Block::k128x128)))),
                           in.counts, in.bias)),
           0x1p-8);
}

TEST_CASE("gpt-oss's experts run as they are stored, with their gate") {
  const Experts in;
  const HostMicro q = must(reference_quantize_microscaled(in.b, MicroFormat::kMxFp4));
  const HostTensor blocks = retyped(q.values, DType::kU8, {3, kN, kK / 32, 16});
  const HostTensor scales = retyped(q.scales, DType::kU8, q.scales.shape());
  const std::string model = path("model.safetensors");
  REQUIRE_OK(write_safetensors(
      model, {{"mlp.up_blocks", &blocks}, {"mlp.up_scales", &scales}, {"mlp.up_bias", &in.bias}}));
  const Words words = in.call(model + ":mlp.up_blocks", vector_of(DType::kI64, in.counts));
  const HostTensor sums = expected_of(in.a, must(dequantize(q)), in.counts, in.bias);
  says(words, "b: [3, 40, 160] mxfp4, multiplied as mxfp4");
  CHECK_LT(relative_error(result(), sums), 0x1p-8);

  const std::string out =
      succeeds(words + Words{"--activation", "clamped-swiglu", "--gate", "interleaved"});
  CHECK_LT(figure(out, "\\(bound"), 0x1p-7);
  const HostTensor gated = matrix_of(DType::kF64, kM, kN / 2, [&](i64 row, i64 col) {
    const double gate = std::min(sums.get(row * kN + 2 * col), 7.0);
    return gate / (1 + std::exp(-1.702 * gate)) *
           (std::clamp(sums.get(row * kN + 2 * col + 1), -7.0, 7.0) + 1);
  });
  CHECK_LT(relative_error(result(), gated), 0x1p-8);
}

TEST_CASE("bad counts and biases are named") {
  const Experts in;
  const auto with = [&](DType type, const std::vector<double>& counts) {
    return in.call(in.b_file, vector_of(type, counts));
  };
  refuses(with(DType::kI32, {4, -1, 6}), "the count of expert 1 is -1");
  refuses(with(DType::kU64, {4, 0x1p32, 5}), "the count of expert 1 is 4294967296");
  refuses(with(DType::kI32, {4, 1, 5}), "add up to 10, and --a has 9 rows");
  refuses(with(DType::kI32, {4, 1, 5}) + Words{"--padded"}, "add up to 10");
  refuses(with(DType::kI32, {4, 0, 4}), "add --padded");
  refuses(with(DType::kI32, {4, 4, 9}), "not their running sum");
  refuses(with(DType::kI32, {4, 5}), "has the shape [2]; it must be [3]");
  refuses(with(DType::kF32, in.counts), "the counts must be integers");
  refuses(matmul(in.a_file, in.b_file), "it needs --groups");
  refuses(matmul(in.a_file, in.a_file, {"--groups", in.a_file}), "it must be [E, N, K]");
  refuses(matmul(in.a_file, in.a_file, {"--bias", in.a_file}), "--bias has the shape [9, 160]");
  refuses(matmul(in.a_file, in.a_file, {"--bias", ""}), "--bias: it is empty");
  refuses(matmul(in.a_file, in.a_file, {"--gate", "halves"}), "an even number of rows");
}

TEST_CASE("the check follows each activation") {
  const Layer in;
  for (const Words& flags : {Words{"--activation", "gelu"}, Words{"--activation", "gelu-tanh"},
                             Words{"--activation", "silu", "--gate", "halves"}}) {
    const HostTensor small = matrix_of(
        DType::kBf16, kM, kK, [&](i64 row, i64 col) { return in.a.get(row * kK + col) / 8; });
    const std::string out = succeeds(matmul(saved("small.safetensors", small), in.b_file,
                                            flags + Words{"--out-dtype", "f32", "--check"}));
    // The two forms of GELU are 2e-4 apart.
    CHECK_LT(figure(out, "kernel error:"), 2e-6);
  }
}

TEST_CASE("compress drops values only when told to, and matmul reads what it writes") {
  const Layer in;
  const Words compress{"compress", "--in", in.b_file, "--out", in.weights};
  refuses(compress, "row 0");
  refuses(matmul(in.a_file, in.b_file, {"--format", "sparse"}), "compress --prune");
  says(compress + Words{"--prune"}, "out: [40, 160] sparse bf16");
  const HostTensor pruned = must(reference_prune(in.b));
  CHECK(same_bits(must(decompress(must(read_sparse(must(TensorFile::open(in.weights)), "weight")))),
                  pruned));

  const Words flags = on("sim:sm90") + in.with_bias;
  says(matmul(in.a_file, in.weights, flags + Words{"--explain"}), "\nSparseGemm<");
  in.check_result(in.a, pruned);
  says(matmul(in.a_file, saved("pruned.safetensors", pruned), flags + Words{"--format", "sparse"}),
       kLossless);
  in.check_result(in.a, pruned);
  says(matmul(in.a_file, in.weights, flags + Words{"--format", "bf16"}), kLossless);
  in.check_result(in.a, pruned);
  refuses(matmul(in.a_file, in.weights, {"--device", "sim:sm100"}), "sm_90a");

  // 8-bit weights meet 16-bit activations without loss.
  const HostTensor bytes = must(pruned.converted(DType::kI8));
  const HostSparse stored = must(reference_compress(bytes));
  REQUIRE_OK(write_sparse(in.weights, stored));
  says(matmul(in.a_file, in.weights, flags), "sparse i8, multiplied as sparse bf16");
  in.check_result(in.a, bytes);
  refuses({"compress", "--in", saved("wide.safetensors", normal(DType::kF64, 4, 8, 1)), "--out",
           in.weights},
          "round it with --dtype");
}

TEST_CASE("quantize refuses a flag of another format") {
  const Layer in;
  const Words words{"quantize", "--in", in.b_file, "--out", in.weights, "--format"};
  refuses(words + Words{"sparse"}, "tilepipe compress");
  refuses(words + Words{"mxfp4", "--block", "1x128"}, "--block is for fp8-block");
  refuses(words + Words{"nvfp4", "--scale-rule", "floor"},
          "--scale-rule floor is for mxfp8 and mxfp4");
  refuses(words + Words{"nvfp4", "--tensor-scale", "nan"}, "not a positive, normal f32");
}

TEST_CASE("under --batch-invariant, NVFP4's scale for A does not follow the other rows") {
  const Layer in;
  const std::string first = saved("first.safetensors", part_of(in.a, 0, 0, 1));
  const auto first_row = [&](const std::string& a, const Words& flags) {
    succeeds(matmul(a, in.b_file, Words{"--format", "nvfp4", "--device", "sim:sm120"} + flags));
    return part_of(result(), 0, 0, 1);
  };
  CHECK_FALSE(same_bits(first_row(first, {}), first_row(in.a_file, {})));
  CHECK(same_bits(first_row(first, {"--batch-invariant"}),
                  first_row(in.a_file, {"--batch-invariant"})));
  refuses(matmul(saved("large.safetensors", filled(DType::kF32, {1, kK}, 1e4)), in.b_file,
                 {"--format", "nvfp4", "--batch-invariant"}),
          "give every batch the same --a-tensor-scale");
}

}  // namespace
}  // namespace tilepipe::testing
