// Block-scaled FP8 in safetensors files, under the names that DeepSeek-V3 and Qwen3 use: `NAME`
// holds the e4m3 values, and `NAME_scale_inv` the scales, which despite the name are multiplied.
//
//   TILEPIPE_ASSIGN_OR_RETURN(HostFp8 weight, read_fp8(file, "layers.0.mlp.up_proj.weight"));
#pragma once

#include <string>
#include <vector>

#include <tilepipe/ops/quantize/quantize.h>
#include <tilepipe/runtime/io/tensor_file.h>

namespace tilepipe {

// Whether the tensor has block scales beside it. A tensor with scales of another kind is an error,
// since its values mean nothing alone.
absl::StatusOr<bool> is_stored_as_fp8(const TensorFile& file, const std::string& name);

// The file's names, without those that are the scales of another.
std::vector<std::string> names_without_scales(const TensorFile& file);

// The scales may be stored as f32, bf16 or f16; their shape tells the block.
absl::StatusOr<HostFp8> read_fp8(const TensorFile& file, const std::string& name);

// As `weight` and `weight_scale_inv`, with the format and its version in the metadata.
absl::Status write_fp8(const std::string& path, const HostFp8& tensor);

}  // namespace tilepipe
