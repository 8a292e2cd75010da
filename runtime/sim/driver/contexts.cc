// Devices, their primary contexts, and errors.
#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include <tilepipe/runtime/diagnostics/report.h>
#include <tilepipe/runtime/sim/driver/card.h>

namespace tilepipe::sim::driver {
namespace {

constexpr int kClockKhz = 1'000'000;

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

CUresult on_device(CUdevice device, absl::FunctionRef<void(Card&)> call) {
  return on_card(device, CUDA_ERROR_INVALID_DEVICE, call);
}

CUresult on_context(u64 context, absl::FunctionRef<void(Card&)> call) {
  return on_card(static_cast<i64>(context) - 1, CUDA_ERROR_INVALID_CONTEXT, [&](Card& card) {
    if (card.context_users == 0)
      refuse(CUDA_ERROR_CONTEXT_IS_DESTROYED, "nothing retains the context");
    call(card);
  });
}

int attribute_of(const Card& card, CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return card.gpu.architecture().major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return card.gpu.options().sms;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return kClockKhz;
    default:
      refuse(CUDA_ERROR_NOT_SUPPORTED, "the attribute %d is not modelled", static_cast<int>(which));
  }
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

void add_device_functions(detail::Driver& driver) {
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
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
  };
  driver.cuDeviceGetCount = [](int* count) {
    const std::lock_guard lock(cards().mutex);
    *count = static_cast<int>(cards().by_ordinal.size());
    return CUDA_SUCCESS;
  };
  driver.cuDeviceGet = [](CUdevice* device, int ordinal) {
    return on_device(ordinal, [&](Card& card) { *device = card.ordinal; });
  };
  driver.cuDeviceGetName = [](char* name, int length, CUdevice device) {
    return on_device(device, [&](Card& card) {
      absl::SNPrintF(name, std::max(length, 0), "%s", card.gpu.architecture().interpreter);
    });
  };
  driver.cuDeviceGetAttribute = [](int* value, CUdevice_attribute which, CUdevice device) {
    return on_device(device, [&](Card& card) { *value = attribute_of(card, which); });
  };
}

void add_context_functions(detail::Driver& driver) {
  driver.cuDevicePrimaryCtxRetain = [](CUcontext* context, CUdevice device) {
    return on_device(device, [&](Card& card) {
      ++card.context_users;
      *context = bit_cast<CUcontext>(i64{device} + 1);
    });
  };
  driver.cuDevicePrimaryCtxRelease = [](CUdevice device) {
    return on_context(device + 1, [](Card& card) { --card.context_users; });
  };
  driver.cuCtxGetCurrent = [](CUcontext* context) {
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

size_t Card::live_objects() const {
  return buffers.size() + streams.size() + events.size() + graphs.size() + executables.size() +
         modules.size();
}

CUresult in_context(absl::FunctionRef<void(Card&)> call) {
  return on_context(current_context, call);
}

const detail::Driver& simulated_driver() {
  static const detail::Driver kDriver = [] {
    detail::Driver driver;
    add_device_functions(driver);
    add_context_functions(driver);
    add_memory_functions(driver);
    add_stream_functions(driver);
    add_kernel_functions(driver);
    return driver;
  }();
  return kDriver;
}

}  // namespace tilepipe::sim::driver
