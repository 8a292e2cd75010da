#include <algorithm>
#include <cmath>
#include <numeric>

#include <tilepipe/ops/gemm/detail/cost.h>

namespace tilepipe::detail {
namespace {

struct Card {
  double boost_mhz;
  double sms;
  double flops_per_cycle;  // Of an SM, on 8-bit elements.
  // The most that an SM takes in a cycle. Kernels that leave many SMs idle won no shape, so no
  // figure shows it: it is twice an even share on an H100. On the others it is taken lower, so
  // that a product spreads over the whole card.
  double memory_bytes_of_one;
};
constexpr Card kH100{1980, 132, 8192, 24};
constexpr Card kB200{1965, 148, 16384, 32};
constexpr Card kRtx5090{2410, 170, 2048, 5};

constexpr double kUsableByClustersOfFour = 120.0 / 132;
constexpr double kL2BytesOfOne = 64;       // It is not fitted either.
constexpr double kLeastStageCycles = 200;  // A stage's barriers, and the wait for its MMAs.
constexpr double kClusterStart = 100;
constexpr double kClusterTrip = 300;
constexpr double kHandoverSteps = 2;

// No measurement has the slow paths. These follow from their instructions, and from the bytes that
// their threads have in flight during a trip to memory of about 1,300 cycles, with their own work.
constexpr double kCopiedBytesPerCycle = 5;
constexpr double kScatteredBytesPerCycle = 1.5;
constexpr double kScaleCycles = 8;             // For each further scale of B in a stage.
constexpr double kSparsePromotion = 0.3;       // It does not look ahead.
constexpr double kGatheredScalesCycles = 400;  // For a stage.
constexpr double kStoredUnpacking = 1.5;       // Times that of packed weights.
constexpr double kRaggedStore = 2;             // Times a store by TMA.
constexpr double kDirectStore = 4;

// The time of two things at once. The higher `sharpness` is, the nearer to the longer alone.
double overlap(double a, double b, double sharpness) {
  const auto [shorter, longer] = std::minmax(a, b);
  return longer * std::pow(1 + std::pow(shorter / longer, sharpness), 1 / sharpness);
}

// One launch of a plan: equal groups, of `rows` x `cols` x `depth`.
class Launch {
 public:
  Launch(const CostConstants& constants, const GemmProblem& problem, const GemmPlan& plan)
      : x_(constants),
        problem_(problem),
        plan_(plan),
        c_(plan.config),
        card_(problem.family->is_on("sm_100a")   ? kB200
              : problem.family->is_on("sm_120a") ? kRtx5090
                                                 : kH100),
        tiles_(problem.family->tiles(problem, c_)),
        groups_(static_cast<double>(problem.groups)),
        rows_(static_cast<double>(plan.repack ? plan.repack->rows : problem.m)),
        cols_(static_cast<double>(plan.repack ? plan.repack->cols : problem.n)),
        depth_(static_cast<double>(plan.repack ? plan.repack->depth : problem.k)) {
    const auto expected = static_cast<double>(std::max<i64>(problem.expected_count, 1));
    const Grouping grouping = problem.given.grouping;
    if (grouping == Grouping::kRows) groups_ = std::min(groups_, std::ceil(rows_ / expected));
    if (c_.work().clips_rows()) rows_ = expected;
    if (grouping == Grouping::kDepth) depth_ = expected;
    // Power sets the clock, and goes with the share of the time that the tensor cores work.
    const double flops = 2 * groups_ * rows_ * cols_ * depth_ * element_bytes();
    const double busy = flops / (card_.flops_per_cycle * card_.sms * x_.loaded_mhz) /
                        (memory_bytes() / (1e3 * x_.memory_gb_per_s));
    mhz_ = std::lerp(card_.boost_mhz, x_.loaded_mhz, std::min(busy * busy, 1.0));
  }

  // Bytes in a cycle. Memory's rate is reached only gradually, as more SMs ask for it.
  double memory_rate(double busy_sms) const {
    const double most = 1e3 * x_.memory_gb_per_s / mhz_;
    return 1 / overlap(1 / most, 1 / (busy_sms * card_.memory_bytes_of_one), 6);
  }
  double l2_rate() const { return x_.l2_bytes * problem_.sms; }

