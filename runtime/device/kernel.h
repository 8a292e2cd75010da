// `Kernel`: a kernel struct, compiled and loaded on one device.
//
//   TILEPIPE_ASSIGN_OR_RETURN(Kernel kernel, load_kernel<MyKernel>(device));
//   TILEPIPE_RETURN_IF_ERROR(kernel.launch(stream, blocks, MyKernel::Params{...}));
//
// `load_kernel` is for a kernel compiled into the program; `Module` compiles one at run time.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <typeinfo>

#include <tilepipe/runtime/device/context.h>
#include <tilepipe/runtime/isa/entry.h>

namespace tilepipe {

class Kernel {
 public:
  const std::string& name() const { return loaded_->name; }
  BlockShape shape() const { return loaded_->facts.shape; }
  int smem_bytes() const { return loaded_->facts.smem_bytes; }
  // The grid of a persistent kernel: a cluster for each of `tiles`, but no more than run at once.
  int persistent_blocks(int tiles) const;

  // `blocks` is a multiple of the kernel's cluster; 0 launches nothing.
  template <class Params>
  absl::Status launch(const Stream& stream, i64 blocks, const Params& params) const {
    static_assert(std::is_trivially_copyable_v<Params>, "Params must be plain data.");
    return launch_bytes(stream, blocks, {reinterpret_cast<const u8*>(&params), sizeof params});
  }

  // For the library's own use: the device's kernel under `key`, from `build` the first time.
  static absl::StatusOr<Kernel> load(
      const DeviceContext& device, const std::string& key,
      absl::FunctionRef<absl::StatusOr<detail::KernelImage>()> build);

 private:
  Kernel(DeviceContext device, std::shared_ptr<const detail::LoadedKernel> loaded)
      : device_(std::move(device)), loaded_(std::move(loaded)) {}
  absl::Status launch_bytes(const Stream& stream, i64 blocks, std::span<const u8> params) const;

  DeviceContext device_;
  std::shared_ptr<const detail::LoadedKernel> loaded_;
};

namespace detail {

// The code that `tilepipe_add_kernels` generates calls this as the program starts.
bool register_cubins(const std::type_info& kernel, std::span<const u8> plain,
                     std::span<const u8> probed);

absl::StatusOr<Kernel> load_compiled(const DeviceContext& device, const std::type_info& kernel,
                                     const isa::detail::SimulatedKernel& simulated);

}  // namespace detail

// The simulator's code is compiled right here. For a GPU, name the kernel to the CMake function
// `tilepipe_add_kernels` as well.
template <class K> absl::StatusOr<Kernel> load_kernel(const DeviceContext& device) {
  return detail::load_compiled(device, typeid(K), isa::detail::kSimulated<K>);
}

}  // namespace tilepipe
