// What options, targets and libraries do to the code for a GPU. None of it needs one.
#include <algorithm>
#include <fstream>

#include <absl/strings/str_split.h>

#include "tests/runtime/module/support.h"

namespace tilepipe::testing {
namespace {

using absl::StrContains;

constexpr const char* kSource = R"(#include <tilepipe/runtime/isa/memory.h>
using namespace tilepipe;
struct Loops {
  using Params = GlobalPtr<float>;
  TILEPIPE_DEVICE static void item(const Params& x, i64 at) {
    const float a = x.load();
    for_range<3>([&](int i) {
      for_range<5>([&](int j) { (x + at + 5 * i + j).store((a * j + a) / (x + 1).load()); });
    });
  }
};
#ifndef LINKED
TILEPIPE_DEVICE float outside(float x) { return x; }
#endif
struct Caller {
  using Params = GlobalPtr<float>;
  TILEPIPE_DEVICE static void item(const Params& x, i64 i) { (x + i).store(outside(x.load())); }
};
struct Spiller {
  using Params = GlobalPtr<float>;
  TILEPIPE_DEVICE static void item(const Params& x, i64 i) {
    float values[100];
    for_range<100>([&](int j) { values[j] = (x + i + j).load(); });
    for_range<100>([&](int j) { (x + i + j).store(values[99 - j]); });
  }
};)";

constexpr const char* kOutside = R"(.version 8.0
.target sm_90a
.address_size 64
.visible .func (.param .b32 result) outside(.param .b32 x) {
  .reg .f32 v;
  ld.param.f32 v, [x];
  add.f32 v, v, 0f4ABCDEF1;
  st.param.f32 [result], v;
  ret;
})";

const Module kLoops("loops.h", kSource);

std::string ptx_of(ModuleOptions options, const std::string& arch = "sm_90a") {
  options.cuda_output = CudaOutput::kPtx;
  return must(kLoops.compile_for_gpu("Loops", {arch}, options)).bytes;
}

size_t count_of(const std::string& text, const char* word) {
  return std::vector<std::string>(absl::StrSplit(text, word)).size() - 1;
}

TEST_CASE("pointers in Params are 8 bytes apart in the code for a GPU") {
  const Module module("fill.h", R"(#include <tilepipe/runtime/isa/memory.h>
    using namespace tilepipe;
    struct Fill {
      struct Params { GlobalPtr<float> x, y; int n; float f; };
      struct Smem {};
      static constexpr BlockShape kShape{};
      TILEPIPE_DEVICE static void run(const Params& p, Smem&) {
        (GlobalPtr<float>{.address = p.y.address} + p.n).store(p.x.load() + p.f);
      }
    };)");
  const std::string ptx =
      must(module.compile_for_gpu("Fill", {}, {.cuda_output = CudaOutput::kPtx})).bytes;
  for (const std::string place : {"param_0[24]", "param_0+8]", "param_0+16]"})
    CHECK_MESSAGE(StrContains(ptx, place), place, " is not in ", ptx);
}

bool is_elf(const std::string& bytes) { return bytes.starts_with("\177ELF"); }

TEST_CASE("max_unroll decides for each loop alone") {
  for (const auto& [most, stores] : {std::pair{16, 15}, {5, 15}, {4, 3}, {2, 1}})
    CHECK_EQ(count_of(ptx_of({.max_unroll = most}), "st.global"), stores);
}

TEST_CASE("fast_math, fuse_fp, lineinfo, mode and the kind of launch show in the PTX") {
  const std::string plain = ptx_of({});
  CHECK(StrContains(plain, "fma.rn.f32"));
  CHECK(StrContains(plain, "div.rn.f32"));
  for (const char* absent : {".loc\t", ".ftz", "debug", "ctaid.z"})
    CHECK_FALSE(StrContains(plain, absent));
  const std::string fast = ptx_of({.fast_math = true, .fuse_fp = false});
  CHECK(StrContains(fast, "div.approx.ftz.f32"));
  CHECK_FALSE(StrContains(fast, "fma."));
  const std::string lines =
      ptx_of({.lineinfo = true, .block_dim = 96, .default_grid_stride = false});
  for (const char* present : {".loc\t", "loops.h\"", ".maxntid 96", "ctaid.z"})
    CHECK_MESSAGE(StrContains(lines, present), std::string(present));
  const std::string debug = ptx_of({.mode = BuildMode::kDebug});
  CHECK(StrContains(debug, ".target sm_90a, debug"));
  CHECK(StrContains(debug, ".loc\t"));
}

