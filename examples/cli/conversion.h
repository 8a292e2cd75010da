// Converts an operand to a format. Quantising, pruning and compressing run on the device.
#pragma once

#include <optional>

#include "operand.h"
#include "workbench.h"

namespace tilepipe::cli {

struct ConversionOptions {
  Fp8Block block = Fp8Block::k128x128;
  ScaleRule rule = ScaleRule::kFloor;      // For MXFP8 and MXFP4.
  std::optional<float> tensor_scale = {};  // For NVFP4. None computes it.
  bool prune = false;
};

// What is in that format already is returned as it is.
absl::StatusOr<Operand> convert(const Workbench& bench, const Operand& operand, Format format,
                                const ConversionOptions& options = {});

// With the row stride that TMA needs; `view` has the tensor's own shape.
struct DeviceMatrix {
  DeviceTensor storage;
  TensorRef view;
};
absl::StatusOr<DeviceMatrix> upload_matrix(const DeviceContext& device, const HostTensor& matrix);

}  // namespace tilepipe::cli
