#include <algorithm>

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/gemm/detail/fusion.h>
#include <tilepipe/ops/gemm/detail/groups.h>
#include <tilepipe/ops/gemm/device/detail/clear_padding_kernel.h>
#include <tilepipe/ops/gemm/padding.h>

namespace tilepipe {
namespace {

// Enough warps to keep a large card's memory busy.
constexpr int kClearingBlocks = 2048;

KernelSpec clearing_kernel(int element_bytes) {
  return {detail::fused_module("ops/gemm/device/detail/clear_padding_kernel.h", {}),
          absl::StrFormat("detail::ClearPadding<u%d>", 8 * element_bytes)};
}

absl::Status clear_part(const TensorRef& d, const Groups& groups, const Stream& stream) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_matrices(
      {"d", d}, {DType::kBf16, DType::kF16, DType::kF32, DType::kI32, DType::kE4m3, DType::kE5m2}));
  const bool masked = groups.layout == Groups::Layout::kMasked;
  const auto experts = static_cast<int>(groups.counts.cols());
  TILEPIPE_RETURN_IF_ERROR(detail::check_shape(
      {"d", d}, masked ? Extents{experts, d.rows(), d.cols()} : Extents{d.rows(), d.cols()},
      "for this layout and as many experts as there are counts"));
  TILEPIPE_RETURN_IF_ERROR(detail::check_output({"d", d}, {{"counts", groups.counts}}));
  if (std::ranges::count(d.shape, 0) > 0) return absl::OkStatus();

  const auto rows = static_cast<int>(d.rows());
  const int gaps = masked || groups.alignment > 1 ? std::max(experts, 1) : 1;
  const int gap_blocks =
      std::min(ceil_div(kClearingBlocks, gaps), masked ? rows : groups.alignment);
  detail::ClearPaddingParams params{
      .d = {},
      .groups = {.tiles = {},
                 .m = rows,
                 .groups = experts,
                 .alignment = groups.alignment,
                 .counts = {reinterpret_cast<u64>(groups.counts.data)}},
      .masked = masked,
      .first_gap = experts - gaps,
      .gap_blocks = gap_blocks,
      .last_gap_blocks = masked ? gap_blocks : std::min(kClearingBlocks, rows)};
  TILEPIPE_RETURN_IF_ERROR(bind(stream.device(), "d", d, MatrixAccess{d.dtype}, params.d));
  const KernelSpec spec = clearing_kernel(size_of(d.dtype));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, spec.module.kernel(stream.device(), spec.type));
  return kernel.launch(stream, (gaps - 1) * gap_blocks + params.last_gap_blocks, params);
}

}  // namespace

absl::Status clear_padding(const GemmOperand& d, const Groups& groups, const Stream& stream) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_groups(groups));
  if (!d.format().is_plain() && d.format() != Format::fp8(Fp8Block::k1x128))
    return bad_argument("d is %s; it must be plain or fp8-block 1x128", full_name_of(d.format()));
  if (groups.layout == Groups::Layout::kAlongK) return absl::OkStatus();
  TILEPIPE_RETURN_IF_ERROR(clear_part(d.values, groups, stream));
  return d.scales ? clear_part(*d.scales, groups, stream) : absl::OkStatus();
}

std::vector<KernelSpec> clear_padding_kernels() {
  return {clearing_kernel(1), clearing_kernel(2), clearing_kernel(4)};
}

}  // namespace tilepipe
