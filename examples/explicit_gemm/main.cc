#include "../scaled_gemm/host.h"
#include "kernel.h"

int main(int argc, char** argv) {
  // Five blocks of K, so that the last group is short.
  return run_example(argc, argv, [](const DeviceContext& device) {
    return scaled_gemm::run<ExplicitGemm>(device, 600);
  });
}
