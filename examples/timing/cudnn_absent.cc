// Takes the place of cudnn.cc in a build without cuDNN's header.
#include "compare.h"

namespace tilepipe::timing {

Work cudnn_attention(const Stream& /*stream*/, const AttentionOperands& /*operands*/,
                     bool /*causal*/) {
  return [] { return absl::NotFoundError("this example was built without cuDNN 9.13 or later"); };
}

}  // namespace tilepipe::timing
