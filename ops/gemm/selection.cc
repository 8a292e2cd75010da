#include <mutex>

#include <absl/container/flat_hash_map.h>
#include <absl/hash/hash.h>

#include <tilepipe/ops/gemm/selection.h>

namespace tilepipe::detail {
namespace {

// A server sees a new M now and then for as long as it runs.
constexpr size_t kMaxRemembered = 8192;

TuningConfig tuning_config(const GemmPlan& plan) {
  const GemmConfig& c = plan.config;
  return {.parameters = {{"BLOCK_M", c.tile_m},
                         {"BLOCK_N", c.tile_n},
                         {"BLOCK_K", c.tile_k()},
                         {"CLUSTER_M", c.cluster_m},
                         {"CLUSTER_N", c.cluster_n},
                         {"SPLIT_K", c.cluster_k * plan.slices},
                         {"SCHEDULE", name_of(c.schedule)},
                         {"ZIGZAG", plan.zigzag ? 1 : 0}},
          .num_stages = c.stages,
          .num_warps = 4 * c.warpgroups()};
}

const std::string& kernels_hash() {
  static const std::string kHash =
      hash_of(Module::built_in("gemm",
                               "#include <tilepipe/ops/gemm/block_scaled_kernel.h>\n#include "
                               "<tilepipe/ops/gemm/dense_kernel.h>\n"
                               "#include <tilepipe/ops/gemm/ping_pong_kernel.h>\n#include "
                               "<tilepipe/ops/gemm/swapped_kernel.h>\n"));
  return kHash;
}

struct Remembered {
  std::string device;
  std::string custom_source;
  std::string custom_type;
  u64 generation;
  size_t index;
  std::shared_ptr<const BoundPlan> plan;
  // Deterministic mode asks again at every call, since its filter is in the environment.
  std::shared_ptr<const Selection> selection;

  bool is_for(const std::optional<CustomStep>& custom, const DeviceInfo& info) const {
    return device == info.name &&
           (!custom || (custom->source == custom_source && custom->type == custom_type));
  }
};

class Memory {
 public:
  using Key = std::pair<GemmProblem, size_t>;

  std::shared_ptr<const Remembered> find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = plans_.find(key);
    return found == plans_.end() ? nullptr : found->second;
  }
  void keep(const Key& key, Remembered entry) {
    const std::lock_guard lock(mutex_);
    if (plans_.size() >= kMaxRemembered) plans_.clear();
    plans_[key] = std::make_shared<const Remembered>(std::move(entry));
  }

 private:
  std::mutex mutex_;
  absl::flat_hash_map<Key, std::shared_ptr<const Remembered>> plans_;
};

}  // namespace

absl::StatusOr<Selection> Selection::of(const GemmProblem& problem) {
  TILEPIPE_ASSIGN_OR_RETURN(std::vector<RankedPlan> ranked, rank_plans(problem));
  TuningSpace space{.name = "gemm", .kernel_hash = kernels_hash(), .ranked = true};
  for (size_t i = 0; i < std::min(ranked.size(), kTunedPlans); ++i)
    space.configs.push_back(tuning_config(ranked[i].plan));
  return Selection{std::move(ranked), text_of(problem), Autotuner(std::move(space))};
}

absl::StatusOr<std::shared_ptr<const BoundPlan>> plan_for(const GemmProblem& problem,
                                                          const std::optional<CustomStep>& custom,
                                                          const DeviceContext& device) {
  static Memory memory;
  const DeviceInfo& info = device.info();
  const absl::Hash<std::string> hash;
  const Memory::Key key{
      problem, hash(info.name) + (custom ? hash(custom->source) + 3 * hash(custom->type) : 0)};
  const u64 generation = tuning_generation();
  std::shared_ptr<const Remembered> known = memory.find(key);
  if (known != nullptr && (known->generation != generation || !known->is_for(custom, info)))
    known = nullptr;
  if (known != nullptr && !problem.deterministic) return known->plan;

  std::shared_ptr<const Selection> selection = known == nullptr ? nullptr : known->selection;
  if (selection == nullptr) {
    TILEPIPE_ASSIGN_OR_RETURN(Selection made, Selection::of(problem));
    selection = std::make_shared<const Selection>(std::move(made));
  }
  TILEPIPE_ASSIGN_OR_RETURN(const TuningChoice choice,
                            selection->tuner.choose(selection->problem_text, device));
  if (known != nullptr && known->index == choice.index) return known->plan;
  auto plan = std::make_shared<const BoundPlan>(selection->ranked[choice.index].plan, custom);
  memory.keep(key, {info.name, custom ? custom->source : "", custom ? custom->type : "", generation,
                    choice.index, plan, problem.deterministic ? selection : nullptr});
  return plan;
}

}  // namespace tilepipe::detail
