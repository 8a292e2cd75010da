// SM100's tensor memory and its MMA, with one block to an instruction.
#include <tilepipe/runtime/sim/ptx/decoder.h>

namespace tilepipe::sim::ptx {
namespace {

constexpr size_t kMaxMoved = 128;  // Registers.

// `[address]` in tensor memory.
auto take_address(Decoder& in) {
  return [address = in.address(Space::kGlobal)](const Context& thread) {
    return static_cast<u32>(thread.get<u64>(address.base) + address.offset);
  };
}

void decode_move(Decoder& in, bool stores) {
  in.require_all({"sync", "aligned", "b32"});
  const auto shape =
      static_cast<isa::TmemShape>(in.require_one_of({"32x32b", "16x64b", "16x128b", "16x256b"}));
  const int count = registers_per_repeat(shape)
                    << in.require_one_of({"x1", "x2", "x4", "x8", "x16", "x32", "x64", "x128"});
  if (std::cmp_greater(count, kMaxMoved)) throw Unmodelled();
  const Slots to = stores ? Slots() : in.write_vector(count);
  const auto address = take_address(in);
  in.execute([=, from = stores ? in.read_vector(count) : Slots()](Context& thread) {
    std::array<u32, kMaxMoved> registers{};
    thread.gather(from, registers.data());
    thread.machine().tcgen05_move({stores, shape, count, address(thread), 0, registers.data()},
                                  thread.site());
    thread.scatter(registers.data(), to);
  });
}

// Elements to a scale.
int take_scale_block(Decoder& in, isa::MmaKind kind) {
  in.require("block_scale");
  if (const int block = in.take_one_of({"block16", "block32"}); block >= 0) return 16 << block;
  const int scales = in.take_one_of({"scale_vec::1X", "scale_vec::2X", "scale_vec::4X"});
  return scales < 0 ? 32 : (kind == isa::MmaKind::kMxf8f6f4 ? 32 : 64) >> scales;
}

void decode_tcgen05_mma(Decoder& in) {
  const auto kind = static_cast<isa::MmaKind>(in.require_one_of(
      {"kind::f16", "kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"}));
  const int block = kind >= isa::MmaKind::kMxf8f6f4 ? take_scale_block(in, kind) : 0;
  const auto d = take_address(in);
  const Slot a = in.read();
  const Slot b = in.read();
  const Slot instruction = in.read();
  const auto a_scales = block > 0 ? take_address(in) : d;
  const auto b_scales = block > 0 ? take_address(in) : d;
  in.execute([=, accumulate = in.read()](Context& thread) {
    thread.machine().tcgen05_mma({.kind = kind,
                                  .instruction = thread.get<u32>(instruction),
                                  .d = d(thread),
                                  .a = thread.get<u64>(a),
                                  .b = thread.get<u64>(b),
                                  .accumulate = thread.get<bool>(accumulate),
                                  .block = block,
                                  .a_scales = block > 0 ? a_scales(thread) : 0,
                                  .b_scales = block > 0 ? b_scales(thread) : 0},
                                 thread.site());
  });
}

void decode_allocation(Decoder& in) {
  in.require_all({"sync", "aligned"});
  if (in.take("relinquish_alloc_permit"))
    return in.execute([](Context& thread) { thread.machine().tcgen05_relinquish(thread.site()); });
  in.require("b32");
  if (in.take("dealloc")) {
    const Slot address = in.read();
    return in.execute([=, columns = in.read()](Context& thread) {
      thread.machine().tcgen05_dealloc(thread.get<u32>(address), thread.get<int>(columns),
                                       thread.site());
    });
  }
  in.require("alloc");
  const Address result = in.address(in.take_space());
  in.execute([=, columns = in.read()](Context& thread) {
    thread.machine().tcgen05_alloc(thread.shared(result), thread.get<int>(columns), thread.site());
  });
}

void decode_tcgen05(Decoder& in) {
  if (const int move = in.take_one_of({"ld", "st"}); move >= 0) return decode_move(in, move == 1);
  if (const int wait = in.take_one_of({"wait::ld", "wait::st"}); wait >= 0) {
    in.require_all({"sync", "aligned"});
    return in.execute(
        [wait](Context& thread) { thread.machine().tcgen05_wait(wait == 1, thread.site()); });
  }
  if (in.take("fence::before_thread_sync"))
    return in.execute(
        [](Context& thread) { thread.machine().tcgen05_fence_before(thread.site()); });
  if (in.take("fence::after_thread_sync"))
    return in.execute([](Context& thread) { thread.machine().tcgen05_fence_after(thread.site()); });
  in.require("cta_group::1");
  if (in.take("mma")) return decode_tcgen05_mma(in);
  if (in.take("cp")) {
    in.require_all({"32x128b", "warpx4"});
    const auto to = take_address(in);
    return in.execute([=, from = in.read()](Context& thread) {
      thread.machine().tcgen05_cp(to(thread), thread.get<u64>(from), 0, thread.site());
    });
  }
  if (!in.take("commit")) return decode_allocation(in);
  in.require_all({"mbarrier::arrive::one", "b64"});
  in.execute([barrier = in.address(in.take_space())](Context& thread) {
    thread.machine().tcgen05_commit(thread.shared(barrier), thread.site());
  });
}

constexpr auto kTensor_MemoryInstructions = std::to_array<Mnemonic>({{"tcgen05", decode_tcgen05}});

}  // namespace

std::span<const Mnemonic> tensor_memory_instructions() { return kTensor_MemoryInstructions; }

}  // namespace tilepipe::sim::ptx
