// A simulated card as its driver sees it: the primary context, and the objects that live in it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include <absl/functional/function_ref.h>
#include <absl/strings/str_format.h>

#include <tilepipe/runtime/device/detail/cuda_driver.h>
#include <tilepipe/runtime/sim/gpu.h>
#include <tilepipe/runtime/sim/ptx/program.h>

namespace tilepipe::sim::driver {

// Thrown by a call that breaks a rule, or whose work fails.
struct Refusal {
  CUresult result;
  absl::Status reason;
};

template <class... Args>
[[noreturn]] void refuse(CUresult result, const absl::FormatSpec<Args...>& format,
                         const Args&... args) {
  throw Refusal{result, absl::InvalidArgumentError(absl::StrFormat(format, args...))};
}

// Throws for a status that is not OK. A kernel's report becomes CUDA_ERROR_LAUNCH_FAILED.
void require(const absl::Status& status, CUresult otherwise = CUDA_ERROR_INVALID_VALUE);

// Never the same twice, so that a stale handle is always caught.
u64 next_handle();

// The objects of one kind in a context, by their handles.
template <class Handle, class Object> class Handles {
 public:
  explicit Handles(const char* kind) : kind_(kind) {}

  Handle add(std::shared_ptr<Object> object) {
    const auto handle = bit_cast<Handle>(next_handle());
    objects_[handle] = std::move(object);
    return handle;
  }
  const std::shared_ptr<Object>& operator[](Handle handle) const {
    const auto found = objects_.find(handle);
    if (found == objects_.end())
      refuse(CUDA_ERROR_INVALID_HANDLE, "the %s is not one of the current context", kind_);
    return found->second;
  }
  void remove(Handle handle) {
    (*this)[handle];
    objects_.erase(handle);
  }
  size_t size() const { return objects_.size(); }

 private:
  const char* kind_;
  std::map<Handle, std::shared_ptr<Object>> objects_;
};

struct Function {
  std::string name;  // For reports.
  std::shared_ptr<const ptx::Program> program;
  int max_dynamic_shared_bytes = 0;
  bool foreign = true;  // Unless tilepipe's own backend has loaded it as one of its kernels.
};

struct Module {
  std::shared_ptr<const ptx::Syntax> syntax;
  std::shared_ptr<const ptx::Globals> globals;
  std::map<std::string, CUfunction> functions = {};
};

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  bool invalidated = false;
};

struct Card {
  // The card is the driver's device `ordinal` for as long as it lives.
  static std::shared_ptr<Card> install(const detail::Architecture& architecture,
                                       const DeviceOptions& options);
  Card(const detail::Architecture& architecture, const DeviceOptions& options)
      : gpu(architecture, options) {}

  Stream& stream(CUstream handle);
  // The same, for giving it work, which orders it with the legacy stream if it is a blocking one.
  Stream& stream_for_work(CUstream handle);
  // For a call that a capture does not record, such as an allocation.
  void refuse_if_unsafe(const char* what);
  [[noreturn]] void invalidate(const Graph& capture, CUresult result, const std::string& reason);
  // Buffers, streams, events, graphs and modules.
  size_t live_objects() const;

  std::mutex mutex;  // Held for each call.
  Gpu gpu;
  int ordinal = 0;
  int context_users = 0;
  std::map<void*, bool> buffers;  // True for mapped host memory.
  Handles<CUstream, Stream> streams{"stream"};
  std::set<Stream*> blocking_streams;
  Handles<CUevent, Event> events{"event"};
  Handles<CUgraph, Graph> graphs{"graph"};
  Handles<CUgraphExec, Graph> executables{"executable graph"};
  Handles<CUmodule, Module> modules{"module"};
  Handles<CUfunction, Function> functions{"function"};
  std::map<const Graph*, Capture> captures;  // Those that are open.
};

// Runs one call on the thread's current context.
CUresult in_context(absl::FunctionRef<void(Card&)> call);

// Each of these files puts its functions into the driver's table.
void add_memory_functions(detail::Driver& driver);
void add_stream_functions(detail::Driver& driver);
void add_kernel_functions(detail::Driver& driver);

// The driver of all simulated cards. Work runs at once, and a fault does not end the context.
const detail::Driver& simulated_driver();

}  // namespace tilepipe::sim::driver
