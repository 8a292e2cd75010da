// What a checkpoint says of its weights' formats: in config.json, in ModelOpt's
// hf_quant_config.json, and in a file's metadata.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include <tilepipe/ops/formats/format.h>
#include <tilepipe/ops/formats/stored/detail/companions.h>

namespace tilepipe::detail::stored {

using Json = nlohmann::ordered_json;

// JSON as Python writes it, whose Infinity and NaN come back from `text_of` as they were.
absl::StatusOr<Json> read_json(const std::string& path);
std::string text_of(const Json& json);
// Discarded if it is not JSON, or is nested so deeply that a copy would overflow the stack.
Json parsed(const std::string& text);

// By its name in `kFormats` or for `format_named`.
std::optional<Format> format_called(const std::string& name);

// Of one weight. What is not stated is empty.
struct Statement {
  std::string source = {};  // For messages: "config.json"
  std::optional<Coord> block = {};
  bool block_is_of_fp8 = false;       // FP4 beside it has blocks of its own.
  std::optional<DType> element = {};  // Where the values' own type does not tell.
  int bits = 0;
  bool asymmetric = false;
  bool swizzled = false;
  bool no_tensor_scale = false;
  bool packed_along_rows = false;  // ModelOpt's INT4.
  i64 columns = -1;
  std::optional<Format> own_format = {};  // From its `kOwnFormat`.
};

// Whether a name is, or with "re:" starts with a match of, the pattern, as compressed-tensors has
// it.
absl::StatusOr<bool> matches_target(const std::string& name, const std::string& pattern);

class ModelConfig {
 public:
  // A config that cannot be read is an error only for the weights that need it.
  explicit ModelConfig(const TensorFile& file);

  // The config's path, if it says that the model is quantised.
  const std::optional<std::string>& quantized_by() const { return quantized_by_; }
  // Whether scales lie beside weights that are not compressed yet.
  bool is_uncompressed() const;
  // Whether a layer's input is rotated as the model runs, which its weights alone do not show.
  bool has_online_transforms() const;

  absl::StatusOr<Statement> statement_for(const TensorFile& file, const Companions& weight) const;

 private:
  absl::StatusOr<Statement> from_config(const Companions& weight) const;

  absl::Status status_;
  std::optional<std::string> quantized_by_;
  Json quantization_ = Json::object();
};

}  // namespace tilepipe::detail::stored
