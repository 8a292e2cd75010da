// `TileSlots`: a tile workspace as a kernel's tiles write to it. One kernel serves both modes.
//
//   struct Params { TileSlots<float> sums; };  // From TileWorkspace::slots<float>()
//   p.sums.put(column, tile, partial_sum);
#pragma once

#include <tilepipe/runtime/isa/atomic.h>

namespace tilepipe {

template <class T> struct TileSlots {
  GlobalPtr<T> data;
  i64 base_stride = 1;  // Between two elements of the base shape, in row-major order.
  i64 tile_stride = 0;  // 0 where all tiles share a slot.

  // Each tile calls this at most once for an element.
  TILEPIPE_DEVICE void put(i64 element, i64 tile, T value, Site site = Site::here()) const {
    const GlobalPtr<T> slot = data + (element * base_stride + tile * tile_stride);
    if (tile_stride == 0) return isa::red<Combine::kAdd>(slot, value, site);
    isa::require_inside(tile >= 0 && tile < base_stride, "the tile is outside its workspace", site);
    slot.store(value, site);
  }
};

}  // namespace tilepipe
