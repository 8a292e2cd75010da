#include <tilepipe/ops/capi/detail/boundary.h>
#include <tilepipe/ops/capi/detail/device.h>
#include <tilepipe/runtime/tuning/mode.h>

using namespace tilepipe;

namespace {

// For a first call, which allocates and waits.
absl::Status refuse_cold_capture(const Stream& stream, const char* what) {
  TILEPIPE_ASSIGN_OR_RETURN(const bool capturing, stream.is_capturing());
  if (!capturing) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat("%s before it can be captured", what));
}

}  // namespace

absl::StatusOr<const AtomicsWorkspace*> tilepipe_device::workspace(const Stream& stream,
                                                                   bool ordered) {
  const std::optional<void*> key = ordered ? std::optional(stream.native()) : std::nullopt;
  const std::lock_guard lock(mutex_);
  if (const auto found = workspaces_.find(key); found != workspaces_.end()) return &found->second;
  TILEPIPE_RETURN_IF_ERROR(refuse_cold_capture(
      stream, ordered ? "a deterministic scatter_add must run once in this stream"
                      : "scatter_add must run once"));
  TILEPIPE_ASSIGN_OR_RETURN(AtomicsWorkspace made, AtomicsWorkspace::create(context));
  return &workspaces_.emplace(key, std::move(made)).first->second;
}

absl::Status tilepipe_device::convert(
    const Stream& stream, absl::FunctionRef<absl::Status(const SparseErrorWord&)> work) {
  {
    const std::lock_guard lock(mutex_);
    if (!captured_errors_) {
      TILEPIPE_RETURN_IF_ERROR(refuse_cold_capture(stream, "a 2:4 conversion must run once"));
      TILEPIPE_ASSIGN_OR_RETURN(captured_errors_, SparseErrorWord::create(context));
    }
  }
  TILEPIPE_ASSIGN_OR_RETURN(const bool capturing, stream.is_capturing());
  if (capturing) return work(*captured_errors_);
  // A word of its own, so that no call gets another thread's verdict.
  TILEPIPE_ASSIGN_OR_RETURN(const SparseErrorWord errors, SparseErrorWord::create(context));
  TILEPIPE_RETURN_IF_ERROR(work(errors));
  return errors.check(stream);
}

absl::Status tilepipe_device::check() {
  const std::lock_guard lock(mutex_);
  TILEPIPE_RETURN_IF_ERROR(context.synchronize());
  for (const auto& entry : workspaces_) TILEPIPE_RETURN_IF_ERROR(entry.second.check());
  return captured_errors_ ? captured_errors_->check() : absl::OkStatus();
}

void tilepipe_device::add_report(Report report) {
  const std::lock_guard lock(mutex_);
  reports_.add(std::move(report));
}

ReportList tilepipe_device::take_reports() {
  const std::lock_guard lock(mutex_);
  ReportList all = context.take_reports();
  all.add(std::exchange(reports_, {}));
  return all;
}

tilepipe_code tilepipe_device_open(const char* name, const tilepipe_device_options* options,
                                   tilepipe_device** device) {
  return capi::guarded([&]() -> absl::Status {
    if (device == nullptr) return bad_argument("device is null; it must be a place for the result");
    *device = nullptr;
    if (name == nullptr) return bad_argument("name is null; it must name a device");
    TILEPIPE_ASSIGN_OR_RETURN(const auto given, capi::read_struct("options", options));
    DeviceOptions chosen{.trace = given.trace != 0,
                         .ordinal = given.ordinal,
                         .seed = given.seed,
                         .checks = given.skip_checks == 0,
                         .host_threads = given.host_threads,
                         .profile = given.profile != 0};
    if (given.sms != 0) chosen.sms = given.sms;
    if (given.loop_limit != 0) chosen.loop_limit = given.loop_limit;
    for (const char* const* each = given.suppress; each != nullptr && *each != nullptr; ++each)
      chosen.suppress.emplace_back(*each);
    TILEPIPE_ASSIGN_OR_RETURN(DeviceContext context, DeviceContext::open(name, chosen));
    const DLDevice place =
        context.info().simulated ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, given.ordinal};
    *device = new tilepipe_device(std::move(context), place);
    return absl::OkStatus();
  });
}

void tilepipe_device_close(tilepipe_device* device) { delete device; }

const char* tilepipe_device_name(const tilepipe_device* device) {
  return device == nullptr ? "" : device->context.info().name.c_str();
}

tilepipe_code tilepipe_device_check(tilepipe_device* device) {
  return capi::guarded([&] {
    return device == nullptr ? bad_argument("device is null; open one first") : device->check();
  });
}

tilepipe_code tilepipe_device_take(tilepipe_device* device, int32_t what, const char** json) {
  return capi::guarded([&]() -> absl::Status {
    thread_local std::string text;
    if (device == nullptr) return bad_argument("device is null; open one first");
    if (json == nullptr) return bad_argument("json is null; it must be a place for the result");
    switch (what) {
      case TILEPIPE_TAKE_REPORTS: text = device->take_reports().to_json(); break;
      case TILEPIPE_TAKE_PROFILES: text = to_json(device->context.take_profiles()); break;
      case TILEPIPE_TAKE_TRACE: text = to_perfetto_json(device->context.take_timelines()); break;
      default: return bad_argument("what is %d; it must be 0 to %d", what, TILEPIPE_TAKE_TRACE);
    }
    *json = text.c_str();
    return absl::OkStatus();
  });
}

void tilepipe_set_deterministic_mode(int32_t mode) {
  set_deterministic_mode(mode < 0 ? std::nullopt : std::optional(mode != 0));
}

int32_t tilepipe_use_deterministic_mode() { return use_deterministic_mode() ? 1 : 0; }
