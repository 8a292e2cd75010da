#include <algorithm>
#include <array>

#include <tilepipe/ops/reduce/detail/operands.h>
#include <tilepipe/ops/scatter/detail/fold.h>

namespace tilepipe::detail {

const Module& scatter_module() {
  static const Module kModule = Module::built_in("scatter", R"(
#include <tilepipe/ops/scatter/device/detail/counter_kernel.h>
#include <tilepipe/ops/scatter/device/detail/fold_kernel.h>
#include <tilepipe/ops/scatter/device/detail/kernel.h>
using namespace tilepipe;)");
  return kModule;
}

std::string fold_kernel_type(DType dtype, Combine op) {
  constexpr std::array kOpNames{"kAdd", "kMin", "kMax"};
  return absl::StrFormat("detail::FoldRuns<%s, Combine::%s>", element_name(dtype),
                         kOpNames[static_cast<size_t>(op)]);
}

void RecordFold::plan(WorkspaceUse& use, i64 records) {
  params.records.count = records;
  params.runs = use.take<Run>(params.run_count());
  if (level == DeterministicMode::kGpuToGpu) return;
  const i64 sum_bytes = std::max(size_of(dtype), size_of(DType::kF32));
  params.chunk_sums =
      use.take<u8>(ceil_div(records, kFoldChunk) * params.width * sum_bytes).address;
}

absl::Status RecordFold::run(const SortedRecords& records, const Stream& stream) const {
  const DeviceContext& device = stream.device();
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel find, scatter_module().kernel(device, kFindRunsKernel));
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel fold,
                            scatter_module().kernel(device, fold_kernel_type(dtype, op)));
  FoldParams p = params;
  p.records = records;
  TILEPIPE_RETURN_IF_ERROR(find.launch_items(stream, p.run_count(), p));
  if (level != DeterministicMode::kGpuToGpu) {
    p.step = FoldParams::Step::kChunks;
    const i64 chunks = records.count < kFoldChunk ? 0 : ceil_div(records.count, kFoldChunk);
    TILEPIPE_RETURN_IF_ERROR(fold.launch_items(stream, chunks * p.width, p));
    p.step = FoldParams::Step::kAfterChunks;
  }
  return fold.launch_items(stream, p.run_count() * p.width, p);
}

}  // namespace tilepipe::detail
