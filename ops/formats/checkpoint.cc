#include <algorithm>
#include <cmath>
#include <set>

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>

#include <tilepipe/ops/detail/stored_format.h>
#include <tilepipe/ops/formats/checkpoint.h>

namespace tilepipe {
namespace {

using namespace detail::stored;

constexpr const char* kFp8Scales = "_scale_inv";
constexpr const char* kBlockKey = "tilepipe_block";
// Packed values cannot tell an odd K from the even one after it.
constexpr const char* kColumnsKey = "tilepipe_columns";
constexpr const char* kFp8Format = "fp8-block";

std::string without(const std::string& name, std::string_view suffix) {
  return name.ends_with(suffix) ? name.substr(0, name.size() - suffix.size()) : name;
}

// What a checkpoint would call the tensors beside these values.
struct Companions {
  bool in_blocks;
  std::string scales;
  std::string tensor_scale;
  std::string inverse_tensor_scale;
  std::string input_scale;
  std::string inverse_input_scale;

  explicit Companions(const std::string& values) : in_blocks(values.ends_with("blocks")) {
    const std::string stem = without(values, "_packed");
    scales = in_blocks ? without(values, "blocks") + "scales" : stem + "_scale";
    tensor_scale = stem + "_scale_2";
    inverse_tensor_scale = stem + "_global_scale";
    input_scale = without(stem, "weight") + "input_scale";
    inverse_input_scale = without(stem, "weight") + "input_global_scale";
  }
};

std::string values_named(const TensorFile& file, const std::string& name) {
  for (const char* suffix : {"", "_blocks", ".blocks", "_packed"}) {
    if (file.contains(name + suffix)) return name + suffix;
  }
  return name;
}

absl::Status unknown_scales(const TensorFile& file, const std::string& name,
                            const std::string& companion) {
  return absl::UnimplementedError(absl::StrFormat(
      "%s is quantised with '%s', in a way that is not fp8-block, mxfp8, mxfp4 or nvfp4",
      file.describe(name), absl::Utf8SafeCEscape(companion)));
}

// The same bytes as another type and shape.
absl::StatusOr<HostTensor> relabelled(const HostTensor& tensor, DType type, Extents shape) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor result, HostTensor::zeros(type, std::move(shape)));
  std::ranges::copy(tensor.bytes(), result.bytes().begin());
  return result;
}

// As f32 of one dimension, from whichever of the two names the file has.
absl::StatusOr<HostTensor> read_factors(const TensorFile& file, const std::string& plain,
                                        const std::string& inverse) {
  const bool inverted = !file.contains(plain) && file.contains(inverse);
  const std::string& name = inverted ? inverse : plain;
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor stored, file.read(name));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor factors, HostTensor::zeros(DType::kF32, {stored.size()}));
  for (i64 i = 0; i < stored.size(); ++i) {
    factors.set(i, inverted ? 1 / stored.get(i) : stored.get(i));
    if (!is_float(stored.dtype()) || !std::isfinite(factors.get(i)) || factors.get(i) < 0) {
      return bad_argument(
          "%s holds the %s %g; it must be a float that gives a finite scale of 0 or more",
          file.describe(name), name_of(stored.dtype()), stored.get(i));
    }
  }
  return factors;
}

std::optional<MicroFormat> format_from(DType values, DType scales, bool two_levels) {
  const bool powers_of_two = !two_levels && (scales == DType::kU8 || scales == DType::kUe8m0);
  if (values == DType::kE4m3 && powers_of_two) return MicroFormat::kMxFp8;
  if (values != DType::kU8) return std::nullopt;
  if (powers_of_two) return MicroFormat::kMxFp4;
  if (scales == DType::kE4m3 || scales == DType::kU8) return MicroFormat::kNvFp4;
  return std::nullopt;
}

// The products count on these bits being clear.
absl::Status check_unused_bits(const HostMicro& tensor) {
  if (elements_per_byte(tensor.format) == 1) return absl::OkStatus();
  const std::span<const u8> values = tensor.values.bytes();
  const auto row_bytes = static_cast<size_t>(tensor.values.view().cols());
  for (size_t end = row_bytes; tensor.k % 2 == 1 && end <= values.size(); end += row_bytes) {
    if (values[end - 1] >> 4 != 0) {
      return bad_argument("row %d has a value after its %d columns; that nibble must be 0",
                          end / row_bytes - 1, tensor.k);
    }
  }
  if (!has_tensor_scale(tensor.format)) return absl::OkStatus();
  const std::span<const u8> scales = tensor.scales.bytes();
  const auto negative = std::ranges::find_if(scales, [](u8 code) { return code >= 0x80; });
  if (negative == scales.end()) return absl::OkStatus();
  return bad_argument("block scale %d has the code %#x; its sign bit must be clear",
                      negative - scales.begin(), *negative);
}

