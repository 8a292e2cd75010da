// The MMA role of a 2:4 product: it sums A * B^T over the stages of a `SparseTilePipeline`.
//
//   SparseMma mma(consumer);
//   mma.start(consumer.acquire(), work.stage(0));
//   for (int step = 1; step < k_tiles; ++step) mma.add(consumer.acquire(), work.stage(step));
//   epilogue.write(mma.finish(), origin);
//
// Each stage's MMAs end before `add` returns. ptxas takes a metadata register for free as soon as
// its MMA is issued, so the next stage's codes could otherwise land in one that is still in use.
// Give the role two warpgroups, and one fills the other's gaps.
#pragma once

#include <tilepipe/pipeline/schedule/work.h>
#include <tilepipe/pipeline/sm90/mma.h>
#include <tilepipe/pipeline/sm90/sparse_pipeline.h>
#include <tilepipe/runtime/isa/arithmetic.h>

namespace tilepipe {

// Which way round a `SparseMma` has its operands, and how it sums FP8.
struct SparseMmaOptions {
  // The sparse operand's rows are the output's columns, as a linear layer's weights are.
  bool swapped = false;
  // The tensor cores keep only 14 bits of an FP8 sum, so it moves to f32 after each 128 of K. This
  // leaves it where it is.
  bool fast_accumulation = false;
};

// The warpgroups of the ring's consumer split the sparse operand's rows between them.
template <class Ring, SparseMmaOptions Options = SparseMmaOptions{}> class SparseMma {
  using ATile = typename Ring::PayloadType::template Tile<0>;
  using BTile = typename Ring::PayloadType::template Tile<1>;
  using MetaTile = typename Ring::PayloadType::template Tile<2>;
  using T = typename ATile::Element;
  static constexpr DType kA = kDTypeOf<T>;
  static constexpr DType kB = kDTypeOf<typename BTile::Element>;
  static constexpr int kBytes = sizeof(T);
  static constexpr int kThreads = Ring::kConsumer.threads;
  static_assert(kThreads % kWarpgroupThreads == 0,
                "An MMA role needs whole warpgroups: give its role a multiple of 128 threads, and "
                "take a bare pipeline's view with consumer(role).");
  static_assert(kBytes == 1 ? size_of(kB) == 1 && is_float(kA) == is_float(kB)
                            : kA == kB && is_float(kA) && kA != DType::kF32,
                "The tiles do not fit a sparse MMA: use bf16, f16 or tf32 for both, fp8 for both, "
                "or 8-bit integers for both.");

  static constexpr int kRows = ATile::kRows / (kThreads / kWarpgroupThreads);
  static constexpr int kCols = BTile::kRows;
  static constexpr int kDepth = BTile::kCols;
  static constexpr int kStep = 64 / kBytes;  // Of one MMA.
  static constexpr int kSpanDepth = kSpanGroups * sparse_group(kBytes);
  static constexpr int kSpans = kDepth / kSpanDepth;
  static constexpr bool kPacked = detail::kSame<typename MetaTile::Element, PackedCodes>;
  static_assert(kDepth == 2 * ATile::kCols && kDepth % (2 * kStep) == 0 && kCols <= 256,
                "The tiles do not fit a sparse MMA: B has at most 256 rows of a multiple of 128 "
                "bytes, and A's values are half as deep.");
  static_assert((kPacked || detail::kSame<typename MetaTile::Element, u8>) &&
                    MetaTile::kLayout ==
                        metadata_layout(kBytes, ATile::kRows, kDepth,
                                        kPacked ? MetadataWay::kPacked : MetadataWay::kNatural),
                "The metadata does not fit the tiles: take its type from their MetadataSource.");

  static constexpr bool kPromotes = kBytes == 1 && is_float(kA) && !Options.fast_accumulation;
  // A partial sum of 256 columns would not fit beside the totals.
  static constexpr int kChunkCols = kPromotes && kCols == 256 ? 128 : kCols;

 public:
  using Stage = ConsumerStage<Ring>;
  using Result = WarpgroupTile<SumOf<T>, kRows, kCols, kChunkCols>;

  TILEPIPE_DEVICE explicit SparseMma(InputConsumer<Ring> consumer)
      : values_(consumer, consumer.warp() >> 2), dense_(consumer), warp_(consumer.warp()) {}

  // Begins a sum. `members` is for a short group: how many of its tiles were loaded.
  TILEPIPE_DEVICE void start(Stage&& stage, const StagePlace& place,
                             int members = Ring::k_group_size, Site site = Site::here()) {
    // It is stored, since a tile's origin takes divisions that the compiler would repeat at every
    // stage.
    rows_left_ =
        Options.swapped ? place.end.col - place.origin.col : place.end.row - place.origin.row;
    multiply(stage, place, members, false, site);
  }
  // Continues it. Both release their stage before they return.
  TILEPIPE_DEVICE void add(Stage&& stage, const StagePlace& place, int members = Ring::k_group_size,
                           Site site = Site::here()) {
    multiply(stage, place, members, true, site);
  }
  // This warpgroup's sums. They stay until the next `start`.
  TILEPIPE_DEVICE Result& finish() {
    TILEPIPE_UNROLL
    for (int i = 0; i < Result::kChunks; ++i) isa::pin(accumulator_.chunks[i].registers);
    return accumulator_;
  }

 private:
  static constexpr int kRowBlocks = kRows / kWarpgroupRows;

  template <class A, class B> struct Operands {
    A a;
    B b;
    Vector<Vector<u32, kSpans>, kRowBlocks> codes;
  };

  TILEPIPE_DEVICE void multiply(Stage& stage, const StagePlace& place, int members, bool accumulate,
                                Site site) {
    isa::require_inside(members >= 1 && members <= Ring::k_group_size,
                        "the count of members is outside the stage's group", site);
    TILEPIPE_UNROLL
    for (int j = 0; j < Ring::k_group_size; ++j) {
      if (j > 0 && j >= members) break;
      multiply_member(operands(stage, j, place, site), accumulate || j > 0, site, [&] {
        if (j + 1 == Ring::k_group_size || j + 1 == members) stage.release_after_use(site);
      });
    }
  }

  TILEPIPE_DEVICE auto operands(const Stage& stage, int j, const StagePlace& place,
                                Site site) const {
    const detail::MetadataWindow window{rows_left_,
                                        detail::quotient(place.k_end, sparse_group(kBytes)),
                                        detail::quotient(place.k, kSpanDepth) + j * kSpans};
    const auto meta = stage.template tile<2>(j, site);
    auto a = values_(stage, j, site);
    auto b = dense_(stage, j, site);
    Operands<decltype(a), decltype(b)> all{a, b, {}};
    TILEPIPE_UNROLL
    for (int i = 0; i < kRowBlocks; ++i) {
      const int row = Result::origin(warp_, i * Result::kChunksPerRow).row;
      all.codes[i] = detail::load_metadata<T, kSpans>(meta, row, window, site);
      // Without the pin, the arithmetic that makes the codes could sink below the fence.
      isa::pin(all.codes[i].values);
    }
    return all;
  }

  // The two MMAs of one chunk for 128 bytes of B from `k`.
  template <class Accumulator, class A, class B>
  TILEPIPE_DEVICE static void issue(Accumulator& accumulator, const Operands<A, B>& all, int chunk,
                                    int k, bool accumulate, Site site) {
    // A register serves one MMA of 8-bit elements, or else two, each from two lanes of a quad.
    constexpr auto kOp = [](int half) {
      return isa::MmaOp{.d = kDTypeOf<SumOf<T>>,
                        .a = kA,
                        .b = kB,
                        .n = kChunkCols,
                        .k = kStep,
                        .sparse = true,
                        .selector = kBytes == 1 ? 0 : half,
                        .transpose_a = A::kGeometry.transposed,
                        .transpose_b = B::kGeometry.transposed};
    };
    const int block = chunk / Result::kChunksPerRow;
    const auto a = all.a.template rows<kWarpgroupRows>(block);
    const auto b = all.b.template rows<kChunkCols>(chunk % Result::kChunksPerRow);
    const int next = k + kStep;
    isa::wgmma<kOp(0)>(accumulator, a.at_depth(k / 2), b.at_depth(k), accumulate,
                       all.codes[block][k / kSpanDepth], site);
    isa::wgmma<kOp(1)>(accumulator, a.at_depth(next / 2), b.at_depth(next), true,
                       all.codes[block][next / kSpanDepth], site);
  }

  // Calls `done` as soon as the tiles have been read.
  template <class All, class Done>
  TILEPIPE_DEVICE void multiply_member(const All& all, bool accumulate, Site site, Done done) {
    constexpr int kRounds = kDepth / (2 * kStep) * Result::kChunks;
    if constexpr (!kPromotes) {
      TILEPIPE_UNROLL
      for (int i = 0; i < Result::kChunks; ++i)
        isa::wgmma_fence_also(accumulator_.chunks[i].registers);
      isa::wgmma_fence(site);
    }
    TILEPIPE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int chunk = round % Result::kChunks;
      const int k = round / Result::kChunks * 2 * kStep;
      auto& accumulator = accumulator_.chunks[chunk];
      if constexpr (kPromotes) {
        typename Result::Chunk partial;
        mma_fence(partial, site);
        issue(partial.registers, all, chunk, k, false, site);
        mma_commit(site);
        mma_wait<0>(partial, site);
        if (round + 1 == kRounds) done();
        TILEPIPE_UNROLL
        for (int i = 0; i < Result::Chunk::kElements; ++i)
          accumulator[i] = isa::add_rn(accumulate || k > 0 ? accumulator[i] : 0.0F, partial[i]);
        // Without the pin, these additions could sink below the next MMAs, which would then need a
        // second partial sum.
        isa::pin(accumulator.registers);
      } else {
        issue(accumulator.registers, all, chunk, k, accumulate || k > 0, site);
      }
    }
    if constexpr (!kPromotes) {
      mma_commit(site);
      mma_wait<0>(site);
      done();
    }
  }

  Result accumulator_;
  StageOperands<Ring, 0, kRows> values_;
  StageOperands<Ring, 1> dense_;
  int warp_;
  int rows_left_ = 0;  // Of the sparse operand, from the tile's first.
};

}  // namespace tilepipe
