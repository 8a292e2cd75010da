#include <algorithm>
#include <bit>
#include <vector>

#include <tilepipe/ops/gemm/detail/groups.h>

namespace tilepipe {
namespace {

using detail::check_groups;
using detail::GroupedShape;
using detail::OperandShape;

constexpr i64 kMaxGroups = 1 << 16;
constexpr int kMaxAlignment = 1 << 12;
// Of the smallest tile, so that any kernel can count its tiles in an int.
constexpr i64 kMaxTiles = i64{1} << 30;

// `groups` is null where the operand has no such dimension.
absl::Status check_leading(OperandShape operand, const i64* groups, const char* why) {
  const Extents& shape = operand.shape;
  if (groups == nullptr ? shape.size() == 2 : shape.size() == 3 && shape[0] == *groups)
    return absl::OkStatus();
  const Extents matrix(shape.end() - 2, shape.end());
  return bad_argument(
      "%s has the shape %s; it must be %s %s", operand.name, to_string(shape),
      to_string(groups == nullptr ? matrix : Extents{*groups, matrix[0], matrix[1]}), why);
}

absl::Status add_batch(OperandShape a, OperandShape b, const TensorRef& d, GroupedShape& shape) {
  shape.batched = d.rank() == 3;
  shape.groups = shape.batched ? d.shape[0] : 1;
  shape.grouping = shape.batched ? Grouping::kBatch : Grouping::kNone;
  for (const OperandShape& operand : {a, b}) {
    if (operand.shape.size() == 2 || (shape.batched && operand.shape[0] == 1)) continue;
    TILEPIPE_RETURN_IF_ERROR(check_leading(operand, shape.batched ? &shape.groups : nullptr,
                                           "to match d; experts need groups"));
  }
  return absl::OkStatus();
}

absl::Status add_groups(OperandShape a, OperandShape b, const Groups& groups, GroupedShape& shape) {
  using Layout = Groups::Layout;
  TILEPIPE_RETURN_IF_ERROR(check_groups(groups));
  const bool masked = groups.layout == Layout::kMasked;
  const bool along_k = groups.layout == Layout::kAlongK;
  shape.groups = groups.counts.cols();
  shape.batched = groups.layout != Layout::kContiguous;
  shape.grouping = masked ? Grouping::kMasked : along_k ? Grouping::kDepth : Grouping::kRows;
  const i64 extent = along_k ? shape.k : shape.m;
  shape.expected_count = groups.expected_count > 0 ? std::min<i64>(groups.expected_count, extent)
                         : masked                  ? extent
                                  : ceil_div(extent, std::max<i64>(shape.groups, 1));
  constexpr const char* kWhy = "for this layout and as many experts as there are counts";
  TILEPIPE_RETURN_IF_ERROR(check_leading(a, masked ? &shape.groups : nullptr, kWhy));
  return check_leading(b, along_k ? nullptr : &shape.groups, kWhy);
}

}  // namespace

absl::Status detail::check_groups(const Groups& groups) {
  const TensorRef& counts = groups.counts;
  TILEPIPE_RETURN_IF_ERROR(check_matrix("counts", counts, DType::kI32));
  if (counts.rank() != 1 || counts.cols() > kMaxGroups ||
      (counts.cols() > 1 && counts.strides[0] != 1)) {
    return bad_argument(
        "counts has the shape %s and the strides %s; it must be a packed vector of at most %d",
        to_string(counts.shape), to_string(counts.strides), kMaxGroups);
  }
  if (groups.layout > Groups::Layout::kAlongK)
    return bad_argument("the groups' layout is %d; it must be one of its enum's names",
                        static_cast<int>(groups.layout));
  if (!std::has_single_bit(static_cast<u32>(groups.alignment)) || groups.alignment < 0 ||
      groups.alignment > kMaxAlignment) {
    return bad_argument("the groups' alignment is %d; it must be a power of two up to %d",
                        groups.alignment, kMaxAlignment);
  }
  if (groups.expected_count < 0)
    return bad_argument("expected_count is %d; it must not be negative", groups.expected_count);
  return absl::OkStatus();
}

absl::Status check_counts(const Groups& groups, i64 extent, const Stream& stream) {
  TILEPIPE_RETURN_IF_ERROR(check_groups(groups));
  std::vector<i32> counts(static_cast<size_t>(groups.counts.cols()));
  TILEPIPE_RETURN_IF_ERROR(stream.read(
      {reinterpret_cast<u8*>(counts.data()), counts.size() * sizeof(i32)}, groups.counts.data));
  const char* unit = groups.layout == Groups::Layout::kAlongK ? "columns" : "rows";
  i64 end = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] < 0)
      return bad_argument("counts[%d] is %d; it must not be negative", i, counts[i]);
    if (counts[i] == 0) continue;
    end = (groups.layout == Groups::Layout::kMasked ? 0 : round_up<i64>(end, groups.alignment)) +
          counts[i];
    if (end > extent) {
      return bad_argument("counts[%d] is %d, which needs %d %s; a has %d", i, counts[i], end, unit,
                          extent);
    }
  }
  return absl::OkStatus();
}

namespace detail {

absl::StatusOr<GroupedShape> shape_of_product(OperandShape a, OperandShape b, const TensorRef& d,
                                              const Groups* groups) {
  GroupedShape shape;
  shape.m = a.shape[a.shape.size() - 2];
  shape.n = b.shape[b.shape.size() - 2];
  shape.k = a.shape.back();
  if (b.shape.back() != shape.k) {
    return bad_argument("%s is %s and %s is %s; as [M, K] and [N, K], they must have the same K",
                        a.name, to_string(a.shape), b.name, to_string(b.shape));
  }
  TILEPIPE_RETURN_IF_ERROR(groups == nullptr ? add_batch(a, b, d, shape)
                                             : add_groups(a, b, *groups, shape));
  const i64 row_tiles = shape.batched ? ceil_div<i64>(shape.m, 64) * shape.groups
                                      : ceil_div<i64>(shape.m, 64) + 2 * shape.groups;
  if (shape.n > 0 && row_tiles > kMaxTiles / ceil_div<i64>(shape.n, 64)) {
    return bad_argument("d has the shape %s; the limit is 2^30 tiles of 64 x 64",
                        to_string(d.shape));
  }
  if (groups != nullptr)
    TILEPIPE_RETURN_IF_ERROR(check_output({"d", d}, {{"counts", groups->counts}}));
  return shape;
}

WorkSchedule schedule_for(const WorkShape& work, const GroupedShape& shape, const Groups* groups,
                          int band_rows) {
  WorkSchedule schedule =
      WorkSchedule::over(work, static_cast<int>(shape.m), static_cast<int>(shape.n),
                         static_cast<int>(shape.k), static_cast<int>(shape.groups), band_rows);
  if (groups != nullptr) {
    schedule.alignment = groups->alignment;
    schedule.counts = {reinterpret_cast<u64>(groups->counts.data)};
  }
  return schedule;
}

absl::Status check_counts_if_simulated(const Groups* groups, const GroupedShape& shape,
                                       const Stream& stream) {
  if (groups == nullptr || !stream.device().info().simulated) return absl::OkStatus();
  TILEPIPE_ASSIGN_OR_RETURN(const bool capturing, stream.is_capturing());
  if (capturing) return absl::OkStatus();
  return check_counts(*groups, shape.grouping == Grouping::kDepth ? shape.k : shape.m, stream);
}

}  // namespace detail
}  // namespace tilepipe
