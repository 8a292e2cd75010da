// A stand-in for libcuda.so.1. Its device memory is the host's, it runs no kernel, and it keeps
// what it was asked for a test to look at.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include <cuda.h>

#include <tilepipe/runtime/isa/backend.h>
#include <tilepipe/runtime/isa/probe_data.h>

namespace tilepipe::testing {

struct MockGpu {
  static constexpr int kSms = 132;
  static constexpr int kClockKhz = 1755000;
  static constexpr int kResidentClusters = 30;
  static constexpr int kBlocksPerSm = 3;

  struct Map {
    CUtensorMapDataType type;
    void* address;
    std::vector<cuuint64_t> dims;
    std::vector<cuuint64_t> strides;
    std::vector<cuuint32_t> box;
    std::vector<cuuint32_t> steps;
    CUtensorMapInterleave interleave;
    CUtensorMapSwizzle swizzle;
    CUtensorMapFloatOOBfill fill;
  };
  struct Launch {
    CUlaunchConfig config;
    std::map<CUlaunchAttributeID, CUlaunchAttributeValue> attributes;
    std::vector<u8> params;
  };

  // A test sets these.
  int driver_version = CUDA_VERSION;
  int major = 9;
  isa::detail::KernelFacts facts;            // Of every module.
  std::map<std::string, CUresult> failures;  // By the function's name, without a version suffix.
  std::function<void()> kernel;              // What a launch does.

  // The driver sets these.
  CUcontext current = nullptr;
  int context_users = 0;
  int live_objects = 0;
  int calls_outside_context = 0;
  int smem_limit = 0;
  std::string image_start;
  isa::detail::Probe probe{};
  Map map{};
  std::vector<Launch> launches;
};

MockGpu& mock_gpu();

}  // namespace tilepipe::testing
