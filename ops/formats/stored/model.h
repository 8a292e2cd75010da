// Whole models, from one folder to another that Transformers loads.
//
//   TILEPIPE_ASSIGN_OR_RETURN(Checkpoint model, Checkpoint::open("SmolLM2-135M"));
//   quantize_model(model, "SmolLM2-135M-NVFP4", *format_named("nvfp4"), device, {.ignore =
//   {"*.layers.0.*"}});
//
// They hold one weight at a time. The output appears whole or not at all, and replaces nothing.
#pragma once

#include <tilepipe/ops/formats/stored/checkpoint.h>

namespace tilepipe {

struct ModelQuantizeOptions {
  // Weights to leave alone, besides embeddings, output heads and routers. Each is a shell pattern
  // for a weight's name, its module's or the end of either, or "re:" and a regular expression for
  // the start of the module's. One that matches nothing is an error.
  std::vector<std::string> ignore = {};
  ScaleRule rule = ScaleRule::kFloor;
  std::function<void(double)> on_progress = nullptr;             // Told the share that is done.
  std::function<void(const std::string&)> on_warning = nullptr;  // Null is standard error.
};

struct ModelDequantizeOptions {
  std::optional<DType> dtype = {};  // bf16, f16 or f32. None is the config's, or else bf16.
  std::function<void(double)> on_progress = nullptr;
  std::function<void(const std::string&)> on_warning = nullptr;
};

struct ModelSummary {
  i64 converted = 0;                    // Weights.
  std::vector<std::string> left_alone;  // The matrices that are not quantised.
  std::string method;                   // The `quant_method` in the config, if any.
  i64 bytes = 0;                        // Of all tensors.
};

// The linear layers' weights, to fp8-block, fp8-row, int8-row, int4-group, mxfp8, mxfp4 or nvfp4.
absl::StatusOr<ModelSummary> quantize_model(const Checkpoint& model, const std::string& folder,
                                            Format format, const DeviceContext& device,
                                            const ModelQuantizeOptions& options = {});

// Every quantised weight, on the host. An `out` that ends in .safetensors is one file, with no
// config.
absl::StatusOr<ModelSummary> dequantize_model(const Checkpoint& model, const std::string& out,
                                              const ModelDequantizeOptions& options = {});

// The numbers that an operand stands for, each rounded once to bf16, f16 or f32, in little more
// memory than the result. Refuses a finite one that becomes infinite.
absl::StatusOr<HostTensor> dequantized_as(const HostOperand& operand, DType type);

}  // namespace tilepipe
