#include <tilepipe/ops/autodiff/differentiable.h>

namespace tilepipe {

struct DifferentiableKernel::Adjoint {
  Module module;
  DeviceContext device;
  std::string type;
  ModuleOptions overrides;
};

absl::StatusOr<DifferentiableKernel> DifferentiableKernel::load(const Module& module,
                                                                const DeviceContext& device,
                                                                const std::string& forward,
                                                                const std::string& adjoint,
                                                                const ModuleOptions& overrides) {
  auto pending = std::make_shared<Adjoint>(Adjoint{module, device, adjoint, overrides});
  TILEPIPE_ASSIGN_OR_RETURN(Kernel kernel, pending->module.kernel(device, forward, overrides));
  // Where the kernel's own setting turns it on, the adjoint's code must see that too.
  if (!kernel.options().enable_backward) pending->overrides.enable_backward = true;
  return DifferentiableKernel(std::move(kernel), std::move(pending));
}

absl::StatusOr<Kernel> DifferentiableKernel::adjoint() const {
  if (!forward_.backward_enabled()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s has enable_backward off, so its adjoint is not built", forward_.name()));
  }
  if (adjoint_->type.empty()) {
    return absl::NotFoundError(absl::StrFormat(
        "%s has no adjoint; name one to DifferentiableKernel::load", forward_.name()));
  }
  return adjoint_->module.kernel(adjoint_->device, adjoint_->type, adjoint_->overrides);
}

}  // namespace tilepipe
