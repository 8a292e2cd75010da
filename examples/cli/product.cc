#include "product.h"

#include <cmath>

#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/ops/gemm/reference.h>

namespace tilepipe::cli {
namespace {

// Beyond this many multiplications, the float64 product covers only some rows.
constexpr double kMaxCheckedWork = 0x1p35;

DType dtype_of(Format format) {
  if (format == Format::kFp8Block) return DType::kE4m3;
  return format == Format::kF16 ? DType::kF16 : DType::kBf16;
}

absl::StatusOr<HostTensor> converted(const Operand& operand, DType type) {
  if (!operand.scaled) return operand.plain.converted(type);
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor values, operand.values());
  return values.converted(type);
}

absl::Status run(const Workbench& bench, bool warm, const DeviceTensor& d,
                 absl::FunctionRef<absl::Status()> op, Product& product) {
  const Stream stream = bench.device.stream();
  bench.progress.begin("multiplying");
  if (warm) TILEPIPE_RETURN_IF_ERROR(op());
  TILEPIPE_ASSIGN_OR_RETURN(const Event start, stream.record());
  TILEPIPE_RETURN_IF_ERROR(op());
  TILEPIPE_ASSIGN_OR_RETURN(const Event stop, stream.record());
  TILEPIPE_ASSIGN_OR_RETURN(product.seconds, stop.seconds_since(start));
  TILEPIPE_ASSIGN_OR_RETURN(product.d, d.download());
  return absl::OkStatus();
}

absl::StatusOr<HostTensor> every_nth_row(const absl::StatusOr<HostTensor>& matrix, i64 step) {
  TILEPIPE_RETURN_IF_ERROR(matrix.status());
  TensorRef view = matrix->view();
  view.shape[0] = ceil_div(view.shape[0], step);
  view.strides[0] *= step;
  return HostTensor::copy_of(view);
}

}  // namespace

absl::StatusOr<Product> multiply(const Workbench& bench, const Operand& a, const Operand& b,
                                 Format format, DType output, bool warm) {
  const DeviceContext& device = bench.device;
  Product product;
  product.format = format;
  // The result must fit the host too, and it is better to learn that now.
  TILEPIPE_RETURN_IF_ERROR(
      in_context("d", HostTensor::zeros(output, {a.rows(), b.rows()}).status()));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor d, device.allocate(output, {a.rows(), b.rows()}));
  if (format == Format::kFp8Block) {
    TILEPIPE_ASSIGN_OR_RETURN(const Fp8Tensor qa, to_fp8(bench, a, Fp8Block::k1x128));
    TILEPIPE_ASSIGN_OR_RETURN(const Fp8Tensor qb, to_fp8(bench, b, Fp8Block::k128x128));
    TILEPIPE_RETURN_IF_ERROR(run(
        bench, warm, d, [&] { return block_scaled_gemm(qa, qb, d, device.stream()); }, product));
    TILEPIPE_ASSIGN_OR_RETURN(product.a.scaled, qa.download());
    TILEPIPE_ASSIGN_OR_RETURN(product.b.scaled, qb.download());
    return product;
  }
  TILEPIPE_ASSIGN_OR_RETURN(product.a.plain, converted(a, dtype_of(format)));
  TILEPIPE_ASSIGN_OR_RETURN(product.b.plain, converted(b, dtype_of(format)));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceMatrix da, upload_matrix(device, product.a.plain));
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceMatrix db, upload_matrix(device, product.b.plain));
  TILEPIPE_RETURN_IF_ERROR(
      run(bench, warm, d, [&] { return gemm(da.view, db.view, d, device.stream()); }, product));
  return product;
}

absl::Status check(const Workbench& bench, const Operand& a, const Operand& b,
                   const Product& product) {
  const double work = static_cast<double>(product.d.size()) * static_cast<double>(a.cols());
  // Odd, so that the rows fall on every position in a tile.
  const i64 step = work <= kMaxCheckedWork ? 1 : static_cast<i64>(work / kMaxCheckedWork + 1) | 1;
  if (step > 1) absl::PrintF("checking one row in %d\n", step);
  TILEPIPE_ASSIGN_OR_RETURN(const HostTensor d,
                            every_nth_row(HostTensor::copy_of(product.d.view()), step));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor left, every_nth_row(product.a.values(), step));
  TILEPIPE_ASSIGN_OR_RETURN(HostTensor right, product.b.values());
  TILEPIPE_ASSIGN_OR_RETURN(const GemmCheck kernel,
                            check_gemm(left, right, d, dtype_of(product.format),
                                       bench.progress.begin("checking the kernel")));
  TILEPIPE_ASSIGN_OR_RETURN(left, every_nth_row(a.values(), step));
  TILEPIPE_ASSIGN_OR_RETURN(right, b.values());
  TILEPIPE_ASSIGN_OR_RETURN(
      const HostTensor unconverted,
      reference_gemm(left, right, bench.progress.begin("checking the conversion")));

  absl::PrintF("kernel error: %.2e against float64 (bound %.2e)\n", kernel.error, kernel.bound);
  absl::PrintF("conversion loss: %.2e\n", relative_error(kernel.expected, unconverted));
  if (kernel.passed()) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat(
      "the check failed: the kernel's error is %.2e, and the bound is %.2e%s", kernel.error,
      kernel.bound,
      std::isinf(kernel.error) ? "; results that overflow need a wider --out-dtype" : ""));
}

}  // namespace tilepipe::cli
