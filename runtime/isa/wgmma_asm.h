// The `asm` statements of wgmma, one set for each number of accumulator registers, since PTX needs
// every register spelled out. Use wgmma.h.
#pragma once

#include <tilepipe/runtime/isa/backend.h>

#if TILEPIPE_GPU
namespace tilepipe::isa::detail {

// `Name` is the instruction, and `Tail` its operands after B, which may use `add` and `metadata`.
// `Head` begins the line that sets `metadata`, or makes a comment of it.
template <int Count> struct WgmmaAsm;

// clang-format off
#define TILEPIPE_LIST2 "%0,%1"
#define TILEPIPE_REGS2(C) C(d[0]), C(d[1])
#define TILEPIPE_FOUR(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3])
#define TILEPIPE_LIST4 TILEPIPE_LIST2 ",%2,%3"
#define TILEPIPE_REGS4(C) TILEPIPE_FOUR(C, 0)
#define TILEPIPE_LIST8 TILEPIPE_LIST4 ",%4,%5,%6,%7"
#define TILEPIPE_REGS8(C) TILEPIPE_REGS4(C), TILEPIPE_FOUR(C, 4)
#define TILEPIPE_LIST12 TILEPIPE_LIST8 ",%8,%9,%10,%11"
#define TILEPIPE_REGS12(C) TILEPIPE_REGS8(C), TILEPIPE_FOUR(C, 8)
#define TILEPIPE_LIST16 TILEPIPE_LIST12 ",%12,%13,%14,%15"
#define TILEPIPE_REGS16(C) TILEPIPE_REGS12(C), TILEPIPE_FOUR(C, 12)
#define TILEPIPE_LIST20 TILEPIPE_LIST16 ",%16,%17,%18,%19"
#define TILEPIPE_REGS20(C) TILEPIPE_REGS16(C), TILEPIPE_FOUR(C, 16)
#define TILEPIPE_LIST24 TILEPIPE_LIST20 ",%20,%21,%22,%23"
#define TILEPIPE_REGS24(C) TILEPIPE_REGS20(C), TILEPIPE_FOUR(C, 20)
#define TILEPIPE_LIST28 TILEPIPE_LIST24 ",%24,%25,%26,%27"
#define TILEPIPE_REGS28(C) TILEPIPE_REGS24(C), TILEPIPE_FOUR(C, 24)
#define TILEPIPE_LIST32 TILEPIPE_LIST28 ",%28,%29,%30,%31"
#define TILEPIPE_REGS32(C) TILEPIPE_REGS28(C), TILEPIPE_FOUR(C, 28)
#define TILEPIPE_LIST36 TILEPIPE_LIST32 ",%32,%33,%34,%35"
#define TILEPIPE_REGS36(C) TILEPIPE_REGS32(C), TILEPIPE_FOUR(C, 32)
#define TILEPIPE_LIST40 TILEPIPE_LIST36 ",%36,%37,%38,%39"
#define TILEPIPE_REGS40(C) TILEPIPE_REGS36(C), TILEPIPE_FOUR(C, 36)
#define TILEPIPE_LIST44 TILEPIPE_LIST40 ",%40,%41,%42,%43"
#define TILEPIPE_REGS44(C) TILEPIPE_REGS40(C), TILEPIPE_FOUR(C, 40)
#define TILEPIPE_LIST48 TILEPIPE_LIST44 ",%44,%45,%46,%47"
#define TILEPIPE_REGS48(C) TILEPIPE_REGS44(C), TILEPIPE_FOUR(C, 44)
#define TILEPIPE_LIST52 TILEPIPE_LIST48 ",%48,%49,%50,%51"
#define TILEPIPE_REGS52(C) TILEPIPE_REGS48(C), TILEPIPE_FOUR(C, 48)
#define TILEPIPE_LIST56 TILEPIPE_LIST52 ",%52,%53,%54,%55"
#define TILEPIPE_REGS56(C) TILEPIPE_REGS52(C), TILEPIPE_FOUR(C, 52)
#define TILEPIPE_LIST60 TILEPIPE_LIST56 ",%56,%57,%58,%59"
#define TILEPIPE_REGS60(C) TILEPIPE_REGS56(C), TILEPIPE_FOUR(C, 56)
#define TILEPIPE_LIST64 TILEPIPE_LIST60 ",%60,%61,%62,%63"
#define TILEPIPE_REGS64(C) TILEPIPE_REGS60(C), TILEPIPE_FOUR(C, 60)
#define TILEPIPE_LIST68 TILEPIPE_LIST64 ",%64,%65,%66,%67"
#define TILEPIPE_REGS68(C) TILEPIPE_REGS64(C), TILEPIPE_FOUR(C, 64)
#define TILEPIPE_LIST72 TILEPIPE_LIST68 ",%68,%69,%70,%71"
#define TILEPIPE_REGS72(C) TILEPIPE_REGS68(C), TILEPIPE_FOUR(C, 68)
#define TILEPIPE_LIST76 TILEPIPE_LIST72 ",%72,%73,%74,%75"
#define TILEPIPE_REGS76(C) TILEPIPE_REGS72(C), TILEPIPE_FOUR(C, 72)
#define TILEPIPE_LIST80 TILEPIPE_LIST76 ",%76,%77,%78,%79"
#define TILEPIPE_REGS80(C) TILEPIPE_REGS76(C), TILEPIPE_FOUR(C, 76)
#define TILEPIPE_LIST84 TILEPIPE_LIST80 ",%80,%81,%82,%83"
#define TILEPIPE_REGS84(C) TILEPIPE_REGS80(C), TILEPIPE_FOUR(C, 80)
#define TILEPIPE_LIST88 TILEPIPE_LIST84 ",%84,%85,%86,%87"
#define TILEPIPE_REGS88(C) TILEPIPE_REGS84(C), TILEPIPE_FOUR(C, 84)
#define TILEPIPE_LIST92 TILEPIPE_LIST88 ",%88,%89,%90,%91"
#define TILEPIPE_REGS92(C) TILEPIPE_REGS88(C), TILEPIPE_FOUR(C, 88)
#define TILEPIPE_LIST96 TILEPIPE_LIST92 ",%92,%93,%94,%95"
#define TILEPIPE_REGS96(C) TILEPIPE_REGS92(C), TILEPIPE_FOUR(C, 92)
#define TILEPIPE_LIST100 TILEPIPE_LIST96 ",%96,%97,%98,%99"
#define TILEPIPE_REGS100(C) TILEPIPE_REGS96(C), TILEPIPE_FOUR(C, 96)
#define TILEPIPE_LIST104 TILEPIPE_LIST100 ",%100,%101,%102,%103"
#define TILEPIPE_REGS104(C) TILEPIPE_REGS100(C), TILEPIPE_FOUR(C, 100)
#define TILEPIPE_LIST108 TILEPIPE_LIST104 ",%104,%105,%106,%107"
#define TILEPIPE_REGS108(C) TILEPIPE_REGS104(C), TILEPIPE_FOUR(C, 104)
#define TILEPIPE_LIST112 TILEPIPE_LIST108 ",%108,%109,%110,%111"
#define TILEPIPE_REGS112(C) TILEPIPE_REGS108(C), TILEPIPE_FOUR(C, 108)
#define TILEPIPE_LIST116 TILEPIPE_LIST112 ",%112,%113,%114,%115"
#define TILEPIPE_REGS116(C) TILEPIPE_REGS112(C), TILEPIPE_FOUR(C, 112)
#define TILEPIPE_LIST120 TILEPIPE_LIST116 ",%116,%117,%118,%119"
#define TILEPIPE_REGS120(C) TILEPIPE_REGS116(C), TILEPIPE_FOUR(C, 116)
#define TILEPIPE_LIST124 TILEPIPE_LIST120 ",%120,%121,%122,%123"
#define TILEPIPE_REGS124(C) TILEPIPE_REGS120(C), TILEPIPE_FOUR(C, 120)
#define TILEPIPE_LIST128 TILEPIPE_LIST124 ",%124,%125,%126,%127"
#define TILEPIPE_REGS128(C) TILEPIPE_REGS124(C), TILEPIPE_FOUR(C, 124)
// f16 accumulators take N / 4 registers, which needs the counts between those above.
#define TILEPIPE_LIST6 TILEPIPE_LIST4 ",%4,%5"
#define TILEPIPE_REGS6(C) TILEPIPE_REGS4(C), C(d[4]), C(d[5])
#define TILEPIPE_LIST10 TILEPIPE_LIST8 ",%8,%9"
#define TILEPIPE_REGS10(C) TILEPIPE_REGS8(C), C(d[8]), C(d[9])
#define TILEPIPE_LIST14 TILEPIPE_LIST12 ",%12,%13"
#define TILEPIPE_REGS14(C) TILEPIPE_REGS12(C), C(d[12]), C(d[13])
#define TILEPIPE_LIST18 TILEPIPE_LIST16 ",%16,%17"
#define TILEPIPE_REGS18(C) TILEPIPE_REGS16(C), C(d[16]), C(d[17])
#define TILEPIPE_LIST22 TILEPIPE_LIST20 ",%20,%21"
#define TILEPIPE_REGS22(C) TILEPIPE_REGS20(C), C(d[20]), C(d[21])
#define TILEPIPE_LIST26 TILEPIPE_LIST24 ",%24,%25"
#define TILEPIPE_REGS26(C) TILEPIPE_REGS24(C), C(d[24]), C(d[25])
#define TILEPIPE_LIST30 TILEPIPE_LIST28 ",%28,%29"
#define TILEPIPE_REGS30(C) TILEPIPE_REGS28(C), C(d[28]), C(d[29])
#define TILEPIPE_LIST34 TILEPIPE_LIST32 ",%32,%33"
#define TILEPIPE_REGS34(C) TILEPIPE_REGS32(C), C(d[32]), C(d[33])
#define TILEPIPE_LIST38 TILEPIPE_LIST36 ",%36,%37"
#define TILEPIPE_REGS38(C) TILEPIPE_REGS36(C), C(d[36]), C(d[37])
#define TILEPIPE_LIST42 TILEPIPE_LIST40 ",%40,%41"
#define TILEPIPE_REGS42(C) TILEPIPE_REGS40(C), C(d[40]), C(d[41])
#define TILEPIPE_LIST46 TILEPIPE_LIST44 ",%44,%45"
#define TILEPIPE_REGS46(C) TILEPIPE_REGS44(C), C(d[44]), C(d[45])
#define TILEPIPE_LIST50 TILEPIPE_LIST48 ",%48,%49"
#define TILEPIPE_REGS50(C) TILEPIPE_REGS48(C), C(d[48]), C(d[49])
#define TILEPIPE_LIST54 TILEPIPE_LIST52 ",%52,%53"
#define TILEPIPE_REGS54(C) TILEPIPE_REGS52(C), C(d[52]), C(d[53])
#define TILEPIPE_LIST58 TILEPIPE_LIST56 ",%56,%57"
#define TILEPIPE_REGS58(C) TILEPIPE_REGS56(C), C(d[56]), C(d[57])
#define TILEPIPE_LIST62 TILEPIPE_LIST60 ",%60,%61"
#define TILEPIPE_REGS62(C) TILEPIPE_REGS60(C), C(d[60]), C(d[61])

// N is the count, which is also the number of the first operand after the accumulators. The other
// arguments number the operands that follow it.
#define TILEPIPE_WGMMA_ASM(N, C, TAIL, ADD, HEAD, METADATA, B_LOW, B_HIGH, SET_A, A, ...)          \
  asm volatile("{.reg .pred add; .reg .b32 metadata; .reg .b64 a, b;\n"                            \
               "%" #HEAD " %" #METADATA ";\n"                                                      \
               "setp.ne.b32 add, %" #ADD ", 0; mov.b64 b, {%" #B_LOW ", %" #B_HIGH "};" SET_A "\n" \
               "%" #N " {" TILEPIPE_LIST##N "}, " A ", b, %" #TAIL ";}"                            \
               : TILEPIPE_REGS##N(C)                                                               \
               : "C"(Name::kChars), "C"(Tail::kChars), "r"(add), "C"(Head::kChars), "r"(metadata), \
                 "r"(b.low), "r"(b.high), __VA_ARGS__)
#define TILEPIPE_OVERLOADS(N, T, C, TAIL, ADD, HEAD, METADATA, B_LOW, B_HIGH, A0, A1, A2, A3)      \
  template <class Head, class Name, class Tail, class Descriptor>                                  \
  TILEPIPE_DEVICE static void issue(T (&d)[N], Descriptor a, Descriptor b, int add, u32 metadata) {\
    TILEPIPE_WGMMA_ASM(N, C, TAIL, ADD, HEAD, METADATA, B_LOW, B_HIGH,                             \
           "mov.b64 a, {%" #A0 ", %" #A1 "};", "a", "r"(a.low), "r"(a.high));                      \
  }                                                                                                \
  template <class Head, class Name, class Tail, class Descriptor>                                  \
  TILEPIPE_DEVICE static void issue(T (&d)[N], const u32* a, Descriptor b, int add, u32 metadata) {\
    TILEPIPE_WGMMA_ASM(N, C, TAIL, ADD, HEAD, METADATA, B_LOW, B_HIGH,                             \
           "", "{%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));\
  }
#define TILEPIPE_WGMMA(N, ...)                                                                     \
  template <> struct WgmmaAsm<N> {                                                                 \
    TILEPIPE_OVERLOADS(N, float, "+f", __VA_ARGS__)                                                \
    TILEPIPE_OVERLOADS(N, u32, "+r", __VA_ARGS__)                                                  \
  };

TILEPIPE_WGMMA(2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12)
TILEPIPE_WGMMA(4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14)
TILEPIPE_WGMMA(6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16)
TILEPIPE_WGMMA(8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18)
TILEPIPE_WGMMA(10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20)
TILEPIPE_WGMMA(12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22)
TILEPIPE_WGMMA(14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24)
TILEPIPE_WGMMA(16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26)
TILEPIPE_WGMMA(18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28)
TILEPIPE_WGMMA(20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30)
TILEPIPE_WGMMA(22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32)
TILEPIPE_WGMMA(24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34)
TILEPIPE_WGMMA(26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36)
TILEPIPE_WGMMA(28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38)
TILEPIPE_WGMMA(30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40)
TILEPIPE_WGMMA(32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42)
TILEPIPE_WGMMA(34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44)
TILEPIPE_WGMMA(36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46)
TILEPIPE_WGMMA(38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48)
TILEPIPE_WGMMA(40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50)
TILEPIPE_WGMMA(42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52)
TILEPIPE_WGMMA(44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54)
TILEPIPE_WGMMA(46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56)
TILEPIPE_WGMMA(48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58)
TILEPIPE_WGMMA(50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60)
TILEPIPE_WGMMA(52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62)
TILEPIPE_WGMMA(54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64)
TILEPIPE_WGMMA(56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66)
TILEPIPE_WGMMA(58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68)
TILEPIPE_WGMMA(60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70)
TILEPIPE_WGMMA(62, 63, 64, 65, 66, 67, 68, 69, 70, 71, 72)
TILEPIPE_WGMMA(64, 65, 66, 67, 68, 69, 70, 71, 72, 73, 74)
TILEPIPE_WGMMA(68, 69, 70, 71, 72, 73, 74, 75, 76, 77, 78)
TILEPIPE_WGMMA(72, 73, 74, 75, 76, 77, 78, 79, 80, 81, 82)
TILEPIPE_WGMMA(76, 77, 78, 79, 80, 81, 82, 83, 84, 85, 86)
TILEPIPE_WGMMA(80, 81, 82, 83, 84, 85, 86, 87, 88, 89, 90)
TILEPIPE_WGMMA(84, 85, 86, 87, 88, 89, 90, 91, 92, 93, 94)
TILEPIPE_WGMMA(88, 89, 90, 91, 92, 93, 94, 95, 96, 97, 98)
TILEPIPE_WGMMA(92, 93, 94, 95, 96, 97, 98, 99, 100, 101, 102)
TILEPIPE_WGMMA(96, 97, 98, 99, 100, 101, 102, 103, 104, 105, 106)
TILEPIPE_WGMMA(100, 101, 102, 103, 104, 105, 106, 107, 108, 109, 110)
TILEPIPE_WGMMA(104, 105, 106, 107, 108, 109, 110, 111, 112, 113, 114)
TILEPIPE_WGMMA(108, 109, 110, 111, 112, 113, 114, 115, 116, 117, 118)
TILEPIPE_WGMMA(112, 113, 114, 115, 116, 117, 118, 119, 120, 121, 122)
TILEPIPE_WGMMA(116, 117, 118, 119, 120, 121, 122, 123, 124, 125, 126)
TILEPIPE_WGMMA(120, 121, 122, 123, 124, 125, 126, 127, 128, 129, 130)
TILEPIPE_WGMMA(124, 125, 126, 127, 128, 129, 130, 131, 132, 133, 134)
TILEPIPE_WGMMA(128, 129, 130, 131, 132, 133, 134, 135, 136, 137, 138)
// clang-format on

}  // namespace tilepipe::isa::detail
#endif
