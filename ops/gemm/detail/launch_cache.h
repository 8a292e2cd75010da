// A model makes the same calls, on the same addresses, at every step. Each thread keeps what such a
// call came to, so that a repeat needs no checks and no tensor maps.
#pragma once

#include <absl/container/inlined_vector.h>

#include <tilepipe/ops/gemm/detail/launch.h>

namespace tilepipe::detail {

struct CachedLaunch {
  std::shared_ptr<const BoundPlan> plan;
  BoundCall call;
};

// Everything that a call's checks, plan and params depend on.
class CallKey {
 public:
  CallKey(const GemmCall& call, const DeviceInfo& device);

  // Null unless this thread has kept the same call. It lasts until the thread's next `keep`.
  const CachedLaunch* find() const;
  void keep(CachedLaunch launch) const;

 private:
  using Words = absl::InlinedVector<u64, 96>;

  template <class... Values> void add(Values... values);
  void add_tensor(const TensorRef& tensor);
  void add_tensor(const std::optional<TensorRef>& tensor);

  Words words_;  // Empty for a call that must be looked at every time.
};

}  // namespace tilepipe::detail
