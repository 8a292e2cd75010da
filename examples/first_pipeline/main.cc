#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

#include "../example.h"
#include "kernel.h"

namespace {

absl::Status add_and_check(const DeviceContext& device) {
  const Extents shape{100, 300};
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor host_x, HostTensor::normal(DType::kF32, shape, 1));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor host_b, HostTensor::zeros(DType::kF32, shape));
  for (i64 i = 0; i < host_b.size(); ++i) host_b.set(i, static_cast<double>(i % 7));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor x, device.upload(host_x));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor b, device.upload(host_b));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor y, device.allocate(DType::kF32, shape));

  Add::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "x", x, p.x));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "b", b, p.b));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "y", y, p.y));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<Add>(device));
  TILEPIPE_RETURN_IF_ERROR(kernel.launch(device.stream(), ceil_div(300, Add::Tile::kCols), p));

  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor sums, y.download());
  for (i64 i = 0; i < sums.size(); ++i) {
    if (sums.get(i) != static_cast<float>(host_x.get(i) + host_b.get(i)))
      return absl::AbortedError("the result is wrong");
  }
  absl::PrintF("all %d sums are right\n", sums.size());
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) { return run_example(argc, argv, add_and_check); }
