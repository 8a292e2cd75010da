// What happens to a counter between a kernel's two passes, and after the second.
//
// The amounts are scanned in sorted order, in groups, whose totals make the next level. The sum
// before a place is then one load from each level. Integers wrap, so differences of it are exact.
#pragma once

#include <tilepipe/ops/scatter/device/detail/records.h>

namespace tilepipe::detail {

struct SettleCounter {
  static constexpr int kGroup = 64;
  enum class Step : u8 { kScan, kAnswer, kTotal };

  struct Params {
    AtomicHandle counter = {};
    SortedRecords records = {};
    GlobalPtr<u32> levels = {};  // One after the other; the last has one group.
    Step step = Step::kScan;
    // For a scan:
    i64 level_begin = 0;
    i64 level_size = 0;
  };

  static constexpr i64 next_level_size(i64 size) {
    return size <= kGroup ? 0 : ceil_div<i64>(size, kGroup);
  }

  TILEPIPE_DEVICE static bool is_call(const Params& p, i64 place) {
    return p.records.destination(place) < static_cast<u64>(p.counter.size);
  }

  TILEPIPE_DEVICE static u32 amount_at(const Params& p, i64 place) {
    if (!is_call(p, place)) return 0;
    return (p.counter.reservations + (p.records.payloads + place).load()).load().amount;
  }

  TILEPIPE_DEVICE static void scan(const Params& p, i64 group) {
    const GlobalPtr<u32> level = p.levels + p.level_begin;
    u32 sum = 0;
    for (i64 i = group * kGroup; i < min_of((group + 1) * kGroup, p.level_size); ++i) {
      const u32 amount = p.level_begin == 0 ? amount_at(p, i) : (level + i).load();
      (level + i).store(sum);
      sum += amount;
    }
    if (next_level_size(p.level_size) > 0) (level + (p.level_size + group)).store(sum);
  }

  TILEPIPE_DEVICE static u32 sum_before(const Params& p, i64 place) {
    u32 sum = 0;
    GlobalPtr<u32> level = p.levels;
    for (i64 size = p.records.count; size > 0; size = next_level_size(size), place /= kGroup) {
      sum += (level + place).load();
      level = level + size;
    }
    return sum;
  }

  // An item is a group to scan, or else a place in the sorted order.
  TILEPIPE_DEVICE static void item(const Params& p, i64 i) {
    if (p.step == Step::kScan) return scan(p, i);
    if (!is_call(p, i) || (p.counter.flags + kFailed).load() != 0) return;
    const u64 index = p.records.destination(i);
    const u32 call = (p.records.payloads + i).load();
    const GlobalPtr<u32> value = GlobalPtr<u32>{p.counter.address} + static_cast<i64>(index);
    const GlobalPtr<u32> answer = p.counter.answers.as<u32>() + call;
    if (p.step == Step::kAnswer) {
      const i64 first = p.records.lower_bound(index, 0, i);
      return answer.store(value.load() + sum_before(p, i) - sum_before(p, first));
    }
    if ((p.counter.calls + call / p.counter.capacity).load() <= call % p.counter.capacity)
      p.counter.faults.raise(FaultLog::kDiverged, 1);
    if (i + 1 == p.records.count || p.records.destination(i + 1) != index)
      value.store(answer.load() + amount_at(p, i));
  }
};

}  // namespace tilepipe::detail
