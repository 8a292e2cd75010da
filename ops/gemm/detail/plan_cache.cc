#include <algorithm>
#include <mutex>
#include <tuple>

#include <absl/container/flat_hash_map.h>

#include <tilepipe/ops/gemm/detail/plan_cache.h>
#include <tilepipe/runtime/tuning/table.h>

namespace tilepipe::detail {
namespace {

TuningConfig tuning_config(const GemmPlan& plan) {
  const GemmConfig& c = plan.config;
  TuningConfig config{.parameters = {{"BLOCK_M", c.tile_m},
                                     {"BLOCK_N", c.tile_n},
                                     {"BLOCK_K", c.tile_k()},
                                     {"CLUSTER_M", c.cluster_m},
                                     {"CLUSTER_N", c.cluster_n},
                                     {"SPLIT_K", c.cluster_k * plan.slices},
                                     {"SCHEDULE", name_of(c.schedule)},
                                     {"ZIGZAG", plan.zigzag ? 1 : 0},
                                     {"PER_SM", c.blocks_per_sm},
                                     {"SPLIT_TAIL", plan.split_tail ? 1 : 0},
                                     {"REPACK", plan.repack ? 1 : 0},
                                     {"BAND", plan.band_rows},
                                     {"EVICT", plan.evict_weights ? 1 : 0},
                                     {"LEAD", plan.lead}},
                      .num_stages = c.stages,
                      .num_warps = 4 * c.warpgroups()};
  if (c.steals) config.parameters.emplace("STEAL", 1);
  return config;
}

// A table's entries hold until the code of a kernel changes.
const std::string& kernels_hash() {
  static const std::string kHash = [] {
    std::string source;
    for (const char* header :
         {"sm90/affine_kernel.h", "sm90/block_scaled_kernel.h", "sm90/dense_kernel.h",
          "sm90/ping_pong_kernel.h", "sm90/sparse_kernel.h", "sm90/unpacking_kernel.h",
          "sm100/kernel.h", "sm120/kernel.h", "device/detail/repack_kernel.h",
          "device/detail/slice_sum_kernel.h"})
      absl::StrAppend(&source, "#include <tilepipe/ops/gemm/", header, ">\n");
    return hash_of(Module::built_in("gemm", source));
  }();
  return kHash;
}

// The problem, the device's name, and the custom step's source and type.
using PlanKey = std::tuple<GemmProblem, std::string, std::string, std::string>;
struct CachedPlan {
  u64 tuning_generation = 0;
  size_t index = 0;
  std::shared_ptr<const BoundPlan> plan;
  // Deterministic mode chooses again at every call, since its filter is in the environment.
  std::shared_ptr<const TunablePlans> choices;
};

// A server sees a new M now and then for as long as it runs.
constexpr size_t kMaxPlans = 8192;

// Blackwell has a tiling that serves every shape. So a process that cannot compile takes the best
// plan that it has the kernels for, and fails only if there is none.
size_t first_at_hand(const GemmProblem& problem, const TunablePlans& choices, size_t chosen,
                     const std::optional<CustomStep>& custom, const DeviceContext& device) {
  const auto is_missing = [&](size_t index) {
    return std::ranges::any_of(
        BoundPlan(problem, choices.ranked[index].plan, custom).kernels(),
        [&](const KernelSpec& kernel) {
          return absl::IsNotFound(kernel.module.kernel(device, kernel.type).status());
        });
  };
  if (problem.family->is_on("sm_90a") || !is_missing(chosen)) return chosen;
  for (size_t i = 0; i < choices.ranked.size(); ++i) {
    if (!is_missing(i)) return i;
  }
  return chosen;
}

}  // namespace

absl::StatusOr<TunablePlans> TunablePlans::of(const GemmProblem& problem) {
  TILEPIPE_ASSIGN_OR_RETURN(std::vector<RankedPlan> ranked, rank_plans(problem));
  TuningSpace space{.name = problem.family->name, .kernel_hash = kernels_hash(), .ranked = true};
  for (const RankedPlan& each : ranked) {
    if (is_tuned(each)) space.configs.push_back(tuning_config(each.plan));
  }
  return TunablePlans{std::move(ranked), text_of(problem), Autotuner(std::move(space))};
}

absl::StatusOr<std::shared_ptr<const BoundPlan>> plan_for(const GemmProblem& problem,
                                                          const std::optional<CustomStep>& custom,
                                                          const DeviceContext& device) {
  static std::mutex mutex;
  static absl::flat_hash_map<PlanKey, CachedPlan> cache;
  const PlanKey key{problem, device.info().name, custom ? custom->source : "",
                    custom ? custom->type : ""};
  const u64 generation = tuning_generation();
  CachedPlan known;
  {
    const std::lock_guard lock(mutex);
    const auto found = cache.find(key);
    if (found != cache.end() && found->second.tuning_generation == generation)
      known = found->second;
  }
  if (known.plan != nullptr && !problem.deterministic) return known.plan;

  std::shared_ptr<const TunablePlans> choices = known.choices;
  if (choices == nullptr) {
    TILEPIPE_ASSIGN_OR_RETURN(TunablePlans made, TunablePlans::of(problem));
    choices = std::make_shared<const TunablePlans>(std::move(made));
  }
  TILEPIPE_ASSIGN_OR_RETURN(const TuningChoice choice,
                            choices->tuner.choose(choices->problem_text, device));
  if (known.plan != nullptr && known.index == choice.index) return known.plan;
  const size_t index = first_at_hand(problem, *choices, choice.index, custom, device);
  auto plan = std::make_shared<const BoundPlan>(problem, choices->ranked[index].plan, custom);
  const std::lock_guard lock(mutex);
  if (cache.size() >= kMaxPlans) cache.clear();
  cache[key] = {generation, choice.index, plan, problem.deterministic ? choices : nullptr};
  return plan;
}

}  // namespace tilepipe::detail
