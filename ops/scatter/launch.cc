#include <algorithm>
#include <bit>
#include <cstring>

#include <tilepipe/ops/reduce/detail/operands.h>
#include <tilepipe/ops/scatter/detail/fold.h>
#include <tilepipe/ops/scatter/detail/sort.h>
#include <tilepipe/ops/scatter/device/detail/counter_kernel.h>
#include <tilepipe/ops/scatter/launch.h>
#include <tilepipe/runtime/tuning/mode.h>

namespace tilepipe::detail {
namespace {

using Kind = ArrayFacts::Kind;

constexpr i64 kLeastCapacity = 1024;
constexpr i64 kMaxDestinations = (i64{1} << 32) - 1;

int bits_of(i64 value) { return static_cast<int>(std::bit_width(static_cast<u64>(value))); }

// One argument on its way through a launch.
struct Array {
  const AtomicArgument& argument;
  u8* in_params;
  AtomicHandle handle = {};
  i64 records = 0;  // That it has room for; 0 if it records nothing.
  RecordSort sort = {};
  RecordFold fold = {};
  SettleCounter::Params settle = {};

  bool is_counter() const { return records > 0 && argument.facts.kind == Kind::kCounter; }
  bool is_accumulator() const { return records > 0 && !is_counter(); }

  absl::Status size_records(int max_records) {
    const ArrayFacts& facts = argument.facts;
    const bool counter = facts.kind == Kind::kCounter;
    if (!counter && !(facts.kind == Kind::kAccumulator && is_float(facts.dtype)))
      return absl::OkStatus();
    const i64 each = std::max(facts.records, max_records);
    if (handle.threads > kMaxRecords / each) {
      return bad_argument(
          "%s would need room for %d records from each of %d threads; the limit is 2^31 - 1 in all",
          argument.name, each, handle.threads);
    }
    if (handle.size > kMaxDestinations)
      return bad_argument("%s has %d elements; the limit is 2^32 - 1", argument.name, handle.size);
    records = std::max(handle.threads * each, counter ? 1 : kLeastCapacity);
    handle.capacity = static_cast<u32>(counter ? each : records);
    handle.thread_bits = counter ? 0 : bits_of(std::max<i64>(handle.threads - 1, 0));
    return absl::OkStatus();
  }

  absl::Status plan(WorkspaceUse& use, DeterministicMode level) {
    if (records == 0) return absl::OkStatus();
    // A counter's records are placed in the order of the threads, so its keys need none. The bits
    // reach the size itself, so that a key of all ones comes after every destination.
    TILEPIPE_ASSIGN_OR_RETURN(sort, RecordSort::plan(use, records, is_counter() ? 4 : 8,
                                                     bits_of(handle.size) + handle.thread_bits));
    handle.keys = sort.keys();
    handle.payloads = sort.payloads();
    if (is_counter()) {
      handle.calls = use.take<u32>(handle.threads);
      handle.reservations = use.take<Reservation>(records);
      handle.answers = use.take<i32>(records);
      i64 scanned = 0;
      for (i64 size = records; size > 0; size = SettleCounter::next_level_size(size))
        scanned += size;
      settle.levels = use.take<u32>(scanned);
      return absl::OkStatus();
    }
    const ArrayFacts& facts = argument.facts;
    handle.cursor = use.take<u64>(1);
    if (facts.dtype == DType::kF64) handle.values = use.take<double>(records).address;
    fold = {facts.dtype,
            facts.op,
            level,
            {.source = {{handle.values}},
             .target = {handle.address},
             .destinations = handle.size,
             .failed = handle.flags + kFailed}};
    fold.plan(use, records);
    return absl::OkStatus();
  }

  absl::Status clear(const WorkspaceUse& use) const {
    if (records == 0) return absl::OkStatus();
    TILEPIPE_RETURN_IF_ERROR(sort.clear(use.stream()));
    if (is_accumulator()) return use.fill(handle.cursor, 0, 1);
    TILEPIPE_RETURN_IF_ERROR(use.fill(handle.reservations, 0xff, records));
    return use.fill(handle.calls, 0, handle.threads);
  }

  absl::Status run_step(SettleCounter::Step step, i64 items, const Stream& stream) {
    TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel,
                              scatter_module().kernel(stream.device(), kSettleCounterKernel));
    settle.counter = handle;
    settle.step = step;
    return kernel.launch_items(stream, items, settle);
  }

  absl::Status prepare_answers(const WorkspaceUse& use) {
    if (!is_counter()) return absl::OkStatus();
    TILEPIPE_ASSIGN_OR_RETURN(settle.records, sort.run(use.stream()));
    for (i64 size = records; size > 0; size = SettleCounter::next_level_size(size)) {
      settle.level_size = size;
      TILEPIPE_RETURN_IF_ERROR(run_step(SettleCounter::Step::kScan,
                                        ceil_div<i64>(size, SettleCounter::kGroup), use.stream()));
      settle.level_begin += size;
    }
    TILEPIPE_RETURN_IF_ERROR(run_step(SettleCounter::Step::kAnswer, records, use.stream()));
    return use.fill(handle.calls, 0, handle.threads);
  }

