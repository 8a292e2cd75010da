// Runs a kernel of this folder on a `ptx:` device.
#pragma once

#include <algorithm>
#include <fstream>
#include <sstream>

#include <tilepipe/runtime/device/ptx_kernel.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {

struct Foreign {
  absl::Status status;
  ReportList found;
  std::vector<double> out;
};

inline std::string text_of(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

inline Foreign run_on(const DeviceContext& device, const std::string& entry, const PtxLaunch& shape,
                      int mode, const std::vector<PtxArgument>& more = {}) {
  const std::string file = device.info().arch == "sm_90a" ? "/kernels.ptx" : "/blackwell.ptx";
  const DeviceTensor out = must(device.upload(filled(DType::kU32, {8192}, 0)));
  std::vector<PtxArgument> arguments{out, mode};
  arguments.insert(arguments.end(), more.begin(), more.end());
  const absl::Status status =
      must(PtxKernel::load(device, text_of(TILEPIPE_FOREIGN_PTX + file), entry))
          .launch(device.stream(), shape, arguments);
  return {status, device.take_reports(), values_of(must(out.download()))};
}

inline Foreign run_foreign(const std::string& entry, const PtxLaunch& shape, int mode = 0,
                           const DeviceOptions& options = {}, const char* device = "ptx:sm90") {
  return run_on(must(DeviceContext::open(device, options)), entry, shape, mode);
}

// The line of kernels.cu that ends in the comment `// word`.
inline int marked_line(const std::string& word) {
  const std::string text = text_of(TILEPIPE_SOURCE_DIR "/tests/runtime/sim/foreign/kernels.cu");
  const size_t at = text.find("  // " + word + "\n");
  REQUIRE_NE(at, std::string::npos);
  return 1 + static_cast<int>(std::count(text.begin(), text.begin() + static_cast<i64>(at), '\n'));
}

// Each finding as "error shared-race" or "warning early-exit".
inline std::string summary_of(const Foreign& run) {
  std::string text;
  for (const Report& report : run.found.reports()) {
    text += text.empty() ? "" : ", ";
    text += (report.level == ReportLevel::kError ? "error " : "warning ") + name_of(report.kind);
  }
  return text;
}

// The findings are these, and the first names each of the marked lines.
inline void check_found(const Foreign& run, const std::string& summary,
                        const std::vector<std::string>& marks = {}) {
  INFO(run.status.ToString(), "\n", run.found.to_text());
  REQUIRE_EQ(summary_of(run), summary);
  CHECK_EQ(run.status.ok(), run.found.count(ReportLevel::kError) == 0);
  for (const std::string& mark : marks) {
    const Report& first = run.found.reports()[0];
    CHECK_MESSAGE((Suppression{first.kind, "kernels.cu", marked_line(mark)}.matches(first)), mark);
  }
}

}  // namespace tilepipe::testing
