// Starts the loads of constant tiles, such as weights, while the kernel before is still running. A
// product of a few tokens is so short that filling its ring is a good part of its time.
//
//   EarlyLoader<Ring, tile_mask(0)> loader(producer);  // Tile 0 of the payload is constant.
//   for (int step = 0; step < k_tiles && loader.has_room(); ++step) loader.preload(boxes(step));
//   wait_for_previous_kernel();
//   for (int step = 0; step < k_tiles; ++step) loader.load(boxes(step));
//
// The kernel must be wired with `wire_early`. The kernel before it in the stream must not write the
// constant tiles.
#pragma once

#include <tilepipe/pipeline/tile_pipeline.h>

namespace tilepipe {
namespace detail {

// Stands in for a box that this call does not load.
template <class Box> struct SkippedBox {
  static constexpr int kTmaBytes = 0;
  static constexpr Multicast kMulticast = Box::kMulticast;
  Site site;

  template <class Target>
  constexpr void start_tma(Target /*tile*/, MbarPtr /*full*/, int /*rank*/) const {}
  template <int Threads, class Target>
  constexpr void copy_by_threads(Target /*tile*/, int /*thread*/) const {}
};

template <u32 Mask, int Tile, class Box> constexpr auto box_if(const Box& box) {
  if constexpr ((Mask & tile_mask(Tile)) != 0) {
    return box;
  } else {
    return SkippedBox<Box>{box.site};
  }
}

}  // namespace detail

// `Constant` is a `tile_mask`. Boxes come as a `Bundle`, in the payload's order.
template <class Ring, u32 Constant> class EarlyLoader {
  using All = detail::IndicesBelow<Ring::PayloadType::kLoaded>;

 public:
  constexpr explicit EarlyLoader(InputProducer<Ring> producer) : producer_(producer) {}

  // Whether the ring has a stage left to `preload`.
  constexpr bool has_room() const { return ahead_ < Ring::num_group_stages; }
  // The constant tiles of the next stage. All these calls come before the first `load`.
  template <class Boxes> TILEPIPE_DEVICE void preload(const Boxes& boxes) {
    add<Constant>(All{}, producer_.unused_stage(ahead_++), boxes);
  }
  // What is still missing of the next stage.
  template <class... Boxes>
  TILEPIPE_DEVICE void load(const Bundle<Boxes...>& boxes, Site site = Site::here()) {
    auto stage = producer_.acquire(site);
    if (ahead_ == 0) return stage.load(boxes);
    --ahead_;
    add<~Constant>(All{}, stage, boxes);
    stage.template commit_after<Boxes...>(site);
  }

 private:
  template <u32 Mask, int... I, class Boxes>
  TILEPIPE_DEVICE static void add(detail::Indices<I...> /*all*/, const ProducerStage<Ring>& stage,
                                  const Boxes& boxes) {
    stage.add(0, detail::box_if<Mask, I>(detail::member<I>(boxes))...);
  }

  InputProducer<Ring> producer_;
  int ahead_ = 0;
};

}  // namespace tilepipe
