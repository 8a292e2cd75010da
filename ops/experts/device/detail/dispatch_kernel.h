// The expert layer's first launch: it counts each expert's choices, gives each choice a row, and
// copies its token there. Rows go by expert and then by choice, so they are the same in every run.
//
// A block has a slice of the tokens and a strip of their columns. It counts all the ids for itself,
// and so waits for no other block. It reads and quantises a token once, for all of its rows.
#pragma once

#include <tilepipe/ops/experts/device/detail/pieces.h>
#include <tilepipe/runtime/isa/atomic.h>
#include <tilepipe/runtime/isa/vote.h>

namespace tilepipe::detail {

struct DispatchParams {
  static constexpr int kThreads = 512;
  static constexpr int kMostExperts = 4096;
  static constexpr int kRunCols = kWarpThreads * kPieceCols;  // What a warp moves at once.

  MatrixHandle tokens;
  MatrixHandle ids;
  AnyFloats weights;
  StagedRows gathered;
  Routes routes;
  GlobalPtr<i32> counts;
  GlobalPtr<float> one;  // Gets 1, as the tensor scale of a product that must apply none.
  i64 first_expert;
  int experts;
  int slice_tokens;
  int strips;
  int strip_runs;
};

template <class In, class Id, class Staged, bool PowersOfTwo> struct ExpertDispatch {
  using Params = DispatchParams;
  using Ids = GlobalMatrix<const Id>;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kWarps = kThreads / kWarpThreads;
  struct Smem {
    // For each expert: its choices before the slice, and then the row of its next one.
    SMemArray<i32, Params::kMostExperts>::Storage next;
    SMemArray<i32, Params::kMostExperts>::Storage later;  // Its choices from the slice on.
    SMemArray<i32, kWarps>::Storage warp_counts;
    SMemArray<i32, kThreads>::Storage experts;  // These two are of each thread's choice.
    SMemArray<i32, kThreads>::Storage rows;
  };
  static constexpr BlockShape kShape{.threads = kThreads, .overlaps_previous = true};

  // The block takes as many whole tokens at once as give each thread at most one choice.
  struct Round {
    int tokens;
    int token;  // Of this thread's choice, from the round's first. It may be `tokens`, for none.
    int k;
  };

  // -1 for one that is not here.
  TILEPIPE_DEVICE static int expert_of(const Params& p, Id id) {
    const u64 local = static_cast<u64>(i64{id}) - static_cast<u64>(p.first_expert);
    return local < static_cast<u64>(p.experts) ? static_cast<int>(local) : -1;
  }

  // Counts this thread's choices from `token` on, while `InFlight` are left. Gives the next token.
  template <int InFlight>
  TILEPIPE_DEVICE static int count(const Params& p, Smem& smem, Round round, int token,
                                   int slice_start) {
    TILEPIPE_NO_UNROLL
    for (; token + (InFlight - 1) * round.tokens < p.ids.rows; token += InFlight * round.tokens) {
      Id ids[InFlight];
      TILEPIPE_UNROLL
      for (int i = 0; i < InFlight; ++i)
        ids[i] = Ids{p.ids}(token + i * round.tokens, round.k).load();
      TILEPIPE_UNROLL
      for (int i = 0; i < InFlight; ++i) {
        const bool earlier = token + i * round.tokens < slice_start;
        if (const int expert = expert_of(p, ids[i]); expert >= 0)
          isa::red<Combine::kAdd>((earlier ? smem.next.view() : smem.later.view())[expert], 1);
      }
    }
    return token;
  }

  // Adds to each expert's `next` the choices of all the experts before it.
  TILEPIPE_DEVICE static void find_first_rows(const Params& p, Smem& smem) {
    const auto next = smem.next.view();
    const auto count_of = [&](int e) { return next[e].load() + smem.later.view()[e].load(); };
    const int lane = isa::lane_index();
    const int warp = isa::warp_index();
    const int share = ceil_div(p.experts, kThreads);
    const int begin = isa::thread_index() * share;
    const int end = min_of(begin + share, p.experts);
    int own = 0;
    TILEPIPE_NO_UNROLL
    for (int expert = begin; expert < end; ++expert) own += count_of(expert);
    int running = own;  // Of this lane and those before it.
    TILEPIPE_UNROLL
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const int other = isa::shfl(running, max_of(lane - distance, 0));
      if (lane >= distance) running += other;
    }
    if (lane == kWarpThreads - 1) smem.warp_counts.view()[warp].store(running);
    isa::sync_block();
    int row = running - own +
              isa::redux<Combine::kAdd>(lane < warp ? smem.warp_counts.view()[lane].load() : 0);
    TILEPIPE_NO_UNROLL
    for (int expert = begin; expert < end; ++expert) {
      const int choices = count_of(expert);
      if (isa::block_index() == 0) (p.counts + expert).store(choices);
      next[expert].store(next[expert].load() + row);
      row += choices;
    }
  }

