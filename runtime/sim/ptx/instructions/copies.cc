// TMA, bulk copies, cp.async and prefetches.
#include <tilepipe/runtime/sim/ptx/decoder.h>

namespace tilepipe::sim::ptx {
namespace {

using isa::detail::TensorCopy;

// `[map, {x, y}]`
struct Box {
  explicit Box(Decoder& in) {
    const Operand& operand = in.next();
    if (operand.kind != Operand::Kind::kAddress || operand.items.size() != 2) throw Unmodelled();
    map = in.address_in(operand.items[0], Space::kGeneric);
    rank = 1 + in.require_one_of({"1d", "2d", "3d", "4d", "5d"});
    four_rows = rank == 2 && in.take_one_of({"tile::gather4", "tile::scatter4"}) >= 0;
    coords = in.read_vector(operand.items[1], four_rows ? 5 : rank);
  }

  TensorCopy copy_with(Context& thread, const Address& tile) const {
    TensorCopy copy{.map = thread.tensor_map(map),
                    .rank = rank,
                    .shared = thread.shared(tile),
                    .four_rows = four_rows};
    for (size_t i = 0; i < coords.size(); ++i) copy.coords[i] = thread.get<int>(coords[i]);
    return copy;
  }

  Address map;
  Slots coords;
  int rank = 0;
  bool four_rows = false;
};

// The type of a reduction, in the spellings that PTX has for it.
DType take_reduced_type(Decoder& in, isa::TmaReduce reduce) {
  using enum DType;
  if (reduce == isa::TmaReduce::kNone) return kU8;
  if (reduce > isa::TmaReduce::kMax) return in.require_one_of({"b32", "b64"}) == 0 ? kU32 : kU64;
  constexpr std::array kTypes{kU32, kI32, kU64, kI64, kF16, kBf16, kF32, kF64};
  const DType type =
      kTypes[in.require_one_of({"u32", "s32", "u64", "s64", "f16", "bf16", "f32", "f64"})];
  const bool adds = reduce == isa::TmaReduce::kAdd;
  if (adds && size_of(type) == 2) in.require("noftz");
  if (!isa::detail::has_bulk_reduction(reduce, type) || (adds && type == kI64)) throw Unmodelled();
  return type;
}

// The global side of a copy with no tensor.
struct Range {
  explicit Range(Decoder& in) : start(in.address(Space::kGlobal)) {}

  TensorCopy copy_with(Context& thread, const Address& tile) const {
    return {.shared = thread.shared(tile),
            .bulk = {thread.global(start), thread.get<u32>(bytes), dtype}};
  }

