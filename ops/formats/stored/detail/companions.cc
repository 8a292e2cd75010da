#include <algorithm>
#include <array>
#include <set>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include <tilepipe/ops/formats/stored/detail/companions.h>

namespace tilepipe::detail::stored {
namespace {

using enum Role;
using Named = std::pair<const char*, Role>;

// After the weight's name.
constexpr std::array<Named, 11> kSuffixes{{{"_scale_inv", kScales},
                                           {"_scale", kScales},
                                           {"_scale_2", kTensorScale},
                                           {"_global_scale", kInverseTensorScale},
                                           {"_zero_point", kZeroPoints},
                                           {"_shape", kShape},
                                           {"_g_idx", kGroupIndex},
                                           {"_meta", kMeta},
                                           {"_tilepipe_format", kOwnFormat},
                                           {"_input_scale", kInputScale},
                                           {"_activation_scale", kInputScale}}};
// Beside a layer's `weight`.
constexpr std::array<Named, 18> kSiblings{{{"scale", kScales},
                                           {"qscale_weight", kScales},
                                           {"pre_quant_scale", kColumnScales},
                                           {"input_scale", kInputScale},
                                           {"activation_scale", kInputScale},
                                           {"qscale_act", kInputScale},
                                           {"input_global_scale", kInverseInputScale},
                                           {"input_zero_point", kOfActivations},
                                           {"input_scale_ub", kOfActivations},
                                           {"output_scale", kOfActivations},
                                           {"output_zero_point", kOfActivations},
                                           {"q_scale", kOfActivations},
                                           {"k_scale", kOfActivations},
                                           {"v_scale", kOfActivations},
                                           {"kv_scale", kOfActivations},
                                           {"k_bias", kOfActivations},
                                           {"v_bias", kOfActivations},
                                           {"prob_scale", kOfActivations}}};
// After torchao's `_weight_`.
constexpr std::array<Named, 7> kAttributes{{{"scale", kScales},
                                            {"per_tensor_scale", kTensorScale},
                                            {"zero_point", kZeroPoints},
                                            {"act_pre_scale", kColumnScales},
                                            {"act_per_tensor_scale", kInputScale},
                                            {"act_quant_scale", kInputScale},
                                            {"act_quant_zero_point", kOfActivations}}};

// With its dot, or empty.
std::string prefix_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

std::string without(const std::string& name, const char* suffix) {
  return std::string(absl::StripSuffix(name, suffix));
}

bool sounds_like_a_part(const std::string& text) {
  constexpr std::array kWords{"scale", "zero",  "absmax", "amax",     "scb",     "g_idx",
                              "quant", "_meta", "_lut",   "codebook", "bitmask", "exponent"};
  const std::string lower = absl::AsciiStrToLower(text);
  return std::ranges::any_of(kWords,
                             [&](const char* word) { return absl::StrContains(lower, word); });
}

std::string values_named(const TensorFile& file, const std::string& name) {
  const std::string module = prefix_of(name);
  const std::string own = name.substr(module.size());
  std::vector candidates{name, name + "_blocks", name + ".blocks", name + "_packed",
                         module + "_" + own + "_qdata"};
  // These cannot be read, but their refusal says more than "no such tensor".
  if (own == "weight")
    candidates.insert(candidates.end(), {module + "qweight", module + "compressed"});
  const auto found = std::ranges::find_if(
      candidates, [&](const std::string& each) { return file.contains(each); });
  return found == candidates.end() ? name : *found;
}

class Finder {
 public:
  // Without `thorough`, only a layer's weight looks through its whole module, so that the time for
  // all of a file is linear.
  Finder(const TensorFile& file, const std::string& values, bool thorough = true)
      : file_(file), thorough_(thorough), found_{values, values}, module_(prefix_of(values)) {}

  Companions find() && {
    const std::string own = found_.values.substr(module_.size());
    if (!file_.dtype_of(found_.values)) return found_;
    header_ = *file_.header_of(found_.values);
    if (own.starts_with('_') && own.ends_with("_qdata") && own.size() > 7) {
      find_torchao(without(found_.values, "qdata"));
    } else if (is_narrow(header_)) {
      find_narrow();
    } else if (header_.rank() >= 2) {
      // Wide values are rarely quantised, and their neighbours are mostly parameters of their own.
      for (const auto& [suffix, role] : kSuffixes) {
        if (role != kInputScale && role != kShape) take(found_.values + suffix, role);
      }
    }
    return found_;
  }

 private:
  void take(const std::string& name, Role role) {
    if (!file_.contains(name) || !seen_.insert(name).second) return;
    if (role == kOfActivations) return found_.others.push_back(name);
    if (!found_.known.emplace(role, name).second) found_.unknown.push_back(name);
  }

  void find_torchao(const std::string& prefix) {
    found_.of_torchao = true;
    found_.name = module_ + prefix.substr(module_.size() + 1, prefix.size() - module_.size() - 2);
    for (const auto& [attribute, role] : kAttributes) take(prefix + attribute, role);
    for (const std::string& name : file_.names_starting(prefix)) {
      if (name != found_.values && !seen_.contains(name) && !belongs_to_another(name))
        found_.unknown.push_back(name);
    }
  }