  GemmEstimate estimate() const {
    const int cluster = c_.cluster().size();
    const double tiles = groups_ * row_tiles() * std::ceil(cols_ / (c_.tile_n * c_.cluster_n)) *
                         cluster * plan_.slices;
    const bool leaves_sms = cluster > 2 && (c_.blocks_per_sm == 1 || tiles <= problem_.sms);
    const double usable = leaves_sms ? kUsableByClustersOfFour : 1;
    const double places = std::max(std::floor(problem_.sms * usable / cluster), 1.0) * cluster;
    const double steps =
        std::max(std::ceil(std::ceil(depth_ / c_.tile_k()) / (c_.cluster_k * plan_.slices)), 1.0);
    const double waves = std::ceil(tiles / places);
    const double turns = waves - saved_by_tail(tiles / cluster, places / cluster, steps);

    const int blocks = waves > 1 ? c_.blocks_per_sm : 1;
    const double main_loop = steps * std::max(stage_cycles(blocks), kLeastStageCycles / blocks);
    const double tile_bytes =
        steps * (a_bytes() * std::min(rows_ / c_.tile_m, 1.0) / c_.share_a().blocks +
                 b_bytes() / c_.share_b().blocks);
    const double tensor = turns * main_loop + (waves - 1) * between_tiles(main_loop);
    const double l2 = std::max(tiles * tile_bytes / l2_rate(), turns * tile_bytes / kL2BytesOfOne);
    const double copying = turns * steps * copy_cycles();
    // A block with no rows helps to fetch B, but its partner must still take all of it in.
    const int idle = rows_ <= c_.tile_m ? c_.cluster_m : 1;
    // A launch whose blocks all fit at once, two to an SM, has no second wave.
    const bool at_once = &card_ != &kH100 && tiles <= places * c_.blocks_per_sm;
    const double memory =
        memory_bytes() / memory_rate((at_once ? std::min(tiles, places) : tiles / turns) / idle);
    // MMAs on rows that are not there cost power.
    const double waste = 2 * rows_ <= c_.tile_m && !c_.swapped() ? 1.03 : 1;
    const double on_chip = overlap(tensor, std::max(l2, copying), x_.l2_overlap);
    const double cycles =
        overlap(on_chip, memory, x_.memory_overlap) * waste + around(at_once ? 1 : waves);
    const bool unpacking = unpacks() && unpacking_cycles(1) > mma_cycles();
    const std::pair<double, const char*> limit =
        std::max({std::pair{tensor, unpacking ? "unpacking" : "tensor cores"},
                  {l2, "L2"},
                  {memory, "memory"},
                  {copying, "copying threads"}});
    return {cycles, static_cast<i64>(std::min(tiles, places * c_.blocks_per_sm)),
            static_cast<i64>(waves), limit.second, mhz_};
  }

 private:
  bool is_sparse() const { return problem_.family == &kSparseFamily; }
  bool unpacks() const { return problem_.family->unpacks; }
  double element_bytes() const {
    return c_.input == DType::kE2m1 && c_.input_b == c_.input ? 0.5 : size_of(c_.input);
  }
  int mma_cols() const { return c_.swapped() ? c_.tile_m : c_.tile_n; }
  int row_blocks() const { return (c_.swapped() ? c_.tile_n : c_.tile_m) / kWarpgroupRows; }

  // Of a stage. Scales and metadata count as B's.
  double a_bytes() const { return tiles_[is_sparse() && c_.swapped() ? 1 : 0].bytes(); }
  double b_bytes() const {
    return std::transform_reduce(tiles_.begin(), tiles_.end(), -a_bytes(), std::plus(),
                                 [](const StageTile& tile) { return tile.bytes(); });
  }
  double memory_bytes() const {
    // A small tile loads whole atoms of one-byte scales, but memory gives each only once.
    const double per_column =
        c_.scale_block > 0
            ? rows_ * a_bytes() / c_.held_m() + cols_ * tiles_[1].bytes() / c_.held_n() +
                  (rows_ + cols_) * c_.tile_k() / c_.scale_block
            : rows_ * a_bytes() / c_.held_m() + cols_ * b_bytes() / c_.held_n();
    const bool ends_sums = !plan_.repack || plan_.repack->depth >= problem_.k;
    return groups_ * (per_column * depth_ / c_.tile_k() +
                      (ends_sums ? rows_ * cols_ * size_of(problem_.given.output) : 0));
  }

  // Counts vary, so a group is taken to have up to twice what is expected.
  double row_tiles() const {
    const double height = c_.tile_m * c_.cluster_m;
    const double most = std::min(rows_ + std::min(rows_, 64.0), static_cast<double>(problem_.m));
    const bool varies = c_.work().clips_rows() && c_.swapped();
    return std::ceil((varies ? most : rows_) / height);
  }

