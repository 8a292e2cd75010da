#include <algorithm>

#include <absl/strings/match.h>

#include <tilepipe/ops/formats/stored/detail/layer_names.h>
#include <tilepipe/ops/formats/stored/detail/model_questions.h>
#include <tilepipe/ops/formats/stored/detail/target_scheme.h>

namespace tilepipe::detail::stored {
namespace {

std::vector<WeightInfo> weights_listed(const Json& list) {
  std::vector<WeightInfo> weights;
  for (const Json& each : list.get_ref<const Json::array_t&>()) {
    const auto sizes = each.at(1).get<std::vector<i64>>();
    weights.push_back({each.at(0).get<std::string>(), {sizes.begin(), sizes.end()}, {}, {}, ""});
  }
  return weights;
}

std::vector<std::string> names_of_matrices(const std::vector<WeightInfo>& weights) {
  std::vector<std::string> names;
  for (const WeightInfo& weight : weights) {
    if (weight.shape.size() >= 2) names.push_back(weight.name);
  }
  return names;
}

absl::StatusOr<Json> answer_layers(const Json& question) {
  const std::vector<WeightInfo> weights = weights_listed(question.at("weights"));
  const auto list_names = [&](const std::string& /*near*/) {
    return quoted(names_of_matrices(weights));
  };
  TILEPIPE_ASSIGN_OR_RETURN(
      const std::set<std::string> ignored,
      ignored_by(question.at("ignore").get<std::vector<std::string>>(), weights, list_names));
  Json layers = Json::array();
  Json experts = Json::array();
  for (const WeightInfo& weight : weights) {
    if (ignored.contains(weight.name)) continue;
    if (is_inner_linear(weight))
      layers.push_back(Json::array({weight.name, fused_name(weight.name)}));
    if (is_stack_of_experts(weight)) experts.push_back(weight.name);
  }
  return Json{{"layers", layers}, {"experts", experts}};
}

// The error says why Transformers has none.
absl::StatusOr<TargetScheme> scheme_for(Format format, ScaleRule rule, const Json& config,
                                        const std::vector<WeightInfo>& layers,
                                        const std::vector<WeightInfo>& others) {
  absl::StatusOr<TargetScheme> scheme = TargetScheme::of(format, rule);
  if (!scheme.ok()) return bad_argument("it has no scheme for %s", full_name_of(format));
  if (has_conv1d_layers(config)) return bad_argument("it loads no Conv1D quantised");
  for (const WeightInfo& layer : layers) {
    if (!is_inner_linear(layer))
      return bad_argument("it expects %s to be plain", quoted({layer.name}));
    if (!scheme->takes(layer.shape)) {
      return bad_argument("it needs whole groups, and %s has the shape %s", quoted({layer.name}),
                          to_string(layer.shape));
    }
    scheme->note(layer.shape);
  }
  // For compressed-tensors it takes Llama 4's experts apart, and then finds none of their weights.
  const bool splits = absl::StrContains(config.value("model_type", Json()).dump(), "llama4") &&
                      scheme->method() != "fp8";
  const auto experts = std::ranges::find_if(others, is_stack_of_experts);
  if (experts != others.end() && (splits || !scheme->suits_plain_experts()))
    return bad_argument("it can drop %s beside %s", quoted({experts->name}), name_of(format));
  return scheme;
}

absl::StatusOr<Json> answer_scheme(const Json& question) {
  const auto name = question.at("format").get<std::string>();
  const std::optional<Format> format = format_called(name);
  if (!format) return bad_argument("the format is %s, which names none", quoted({name}));
  const Json& config = question.at("config");
  const std::vector<WeightInfo> others = weights_listed(question.at("others"));
  const absl::StatusOr<TargetScheme> scheme = scheme_for(
      *format, question.value("round_scales_up", false) ? ScaleRule::kRoundUp : ScaleRule::kFloor,
      config, weights_listed(question.at("layers")), others);
  if (!scheme.ok()) return Json{{"refusal", std::string(scheme.status().message())}};
  Json suffixes = Json::array();
  for (const auto& [suffix, header] : scheme->headers("", {1, 1})) suffixes.push_back(suffix);
  return Json{{"config", scheme->config(modules_left_alone(names_of_matrices(others),
                                                           scheme->method(), config),
                                        question.value("plain_tokens", false))},
              {"suffixes", suffixes},
              {"needs_bf16", format->is_microscaled()}};
}

}  // namespace

absl::StatusOr<std::string> answer_about_model(const std::string& question) {
  try {
    const Json asked = parsed(question);
    const Json& about = asked.at("about");
    if (about != "layers" && about != "scheme")
      return bad_argument(R"(about is %s; it must be "layers" or "scheme")", about.dump());
    TILEPIPE_ASSIGN_OR_RETURN(const Json answer,
                              about == "layers" ? answer_layers(asked) : answer_scheme(asked));
    return text_of(answer);
  } catch (const Json::exception& error) {
    return bad_argument("the question is not the JSON that tilepipe.h describes: %s", error.what());
  }
}

}  // namespace tilepipe::detail::stored
