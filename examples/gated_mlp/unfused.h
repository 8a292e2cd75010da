// The peer of the fused kernel: cuBLASLt, and then a kernel for the activation.
#pragma once

#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

#include "../timing/compare.h"
#include "../timing/peers.h"
#include "unfused_kernel.h"

inline absl::Status activate(const Stream& stream, const TensorRef& products, const TensorRef& h) {
  SeparateActivation::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "products", products, p.products));
  TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "h", h, p.h));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<SeparateActivation>(stream.device()));
  return kernel.launch(stream, h.rows(), p);
}

template <class Fused>
absl::Status time_beside_unfused(const DeviceContext& device, Fused fused, i64 m, i64 n, i64 k) {
  TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device.create_stream());
  TILEPIPE_ASSIGN_OR_RETURN(const auto problem,
                            timing::Problem::create(stream, {false, m, 2 * n, k}, 0));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor h, device.allocate(DType::kBf16, {m, n}));
  const timing::Operands& x = problem->copies()[0];
  const absl::StatusOr<timing::Contender> peer =
      timing::best_of({"cuBLASLt", [&] { return timing::cublaslt_product(*problem); }}, 1, stream);
  return timing::compare(
      stream, absl::StrFormat("gated MLP %dx%dx%d", m, n, k),
      [&] { return fused(stream, x.a.values, x.b.values, h); }, "cuBLASLt and an activation kernel",
      [&]() -> absl::Status {
        TILEPIPE_RETURN_IF_ERROR(peer.ok() ? peer->launch(0) : peer.status());
        return activate(stream, x.d, h);
      });
}
