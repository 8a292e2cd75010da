// Remembers an op's plans, since choosing a kernel and laying out its tiles takes longer than a
// small launch does. Not part of the public interface.
//
//   static PlanCache<Problem, Plan> plans;
//   return plans.find_or_make(problem, custom, [&]() -> absl::StatusOr<Plan> { ... });
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include <tilepipe/ops/gemm/options.h>

namespace tilepipe::detail {

// A `Problem` and a custom step's code are all that a plan may depend on. Thread-safe.
template <class Problem, class Plan> class PlanCache {
 public:
  absl::StatusOr<std::shared_ptr<const Plan>> find_or_make(
      const Problem& problem, const std::optional<CustomStep>& custom,
      absl::FunctionRef<absl::StatusOr<Plan>()> make) {
    const Key key{problem, custom ? custom->source : "", custom ? custom->type : ""};
    const std::lock_guard lock(mutex_);
    if (const auto known = plans_.find(key); known != plans_.end()) return known->second;
    TILEPIPE_ASSIGN_OR_RETURN(Plan plan, make());
    if (plans_.size() >= kMaxPlans) plans_.clear();
    return plans_[key] = std::make_shared<const Plan>(std::move(plan));
  }

 private:
  using Key = std::tuple<Problem, std::string, std::string>;
  // A server sees a new M now and then for as long as it runs.
  static constexpr size_t kMaxPlans = 8192;

  std::mutex mutex_;
  absl::flat_hash_map<Key, std::shared_ptr<const Plan>> plans_;
};

}  // namespace tilepipe::detail
