#include <absl/strings/escaping.h>

#include <tilepipe/ops/quantize/checkpoint.h>

namespace tilepipe {
namespace {

constexpr std::string_view kScaleSuffix = "_scale_inv";
constexpr const char* kFormatKey = "tilepipe_format";
constexpr const char* kVersionKey = "tilepipe_format_version";
constexpr const char* kBlockKey = "tilepipe_block";
constexpr const char* kFormat = "fp8-block";
constexpr const char* kVersion = "1";

std::string scales_of(const std::string& name) { return name + std::string(kScaleSuffix); }

std::string metadata_or(const TensorFile& file, const char* key, const char* fallback) {
  const auto found = file.metadata().find(key);
  return found == file.metadata().end() ? fallback : absl::CEscape(found->second);
}

// The names that other quantised formats give the tensors beside this one.
std::vector<std::string> foreign_companions(const std::string& name) {
  std::vector<std::string> names{name + "_scale", name + "_scales", name + "_meta"};
  for (const auto& [own, companion] : {std::pair<std::string_view, const char*>{"blocks", "scales"},
                                       {"packed", "scale"},
                                       {"qweight", "scales"}}) {
    if (name.ends_with(own)) names.push_back(name.substr(0, name.size() - own.size()) + companion);
  }
  return names;
}

}  // namespace

absl::StatusOr<bool> is_stored_as_fp8(const TensorFile& file, const std::string& name) {
  if (!file.contains(name)) return false;
  if (file.contains(scales_of(name))) return true;
  for (const std::string& companion : foreign_companions(name)) {
    if (!file.contains(companion)) continue;
    return absl::UnimplementedError(absl::StrFormat(
        "'%s' in '%s' is quantised with '%s'; only fp8-block, with '%s', can be read", name,
        file.path(), companion, scales_of(name)));
  }
  if (name == "weight" && metadata_or(file, kFormatKey, "") == kFormat) {
    return bad_argument("'%s' says that it is fp8-block, but has no '%s'", file.path(),
                        scales_of(name));
  }
  return false;
}

std::vector<std::string> names_without_scales(const TensorFile& file) {
  std::vector<std::string> names = file.names();
  std::erase_if(names, [&](const std::string& name) {
    return name.ends_with(kScaleSuffix) &&
           file.contains(name.substr(0, name.size() - kScaleSuffix.size()));
  });
  return names;
}

absl::StatusOr<HostFp8> read_fp8(const TensorFile& file, const std::string& name) {
  const std::string format = metadata_or(file, kFormatKey, kFormat);
  const std::string version = metadata_or(file, kVersionKey, kVersion);
  if (format != kFormat || version != kVersion) {
    return bad_argument("'%s' is of the format %s, version %s; this tilepipe reads %s, version %s",
                        file.path(), format, version, kFormat, kVersion);
  }
  const std::string scale_name = scales_of(name);
  HostFp8 tensor;
  TILEPIPE_ASSIGN_OR_RETURN(tensor.values, file.read(name));
  TILEPIPE_ASSIGN_OR_RETURN(tensor.scales, file.read(scale_name));
  if (is_float(tensor.scales.dtype())) {
    TILEPIPE_ASSIGN_OR_RETURN(tensor.scales, tensor.scales.converted(DType::kF32));
  }
  // With one row the two blocks are the same thing.
  const i64 rows = tensor.values.view().rows();
  const bool by_row = rows > 1 ? tensor.scales.view().rows() == rows
                               : metadata_or(file, kBlockKey, "") == name_of(Fp8Block::k1x128);
  tensor.block = by_row ? Fp8Block::k1x128 : Fp8Block::k128x128;
  TILEPIPE_RETURN_IF_ERROR(
      in_context("'" + file.path() + "'",
                 detail::check_fp8(name.c_str(), scale_name.c_str(),
                                   {tensor.values.view(), tensor.scales.view(), tensor.block})));
  return tensor;
}

absl::Status write_fp8(const std::string& path, const HostFp8& tensor) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_fp8(
      "the values", "the scales", {tensor.values.view(), tensor.scales.view(), tensor.block}));
  return write_safetensors(
      path, {{"weight", &tensor.values}, {scales_of("weight"), &tensor.scales}},
      {{kFormatKey, kFormat}, {kVersionKey, kVersion}, {kBlockKey, name_of(tensor.block)}});
}

}  // namespace tilepipe
