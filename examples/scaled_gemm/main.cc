#include "host.h"
#include "kernel.h"
#include "sm100.h"
#include "sm120.h"

int main(int argc, char** argv) {
  return run_example(argc, argv, [](const DeviceContext& device) {
    constexpr i64 kDepth = 700;
    if (device.info().arch == "sm_100a") return scaled_gemm::run<ScaledGemmSm100>(device, kDepth);
    if (device.info().arch == "sm_120a") return scaled_gemm::run<ScaledGemmSm120>(device, kDepth);
    return scaled_gemm::run<ScaledGemm>(device, kDepth);
  });
}
