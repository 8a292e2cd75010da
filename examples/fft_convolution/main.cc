#include <algorithm>

#include <tilepipe/runtime/module/module.h>

#include "../example.h"
#include "kernel.h"

namespace {

constexpr i64 kSamples = 900;
constexpr i64 kTaps = 101;
constexpr i64 kResults = kSamples + kTaps - 1;
static_assert(kResults <= FftConvolution::kN);

// The real part of a point for an even `index`, or else its imaginary part, by the definition.
double convolved(const HostTensor& signals, const HostTensor& filter, i64 index) {
  const i64 row = index / (2 * kResults);
  const i64 point = index / 2 % kResults;
  double sum = 0;
  for (i64 tap = std::max<i64>(point - kSamples + 1, 0); tap <= std::min(point, kTaps - 1); ++tap) {
    const i64 sample = 2 * (row * kSamples + point - tap);
    const double re = signals.get(sample);
    const double im = signals.get(sample + 1);
    sum += index % 2 == 0 ? re * filter.get(2 * tap) - im * filter.get(2 * tap + 1)
                          : re * filter.get(2 * tap + 1) + im * filter.get(2 * tap);
  }
  return sum;
}

absl::Status run(const DeviceContext& device) {
  const i64 batch = device.info().simulated ? 3 : 64;
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix signals,
                            random_matrix(device, DType::kF32, {batch, 2 * kSamples}, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix filter,
                            random_matrix(device, DType::kF32, {2 * kTaps}, 2));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor out,
                            device.allocate(DType::kF32, {batch, 2 * kResults}));
  FftConvolution::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "signals", signals.device, p.signals));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "filter", filter.device, p.filter));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "out", out, p.out));

  TILEPIPE_ASSIGN_OR_RETURN(const Module module, Module::from_file(kernel_file(KERNEL_FILE)));
  // 16 points to a thread leave registers for both spectra.
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                            module.kernel(device, "FftConvolution", {.block_dim = 64}));
  for (const std::string& function : kernel.linked()) absl::PrintF("linked: %s\n", function);
  TILEPIPE_RETURN_IF_ERROR(kernel.launch_items(device.stream(), batch, p));
  return check_each(out, 0x1p-21, [&](i64 i) { return convolved(signals.host, filter.host, i); });
}

}  // namespace

int main(int argc, char** argv) { return run_example(argc, argv, run); }
