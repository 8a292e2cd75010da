// Addresses, loads, stores and the matrix moves.
#include <algorithm>
#include <cstring>

#include <tilepipe/runtime/sim/ptx/decoder.h>

namespace tilepipe::sim::ptx {
namespace {

// The values that one `ld` or `st` moves.
struct Transfer {
  static constexpr size_t kMaxBytes = 64;

  explicit Transfer(Decoder& in)
      : space(in.take_space()),
        wide(in.take("b128")),
        count(wide ? 2 : 1U << (1 + in.take_one_of({"v2", "v4", "v8"}))),
        type(wide ? *find_type("b64") : in.take_type()),
        non_coherent(in.take("nc")),
        has_policy(take_cache_hints(in)) {
    if (type.bits < 8 || type.bytes() > sizeof(u64) || bytes() > 32) throw Unmodelled();
    in.take_one_of({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
    const int order = in.take_one_of(
        {"weak", "volatile", "relaxed", in.mnemonic() == "st" ? "release" : "acquire"});
    if (order <= 0) return;
    // PTX takes a volatile access as a relaxed one.
    const std::optional<sim::Scope> scope = order == 1 ? sim::Scope::kDevice : take_scope(in);
    if (!scope || bytes() > kCellBytes) throw Unmodelled();
    ordering = {order == 3, order == 3, *scope};
  }

  u32 bytes() const { return count * type.bytes(); }

  void load(Context& thread, const Address& from, std::span<const Slot> to) const {
    std::array<u8, kMaxBytes + sizeof(u64)> data{};
    const u32 each = type.bytes();
    if (ordering && !thread.is_private(from)) {
      access(thread, from, AtomicUnit::Use::kLoad,
             [&](u8* memory) { std::memcpy(data.data(), memory, bytes()); });
    } else {
      thread.load(from, data.data(), bytes(), non_coherent);
    }
    for (size_t i = 0; i < count; ++i) {
      u64 value = 0;
      std::memcpy(&value, &data[i * each], sizeof value);
      thread.set(to[i],
                 type.count == 1 ? type.extended(value) : value & ~u64{0} >> (64 - 8 * each));
    }
  }
  void store(Context& thread, const Address& to, std::span<const Slot> from) const {
    std::array<u8, kMaxBytes + sizeof(u64)> data{};
    for (size_t i = 0; i < count; ++i)
      std::memcpy(&data[i * type.bytes()], thread.slots() + from[i], sizeof(u64));
    if (!ordering || thread.is_private(to)) return thread.store(to, data.data(), bytes());
    access(thread, to, AtomicUnit::Use::kStore,
           [&](u8* memory) { std::memcpy(memory, data.data(), bytes()); });
  }
  void access(Context& thread, const Address& at, AtomicUnit::Use use,
              absl::FunctionRef<void(u8*)> action) const {
    const MemoryOperand word = thread.atomic_operand(at, bytes());
    thread.machine().with_units([&](Hardware& units) {
      units.atomics.access(word, use, ordering.value_or(Ordering{}), action, thread.site());
    });
  }

  Space space;
  bool wide;
  u32 count;
  Type type;
  bool non_coherent;
  bool has_policy;
  std::optional<Ordering> ordering;
};

void decode_ld(Decoder& in) {
  const Transfer transfer(in);
  const Slots to = transfer.wide ? in.write_wide() : in.write_vector(transfer.count);
  const Address from = in.address(transfer.space);
  if (transfer.has_policy) in.read();
  in.execute([=](Context& thread) { transfer.load(thread, from, to); });
}

void decode_st(Decoder& in) {
  const Transfer transfer(in);
  const Address to = in.address(transfer.space);
  const Slots from = transfer.wide ? in.read_wide() : in.read_vector(transfer.count);
  if (transfer.has_policy) in.read();
  if (!in.take("async"))
    return in.execute([=](Context& thread) { transfer.store(thread, to, from); });
  in.require("mbarrier::complete_tx::bytes");
  in.execute([=, barrier = in.address(transfer.space)](Context& thread) {
    transfer.store(thread, to, from);
    thread.machine().mbarrier_update(thread.shared(barrier), {.complete_bytes = transfer.bytes()},
                                     thread.site());
  });
}

void decode_isspacep(Decoder& in) {
  const Space space = in.take_space();
  const Slot d = in.write();
  in.execute([=, a = in.read()](Context& thread) {
    const auto [found, address] = thread.resolve({Space::kGeneric, a});
    const bool own =
        found == Space::kCluster && address >> kRankShift == thread.base(Base::kClusterRank);
    thread.set(d, space == Space::kShared ? own : space == found);
  });
}

void decode_getctarank(Decoder& in) {
  in.take("shared::cluster");
  in.require_one_of({"u32", "u64"});
  in.compute([](u32 address) { return address >> kRankShift; });
}

void decode_cvta(Decoder& in) {
  const bool to_space = in.take("to");
  const Space space = in.take_space();
  in.require("u64");
  if (space == Space::kGlobal || space == Space::kConstant)
    return in.compute([](u64 a) { return a; });
  if (space == Space::kGeneric) throw Unmodelled();
  const bool is_shared = space == Space::kShared || space == Space::kCluster;
  const u64 window = to_space ? 0 : is_shared ? kSharedWindow : kPrivateWindow;
  in.compute([window](u32 a) { return window + a; });
}

void decode_mapa(Decoder& in) {
  const u64 window = in.take("shared::cluster") ? 0 : kSharedWindow;
  in.require_one_of({"u32", "u64"});
  const Slot d = in.write();
  const Slot address = in.read();
  in.execute([=, rank = in.read()](Context& thread) {
    thread.set(d, window + thread.machine().map_to_block(thread.get<u32>(address),
                                                         thread.get<int>(rank), thread.site()));
  });
}

void decode_matrix_move(Decoder& in) {
  in.require_all({"sync", "aligned"});
  const isa::detail::MatrixMove form{.store = in.mnemonic() == "stmatrix",
                                     .transposed = in.take("trans"),
                                     .count = 1 << in.require_one_of({"x1", "x2", "x4"}),
                                     .spreads_nibbles = in.take("m8n16")};
  if (form.spreads_nibbles) {
    in.require_all({"b8x16", "b4x16_p64"});
    if (form.store || form.transposed) throw Unmodelled();
  } else {
    in.require_all({"m8n8", "b16"});
  }
  const Slots to = form.store ? Slots() : in.write_vector(form.count);
  const Address row = in.address(in.take_space());
  in.execute([=, from = form.store ? in.read_vector(form.count) : Slots()](Context& thread) {
    std::array<u32, 4> registers{};
    thread.gather(from, registers.data());
    isa::detail::MatrixMove move = form;
    if (thread.lane() < 8 * form.count) move.address = thread.shared(row);
    move.registers = registers.data();
    thread.machine().move_matrices(move, thread.site());
    thread.scatter(registers.data(), to);
  });
}

constexpr auto kMemoryInstructions = std::to_array<Mnemonic>({
    {"ld", decode_ld},
    {"st", decode_st},
    {"cvta", decode_cvta},
    {"mapa", decode_mapa},
    {"ldu", decode_ld},
    {"isspacep", decode_isspacep},
    {"getctarank", decode_getctarank},
    {"ldmatrix", decode_matrix_move},
    {"stmatrix", decode_matrix_move},
});

}  // namespace

void decode_wide_move(Decoder& in) {
  const Slots to = in.write_wide();
  in.execute([=, from = in.read_wide()](Context& thread) {
    const std::array halves{thread.get<u64>(from[0]), thread.get<u64>(from[1])};
    for (size_t i = 0; i < halves.size(); ++i) thread.set(to[i], halves[i]);
  });
}

std::span<const Mnemonic> memory_instructions() { return kMemoryInstructions; }

}  // namespace tilepipe::sim::ptx
