// `ExpertLayer`: the weights, buffers and kernels of one mixture-of-experts layer on a device.
//
//   TILEPIPE_ASSIGN_OR_RETURN(ExpertLayer layer, ExpertLayer::make(device, weights, tokens,
//   top_k)); TILEPIPE_RETURN_IF_ERROR(layer.forward(x, out, stream));
#pragma once

#include <algorithm>
#include <vector>

#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/module/module.h>

#include "../example.h"
#include "kernel.h"
#include "weights.h"

namespace tilepipe {

// [experts, rows, cols], where each expert has the rows of these projections, one below another.
inline absl::StatusOr<Fp8Tensor> upload_stacked(const DeviceContext& device, const Weights& weights,
                                                const std::vector<Projection>& projections) {
  const Extents one = shape_of(projections[0], weights.hidden, weights.inner);
  const Extents shape{std::ssize(weights.experts), std::ssize(projections) * one[0], one[1]};
  HostFp8 stack{{}, {}, Fp8Block::k128x128};
  TILEPIPE_ASSIGN_OR_RETURN(stack.values, HostTensor::zeros(DType::kE4m3, shape));
  TILEPIPE_ASSIGN_OR_RETURN(stack.scales,
                            HostTensor::zeros(DType::kF32, scale_shape(shape, stack.block)));
  u8* values = stack.values.bytes().data();
  u8* scales = stack.scales.bytes().data();
  for (const auto& expert : weights.experts) {
    for (const Projection projection : projections) {
      values = std::ranges::copy(expert[projection].values.bytes(), values).out;
      scales = std::ranges::copy(expert[projection].scales.bytes(), scales).out;
    }
  }
  return Fp8Tensor::upload(device, stack);
}

// Where the tokens went. A choice is one of a token's `top_k` experts.
struct Routing {
  DeviceTensor logits;   // [tokens, experts]
  DeviceTensor experts;  // [choices]
  DeviceTensor weights;  // [choices]
  DeviceTensor rows;     // [choices], each one's row in the grouped products
  DeviceTensor counts;   // [experts]

  static absl::StatusOr<Routing> allocate(const DeviceContext& device, i64 tokens, i64 expert_count,
                                          i64 choices) {
    TILEPIPE_ASSIGN_OR_RETURN(auto logits, device.allocate(DType::kF32, {tokens, expert_count}));
    TILEPIPE_ASSIGN_OR_RETURN(auto experts, device.allocate(DType::kI32, {choices}));
    TILEPIPE_ASSIGN_OR_RETURN(auto weights, device.allocate(DType::kF32, {choices}));
    TILEPIPE_ASSIGN_OR_RETURN(auto rows, device.allocate(DType::kI32, {choices}));
    TILEPIPE_ASSIGN_OR_RETURN(auto counts, device.allocate(DType::kI32, {expert_count}));
    return Routing{std::move(logits), std::move(experts), std::move(weights), std::move(rows),
                   std::move(counts)};
  }
};

struct ExpertLayer {
  Module module;
  int top_k;
  DeviceTensor router;
  Fp8Tensor gate_and_up;  // [experts, 2 * inner, hidden]
  Fp8Tensor down;         // [experts, hidden, inner]
  Routing routing;
  Fp8Tensor quantized;   // [tokens, hidden]
  Fp8Tensor gathered;    // [choices, hidden]
  Fp8Tensor activated;   // [choices, inner]
  DeviceTensor results;  // [choices, hidden]

