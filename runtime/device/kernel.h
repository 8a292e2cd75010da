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
#include <vector>

#include <tilepipe/runtime/device/context.h>
#include <tilepipe/runtime/isa/entry.h>

namespace tilepipe {

class Kernel {
 public:
  const std::string& name() const { return loaded_->name; }
  BlockShape shape() const { return loaded_->facts.shape; }
  int smem_bytes() const { return loaded_->facts.smem_bytes; }
  // As it was compiled. A kernel's own settings are not in these.
  const CompiledOptions& options() const { return loaded_->origin.options; }
  // Its own `kEnableBackward`, else the option.
  bool backward_enabled() const { return loaded_->facts.backward; }
  // Whether it has `item` or `block_item`, and so is launched by `launch_items`.
  bool per_item() const { return loaded_->facts.items.per_block > 0; }
  // Changes with its source, headers, options, target and compiler.
  const std::string& hash() const { return loaded_->origin.hash; }
  // What was linked into it from a `DeviceLibrary`.
  const std::vector<std::string>& linked() const { return loaded_->origin.linked; }
  // The grid of a persistent kernel: a cluster for each of `tiles`, but no more than run at once.
  int persistent_blocks(int tiles) const;

  // `blocks` is a multiple of the kernel's cluster; 0 launches nothing.
  template <class Params>
  absl::Status launch(const Stream& stream, i64 blocks, const Params& params) const {
    return launch_bytes(stream, blocks, bytes_of(params));
  }

  // Runs a per-item kernel for the items from 0 to `count` - 1, where `count` is at most 2^62. A
  // grid-stride kernel gets at most `max_blocks` blocks, if that is above 0; a lean one needs 0.
  template <class Params>
  absl::Status launch_items(const Stream& stream, i64 count, const Params& params,
                            i64 max_blocks = 0) const {
    return launch_item_bytes(stream, count, bytes_of(params), max_blocks);
  }

  // The same, for params whose type is not known here.
  absl::Status launch_bytes(const Stream& stream, i64 blocks, std::span<const u8> params) const;
  absl::Status launch_item_bytes(const Stream& stream, i64 count, std::span<const u8> params,
                                 i64 max_blocks = 0) const;

  // For the library's own use: the device's kernel under `key`, from `build` the first time.
  static absl::StatusOr<Kernel> load(
      const DeviceContext& device, const std::string& key,
      absl::FunctionRef<absl::StatusOr<detail::KernelImage>()> build);

 private:
  Kernel(DeviceContext device, std::shared_ptr<const detail::LoadedKernel> loaded)
      : device_(std::move(device)), loaded_(std::move(loaded)) {}
  template <class Params> static std::span<const u8> bytes_of(const Params& params) {
    static_assert(std::is_trivially_copyable_v<Params>, "Params must be plain data.");
    return {reinterpret_cast<const u8*>(&params), sizeof params};
  }
  absl::Status check_launch(const Stream& stream, std::span<const u8> params, bool items) const;

  DeviceContext device_;
  std::shared_ptr<const detail::LoadedKernel> loaded_;
};

namespace detail {

// The grid for `count` items. It has a block even for none.
absl::StatusOr<Grid> item_grid(const isa::detail::KernelFacts& facts, i64 count, i64 max_blocks);

// One build of a kernel by nvcc.
struct EmbeddedCode {
  const char* arch;
  bool probed;
  std::span<const u8> cubin;
  std::span<const u8> ptx;
};

// The code that `tilepipe_add_kernels` generates calls this as the program starts.
bool register_code(const std::type_info& kernel, std::span<const EmbeddedCode> builds);

absl::StatusOr<Kernel> load_compiled(const DeviceContext& device, const std::type_info& kernel,
                                     const isa::detail::SimulatedKernel& simulated,
                                     const CompiledOptions& options);

}  // namespace detail

// The simulator's code is compiled right here. For a GPU or a `ptx:` device, name the kernel to the
// CMake function `tilepipe_add_kernels` as well.
template <class K> absl::StatusOr<Kernel> load_kernel(const DeviceContext& device) {
  return detail::load_compiled(device, typeid(K), isa::detail::kSimulated<K>, kModuleOptions);
}

}  // namespace tilepipe
