// mistakes WHAT [END]: makes a mistake, prints what CUDA then says, and ends in some way.
#include <csignal>
#include <cuda_runtime.h>
#include <string>
#include <unistd.h>

#include "expect.h"

namespace kernels {

template <int Threads, bool Synchronized> __global__ void reverse(int* out) {
  __shared__ int values[Threads];
  values[threadIdx.x] = 0;
  __syncthreads();
  values[threadIdx.x] = threadIdx.x;  // The write.
  if (Synchronized) __syncthreads();
  out[threadIdx.x] = values[Threads - 1 - threadIdx.x];  // The read.
}

__global__ void count(int* out, int times) {
#pragma unroll 1
  for (int i = 0; i < times; ++i) *out = *out * 3 + i;
}

}  // namespace kernels

int main(int argc, char** argv) {
  const std::string what = argv[1];
  const std::string end = argc > 2 ? argv[2] : "0";
  int* out = nullptr;
  OK(cudaMalloc(&out, 64 * sizeof(int)));
  OK(cudaMemset(out, 0, 64 * sizeof(int)));
  if (what == "sound") kernels::reverse<64, true><<<1, 64>>>(out);
  for (int i = 0; i < 2 && what == "race"; ++i) kernels::reverse<64, false><<<1, 64>>>(out);
  if (what == "overrun") kernels::reverse<64, true><<<1, 64>>>(out + 1);
  if (what == "loop") kernels::count<<<1, 1>>>(out, 1000);
  if (what == "threads") kernels::reverse<64, true><<<1, 2048>>>(out);
  if (what == "streams") {
    // The default stream is the thread's own here, and so does not wait for the other.
    cudaStream_t other = nullptr;
    OK(cudaStreamCreate(&other));
    kernels::reverse<64, true><<<1, 64, 0, other>>>(out);
    OK(cudaMemsetAsync(out, 0, sizeof(int)));
  }
  if (what == "array") {
    cudaArray_t array = nullptr;
    const cudaChannelFormatDesc format{32, 0, 0, 0, cudaChannelFormatKindFloat};
    cudaMallocArray(&array, &format, 16);
  }
  std::printf("%s\n", cudaGetErrorName(cudaDeviceSynchronize()));
  std::fflush(stdout);
  if (end == "_exit") _exit(0);
  if (end == "kill") std::raise(SIGKILL);
  if (end == "signal-parent") {
    kill(getppid(), SIGTERM);
    sleep(20);
  }
  return std::atoi(end.c_str());
}
