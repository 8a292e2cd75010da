// The functions that read one kind of weight from a `TensorFile`, by way of `Checkpoint`'s reader.
#include <tilepipe/ops/detail/stored_format.h>
#include <tilepipe/ops/formats/checkpoint.h>
#include <tilepipe/ops/formats/sparse/checkpoint.h>
#include <tilepipe/ops/formats/stored/checkpoint.h>
#include <tilepipe/ops/formats/stored/detail/stored_weight.h>

namespace tilepipe {
namespace {

using namespace detail::stored;

struct Found {
  TensorFile file;
  StoredWeight weight;
};

// The other shards are opened only for a weight that is not whole in this one.
absl::StatusOr<Found> find_weight(const TensorFile& file, const std::string& name) {
  const auto look_in = [&](const TensorFile& where) -> absl::StatusOr<Found> {
    TILEPIPE_ASSIGN_OR_RETURN(StoredWeight weight,
                              recognise(where, ModelConfig(where), companions_of(where, name)));
    return Found{where, std::move(weight)};
  };
  absl::StatusOr<Found> here = look_in(file);
  if (here.ok() &&
      (!here->weight.format.is_plain() || !is_narrow(*file.header_of(here->weight.parts.values))))
    return here;
  TILEPIPE_ASSIGN_OR_RETURN(const TensorFile model, file.with_other_shards());
  return look_in(model);
}

absl::Status other_kind(const Found& found, const char* wanted) {
  const StoredWeight& weight = found.weight;
  const std::string what = found.file.describe(weight.parts.values);
  std::vector<std::string> parts = weight.parts.tensors();
  parts.erase(parts.begin());
  if (parts.empty())
    return absl::NotFoundError(absl::StrFormat("%s is plain, and not %s", what, wanted));
  return absl::UnimplementedError(
      absl::StrFormat("%s is quantised with %s, and is not %s; Checkpoint reads it as %s", what,
                      quoted(parts), wanted, name_of(weight.format)));
}

template <class Parts> absl::StatusOr<Parts> read_as(const Found& found) {
  if (!found.weight.warning.empty()) warn(found.weight.warning, nullptr);
  TILEPIPE_ASSIGN_OR_RETURN(HostOperand::Parts parts, decode(found.file, found.weight));
  return std::get<Parts>(std::move(parts));
}

bool is_stored_plain(const StoredWeight& weight) {
  return weight.format.is_plain() && !weight.is_widened;
}

}  // namespace

absl::StatusOr<std::optional<HostQuantized>> read_quantized(const TensorFile& file,
                                                            const std::string& name) {
  using Result = std::optional<HostQuantized>;
  if (!file.dtype_of(companions_of(file, name).values)) return Result();
  TILEPIPE_ASSIGN_OR_RETURN(const Found found, find_weight(file, name));
  if (is_stored_plain(found.weight)) return Result();
  if (found.weight.format.is_block_fp8()) {
    TILEPIPE_ASSIGN_OR_RETURN(HostFp8 tensor, read_as<HostFp8>(found));
    return Result(std::move(tensor));
  }
  if (!found.weight.format.is_microscaled()) return other_kind(found, "fp8-block or microscaled");
  TILEPIPE_ASSIGN_OR_RETURN(HostMicro tensor, read_as<HostMicro>(found));
  return Result(std::move(tensor));
}

absl::StatusOr<std::optional<float>> read_input_scale(const TensorFile& file,
                                                      const std::string& name) {
  absl::StatusOr<std::optional<float>> here = Checkpoint(file).input_scale(name);
  if (!here.ok() || *here) return here;
  TILEPIPE_ASSIGN_OR_RETURN(const TensorFile model, file.with_other_shards());
  return model.missing_index() ? here : Checkpoint(model).input_scale(name);
}

std::vector<std::string> names_without_scales(const TensorFile& file) {
  std::vector<std::string> names;
  for (const Companions& weight : weights_in(file)) {
    names.push_back(weight.values);
    names.insert(names.end(), weight.unknown.begin(), weight.unknown.end());
    if (weight.has(Role::kMeta)) names.push_back(weight[Role::kMeta]);
  }
  std::ranges::sort(names);
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

absl::StatusOr<bool> is_stored_as_fp8(const TensorFile& file, const std::string& name) {
  if (!file.dtype_of(companions_of(file, name).values)) return false;
  TILEPIPE_ASSIGN_OR_RETURN(const Found found, find_weight(file, name));
  if (is_stored_plain(found.weight)) return false;
  if (found.weight.format.is_block_fp8()) return true;
  return other_kind(found, "fp8-block");
}

absl::StatusOr<HostFp8> read_fp8(const TensorFile& file, const std::string& name) {
  TILEPIPE_ASSIGN_OR_RETURN(const Found found, find_weight(file, name));
  if (!found.weight.format.is_block_fp8()) return other_kind(found, "fp8-block");
  return read_as<HostFp8>(found);
}

absl::StatusOr<bool> is_stored_as_sparse(const TensorFile& file, const std::string& name) {
  if (!file.contains(name)) return false;
  if (file.contains(name + "_meta")) return true;
  const bool stated = name == "weight" && metadata_or(file, kFormatKey, "") == kSparseName;
  if (stated) TILEPIPE_RETURN_IF_ERROR(find_weight(file, name).status());
  return false;
}

bool is_sparse_metadata(const TensorFile& file, const std::string& name) {
  return name.ends_with("_meta") && file.contains(name.substr(0, name.rfind('_')));
}

absl::StatusOr<HostSparse> read_sparse(const TensorFile& file, const std::string& name) {
  TILEPIPE_ASSIGN_OR_RETURN(const Found found, find_weight(file, name));
  if (!found.weight.format.two_of_four) return other_kind(found, "sparse");
  return read_as<HostSparse>(found);
}

}  // namespace tilepipe
