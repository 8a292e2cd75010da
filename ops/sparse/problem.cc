#include <tilepipe/ops/sparse/checks.h>
#include <tilepipe/ops/sparse/problem.h>

namespace tilepipe::detail {
namespace {

using Way = MatrixAccess::Way;

absl::Status check_tensors(const SparseCall& call) {
  TILEPIPE_RETURN_IF_ERROR(call.sparse.packed_meta
                               ? check_packed(call.sparse_name(), call.sparse)
                               : check_natural(call.sparse_name(), call.sparse));
  TILEPIPE_RETURN_IF_ERROR(check_plain_inputs(call.values(), call.other()));
  TILEPIPE_RETURN_IF_ERROR(check_argument(call.other(), {call.dense.dtype}));
  if (call.d.dtype == DType::kI32 && !is_float(call.dense.dtype))
    return check_argument({"d", call.d}, {DType::kI32});
  return check_argument({"d", call.d}, {DType::kBf16, DType::kF16, DType::kF32});
}

// The config's members that the tensors fix.
GemmConfig given_by(const SparseCall& call, const EpilogueConfig& epilogue) {
  const DType type = call.dense.dtype;
  const bool fits = fits_tma(call.dense, Way::kTmaLoad);
  const bool fits_transposed =
      size_of(type) == 2 && fits_tma(call.dense.transposed(), Way::kTmaLoad);
  const bool by_tma = (fits || fits_transposed) && fits_tma(call.sparse.values, Way::kTmaLoad);
  return {.input = as_multiplied(call.swapped ? type : call.sparse.values.dtype),
          .input_b = as_multiplied(call.swapped ? call.sparse.values.dtype : type),
          .output = call.d.dtype,
          .summing = is_fp8(type) && !call.options.fast_accumulation ? Summing::kPromoted
                                                                     : Summing::kTensorCores,
          .a_transposed = by_tma && !fits && call.swapped,
          .b_transposed = by_tma && !fits && !call.swapped,
          .tma_operands = by_tma,
          .tma_output = fits_tma(call.d, Way::kTmaStore),
          .epilogue = epilogue,
          .schedule = call.swapped ? Schedule::kSwapped : Schedule::kCooperative};
}

}  // namespace

absl::StatusOr<CheckedGemm> check_call(const SparseCall& call, const DeviceContext& device) {
  const GemmOptions& options = call.options;
  TILEPIPE_RETURN_IF_ERROR(require_arch(device, call.op(), "sm_90a"));
  TILEPIPE_RETURN_IF_ERROR(check_tensors(call));
  TILEPIPE_ASSIGN_OR_RETURN(const int sms, usable_sms(device.info().sms, options));
  const Extents expanded{call.sparse.rows(), call.sparse.cols()};
  TILEPIPE_ASSIGN_OR_RETURN(
      const GroupedShape shape,
      shape_of_product({"a", call.swapped ? call.dense.shape : expanded},
                       {"b", call.swapped ? expanded : call.dense.shape}, call.d, nullptr));
  TILEPIPE_ASSIGN_OR_RETURN(const Fusion fusion, fuse(options.epilogue, shape, call.d));
  if (fusion.config.gate == Gate::kHalves) {
    return absl::UnimplementedError(absl::StrFormat(
        "%s has no gate of two halves: interleave the rows of b, and use Gate::kInterleaved",
        call.op()));
  }
  TILEPIPE_RETURN_IF_ERROR(
      check_output({"d", call.d}, {call.values(), call.metadata(), call.other()}));
  return CheckedGemm{{.given = given_by(call, fusion.config),
                      .m = shape.m,
                      .n = shape.n,
                      .k = shape.k,
                      .sms = sms,
                      .one_order = needs_one_order(options),
                      .pinned = options.tiling},
                     shape,
                     fusion.params};
}

}  // namespace tilepipe::detail
