// What a `tilepipe_weight` points to.
#pragma once

#include <deque>
#include <memory>

#include <tilepipe/ops/capi/detail/boundary.h>
#include <tilepipe/ops/formats/stored/checkpoint.h>

namespace tilepipe::capi {

class OwnedWeight : public tilepipe_weight {
 public:
  OwnedWeight() : tilepipe_weight{} {}

  WeightInfo info;
  float calibrated = 0;
  // Either of these holds the memory of the parts.
  std::optional<HostOperand> data;
  std::deque<HostTensor> buffers;

  absl::Status set_parts(const GemmOperand& view);
  // Fills in the rest from `info`. The caller frees it with `tilepipe_weight_free`.
  static const tilepipe_weight* release(std::unique_ptr<OwnedWeight> weight);

 private:
  const DLTensor* add(const std::optional<TensorRef>& part);

  std::string format_text_;
  tilepipe_operand parts_{};
  std::deque<TensorRef> views_;
  std::deque<DLTensor> tensors_;
};

}  // namespace tilepipe::capi
