// `tune`, `precompile`, `info`, and the flags that change which kernel runs.
#include <regex>

#include <absl/strings/str_split.h>

#include <tilepipe/runtime/module/module.h>
#include <tilepipe/runtime/tuning/table.h>

#include "tests/examples/cli/command.h"

namespace tilepipe::testing {
namespace {

Outcome command_with(const Words& variables, const Words& words) {
  return run_program(Words{"/usr/bin/env"} + variables + Words{command_path()} + words);
}

Words lines_of(const std::string& text) { return absl::StrSplit(text, '\n', absl::SkipEmpty()); }

Words tune(const Words& more) {
  return Words{"tune", "--device", "sim:sm90", "--table", path("table.json")} + more;
}

// The shapes that a run of `tune` went through.
Words shapes_in(const std::string& out) {
  Words shapes;
  const std::regex line(R"(\[\d+/\d+\] (\S+): )");
  for (std::sregex_iterator each(out.begin(), out.end(), line); each != std::sregex_iterator();
       ++each)
    shapes.push_back((*each)[1]);
  return shapes;
}

Words tune_file(const std::string& contents) {
  REQUIRE_OK(write_file(path("shapes.csv"), contents));
  return tune({"--shapes", path("shapes.csv")});
}

// Few rows and a long K, for which K is split unless that is forbidden.
Words thin_product(i64 rows, const Words& more) {
  return matmul(saved("a.safetensors", part_of(normal(DType::kBf16, 8, 4096, 1), 0, 0, rows)),
                saved("b.safetensors", normal(DType::kBf16, 64, 4096, 2)),
                Words{"--device", "sim:sm90", "--out-dtype", "f32"} + more);
}

TEST_CASE("tune settles the whole benchmark by cost, and lists the table") {
  std::filesystem::remove(path("table.json"));
  const std::string out = succeeds(tune({}));
  CHECK(absl::StrContains(out, "it selects by cost"));
  const Words shapes = shapes_in(out);
  CHECK_EQ(shapes.size(), 56);
  CHECK_EQ(std::ranges::count(shapes, "fp8-block:32x16x7168x2048"), 1);
  const TuningEntries entries = must(TuningTable(path("table.json")).entries());
  CHECK_GE(entries.size(), shapes.size());
  CHECK(std::ranges::none_of(
      entries, [](const auto& entry) { return entry.second.microseconds.has_value(); }));
  says(tune({"--list"}), "gemm m=4096 n=14336 k=4096");
  const std::string before = must(read_file(path("table.json")));
  succeeds(tune({}));
  CHECK_EQ(must(read_file(path("table.json"))), before);
}

TEST_CASE("matmul takes its kernel from the table that tune wrote") {
  std::filesystem::remove(path("table.json"));
  succeeds(tune({"8x64x4096", "--out-dtype", "f32"}));
  const Words explain{"--explain", "--table", path("table.json")};
  const std::regex unsplit("kernel: swapped [^\n]*cluster 1x1\n");
  CHECK_FALSE(std::regex_search(succeeds(thin_product(8, explain)), unsplit));
  // A time in the entry shows that it was looked up.
  const TuningTable table(path("table.json"));
  for (const auto& [key, entry] : must(table.entries()))
    must(table.publish(key, {entry.config, 1.25}, true));
  says(thin_product(8, explain), "it was the fastest when tuned, at 1.25 us");
  says(thin_product(8, explain + Words{"--deterministic", "run-to-run"}),
       "it has the lowest estimate");
  refuses(thin_product(8, {"--table", path("none.json")}), "--table: cannot open");
}

TEST_CASE("tune and precompile take every format, on every architecture") {
  std::filesystem::remove(path("table.json"));
  const Words shapes{"mxfp4:16x128x256", "sparse:16x128x256", "nvfp4:4x16x128x256"};
  CHECK((shapes_in(succeeds(tune(shapes))) == shapes));
  says(tune({"--list"}), "unpacking gemm m=16 n=128 k=256");
  says(tune({"--list"}), "sparse gemm m=16 n=128 k=256");
  succeeds({"tune", "--device", "sim:sm100", "--table", path("table.json"), "512x512x512"});
  says(tune({"--list"}), "sm100 gemm m=512");

  const Words list{"precompile", "--out", path("unused"), "--list", "--arch"};
  says(list + Words{"sm_90a", shapes[0]}, "UnpackingGemm");
  says(list + Words{"sm_90a", shapes[1]}, "SparseGemm");
  says(list + Words{"sm_120a", shapes[2], "--a-format", "nvfp4"}, "Sm120Gemm");
}

TEST_CASE("on Blackwell a microscaled shape has two such operands, unless A is named") {
  for (const char* arch : {"sm_100a", "sm_120a"}) {
    const auto listed = [&](const Words& more) {
      return succeeds(Words{"precompile", "--out", path("unused"), "--list", "--arch", arch} +
                      more);
    };
    CHECK_EQ(listed({"mxfp4:16x128x256"}), listed({"mxfp4:16x128x256", "--a-format", "mxfp4"}));
    CHECK(absl::StrContains(listed({"mxfp4:16x128x256", "--a-format", "bf16"}), "UnpackingGemm"));
    const Words shapes{"fp8-block:16x128x256", "16x128x256"};
    CHECK_FALSE(absl::StrContains(listed(shapes), "power_of_two_scales"));
    CHECK(
        absl::StrContains(listed(shapes + Words{"--power-of-two-scales"}), "power_of_two_scales"));
  }
  refuses(tune({"16x128x256", "--power-of-two-scales"}), "both fp8-block");
  std::filesystem::remove(path("table.json"));
  // All but the 10 sparse shapes, and the 48 of its own suite.
  const Words words{"tune", "--device", "sim:sm100", "--table", path("table.json")};
  CHECK_EQ(shapes_in(succeeds(words)).size(), 94);
}

TEST_CASE("tune and precompile take affine weights, with any tokens that suit them") {
  std::filesystem::remove(path("table.json"));
  // Too large to be launched, so nothing is compiled.
  const Words shapes{"int4-group64:16x1024x1024", "fp8-row:16x1024x1024",
                     "int8-row:4x16x1024x1024"};
  CHECK((shapes_in(succeeds(tune(shapes))) == shapes));
  says(tune({"--list"}), "affine gemm m=16 n=1024 k=1024");

  const Words list{"precompile", "--out", path("unused"), "--list", "--arch", "sm_90a"};
  says(list + Words{shapes[0]}, ".group = 64, .packed = true");
  says(list + Words{shapes[1], "--a-format", "fp8-row"},
       "SwappedGemm<GemmConfig{.input = DType::kE4m3");
  says(list + Words{"fp8-block:16x128x256", "--a-format", "bf16"}, ".square = true");
}

TEST_CASE("the guarantees change the kernel, and hold") {
  const auto first_row = [](i64 rows, const Words& flags) {
    succeeds(thin_product(rows, flags));
    return part_of(result(), 0, 0, 1);
  };
  const Words few{"--sms", "1"};
  CHECK_FALSE(same_bits(first_row(8, {}), first_row(8, few)));
  for (const Words& flags : {Words{"--batch-invariant"}, Words{"--deterministic", "gpu-to-gpu"}})
    CHECK(same_bits(first_row(8, flags), first_row(1, flags + few)));
  const Outcome off = command_with({"TILEPIPE_DETERMINISTIC=1"},
                                   thin_product(8, {"--deterministic", "off", "--explain"}));
  CHECK_EQ(off.status, 0);
  CHECK_FALSE(absl::StrContains(off.out, "deterministic mode"));
  says(tune({"16x4096x4096", "--deterministic", "run-to-run"}), "nothing is stored");
}

TEST_CASE("a list of shapes is read however it was saved") {
  const Words expected{"bf16:16x4096x7168", "fp8-block:8x32x512x2048"};
  std::string utf16 = "\xff\xfe";
  for (const char c : std::string("16x4096x7168\r\nfp8-block:8x32x512x2048\r\n"))
    utf16 += {c, '\0'};
  const std::string spreadsheet =
      "\"N\";\"K\";\"M\";Format;Experts;Note\n4096;7168;16;;;q, k and v\n"
      ";;;;;\n512;2048;32;fp8-block;8;\n";
  for (const std::string& text :
       Words{"# Decode\n16x4096x7168\n\nfp8-block:8x32x512x2048  # Experts",
             "\ufeff16 X 4096 X 7168\r\nFP8-Block 8\u00d732\u00d7512\u00d72048\r\n",
             "16, 4096, 7168\rfp8-block, 8, 32, 512, 2048\r", spreadsheet,
             "m\tn\tk\tformat\te\n16\t4096\t7168\n32\t512\t2048\tfp8-block\t8\n", utf16}) {
    INFO(text);
    CHECK((shapes_in(succeeds(tune_file(text))) == expected));
  }
  CHECK((shapes_in(succeeds(tune({"15..16x4096x7168", "--format", "f16"}))) ==
         Words{"f16:15x4096x7168", "f16:16x4096x7168"}));

  refuses(tune_file("16x4096x4096\n16;7,168;4096\n"), "line 2 of");
  CHECK((shapes_in(succeeds(tune_file("sep=;\n1.6E+01;4096.0;7168"))) == Words{expected[0]}));
  refuses(tune_file("16;4.000;4096"), "'4.000' is no size");
  refuses(tune_file("16,4,096,4096"), "'096' is no size");
  refuses(tune_file("16x7,168x4096"), "a shape is [FORMAT:]MxNxK");
  refuses(tune_file("m,n,k\n16,7,168,4096"), "more cells than the 3 of the header");
  refuses(tune_file("# Nothing\n"), "the list has no shape");
  refuses(tune({"0x64x64"}), "'0' is no size");
  refuses(tune({"1..1000000x64x64"}), "the limit is 65536 shapes");
  refuses(tune({"int4:1x64x64"}), "the format is 'int4'");
  refuses(tune({"1073741824x1073741824x1073741824"}), "1073741824");
}

TEST_CASE("a # is a column's name, text in a cell, or a comment") {
  const Words expected{"bf16:16x4096x7168", "bf16:32x512x2048"};
  for (const std::string& text :
       Words{"#,M,N,K\n1,16,4096,7168\n# Then, a, smaller, one\n#2,32,512,2048\n",
             "name,m,n,k\nlayer #1,16,4096,7168\n\"#2\",32,512,2048\n",
             "name,m,n,k,e\na,16,4096,7168,0.0\nb,32,512,2048,\nTotal,48,4608,9216,0\n",
             "m;#;n;k\n16;#1;4096;7168\n32;;512;2048\n",
             "#\tM\tN\tK\n16\t4096\t7168\n32\t512\t2048\n",
             "# m,n,k\n16,4096,7168 # q; \"k\n32,512,2048\n",
             "m n k # sizes\n16 4096 7168 # q, k, v\n32 512 2048\n",
             "m,n,k,format # sizes\n16,4096,7168 # not, fp8\n,,,# Next\n32,512,2048,bf16\t# a, b\n",
             "Shapes, May\n,,\nnote,m,n,k\n\"two\n\"\"lines\"\"\",16,4096,7168\na;b,32,512,2048"}) {
    INFO(text);
    CHECK((shapes_in(succeeds(tune_file(text))) == expected));
  }
  const std::string notes =
      command(tune_file("16x40g6x64\nname,m,n,k\n#1,8,64,64\nb,16,64,64\n")).err;
  CHECK(absl::StrContains(notes, "is '16x40g6x64': it is no shape"));
  CHECK(absl::StrContains(notes, "is '#1,8,64,64': it is taken as a comment"));
  refuses(tune_file("note,m,n,k\r\n\"a\r\nb\",8,64,64\r\nEnd,,,\r\n"), "line 4 of");
  refuses(tune_file("m,n,k,format\n8,64,64,#REF!\n"), "the format is '#REF!'");
  refuses(tune_file("#,m,n,k\n1,8,64,64\n2,8,64\n"), "line 3 of");
  refuses(tune_file("name,m,n,k\nlayer #1,8,64,x\n"), "'x' is no size");
}

TEST_CASE("--gate-limit limits SiLU's gate, even at 7, and needs a gate") {
  const HostTensor b =
      matrix_of(DType::kBf16, 128, 64, [](i64 row, i64 /*col*/) { return row % 2 ? -0.5 : 0.25; });
  const Words plain =
      matmul(saved("a.safetensors", filled(DType::kBf16, {8, 64}, 1)), saved("b.safetensors", b),
             {"--device", "sim:sm90", "--out-dtype", "f32", "--activation", "silu", "--check"});
  succeeds(plain + Words{"--gate", "interleaved", "--gate-limit", "7"});
  CHECK_EQ(result().get(0), doctest::Approx(-48.95536));
  refuses(plain + Words{"--gate-limit", "10"}, "--gate-limit requires --gate");
  says({"precompile", "--out", path("unused"), "--list", "--arch", "sm_90a", "8x128x64", "--gate",
        "interleaved", "--gate-limit", "7"},
       ".limit_gate = true");
}

TEST_CASE("a precompiled folder serves matmul with no compiler") {
  const std::string folder = path("kernels");
  const Words words{"precompile", "--arch",    "sim:sm90",    "--out",
                    folder,       "8x64x4096", "--out-dtype", "f32"};
  succeeds(words);
  CHECK(std::regex_search(succeeds(words),
                          std::regex(R"(kernels: (\d+) for sim:sm90, of which \1 were there)")));
  const Words variables{"TILEPIPE_PRECOMPILED=" + folder, "TILEPIPE_MISS_IS_ERROR=1",
                        "TILEPIPE_CACHE_PATH=" + path("empty")};
  const Outcome served = command_with(variables, thin_product(8, {"--check"}));
  CHECK_MESSAGE(served.status == 0, served.err);
  CHECK_EQ(command_with(variables, thin_product(8, {"--format", "f16"})).status, 2);
  const std::string info =
      command_with(variables + Words{"TILEPIPE_DETERMINISTIC=1"}, {"info"}).out;
  for (const std::string& part :
       Words{folder + "; a miss is an error", "sim:sm120", "tuning-v1.json", "run-to-run"})
    CHECK_MESSAGE(absl::StrContains(info, part), part);
}

TEST_CASE("matmul hands its tensors over as they are stored, and precompile knows of that") {
  const HostTensor b = normal(DType::kBf16, 67, 200, 2);
  const std::string a_file = saved("a.safetensors", normal(DType::kBf16, 5, 200, 1));
  const Words flags{"--device", "sim:sm90", "--explain", "--check"};
  const std::string kernel = lines_of(succeeds(matmul(a_file, saved("b.safetensors", b),
                                                      flags + Words{"--format", "fp8-block"})))
                                 .at(6);
  CHECK(absl::StrContains(kernel, "Gemm<"));
  const Words list{"precompile", "--out", path("unused"), "--list", "--arch", "sm_90a"};
  says(list + Words{"fp8-block:5x67x200"}, kernel);
  says(matmul(a_file, saved("b.safetensors", normal(DType::kBf16, 200, 64, 2)),
              flags + Words{"--transpose-b"}),
       ".b_transposed = true");
}

TEST_CASE("precompile prints what each cubin needs" *
          doctest::skip(!Toolchain::find().nvrtc.ok())) {
  const std::string out =
      succeeds({"precompile", "--arch", "sm_90a", "--out", path("cubins"), "4096x4096x4096"});
  CHECK(std::regex_search(
      out,
      std::regex(
          R"(\.cubin: \d{6} bytes of shared memory, 1\d\d registers, 0 bytes of spills\n  \w+Gemm<)")));
}

TEST_CASE("the default kernels are few, and are each architecture's own") {
  const auto listed = [](const char* arch, const Words& more = {}) {
    return succeeds(Words{"precompile", "--arch", arch, "--out", path("unused"), "--list"} + more);
  };
  const std::string hopper = listed("sm_90a");
  CHECK_LT(lines_of(hopper).size(), 120);
  for (const char* kernel :
       {"DenseGemm", "SwappedGemm", "BlockScaledGemm", "Grouping::kRows", "QuantizeFp8",
        "QuantizeMicro", "UnpackingGemm", "SparseGemm", "CompressSparse", "ScatterAdd"})
    CHECK_MESSAGE(absl::StrContains(hopper, kernel), kernel);
  for (const std::string& kernel : lines_of(listed("sm_90a", {"1x4096x7168"})))
    CHECK_MESSAGE(absl::StrContains(hopper, kernel), kernel);
  // The others are for scales that are not in the library's own layout.
  CHECK(std::ranges::any_of(
      lines_of(listed("sm_90a", {"fp8-block:32x16x4096x7168"})), [&](const std::string& kernel) {
        return absl::StrContains(kernel, "Gemm<") && absl::StrContains(hopper, kernel);
      }));
  CHECK_GT(lines_of(listed("sm_90a", {"1x4096x7168", "--candidates"})).size(), 4);
  CHECK(absl::StrContains(listed("sm_90a", {"--only", "microscaled,sparse"}), "kNvFp4, .packed"));
  CHECK(absl::StrContains(listed("sm_100a"), "Sm100Gemm"));
  CHECK(absl::StrContains(listed("sm_120a"), "Sm120Gemm"));
  CHECK_FALSE(absl::StrContains(listed("sm_120a"), "SwappedGemm"));
  CHECK_FALSE(std::filesystem::exists(path("unused")));

  const Words words{"precompile", "--out", path("unused"), "--arch"};
  refuses(words + Words{"sm_80"}, "the arch is 'sm_80'");
  refuses(words + Words{"sm_120a", "sparse:16x64x128"}, "needs sm_90a");
  refuses(words + Words{"sm_120a", "--only", "sparse"}, "has no kernel of those kinds");
  refuses(words + Words{"sm_90a", "--out-dtype", "f16"}, "describe shapes");
}

}  // namespace
}  // namespace tilepipe::testing
