// The subcommands of `tilepipe`. main.cc parses their arguments, and turns their status into the
// exit status: kAborted for a failed check or a report, and other codes for bad input.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include <tilepipe/layout/microscaled.h>
#include <tilepipe/ops/default_kernels.h>
#include <tilepipe/ops/formats/fp8/quantize.h>
#include <tilepipe/ops/gemm/device/epilogue_config.h>
#include <tilepipe/runtime/device/options.h>

namespace tilepipe::cli {

// Exit statuses.
inline constexpr int kFailed = 1;
inline constexpr int kBadInput = 2;

// What every command that runs a kernel takes.
struct DeviceFlags {
  std::string device;  // Empty is the GPU if there is one, else the simulator.
  std::optional<DeterministicMode> deterministic;  // None leaves it to the environment.
  bool batch_invariant = false;
  std::string table;
  int sms = 132;
  u64 seed = 0;
  bool no_checks = false;
  bool debug = false;
  std::string trace;
  std::string report_json;
  std::string profile;
};

// What becomes of a product's accumulator.
struct EpilogueFlags {
  Activation activation = Activation::kNone;
  Gate gate = Gate::kNone;
  DType out_dtype = DType::kBf16;
  std::optional<float> gate_limit;

  friend bool operator==(EpilogueFlags, EpilogueFlags) = default;
};

struct MatmulFlags {
  DeviceFlags device;
  std::string a;
  std::string b;
  std::string out;
  std::string format;
  std::string a_format;
  std::string bias;
  std::string groups;
  bool padded = false;
  EpilogueFlags epilogue;
  std::optional<ScaleRule> scale_rule;
  bool raw = false;
  std::optional<float> a_tensor_scale;
  bool transpose_a = false;
  bool transpose_b = false;
  bool check = false;
  bool explain = false;
};

struct WeightFlags {
  DeviceFlags device;
  std::string in;
  std::string out;
  bool transpose = false;
  bool raw = false;
};

struct QuantizeFlags : WeightFlags {
  std::string format;
  std::optional<Fp8Block> block;
  std::optional<ScaleRule> scale_rule;
  std::optional<float> tensor_scale;
  std::vector<std::string> ignore;
};

struct DequantizeFlags {
  std::string in;
  std::string out;
  std::optional<DType> dtype;
  bool raw = false;
};

struct ListFlags {
  std::string in;
  bool tensors = false;
};

struct CompressFlags : WeightFlags {
  std::optional<DType> dtype;
  bool prune = false;
};

// Products that are known by their sizes alone.
struct ShapeFlags {
  std::vector<std::string> shapes;
  std::string file;
  std::string format = "bf16";  // Of a shape that names none.
  std::string a_format;
  bool power_of_two_scales = false;
  std::optional<DType> bias_dtype;
  EpilogueFlags epilogue;
};

struct TuneFlags {
  DeviceFlags device;
  ShapeFlags products;
  bool retune = false;
  bool list = false;
};

struct PrecompileFlags {
  std::string arch;
  std::string out;
  ShapeFlags products;
  std::vector<KernelFamily> only;
  int sms = 132;
  int jobs = 0;
  bool batch_invariant = false;
  bool candidates = false;
  bool list = false;
};

struct RunFlags {
  DeviceFlags device;
  std::vector<std::string> suppress;
  i64 loop_limit = DeviceOptions().loop_limit;
  std::vector<std::string> command;  // The program and its arguments.
};

absl::Status run_info();
absl::Status run_demo(const DeviceFlags& flags);
absl::Status run_matmul(const MatmulFlags& flags);
absl::Status run_quantize(const QuantizeFlags& flags);
absl::Status run_compress(const CompressFlags& flags);
absl::Status run_dequantize(const DequantizeFlags& flags);
absl::Status run_list(const ListFlags& flags);
absl::Status run_tune(const TuneFlags& flags);
absl::Status run_precompile(const PrecompileFlags& flags);
absl::Status run_layout(std::vector<std::string> words);
// Returns the exit status. `strays` are the words before -- that are no flags.
absl::StatusOr<int> run_program(const RunFlags& flags, const std::vector<std::string>& strays);

// "fp8-block, mxfp8, ... or int4-group"
std::string scaled_format_names();

// The operations of `tilepipe layout`, a line each.
std::string layout_help();

}  // namespace tilepipe::cli
