#include <filesystem>
#include <regex>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <tilepipe/ops/detail/stored_format.h>
#include <tilepipe/ops/formats/format.h>
#include <tilepipe/ops/formats/stored/detail/model_config.h>

namespace tilepipe::detail::stored {
namespace {

constexpr int kMaxJsonDepth = 64;
constexpr size_t kMaxPatternBytes = 1000;  // std::regex recurses on both.
constexpr std::array kNotNumbers{"-Infinity", "Infinity", "NaN"};

std::string stand_in_for(const char* word) { return absl::StrCat("\"\\u0000", word, "\""); }

std::string with_stand_ins(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    const auto* word = std::ranges::find_if(
        kNotNumbers, [&](const char* each) { return !in_string && text.starts_with(each); });
    if (word != kNotNumbers.end()) {
      result += stand_in_for(*word);
      text.remove_prefix(std::string_view(*word).size());
      continue;
    }
    in_string ^= text[0] == '"';
    const size_t step = std::min<size_t>(text[0] == '\\' ? 2 : 1, text.size());
    result += text.substr(0, step);
    text.remove_prefix(step);
  }
  return result;
}

// Null if there is none.
const Json& member(const Json& object, const std::string& key) {
  static const Json kNone;
  const auto found = object.find(key);
  return found == object.end() ? kNone : *found;
}

std::string text_in(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

// 0 for what is no size.
int size_in(const Json& value) {
  return value.is_number_unsigned() && value.get<u64>() <= INT_MAX ? value.get<int>() : 0;
}

// The last two of a list, or "128x128".
std::optional<Coord> block_in(const Json& value) {
  if (value.is_array() && value.size() >= 2)
    return Coord{size_in(value[value.size() - 2]), size_in(value.back())};
  const std::vector<std::string> sizes = absl::StrSplit(text_in(value), 'x');
  Coord block;
  if (sizes.size() == 2 && absl::SimpleAtoi(sizes[0], &block.row) &&
      absl::SimpleAtoi(sizes[1], &block.col) && block.row >= 0 && block.col >= 0)
    return block;
  return std::nullopt;
}

// Of compressed-tensors' `weights`.
void read_arguments(const Json& weights, Statement& says) {
  const std::string strategy = text_in(member(weights, "strategy"));
  const Json& group = member(weights, "group_size");
  says.bits = size_in(member(weights, "num_bits"));
  says.asymmetric = member(weights, "symmetric") == false;
  if (says.bits == 6 && member(weights, "type") == "float") says.element = DType::kE2m3;
  says.block = block_in(member(weights, "block_structure"));
  if (size_in(group) > 0) says.block = {1, size_in(group)};
  if (strategy == "channel" || group == -1) says.block = Format::kEachRow;
  if (strategy == "tensor") says.block = Format::kWholeMatrix;
}

// compressed-tensors takes the least: a module's own name, then the first pattern in the alphabet,
// then a class, which a file does not show.
using Distance = std::pair<int, std::string>;
constexpr int kNoMatch = 3;

absl::StatusOr<Distance> distance_of(const std::string& module, const Json& targets) {
  Distance best{kNoMatch, ""};
  for (const Json& each : targets) {
    const std::string target = text_in(each);
    TILEPIPE_ASSIGN_OR_RETURN(const bool matches, matches_target(module, target));
    const bool is_class = !target.empty() && absl::ascii_isupper(target[0]);
    const bool fits_class = is_class && absl::StrContains(target, "Embedding") ==
                                            absl::StrContains(module, "embed_tokens");
    if (matches) best = std::min(best, {target == module ? 0 : 1, target});
    if (fits_class) best = std::min(best, {2, ""});
  }
  return best;
}

absl::StatusOr<Statement> from_torchao(const TensorFile& file, const Companions& weight) {
  const auto entry = file.metadata().find(weight.name);
  const Json about = entry == file.metadata().end() ? Json() : parsed(entry->second);
  const std::string type = text_in(member(about, "_type"));
  constexpr std::array kTypes{"Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor", "MXTensor",
                              "NVFP4Tensor"};
  if (std::ranges::count(kTypes, type) == 0) {
    return absl::UnimplementedError(
        type.empty() ? "it is named as torchao's, but the metadata that describes it is missing"
                     : absl::StrFormat("it is torchao's %s, which tilepipe does not read",
                                       absl::CEscape(type)));
  }
  const std::string prefix = weight.values.substr(0, weight.values.rfind("qdata"));
  for (const Json& part : member(about, "_tensor_data_names"))
    TILEPIPE_RETURN_IF_ERROR(file.header_of(prefix + text_in(part)).status());
  const Json& data = member(about, "_data");
  const Json& block = member(data, "block_size");
  Statement says{.source = "the file's metadata",
                 .block = block.is_number() ? Coord{1, size_in(block)} : block_in(block),
                 .swizzled = member(data, "is_swizzled_scales") == true ||
                             member(data, "_is_swizzled_scales") == true,
                 .no_tensor_scale = !weight.has(Role::kTensorScale)};
  if (member(data, "elem_dtype") == "fp6_e2m3") says.element = DType::kE2m3;
  if (member(data, "elem_dtype") == "fp6_e3m2") says.element = DType::kE3m2;
  return says;
}

absl::StatusOr<Statement> from_own_metadata(const TensorFile& file) {
  Statement says{.source = "the file's metadata"};
  if (const auto format = metadata_or(file, kFormatKey, ""); format.starts_with("int4"))
    says.element = DType::kI4;
  says.block = block_in(metadata_or(file, kBlockKey, ""));
  const std::string columns = metadata_or(file, kColumnsKey, "-1");
  if (!absl::SimpleAtoi(columns, &says.columns))
    return bad_argument("its file gives %s as '%s'; it must be a whole number", kColumnsKey,
                        columns);
  return says;
}

// {"version": 1, "format": "int4-group64", "columns": 200}
absl::StatusOr<Statement> from_own_tensor(const TensorFile& file, const std::string& name) {
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor text, file.read(name));
  const Json about = parsed({text.bytes().begin(), text.bytes().end()});
  const std::optional<Format> format = format_called(text_in(member(about, "format")));
  if (member(about, "version") != 1 || !format || format->is_plain() ||
      !member(about, "columns").is_number_unsigned()) {
    return bad_argument("%s must be JSON with a format, its columns and the version 1",
                        quoted({name}));
  }
  return Statement{
      .source = quoted({name}),
      .block = format->scale_block,
      .element = format->element == DType::kI4 ? std::optional(DType::kI4) : std::nullopt,
      .columns = size_in(member(about, "columns")),
      .own_format = format};
}

}  // namespace

