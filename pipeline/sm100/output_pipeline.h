// `OutputTilePipeline`: a ring of accumulators in SM100's tensor memory, from the MMA warp to the
// epilogue's warps, so that one tile's MMAs overlap the stores of the tile before.
//
//   { auto sums = output.producer();  mma.start(sums, consumer.acquire());  ... }
//   { auto sums = output.consumer();  epilogue.write(sums.load<64>(0), origin); }
//
// `OutputLink` wires one between two roles, and allocates and frees its tensor memory.
#pragma once

#include <tilepipe/pipeline/roles.h>
#include <tilepipe/pipeline/sm100/output_stage.h>

namespace tilepipe {

// Stage i begins `i * StageStrideCols` columns into the allocation. Each thread works on its own
// copy, which holds its cursors. With a `CtaGroup` of 2, a pair of blocks shares each MMA.
template <int NumStages, int StageStrideCols, int CtaGroup = 1> struct OutputTilePipeline {
  static_assert(CtaGroup == 1 || CtaGroup == 2, "An MMA is of 1 block or 2.");
  static_assert(NumStages >= 1 && StageStrideCols >= 8 && StageStrideCols % 8 == 0,
                "There is at least one accumulator, of a multiple of 8 columns.");
  static_assert(NumStages * StageStrideCols <= kTmemColumns,
                "The accumulators exceed tensor memory's 512 columns: use fewer or narrower ones.");
  static constexpr int num_stages = NumStages;
  static constexpr int stage_stride_cols = StageStrideCols;
  static constexpr int cta_group = CtaGroup;
  using Pipeline = ProducerConsumerPipeline<NumStages>;
  using BarrierArray = SMemArray<SharedMemBarrier, 2 * NumStages>;
  using MmaStage = OutputMmaStage<StageStrideCols, CtaGroup>;
  using EpilogueStage = OutputEpilogueStage<StageStrideCols, CtaGroup>;

  struct Storage {
    typename BarrierArray::Storage barriers;
    SMemArray<u32, 1>::Storage allocation;
  };

  // For a hand-over at each step along K, where the epilogue keeps the running sum.
  struct PerK {
    OutputTilePipeline& pipe;

    [[nodiscard]] TILEPIPE_DEVICE MmaStage produce(Site site = Site::here()) const {
      return pipe.producer(site);
    }
    [[nodiscard]] TILEPIPE_DEVICE EpilogueStage consume(Site site = Site::here()) const {
      return pipe.consumer(site);
    }
  };

  Pipeline pipeline;
  SharedPtr<u32> allocation;  // Where `isa::tcgen05_alloc` stores its address.

  // Neither touches memory.
  constexpr OutputTilePipeline(BarrierArray barriers, SharedPtr<u32> allocation_address)
      : pipeline(barriers.ptr), allocation(allocation_address) {}
  TILEPIPE_DEVICE explicit OutputTilePipeline(Storage& storage)
      : OutputTilePipeline(storage.barriers.view(), storage.allocation.view().ptr) {}

  // See `ProducerConsumerPipeline::init_mbars`. One commit fills a stage, and every epilogue thread
  // empties it.
  TILEPIPE_DEVICE static void init_barriers(MbarPtr storage_ptr, Site site = Site::here()) {
    init_barriers(storage_ptr, kWarpgroupThreads, site);
  }
  // The same for an epilogue of any number of threads in each block.
  TILEPIPE_DEVICE static void init_barriers(MbarPtr storage_ptr, int threads,
                                            Site site = Site::here()) {
    const bool leads = CtaGroup == 1 || detail::leads_pair();
    Pipeline(storage_ptr).init_mbars(1, leads ? threads * CtaGroup : 1, site);
  }

  // The first column of an accumulator, once the memory has been allocated.
  TILEPIPE_DEVICE isa::TmemAddress address(u32 stage = 0, Site site = Site::here()) const {
    return {allocation.load(site) + stage * StageStrideCols};
  }

  // The whole MMA warp waits for an empty accumulator, and steps past it. The odd block of a pair
  // issues nothing, and need not wait.
  [[nodiscard]] TILEPIPE_DEVICE MmaStage producer(Site site = Site::here()) {
    if (CtaGroup == 1 || detail::leads_pair()) pipeline.wait_consumer(site);
    const u32 stage = pipeline.producer_stage();
    pipeline.producer_step();
    return {stage, address(stage, site), pipeline.producer_mbar(stage), site};
  }
  // Each epilogue thread waits for a finished one, and steps past it.
  [[nodiscard]] TILEPIPE_DEVICE EpilogueStage consumer(Site site = Site::here()) {
    pipeline.wait_producer(site);
    const u32 stage = pipeline.consumer_stage();
    pipeline.consumer_step();
    return {stage, address(stage, site), pipeline.consumer_mbar(stage), site};
  }
  // The same two calls, as `produce` and `consume`.
  constexpr PerK per_k() { return {*this}; }

  // Other names for `producer`, `consumer` and their stages' `release`.
  [[nodiscard]] TILEPIPE_DEVICE MmaStage acquire_for_mma(Site site = Site::here()) {
    return producer(site);
  }
  TILEPIPE_DEVICE static void release_from_mma(MmaStage& stage, Site site = Site::here()) {
    stage.release(site);
  }
  [[nodiscard]] TILEPIPE_DEVICE EpilogueStage acquire_for_epilogue(Site site = Site::here()) {
    return consumer(site);
  }
  TILEPIPE_DEVICE static void release_from_epilogue(EpilogueStage& stage,
                                                    Site site = Site::here()) {
    stage.release(site);
  }

  // The MMA warp waits until the epilogue has read everything, after which it may free the memory.
  TILEPIPE_DEVICE void drain(Site site = Site::here()) {
    const bool leads = CtaGroup == 1 || detail::leads_pair();
    for (int i = 0; i < NumStages && leads; ++i) {
      pipeline.wait_consumer(site);
      pipeline.producer_step();
    }
    // The odd block learns of it on an `empty` barrier of its own, which nothing else signals.
    if constexpr (CtaGroup == 2) {
      const MbarPtr over = pipeline.consumer_mbar(0);
      if (!leads) over->wait(0, site);
      if (leads && isa::elect_one(site)) over->arrive_cluster(isa::cluster_rank() + 1, 1, site);
    }
    isa::tcgen05_fence_after_thread_sync(site);
  }
};

// An output pipeline from role `From` to role `To`, for `Team::wire`. It owns the block's one
// allocation of tensor memory, which has `SpareColumns` after the accumulators.
template <class Team, class From, class Pipe, class To, int SpareColumns = 0>
class OutputLink : public Pipe {
  static_assert(From::kThreads == kWarpThreads &&
                    (To::kThreads == kWarpgroupThreads || To::kThreads == 2 * kWarpgroupThreads),
                "An OutputLink goes from a role of 32 threads to one of 128 or 256.");
  static constexpr int kBlocks = Pipe::cta_group;
  static_assert(Team::kShape.cluster % kBlocks == 0,
                "A pair of blocks needs a cluster of an even size.");
  static constexpr int kUsedColumns = Pipe::num_stages * Pipe::stage_stride_cols + SpareColumns;
  static_assert(
      SpareColumns >= 0 && kUsedColumns <= kTmemColumns,
      "The accumulators and scales exceed tensor memory's 512 columns: use fewer stages.");

