#include <algorithm>

#include <tilepipe/ops/formats/stored/checkpoint.h>
#include <tilepipe/ops/formats/stored/detail/stored_weight.h>

namespace tilepipe {

namespace stored = detail::stored;

absl::StatusOr<Checkpoint> Checkpoint::open(const std::string& path) {
  TILEPIPE_ASSIGN_OR_RETURN(TensorFile file, TensorFile::open_model(path));
  return Checkpoint(std::move(file));
}

Checkpoint::Checkpoint(TensorFile file)
    : file_(std::move(file)), config_(std::make_shared<const stored::ModelConfig>(file_)) {}

std::vector<std::string> Checkpoint::names() const {
  const std::vector<stored::Companions> weights = stored::weights_in(file_);
  const bool of_one_file = std::ranges::any_of(
      file_.names(), [&](const std::string& name) { return file_.path_of(name) == file_.path(); });
  std::vector<std::string> names;
  for (const stored::Companions& weight : weights) {
    if (!of_one_file || file_.path_of(weight.values) == file_.path()) names.push_back(weight.name);
  }
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<WeightInfo> Checkpoint::describe(const std::string& name) const {
  TILEPIPE_ASSIGN_OR_RETURN(const stored::StoredWeight weight,
                            recognise(file_, *config_, stored::companions_of(file_, name)));
  return WeightInfo{weight.parts.name, weight.shape, weight.format, weight.parts.tensors(),
                    weight.warning};
}

absl::StatusOr<HostOperand> Checkpoint::read(const std::string& name,
                                             const ReadOptions& options) const {
  const stored::Companions parts = stored::companions_of(file_, name);
  if (options.raw) return HostOperand::of(file_.read(parts.values));
  TILEPIPE_ASSIGN_OR_RETURN(const stored::StoredWeight weight, recognise(file_, *config_, parts));
  if (!weight.warning.empty()) stored::warn(weight.warning, options.on_warning);
  return HostOperand::of(decode(file_, weight));
}

absl::StatusOr<std::optional<float>> Checkpoint::input_scale(const std::string& name) const {
  using enum stored::Role;
  const stored::Companions parts = stored::companions_of(file_, name);
  if (!parts.has(kInputScale) && !parts.has(kInverseInputScale)) return std::optional<float>();
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor scale,
                            read_factors(file_, parts, kInputScale, kInverseInputScale));
  if (scale.size() == 1) return std::optional(static_cast<float>(scale.get(0)));
  return bad_argument("the input scale of %s has %d elements; it must have 1", file_.describe(name),
                      scale.size());
}

}  // namespace tilepipe
