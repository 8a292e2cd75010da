// mma.sync and wgmma.
#include <algorithm>
#include <charconv>
#include <cmath>

#include <tilepipe/runtime/sim/ptx/decoder.h>

namespace tilepipe::sim::ptx {
namespace {

using isa::MmaKind;
using isa::MmaOp;
using isa::detail::MmaOperands;

constexpr size_t kMaxFragment = 4;  // Registers of A or B, or of an mma's accumulator.

DType take_element(Decoder& in) {
  using enum DType;
  static const std::map<std::string_view, DType> kTypes{
      {"f32", kF32},   {"tf32", kTf32}, {"f16", kF16},     {"bf16", kBf16},  {"e4m3", kE4m3},
      {"e5m2", kE5m2}, {"e3m2", kE3m2}, {"e2m3", kE2m3},   {"e2m1", kE2m1},  {"s32", kI32},
      {"s8", kI8},     {"u8", kU8},     {"ue4m3", kUe4m3}, {"ue8m0", kUe8m0}};
  const auto found = kTypes.find(in.take_type().name);
  if (found == kTypes.end()) throw Unmodelled();
  return found->second;
}

// What both instructions have. `rows` starts the shape, as in "m64n".
MmaOp take_op(Decoder& in, std::string_view rows) {
  in.require_all({"sync", "aligned"});
  MmaOp op{.d = take_element(in), .a = take_element(in), .b = take_element(in), .n = 0, .k = 0};
  const std::string_view shape = in.take_prefixed(rows);
  const char* const k = std::from_chars(shape.begin(), shape.end(), op.n).ptr;
  if (k == shape.end() || *k != 'k' ||
      std::from_chars(k + 1, shape.end(), op.k).ptr != shape.end() || op.n < 8 || op.n > 256 ||
      op.k < 1 || op.k > 256 || op.d_registers() < 2)
    throw Unmodelled();
  op.sparse = in.take_one_of({"sp", "sp::ordered_metadata"}) >= 0;
  op.saturate = in.take("satfinite");
  return op;
}

// `word, {byte, thread}`
struct Scales {
  Scales() = default;
  explicit Scales(Decoder& in) : word(in.read()), selectors(in.read_vector(2)) {}

  isa::MmaScales of(const Context& thread) const {
    if (selectors.empty()) return {};
    return {thread.get<u32>(word), thread.get<u16>(selectors[0]), thread.get<u16>(selectors[1])};
  }

  Slot word = kTrue;
  Slots selectors;
};

// The tensor cores' f64 is a chain of fused multiply-adds along K, and needs no model of its own.
// Each register of A is an 8 x 4 block, of B a 4 x 8 one, and each pair of the sum an 8 x 8 one.
class F64Mma {
 public:
  explicit F64Mma(Decoder& in) {
    in.require_all({"sync", "aligned", "row", "col", "f64", "f64", "f64", "f64"});
    in.take("rn");
    const int shape = in.require_one_of({"m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"});
    bands_ = shape == 0 ? 1 : 2;
    const size_t steps = size_t{1} << std::max(shape - 1, 0);
    d_ = in.write_vector(2 * bands_);
    a_ = in.read_vector(bands_ * steps);
    b_ = in.read_vector(steps);
    c_ = in.read_vector(2 * bands_);
    all_lanes_ = in.symbols().constant(kAllLanes);
  }

  void operator()(Context& thread) const {
    const auto row = static_cast<size_t>(thread.lane()) / 4;
    const auto col = static_cast<size_t>(thread.lane()) % 4 * 2;
    std::array<double, kMaxFragment> sums{};
    for (size_t i = 0; i < c_.size(); ++i) sums[i] = thread.get<double>(c_[i]);
    for (size_t step = 0; step < b_.size(); ++step) {
      const Lanes b = of_all_lanes(thread, b_[step]);
      for (size_t band = 0; band < bands_; ++band) {
        const Lanes a = of_all_lanes(thread, a_[step * bands_ + band]);
        for (size_t i = 0; i < 2; ++i) {
          double& sum = sums[2 * band + i];
          for (size_t k = 0; k < 4; ++k) sum = std::fma(a[4 * row + k], b[4 * (col + i) + k], sum);
        }
      }
    }
    for (size_t i = 0; i < d_.size(); ++i) thread.set(d_[i], sums[i]);
    if (thread.lane() != 0) return;
    thread.machine().with_units([&](Hardware& units) {
      Core& core = units.core;
      if (core.profile == nullptr) return;
      core.profiler->add_mma(core.current().at(thread.site()),
                             {.k = 4 * static_cast<int>(b_.size())}, 8 * static_cast<int>(bands_));
    });
  }

 private:
  using Lanes = std::array<double, kWarpThreads>;

  Lanes of_all_lanes(Context& thread, Slot slot) const {
    constexpr int kOperation = -1;  // Unlike that of any other instruction.
    const Exchange& met = thread.exchange(all_lanes_, kOperation, thread.get<u64>(slot));
    if (met.lanes != kAllLanes)
      thread.fail(ReportKind::kDivergentCollective, "an MMA needs all 32 lanes of its warp");
    return bit_cast<Lanes>(met.values);
  }

