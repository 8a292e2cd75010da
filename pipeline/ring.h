// `ProducerConsumerPipeline`: a ring of N stages, each with a `full` and an `empty` barrier. It
// knows nothing of what the stages hold; tile_pipeline.h adds that.
//
//   { auto stage = ring.produce();  fill(stage.index());  stage.mbar()->arrive(); }
//   { auto stage = ring.consume();  use(stage.index()); }
//
// Each thread works on its own copy, which holds its two cursors.
#pragma once

#include <tilepipe/pipeline/barrier.h>

namespace tilepipe {

template <int N> class ProducerConsumerPipeline {
  static_assert(N >= 1, "A pipeline has at least one stage.");
  template <bool Consumes, bool ArrivesOnExit> class Scope;

 public:
  static constexpr int num_stages = N;
  using ProducerStage = Scope<false, false>;
  using ConsumerStage = Scope<true, true>;
  using ExplicitConsumerStage = Scope<true, false>;

  // `barriers` points at 2N: the `full` ones, then the `empty` ones. Touches no memory.
  constexpr explicit ProducerConsumerPipeline(MbarPtr barriers) : full_(barriers) {}
  static constexpr int smem_bytes() { return 2 * N * static_cast<int>(sizeof(SharedMemBarrier)); }

  // One thread calls this. `isa::fence_mbarrier_init` and a block or cluster barrier must follow.
  TILEPIPE_DEVICE void init_mbars(i32 producer_count, i32 consumer_count,
                                  Site site = Site::here()) const {
    for (u32 stage = 0; stage < N; ++stage) {
      producer_mbar(stage)->init(producer_count, site);
      consumer_mbar(stage)->init(consumer_count, site);
    }
    name_mbars("pipeline", "", "");
  }
  // Names the ring and its two roles in reports.
  TILEPIPE_DEVICE void name_mbars(const char* ring, const char* producer,
                                  const char* consumer) const {
    for (u32 stage = 0; stage < N; ++stage) {
      producer_mbar(stage)->name({ring, "full", static_cast<int>(stage), producer});
      consumer_mbar(stage)->name({ring, "empty", static_cast<int>(stage), consumer});
    }
  }

  constexpr MbarPtr producer_mbar(u32 stage) const { return full_ + static_cast<int>(stage); }
  constexpr MbarPtr consumer_mbar(u32 stage) const { return full_ + static_cast<int>(N + stage); }
  constexpr u32 producer_stage() const { return producer_.stage; }
  constexpr u32 consumer_stage() const { return consumer_.stage; }
  constexpr u32 producer_phase() const { return producer_.phase; }
  constexpr u32 consumer_phase() const { return consumer_.phase; }
  constexpr void producer_step() { producer_.step(); }
  constexpr void consumer_step() { consumer_.step(); }
  constexpr void consumer_skip(u32 stages) {
    const u32 position = consumer_.stage + stages;
    consumer_ = {position % N, consumer_.phase ^ (position / N & 1)};
  }

  // The producer's wait, for an empty stage.
  TILEPIPE_DEVICE void wait_consumer(Site site = Site::here()) const {
    consumer_mbar(producer_.stage)->wait(producer_.phase, site);
  }
  TILEPIPE_DEVICE bool try_wait_consumer(Site site = Site::here()) const {
    return consumer_mbar(producer_.stage)->try_wait(producer_.phase, site);
  }
  TILEPIPE_DEVICE void wait_consumer_if_needed(bool ready, Site site = Site::here()) const {
    if (!ready) wait_consumer(site);
  }
  // The consumer's wait, for a full stage.
  TILEPIPE_DEVICE void wait_producer(Site site = Site::here()) const {
    producer_mbar(consumer_.stage)->wait(consumer_.phase, site);
  }
  TILEPIPE_DEVICE bool try_wait_producer(Site site = Site::here()) const {
    return producer_mbar(consumer_.stage)->try_wait(consumer_.phase, site);
  }
  TILEPIPE_DEVICE void wait_producer_if_needed(bool ready, Site site = Site::here()) const {
    if (!ready) wait_producer(site);
  }

  // Wait, arrive, step.
  TILEPIPE_DEVICE void producer_signal_and_step(Site site = Site::here()) {
    wait_consumer(site);
    producer_mbar(producer_.stage)->arrive(site);
    producer_step();
  }
  TILEPIPE_DEVICE void consumer_signal_and_step(Site site = Site::here()) {
    wait_producer(site);
    consumer_mbar(consumer_.stage)->arrive(site);
    consumer_step();
  }

  // Each waits, and steps when its scope ends or is released. `consume` arrives then as well.
  [[nodiscard]] TILEPIPE_DEVICE ProducerStage produce(Site site = Site::here()) {
    wait_consumer(site);
    return {*this, site};
  }
  [[nodiscard]] TILEPIPE_DEVICE ConsumerStage consume(Site site = Site::here()) {
    wait_producer(site);
    return {*this, site};
  }
  [[nodiscard]] TILEPIPE_DEVICE ExplicitConsumerStage consume_explicit(Site site = Site::here()) {
    wait_producer(site);
    return {*this, site};
  }
  [[nodiscard]] TILEPIPE_DEVICE ProducerStage acquire_producer(Site site = Site::here()) {
    return produce(site);
  }
  [[nodiscard]] TILEPIPE_DEVICE ConsumerStage acquire_consumer(Site site = Site::here()) {
    return consume(site);
  }

 private:
  struct Cursor {
    u32 stage;
    u32 phase;

    constexpr void step() {
      if (++stage == N) {
        stage = 0;
        phase ^= 1;
      }
    }
  };

  template <bool Consumes, bool ArrivesOnExit> class Scope {
   public:
    TILEPIPE_DEVICE Scope(Scope&& other) noexcept
        : ring_(other.ring_), index_(other.index_), site_(other.site_), open_(other.open_) {
      other.open_ = false;
    }
    Scope& operator=(Scope&&) = delete;
    TILEPIPE_DEVICE ~Scope() {
      if (open_) release(site_);
    }

    constexpr u32 index() const { return index_; }
    // The barrier that this side signals: `full` for a producer, `empty` for a consumer.
    constexpr MbarPtr mbar() const {
      return Consumes ? ring_->consumer_mbar(index_) : ring_->producer_mbar(index_);
    }
    TILEPIPE_DEVICE void arrive(Site site = Site::here()) const {
      static_assert(!ArrivesOnExit, "This stage arrives when it ends: use consume_explicit().");
      signal(site);
    }
    TILEPIPE_DEVICE void release(Site site = Site::here()) {
      end(site);
      if constexpr (ArrivesOnExit) signal(site);
    }
    TILEPIPE_DEVICE void release_without_signal(Site site = Site::here()) {
      static_assert(Consumes, "A producer's stage never signals as it ends: call release().");
      end(site);
    }

   private:
    friend ProducerConsumerPipeline;
    TILEPIPE_DEVICE Scope(ProducerConsumerPipeline& ring, Site site)
        : ring_(&ring),
          index_(Consumes ? ring.consumer_stage() : ring.producer_stage()),
          site_(site) {}
    // The ring cannot see how a stage was read, and TMA's refill could overtake ordinary loads.
    // A consumer that makes none saves the fence with `consume_explicit` and `mbar()->arrive()`.
    TILEPIPE_DEVICE void signal(Site site) const {
      if constexpr (Consumes) isa::fence_proxy_async();
      mbar()->arrive(site);
    }
    TILEPIPE_DEVICE void end(Site site) {
      isa::require(open_, "the stage is released twice", site);
      open_ = false;
      Consumes ? ring_->consumer_step() : ring_->producer_step();
    }

    ProducerConsumerPipeline* ring_;
    u32 index_;
    Site site_;
    bool open_ = true;
  };

  MbarPtr full_;
  // A fresh barrier passes a wait on phase 1, so the producer's first N waits never block.
  Cursor producer_{0, 1};
  Cursor consumer_{0, 0};
};

}  // namespace tilepipe
