// `DifferentiableKernel`: a module's kernel, with the kernel that is registered as its adjoint.
//
//   TILEPIPE_ASSIGN_OR_RETURN(auto square,
//                             DifferentiableKernel::load(module, device, "Square",
//                             "SquareAdjoint"));
//
// The adjoint is written by hand, in the same module. It adds the inputs' gradients to what they
// hold. `Tape::launch` starts it in the same way as the kernel, with the same params.
#pragma once

#include <memory>
#include <string>

#include <tilepipe/runtime/module/module.h>

namespace tilepipe {

// Any thread may use one. It keeps the module as it was when it was loaded.
class DifferentiableKernel {
 public:
  // Compiles the forward kernel. `overrides` are for both. An empty `adjoint` registers none.
  static absl::StatusOr<DifferentiableKernel> load(const Module& module,
                                                   const DeviceContext& device,
                                                   const std::string& forward,
                                                   const std::string& adjoint,
                                                   const ModuleOptions& overrides = {});

  const Kernel& forward() const { return forward_; }
  // Compiled when it is first asked for. That is an error if there is none, or if `enable_backward`
  // is off, in which the kernel's own `kEnableBackward` beats the module's option.
  absl::StatusOr<Kernel> adjoint() const;

 private:
  struct Adjoint;
  DifferentiableKernel(Kernel forward, std::shared_ptr<const Adjoint> adjoint)
      : forward_(std::move(forward)), adjoint_(std::move(adjoint)) {}

  Kernel forward_;
  std::shared_ptr<const Adjoint> adjoint_;
};

}  // namespace tilepipe
