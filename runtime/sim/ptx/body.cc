#include <algorithm>
#include <deque>
#include <vector>

#include <tilepipe/runtime/sim/ptx/body.h>
#include <tilepipe/runtime/sim/ptx/context.h>

namespace tilepipe::sim::ptx {
namespace {

Extent3 position_in(const Extent3& extent, u32 index) {
  return {index % extent[0], index / extent[0] % extent[1], index / extent[0] / extent[1]};
}

class Body final : public KernelBody {
 public:
  Body(std::shared_ptr<const Program> program, const LaunchShape& shape)
      : program_(std::move(program)), shape_(shape), counter_(*program_) {}

  void run_thread(Seam& seam, std::span<const u8> params, void* /*smem*/) override {
    if (idle_.empty()) idle_.push_back(&threads_.emplace_back());
    State& state = *idle_.back();
    idle_.pop_back();
    InstructionCounter::Lane* const lane = seam.counts_instructions() ? &state.lane : nullptr;
    if (lane != nullptr) lane->begin(counter_, seam.thread());
    state.context.run(*program_, seam, params, bases_of(seam.place(), seam.core().options.sms),
                      lane);
    if (lane != nullptr) lane->end();
    idle_.push_back(&state);
  }

  std::optional<int> registers() const override {
    const auto found = program_->entry->directives.find("maxnreg");
    if (found == program_->entry->directives.end() || found->second.empty()) return std::nullopt;
    return static_cast<int>(std::min<u64>(found->second[0], 256));
  }

  void add_counts(Profiler& profiler) const override { counter_.add_to(profiler); }

 private:
  struct State {
    Context context;
    InstructionCounter::Lane lane;
  };

  // The machine numbers blocks cluster by cluster.
  Bases bases_of(const isa::detail::ThreadPlace& place, int sms) const {
    Bases bases{};
    const auto base = [&](Base which, size_t axis = 0) -> u64& {
      return bases[static_cast<size_t>(which) + axis];
    };
    const u32 cluster_size = shape_.cluster[0] * shape_.cluster[1] * shape_.cluster[2];
    Extent3 clusters{};
    for (size_t axis = 0; axis < 3; ++axis)
      clusters[axis] = shape_.grid[axis] / shape_.cluster[axis];
    const Extent3 thread = position_in(shape_.block, place.thread);
    const Extent3 cluster = position_in(clusters, place.block / cluster_size);
    const Extent3 in_cluster = position_in(shape_.cluster, place.cluster_rank);
    for (size_t axis = 0; axis < 3; ++axis) {
      base(Base::kThread, axis) = thread[axis];
      base(Base::kThreads, axis) = shape_.block[axis];
      base(Base::kBlock, axis) = cluster[axis] * shape_.cluster[axis] + in_cluster[axis];
      base(Base::kBlocks, axis) = shape_.grid[axis];
      base(Base::kBlockInCluster, axis) = in_cluster[axis];
      base(Base::kBlocksInCluster, axis) = shape_.cluster[axis];
      base(Base::kCluster, axis) = cluster[axis];
      base(Base::kClusters, axis) = clusters[axis];
    }
    base(Base::kLane) = place.thread % kWarpThreads;
    const u32 own = 1U << base(Base::kLane);
    std::ranges::copy(std::array{own, own - 1, own | (own - 1), ~(own | (own - 1)), ~(own - 1)},
                      &base(Base::kLaneMasks));
    base(Base::kSm) = place.block % sms;
    base(Base::kSms) = sms;
    base(Base::kWarp) = place.thread / kWarpThreads;
    base(Base::kClusterRank) = place.cluster_rank;
    base(Base::kClusterSize) = cluster_size;
    base(Base::kDynamicSharedBytes) = shape_.dynamic_shared_bytes;
    if (const auto found = program_->globals->addresses.find(kGridWorkspace);
        shape_.cooperative && found != program_->globals->addresses.end()) {
      base(Base::kWorkspaceHigh) = found->second >> 32;
      base(Base::kWorkspaceLow) = static_cast<u32>(found->second);
    }
    base(Base::kStaticShared) = base(Base::kClusterRank) << kRankShift | kSmemStart;
    base(Base::kDynamicShared) = base(Base::kStaticShared) + program_->static_shared_bytes;
    return bases;
  }

  std::shared_ptr<const Program> program_;
  LaunchShape shape_;
  InstructionCounter counter_;
  std::deque<State> threads_;  // Not on the fibers, which are dropped after a fault.
  std::vector<State*> idle_;
};

}  // namespace

std::unique_ptr<KernelBody> make_body(std::shared_ptr<const Program> program,
                                      const LaunchShape& shape) {
  return std::make_unique<Body>(std::move(program), shape);
}

}  // namespace tilepipe::sim::ptx
