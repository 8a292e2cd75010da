// The inputs and the launch of `EveryInstruction`.
#pragma once

#include <random>
#include <vector>

#include <tilepipe/runtime/device/kernel.h>

#include "tests/runtime/sim/hardware/every_instruction.h"
#include "tests/support/testing.h"

namespace tilepipe::testing {

template <class T> GlobalPtr<T> pointer_to(const DeviceTensor& tensor) {
  return {reinterpret_cast<u64>(tensor.view().data)};
}

// Sums of products of these are exact, even in fp8's narrow accumulator.
inline HostTensor small_integers(DType type, const Extents& shape, u32 seed) {
  std::mt19937 random(seed);
  HostTensor tensor = must(HostTensor::zeros(type, shape));
  for (i64 i = 0; i < tensor.size(); ++i) tensor.set(i, static_cast<int>(random() % 9) - 4);
  return tensor;
}

// The threads' logs, and then the tensors that TMA wrote.
inline absl::StatusOr<std::vector<HostTensor>> run_every_instruction(const DeviceContext& device,
                                                                     const Kernel& kernel) {
  using K = EveryInstruction;
  std::vector<DeviceTensor> outputs;
  outputs.push_back(
      must(device.upload(must(HostTensor::zeros(DType::kU32, {K::kThreads, K::kLogWords})))));
  const DeviceTensor scratch = must(device.allocate(DType::kU32, {K::kThreads, 4}));
  K::Params params{{}, pointer_to<u32>(outputs[0]), pointer_to<u32>(scratch)};
  for (int rank = 1; rank <= 5; ++rank) {
    outputs.push_back(must(device.upload(small_integers(DType::kI32, {4 << rank}, rank))));
    params.maps[rank - 1] = must(device.encode({.address = outputs.back().view().data,
                                                .dtype = DType::kU32,
                                                .rank = rank,
                                                .dims = {8, 2, 2, 2, 2},
                                                .stride_bytes = {32, 64, 128, 256},
                                                .box = {8, 2, 2, 2, 2}}));
  }
  TILEPIPE_RETURN_IF_ERROR(kernel.launch(device.stream(), K::kShape.cluster, params));
  std::vector<HostTensor> results;
  results.reserve(outputs.size());
  for (const DeviceTensor& output : outputs) results.push_back(must(output.download()));
  return results;
}

}  // namespace tilepipe::testing
