// A simulated card as its driver sees it: the primary context, and the objects that live in it.
#pragma once

#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/strings/str_format.h>

#include <tilepipe/runtime/sim/driver/api.h>
#include <tilepipe/runtime/sim/gpu.h>
#include <tilepipe/runtime/sim/ptx/body.h>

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

// What a caller's pointer points to.
template <class T> T& pointee(T* pointer) {
  if (pointer == nullptr) refuse(CUDA_ERROR_INVALID_VALUE, "an argument is a null pointer");
  return *pointer;
}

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
  void replace(Handle handle, std::shared_ptr<Object> object) {
    objects_.at(handle) = std::move(object);
  }
  void remove(Handle handle) {
    (*this)[handle];
    objects_.erase(handle);
  }
  bool contains(Handle handle) const { return objects_.contains(handle); }
  size_t size() const { return objects_.size(); }
  void clear() { objects_.clear(); }
  std::vector<Handle> all() const {
    std::vector<Handle> handles;
    handles.reserve(objects_.size());
    for (const auto& [handle, object] : objects_) handles.push_back(handle);
    return handles;
  }

 private:
  const char* kind_;
  std::map<Handle, std::shared_ptr<Object>> objects_;
};

inline constexpr int kDefaultSharedBytes = 48 * 1024;  // Until a function asks for more.
inline constexpr int kMaxNonPortableClusterBlocks = 16;
inline constexpr ptx::Extent3 kMaxGrid{std::numeric_limits<int>::max(), 65535, 65535};
inline constexpr ptx::Extent3 kMaxBlock{1024, 1024, 64};

inline i64 count_of(const ptx::Extent3& extent) { return i64{extent[0]} * extent[1] * extent[2]; }

struct Buffer {
  enum class Kind : u8 { kDevice, kHost, kManaged };

  Kind kind = Kind::kDevice;
  size_t bytes = 0;
};

struct Function {
  std::string name;  // For reports.
  std::shared_ptr<const ptx::Program> program;
  int max_dynamic_shared_bytes = 0;
  bool foreign = true;  // Unless tilepipe's own backend has loaded it as one of its kernels.
  std::string symbol = {};
  std::map<CUfunction_attribute, int> settings = {};  // The other attributes that have been set.

  // Such as "maxntid".
  std::optional<ptx::Extent3> directive(std::string_view which) const;
  int setting(CUfunction_attribute which) const;
  std::optional<ptx::Extent3> required_cluster() const;
  int max_threads() const;
  int max_cluster_blocks(const detail::Architecture& architecture) const;
};

struct Module {
  std::shared_ptr<const ptx::Syntax> syntax;
  std::shared_ptr<const ptx::Globals> globals;
  std::map<std::string, CUfunction> functions = {};
};

// PTX that becomes a module when it is first needed.
struct Library {
  std::string text;
  CUmodule module = nullptr;
  std::map<std::string, CUkernel> kernels = {};
};

struct LibraryKernel {
  CUlibrary library;
  std::string name;
};

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  bool invalidated = false;
  u64 id = next_handle();
};

struct Card {
  // The card is the driver's device `ordinal` for as long as it lives.
  static std::shared_ptr<Card> install(const detail::Architecture& architecture,
                                       const DeviceOptions& options);
  Card(const detail::Architecture& architecture, const DeviceOptions& options)
      : gpu(architecture, options) {}

  // For a program that is not tilepipe's. As on a card, a kernel that reaches its end has not
  // failed, one that does not ends the context, and memory is limited.
  void serve_a_program();

  // The buffer that holds this byte, or null.
  const std::pair<void* const, Buffer>* buffer_at(const void* pointer) const;
  bool is_registered(const void* pointer) const;
  size_t memory_bytes() const;
  CUmodule load_module(const char* text);
  void unload_module(CUmodule handle);
  CUmodule module_of(CUlibrary handle);
  CUfunction find_function(CUmodule module, const std::string& name);
  // A library's kernel may stand for its function.
  CUfunction resolve(CUfunction handle);
  Function& function(CUfunction handle) { return *functions[resolve(handle)]; }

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
  bool serves_a_program = false;
  bool lost = false;  // To a kernel's fault.
  std::map<CUlimit, size_t> limits;
  std::map<void*, Buffer> buffers;
  size_t buffer_bytes = 0;
  std::map<void*, size_t> registered;  // The host's own memory, which copies take as pinned.
  Handles<CUstream, Stream> streams{"stream"};
  std::set<Stream*> blocking_streams;
  std::map<std::thread::id, std::shared_ptr<Stream>> thread_streams;
  Handles<CUevent, Event> events{"event"};
  Handles<CUgraph, Graph> graphs{"graph"};
  Handles<CUgraphExec, Graph> executables{"executable graph"};
  Handles<CUmodule, Module> modules{"module"};
  Handles<CUfunction, Function> functions{"function"};
  Handles<CUlibrary, Library> libraries{"library"};
  Handles<CUkernel, LibraryKernel> kernels{"kernel"};
  std::map<const Graph*, Capture> captures;  // Those that are open.
};

// Runs one call on the thread's current context.
CUresult in_context(absl::FunctionRef<void(Card&)> call);
// For a call that needs none: on that context's card, or else on the first.
CUresult in_any_context(absl::FunctionRef<void(Card&)> call);
CUresult on_device(CUdevice device, absl::FunctionRef<void(Card&)> call);

// Whether the card runs PTX for a target such as sm_80 or sm_90a.
bool runs_on(std::string_view target, const detail::Architecture& architecture);

// Each of these files puts its functions into the driver's table.
void add_device_functions(Api& driver);
void add_memory_functions(Api& driver);
void add_copy_functions(Api& driver);
void add_stream_functions(Api& driver);
void add_module_functions(Api& driver);
void add_attribute_functions(Api& driver);
void add_kernel_functions(Api& driver);

}  // namespace tilepipe::sim::driver
