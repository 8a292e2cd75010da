// A GPU's streams, events and graphs.
#include <algorithm>
#include <map>
#include <shared_mutex>

#include <tilepipe/runtime/device/detail/gpu_backend.h>
#include <tilepipe/runtime/device/status.h>

namespace tilepipe::detail {

// The streams that tilepipe knows in one context, which every `DeviceContext` of a GPU shares.
struct GpuBackend::Streams {
  // Shared while the host waits for all work, so that no capture begins.
  std::shared_mutex waiting;
  std::mutex mutex;
  std::multimap<void*, bool> known;  // True for tilepipe's own, and false for a borrowed one.
  int captures = 0;
};

absl::Status GpuBackend::open_streams() {
  static std::mutex mutex;
  static std::map<std::pair<const Driver*, CUcontext>, std::weak_ptr<Streams>> by_context;
  const std::lock_guard lock(mutex);
  std::weak_ptr<Streams>& known = by_context[{&cu_, context_}];
  streams_ = known.lock();
  if (streams_ == nullptr) known = streams_ = std::make_shared<Streams>();
  return TILEPIPE_CU(cuStreamCreate, &side_stream_, CU_STREAM_NON_BLOCKING);
}

absl::StatusOr<Handle> GpuBackend::create_stream() {
  const Current current(*this);
  CUstream stream = nullptr;
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
  return remember(stream, own(stream, cu_.cuStreamDestroy));
}

absl::StatusOr<Handle> GpuBackend::borrow_stream(void* native) {
  return native == nullptr ? Handle() : remember(native, nullptr);
}

Handle GpuBackend::remember(void* stream, Handle owner) {
  const std::lock_guard lock(streams_->mutex);
  const auto entry = streams_->known.emplace(stream, owner != nullptr);
  return {stream, [streams = streams_, entry, owner = std::move(owner)](void* /*stream*/) {
            const std::lock_guard forgetting(streams->mutex);
            streams->known.erase(entry);
          }};
}

absl::Status GpuBackend::synchronize(void* stream) {
  const BesideCaptures scope(*this);
  return TILEPIPE_CU(cuStreamSynchronize, static_cast<CUstream>(stream));
}

// A wait for the context breaks every capture in it. So during one, the streams that are known and
// not captured are waited for one by one.
absl::Status GpuBackend::synchronize_all() {
  const BesideCaptures scope(*this);
  const std::shared_lock waiting(streams_->waiting);
  std::unique_lock lock(streams_->mutex);
  // A borrowed stream is not asked, since its owner may have destroyed it.
  const auto is_captured = [&](const auto& entry) {
    return entry.second && is_capturing(entry.first).value_or(false);
  };
  if (streams_->captures == 0 && std::ranges::none_of(streams_->known, is_captured)) {
    lock.unlock();
    return cu_.status_of(cu_.cuCtxSynchronize(), "cuCtxSynchronize");
  }
  for (const auto& [stream, own] : streams_->known) {
    TILEPIPE_ASSIGN_OR_RETURN(const bool captured, is_capturing(stream));
    if (!captured) TILEPIPE_RETURN_IF_ERROR(synchronize(stream));
  }
  return synchronize(nullptr);
}

absl::StatusOr<Handle> GpuBackend::record_event(void* stream) {
  const Current current(*this);
  CUevent event = nullptr;
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuEventCreate, &event, CU_EVENT_DEFAULT));
  Handle handle = own(event, cu_.cuEventDestroy);
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuEventRecord, event, static_cast<CUstream>(stream)));
  return handle;
}

absl::Status GpuBackend::wait_event(void* stream, void* event) {
  const Current current(*this);
  return TILEPIPE_CU(cuStreamWaitEvent, static_cast<CUstream>(stream), static_cast<CUevent>(event),
                     0);
}

absl::StatusOr<double> GpuBackend::seconds_between(void* start, void* stop) {
  const BesideCaptures scope(*this);
  float milliseconds = 0;
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuEventSynchronize, static_cast<CUevent>(start)));
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuEventSynchronize, static_cast<CUevent>(stop)));
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuEventElapsedTime, &milliseconds,
                                       static_cast<CUevent>(start), static_cast<CUevent>(stop)));
  return milliseconds / 1e3;
}

absl::Status GpuBackend::begin_capture(void* stream) {
  const Current current(*this);
  const std::scoped_lock lock(streams_->waiting, streams_->mutex);
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuStreamBeginCapture, static_cast<CUstream>(stream),
                                       CU_STREAM_CAPTURE_MODE_RELAXED));
  ++streams_->captures;
  return absl::OkStatus();
}

absl::StatusOr<Handle> GpuBackend::end_capture(void* stream) {
  const BesideCaptures scope(*this);
  CUgraph graph = nullptr;
  {
    const std::lock_guard lock(streams_->mutex);
    --streams_->captures;
    TILEPIPE_RETURN_IF_ERROR(
        TILEPIPE_CU(cuStreamEndCapture, static_cast<CUstream>(stream), &graph));
  }
  const Handle description = own(graph, cu_.cuGraphDestroy);
  CUgraphExec executable = nullptr;
  TILEPIPE_RETURN_IF_ERROR(TILEPIPE_CU(cuGraphInstantiateWithFlags, &executable, graph, 0));
  return own(executable, cu_.cuGraphExecDestroy);
}

absl::StatusOr<bool> GpuBackend::is_capturing(void* stream) {
  const Current current(*this);
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  TILEPIPE_RETURN_IF_ERROR(
      TILEPIPE_CU(cuStreamIsCapturing, static_cast<CUstream>(stream), &capture));
  return capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

absl::Status GpuBackend::replay(void* stream, void* graph) {
  const Current current(*this);
  return TILEPIPE_CU(cuGraphLaunch, static_cast<CUgraphExec>(graph), static_cast<CUstream>(stream));
}

}  // namespace tilepipe::detail
