// An expert layer's weights in a safetensors file, under the names of Qwen3 and DeepSeek-V3:
//
//   PREFIX.gate.weight                  [experts, hidden], the router, in plain floats
//   PREFIX.experts.E.gate_proj.weight   [inner, hidden], e4m3
//   PREFIX.experts.E.up_proj.weight     [inner, hidden]
//   PREFIX.experts.E.down_proj.weight   [hidden, inner]
//
// Each FP8 `weight` has a `weight_scale_inv` for its blocks of 128 x 128.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include <tilepipe/ops/experts/reference.h>
#include <tilepipe/ops/formats/checkpoint.h>
#include <tilepipe/ops/formats/fp8/reference.h>

namespace tilepipe {

enum Projection : u8 { kGate, kUp, kDown };
inline constexpr std::array kProjections{kGate, kUp, kDown};

struct Weights {
  HostTensor router;  // bf16
  HostExperts experts;
};

inline std::string weight_name(const std::string& prefix, i64 expert, Projection projection) {
  constexpr std::array kNames{"gate", "up", "down"};
  return absl::StrFormat("%s.experts.%d.%s_proj.weight", prefix, expert, kNames[projection]);
}

inline Extents shape_of(Projection projection, i64 hidden, i64 inner) {
  return projection == kDown ? Extents{hidden, inner} : Extents{inner, hidden};
}

// [experts, rows, cols], where each expert has the rows of these projections, one below another.
inline absl::StatusOr<HostOperand> read_stacked(const TensorFile& file, const std::string& prefix,
                                                i64 experts, const Extents& one,
                                                const std::vector<Projection>& projections) {
  const Extents shape{experts, std::ssize(projections) * one[0], one[1]};
  HostFp8 stack{{}, {}, Fp8Block::k128x128};
  TILEPIPE_ASSIGN_OR_RETURN(stack.values, HostTensor::zeros(DType::kE4m3, shape));
  TILEPIPE_ASSIGN_OR_RETURN(stack.scales,
                            HostTensor::zeros(DType::kF32, scale_shape(shape, stack.block)));
  u8* values = stack.values.bytes().data();
  u8* scales = stack.scales.bytes().data();
  for (i64 expert = 0; expert < experts; ++expert) {
    for (const Projection projection : projections) {
      const std::string name = weight_name(prefix, expert, projection);
      TILEPIPE_ASSIGN_OR_RETURN(const HostFp8 matrix, read_fp8(file, name));
      if (matrix.values.shape() != one || matrix.values.dtype() != DType::kE4m3 ||
          matrix.block != Fp8Block::k128x128) {
        return bad_argument("%s is %s %s in blocks of %s; it must be e4m3 %s in blocks of 128x128",
                            name, name_of(matrix.values.dtype()), to_string(matrix.values.shape()),
                            name_of(matrix.block), to_string(one));
      }
      values = std::ranges::copy(matrix.values.bytes(), values).out;
      scales = std::ranges::copy(matrix.scales.bytes(), scales).out;
    }
  }
  return HostOperand(std::move(stack));
}

inline absl::StatusOr<Weights> read_weights(const TensorFile& file, const std::string& prefix) {
  const std::string router_name = prefix + ".gate.weight";
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor router, file.read(router_name));
  if (router.shape().size() != 2 || router.size() == 0 || !is_float(router.dtype()) ||
      size_of(router.dtype()) < 2) {
    return bad_argument("%s is %s %s; it must be [experts, hidden], in floats of 16 bits or more",
                        router_name, name_of(router.dtype()), to_string(router.shape()));
  }
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor rounded, router.converted(DType::kBf16));
  const i64 experts = router.shape()[0];
  const i64 hidden = router.shape()[1];
  const std::string first_name = weight_name(prefix, 0, kGate);
  TILEPIPE_ASSIGN_OR_RETURN(const HostFp8 first, read_fp8(file, first_name));
  const i64 inner = first.values.view().rows();
  // Two matrices stack only where the first ends with a whole block of scales.
  if (inner == 0 || inner % 128 != 0)
    return bad_argument("%s has %d rows; it needs 128, 256 and so on", first_name, inner);
  TILEPIPE_ASSIGN_OR_RETURN(const HostOperand up,
                            read_stacked(file, prefix, experts, {inner, hidden}, {kGate, kUp}));
  TILEPIPE_ASSIGN_OR_RETURN(const HostOperand down,
                            read_stacked(file, prefix, experts, {hidden, inner}, {kDown}));
  return Weights{std::move(rounded), {up, down}};
}

inline absl::Status write_random_weights(const std::string& path, const std::string& prefix,
                                         i64 experts, i64 hidden, i64 inner) {
  std::map<std::string, HostTensor> tensors;
  // Scaled so that a product keeps the size of its input.
  const auto random = [&](DType type, const Extents& shape) {
    absl::StatusOr<HostTensor> matrix = HostTensor::normal(type, shape, 1000 + tensors.size());
    for (i64 i = 0; matrix.ok() && i < matrix->size(); ++i)
      matrix->set(i, matrix->get(i) / std::sqrt(shape[1]));
    return matrix;
  };
  TILEPIPE_ASSIGN_OR_RETURN(tensors[prefix + ".gate.weight"],
                            random(DType::kBf16, {experts, hidden}));
  for (i64 expert = 0; expert < experts; ++expert) {
    for (const Projection projection : kProjections) {
      TILEPIPE_ASSIGN_OR_RETURN(const HostTensor plain,
                                random(DType::kF32, shape_of(projection, hidden, inner)));
      TILEPIPE_ASSIGN_OR_RETURN(HostFp8 matrix, reference_quantize_fp8(plain, Fp8Block::k128x128));
      const std::string name = weight_name(prefix, expert, projection);
      tensors[name] = std::move(matrix.values);
      tensors[name + "_scale_inv"] = std::move(matrix.scales);
    }
  }
  std::map<std::string, const HostTensor*> pointers;
  for (const auto& [name, tensor] : tensors) pointers[name] = &tensor;
  return write_safetensors(path, pointers);
}

}  // namespace tilepipe
