// Reduces each destination's run of sorted records, and then combines it with the old value.
//
// GPU-to-GPU folds a run from left to right in the element's type. Run-to-run folds each chunk of a
// long run side by side and then the chunks, and keeps 16-bit floats in f32. Chunks count from
// their run's start, so a result depends on that destination's records alone.
#pragma once

#include <tilepipe/ops/scatter/device/detail/records.h>

namespace tilepipe::detail {

inline constexpr i64 kFoldChunk = 512;

struct Run {
  i32 begin;
  i32 length;
};

struct FoldParams {
  enum class Step : u8 { kInOrder, kChunks, kAfterChunks };

  SortedRecords records = {};
  SourceRows source = {};  // Without an address, each payload is its value.
  StridedRows target = {};
  i64 destinations = 0;
  i64 width = 1;
  GlobalPtr<const u64> failed = {};  // May be null.
  GlobalPtr<Run> runs = {};
  u64 chunk_sums = 0;  // [chunk, column]
  Step step = Step::kInOrder;

  // There is a `Run` for each destination or for each record, whichever are fewer.
  constexpr i64 run_count() const { return min_of(destinations, records.count); }
};

// An item is one of `runs`. Those of absent destinations, and of records inside a run, are empty.
struct FindRuns {
  using Params = FoldParams;

  TILEPIPE_DEVICE static Run find(const Params& p, i64 i) {
    const SortedRecords& records = p.records;
    if (p.failed.address != 0 && p.failed.load() != 0) return {};
    const bool by_destination = p.destinations <= records.count;
    const u64 wanted = by_destination ? static_cast<u64>(i) : records.destination(i);
    const i64 begin = by_destination ? records.lower_bound(wanted, 0, records.count) : i;
    const bool starts = by_destination
                            ? begin < records.count && records.destination(begin) == wanted
                            : i == 0 || records.destination(i - 1) != wanted;
    if (!starts || wanted >= static_cast<u64>(p.destinations)) return {};
    return {static_cast<i32>(begin), static_cast<i32>(records.end_of_run(wanted, begin) - begin)};
  }

  TILEPIPE_DEVICE static void item(const Params& p, i64 i) { (p.runs + i).store(find(p, i)); }
};

// An item is one column of a run, or of a chunk.
template <class T, Combine Op> struct FoldRuns {
  using Params = FoldParams;
  using Wide = Widened<T>;

  template <class Sum>
  TILEPIPE_DEVICE static Sum fold_records(const Params& p, Sum sum, i64 begin, i64 count, i64 col) {
    const GlobalPtr<const u32> payloads = p.records.payloads + begin;
    if (p.source.rows.address == 0)
      return fold<Op>(sum, count, [&](i64 i) { return from_payload<T>((payloads + i).load()); });
    return fold<Op>(sum, count, [&](i64 i) {
      const u32 row = (payloads + i).load();
      const T value = p.source.load<T>(row == SourceRows::kNoRow ? 0 : row, col);
      return row == SourceRows::kNoRow ? neutral<Op, T>() : value;
    });
  }

  // Each whole chunk of a run holds exactly one multiple of the chunk's length, which numbers it.
  TILEPIPE_DEVICE static void sum_chunk(const Params& p, i64 chunk, i64 col) {
    const i64 place = chunk * kFoldChunk;
    const u64 wanted = p.records.destination(place);
    if (wanted >= static_cast<u64>(p.destinations)) return;
    const i64 begin = place - (place - p.records.lower_bound(wanted, 0, place)) % kFoldChunk;
    const i64 last = begin + kFoldChunk - 1;
    if (last >= p.records.count || p.records.destination(last) != wanted) return;
    (GlobalPtr<Wide>{p.chunk_sums} + (chunk * p.width + col))
        .store(fold_records(p, neutral<Op, Wide>(), begin, kFoldChunk, col));
  }

  TILEPIPE_DEVICE static Wide sum_after_chunks(const Params& p, Run run, i64 col) {
    const auto first =
        GlobalPtr<Wide>{p.chunk_sums} + (ceil_div<i64>(run.begin, kFoldChunk) * p.width + col);
    const i64 rest = run.length % kFoldChunk;
    const Wide chunks = fold<Op>(neutral<Op, Wide>(), run.length / kFoldChunk,
                                 [&](i64 i) { return (first + i * p.width).load(); });
    return isa::combine<Op>(
        chunks, fold_records(p, neutral<Op, Wide>(), run.begin + run.length - rest, rest, col));
  }

  TILEPIPE_DEVICE static void item(const Params& p, i64 i) {
    const i64 col = i % p.width;
    if (p.step == Params::Step::kChunks) return sum_chunk(p, i / p.width, col);
    const Run run = (p.runs + i / p.width).load();
    if (run.length == 0) return;
    const GlobalPtr<T> at = p.target.at<T>(static_cast<i64>(p.records.destination(run.begin)), col);
    const T old = at.load();
    if (p.step == Params::Step::kInOrder) {
      at.store(
          isa::combine<Op>(old, fold_records(p, neutral<Op, T>(), run.begin, run.length, col)));
    } else {
      at.store(converted<T>(isa::combine<Op>(converted<Wide>(old), sum_after_chunks(p, run, col))));
    }
  }
};

}  // namespace tilepipe::detail
