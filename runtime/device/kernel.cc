#include <algorithm>
#include <limits>
#include <map>
#include <mutex>
#include <typeindex>

#include <absl/container/inlined_vector.h>
#include <boost/core/demangle.hpp>

#include <tilepipe/runtime/device/detail/digest.h>
#include <tilepipe/runtime/device/kernel.h>

namespace tilepipe {
namespace {

constexpr i64 kMaxGridX = std::numeric_limits<int>::max();
constexpr i64 kMaxGridY = 65535;  // And z.
constexpr i64 kLeanRowThreads = i64{1} << 24;
constexpr i64 kMaxItems = i64{1} << 62;  // So that no index overflows as it steps past the end.

struct Registry {
  std::mutex mutex;
  std::map<std::type_index, std::vector<detail::EmbeddedCode>> builds;
};

Registry& registry() {
  static Registry registry;
  return registry;
}

absl::StatusOr<std::span<const u8>> embedded_code(const std::type_info& kernel,
                                                  const std::string& name,
                                                  const DeviceInfo& device) {
  const std::lock_guard lock(registry().mutex);
  const std::vector<detail::EmbeddedCode>& builds = registry().builds[kernel];
  bool has_arch = false;
  for (const detail::EmbeddedCode& build : builds) {
    if (build.arch != device.arch) continue;
    if (build.probed == device.probed) return device.ptx ? build.ptx : build.cubin;
    has_arch = true;
  }
  return absl::FailedPreconditionError(
      name + " was not compiled for " +
      (builds.empty() ? "a GPU: name it to tilepipe_add_kernels, and build with the CUDA Toolkit"
       : has_arch     ? "debug mode: give tilepipe_add_kernels the option PROBED"
                      : device.arch + ": add that to the ARCHITECTURES of tilepipe_add_kernels"));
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

absl::Status Kernel::check_launch(const Stream& stream, std::span<const u8> params,
                                  bool items) const {
  if (stream.device() != device_)
    return bad_argument("%s was loaded on another device than the stream's", name());
  if (items != per_item()) {
    return bad_argument("%s is %s per-item kernel; use %s", name(), items ? "no" : "a",
                        items ? "launch" : "launch_items");
  }
  const int bytes = items ? loaded_->facts.items.params_bytes : loaded_->facts.params_bytes;
  if (std::ssize(params) == bytes) return absl::OkStatus();
  return bad_argument("the params are %d bytes, but those of %s are %d", params.size(), name(),
                      bytes);
}

absl::Status Kernel::launch_bytes(const Stream& stream, i64 blocks,
                                  std::span<const u8> params) const {
  TILEPIPE_RETURN_IF_ERROR(check_launch(stream, params, false));
  if (blocks < 0 || blocks > kMaxGridX || blocks % shape().cluster != 0) {
    return bad_argument("blocks is %d; %s needs a multiple of its cluster of %d, below 2^31",
                        blocks, name(), shape().cluster);
  }
  if (blocks == 0) return absl::OkStatus();
  return detail::DeviceAccess::backend(device_).launch(stream.native(), *loaded_,
                                                       {static_cast<int>(blocks)}, params);
}

absl::Status Kernel::launch_item_bytes(const Stream& stream, i64 count, std::span<const u8> params,
                                       i64 max_blocks) const {
  TILEPIPE_RETURN_IF_ERROR(check_launch(stream, params, true));
  const absl::StatusOr<detail::Grid> grid = detail::item_grid(loaded_->facts, count, max_blocks);
  if (!grid.ok() || count == 0) return in_context(name(), grid.status());
  // As in `ItemLoop::Params`.
  absl::InlinedVector<u8, 256> all(loaded_->facts.params_bytes);
  std::ranges::copy(params, all.begin());
  std::ranges::copy(bytes_of(count), all.begin() + round_up(params.size(), alignof(i64)));
  return detail::DeviceAccess::backend(device_).launch(stream.native(), *loaded_, *grid, all);
}

namespace detail {

absl::StatusOr<Grid> item_grid(const isa::detail::KernelFacts& facts, i64 count, i64 max_blocks) {
  if (count < 0 || count > kMaxItems)
    return bad_argument("count is %d; it must be from 0 to 2^62", count);
  if (max_blocks < 0) return bad_argument("max_blocks is %d; it must be 0 or more", max_blocks);
  const i64 blocks = std::max<i64>(ceil_div<i64>(count, facts.items.per_block), 1);
  if (facts.items.grid_stride)
    return Grid{
        static_cast<int>(std::min({blocks, kMaxGridX, max_blocks > 0 ? max_blocks : blocks}))};
  if (max_blocks > 0) {
    return bad_argument("max_blocks is %d; a lean kernel does not loop, so it must be 0",
                        max_blocks);
  }
  const i64 x = std::min(blocks, kLeanRowThreads / facts.shape.threads);
  const i64 rows = ceil_div(blocks, x);
  const i64 z = ceil_div(rows, kMaxGridY);
  if (z > kMaxGridY)
    return bad_argument("count is %d, which is more than a lean grid holds; use grid-stride",
                        count);
  return Grid{static_cast<int>(x), static_cast<int>(ceil_div(rows, z)), static_cast<int>(z)};
}

bool register_code(const std::type_info& kernel, std::span<const EmbeddedCode> builds) {
  const std::lock_guard lock(registry().mutex);
  std::ranges::copy(builds, std::back_inserter(registry().builds[kernel]));
  return true;
}

absl::StatusOr<Kernel> load_compiled(const DeviceContext& device, const std::type_info& kernel,
                                     const isa::detail::SimulatedKernel& simulated,
                                     const CompiledOptions& options) {
  return Kernel::load(
      device, absl::StrFormat("%p", &simulated), [&]() -> absl::StatusOr<KernelImage> {
        KernelImage image{.name = boost::core::demangle(kernel.name()), .simulated = &simulated};
        image.origin = {options, digest_of({image.name})};
        if (device.info().runs_host_code()) return image;
        TILEPIPE_ASSIGN_OR_RETURN(const std::span<const u8> code,
                                  embedded_code(kernel, image.name, device.info()));
        image.cubin.assign(code.begin(), code.end());
        image.origin.hash = digest_of({image.cubin});
        return image;
      });
}

}  // namespace detail
}  // namespace tilepipe
