// What a kernel prints.
#include <cstdio>
#include <unistd.h>

#include <absl/strings/str_format.h>

#include "tests/runtime/sim/mistakes/harness.h"
#include "tests/runtime/sim/mistakes/print_kernels.h"

namespace tilepipe::mistakes {
namespace {

using namespace testing;

struct Printed {
  absl::Status status;
  std::string text;
};

template <class Params>
Printed launch_printing(const DeviceContext& device, const Kernel& kernel, Params params) {
  const std::filesystem::path path = scratch_folder() / "printed";
  std::FILE* file = std::fopen(path.c_str(), "w");
  REQUIRE(file != nullptr);
  std::fflush(stdout);
  const int original = dup(STDOUT_FILENO);
  dup2(fileno(file), STDOUT_FILENO);
  absl::Status status = kernel.launch(device.stream(), 1, params);
  std::fflush(stdout);
  dup2(original, STDOUT_FILENO);
  close(original);
  std::fclose(file);
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return {std::move(status), text.str()};
}

std::string panels(const std::string& name, int warp, int rows, int cols, double scale) {
  std::string text;
  for (int first = 0; first < cols; first += 8) {
    for (int row = 0; row < rows; ++row) {
      absl::StrAppendFormat(&text, "%s, block 0, warp %d [%3d, %3d]:", name, warp, row, first);
      for (int col = first; col < cols && col < first + 8; ++col)
        absl::StrAppendFormat(&text, " %12.12g", printed_value(row, col) * scale);
      text += "\n";
    }
  }
  return text;
}

TEST_CASE("tiles print in their own rows and columns") {
  const std::string expected = panels("swizzled", 0, 16, 16, 1.0) +
                               panels("ragged", 0, 3, 11, 10'000'001.0) +
                               panels("sums", 1, 16, 16, 0.25) + panels("packed", 1, 16, 16, 0.25);
  on_both_devices<PrintsTiles>("print_kernels.h", "PrintsTiles",
                               [&](const DeviceContext& device, const Kernel& kernel) {
                                 const Printed printed = launch_printing(device, kernel, true);
                                 REQUIRE_OK(printed.status);
                                 CHECK_EQ(printed.text, expected);
                                 check_blames(launch_printing(device, kernel, false).status,
                                              ReportKind::kSharedRace, "prints-too-early");
                               });
}

TEST_CASE("formats print as in C") {
  on_both_devices<PrintsFormats>(
      "print_kernels.h", "PrintsFormats", [](const DeviceContext& device, const Kernel& kernel) {
        const Printed printed = launch_printing(device, kernel, -5);
        REQUIRE_OK(printed.status);
        CHECK_EQ(
            printed.text,
            "100% plain\n-5 4294967291 0x20 -42949672960 65531|zab  |  -5| -1.25 5.000000e-01\n");
      });
}

TEST_CASE("a ptx: device refuses a format that a GPU cannot print") {
  const Module module("formats.h", R"(#include <tilepipe/runtime/isa/print.h>
    using namespace tilepipe;
    struct Formats {
      using Params = int;
      struct Smem {};
      static constexpr BlockShape kShape{.threads = 1};
      TILEPIPE_DEVICE static void run(const Params& which, Smem&) {
        const char made[] = {static_cast<char>('a' + which), 0};
        if (which == 0) isa::print_formatted("%n", made);
        if (which == 1) isa::print_formatted("ends in %", which);
        if (which == 2) isa::print_formatted("%s", made);
        if (which == 3) isa::print_formatted("%1.2.3d", which);
      }
    };)");
  for (const DeviceContext& device : both_simulators("sm90")) {
    if (!device.info().ptx) continue;
    const Kernel kernel = must(module.kernel(device, "Formats"));
    for (const int which : {0, 1, 3})
      CHECK_REFUSED(kernel.launch(device.stream(), 1, which), "that a GPU's printf lacks");
    CHECK_REFUSED(kernel.launch(device.stream(), 1, 2), "a text that is no literal");
  }
}

}  // namespace
}  // namespace tilepipe::mistakes
