// tilepipe's own files of one weight.
#include <tilepipe/ops/detail/stored_format.h>
#include <tilepipe/ops/formats/checkpoint.h>
#include <tilepipe/ops/formats/sparse/checkpoint.h>
#include <tilepipe/ops/formats/stored/checkpoint.h>
#include <tilepipe/ops/formats/stored/detail/stored_weight.h>

namespace tilepipe {
namespace {

using namespace detail::stored;

Metadata stating(const std::string& format, Metadata more = {}) {
  more.insert({{kFormatKey, format}, {kVersionKey, kVersion}});
  return more;
}

absl::Status write_micro(const std::string& path, const HostMicro& tensor) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_micro("tensor", tensor.view()));
  TILEPIPE_RETURN_IF_ERROR(check_unused_bits(tensor));
  const bool two_levels = has_tensor_scale(tensor.format);
  TILEPIPE_ASSIGN_OR_RETURN(
      const HostTensor values,
      relabelled(tensor.values, detail::stored_type_of(tensor.format), tensor.values.shape()));
  TILEPIPE_ASSIGN_OR_RETURN(
      const HostTensor scales,
      relabelled(tensor.scales, two_levels ? DType::kE4m3 : DType::kU8, tensor.scales.shape()));
  std::map<std::string, const HostTensor*> tensors{{"weight", &values}, {"weight_scale", &scales}};
  HostTensor whole;
  if (two_levels) {
    const HostTensor& given = tensor.tensor_scale;
    TILEPIPE_ASSIGN_OR_RETURN(
        whole, relabelled(given, DType::kF32, given.size() == 1 ? Extents{} : given.shape()));
    tensors["weight_scale_2"] = &whole;
  }
  return write_safetensors(
      path, tensors, stating(name_of(tensor.format), {{kColumnsKey, std::to_string(tensor.k)}}));
}

absl::Status write_affine(const std::string& path, const HostAffine& tensor) {
  const AffineRef view = tensor.view();
  TILEPIPE_RETURN_IF_ERROR(detail::check_affine("tensor", view));
  std::map<std::string, const HostTensor*> tensors{{"weight", &tensor.values},
                                                   {"weight_scale", &tensor.scales}};
  if (tensor.zero_points) tensors["weight_zero_point"] = &*tensor.zero_points;
  return write_safetensors(
      path, tensors,
      stating(name_of(view.format()),
              {{kBlockKey, absl::StrCat(tensor.block.row, "x", tensor.block.col)},
               {kColumnsKey, std::to_string(view.shape().back())}}));
}

}  // namespace

absl::Status write_fp8(const std::string& path, const HostFp8& tensor) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_fp8(
      "the values", "the scales", {tensor.values.view(), tensor.scales.view(), tensor.block}));
  return write_safetensors(path, {{"weight", &tensor.values}, {"weight_scale_inv", &tensor.scales}},
                           stating(kFp8Name, {{kBlockKey, name_of(tensor.block)}}));
}

absl::Status write_quantized(const std::string& path, const HostQuantized& tensor) {
  if (const auto* fp8 = std::get_if<HostFp8>(&tensor)) return write_fp8(path, *fp8);
  return write_micro(path, std::get<HostMicro>(tensor));
}

absl::Status write_sparse(const std::string& path, const HostSparse& matrix) {
  TILEPIPE_RETURN_IF_ERROR(check_metadata(matrix));
  return write_safetensors(path, {{"weight", &matrix.values}, {"weight_meta", &matrix.meta}},
                           stating(kSparseName));
}

absl::Status write_operand(const std::string& path, const HostOperand& operand) {
  if (const auto* fp8 = operand.as<HostFp8>()) return write_fp8(path, *fp8);
  if (const auto* micro = operand.as<HostMicro>()) return write_micro(path, *micro);
  if (const auto* affine = operand.as<HostAffine>()) return write_affine(path, *affine);
  if (const auto* sparse = operand.as<HostSparse>()) return write_sparse(path, *sparse);
  return write_safetensors(path, {{"weight", operand.as<HostTensor>()}});
}

}  // namespace tilepipe
