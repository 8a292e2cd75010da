#include <algorithm>
#include <fnmatch.h>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include <tilepipe/ops/formats/stored/detail/layer_names.h>

namespace tilepipe::detail::stored {
namespace {

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }
std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

absl::StatusOr<bool> is_ignored(const std::string& name, const std::string& pattern) {
  if (pattern.starts_with("re:")) return matches_target(module_of(name), pattern);
  const auto matches = [&](const std::string& text) {
    return fnmatch(pattern.c_str(), text.c_str(), 0) == 0 ||
           fnmatch(("*." + pattern).c_str(), text.c_str(), 0) == 0;
  };
  return matches(name) || matches(module_of(name));
}

// Whether the model is made of others, such as one for text and one for images.
bool is_composite(const Json& config) {
  return config.contains("text_config") || config.contains("vision_config") ||
         config.contains("audio_config");
}

// Transformers moves those parts as it loads them: `language_model.model.layers` becomes
// `model.language_model.layers`. This is a pattern for the module under either name.
std::string wherever_moved(const std::string& module) {
  std::string rest;
  for (const absl::string_view part : absl::StrSplit(module, '.')) {
    const bool wraps = part == "model" || part == "language_model";
    if (wraps && rest.empty()) continue;
    std::string literal;
    for (const char c : part)
      literal += absl::ascii_ispunct(c) && c != '_' ? std::string{'\\', c} : std::string{c};
    const bool optional = wraps || (part == "vision_model" && !rest.empty());
    rest += rest.empty() ? literal : optional ? "(\\." + literal + ")?" : "\\." + literal;
  }
  return R"(re:(model\.|language_model\.)*)" + rest + "$";
}

}  // namespace

// A file does not say what kind of module a matrix belongs to, but Transformers' names do.
bool is_inner_linear(const WeightInfo& weight) {
  constexpr std::array kOthers{"wte",
                               "wpe",
                               "shared",
                               "relative_attention_bias",
                               "lm_head",
                               "output",
                               "head",
                               "proj_out",
                               "decoder",
                               "classifier",
                               "score",
                               "vocab_projector",
                               "gate",
                               "router",
                               "shared_expert_gate"};
  const std::string own = last_part(module_of(weight.name));
  return weight.shape.size() == 2 && weight.name.ends_with(".weight") &&
         (is_float(weight.format.element) || weight.format.scale) &&
         std::ranges::count(kOthers, own) == 0 && !absl::StrContains(own, "embed") &&
         !absl::StrContains(own, "norm") && !absl::StrContains(weight.name, ".router.");
}

bool is_stack_of_experts(const WeightInfo& weight) {
  return weight.shape.size() == 3 && absl::StrContains(weight.name, "experts");
}

std::string fused_name(const std::string& name) {
  static const std::map<std::string, std::string> kFirstOf{{"k_proj", "q_proj"},
                                                           {"v_proj", "q_proj"},
                                                           {"up_proj", "gate_proj"},
                                                           {"w3", "w1"},
                                                           {"kv_a_proj_with_mqa", "q_a_proj"}};
  const std::string module = module_of(name);
  const auto first = kFirstOf.find(last_part(module));
  return first == kFirstOf.end()
             ? module
             : module.substr(0, module.size() - first->first.size()) + first->second;
}

absl::StatusOr<std::set<std::string>> ignored_by(
    const std::vector<std::string>& patterns, const std::vector<WeightInfo>& weights,
    absl::FunctionRef<std::string(const std::string&)> list_names) {
  std::set<std::string> ignored;
  for (const std::string& pattern : patterns) {
    bool matched = pattern == "lm_head";
    for (const WeightInfo& weight : weights) {
      TILEPIPE_ASSIGN_OR_RETURN(const bool matches, is_ignored(weight.name, pattern));
      if (matches) ignored.insert(weight.name);
      matched |= matches || (pattern.starts_with("re:") && absl::StrContains(pattern, "lm_head"));
    }
    if (matched) continue;
    return bad_argument("the pattern '%s' matches no weight; the model has %s",
                        absl::CEscape(pattern), list_names(pattern));
  }
  return ignored;
}

std::vector<std::string> modules_left_alone(const std::vector<std::string>& weights,
                                            const std::string& method, const Json& config) {
  // A head that is tied to the embeddings is in no file.
  std::set<std::string> modules{"lm_head"};
  for (const std::string& name : weights) {
    modules.insert(module_of(name));
    if (method != "fp8" && is_composite(config)) modules.insert(wherever_moved(module_of(name)));
  }
  if (method != "fp8" &&
      !absl::StrContains(config.value("architectures", Json()).dump(), "ForCausalLM"))
    modules.insert(R"(re:(.*\.)?(lm_head|proj_out|decoder|vocab_projector)$)");
  return {modules.begin(), modules.end()};
}

bool has_conv1d_layers(const Json& config) {
  const Json type = config.value("model_type", Json());
  return type == "gpt2" || type == "openai-gpt" || type == "imagegpt";
}

}  // namespace tilepipe::detail::stored
