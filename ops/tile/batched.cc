#include <algorithm>
#include <bit>

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/detail/views.h>
#include <tilepipe/ops/tile/batched.h>
#include <tilepipe/ops/tile/device/detail/config.h>

namespace tilepipe {
namespace {

using detail::Argument;

absl::StatusOr<KernelSpec> kernel_for(const char* name, DType type, i64 n, bool flag,
                                      const ModuleOptions& options, ModuleOptions defaults) {
  if (type != DType::kF32 && type != DType::kF64)
    return bad_argument("the input is %s; it must be f32 or f64", name_of(type));
  static const Module kModule = Module::built_in(
      "batched",
      "#include <tilepipe/ops/tile/device/detail/kernel.h>\nusing namespace tilepipe::detail;");
  // The built-in arithmetic is spelled out, so this only keeps libmathdx's at its full speed.
  defaults.fuse_fp = true;
  return KernelSpec{
      kModule,
      absl::StrFormat("%s<%s, %d, %s>", name, type == DType::kF32 ? "float" : "double", n,
                      flag ? "true" : "false"),
      detail::merged(options, defaults)};
}

absl::Status check_pair(Argument in, Argument out) {
  TILEPIPE_RETURN_IF_ERROR(check_matrix(in.name, in.tensor, in.tensor.dtype));
  TILEPIPE_RETURN_IF_ERROR(check_matrix(out.name, out.tensor, in.tensor.dtype));
  if (in.tensor.shape != out.tensor.shape) {
    return bad_argument("%s has the shape %s; it must be %s to match %s", out.name,
                        to_string(out.tensor.shape), to_string(in.tensor.shape), in.name);
  }
  if (detail::is_same_view(in.tensor, out.tensor)) return detail::check_output(out, {});
  return detail::check_output(out, {in});
}

i64 batch_of(const TensorRef& tensor) { return tensor.rank() == 3 ? tensor.shape[0] : 1; }

// Each signal as a row.
absl::Status bind_signals(const DeviceContext& device, Argument signals, MatrixHandle& matrix) {
  const auto& [name, tensor] = signals;
  if (tensor.strides.back() != 1 || (tensor.rows() > 1 && tensor.strides.end()[-2] != 2)) {
    return bad_argument("%s has the strides %s; the last two must be 2 and 1", name,
                        to_string(tensor.strides));
  }
  const TensorRef rows{
      tensor.data, tensor.dtype, {batch_of(tensor), 2 * tensor.rows()}, {tensor.strides[0], 1}};
  return bind(device, name, rows, {tensor.dtype}, matrix);
}

absl::Status launch(const KernelSpec& spec, const Stream& stream, i64 batch,
                    const detail::BatchedParams& params) {
  if (batch == 0) return absl::OkStatus();
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                            spec.module.kernel(stream.device(), spec.type, spec.overrides));
  return kernel.launch_items(stream, batch, params);
}

}  // namespace

absl::StatusOr<KernelSpec> batched_cholesky_kernel(DType type, i64 n,
                                                   const CholeskyOptions& options) {
  if (n < 1 || n > kMaxCholeskySize)
    return bad_argument("the matrices have %d rows; they must have 1 to %d", n, kMaxCholeskySize);
  // A thread takes a row.
  return kernel_for("BatchedCholesky", type, n, !options.upper, options.module,
                    {.enable_mathdx_solver = get_global_config().enable_mathdx_solver,
                     .block_dim = round_up(static_cast<int>(n), kWarpThreads)});
}

absl::StatusOr<KernelSpec> batched_fft_kernel(DType type, i64 n, const FftOptions& options) {
  if (n < 1 || n > kMaxFftSize || !std::has_single_bit(static_cast<u64>(n))) {
    return bad_argument("the signals have %d points; they must have a power of two, from 1 to %d",
                        n, kMaxFftSize);
  }
  if (const std::optional<int> threads = options.module.block_dim;
      threads && (*threads < 1 || n % *threads != 0 || n / *threads > 64)) {
    return bad_argument(
        "block_dim is %d; it must divide the %d points, with 64 at most to a thread", *threads, n);
  }
  // As few threads as the registers allow, since that takes the fewest passes, but a whole warp.
  const auto points = static_cast<int>(n);
  const int most = type == DType::kF32 ? 32 : 16;
  return kernel_for(
      "BatchedFft", type, n, options.inverse, options.module,
      {.enable_mathdx_fft = get_global_config().enable_mathdx_fft,
       .block_dim = std::max({points / most, std::min(points / 2, kWarpThreads), 1})});
}

absl::Status batched_cholesky(const TensorRef& a, const TensorRef& factor, const TensorRef& info,
                              const Stream& stream, const CholeskyOptions& options) {
  if (a.rank() < 2 || a.rank() > 3 || a.rows() != a.cols())
    return bad_argument("a has the shape %s; it must be [batch, n, n] or [n, n]",
                        to_string(a.shape));
  TILEPIPE_ASSIGN_OR_RETURN(const KernelSpec spec,
                            batched_cholesky_kernel(a.dtype, a.rows(), options));
  TILEPIPE_RETURN_IF_ERROR(check_pair({"a", a}, {"factor", factor}));
  if (info.shape != Extents{batch_of(a)}) {
    return bad_argument("info has the shape %s; it must be [%d] to match a", to_string(info.shape),
                        batch_of(a));
  }
  const DeviceContext& device = stream.device();
  detail::BatchedParams params{};
  TILEPIPE_RETURN_IF_ERROR(bind(device, "a", a, {a.dtype}, params.in));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "factor", factor, {a.dtype}, params.out));
  TILEPIPE_RETURN_IF_ERROR(bind(device, "info", info, {DType::kI32}, params.info));
  TILEPIPE_RETURN_IF_ERROR(detail::check_output({"info", info}, {{"a", a}, {"factor", factor}}));
  return launch(spec, stream, batch_of(a), params);
}

absl::Status batched_fft(const TensorRef& x, const TensorRef& y, const Stream& stream,
                         const FftOptions& options) {
  if (x.rank() < 2 || x.rank() > 3 || x.cols() != 2)
    return bad_argument("x has the shape %s; it must be [batch, n, 2] or [n, 2]",
                        to_string(x.shape));
  TILEPIPE_ASSIGN_OR_RETURN(const KernelSpec spec, batched_fft_kernel(x.dtype, x.rows(), options));
  TILEPIPE_RETURN_IF_ERROR(check_pair({"x", x}, {"y", y}));
  detail::BatchedParams params{};
  TILEPIPE_RETURN_IF_ERROR(bind_signals(stream.device(), {"x", x}, params.in));
  TILEPIPE_RETURN_IF_ERROR(bind_signals(stream.device(), {"y", y}, params.out));
  return launch(spec, stream, batch_of(x), params);
}

}  // namespace tilepipe
