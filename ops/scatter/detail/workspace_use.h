// One call's hold on an `AtomicsWorkspace`.
#pragma once

#include <string>

#include <tilepipe/ops/scatter/device/detail/handle.h>
#include <tilepipe/ops/scatter/workspace.h>

namespace tilepipe::detail {

// What a fault's message calls things.
struct FaultSource {
  std::string kernel;
  std::string array;
  const char* thread_word = "thread";
  bool is_counter = false;
};

class WorkspaceUse {
 public:
  using Work = absl::FunctionRef<absl::Status(WorkspaceUse&)>;

  // Runs `work` with the workspace to itself. Without one it makes one, and checks it afterwards.
  static absl::Status run(const char* op, const AtomicsWorkspace* workspace, const Stream& stream,
                          Work work);

  const Stream& stream() const { return stream_; }
  absl::StatusOr<FaultLog> fault_log(FaultSource source);
  // Some address of the device.
  const void* anchor() const;

  // Calls `plan`, which takes all that the call needs. If that was too much, the memory grows and
  // `plan` is called again.
  absl::Status lay_out(absl::FunctionRef<absl::Status()> plan);
  template <class T> GlobalPtr<T> take(i64 count) { return {take_bytes(count * sizeof(T))}; }

  template <class T> absl::Status fill(GlobalPtr<T> at, u8 value, i64 count) const {
    return stream_.fill(bit_cast<void*>(at.address), value, count * sizeof(T));
  }

 private:
  WorkspaceUse(AtomicsWorkspaceState& state, const Stream& stream)
      : state_(state), stream_(stream) {}
  u64 take_bytes(size_t bytes);

  AtomicsWorkspaceState& state_;
  const Stream& stream_;
  size_t taken_ = 0;
};

}  // namespace tilepipe::detail
