// Small random expert layers, and calls of them.
#pragma once

#include <deque>

#include <tilepipe/ops/experts/reference.h>
#include <tilepipe/ops/formats/affine/reference.h>
#include <tilepipe/ops/formats/microscaled/reference.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {

struct LayerShape {
  i64 experts = 10;
  i64 hidden = 192;  // As in gpt-oss, neither is whole blocks of 128.
  i64 inner = 160;
};

inline HostTensor scaled_normal(DType type, const Extents& shape, double scale, u64 seed) {
  HostTensor tensor = must(HostTensor::normal(DType::kF32, shape, seed));
  for (i64 i = 0; i < tensor.size(); ++i) tensor.set(i, tensor.get(i) * scale);
  return must(tensor.converted(type));
}

// Scaled so that a product keeps the size of its input.
inline HostOperand random_weights(Format format, const Extents& shape, u64 seed) {
  const HostTensor plain = scaled_normal(DType::kF32, shape, 1 / std::sqrt(shape[2]), seed);
  if (format.is_plain()) return HostOperand(must(plain.converted(format.element)));
  if (format.is_block_fp8())
    return HostOperand(must(reference_quantize_fp8(plain, format.fp8_block())));
  if (format.is_affine()) return HostOperand(must(reference_quantize_affine(plain, format)));
  return HostOperand(must(reference_quantize_microscaled(plain, *format.micro_format())));
}

inline HostExperts random_experts(Format up, Format down, LayerShape shape = {}) {
  return {random_weights(up, {shape.experts, 2 * shape.inner, shape.hidden}, 1),
          random_weights(down, {shape.experts, shape.hidden, shape.inner}, 2)};
}

inline HostExperts random_experts(const std::string& format, LayerShape shape = {}) {
  const Format both = format_named(format).value();
  return random_experts(both, both, shape);
}

inline HostExperts with_biases(HostExperts experts, DType type = DType::kBf16) {
  const Extents up = experts.up.shape();
  experts.up_bias = HostOperand(scaled_normal(type, {up[0], up[1]}, 0.5, 3));
  experts.down_bias = HostOperand(scaled_normal(type, {up[0], up[2]}, 0.5, 4));
  return experts;
}

// The limit is low enough to matter.
inline HostExperts as_gpt_oss(HostExperts experts) {
  experts.gate = Gate::kInterleaved;
  experts.activation = Activation::kClampedSwiglu;
  experts.gate_limit = 1.5F;
  return with_biases(std::move(experts));
}

// Each expert's values get a scale of their own, from half to twice the gates'.
inline HostExperts with_two_scales(HostExperts experts) {
  const double of_gates = experts.up.as<HostMicro>()->tensor_scale.get(0);
  const i64 count = experts.up.shape()[0];
  const HostTensor scales = matrix_of(DType::kF32, 1, count, [&](i64, i64 expert) {
    return of_gates * (0.5 + 1.5 * static_cast<double>(expert) / static_cast<double>(count));
  });
  experts.value_tensor_scale = HostOperand(reshaped(scales, {count}));
  return experts;
}

struct Batch {
  HostTensor tokens;
  HostTensor ids;
  HostTensor weights;
};

struct BatchShape {
  i64 tokens = 11;
  i64 top_k = 3;
  i64 ids = 10;  // Each is from -1 to below this, so a token may repeat one.
  u64 seed = 5;
  DType token_type = DType::kBf16;
  DType id_type = DType::kI64;
  DType weight_type = DType::kF32;
};

// An id of -1 has NaN for its weight.
inline Batch random_batch(const HostExperts& experts, BatchShape shape = {}) {
  std::mt19937_64 random(shape.seed);
  Batch batch{
      normal(shape.token_type, shape.tokens, experts.up.cols(), shape.seed),
      matrix_of(shape.id_type, shape.tokens, shape.top_k,
                [&](i64, i64) { return static_cast<double>(random() % (shape.ids + 1)) - 1; }),
      normal(shape.weight_type, shape.tokens, shape.top_k, shape.seed + 1)};
  for (i64 i = 0; i < batch.ids.size(); ++i) {
    if (batch.ids.get(i) == -1) batch.weights.set(i, NAN);
  }
  return batch;
}

inline HostTensor expected_of(const HostExperts& experts, const Batch& batch,
                              const ExpertLayerOptions& options = {}) {
  return must(reference_expert_layer(batch.tokens, batch.ids, batch.weights, experts, options));
}

// Each term and the sum round to bf16, by at most 2^-8. In FP8, the tensor cores' error also moves
// a few of the inner values to the next code.
inline void check_layer(const HostTensor& out, const HostExperts& experts, const Batch& batch,
                        const ExpertLayerOptions& options = {}) {
  CHECK_LE(relative_error(out, expected_of(experts, batch, options)),
           experts.down.format().is_block_fp8() ? 0x1p-6 : 0x1p-8);
}

struct LayerCall {
  ExpertLayerOptions options = {};
  DType output = DType::kBf16;
  Placement wide = {};    // Of the tokens and of the output.
  Placement narrow = {};  // Of the ids and of the weights.
};

// Experts on a device.
class DeviceLayer {
 public:
  DeviceLayer(DeviceContext on, const HostExperts& host, bool prepared = true)
      : device(std::move(on)), experts(host.view()) {
    const auto keep = [&](const HostOperand& operand) {
      return owners_
          .emplace_back(must(prepared ? DeviceOperand::upload_weights(device, operand)
                                      : DeviceOperand::upload(device, operand)))
          .view();
    };
    const auto keep_plain = [&](const std::optional<HostOperand>& operand) {
      if (!operand) return std::optional<TensorRef>();
      return std::optional(
          tensors_.emplace_back(must(device.upload(*operand->as<HostTensor>()))).view());
    };
    experts.up = keep(host.up);
    experts.down = keep(host.down);
    experts.up_bias = keep_plain(host.up_bias);
    experts.down_bias = keep_plain(host.down_bias);
    experts.value_tensor_scale = keep_plain(host.value_tensor_scale);
  }

  // Of just the size that is asked for, and full of NaN.
  Scratch workspace_for(i64 tokens, i64 top_k) {
    const size_t bytes = must(expert_layer_workspace_bytes(tokens, top_k, experts));
    void* data = buffers_.emplace_back(must(device.allocate(bytes))).data();
    REQUIRE_OK(device.stream().fill(data, 0xff, bytes));
    return {data, bytes};
  }

  HostTensor run(const Batch& batch, LayerCall call = {}) {
    const Placed tokens(device, batch.tokens, call.wide);
    const Placed ids(device, batch.ids, call.narrow);
    const Placed weights(device, batch.weights, call.narrow);
    const Placed out(device, filled(call.output, batch.tokens.shape(), NAN), call.wide);
    if (call.options.workspace.data == nullptr)
      call.options.workspace = workspace_for(ids.view().rows(), ids.view().cols());
    REQUIRE_OK(expert_layer(tokens.view(), ids.view(), weights.view(), experts, out.view(),
                            device.stream(), call.options));
    return out.read();
  }

  DeviceContext device;
  Experts experts;

 private:
  std::deque<DeviceOperand> owners_;
  std::deque<DeviceTensor> tensors_;
  std::deque<DeviceBuffer> buffers_;
};

}  // namespace tilepipe::testing
