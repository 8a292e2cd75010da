// What the names of a Transformers model's weights tell of its layers.
#pragma once

#include <set>

#include <tilepipe/ops/formats/stored/checkpoint.h>
#include <tilepipe/ops/formats/stored/detail/model_config.h>

namespace tilepipe::detail::stored {

// Whether it is the matrix of a linear layer, other than an output head or a router.
bool is_inner_linear(const WeightInfo& weight);
bool is_stack_of_experts(const WeightInfo& weight);

// The same for layers that engines fuse into one product, which has one tensor scale.
std::string fused_name(const std::string& name);

// The weights that `ModelQuantizeOptions::ignore` matches. `list_names` gives those that are most
// like a pattern, for the error when it matches none.
absl::StatusOr<std::set<std::string>> ignored_by(
    const std::vector<std::string>& patterns, const std::vector<WeightInfo>& weights,
    absl::FunctionRef<std::string(const std::string&)> list_names);

// How a config of this `quant_method` lists the modules of the weights that stay plain.
std::vector<std::string> modules_left_alone(const std::vector<std::string>& weights,
                                            const std::string& method, const Json& config);

// Whether its layers are Conv1D, which Transformers does not load quantised.
bool has_conv1d_layers(const Json& config);

}  // namespace tilepipe::detail::stored
