// How an adjoint's code is kept out of a module whose `enable_backward` is off.
#pragma once

#include <tilepipe/runtime/isa/options.h>

namespace tilepipe::isa {
namespace detail {

// Never defined. A static_assert would also stop the forward kernels of the same source.
#if TILEPIPE_GPU
__device__ void an_adjoint_needs_enable_backward_which_is_off();
#else
[[gnu::error("An adjoint needs enable_backward, which is off: turn it on.")]] void
an_adjoint_needs_enable_backward_which_is_off();
#endif

}  // namespace detail

// A kernel that reaches this does not compile unless `enable_backward` is on.
template <bool Enabled = kModuleOptions.enable_backward> TILEPIPE_DEVICE void require_backward() {
  if constexpr (!Enabled) detail::an_adjoint_needs_enable_backward_which_is_off();
}

}  // namespace tilepipe::isa
