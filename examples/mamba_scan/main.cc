#include <cmath>

#include "../example.h"
#include "kernel.h"

namespace {

constexpr i64 kDim = MambaScan::kDim;

absl::Status run(const DeviceContext& device, i64 length) {
  const std::vector<double> rates{-0.0078125, -1, -16};
  const Extents shape{std::ssize(rates), length, kDim};
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix x, random_matrix(device, DType::kBf16, shape, 1));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix b, random_matrix(device, DType::kBf16, shape, 2));
  TILEPIPE_ASSIGN_OR_RETURN(const Matrix c, random_matrix(device, DType::kBf16, shape, 3));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor steps,
                            HostTensor::normal(DType::kF32, {shape[0], length}, 4));
  for (i64 i = 0; i < steps.size(); ++i) steps.set(i, 0.01 + 0.2 * std::abs(steps.get(i)));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor host_a,
                            HostTensor::of(DType::kF32, {shape[0]}, rates));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor dt, device.upload(steps));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor a, device.upload(host_a));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor y, device.allocate(DType::kBf16, shape));
  MambaScan::Params p{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "x", x.device, p.x));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "b", b.device, p.b));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "c", c.device, p.c));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "dt", dt, p.dt));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "a", a, p.a));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "y", y, p.y));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_kernel<MambaScan>(device));
  TILEPIPE_RETURN_IF_ERROR(kernel.launch(device.stream(), shape[0], p));

  std::vector<double> expected(x.host.size());
  std::vector<double> state(kDim * kDim);
  for (i64 t = 0; t < steps.size(); ++t) {
    const double decay = t % length == 0 ? 0 : std::exp(steps.get(t) * rates[t / length]);
    for (i64 i = 0; i < kDim * kDim; ++i) {
      state[i] = decay * state[i] +
                 steps.get(t) * b.host.get(t * kDim + i / kDim) * x.host.get(t * kDim + i % kDim);
      expected[t * kDim + i % kDim] += c.host.get(t * kDim + i / kDim) * state[i];
    }
  }
  absl::PrintF("scan %s: ", to_string(shape));
  return check(y, 0x1p-8, HostTensor::of(DType::kF64, shape, expected));
}

}  // namespace

int main(int argc, char** argv) {
  return run_example(argc, argv, [](const DeviceContext& device) -> absl::Status {
    for (const i64 length : {1, 64, 201}) TILEPIPE_RETURN_IF_ERROR(run(device, length));
    return absl::OkStatus();
  });
}
