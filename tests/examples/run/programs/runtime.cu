// A sound program that makes the calls of the CUDA runtime that programs commonly make.
#include <cuda_runtime.h>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include <cuda.h>

#include "expect.h"

constexpr int kCount = 64;
constexpr size_t kBytes = kCount * sizeof(int);

__constant__ int addends[2];
__device__ int total = 5;
__managed__ int shared_with_host = 7;

__global__ void add(int* values, int addend) {
  values[blockIdx.x * blockDim.x + threadIdx.x] += addend;
}
__global__ void use_variables() {
  total += addends[1];
  shared_with_host *= 2;
}
__global__ void stage(int* values) {
  extern __shared__ int staged[];
  staged[20000] = 3;
  *values = *static_cast<volatile int*>(&staged[20000]);
}
__global__ void cluster_size(int* values) {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  cudaGridDependencySynchronize();
  values[blockIdx.x] = __clusterSizeInBlocks();
}
// It ends only if all blocks are there at once.
__global__ void meet(int* arrived) {
  atomicAdd(arrived, 1);
  int seen = 0;
  while (seen < gridDim.x)
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(arrived) : "memory");
}

int* zeros() {
  int* values = nullptr;
  OK(cudaMalloc(&values, kBytes));
  OK(cudaMemset(values, 0, kBytes));
  return values;
}

int value_at(const int* device) {
  int value = -1;
  OK(cudaMemcpy(&value, device, sizeof value, cudaMemcpyDeviceToHost));
  return value;
}

void device_and_errors() {
  int count = 0;
  OK(cudaGetDeviceCount(&count));
  EXPECT(count == 1 && cudaSetDevice(1) == cudaErrorInvalidDevice);
  EXPECT(cudaPeekAtLastError() == cudaErrorInvalidDevice);
  EXPECT(cudaGetLastError() == cudaErrorInvalidDevice && cudaGetLastError() == cudaSuccess);
  EXPECT(cudaGetErrorString(cudaErrorInvalidDevice) == std::string("invalid device"));
  cudaDeviceProp all;
  OK(cudaGetDeviceProperties(&all, 0));
  EXPECT(all.major == 9 && all.minor == 0 && all.warpSize == 32 && all.maxGridSize[2] == 65535);
  EXPECT(all.sharedMemPerBlockOptin == 227 * 1024 && all.clusterLaunch == 1);
  int sms = 0;
  OK(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  EXPECT(sms == all.multiProcessorCount);
  std::printf("%s has %d SMs\n", all.name, sms);
  void* pointer = nullptr;
  EXPECT(cudaMalloc(&pointer, all.totalGlobalMem + 1) == cudaErrorMemoryAllocation);
  EXPECT(cudaMalloc(static_cast<void**>(nullptr), 4) == cudaErrorInvalidValue);
  EXPECT(cudaFree(&count) == cudaErrorInvalidValue && cudaFree(nullptr) == cudaSuccess);
  EXPECT(cudaGetLastError() == cudaErrorInvalidValue);
}

void memory() {
  std::vector<int> host(kCount);
  std::iota(host.begin(), host.end(), 0);
  int *device = zeros(), *pinned = nullptr, *managed = nullptr, *rows = nullptr;
  OK(cudaMallocHost(&pinned, kBytes));
  OK(cudaMallocManaged(&managed, kBytes));
  OK(cudaMemcpy(pinned, host.data(), kBytes, cudaMemcpyDefault));
  OK(cudaMemcpy(device, pinned, kBytes, cudaMemcpyDefault));
  for (int i = 0; i < kCount; ++i) managed[i] = 2 * i;
  for (int* each : {device, pinned, managed}) add<<<2, 32>>>(each, 100);
  OK(cudaDeviceSynchronize());
  EXPECT(value_at(device + 63) == 163 && pinned[63] == 163 && managed[63] == 226);
  EXPECT(cudaMemcpy(device + 1, pinned, kBytes, cudaMemcpyDefault) == cudaErrorInvalidValue);
  EXPECT(cudaMemcpy(host.data(), pinned, 4, cudaMemcpyHostToDevice) == cudaErrorInvalidValue);
  const auto type_of = [](const int* pointer) {
    cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, pointer + 1));
    return attributes.type;
  };
  EXPECT(type_of(device) == cudaMemoryTypeDevice && type_of(pinned) == cudaMemoryTypeHost);
  EXPECT(type_of(managed) == cudaMemoryTypeManaged &&
         type_of(host.data()) == cudaMemoryTypeUnregistered);
  OK(cudaHostRegister(host.data(), kBytes, 0));
  EXPECT(type_of(host.data()) == cudaMemoryTypeHost);
  OK(cudaHostUnregister(host.data()));

  size_t pitch = 0;
  OK(cudaMallocPitch(&rows, &pitch, 32, 8));
  OK(cudaMemcpy2D(rows, pitch, host.data(), 32, 32, 8, cudaMemcpyHostToDevice));
  OK(cudaMemset2D(rows, pitch, 0xff, 4, 8));
  OK(cudaMemcpy2D(pinned, 32, rows, pitch, 32, 8, cudaMemcpyDeviceToHost));
  EXPECT(pitch > 32 && pinned[56] == -1 && pinned[57] == 57);
  size_t before = 0, after = 0, all = 0;
  OK(cudaMemGetInfo(&before, &all));
  for (int* each : {device, managed, rows}) OK(cudaFree(each));
  OK(cudaFreeHost(pinned));
  OK(cudaMemGetInfo(&after, &all));
  EXPECT(before < after && after == all);
}