 public:
  // Those allocated: a power of two, and at least 32.
  static constexpr int kColumns = 2 << detail::floor_log2(max_of(kUsedColumns, 32) - 1);

  // Every thread constructs it, before wiring. `name` is for reports.
  TILEPIPE_DEVICE OutputLink(typename Pipe::Storage& storage, const char* name,
                             Site site = Site::here())
      : Pipe(storage), warp_(isa::warp_index(site)), name_(name), site_(site) {
    // A pair allocates together, so both blocks must have started.
    if constexpr (kBlocks == 2) {
      isa::cluster_arrive_relaxed(site);
      isa::cluster_wait(site);
    }
    if (in_role<From>()) {
      isa::tcgen05_alloc<kBlocks>(this->allocation, kColumns, site);
      isa::tcgen05_relinquish_alloc_permit<kBlocks>(site);
    }
    // Wiring publishes the address, unless it does so with a cluster's relaxed barrier.
    if constexpr (Team::kShape.cluster > 1) isa::sync_block(site);
  }

  // As those of `OutputTilePipeline`, each for its own role only.
  [[nodiscard]] TILEPIPE_DEVICE typename Pipe::MmaStage producer(Site site = Site::here()) {
    isa::require(in_role<From>(),
                 "a role takes the producer's side of a link that it does not feed", site);
    return Pipe::producer(site);
  }
  [[nodiscard]] TILEPIPE_DEVICE typename Pipe::EpilogueStage consumer(Site site = Site::here()) {
    isa::require(in_role<To>(), "a role takes the consumer's side of a link that does not feed it",
                 site);
    return Pipe::consumer(site);
  }
  // After wiring.
  TILEPIPE_DEVICE SpareTensorMemory<SpareColumns> spare_columns(Site site = Site::here()) const {
    return {this->address(Pipe::num_stages, site)};
  }

  // This warp's index in the block.
  constexpr int warp() const { return warp_; }

 private:
  friend Team;
  // The link does this as its producer's role ends, and a second time would never return.
  using Pipe::drain;

  constexpr Site site() const { return site_; }
  template <class R> constexpr bool in_role() const {
    constexpr int kFirst = Team::template first_warp<R>();
    return warp_ >= kFirst && warp_ < kFirst + R::kWarps;
  }
  TILEPIPE_DEVICE void initialise() const {
    Pipe::init_barriers(this->pipeline.producer_mbar(0), To::kThreads, site_);
    this->pipeline.name_mbars(name_, From::name(), To::name());
  }
  template <class R> TILEPIPE_DEVICE void finish(R /*role*/) {
    if constexpr (detail::kSame<R, From>) {
      drain(site_);
      isa::tcgen05_dealloc<kBlocks>(this->address(0, site_), kColumns, site_);
    }
  }

  int warp_;
  const char* name_;
  Site site_;
};

}  // namespace tilepipe
