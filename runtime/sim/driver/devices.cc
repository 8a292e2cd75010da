// What a card says of itself.
#include <algorithm>

#include <tilepipe/runtime/sim/driver/card.h>

namespace tilepipe::sim::driver {
namespace {

constexpr int kClockKhz = 1'000'000;
constexpr int kReservedSharedBytes = kSmemStart;

// The figures of the memory system are an H100's, for programs that size their work by them.
int attribute_of(const Card& card, CUdevice_attribute which) {
  const detail::Architecture& architecture = card.gpu.architecture();
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return architecture.major;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return card.gpu.options().sms;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return kClockKhz;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return kWarpThreads;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return kMaxBlockThreads;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return static_cast<int>(kMaxBlock.at(which - CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X));
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return static_cast<int>(kMaxGrid.at(which - CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X));
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return kDefaultSharedBytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return architecture.smem_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return architecture.smem_bytes + kReservedSharedBytes;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return kReservedSharedBytes;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return architecture.threads_per_sm;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return architecture.blocks_per_sm;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return kRegistersPerSm;
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: return 64 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH: return std::numeric_limits<int>::max();
    case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: return 512;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_GPU_OVERLAP:
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED: return 1;
    default:
      // The others are features that the card lacks, and the limits of those.
      if (which < 1)
        refuse(CUDA_ERROR_INVALID_VALUE, "there is no attribute %d", static_cast<int>(which));
      return 0;
  }
}

}  // namespace

size_t Card::memory_bytes() const {
  const int major = gpu.architecture().major;
  return size_t{major == 9 ? 80U : major == 10 ? 180U : 32U} << 30;
}

void add_device_functions(Api& driver) {
  driver.cuDeviceGet = [](CUdevice* device, int ordinal) {
    return on_device(ordinal, [&](Card& card) { pointee(device) = card.ordinal; });
  };
  driver.cuDeviceGetName = [](char* name, int length, CUdevice device) {
    return on_device(device, [&](Card& card) {
      absl::SNPrintF(&pointee(name), std::max(length, 0), "%s",
                     card.gpu.architecture().interpreter);
    });
  };
  driver.cuDeviceGetAttribute = [](int* value, CUdevice_attribute which, CUdevice device) {
    return on_device(device, [&](Card& card) { pointee(value) = attribute_of(card, which); });
  };
  driver.cuDeviceTotalMem = [](size_t* bytes, CUdevice device) {
    return on_device(device, [&](Card& card) { pointee(bytes) = card.memory_bytes(); });
  };
}

}  // namespace tilepipe::sim::driver
