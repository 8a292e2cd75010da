// Setting options, and what they do to a kernel's results.
#include <array>

#include "tests/runtime/module/support.h"

namespace tilepipe::testing {
namespace {

constexpr const char* kSource = R"(#include <tilepipe/runtime/isa/arithmetic.h>
#include <tilepipe/runtime/isa/memory.h>
using namespace tilepipe;
#define QUOTE(name) #name
#define DEFINED(name) (QUOTE(name)[0] == '1')
struct Show {
  struct Params { GlobalPtr<float> out; float a, also_a, c, tiny; };
  TILEPIPE_DEVICE static void item(const Params& p, i64) {
    constexpr CompiledOptions o = kModuleOptions;
    float steps = 0;
    for_range<5>([&](int i) { steps = 10 * steps + i + 1; });
    const float values[] = {
        p.a * p.a + p.c, isa::mul_rn(p.a, p.also_a) + p.c, p.tiny * p.a, steps,
        DEFINED(NDEBUG), DEFINED(_DEBUG), DEFINED(__OPTIMIZE__), DEFINED(FLAGGED),
        DEFINED(__FMA__) || DEFINED(__aarch64__), o.max_unroll, o.enable_backward,
        o.enable_mathdx_gemm, o.enable_mathdx_solver, o.enable_mathdx_fft,
        static_cast<int>(o.deterministic), o.deterministic_max_records, o.block_dim,
        o.default_grid_stride};
    for_range<18>([&](int i) { (p.out + i).store(values[i]); });
  }
};)";

struct Shown {
  float plain, spelled_out, subnormal, steps, release, debug, optimized, flagged, host_has_fma;
  std::array<float, 9> options;
};

Shown shown_by(const DeviceContext& device, const Module& module,
               const ModuleOptions& overrides = {}) {
  const DeviceBuffer out = must(device.allocate(sizeof(Shown)));
  const struct {
    void* out;
    float a = 1 + 0x1p-12F, also_a = a, c = -(1 + 0x1p-11F), tiny = 0x1p-130F;
  } params{out.data()};
  REQUIRE_OK(
      must(module.kernel(device, "Show", overrides)).launch_items(device.stream(), 1, params));
  Shown shown{};
  REQUIRE_OK(device.read({reinterpret_cast<u8*>(&shown), sizeof shown}, out.data()));
  CHECK_EQ(shown.steps, 12345);
  return shown;
}

// Every option, with another value than its default.
const OptionText kChanged{{"max_unroll", "3"},
                          {"enable_backward", "false"},
                          {"enable_mathdx_gemm", "false"},
                          {"enable_mathdx_solver", "false"},
                          {"enable_mathdx_fft", "false"},
                          {"fast_math", "true"},
                          {"fuse_fp", "false"},
                          {"lineinfo", "true"},
                          {"cuda_output", "ptx"},
                          {"mode", "debug"},
                          {"optimization_level", "1"},
                          {"cpu_compiler_flags", "-DFLAGGED  -Wall"},
                          {"deterministic", "gpu_to_gpu"},
                          {"deterministic_max_records", "7"},
                          {"block_dim", "64"},
                          {"compile_time_trace", "true"},
                          {"strip_hash", "true"},
                          {"default_grid_stride", "false"}};

struct RestoresGlobalConfig {
  RestoresGlobalConfig() = default;
  RestoresGlobalConfig(const RestoresGlobalConfig&) = delete;
  RestoresGlobalConfig& operator=(const RestoresGlobalConfig&) = delete;
  ~RestoresGlobalConfig() { set_global_config(to_text({})).IgnoreError(); }
};

TEST_CASE("options merge, and pass through text") {
  Module module("show.h", kSource);
  CHECK(get_module_options(module) ==
        ModuleOptions{.max_unroll = 16,
                      .enable_backward = true,
                      .fast_math = false,
                      .fuse_fp = true,
                      .lineinfo = false,
                      .deterministic = DeterministicMode::kNotGuaranteed,
                      .deterministic_max_records = 0,
                      .block_dim = 256,
                      .compile_time_trace = false,
                      .strip_hash = false});
  const Module copy = module;
  REQUIRE_OK(set_module_options(kChanged, module));
  CHECK(to_text(get_module_options(module)) == kChanged);
  CHECK_EQ(*get_module_options(copy).block_dim, 256);

  ModuleOptions expected = get_module_options(module);
  REQUIRE_OK(set_module_options({.block_dim = 32}, module));
  REQUIRE_OK(set_module_options({{"mode", "unset"}}, module));
  REQUIRE_OK(set_module_options({{"deterministic", "RUN-TO-RUN"}, {"fuse_fp", "1"}}, module));
  expected.block_dim = 32;
  expected.mode.reset();
  expected.deterministic = DeterministicMode::kRunToRun;
  expected.fuse_fp = true;
  CHECK(get_module_options(module) == expected);
}

TEST_CASE("an unknown key or a bad value is refused, and changes nothing") {
  Module module("show.h", kSource);
  const ModuleOptions before = get_module_options(module);
  const ModuleOptions global = get_global_config();
  const std::pair<std::string, std::string> bad[] = {{"fastmath", "true"},
                                                     {"max_unroll", "-1"},
                                                     {"max_unroll", "4294967297"},
                                                     {"fast_math", "2"},
                                                     {"fuse_fp", ""},
                                                     {"cuda_output", "sass"},
                                                     {"mode", "1"},
                                                     {"optimization_level", "4"},
                                                     {"cpu_compiler_flags", "-DA\n-DB"},
                                                     {"deterministic", "true"},
                                                     {"deterministic_max_records", "1.5"},
                                                     {"block_dim", "0"},
                                                     {"block_dim", "1025"}};
  for (const auto& [key, value] : bad) {
    const OptionText text{{"lineinfo", "true"}, {key, value}};
    CHECK_REFUSED(set_module_options(text, module), key);
    CHECK_REFUSED(set_global_config(text), key);
  }
  for (const ModuleOptions& options :
       {ModuleOptions{.lineinfo = true, .block_dim = -4},
        ModuleOptions{.lineinfo = true, .deterministic = bit_cast<DeterministicMode>(u8{3})}}) {
    CHECK_REFUSED(set_module_options(options, module), "it must be");
    CHECK_REFUSED(set_global_config(options), "it must be");
    CHECK_REFUSED(module.kernel(simulator(), "Show", options), "it must be");
  }
  CHECK(get_module_options(module) == before);
  CHECK(get_global_config() == global);
}

TEST_CASE_FIXTURE(RestoresGlobalConfig, "a module copies some globals, and reads the rest late") {
  Module earlier("show.h", kSource);
  const Module unused = Module("show.h", kSource);
  CHECK(earlier.resolved_options().mode == BuildMode::kRelease);
  REQUIRE_OK(set_global_config(
      {.max_unroll = 2, .mode = BuildMode::kDebug, .deterministic = DeterministicMode::kRunToRun}));
  CHECK(global_deterministic_mode() == DeterministicMode::kRunToRun);
  CHECK_EQ(*get_module_options(Module("show.h", kSource)).max_unroll, 2);
  CHECK(unused.resolved_options().mode == BuildMode::kDebug);
  CHECK(earlier.resolved_options().mode == BuildMode::kRelease);
  REQUIRE_OK(set_module_options({.lineinfo = true}, earlier));
  CHECK(earlier.resolved_options().mode == BuildMode::kDebug);
  CHECK_EQ(*earlier.resolved_options().max_unroll, 16);
  REQUIRE_OK(set_module_options({.mode = BuildMode::kRelease}, earlier));
  CHECK(earlier.resolved_options().mode == BuildMode::kRelease);
}

TEST_CASE_FIXTURE(RestoresGlobalConfig, "the global config does not reach a built-in module") {
  const auto hash = [] {
    return must(Module::built_in("show.h", kSource).kernel(simulator(), "Show")).hash();
  };
  const std::string before = hash();
  REQUIRE_OK(set_global_config(kChanged));
  CHECK_EQ(hash(), before);
  CHECK_EQ(shown_by(simulator(), Module::built_in("show.h", kSource)).plain, 0);
}

DEVICE_TEST("a kernel sees its options, and its overrides") {
  Module module("show.h", kSource);
  const Shown plain = shown_by(device, module);
  CHECK(plain.options == std::array<float, 9>{16, 1, 1, 1, 1, 0, 0, 256, 1});
  CHECK((plain.release == 1 && plain.debug == 0));
  CHECK(must(module.kernel(device, "Show")).backward_enabled());

  REQUIRE_OK(set_module_options(kChanged, module));
  const ModuleOptions overrides{.enable_mathdx_solver = true, .block_dim = 96};
  const Shown changed = shown_by(device, module, overrides);
  CHECK(changed.options == std::array<float, 9>{3, 0, 0, 1, 0, 2, 7, 96, 0});
  CHECK((changed.release == 0 && changed.debug == 1));
  const Kernel kernel = must(module.kernel(device, "Show", overrides));
  CHECK_FALSE(kernel.backward_enabled());
  CHECK_EQ(kernel.options().deterministic_max_records, 7);
}

DEVICE_TEST("fuse_fp rounds once, beats fast_math, and leaves spelled-out arithmetic alone") {
  const Module module("show.h", kSource);
  const Shown fused = shown_by(device, module, {.optimization_level = 3});
  const bool can_fuse = !device.info().runs_host_code() || fused.host_has_fma == 1;
  CHECK_EQ(fused.plain, can_fuse ? 0x1p-24F : 0);
  CHECK_EQ(fused.spelled_out, 0);
  CHECK_NE(fused.subnormal, 0);
  const Shown fast =
      shown_by(device, module, {.fast_math = true, .fuse_fp = false, .optimization_level = 3});
  CHECK_EQ(fast.plain, 0);
  CHECK_EQ(fast.subnormal, device.info().runs_host_code() ? fused.subnormal : 0);
}

TEST_CASE("the level, the mode and the flags reach the host's compiler, through no shell") {
  const Module module("show.h", kSource);
  const DeviceContext device = simulator();
  CHECK_EQ(shown_by(device, module).optimized, 1);
  CHECK_EQ(shown_by(device, module, {.optimization_level = 0}).optimized, 0);
  CHECK_EQ(shown_by(device, module, {.mode = BuildMode::kDebug, .optimization_level = 3}).optimized,
           0);
  CHECK_EQ(shown_by(device, module).flagged, 0);
  const Shown flagged =
      shown_by(device, module, {.cpu_compiler_flags = " -DUNUSED=$(b);`c`  -DFLAGGED"});
  CHECK_EQ(flagged.flagged, 1);
#ifdef __x86_64__
  CHECK_EQ(flagged.host_has_fma, 0);
  CHECK_EQ(shown_by(device, module).host_has_fma, __builtin_cpu_supports("fma") ? 1 : 0);
#endif
  const fs::path file = scratch_folder() / "made by a shell";
  CHECK_REFUSED(module.kernel(device, "Show", {.cpu_compiler_flags = "> '" + file.string() + "'"}),
                "such file");
  CHECK_FALSE(fs::exists(file));
}

}  // namespace
}  // namespace tilepipe::testing
