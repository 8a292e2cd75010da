// Loading and launching a GPU's kernels, and the probes of debug mode.
#include <array>
#include <cstring>

#include <tilepipe/runtime/device/detail/gpu_backend.h>
#include <tilepipe/runtime/device/detail/probe_reader.h>
#include <tilepipe/runtime/device/status.h>
#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe::detail {
namespace {

using isa::detail::KernelFacts;
using isa::detail::ProbeBoard;
using isa::detail::ProbeTrace;

// Holds its own attributes, so it must stay where it is.
struct LaunchConfig {
  LaunchConfig(const KernelFacts& facts, Grid grid, void* stream, bool may_overlap) {
    config.gridDimX = static_cast<unsigned>(grid.x);
    config.gridDimY = static_cast<unsigned>(grid.y);
    config.gridDimZ = static_cast<unsigned>(grid.z);
    config.blockDimX = static_cast<unsigned>(facts.shape.threads);
    config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = static_cast<unsigned>(facts.smem_bytes);
    config.hStream = static_cast<CUstream>(stream);
    config.attrs = attributes.data();
    if (facts.shape.cluster > 1) {
      CUlaunchAttribute& cluster = attributes[config.numAttrs++];
      cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      cluster.value.clusterDim = {static_cast<unsigned>(facts.shape.cluster), 1, 1};
    }
    if (may_overlap && facts.shape.overlaps_previous) {
      CUlaunchAttribute& overlap = attributes[config.numAttrs++];
      overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      overlap.value.programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  std::array<CUlaunchAttribute, 2> attributes{};
  CUlaunchConfig config{};
};

}  // namespace

absl::StatusOr<void*> GpuBackend::variable(CUmodule module, const char* name) {
  CUdeviceptr address = 0;
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuModuleGetGlobal, &address, nullptr, module, name));
  return bit_cast<void*>(address);
}

// A compiler can make code for another layout than its own `sizeof` tells of, as CUDA 12.9 and 13.0
// do for an empty no_unique_address member.
absl::Status GpuBackend::check_layout(CUfunction function, const KernelImage& image,
                                      const KernelFacts& facts) {
  size_t offset = 0;
  auto bytes = static_cast<size_t>(facts.params_bytes);
  if (cu_.cuFuncGetParamInfo != nullptr)
    TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuFuncGetParamInfo, function, 0, &offset, &bytes));
  const int on_host =
      image.simulated == nullptr ? facts.params_bytes : image.simulated->facts.params_bytes;
  if (std::cmp_equal(bytes, on_host)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "the code of %s takes %d bytes of params, and the host passes %d, so it would read them at "
      "the wrong places; keep no_unique_address and members that differ by compiler out of "
      "Params",
      image.name, bytes, on_host));
}

absl::StatusOr<LoadedKernel> GpuBackend::load(const KernelImage& image) {
  const BesideCaptures scope(*this);
  CUmodule module = nullptr;
  TILEPIPE_RETURN_IF_ERROR(in_context("loading " + image.name,
                                      TILEPIPE_CU(cuModuleLoadData, &module, image.cubin.data())));
  const Handle owner = own(module, cu_.cuModuleUnload);
  CUfunction function = nullptr;
  TILEPIPE_RETURN_IF_ERROR(
      in_context("loading " + image.name,
                 TILEPIPE_CU(cuModuleGetFunction, &function, module, "tilepipe_kernel")));
  LoadedKernel kernel{image.name, {}, 0, Handle(owner, function)};
  TILEPIPE_ASSIGN_OR_RETURN(const void* facts, variable(module, "tilepipe_facts"));
  TILEPIPE_RETURN_IF_ERROR(read(side_stream_, &kernel.facts, facts, sizeof kernel.facts));
  TILEPIPE_RETURN_IF_ERROR(check_layout(function, image, kernel.facts));
  TILEPIPE_RETURN_IF_ERROR(validate(image.name, kernel.facts, architecture_));
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuFuncSetAttribute, function,
                                       CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                       kernel.facts.smem_bytes));
  TILEPIPE_ASSIGN_OR_RETURN(kernel.resident_blocks, resident_blocks(function, kernel.facts));
  if (kernel.resident_blocks == 0)
    return bad_argument("not one cluster of %s fits %s", image.name, info_.name);
  if (info_.probed) {
    TILEPIPE_ASSIGN_OR_RETURN(void* const probe, variable(module, "tilepipe_probe"));
    TILEPIPE_RETURN_IF_ERROR(write(side_stream_, probe, &probe_, sizeof probe_));
  }
  return kernel;
}

