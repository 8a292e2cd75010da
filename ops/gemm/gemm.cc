#include <limits>

#include <tilepipe/ops/arguments.h>
#include <tilepipe/ops/gemm/choice.h>
#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/ops/gemm/parts.h>
#include <tilepipe/pipeline/block_scales.h>
#include <tilepipe/runtime/module/module.h>

namespace tilepipe {
namespace {

using detail::Argument;
using Way = MatrixAccess::Way;

absl::Status check_product(Argument a, Argument b, const TensorRef& d) {
  if (a.tensor.cols() != b.tensor.cols()) {
    return bad_argument("%s is %s and %s is %s; as [M, K] and [N, K], they must have the same K",
                        a.name, to_string(a.tensor.shape), b.name, to_string(b.tensor.shape));
  }
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_argument({"d", d}, {DType::kBf16, DType::kF16, DType::kF32}));
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_shape({"d", d}, a.tensor.rows(), b.tensor.rows(), "to match a and b"));
  if (ceil_div<i64>(d.rows(), 128) * ceil_div<i64>(d.cols(), 128) >
      std::numeric_limits<int>::max() / 2) {
    return bad_argument("d has the shape %s; the limit is 2^30 tiles of 128 x 128",
                        to_string(d.shape));
  }
  return detail::check_output({"d", d}, {a, b});
}

GemmConfig access_for(const TensorRef& a, const TensorRef& b, const TensorRef& d) {
  return {.input = a.dtype,
          .output = d.dtype,
          .tma_operands = fits_tma(a, Way::kTmaLoad) && fits_tma(b, Way::kTmaLoad),
          .tma_output = fits_tma(d, Way::kTmaStore)};
}

// The boxes come from the same layouts as the kernel's tiles.
absl::Status bind_tiled(const DeviceContext& device, Argument argument, Way way, const Layout& tile,
                        int blocks, MatrixHandle& matrix) {
  const DType dtype = argument.tensor.dtype;
  return bind(device, argument.name, argument.tensor,
              {dtype, way, TmaBox::of(tile, size_of(dtype), blocks)}, matrix);
}

Way load_way(bool by_tma) { return by_tma ? Way::kTmaLoad : Way::kThreads; }

absl::Status bind_dense(const DeviceContext& device, const GemmConfig& config, const TensorRef& a,
                        const TensorRef& b, const TensorRef& d, detail::DenseParams<>& params) {
  const Way way = load_way(config.tma_operands);
  TILEPIPE_RETURN_IF_ERROR(
      bind_tiled(device, {"a", a}, way, config.a_layout(), config.cluster_n, params.a));
  TILEPIPE_RETURN_IF_ERROR(
      bind_tiled(device, {"b", b}, way, config.b_layout(), config.cluster_m, params.b));
  TILEPIPE_RETURN_IF_ERROR(bind_tiled(device, {"d", d},
                                      config.tma_output ? Way::kTmaStore : Way::kThreads,
                                      slab_layout(size_of(d.dtype)), 1, params.d));
  params.schedule = TileSchedule::over(params.d.rows, params.d.cols, {config.tile_m, config.tile_n},
                                       config.cluster());
  // With K = 0 one tile of zeros is multiplied.
  params.k_tiles = std::max(ceil_div(params.a.cols, config.tile_k()), 1);
  return absl::OkStatus();
}

template <class Params>
absl::Status launch(const Stream& stream, const GemmConfig& config, const TileSchedule& schedule,
                    const Params& params) {
  static const Module kModule = Module::built_in("gemm", detail::gemm_source(config));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                            kModule.kernel(stream.device(), detail::gemm_kernel_type(config)));
  return kernel.launch(stream, kernel.persistent_blocks(schedule.count()), params);
}

}  // namespace

absl::Status gemm(const TensorRef& a, const TensorRef& b, const TensorRef& d, const Stream& stream,
                  const GemmOptions& options) {
  TILEPIPE_RETURN_IF_ERROR(detail::check_argument({"a", a}, {DType::kBf16, DType::kF16}));
  TILEPIPE_RETURN_IF_ERROR(detail::check_argument({"b", b}, {a.dtype}));
  TILEPIPE_RETURN_IF_ERROR(check_product({"a", a}, {"b", b}, d));
  if (d.rows() == 0 || d.cols() == 0) return absl::OkStatus();

  const DeviceContext& device = stream.device();
  TILEPIPE_ASSIGN_OR_RETURN(
      const GemmConfig config,
      detail::choose_gemm(access_for(a, b, d), d.rows(), d.cols(), device.info().sms, options));
  detail::DenseParams<> params{};
  TILEPIPE_RETURN_IF_ERROR(bind_dense(device, config, a, b, d, params));
  return launch(stream, config, params.schedule, params);
}

absl::Status block_scaled_gemm(const Fp8Ref& a, const Fp8Ref& b, const TensorRef& d,
                               const Stream& stream, const GemmOptions& options) {
  if (a.block != Fp8Block::k1x128 || b.block != Fp8Block::k128x128) {
    return bad_argument("a has blocks of %s and b of %s; they must be 1x128 and 128x128",
                        name_of(a.block), name_of(b.block));
  }
  TILEPIPE_RETURN_IF_ERROR(detail::check_fp8("a.values", "a.scales", a));
  TILEPIPE_RETURN_IF_ERROR(detail::check_fp8("b.values", "b.scales", b));
  TILEPIPE_RETURN_IF_ERROR(check_product({"a.values", a.values}, {"b.values", b.values}, d));
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_output({"d", d}, {{"a.scales", a.scales}, {"b.scales", b.scales}}));
  if (d.rows() == 0 || d.cols() == 0) return absl::OkStatus();

  const DeviceContext& device = stream.device();
  const TensorRef a_scales = a.scales.transposed();
  GemmConfig given = access_for(a.values, b.values, d);
  given.tma_scales =
      given.tma_operands && fits_tma(a_scales, Way::kTmaLoad) && fits_tma(b.scales, Way::kTmaLoad);
  TILEPIPE_ASSIGN_OR_RETURN(
      const GemmConfig config,
      detail::choose_gemm(given, d.rows(), d.cols(), device.info().sms, options));
  detail::BlockScaledParams<> params{};
  const Way way = load_way(config.tma_scales);
  TILEPIPE_RETURN_IF_ERROR(bind_dense(device, config, a.values, b.values, d, params.dense));
  TILEPIPE_RETURN_IF_ERROR(bind_tiled(device, {"a.scales", a_scales}, way,
                                      a_scale_layout(config.tile_m), 1, params.sfa));
  TILEPIPE_RETURN_IF_ERROR(bind_tiled(device, {"b.scales", b.scales}, way,
                                      b_scale_layout(config.tile_n), 1, params.sfb));
  return launch(stream, config, params.dense.schedule, params);
}

}  // namespace tilepipe