  // In tiles.
  double saved_by_tail(double tiles, double clusters, double steps) const {
    if (!plan_.split_tail) return 0;
    const int share =
        TailSplit::of(static_cast<int>(tiles), static_cast<int>(clusters), static_cast<int>(steps))
            .k_tiles;
    return (share - kHandoverSteps) / steps;
  }

  // Of a stage. A narrow MMA waits for shared memory to deliver its 64 rows. Sparse ones wait for
  // all that they read from it, and for what TMA writes there.
  double mma_cycles() const {
    const double cols = mma_cols();
    if (&card_ != &kH100) return blackwell_mma_cycles();
    const int spans = c_.depth * row_blocks();
    if (is_sparse()) return x_.sparse_line * (spans * (32 + cols) + (a_bytes() + b_bytes()) / 128);
    return spans * std::max(2 * cols, (unpacks() ? 16 : 64) + cols);
  }
  // SM100's tensor cores read a stage once. SM120's warps each load their own fragments, so its
  // small tiles take more instructions for an MMA.
  double blackwell_mma_cycles() const {
    const double area = c_.tile_m * c_.tile_n;
    const double mma = 2 * area * c_.tile_k() * element_bytes() / card_.flops_per_cycle;
    const double reads = (a_bytes() + b_bytes()) / 128;
    if (&card_ == &kB200) return std::max(mma, reads);
    return mma + reads / c_.warpgroups() / 2;
  }
  // Few warps cannot issue an instruction in every cycle.
  double unpacking_cycles(int blocks) const {
    const double mmas = row_blocks() * c_.tile_k() / 16.0;
    return mmas * x_.unpacking * (problem_.unpacking.packed ? 1 : kStoredUnpacking) *
           (0.5 + 1.0 / (blocks * c_.warpgroups()));
  }
  double stage_cycles(int blocks) const {
    const double mma = mma_cycles();
    if (unpacks()) return std::hypot(mma, unpacking_cycles(blocks));
    if (&card_ != &kH100) {
      const bool promotes = c_.scaled() && !c_.power_of_two_scales;
      return promotes ? std::hypot(mma, c_.tile_m * c_.tile_n / 128.0) : mma;
    }
    const int others = c_.warpgroups() * blocks;
    if (!c_.promoted()) return mma * (others == 1 ? 1.05 : 1);
    // A promotion hides only behind another warpgroup's MMAs.
    const double chunks = c_.depth * row_blocks() * (mma_cols() > 192 ? 2 : 1);
    // A width that cuts through blocks of B's scales has one for every 16 or 32 columns.
    const int scales = c_.looks_ahead() && c_.scaled() ? mma_cols() / std::gcd(mma_cols(), 64) : 0;
    const double promotions = c_.depth * row_blocks() * mma_cols() + chunks * 60;
    return std::max(mma + (is_sparse() ? kSparsePromotion : x_.promotion) * promotions +
                        kScaleCycles * std::max(scales - 4, 0),
                    (mma + promotions) / others);
  }

  // What the producer's threads take for a stage.
  double copy_cycles() const {
    double cycles = 0;
    for (size_t i = 0; i < tiles_.size(); ++i) {
      if (tiles_[i].by_tma || tiles_[i].pieces == 0) continue;
      if (i >= 2) {
        cycles += c_.scaled() ? 0 : kGatheredScalesCycles;
        continue;
      }
      const bool scattered = (i == 0 ? problem_.a : problem_.b).order == StoredOrder::kScattered;
      cycles += tiles_[i].bytes() / (scattered ? kScatteredBytesPerCycle : kCopiedBytesPerCycle);
    }
    return cycles;
  }

  // Each in stores of a tile of 16 bits by TMA.
  double step_work() const {
    const EpilogueConfig& e = c_.epilogue;
    const int matrices = (e.c.present ? 1 : 0) + (e.residual.present ? 1 : 0);
    const bool preloads = !c_.swapped() && c_.preloads();
    return (e.has_steps() ? 0.5 : 0) + (e.activation > Activation::kRelu ? 2 : 0) +
           (preloads ? 0 : 1.5 * matrices) + (e.requantize ? 1 : 0);
  }
  double store_work() const {
    if (!c_.tma_output) return c_.swapped() ? 1 : kDirectStore;
    return (c_.ragged_output ? kRaggedStore : 1) * (size_of(c_.output) == 4 ? 2 : 1);
  }
  double tile_store() const { return x_.store * std::min<double>(c_.tile_m, rows_) * c_.tile_n; }

