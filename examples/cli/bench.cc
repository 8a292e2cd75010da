// `tilepipe bench`: the suites and their table.
#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <sys/resource.h>

#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/module/module.h>

#include "../timing/race.h"
#include "commands.h"
#include "workbench.h"

namespace tilepipe::cli {
namespace {

using timing::Shape;

struct Row {
  std::string op;
  std::string shape;
  double us = 0;
  std::string peer = {};  // Empty where there is none.
  double peer_us = 0;
};

class Table {
 public:
  void add(const Row& row) {
    if (csv_.empty()) {
      csv_ = "op,shape,us,peer,peer_us,ratio\n";
      absl::PrintF("%-22s %-18s %12s  %-10s %12s %7s\n", "op", "shape", "us", "peer", "peer_us",
                   "ratio");
    }
    const bool alone = row.peer.empty();
    const std::string peer_us = alone ? "" : absl::StrFormat("%.2f", row.peer_us);
    const std::string ratio = alone ? "" : absl::StrFormat("%.3f", row.peer_us / row.us);
    absl::StrAppendFormat(&csv_, "%s,%s,%.2f,%s,%s,%s\n", row.op, row.shape, row.us, row.peer,
                          peer_us, ratio);
    absl::PrintF("%-22s %-18s %12.2f  %-10s %12s %7s\n", row.op, row.shape, row.us, row.peer,
                 peer_us, ratio);
    std::fflush(stdout);
    if (alone) return;
    log_sum_ += std::log(row.peer_us / row.us);
    ++ratios_;
  }
  void end_suite(const std::string& suite) {
    if (ratios_ > 0)
      absl::PrintF("%s: the geometric mean of the ratios is %.3f\n", suite,
                   std::exp(log_sum_ / ratios_));
    log_sum_ = 0;
    ratios_ = 0;
  }
  const std::string& csv() const { return csv_; }

 private:
  std::string csv_;
  double log_sum_ = 0;
  int ratios_ = 0;
};

std::vector<Shape> shapes_of(const std::string& suite) {
  if (suite == "dense") {
    return {{false, 2048, 2048, 2048},
            {false, 4096, 4096, 4096},
            {false, 8192, 8192, 8192},
            {false, 4096, 14336, 4096},
            {false, 4096, 4096, 14336}};
  }
  if (suite == "fp8") {
    return {{true, 4096, 7168, 16384},
            {true, 4096, 4096, 7168},
            {true, 4096, 24576, 1536},
            {true, 4096, 2112, 7168},
            {true, 4096, 32768, 512}};
  }
  std::vector<Shape> shapes;
  for (const bool fp8 : {false, true}) {
    if (suite == "small") shapes.push_back({fp8, 256, 256, 512});
    if (suite == "middle")
      shapes.insert(shapes.end(), {{fp8, 512, 4096, 4096}, {fp8, 1024, 7168, 2048}});
    if (suite == "sim")
      shapes.insert(shapes.end(), {{fp8, 512, 512, 512}, {fp8, 1024, 1024, 1024}});
    if (suite != "decode") continue;
    for (const auto& [n, k] : {std::pair{7168, 16384}, {4096, 7168}, {4096, 4096}}) {
      for (const int m : {1, 16, 64, 128}) shapes.push_back({fp8, m, n, k});
    }
  }
  // Ten times the work of the one before.
  if (suite == "sim") shapes.insert(shapes.begin() + 2, {false, 2048, 2048, 2560});
  return shapes;
}

absl::StatusOr<Row> time_shape(const DeviceContext& device, const Shape& shape) {
  const bool simulated = device.info().simulated;
  TILEPIPE_ASSIGN_OR_RETURN(const timing::Result result,
                            time_product(device, shape, our_kernel(shape)));
  // A simulator's time must never pass for a kernel's.
  const std::string op = absl::StrFormat("%s%s", simulated ? "sim " : "", shape.op());
  if (result.peer.ok()) return Row{op, shape.text(), result.us[0], "cuBLASLt", result.us[1]};
  if (!simulated)
    absl::FPrintF(stderr, "no peer for %s %s: %s\n", op, shape.text(), result.peer.message());
  return Row{op, shape.text(), result.us[0]};
}

absl::Status time_simulator(DeviceFlags flags, Table& table) {
  flags.device = flags.device.starts_with("sim") ? flags.device : "sim:sm90";
  for (const Shape& shape : shapes_of("sim")) {
    std::array<Row, 2> rows;
    for (const bool checks : {false, true}) {
      flags.no_checks = !checks;
      TILEPIPE_ASSIGN_OR_RETURN(const DeviceContext device, open_device(flags, nullptr));
      TILEPIPE_ASSIGN_OR_RETURN(rows.at(checks ? 1 : 0), time_shape(device, shape));
    }
    table.add({rows[0].op, rows[0].shape, rows[0].us, "checks on", rows[1].us});
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  absl::PrintF("peak memory: %d MiB, operands and references included\n", usage.ru_maxrss / 1024);
  return absl::OkStatus();
}

absl::Status time_compiler(Table& table) {
  for (const bool fp8 : {false, true}) {
    const Module module(
        "bench",
        absl::StrFormat("#include <tilepipe/ops/gemm/%s_kernel.h>\nusing namespace tilepipe;",
                        fp8 ? "block_scaled" : "dense"));
    std::array<double, 3> times{};
    for (double& us : times) {
      const auto start = std::chrono::steady_clock::now();
      TILEPIPE_RETURN_IF_ERROR(
          module
              .compile_for_gpu(fp8 ? "BlockScaledGemm<GemmConfig{.input = DType::kE4m3}>"
                                   : "DenseGemm<GemmConfig{}>")
              .status());
      us = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
               .count();
    }
    std::ranges::sort(times);
    table.add({absl::StrFormat("nvrtc %s", fp8 ? "fp8" : "bf16"), "128x256 tile", times[1]});
  }
  return absl::OkStatus();
}

absl::Status run_suite(const std::string& suite, const DeviceFlags& flags,
                       const DeviceContext& device, Table& table) {
  if (suite == "compile") return time_compiler(table);
  if (suite == "sim") return time_simulator(flags, table);
  if (device.info().simulated && suite != "small") {
    return bad_argument("--suite %s needs a GPU; without one there are sim, small and compile",
                        suite);
  }
  for (const std::string& part : suite == "all"
                                     ? std::vector<std::string>{"dense", "fp8", "middle", "decode"}
                                     : std::vector{suite}) {
    for (const Shape& shape : shapes_of(part)) {
      TILEPIPE_ASSIGN_OR_RETURN(const Row row, time_shape(device, shape));
      table.add(row);
    }
    table.end_suite(part);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status run_bench(const BenchFlags& flags) {
  if (!flags.csv.empty()) TILEPIPE_RETURN_IF_ERROR(in_context("--csv", check_writable(flags.csv)));
  if (flags.device.debug || !flags.device.trace.empty()) {
    return bad_argument("--trace and --debug change what is timed; use them with matmul or demo");
  }
  return on_device(flags.device, [&](const Workbench& bench) -> absl::Status {
    const char* usual = bench.device.info().simulated ? "sim" : "all";
    Table table;
    TILEPIPE_RETURN_IF_ERROR(
        run_suite(flags.suite.empty() ? usual : flags.suite, flags.device, bench.device, table));
    return flags.csv.empty() ? absl::OkStatus() : write_file(flags.csv, table.csv());
  });
}

}  // namespace tilepipe::cli