absl::Status GpuBackend::launch(void* stream, const LoadedKernel& kernel, Grid grid,
                                std::span<const u8> params) {
  const Current current(*this);
  const LaunchConfig launch(kernel.facts, grid, stream, !info_.probed);
  const auto start = [&] {
    void* argument = const_cast<u8*>(params.data());
    return TILEPIPE_CU(cuLaunchKernelEx, &launch.config, static_cast<CUfunction>(kernel.code.get()),
                       &argument, nullptr);
  };
  return info_.probed ? launch_probed(stream, kernel.name, start) : start();
}

std::vector<Timeline> GpuBackend::take_timelines() {
  const std::lock_guard lock(probe_mutex_);
  return std::exchange(timelines_, {});
}

absl::StatusOr<int> GpuBackend::resident_blocks(CUfunction function, const KernelFacts& facts) {
  int count = 0;
  if (facts.shape.cluster == 1) {
    TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuOccupancyMaxActiveBlocksPerMultiprocessor, &count,
                                         function, facts.shape.threads,
                                         static_cast<size_t>(facts.smem_bytes)));
    return count * info_.sms;
  }
  const LaunchConfig query(facts, {facts.shape.cluster}, nullptr, false);
  TILEPIPE_RETURN_IF_ERROR(
      TILEPIPE_CU(cuOccupancyMaxActiveClusters, &count, function, &query.config));
  return count * facts.shape.cluster;
}

absl::Status GpuBackend::open_probe() {
  void* board = nullptr;
  TILEPIPE_RETURN_IF_ERROR(
      TILEPIPE_CU(cuMemHostAlloc, &board, sizeof(ProbeBoard), CU_MEMHOSTALLOC_DEVICEMAP));
  board_ = Handle(board, cu_.cuMemFreeHost);
  CUdeviceptr mapped = 0;
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuMemHostGetDevicePointer, &mapped, board, 0));
  if (options_.trace) {
    TILEPIPE_ASSIGN_OR_RETURN(void* const trace, allocate(sizeof(ProbeTrace)));
    trace_ = Handle(trace, [this](void* pointer) { GpuBackend::free(pointer); });
  }
  probe_ = {bit_cast<ProbeBoard*>(mapped), static_cast<ProbeTrace*>(trace_.get()),
            static_cast<u64>(options_.wait_limit_seconds * 1e9)};
  return absl::OkStatus();
}

// One at a time, since all launches share the board.
absl::Status GpuBackend::launch_probed(void* stream, const std::string& name,
                                       absl::FunctionRef<absl::Status()> start) {
  const std::lock_guard lock(probe_mutex_);
  TILEPIPE_ASSIGN_OR_RETURN(const bool capturing, is_capturing(stream));
  if (capturing) {
    return absl::FailedPreconditionError(
        "a device in debug or trace mode waits for each launch, so it cannot be captured");
  }
  const auto& board = *static_cast<ProbeBoard*>(std::memset(board_.get(), 0, sizeof(ProbeBoard)));
  if (trace_ != nullptr)
    TILEPIPE_RETURN_IF_ERROR(fill(stream, trace_.get(), 0, sizeof(ProbeTrace)));
  absl::Status ended = start();
  if (ended.ok()) ended = synchronize(stream);
  if (!ended.ok()) {
    std::optional<Report> hang = read_hang(board);
    if (!hang) return ended;
    hang->kernel = name;
    return hang->to_status();
  }
  if (trace_ == nullptr) return absl::OkStatus();
  const auto trace = std::make_unique<ProbeTrace>();
  TILEPIPE_RETURN_IF_ERROR(read(stream, trace.get(), trace_.get(), sizeof(ProbeTrace)));
  Timeline& timeline = timelines_.emplace_back(read_timeline(board, *trace));
  timeline.kernel = name;
  timeline.logical_time = info_.simulated;
  timeline.cycles_per_us = clock_khz_ / 1e3;
  return absl::OkStatus();
}

}  // namespace tilepipe::detail
