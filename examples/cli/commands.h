// The subcommands of `tilepipe`. main.cc parses their arguments, and turns their status into the
// exit status: kAborted for a failed check or a report, and other codes for bad input.
#pragma once

#include <string>
#include <vector>

#include <absl/status/status.h>

#include <tilepipe/layout/base.h>

namespace tilepipe::cli {

// What every command that runs a kernel takes.
struct DeviceFlags {
  std::string device;  // Empty is the GPU if there is one, else the simulator.
  int sms = 132;
  u64 seed = 0;
  bool no_checks = false;
  bool debug = false;
  std::string trace;
  std::string report_json;
};

struct MatmulFlags {
  DeviceFlags device;
  std::string a;
  std::string b;
  std::string out;
  std::string format;
  std::string a_format;
  std::string out_dtype = "bf16";
  bool transpose_a = false;
  bool transpose_b = false;
  bool check = false;
};

struct QuantizeFlags {
  DeviceFlags device;
  std::string in;
  std::string out;
  std::string format;
  std::string block = "128x128";
  bool transpose = false;
};

struct BenchFlags {
  DeviceFlags device;
  std::string suite;  // Empty is "all" on a GPU, and "sim" on the simulator.
  std::string csv;
};

absl::Status run_info();
absl::Status run_demo(const DeviceFlags& flags);
absl::Status run_matmul(const MatmulFlags& flags);
absl::Status run_quantize(const QuantizeFlags& flags);
absl::Status run_bench(const BenchFlags& flags);
absl::Status run_layout(std::vector<std::string> words);

// The operations of `tilepipe layout`, a line each.
std::string layout_help();

}  // namespace tilepipe::cli
