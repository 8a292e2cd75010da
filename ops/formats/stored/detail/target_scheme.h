// How a quantised model is stored for Transformers: its tensors, and its `quantization_config`.
#pragma once

#include <tilepipe/ops/formats/operand.h>
#include <tilepipe/ops/formats/stored/detail/model_config.h>

namespace tilepipe::detail::stored {

class TargetScheme {
 public:
  static absl::StatusOr<TargetScheme> of(Format format, ScaleRule rule);

  // Whether Transformers can load a layer of [n, k] in this format.
  bool takes(const Extents& shape) const;
  // Call it for each layer that is quantised, before the rest.
  void note(const Extents& shape);

  // Whether Transformers reads them rightly as it stacks a layer's experts. Version 5.27 drops
  // NVFP4's tensor scale and all of int8, and takes compressed-tensors' FP8 to be scaled by row.
  bool suits_experts() const;
  // The same for experts that are left plain, which it drops beside anything but FP8.
  bool suits_plain_experts() const { return format_.element == DType::kE4m3; }

  std::string method() const { return is_deepseek() ? "fp8" : "compressed-tensors"; }
  // `others` are the modules, or compressed-tensors' patterns for them, that stay as they are.
  // Formats by row ask for activations in the same format, unless `plain_tokens` is set.
  Json config(const std::vector<std::string>& others, bool plain_tokens = false) const;

  // The values and the scales come first, as bytes that follow each other from row to row.
  std::vector<std::pair<std::string, TensorRef>> headers(const std::string& name,
                                                         const Extents& shape) const;

 private:
  TargetScheme(Format format, ScaleRule rule) : format_(format), rule_(rule) {}

  // Transformers' own FP8 finds its blocks by dividing, and so misreads or refuses ragged ones.
  bool is_deepseek() const { return format_.is_block_fp8() && !ragged_; }
  std::string storage() const;

  Format format_;
  ScaleRule rule_;
  bool ragged_ = false;
};

}  // namespace tilepipe::detail::stored