  // What the tensor cores wait for.
  double between_tiles(double main_loop) const {
    if (c_.schedule == Schedule::kPingPong)
      return std::max(0.0, 2 * tile_store() * (step_work() + store_work()) - main_loop);
    if (&card_ == &kB200) {
      // Beside scales, tensor memory holds only one of the widest accumulators.
      const bool waits =
          unpacks() || (mma_cols() == 256 && (c_.scale_block > 0 || c_.power_of_two_scales));
      return std::max(waits ? 2.0 * mma_cols() : 0,
                      tile_store() * (step_work() + store_work()) - main_loop);
    }
    const bool defers =
        &card_ == &kH100 && !c_.swapped() && c_.tma_output && (c_.defers() || c_.looks_ahead());
    const double stores = store_work() * (!defers ? 1 : size_of(c_.output) == 4 ? 0.5 : 0.15);
    return x_.between_tiles + tile_store() * (step_work() + stores);
  }

  // The launch, the first stage's way in, and the last tile's way out.
  double around(double waves) const {
    double cycles = x_.launch + (a_bytes() + b_bytes()) / (4 * kL2BytesOfOne) +
                    tile_store() * (step_work() + store_work()) / c_.cluster_k;
    if (c_.cluster().size() > 1) cycles += kClusterStart;
    if (c_.cluster_k > 1)
      cycles += waves * (c_.cluster_k - 1) * (kClusterTrip + x_.cluster_sum * mma_cols());
    // A second block's half of the ring holds only half the early loads.
    const bool early = c_.swapped() && problem_.constant_weights && !plan_.repack;
    if (c_.blocks_per_sm == 1 || rows_ > c_.tile_m) return cycles - (early ? x_.early_loads : 0);
    return cycles - (early ? std::midpoint(x_.early_loads, x_.second_block) : x_.second_block);
  }

  const CostConstants& x_;
  const GemmProblem& problem_;
  const GemmPlan& plan_;
  const GemmConfig& c_;
  const Card& card_;
  StageTiles tiles_;
  double groups_;
  double rows_;
  double cols_;
  double depth_;
  double mhz_ = 0;
};

}  // namespace

GemmEstimate estimate_with(const CostConstants& constants, const GemmProblem& problem,
                           const GemmPlan& plan) {
  const Launch launch(constants, problem, plan);
  GemmEstimate total = launch.estimate();
  const Workspace workspace = plan.workspace(problem);
  // Partial sums are written, and read again, in L2.
  const double partials = 2 * static_cast<double>(workspace.sums) / launch.l2_rate();
  if (plan.slices > 1) total.cycles += constants.launch + partials;
  if (plan.split_tail) total.cycles += constants.launch;  // The flags are cleared first.
  if (!plan.repack) return total;

  const auto [down, across, along] = plan.repack->counts(problem);
  if (along > 1) total.cycles += partials;
  total.cycles *= static_cast<double>(down * across * along);
  total.waves *= down * across * along;
  const auto add_copies = [&](i64 count, size_t bytes, const StoredOperand& operand) {
    if (bytes == 0) return;
    const double slowness = operand.order == StoredOrder::kScattered ? 4 : 1;
    const double rate = 1 / (slowness / launch.memory_rate(problem.sms) + 1 / launch.l2_rate());
    total.cycles +=
        static_cast<double>(count) * (constants.launch + static_cast<double>(bytes) / rate);
  };
  add_copies(along > 1 ? down * across * along : down, workspace.a, problem.a);
  add_copies(across * along > 1 ? down * across * along : 1, workspace.b, problem.b);
  return total;
}

GemmEstimate hopper_estimate(const GemmProblem& problem, const GemmPlan& plan) {
  return estimate_with({}, problem, plan);
}

GemmEstimate blackwell_estimate(const GemmProblem& problem, const GemmPlan& plan) {
  // Memory gives nine tenths of its rate, and a B200's L2 what its published 4-bit rates need.
  constexpr CostConstants kOfB200{.loaded_mhz = 1500, .memory_gb_per_s = 7200, .l2_bytes = 56};
  constexpr CostConstants kOfRtx5090{.loaded_mhz = 2410, .memory_gb_per_s = 1610, .l2_bytes = 20};
  return estimate_with(problem.family->is_on("sm_100a") ? kOfB200 : kOfRtx5090, problem, plan);
}

}  // namespace tilepipe::detail
