#include <tilepipe/ops/formats/checkpoint.h>
#include <tilepipe/ops/formats/operand_file.h>
#include <tilepipe/ops/formats/sparse/checkpoint.h>

namespace tilepipe {

std::vector<std::string> operand_names(const TensorFile& file) {
  std::vector<std::string> names = names_without_scales(file);
  std::erase_if(names, [&](const std::string& name) { return is_sparse_metadata(file, name); });
  return names;
}

absl::StatusOr<HostOperand> read_operand(const TensorFile& file, const std::string& name) {
  TILEPIPE_ASSIGN_OR_RETURN(const bool sparse, is_stored_as_sparse(file, name));
  if (sparse) return HostOperand::of(read_sparse(file, name));
  TILEPIPE_ASSIGN_OR_RETURN(auto quantised, read_quantized(file, name));
  if (!quantised) return HostOperand::of(file.read(name));
  return std::visit([](auto& parts) { return HostOperand(std::move(parts)); }, *quantised);
}

absl::Status write_operand(const std::string& path, const HostOperand& operand) {
  if (const auto* fp8 = operand.as<HostFp8>()) return write_fp8(path, *fp8);
  if (const auto* micro = operand.as<HostMicro>()) return detail::write_micro(path, *micro);
  if (const auto* sparse = operand.as<HostSparse>()) return write_sparse(path, *sparse);
  return write_safetensors(path, {{"weight", operand.as<HostTensor>()}});
}

}  // namespace tilepipe