void variables() {
  const int addend = 10;
  int result = 0;
  OK(cudaMemcpyToSymbol(addends, &addend, sizeof addend, sizeof(int)));
  EXPECT(cudaMemcpyToSymbol(addends, &addend, sizeof addend, 5) == cudaErrorInvalidValue);
  EXPECT(cudaMemcpyToSymbol(result, &addend, sizeof addend) == cudaErrorInvalidSymbol);
  ++shared_with_host;
  use_variables<<<1, 1>>>();
  OK(cudaMemcpyFromSymbol(&result, total, sizeof result));
  EXPECT(result == 15 && shared_with_host == 16);
}

void streams_and_graphs() {
  cudaStream_t first = nullptr, second = nullptr;
  cudaEvent_t start = nullptr, done = nullptr;
  OK(cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking));
  OK(cudaStreamCreateWithPriority(&second, cudaStreamNonBlocking, 0));
  OK(cudaEventCreate(&start));
  OK(cudaEventCreate(&done));
  int* values = nullptr;
  OK(cudaEventRecord(start, first));
  OK(cudaMallocAsync(&values, kBytes, first));
  OK(cudaMemsetAsync(values, 0, kBytes, first));
  OK(cudaEventRecord(done, first));
  OK(cudaStreamWaitEvent(second, done));
  add<<<1, kCount, 0, second>>>(values, 1);
  OK(cudaStreamQuery(second));
  float milliseconds = -1;
  OK(cudaEventElapsedTime(&milliseconds, start, done));
  EXPECT(milliseconds >= 0);

  int calls = 0;
  const auto capture = [&](int addend) {
    cudaGraph_t graph = nullptr;
    OK(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
    add<<<1, kCount, 0, first>>>(values, addend);
    OK(cudaLaunchHostFunc(first, [](void* count) { ++*static_cast<int*>(count); }, &calls));
    OK(cudaStreamEndCapture(first, &graph));
    return graph;
  };
  cudaGraphExec_t executable = nullptr;
  cudaGraphExecUpdateResultInfo update;
  OK(cudaGraphInstantiate(&executable, capture(10)));
  EXPECT(calls == 0);
  for (int i = 0; i < 2; ++i) OK(cudaGraphLaunch(executable, first));
  OK(cudaGraphExecUpdate(executable, capture(100), &update));
  OK(cudaGraphLaunch(executable, first));
  std::thread([&] {
    OK(cudaStreamSynchronize(first));
    add<<<1, kCount, 0, cudaStreamPerThread>>>(values, 1000);
  }).join();
  EXPECT(value_at(values) == 1121 && calls == 3);
  OK(cudaFreeAsync(values, first));
  OK(cudaGraphExecDestroy(executable));
  OK(cudaStreamDestroy(first));
}

void launches() {
  int* values = zeros();
  cudaGetLastError();
  stage<<<1, 1, 100000>>>(values);
  EXPECT(cudaGetLastError() == cudaErrorInvalidValue);
  int blocks = -1, threads = 0;
  OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, stage, 32, 100000));
  EXPECT(blocks == 0);
  OK(cudaFuncSetAttribute(stage, cudaFuncAttributeMaxDynamicSharedMemorySize, 100000));
  cudaFuncAttributes attributes;
  OK(cudaFuncGetAttributes(&attributes, stage));
  EXPECT(attributes.maxDynamicSharedSizeBytes == 100000 && attributes.ptxVersion == 90);
  stage<<<1, 1, 100000>>>(values);
  EXPECT(value_at(values) == 3);
  OK(cudaOccupancyMaxPotentialBlockSize(&blocks, &threads, add));
  EXPECT(blocks > 0 && threads == 1024);

  cudaLaunchAttribute wishes[2] = {};
  wishes[0].id = cudaLaunchAttributeClusterDimension;
  wishes[0].val.clusterDim = {16, 1, 1};
  wishes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  wishes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{32, 1, 0, nullptr, wishes, 2};
  EXPECT(cudaLaunchKernelEx(&config, cluster_size, values) == cudaErrorInvalidClusterSize);
  OK(cudaFuncSetAttribute(cluster_size, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  OK(cudaLaunchKernelEx(&config, cluster_size, values));
  EXPECT(value_at(values + 31) == 16);

  int* arrived = zeros();
  void* arguments[] = {&arrived};
  OK(cudaLaunchCooperativeKernel(meet, 40, 1, arguments));
  EXPECT(value_at(arrived) == 40);
  EXPECT(cudaLaunchCooperativeKernel(meet, 1 << 20, 1, arguments) ==
         cudaErrorCooperativeLaunchTooLarge);
}

void entry_points_and_reset() {
  decltype(&cuMemsetD32) fill = nullptr;
  cudaDriverEntryPointQueryResult found;
  OK(cudaGetDriverEntryPointByVersion("cuNoSuchThing", reinterpret_cast<void**>(&fill), 12000,
                                      cudaEnableDefault, &found));
  EXPECT(fill == nullptr && found == cudaDriverEntryPointSymbolNotFound);
  OK(cudaGetDriverEntryPointByVersion("cuMemsetD32", reinterpret_cast<void**>(&fill), 12000,
                                      cudaEnableDefault, &found));
  int* values = zeros();
  OK(fill(reinterpret_cast<CUdeviceptr>(values), 0x01020304, kCount));
  EXPECT(value_at(values + 63) == 0x01020304);

  OK(cudaDeviceReset());
  EXPECT(cudaFree(values) == cudaErrorInvalidValue);
  int result = 0;
  OK(cudaMemcpyFromSymbol(&result, total, sizeof result));
  EXPECT(result == 5);
}

int main() {
  device_and_errors();
  memory();
  variables();
  streams_and_graphs();
  launches();
  entry_points_and_reset();
  std::puts("done");
}