  absl::Status apply(const Stream& stream) {
    if (is_counter()) return run_step(SettleCounter::Step::kTotal, records, stream);
    if (!is_accumulator()) return absl::OkStatus();
    TILEPIPE_ASSIGN_OR_RETURN(const SortedRecords sorted, sort.run(stream, handle.thread_bits));
    return fold.run(sorted, stream);
  }
};

absl::Status check_array(const AtomicArgument& argument, std::span<const AtomicArgument> earlier) {
  const char* name = argument.name.c_str();
  const TensorRef& tensor = argument.tensor;
  if (tensor.dtype != argument.facts.dtype) {
    return bad_argument("%s is %s; the kernel takes %s", name, name_of(tensor.dtype),
                        name_of(argument.facts.dtype));
  }
  TILEPIPE_RETURN_IF_ERROR(check_tensor({name, tensor}));
  if (!is_contiguous(tensor)) {
    return bad_argument("%s has the shape %s and the strides %s; it must be packed and row-major",
                        name, to_string(tensor.shape), to_string(tensor.strides));
  }
  for (const AtomicArgument& other : earlier) {
    if (other.handle == argument.handle)
      return bad_argument("%s and %s are for the same member of the params", other.name, name);
    TILEPIPE_RETURN_IF_ERROR(
        check_output({name, span_of(tensor)}, {{other.name.c_str(), span_of(other.tensor)}}));
  }
  return absl::OkStatus();
}

absl::Status run_passes(std::vector<Array>& arrays, DeterministicMode level, WorkspaceUse& use,
                        absl::FunctionRef<absl::Status()> launch) {
  const auto run = [&](AtomicPass pass) {
    for (Array& array : arrays) {
      array.handle.pass = pass;
      std::memcpy(array.in_params, &array.handle, sizeof array.handle);
    }
    return launch();
  };
  if (level == DeterministicMode::kNotGuaranteed) return run(AtomicPass::kDirect);

  GlobalPtr<u64> flags;
  const auto plan = [&]() -> absl::Status {
    flags = use.take<u64>(kLaunchFlags);
    for (Array& array : arrays) {
      array.handle.flags = flags;
      TILEPIPE_RETURN_IF_ERROR(array.plan(use, level));
    }
    return absl::OkStatus();
  };
  TILEPIPE_RETURN_IF_ERROR(use.lay_out(plan));
  TILEPIPE_RETURN_IF_ERROR(use.fill(flags, 0, kLaunchFlags));
  for (const Array& array : arrays) TILEPIPE_RETURN_IF_ERROR(array.clear(use));
  const bool counts = std::ranges::any_of(arrays, &Array::is_counter);
  if (counts) TILEPIPE_RETURN_IF_ERROR(run(AtomicPass::kCounting));
  for (Array& array : arrays) TILEPIPE_RETURN_IF_ERROR(array.prepare_answers(use));
  TILEPIPE_RETURN_IF_ERROR(run(counts ? AtomicPass::kReplaying : AtomicPass::kRecording));
  for (Array& array : arrays) TILEPIPE_RETURN_IF_ERROR(array.apply(use.stream()));
  return absl::OkStatus();
}

}  // namespace

absl::Status launch_with_atomics(const Kernel& kernel, const Stream& stream, i64 threads,
                                 const void* params, std::span<u8> copy,
                                 std::span<const AtomicArgument> arguments,
                                 const AtomicLaunchOptions& options,
                                 absl::FunctionRef<absl::Status()> launch) {
  if (threads < 0) return bad_argument("threads is %d; it must be 0 or more", threads);
  if (options.deterministic_max_records < 0) {
    return bad_argument("deterministic_max_records is %d; it must be 0 or more",
                        options.deterministic_max_records);
  }
  if (options.blocks && (options.items || options.max_blocks != 0)) {
    return bad_argument("blocks is %d, and %s is set too; that is only for a per-item kernel",
                        *options.blocks, options.items ? "items" : "max_blocks");
  }
  const CompiledOptions& compiled = kernel.options();
  const DeterministicMode level =
      deterministic_level(std::max(compiled.deterministic, options.deterministic));
  std::vector<Array> arrays;
  for (const AtomicArgument& argument : arguments) {
    TILEPIPE_RETURN_IF_ERROR(check_array(argument, arguments.first(arrays.size())));
    const u64 offset = reinterpret_cast<u64>(argument.handle) - reinterpret_cast<u64>(params);
    if (offset >= copy.size())
      return bad_argument("%s is for a member of other params than those launched", argument.name);
    arrays.push_back({argument,
                      copy.data() + offset,
                      {.address = reinterpret_cast<u64>(argument.tensor.data),
                       .size = element_count(argument.tensor),
                       .threads = threads}});
    if (level == DeterministicMode::kNotGuaranteed) continue;
    TILEPIPE_RETURN_IF_ERROR(arrays.back().size_records(
        std::max(compiled.deterministic_max_records, options.deterministic_max_records)));
  }
  const auto work = [&](WorkspaceUse& use) -> absl::Status {
    for (Array& array : arrays) {
      TILEPIPE_ASSIGN_OR_RETURN(array.handle.faults,
                                use.fault_log({kernel.name(), array.argument.name, "thread",
                                               array.argument.facts.kind == Kind::kCounter}));
    }
    return run_passes(arrays, level, use, launch);
  };
  return WorkspaceUse::run("launch_with_atomics", options.workspace, stream, work);
}

}  // namespace tilepipe::detail
