// Streams, events and graphs, and the rules of capture.
#include <algorithm>
#include <utility>

#include <tilepipe/runtime/sim/driver/card.h>

namespace tilepipe::sim::driver {
namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local bool null_stream_is_own = false;

void refuse_captured_event(Card& card, const Event& event) {
  if (event.capture != nullptr)
    card.invalidate(*event.capture, CUDA_ERROR_CAPTURED_EVENT,
                    "the event was recorded in a capture");
}

void wait_for_event(Card& card, Stream& stream, const Event& event) {
  const bool event_is_captured = event.capture != nullptr && event.capture->is_open();
  if (!event_is_captured) refuse_captured_event(card, event);
  if (event_is_captured && &stream == &card.gpu.default_stream())
    card.invalidate(*event.capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                    "the default stream cannot join a capture");
  if (stream.capture != nullptr && stream.capture != event.capture && event.time) {
    card.invalidate(
        *stream.capture,
        event_is_captured ? CUDA_ERROR_STREAM_CAPTURE_MERGE : CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
        "a captured stream waits for an event from outside its capture");
  }
  card.gpu.wait(stream, event);
}

void begin_capture(Card& card, Stream& stream, CUstreamCaptureMode mode) {
  if (&stream == &card.gpu.default_stream())
    refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the default stream cannot be captured");
  if (stream.capture != nullptr)
    refuse(CUDA_ERROR_ILLEGAL_STATE, "the stream is already being captured");
  Gpu::begin_capture(stream);
  card.captures[stream.capture.get()] = {mode, std::this_thread::get_id()};
}

CUgraph end_capture(Card& card, Stream& stream) {
  if (stream.capture == nullptr)
    refuse(CUDA_ERROR_ILLEGAL_STATE, "the stream is not being captured");
  if (stream.branch != 0)
    card.invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
                    "a capture ends in the stream that began it");
  const std::shared_ptr<Graph> graph = Gpu::end_capture(stream);
  const Capture capture = card.captures.extract(graph.get()).mapped();
  if (capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
      capture.thread != std::this_thread::get_id())
    refuse(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
           "this capture must end on the thread that began it");
  if (capture.invalidated)
    refuse(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier call broke the capture");
  if (!graph->is_joined())
    refuse(CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
           "the capture has not waited for another stream's work in it");
  return card.graphs.add(graph);
}

void add_capture_functions(Api& driver) {
  driver.cuThreadExchangeStreamCaptureMode = [](CUstreamCaptureMode* mode) {
    if (mode == nullptr) return CUDA_ERROR_INVALID_VALUE;
    std::swap(*mode, thread_mode);
    return CUDA_SUCCESS;
  };
  driver.cuStreamBeginCapture = [](CUstream stream, CUstreamCaptureMode mode) {
    return in_context([&](Card& card) { begin_capture(card, card.stream(stream), mode); });
  };
  driver.cuStreamEndCapture = [](CUstream stream, CUgraph* graph) {
    if (graph == nullptr) return CUDA_ERROR_INVALID_VALUE;
    *graph = nullptr;
    return in_context([&](Card& card) { *graph = end_capture(card, card.stream(stream)); });
  };
  driver.cuStreamIsCapturing = [](CUstream stream, CUstreamCaptureStatus* status) {
    return in_context([&](Card& card) {
      const auto found = card.captures.find(card.stream(stream).capture.get());
      pointee(status) = found == card.captures.end() ? CU_STREAM_CAPTURE_STATUS_NONE
                        : found->second.invalidated  ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    });
  };
  driver.cuGraphInstantiateWithFlags =
      [](CUgraphExec* executable, CUgraph graph,
         unsigned long long /*flags*/) {  // NOLINT(google-runtime-int)
        return in_context(
            [&](Card& card) { pointee(executable) = card.executables.add(card.graphs[graph]); });
      };
  driver.cuGraphLaunch = [](CUgraphExec executable, CUstream handle) {
    return in_context([&](Card& card) {
      Stream& stream = card.stream_for_work(handle);
      if (stream.capture != nullptr)
        card.invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                        "a graph's launch cannot be captured");
      require(card.gpu.replay(stream, card.executables[executable]));
    });
  };
  // Nothing changes a graph after its capture, so these share it.
  driver.cuGraphClone = [](CUgraph* clone, CUgraph graph) {
    return in_context([&](Card& card) { pointee(clone) = card.graphs.add(card.graphs[graph]); });
  };
  driver.cuGraphExecUpdate = [](CUgraphExec executable, CUgraph handle,
                                CUgraphExecUpdateResultInfo* result) {
    return in_context([&](Card& card) {
      const std::shared_ptr<Graph>& graph = card.graphs[handle];
      const bool alike = std::ranges::equal(card.executables[executable]->commands, graph->commands,
                                            {}, &Graph::Command::branch, &Graph::Command::branch);
      pointee(result) = {
          alike ? CU_GRAPH_EXEC_UPDATE_SUCCESS : CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED,
          nullptr, nullptr};
      if (!alike) refuse(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE, "the graphs differ in their shape");
      card.executables.replace(executable, graph);
    });
  };
  driver.cuGraphDestroy = [](CUgraph graph) {
    return in_context([&](Card& card) { card.graphs.remove(graph); });
  };
  driver.cuGraphExecDestroy = [](CUgraphExec executable) {
    return in_context([&](Card& card) { card.executables.remove(executable); });
  };
}

