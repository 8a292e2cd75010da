// Tile workspaces: where the tiles of a kernel leave their parts of a sum. A deterministic one has
// a slot for each tile, and is summed in order afterwards; any other has one that tiles add to.
//
//   const bool ordered = use_deterministic_mode();
//   TILEPIPE_ASSIGN_OR_RETURN(TileWorkspace parts,
//                             alloc_tile_workspace(Extents{n}, tiles, DType::kF32, stream,
//                             ordered));
//   TILEPIPE_RETURN_IF_ERROR(kernel.launch(stream, tiles, Params{x, parts.slots<float>()}));
//   TILEPIPE_ASSIGN_OR_RETURN(std::optional<DeviceTensor> sums,
//                             finalize_tile_workspace(std::move(parts.tensor), ordered, stream));
//
// The types are f16, bf16, f32, f64 and the integers of 32 and 64 bits.
#pragma once

#include <optional>

#include <tilepipe/ops/reduce/device/tile_slots.h>
#include <tilepipe/runtime/device/context.h>
#include <tilepipe/runtime/module/precompile.h>

namespace tilepipe {

// Device memory that the caller lends to an op, aligned to 16 bytes.
struct Scratch {
  void* data = nullptr;
  size_t bytes = 0;
};

// `Tensor` is a `DeviceTensor`, or a `TensorRef` into scratch memory.
template <class Tensor> struct BasicTileWorkspace {
  // Empty if no base shape was given. It is [base..., tiles] if deterministic, else [base...].
  std::optional<Tensor> tensor;
  // Tile t writes at its element's offset + t * tile_stride. With 0 it must add atomically.
  i64 tile_stride = 0;

  // For a kernel's params. Null without a tensor of type T.
  template <class T> TileSlots<T> slots() const {
    if (!tensor) return {};
    const TensorRef& view = *tensor;
    if (view.dtype != kDTypeOf<T>) return {};
    return {{reinterpret_cast<u64>(view.data)}, tile_stride == 0 ? 1 : view.cols(), tile_stride};
  }
};

using TileWorkspace = BasicTileWorkspace<DeviceTensor>;
using TileWorkspaceRef = BasicTileWorkspace<TensorRef>;

// The zeroing is ordered in `stream`. Given a device instead, it is complete on return.
absl::StatusOr<TileWorkspace> alloc_tile_workspace(const std::optional<Extents>& base_shape,
                                                   i64 tile_dim, DType dtype, const Stream& stream,
                                                   bool deterministic, bool zero_init = true);
absl::StatusOr<TileWorkspace> alloc_tile_workspace(const std::optional<Extents>& base_shape,
                                                   i64 tile_dim, DType dtype,
                                                   const DeviceContext& device, bool deterministic,
                                                   bool zero_init = true);

// If `deterministic`, waits, frees the workspace, and gives its sum over the last axis in ascending
// order, with 16-bit floats added in f32. Otherwise, or with no tensor, it returns `tensor` itself.
absl::StatusOr<std::optional<DeviceTensor>> finalize_tile_workspace(
    std::optional<DeviceTensor> tensor, bool deterministic, const Stream& stream);

// The same in the caller's memory. These neither allocate nor wait, so they can be captured.

absl::StatusOr<size_t> tile_workspace_bytes(const Extents& base_shape, i64 tile_dim, DType dtype,
                                            bool deterministic);
absl::StatusOr<TileWorkspaceRef> place_tile_workspace(Scratch scratch, const Extents& base_shape,
                                                      i64 tile_dim, DType dtype,
                                                      const Stream& stream, bool deterministic,
                                                      bool zero_init = true);
// `out` has the base shape. Both may have any strides, so the tiles may as well be outermost in
// memory. An f32 workspace may go to an `out` of 16 bits, and the other way round. Unless
// deterministic, this only copies, and does nothing if `out` is the workspace.
absl::Status finalize_tile_workspace(const TensorRef& tensor, bool deterministic,
                                     const TensorRef& out, const Stream& stream);

namespace detail {
KernelSpec finalize_kernel(DType in, DType out);
}  // namespace detail

}  // namespace tilepipe
