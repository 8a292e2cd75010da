// Prints an example's time on a GPU beside its peer's.
#pragma once

#include <functional>
#include <string>

#include "problem.h"

namespace tilepipe::timing {

// Gives its work to the stream that it was made for.
using Work = std::function<absl::Status()>;

// Where the peer cannot run, the line says why.
absl::Status compare(const Stream& stream, const std::string& title, const Work& ours,
                     const std::string& peer_name, const Work& peer);

// A product of the benchmark's kind, checked as it is there.
absl::Status compare_with_cublaslt(
    const DeviceContext& device, const Shape& shape,
    const std::function<absl::Status(const Operands&, const Stream&)>& ours);

// Each is [heads, length, head size] of bf16.
struct AttentionOperands {
  TensorRef q;
  TensorRef k;
  TensorRef v;
  TensorRef o;
};

Work cudnn_attention(const Stream& stream, const AttentionOperands& operands, bool causal);

struct AttentionGradients {
  AttentionOperands forward;
  AttentionOperands gradients;
  TensorRef log_sum = {};  // [heads, length] of f32
};

Work cudnn_attention_backward(const Stream& stream, const AttentionGradients& operands,
                              bool causal);

// 3 x 3 with a padding of 1, in bf16: `x` is [N, H, W, C], `filters` [K, 9, C] and `y` [N, H, W,
// K].
Work cudnn_convolution(const Stream& stream, const TensorRef& x, const TensorRef& filters,
                       const TensorRef& y);

}  // namespace tilepipe::timing
