#include "inputs.h"

#include <algorithm>
#include <filesystem>

#include <tilepipe/ops/formats/checkpoint.h>
#include <tilepipe/ops/formats/operand_file.h>

namespace tilepipe::cli {
namespace {

struct NamedTensor {
  TensorFile file;
  std::string name;
};

// Both a path and a name may hold colons, so the path is the longest start that exists.
std::pair<std::string, std::optional<std::string>> split_source(const std::string& source) {
  std::error_code ignored;
  if (std::filesystem::exists(source, ignored)) return {source, std::nullopt};
  for (size_t colon = source.rfind(':'); colon != std::string::npos && colon > 0;
       colon = source.rfind(':', colon - 1)) {
    if (std::filesystem::exists(source.substr(0, colon), ignored))
      return {source.substr(0, colon), source.substr(colon + 1)};
  }
  return {source.substr(0, source.rfind(':')), std::nullopt};
}

absl::StatusOr<NamedTensor> find(const std::string& source) {
  const auto [path, name] = split_source(source);
  TILEPIPE_ASSIGN_OR_RETURN(TensorFile file, TensorFile::open(path));
  if (name) return NamedTensor{std::move(file), *name};
  const std::vector<std::string> names = operand_names(file);
  if (names.size() == 1) return NamedTensor{std::move(file), names[0]};
  return bad_argument("'%s' holds %s; name one tensor, as in %s:NAME", path, file.list_names(),
                      path);
}

absl::StatusOr<HostOperand> read_stored(const std::string& source) {
  TILEPIPE_ASSIGN_OR_RETURN(const NamedTensor found, find(source));
  return tilepipe::read_operand(found.file, found.name);
}

absl::StatusOr<HostTensor> read_values(const char* flag, const std::string& source) {
  const absl::StatusOr<HostOperand> stored = read_stored(source);
  TILEPIPE_RETURN_IF_ERROR(in_context(flag, stored.status()));
  return stored->dequantized();
}

}  // namespace

absl::StatusOr<HostOperand> read_operand(const char* flag, const std::string& source,
                                         bool is_transposed, bool allow_experts) {
  absl::StatusOr<HostOperand> operand = read_stored(source);
  TILEPIPE_RETURN_IF_ERROR(in_context(flag, operand.status()));
  if (const size_t rank = operand->shape().size(); rank != 2 && (rank != 3 || !allow_experts)) {
    return bad_argument("%s: '%s' has the shape %s; it must be a matrix, with 2 dimensions%s", flag,
                        source, to_string(operand->shape()),
                        allow_experts ? ", or one for each expert, [E, N, K]" : "");
  }
  if (is_transposed) operand = operand->transposed();
  TILEPIPE_RETURN_IF_ERROR(in_context(flag, operand.status()));
  return operand;
}

absl::StatusOr<std::optional<float>> read_calibration(const std::string& source) {
  TILEPIPE_ASSIGN_OR_RETURN(const NamedTensor found, find(source));
  return read_input_scale(found.file, found.name);
}

absl::StatusOr<HostOperand> read_bias(const std::string& source, const Extents& b_shape) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor stored, read_values("--bias", source));
  const i64 n = b_shape.end()[-2];
  const bool experts = b_shape.size() == 3;
  const bool shared = stored.shape() == Extents{n} || stored.shape() == Extents{1, n};
  if (!shared && (!experts || stored.shape() != Extents{b_shape[0], n})) {
    return bad_argument("--bias has the shape %s; for a B of %s it must be [%d]%s",
                        to_string(stored.shape()), to_string(b_shape), n,
                        experts ? " or " + to_string(Extents{b_shape[0], n}) : "");
  }
  const bool narrow = stored.dtype() == DType::kBf16 || stored.dtype() == DType::kF16;
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor bias,
                            stored.converted(narrow ? stored.dtype() : DType::kF32));
  return HostOperand::of(
      HostTensor::copy_of({bias.view().data, bias.dtype(), shared ? Extents{n} : bias.shape()}));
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
