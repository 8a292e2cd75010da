// The records of the tensor cores and of conversions.
#include <algorithm>

#include "tests/runtime/sim/hardware/replay.h"
#include "tests/support/ptx.h"

namespace tilepipe::testing {
namespace {

// Where a block's shared memory starts, on the card and in the simulator.
constexpr int kFirstAddress = 1024;

isa::MmaOp op_of(const Record& record) {
  return {.d = type_named(record.text("d_type")),
          .a = type_named(record.text("a_type")),
          .b = type_named(record.text("b_type")),
          .n = record.number("n"),
          .k = record.number("k"),
          .sparse = record.flag("sparse"),
          .selector = record.number("selector"),
          .transpose_a = record.flag("trans_a"),
          .transpose_b = record.flag("trans_b"),
          .negate_a = record.flag("neg_a"),
          .negate_b = record.flag("neg_b"),
          .saturate = record.flag("satfinite")};
}

// A chain of wgmma into one accumulator. Registers are [thread][register].
struct WgmmaChain {
  isa::MmaOp op;
  bool accumulate = true;
  int steps = 1;
  u64 a_descriptor = 0;
  u64 b_descriptor = 0;
  u64 a_step = 0;
  u64 b_step = 0;
  int smem_address = kFirstAddress;
  Bytes smem = {};
  std::vector<u32> a = {};  // Empty where A is in shared memory.
  std::vector<u32> metadata = {};
  std::vector<u32> d = {};

  absl::Status run(const DeviceContext& device) {
    return Scripted<kWarpgroupThreads, 1, kMaxSmemBytes>::launch(
        device, [&](SharedPtr<u8> base, const TensorMap& /*map*/) {
          write_shared(base + (smem_address - kFirstAddress), smem);
          isa::fence_proxy_async();
          isa::sync_block();
          multiply(isa::thread_index());
        });
  }

