#include <algorithm>
#include <cstdlib>

#include <tilepipe/ops/reduce/detail/operands.h>
#include <tilepipe/ops/reduce/device/detail/finalize_kernel.h>
#include <tilepipe/ops/reduce/tile_workspace.h>
#include <tilepipe/runtime/module/module.h>

namespace tilepipe {
namespace {

using detail::SumTilesParams;

constexpr u64 kScratchAlignment = 16;

const Module& module() {
  static const Module kModule = Module::built_in(
      "finalize",
      "#include <tilepipe/ops/reduce/device/detail/finalize_kernel.h>\nusing namespace tilepipe;");
  return kModule;
}

std::string kernel_type(DType in, DType out) {
  return absl::StrFormat("detail::SumTiles<%s, %s>", detail::element_name(in),
                         detail::element_name(out));
}

absl::StatusOr<Extents> workspace_shape(Extents shape, i64 tile_dim, DType dtype,
                                        bool deterministic) {
  if (tile_dim < 1) return bad_argument("tile_dim is %d; it must be 1 or more", tile_dim);
  TILEPIPE_RETURN_IF_ERROR(detail::check_summable({"dtype", {nullptr, dtype, {0}}}));
  if (deterministic) shape.push_back(tile_dim);
  TILEPIPE_RETURN_IF_ERROR(in_context("the workspace", byte_size(dtype, shape).status()));
  return shape;
}

absl::Status zero(const TensorRef& tensor, const Stream& stream) {
  return stream.fill(tensor.data, 0, detail::element_count(tensor) * size_of(tensor.dtype));
}

// Neighbouring axes become one where both tensors allow.
absl::Status set_axes(const TensorRef& in, const TensorRef& out, SumTilesParams& params) {
  int used = 0;
  for (int i = out.rank() - 1; i >= 0; --i) {
    const SumTilesParams::Axis next{out.shape[i], in.strides[i], out.strides[i]};
    if (next.size == 1) continue;
    SumTilesParams::Axis& last = params.axes[std::max(used - 1, 0)];
    if (used > 0 && next.in_stride == last.in_stride * last.size &&
        next.out_stride == last.out_stride * last.size) {
      last.size *= next.size;
    } else if (used == SumTilesParams::kMaxAxes) {
      return bad_argument("the workspace's strides %s and out's %s leave more than %d axes apart",
                          to_string(in.strides), to_string(out.strides), used);
    } else {
      params.axes[used++] = next;
    }
  }
  return absl::OkStatus();
}

// Each axis must step over all that those with shorter steps cover.
absl::Status check_distinct(const TensorRef& out) {
  absl::InlinedVector<std::pair<i64, i64>, 4> steps;
  for (int i = 0; i < out.rank(); ++i) {
    if (out.shape[i] > 1) steps.emplace_back(std::abs(out.strides[i]), out.shape[i]);
  }
  std::ranges::sort(steps);
  i64 covered = 0;
  for (const auto& [step, size] : steps) {
    if (step <= covered) {
      return bad_argument("out has the shape %s and the strides %s; its axes must not interleave",
                          to_string(out.shape), to_string(out.strides));
    }
    covered += step * (size - 1);
  }
  return absl::OkStatus();
}

absl::StatusOr<Extents> base_shape_of(const TensorRef& tensor, bool deterministic) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_summable({"the workspace", tensor}));
  if (deterministic && tensor.rank() == 0)
    return bad_argument("the workspace has the shape []; a deterministic one ends in its tiles");
  return Extents(tensor.shape.begin(), tensor.shape.end() - (deterministic ? 1 : 0));
}

}  // namespace

absl::StatusOr<TileWorkspace> alloc_tile_workspace(const std::optional<Extents>& base_shape,
                                                   i64 tile_dim, DType dtype, const Stream& stream,
                                                   bool deterministic, bool zero_init) {
  if (!base_shape) return TileWorkspace{};
  TILEPIPE_ASSIGN_OR_RETURN(Extents shape,
                            workspace_shape(*base_shape, tile_dim, dtype, deterministic));
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor tensor, stream.device().allocate(dtype, std::move(shape)));
  if (zero_init) TILEPIPE_RETURN_IF_ERROR(zero(tensor, stream));
  return TileWorkspace{std::move(tensor), deterministic ? 1 : 0};
}

absl::StatusOr<TileWorkspace> alloc_tile_workspace(const std::optional<Extents>& base_shape,
                                                   i64 tile_dim, DType dtype,
                                                   const DeviceContext& device, bool deterministic,
                                                   bool zero_init) {
  TILEPIPE_ASSIGN_OR_RETURN(
      TileWorkspace workspace,
      alloc_tile_workspace(base_shape, tile_dim, dtype, device.stream(), deterministic, zero_init));
  TILEPIPE_RETURN_IF_ERROR(device.stream().synchronize());
  return workspace;
}