  static absl::StatusOr<ExpertLayer> make(const DeviceContext& device, const Weights& weights,
                                          i64 tokens, int top_k) {
    const i64 choices = tokens * top_k;
    const auto fp8 = [&](i64 rows, i64 cols) {
      return Fp8Tensor::allocate(device, rows, cols, Fp8Block::k1x128);
    };
    TILEPIPE_ASSIGN_OR_RETURN(Module module, Module::from_file(kernel_file(KERNEL_FILE)));
    TILEPIPE_RETURN_IF_ERROR(set_module_options({.block_dim = kWarpThreads}, module));
    TILEPIPE_ASSIGN_OR_RETURN(auto router, device.upload(weights.router));
    TILEPIPE_ASSIGN_OR_RETURN(auto gate_and_up, upload_stacked(device, weights, {kGate, kUp}));
    TILEPIPE_ASSIGN_OR_RETURN(auto down, upload_stacked(device, weights, {kDown}));
    TILEPIPE_ASSIGN_OR_RETURN(
        auto routing, Routing::allocate(device, tokens, std::ssize(weights.experts), choices));
    TILEPIPE_ASSIGN_OR_RETURN(auto quantized, fp8(tokens, weights.hidden));
    TILEPIPE_ASSIGN_OR_RETURN(auto gathered, fp8(choices, weights.hidden));
    TILEPIPE_ASSIGN_OR_RETURN(auto activated, fp8(choices, weights.inner));
    TILEPIPE_ASSIGN_OR_RETURN(auto results,
                              device.allocate(DType::kBf16, {choices, weights.hidden}));
    return ExpertLayer{module,
                       top_k,
                       std::move(router),
                       std::move(gate_and_up),
                       std::move(down),
                       std::move(routing),
                       std::move(quantized),
                       std::move(gathered),
                       std::move(activated),
                       std::move(results)};
  }

  // `x` and `out` are bf16 [tokens, hidden]. The host never learns the counts, so nothing here
  // waits, and a graph of it follows whatever tokens are in `x`.
  absl::Status forward(const TensorRef& x, const TensorRef& out, const Stream& stream) const {
    TILEPIPE_RETURN_IF_ERROR(gemm(x, router, routing.logits, stream));
    TILEPIPE_RETURN_IF_ERROR(route(stream));
    TILEPIPE_RETURN_IF_ERROR(place(stream));
    TILEPIPE_RETURN_IF_ERROR(quantize_fp8(x, quantized, stream));
    TILEPIPE_RETURN_IF_ERROR(gather(stream));
    // An FP8 output makes the epilogue requantise silu(gate) * up for the next product.
    const Groups groups{.counts = routing.counts};
    TILEPIPE_RETURN_IF_ERROR(
        grouped_gemm(gathered, gate_and_up, activated, groups, stream,
                     {.epilogue = {.activation = Activation::kSilu, .gate = Gate::kHalves}}));
    TILEPIPE_RETURN_IF_ERROR(grouped_gemm(activated, down, results, groups, stream));
    return combine(out, stream);
  }

 private:
  template <class Params>
  absl::Status launch(const char* type, int items, const Params& p, const Stream& stream) const {
    TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, module.kernel(stream.device(), type));
    return kernel.launch_items(stream, items, p);
  }

  absl::Status route(const Stream& stream) const {
    Route::Params p{};
    p.top_k = top_k;
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "logits", routing.logits, p.logits));
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "experts", routing.experts, p.experts));
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "weights", routing.weights, p.weights));
    return launch("Route", p.logits.rows, p, stream);
  }

  absl::Status place(const Stream& stream) const {
    Place::Params p{};
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "experts", routing.experts, p.experts));
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "rows", routing.rows, p.rows));
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "counts", routing.counts, p.counts));
    return launch("Place", p.counts.cols, p, stream);
  }

  absl::Status gather(const Stream& stream) const {
    const DeviceContext& device = stream.device();
    Gather::Params p{};
    p.top_k = top_k;
    TILEPIPE_RETURN_IF_ERROR(bind(device, "rows", routing.rows, p.rows));
    TILEPIPE_RETURN_IF_ERROR(bind(device, "values", quantized.view().values, p.values));
    TILEPIPE_RETURN_IF_ERROR(bind(device, "scales", quantized.view().scales, p.scales));
    TILEPIPE_RETURN_IF_ERROR(bind(device, "row_values", gathered.view().values, p.row_values));
    TILEPIPE_RETURN_IF_ERROR(bind(device, "row_scales", gathered.view().scales, p.row_scales));
    return launch("Gather", p.rows.cols, p, stream);
  }

  absl::Status combine(const TensorRef& out, const Stream& stream) const {
    WeightedSum::Params p{};
    p.top_k = top_k;
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "rows", routing.rows, p.rows));
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "weights", routing.weights, p.weights));
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "results", results, p.results));
    TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "out", out, p.out));
    return launch("WeightedSum", p.out.rows, p, stream);
  }
};

}  // namespace tilepipe
