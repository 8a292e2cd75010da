// Grouped-query attention for one new token of each sequence, over a paged cache, in bf16.
//
// A block takes one split of one sequence's keys, for one key head. The queries that share the
// head, at most 16, are the rows of warp-level MMAs, and each warp has 16 keys of every stage. A
// second kernel merges the splits.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

#include "../attention/softmax.h"

using namespace tilepipe;

// Below any score, but finite, so that a split with no key gives weights of 0 and no NaN.
inline constexpr float kNoScore = -1e30F;

template <int HeadSize> struct PagedDecode {
  static constexpr int kKeys = 64;
  using Tile = SMemTile<bf16, k_major<bf16>(kKeys, HeadSize)>;
  using Sums = RegisterTile<float, HeadSize>;
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Math = Role<"math", RoleShape{.threads = 128}>;
  using Team = Roles<BlocksPerSm<2>, Math, Load>;
  using Ring =
      Link<Team, Load, InputTilePipeline<Payload<Tile, Tile>, 256 / HeadSize>, Writing<Math>>;

  struct Params {
    PagedSource<Tile, 16> k, v;       // [pages, keys of a page, key heads * HeadSize]
    GlobalMatrix<const bf16> q;       // [sequences * key heads, group, HeadSize]
    GlobalMatrix<const i32> pages;    // [sequences, most pages]
    GlobalMatrix<const i32> lengths;  // [sequences]
    GlobalMatrix<float> parts;        // [sequences * key heads * splits, group, HeadSize]
    GlobalMatrix<float> log_weights;  // [sequences * key heads * splits, group, 1], in base 2
    int splits;
    float scale;  // Of the scores, in base 2
  };
  struct Smem {
    Ring::Storage ring;
    WarpScratch<Math, Sums>::Storage scratch;
  };
  static constexpr BlockShape kShape = Team::kShape;

  struct Split {
    int sequence, head, first, end;
  };
  TILEPIPE_DEVICE static Split own_split(const Params& p) {
    const int heads = p.k.cols / HeadSize;
    const int sequence = isa::block_index() / p.splits / heads;
    const int length = p.lengths(0, sequence).load();
    const int share = round_up(ceil_div(length, p.splits), kKeys);
    const int first = isa::block_index() % p.splits * share;
    return {sequence, isa::block_index() / p.splits % heads, first, min_of(first + share, length)};
  }

  TILEPIPE_DEVICE static void load(Ring::Producer producer, const Params& p) {
    const auto [sequence, head, first, end] = own_split(p);
    const auto pages = p.pages(sequence, 0);
    for (int key = first; key < end; key += kKeys)
      producer.acquire().load(p.k.at(pages, key, end, head * HeadSize),
                              p.v.at(pages, key, end, head * HeadSize));
  }

  TILEPIPE_DEVICE static void attend(Math role, Ring::Consumer consumer, const Params& p,
                                     Smem& smem) {
    const Split split = own_split(p);
    const auto query = load_tile<HeadSize>(p.q.window(0, 0, isa::block_index() / p.splits));
    RunningSoftmax softmax{.largest = broadcast<RowValues>(kNoScore)};
    Sums out;
    out = 0;
    for (int key = split.first; key < split.end; key += kKeys) {
      const auto stage = consumer.acquire();
      const auto [keys, values] = stage.tiles();
      const auto own_values = warp_rows(values, role.warp);
      const int left = split.end - key - role.warp * kWarpRows;
      RegisterTile<float, 16> scores;
      scores = 0;
      warp_mma(scores, query, warp_rows(keys, role.warp));
      if (left < kWarpRows) {
        // The rest of the last page may hold anything, and 0 times NaN is NaN.
        scores = first_cols(scores, left, kMinusInfinity);
        store_tile(own_values, first_rows(load_tile(own_values), left));
        isa::sync_warp();
      }
      out *= softmax.add(scores, p.scale);
      warp_mma(out, convert<bf16>(scores), own_values.transposed());
    }

    const auto scratch = smem.scratch.view();
    const RowValues largest = reduce_warps(role, scratch, softmax.largest, Maximum{});
    const RowValues factor = exp2((softmax.largest - largest) * p.scale);
    const RowValues sum =
        max(reduce_warps(role, scratch, softmax.total() * factor, Plus{}), 1e-30F);
    out = reduce_warps(role, scratch, out * (factor / sum), Plus{});
    if (role.warp > 0) return;
    store_tile(p.parts.window(0, 0, isa::block_index()), out);
    store_values(p.log_weights.window(0, 0, isa::block_index()), largest * p.scale + log2(sum));
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    prefetch(p.k, p.v);
    Ring ring(smem.ring, "cache");
    Team::wire(ring).run([&](Load) { load(ring.producer(), p); },
                         [&](Math role) { attend(role, ring.consumer(), p, smem); });
  }
};

// A warp merges the splits of 16 columns of one key head's queries.
struct MergeSplits {
  struct Params {
    GlobalMatrix<const float> parts, log_weights;
    GlobalMatrix<bf16> o;  // As q
  };
  struct Smem {};
  static constexpr BlockShape kShape{.threads = kWarpThreads, .overlaps_previous = true};

  TILEPIPE_DEVICE static void run(const Params& p, Smem& /*none*/) {
    const int splits = p.parts.batches / p.o.batches;
    const int head = isa::block_index() % p.o.batches;
    const int col = isa::block_index() / p.o.batches * 16;
    RowValues largest = broadcast<RowValues>(kMinusInfinity);
    RowValues sum{};
    RegisterTile<float, 16> out;
    out = 0;
    wait_for_previous_kernel();
    for (int part = head * splits; part < (head + 1) * splits; ++part) {
      const RowValues own = load_row_values(p.log_weights.window(0, 0, part));
      const RowValues factor = exp2(largest - max(largest, own));
      largest = max(largest, own);
      out = out * factor + load_tile<16>(p.parts.window(0, col, part)) * exp2(own - largest);
      sum = sum * factor + exp2(own - largest);
    }
    store_tile(p.o.window(0, col, head), out * reciprocal(sum));
  }
};

using PagedDecode64 = PagedDecode<64>;
using PagedDecode128 = PagedDecode<128>;
