// own_kernel [DEVICE]: runs a kernel of this project's own, and checks each element.
#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

#include "kernel/square.h"
#include "outcome.h"

namespace {

absl::Status run(const char* device_name) {
  // Ragged both ways, with more tiles than the ring has stages.
  constexpr int kRows = 45, kCols = 200;
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceContext device, DeviceContext::open(device_name));
  TILEPIPE_ASSIGN_OR_RETURN(const auto input, HostTensor::normal(DType::kF32, {kRows, kCols}, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor x, device.upload(input));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor y, device.allocate(DType::kF32, {kRows, kCols}));

  Square::Params params{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "x", x, params.x));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "y", y, params.y));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<Square>(device));
  const int blocks = ceil_div(kCols, Square::Tile::kCols);
  TILEPIPE_RETURN_IF_ERROR(kernel.launch(device.stream(), blocks, params));

  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor output, y.download());
  for (i64 i = 0; i < input.size(); ++i) {
    if (output.get(i) != static_cast<float>(input.get(i) * input.get(i)))
      return absl::AbortedError(absl::StrFormat("element %d is wrong", i));
  }
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) { return exit_status(run(argc > 1 ? argv[1] : "sim:sm90")); }
