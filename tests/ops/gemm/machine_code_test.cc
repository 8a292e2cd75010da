// Compiles the built-in kernels for sm_90a with both of NVIDIA's compilers, and reads what comes
// out. None of it needs a GPU.
#include "tests/support/machine_code.h"

#include <atomic>
#include <regex>
#include <thread>

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include <tilepipe/ops/gemm/detail/plan.h>
#include <tilepipe/runtime/module/module.h>

#include "tests/support/paths.h"

namespace tilepipe::testing {
namespace {

struct Source {
  std::string text;
  std::string type;
};

Source source_of(const GemmConfig& config) {
  const detail::GemmProblem problem{.family = &detail::kDenseFamily};
  return {absl::StrFormat("#include <tilepipe/%s>\nusing namespace tilepipe;",
                          problem.family->kernel(problem, config).header),
          detail::kernel_of(problem, config).type};
}

Cubin with_nvrtc(const Source& source, bool probed = false) {
  const Module module = Module::built_in("kernel", source.text);
  // The cache serves a kernel that several cases want.
  return must(module.find_or_compile_for_gpu(source.type, {.probed = probed}));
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
  CHECK(absl::StrContains(cubin.bytes, "tilepipe_facts"));
}

void check_clean(const GemmConfig& config, bool by_nvcc = false) {
  const Source source = source_of(config);
  const Cubin cubin = by_nvcc ? with_nvcc(source) : with_nvrtc(source);
  check_clean(source, cubin);
  // The roles share out exactly this many. With fewer, setmaxnreg would wait for ever.
  if (config.warpgroups() == 2 && config.blocks_per_sm == 1)
    CHECK_MESSAGE(absl::StrContains(cubin.log, "Used 168 registers"), source.type);
}

std::vector<detail::RankedPlan> plans_for(const GemmConfig& given, i64 m, i64 n, i64 k,
                                          i64 groups = 1) {
  return must(detail::rank_plans({.family = &detail::kDenseFamily,
                                  .given = given,
                                  .m = m * groups,
                                  .n = n,
                                  .k = k,
                                  .groups = groups,
                                  .expected_count = given.grouping == Grouping::kDepth ? k : m,
                                  .sms = 132,
                                  .workspace_bytes = kMaxWorkspaceBytes,
                                  .pinned = {}}));
}

constexpr DType kFp8 = DType::kE4m3;
constexpr EpilogueConfig::Input kBf16Input{true, DType::kBf16};
constexpr EpilogueConfig::Scales kEachRow = EpilogueConfig::Scales::kEachRow;

// Each feature, and the heaviest epilogues.
constexpr GemmConfig kFeatures[] = {
    {.grouping = Grouping::kRows},
    {.input = kFp8, .grouping = Grouping::kRows},
    {.output = DType::kF32,
     .grouping = Grouping::kDepth,
     .a_transposed = true,
     .b_transposed = true,
     .epilogue = {.c = {true, DType::kF32}}},
    {.input = kFp8, .summing = Summing::kLineScales},
    {.epilogue = {.bias = kBf16Input, .activation = Activation::kGelu, .residual = kBf16Input}},
    {.input = DType::kI8,
     .epilogue = {.a_scale = kEachRow, .b_scale = kEachRow, .bias = kBf16Input}},
    {.input = kFp8,
     .output = kFp8,
     .grouping = Grouping::kRows,
     .epilogue = {.activation = Activation::kSilu, .gate = Gate::kHalves, .requantize = true}},
    {.input = kFp8, .tma_operands = false, .tma_scales = false, .tma_output = false},
    {},
    {.input = kFp8},
    {.input = kFp8, .tma_scales = false},
    {.input = kFp8, .output = DType::kF32, .tma_output = false},
    {.input = kFp8,
     .summing = Summing::kPromoted,
     .epilogue = {.a_scale = kEachRow, .b_scale = kEachRow, .bias = kBf16Input}},
    {.input = kFp8,
     .grouping = Grouping::kMasked,
     .epilogue = {.bias = kBf16Input, .residual = kBf16Input}},
    {.input = DType::kTf32, .output = DType::kF32, .grouping = Grouping::kBatch},
    {.tma_operands = false, .tma_output = false, .epilogue = {.bias = kBf16Input, .paired = false}},
    {.epilogue = {.bias = kBf16Input}},
    {.ragged_output = true},
    {.output = DType::kF32, .epilogue = {.c = {true, DType::kF32}}, .ragged_output = true},
    {.epilogue = {.residual = kBf16Input}, .ragged_output = true},
    {.input = kFp8,
     .tma_scales = false,
     .epilogue = {.bias = kBf16Input, .residual = kBf16Input},
     .ragged_output = true},
    {.input = kFp8, .grouping = Grouping::kRows, .tma_scales = false, .indexes_groups = true},
    {.grouping = Grouping::kRows, .epilogue = {.residual = kBf16Input}, .indexes_groups = true},
    {.tma_operands = false, .copied = Copied::kA},
    {.input = DType::kI8, .tma_operands = false, .copied = Copied::kB},
    {.input = kFp8, .tma_operands = false, .copied = Copied::kB},
    {.grouping = Grouping::kRows,
     .epilogue = {.bias = kBf16Input, .activation = Activation::kSilu, .gate = Gate::kInterleaved}},
};
constexpr size_t kQuickFeatures = 8;

TEST_CASE("the benchmark's kernels have no local memory and no serialized wgmma") {
  for (const DType input : {DType::kBf16, kFp8}) {
    for (const auto& [m, n, k] : {std::array{4096, 4096, 4096},
                                  {4096, 2112, 7168},
                                  {512, 4096, 4096},
                                  {16, 7168, 16384},
                                  {64, 4096, 7168},
                                  {128, 4096, 4096}})
      check_clean(plans_for({.input = input}, m, n, k)[0].plan.config);
  }
}

TEST_CASE("so has the large kernel of each feature") {
  for (const GemmConfig& given : std::span(kFeatures).first(kQuickFeatures))
    check_clean(plans_for(given, 4096, 4096, 4096)[0].plan.config);
  check_clean({.schedule = Schedule::kPingPong, .tile_n = 128}, true);
  check_clean(plans_for({.input = kFp8}, 128, 4096, 4096)[0].plan.config, true);
}

// They are compiled side by side, since there are hundreds.
void check_all_clean(const std::vector<GemmConfig>& configs) {
  std::vector<KernelSpec> kernels;
  for (const GemmConfig& config : configs) {
    const Source source = source_of(config);
    kernels.push_back({Module::built_in("kernel", source.text), source.type});
  }
  std::atomic<size_t> next = 0;
  const auto compile = [&] {
    for (size_t i = next++; i < kernels.size(); i = next++)
      kernels[i].module.find_or_compile_for_gpu(kernels[i].type, {}).IgnoreError();
  };
  {
    const std::jthread other(compile);
    compile();
  }
  for (const GemmConfig& config : configs) check_clean(config);
}

TEST_CASE("so has every candidate of each feature" * doctest::test_suite("exhaustive")) {
  std::vector<GemmConfig> configs;
  for (const GemmConfig& given : kFeatures) {
    for (const i64 m : {32, 64, 4096}) {
      for (const auto& [plan, estimate, rank] : plans_for(given, m, 4096, 4096)) {
        // Clusters, slices and repacks change only the loads and a few integers, and small tiles
        // have registers to spare.
        const GemmConfig& c = plan.config;
        const int least = c.carries ? 128 * 192 : c.promoted() ? 64 * 128 + 1 : 128 * 128;
        if (plan.slices == 1 && c.cluster_k != 4 && c.cluster_n == 1 && !plan.repack &&
            (c.swapped()
                 ? c.cluster_k == 2
                 : c.cluster_m == (c.tma_operands ? 2 : 1) && c.tile_m * c.tile_n >= least) &&
            std::ranges::count(configs, c) == 0)
          configs.push_back(c);
      }
    }
  }
  check_all_clean(configs);
}

TEST_CASE("so has each width that is near the limit of the registers" *
          doctest::test_suite("exhaustive")) {
  std::vector<GemmConfig> configs;
  for (const EpilogueConfig& steps :
       {EpilogueConfig{}, {.bias = kBf16Input, .residual = kBf16Input}}) {
    for (const DType output : {DType::kBf16, DType::kF32}) {
      configs.push_back(
          {.output = output, .epilogue = steps, .tile_n = 240, .ragged_output = true});
      configs.push_back({.input = kFp8,
                         .output = output,
                         .epilogue = steps,
                         .tile_n = steps.has_steps() ? 144 : 176,
                         .ragged_output = true});
    }
  }
  check_all_clean(configs);
}

TEST_CASE("the kernels around a product use no local memory") {
  for (const char* type : {"detail::RepackKernel<u8, true>", "detail::RepackKernel<u16, false>",
                           "detail::SliceSum<DType::kBf16, EpilogueConfig{.alpha = true}>"}) {
    const Source source{
        "#include <tilepipe/ops/gemm/device/detail/repack_kernel.h>\n"
        "#include <tilepipe/ops/gemm/device/detail/slice_sum_kernel.h>\nusing namespace tilepipe;",
        type};
    check_clean(source, with_nvrtc(source));
  }
}

TEST_CASE("the quantisers use no local memory") {
  for (const Fp8Block block : {Fp8Block::k1x128, Fp8Block::k128x128}) {
    for (const DType input : {DType::kBf16, DType::kF32}) {
      const Source source{detail::quantize_source(), detail::quantize_kernel_type(input, block)};
      check_clean(source, with_nvrtc(source));
    }
  }
}

TEST_CASE("the examples compile as cleanly") {
  for (const auto& [folder, type] : {std::pair{"first_pipeline", "Add"},
                                     {"small_gemm", "SmallGemm"},
                                     {"scaled_gemm", "ScaledGemm"},
                                     {"explicit_gemm", "ExplicitGemm"},
                                     {"convolution", "Convolution"},
                                     {"attention_backward", "FullBackward"},
                                     {"attention_backward", "CausalBackward"},
                                     {"paged_decode", "PagedDecode64"},
                                     {"paged_decode", "PagedDecode128"},
                                     {"mamba_scan", "MambaScan"},
                                     {"gated_mlp", "GatedMlp"},
                                     {"attention", "Attention"},
                                     {"attention", "PairedAttention"},
                                     {"attention", "CausalAttention"},
                                     {"rms_norm", "RmsNorm"}}) {
    const std::string path =
        absl::StrFormat("%s/examples/%s/kernel.h", TILEPIPE_SOURCE_DIR, folder);
    check_clean({"", type}, must(must(Module::from_file(path)).compile_for_gpu(type)));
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

// What `tilepipe_add_kernels` prints as it assembles a kernel.
std::string warnings_of(const Source& source) {
  const std::string stem = scratch_folder() / "embedded";
  REQUIRE_OK(write_file(stem + ".sm_90a.ptx",
                        ptx_of("sm_90a", {Module::built_in("kernel", source.text), source.type})));
  const Outcome outcome =
      run_program({TILEPIPE_CMAKE, std::string("-DNVCC=") + TILEPIPE_NVCC,
                   std::string("-DHOST_COMPILER=") + TILEPIPE_CXX, "-DSTEM=" + stem,
                   "-DBUILDS=sm_90a", "-DKERNEL=K", "-P", source_file("cmake/embed-cubins.cmake")});
  REQUIRE_MESSAGE(outcome.status == 0, outcome.err);
  return outcome.err;
}

TEST_CASE("the build warns of spills") {
  const std::string reverses = R"(
    #include <tilepipe/runtime/isa/memory.h>
    using namespace tilepipe;
    template <int Blocks> struct Reverse {
      using Params = GlobalPtr<u32>;
      struct Smem {};
      static constexpr BlockShape kShape{.blocks_per_sm = Blocks};
      TILEPIPE_DEVICE static void run(const Params& p, Smem&) {
        u32 words[64];
        TILEPIPE_UNROLL
        for (int i = 0; i < 64; ++i) words[i] = (p + i).load();
        TILEPIPE_UNROLL
        for (int i = 0; i < 64; ++i) (p + i).store(words[63 - i]);
      }
    };)";
  CHECK_EQ(warnings_of({reverses, "Reverse<1>"}), "");
  CHECK(absl::StrContains(warnings_of({reverses, "Reverse<16>"}), "K spills"));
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
  CHECK(absl::StrContains(warnings_of({faulty, "Faulty<false>"}), "K waits for each wgmma"));
}

// With P for a proxy fence and x for an FFMA. R is a descriptor that had to be moved to the uniform
// registers.
std::string main_loop(const Cubin& cubin) {
  return letters_of(main_loop_in(checked_listing(cubin)),
                    {{"FENCE.VIEW", 'P'}, {"FFMA", 'x'}, {"R2UR", 'R'}});
}

TEST_CASE("the quantiser has a thread's four loads in flight at once" *
          doctest::test_suite("disassembly")) {
  const std::string listing = checked_listing(with_nvrtc(
      {detail::quantize_source(), detail::quantize_kernel_type(DType::kBf16, Fp8Block::k1x128)}));
  // L is a load, and x a branch or the FFMA that every loaded value goes through.
  std::string letters;
  for (const absl::string_view line : absl::StrSplit(listing, '\n')) {
    if (absl::StrContains(line, "LDG.E.128")) letters += 'L';
    if (absl::StrContains(line, "FFMA") || absl::StrContains(line, "BRA")) letters += 'x';
  }
  CHECK(absl::StrContains(letters, "LLLL"));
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
    // Experts must cost the loop nothing.
    CHECK_EQ(main_loop(with_nvrtc(source_of({.input = input, .grouping = Grouping::kRows}))),
             expected);
  }
}

}  // namespace
}  // namespace tilepipe::testing
