// The command on a `ptx:` device, and where it looks for a driver.
#include <nlohmann/json.hpp>

#include "tests/examples/cli/command.h"

namespace tilepipe::testing {
namespace {

bool has_toolkit() { return DeviceContext::open("ptx:sm90").ok(); }

TEST_CASE("--profile writes what a run executed" * doctest::skip(!has_toolkit())) {
  const std::string x = saved("profiled.safetensors", normal(DType::kBf16, 40, 256, 1));
  const std::string file = path("profile.json");
  const Words words = matmul(x, x, {"--format", "fp8-block", "--check", "--profile", file});
  says(words + Words{"--device", "ptx:sm90"}, "'math': ");
  const nlohmann::json profile = nlohmann::json::parse(must(read_file(file)));
  REQUIRE_EQ(profile.at("launches").size(), 3);
  u64 sum = 0;
  for (const nlohmann::json& launch : profile.at("launches"))
    sum += launch.at("warp_instructions").get<u64>();
  CHECK_EQ(profile.at("warp_instructions"), sum);
  refuses(words + Words{"--device", "sim:sm90"}, "--profile needs a ptx: device");
  refuses(matmul(x, x, {"--device", "ptx:sm90", "--profile", path("no/profile.json")}),
          "--profile");
  refuses({"bench", "--device", "ptx:sm90", "--profile", file}, "change what is timed");
}

TEST_CASE("precompiled PTX serves a ptx: device" * doctest::skip(!has_toolkit())) {
  const std::string x = saved("served.safetensors", normal(DType::kBf16, 16, 64, 1));
  says({"precompile", "--arch", "ptx:sm90", "--out", path("ptx"), "16x16x64"}, ".sm90a.ptx");
  const Outcome served = run_program(Words{"/usr/bin/env", "TILEPIPE_PRECOMPILED=" + path("ptx"),
                                           "TILEPIPE_NVRTC=" + path("missing"), command_path()} +
                                     matmul(x, x, {"--device", "ptx:sm90", "--check"}));
  CHECK_MESSAGE(served.status == 0, served.err);
}

TEST_CASE("the driver is looked for in the loader's order, and in no Toolkit" *
          doctest::skip(!has_toolkit())) {
  const std::string folder = path("toolkit/lib64");
  std::filesystem::create_directories(folder);
  REQUIRE_OK(write_file(folder + "/libcuda.so.1", "no library"));
  const auto tries_it = [&](const std::string& setting) {
    return absl::StrContains(run_program({"/usr/bin/env", setting, command_path(), "info"}).out,
                             folder + "/libcuda.so.1");
  };
  CHECK(tries_it("LD_LIBRARY_PATH=" + folder));
  CHECK_FALSE(tries_it("CUDA_HOME=" + path("toolkit")));
}

}  // namespace
}  // namespace tilepipe::testing
