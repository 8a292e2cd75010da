// The simulator's own bits for a tensor map. A card's are not documented.
#pragma once

#include <optional>

#include <tilepipe/runtime/device/tensor_map.h>
#include <tilepipe/runtime/isa/operands.h>

namespace tilepipe::sim {

// The spec must be valid.
TensorMap encode_map(const TensorMapSpec& spec);
// Nothing for bits that `encode_map` did not make.
std::optional<TensorMapSpec> decode_map(const TensorMap& map);
// Whether a valid map has the fault that NVIDIA documents of its drivers for Blackwell.
bool may_reach_past_tensor(const TensorMap& map);

}  // namespace tilepipe::sim
