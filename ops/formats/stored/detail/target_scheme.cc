#include <tilepipe/ops/formats/stored/detail/target_scheme.h>

namespace tilepipe::detail::stored {

absl::StatusOr<TargetScheme> TargetScheme::of(Format format, ScaleRule rule) {
  const bool by_row = format.has_outer_scales() && format.scale_block == Format::kEachRow &&
                      format.element != DType::kE5m2;
  const bool int4 = format.element == DType::kI4 && format.is_affine() && !format.zero_points &&
                    format.scale_block.col > 0 && format.has_kernel_blocks();
  if (format == Format::fp8(Fp8Block::k128x128) || format.micro_format() || by_row || int4)
    return TargetScheme(format, rule);
  return bad_argument(
      "the format is %s; a model is written in fp8-block (128x128), fp8-row, int8-row, "
      "int4-group, mxfp8, mxfp4 or nvfp4",
      full_name_of(format));
}

bool TargetScheme::takes(const Extents& shape) const {
  const int group = format_.scale_block.col;
  return shape[0] > 0 && shape[1] > 0 &&
         (format_.is_block_fp8() || group == 0 || shape[1] % group == 0);
}

void TargetScheme::note(const Extents& shape) {
  for (const i64 size : shape) ragged_ |= size > 128 && size % 128 != 0;
}

bool TargetScheme::suits_experts() const {
  if (format_.packing() == 2) return !format_.tensor_scale;
  return is_deepseek() || (is_float(format_.element) && format_.scale_block == Format::kEachRow);
}

std::string TargetScheme::storage() const {
  if (format_.is_microscaled())
    return name_of(format_) + (format_.packing() == 2 ? "-pack-quantized" : "-quantized");
  return format_.packing() == 2      ? "pack-quantized"
         : is_float(format_.element) ? "float-quantized"
                                     : "int-quantized";
}

Json TargetScheme::config(const std::vector<std::string>& others, bool plain_tokens) const {
  if (is_deepseek()) {
    Json config{{"quant_method", method()},
                {"fmt", "e4m3"},
                {"activation_scheme", "dynamic"},
                {"weight_block_size", {128, 128}},
                {"modules_to_not_convert", others}};
    if (rule_ == ScaleRule::kRoundUp) config["scale_fmt"] = "ue8m0";
    return config;
  }
  const auto arguments = [&](const char* strategy, bool dynamic) {
    return Json{{"num_bits", 8 / format_.packing()},
                {"type", is_float(format_.element) ? "float" : "int"},
                {"symmetric", true},
                {"strategy", strategy},
                {"dynamic", dynamic}};
  };
  const auto [rows, cols] = format_.scale_block;
  Json weights = arguments(rows > 1               ? "block"
                           : cols == 0            ? "channel"
                           : format_.tensor_scale ? "tensor_group"
                                                  : "group",
                           false);
  if (rows > 1) {
    weights["block_structure"] = {rows, cols};
  } else if (cols > 0) {
    weights["group_size"] = cols;
  }
  if (format_.is_microscaled())
    weights["scale_dtype"] = format_.tensor_scale ? "torch.float8_e4m3fn" : "torch.uint8";
  // Only a scale for each token needs neither calibration nor whole groups.
  const Json scheme{
      {"targets", Json::array({"Linear"})},
      {"weights", weights},
      {"input_activations", cols == 0 && !plain_tokens ? arguments("token", true) : Json()},
      {"output_activations", nullptr},
      {"format", storage()}};
  return {{"quant_method", method()},
          {"format", storage()},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", scheme}}},
          {"ignore", others}};
}

std::vector<std::pair<std::string, TensorRef>> TargetScheme::headers(const std::string& name,
                                                                     const Extents& shape) const {
  const bool packed = format_.packing() == 2;
  const bool words = format_.element == DType::kI4;
  const DType scale = format_.scale == DType::kUe8m0   ? DType::kU8
                      : format_.scale == DType::kUe4m3 ? DType::kE4m3
                                                       : *format_.scale;
  std::vector<std::pair<std::string, TensorRef>> all{
      {packed ? name + "_packed" : name,
       {nullptr,
        words ? DType::kI32 : format_.stored_type(),
        {shape[0], shape[1] / (words ? 8 : format_.packing())}}},
      {name + (is_deepseek() ? "_scale_inv" : "_scale"),
       {nullptr, scale, scale_shape(shape, format_.scale_block)}}};
  if (format_.tensor_scale) all.push_back({name + "_global_scale", {nullptr, DType::kF32, {1}}});
  if (words) all.push_back({name + "_shape", {nullptr, DType::kI64, {2}}});
  return all;
}

}  // namespace tilepipe::detail::stored