Json parsed(const std::string& text) {
  bool too_deep = false;
  Json json = Json::parse(
      text,
      [&](int depth, auto /*event*/, auto& /*value*/) {
        return !(too_deep |= depth > kMaxJsonDepth);
      },
      false);
  return too_deep ? Json(Json::value_t::discarded) : json;
}

std::optional<Format> format_called(const std::string& name) {
  for (const NamedFormat& known : kFormats) {
    if (name == known.name) return known.format;
  }
  return format_named(name);
}

absl::StatusOr<Json> read_json(const std::string& path) {
  TILEPIPE_ASSIGN_OR_RETURN(const std::string text, read_text(path));
  Json json = parsed(with_stand_ins(text));
  if (json.is_object()) return json;
  return bad_argument("'%s' is no JSON object in UTF-8, of at most %d levels", path, kMaxJsonDepth);
}

std::string text_of(const Json& json) {
  std::string text = json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  for (const char* word : kNotNumbers) absl::StrReplaceAll({{stand_in_for(word), word}}, &text);
  return text;
}

absl::StatusOr<bool> matches_target(const std::string& name, const std::string& pattern) {
  if (!pattern.starts_with("re:")) return name == pattern;
  if (std::max(name.size(), pattern.size()) > kMaxPatternBytes)
    return bad_argument("a pattern, and a name that it is tried on, have at most %d bytes",
                        kMaxPatternBytes);
  try {
    return std::regex_search(name, std::regex(pattern.substr(3)),
                             std::regex_constants::match_continuous);
  } catch (const std::regex_error& error) {
    return bad_argument("the pattern '%s' is no regular expression: %s", absl::CEscape(pattern),
                        error.what());
  }
}

