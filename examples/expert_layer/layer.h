// `ExpertLayer`: the weights, buffers and routing kernel of one mixture-of-experts layer on a
// device.
#pragma once

#include <tilepipe/ops/experts/expert_layer.h>
#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/module/module.h>

#include "../example.h"
#include "kernel.h"
#include "weights.h"

namespace tilepipe {

struct ExpertLayer {
  Kernel route;
  DeviceTensor router;
  DeviceOperand up;      // [experts, 2 * inner, hidden]
  DeviceOperand down;    // [experts, hidden, inner]
  DeviceTensor logits;   // [tokens, experts]
  DeviceTensor ids;      // [tokens, top_k]
  DeviceTensor weights;  // [tokens, top_k]
  DeviceBuffer workspace;

  static absl::StatusOr<ExpertLayer> make(const DeviceContext& device, const Weights& host,
                                          i64 tokens, int top_k) {
    TILEPIPE_ASSIGN_OR_RETURN(Module module, Module::from_file(kernel_file(KERNEL_FILE)));
    TILEPIPE_RETURN_IF_ERROR(set_module_options({.block_dim = kWarpThreads}, module));
    TILEPIPE_ASSIGN_OR_RETURN(auto route, module.kernel(device, "Route"));
    TILEPIPE_ASSIGN_OR_RETURN(auto router, device.upload(host.router));
    TILEPIPE_ASSIGN_OR_RETURN(auto up, DeviceOperand::upload_weights(device, host.experts.up));
    TILEPIPE_ASSIGN_OR_RETURN(auto down, DeviceOperand::upload_weights(device, host.experts.down));
    TILEPIPE_ASSIGN_OR_RETURN(auto logits,
                              device.allocate(DType::kF32, {tokens, host.router.shape()[0]}));
    TILEPIPE_ASSIGN_OR_RETURN(auto ids, device.allocate(DType::kI32, {tokens, top_k}));
    TILEPIPE_ASSIGN_OR_RETURN(auto weights, device.allocate(DType::kF32, {tokens, top_k}));
    TILEPIPE_ASSIGN_OR_RETURN(const size_t bytes,
                              expert_layer_workspace_bytes(tokens, top_k, {up, down}));
    TILEPIPE_ASSIGN_OR_RETURN(auto workspace, device.allocate(bytes));
    return ExpertLayer{std::move(route),   std::move(router),   std::move(up),
                       std::move(down),    std::move(logits),   std::move(ids),
                       std::move(weights), std::move(workspace)};
  }

  // `x` and `out` are bf16 [tokens, hidden]. Nothing here waits, and a graph of it follows whatever
  // tokens are in `x`.
  absl::Status forward(const TensorRef& x, const TensorRef& out, const Stream& stream) const {
    TILEPIPE_RETURN_IF_ERROR(gemm(x, router, logits, stream));
    Route::Params p{};
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "logits", logits, p.logits));
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "ids", ids, p.experts));
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "weights", weights, p.weights));
    TILEPIPE_RETURN_IF_ERROR(route.launch_items(stream, p.logits.rows, p));
    return expert_layer(x, ids, weights, {.up = up, .down = down}, out, stream,
                        {.workspace = {workspace.data(), workspace.size()}});
  }
};

}  // namespace tilepipe
