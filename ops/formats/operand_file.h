// Operands in tensor files, whatever their format. checkpoint.h lists the names of their parts.
//
//   TILEPIPE_ASSIGN_OR_RETURN(HostOperand weights, read_operand(file, "up_proj.weight"));
//   TILEPIPE_RETURN_IF_ERROR(write_operand("weights.safetensors", weights));
#pragma once

#include <string>
#include <vector>

#include <tilepipe/ops/formats/operand.h>
#include <tilepipe/runtime/io/tensor_file.h>

namespace tilepipe {

// The file's names, without those that are the scales or the metadata of another.
std::vector<std::string> operand_names(const TensorFile& file);

// With its scales or metadata, if the file has any.
absl::StatusOr<HostOperand> read_operand(const TensorFile& file, const std::string& name);

// As `weight` in a safetensors file, with the format and its version in the metadata.
absl::Status write_operand(const std::string& path, const HostOperand& operand);

}  // namespace tilepipe