  Address start;
  Slot bytes = kTrue;
  DType dtype = DType::kU8;
};

template <class Source> void decode_load(Decoder& in) {
  const Space space =
      in.require_one_of({"shared::cta", "shared::cluster"}) == 0 ? Space::kShared : Space::kCluster;
  const bool multicast = in.take("multicast::cluster");
  const bool signals_pair = in.take_one_of({"cta_group::1", "cta_group::2"}) == 1;
  const Address tile = in.address(space);
  Source source(in);
  if constexpr (std::is_same_v<Source, Range>) source.bytes = in.read();
  const Address barrier = in.address(space);
  in.execute([=, mask = multicast ? in.read() : in.symbols().constant(0)](Context& thread) {
    TensorCopy copy = source.copy_with(thread, tile);
    copy.barrier = thread.shared(barrier);
    copy.signals_pair = signals_pair;
    copy.block_mask = thread.get<u16>(mask);
    if (multicast && copy.block_mask == 0)
      thread.fail(ReportKind::kMisuse, "a multicast names no block");
    thread.machine().tma_load(copy, thread.site());
  });
}

template <class Target> void decode_store(Decoder& in) {
  in.require_all({"shared::cta", "bulk_group"});
  using enum isa::TmaReduce;
  constexpr std::array kReductions{kAdd, kMin, kMax, kAnd, kOr, kXor};
  const isa::TmaReduce reduce =
      in.take("reduce") ? kReductions[in.require_one_of({"add", "min", "max", "and", "or", "xor"})]
                        : kNone;
  Target target(in);
  const Address tile = in.address(Space::kShared);
  if constexpr (std::is_same_v<Target, Range>) {
    target.bytes = in.read();
    target.dtype = take_reduced_type(in, reduce);
  }
  in.execute([=](Context& thread) {
    TensorCopy copy = target.copy_with(thread, tile);
    copy.reduce = reduce;
    thread.machine().tma_store(copy, thread.site());
  });
}

void decode_thread_copy(Decoder& in) {
  const bool skips_l1 = in.require_one_of({"ca", "cg"}) == 1;
  in.require_one_of({"shared", "shared::cta"});
  in.require("global");
  const bool has_policy = take_cache_hints(in);
  const Address to = in.address(Space::kShared);
  const Address from = in.address(Space::kGlobal);
  const auto bytes = static_cast<u32>(in.immediate());
  if (bytes != 16 && (skips_l1 || (bytes != 4 && bytes != 8))) throw Unmodelled{"of this size"};
  // Next may come the count of the source's bytes, or whether to ignore them all.
  const bool limited = in.statement().operands.size() > (has_policy ? 4 : 3);
  const bool by_predicate = limited && in.symbols().is_predicate(in.statement(), in.peek().name);
  const std::pair<Slot, bool> limit =
      limited ? in.read_predicate() : std::pair(in.symbols().constant(bytes), false);
  if (has_policy) in.read();
  in.execute([=](Context& thread) {
    const u32 source_bytes = !by_predicate ? thread.get<u32>(limit.first)
                             : thread.get<bool>(limit.first) == limit.second ? bytes
                                                                             : 0;
    const MemoryOperand target{AddressSpace::kShared, thread.shared(to), bytes};
    const u64 source = thread.global(from);
    thread.machine().with_units([&](Hardware& units) {
      units.cp_async.cp_async(target, source, source_bytes, thread.site());
    });
  });
}

void decode_cp_async(Decoder& in) {
  if (in.take("commit_group"))
    return in.execute([](Context& thread) { thread.machine().cp_async_commit(); });
  if (const int wait = in.take_one_of({"wait_group", "wait_all"}); wait >= 0) {
    return in.execute([all = wait == 1, pending = wait == 1 ? 0 : in.immediate()](Context& thread) {
      if (all) thread.machine().cp_async_commit();
      thread.machine().cp_async_wait(pending, thread.site());
    });
  }
  if (!in.take("mbarrier")) return decode_thread_copy(in);
  in.require_all({"arrive", "b64"});
  in.execute([counted = in.take("noinc"), barrier = in.address(in.take_space())](Context& thread) {
    const u32 address = thread.shared(barrier);
    if (!counted) return thread.machine().cp_async_arrive(address, thread.site());
    thread.machine().with_units(
        [&](Hardware& units) { units.cp_async.cp_async_arrive_counted(address, thread.site()); });
  });
}

// There is no cache, so whatever only advises one does nothing.
void decode_hint(Decoder& in) {
  while (!in.take_prefixed("").empty()) {
  }
  while (in.has_operand()) in.next();
  in.execute([](Context& /*thread*/) {});
}

void decode_cp(Decoder& in) {
  in.require("async");
  if (!in.take("bulk")) return decode_cp_async(in);
  if (in.take("commit_group"))
    return in.execute([](Context& thread) { thread.machine().tma_store_commit(); });
  if (in.take("wait_group")) {
    return in.execute([source_only = in.take("read"), pending = in.immediate()](Context& thread) {
      thread.machine().tma_store_wait(pending, source_only, thread.site());
    });
  }
  if (in.take("prefetch")) return decode_hint(in);
  in.require("global");
  const bool loads = in.take("mbarrier::complete_tx::bytes");
  if (in.take("tensor")) {
    in.take("tile");
    (loads ? decode_load<Box> : decode_store<Box>)(in);
  } else {
    (loads ? decode_load<Range> : decode_store<Range>)(in);
  }
  if (in.take("L2::cache_hint")) in.read();
}

constexpr auto kCopyInstructions = std::to_array<Mnemonic>({{"cp", decode_cp},
                                                            {"prefetch", decode_hint},
                                                            {"prefetchu", decode_hint},
                                                            {"createpolicy", decode_hint},
                                                            {"applypriority", decode_hint}});

}  // namespace

std::span<const Mnemonic> copy_instructions() { return kCopyInstructions; }

}  // namespace tilepipe::sim::ptx
