#include "host.h"
#include "kernel.h"

int main(int argc, char** argv) {
  return run_example(argc, argv, [](const DeviceContext& device) {
    return scaled_gemm::run<ScaledGemm>(device, 700);
  });
}
