// `AtomicsWorkspace`: the records' memory and the fault flags of `scatter_add` and
// `launch_with_atomics`. With one, those calls do not wait, and once warm do not allocate.
//
//   TILEPIPE_ASSIGN_OR_RETURN(AtomicsWorkspace workspace, AtomicsWorkspace::create(device));
//   TILEPIPE_RETURN_IF_ERROR(scatter_add(out, index, rows, stream, {.workspace = &workspace}));
//   TILEPIPE_RETURN_IF_ERROR(workspace.check());  // Whenever it suits, as after graph replays
//
// It grows to the largest call, and never frees memory that a captured graph uses. Work that shares
// a workspace must not run at the same time, so give each stream its own. It must outlive that
// work.
#pragma once

#include <memory>

#include <tilepipe/runtime/device/context.h>

namespace tilepipe {

namespace detail {
struct AtomicsWorkspaceState;
class WorkspaceUse;
}  // namespace detail

class AtomicsWorkspace {
 public:
  static absl::StatusOr<AtomicsWorkspace> create(const DeviceContext& device);

  // Waits for the device. Reports the overflows and stray indices of all calls and graph replays
  // since the last check, and clears them.
  absl::Status check() const;
  // The same where only this stream has used the workspace. It waits for no other.
  absl::Status check(const Stream& stream) const;

  // The device memory that it holds for records.
  size_t bytes() const;

 private:
  friend detail::WorkspaceUse;
  explicit AtomicsWorkspace(std::shared_ptr<detail::AtomicsWorkspaceState> state)
      : state_(std::move(state)) {}

  std::shared_ptr<detail::AtomicsWorkspaceState> state_;
};

}  // namespace tilepipe
