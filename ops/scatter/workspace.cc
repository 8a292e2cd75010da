#include <algorithm>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include <absl/strings/str_join.h>

#include <tilepipe/ops/reduce/detail/operands.h>
#include <tilepipe/ops/scatter/detail/workspace_use.h>

namespace tilepipe {
namespace detail {

struct AtomicsWorkspaceState {
  explicit AtomicsWorkspaceState(DeviceBuffer fault_logs) : logs(std::move(fault_logs)) {}

  std::mutex mutex;
  // All made at the start, since zeroing one during a capture would zero it at every replay.
  DeviceBuffer logs;
  std::vector<FaultSource> sources;  // Of those in use.
  std::optional<DeviceBuffer> memory;
  bool captured = false;  // A graph uses `memory`.
  std::vector<DeviceBuffer> kept_for_graphs;

  size_t size() const { return memory ? memory->size() : 0; }
};

}  // namespace detail
namespace {

using detail::FaultLog;

constexpr size_t kMaxSources = 1024;
constexpr size_t kLogBytes = FaultLog::kWords * sizeof(u64);
constexpr size_t kAlignment = 256;

absl::Status other_device() {
  return bad_argument("the workspace belongs to another device than the stream");
}

void describe(const detail::FaultSource& source, std::span<const u64> log,
              std::vector<absl::Status>& faults) {
  const auto add = [&](absl::StatusCode code, const std::string& text) {
    faults.emplace_back(code, absl::StrFormat("%s: %s", source.kernel, text));
  };
  if (log[FaultLog::kRecordsNeeded] != 0) {
    add(absl::StatusCode::kResourceExhausted,
        absl::StrFormat("%s needs %d %s and has room for %d, so nothing was applied; set "
                        "deterministic_max_records to %d",
                        source.array, log[FaultLog::kRecordsNeeded],
                        source.is_counter ? "calls in one thread" : "records",
                        log[FaultLog::kRecordsAllowed], log[FaultLog::kNeededPerThread]));
  }
  if (log[FaultLog::kBadThreads] != 0) {
    add(absl::StatusCode::kInvalidArgument,
        absl::StrFormat("%s was given a thread that is negative, or not below the launch's threads",
                        source.array));
  }
  if (log[FaultLog::kDiverged] != 0) {
    add(absl::StatusCode::kFailedPrecondition,
        absl::StrFormat(
            "the additions to %s differ between the two passes; they must not depend on "
            "a returned slot or on the kernel's own writes",
            source.array));
  }
  if (const u64 strays = log[FaultLog::kStrays]; strays != 0) {
    const u64 thread = log[FaultLog::kStrayThread];
    add(absl::StatusCode::kOutOfRange,
        absl::StrFormat(
            "skipped %d %s outside %s, such as %d%s", strays, strays == 1 ? "index" : "indices",
            source.array, static_cast<i64>(log[FaultLog::kStrayIndex]),
            thread == 0 ? ""
                        : absl::StrFormat("; the first is at %s %d", source.thread_word, ~thread)));
  }
}

}  // namespace

absl::StatusOr<AtomicsWorkspace> AtomicsWorkspace::create(const DeviceContext& device) {
  TILEPIPE_ASSIGN_OR_RETURN(DeviceBuffer logs, device.allocate(kMaxSources * kLogBytes));
  const Stream side = detail::DeviceAccess::side_stream(device);
  TILEPIPE_RETURN_IF_ERROR(side.fill(logs.data(), 0, logs.size()));
  TILEPIPE_RETURN_IF_ERROR(side.synchronize());
  return AtomicsWorkspace(std::make_shared<detail::AtomicsWorkspaceState>(std::move(logs)));
}

absl::Status AtomicsWorkspace::check() const {
  TILEPIPE_RETURN_IF_ERROR(state_->logs.device().synchronize());
  return check(detail::DeviceAccess::side_stream(state_->logs.device()));
}

absl::Status AtomicsWorkspace::check(const Stream& stream) const {
  if (state_->logs.device() != stream.device()) return other_device();
  const std::lock_guard lock(state_->mutex);
  std::vector<u64> words(state_->sources.size() * FaultLog::kWords);
  const std::span bytes(reinterpret_cast<u8*>(words.data()), words.size() * sizeof(u64));
  TILEPIPE_RETURN_IF_ERROR(stream.read(bytes, state_->logs.data()));
  std::vector<absl::Status> faults;
  for (size_t i = 0; i < state_->sources.size(); ++i)
    describe(state_->sources[i], std::span(words).subspan(i * FaultLog::kWords), faults);
  if (faults.empty()) return absl::OkStatus();
  std::ranges::fill(words, 0);
  TILEPIPE_RETURN_IF_ERROR(stream.write(state_->logs.data(), bytes));
  const auto append = [](std::string* text, const absl::Status& fault) {
    *text += std::string(fault.message());
  };
  return {faults.front().code(), absl::StrJoin(faults, "\n", append)};
}

size_t AtomicsWorkspace::bytes() const {
  const std::lock_guard lock(state_->mutex);
  size_t total = state_->size();
  for (const DeviceBuffer& buffer : state_->kept_for_graphs) total += buffer.size();
  return total;
}

namespace detail {

absl::Status WorkspaceUse::run(const char* op, const AtomicsWorkspace* workspace,
                               const Stream& stream, Work work) {
  if (workspace == nullptr) {
    TILEPIPE_RETURN_IF_ERROR(refuse_capture(stream, op, "options.workspace"));
    TILEPIPE_ASSIGN_OR_RETURN(const AtomicsWorkspace own,
                              AtomicsWorkspace::create(stream.device()));
    absl::Status status = run(op, &own, stream, work);
    status.Update(own.check(stream));
    return status;
  }
  AtomicsWorkspaceState& state = *workspace->state_;
  if (state.logs.device() != stream.device()) return other_device();
  const std::lock_guard lock(state.mutex);
  WorkspaceUse use(state, stream);
  return work(use);
}

absl::StatusOr<FaultLog> WorkspaceUse::fault_log(FaultSource source) {
  const auto same = [&](const FaultSource& other) {
    return other.array == source.array && other.kernel == source.kernel;
  };
  const size_t place = std::ranges::find_if(state_.sources, same) - state_.sources.begin();
  if (place == kMaxSources) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the workspace has served %d arrays of different names; make another", kMaxSources));
  }
  if (place == state_.sources.size()) state_.sources.push_back(std::move(source));
  return FaultLog{{reinterpret_cast<u64>(anchor()) + place * kLogBytes}};
}

const void* WorkspaceUse::anchor() const { return state_.logs.data(); }

u64 WorkspaceUse::take_bytes(size_t bytes) {
  const size_t offset = std::exchange(taken_, taken_ + round_up(bytes, kAlignment));
  return (state_.memory ? reinterpret_cast<u64>(state_.memory->data()) : 0) + offset;
}

absl::Status WorkspaceUse::lay_out(absl::FunctionRef<absl::Status()> plan) {
  TILEPIPE_ASSIGN_OR_RETURN(const bool capturing, stream_.is_capturing());
  TILEPIPE_RETURN_IF_ERROR(plan());
  if (taken_ > state_.size()) {
    // By half at least, so that slowly growing calls seldom allocate.
    const size_t wanted = std::max(taken_, state_.size() + state_.size() / 2);
    if (state_.memory && (state_.captured || capturing)) {
      state_.kept_for_graphs.push_back(*std::move(state_.memory));
    } else if (state_.memory) {
      TILEPIPE_RETURN_IF_ERROR(stream_.synchronize());
    }
    state_.memory.reset();
    state_.captured = false;
    TILEPIPE_ASSIGN_OR_RETURN(state_.memory, stream_.device().allocate(wanted));
    taken_ = 0;
    TILEPIPE_RETURN_IF_ERROR(plan());
  }
  state_.captured |= capturing;
  return absl::OkStatus();
}

}  // namespace detail
}  // namespace tilepipe
