#include "outputs.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <fcntl.h>
#include <filesystem>
#include <system_error>
#include <unistd.h>

#include <absl/strings/ascii.h>

#include <tilepipe/runtime/io/file.h>
#include <tilepipe/runtime/tuning/table.h>

#include "inputs.h"

namespace tilepipe::cli {
namespace {

// Those that name a format. Any other, such as .bin or .out, promises nothing.
constexpr std::array kFormatExtensions{
    ".ckpt", ".csv",  ".gguf", ".gif",  ".gz",          ".h5",  ".hdf5", ".html",    ".jpeg",
    ".jpg",  ".json", ".mat",  ".md",   ".npy",         ".npz", ".onnx", ".parquet", ".pdf",
    ".pkl",  ".png",  ".pt",   ".pth",  ".safetensors", ".svg", ".toml", ".tsv",     ".webp",
    ".xls",  ".xlsx", ".xml",  ".yaml", ".yml",         ".zip"};

absl::Status check_against(const OutputFile& output, const InputFiles& input) {
  for (const std::string& path : input.paths) {
    if (!same_file(output.path, path)) continue;
    // Written directly, it would be added to the input, and leave neither whole.
    if (output.is_result && !input.holds_other_data && path == input.paths[0] &&
        !is_written_directly(output.path))
      continue;
    return bad_argument("%s is '%s', which would replace '%s', an input (%s)%s; name another file",
                        output.flag, output.path, path, input.flag,
                        input.holds_other_data ? " that holds other data" : "");
  }
  return absl::OkStatus();
}

absl::Status check_against(const OutputFile& output, const OutputFile& other) {
  if (!same_file(output.path, other.path) ||
      (is_written_directly(output.path) && is_written_directly(other.path))) {
    return absl::OkStatus();
  }
  return bad_argument("%s is '%s' and %s is '%s', the same file; each output needs its own",
                      other.flag, other.path, output.flag, output.path);
}

// The descriptor stays as it is, since /dev/stdout names it.
absl::Status send_text_to_standard_error() {
  std::FILE* text = fdopen(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0), "w");
  if (text == nullptr) return absl::FailedPreconditionError("cannot write to standard error");
  std::setvbuf(text, nullptr, _IOLBF, 0);
  stdout = text;
  return absl::OkStatus();
}

}  // namespace

InputFiles tensor_input(const char* flag, const std::string& source, bool raw) {
  if (source.empty()) return {flag, {}};
  const auto [path, name] = Source::of(source);
  const absl::StatusOr<Checkpoint> checkpoint = Checkpoint::open(path);
  if (!checkpoint.ok()) return {flag, {path}};
  InputFiles files{flag, checkpoint->file().paths()};
  if (const auto folder = checkpoint->file().model_folder())
    files.paths.insert(files.paths.end(),
                       {*folder + "config.json", *folder + "hf_quant_config.json"});
  if (checkpoint->file().paths() != std::vector{path}) return files;
  const std::vector<std::string> names = checkpoint->names();
  if (names.size() != 1) return files;
  // A companion that the result is not made from would be lost.
  const absl::StatusOr<WeightInfo> weight = checkpoint->describe(name.value_or(names[0]));
  const size_t used = !weight.ok() ? 0 : raw ? 1 : weight->tensors.size();
  files.holds_other_data = used != checkpoint->file().names().size() ||
                           checkpoint->input_scale(names[0]).value_or(1).has_value();
  return files;
}

void warn_of_extension(const OutputFile& output) {
  const std::string given = std::filesystem::path(output.path).extension();
  const std::string promised = absl::AsciiStrToLower(given);
  if (promised == output.extension || std::ranges::count(kFormatExtensions, promised) == 0) return;
  absl::FPrintF(stderr, "tilepipe: warning: %s is '%s', but it is written as %s, not as %s\n",
                output.flag, output.path, output.extension, given);
}

OutputFile tensor_output(const std::string& path) {
  return {"--out", path, path.ends_with(".npy") ? ".npy" : ".safetensors", true};
}

absl::Status write_tensor(const std::string& path, const std::string& name,
                          const HostTensor& tensor) {
  if (!path.ends_with(".npy")) return write_safetensors(path, {{name, &tensor}});
  if (tensor.dtype() != DType::kBf16) return write_npy(path, tensor);
  absl::FPrintF(stderr, "NumPy has no bf16, so '%s' holds the same values as f32\n", path);
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor wide, tensor.converted(DType::kF32));
  return write_npy(path, wide);
}

absl::Status prepare_outputs(const DeviceFlags* device, std::vector<InputFiles> inputs,
                             std::vector<OutputFile> outputs) {
  if (device != nullptr) {
    for (const auto& [flag, path] : {std::pair{"--trace", device->trace},
                                     {"--report-json", device->report_json},
                                     {"--profile", device->profile}}) {
      outputs.push_back({flag, path, ".json"});
    }
    if (device->table.empty()) {
      inputs.push_back({"the tuning table", {default_tuning_table().path()}});
    } else if (std::ranges::count(outputs, "--table", &OutputFile::flag) == 0) {
      inputs.push_back({"--table", {device->table}});
    }
  }
  // A result's flag is required, so an empty one is an error.
  std::erase_if(outputs, [](const OutputFile& x) { return x.path.empty() && !x.is_result; });
  bool takes_standard_output = false;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const OutputFile& output = outputs[i];
    TILEPIPE_RETURN_IF_ERROR(in_context(output.flag, check_writable(output.path)));
    for (const InputFiles& input : inputs) TILEPIPE_RETURN_IF_ERROR(check_against(output, input));
    for (size_t j = 0; j < i; ++j) TILEPIPE_RETURN_IF_ERROR(check_against(output, outputs[j]));
    takes_standard_output |=
        same_file(output.path, "/dev/stdout") && !same_file(output.path, "/dev/null");
  }
  std::ranges::for_each(outputs, warn_of_extension);
  return takes_standard_output ? send_text_to_standard_error() : absl::OkStatus();
}

void expose_write_errors() {
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGPIPE, SIG_IGN);
  // The next file to be opened would take a closed stream's number, and get its text.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

absl::Status flush_text() {
  // Only the write that fails tells why, and that may have been a print's own.
  static std::string reason;
  if (std::fflush(stdout) != 0) reason = ": " + std::generic_category().message(errno);
  if (std::ferror(stdout) == 0) return absl::OkStatus();
  return absl::ResourceExhaustedError("cannot write to standard output" + reason);
}

}  // namespace tilepipe::cli
