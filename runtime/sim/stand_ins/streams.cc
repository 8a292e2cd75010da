// Streams, events and graphs. Work has run by the time it is given, so a query is a wait.
#include <tilepipe/runtime/sim/stand_ins/serve.h>

namespace tilepipe::sim::stand_ins {
namespace {

// The card has one priority.
void get_priority_range(int* least, int* greatest) {
  for (int* const each : {least, greatest}) {
    if (each != nullptr) *each = 0;
  }
}

// A stream's priority, and its device.
CUresult give_zero_for(CUstream stream, int* value) {
  unsigned flags = 0;
  pointee(value) = 0;
  return cu().cuStreamGetFlags(stream, &flags);
}

CUresult add_callback(CUstream stream, CUstreamCallback callback, void* data) {
  if (callback == nullptr) refuse(CUDA_ERROR_INVALID_VALUE, "the callback is a null pointer");
  // It is not captured, so it is called before this returns.
  check(cu().cuStreamSynchronize(stream));
  callback(stream, CUDA_SUCCESS, data);
  return CUDA_SUCCESS;
}

CUresult record_with_flags(CUevent event, CUstream stream, unsigned flags) {
  if (flags != 0) refuse(CUDA_ERROR_NOT_SUPPORTED, "an event outside its graph is not modelled");
  return cu().cuEventRecord(event, stream);
}

// All that follows `graph` in each version is also about the graph's nodes.
CUresult get_capture_info(CUstream stream, CUstreamCaptureStatus* status, u64* id, CUgraph* graph,
                          const void* nodes) {
  check(cu().cuStreamIsCapturing(stream, status));
  if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_SUCCESS;
  if (graph != nullptr || nodes != nullptr)
    refuse(CUDA_ERROR_NOT_SUPPORTED, "the nodes of a graph are not modelled");
  return driver::in_context([&](driver::Card& card) {
    if (id != nullptr) *id = card.captures.at(card.stream(stream).capture.get()).id;
  });
}

CUresult instantiate(CUgraphExec* executable, CUgraph graph) {
  return cu().cuGraphInstantiateWithFlags(executable, graph, 0);
}

}  // namespace

TILEPIPE_SERVE(cuStreamCreateWithPriority, kSameAs<&Api::cuStreamCreate>)
TILEPIPE_SERVE(cuStreamGetPriority, give_zero_for)
TILEPIPE_SERVE(cuCtxGetStreamPriorityRange, get_priority_range)
TILEPIPE_SERVE(cuStreamQuery, kSameAs<&Api::cuStreamSynchronize>)
TILEPIPE_SERVE(cuStreamAddCallback, add_callback)
TILEPIPE_SERVE(cuStreamDestroy, kSameAs<&Api::cuStreamDestroy>)
TILEPIPE_SERVE(cuStreamGetCtx, [](CUstream /*stream*/, CUcontext* context) {
  return cu().cuCtxGetCurrent(context);
})
TILEPIPE_SERVE(cuStreamGetCaptureInfo_v2, get_capture_info)
TILEPIPE_SERVE(cuStreamGetCaptureInfo_v3, get_capture_info)
TILEPIPE_SERVE(cuEventQuery, kSameAs<&Api::cuEventSynchronize>)
TILEPIPE_SERVE(cuEventRecordWithFlags, record_with_flags)
TILEPIPE_SERVE(cuEventDestroy, kSameAs<&Api::cuEventDestroy>)
TILEPIPE_SERVE(cuEventElapsedTime, kSameAs<&Api::cuEventElapsedTime>)
TILEPIPE_SERVE(cuGraphInstantiate_v2, instantiate)
TILEPIPE_SERVE(cuGraphUpload, ignore_hint)

TILEPIPE_SERVE(cudaStreamCreate, [](CUstream* stream) { return cu().cuStreamCreate(stream, 0); })
TILEPIPE_SERVE(cudaStreamCreateWithFlags, kSameAs<&Api::cuStreamCreate>)
TILEPIPE_SERVE(cudaStreamCreateWithPriority, kSameAs<&Api::cuStreamCreate>)
TILEPIPE_SERVE(cudaStreamDestroy, kSameAs<&Api::cuStreamDestroy>)
TILEPIPE_SERVE(cudaStreamGetFlags, kSameAs<&Api::cuStreamGetFlags>)
TILEPIPE_SERVE(cudaStreamGetPriority, give_zero_for)
TILEPIPE_SERVE(cudaStreamGetDevice, give_zero_for)
TILEPIPE_SERVE(cudaDeviceGetStreamPriorityRange, get_priority_range)
TILEPIPE_SERVE(cudaStreamSetAttribute, ignore_hint)
TILEPIPE_SERVE(cudaStreamSynchronize, kSameAs<&Api::cuStreamSynchronize>)
TILEPIPE_SERVE(cudaStreamQuery, kSameAs<&Api::cuStreamSynchronize>)
TILEPIPE_SERVE(cudaStreamWaitEvent, kSameAs<&Api::cuStreamWaitEvent>)
TILEPIPE_SERVE(cudaStreamAddCallback, add_callback)
TILEPIPE_SERVE(cudaLaunchHostFunc, kSameAs<&Api::cuLaunchHostFunc>)
TILEPIPE_SERVE(cudaEventCreate, [](CUevent* event) { return cu().cuEventCreate(event, 0); })
TILEPIPE_SERVE(cudaEventCreateWithFlags, kSameAs<&Api::cuEventCreate>)
TILEPIPE_SERVE(cudaEventDestroy, kSameAs<&Api::cuEventDestroy>)
TILEPIPE_SERVE(cudaEventRecord, kSameAs<&Api::cuEventRecord>)
TILEPIPE_SERVE(cudaEventRecordWithFlags, record_with_flags)
TILEPIPE_SERVE(cudaEventSynchronize, kSameAs<&Api::cuEventSynchronize>)
TILEPIPE_SERVE(cudaEventQuery, kSameAs<&Api::cuEventSynchronize>)
TILEPIPE_SERVE(cudaEventElapsedTime, kSameAs<&Api::cuEventElapsedTime>)
TILEPIPE_SERVE(cudaEventElapsedTime_v2, kSameAs<&Api::cuEventElapsedTime>)
TILEPIPE_SERVE(cudaStreamBeginCapture, kSameAs<&Api::cuStreamBeginCapture>)
TILEPIPE_SERVE(cudaStreamEndCapture, kSameAs<&Api::cuStreamEndCapture>)
TILEPIPE_SERVE(cudaStreamIsCapturing, kSameAs<&Api::cuStreamIsCapturing>)
TILEPIPE_SERVE(cudaStreamGetCaptureInfo, get_capture_info)
TILEPIPE_SERVE(cudaStreamGetCaptureInfo_v2, get_capture_info)
TILEPIPE_SERVE(cudaStreamGetCaptureInfo_v3, get_capture_info)
TILEPIPE_SERVE(cudaThreadExchangeStreamCaptureMode,
               kSameAs<&Api::cuThreadExchangeStreamCaptureMode>)
TILEPIPE_SERVE(cudaGraphInstantiate, instantiate)
TILEPIPE_SERVE(cudaGraphInstantiateWithFlags, instantiate)
TILEPIPE_SERVE(cudaGraphClone, kSameAs<&Api::cuGraphClone>)
TILEPIPE_SERVE(cudaGraphExecUpdate, kSameAs<&Api::cuGraphExecUpdate>)
TILEPIPE_SERVE(cudaGraphUpload, ignore_hint)
TILEPIPE_SERVE(cudaGraphLaunch, kSameAs<&Api::cuGraphLaunch>)
TILEPIPE_SERVE(cudaGraphDestroy, kSameAs<&Api::cuGraphDestroy>)
TILEPIPE_SERVE(cudaGraphExecDestroy, kSameAs<&Api::cuGraphExecDestroy>)

}  // namespace tilepipe::sim::stand_ins
