// SM100's tensor memory and its MMA.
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
  const bool split = in.take("16x32bx2");
  const bool packs = in.take(stores ? "unpack::16b" : "pack::16b");
  const auto shape = static_cast<isa::TmemShape>(
      split ? 0 : in.require_one_of({"32x32b", "16x64b", "16x128b", "16x256b"}));
  const int count = registers_per_repeat(shape)
                    << in.require_one_of({"x1", "x2", "x4", "x8", "x16", "x32", "x64", "x128"});
  if (std::cmp_greater(count, kMaxMoved)) throw Unmodelled();
  const Slots to = stores ? Slots() : in.write_vector(count);
  const auto address = take_address(in);
  const int second_half = split ? in.immediate() : -1;
  if (split && (second_half < 0 || std::cmp_greater_equal(second_half, kTmemColumns)))
    throw Unmodelled{"with this offset"};
  in.execute([=, from = stores ? in.read_vector(count) : Slots()](Context& thread) {
    std::array<u32, kMaxMoved> registers{};
    thread.gather(from, registers.data());
    thread.machine().tcgen05_move(
        {stores, shape, count, address(thread), 0, registers.data(), second_half, packs},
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

void decode_tcgen05_mma(Decoder& in, int blocks) {
  const int named = in.require_one_of({"kind::f16", "kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4",
                                       "kind::mxf4nvf4", "kind::tf32", "kind::i8"});
  const auto kind = static_cast<isa::MmaKind>(named > 4 ? 0 : named);
  const DType plain = named == 5 ? DType::kTf32 : named == 6 ? DType::kI8 : DType::kF16;
  const int block = kind >= isa::MmaKind::kMxf8f6f4 ? take_scale_block(in, kind) : 0;
  in.take_prefixed("collector::a::");  // It only spares the card a read.
  const auto d = take_address(in);
  const bool a_in_tensor_memory = in.peek().kind == Operand::Kind::kAddress;
  const Address a = a_in_tensor_memory ? in.address(Space::kGlobal) : Address{.base = in.read()};
  const Slot b = in.read();
  const Slot instruction = in.read();
  const auto a_scales = block > 0 ? take_address(in) : d;
  const auto b_scales = block > 0 ? take_address(in) : d;
  const Slots disabled = in.peek().kind == Operand::Kind::kVector
                             ? in.read_vector(4 * static_cast<size_t>(blocks))
                             : Slots();
  in.execute([=, accumulate = in.read_predicate()](Context& thread) {
    for (const Slot lanes : disabled) {
      if (thread.get<u32>(lanes) != 0)
        thread.fail(ReportKind::kUnsupported, "an MMA that leaves out lanes of its output");
    }
    thread.machine().tcgen05_mma(
        {.kind = kind,
         .instruction = thread.get<u32>(instruction),
         .d = d(thread),
         .a = thread.get<u64>(a.base) + a.offset,
         .b = thread.get<u64>(b),
         .accumulate = thread.get<bool>(accumulate.first) != accumulate.second,
         .block = block,
         .a_scales = block > 0 ? a_scales(thread) : 0,
         .b_scales = block > 0 ? b_scales(thread) : 0,
         .blocks = blocks,
         .a_in_tensor_memory = a_in_tensor_memory,
         .plain = plain},
        thread.site());
  });
}

void decode_tcgen05_cp(Decoder& in, int blocks) {
  const int named = in.require_one_of({"32x128b", "64x128b", "128x128b", "128x256b"});
  TmemCopyShape shape{
      .rows = std::min(32 << named, 128), .row_bytes = named == 3 ? 32 : 16, .blocks = blocks};
  if (named == 0) in.require("warpx4");
  if (named == 1)
    shape.neighbours_alike = in.require_one_of({"warpx2::02_13", "warpx2::01_23"}) == 1;
  const auto to = take_address(in);
  in.execute([=, from = in.read()](Context& thread) {
    thread.machine().with_units([&](Hardware& units) {
      units.tcgen05.copy(to(thread), thread.get<u64>(from), shape, thread.site());
    });
  });
}

void decode_tcgen05_commit(Decoder& in) {
  in.require_all({"mbarrier::arrive::one", "b64"});
  const bool multicast = in.take("multicast::cluster");
  const Address barrier = in.address(in.take_space());
  in.execute([=, mask = multicast ? in.read() : kTrue](Context& thread) {
    const u32 address = thread.shared(barrier);
    if (!multicast) return thread.machine().tcgen05_commit(address, thread.site());
    thread.machine().tcgen05_commit_to_each(address, thread.get<u16>(mask), thread.site());
  });
}

void decode_allocation(Decoder& in, int blocks) {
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
    thread.machine().tcgen05_alloc(thread.shared(result), thread.get<int>(columns), blocks,
                                   thread.site());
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
  const int blocks = 1 + in.require_one_of({"cta_group::1", "cta_group::2"});
  if (in.take("mma")) return decode_tcgen05_mma(in, blocks);
  if (in.take("cp")) return decode_tcgen05_cp(in, blocks);
  if (in.take("commit")) return decode_tcgen05_commit(in);
  decode_allocation(in, blocks);
}

constexpr auto kTensorMemoryInstructions = std::to_array<Mnemonic>({{"tcgen05", decode_tcgen05}});

}  // namespace

std::span<const Mnemonic> tensor_memory_instructions() { return kTensorMemoryInstructions; }

}  // namespace tilepipe::sim::ptx