absl::StatusOr<std::optional<DeviceTensor>> finalize_tile_workspace(
    std::optional<DeviceTensor> tensor, bool deterministic, const Stream& stream) {
  if (!tensor || !deterministic) return tensor;
  TILEPIPE_RETURN_IF_ERROR(detail::refuse_capture(stream, "finalize_tile_workspace", "an output"));
  TILEPIPE_ASSIGN_OR_RETURN(Extents shape, base_shape_of(*tensor, true));
  TILEPIPE_ASSIGN_OR_RETURN(DeviceTensor sums,
                            stream.device().allocate(tensor->view().dtype, std::move(shape)));
  TILEPIPE_RETURN_IF_ERROR(finalize_tile_workspace(*tensor, true, sums, stream));
  TILEPIPE_RETURN_IF_ERROR(stream.synchronize());
  return std::optional(std::move(sums));
}

absl::StatusOr<size_t> tile_workspace_bytes(const Extents& base_shape, i64 tile_dim, DType dtype,
                                            bool deterministic) {
  TILEPIPE_ASSIGN_OR_RETURN(const Extents shape,
                            workspace_shape(base_shape, tile_dim, dtype, deterministic));
  return static_cast<size_t>(*byte_size(dtype, shape));
}

absl::StatusOr<TileWorkspaceRef> place_tile_workspace(Scratch scratch, const Extents& base_shape,
                                                      i64 tile_dim, DType dtype,
                                                      const Stream& stream, bool deterministic,
                                                      bool zero_init) {
  TILEPIPE_ASSIGN_OR_RETURN(Extents shape,
                            workspace_shape(base_shape, tile_dim, dtype, deterministic));
  const auto bytes = static_cast<size_t>(*byte_size(dtype, shape));
  if (scratch.bytes < bytes || (scratch.data == nullptr && bytes > 0) ||
      reinterpret_cast<u64>(scratch.data) % kScratchAlignment != 0) {
    return bad_argument("the scratch is %d bytes at %p; it must be %d or more, aligned to %d",
                        scratch.bytes, scratch.data, bytes, kScratchAlignment);
  }
  TensorRef tensor{scratch.data, dtype, std::move(shape)};
  if (zero_init) TILEPIPE_RETURN_IF_ERROR(zero(tensor, stream));
  return TileWorkspaceRef{std::move(tensor), deterministic ? 1 : 0};
}

absl::Status finalize_tile_workspace(const TensorRef& tensor, bool deterministic,
                                     const TensorRef& out, const Stream& stream) {
  TILEPIPE_ASSIGN_OR_RETURN(const Extents shape, base_shape_of(tensor, deterministic));
  TILEPIPE_RETURN_IF_ERROR(detail::check_summable({"out", out}));
  if (out.shape != shape) {
    return bad_argument("out has the shape %s; it must be %s to match the workspace",
                        to_string(out.shape), to_string(shape));
  }
  const auto summed_in_f32 = [](DType type) { return type == DType::kF32 || size_of(type) == 2; };
  if (out.dtype != tensor.dtype && !(summed_in_f32(out.dtype) && summed_in_f32(tensor.dtype))) {
    return bad_argument("out is %s; it must be %s, like the workspace", name_of(out.dtype),
                        name_of(tensor.dtype));
  }
  const i64 sums = detail::element_count(out);
  const bool same =
      out.data == tensor.data && out.dtype == tensor.dtype && out.strides == tensor.strides;
  if (sums == 0 || same) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(check_distinct(out));
  TILEPIPE_RETURN_IF_ERROR(detail::check_output({"out", detail::span_of(out)},
                                                {{"the workspace", detail::span_of(tensor)}}));

  SumTilesParams params{.in = reinterpret_cast<u64>(tensor.data),
                        .out = reinterpret_cast<u64>(out.data),
                        .tiles = deterministic ? tensor.shape.back() : 1,
                        .tile_stride = deterministic ? tensor.strides.back() : 0};
  TILEPIPE_RETURN_IF_ERROR(set_axes(tensor, out, params));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                            module().kernel(stream.device(), kernel_type(tensor.dtype, out.dtype)));
  return kernel.launch_items(stream, sums, params);
}

KernelSpec detail::finalize_kernel(DType in, DType out) { return {module(), kernel_type(in, out)}; }

}  // namespace tilepipe
