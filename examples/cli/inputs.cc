#include "inputs.h"

#include <algorithm>
#include <filesystem>

#include <tilepipe/ops/formats/stored/model.h>

namespace tilepipe::cli {
namespace {

struct NamedWeight {
  Checkpoint checkpoint;
  std::string name;
};

absl::StatusOr<NamedWeight> find(const std::string& source) {
  const auto [path, name] = Source::of(source);
  TILEPIPE_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::open(path));
  if (name) return NamedWeight{std::move(checkpoint), *name};
  const std::vector<std::string> names = checkpoint.names();
  if (names.size() == 1) return NamedWeight{std::move(checkpoint), names[0]};
  return bad_argument("'%s' holds %s; name one tensor, as in %s:NAME", path,
                      checkpoint.file().list_names(), path);
}

absl::StatusOr<HostTensor> read_values(const char* flag, const std::string& source) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostOperand stored, read_weight(flag, source));
  return stored.dequantized();
}

}  // namespace

// Both a path and a name may hold colons, so the path is the longest start that exists.
Source Source::of(const std::string& text) {
  std::error_code ignored;
  if (std::filesystem::exists(text, ignored)) return {text, std::nullopt};
  for (size_t colon = text.rfind(':'); colon != std::string::npos && colon > 0;
       colon = text.rfind(':', colon - 1)) {
    if (std::filesystem::exists(text.substr(0, colon), ignored))
      return {text.substr(0, colon), text.substr(colon + 1)};
  }
  return {text.substr(0, text.rfind(':')), std::nullopt};
}

bool Source::is_model() const {
  std::error_code ignored;
  return !name && (std::filesystem::is_directory(path, ignored) || path.ends_with(".index.json"));
}

absl::StatusOr<HostOperand> read_weight(const char* flag, const std::string& source, bool raw) {
  const absl::StatusOr<NamedWeight> found = find(source);
  TILEPIPE_RETURN_IF_ERROR(in_context(flag, found.status()));
  const auto& [checkpoint, name] = *found;
  absl::StatusOr<HostOperand> operand = checkpoint.read(name, {.raw = raw});
  if (operand.ok()) return operand;
  absl::Status status = in_context(flag, operand.status());
  const std::string_view of = flag;
  const bool has_raw_flag = of == "--a" || of == "--b" || of == "--in";
  if (raw || !has_raw_flag || !checkpoint.file().dtype_of(name)) return status;
  return with_message(status,
                      absl::StrCat(status.message(), " (--raw takes the stored values alone)"));
}

absl::StatusOr<HostOperand> read_operand(const char* flag, const std::string& source, Reading how) {
  absl::StatusOr<HostOperand> operand = read_weight(flag, source, how.raw);
  TILEPIPE_RETURN_IF_ERROR(operand.status());
  if (const size_t rank = operand->shape().size(); rank != 2 && (rank != 3 || !how.allow_experts)) {
    return bad_argument("%s: '%s' has the shape %s; it must be a matrix, with 2 dimensions%s", flag,
                        source, to_string(operand->shape()),
                        how.allow_experts ? ", or one for each expert, [E, N, K]" : "");
  }
  if (how.transposed) operand = operand->transposed();
  TILEPIPE_RETURN_IF_ERROR(in_context(flag, operand.status()));
  return operand;
}

absl::StatusOr<std::optional<float>> read_calibration(const std::string& source) {
  TILEPIPE_ASSIGN_OR_RETURN(const NamedWeight found, find(source));
  return found.checkpoint.input_scale(found.name);
}

absl::StatusOr<HostOperand> read_bias(const std::string& source, const Extents& b_shape) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor stored, read_values("--bias", source));
  const i64 n = b_shape.end()[-2];
  const bool experts = b_shape.size() == 3;
  const bool shared = stored.shape() == Extents{n} || stored.shape() == Extents{1, n};
  if (!shared && (!experts || stored.shape() != Extents{b_shape[0], n})) {
    return bad_argument("--bias has the shape %s; for a B of %s it must be [%d]%s",
                        to_string(stored.shape()), to_string(b_shape), n,
                        experts ? " or " + to_string(Extents{b_shape[0], n}) : "");
  }
  const DType type = stored.dtype();
  const bool narrow = type == DType::kBf16 || type == DType::kF16;
  const absl::StatusOr<HostTensor> bias =
      dequantized_as(HostOperand(std::move(stored)), narrow ? type : DType::kF32);
  TILEPIPE_RETURN_IF_ERROR(in_context("--bias", bias.status()));
  return HostOperand::of(
      HostTensor::copy_of({bias->view().data, bias->dtype(), shared ? Extents{n} : bias->shape()}));
}

absl::StatusOr<std::vector<i64>> read_counts(const std::string& source, i64 experts, i64 rows,
                                             bool padded) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor stored, read_values("--groups", source));
  if (is_float(stored.dtype()) || stored.dtype() == DType::kBool)
    return bad_argument("--groups is %s; the counts must be integers", name_of(stored.dtype()));
  if (stored.shape() != Extents{experts}) {
    return bad_argument(
        "--groups has the shape %s; it must be [%d], a count for each expert of --b",
        to_string(stored.shape()), experts);
  }
  std::vector<i64> counts;
  i64 total = 0;
  for (i64 i = 0; i < experts; ++i) {
    const double count = stored.get(i);
    if (count < 0 || count > static_cast<double>(rows)) {
      return bad_argument(
          "--groups: the count of expert %d is %.0f; it must be from 0 to the %d rows of --a", i,
          count, rows);
    }
    total += counts.emplace_back(static_cast<i64>(count));
  }
  if (total == rows || (padded && total < rows)) return counts;
  const char* hint = "";
  if (total < rows) {
    hint = " (if the last rows are padding, add --padded)";
  } else if (std::ranges::is_sorted(counts) && counts.back() == rows) {
    hint = " (give each expert's rows, not their running sum)";
  }
  return bad_argument("--groups: the counts add up to %d, and --a has %d rows%s", total, rows,
                      hint);
}

}  // namespace tilepipe::cli
