// `tilepipe run`, on the CUDA programs in programs/.
#include <algorithm>
#include <cstring>
#include <filesystem>

#include <nlohmann/json.hpp>

#include "tests/examples/cli/command.h"

#ifdef TILEPIPE_PROGRAMS
#include <tilepipe/runtime/sim/driver/names.h>
#endif

namespace tilepipe::testing {
namespace {

#ifndef TILEPIPE_PROGRAMS

TEST_CASE("a build without the CUDA Toolkit refuses run") {
  refuses({"run", "--", "true"}, "needs a build of tilepipe with the CUDA Toolkit");
}

#else

namespace fs = std::filesystem;

std::string built(const std::string& name) { return TILEPIPE_PROGRAMS "/" + name; }

Words run(const Words& flags, const std::string& program, const Words& arguments = {}) {
  return Words{"run"} + flags + Words{"--", built(program)} + arguments;
}

Outcome expect(const Words& words, int status, const Words& messages = {}) {
  const Outcome outcome = command(words);
  INFO(outcome.out, outcome.err);
  CHECK_EQ(outcome.status, status);
  for (const std::string& each : messages)
    CHECK_MESSAGE(absl::StrContains(outcome.err, each), each);
  return outcome;
}

nlohmann::json json_in(const char* name) {
  return nlohmann::json::parse(must(read_file(path(name))));
}

// "mistakes.cu:14"
std::string line_with(const std::string& comment) {
  const std::string text = must(read_file(source_file("tests/examples/run/programs/mistakes.cu")));
  const std::string before = text.substr(0, text.find(comment));
  return "mistakes.cu:" + std::to_string(1 + std::ranges::count(before, '\n'));
}

TEST_CASE("a program of the runtime runs, although its RPATH has NVIDIA's library") {
  const Outcome outcome = expect(
      run({"--sms", "16"}, "runtime"), 0,
      {"12 launches on ptx:sm90, with no findings", "cudaSetDevice gave cudaErrorInvalidDevice"});
  CHECK_EQ(outcome.out, "ptx:sm90 has 16 SMs\ndone\n");
}

TEST_CASE("a program of the driver gets the best PTX of each kind of image") {
  for (const char* how : {"file", "memory", "library"}) {
    CHECK_EQ(succeeds(run({}, "driver", {how, built("target.ptx")})), "8001\n");
    CHECK_EQ(succeeds(run({}, "driver", {how, built("zstd.fatbin")})), "9001\n");
  }
  for (const auto& [device, result] :
       {std::pair{"ptx:sm90", "9001\n"}, {"ptx:sm100", "10001\n"}, {"ptx:sm120", "8001\n"}})
    CHECK_EQ(succeeds(run({"--device", device}, "driver", {"memory", built("lz4.fatbin")})),
             result);
}

TEST_CASE("functions are found by each of their names") {
  expect(run({"--device", "ptx:sm100"}, "driver", {"names"}), 0, {"no kernel was launched"});
  // tilepipe's own backend asks for all of its functions at once.
  says({"run", "--", command_path(), "info"}, "ptx:sm90 (sm_90a, 132 SMs)");
}

TEST_CASE("a race is listed once with its lines, and the program goes on") {
  const Outcome outcome =
      expect(run({"--seed", "5", "--report-json", path("r.json")}, "mistakes", {"race", "3"}), 1,
             {"shared-race", line_with("The write"), line_with("The read"),
              "1 error and 0 warnings", "2 launches"});
  CHECK_EQ(outcome.out, "cudaSuccess\n");
  const nlohmann::json list = json_in("r.json");
  CHECK_EQ(list["errors"], 1);
  CHECK_EQ(list["reports"][0]["kernel"], "kernels::reverse<64, false>");
  CHECK_EQ(list["reports"][0]["seed"], 5);
}

TEST_CASE("a finding can be suppressed, and the status is then the program's") {
  const Words race{"race", "3"};
  expect(run({"--suppress", "early-exit", "--suppress", "shared-race:" + line_with("The read")},
             "mistakes", race),
         3, {"no findings"});
  expect(run({"--suppress", "shared-race:mistakes.cu:1"}, "mistakes", race), 1);
  expect(run({"--no-checks"}, "mistakes", race), 3, {"with no race checks"});
}

TEST_CASE("work on two streams that has no order is a race") {
  expect(run({}, "mistakes", {"streams"}), 1, {"global-race"});
  expect(run({"--suppress", "global-race"}, "mistakes", {"streams"}), 0);
}

TEST_CASE("a launch that cannot reach its end fails the calls after it") {
  CHECK_EQ(expect(run({}, "mistakes", {"overrun"}), 1, {"out-of-bounds"}).out,
           "cudaErrorLaunchFailure\n");
  expect(run({}, "mistakes", {"loop"}), 0);
  expect(run({"--loop-limit", "100"}, "mistakes", {"loop"}), 1, {"endless-spin", "--loop-limit"});
}

TEST_CASE("a launch that a card would refuse is named, though the program never asks") {
  expect(run({}, "mistakes", {"threads"}), 0,
         {"a launch gave cudaErrorInvalidValue: the block is 2048", "no kernel was launched"});
}

TEST_CASE("findings outlast any end of the program") {
  expect(run({}, "mistakes", {"race", "_exit"}), 1, {"shared-race"});
  expect(run({}, "mistakes", {"race", "kill"}), 1, {"shared-race", "signal 9"});
  expect(run({}, "mistakes", {"sound", "kill"}), 128 + 9);
  expect(run({}, "mistakes", {"sound", "signal-parent"}), 128 + 15, {"1 launch on"});
}

TEST_CASE("the processes of a script make one list, one trace and one profile") {
  expect({"run", "--trace", path("t.json"), "--profile", path("p.json"), "--", "sh", "-c",
          R"("$0" race & "$0" race; "$0" sound; wait)", built("mistakes")},
         1, {"1 error and", "5 launches"});
  const nlohmann::json launches = json_in("p.json")["launches"];
  CHECK_EQ(launches.size(), 5);
  CHECK_EQ(launches[0]["threads"], 64);
  CHECK_EQ(launches[0]["roles"][0]["role"], "warpgroup 0");
  CHECK_GT(launches[0]["roles"][0]["shared_accesses"], 0);
  CHECK(absl::StrContains(must(read_file(path("t.json"))), "kernels::reverse<64, true>"));
}

TEST_CASE("the program's words are passed on as they are") {
  CHECK_EQ(succeeds({"run", "--", "printf", "%s|", "--seed", "--", "[a,b]", "", "$HOME"}),
           "--seed|--|[a,b]||$HOME|");
}

TEST_CASE("the stand-ins are found from a moved command, even where a path has a space") {
  const fs::path root = fs::path(command_path()).parent_path().parent_path();
  const fs::path moved = scratch_folder() / "a b";
  fs::create_directories(moved / "bin");
  fs::copy(command_path(), moved / "bin");
  const Words words = Words{moved / "bin/tilepipe"} + run({}, "mistakes", {"sound", "4"});
  CHECK(absl::StrContains(run_program(words).err, "which are missing"));
  fs::copy(root / "tilepipe", moved / "tilepipe", fs::copy_options::recursive);
  CHECK_EQ(run_program(words).status, 4);
}

TEST_CASE("a program that cannot be served is told what to do") {
  refuses(run({"--report-json", path("none.json")}, "static", {"sound"}),
          "rebuild it with -cudart shared");
  CHECK_FALSE(fs::exists(path("none.json")));
  refuses(run({"--device", "ptx:sm100"}, "mistakes", {"sound"}),
          "PTX for sm_90a, and --device is ptx:sm100; rebuild it with -gencode arch=compute_100a");
  refuses(run({}, "driver", {"file", built("machine.fatbin")}), "only machine code");
  refuses(run({}, "driver", {"library", built("target.cubin")}), "is a cubin");
  refuses(run({}, "mistakes", {"array"}), "calls cudaMallocArray, which is not modelled");
#ifdef TILEPIPE_CUBLAS
  refuses(run({}, "driver", {"cublas", TILEPIPE_CUBLAS}), "a closed library");
#endif
}

TEST_CASE("a damaged fat binary is refused") {
  const auto refuses_with = [](const char* image, size_t offset, u32 word, const char* message) {
    std::string bytes = must(read_file(built(image)));
    std::memcpy(&bytes.at(offset), &word, sizeof word);
    REQUIRE_OK(write_file(path("bad.fatbin"), bytes));
    for (const char* how : {"file", "memory"})
      refuses(run({}, "driver", {how, path("bad.fatbin")}), message);
  };
  refuses_with("zstd.fatbin", 12, 1, "shorter than its header says");
  refuses_with("zstd.fatbin", 20, 0, "entry 0 does not fit");
  refuses_with("zstd.fatbin", 28, ~0U, "entry 0 does not fit");
  refuses_with("zstd.fatbin", 32, 1 << 20, "larger than its entry");
  refuses_with("zstd.fatbin", 32, 8, "cannot be decompressed");
  refuses_with("zstd.fatbin", 72, 1 << 20, "cannot be decompressed");
  refuses_with("zstd.fatbin", 76, 1, "the limit is 256 MiB");
  refuses_with("zstd.fatbin", 0, 0x41414141, "line 1 of the PTX");
}

TEST_CASE("bad arguments are refused before the program starts") {
  const auto refuses_flags = [](const Words& flags, const char* message) {
    CHECK_EQ(expect(Words{"run"} + flags + Words{"--", "echo", "started"}, 2, {message}).out, "");
  };
  refuses_flags({"--device", "sim:sm90"}, "--device is 'sim:sm90'");
  refuses_flags({"--device", "ptx:sm80"}, "ptx:sm80");
  refuses_flags({"--sms", "0"}, "sms is 0");
  refuses_flags({"--loop-limit", "0"}, "--loop-limit is 0");
  refuses_flags({"--suppress", "race"}, "--suppress has 'race'");
  refuses_flags({"--debug"}, "no flag '--debug'");
  refuses_flags({"--trace", path("no/t.json")}, "--trace");
  refuses(run({"--report-json", built("mistakes")}, "mistakes", {"sound"}), "would replace");
  refuses({"run"}, "needs a program");
  refuses(run({}, "absent"), "No such file");
  refuses(run({}, "target.ptx"), "Permission denied");
}

TEST_CASE("a kernel's name is short enough to read") {
  using sim::driver::readable_name;
  CHECK_EQ(readable_name("plain"), "plain");
  CHECK_EQ(readable_name("_ZN12_GLOBAL__N_13addEPfi"), "add");
  CHECK_EQ(readable_name("_Z9"), "_Z9");
  const auto with_arguments = [](int count) {
    std::string symbol = "_ZN3lib6kernelINS_4gemm4PlanI";
    for (int i = 0; i < count; ++i) symbol += "Li128E";
    return readable_name(symbol + "EEEEvT_");
  };
  CHECK_EQ(with_arguments(2), "lib::kernel<lib::gemm::Plan<128, 128>>");
  CHECK_EQ(with_arguments(50), "lib::kernel<lib::gemm::Plan<...>>");
  CHECK(with_arguments(500).ends_with("gemm::Plan<...>>"));
}

#endif

}  // namespace
}  // namespace tilepipe::testing
