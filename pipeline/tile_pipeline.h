// The tile pipeline: the ring of ring.h with a payload in each stage, and a view for each side.
//
//   using Pipe = InputTilePipeline<Payload<ATile, BTile>, 4>;
//   producer.acquire().load(p.a.at(row, k), p.b.at(col, k));
//   auto stage = consumer.acquire();  auto [a, b] = stage.tiles();
//
// A `Link` (link.h) wires one between roles and derives its arrival counts. Used bare, the counts
// are yours to give to `init_barriers`: through `consumer(role)` each warp arrives once, and
// through `consumer()` each calling thread.
#pragma once

#include <tilepipe/pipeline/payload.h>
#include <tilepipe/pipeline/ring.h>
#include <tilepipe/pipeline/role.h>
#include <tilepipe/pipeline/stage.h>

namespace tilepipe {
namespace detail {

template <class Pipe> constexpr void check_knows_its_warps() {
  static_assert(Pipe::kWired,
                "A bare pipeline does not know its roles' warps: take the view with "
                "consumer(role) or producer(role), or use a Link.");
}

}  // namespace detail

// The producer's view. A view points at its pipeline, so the cursor carries on from one output tile
// to the next.
template <class Pipe> class InputProducer {
 public:
  using Stage = ProducerStage<Pipe>;

  constexpr explicit InputProducer(detail::StateOf<Pipe>& pipe) : pipe_(&pipe) {}

  // Waits for an empty stage and steps past it.
  [[nodiscard]] TILEPIPE_DEVICE Stage acquire(Site site = Site::here()) {
    return acquire_if_needed(false, site);
  }
  // Whether `acquire` would return at once.
  TILEPIPE_DEVICE bool try_acquire(Site site = Site::here()) const {
    return pipe_->pipeline.try_wait_consumer(site);
  }
  // `ready` is what `try_acquire` said of this very stage.
  [[nodiscard]] TILEPIPE_DEVICE Stage acquire_if_needed(bool ready, Site site = Site::here()) {
    isa::require(!pipe_->drained, "a stage is acquired after drain(), which never returns", site);
    pipe_->pipeline.wait_consumer_if_needed(ready, site);
    const u32 stage = pipe_->producer_stage();
    pipe_->pipeline.producer_step();
    return {*pipe_, stage, site};
  }

  // Stage `index` of a ring that nothing has been acquired from, with no step. For `EarlyLoader`.
  TILEPIPE_DEVICE Stage unused_stage(int index, Site site = Site::here()) const {
    isa::require(pipe_->producer_stage() == 0 && pipe_->pipeline.producer_phase() == 1,
                 "a stage is filled ahead after the first acquire", site);
    return {*pipe_, static_cast<u32>(index), site};
  }

  // Waits until every stage has been released, so that this block outlives the signals that others
  // send it. Wired roles do this by themselves.
  TILEPIPE_DEVICE void drain(Site site = Site::here()) {
    for (int i = 0; i < Pipe::num_group_stages && !pipe_->drained; ++i) {
      pipe_->pipeline.wait_consumer(site);
      pipe_->pipeline.producer_step();
    }
    pipe_->drained = true;
  }

  // This warp's index in its role.
  constexpr int warp() const {
    detail::check_knows_its_warps<Pipe>();
    constexpr int kFirst = Pipe::kProducer.first_warp;
    return pipe_->warp() - kFirst;
  }

 private:
  detail::StateOf<Pipe>* pipe_;
};

// The consumer's view of a pipeline.
template <class Pipe> class InputConsumer {
 public:
  using Stage = ConsumerStage<Pipe>;

  constexpr explicit InputConsumer(detail::StateOf<Pipe>& pipe) : pipe_(&pipe) {}

  // Waits for a full stage and steps past it, so a role can hold several.
  [[nodiscard]] TILEPIPE_DEVICE Stage acquire(Site site = Site::here()) {
    return acquire_if_needed(false, site);
  }
  TILEPIPE_DEVICE bool try_acquire(Site site = Site::here()) const {
    return pipe_->pipeline.try_wait_producer(site);
  }
  [[nodiscard]] TILEPIPE_DEVICE Stage acquire_if_needed(bool ready, Site site = Site::here()) {
    pipe_->pipeline.wait_producer_if_needed(ready, site);
    const u32 stage = pipe_->consumer_stage();
    pipe_->pipeline.consumer_step();
    return {*pipe_, stage, site};
  }
  // A handle that holds no stage, to assign to later.
  TILEPIPE_DEVICE Stage none() const { return Stage(*pipe_); }

  // Steps past stages that another team of the role takes.
  constexpr void skip(int stages) { pipe_->pipeline.consumer_skip(static_cast<u32>(stages)); }

  // This warp's index in its role, or in its team where the role has several.
  constexpr int warp() const {
    detail::check_knows_its_warps<Pipe>();
    constexpr RingSide kSide = Pipe::kConsumer;
    const int in_role = pipe_->warp() - kSide.first_warp;
    return kSide.teams == 1 ? in_role : in_role % kSide.arrivals();
  }

  // A producer's call, which does not compile here.
  template <class... Args> constexpr void drain(const Args&... /*unused*/) {
    static_assert(detail::kNever<Args...>,
                  "This is a producer's call on a consumer's view: use the producer view.");
  }

 private:
  detail::StateOf<Pipe>* pipe_;
};

// Mojo's names for the views.
template <class Pipe> using BlockScaledInputProducer = InputProducer<Pipe>;
template <class Pipe> using BlockScaledInputConsumer = InputConsumer<Pipe>;

// `NumGroupStages` pairs of barriers, each guarding `KGroupSize` payloads.
template <class PayloadT, int NumGroupStages, int KGroupSize = 1>
struct InputTilePipeline : PayloadT::template Arrays<NumGroupStages * KGroupSize> {
  static_assert(NumGroupStages >= 1 && KGroupSize >= 1, "Stage counts and group sizes start at 1.");
  static constexpr int num_pipeline_stages = NumGroupStages * KGroupSize;
  static constexpr int num_group_stages = NumGroupStages;
  static constexpr int k_group_size = KGroupSize;
  using PayloadType = PayloadT;
  using Pipeline = ProducerConsumerPipeline<NumGroupStages>;
  using BarrierArray = SMemArray<SharedMemBarrier, 2 * NumGroupStages>;
  using Producer = InputProducer<InputTilePipeline>;
  using Consumer = InputConsumer<InputTilePipeline>;
  // The views that `producer(role)` and `consumer(role)` give.
  template <class R> using ProducerOf = InputProducer<detail::SeenBy<InputTilePipeline, R>>;
  template <class R> using ConsumerOf = InputConsumer<detail::SeenBy<InputTilePipeline, R>>;

