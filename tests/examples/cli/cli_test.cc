// The command, run as a user runs it.
#include <fstream>
#include <regex>

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include <tilepipe/layout/notation.h>
#include <tilepipe/ops/formats/checkpoint.h>

#include "tests/examples/cli/command.h"

namespace tilepipe::testing {
namespace {

struct Inputs {
  HostTensor a = normal(DType::kF32, 9, 150, 1);
  HostTensor b = normal(DType::kF32, 136, 150, 2);
  std::string a_file = path("a.npy");
  std::string model = path("model:1.safetensors");

  Inputs() {
    const HostTensor b_transposed = must(HostTensor::copy_of(b.view().transposed()));
    const HostTensor half = must(b.converted(DType::kF16));
    const HostTensor bias = filled(DType::kF32, {136}, 0);
    REQUIRE_OK(write_npy(a_file, a));
    REQUIRE_OK(write_safetensors(
        model, {{"w", &b}, {"conv:w", &b_transposed}, {"half", &half}, {"bias", &bias}}));
  }
};

DEVICE_TEST("quantize writes what matmul reads back, with the library's bits") {
  const Inputs in;
  const std::string name = device.info().simulated ? device.info().name : "gpu";
  const std::string weights = path("w.safetensors");
  succeeds({"quantize", "--in", in.model + ":conv:w", "--transpose", "--format", "fp8-block",
            "--out", weights, "--device", name});
  const HostFp8 b = must(reference_quantize_fp8(in.b, Fp8Block::k128x128));
  CHECK(same_bits(must(read_fp8(must(TensorFile::open(weights)), "weight")), b));

  const HostTensor expected =
      run_gemm(device, must(reference_quantize_fp8(in.a, Fp8Block::k1x128)), b);
  const std::string out = succeeds(
      matmul(in.a_file, weights,
             {"--check", "--device", name, "--deterministic", "gpu-to-gpu", "--batch-invariant"}));
  CHECK(std::regex_search(out, std::regex("multiplied as fp8-block[^]*kernel error: "
                                          "1\\.\\d+e-03[^]*conversion loss: 2\\.\\d+e-02")));
  CHECK(same_bits(result(), expected));

  succeeds({"quantize", "--in", in.a_file, "--format", "fp8-block", "--block", "1x128", "--out",
            path("x.safetensors"), "--device", name});
  CHECK(absl::StrContains(
      succeeds(matmul(path("x.safetensors"), weights + ":weight", {"--check", "--device", name})),
      "conversion loss: 0.00e+00"));
  CHECK(same_bits(result(), expected));
  succeeds(matmul(in.a_file, in.model + ":w", {"--format", "fp8-block", "--device", name}));
  CHECK(same_bits(result(), expected));
  // A matrix with 128x128 scales serves as A without loss.
  CHECK(absl::StrContains(succeeds(matmul(weights, weights, {"--check", "--device", name})),
                          "conversion loss: 0.00e+00"));
  // And one with 1x128 scales as B.
  CHECK(absl::StrContains(
      succeeds(matmul(weights, path("x.safetensors"), {"--check", "--device", name})),
      "conversion loss: 0.00e+00"));
}

TEST_CASE("without a format, B is used as stored") {
  const Inputs in;
  CHECK(absl::StrContains(
      succeeds(matmul(in.a_file, in.model + ":half", {"--out-dtype", "f16", "--check"})),
      "a: [9, 150] f32, multiplied as f16"));
  CHECK((result().dtype() == DType::kF16));
  CHECK(absl::StrContains(
      succeeds(matmul(in.a_file, in.model + ":conv:w", {"--transpose-b", "--check"})),
      "multiplied as bf16"));
  succeeds({"matmul", "--a", in.a_file, "--b", in.model + ":w", "--out", path("d.npy")});
  CHECK((values_of(must(must(TensorFile::open(path("d.npy"))).read(""))) == values_of(result())));
}

TEST_CASE("a result that overflows fails the check with status 1") {
  REQUIRE_OK(write_npy(path("large.npy"), filled(DType::kF16, {8, 8}, 1000)));
  const Outcome outcome =
      command(matmul(path("large.npy"), path("large.npy"), {"--out-dtype", "f16", "--check"}));
  CHECK_EQ(outcome.status, 1);
  CHECK(absl::StrContains(outcome.err, "the check failed"));
}

TEST_CASE("bad input gives status 2 and a sentence, and leaves the output as it was") {
  const Inputs in;
  const std::string b = in.model + ":w";
  REQUIRE_OK(write_file(path("d.safetensors"), "earlier"));
  REQUIRE_OK(write_file(path("cut.npy"), must(read_file(in.a_file)).substr(0, 500)));
  refuses(matmul(path("cut.npy"), b), "truncated");
  refuses(matmul(path("none.npy"), b), "--a: cannot open");
  refuses(matmul(in.a_file, in.model + ":weight"), "has no tensor 'weight'; it holds w, ");
  refuses(matmul(in.a_file, in.model), "name one tensor");
  refuses(matmul(in.a_file, in.model + ":bias"), "has the shape [136]; it must be a matrix");
  refuses(matmul(in.a_file, in.model + ":conv:w"),
          "the same K, not 150 and 136 (for a B stored as [K, N], add --transpose-b)");
  refuses(matmul(in.a_file, b, {"--format", "int3"}), "--format is 'int3'");
  refuses(matmul(in.a_file, b, {"--a-format", "fp8-block"}), "no kernel multiplies those two");
  refuses(matmul(in.a_file, b, {"--device", "tpu"}), "the device is 'tpu'");
  refuses(matmul(in.a_file, b, {"--device", "sim:sm90", "--sms", "0"}), "sms is 0");
  refuses(matmul(in.a_file, b, {"--deterministic", "maybe"}), "maybe");
  refuses({"matmul", "--a", in.a_file, "--b", b, "--out", path("no/folder.npy")},
          "--out: cannot write");
  refuses({"matmul", "--a", in.a_file}, "--b");
  refuses({"quantize", "--in", b, "--format", "fp8-block", "--out", path("q.npy")},
          "need a .safetensors file");
  refuses({"frobnicate"}, "frobnicate");
  CHECK_EQ(must(read_file(path("d.safetensors"))), "earlier");
}

TEST_CASE("a trace has a track for each role, and a summary") {
  const std::string out =
      succeeds(matmul(saved("tall.safetensors", normal(DType::kBf16, 256, 152, 3)),
                      saved("wide.safetensors", normal(DType::kBf16, 136, 152, 2)),
                      {"--device", "sim:sm90", "--sms", "2", "--trace", path("trace.json")}));
  CHECK(std::regex_search(out, std::regex("'math' waits \\d+% of the time for 'load'")));
  CHECK(absl::StrContains(out, "no bank conflicts"));
  const std::string events =
      nlohmann::json::parse(must(read_file(path("trace.json")))).at("traceEvents").dump();
  CHECK(std::regex_search(events, std::regex(R"(math \(warp \d+\) MMAs)")));
  CHECK(std::regex_search(events, std::regex(R"(load \(warp \d+\) copies)")));
}

TEST_CASE("info and demo run") {
  CHECK(absl::StrContains(succeeds({"info"}), "sim:sm90"));
  CHECK(std::regex_search(succeeds({"demo"}), std::regex("device: [^]*time: [^]*kernel error: ")));
}

TEST_CASE("layout computes, refuses and draws") {
  CHECK_EQ(succeeds({"layout", "table", "(2,3):(3,1)"}), "(0,3,1,4,2,5)\n");
  CHECK_EQ(succeeds({"layout", "zipped_divide (8,4):(4,1) [4:1;2:1]"}),
           "((4,2),(2,2)):((4,1),(16,2))\n");
  CHECK_EQ(succeeds({"layout", "composition", "(4,12):(1,4)", "[(2,2):(1,2);6:2]"}),
           "((2,2),6):((1,2),8)\n");
  CHECK_EQ(succeeds({"layout", "composition", "(3,8):(9,1)", "7:1"}), "none\n");
  CHECK_EQ(succeeds({"layout", "swizzle", "1", "0", "-1", "(0,1,2,3)"}), "(0,3,2,1)\n");
  refuses({"layout", "size", "(2,3):(1)"}, "nested alike");
  refuses({"layout", "eval", "(2,3):(1,2)", "6"}, "index 6 is outside");
  refuses({"layout", "table", "2000000000:1"}, "a table has at most");
  refuses({"layout", "swizzle", "40", "0", "40", "(1)"}, "must lie in 31 bits");
  refuses({"layout", "size"}, "size takes LAYOUT");

  CHECK_EQ(succeeds({"layout", "draw_swizzle", "1", "0", "1", "(2,2):(2,1)"}),
           "(2,2):(2,1) under swizzle 1 0 1\n    0 1\n  +----\n0 | 0 1\n1 | 3 2\n");
  const std::string threads =
      succeeds({"layout", "draw_threads", "(2,2):(2,1)", "2", "2", "--svg", path("threads.svg")});
  CHECK(absl::StrContains(threads, "0 | T0V0 T1V0\n1 | T0V1 T1V1\n"));
  CHECK(std::regex_search(must(read_file(path("threads.svg"))),
                          std::regex("^<svg [^]*>T1V1</text>\n</svg>")));
}

GOLDEN_TEST("layout takes every recorded line") {
  std::ifstream cases(golden_folder() / "layout" / "cases.txt");
  int count = 0;
  for (std::string line; std::getline(cases, line); ++count) {
    INFO(line);
    const std::pair<std::string, std::string> sides = absl::StrSplit(line, " = ");
    const Words words = absl::StrSplit("layout " + sides.first, ' ');
    const std::string out = succeeds(words);
    const Parsed<Layout> expected = parse_layout(sides.second);
    if (!expected.ok()) {
      CHECK_EQ(out, sides.second + "\n");
    } else if (words[1] != "left_inverse") {  // Which is free outside the image; see tests/layout.
      CHECK_EQ(to_string(coalesce(parse_layout(out).value)), to_string(coalesce(expected.value)));
    }
  }
  CHECK_GT(count, 0);
}

}  // namespace
}  // namespace tilepipe::testing
