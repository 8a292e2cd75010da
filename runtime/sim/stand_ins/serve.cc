#include <cstdio>
#include <cstdlib>
#include <link.h>
#include <new>
#include <set>
#include <unistd.h>

#include <absl/cleanup/cleanup.h>

#include <tilepipe/runtime/io/journal.h>
#include <tilepipe/runtime/sim/stand_ins/errors.h>
#include <tilepipe/runtime/sim/stand_ins/serve.h>

namespace tilepipe::sim::stand_ins {
namespace {

constexpr int kCannotServe = 2;

thread_local bool in_a_call = false;
thread_local bool call_has_per_thread_stream = false;

[[noreturn]] void leave(const absl::Status& unsaid) {
  std::fflush(stdout);
  if (!unsaid.ok()) absl::FPrintF(stderr, "tilepipe: %s\n", unsaid.message());
  _exit(kCannotServe);
}

const Journal& journal() {
  static const Journal* const kJournal = [] {
    const char* const path = std::getenv(Journal::kVariable);
    if (path == nullptr)
      leave(absl::FailedPreconditionError("this CUDA library works only under `tilepipe run`"));
    return new Journal(path);
  }();
  return *kJournal;
}

void record(const Journal::Events& events) {
  if (const absl::Status added = journal().add(events); !added.ok()) leave(added);
}

// Its functions would be taken from here too, with structures of another layout.
int refuse_other_runtime(dl_phdr_info* library, size_t /*size*/, void* /*data*/) {
  constexpr std::string_view kStem = "libcudart.so.";
  const std::string_view path = library->dlpi_name;
  if (const size_t at = path.rfind(kStem); at != path.npos) {
    const std::string_view version = path.substr(at + kStem.size());
    if (!version.starts_with("12") && !version.starts_with("13"))
      give_up(absl::StrFormat("the program uses %s; rebuild it with CUDA 12 or 13",
                              std::string(path.substr(at))));
  }
  return 0;
}

struct Process {
  std::shared_ptr<driver::Card> card;
  // What the journal already has. The card's mutex guards these.
  ReportList reports = {};
  std::set<std::pair<const char*, CUresult>> failed_calls = {};
};

// Never destroyed, since a program's static destructors make calls.
Process& process() {
  static Process* const kProcess = [] {
    dl_iterate_phdr(refuse_other_runtime, nullptr);
    const absl::StatusOr<Journal::Settings> settings = journal().settings();
    if (!settings.ok()) leave(settings.status());
    const detail::Architecture* const architecture = detail::find_architecture(settings->device);
    if (architecture == nullptr) give_up("there is no device " + settings->device);
    auto* const own = new Process{driver::Card::install(*architecture, settings->options)};
    own->card->serve_a_program();
    return own;
  }();
  return *kProcess;
}

void enter_runtime_context() {
  static const CUcontext kPrimary = [] {  // NOLINT(misc-misplaced-const)
    CUcontext context = nullptr;
    check(cu().cuDevicePrimaryCtxRetain(&context, 0));
    return context;
  }();
  CUcontext current = nullptr;
  check(cu().cuCtxGetCurrent(&current));
  if (current == nullptr) check(cu().cuCtxSetCurrent(kPrimary));
}

void record_work(Process& own) {
  const std::lock_guard lock(own.card->mutex);
  Gpu& gpu = own.card->gpu;
  Journal::Events events{gpu.take_launch_count(), {}, gpu.take_timelines(), gpu.take_profiles()};
  const ReportList found = gpu.take_reports();
  for (const Report& report : found.reports()) {
    const auto known = [&] { return own.reports.reports().size() + own.reports.left_out(); };
    const size_t before = known();
    own.reports.add(report);
    if (known() != before) events.reports.add(report);
  }
  if (events.launches > 0 || !events.reports.reports().empty()) record(events);
}

void record_failure(Process& own, const char* name, bool of_runtime,
                    const driver::Refusal& failure) {
  const char* const call = std::string_view(name).starts_with("__cudaLaunch") ? "a launch" : name;
  const std::string reason(failure.reason.message());
  if (failure.result == CUDA_ERROR_NOT_SUPPORTED || failure.result == CUDA_ERROR_INVALID_PTX ||
      failure.result == CUDA_ERROR_NO_BINARY_FOR_GPU)
    give_up(absl::StrFormat("%s cannot be served: %s", call, reason));
  // A kernel's report says why.
  if (failure.result == CUDA_ERROR_LAUNCH_FAILED) return;
  const std::lock_guard lock(own.card->mutex);
  if (!own.failed_calls.emplace(name, failure.result).second) return;
  record({.failed_calls = {absl::StrFormat("%s gave %s%s%s", call,
                                           error_name(failure.result, of_runtime),
                                           reason.empty() ? "" : ": ", reason)}});
}

}  // namespace

void give_up(const std::string& sentence) {
  record({.unserved = {sentence}});
  leave(absl::OkStatus());
}

void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw driver::Refusal{result, cu().take_reason()};
}

bool has_per_thread_stream() { return call_has_per_thread_stream; }

int& last_error() {
  thread_local int error = 0;
  return error;
}

int run_call(const char* name, bool per_thread_stream, absl::FunctionRef<CUresult()> body) {
  // From a stream's callback, while the card is locked.
  if (std::exchange(in_a_call, true)) return CUDA_ERROR_NOT_PERMITTED;
  const absl::Cleanup end = [] { in_a_call = false; };
  call_has_per_thread_stream = per_thread_stream;
  driver::use_per_thread_stream(per_thread_stream);
  const bool of_runtime = std::string_view(name).find("cuda") != std::string_view::npos;
  Process& own = process();
  driver::Refusal failure{CUDA_SUCCESS, {}};
  try {
    if (of_runtime) enter_runtime_context();
    check(body());
  } catch (const driver::Refusal& refusal) {
    failure = refusal;
  } catch (const std::bad_alloc&) {
    give_up(absl::StrFormat("the host has too little memory to simulate %s", name));
  }
  record_work(own);
  if (failure.result == CUDA_SUCCESS) return 0;
  record_failure(own, name, of_runtime, failure);
  if (of_runtime) last_error() = failure.result;
  return failure.result;
}

}  // namespace tilepipe::sim::stand_ins