  void find_narrow() {
    const std::string& values = found_.values;
    found_.in_blocks = values.ends_with("blocks");
    if (found_.in_blocks) {
      take(without(values, "blocks") + "scales", kScales);
      found_.name = without(without(values, "_blocks"), ".blocks");
    } else {
      found_.name = without(values, "_packed");
      for (const auto& [suffix, role] : kSuffixes) take(found_.name + suffix, role);
    }
    const bool of_layer = found_.name == module_ + "weight";
    if (of_layer) {
      for (const auto& [sibling, role] : kSiblings) take(module_ + sibling, role);
    }
    // Scales that were found leave only a layer's other tensors in doubt, and those named after it.
    const bool whole_module =
        (!found_.has(kScales) && (thorough_ || of_layer)) || (of_layer && !module_.empty());
    for (const std::string& name : file_.names_starting(whole_module ? module_ : found_.name)) {
      if (name != values && !seen_.contains(name) && is_suspect(name, of_layer))
        found_.unknown.push_back(name);
    }
  }

  // Whether it is named after a sibling of the values, as `b_scale` is after `b`.
  bool belongs_to_another(const std::string& name) const {
    for (size_t end = name.rfind('_'); end != std::string::npos && end > module_.size();
         end = name.rfind('_', end - 1)) {
      const std::string stem = name.substr(0, end);
      for (const char* suffix : {"", "_blocks", "_packed", "_qdata"}) {
        const std::string owner = stem + suffix;
        if (owner != found_.values && owner != name && file_.contains(owner) &&
            !sounds_like_a_part(owner.substr(module_.size())))
          return true;
      }
    }
    return false;
  }

  bool is_suspect(const std::string& name, bool of_layer) const {
    const std::string own = name.substr(module_.size());
    const bool named_after =
        name.starts_with(found_.name + "_") || name.starts_with(found_.name + ".");
    const bool is_child = absl::StrContains(own, '.');
    if (own.ends_with("bias") || belongs_to_another(name)) return false;
    if (named_after ? sounds_like_a_part(name.substr(found_.name.size()))
                    : sounds_like_a_part(own) && (!is_child || (of_layer && !module_.empty())))
      return true;
    if (!named_after && (!of_layer || module_.empty() || is_child)) return false;
    // Scales are fewer than their values.
    const absl::StatusOr<TensorRef> other = file_.header_of(name);
    return !other.ok() || byte_size(DType::kU8, other->shape).value_or(0) <
                              byte_size(DType::kU8, header_.shape).value_or(0);
  }

  const TensorFile& file_;
  bool thorough_;
  Companions found_;
  std::string module_;
  TensorRef header_;
  std::set<std::string> seen_;
};

}  // namespace

std::string Companions::module() const { return name.substr(0, name.rfind('.')); }

std::vector<std::string> Companions::tensors() const {
  std::vector all{values};
  for (const auto& [role, part] : known) all.push_back(part);
  all.insert(all.end(), others.begin(), others.end());
  all.insert(all.end(), unknown.begin(), unknown.end());
  return all;
}

bool is_narrow(const TensorRef& header) {
  const DType type = header.dtype;
  return header.rank() >= 2 && type != DType::kBool &&
         (size_of(type) == 1 || (!is_float(type) && size_of(type) < 8));
}

Companions companions_of(const TensorFile& file, const std::string& name) {
  return Finder(file, values_named(file, name)).find();
}

std::vector<Companions> weights_in(const TensorFile& file) {
  std::vector<Companions> weights;
  std::set<std::string> parts;
  for (const std::string& name : file.names()) {
    weights.push_back(Finder(file, name, false).find());
    const Companions& found = weights.back();
    for (const auto& [role, part] : found.known) parts.insert(part);
  }
  // A narrow part, such as `weight_scale`, has suspects of its own, which mean nothing.
  std::set<std::string> suspects;
  for (const Companions& found : weights) {
    if (parts.contains(found.values) || suspects.contains(found.values)) continue;
    suspects.insert(found.others.begin(), found.others.end());
    suspects.insert(found.unknown.begin(), found.unknown.end());
  }
  std::erase_if(weights, [&](const Companions& found) {
    return parts.contains(found.values) || suspects.contains(found.values);
  });
  // A logical name that another tensor has would lead to that one.
  for (Companions& found : weights) {
    if (values_named(file, found.name) != found.values) found.name = found.values;
  }
  return weights;
}

std::string quoted(const std::vector<std::string>& names) {
  constexpr size_t kMost = 12;
  const auto quote = [](std::string* out, const std::string& name) {
    absl::StrAppend(out, "'", absl::Utf8SafeCEscape(name), "'");
  };
  const size_t shown = std::min(names.size(), kMost);
  return absl::StrJoin(names.begin(), names.begin() + static_cast<i64>(shown), ", ", quote) +
         (shown < names.size() ? absl::StrCat(" and ", names.size() - shown, " more") : "");
}

}  // namespace tilepipe::detail::stored
