// The one device, and its one context.
#include <cstddef>
#include <cstring>
#include <cuda_runtime_api.h>

#include <tilepipe/runtime/sim/stand_ins/serve.h>

namespace tilepipe::sim::stand_ins {
namespace {

// Where cudaDeviceProp has an attribute in CUDA 12 and in 13, since one build serves both.
struct Property {
  CUdevice_attribute attribute;
  size_t bytes;
  size_t offset_in_12;
  size_t offset_in_13;
};

constexpr size_t kRemoved = 0;

// It does not compile if the Toolkit's own header disagrees.
consteval Property property(Property given, size_t offset) {
  if (offset != (CUDART_VERSION < 13000 ? given.offset_in_12 : given.offset_in_13)) throw offset;
  return given;
}

#define TILEPIPE_PROPERTY(field, WHICH, in_12, in_13)                                   \
  property({CU_DEVICE_ATTRIBUTE_##WHICH, sizeof(cudaDeviceProp{}.field), in_12, in_13}, \
           offsetof(cudaDeviceProp, field))
constexpr Property kProperties[] = {
    TILEPIPE_PROPERTY(sharedMemPerBlock, MAX_SHARED_MEMORY_PER_BLOCK, 296, 296),
    TILEPIPE_PROPERTY(regsPerBlock, MAX_REGISTERS_PER_BLOCK, 304, 304),
    TILEPIPE_PROPERTY(warpSize, WARP_SIZE, 308, 308),
    TILEPIPE_PROPERTY(memPitch, MAX_PITCH, 312, 312),
    TILEPIPE_PROPERTY(maxThreadsPerBlock, MAX_THREADS_PER_BLOCK, 320, 320),
    TILEPIPE_PROPERTY(maxThreadsDim[0], MAX_BLOCK_DIM_X, 324, 324),
    TILEPIPE_PROPERTY(maxThreadsDim[1], MAX_BLOCK_DIM_Y, 328, 328),
    TILEPIPE_PROPERTY(maxThreadsDim[2], MAX_BLOCK_DIM_Z, 332, 332),
    TILEPIPE_PROPERTY(maxGridSize[0], MAX_GRID_DIM_X, 336, 336),
    TILEPIPE_PROPERTY(maxGridSize[1], MAX_GRID_DIM_Y, 340, 340),
    TILEPIPE_PROPERTY(maxGridSize[2], MAX_GRID_DIM_Z, 344, 344),
    TILEPIPE_PROPERTY(totalConstMem, TOTAL_CONSTANT_MEMORY, 352, 352),
    TILEPIPE_PROPERTY(major, COMPUTE_CAPABILITY_MAJOR, 360, 360),
    TILEPIPE_PROPERTY(minor, COMPUTE_CAPABILITY_MINOR, 364, 364),
    TILEPIPE_PROPERTY(textureAlignment, TEXTURE_ALIGNMENT, 368, 368),
    TILEPIPE_PROPERTY(multiProcessorCount, MULTIPROCESSOR_COUNT, 388, 384),
    TILEPIPE_PROPERTY(canMapHostMemory, CAN_MAP_HOST_MEMORY, 400, 392),
    TILEPIPE_PROPERTY(concurrentKernels, CONCURRENT_KERNELS, 576, 560),
    TILEPIPE_PROPERTY(asyncEngineCount, ASYNC_ENGINE_COUNT, 600, 584),
    TILEPIPE_PROPERTY(unifiedAddressing, UNIFIED_ADDRESSING, 604, 588),
    TILEPIPE_PROPERTY(memoryBusWidth, GLOBAL_MEMORY_BUS_WIDTH, 612, 592),
    TILEPIPE_PROPERTY(l2CacheSize, L2_CACHE_SIZE, 616, 596),
    TILEPIPE_PROPERTY(maxThreadsPerMultiProcessor, MAX_THREADS_PER_MULTIPROCESSOR, 624, 604),
    TILEPIPE_PROPERTY(sharedMemPerMultiprocessor, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 640, 624),
    TILEPIPE_PROPERTY(regsPerMultiprocessor, MAX_REGISTERS_PER_MULTIPROCESSOR, 648, 632),
    TILEPIPE_PROPERTY(managedMemory, MANAGED_MEMORY, 652, 636),
    TILEPIPE_PROPERTY(concurrentManagedAccess, CONCURRENT_MANAGED_ACCESS, 676, 656),
    TILEPIPE_PROPERTY(cooperativeLaunch, COOPERATIVE_LAUNCH, 688, 668),
    TILEPIPE_PROPERTY(sharedMemPerBlockOptin, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 696, 672),
    TILEPIPE_PROPERTY(maxBlocksPerMultiProcessor, MAX_BLOCKS_PER_MULTIPROCESSOR, 712, 688),
    TILEPIPE_PROPERTY(reservedSharedMemPerBlock, RESERVED_SHARED_MEMORY_PER_BLOCK, 720, 696),
    TILEPIPE_PROPERTY(hostRegisterSupported, HOST_REGISTER_SUPPORTED, 728, 704),
    TILEPIPE_PROPERTY(memoryPoolsSupported, MEMORY_POOLS_SUPPORTED, 744, 720),
    TILEPIPE_PROPERTY(clusterLaunch, CLUSTER_LAUNCH, 772, 748),
    {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, sizeof(int), 348, kRemoved},
    {CU_DEVICE_ATTRIBUTE_GPU_OVERLAP, sizeof(int), 384, kRemoved},
    {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, sizeof(int), 608, kRemoved}};
#undef TILEPIPE_PROPERTY

CUresult require_device(int ordinal) {
  CUdevice device = 0;
  return cu().cuDeviceGet(&device, ordinal);
}

template <int Major> void get_properties(cudaDeviceProp* result, int device) {
  check(require_device(device));
  auto* const bytes = reinterpret_cast<u8*>(&pointee(result));
  std::memset(bytes, 0, Major == 12 ? 1032 : 1008);
  // Both versions start alike.
  check(cu().cuDeviceGetName(result->name, sizeof result->name, device));
  check(cu().cuDeviceTotalMem(&result->totalGlobalMem, device));
  for (const Property& each : kProperties) {
    const size_t offset = Major == 12 ? each.offset_in_12 : each.offset_in_13;
    int value = 0;
    check(cu().cuDeviceGetAttribute(&value, each.attribute, device));
    const i64 wide = value;
    if (offset != kRemoved) std::memcpy(bytes + offset, &wide, each.bytes);
  }
}

CUresult create_context(CUcontext* context, CUdevice device) {
  check(cu().cuDevicePrimaryCtxRetain(context, device));
  return cu().cuCtxPushCurrent(*context);
}

CUresult destroy_context(CUcontext context) {
  CUdevice device = 0;
  CUcontext current = nullptr;
  check(cu().cuCtxPushCurrent(context));
  check(cu().cuCtxGetDevice(&device));
  check(cu().cuCtxPopCurrent(nullptr));
  check(cu().cuCtxGetCurrent(&current));
  if (current == context) check(cu().cuCtxPopCurrent(nullptr));
  return cu().cuDevicePrimaryCtxRelease(device);
}

CUresult get_uuid(CUuuid* uuid, CUdevice device) {
  pointee(uuid) = {};
  return require_device(device);
}

void give_zero(int* value) { pointee(value) = 0; }

}  // namespace

TILEPIPE_SERVE(cuDeviceGetUuid, get_uuid)
TILEPIPE_SERVE(cuDeviceGetUuid_v2, get_uuid)
TILEPIPE_SERVE(cuDeviceComputeCapability, [](int* major, int* minor, CUdevice device) {
  pointee(minor) = 0;
  return cu().cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
})
TILEPIPE_SERVE(cuDevicePrimaryCtxRelease, kSameAs<&Api::cuDevicePrimaryCtxRelease>)
TILEPIPE_SERVE(cuDevicePrimaryCtxSetFlags_v2, ignore_hint)
TILEPIPE_SERVE(cuCtxCreate_v2, [](CUcontext* context, unsigned /*flags*/, CUdevice device) {
  return create_context(context, device);
})
TILEPIPE_SERVE(cuCtxCreate_v3,
               [](CUcontext* context, void* /*affinities*/, int /*count*/, unsigned /*flags*/,
                  CUdevice device) { return create_context(context, device); })
TILEPIPE_SERVE(cuCtxCreate_v4, [](CUcontext* context, void* /*params*/, unsigned /*flags*/,
                                  CUdevice device) { return create_context(context, device); })
TILEPIPE_SERVE(cuCtxDestroy, destroy_context)
TILEPIPE_SERVE(cuCtxDestroy_v2, destroy_context)
TILEPIPE_SERVE(cuCtxPushCurrent, kSameAs<&Api::cuCtxPushCurrent>)
TILEPIPE_SERVE(cuCtxPopCurrent, kSameAs<&Api::cuCtxPopCurrent>)
TILEPIPE_SERVE(cuCtxGetDevice_v2, kSameAs<&Api::cuCtxGetDevice>)
TILEPIPE_SERVE(cuCtxSynchronize_v2, kSameAs<&Api::cuCtxSynchronize>)
TILEPIPE_SERVE(cuCtxSetCacheConfig, ignore_hint)
TILEPIPE_SERVE(cuProfilerStart, ignore_hint)
TILEPIPE_SERVE(cuProfilerStop, ignore_hint)

TILEPIPE_SERVE(cudaGetDeviceCount, kSameAs<&Api::cuDeviceGetCount>)
TILEPIPE_SERVE(cudaGetDevice, give_zero)
TILEPIPE_SERVE(cudaSetDevice, require_device)
TILEPIPE_SERVE(cudaInitDevice, require_device)
TILEPIPE_SERVE(cudaChooseDevice, give_zero)
TILEPIPE_SERVE(cudaDeviceCanAccessPeer, give_zero)
TILEPIPE_SERVE(cudaGetDeviceFlags, give_zero)
TILEPIPE_SERVE(cudaSetDeviceFlags, ignore_hint)
TILEPIPE_SERVE(cudaGetDeviceProperties_v2, get_properties<12>)
TILEPIPE_SERVE(cudaGetDeviceProperties, get_properties<13>)
TILEPIPE_SERVE(cudaDeviceGetAttribute, kSameAs<&Api::cuDeviceGetAttribute>)
TILEPIPE_SERVE(cudaDeviceGetLimit, kSameAs<&Api::cuCtxGetLimit>)
TILEPIPE_SERVE(cudaDeviceSetLimit, kSameAs<&Api::cuCtxSetLimit>)
TILEPIPE_SERVE(cudaDeviceSetCacheConfig, ignore_hint)
TILEPIPE_SERVE(cudaDeviceSetSharedMemConfig, ignore_hint)
TILEPIPE_SERVE(cudaCtxResetPersistingL2Cache, ignore_hint)
TILEPIPE_SERVE(cudaDeviceSynchronize, kSameAs<&Api::cuCtxSynchronize>)
TILEPIPE_SERVE(cudaThreadSynchronize, kSameAs<&Api::cuCtxSynchronize>)
TILEPIPE_SERVE(cudaDeviceReset, [] {
  last_error() = 0;
  return cu().cuDevicePrimaryCtxReset(0);
})
TILEPIPE_SERVE(cudaDriverGetVersion, kSameAs<&Api::cuDriverGetVersion>)
TILEPIPE_SERVE(cudaProfilerStart, ignore_hint)
TILEPIPE_SERVE(cudaProfilerStop, ignore_hint)

}  // namespace tilepipe::sim::stand_ins
