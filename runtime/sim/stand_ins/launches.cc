// Launches, functions' attributes and occupancy.
#include <algorithm>
#include <array>
#include <driver_types.h>
#include <limits>

#include <tilepipe/runtime/sim/stand_ins/registry.h>

namespace tilepipe::sim::stand_ins {
namespace {

static_assert(sizeof(cudaLaunchAttribute) == sizeof(CUlaunchAttribute));

CUlaunchConfig config_of(const cudaLaunchConfig_t& config) {
  const auto shared_bytes = static_cast<unsigned>(
      std::min<size_t>(config.dynamicSmemBytes, std::numeric_limits<unsigned>::max()));
  return {config.gridDim.x,  config.gridDim.y,  config.gridDim.z,
          config.blockDim.x, config.blockDim.y, config.blockDim.z,
          shared_bytes,      config.stream,     reinterpret_cast<CUlaunchAttribute*>(config.attrs),
          config.numAttrs};
}

CUresult launch(CUlaunchConfig config, bool cooperative, CUfunction function, void** arguments,
                void** extra = nullptr) {
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
  attribute.value.cooperative = cooperative ? 1 : 0;
  config.attrs = &attribute;
  config.numAttrs = 1;
  return cu().cuLaunchKernelEx(&config, function, arguments, extra);
}

template <bool Cooperative>
CUresult launch_by_driver(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, CUstream stream, void** arguments, void** extra) {
  // A cooperative launch has no `extra`.
  return launch(
      {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, nullptr, 0},
      Cooperative, function, arguments, Cooperative ? nullptr : extra);
}

template <bool Cooperative>
CUresult launch_by_runtime(const void* kernel, dim3 grid, dim3 block, void** arguments,
                           size_t shared_bytes, CUstream stream) {
  return launch(config_of({grid, block, shared_bytes, stream, nullptr, 0}), Cooperative,
                function_of(kernel), arguments);
}

// What stands between <<< and >>>. A launch's arguments may make launches of their own.
struct Chevrons {
  std::array<cudaLaunchConfig_t, 16> stack;
  size_t depth = 0;
};
thread_local Chevrons chevrons;

int attribute_of(CUfunction function, CUfunction_attribute which) {
  int value = 0;
  check(cu().cuFuncGetAttribute(&value, which, function));
  return value;
}

void get_attributes(cudaFuncAttributes* result, const void* kernel) {
  CUfunction function = function_of(kernel);
  cudaFuncAttributes& all = pointee(result) = {};
#define TILEPIPE_GET(field, WHICH) all.field = attribute_of(function, CU_FUNC_ATTRIBUTE_##WHICH)
  TILEPIPE_GET(sharedSizeBytes, SHARED_SIZE_BYTES);
  TILEPIPE_GET(localSizeBytes, LOCAL_SIZE_BYTES);
  TILEPIPE_GET(maxThreadsPerBlock, MAX_THREADS_PER_BLOCK);
  TILEPIPE_GET(numRegs, NUM_REGS);
  TILEPIPE_GET(ptxVersion, PTX_VERSION);
  TILEPIPE_GET(binaryVersion, BINARY_VERSION);
  TILEPIPE_GET(maxDynamicSharedSizeBytes, MAX_DYNAMIC_SHARED_SIZE_BYTES);
  TILEPIPE_GET(preferredShmemCarveout, PREFERRED_SHARED_MEMORY_CARVEOUT);
  TILEPIPE_GET(clusterDimMustBeSet, CLUSTER_SIZE_MUST_BE_SET);
  TILEPIPE_GET(requiredClusterWidth, REQUIRED_CLUSTER_WIDTH);
  TILEPIPE_GET(requiredClusterHeight, REQUIRED_CLUSTER_HEIGHT);
  TILEPIPE_GET(requiredClusterDepth, REQUIRED_CLUSTER_DEPTH);
  TILEPIPE_GET(clusterSchedulingPolicyPreference, CLUSTER_SCHEDULING_POLICY_PREFERENCE);
  TILEPIPE_GET(nonPortableClusterSizeAllowed, NON_PORTABLE_CLUSTER_SIZE_ALLOWED);
#undef TILEPIPE_GET
}

CUresult count_resident_blocks(int* count, const void* kernel, int threads, size_t shared_bytes) {
  return cu().cuOccupancyMaxActiveBlocksPerMultiprocessor(count, function_of(kernel), threads,
                                                          shared_bytes);
}

// The largest block of those that put the most threads on an SM.
void choose_block(int* blocks, int* threads, CUfunction function, CUoccupancyB2DSize bytes_for,
                  size_t shared_bytes, int limit) {
  const int most = attribute_of(function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  int sms = 0;
  check(cu().cuDeviceGetAttribute(&sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
  pointee(blocks) = pointee(threads) = 0;
  for (int size = limit > 0 ? std::min(limit, most) : most; size > 0;
       size = (size - 1) / kWarpThreads * kWarpThreads) {
    int count = 0;
    check(count_resident_blocks(&count, function, size,
                                bytes_for == nullptr ? shared_bytes : bytes_for(size)));
    if (sms * count * size <= *blocks * *threads) continue;
    *blocks = sms * count;
    *threads = size;
  }
}

}  // namespace

TILEPIPE_SERVE(cuLaunchKernel, launch_by_driver<false>)
TILEPIPE_SERVE(cuLaunchCooperativeKernel, launch_by_driver<true>)
TILEPIPE_SERVE(cuFuncSetCacheConfig, ignore_hint)
TILEPIPE_SERVE(cuKernelSetCacheConfig, ignore_hint)
TILEPIPE_SERVE(cuKernelGetName, kSameAs<&Api::cuFuncGetName>)
TILEPIPE_SERVE(cuKernelGetParamInfo, kSameAs<&Api::cuFuncGetParamInfo>)
TILEPIPE_SERVE(cuKernelGetAttribute, kSameAs<&Api::cuFuncGetAttribute>)
TILEPIPE_SERVE(cuKernelSetAttribute, [](CUfunction_attribute which, int value, CUfunction kernel) {
  return cu().cuFuncSetAttribute(kernel, which, value);
})
TILEPIPE_SERVE(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, count_resident_blocks)
TILEPIPE_SERVE(cuOccupancyMaxPotentialBlockSize, choose_block)
TILEPIPE_SERVE(cuOccupancyMaxPotentialBlockSizeWithFlags, choose_block)

TILEPIPE_EXPORT(__cudaPushCallConfiguration, [](dim3 grid, dim3 block, size_t shared_bytes,
                                                CUstream stream) {
  if (chevrons.depth == chevrons.stack.size())
    give_up("the program nests over 16 launches in each other's arguments");
  chevrons.stack[chevrons.depth++] = {grid, block, shared_bytes, stream, nullptr, 0};
  return 0U;
})
TILEPIPE_EXPORT(__cudaPopCallConfiguration,
                [](dim3* grid, dim3* block, size_t* shared_bytes, CUstream* stream) {
                  if (chevrons.depth == 0) return last_error() = cudaErrorMissingConfiguration;
                  const cudaLaunchConfig_t& config = chevrons.stack[--chevrons.depth];
                  *grid = config.gridDim;
                  *block = config.blockDim;
                  *shared_bytes = config.dynamicSmemBytes;
                  *stream = config.stream;
                  return 0;
                })
// nvcc's code keeps this handle and only launches it, so the host's address can serve.
TILEPIPE_EXPORT(__cudaGetKernel, [](const void** handle, const void* kernel) {
  *handle = kernel;
  return 0;
})
TILEPIPE_SERVE(__cudaLaunchKernel, launch_by_runtime<false>)
TILEPIPE_SERVE(cudaLaunchKernel, launch_by_runtime<false>)
TILEPIPE_SERVE(cudaLaunchCooperativeKernel, launch_by_runtime<true>)
TILEPIPE_SERVE(cudaLaunchKernelExC,
               [](const cudaLaunchConfig_t* given, const void* kernel, void** arguments) {
                 const CUlaunchConfig config = config_of(pointee(given));
                 return cu().cuLaunchKernelEx(&config, function_of(kernel), arguments, nullptr);
               })

TILEPIPE_SERVE(cudaGetKernel, [](CUfunction* handle, const void* kernel) {
  pointee(handle) = function_of(kernel);
})
TILEPIPE_SERVE(cudaGetFuncBySymbol, [](CUfunction* function, const void* kernel) {
  return cu().cuKernelGetFunction(function, bit_cast<CUkernel>(function_of(kernel)));
})
TILEPIPE_SERVE(cudaFuncGetName, [](const char** name, const void* kernel) {
  return cu().cuFuncGetName(name, function_of(kernel));
})
TILEPIPE_SERVE(cudaFuncGetParamInfo,
               [](const void* kernel, size_t index, size_t* offset, size_t* bytes) {
                 return cu().cuFuncGetParamInfo(function_of(kernel), index, offset, bytes);
               })
TILEPIPE_SERVE(cudaFuncGetAttributes, get_attributes)
TILEPIPE_SERVE(cudaFuncSetAttribute, [](const void* kernel, CUfunction_attribute which, int value) {
  return cu().cuFuncSetAttribute(function_of(kernel), which, value);
})
TILEPIPE_SERVE(cudaKernelSetAttributeForDevice, kSameAs<&Api::cuFuncSetAttribute>)
TILEPIPE_SERVE(cudaFuncSetCacheConfig, ignore_hint)
TILEPIPE_SERVE(cudaFuncSetSharedMemConfig, ignore_hint)
TILEPIPE_SERVE(cudaOccupancyMaxActiveBlocksPerMultiprocessor, count_resident_blocks)
TILEPIPE_SERVE(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, count_resident_blocks)
TILEPIPE_SERVE(cudaOccupancyMaxActiveClusters,
               [](int* count, const void* kernel, const cudaLaunchConfig_t* given) {
                 const CUlaunchConfig config = config_of(pointee(given));
                 return cu().cuOccupancyMaxActiveClusters(count, function_of(kernel), &config);
               })
TILEPIPE_SERVE(cudaOccupancyMaxPotentialClusterSize, [](int* blocks, const void* kernel,
                                                        const cudaLaunchConfig_t* given) {
  const CUlaunchConfig config = config_of(pointee(given));
  return cu().cuOccupancyMaxPotentialClusterSize(blocks, function_of(kernel), &config);
})

}  // namespace tilepipe::sim::stand_ins
