// Says which of its builds was chosen.
__device__ int offset = 0;

extern "C" __global__ void target(int* out, int factor) {
#ifdef __CUDA_ARCH__
  out[threadIdx.x] = __CUDA_ARCH__ * factor + offset;
#endif
}