  void multiply(int thread) {
    isa::detail::RegisterState d_state{.fenced = true, .defined = true, .owner = {}};
    isa::detail::RegisterState a_state = d_state;
    isa::wgmma_fence();
    for (int step = 0; step < steps; ++step) {
      isa::detail::simulator().wgmma({.op = op,
                                      .d = &d.at(thread * op.d_registers()),
                                      .a = a.empty() ? nullptr : &a.at(thread * op.a_registers()),
                                      .a_descriptor = a_descriptor + step * a_step,
                                      .b_descriptor = b_descriptor + step * b_step,
                                      .metadata = op.sparse ? metadata.at(thread) : 0,
                                      .accumulate = accumulate || step > 0,
                                      .d_state = &d_state,
                                      .a_state = a.empty() ? nullptr : &a_state},
                                     Site::here());
    }
    isa::wgmma_commit();
    isa::wgmma_wait<0>();
  }
};

// Dot product i is element (i, i) of a 64 x 64 product.
constexpr int kDotsAtOnce = 64;

int register_of_diagonal(int i) {
  const int thread = i / 16 * 32 + i % 8 * 4 + i % 8 / 2;
  return thread * (kDotsAtOnce / 2) + i / 8 * 4 + i / 8 % 2 * 2 + i % 2;
}

// Into an operand with no swizzle: two panels, each with 16 bytes of every row.
void place_row(std::span<u8> operand, int row, DType type, const std::vector<u32>& values) {
  const int width = size_of(type);
  if (format_of(type).exponent_bits == 0 || values.size() * width > 32) {
    FAIL("a dot product is of floats, and no longer than one instruction");
    return;
  }
  for (int k = 0; k < std::ssize(values); ++k) {
    const u64 bits = detail::encode(type, detail::decode(DType::kF32, values[k]));
    const int byte = k * width;
    std::memcpy(&operand[(byte / 16 * kDotsAtOnce + row) * 16 + byte % 16], &bits, width);
  }
}

// Conversions take PTX's two sources and give its result, each in the low bits of a word.
using Conversion = u32 (*)(u32 a, u32 b);

template <class T> u32 to_word(const T& value) {
  u32 word = 0;
  std::memcpy(&word, &value, sizeof value);
  return word;
}
template <class T> T from_word(u32 word) {
  T value;
  std::memcpy(&value, &word, sizeof value);
  return value;
}

template <class To, Narrowing How = Narrowing{}> u32 narrow(u32 a, u32 /*b*/) {
  return to_word(isa::cvt<To, How>(bit_cast<float>(a)));
}
template <class To, Narrowing How = Narrowing{}> u32 narrow_pair(u32 a, u32 b) {
  return to_word(isa::cvt<To, How>(bit_cast<float>(b), bit_cast<float>(a)));
}
template <class To, class From> u32 convert(u32 a, u32 /*b*/) {
  return to_word(isa::cvt<To>(from_word<From>(a)));
}
template <class To, Rounding How> u32 to_integer(u32 a, u32 /*b*/) {
  return static_cast<u32>(i32{isa::cvt_to_integer<To, How>(bit_cast<float>(a))});
}
u32 add(u32 a, u32 b) { return to_word(isa::add_rn(bit_cast<float>(a), bit_cast<float>(b))); }

Conversion conversion_named(const std::string& name) {
  constexpr Narrowing kCut{.rounding = Rounding::kTowardZero};
  constexpr Narrowing kAway{.rounding = Rounding::kNearestAway};
  constexpr Narrowing kClamp{.saturate = true};
  constexpr Narrowing kRelu{.relu = true};
  constexpr Narrowing kClampRelu{.saturate = true, .relu = true};
  static const std::map<std::string, Conversion> kConversions = {
      {"cvt.rn.satfinite.e4m3x2.f32", narrow_pair<e4m3, kClamp>},
      {"cvt.rn.satfinite.e5m2x2.f32", narrow_pair<e5m2, kClamp>},
      {"cvt.rn.satfinite.relu.e4m3x2.f32", narrow_pair<e4m3, kClampRelu>},
      {"cvt.rn.f16.f32", narrow<f16>},
      {"cvt.rz.f16.f32", narrow<f16, kCut>},
      {"cvt.rn.satfinite.f16.f32", narrow<f16, kClamp>},
      {"cvt.rn.relu.f16.f32", narrow<f16, kRelu>},
      {"cvt.rn.f16x2.f32", narrow_pair<f16>},
      {"cvt.rn.bf16.f32", narrow<bf16>},
      {"cvt.rz.bf16.f32", narrow<bf16, kCut>},
      {"cvt.rn.satfinite.bf16.f32", narrow<bf16, kClamp>},
      {"cvt.rn.bf16x2.f32", narrow_pair<bf16>},
      {"cvt.rn.tf32.f32", narrow<tf32>},
      {"cvt.rna.tf32.f32", narrow<tf32, kAway>},
      {"cvt.rz.tf32.f32", narrow<tf32, kCut>},
      {"cvt.rni.sat.s8.f32", to_integer<i8, Rounding::kNearestEven>},
      {"cvt.rni.s32.f32", to_integer<i32, Rounding::kNearestEven>},
      {"cvt.rzi.s32.f32", to_integer<i32, Rounding::kTowardZero>},
      {"cvt.rn.f16x2.e4m3x2", convert<f16, Vector<e4m3, 2>>},
      {"cvt.rn.f16x2.e5m2x2", convert<f16, Vector<e5m2, 2>>},
      {"cvt.rn.satfinite.e4m3x2.f16x2", convert<e4m3, Vector<f16, 2>>},
      {"cvt.rn.satfinite.e5m2x2.f16x2", convert<e5m2, Vector<f16, 2>>},
      {"cvt.f32.f16", convert<float, f16>},
      {"cvt.f32.bf16", convert<float, bf16>},
      {"add.rn.f32", add}};
  if (!kConversions.contains(name)) FAIL("unknown instruction '", name, "'");
  return kConversions.at(name);
}

// The interpreter rounds by code of its own. A block converts each value.
HostTensor interpreted(const DeviceContext& device, const std::string& name,
                       const std::vector<u32>& a, const std::vector<u32>& b) {
  const bool takes_two = name.ends_with("x2.f32") || name.starts_with("add");
  const std::string body = absl::StrFormat(
      ".reg .b32 i, a, b; .reg .b64 x, y; mov.u32 i, %%ctaid.x; ld.param.v2.u64 {x, y}, [params];"
      "mad.wide.u32 x, i, 4, x; mad.wide.u32 y, i, 4, y; ld.global.b32 a, [x]; ld.global.b32 b, "
      "[y];"
      "%s a, a%s; st.global.b32 [x], a;",
      name, takes_two ? ", b" : "");
  const auto upload = [&](const std::vector<u32>& words) {
    return must(device.upload(must(
        HostTensor::copy_of({const_cast<u32*>(words.data()), DType::kU32, {std::ssize(words)}}))));
  };
  const std::array operands{upload(a), upload(b)};
  REQUIRE_OK(must(load_ptx(device, module_text({{.threads = 1}, 0, 16}, body)))
                 .launch(device.stream(), std::ssize(a),
                         std::array{operands[0].view().data, operands[1].view().data}));
  return must(operands[0].download());
}

}  // namespace

absl::Status replay_wgmma(const DeviceContext& device, const Record& record) {
  WgmmaChain chain{.op = op_of(record),
                   .accumulate = record.flag("scale_d"),
                   .steps = std::max(record.number("steps"), 1),
                   .a_descriptor = record.number<u64>("desc_a"),
                   .b_descriptor = record.number<u64>("desc_b"),
                   .a_step = record.number<u64>("step_a"),
                   .b_step = record.number<u64>("step_b"),
                   .smem_address = record.number("smem_addr"),
                   .smem = record.bytes("smem"),
                   .a = record.words("a"),
                   .metadata = record.words("e"),
                   .d = record.words("c")};
  chain.d.resize(kWarpgroupThreads * chain.op.d_registers(), ~0U);
  TILEPIPE_RETURN_IF_ERROR(chain.run(device));
  return compare(record, "d", bytes_of(chain.d));
}

absl::Status replay_mma(const DeviceContext& device, const Record& record) {
  const isa::MmaOp op = op_of(record);
  const std::vector<u32> a = record.words("a");
  const std::vector<u32> b = record.words("b");
  const std::vector<u32> metadata = record.words("e");
  std::vector<u32> d = record.words("c");
  TILEPIPE_RETURN_IF_ERROR(Scripted<kWarpThreads>::launch(device, [&](auto&&...) {
    const int lane = isa::lane_index();
    isa::detail::simulator().mma({.op = op,
                                  .d = &d.at(lane * op.d_registers()),
                                  .a = &a.at(lane * op.a_registers()),
                                  .b = &b.at(lane * op.b_registers()),
                                  .metadata = op.sparse ? metadata.at(lane) : 0},
                                 Site::here());
  }));
  return compare(record, "d", bytes_of(d));
}

std::vector<u32> replay_dots(const DeviceContext& device, DType type,
                             std::span<const DotProduct> dots) {
  constexpr u32 kOperandBytes = kDotsAtOnce * 32;
  const auto descriptor = [](u32 offset) {
    return isa::MatrixDescriptor::make(kFirstAddress + offset, kOperandBytes / 2, 128, 16).bits();
  };
  std::vector<u32> results;
  while (!dots.empty()) {
    const int count = static_cast<int>(std::min<size_t>(dots.size(), kDotsAtOnce));
    WgmmaChain chain{.op = {.a = type, .b = type, .n = kDotsAtOnce, .k = 32 / size_of(type)},
                     .a_descriptor = descriptor(0),
                     .b_descriptor = descriptor(kOperandBytes),
                     .smem = Bytes(2 * kOperandBytes),
                     .d = std::vector<u32>(kDotsAtOnce * kDotsAtOnce)};
    for (int i = 0; i < count; ++i) {
      place_row(chain.smem, i, type, dots[i].a);
      place_row(std::span(chain.smem).subspan(kOperandBytes), i, type, dots[i].b);
      chain.d[register_of_diagonal(i)] = dots[i].c;
    }
    REQUIRE_OK(chain.run(device));
    for (int i = 0; i < count; ++i) results.push_back(chain.d[register_of_diagonal(i)]);
    dots = dots.subspan(count);
  }
  return results;
}

absl::Status replay_cvt(const DeviceContext& device, const Record& record) {
  const std::string name = record.text("instruction");
  const Conversion conversion = conversion_named(name);
  std::vector<u32> values = record.words("a");
  std::vector<u32> second = record.words("b");
  second.resize(values.size());
  if (const absl::StatusOr<DeviceContext> ptx = DeviceContext::open("ptx:sm90"); ptx.ok())
    TILEPIPE_RETURN_IF_ERROR(
        compare(record, "out", interpreted(*ptx, name, values, second).bytes()));
  TILEPIPE_RETURN_IF_ERROR(Scripted<kWarpThreads>::launch(device, [&](auto&&...) {
    for (size_t i = isa::lane_index(); i < values.size(); i += kWarpThreads)
      values[i] = conversion(values[i], second[i]);
  }));
  return compare(record, "out", bytes_of(values));
}

}  // namespace tilepipe::testing
