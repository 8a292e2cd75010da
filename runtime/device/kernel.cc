#include <algorithm>
#include <limits>
#include <map>
#include <mutex>
#include <typeindex>

#include <boost/core/demangle.hpp>

#include <tilepipe/runtime/device/kernel.h>

namespace tilepipe {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::type_index, std::pair<std::span<const u8>, std::span<const u8>>> cubins;
};

Registry& registry() {
  static Registry registry;
  return registry;
}

}  // namespace

int Kernel::persistent_blocks(int tiles) const {
  const int cluster = shape().cluster;
  return std::clamp(tiles, 0, loaded_->resident_blocks / cluster) * cluster;
}

absl::StatusOr<Kernel> Kernel::load(
    const DeviceContext& device, const std::string& key,
    absl::FunctionRef<absl::StatusOr<detail::KernelImage>()> build) {
  TILEPIPE_ASSIGN_OR_RETURN(auto loaded, detail::DeviceAccess::kernel(device, key, build));
  return Kernel(device, std::move(loaded));
}

absl::Status Kernel::launch_bytes(const Stream& stream, i64 blocks,
                                  std::span<const u8> params) const {
  if (stream.device() != device_)
    return bad_argument("%s was loaded on another device than the stream's", name());
  if (std::ssize(params) != loaded_->facts.params_bytes) {
    return bad_argument("the params are %d bytes, but those of %s are %d", params.size(), name(),
                        loaded_->facts.params_bytes);
  }
  if (blocks < 0 || blocks > std::numeric_limits<int>::max() || blocks % shape().cluster != 0) {
    return bad_argument("blocks is %d; %s needs a multiple of its cluster of %d, below 2^31",
                        blocks, name(), shape().cluster);
  }
  if (blocks == 0) return absl::OkStatus();
  return detail::DeviceAccess::backend(device_).launch(stream.native(), *loaded_,
                                                       static_cast<int>(blocks), params);
}

namespace detail {

bool register_cubins(const std::type_info& kernel, std::span<const u8> plain,
                     std::span<const u8> probed) {
  const std::lock_guard lock(registry().mutex);
  return registry().cubins.try_emplace(kernel, plain, probed).second;
}

absl::StatusOr<Kernel> load_compiled(const DeviceContext& device, const std::type_info& kernel,
                                     const isa::detail::SimulatedKernel& simulated) {
  return Kernel::load(
      device, absl::StrFormat("%p", &simulated), [&]() -> absl::StatusOr<KernelImage> {
        KernelImage image{.name = boost::core::demangle(kernel.name()), .simulated = &simulated};
        if (device.info().simulated) return image;
        const std::lock_guard lock(registry().mutex);
        const auto found = registry().cubins.find(kernel);
        if (found == registry().cubins.end()) {
          return absl::FailedPreconditionError(
              image.name +
              " was not compiled for a GPU: name it to tilepipe_add_kernels, "
              "and build with the CUDA Toolkit");
        }
        const std::span<const u8> cubin =
            device.info().probed ? found->second.second : found->second.first;
        if (cubin.empty()) {
          return absl::FailedPreconditionError(
              image.name +
              " was not compiled for debug mode: give tilepipe_add_kernels "
              "the option PROBED");
        }
        image.cubin.assign(cubin.begin(), cubin.end());
        return image;
      });
}

}  // namespace detail
}  // namespace tilepipe
