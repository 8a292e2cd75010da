// Writes a model weight by weight, in the shards of the one that it is made from.
#pragma once

#include <tilepipe/ops/formats/stored/detail/model_config.h>
#include <tilepipe/ops/formats/stored/model.h>

namespace tilepipe::detail::stored {

// What becomes of one weight.
struct Rewrite {
  WeightInfo from;
  std::vector<std::pair<std::string, TensorRef>> headers;
  std::function<absl::StatusOr<std::vector<HostTensor>>()> make;  // In the headers' order.
};

// Every weight, described. Refuses a model that cannot be rewritten faithfully.
absl::StatusOr<std::vector<WeightInfo>> weights_to_rewrite(const Checkpoint& model);
// Without what it says of quantisation. Empty if there is none.
absl::StatusOr<Json> plain_config(const Checkpoint& model);
// That of the config's unquantised weights, or else bf16.
DType dtype_in(const Json& config);
// Wherever the config, or that of a part of the model, states one.
void set_dtype(Json& config, DType type);

// Whether the weight is stored as plain numbers, and so can be copied.
bool is_copied(const Checkpoint& model, const WeightInfo& weight);
// A copy, or for a quantised weight its numbers as `type`.
Rewrite as_plain(const Checkpoint& model, const WeightInfo& weight, DType type,
                 bool for_transformers, const ReadOptions& options);

// Calls `visit` with each matrix of the operand, some whole blocks of rows at a time.
absl::Status for_each_slab(const HostOperand& operand,
                           absl::FunctionRef<absl::Status(const HostOperand&)> visit);

// Both return the bytes of all tensors. The folder also gets the model's other files.
absl::StatusOr<i64> write_model_folder(const Checkpoint& model, const std::string& folder,
                                       const std::vector<Rewrite>& weights, const Json& config,
                                       const std::function<void(double)>& on_progress);
absl::StatusOr<i64> write_model_file(const std::string& path, const std::vector<Rewrite>& weights,
                                     const std::function<void(double)>& on_progress);

}  // namespace tilepipe::detail::stored