  // The wiring of a bare pipeline; `Link` replaces it.
  static constexpr bool kWired = false;
  static constexpr RingSide kProducer{};
  static constexpr RingSide kConsumer{};
  static constexpr ClusterShape kSharedBy{};
  static constexpr bool kPaired = false;
  constexpr int warp() const { return role_warp; }
  static constexpr int cluster_rank() { return 0; }

  // All its tiles and barriers, for a kernel's `Smem`.
  using Storage = typename PayloadT::template Storage<num_pipeline_stages, BarrierArray>;

  Pipeline pipeline;
  bool drained = false;
  mutable bool consumer_loads = false;  // This thread reads stages with ordinary loads.
  int role_warp = 0;                    // Set by `producer(role)` and `consumer(role)`.

  // Neither touches memory. `arrays` are the payload's, in its order.
  template <class... Each>
  constexpr explicit InputTilePipeline(BarrierArray barriers, Each... arrays)
      : PayloadT::template Arrays<num_pipeline_stages>(arrays...), pipeline(barriers.ptr) {}
  TILEPIPE_DEVICE explicit InputTilePipeline(Storage& storage)
      : InputTilePipeline(storage, detail::IndicesBelow<PayloadT::kTiles>{}) {}

  // See `ProducerConsumerPipeline::init_mbars`.
  TILEPIPE_DEVICE static void init_barriers(MbarPtr storage_ptr, i32 producer_arv_count,
                                            i32 consumer_arv_count, Site site = Site::here()) {
    Pipeline(storage_ptr).init_mbars(producer_arv_count, consumer_arv_count, site);
  }

