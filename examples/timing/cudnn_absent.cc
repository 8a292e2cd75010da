// Takes the place of cudnn.cc in a build without cuDNN's header.
#include "compare.h"

namespace tilepipe::timing {
namespace {

absl::Status no_cudnn() {
  return absl::NotFoundError("this example was built without cuDNN 9.13 or later");
}

}  // namespace

Work cudnn_attention(const Stream& /*stream*/, const AttentionOperands& /*operands*/,
                     bool /*causal*/) {
  return no_cudnn;
}
Work cudnn_attention_backward(const Stream& /*stream*/, const AttentionGradients& /*operands*/,
                              bool /*causal*/) {
  return no_cudnn;
}
Work cudnn_convolution(const Stream& /*stream*/, const TensorRef& /*x*/,
                       const TensorRef& /*filters*/, const TensorRef& /*y*/) {
  return no_cudnn;
}

}  // namespace tilepipe::timing