absl::StatusOr<HostMicro> read_micro(const TensorFile& file, const std::string& name) {
  const Companions beside(name);
  HostMicro tensor;
  TILEPIPE_ASSIGN_OR_RETURN(tensor.values, file.read(name));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor scales, file.read(beside.scales));
  const std::optional<MicroFormat> format =
      format_from(tensor.values.dtype(), scales.dtype(),
                  file.contains(beside.tensor_scale) || file.contains(beside.inverse_tensor_scale));
  if (!format) return unknown_scales(file, name, beside.scales);
  tensor.format = *format;
  TILEPIPE_RETURN_IF_ERROR(check_version(file, name_of(*format)));
  TILEPIPE_ASSIGN_OR_RETURN(tensor.scales,
                            relabelled(scales, scale_type_of(*format), scales.shape()));
  if (has_tensor_scale(*format)) {
    TILEPIPE_ASSIGN_OR_RETURN(tensor.tensor_scale,
                              read_factors(file, beside.tensor_scale, beside.inverse_tensor_scale));
  }

  if (Extents shape = tensor.values.shape(); beside.in_blocks) {
    const i64 block_bytes = block_of(*format) / elements_per_byte(*format);
    if (shape.size() < 3 || shape.back() != block_bytes) {
      return bad_argument("%s has the shape %s; it must be [.., N, K / %d, %d]",
                          file.describe(name), to_string(shape), block_of(*format), block_bytes);
    }
    shape.pop_back();
    shape.back() *= block_bytes;
    TILEPIPE_ASSIGN_OR_RETURN(tensor.values,
                              relabelled(tensor.values, tensor.values.dtype(), shape));
  }
  const i64 room =
      std::min(tensor.values.view().cols(), kMaxMicroK + 1) * elements_per_byte(*format);
  const std::string columns = metadata_or(file, kColumnsKey, std::to_string(room));
  if (!absl::SimpleAtoi(columns, &tensor.k)) {
    return bad_argument("'%s' gives %s as '%s'; it must be a whole number", file.path(),
                        kColumnsKey, columns);
  }
  TILEPIPE_RETURN_IF_ERROR(in_context(
      "'" + file.path() + "'", detail::check_micro(absl::Utf8SafeCEscape(name), tensor.view())));
  TILEPIPE_RETURN_IF_ERROR(in_context(file.describe(name), check_unused_bits(tensor)));
  return tensor;
}

}  // namespace

absl::Status detail::write_micro(const std::string& path, const HostMicro& tensor) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_micro("tensor", tensor.view()));
  TILEPIPE_RETURN_IF_ERROR(check_unused_bits(tensor));
  const bool two_levels = has_tensor_scale(tensor.format);
  const Companions beside("weight");
  TILEPIPE_ASSIGN_OR_RETURN(
      const HostTensor values,
      relabelled(tensor.values, detail::stored_type_of(tensor.format), tensor.values.shape()));
  TILEPIPE_ASSIGN_OR_RETURN(
      const HostTensor scales,
      relabelled(tensor.scales, two_levels ? DType::kE4m3 : DType::kU8, tensor.scales.shape()));
  std::map<std::string, const HostTensor*> tensors{{"weight", &values}, {beside.scales, &scales}};
  HostTensor whole;
  if (two_levels) {
    const HostTensor& given = tensor.tensor_scale;
    TILEPIPE_ASSIGN_OR_RETURN(
        whole, relabelled(given, DType::kF32, given.size() == 1 ? Extents{} : given.shape()));
    tensors[beside.tensor_scale] = &whole;
  }
  return write_safetensors(path, tensors,
                           {{kFormatKey, name_of(tensor.format)},
                            {kVersionKey, kVersion},
                            {kColumnsKey, std::to_string(tensor.k)}});
}

