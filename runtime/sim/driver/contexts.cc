// The cards, their primary contexts, and errors.
#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include <absl/container/inlined_vector.h>

#include <tilepipe/runtime/diagnostics/report.h>
#include <tilepipe/runtime/sim/driver/card.h>

namespace tilepipe::sim::driver {
namespace {

struct Cards {
  std::mutex mutex;
  std::vector<std::weak_ptr<Card>> by_ordinal;
  // Of each thread's last refusal. A thread-local one would be gone before a static device is.
  std::map<std::thread::id, absl::Status> reasons;
};

Cards& cards() {
  // Never destroyed, since a device in a static variable may outlive it.
  static auto* const kCards = new Cards;
  return *kCards;
}

// A context's handle is its device's ordinal plus 1.
thread_local u64 current_context = 0;

// Those that the thread has pushed another over. A static destructor may still pop one.
absl::InlinedVector<u64, 4>& covered_contexts() {
  union Undestroyed {
    Undestroyed() : contexts() {}
    ~Undestroyed() {}  // NOLINT(modernize-use-equals-default)
    absl::InlinedVector<u64, 4> contexts;
  };
  thread_local Undestroyed own;
  return own.contexts;
}

CUresult on_card(i64 ordinal, CUresult if_absent, absl::FunctionRef<void(Card&)> call) {
  try {
    std::shared_ptr<Card> card;
    if (const std::lock_guard lock(cards().mutex);
        ordinal >= 0 && ordinal < std::ssize(cards().by_ordinal))
      card = cards().by_ordinal[ordinal].lock();
    if (card == nullptr) refuse(if_absent, "there is no such device, or no current context");
    const std::lock_guard lock(card->mutex);
    call(*card);
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    const std::lock_guard lock(cards().mutex);
    cards().reasons[std::this_thread::get_id()] = refusal.reason;
    return refusal.result;
  }
}

CUresult on_context(u64 context, absl::FunctionRef<void(Card&)> call) {
  return on_card(static_cast<i64>(context) - 1, CUDA_ERROR_INVALID_CONTEXT, [&](Card& card) {
    if (card.context_users == 0)
      refuse(CUDA_ERROR_CONTEXT_IS_DESTROYED, "nothing retains the context");
    call(card);
  });
}

// Frees all that the context holds. Libraries stay, and are loaded again.
void reset(Card& card) {
  card.gpu.synchronize();
  for (const CUmodule module : card.modules.all()) card.unload_module(module);
  for (const auto& [pointer, buffer] : card.buffers) card.gpu.free(pointer);
  card.buffers.clear();
  card.buffer_bytes = 0;
  card.registered.clear();
  card.limits.clear();
  card.captures.clear();
  card.blocking_streams.clear();
  card.thread_streams.clear();
  card.streams.clear();
  card.events.clear();
  card.graphs.clear();
  card.executables.clear();
  card.lost = false;
}

// They bound nothing here. Each starts as on a card.
size_t& limit_of(Card& card, CUlimit which) {
  static const std::map<CUlimit, size_t> kDefaults{{CU_LIMIT_STACK_SIZE, 1024},
                                                   {CU_LIMIT_PRINTF_FIFO_SIZE, 1 << 20},
                                                   {CU_LIMIT_MALLOC_HEAP_SIZE, 8 << 20},
                                                   {CU_LIMIT_MAX_L2_FETCH_GRANULARITY, 64},
                                                   {CU_LIMIT_PERSISTING_L2_CACHE_SIZE, 0}};
  const auto found = kDefaults.find(which);
  if (found == kDefaults.end())
    refuse(CUDA_ERROR_UNSUPPORTED_LIMIT, "the card has no limit %d", static_cast<int>(which));
  return card.limits.insert(*found).first->second;
}

CUresult get_error_name(CUresult error, const char** name) {
#define TILEPIPE_NAMED(NAME) {CUDA_ERROR_##NAME, "CUDA_ERROR_" #NAME}
  static const std::map<CUresult, const char*> kNames{TILEPIPE_NAMED(INVALID_VALUE),
                                                      TILEPIPE_NAMED(OUT_OF_MEMORY),
                                                      TILEPIPE_NAMED(INVALID_DEVICE),
                                                      TILEPIPE_NAMED(INVALID_CONTEXT),
                                                      TILEPIPE_NAMED(CONTEXT_IS_DESTROYED),
                                                      TILEPIPE_NAMED(INVALID_HANDLE),
                                                      TILEPIPE_NAMED(NO_BINARY_FOR_GPU),
                                                      TILEPIPE_NAMED(INVALID_PTX),
                                                      TILEPIPE_NAMED(ILLEGAL_STATE),
                                                      TILEPIPE_NAMED(NOT_FOUND),
                                                      TILEPIPE_NAMED(NOT_SUPPORTED),
                                                      TILEPIPE_NAMED(LAUNCH_FAILED),
                                                      TILEPIPE_NAMED(INVALID_CLUSTER_SIZE),
                                                      TILEPIPE_NAMED(CAPTURED_EVENT),
                                                      TILEPIPE_NAMED(STREAM_CAPTURE_UNSUPPORTED),
                                                      TILEPIPE_NAMED(STREAM_CAPTURE_INVALIDATED),
                                                      TILEPIPE_NAMED(STREAM_CAPTURE_MERGE),
                                                      TILEPIPE_NAMED(STREAM_CAPTURE_UNMATCHED),
                                                      TILEPIPE_NAMED(STREAM_CAPTURE_UNJOINED),
                                                      TILEPIPE_NAMED(STREAM_CAPTURE_ISOLATION),
                                                      TILEPIPE_NAMED(STREAM_CAPTURE_IMPLICIT),
                                                      TILEPIPE_NAMED(STREAM_CAPTURE_WRONG_THREAD)};
#undef TILEPIPE_NAMED
  const auto found = kNames.find(error);
  *name = found == kNames.end() ? nullptr : found->second;
  return *name == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

void add_general_functions(Api& driver) {
  driver.cuInit = [](unsigned flags) {
    return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  };
  driver.cuGetErrorName = get_error_name;
  driver.take_reason = [] {
    const std::lock_guard lock(cards().mutex);
    const auto taken = cards().reasons.extract(std::this_thread::get_id());
    return taken ? taken.mapped() : absl::OkStatus();
  };
  driver.cuDriverGetVersion = [](int* version) {
    if (version == nullptr) return CUDA_ERROR_INVALID_VALUE;
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
  };
  driver.cuDeviceGetCount = [](int* count) {
    if (count == nullptr) return CUDA_ERROR_INVALID_VALUE;
    const std::lock_guard lock(cards().mutex);
    *count = static_cast<int>(cards().by_ordinal.size());
    return CUDA_SUCCESS;
  };
}

void add_current_context_functions(Api& driver) {
  driver.cuCtxPushCurrent = [](CUcontext context) {
    return on_context(bit_cast<u64>(context), [&](Card& /*card*/) {
      covered_contexts().push_back(std::exchange(current_context, bit_cast<u64>(context)));
    });
  };
  driver.cuCtxPopCurrent = [](CUcontext* context) {
    if (current_context == 0) return CUDA_ERROR_INVALID_CONTEXT;
    if (context != nullptr) *context = bit_cast<CUcontext>(current_context);
    current_context = covered_contexts().empty() ? 0 : covered_contexts().back();
    if (!covered_contexts().empty()) covered_contexts().pop_back();
    return CUDA_SUCCESS;
  };
  driver.cuCtxGetDevice = [](CUdevice* device) {
    return on_context(current_context, [&](Card& card) { pointee(device) = card.ordinal; });
  };
  driver.cuCtxGetLimit = [](size_t* value, CUlimit which) {
    return in_context([&](Card& card) { pointee(value) = limit_of(card, which); });
  };
  driver.cuCtxSetLimit = [](CUlimit which, size_t value) {
    return in_context([&](Card& card) { limit_of(card, which) = value; });
  };
}

void add_context_functions(Api& driver) {
  driver.cuDevicePrimaryCtxReset = [](CUdevice device) { return on_device(device, reset); };
  driver.cuDevicePrimaryCtxGetState = [](CUdevice device, unsigned* flags, int* active) {
    return on_device(device, [&](Card& card) {
      pointee(flags) = 0;
      pointee(active) = card.context_users > 0 ? 1 : 0;
    });
  };
  driver.cuDevicePrimaryCtxRetain = [](CUcontext* context, CUdevice device) {
    return on_device(device, [&](Card& card) {
      pointee(context) = bit_cast<CUcontext>(i64{device} + 1);
      ++card.context_users;
    });
  };
  driver.cuDevicePrimaryCtxRelease = [](CUdevice device) {
    return on_context(device + 1, [](Card& card) {
      if (--card.context_users == 0 && card.serves_a_program) reset(card);
    });
  };
  driver.cuCtxGetCurrent = [](CUcontext* context) {
    if (context == nullptr) return CUDA_ERROR_INVALID_VALUE;
    *context = bit_cast<CUcontext>(current_context);
    return CUDA_SUCCESS;
  };
  driver.cuCtxSetCurrent = [](CUcontext context) {
    if (context != nullptr)
      return on_context(bit_cast<u64>(context),
                        [&](Card& /*card*/) { current_context = bit_cast<u64>(context); });
    current_context = 0;
    return CUDA_SUCCESS;
  };
}

}  // namespace

void require(const absl::Status& status, CUresult otherwise) {
  if (status.ok()) return;
  throw Refusal{Report::from(status)                ? CUDA_ERROR_LAUNCH_FAILED
                : absl::IsResourceExhausted(status) ? CUDA_ERROR_OUT_OF_MEMORY
                                                    : otherwise,
                status};
}

u64 next_handle() {
  // Above the handles that stand for the default streams.
  static std::atomic<u64> next = 16;
  return next++;
}

std::shared_ptr<Card> Card::install(const detail::Architecture& architecture,
                                    const DeviceOptions& options) {
  // Not `make_shared`, whose storage the list would keep.
  const std::shared_ptr<Card> card = std::make_unique<Card>(architecture, options);
  const std::lock_guard lock(cards().mutex);
  card->ordinal = static_cast<int>(cards().by_ordinal.size());
  cards().by_ordinal.push_back(card);
  return card;
}

void Card::serve_a_program() {
  serves_a_program = true;
  gpu.keep_going();
}

size_t Card::live_objects() const {
  return buffers.size() + streams.size() + events.size() + graphs.size() + executables.size() +
         modules.size();
}

CUresult in_context(absl::FunctionRef<void(Card&)> call) {
  return on_context(current_context, [&](Card& card) {
    if (card.lost) refuse(CUDA_ERROR_LAUNCH_FAILED, "a kernel's fault has ended the context");
    try {
      call(card);
    } catch (const Refusal& refusal) {
      card.lost = card.serves_a_program && refusal.result == CUDA_ERROR_LAUNCH_FAILED;
      throw;
    }
  });
}

CUresult in_any_context(absl::FunctionRef<void(Card&)> call) {
  return on_device(static_cast<CUdevice>(std::max<u64>(current_context, 1) - 1), call);
}

CUresult on_device(CUdevice device, absl::FunctionRef<void(Card&)> call) {
  return on_card(device, CUDA_ERROR_INVALID_DEVICE, call);
}

const Api& simulated_driver() {
  static const Api kDriver = [] {
    Api driver;
    add_general_functions(driver);
    add_device_functions(driver);
    add_context_functions(driver);
    add_current_context_functions(driver);
    add_memory_functions(driver);
    add_copy_functions(driver);
    add_module_functions(driver);
    add_attribute_functions(driver);
    add_stream_functions(driver);
    add_kernel_functions(driver);
    return driver;
  }();
  return kDriver;
}

}  // namespace tilepipe::sim::driver
