// The records of TMA, tensor maps, the matrix moves and mbarrier.
#include <algorithm>

#include "tests/runtime/sim/hardware/replay.h"

namespace tilepipe::testing {
namespace {

// What shared memory held before a load.
constexpr u8 kUntouched = 0xee;
// The window that holds the tile follows the barrier, and is aligned for every swizzle.
constexpr int kWindowOffset = 1024;

template <class Array> void fill_from(Array& to, const std::vector<i64>& values) {
  for (size_t i = 0; i < std::min(std::size(to), values.size()); ++i)
    to[i] = static_cast<std::remove_reference_t<decltype(to[0])>>(values[i]);
}

TensorMapSpec spec_of(const Record& record, const void* address) {
  TensorMapSpec spec{.address = address,
                     .dtype = type_named(record.text("type")),
                     .rank = static_cast<int>(record.numbers("dims").size()),
                     .swizzle_bytes = record.flag("swizzle") ? record.number("swizzle") : 16,
                     .interleave_bytes = record.number("interleave"),
                     .fill_nan = record.flag("fill_nan"),
                     .flush_subnormals = record.text("type").ends_with("_ftz")};
  fill_from(spec.dims, record.numbers("dims"));
  fill_from(spec.stride_bytes, record.numbers("strides"));
  fill_from(spec.box, record.numbers("box"));
  fill_from(spec.element_strides, record.numbers("element_strides"));
  return spec;
}

isa::detail::TensorCopy copy_of(const Record& record) {
  using enum isa::TmaReduce;
  static const std::map<std::string, isa::TmaReduce> kModes = {
      {"load", kNone}, {"store", kNone}, {"add", kAdd}, {"min", kMin},
      {"max", kMax},   {"and", kAnd},    {"or", kOr},   {"xor", kXor}};
  if (!kModes.contains(record.text("mode"))) FAIL("unknown mode '", record.text("mode"), "'");
  isa::detail::TensorCopy copy{.rank = static_cast<int>(record.numbers("coords").size()),
                               .shared = kWindowOffset + record.number<u32>("offset"),
                               .block_mask = record.number<u32>("cta_mask"),
                               .reduce = kModes.at(record.text("mode"))};
  fill_from(copy.coords, record.numbers("coords"));
  return copy;
}

isa::detail::TensorCopy placed(isa::detail::TensorCopy copy, SharedPtr<u8> smem,
                               const TensorMap& map) {
  copy.map = &map;
  copy.shared += smem.address;
  copy.barrier = smem.address;
  return copy;
}

// Each barrier expects the bytes that the card counted, so any other count ends in a report.
template <int Blocks>
absl::Status replay_load(const DeviceContext& device, const Record& record, const TensorMap& map) {
  const isa::detail::TensorCopy copy = copy_of(record);
  const int issuer = record.number("issuer");
  const auto window_bytes = record.number<size_t>("window");
  std::vector<i64> counted = record.numbers("tx");
  counted.resize(Blocks);
  Bytes windows(Blocks * window_bytes, kUntouched);
  const auto body = [&](SharedPtr<u8> smem, const TensorMap& map_in_params) {
    const int block = isa::block_index();
    const std::span<u8> window = std::span(windows).subspan(block * window_bytes, window_bytes);
    write_shared(smem + kWindowOffset, window);
    isa::fence_proxy_async();
    if (isa::elect_one()) {
      isa::mbarrier_init(smem.address, 1);
      isa::fence_mbarrier_init();
      isa::mbarrier_arrive_expect_tx(smem.address, static_cast<u32>(counted[block]));
    }
    isa::sync_cluster();
    if (isa::elect_one() && block == issuer)
      isa::detail::simulator().tma_load(placed(copy, smem, map_in_params), Site::here());
    isa::mbarrier_wait(smem.address, 0);
    isa::sync_cluster();
    read_shared(window, smem + kWindowOffset);
  };
  TILEPIPE_RETURN_IF_ERROR((Scripted<kWarpThreads, Blocks>::launch(device, body, map)));
  return compare(record, "out", windows);
}

absl::Status run_store(const DeviceContext& device, const Record& record, const TensorMap& map) {
  const isa::detail::TensorCopy copy = copy_of(record);
  const Bytes window = record.bytes("smem");
  const auto body = [&](SharedPtr<u8> smem, const TensorMap& map_in_params) {
    write_shared(smem + kWindowOffset, window);
    isa::fence_proxy_async();
    isa::sync_warp();
    if (!isa::elect_one()) return;
    isa::detail::simulator().tma_store(placed(copy, smem, map_in_params), Site::here());
    isa::tma_store_commit();
    isa::tma_store_wait<0>();
  };
  return Scripted<kWarpThreads>::launch(device, body, map);
}

using BarrierOp = void (*)(u32 barrier, u32 argument, Site site);

BarrierOp barrier_op_named(const std::string& name) {
  static const std::map<std::string, BarrierOp> kOps = {
      {"init", isa::mbarrier_init},
      {"arrive", isa::mbarrier_arrive_cluster},
      {"arrive_drop", isa::mbarrier_arrive_drop},
      {"arrive_expect_tx", isa::mbarrier_arrive_expect_tx},
      {"expect_tx", isa::mbarrier_expect_tx},
      {"complete_tx", isa::mbarrier_complete_tx}};
  if (!kOps.contains(name)) FAIL("unknown mbarrier operation '", name, "'");
  return kOps.at(name);
}

}  // namespace

absl::Status replay_tma(const DeviceContext& device, const Record& record) {
  Bytes global = record.bytes("global");
  const DeviceBuffer buffer = must(device.allocate(global.size()));
  TILEPIPE_RETURN_IF_ERROR(device.write(buffer.data(), global));
  TILEPIPE_ASSIGN_OR_RETURN(const TensorMap map, device.encode(spec_of(record, buffer.data())));
  if (record.text("mode") == "load") {
    return record.flag("cta_mask") ? replay_load<2>(device, record, map)
                                   : replay_load<1>(device, record, map);
  }
  TILEPIPE_RETURN_IF_ERROR(run_store(device, record, map));
  TILEPIPE_RETURN_IF_ERROR(device.read(global, buffer.data()));
  return compare(record, "out", global);
}

absl::Status replay_encode(const DeviceContext& device, const Record& record) {
  const auto offset = record.number<size_t>("address_offset");
  const DeviceBuffer buffer = must(device.allocate(offset + 1));
  const u8* address =
      record.flag("null_address") ? nullptr : static_cast<const u8*>(buffer.data()) + offset;
  absl::Status status = device.encode(spec_of(record, address)).status();
  if (record.number("result") == 0) return status;
  return absl::IsInvalidArgument(status) ? absl::OkStatus()
                                         : absl::DataLossError("the card refuses this map");
}

absl::Status replay_matrix(const DeviceContext& device, const Record& record) {
  const bool store = record.op == "stmatrix";
  const bool transposed = record.flag("trans");
  const int count = record.number("count");
  const std::vector<i64> rows = record.numbers("addresses");
  Bytes memory = record.bytes("smem");
  std::vector<u32> registers = record.words("regs");
  registers.resize(kWarpThreads * count);
  const auto body = [&](SharedPtr<u8> smem, const TensorMap& /*map*/) {
    const int lane = isa::lane_index();
    write_shared(smem, memory);
    isa::sync_warp();
    isa::detail::simulator().move_matrices(
        {.store = store,
         .transposed = transposed,
         .count = count,
         .address = smem.address + static_cast<u32>(rows.at(lane)),
         .registers = &registers[lane * count]},
        Site::here());
    isa::sync_warp();
    read_shared(memory, smem);
  };
  TILEPIPE_RETURN_IF_ERROR(Scripted<kWarpThreads>::launch(device, body));
  return compare(record, "out", store ? memory : bytes_of(registers));
}

// A barrier's raw bits are not documented, and a kernel cannot read them on the simulator. What is
// compared is which parities pass after each step.
absl::Status replay_mbarrier(const DeviceContext& device, const Record& record) {
  std::vector<BarrierOp> ops;
  for (const std::string& name : record.texts("ops")) ops.push_back(barrier_op_named(name));
  const std::vector<i64> arguments = record.numbers("args");
  const bool polls = record.has("parity0");  // A script that faulted has no waits to compare.
  std::vector<i64> passes[2];
  const auto body = [&](SharedPtr<u8> smem, const TensorMap& /*map*/) {
    for (size_t i = 0; i < ops.size(); ++i) {
      ops[i](smem.address, static_cast<u32>(arguments.at(i)), Site::here());
      if (!polls) continue;
      for (const u32 parity : {0U, 1U})
        passes[parity].push_back(isa::mbarrier_test_wait(smem.address, parity) ? 1 : 0);
    }
  };
  TILEPIPE_RETURN_IF_ERROR(Scripted<1>::launch(device, body));
  return passes[0] == record.numbers("parity0") && passes[1] == record.numbers("parity1")
             ? absl::OkStatus()
             : absl::DataLossError("other waits pass on the card");
}

}  // namespace tilepipe::testing
