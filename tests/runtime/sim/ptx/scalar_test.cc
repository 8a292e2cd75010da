// The scalar forms and the syntax that only other compilers and hand-written PTX have.
#include <tilepipe/runtime/device/ptx_kernel.h>

#include "tests/support/ptx.h"

namespace tilepipe::testing {
namespace {

// What each thread leaves in `d`, or in `r` if it never writes that.
absl::StatusOr<std::vector<u64>> results_of(const DeviceContext& device, const std::string& body,
                                            int threads = 1, const std::string& top = "") {
  const std::string text =
      ".version 8.8 .target sm_90 .address_size 64\n" + top +
      ".entry f(.param .u64 results) { .reg .b32 r, s, t; .reg .b64 d, e, out; .reg .b16 h, g; "
      ".reg .pred p, q; mov.u32 t, %tid.x; mov.u32 r, 0; mov.u64 d, 0;\n" +
      body +
      "\nmad.wide.u32 d, r, 1, d; ld.param.u64 out, [results]; mad.wide.u32 out, t, 8, out; "
      "st.global.b64 [out], d; }";
  TILEPIPE_ASSIGN_OR_RETURN(const PtxKernel kernel, PtxKernel::load(device, text, "f"));
  std::vector<u64> results(threads);
  const DeviceBuffer buffer = must(device.allocate(threads * sizeof(u64)));
  TILEPIPE_RETURN_IF_ERROR(
      kernel.launch(device.stream(), {.block = {threads}, .shared_bytes = 200}, {buffer}));
  REQUIRE_OK(device.read({reinterpret_cast<u8*>(results.data()), buffer.size()}, buffer.data()));
  return results;
}

void check_results(const std::vector<std::pair<std::string, u64>>& cases) {
  const DeviceContext device = interpreter();
  for (const auto& each : cases) {
    INFO(each.first);
    CHECK_EQ(must(results_of(device, each.first))[0], each.second);
  }
}

TEST_CASE("saturating, packed and 24-bit integers") {
  check_results({{"add.sat.s32 r, 0x7fffffff, 1;", 0x7fffffff},
                 {"sub.sat.s32 r, 0x80000000, 1;", 0x80000000},
                 {"mad.hi.sat.s32 r, 0x40000000, 8, 0x7ffffffe;", 0x7fffffff},
                 {"add.u16x2 r, 0x0001ffff, 0x00020002;", 0x00030001},
                 {"min.u16x2 r, 0x8000ffff, 0x00010002;", 0x00010002},
                 {"min.s16x2 r, 0x80000003, 0x00010002;", 0x80000002},
                 {"max.s16x2.relu r, 0x80000003, 0xffff0002;", 3},
                 {"mul24.lo.s32 r, 0x12ffffff, 3;", 0xfffffffd},
                 {"mul24.hi.u32 r, 0xffffff, 0x10000;", 0xffffff},
                 {"mad24.lo.u32 r, 0x01000002, 3, 4;", 10},
                 {"mad24.hi.sat.s32 r, 0x400000, 0x400000, 0x7fffffff;", 0x7fffffff},
                 {"sad.s32 r, -3, 4, 10;", 17},
                 {"sad.u32 r, 4, 9, 0;", 5}});
}

TEST_CASE("bits are found, permuted by modes and packed") {
  check_results(
      {{"fns.b32 r, 0xaaaaaaaa, 3, 1;", 3},
       {"fns.b32 r, 0xaaaaaaaa, 2, 3;", 7},
       {"fns.b32 r, 0xaaaaaaaa, 2, -1;", 1},
       {"fns.b32 r, 0xaaaaaaaa, 2, -2;", 0xffffffff},
       {"fns.b32 r, 0xaaaaaaaa, 2, 0;", 0xffffffff},
       {"cnot.b32 r, 0; cnot.b32 s, 8; add.u32 r, r, s;", 1},
       {"prmt.b32.f4e r, 0x33221100, 0x77665544, 5;", 0x44332211},
       {"prmt.b32.b4e r, 0x33221100, 0x77665544, 0;", 0x55667700},
       {"prmt.b32.rc8 r, 0x33221100, 0, 2;", 0x22222222},
       {"prmt.b32.ecl r, 0x33221100, 0, 1;", 0x33221111},
       {"prmt.b32.ecr r, 0x33221100, 0, 2;", 0x22221100},
       {"prmt.b32.rc16 r, 0x33221100, 0, 3;", 0x33223322},
       {"setp.ne.u32 q, 0, 0; lop3.or.b32 r|p, 6, 3, 7, 0x80, q; @p add.u32 r, r, 8;", 10},
       {"setp.ne.u32 q, 0, 0; lop3.and.b32 _|p, 6, 3, 7, 0x80, q; selp.u32 r, 1, 2, p;", 2},
       {"cvt.pack.sat.s16.s32 r, -40000, 5;", 0x80000005},
       {"cvt.pack.sat.u8.s32.b32 r, 300, -1, 0x1234;", 0x1234ff00},
       {"cvt.pack.sat.s4.s32.b32 r, 9, -9, 1;", 0x178}});
}

TEST_CASE("comparisons give values, pairs and classes") {
  check_results(
      {{"set.lt.u32.s32 r, -1, 0;", 0xffffffff},
       {"set.lt.f32.u32 r, 0, -1;", 0x3f800000},
       {"set.gtu.s32.f64 r, 0d7ff8000000000000, 1.0;", 0xffffffff},
       {"setp.eq.u32 p, 0, 0; set.eq.and.u32.f32 r, 1.0, 1.0, !p;", 0},
       {"mov.b32 s, 0x3c004000; set.gt.f16x2.f16x2 r, s, 0x3e003e00;", 0x00003c00},
       {"mov.b32 s, 0x3f804000; set.lt.u32.bf16x2 r, s, 0x3fc03fc0;", 0xffff0000},
       {"set.ge.bf16.f32 h, 2.0, 1.0; cvt.u32.u16 r, h;", 0x3f80},
       {"setp.gt.f16x2 p|q, 0x3c004000, 0x3e003e00; selp.u32 r, 1, 0, p; @q add.u32 r, r, 2;", 1},
       {"slct.u32.s32 r, 1, 2, -1;", 2},
       {"slct.u32.f32 r, 1, 2, 0f80000001;", 2},
       {"slct.ftz.u32.f32 r, 1, 2, 0f80000001;", 1},
       {"slct.f64.f32 d, 1.0, 2.0, 0f7fc00000;", 0x4000000000000000},
       {"testp.subnormal.f32 p, 0f00000001; selp.u32 r, 1, 0, p;", 1},
       {"testp.normal.f64 p, 0.0; selp.u32 r, 1, 0, p;", 1},
       {"testp.finite.f32 p, 0f7f800000; selp.u32 r, 1, 0, p;", 0},
       {"testp.infinite.f32 p, 0fff800000; selp.u32 r, 1, 0, p;", 1},
       {"testp.number.f32 p, 0f7fc00000; selp.u32 r, 1, 0, p;", 0},
       {"testp.notanumber.f32 p, 0f7fc00000; selp.u32 r, 1, 0, p;", 1}});
}

TEST_CASE("f64 rounds in each direction, and narrow floats join f32") {
  check_results({{"add.rp.f64 d, 1.0, 1e-30;", 0x3ff0000000000001},
                 {"sub.rz.f64 d, 1.0, 1e-30;", 0x3fefffffffffffff},
                 {"mul.rp.f64 d, 0d3ff0000000000001, 0d3ff0000000000001;", 0x3ff0000000000003},
                 {"fma.rm.f64 d, 1e-20, -1e-20, 1.0;", 0x3fefffffffffffff},
                 {"div.rp.f64 d, 1.0, 3.0;", 0x3fd5555555555556},
                 {"rcp.rp.f64 d, 3.0;", 0x3fd5555555555556},
                 {"sqrt.rz.f64 d, 2.0;", 0x3ff6a09e667f3bcc},
                 {"add.rp.f64 e, 1.0, 1e-30; add.f64 d, 1.0, 1e-30;", 0x3ff0000000000000},
                 {"cvt.rz.f64.u64 d, -1;", 0x43efffffffffffff},
                 {"cvt.rm.f64.s64 d, -0x20000000000001;", 0xc340000000000001},
                 {"cvt.rp.f64.s64 d, -0x20000000000001;", 0xc340000000000000},
                 {"mov.b16 h, 0x3e00; sub.f32.f16 r, h, 0.25;", 0x3fa00000},
                 {"mov.b16 h, 0x3f81; fma.rn.f32.bf16 r, h, h, -1.0;", 0x3c808000},
                 {"max.xorsign.abs.f32 r, -3.0, 2.0;", 0xc0400000},
                 {"min.xorsign.abs.bf16x2 r, 0xc000c000, 0xbf803f80;", 0x3f80bf80}});
}

TEST_CASE("stochastic rounding goes away from zero when its bits carry") {
  check_results({{"cvt.rs.bf16x2.f32 r, 0f3f804000, 0fbf804000, 0xbfffc000;", 0x3f80bf81},
                 {"cvt.rs.f16x2.f32 r, 0f3f800800, 0f3f800800, 0x180017ff;", 0x3c013c00},
                 {"cvt.rs.f16x2.f32 r, 1.0, 65520.0, 0x1fff1000;", 0x3c007c00},
                 {"cvt.rs.relu.satfinite.f16x2.f32 r, -1.1, 65520.0, 0x1fff1000;", 0x7bff}});
}

TEST_CASE("constant expressions, attributes and the rarer special registers") {
  check_results(
      {{"mov.u32 r, 2 + 3 * 4 - 1;", 13},
       {"mov.u32 r, (1 << 4 | 3) & ~1 ^ 8;", 26},
       {"mov.u64 d, -8 / 3 >> 1;", ~u64{0}},
       {"mov.u64 d, -8U >> 60;", 15},
       {"mov.u32 r, 17 % 5;", 2},
       {".local .b32 x[2 * 2]; st.local.u32 [x + 3 * 4], 7; ld.local.u32 r, [x+16-4];", 7},
       {"mov.u32 r, %total_smem_size;", 256},
       {"mov.u32 r, %nwarpid;", 64},
       {"mov.u32 r, %clock_hi;", 0},
       {"mov.u32 r, %globaltimer_lo; mov.u32 s, %globaltimer_hi; mov.b64 e, {r, s}; "
        "mov.u64 out, %globaltimer; set.le.u32.u64 r, e, out;",
        0xffffffff}});
  const DeviceContext device = interpreter();
  CHECK_EQ(must(results_of(device, "ld.global.u32 r, [x];", 1,
                           ".global .attribute(.managed) .align 4 .u32 x = 6 * 7;"))[0],
           42);
  CHECK_REFUSED(results_of(device, "mov.u32 r, 1 / (2 - 2);"), "line 3 of the PTX: a constant");
  CHECK_REFUSED(results_of(device, "mov.f32 r, 1.5 + 1;"), "only integers are taken");
}

TEST_CASE("redux orders floats, and passes over a NaN unless it is asked not to") {
  const DeviceContext device = interpreter({.sms = 1}, "sm100");
  // The lanes have -20 to 11, but for a NaN in lane 3.
  const auto reduced = [&](const std::string& how, const std::string& mask = "-1") {
    return must(results_of(device,
                           "sub.s32 s, t, 20; cvt.rn.f32.s32 s, s; setp.eq.u32 p, t, 3;"
                           "@p mov.b32 s, 0xffc00000; redux.sync." +
                               how + ".f32 r, s, " + mask + ";",
                           32))[3];
  };
  CHECK_EQ(reduced("max"), bit_cast<u32>(11.0F));
  CHECK_EQ(reduced("min"), bit_cast<u32>(-20.0F));
  CHECK_EQ(reduced("max.abs"), bit_cast<u32>(20.0F));
  CHECK_EQ(reduced("min.NaN"), 0x7fffffff);
  CHECK_EQ(reduced("max.NaN"), 0x7fffffff);
  CHECK_EQ(reduced("max", "%lanemask_eq"), 0x7fffffff);
}

TEST_CASE("mma.sync multiplies f64 in each shape") {
  const DeviceContext device = interpreter({.sms = 1, .profile = true});
  for (const auto& [m, k] : {std::pair{8, 4}, {16, 4}, {16, 8}, {16, 16}}) {
    // A[row][i] is 100 row + i, and B[i][col] is i + 7 col, placed as the PTX ISA draws them.
    std::string body =
        ".reg .f64 a<8>, b<4>, c<4>; .reg .b32 quad, place, n;"
        "shr.u32 quad, t, 2; and.b32 place, t, 3;";
    const auto fill = [&](char name, int count, int step, auto offset) {
      std::vector<std::string> names;
      for (int i = 0; i < count; ++i) {
        names.push_back(name + std::to_string(i));
        body += absl::StrFormat(
            "mad.lo.u32 n, quad, %d, place; add.u32 n, n, %d; "
            "cvt.rn.f64.u32 %s, n;",
            step, offset(i), names.back());
      }
      return "{" + absl::StrJoin(names, ",") + "}";
    };
    const int bands = m / 8;
    const auto a =
        fill('a', bands * k / 4, 100, [&](int i) { return 800 * (i % bands) + 4 * (i / bands); });
    const auto b = fill('b', k / 4, 7, [](int i) { return 4 * i; });
    const auto c = fill('c', 2 * bands, 0, [](int i) { return i; });
    body += absl::StrFormat("mma.sync.aligned.m%dn8k%d.row.col.f64.f64.f64.f64 %s, %s, %s, %s;", m,
                            k, c, a, b, c);
    for (int i = 0; i < 2 * bands; ++i) {
      const std::vector<u64> sums =
          must(results_of(device, absl::StrFormat("%s cvt.rzi.u64.f64 d, c%d;", body, i), 32));
      for (int lane = 0; lane < 32; ++lane) {
        const int row = lane / 4 + 8 * (i / 2);
        const int col = lane % 4 * 2 + i % 2;
        int expected = lane % 4 + i;
        for (int along = 0; along < k; ++along) expected += (100 * row + along) * (along + 7 * col);
        CHECK_EQ(sums[lane], expected);
      }
    }
    CHECK_EQ(device.take_profiles().back().total().mma_flops, 2 * m * 8 * k);
    CHECK_REFUSED(results_of(device, body, 31), "all 32 lanes");
  }
}

}  // namespace
}  // namespace tilepipe::testing
