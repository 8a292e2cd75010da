// A kernel and its launch, in the form that the simulator runs, whichever compiler made it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include <tilepipe/runtime/device/detail/architecture.h>
#include <tilepipe/runtime/device/detail/backend.h>
#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe::sim {

class Profiler;
class Seam;

// What the threads of one run of a launch execute.
class KernelBody {
 public:
  virtual ~KernelBody() = default;

  // On the thread's own fiber, which is dropped without unwinding after a fault.
  virtual void run_thread(Seam& seam, std::span<const u8> params, void* smem) = 0;
  // What each thread starts with, where the code says.
  virtual std::optional<int> registers() const { return std::nullopt; }
  // After the last thread.
  virtual void add_counts(Profiler& /*profiler*/) const {}
};

struct Launch {
  std::string name;
  BlockShape shape;
  int smem_bytes = 0;
  int blocks = 1;
  // Kernels may take `Params` to be aligned as a tensor map is.
  std::vector<TensorMap> params_storage = {};
  size_t params_bytes = 0;
  // A graph can run a launch many times, and each run has a body of its own.
  std::function<std::unique_ptr<KernelBody>()> make_body = {};
  isa::detail::SmemFinder find_in_smem = nullptr;  // PTX has no such names.
  // Not a tilepipe kernel: it gets PTX's own rules, warnings, and a list of all findings.
  bool foreign = false;

  void set_params(std::span<const u8> bytes);
  std::span<const u8> params() const {
    return {reinterpret_cast<const u8*>(params_storage.data()), params_bytes};
  }
};

absl::StatusOr<int> count_blocks(detail::Grid grid);

// How many blocks an SM holds. How many registers the compiler really uses is unknown here, so only
// the blocks that the kernel promises count.
int blocks_per_sm(const BlockShape& shape, int smem_bytes,
                  const detail::Architecture& architecture);

// Of a kernel that the host's compiler built.
absl::StatusOr<detail::LoadedKernel> load_host_kernel(const detail::KernelImage& image,
                                                      const detail::Architecture& architecture,
                                                      int sms);
absl::StatusOr<Launch> host_launch(const detail::LoadedKernel& kernel, detail::Grid grid,
                                   std::span<const u8> params);

}  // namespace tilepipe::sim
