// Which tiles of queries each persistent block takes, and in what order.
//
// Heads go in groups whose K and V fit L2 together. Under a causal mask a tile costs more the later
// it lies in its head, so a group is sorted by tile across its heads. Two reversals then give all
// blocks nearly the same work, with no counter to share:
//
// - The last group runs longest first, the one before it shortest first, and so on, so that the
//   cost never jumps from one tile to the next.
// - The tiles are dealt to the blocks forward in one round and backward in the next, which cancels
//   a steady rise or fall.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

using namespace tilepipe;

struct TileOrder {
  struct Place {
    int head;
    int tile;
  };

  int heads;
  int tiles;  // Of a head, in units of one cluster's queries.
  int groups;
  int group_heads;  // The last group may have fewer.

  static constexpr TileOrder over(int heads, int tiles, int most_group_heads) {
    const int groups = ceil_div(heads, max_of(most_group_heads, 1));
    return {heads, tiles, groups, ceil_div(heads, max_of(groups, 1))};
  }
  constexpr int count() const { return heads * tiles; }

  // A GPU divides unsigned numbers in fewer instructions.
  constexpr Place place(u32 index) const {
    const u32 group = index / (group_heads * tiles);
    const u32 within = index - group * group_heads * tiles;
    const int first_head = group * group_heads;
    const u32 width = min_of(group_heads, heads - first_head);
    const int head = first_head + within % width;
    const int tile = within / width;
    return {head, (groups - group) % 2 == 1 ? tiles - 1 - tile : tile};
  }
};

// One block's share, for a range-based `for`. The blocks of a cluster take adjacent tiles.
template <int ClusterBlocks> struct OwnTiles {
  struct Iterator {
    const TileOrder& order;
    int index;
    int stride;  // To its place in the next round.

    constexpr bool operator!=(int end) const { return index < end; }
    TILEPIPE_DEVICE void operator++() {
      index += stride;
      stride = 2 * clusters() - stride;
    }
    TILEPIPE_DEVICE TileOrder::Place operator*() const {
      const auto [head, tile] = order.place(index);
      return {head, tile * ClusterBlocks + isa::block_index() % ClusterBlocks};
    }
  };

  const TileOrder& order;

  TILEPIPE_DEVICE static int clusters() { return isa::block_count() / ClusterBlocks; }
  TILEPIPE_DEVICE Iterator begin() const {
    const int cluster = isa::block_index() / ClusterBlocks;
    return {order, cluster, 2 * (clusters() - cluster) - 1};
  }
  constexpr int end() const { return order.count(); }
};