void add_event_functions(Api& driver) {
  driver.cuEventCreate = [](CUevent* event, unsigned /*flags*/) {
    return in_context(
        [&](Card& card) { pointee(event) = card.events.add(std::make_shared<Event>()); });
  };
  driver.cuEventDestroy = [](CUevent event) {
    return in_context([&](Card& card) { card.events.remove(event); });
  };
  driver.cuEventRecord = [](CUevent event, CUstream stream) {
    return in_context(
        [&](Card& card) { Gpu::record(card.stream_for_work(stream), *card.events[event]); });
  };
  driver.cuStreamWaitEvent = [](CUstream stream, CUevent event, unsigned /*flags*/) {
    return in_context([&](Card& card) {
      wait_for_event(card, card.stream_for_work(stream), *card.events[event]);
    });
  };
  driver.cuEventSynchronize = [](CUevent event) {
    return in_context([&](Card& card) {
      refuse_captured_event(card, *card.events[event]);
      card.refuse_if_unsafe("a wait for an event");
      card.gpu.synchronize(*card.events[event]);
    });
  };
  driver.cuEventElapsedTime = [](float* milliseconds, CUevent start, CUevent stop) {
    return in_context([&](Card& card) {
      const auto time_of = [&](const Event& event) {
        refuse_captured_event(card, event);
        if (!event.time) refuse(CUDA_ERROR_INVALID_HANDLE, "the event has not been recorded");
        return *event.time;
      };
      pointee(milliseconds) = std::chrono::duration<float, std::milli>(time_of(*card.events[stop]) -
                                                                       time_of(*card.events[start]))
                                  .count();
    });
  };
}

}  // namespace

void use_per_thread_stream(bool per_thread) { null_stream_is_own = per_thread; }

Stream& Card::stream(CUstream handle) {
  if (handle == CU_STREAM_PER_THREAD || (handle == nullptr && null_stream_is_own)) {
    std::shared_ptr<Stream>& own = thread_streams[std::this_thread::get_id()];
    if (own == nullptr) blocking_streams.insert((own = gpu.create_stream()).get());
    return *own;
  }
  return handle == nullptr || handle == CU_STREAM_LEGACY ? gpu.default_stream() : *streams[handle];
}

Stream& Card::stream_for_work(CUstream handle) {
  Stream& own = stream(handle);
  Stream& legacy = gpu.default_stream();
  if (own.capture != nullptr) {
    if (captures.at(own.capture.get()).invalidated)
      refuse(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier call broke the capture");
  } else if (blocking_streams.contains(&own)) {
    own.queue->wait_for(legacy.queue->done());
  } else if (&own == &legacy) {
    for (const Stream* other : blocking_streams) {
      if (other->capture != nullptr)
        invalidate(*other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                   "the default stream would wait for a captured one");
      own.queue->wait_for(other->queue->done());
    }
  }
  return own;
}

void Card::refuse_if_unsafe(const char* what) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const auto& [graph, capture] : captures) {
    const bool forbids =
        capture.thread == std::this_thread::get_id()
            ? capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED
            : capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == capture.mode;
    if (forbids)
      invalidate(*graph, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                 absl::StrFormat("a capture's mode forbids %s", what));
  }
}

void Card::invalidate(const Graph& capture, CUresult result, const std::string& reason) {
  if (const auto found = captures.find(&capture); found != captures.end())
    found->second.invalidated = true;
  refuse(result, "%s", reason);
}

void add_stream_functions(Api& driver) {
  add_capture_functions(driver);
  add_event_functions(driver);
  driver.cuStreamCreate = [](CUstream* stream, unsigned flags) {
    return in_context([&](Card& card) {
      pointee(stream) = card.streams.add(card.gpu.create_stream());
      if ((flags & CU_STREAM_NON_BLOCKING) == 0)
        card.blocking_streams.insert(&card.stream(*stream));
    });
  };
  driver.cuStreamGetFlags = [](CUstream handle, unsigned* flags) {
    return in_context([&](Card& card) {
      Stream* const stream = &card.stream(handle);
      const bool blocks =
          stream == &card.gpu.default_stream() || card.blocking_streams.contains(stream);
      pointee(flags) = blocks ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING;
    });
  };
  driver.cuLaunchHostFunc = [](CUstream stream, CUhostFn function, void* data) {
    return in_context([&](Card& card) {
      if (function == nullptr) refuse(CUDA_ERROR_INVALID_VALUE, "the function is a null pointer");
      require(card.gpu.call(card.stream_for_work(stream), [=] { function(data); }));
    });
  };
  driver.cuStreamDestroy = [](CUstream handle) {
    return in_context([&](Card& card) {
      Stream& stream = *card.streams[handle];
      if (stream.capture != nullptr && stream.branch == 0)
        card.captures.erase(Gpu::end_capture(stream).get());
      card.blocking_streams.erase(&stream);
      card.streams.remove(handle);
    });
  };
  driver.cuStreamSynchronize = [](CUstream handle) {
    return in_context([&](Card& card) {
      const Stream& stream = card.stream_for_work(handle);
      if (stream.capture != nullptr)
        card.invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                        "the host waits for a captured stream");
      card.refuse_if_unsafe("a wait for a stream");
      card.gpu.synchronize(stream);
    });
  };
  driver.cuCtxSynchronize = [] {
    return in_context([](Card& card) {
      for (auto& [graph, capture] : card.captures) capture.invalidated = true;
      if (!card.captures.empty())
        refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
               "the host waits for a context with a captured stream");
      card.gpu.synchronize();
    });
  };
}

}  // namespace tilepipe::sim::driver
