#include <algorithm>
#include <bit>
#include <cmath>

#include <tilepipe/ops/reduce/detail/operands.h>
#include <tilepipe/ops/scatter/detail/fold.h>
#include <tilepipe/ops/scatter/detail/sort.h>
#include <tilepipe/ops/scatter/device/detail/kernel.h>
#include <tilepipe/ops/scatter/scatter_add.h>
#include <tilepipe/runtime/tuning/mode.h>

namespace tilepipe {
namespace {

using detail::Argument;

std::string scatter_add_type(DType dtype) {
  return "detail::ScatterAdd<" + detail::element_name(dtype) + ">";
}

// As a matrix: the first dimension, and all the others in one.
absl::StatusOr<TensorRef> as_rows(Argument argument) {
  const auto& [name, tensor] = argument;
  TILEPIPE_RETURN_IF_ERROR(detail::check_summable(argument));
  if (tensor.rank() == 0 || tensor.shape[0] > detail::kMaxRecords) {
    return bad_argument("%s has the shape %s; it must have a first dimension, below 2^31", name,
                        to_string(tensor.shape));
  }
  if (detail::element_count(tensor) == 0) {
    const bool no_columns = std::count(tensor.shape.begin() + 1, tensor.shape.end(), 0) > 0;
    return TensorRef{tensor.data, tensor.dtype, {tensor.shape[0], no_columns ? 0 : 1}};
  }
  i64 width = 1;
  i64 step = 1;
  for (int i = tensor.rank() - 1; i > 0; --i) {
    if (tensor.shape[i] == 1) continue;
    if (width == 1) step = tensor.strides[i];
    if (tensor.strides[i] != step * width) {
      return bad_argument(
          "%s has the shape %s and the strides %s; the dimensions after the first must merge into "
          "one",
          name, to_string(tensor.shape), to_string(tensor.strides));
    }
    width *= tensor.shape[i];
  }
  return TensorRef{tensor.data, tensor.dtype, {tensor.shape[0], width}, {tensor.strides[0], step}};
}

detail::StridedRows strided(const TensorRef& rows) {
  return {reinterpret_cast<u64>(rows.data), rows.strides[0], rows.strides[1]};
}

absl::Status check_match(const TensorRef& out, const TensorRef& index, const TensorRef& source,
                         double alpha) {
  if (source.dtype != out.dtype)
    return bad_argument("source is %s; it must be %s, like out", name_of(source.dtype),
                        name_of(out.dtype));
  Extents shape = out.shape;
  shape[0] = index.shape[0];
  if (source.shape != shape) {
    return bad_argument("source has the shape %s; it must be %s to match index and out",
                        to_string(source.shape), to_string(shape));
  }
  if (!is_float(out.dtype) && !(std::abs(alpha) <= 0x1p53 && alpha == std::trunc(alpha)))
    return bad_argument("alpha is %g; for integers it must be a whole number up to 2^53", alpha);
  return absl::OkStatus();
}

absl::Status add_in_order(const Kernel& kernel, detail::ScatterAddParams params, i64 count,
                          detail::RecordFold fold, detail::WorkspaceUse& use) {
  // A value that fits rides through the sort, and is never fetched from a random place.
  params.payload_is_value = params.width == 1 && size_of(fold.dtype) <= size_of(DType::kU32);
  fold.params = {.source = params.payload_is_value ? detail::SourceRows{} : params.source,
                 .target = params.target,
                 .destinations = params.destinations,
                 .width = params.width};
  const auto key_bits = static_cast<int>(std::bit_width(static_cast<u64>(params.destinations - 1)));
  detail::RecordSort sort;
  TILEPIPE_RETURN_IF_ERROR(use.lay_out([&]() -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(sort, detail::RecordSort::plan(use, count, sizeof(u32), key_bits));
    fold.plan(use, count);
    return absl::OkStatus();
  }));
  params.keys = {sort.keys()};
  params.payloads = sort.payloads();
  TILEPIPE_RETURN_IF_ERROR(kernel.launch_items(use.stream(), count, params));
  TILEPIPE_ASSIGN_OR_RETURN(const detail::SortedRecords records, sort.run(use.stream()));
  return fold.run(records, use.stream());
}

}  // namespace

std::vector<KernelSpec> scatter_kernels(bool all_types) {
  const Module& module = detail::scatter_module();
  std::vector<KernelSpec> kernels{{module, detail::kFindRunsKernel},
                                  {module, detail::kSettleCounterKernel}};
  for (const DType type : {DType::kF32, DType::kBf16, DType::kF16, DType::kF64, DType::kI32,
                           DType::kU32, DType::kI64, DType::kU64}) {
    if (!all_types && type != DType::kF32 && type != DType::kBf16) continue;
    kernels.push_back({module, scatter_add_type(type)});
    if (!is_float(type)) continue;
    for (const Combine op : {Combine::kAdd, Combine::kMin, Combine::kMax}) {
      if (all_types || op == Combine::kAdd)
        kernels.push_back({module, detail::fold_kernel_type(type, op)});
    }
  }
  return kernels;
}

absl::Status scatter_add(const TensorRef& out, const TensorRef& index, const TensorRef& source,
                         const Stream& stream, const ScatterAddOptions& options) {
  if (index.rank() != 1 || (index.dtype != DType::kI32 && index.dtype != DType::kI64)) {
    return bad_argument("index is %s of shape %s; it must be i32 or i64, with one dimension",
                        name_of(index.dtype), to_string(index.shape));
  }
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef out_rows, as_rows({"out", out}));
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef index_rows, as_rows({"index", index}));
  TILEPIPE_ASSIGN_OR_RETURN(const TensorRef source_rows, as_rows({"source", source}));
  TILEPIPE_RETURN_IF_ERROR(check_match(out, index, source, options.alpha));
  TILEPIPE_RETURN_IF_ERROR(
      detail::check_output({"out", out_rows}, {{"index", index_rows}, {"source", source_rows}}));
  const i64 count = source_rows.rows();
  if (count == 0 || source_rows.cols() == 0) return absl::OkStatus();

  detail::ScatterAddParams params{.index = strided(index_rows),
                                  .index_bytes = size_of(index.dtype),
                                  .source = {strided(source_rows), options.alpha},
                                  .target = strided(out_rows),
                                  .destinations = out_rows.rows(),
                                  .width = source_rows.cols()};
  const DeterministicMode level = deterministic_level(options.deterministic);
  // Integer sums are exact in any order.
  const bool ordered =
      level != DeterministicMode::kNotGuaranteed && is_float(out.dtype) && out_rows.rows() > 0;
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, detail::scatter_module().kernel(
                                                     stream.device(), scatter_add_type(out.dtype)));
  const auto work = [&](detail::WorkspaceUse& use) -> absl::Status {
    TILEPIPE_ASSIGN_OR_RETURN(params.faults,
                              use.fault_log({"scatter_add", "the rows of out", "position"}));
    return ordered ? add_in_order(kernel, params, count, {out.dtype, Combine::kAdd, level}, use)
                   : kernel.launch_items(stream, count * params.width, params);
  };
  return detail::WorkspaceUse::run("scatter_add", options.workspace, stream, work);
}

}  // namespace tilepipe
