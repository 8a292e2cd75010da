// The `tilepipe` command. Results go to standard output and messages to standard error. The exit
// status is 0 when done, 1 for a failed check or a report, and 2 for bad input.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <new>

#include <CLI/CLI.hpp>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include <tilepipe/ops/formats/format.h>
#include <tilepipe/runtime/diagnostics/report.h>
#include <tilepipe/runtime/io/cleanup.h>

#include "bench.h"
#include "commands.h"
#include "outputs.h"

namespace tilepipe::cli {
namespace {

constexpr const char* kTensorHelp =
    "FILE.npy, FILE.safetensors, FILE.safetensors:NAME or FOLDER:NAME";
constexpr const char* kRawHelp = "Take the stored values alone, with no scales or metadata";

template <class T> using Choices = std::vector<std::pair<std::string, T>>;

Choices<DType> types(std::initializer_list<DType> list) {
  Choices<DType> choices;
  for (const DType type : list) choices.emplace_back(name_of(type), type);
  return choices;
}

Choices<DType> floats() { return types({DType::kBf16, DType::kF16, DType::kF32}); }
Choices<ScaleRule> rules() {
  return {{"floor", ScaleRule::kFloor}, {"round-up", ScaleRule::kRoundUp}};
}

template <class T> std::vector<std::string> names_of(const Choices<T>& choices) {
  std::vector<std::string> names;
  for (const auto& choice : choices) names.push_back(choice.first);
  return names;
}

template <class T> T value_named(const Choices<T>& choices, const std::string& name) {
  return std::ranges::find(choices, name, &Choices<T>::value_type::first)->second;
}

template <class Target, class T>
CLI::Option* add_choice(CLI::App& command, const char* flag, Target& target,
                        const Choices<T>& choices, const char* help) {
  const auto set = [&target, choices](const std::string& name) {
    target = value_named(choices, name);
  };
  return command.add_option_function<std::string>(flag, set, help)
      ->check(CLI::IsMember(names_of(choices)));
}

void add_scale(CLI::App& command, const char* flag, std::optional<float>& target,
               const char* help) {
  const auto set = [&target, flag](const std::string& text) {
    float scale = 0;
    if (!absl::SimpleAtof(text, &scale) || !std::isnormal(scale) || scale < 0)
      throw CLI::ValidationError(flag, "'" + text + "' is not a positive, normal f32");
    target = scale;
  };
  command.add_option_function<std::string>(flag, set, help)->type_name("FLOAT");
}

// Elsewhere an empty value means that the flag was not given.
CLI::Validator not_empty() {
  return {[](const std::string& text) { return text.empty() ? "it is empty" : ""; }, ""};
}

void add_simulator_flags(CLI::App& app, DeviceFlags& flags) {
  app.add_option("--sms", flags.sms, "SMs of the simulated GPU")->capture_default_str();
  app.add_option("--seed", flags.seed, "Picks the simulator's schedule")
      ->check(CLI::NonNegativeNumber);
  app.add_flag("--no-checks", flags.no_checks, "Simulate without the race checks");
  app.add_option("--trace", flags.trace, "Write a Perfetto timeline to this file");
  app.add_option("--profile", flags.profile,
                 "On a ptx: device, write counts of what ran to this file")
      ->check(not_empty());
  app.add_option("--report-json", flags.report_json,
                 "Write a report, if there is one, to this file");
}

void add_device_flags(CLI::App& app, DeviceFlags& flags) {
  app.option_defaults()->group("Device");
  app.add_option("--device", flags.device,
                 "gpu; sim:sm90, sim:sm100 or sim:sm120; or the same with ptx: to simulate the "
                 "GPU's own code (default: the GPU if there is one)");
  add_choice(app, "--deterministic", flags.deterministic,
             Choices<DeterministicMode>{{"off", DeterministicMode::kNotGuaranteed},
                                        {"run-to-run", DeterministicMode::kRunToRun},
                                        {"gpu-to-gpu", DeterministicMode::kGpuToGpu}},
             "The least guarantee (default: by TILEPIPE_DETERMINISTIC)");
  app.add_flag("--batch-invariant", flags.batch_invariant,
               "A row's bits depend on no other row, and not on the SMs or the tuner");
  app.add_option("--table", flags.table, "The tuning table, in place of the default one")
      ->check(not_empty());
  app.add_flag("--debug", flags.debug, "On a GPU, end a hang with a report");
  add_simulator_flags(app, flags);
  app.option_defaults()->group(app.get_help_ptr()->get_group());
}

void add_epilogue_flags(CLI::App& app, EpilogueFlags& flags) {
  Choices<Activation> activations;
  for (int i = 0; i < kActivationCount; ++i)
    activations.emplace_back(absl::StrReplaceAll(kActivationNames[i], {{"_", "-"}}),
                             static_cast<Activation>(i));
  add_choice(app, "--activation", flags.activation, activations,
             "Applied after the bias, in the same kernel");
  add_choice(app, "--gate", flags.gate,
             Choices<Gate>{{"interleaved", Gate::kInterleaved}, {"halves", Gate::kHalves}},
             "D is activation(gate) * value; B's even rows, or its first half, are gates");
  add_scale(app, "--gate-limit", flags.gate_limit,
            "Limits the gate from above and the value on both sides (default: none, or 7 for "
            "clamped-swiglu)");
  app.get_option("--gate-limit")->needs("--gate");
  add_choice(app, "--out-dtype", flags.out_dtype, floats(), "D's type (default: bf16)");
}

CLI::App* add_matmul(CLI::App& parent, MatmulFlags& flags) {
  CLI::App& app = *parent.add_subcommand("matmul", "D[M,N] = A[M,K] * B[N,K]^T");
  app.add_option("--a", flags.a, kTensorHelp)->required();
  app.add_option("--b", flags.b, "The same for B; with --groups it is [E,N,K]")->required();
  app.add_option("--out", flags.out, "A .safetensors file, with the tensor d, or a .npy file")
      ->required();
  app.add_option("--format", flags.format, "Convert both operands to " + format_names())
      ->check(not_empty());
  app.add_option("--a-format", flags.a_format, "The same for A alone")->check(not_empty());
  app.add_option("--bias", flags.bias, "A tensor [N], or with --groups also [E,N]")
      ->check(not_empty());
  CLI::Option* groups = app.add_option("--groups", flags.groups,
                                       "A tensor [E] of integers: the rows of A for each expert")
                            ->check(not_empty());
  app.add_flag("--padded", flags.padded, "The last rows of A may have no expert; D's are zero")
      ->needs(groups);
  add_epilogue_flags(app, flags.epilogue);
  add_choice(app, "--scale-rule", flags.scale_rule, rules(),
             "round-up clamps nothing, and makes float scales powers of two (default: floor)");
  add_scale(app, "--a-tensor-scale", flags.a_tensor_scale,
            "In converting A to nvfp4, fp8-tensor or int8-tensor (default: computed)");
  app.add_flag("--transpose-a", flags.transpose_a, "A is stored as [K,M]");
  app.add_flag("--transpose-b", flags.transpose_b, "B is stored as [K,N]");
  app.add_flag("--raw", flags.raw, kRawHelp);
  app.add_flag("--check", flags.check, "Compare with float64, and fail above the bound");
  app.add_flag("--explain", flags.explain, "Show the kernel that was chosen, and why");
  add_device_flags(app, flags.device);
  return &app;
}

void add_weight_flags(CLI::App& app, WeightFlags& flags) {
  app.add_option("--in", flags.in, kTensorHelp)->required();
  app.add_option("--out", flags.out, "A .safetensors file")->required();
  app.add_flag("--transpose", flags.transpose, "The matrix is stored as [K,N], as GPT-2's are");
  app.add_flag("--raw", flags.raw, kRawHelp);
  add_device_flags(app, flags.device);
}

CLI::App* add_quantize(CLI::App& parent, QuantizeFlags& flags) {
  CLI::App& app = *parent.add_subcommand(
      "quantize", "Write [N,K], [E,N,K] or a whole model in a format with scales");
  add_weight_flags(app, flags);
  app.get_option("--in")->description(std::string(kTensorHelp) + "; or a model's FOLDER");
  app.get_option("--out")->description("A .safetensors file, or for a model a new folder");
  app.add_option("--ignore", flags.ignore,
                 "For a model: leave these weights alone, as in '*.layers.0.*' or 're:.*gate$'")
      ->check(not_empty());
  app.add_option("--format", flags.format, scaled_format_names())->required();
  add_choice(app, "--block", flags.block,
             Choices<Fp8Block>{{"1x128", Fp8Block::k1x128}, {"128x128", Fp8Block::k128x128}},
             "For fp8-block: 128x128 for weights (the default), 1x128 for activations");
  add_choice(app, "--scale-rule", flags.scale_rule, rules(),
             "round-up clamps nothing, and makes float scales powers of two (default: floor)");
  add_scale(app, "--tensor-scale", flags.tensor_scale,
            "For nvfp4, fp8-tensor and int8-tensor (default: computed)");
  return &app;
}

CLI::App* add_dequantize(CLI::App& parent, DequantizeFlags& flags) {
  CLI::App& app = *parent.add_subcommand(
      "dequantize", "Write the numbers that a weight, or a whole model, stands for");
  app.add_option("--in", flags.in, std::string(kTensorHelp) + "; or all of a file or a FOLDER")
      ->required();
  app.add_option("--out", flags.out, "A .safetensors or .npy file, or for a model a new folder")
      ->required();
  add_choice(app, "--dtype,--out-dtype", flags.dtype, floats(), "(default: f32, or a model's own)");
  app.add_flag("--raw", flags.raw, kRawHelp);
  return &app;
}

CLI::App* add_list(CLI::App& parent, ListFlags& flags) {
  CLI::App& app = *parent.add_subcommand("list", "Show a checkpoint's weights, with their formats");
  app.add_option("CHECKPOINT,--in", flags.in,
                 "A file, an index of shards or a model's folder, with or without :NAME")
      ->required();
  app.add_flag("--tensors", flags.tensors, "Also show the tensors that each weight is stored in");
  return &app;
}

CLI::App* add_compress(CLI::App& parent, CompressFlags& flags) {
  CLI::App& app =
      *parent.add_subcommand("compress", "Write a 2:4 matrix as its values and metadata");
  add_weight_flags(app, flags);
  app.add_flag("--prune", flags.prune, "First drop the smaller half of each group");
  add_choice(app, "--dtype", flags.dtype, floats(), "First round to this type; f32 keeps 1 in 2");
  return &app;
}

void add_shape_flags(CLI::App& app, ShapeFlags& flags) {
  app.add_option(
      "SHAPE", flags.shapes,
      "[FORMAT:]MxNxK, or [FORMAT:]ExMxNxK for E experts of M rows; M may be FIRST..LAST");
  app.add_option("--shapes", flags.file, "A text or CSV file with a shape on each line")
      ->check(not_empty());
  app.add_option("--format", flags.format, "Of a shape that names none")->capture_default_str();
  app.add_option("--a-format", flags.a_format,
                 "Of A (default: what matmul gives a bf16 A, but on Blackwell that of a "
                 "microscaled B)")
      ->check(not_empty());
  app.add_flag("--power-of-two-scales", flags.power_of_two_scales,
               "Every scale of the fp8-block shapes is a power of two");
  add_choice(app, "--bias-dtype", flags.bias_dtype, floats(),
             "The products have a bias of this type");
  add_epilogue_flags(app, flags.epilogue);
}

CLI::App* add_tune(CLI::App& parent, TuneFlags& flags) {
  CLI::App& app = *parent.add_subcommand(
      "tune", "Fill the tuning table for some shapes, or for the benchmark's");
  add_shape_flags(app, flags.products);
  app.add_flag("--retune", flags.retune, "Replace the entries that the table has");
  app.add_flag("--list", flags.list, "Print the table, and tune nothing");
  add_device_flags(app, flags.device);
  return &app;
}

CLI::App* add_precompile(CLI::App& parent, PrecompileFlags& flags) {
  CLI::App& app = *parent.add_subcommand(
      "precompile", "Build the default kernels, or those for some shapes, with no GPU");
  app.add_option("--arch", flags.arch,
                 "sm_90a, sm_100a, sm_120a, or a simulator such as sim:sm90 or ptx:sm90")
      ->required();
  app.add_option("--out", flags.out, "The folder to give a process as TILEPIPE_PRECOMPILED")
      ->required();
  add_shape_flags(app, flags.products);
  Choices<KernelFamily> families;
  for (const KernelFamily family : kKernelFamilies) families.emplace_back(name_of(family), family);
  const auto add_families = [&flags, families](const std::vector<std::string>& names) {
    for (const std::string& name : names) flags.only.push_back(value_named(families, name));
  };
  app.add_option_function<std::vector<std::string>>(
         "--only", add_families, "These families of default kernels, with commas between")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(names_of(families)));
  app.add_option("--sms", flags.sms, "Of the card that will run them")->capture_default_str();
  app.add_flag("--batch-invariant", flags.batch_invariant,
               "The kernels that this option, and gpu-to-gpu, choose");
  app.add_flag("--candidates", flags.candidates,
               "For the shapes, every kernel that a tuning table could name");
  app.add_option("--jobs", flags.jobs, "Kernels to build at once (default: one for each core)");
  app.add_flag("--list", flags.list, "Print the kernels, and build nothing");
  return &app;
}

CLI::App* add_bench(CLI::App& parent, BenchFlags& flags) {
  CLI::App& app =
      *parent.add_subcommand("bench", "Time the kernels beside their peers and targets");
  CLI::Option* suite =
      app.add_option("--suite", flags.suites, "Only sim, compile and counts need no GPU")
          ->delimiter(',')
          ->check(CLI::IsMember(bench_suites()));
  CLI::Option* small =
      app.add_flag("--small", flags.small, "At a tiny size, which needs no GPU either");
  app.add_option("--peers", flags.peers,
                 "A CSV of figures from another process, which decide nothing");
  app.add_option("--from", flags.from, "Run nothing, and take the results from these CSVs")
      ->excludes(suite, small);
  app.add_option("--csv", flags.csv, "Write the results to this file");
  app.add_option("--chart", flags.chart, "Draw the ratios in this SVG file");
  app.add_option("--timeout", flags.timeout_seconds,
                 "Give a shape up after so many seconds (default: 30 on a GPU)")
      ->check(CLI::Range(1, 86400));
  add_device_flags(app, flags.device);
  return &app;
}

CLI::App* add_run(CLI::App& parent, RunFlags& flags) {
  CLI::App& app =
      *parent.add_subcommand("run", "Run a CUDA program on the simulator, with its checks");
  flags.device.device = "ptx:sm90";
  app.add_option("--device", flags.device.device, "ptx:sm90, ptx:sm100 or ptx:sm120")
      ->capture_default_str();
  add_simulator_flags(app, flags.device);
  app.get_option("--trace")->check(not_empty());
  app.get_option("--report-json")
      ->description("Write the list of findings to this file")
      ->check(not_empty());
  app.add_option("--suppress", flags.suppress, "Leave out these findings; it may be repeated")
      ->type_name("KIND[:FILE[:LINE]]")
      ->allow_extra_args(false);
  app.add_option("--loop-limit", flags.loop_limit,
                 "The backward branches after which a thread is taken to loop for ever")
      ->capture_default_str();
  app.footer(
      "After the flags:  -- PROGRAM [ARG...]\n"
      "Build it with PTX and the shared runtime, as in: nvcc -arch=sm_90a -cudart shared "
      "-lineinfo");
  app.allow_extras();
  return &app;
}

// The words after the first -- are the program's, and the parser never sees them.
std::vector<std::string> take_program(int& argc, char** argv) {
  if (argc < 2 || std::string_view(argv[1]) != "run") return {};
  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  argc = static_cast<int>(dashes - argv);
  return {std::min(dashes + 1, end), end};
}

int exit_status(absl::Status status) {
  status.Update(flush_text());
  if (status.ok()) return 0;
  absl::FPrintF(stderr, "tilepipe: %s\n", status.message());
  return absl::IsAborted(status) || absl::IsInternal(status) || Report::from(status) ? kFailed
                                                                                     : kBadInput;
}

int run(int argc, char** argv) {
  CLI::App app("Warp-specialized GPU kernels, on a GPU or on a CPU simulator.", "tilepipe");
  app.set_version_flag("--version", "tilepipe " TILEPIPE_VERSION);
  app.require_subcommand(0, 1);
  DeviceFlags demo_flags;
  MatmulFlags matmul_flags;
  QuantizeFlags quantize_flags;
  DequantizeFlags dequantize_flags;
  ListFlags list_flags;
  CompressFlags compress_flags;
  TuneFlags tune_flags;
  PrecompileFlags precompile_flags;
  BenchFlags bench_flags;
  RunFlags run_flags;
  run_flags.command = take_program(argc, argv);

  const CLI::App* info = app.add_subcommand("info", "Show the devices, compilers, caches and mode");
  CLI::App* demo = app.add_subcommand("demo", "Quantise, multiply and check random matrices");
  add_device_flags(*demo, demo_flags);
  const CLI::App* matmul = add_matmul(app, matmul_flags);
  const CLI::App* quantize = add_quantize(app, quantize_flags);
  const CLI::App* dequantize = add_dequantize(app, dequantize_flags);
  const CLI::App* list = add_list(app, list_flags);
  const CLI::App* compress = add_compress(app, compress_flags);
  const CLI::App* tune = add_tune(app, tune_flags);
  const CLI::App* precompile = add_precompile(app, precompile_flags);
  const CLI::App* bench = add_bench(app, bench_flags);
  const CLI::App* program = add_run(app, run_flags);
  // Its words are passed on untouched: the parser would split a tiler at its commas.
  const CLI::App* layout = app.add_subcommand("layout", "Compute with layouts, or draw one")
                               ->prefix_command()
                               ->footer(layout_help());

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? exit_status(absl::OkStatus()) : kBadInput;
  }
  if (info->parsed()) return exit_status(run_info());
  if (demo->parsed()) return exit_status(run_demo(demo_flags));
  if (matmul->parsed()) return exit_status(run_matmul(matmul_flags));
  if (quantize->parsed()) return exit_status(run_quantize(quantize_flags));
  if (dequantize->parsed()) return exit_status(run_dequantize(dequantize_flags));
  if (list->parsed()) return exit_status(run_list(list_flags));
  if (compress->parsed()) return exit_status(run_compress(compress_flags));
  if (tune->parsed()) return exit_status(run_tune(tune_flags));
  if (precompile->parsed()) return exit_status(run_precompile(precompile_flags));
  if (bench->parsed()) return exit_status(run_bench(bench_flags));
  if (program->parsed()) {
    const absl::StatusOr<int> status = run_program(run_flags, program->remaining());
    return status.ok() ? *status : exit_status(status.status());
  }
  if (layout->parsed()) return exit_status(run_layout(layout->remaining()));
  absl::FPrintF(stderr, "%s", app.help());
  return kBadInput;
}

}  // namespace
}  // namespace tilepipe::cli

int main(int argc, char** argv) {
  tilepipe::cli::expose_write_errors();
  tilepipe::clean_up_on_signals();
  try {
    return tilepipe::cli::run(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("tilepipe: the host has too little memory for this\n", stderr);
    return tilepipe::cli::kBadInput;
  }
}