ModelConfig::ModelConfig(const TensorFile& file) {
  const std::optional<std::string> folder = file.model_folder();
  if (!folder) return;
  for (const char* name : {"config.json", "hf_quant_config.json"}) {
    const absl::StatusOr<Json> config = read_json(*folder + name);
    if (!absl::IsNotFound(config.status())) status_.Update(config.status());
    if (!config.ok()) continue;
    for (const Json* found :
         {&member(*config, "quantization_config"), &member(*config, "compression_config"),
          &member(member(*config, "text_config"), "quantization_config"),
          &member(*config, "quantization")}) {
      if (!found->is_object() || found->empty()) continue;
      quantization_ = *found;
      quantized_by_ = *folder + name;
      return;
    }
  }
}

bool ModelConfig::is_uncompressed() const { return member(quantization_, "format") == "dense"; }

bool ModelConfig::has_online_transforms() const {
  for (const Json& scheme : member(member(quantization_, "transform_config"), "config_groups")) {
    for (const Json& use : member(scheme, "apply")) {
      if (!text_in(member(use, "location")).starts_with("weight_")) return true;
    }
  }
  return false;
}

absl::StatusOr<Statement> ModelConfig::from_config(const Companions& weight) const {
  TILEPIPE_RETURN_IF_ERROR(status_);
  Statement says{.source = "'" + quantized_by_.value_or("") + "'"};
  says.block = block_in(member(quantization_, "weight_block_size"));
  says.block_is_of_fp8 = says.block.has_value();

  const Json& of_layer = member(member(quantization_, "quantized_layers"), weight.module());
  const Json& modelopt = of_layer.is_object() ? of_layer : quantization_;
  if (const std::string algorithm = text_in(member(modelopt, "quant_algo")); !algorithm.empty()) {
    const int group = size_in(member(modelopt, "group_size"));
    if (group > 0) says.block = {absl::StrContains(algorithm, "_PB_") ? group : 1, group};
    says.packed_along_rows = algorithm == "W4A16_AWQ" || algorithm == "W4A8_AWQ";
    return says;
  }

  // A lone scheme is the one, whatever a loader has renamed its targets to.
  const Json& groups = member(quantization_, "config_groups");
  Distance best{kNoMatch, ""};
  for (const Json& scheme : groups) {
    const Json& weights = member(scheme, "weights");
    if (!weights.is_object()) continue;
    TILEPIPE_ASSIGN_OR_RETURN(
        const Distance distance,
        groups.size() == 1 ? Distance() : distance_of(weight.module(), member(scheme, "targets")));
    if (distance >= best) continue;
    best = distance;
    says = {.source = says.source};
    read_arguments(weights, says);
  }
  return says;
}

absl::StatusOr<Statement> ModelConfig::statement_for(const TensorFile& file,
                                                     const Companions& weight) const {
  if (weight.of_torchao) return from_torchao(file, weight);
  if (weight.has(Role::kOwnFormat)) return from_own_tensor(file, weight[Role::kOwnFormat]);
  const auto stated = [&](const char* key) { return file.metadata().contains(key); };
  if (stated(kFormatKey) || stated(kColumnsKey) || stated(kBlockKey))
    return from_own_metadata(file);
  return from_config(weight);
}

}  // namespace tilepipe::detail::stored
