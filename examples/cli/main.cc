// The `tilepipe` command. Results go to standard output and messages to standard error. The exit
// status is 0 when done, 1 for a failed check or a report, and 2 for bad input.
#include <csignal>
#include <cstdio>
#include <new>

#include <CLI/CLI.hpp>
#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/report.h>

#include "commands.h"

namespace tilepipe::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

void add_device_flags(CLI::App& command, DeviceFlags& flags) {
  constexpr const char* kGroup = "Device";
  command
      .add_option("--device", flags.device, "gpu or sim:sm90 (default: the GPU if there is one)")
      ->group(kGroup);
  // Every kernel keeps the strongest of these promises, so no level has to change what runs.
  command.add_option("--deterministic", "The least guarantee; every op meets gpu-to-gpu")
      ->check(CLI::IsMember({"off", "run-to-run", "gpu-to-gpu"}))
      ->group(kGroup);
  command.add_flag("--batch-invariant")
      ->description("A row's bits must not depend on the batch; true of every op")
      ->group(kGroup);
  command.add_option("--sms", flags.sms, "SMs of the simulated GPU")
      ->capture_default_str()
      ->group(kGroup);
  command.add_option("--seed", flags.seed, "Picks the simulator's schedule")
      ->check(CLI::NonNegativeNumber)
      ->group(kGroup);
  command.add_flag("--no-checks", flags.no_checks, "Simulate without the race checks")
      ->group(kGroup);
  command.add_flag("--debug", flags.debug, "On a GPU, end a hang with a report")->group(kGroup);
  command.add_option("--trace", flags.trace, "Write a Perfetto timeline to this file")
      ->group(kGroup);
  command
      .add_option("--report-json", flags.report_json,
                  "Write a report, if there is one, to this file")
      ->group(kGroup);
}

CLI::App* add_matmul(CLI::App& app, MatmulFlags& flags) {
  CLI::App* command = app.add_subcommand("matmul", "D[M,N] = A[M,K] * B[N,K]^T");
  command->add_option("--a", flags.a, "FILE.npy, FILE.safetensors or FILE.safetensors:NAME")
      ->required();
  command->add_option("--b", flags.b, "The same for B")->required();
  command->add_option("--out", flags.out, "A .safetensors file, with the tensor d, or a .npy file")
      ->required();
  command->add_option("--format", flags.format, "Convert both operands to bf16, f16 or fp8-block");
  command->add_option("--a-format", flags.a_format, "The same for A alone");
  command->add_option("--out-dtype", flags.out_dtype, "D's type")
      ->check(CLI::IsMember({"bf16", "f16", "f32"}))
      ->capture_default_str();
  command->add_flag("--transpose-a", flags.transpose_a, "A is stored as [K,M]");
  command->add_flag("--transpose-b", flags.transpose_b, "B is stored as [K,N]");
  command->add_flag("--check", flags.check, "Compare with float64, and fail above the bound");
  add_device_flags(*command, flags.device);
  return command;
}

CLI::App* add_quantize(CLI::App& app, QuantizeFlags& flags) {
  CLI::App* command = app.add_subcommand("quantize", "Write a matrix as block-scaled FP8");
  command->add_option("--in", flags.in, "FILE.npy, FILE.safetensors or FILE.safetensors:NAME")
      ->required();
  command->add_option("--format", flags.format, "fp8-block")->required();
  command->add_option("--out", flags.out, "A .safetensors file")->required();
  command->add_option("--block", flags.block, "128x128 for weights, 1x128 for activations")
      ->check(CLI::IsMember({"1x128", "128x128"}))
      ->capture_default_str();
  command->add_flag("--transpose", flags.transpose,
                    "The matrix is stored as [K,N], as GPT-2's are");
  add_device_flags(*command, flags.device);
  return command;
}

int exit_status(absl::Status status) {
  if (std::fflush(stdout) != 0)
    status.Update(absl::ResourceExhaustedError("cannot write to standard output"));
  if (status.ok()) return 0;
  absl::FPrintF(stderr, "tilepipe: %s\n", status.message());
  return absl::IsAborted(status) || absl::IsInternal(status) || Report::from(status) ? kFailed
                                                                                     : kBadInput;
}

int run(int argc, char** argv) {
  CLI::App app("Warp-specialized GPU kernels, on Hopper or on a CPU simulator.", "tilepipe");
  app.set_version_flag("--version", "tilepipe " TILEPIPE_VERSION);
  app.require_subcommand(0, 1);
  DeviceFlags demo_flags;
  MatmulFlags matmul_flags;
  QuantizeFlags quantize_flags;
  BenchFlags bench_flags;

  const CLI::App* info = app.add_subcommand("info", "Show the devices and the compilers");
  CLI::App* demo = app.add_subcommand("demo", "Quantise, multiply and check random matrices");
  add_device_flags(*demo, demo_flags);
  const CLI::App* matmul = add_matmul(app, matmul_flags);
  const CLI::App* quantize = add_quantize(app, quantize_flags);
  CLI::App* bench =
      app.add_subcommand("bench", "Time the kernels beside cuBLASLt, or time the simulator");
  bench->add_option("--suite", bench_flags.suite, "all, dense, fp8, middle and decode need a GPU")
      ->check(
          CLI::IsMember({"all", "dense", "fp8", "middle", "decode", "small", "sim", "compile"}));
  bench->add_option("--csv", bench_flags.csv, "Write the results to this file");
  add_device_flags(*bench, bench_flags.device);
  // Its words are passed on untouched: the parser would split a tiler at its commas.
  const CLI::App* layout = app.add_subcommand("layout", "Compute with layouts, or draw one")
                               ->prefix_command()
                               ->footer(layout_help());

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadInput;
  }
  if (info->parsed()) return exit_status(run_info());
  if (demo->parsed()) return exit_status(run_demo(demo_flags));
  if (matmul->parsed()) return exit_status(run_matmul(matmul_flags));
  if (quantize->parsed()) return exit_status(run_quantize(quantize_flags));
  if (bench->parsed()) return exit_status(run_bench(bench_flags));
  if (layout->parsed()) return exit_status(run_layout(layout->remaining()));
  absl::FPrintF(stderr, "%s", app.help());
  return kBadInput;
}

}  // namespace
}  // namespace tilepipe::cli

int main(int argc, char** argv) {
  // A write past the file size limit then fails, and its draft is removed.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return tilepipe::cli::run(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("tilepipe: the host has too little memory for this\n", stderr);
    return tilepipe::cli::kBadInput;
  }
}
