// The shapes of plain, batched and grouped products, for every op that has them.
#pragma once

#include <tilepipe/ops/detail/arguments.h>
#include <tilepipe/ops/gemm/detail/fusion.h>

namespace tilepipe::detail {

// All but the values of the counts, which are on the device.
absl::Status check_groups(const Groups& groups);

struct GroupedShape : ProductExtents {
  i64 k = 0;
  Grouping grouping = Grouping::kNone;
  i64 expected_count = 0;  // Of a group's rows, or its columns of K.

  bool empty() const { return m == 0 || n == 0 || groups == 0; }
};

// A named shape of two or three dimensions, the last of which is K.
struct OperandShape {
  const char* name;
  const Extents& shape;
};

// Checks that A, B and the groups agree. `fuse` then checks D. `groups` may be null.
absl::StatusOr<GroupedShape> shape_of_product(OperandShape a, OperandShape b, const TensorRef& d,
                                              const Groups* groups);

WorkSchedule schedule_for(const WorkShape& work, const GroupedShape& shape, const Groups* groups,
                          int band_rows);

// `check_counts`, where that costs nothing: on the simulator, outside a capture.
absl::Status check_counts_if_simulated(const Groups* groups, const GroupedShape& shape,
                                       const Stream& stream);

}  // namespace tilepipe::detail
