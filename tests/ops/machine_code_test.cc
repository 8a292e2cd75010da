// Compiles the built-in kernels for sm_90a with both of NVIDIA's compilers, and reads what comes
// out. None of it needs a GPU.
#include <regex>

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include <tilepipe/ops/gemm/choice.h>
#include <tilepipe/runtime/module/module.h>

#include "tests/support/program.h"

namespace tilepipe::testing {
namespace {

struct Source {
  std::string text;
  std::string type;
};

Source source_of(const GemmConfig& config) {
  return {detail::gemm_source(config), detail::gemm_kernel_type(config)};
}

Cubin with_nvrtc(const Source& source, bool probed = false) {
  return must(
      Module::built_in("kernel", source.text).compile_for_gpu(source.type, {.probed = probed}));
}

Cubin with_nvcc(const Source& source) {
  const std::string input = scratch_folder() / "kernel.cu";
  const std::string output = scratch_folder() / "kernel.cubin";
  REQUIRE_OK(write_file(
      input, source.text + "\n#include <tilepipe/runtime/isa/entry.h>\nTILEPIPE_EXPORT_KERNEL(" +
                 source.type + ")\n"));
  const Outcome compiled = run_program({TILEPIPE_NVCC, "-std=c++20", "--expt-relaxed-constexpr",
                                        "-cubin", "-arch=sm_90a", "-Xptxas", "-v", "-I",
                                        TILEPIPE_INCLUDE_DIR, input, "-o", output});
  REQUIRE_MESSAGE(compiled.status == 0, compiled.err);
  return {must(read_file(output)), compiled.out + compiled.err};
}

// ptxas tells of a serialized wgmma or an ignored setmaxnreg only as information, numbered C75xx.
std::string faults_in(const std::string& log) {
  std::string faults;
  if (!absl::StrContains(log, " 0 bytes stack frame") ||
      std::regex_search(log, std::regex("[1-9][0-9]* bytes (stack|spill)")))
    faults += "local memory;";
  if (absl::StrContains(log, "(C75")) faults += "serialized;";
  if (absl::StrContains(log, "warning")) faults += "warning;";
  return faults;
}

void check_clean(const Source& source, const Cubin& cubin) {
  INFO(source.type, "\n", cubin.log);
  CHECK_EQ(faults_in(cubin.log), "");
  // The roles share out exactly this many. With fewer, setmaxnreg would wait for ever.
  if (absl::StrContains(source.type, "Gemm"))
    CHECK(absl::StrContains(cubin.log, "Used 168 registers"));
  CHECK(absl::StrContains(cubin.bytes, "tilepipe_facts"));
}

// Every kernel that the ops can choose for these types.
std::vector<GemmConfig> all_configs(DType input, DType output) {
  std::vector<GemmConfig> configs;
  for (const bool tma_output : {true, false}) {
    for (const auto& [operands, scales] :
         {std::pair{true, true}, {true, false}, {false, input != DType::kE4m3}}) {
      if (operands && !scales && input != DType::kE4m3) continue;
      const auto some = detail::gemm_candidates({.input = input,
                                                 .output = output,
                                                 .tma_operands = operands,
                                                 .tma_scales = scales,
                                                 .tma_output = tma_output});
      configs.insert(configs.end(), some.begin(), some.end());
    }
  }
  return configs;
}

TEST_CASE("NVRTC compiles every GEMM with no local memory and no serialized wgmma") {
  for (const DType input : {DType::kBf16, DType::kE4m3}) {
    for (const DType output : {DType::kBf16, DType::kF32}) {
      for (const GemmConfig& config : all_configs(input, output))
        check_clean(source_of(config), with_nvrtc(source_of(config)));
    }
  }
  // f16 changes only the names of instructions.
  for (const DType input : {DType::kF16, DType::kE4m3}) {
    const Source source = source_of({.input = input, .output = DType::kF16});
    check_clean(source, with_nvrtc(source));
  }
}

TEST_CASE("nvcc compiles each tile and each way of access as cleanly") {
  for (const DType input : {DType::kBf16, DType::kE4m3}) {
    for (const GemmConfig& config : all_configs(input, DType::kBf16)) {
      const bool fast = config.tma_operands && config.tma_scales && config.tma_output;
      if (fast ? config.cluster_m == 2
               : config.tile_n == 128 && config.cluster_m == 1 && !config.tma_output) {
        check_clean(source_of(config), with_nvcc(source_of(config)));
      }
    }
  }
}

TEST_CASE("the quantisers use no local memory") {
  for (const Fp8Block block : {Fp8Block::k1x128, Fp8Block::k128x128}) {
    for (const DType input : {DType::kBf16, DType::kF16, DType::kF32}) {
      const Source source{detail::quantize_source(), detail::quantize_kernel_type(input, block)};
      check_clean(source, with_nvrtc(source));
      if (input == DType::kBf16) check_clean(source, with_nvcc(source));
    }
  }
}

TEST_CASE("the examples compile as cleanly") {
  for (const auto& [folder, type] : {std::pair{"first_pipeline", "Add"},
                                     {"small_gemm", "SmallGemm"},
                                     {"scaled_gemm", "ScaledGemm"},
                                     {"gated_mlp", "GatedMlp"},
                                     {"attention", "Attention"},
                                     {"rms_norm", "RmsNorm"}}) {
    const std::string path =
        absl::StrFormat("%s/examples/%s/kernel.h", TILEPIPE_SOURCE_DIR, folder);
    check_clean({"", type}, must(must(Module::from_file(path)).compile_for_gpu(type)));
    check_clean({"", type}, with_nvcc({"#include \"" + path + "\"", type}));
  }
}

TEST_CASE("debug mode keeps wgmma asynchronous, and leaves no trace in a plain build") {
  for (const DType input : {DType::kBf16, DType::kE4m3}) {
    const Source source = source_of({.input = input});
    const Cubin probed = with_nvrtc(source, true);
    CHECK_MESSAGE(!absl::StrContains(faults_in(probed.log), "serialized"), probed.log);
    CHECK(absl::StrContains(probed.bytes, "tilepipe_probe"));
    CHECK_FALSE(absl::StrContains(with_nvrtc(source).bytes, "tilepipe_probe"));
  }
}

TEST_CASE("the check sees local memory and a serialized wgmma") {
  const std::string faulty = R"(
    #include <tilepipe/pipeline/pipeline.h>
    using namespace tilepipe;
    template <bool Spills> struct Faulty {
      struct Params { GlobalPtr<float> out; int steps; };
      struct Smem { SMemTileArray<bf16, k_major<bf16>(64, 64), 1>::Storage tile; };
      static constexpr BlockShape kShape{};
      TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
        RegisterTile<float, 64> sums;
        const auto tile = smem.tile.view()[0];
        for (int step = 0; step < p.steps; ++step) {
          mma_fence(sums);
          mma_async(sums, tile, tile, step > 0);
          mma_commit();
          mma_wait<Spills ? 0 : 1>(sums);
          float recent[64];
          for (int i = 0; Spills && i < p.steps; ++i) recent[i * step % 64] = (p.out + i).load();
          p.out.store(Spills ? recent[step % 64] : sums[0]);
        }
        mma_wait<0>(sums);
      }
    };)";
  CHECK(absl::StrContains(faults_in(with_nvrtc({faulty, "Faulty<true>"}).log), "local memory"));
  CHECK(absl::StrContains(faults_in(with_nvrtc({faulty, "Faulty<false>"}).log), "serialized"));
}

