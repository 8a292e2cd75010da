// Tensor maps that a kernel makes or changes itself.
#include <tilepipe/runtime/sim/ptx/decoder.h>
#include <tilepipe/runtime/sim/units/encoded_map.h>

namespace tilepipe::sim::ptx {
namespace {

enum MapField : u8 {
  kMapAddress,
  kMapRank,
  kMapType,
  kMapInterleave,
  kMapSwizzle,
  kMapAtom,
  kMapFill,
  kMapBox,
  kMapSize,
  kMapStride,
  kMapStep
};

void set_element_type(TensorMapSpec& spec, u64 code) {
  using enum DType;
  constexpr std::array kTypes{kU8,  kU16, kU32,  kI32,  kU64,  kI64, kF16, kF32,
                              kF32, kF64, kBf16, kTf32, kTf32, kU8,  kU8};
  spec.dtype = kTypes[code];
  spec.flush_subnormals = code == 8 || code == 12;
  spec.packed_nibbles = code == 13;
  spec.spread_nibbles = code == 14;
}

// False for a value that is not modelled.
bool replace_field(TensorMapSpec& spec, MapField field, size_t dimension, u64 value) {
  // What the encoded map cannot hold stays invalid.
  const auto small = static_cast<int>(std::min<u64>(value, 254));
  switch (field) {
    case kMapAddress: spec.address = host_pointer(value); break;
    case kMapRank: spec.rank = small + 1; break;
    case kMapType: set_element_type(spec, std::min<u64>(value, 14)); return value <= 14;
    case kMapInterleave: spec.interleave_bytes = 16 * small; return value <= 2;
    case kMapSwizzle: spec.swizzle_bytes = 16 << small % 4; return value <= 3;
    case kMapAtom: return value == 0;
    case kMapFill: spec.fill_nan = value != 0; break;
    case kMapBox: spec.box[dimension] = static_cast<i64>(std::min<u64>(value, 257)); break;
    case kMapSize: spec.dims[dimension] = static_cast<i64>(value); break;
    case kMapStride: spec.stride_bytes[dimension] = static_cast<i64>(value); break;
    case kMapStep: spec.element_strides[dimension] = small; break;
  }
  return true;
}

TensorMap load_map(Context& thread, const Address& from) {
  TensorMap map{};
  for (u32 at = 0; at < sizeof map; at += kCellBytes)
    thread.load({from.space, from.base, from.offset + at}, reinterpret_cast<u8*>(&map) + at,
                kCellBytes);
  return map;
}

void store_map(Context& thread, const Address& to, const TensorMap& map) {
  for (u32 at = 0; at < sizeof map; at += kCellBytes)
    thread.store({to.space, to.base, to.offset + at}, reinterpret_cast<const u8*>(&map) + at,
                 kCellBytes);
}

void decode_replace(Decoder& in) {
  in.require_all({"tile", "b1024"});
  const auto field = static_cast<MapField>(
      in.require_one_of({"global_address", "rank", "elemtype", "interleave_layout", "swizzle_mode",
                         "swizzle_atomicity", "fill_mode", "box_dim", "global_dim", "global_stride",
                         "element_stride"}));
  const Type& type = in.take_type();
  const Address at = in.address(in.take_space());
  const int dimension = field >= kMapBox ? in.immediate() : 0;
  if (dimension < 0 || dimension >= TensorMapSpec::kMaxRank - (field == kMapStride ? 1 : 0))
    throw Unmodelled{"for this dimension"};
  in.execute([=, value = in.read()](Context& thread) {
    TensorMapSpec spec = decode_map(load_map(thread, at)).value_or(TensorMapSpec{});
    if (!replace_field(spec, field, dimension, type.part(thread.get<u64>(value), 0)))
      thread.fail(ReportKind::kUnsupported,
                  "a tensor map with fp6, or with a swizzle of other atoms");
    store_map(thread, at, encode_map(spec));
  });
}

void decode_tensormap(Decoder& in) {
  if (in.take("replace")) return decode_replace(in);
  in.require_all({"cp_fenceproxy", "global", "shared::cta", "tensormap::generic", "release", "sync",
                  "aligned"});
  take_scope(in);
  const Address to = in.address(Space::kGlobal);
  const Address from = in.address(Space::kShared);
  if (in.immediate() != sizeof(TensorMap)) throw Unmodelled{"of this size"};
  in.execute([=](Context& thread) {
    if (thread.machine().elect(thread.site())) store_map(thread, to, load_map(thread, from));
    thread.machine().sync_warp(thread.site());
  });
}

constexpr auto kTensorMapInstructions = std::to_array<Mnemonic>({{"tensormap", decode_tensormap}});

}  // namespace

std::span<const Mnemonic> tensor_map_instructions() { return kTensorMapInstructions; }

}  // namespace tilepipe::sim::ptx