TEST_CASE("a lower optimization_level gives other machine code") {
  const auto at = [](std::optional<int> level) {
    return must(kLoops.compile_for_gpu("Loops", {}, {.optimization_level = level})).bytes;
  };
  const std::string best = at(3);
  CHECK(best == at(std::nullopt));
  CHECK_GT(at(0).size(), best.size());
  CHECK(at(1) != best);
  CHECK(at(2) != best);
}

TEST_CASE("the output is a cubin for each GPU that NVRTC knows, and PTX for any other") {
  for (const std::string arch : {"sm_90a", "sm_100a", "sm_120a"}) {
    const Cubin cubin = must(kLoops.compile_for_gpu("Caller", {arch}));
    CHECK(is_elf(cubin.bytes));
    CHECK(StrContains(cubin.log, arch));
  }
  CHECK(StrContains(ptx_of({}, "sm_120a"), ".target sm_120a"));
  const ModuleOptions cubin{.cuda_output = CudaOutput::kCubin};
  CHECK(
      StrContains(must(kLoops.compile_for_gpu("Caller", {"sm_990"}, cubin)).bytes, ".target sm_1"));
  CHECK_REFUSED(kLoops.compile_for_gpu("Caller", {"sm_10"}), "does not support");
  const Module broken("top.h", "#include \"a/b.h\"", {{"a/b.h", "\nint x = misspelt;"}});
  CHECK_REFUSED(broken.compile_for_gpu("K"), "a/b.h(2)");
  CHECK_REFUSED(Module("b\u00fc \"x\".h", "\n?").compile_for_gpu("K"), "b\u00fc \"x\".h(2)");
  CHECK_REFUSED(Module("k.h", "struct K {};").compile_for_gpu("K"), "A kernel needs");
  const Module on_disk =
      must(Module::from_file(TILEPIPE_SOURCE_DIR "/tests/runtime/module/item_kernels.h"));
  CHECK(StrContains(must(on_disk.compile_for_gpu("tilepipe::testing::Reverse")).log,
                    " 0 bytes stack"));
}

TEST_CASE("only a change to an option, the target or a header two includes deep compiles again") {
  const FreshCache cache("gpu changes");
  for (const i64 hits : {0, 5}) {
    REQUIRE_OK(module_with_base(1).find_or_compile_for_gpu("Put<1>").status());
    REQUIRE_OK(
        module_with_base(1).find_or_compile_for_gpu("Put<1>", {}, {.fast_math = true}).status());
    REQUIRE_OK(module_with_base(1).find_or_compile_for_gpu("Put<1>", {"sm_120a"}).status());
    REQUIRE_OK(module_with_base(1).find_or_compile_for_gpu("Put<1>", {.probed = true}).status());
    CHECK(
        StrContains(must(module_with_base(2).find_or_compile_for_gpu("Put<1>")).log, "registers"));
    CHECK_EQ(cache.misses(), 5);
    CHECK_EQ(cache.hits(), hits);
  }
}

TEST_CASE("compile_time_trace leaves a Chrome trace beside the entry") {
  const FreshCache cache("trace");
  for (const char* type : {"Loops", "Caller"}) {
    const Cubin cubin =
        must(kLoops.find_or_compile_for_gpu(type, {}, {.compile_time_trace = true}));
    CHECK(StrContains(cubin.trace, "\"traceEvents\""));
  }
  CHECK(must(kLoops.find_or_compile_for_gpu("Loops")).trace.empty());
  const auto is_trace = [](const fs::path& file) { return file.string().ends_with(".trace.json"); };
  CHECK_EQ(std::ranges::count_if(cache.entries(), is_trace), 2);
}

