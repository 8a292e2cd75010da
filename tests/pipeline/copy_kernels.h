// Kernels that only copy, one for each kind of source and sink.
#pragma once

#include <tilepipe/pipeline/pipeline.h>

namespace tilepipe::testing {

// A ring of one tile from one thread to another.
template <class Tile> struct Relay {
  using Load = Role<"load", RoleShape{.threads = 1}>;
  using Store = Role<"store", RoleShape{.threads = 1}>;
  using Team = Roles<Load, Store>;
  using Ring = Link<Team, Load, InputTilePipeline<Payload<Tile>, 2>, Store>;
  struct Smem {
    typename Ring::Storage ring;
  };
  static constexpr BlockShape kShape = Team::kShape;

  template <class Fill, class Drain>
  TILEPIPE_DEVICE static void relay(Smem& smem, Fill fill, Drain drain) {
    Ring ring(smem.ring, "tiles");
    Team::wire(ring).run([&](Load) { fill(ring.producer()); },
                         [&](Store) { drain(ring.consumer()); });
  }
};

using WideTile = SMemTile<float, k_major<float>(48, 64)>;

// Every block adds one box of x to another place in y.
struct FiveDimensions : Relay<WideTile> {
  struct Params {
    TmaTensorSource<WideTile, 2, 3, 2, 4> x;
    TmaTensorSink<WideTile, 2, 3, 2, 4> y;
    int from[5];
    int to[5];
  };

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    relay(
        smem, [&](auto producer) { producer.acquire().load(p.x.at(p.from)); },
        [&](auto consumer) {
          const auto stage = consumer.acquire();
          p.y.reduce(stage.template tile<0>(), p.to);
          p.y.wait_read();
        });
  }
};

// Batch 0 is rows 8 to 55 by a table of pages, and batch 1 those by a table of rows.
struct Gathers : Relay<WideTile> {
  struct Params {
    PagedSource<WideTile, 8> paged;
    GatherSource<WideTile> rows;
    GlobalMatrix<const i32> table;
    TmaSink<WideTile> out;
    int end;
  };

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const auto fill = [&](auto producer) {
      producer.acquire().load(p.paged.at(p.table(0, 0), 8, p.end, 4));
      producer.acquire().load(p.rows.at(p.table(0, 0), 8, p.end, 4, 1));
    };
    relay(smem, fill, [&](auto consumer) {
      for (int batch = 0; batch < 2; ++batch) {
        const auto stage = consumer.acquire();
        p.out.store(stage.template tile<0>(), 0, 0, batch);
        p.out.wait_read();
      }
    });
  }
};

using Run = SMemTile<i32, Layout::row_major(1, 300)>;

// Writes squares to x with ordinary stores, loads them back in bulk, and keeps the greater in y.
struct BulkRoundTrip : Relay<Run> {
  struct Params {
    GlobalMatrix<i32> written;
    BulkSource<Run> x;
    BulkSink<Run> y;
    int col;
    bool fences;
  };

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const auto fill = [&](auto producer) {
      for (int i = 0; i < p.x.cols; ++i) p.written(0, i).store(i * i);
      if (p.fences) isa::fence_proxy_async_global();
      producer.acquire().load(p.x.at(0, p.col));
    };
    relay(smem, fill, [&](auto consumer) {
      const auto stage = consumer.acquire();
      p.y.store(stage.template tile<0>(), 0, 0);
      p.y.reduce<isa::TmaReduce::kMax>(stage.template tile<0>(), 1, 0);
      p.y.wait_read();
    });
  }
};

}  // namespace tilepipe::testing
