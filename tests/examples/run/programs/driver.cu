// A program of the driver API. The first form prints what the kernel of target.cu wrote.
//
//   driver file|memory|library IMAGE
//   driver names
//   driver cublas LIBRARY
#include <dlfcn.h>
#include <fstream>
#include <iterator>
#include <string>

#include <cuda.h>

#include "expect.h"

template <class Function> Function* find(const char* library, const char* name) {
  void* const symbol = dlsym(dlopen(library, RTLD_NOW), name);
  EXPECT(symbol != nullptr);
  return reinterpret_cast<Function*>(symbol);
}

void check_names() {
  const auto get = find<decltype(cuGetProcAddress)>("libcuda.so", "cuGetProcAddress_v2");
  const auto symbol_for = [&](const char* name, int version, cuuint64_t flags) {
    void* address = nullptr;
    OK(get(name, &address, version, flags, nullptr));
    return address;
  };
  const auto named = [](const char* name) { return find<void>("libcuda.so.1", name); };
  EXPECT(symbol_for("cuMemAlloc", 12000, 0) == named("cuMemAlloc_v2"));
  EXPECT(symbol_for("cuCtxCreate", 11040, 0) == named("cuCtxCreate_v3"));
  EXPECT(symbol_for("cuLaunchKernel", 12000, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) ==
         named("cuLaunchKernel_ptsz"));
  EXPECT(named("cuLaunchKernel") != named("cuLaunchKernel_ptsz"));
  const char* name = nullptr;
  OK(cuGetErrorName(CUDA_ERROR_NOT_READY, &name));
  EXPECT(name == std::string("CUDA_ERROR_NOT_READY"));

  for (const int major : {12, 13}) {
    const std::string library = "libcudart.so." + std::to_string(major);
    void* const symbol =
        dlvsym(dlopen(library.c_str(), RTLD_NOW), "cudaRuntimeGetVersion", library.c_str());
    int version = 0;
    EXPECT(symbol != nullptr);
    OK(reinterpret_cast<int (*)(int*)>(symbol)(&version));
    EXPECT(version / 1000 == major);
  }
  // CUDA 12's cudaDeviceProp, with `major` and `multiProcessorCount`.
  alignas(8) int properties[1032 / 4];
  OK(find<int(void*, int)>("libcudart.so.12", "cudaGetDeviceProperties_v2")(properties, 0));
  EXPECT(properties[360 / 4] == 10 && properties[388 / 4] == 132);

  CUdeviceptr address = 0;
  OK(cuMemAlloc(&address, 4096));
  alignas(64) CUtensorMap map;
  const cuuint64_t dims[] = {256, 32}, strides[] = {128};
  const cuuint32_t steps[] = {1, 1};
  const auto encode = [&](cuuint32_t nibbles) {
    const cuuint32_t box[] = {nibbles, 8};
    return cuTensorMapEncodeTiled(
        &map, CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B, 2, reinterpret_cast<void*>(address), dims,
        strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_64B,
        CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  EXPECT(encode(128) == CUDA_SUCCESS && encode(256) == CUDA_ERROR_INVALID_VALUE);
}

void launch(const std::string& how, const char* path) {
  std::ifstream file(path);
  const std::string image(std::istreambuf_iterator<char>(file), {});
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  if (how == "library") {
    CUlibrary library = nullptr;
    OK(cuLibraryLoadData(&library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
    OK(cuLibraryEnumerateKernels(reinterpret_cast<CUkernel*>(&function), 1, library));
    OK(cuLibraryGetModule(&module, library));
  } else {
    OK(how == "file" ? cuModuleLoad(&module, path) : cuModuleLoadData(&module, image.c_str()));
    OK(cuModuleGetFunction(&function, module, "target"));
  }
  struct {
    CUdeviceptr out;
    int factor;
  } params{0, 10};
  CUdeviceptr offset = 0;
  OK(cuMemAlloc(&params.out, 32 * sizeof(int)));
  OK(cuModuleGetGlobal(&offset, nullptr, module, "offset"));
  OK(cuMemsetD32(offset, 1, 1));
  void* arguments[] = {&params.out, &params.factor};
  size_t bytes = sizeof params;
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &params, CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes,
                   CU_LAUNCH_PARAM_END};
  OK(cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, nullptr, how == "memory" ? nullptr : arguments,
                    how == "memory" ? extra : nullptr));
  int result = 0;
  OK(cuMemcpyDtoH(&result, params.out + 31 * sizeof(int), sizeof result));
  std::printf("%d\n", result);
}

int main(int /*argc*/, char** argv) {
  const std::string how = argv[1];
  CUdevice device = 0;
  CUcontext context = nullptr;
  OK(cuInit(0));
  OK(cuDeviceGet(&device, 0));
  OK(find<CUresult(CUcontext*, unsigned, CUdevice)>("libcuda.so.1", "cuCtxCreate_v2")(&context, 0,
                                                                                      device));
  if (how == "names") {
    check_names();
  } else if (void* handle = nullptr; how == "cublas") {
    OK(find<int(void**)>(argv[2], "cublasCreate_v2")(&handle));
  } else {
    launch(how, argv[2]);
  }
  OK(cuCtxDestroy(context));
  EXPECT(cuCtxSynchronize() == CUDA_ERROR_INVALID_CONTEXT);
}
