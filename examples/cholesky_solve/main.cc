#include <tilepipe/runtime/module/module.h>

#include "../example.h"
#include "kernel.h"

namespace {

constexpr i64 kN = CholeskySolve::kN;
constexpr i64 kIndefinite = 3;  // This system's matrix goes wrong in its tenth row.

// Symmetric, with a diagonal that outweighs the rest.
absl::StatusOr<HostTensor> matrices(i64 batch) {
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor a, HostTensor::normal(DType::kF32, {batch, kN, kN}, 1));
  for (i64 i = 0; i < a.size(); ++i) {
    const i64 row = i / kN % kN;
    const i64 col = i % kN;
    if (col >= row) a.set(i, col == row ? kN : a.get(i + (col - row) * (kN - 1)));
  }
  a.set((kIndefinite * kN + 9) * kN + 9, -1);
  return a;
}

absl::Status run(const DeviceContext& device) {
  const i64 batch = device.info().simulated ? 16 : 4096;
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor a, matrices(batch));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor answer,
                            HostTensor::normal(DType::kF32, {batch, kN}, 2));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor y, HostTensor::zeros(DType::kF64, {batch, kN}));
  for (i64 i = 0; i < a.size(); ++i)
    y.set(i / kN, y.get(i / kN) + a.get(i) * answer.get(i / (kN * kN) * kN + i % kN));
  TILEPIPE_ASSIGN_OR_RETURN(y, y.converted(DType::kF32));

  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor device_a, device.upload(a));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor device_y, device.upload(y));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor x, device.allocate(DType::kF32, {batch, kN}));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor info, device.allocate(DType::kI32, {batch}));
  CholeskySolve::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "a", device_a, p.a));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "y", device_y, p.y));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "x", x, p.x));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "info", info, p.info));

  TILEPIPE_ASSIGN_OR_RETURN(const Module module, Module::from_file(kernel_file(KERNEL_FILE)));
  // One warp holds the matrix in its registers.
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                            module.kernel(device, "CholeskySolve", {.block_dim = 32}));
  for (const std::string& function : kernel.linked()) absl::PrintF("linked: %s\n", function);
  TILEPIPE_RETURN_IF_ERROR(kernel.launch_items(device.stream(), batch, p));

  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor reports, info.download());
  for (i64 i = 0; i < batch; ++i) {
    if (reports.get(i) != 0) absl::PrintF("system %d is indefinite at row %g\n", i, reports.get(i));
    if (reports.get(i) != (i == kIndefinite ? 10 : 0))
      return absl::AbortedError("a report is wrong");
  }
  return check_each(x, 0x1p-21, [&](i64 i) { return i / kN == kIndefinite ? 0 : answer.get(i); });
}

}  // namespace

int main(int argc, char** argv) { return run_example(argc, argv, run); }
