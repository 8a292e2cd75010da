// The stable sort of records: CUB on a GPU, and the standard library on the simulator.
#pragma once

#include <tilepipe/ops/scatter/detail/cub_sort.h>
#include <tilepipe/ops/scatter/detail/workspace_use.h>
#include <tilepipe/ops/scatter/device/detail/records.h>

namespace tilepipe::detail {

inline constexpr i64 kMaxRecords = (i64{1} << 31) - 1;

class RecordSort {
 public:
  // Keys have 4 or 8 bytes, and only their low `key_bits` count.
  static absl::StatusOr<RecordSort> plan(WorkspaceUse& use, i64 count, int key_bytes, int key_bits);

  // For a kernel to fill.
  u64 keys() const { return reinterpret_cast<u64>(sort_.keys[0]); }
  GlobalPtr<u32> payloads() const { return {reinterpret_cast<u64>(sort_.payloads[0])}; }
  // Makes every place empty, for a kernel that fills only some.
  absl::Status clear(const Stream& stream) const;

  absl::StatusOr<SortedRecords> run(const Stream& stream, int thread_bits = 0) const;

 private:
  TilepipeCubSort sort_{};
};

// Calls CUB, and gives the thread its context back.
absl::Status sort_on_gpu(TilepipeCubSort& sort);

}  // namespace tilepipe::detail
