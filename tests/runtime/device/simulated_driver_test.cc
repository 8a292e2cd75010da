// The rules that the simulated driver holds its callers to, as the CUDA Driver API states them.
#include <array>
#include <thread>

#include <tilepipe/runtime/sim/driver/card.h>

#include "tests/support/ptx.h"

#define CHECK_GIVES(call, error) CHECK_EQ(cu.call, CUDA_ERROR_##error)
#define REQUIRE_SUCCESS(call) REQUIRE_EQ(cu.call, CUDA_SUCCESS)

namespace tilepipe::testing {
namespace {

struct Context {
  Context() {
    REQUIRE_SUCCESS(cuDevicePrimaryCtxRetain(&context, card->ordinal));
    REQUIRE_SUCCESS(cuCtxSetCurrent(context));
    REQUIRE_SUCCESS(cuMemAlloc(&buffer, 256));
    REQUIRE_SUCCESS(cuEventCreate(&event, 0));
    REQUIRE_SUCCESS(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    REQUIRE_SUCCESS(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
  }

  void begin(CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) const {
    REQUIRE_SUCCESS(cuStreamBeginCapture(stream, mode));
  }
  CUresult end() { return cu.cuStreamEndCapture(stream, &graph); }
  CUresult on_another_thread(absl::FunctionRef<CUresult()> call) const {
    CUresult result = CUDA_SUCCESS;
    std::thread([&] {
      result = cu.cuCtxSetCurrent(context) == CUDA_SUCCESS ? call() : CUDA_ERROR_UNKNOWN;
    }).join();
    return result;
  }

  const detail::Driver& cu = sim::driver::simulated_driver();
  std::shared_ptr<sim::driver::Card> card =
      sim::driver::Card::install(detail::kArchitectures[0], {});
  CUcontext context = nullptr;
  CUdeviceptr buffer = 0;
  CUevent event = nullptr;
  CUstream stream = nullptr;
  CUstream other = nullptr;
  CUgraph graph = nullptr;
};

TEST_CASE_FIXTURE(Context, "a call needs a current context, and handles of that context") {
  const Context second;
  CHECK_GIVES(cuStreamSynchronize(stream), INVALID_HANDLE);
  CHECK_GIVES(cuMemFree(buffer), INVALID_VALUE);
  REQUIRE_SUCCESS(cuCtxSetCurrent(nullptr));
  CHECK_GIVES(cuMemAlloc(&buffer, 1), INVALID_CONTEXT);
  REQUIRE_SUCCESS(cuCtxSetCurrent(context));
  CHECK_GIVES(cuMemsetD8Async(buffer + 1, 0, 256, stream), INVALID_VALUE);
  REQUIRE_SUCCESS(cuStreamDestroy(stream));
  CHECK_GIVES(cuStreamSynchronize(stream), INVALID_HANDLE);
  REQUIRE_SUCCESS(cuDevicePrimaryCtxRelease(card->ordinal));
  CHECK_GIVES(cuCtxSynchronize(), CONTEXT_IS_DESTROYED);
}

TEST_CASE_FIXTURE(Context, "a capture's mode says whose allocations break it") {
  const auto allocate = [&] { return cu.cuMemAlloc(&buffer, 1); };
  for (const auto mode : {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
                          CU_STREAM_CAPTURE_MODE_RELAXED}) {
    for (const bool elsewhere : {false, true}) {
      const bool breaks = mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
                          (mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL && !elsewhere);
      begin(mode);
      CHECK_EQ(elsewhere ? on_another_thread(allocate) : allocate(),
               breaks ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS);
      CHECK_EQ(end(), breaks ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS);
    }
  }
}

TEST_CASE_FIXTURE(Context, "the host may not wait for captured work, in any mode") {
  const auto check_breaks = [&](CUresult expected, absl::FunctionRef<CUresult()> call) {
    begin(CU_STREAM_CAPTURE_MODE_RELAXED);
    REQUIRE_SUCCESS(cuEventRecord(event, stream));
    CHECK_EQ(on_another_thread(call), expected);
    CHECK_GIVES(cuMemsetD8Async(buffer, 0, 1, stream), STREAM_CAPTURE_INVALIDATED);
    CHECK_EQ(end(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  };
  check_breaks(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&] { return cu.cuCtxSynchronize(); });
  check_breaks(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
               [&] { return cu.cuStreamSynchronize(stream); });
  check_breaks(CUDA_ERROR_CAPTURED_EVENT, [&] { return cu.cuEventSynchronize(event); });
}

TEST_CASE_FIXTURE(Context, "a capture forks and joins only through its own events") {
  const auto fork = [&] {
    begin();
    REQUIRE_SUCCESS(cuEventRecord(event, stream));
    REQUIRE_SUCCESS(cuStreamWaitEvent(other, event, 0));
    REQUIRE_SUCCESS(cuMemsetD8Async(buffer, 5, 1, other));
  };
  fork();
  CHECK_EQ(end(), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  fork();
  CHECK_GIVES(cuStreamEndCapture(other, &graph), STREAM_CAPTURE_UNMATCHED);
  CHECK_EQ(on_another_thread([&] { return end(); }), CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);

  fork();
  REQUIRE_SUCCESS(cuEventRecord(event, other));
  REQUIRE_SUCCESS(cuStreamWaitEvent(stream, event, 0));
  REQUIRE_EQ(end(), CUDA_SUCCESS);
  CUgraphExec executable = nullptr;
  REQUIRE_SUCCESS(cuGraphInstantiateWithFlags(&executable, graph, 0));
  REQUIRE_SUCCESS(cuGraphLaunch(executable, stream));
  u8 byte = 0;
  REQUIRE_SUCCESS(cuMemcpyDtoHAsync(&byte, buffer, 1, stream));
  CHECK_EQ(byte, 5);

  REQUIRE_SUCCESS(cuEventRecord(event, other));
  begin();
  CHECK_GIVES(cuStreamWaitEvent(stream, event, 0), STREAM_CAPTURE_ISOLATION);
  REQUIRE_SUCCESS(cuStreamBeginCapture(other, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CHECK_EQ(end(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  begin();
  REQUIRE_SUCCESS(cuEventRecord(event, other));
  CHECK_GIVES(cuStreamWaitEvent(stream, event, 0), STREAM_CAPTURE_MERGE);
}

TEST_CASE_FIXTURE(Context, "the default stream is ordered with blocking streams alone") {
  CHECK_GIVES(cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL),
              STREAM_CAPTURE_UNSUPPORTED);
  REQUIRE_SUCCESS(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
  for (const CUstream each : {stream, CUstream{}, stream})
    REQUIRE_SUCCESS(cuMemsetD8Async(buffer, 0, 1, each));
  CHECK_GIVES(cuMemsetD8Async(buffer, 0, 1, other), LAUNCH_FAILED);
  begin();
  CHECK_GIVES(cuMemsetD8Async(buffer, 0, 1, nullptr), STREAM_CAPTURE_IMPLICIT);
}

TEST_CASE_FIXTURE(Context, "a launch must fit the card, and what its kernel was compiled for") {
  CUmodule module = nullptr;
  const auto load = [&](const char* target) {
    return cu.cuModuleLoadData(
        &module, absl::StrFormat(
                     ".version 8.7 .target %s .address_size 64 .entry k() .maxntid 64 {}", target)
                     .c_str());
  };
  CHECK_EQ(load("sm_100a"), CUDA_ERROR_NO_BINARY_FOR_GPU);
  CHECK_EQ(load("{"), CUDA_ERROR_INVALID_PTX);
  REQUIRE_EQ(load("sm_80"), CUDA_SUCCESS);
  CUfunction function = nullptr;
  CHECK_GIVES(cuModuleGetFunction(&function, module, "other"), NOT_FOUND);
  REQUIRE_SUCCESS(cuModuleGetFunction(&function, module, "k"));
  const auto launch = [&](unsigned rows, unsigned threads, unsigned shared_bytes,
                          unsigned cluster) {
    CUlaunchAttribute attribute{};
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {cluster, 1, 1};
    const CUlaunchConfig config{2, rows, 1, threads, 1, 1, shared_bytes, stream, &attribute, 1};
    return cu.cuLaunchKernelEx(&config, function, nullptr, nullptr);
  };
  CHECK_EQ(launch(1, 64, 49152, 2), CUDA_SUCCESS);
  CHECK_EQ(launch(0, 64, 0, 1), CUDA_ERROR_INVALID_VALUE);
  CHECK_EQ(launch(65536, 64, 0, 1), CUDA_ERROR_INVALID_VALUE);
  CHECK_EQ(launch(1, 65, 0, 1), CUDA_ERROR_INVALID_VALUE);
  CHECK_EQ(launch(1, 64, 0, 4), CUDA_ERROR_INVALID_CLUSTER_SIZE);
  CHECK_EQ(launch(1, 64, 49153, 1), CUDA_ERROR_INVALID_VALUE);
  CHECK_GIVES(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                 kMaxSmemBytes + 1),
              INVALID_VALUE);
  REQUIRE_SUCCESS(
      cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 49153));
  CHECK_EQ(launch(1, 64, 49153, 1), CUDA_SUCCESS);
  REQUIRE_SUCCESS(cuModuleUnload(module));
  CHECK_EQ(launch(1, 64, 0, 1), CUDA_ERROR_INVALID_HANDLE);
}

TEST_CASE_FIXTURE(Context, "a tensor map must be one that the card can use") {
  const auto encode = [&](cuuint64_t stride, CUtensorMapDataType type) {
    CUtensorMap map;
    const std::array<cuuint64_t, 2> dims{128, 2};
    const std::array<cuuint32_t, 2> box{128, 2};
    const std::array<cuuint32_t, 2> steps{1, 1};
    return cu.cuTensorMapEncodeTiled(&map, type, 2, bit_cast<void*>(buffer), dims.data(), &stride,
                                     box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                     CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CHECK_EQ(encode(128, CU_TENSOR_MAP_DATA_TYPE_UINT8), CUDA_SUCCESS);
  CHECK_EQ(encode(136, CU_TENSOR_MAP_DATA_TYPE_UINT8), CUDA_ERROR_INVALID_VALUE);
  CHECK_EQ(encode(128, CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B), CUDA_ERROR_INVALID_VALUE);
}

}  // namespace
}  // namespace tilepipe::testing