  // The group that this copy acquires next.
  constexpr u32 producer_stage() const { return pipeline.producer_stage(); }
  constexpr u32 consumer_stage() const { return pipeline.consumer_stage(); }
  // Views through which each calling thread arrives by itself.
  constexpr Producer producer() { return Producer(*this); }
  constexpr Consumer consumer() { return Consumer(*this); }
  // Views for a whole role, as the MMA roles and the epilogues need. Each warp arrives once, so the
  // count for `init_barriers` is the role's `kTeamWarps`. Without `Roles`, pass `Math{warp}`.
  template <IsRole R> constexpr auto producer(R role) {
    role_warp = role.warp;
    return ProducerOf<R>(*this);
  }
  template <IsRole R> constexpr auto consumer(R role) {
    role_warp = role.warp;
    return ConsumerOf<R>(*this);
  }

 private:
  template <int... I>
  TILEPIPE_DEVICE InputTilePipeline(Storage& storage, detail::Indices<I...> /*all*/)
      : InputTilePipeline(detail::member<PayloadT::kTiles>(storage).view(),
                          detail::member<I>(storage).view()...) {}
};

namespace detail {

template <class PayloadT, int Tiles, int Groups, int GroupSize> struct CheckedPipeline {
  static_assert(Tiles == Groups * GroupSize,
                "The stage counts disagree: num_pipeline_stages must be num_group_stages * "
                "k_group_size.");
  using Type = InputTilePipeline<PayloadT, Groups, GroupSize>;
};

// The aliases below hand their layouts to these unchanged: g++ 12 crashes on one alias template
// that passes a class-type argument to another.
template <class A, class B, Layout LA, Layout LB> struct PlainOperands {
  using Type = OperandPayload<TensorView<SharedPtr<A>, LA>, TensorView<SharedPtr<B>, LB>>;
};
template <class A, class B, class SFA, class SFB, Layout LA, Layout LB, Layout LSFA, Layout LSFB>
struct ScaledOperands {
  using Type =
      BlockScaledPayload<TensorView<SharedPtr<A>, LA>, TensorView<SharedPtr<B>, LB>,
                         TensorView<SharedPtr<SFA>, LSFA>, TensorView<SharedPtr<SFB>, LSFB>>;
};

}  // namespace detail

// A and B in each stage. `num_pipeline_stages` counts each one's tiles, and is `num_group_stages`
// pairs of barriers times the `k_group_size` tiles that a pair guards.
template <class a_type, class b_type, Layout a_tile_layout, Layout b_tile_layout,
          int num_pipeline_stages, int num_group_stages, int k_group_size>
using TilePipeline = typename detail::CheckedPipeline<
    typename detail::PlainOperands<a_type, b_type, a_tile_layout, b_tile_layout>::Type,
    num_pipeline_stages, num_group_stages, k_group_size>::Type;

// The scales travel in the same stage as their operands.
template <class a_type, class b_type, class sfa_type, class sfb_type, Layout a_tile_layout,
          Layout b_tile_layout, Layout sfa_tile_layout, Layout sfb_tile_layout,
          int num_pipeline_stages, int num_group_stages, int k_group_size>
using BlockScaledTilePipeline = typename detail::CheckedPipeline<
    typename detail::ScaledOperands<a_type, b_type, sfa_type, sfb_type, a_tile_layout,
                                    b_tile_layout, sfa_tile_layout, sfb_tile_layout>::Type,
    num_pipeline_stages, num_group_stages, k_group_size>::Type;

}  // namespace tilepipe
