// An expert layer's weights in a safetensors file, under the names of Qwen3 and DeepSeek-V3:
//
//   PREFIX.gate.weight                  [experts, hidden], the router, in plain floats
//   PREFIX.experts.E.gate_proj.weight   [inner, hidden], e4m3
//   PREFIX.experts.E.up_proj.weight     [inner, hidden]
//   PREFIX.experts.E.down_proj.weight   [hidden, inner]
//
// Each FP8 `weight` has a `weight_scale_inv` for its blocks of 128 x 128.
#pragma once

#include <array>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include <tilepipe/ops/formats/checkpoint.h>
#include <tilepipe/ops/formats/fp8/reference.h>

namespace tilepipe {

enum Projection : u8 { kGate, kUp, kDown };
inline constexpr std::array kProjections{kGate, kUp, kDown};

struct Weights {
  HostTensor router;  // bf16
  std::vector<std::array<HostFp8, 3>> experts;
  i64 hidden = 0;
  i64 inner = 0;
};

inline std::string weight_name(const std::string& prefix, i64 expert, Projection projection) {
  constexpr std::array kNames{"gate", "up", "down"};
  return absl::StrFormat("%s.experts.%d.%s_proj.weight", prefix, expert, kNames[projection]);
}

inline Extents shape_of(Projection projection, i64 hidden, i64 inner) {
  return projection == kDown ? Extents{hidden, inner} : Extents{inner, hidden};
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
  Weights weights{std::move(rounded), {}, router.shape()[1]};
  for (i64 expert = 0; expert < router.shape()[0]; ++expert) {
    weights.experts.emplace_back();
    for (const Projection projection : kProjections) {
      const std::string name = weight_name(prefix, expert, projection);
      TILEPIPE_ASSIGN_OR_RETURN(HostFp8 matrix, read_fp8(file, name));
      if (expert == 0 && projection == kGate) weights.inner = matrix.values.view().rows();
      // The fused gate takes two halves, each of whole blocks.
      if (weights.inner == 0 || weights.inner % 128 != 0)
        return bad_argument("%s has %d rows; it needs 128, 256 and so on", name, weights.inner);
      const Extents shape = shape_of(projection, weights.hidden, weights.inner);
      if (matrix.values.shape() != shape || matrix.values.dtype() != DType::kE4m3 ||
          matrix.block != Fp8Block::k128x128) {
        return bad_argument("%s is %s %s in blocks of %s; it must be e4m3 %s in blocks of 128x128",
                            name, name_of(matrix.values.dtype()), to_string(matrix.values.shape()),
                            name_of(matrix.block), to_string(shape));
      }
      weights.experts.back()[projection] = std::move(matrix);
    }
  }
  return weights;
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
