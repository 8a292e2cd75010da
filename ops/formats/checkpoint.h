// Block-scaled FP8 and microscaled tensors in safetensors files. `Checkpoint`, in
// stored/checkpoint.h, is the same reader for every format, and for whole models.
//
//   TILEPIPE_ASSIGN_OR_RETURN(std::optional<HostQuantized> weight,
//                             read_quantized(file, "layers.0.mlp.up_proj.weight"));
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <tilepipe/ops/formats/fp8/quantize.h>
#include <tilepipe/ops/formats/microscaled/tensor.h>
#include <tilepipe/runtime/io/tensor_file.h>

namespace tilepipe {

using HostQuantized = std::variant<HostFp8, HostMicro>;

// `name` is that of the values, with or without `_blocks`, `.blocks` or `_packed`. A plain tensor
// gives nothing. One of any other format is an error, since its values mean nothing
// alone.
absl::StatusOr<std::optional<HostQuantized>> read_quantized(const TensorFile& file,
                                                            const std::string& name);

// As `weight` and its scales, NVFP4 as ModelOpt does, with the format and its version in the
// metadata.
absl::Status write_quantized(const std::string& path, const HostQuantized& tensor);

// The calibrated NVFP4 tensor scale for the activations of the layer with this weight, if stored.
absl::StatusOr<std::optional<float>> read_input_scale(const TensorFile& file,
                                                      const std::string& name);

// The file's names, without those that are the scales of another.
std::vector<std::string> names_without_scales(const TensorFile& file);

// The same for block-scaled FP8 alone. Its scales may be f32, bf16 or f16, and their shape tells
// the block. Despite their name they are multiplied.
absl::StatusOr<bool> is_stored_as_fp8(const TensorFile& file, const std::string& name);
absl::StatusOr<HostFp8> read_fp8(const TensorFile& file, const std::string& name);
absl::Status write_fp8(const std::string& path, const HostFp8& tensor);

}  // namespace tilepipe
