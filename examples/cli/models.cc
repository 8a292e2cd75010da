#include "models.h"

#include <algorithm>

#include <absl/strings/escaping.h>

#include <tilepipe/ops/formats/stored/model.h>

#include "inputs.h"
#include "outputs.h"
#include "workbench.h"

namespace tilepipe::cli {
namespace {

absl::StatusOr<Checkpoint> open_input(const std::string& path) {
  absl::StatusOr<Checkpoint> checkpoint = Checkpoint::open(path);
  TILEPIPE_RETURN_IF_ERROR(in_context("--in", checkpoint.status()));
  return checkpoint;
}

absl::Status refuse_for_model(std::initializer_list<std::pair<const char*, bool>> flags,
                              const std::string& in) {
  for (const auto& [flag, given] : flags) {
    if (given) return bad_argument("%s is for one weight, and --in is all of '%s'", flag, in);
  }
  return absl::OkStatus();
}

void print_summary(const ModelSummary& summary, const std::string& what) {
  constexpr size_t kMostShown = 8;
  absl::PrintF("out: %d weights %s, %.1f MB in all\n", summary.converted, what,
               static_cast<double>(summary.bytes) / 1e6);
  const std::vector<std::string>& others = summary.left_alone;
  for (size_t i = 0; i < std::min(others.size(), kMostShown); ++i)
    absl::PrintF("left alone: %s\n", absl::Utf8SafeCEscape(others[i]));
  if (others.size() > kMostShown) absl::PrintF("left alone: %d more\n", others.size() - kMostShown);
}

absl::Status dequantize_all(const DequantizeFlags& flags, const Checkpoint& checkpoint) {
  TILEPIPE_RETURN_IF_ERROR(refuse_for_model(
      {{"--raw", flags.raw}, {"An --out of .npy", flags.out.ends_with(".npy")}}, flags.in));
  if (flags.out.ends_with(".safetensors") || is_written_directly(flags.out)) {
    TILEPIPE_RETURN_IF_ERROR(prepare_outputs(nullptr, {tensor_input("--in", flags.in)},
                                             {{"--out", flags.out, ".safetensors", true}}));
  } else {
    warn_of_extension({"--out", flags.out, "a folder"});
  }
  Progress progress;
  TILEPIPE_ASSIGN_OR_RETURN(
      const ModelSummary summary,
      dequantize_model(checkpoint, flags.out, {flags.dtype, progress.begin("dequantising")}));
  print_summary(summary, "dequantised");
  return absl::OkStatus();
}

}  // namespace

absl::Status quantize_model(const QuantizeFlags& flags, Format format) {
  TILEPIPE_RETURN_IF_ERROR(refuse_for_model({{"--raw", flags.raw},
                                             {"--transpose", flags.transpose},
                                             {"--tensor-scale", flags.tensor_scale.has_value()}},
                                            flags.in));
  if (flags.out.ends_with(".safetensors")) {
    return bad_argument(
        "--out is '%s'; a model is written to a folder, and one weight needs --in %s:NAME",
        flags.out, flags.in);
  }
  warn_of_extension({"--out", flags.out, "a folder"});
  TILEPIPE_RETURN_IF_ERROR(prepare_outputs(&flags.device, {tensor_input("--in", flags.in)}, {}));
  TILEPIPE_ASSIGN_OR_RETURN(const Checkpoint model, open_input(flags.in));
  return on_device(flags.device, [&](const Workbench& bench) -> absl::Status {
    // The device's own progress, which is that of one launch, stays silent.
    Progress progress;
    TILEPIPE_ASSIGN_OR_RETURN(
        const ModelSummary summary,
        quantize_model(model, flags.out, format, bench.device,
                       {flags.ignore, flags.scale_rule.value_or(ScaleRule::kFloor),
                        progress.begin("quantising")}));
    print_summary(summary, absl::StrFormat("as %s, with the quant_method %s", name_of(format),
                                           summary.method));
    return absl::OkStatus();
  });
}

absl::Status run_dequantize(const DequantizeFlags& flags) {
  if (const Source source = Source::of(flags.in); !source.name) {
    TILEPIPE_ASSIGN_OR_RETURN(const Checkpoint checkpoint, open_input(source.path));
    if (source.is_model() || checkpoint.names().size() != 1)
      return dequantize_all(flags, checkpoint);
  }
  TILEPIPE_RETURN_IF_ERROR(prepare_outputs(nullptr, {tensor_input("--in", flags.in, flags.raw)},
                                           {tensor_output(flags.out)}));
  TILEPIPE_ASSIGN_OR_RETURN(const HostOperand stored, read_weight("--in", flags.in, flags.raw));
  const absl::StatusOr<HostTensor> plain =
      dequantized_as(stored, flags.dtype.value_or(DType::kF32));
  TILEPIPE_RETURN_IF_ERROR(in_context("--in", plain.status()));
  TILEPIPE_RETURN_IF_ERROR(write_tensor(flags.out, "weight", *plain));
  absl::PrintF("in: %s\nout: %s %s\n", to_string(stored), to_string(plain->shape()),
               name_of(plain->dtype()));
  return absl::OkStatus();
}

absl::Status run_list(const ListFlags& flags) {
  const Source source = Source::of(flags.in);
  TILEPIPE_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::open(source.path));
  const std::vector<std::string> names =
      source.name ? std::vector{*source.name} : checkpoint.names();
  size_t width = 0;
  for (const std::string& name : names) width = std::clamp<size_t>(name.size(), width, 80);
  size_t refused = 0;
  for (const std::string& name : names) {
    const absl::StatusOr<WeightInfo> weight = checkpoint.describe(name);
    if (source.name) TILEPIPE_RETURN_IF_ERROR(weight.status());
    absl::PrintF("%-*s  ", width, absl::Utf8SafeCEscape(name));
    if (!weight.ok()) {
      ++refused;
      absl::PrintF("refused: %s\n", weight.status().message());
      continue;
    }
    absl::PrintF("%-20s  %s\n", to_string(weight->shape), full_name_of(weight->format));
    if (!weight->warning.empty()) absl::PrintF("    note: %s\n", weight->warning);
    for (size_t i = 0; flags.tensors && i < weight->tensors.size(); ++i) {
      const std::string& tensor = weight->tensors[i];
      const absl::StatusOr<TensorRef> header = checkpoint.file().header_of(tensor);
      absl::PrintF("    %s: %s\n", absl::Utf8SafeCEscape(tensor),
                   header.ok()
                       ? absl::StrFormat("%s %s in %s", to_string(header->shape),
                                         name_of(header->dtype), checkpoint.file().path_of(tensor))
                       : std::string(header.status().message()));
    }
  }
  if (refused == 0) return absl::OkStatus();
  return bad_argument("%d of the %d weights of '%s' cannot be read", refused, names.size(),
                      source.path);
}

}  // namespace tilepipe::cli
