#include <algorithm>
#include <vector>

#include <tilepipe/ops/scatter/detail/sort.h>
#include <tilepipe/runtime/device/kernel.h>

namespace tilepipe::detail {
namespace {

// The simulator's sort is a kernel of one thread, so that it takes its turn in a stream or a graph.
template <class Key> struct SortOnHost {
  using Params = TilepipeCubSort;
  struct Smem {};
  static constexpr BlockShape kShape{.threads = 1};

  static void run(const Params& p, Smem& /*smem*/) {
    const auto key = [&](int buffer, i64 i) {
      return GlobalPtr<Key>{bit_cast<u64>(p.keys[buffer])} + i;
    };
    const auto payload = [&](int buffer, i64 i) {
      return GlobalPtr<u32>{bit_cast<u64>(p.payloads[buffer])} + i;
    };
    using Record = std::pair<Key, u32>;
    std::vector<Record> records(p.count);
    for (i64 i = 0; i < p.count; ++i) records[i] = {key(0, i).load(), payload(0, i).load()};
    // It sees only the bits that CUB would.
    std::ranges::stable_sort(
        records, {}, [&](const Record& record) { return u64{record.first} << (64 - p.key_bits); });
    for (i64 i = 0; i < p.count; ++i) {
      key(1, i).store(records[i].first);
      payload(1, i).store(records[i].second);
    }
  }
};

// CUB's sort is machine code, so this stands in for it on a `ptx:` device too.
absl::Status sort_on_simulator(TilepipeCubSort& sort, const Stream& stream) {
  const KernelImage image{.name = absl::StrFormat("the sort of %d-byte keys", sort.key_bytes),
                          .simulated = sort.key_bytes == 4
                                           ? &isa::detail::kSimulated<SortOnHost<u32>>
                                           : &isa::detail::kSimulated<SortOnHost<u64>>};
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, Kernel::load(stream.device(), image.name, [&] {
                              return absl::StatusOr<KernelImage>(image);
                            }));
  sort.sorted = 1;
  return kernel.launch(stream, 1, sort);
}

}  // namespace

absl::StatusOr<RecordSort> RecordSort::plan(WorkspaceUse& use, i64 count, int key_bytes,
                                            int key_bits) {
  RecordSort result;
  TilepipeCubSort& sort = result.sort_;
  sort.on_device = use.anchor();
  sort.count = static_cast<int>(count);
  sort.key_bytes = key_bytes;
  sort.key_bits = std::max(key_bits, 1);
  for (int buffer = 0; buffer < 2; ++buffer) {
    sort.keys[buffer] = bit_cast<void*>(use.take<u8>(count * key_bytes).address);
    sort.payloads[buffer] = bit_cast<void*>(use.take<u32>(count).address);
  }
  if (use.stream().device().info().simulated) return result;
  TILEPIPE_RETURN_IF_ERROR(sort_on_gpu(sort));
  sort.temporary = bit_cast<void*>(use.take<u8>(static_cast<i64>(sort.temporary_bytes)).address);
  return result;
}

absl::Status RecordSort::clear(const Stream& stream) const {
  const auto count = static_cast<size_t>(sort_.count);
  TILEPIPE_RETURN_IF_ERROR(stream.fill(sort_.keys[0], 0xff, count * sort_.key_bytes));
  return stream.fill(sort_.payloads[0], 0xff, count * sizeof(u32));
}

absl::StatusOr<SortedRecords> RecordSort::run(const Stream& stream, int thread_bits) const {
  TilepipeCubSort sort = sort_;
  sort.stream = stream.native();
  TILEPIPE_RETURN_IF_ERROR(stream.device().info().simulated ? sort_on_simulator(sort, stream)
                                                            : sort_on_gpu(sort));
  return SortedRecords{reinterpret_cast<u64>(sort.keys[sort.sorted]),
                       {reinterpret_cast<u64>(sort.payloads[sort.sorted])},
                       sort.count,
                       sort.key_bytes,
                       thread_bits};
}

}  // namespace tilepipe::detail