  // The row of this thread's choice, which the whole block then finds in `rows`.
  TILEPIPE_DEVICE static int take_row(Smem& smem, int expert) {
    const int thread = isa::thread_index();
    smem.experts.view()[thread].store(expert);
    isa::sync_block();
    int row = expert < 0 ? -1 : smem.next.view()[expert].load();
    TILEPIPE_NO_UNROLL
    for (int first = 0; expert >= 0 && first < thread; first += 4) {
      const Vector<i32, 4> others = smem.experts.view()[first].template load<4>();
      TILEPIPE_UNROLL
      for (int i = 0; i < 4; ++i) row += others[i] == expert && first + i < thread ? 1 : 0;
    }
    smem.rows.view()[thread].store(row);
    isa::sync_block();
    if (expert >= 0) isa::red<Combine::kAdd>(smem.next.view()[expert], 1);
    return row;
  }

  TILEPIPE_DEVICE static void write_route(const Params& p, int token, int k, int expert, int row) {
    const int choice = token * p.ids.cols + k;
    const float weight =
        p.weights.visit([&](const auto& all) { return isa::cvt<float>(all(token, k).load()); });
    (p.routes.rows + choice).store(row);
    (p.routes.experts + choice).store(expert);
    (p.routes.weights + choice).store(row < 0 ? 0.0F : weight);
  }

  // The warps take the runs of these tokens in turn.
  template <bool Wide>
  TILEPIPE_DEVICE static void gather(const Params& p, Smem& smem, int first, int tokens,
                                     int strip) {
    constexpr int kInFlight = Wide ? 4 : 1;
    const int runs = tokens * p.strip_runs;
    const auto place_of = [&](int run) {
      const int token = quotient(run, p.strip_runs);
      return Coord{token, ((strip - token) * p.strip_runs + run) * Params::kRunCols +
                              isa::lane_index() * kPieceCols};
    };
    TILEPIPE_NO_UNROLL
    for (int run = isa::warp_index(); run < runs; run += kInFlight * kWarps) {
      LoadedPiece<In> pieces[kInFlight];
      TILEPIPE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const Coord at = place_of(run + i * kWarps);
        pieces[i].template load<Wide>(GlobalMatrix<const In>{p.tokens},
                                      at.row < tokens ? first + at.row : -1, at.col);
      }
      TILEPIPE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const Coord at = place_of(run + i * kWarps);
        if (at.row >= tokens) break;
        const StagedPiece<Staged, PowersOfTwo> staged(pieces[i].get());
        TILEPIPE_NO_UNROLL
        for (int k = 0; k < p.ids.cols; ++k) {
          const int row = smem.rows.view()[at.row * p.ids.cols + k].load();
          if (row >= 0) staged.store(p.gathered, row, at.col);
        }
      }
    }
  }

  TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
    const int thread = isa::thread_index();
    const int top_k = p.ids.cols;
    const Round round{quotient(kThreads, top_k), quotient(thread, top_k), thread % top_k};
    const int strip = isa::block_index() % p.strips;
    const int begin = quotient(isa::block_index(), p.strips) * p.slice_tokens;
    const int end = min_of(begin + p.slice_tokens, p.ids.rows);
    TILEPIPE_NO_UNROLL
    for (int expert = thread; expert < p.experts; expert += kThreads) {
      smem.next.view()[expert].store(0);
      smem.later.view()[expert].store(0);
    }
    isa::sync_block();
    wait_for_previous_kernel();
    if (isa::block_index() == 0 && thread == 0) p.one.store(1.0F);
    if (round.token < round.tokens)
      count<1>(p, smem, round, count<8>(p, smem, round, round.token, begin), begin);
    isa::sync_block();
    find_first_rows(p, smem);

    TILEPIPE_NO_UNROLL
    for (int first = begin; first < end; first += round.tokens) {
      const int tokens = min_of(round.tokens, end - first);
      const int token = first + round.token;
      const int expert =
          round.token < tokens ? expert_of(p, Ids{p.ids}(token, round.k).load()) : -1;
      const int row = take_row(smem, expert);
      if (has_wide_pieces(GlobalMatrix<const In>{p.tokens})) {
        gather<true>(p, smem, first, tokens, strip);
      } else {
        gather<false>(p, smem, first, tokens, strip);
      }
      if (strip == 0 && round.token < tokens) write_route(p, token, round.k, expert, row);
    }
  }
};

}  // namespace tilepipe::detail
