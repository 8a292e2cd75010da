// Runs a lambda as the kernel of one simulated block, which so can use the test's own variables.
#pragma once

#include <functional>
#include <span>
#include <string>

#include <tilepipe/pipeline/barrier.h>
#include <tilepipe/pipeline/smem.h>
#include <tilepipe/runtime/device/kernel.h>
#include <tilepipe/runtime/isa/isa.h>

#include "tests/support/testing.h"

namespace tilepipe::testing {

struct Script {
  struct alignas(1024) Smem {
    SMemArray<u8, 48 * 1024>::Storage bytes;
    SharedMemBarrier barrier;
    SMemArray<u32, 1>::Storage word;
  };
  struct Params {
    TensorMap map;
    const std::function<void(const Params&, Smem&)>* body;
  };
  static constexpr BlockShape kShape{};
  static constexpr u32 kFirstByte = 1024;  // The shared address of `bytes`.

  static void run(const Params& p, Smem& smem) { (*p.body)(p, smem); }

  // Every thread calls it, and the bytes are then ready for any instruction.
  static void write(u32 address, std::span<const u8> bytes) {
    for (int i = isa::thread_index(); i < std::ssize(bytes); i += kShape.threads)
      (SharedPtr<u8>{address} + i).store(bytes[i]);
    isa::fence_proxy_async();
    isa::sync_block();
  }
};

inline DeviceContext simulated(const std::string& name) {
  return must(DeviceContext::open("sim:" + name, {.sms = 1}));
}

inline absl::Status run_script(
    const DeviceContext& device,
    const std::function<void(const Script::Params&, Script::Smem&)>& body,
    const TensorMap& map = {}) {
  return must(load_kernel<Script>(device)).launch(device.stream(), 1, Script::Params{map, &body});
}

}  // namespace tilepipe::testing
