#include <algorithm>

#include <tilepipe/ops/reduce/column_sum.h>
#include <tilepipe/ops/reduce/detail/operands.h>
#include <tilepipe/ops/reduce/device/detail/column_sum_kernel.h>
#include <tilepipe/runtime/module/module.h>
#include <tilepipe/runtime/tuning/mode.h>

namespace tilepipe {
namespace {

// Enough to fill a large card twice. It is not the device's own count, which would change the bits.
constexpr i64 kWantedBlocks = 1024;
constexpr i64 kMaxTiles = 256;  // One thread sums them.
constexpr i64 kTileRowStep = 64;

struct Tiling {
  i64 strips;
  i64 tile_rows;
  i64 tiles;

  explicit Tiling(const TensorRef& x)
      : strips(ceil_div<i64>(x.cols() * size_of(x.dtype), detail::kColumnStripBytes)) {
    const i64 rows = std::max<i64>(x.rows(), 1);
    const i64 wanted = std::clamp<i64>(kWantedBlocks / std::max<i64>(strips, 1), 1, kMaxTiles);
    tile_rows = round_up(ceil_div(rows, wanted), kTileRowStep);
    tiles = ceil_div(rows, tile_rows);
  }
};

const Module& column_sum_module() {
  static const Module kModule =
      Module::built_in("column_sum",
                       "#include <tilepipe/ops/reduce/device/detail/column_sum_kernel.h>\nusing "
                       "namespace tilepipe;");
  return kModule;
}

std::string kernel_type(DType x) { return "detail::ColumnSum<" + detail::element_name(x) + ">"; }

absl::Status check_floats(detail::Argument argument) {
  return detail::check_argument(argument, {DType::kBf16, DType::kF16, DType::kF32});
}

absl::Status sum_tiles(const TensorRef& x, const Tiling& tiling, const TileWorkspaceRef& workspace,
                       const Stream& stream) {
  detail::ColumnSumParams<> params{{},
                                   workspace.slots<float>(),
                                   static_cast<int>(tiling.tile_rows),
                                   static_cast<int>(tiling.strips)};
  TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "x", x, {x.dtype}, params.x));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                            column_sum_module().kernel(stream.device(), kernel_type(x.dtype)));
  return kernel.launch(stream, tiling.strips * tiling.tiles, params);
}

}  // namespace

std::vector<KernelSpec> column_sum_kernels(bool all_types) {
  std::vector<KernelSpec> kernels;
  for (const DType type : {DType::kBf16, DType::kF16, DType::kF32}) {
    if (!all_types && type == DType::kF16) continue;
    kernels.push_back({column_sum_module(), kernel_type(type)});
    kernels.push_back(detail::finalize_kernel(DType::kF32, type));
  }
  return kernels;
}

absl::StatusOr<size_t> column_sum_scratch_bytes(const TensorRef& x) {
  TILEPIPE_RETURN_IF_ERROR(in_context("x", byte_size(x.dtype, x.shape).status()));
  return tile_workspace_bytes({x.cols()}, Tiling(x).tiles, DType::kF32, true);
}

absl::Status column_sum(const TensorRef& x, const TensorRef& out, const Stream& stream,
                        const ColumnSumOptions& options) {
  TILEPIPE_RETURN_IF_ERROR(check_floats({"x", x}));
  if (out.shape != Extents{x.cols()} || out.strides.size() != 1) {
    return bad_argument("out has the shape %s; it must be [%d] to match x", to_string(out.shape),
                        x.cols());
  }
  const TensorRef out_row{out.data, out.dtype, {1, x.cols()}, {0, out.strides[0]}};
  TILEPIPE_RETURN_IF_ERROR(check_floats({"out", out_row}));
  TILEPIPE_RETURN_IF_ERROR(detail::check_output({"out", out_row}, {{"x", x}}));
  if (x.cols() == 0) return absl::OkStatus();

  const Tiling tiling(x);
  const bool ordered =
      deterministic_level(options.deterministic) != DeterministicMode::kNotGuaranteed;
  if (!ordered && out.dtype == DType::kF32 && detail::is_contiguous(out)) {
    TILEPIPE_RETURN_IF_ERROR(stream.fill(out.data, 0, x.cols() * sizeof(float)));
    return sum_tiles(x, tiling, {out}, stream);
  }
  TILEPIPE_ASSIGN_OR_RETURN(const size_t bytes, column_sum_scratch_bytes(x));
  if (options.scratch.data == nullptr) {
    TILEPIPE_RETURN_IF_ERROR(detail::refuse_capture(stream, "column_sum", "options.scratch"));
    TILEPIPE_ASSIGN_OR_RETURN(const DeviceBuffer own, stream.device().allocate(bytes));
    const absl::Status status =
        column_sum(x, out, stream, {options.deterministic, {own.data(), bytes}});
    return status.ok() ? stream.synchronize() : status;
  }
  const TensorRef lent{options.scratch.data,
                       DType::kU8,
                       {1, static_cast<i64>(std::min(bytes, options.scratch.bytes))}};
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_output({"the scratch", lent}, {{"x", x}, {"out", out_row}}));
  // Where each tile has its own slots it writes them all, so they need no zeroing.
  TILEPIPE_ASSIGN_OR_RETURN(const TileWorkspaceRef workspace,
                            place_tile_workspace(options.scratch, out.shape, tiling.tiles,
                                                 DType::kF32, stream, ordered, !ordered));
  TILEPIPE_RETURN_IF_ERROR(sum_tiles(x, tiling, workspace, stream));
  return finalize_tile_workspace(*workspace.tensor, ordered, out, stream);
}

}  // namespace tilepipe
