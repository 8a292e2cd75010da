// What the examples share: a device, random inputs, and a check against float64.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>

#include <tilepipe/ops/gemm/reference.h>
#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

namespace tilepipe {

// Runs on the device that the one argument names, or without one, on the GPU if there is one. The
// simulator has all checks on, and few SMs, so that even a small problem gives a block several
// tiles.
inline int run_example(int argc, char** argv,
                       absl::FunctionRef<absl::Status(const DeviceContext&)> example) {
  constexpr int kNoSuchGpu = 77;  // CTest shows this status as skipped.
  const DeviceOptions options{.sms = 4};
  const absl::StatusOr<DeviceContext> device =
      argc > 1 ? DeviceContext::open(argv[1], options) : DeviceContext::gpu_or_simulator(options);
  if (device.ok()) absl::PrintF("device: %s\n", device->info().name);
  const absl::Status status = device.ok() ? example(*device) : device.status();
  if (status.ok()) return 0;
  absl::FPrintF(stderr, "%s\n", status.message());
  if (device.ok()) return 1;
  return absl::IsNotFound(status) ? kNoSuchGpu : 2;
}

// `path` is where a kernel was when the example was built. The card bundle has its own copy.
inline std::string kernel_file(const std::string& path) {
  const char* root = std::getenv("TILEPIPE_TEST_SOURCES");
  const size_t below_root = path.rfind("/examples/");
  return root == nullptr || below_root == std::string::npos ? path : root + path.substr(below_root);
}

struct Matrix {
  HostTensor host;
  DeviceTensor device;
};

// Drawing a GPU's inputs would take longer than all the rest, so a large matrix repeats its first
// values. Their count is prime, which keeps rows and tiles from being alike.
inline absl::StatusOr<Matrix> random_matrix(const DeviceContext& device, DType type,
                                            const Extents& shape, u64 seed) {
  constexpr i64 kMostDrawn = 1'000'003;
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor host, HostTensor::zeros(type, shape));
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor drawn,
                            HostTensor::normal(type, {std::min(host.size(), kMostDrawn)}, seed));
  for (std::span<u8> rest = host.bytes(); !rest.empty();) {
    const size_t count = std::min(rest.size(), drawn.bytes().size());
    std::copy_n(drawn.bytes().begin(), count, rest.begin());
    rest = rest.subspan(count);
  }
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor copy, device.upload(host));
  return Matrix{std::move(host), std::move(copy)};
}

inline std::vector<double> doubles_of(const HostTensor& tensor) {
  std::vector<double> values(tensor.size());
  for (i64 i = 0; i < tensor.size(); ++i) values[i] = tensor.get(i);
  return values;
}

inline double dot(const double* a, const double* b, i64 count) {
  return std::inner_product(a, a + count, b, 0.0);
}

inline absl::Status check(const DeviceTensor& result, double bound,
                          const absl::StatusOr<HostTensor>& expected) {
  TILEPIPE_RETURN_IF_ERROR(expected.status());
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor got, result.download());
  const double error = relative_error(got, *expected);
  absl::PrintF("error against float64: %.2e (bound %.2e)\n", error, bound);
  return error <= bound ? absl::OkStatus() : absl::AbortedError("the result is wrong");
}

// `expected` gives each element by its row-major index.
inline absl::Status check_each(const DeviceTensor& result, double bound,
                               absl::FunctionRef<double(i64)> expected) {
  absl::StatusOr<HostTensor> all = HostTensor::zeros(DType::kF64, result.view().shape);
  for (i64 i = 0; all.ok() && i < all->size(); ++i) all->set(i, expected(i));
  return check(result, bound, all);
}

}  // namespace tilepipe