  size_t bands_ = 1;  // Of eight rows.
  Slots d_, a_, b_, c_;
  Slot all_lanes_ = kTrue;
};

void decode_mma(Decoder& in) {
  if (in.statement().opcode.find(".f64") != std::string_view::npos) return in.execute(F64Mma(in));
  MmaOp op = take_op(in, "m16n");
  in.require_all({"row", "col"});
  op.kind = static_cast<MmaKind>(
      1 + in.take_one_of({"kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"}));
  if (take_element(in) != op.d || op.n != 8 || std::cmp_greater(op.a_registers(), kMaxFragment) ||
      std::cmp_greater(op.b_registers(), kMaxFragment))
    throw Unmodelled();
  if (op.block_scaled()) {
    in.require("block_scale");
    op.scale = take_element(in);
    op.short_blocks =
        op.kind == MmaKind::kMxf4nvf4 && op.scale == DType::kUe8m0 && in.take("scale_vec::4X");
    in.take("scale_vec::" + std::to_string(op.scales()) + "X");
  }
  const Slots d = in.write_vector(op.d_registers());
  const Slots a = in.read_vector(op.a_registers());
  const Slots b = in.read_vector(op.b_registers());
  const Slots c = in.read_vector(op.d_registers());
  const Slot metadata = op.sparse ? in.read() : in.symbols().constant(0);
  if (op.sparse) op.selector = in.immediate();
  const Scales a_scales = op.block_scaled() ? Scales(in) : Scales();
  const Scales b_scales = op.block_scaled() ? Scales(in) : Scales();
  in.execute([=](Context& thread) {
    std::array<u32, kMaxFragment> x{};
    std::array<u32, kMaxFragment> y{};
    std::array<u32, kMaxFragment> sum{};
    thread.gather(a, x.data());
    thread.gather(b, y.data());
    thread.gather(c, sum.data());
    thread.machine().mma({.op = op,
                          .d = sum.data(),
                          .a = x.data(),
                          .b = y.data(),
                          .metadata = thread.get<u32>(metadata),
                          .a_scales = a_scales.of(thread),
                          .b_scales = b_scales.of(thread)},
                         thread.site());
    thread.scatter(sum.data(), d);
  });
}

void wait_for_wgmma(Context& thread, int pending) {
  thread.machine().wgmma_wait(pending, thread.site());
  thread.accumulators.retire();
}

void take_signs_and_transposes(Decoder& in, MmaOp& op, bool a_in_registers) {
  if (!is_float(op.a)) return;
  op.negate_a = in.immediate() < 0;
  op.negate_b = in.immediate() < 0;
  if (size_of(op.a) != 2) return;
  op.transpose_a = !a_in_registers && in.immediate() != 0;
  op.transpose_b = in.immediate() != 0;
}

void decode_wgmma_product(Decoder& in) {
  MmaOp op = take_op(in, "m64n");
  const Slots d = in.write_vector(op.d_registers());
  const bool a_in_registers = in.peek().kind == Operand::Kind::kVector;
  const Slots a = in.read_vector(a_in_registers ? kMaxFragment : 1);
  const Slot b = in.read();
  const Slot metadata = op.sparse ? in.read() : in.symbols().constant(0);
  if (op.sparse) op.selector = in.immediate();
  const Slot accumulate = in.read();
  take_signs_and_transposes(in, op, a_in_registers);
  if (in.details().writes.size() != d.size() || d.size() > Accumulators::kMaxRegisters)
    throw Unmodelled();
  in.details().is_wgmma = true;
  // Without optimisation the sums go to local memory at once, and ptxas makes each MMA wait.
  const bool serialized = in.symbols().layout().program().syntax->debug;
  in.execute([=](Context& thread) {
    std::array<u32, kMaxFragment> fragment{};
    thread.gather(a, fragment.data());
    MmaOperands operands{.op = op,
                         .a = a_in_registers ? fragment.data() : nullptr,
                         .a_descriptor = a_in_registers ? 0 : thread.get<u64>(a[0]),
                         .b_descriptor = thread.get<u64>(b),
                         .metadata = thread.get<u32>(metadata),
                         .accumulate = thread.get<bool>(accumulate)};
    if (serialized) thread.accumulators.fence();
    thread.accumulators.issue(thread, d, operands);
    thread.machine().wgmma(operands, thread.site());
    if (!serialized) return;
    thread.machine().wgmma_commit(thread.site());
    wait_for_wgmma(thread, 0);
  });
}

void decode_wgmma(Decoder& in) {
  if (in.take("mma_async")) return decode_wgmma_product(in);
  in.require_all({"sync", "aligned"});
  if (in.take("commit_group"))
    return in.execute([](Context& thread) { thread.machine().wgmma_commit(thread.site()); });
  if (in.take("wait_group"))
    return in.execute(
        [pending = in.immediate()](Context& thread) { wait_for_wgmma(thread, pending); });
  in.require("fence");
  in.execute([](Context& thread) {
    thread.accumulators.fence();
    thread.machine().wgmma_fence(thread.site());
  });
}

constexpr auto kMmaInstructions =
    std::to_array<Mnemonic>({{"mma", decode_mma}, {"wgmma", decode_wgmma}});

}  // namespace

std::span<const Mnemonic> mma_instructions() { return kMmaInstructions; }

}  // namespace tilepipe::sim::ptx