// The shortest loop that both multiplies and releases a stage, as a letter for each instruction
// that matters: Barrier wait, Fence, Mma, Wait, Arrive, Load, and x for an FFMA. R is a descriptor
// that had to be moved to the uniform registers.
std::string main_loop(const Cubin& cubin) {
  const std::string path = scratch_folder() / "loop.cubin";
  REQUIRE_OK(write_file(path, cubin.bytes));
  const std::string listing = run_program({TILEPIPE_NVDISASM, "--print-code", path}).out;
  const std::vector<std::pair<const char*, char>> letters{{"SYNCS.PHASECHK", 'B'},
                                                          {"WARPGROUP.ARRIVE", 'F'},
                                                          {"GMMA.", 'M'},
                                                          {"WARPGROUP.DEPBAR", 'W'},
                                                          {"SYNCS.ARRIVE", 'A'},
                                                          {"LDS", 'L'},
                                                          {"FFMA", 'x'},
                                                          {"R2UR", 'R'},
                                                          {"EXIT", 'E'}};
  std::string code;
  std::string shortest;
  std::map<std::string, size_t> labels;
  for (const absl::string_view line : absl::StrSplit(listing, '\n')) {
    if (absl::StartsWith(line, ".L_"))
      labels[std::string(line.substr(0, line.find(':')))] = code.size();
    for (const auto& [name, letter] : letters) {
      if (absl::StrContains(line, name)) code += letter;
    }
    const size_t target = line.find("`(");
    if (!absl::StrContains(line, "BRA") || target == absl::string_view::npos) continue;
    const auto start =
        labels.find(std::string(line.substr(target + 2, line.find(')', target) - target - 2)));
    const std::string loop = start == labels.end() ? "" : code.substr(start->second);
    const bool is_main = absl::StrContains(loop, "M") && absl::StrContains(loop, "A") &&
                         !absl::StrContains(loop, "E");
    if (is_main && (shortest.empty() || loop.size() < shortest.size())) shortest = loop;
  }
  return shortest;
}

TEST_CASE("the main loops are those of the raw kernels" * doctest::test_suite("disassembly")) {
  const std::string promotion(64, 'x');
  for (const DType input : {DType::kBf16, DType::kE4m3}) {
    const Source source = source_of({.input = input});
    const std::string expected =
        input == DType::kBf16 ? "BFMMMMWA"
                              : absl::StrFormat("FMMMMW%sFMMMMBLLLLWA%s", promotion, promotion);
    CHECK_EQ(main_loop(with_nvrtc(source)), expected);
    CHECK_EQ(main_loop(with_nvcc(source)), expected);
  }
}

}  // namespace
}  // namespace tilepipe::testing
