#include <algorithm>
#include <cstring>
#include <limits>

#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/sim/core/launch.h>
#include <tilepipe/runtime/sim/core/state.h>
#include <tilepipe/runtime/sim/seam.h>

namespace tilepipe::sim {
namespace {

class HostBody final : public KernelBody {
 public:
  explicit HostBody(const isa::detail::SimulatedKernel& kernel) : kernel_(kernel) {}

  void run_thread(Seam& seam, std::span<const u8> params, void* smem) override {
    kernel_.run(seam, params.data(), smem);
  }

 private:
  const isa::detail::SimulatedKernel& kernel_;
};

}  // namespace

void Launch::set_params(std::span<const u8> bytes) {
  params_bytes = bytes.size();
  params_storage.assign(ceil_div(params_bytes, sizeof(TensorMap)), {});
  std::ranges::copy(bytes, reinterpret_cast<u8*>(params_storage.data()));
}

absl::StatusOr<int> count_blocks(detail::Grid grid) {
  if (grid.blocks() <= std::numeric_limits<int>::max()) return static_cast<int>(grid.blocks());
  return bad_argument("the grid has %d blocks; the simulator takes fewer than 2^31", grid.blocks());
}

int blocks_per_sm(const BlockShape& shape, int smem_bytes,
                  const detail::Architecture& architecture) {
  constexpr int kReserved = kSmemStart;
  return std::min(shape.blocks_per_sm,
                  (architecture.smem_bytes + kReserved) / (smem_bytes + kReserved));
}

absl::StatusOr<detail::LoadedKernel> load_host_kernel(const detail::KernelImage& image,
                                                      const detail::Architecture& architecture,
                                                      int sms) {
  const isa::detail::KernelFacts& facts = image.simulated->facts;
  TILEPIPE_RETURN_IF_ERROR(detail::validate(image.name, facts, architecture));
  const int cluster = facts.shape.cluster;
  const int resident =
      sms * blocks_per_sm(facts.shape, facts.smem_bytes, architecture) / cluster * cluster;
  if (resident == 0) {
    return bad_argument("%s has clusters of %d blocks, which %d SMs cannot hold", image.name,
                        cluster, sms);
  }
  return detail::LoadedKernel{.name = image.name,
                              .facts = facts,
                              .resident_blocks = resident,
                              .code = image.owner,
                              .simulated = image.simulated};
}

absl::StatusOr<Launch> host_launch(const detail::LoadedKernel& kernel, detail::Grid grid,
                                   std::span<const u8> params) {
  Launch launch{kernel.name, kernel.facts.shape, kernel.facts.smem_bytes};
  TILEPIPE_ASSIGN_OR_RETURN(launch.blocks, count_blocks(grid));
  launch.set_params(params);
  launch.find_in_smem = kernel.simulated->find_in_smem;
  launch.make_body = [owner = kernel.code, &code = *kernel.simulated] {
    return std::make_unique<HostBody>(code);
  };
  return launch;
}

}  // namespace tilepipe::sim
