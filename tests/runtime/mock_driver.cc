// The definitions follow the real cuda.h, so the compiler checks each signature and gives each its
// versioned name.
#include "tests/runtime/mock_driver.h"

#include <cstdlib>
#include <cstring>
#include <string_view>

namespace tilepipe::testing {

MockGpu& mock_gpu() {
  static MockGpu gpu;
  return gpu;
}

}  // namespace tilepipe::testing

namespace {

using tilepipe::testing::mock_gpu;
using tilepipe::testing::MockGpu;

CUcontext primary_context() { return reinterpret_cast<CUcontext>(&mock_gpu()); }

void* host(CUdeviceptr address) { return tilepipe::bit_cast<void*>(address); }

// Does `work` unless the call is to fail, or the primary context is not alive and current.
template <class F> CUresult in_context(F work, std::string_view name = __builtin_FUNCTION()) {
  MockGpu& gpu = mock_gpu();
  if (gpu.context_users == 0 || gpu.current != primary_context()) {
    ++gpu.calls_outside_context;
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  const auto failure = gpu.failures.find(std::string(name.substr(0, name.find('_'))));
  if (failure != gpu.failures.end()) return failure->second;
  work();
  return CUDA_SUCCESS;
}

CUresult accept(std::string_view name = __builtin_FUNCTION()) {
  return in_context([] {}, name);
}

template <class T>
CUresult answer(T* result, T value, std::string_view name = __builtin_FUNCTION()) {
  return in_context([&] { *result = value; }, name);
}

template <class T>
CUresult create(T* object, size_t bytes = 1, std::string_view name = __builtin_FUNCTION()) {
  const auto work = [&] {
    *object = reinterpret_cast<T>(std::aligned_alloc(256, tilepipe::round_up<size_t>(bytes, 256)));
    ++mock_gpu().live_objects;
  };
  return in_context(work, name);
}

CUresult destroy(void* object) {
  return in_context([&] {
    std::free(object);
    --mock_gpu().live_objects;
  });
}

template <class T> CUresult set(T* result, T value) {
  *result = value;
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
// NVRTC asks for this, for a cache of its own, and crashes on a driver that lacks it.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuDriverGetVersion(int* version) { return set(version, mock_gpu().driver_version); }
CUresult cuGetErrorName(CUresult error, const char** name) {
  if (error == CUDA_ERROR_OUT_OF_MEMORY) return set(name, +"CUDA_ERROR_OUT_OF_MEMORY");
  if (error == CUDA_ERROR_LAUNCH_FAILED) return set(name, +"CUDA_ERROR_LAUNCH_FAILED");
  *name = nullptr;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) { return set(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return set(device, ordinal); }
CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  std::strncpy(name, "Mock GPU", length);
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return set(value, mock_gpu().major);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return set(value, 0);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return set(value, MockGpu::kSms);
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return set(value, MockGpu::kClockKhz);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  ++mock_gpu().context_users;
  return set(context, primary_context());
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  --mock_gpu().context_users;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return set(context, mock_gpu().current); }
CUresult cuCtxSetCurrent(CUcontext context) { return set(&mock_gpu().current, context); }
CUresult cuCtxSynchronize() { return accept(); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) { return create(address, bytes); }
CUresult cuMemFree(CUdeviceptr address) { return destroy(host(address)); }
CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned) { return create(pointer, bytes); }
CUresult cuMemFreeHost(void* pointer) { return destroy(pointer); }
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned) {
  return answer(address, reinterpret_cast<CUdeviceptr>(pointer));
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return in_context([&] { std::memcpy(host(to), from, bytes); });
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return in_context([&] { std::memcpy(to, host(from), bytes); });
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  return in_context([&] { std::memcpy(host(to), host(from), bytes); });
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream) {
  return in_context([&] { std::memset(host(to), value, bytes); });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* dims, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  if (reinterpret_cast<size_t>(map) % 64 != 0) return CUDA_ERROR_INVALID_VALUE;
  return in_context([&] {
    mock_gpu().map = {type,
                      address,
                      {dims, dims + rank},
                      {strides, strides + rank - 1},
                      {box, box + rank},
                      {steps, steps + rank},
                      interleave,
                      swizzle,
                      fill};
    std::memset(map, 0x5a, sizeof *map);
  });
}

// A stream's one byte says whether it is being captured.
CUresult cuStreamCreate(CUstream* stream, unsigned) {
  const CUresult result = create(stream);
  return result == CUDA_SUCCESS ? set(reinterpret_cast<bool*>(*stream), false) : result;
}
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuStreamSynchronize(CUstream) { return accept(); }
CUresult cuStreamWaitEvent(CUstream, CUevent, unsigned) { return accept(); }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return answer(reinterpret_cast<bool*>(stream), true);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *reinterpret_cast<bool*>(stream) = false;
  return create(graph);
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const bool active = stream != nullptr && *reinterpret_cast<bool*>(stream);
  return answer(status, active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuEventCreate(CUevent* event, unsigned) { return create(event); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventRecord(CUevent, CUstream) { return accept(); }
CUresult cuEventSynchronize(CUevent) { return accept(); }
CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) {
  return answer(milliseconds, 250.0F);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph, unsigned long long) {
  return create(executable);
}
CUresult cuGraphLaunch(CUgraphExec, CUstream) { return accept(); }
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return destroy(executable); }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  mock_gpu().image_start.assign(static_cast<const char*>(image), 4);
  return create(module);
}
CUresult cuModuleUnload(CUmodule module) { return destroy(module); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (std::string_view(name) != "tilepipe_kernel") return CUDA_ERROR_NOT_FOUND;
  return answer(function, reinterpret_cast<CUfunction>(module));
}
CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t*, CUmodule, const char* name) {
  const std::map<std::string_view, void*> variables{{"tilepipe_facts", &mock_gpu().facts},
                                                    {"tilepipe_probe", &mock_gpu().probe}};
  if (!variables.contains(name)) return CUDA_ERROR_NOT_FOUND;
  return answer(address, reinterpret_cast<CUdeviceptr>(variables.at(name)));
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute which, int value) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return answer(&mock_gpu().smem_limit, value);
}
CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig*) {
  return answer(count, MockGpu::kResidentClusters);
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count, CUfunction, int, size_t) {
  return answer(count, MockGpu::kBlocksPerSm);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void** arguments, void**) {
  return in_context([&] {
    MockGpu& gpu = mock_gpu();
    const auto* params = static_cast<const tilepipe::u8*>(arguments[0]);
    MockGpu::Launch launch{*config, {}, {params, params + gpu.facts.params_bytes}};
    for (unsigned i = 0; i < config->numAttrs; ++i) {
      launch.attributes[config->attrs[i].id] = config->attrs[i].value;
    }
    gpu.launches.push_back(launch);
    if (gpu.kernel) gpu.kernel();
  });
}
