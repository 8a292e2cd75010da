// Runs a record's instruction in a kernel on the simulator.
#pragma once

#include <span>

#include <absl/functional/function_ref.h>

#include <tilepipe/runtime/device/kernel.h>
#include <tilepipe/runtime/isa/isa.h>

#include "tests/runtime/sim/hardware/record.h"

namespace tilepipe::testing {

// Each returns the simulator's report, or a sentence if its outputs are not the card's.
absl::Status replay_wgmma(const DeviceContext& device, const Record& record);
absl::Status replay_mma(const DeviceContext& device, const Record& record);
absl::Status replay_cvt(const DeviceContext& device, const Record& record);
absl::Status replay_tma(const DeviceContext& device, const Record& record);
absl::Status replay_encode(const DeviceContext& device, const Record& record);
absl::Status replay_matrix(const DeviceContext& device, const Record& record);
absl::Status replay_mbarrier(const DeviceContext& device, const Record& record);

// A card's result `d` for c + a . b, all as the bits of f32.
struct DotProduct {
  u32 d = 0;
  u32 c = 0;
  std::vector<u32> a;
  std::vector<u32> b;
};
// What wgmma gives for each.
std::vector<u32> replay_dots(const DeviceContext& device, DType type,
                             std::span<const DotProduct> dots);

// Against the record's blob `key`, or the hash that stands in for it.
absl::Status compare(const Record& record, const std::string& key, std::span<const u8> simulated);

inline std::span<const u8> bytes_of(const std::vector<u32>& words) {
  return {reinterpret_cast<const u8*>(words.data()), 4 * words.size()};
}

// A kernel whose body is a function of the test, since a record's shapes and types are known only
// at run time. The body's captures stand for the threads' registers.
template <int Threads, int Cluster = 1, int SmemBytes = 32768> struct Scripted {
  using Body = absl::FunctionRef<void(SharedPtr<u8> smem, const TensorMap& map)>;
  struct Params {
    TensorMap map;
    const Body* body;
  };
  struct Smem {
    alignas(1024) u8 bytes[SmemBytes];
  };
  static constexpr BlockShape kShape{.threads = Threads, .cluster = Cluster};

  static void run(const Params& p, Smem& smem) {
    (*p.body)({isa::shared_address(smem.bytes)}, p.map);
  }

  static absl::Status launch(const DeviceContext& device, Body body, const TensorMap& map = {}) {
    return must(load_kernel<Scripted>(device)).launch(device.stream(), Cluster, Params{map, &body});
  }
};

// The block's first warp copies whole 16-byte pieces to and from shared memory.
inline void write_shared(SharedPtr<u8> to, std::span<const u8> bytes) {
  if (isa::thread_index() >= kWarpThreads) return;
  for (int at = 16 * isa::lane_index(); at < std::ssize(bytes); at += 16 * kWarpThreads) {
    Vector<u8, 16> piece{};
    std::memcpy(&piece, &bytes[at], std::min(sizeof piece, bytes.size() - at));
    (to + at).store(piece);
  }
}

inline void read_shared(std::span<u8> bytes, SharedPtr<u8> from) {
  if (isa::thread_index() >= kWarpThreads) return;
  for (int at = 16 * isa::lane_index(); at < std::ssize(bytes); at += 16 * kWarpThreads) {
    const Vector<u8, 16> piece = (from + at).load<16>();
    std::memcpy(&bytes[at], &piece, std::min(sizeof piece, bytes.size() - at));
  }
}

}  // namespace tilepipe::testing
