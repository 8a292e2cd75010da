// The synchronous warp-level MMA (mma.sync and mma.sp), m16n8, with every operand in registers.
//
//   constexpr isa::MmaOp kOp{.a = DType::kF16, .b = DType::kF16, .k = 16};
//   d = isa::mma<kOp>(a, b, d);
#pragma once

#include <tilepipe/runtime/isa/operands.h>
#include <tilepipe/runtime/isa/ptx_text.h>
#include <tilepipe/runtime/isa/simulator.h>

namespace tilepipe::isa {
namespace detail {

constexpr Text mma_name(MmaOp op) {
  Text name = Text{} + "mma" + (op.sparse ? ".sp::ordered_metadata" : "") + ".sync.aligned.m16n8k" +
              op.k + ".row.col" + (op.saturate ? ".satfinite" : "");
  if (op.kind != MmaKind::kPlain) name = name + ".kind::" + ptx_name(op.kind);
  if (op.block_scaled()) name = name + ".block_scale.scale_vec::" + op.scales() + "X";
  name = name + op.d + op.a + op.b + op.d;
  return op.block_scaled() ? name + op.scale : name;
}

constexpr Text with_registers(Text text, const char* name, int count) {
  for (int i = 0; i < count; ++i) text = text + (i == 0 ? "{" : ",") + name + i;
  return text + "}";
}

constexpr Text mma_operand_list(MmaOp op) {
  Text list = with_registers({}, "d", op.d_registers()) + ",";
  list = with_registers(list, "a", op.a_registers()) + ",";
  list = with_registers(list, "b", op.b_registers()) + ",";
  list = with_registers(list, "d", op.d_registers());
  return op.sparse ? list + ",e," + op.selector : list;
}

template <int N> constexpr Vector<u32, 4> padded(Vector<u32, N> registers) {
  Vector<u32, 4> all{};
  for (int i = 0; i < N; ++i) all[i] = registers[i];
  return all;
}

}  // namespace detail

// a * b + c. `Accumulator` is four floats or i32, or four f16.
template <MmaOp Op, class Accumulator>
TILEPIPE_DEVICE Accumulator mma(Vector<u32, Op.a_registers()> a, Vector<u32, Op.b_registers()> b,
                                Accumulator c, u32 metadata = 0, Site site = Site::here()) {
  static_assert(Op.n == 8 && sizeof(c) == 4 * Op.d_registers(),
                "The accumulator does not fit the MMA: it is four elements of a 16 x 8 tile.");
  static_assert(!Op.block_scaled(), "This MMA has block scales: call mma_block_scaled.");
#if TILEPIPE_GPU
  // The usual MMA names its operands itself, where the others need 17 moves in their PTX.
  if constexpr (!Op.sparse && Op.d == DType::kF32 && Op.a_registers() == 4) {
    const auto sums = bit_cast<Vector<float, 4>>(c);
    Vector<float, 4> d;
    asm volatile("%14 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
                 : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(sums[0]),
                   "f"(sums[1]), "f"(sums[2]), "f"(sums[3]),
                   "C"(detail::Spelled<detail::mma_name(Op)>::kChars));
    return bit_cast<Accumulator>(d);
  } else {
    auto result = bit_cast<Vector<u32, Op.d_registers()>>(c);
    Vector<u32, 4> d = detail::padded(result);
    const Vector<u32, 4> x = detail::padded(a);
    const Vector<u32, 4> y = detail::padded(b);
    asm volatile(
        "{.reg .b32 d<4>, a<4>, b<4>, e;\n"
        "mov.b32 d0, %0; mov.b32 d1, %1; mov.b32 d2, %2; mov.b32 d3, %3;\n"
        "mov.b32 a0, %4; mov.b32 a1, %5; mov.b32 a2, %6; mov.b32 a3, %7;\n"
        "mov.b32 b0, %8; mov.b32 b1, %9; mov.b32 b2, %10; mov.b32 b3, %11; mov.b32 e, %12;\n"
        "%13 %14;\n"
        "mov.b32 %0, d0; mov.b32 %1, d1; mov.b32 %2, d2; mov.b32 %3, d3;}"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]), "r"(y[2]), "r"(y[3]),
          "r"(metadata), "C"(detail::Spelled<detail::mma_name(Op)>::kChars),
          "C"(detail::Spelled<detail::mma_operand_list(Op)>::kChars));
    TILEPIPE_UNROLL
    for (int i = 0; i < Op.d_registers(); ++i) result[i] = d[i];
    return bit_cast<Accumulator>(result);
  }
#else
  detail::simulator().mma({.op = Op, .d = &c, .a = a.values, .b = b.values, .metadata = metadata},
                          site);
  return c;
#endif
}

// SM120 only: a * b + c, with each block along K scaled. Row m of A takes its scales from lane
// 4 * (m % 8) + 2 * thread_id + m / 8, and column n of B from lane 4 * n + thread_id. Where an
// element has a byte to itself, e2m1 is in bits 2 to 5 of it, and fp6 in bits 0 to 5.
template <MmaOp Op>
TILEPIPE_DEVICE Vector<float, 4> mma_block_scaled(Vector<u32, 4> a, Vector<u32, 2> b,
                                                  Vector<float, 4> c, MmaScales a_scales,
                                                  MmaScales b_scales, Site site = Site::here()) {
  static_assert(Op.block_scaled() && Op.n == 8 && Op.a_registers() == 4 && Op.b_registers() == 2,
                "A block-scaled MMA is m16n8k32 for kMxf8f6f4, and m16n8k64 for the fp4 kinds.");
#if TILEPIPE_GPU
  asm volatile(
      "%16 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {%11, %12}, "
      "{%13}, {%14, %15};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales.word),
        "h"(static_cast<u16>(a_scales.byte_id)), "h"(static_cast<u16>(a_scales.thread_id)),
        "r"(b_scales.word), "h"(static_cast<u16>(b_scales.byte_id)),
        "h"(static_cast<u16>(b_scales.thread_id)),
        "C"(detail::Spelled<detail::mma_name(Op)>::kChars));
#else
  detail::simulator().mma(
      {.op = Op, .d = &c, .a = a.values, .b = b.values, .a_scales = a_scales, .b_scales = b_scales},
      site);
#endif
  return c;
}

}  // namespace tilepipe::isa