absl::StatusOr<std::optional<HostQuantized>> read_quantized(const TensorFile& file,
                                                            const std::string& name) {
  const std::string values = values_named(file, name);
  const bool named_as_packed =
      values.ends_with("_blocks") || values.ends_with(".blocks") || values.ends_with("_packed");
  if (file.contains(values) && !file.contains(values + kFp8Scales) &&
      (file.contains(Companions(values).scales) ||
       (named_as_packed && file.dtype_of(values) == DType::kU8))) {
    TILEPIPE_ASSIGN_OR_RETURN(HostMicro tensor, read_micro(file, values));
    return std::optional<HostQuantized>(std::move(tensor));
  }
  TILEPIPE_ASSIGN_OR_RETURN(const bool is_fp8, is_stored_as_fp8(file, values));
  if (!is_fp8) return std::optional<HostQuantized>();
  TILEPIPE_ASSIGN_OR_RETURN(HostFp8 tensor, read_fp8(file, values));
  return std::optional<HostQuantized>(std::move(tensor));
}

absl::Status write_quantized(const std::string& path, const HostQuantized& tensor) {
  if (const auto* fp8 = std::get_if<HostFp8>(&tensor)) return write_fp8(path, *fp8);
  return detail::write_micro(path, std::get<HostMicro>(tensor));
}

absl::StatusOr<std::optional<float>> read_input_scale(const TensorFile& file,
                                                      const std::string& name) {
  const Companions beside(name);
  if (!file.contains(beside.input_scale) && !file.contains(beside.inverse_input_scale)) {
    return std::optional<float>();
  }
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor scale,
                            read_factors(file, beside.input_scale, beside.inverse_input_scale));
  if (scale.size() == 1) return std::optional(static_cast<float>(scale.get(0)));
  return bad_argument("the input scale of %s has %d elements; it must have 1", file.describe(name),
                      scale.size());
}

std::vector<std::string> names_without_scales(const TensorFile& file) {
  std::vector<std::string> names = file.names();
  std::set<std::string> scales;
  for (const std::string& name : names) {
    scales.insert(name + kFp8Scales);
    const Companions beside(name);
    if (!file.contains(beside.scales)) continue;
    scales.insert({beside.scales, beside.tensor_scale, beside.inverse_tensor_scale,
                   beside.input_scale, beside.inverse_input_scale});
  }
  std::erase_if(names, [&](const std::string& name) { return scales.contains(name); });
  return names;
}

absl::StatusOr<bool> is_stored_as_fp8(const TensorFile& file, const std::string& name) {
  if (!file.contains(name)) return false;
  if (file.contains(name + kFp8Scales)) return true;
  const Companions beside(name);
  for (const std::string& companion :
       {beside.scales, beside.tensor_scale, beside.inverse_tensor_scale, name + "_scales",
        name + "_meta", name.ends_with("qweight") ? without(name, "qweight") + "scales" : ""}) {
    if (companion.empty() || !file.contains(companion)) continue;
    return absl::UnimplementedError(
        absl::StrFormat("%s is quantised with '%s', but lacks the scales of a format "
                        "that can be read here",
                        file.describe(name), absl::Utf8SafeCEscape(companion)));
  }
  const std::string format = metadata_or(file, kFormatKey, "");
  if (name == "weight" && (format == kFp8Format || micro_format_named(format).ok())) {
    return bad_argument("'%s' says that it is %s, but has no '%s'", file.path(), format,
                        format == kFp8Format ? name + kFp8Scales : beside.scales);
  }
  return false;
}

absl::StatusOr<HostFp8> read_fp8(const TensorFile& file, const std::string& name) {
  TILEPIPE_RETURN_IF_ERROR(check_version(file, kFp8Format));
  const std::string scale_name = name + kFp8Scales;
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
                 detail::check_fp8(absl::Utf8SafeCEscape(name).c_str(),
                                   absl::Utf8SafeCEscape(scale_name).c_str(),
                                   {tensor.values.view(), tensor.scales.view(), tensor.block})));
  return tensor;
}

absl::Status write_fp8(const std::string& path, const HostFp8& tensor) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_fp8(
      "the values", "the scales", {tensor.values.view(), tensor.scales.view(), tensor.block}));
  return write_safetensors(
      path, {{"weight", &tensor.values}, {std::string("weight") + kFp8Scales, &tensor.scales}},
      {{kFormatKey, kFp8Format}, {kVersionKey, kVersion}, {kBlockKey, name_of(tensor.block)}});
}

}  // namespace tilepipe