TEST_CASE("a library is linked in, and its version is part of the key") {
  const FreshCache cache("linked");
  int prepared = 0;
  const auto with_library = [&](const std::string& version, const std::string& code) {
    Module module("loops.h", kSource);
    module.link({"outside", version, [&, code](const LinkRequest& request) {
                   const std::string prelude = "#define LINKED\nextern \"C\" float outside(float);";
                   ++prepared;
                   CHECK(StrContains(must(request.compile_to_ptx(prelude)), ".extern .func"));
                   return Linkage{prelude, {{LinkInput::Kind::kPtx, code}}, {"outside"}};
                 }});
    return module;
  };
  for (const char* version : {"1", "1", "2"}) {
    const Cubin cubin = must(with_library(version, kOutside).find_or_compile_for_gpu("Caller"));
    CHECK(StrContains(cubin.bytes, "\xf1\xde\xbc\x4a"));
    CHECK(cubin.linked == std::vector<std::string>{"outside"});
  }
  CHECK_EQ(prepared, 2);
  for (const ModuleOptions& options :
       {ModuleOptions{.mode = BuildMode::kDebug},
        {.fast_math = true, .lineinfo = true, .optimization_level = 0},
        {.optimization_level = 2, .compile_time_trace = true}}) {
    CHECK(is_elf(must(with_library("1", kOutside).compile_for_gpu("Caller", {}, options)).bytes));
  }
  CHECK_REFUSED(
      with_library("1", kOutside).compile_for_gpu("Caller", {}, {.cuda_output = CudaOutput::kPtx}),
      "LTOIR");
  const std::vector<KernelSpec> kernels{{with_library("1", kOutside), "Caller"}};
  CHECK_GT(must(precompile(kernels, "sm_90a", cache.folder() / "out")).at(0).registers, 0);
  const std::string empty = std::string(kOutside).substr(0, std::string(kOutside).find(".visible"));
  CHECK_REFUSED(with_library("3", empty).compile_for_gpu("Caller"), "outside");
  CHECK(must(with_library("1", kOutside).kernel(simulator(), "Caller")).linked().empty());
}

CHILD_CASE("a stored cubin loads") {
  CHECK(is_elf(must(module_with_base(1).find_or_compile_for_gpu("Put<24>")).bytes));
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) REQUIRE_FALSE(StrContains(line, "libnvrtc"));
  CHECK_REFUSED(module_with_base(1).find_or_compile_for_gpu("Put<25>"), "a miss is set to be");
}

TEST_CASE("precompile writes cubins, tells their resources, and they load without NVRTC") {
  const FreshCache cache("cubins");
  const fs::path folder = cache.folder() / "out";
  std::vector<KernelSpec> kernels{{module_with_base(1), "Put<24>"},
                                  {kLoops, "Spiller", {.max_unroll = 100, .block_dim = 1024}}};
  for (const bool again : {false, true}) {
    const std::vector<PrecompiledKernel> built = must(precompile(kernels, "sm_90a", folder));
    CHECK_EQ(built.at(0).reused, again);
    CHECK(built[0].path.ends_with(".sm90a.cubin"));
    CHECK(is_elf(must(read_file(built[0].path))));
    CHECK_EQ(built[0].smem_bytes, 1024);
    CHECK_EQ(built[0].spill_bytes, 0);
    // 1024 threads leave each 64 registers, for 100 values.
    CHECK_EQ(built.at(1).registers, 64);
    CHECK_GE(built[1].spill_bytes, 36 * 4);
    CHECK_GE(built[1].stack_bytes, 36 * 4);
  }
  CHECK_EQ(must(precompile({kernels.data(), 1}, "sm_120a", folder)).at(0).smem_bytes, 1024);
  const auto loads_from = [&](const std::string& precompiled) {
    const Outcome child =
        run_child("a stored cubin loads", cache.folder() / "log",
                  {"TILEPIPE_PRECOMPILED=" + precompiled, "TILEPIPE_MISS_IS_ERROR=1"});
    return child.status == 0;
  };
  CHECK(loads_from(folder));
  CHECK_FALSE(loads_from(""));
  // A hit in the cache does not load NVRTC either.
  REQUIRE_OK(module_with_base(1).find_or_compile_for_gpu("Put<24>").status());
  CHECK(loads_from(""));
  kernels[0].overrides.cuda_output = CudaOutput::kPtx;
  CHECK_REFUSED(precompile(kernels, "sm_90a", folder), "would be PTX");
}

}  // namespace
}  // namespace tilepipe::testing
