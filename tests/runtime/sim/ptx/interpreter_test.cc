// PTX by hand, against what the PTX ISA says of it, and the reports that point back at C++.
#include <bit>
#include <random>

#include <absl/strings/match.h>

#include <tilepipe/runtime/module/module.h>
#include <tilepipe/runtime/sim/ptx/types.h>

#include "tests/support/ptx.h"

namespace tilepipe::testing {
namespace {

// What each thread leaves in `r`.
absl::StatusOr<std::vector<double>> evaluate(const std::string& body, int threads = 1,
                                             const std::string& functions = "") {
  static const DeviceContext kDevice = interpreter();
  const std::string text = module_text(
      {{.threads = threads}, 0, 8},
      ".reg .b32 r, s, t; .reg .b64 d, e, out; .reg .b16 h, g; .reg .pred p, q; mov.u32 t, "
      "%tid.x;\n" +
          body +
          "\nld.param.u64 out, [params]; mad.wide.u32 out, t, 4, out; st.global.b32 [out], r;",
      functions);
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel kernel, load_ptx(kDevice, text));
  const DeviceTensor results = must(kDevice.allocate(DType::kU32, {threads}));
  TILEPIPE_RETURN_IF_ERROR(kernel.launch(kDevice.stream(), 1, results.view().data));
  return values_of(must(results.download()));
}

void check_each(const std::vector<std::pair<std::string, u32>>& cases) {
  for (const auto& each : cases) {
    INFO(each.first);
    CHECK_EQ(static_cast<u32>(must(evaluate(each.first))[0]), each.second);
  }
}

TEST_CASE("integer instructions wrap, clamp and extend as PTX says") {
  check_each({{"mul.hi.s32 r, -2, 0x40000001;", 0xffffffff},
              {"mul.hi.u64 d, -1, -1; cvt.u32.u64 r, d;", 0xfffffffe},
              {"mul.wide.s16 r, -3, 1000;", 0xfffff448},
              {"mad.wide.s32 d, -1, 2, 1; mov.b64 {s, r}, d;", 0xffffffff},
              {"div.s32 r, 0x80000000, -1;", 0x80000000},
              {"rem.s32 r, -7, 2;", 0xffffffff},
              {"min.u32 r, -1, 5;", 5},
              {"max.relu.s32 r, -1, -5;", 0},
              {"abs.s32 r, -9;", 9},
              {"shl.b32 r, 1, 32;", 0},
              {"shr.s32 r, -8, 99;", 0xffffffff},
              {"shr.u16 h, -8, 1; cvt.u32.u16 r, h;", 0x7ffc},
              {"shf.l.wrap.b32 r, 0x80000000, 1, 33;", 3},
              {"shf.r.clamp.b32 r, 1, 2, 40;", 2},
              {"bfe.s32 r, 0x00000b00, 8, 4;", 0xfffffffb},
              {"bfe.s32 r, 0x80000000, 30, 8;", 0xfffffffe},
              {"bfe.u32 r, -1, 30, 8;", 3},
              {"bfi.b32 r, 0xff, 0, 28, 8;", 0xf0000000},
              {"prmt.b32 r, 0x33221180, 0x77665544, 0x8740;", 0xff774480},
              {"lop3.b32 r, 0xf0, 0xcc, 0xaa, 0x1a;", 0x1a},
              {"bmsk.wrap.b32 r, 1, 2;", 6},
              {"szext.clamp.s32 r, 0x1f, 5;", 0xffffffff},
              {"bfind.s32 r, -2;", 0},
              {"bfind.shiftamt.u32 r, 0;", 0xffffffff},
              {"brev.b32 s, 6; clz.b32 r, s;", 1},
              {"popc.b64 r, -1;", 64},
              {"dp4a.s32.u32 r, 0x01ff0000, 0x05020000, 10;", 13},
              {"dp2a.hi.u32.s32 r, 0x00020003, 0xff040000, 0;", 10},
              {"add.cc.u32 s, -1, 1; addc.u32 r, 5, 0;", 6},
              {"sub.cc.u32 s, 0, 1; subc.u32 r, 5, 0;", 4},
              {"mad.lo.cc.u32 s, -1, 1, 1; madc.hi.u32 r, -1, 4, 0;", 4},
              {"setp.lo.u32 p, 1, -1; setp.lt.and.s32 p|q, 1, -1, p; selp.u32 r, 1, 0, q;", 1},
              {"cvt.sat.u8.s32 r, -5;", 0},
              {"cvt.s32.s8 r, 0x180;", 0xffffff80}});
}

TEST_CASE("float instructions round once, in the direction that they name") {
  check_each({{"add.rp.f32 r, 1.0, 0f00000001;", 0x3f800001},
              {"add.rz.f32 r, 1.0, 0f80000001;", 0x3f7fffff},
              {"add.rp.ftz.f32 r, 1.0, 0f00000001;", 0x3f800000},
              {"sub.rm.f32 r, 1.0, 1.0;", 0x80000000},
              {"mul.rz.f32 r, 0f7f7fffff, 2.0;", 0x7f7fffff},
              {"fma.rn.f32 r, 0f3f800001, 0f3f800001, 0fbf800002;", 0x28800000},
              {"fma.rm.f32 r, 0f3f800001, 0f3f800001, 0f00000000;", 0x3f800002},
              {"div.rp.f32 r, 1.0, 3.0;", 0x3eaaaaab},
              {"div.rz.f32 r, 1.0, 3.0;", 0x3eaaaaaa},
              {"sqrt.rp.f32 r, 2.0;", 0x3fb504f4},
              {"add.sat.f32 r, 0f7fc00000, 1.0;", 0},
              {"mul.f32 r, 0f7f800000, 0.0;", 0x7fffffff},
              {"min.f32 r, 0f00000000, 0f80000000;", 0x80000000},
              {"max.f32 r, 0f7fc00000, -1.0;", 0xbf800000},
              {"max.f32 r, 1.0, 3.0, 2.0;", 0x40400000},
              {"copysign.f32 r, -1.0, 2.0;", 0xc0000000},
              {"setp.geu.f32 p, 0f7fc00000, 1.0; setp.ne.xor.f32 p, 0f7fc00000, 1.0, p; selp.u32 "
               "r, 1, 0, p;",
               1},
              {"mov.b32 s, 0x3c004000; fma.rn.f16x2 r, s, s, s;", 0x40004600},
              {"fma.rn.f64 d, 0d3ff0000000000001, 0d3ff0000000000001, 0dbff0000000000002; mov.b64 "
               "{s, r}, d;",
               0x39700000},
              {"cvt.rz.f32.u64 r, -1;", 0x5f7fffff},
              {"cvt.rmi.s32.f32 r, -0.5;", 0xffffffff},
              {"cvt.rzi.u32.f32 r, 1e20;", 0xffffffff},
              {"cvt.rni.f32.f32 r, 2.5;", 0x40000000},
              {"cvt.rn.f32.f64 r, 0d3ff0000010000001;", 0x3f800001}});
}

TEST_CASE("the interpreter's rounding agrees with the library's, which is other code") {
  std::mt19937 random(1);
  for (const auto& [name, type] : {std::pair{"f16", DType::kF16},
                                   {"bf16", DType::kBf16},
                                   {"e4m3", DType::kE4m3},
                                   {"e5m2", DType::kE5m2},
                                   {"e2m1", DType::kE2m1},
                                   {"e3m2", DType::kE3m2}}) {
    int differing = 0;
    for (int i = 0; i < 20000; ++i) {
      // Few mantissa bits, so that many are ties.
      const auto bits = static_cast<u32>((random() & 0x807ff000U) | (95 + random() % 52) << 23);
      differing += sim::ptx::narrow(*sim::ptx::find_type(name), bit_cast<float>(bits),
                                    sim::ptx::Rounding::kNearestEven, true) !=
                   detail::encode(type, detail::decode(DType::kF32, bits), {.saturate = true});
    }
    CHECK_MESSAGE(differing == 0, name);
  }
}

TEST_CASE("calls, local memory, generic addresses and indexed branches") {
  const std::string factorial = R"(.func (.param .b32 result) factorial(.param .b32 n) {
    .reg .b32 x, y; .reg .pred p;
    ld.param.b32 x, [n]; mov.b32 y, 1; setp.eq.u32 p, x, 0; @p bra DONE;
    { .param .b32 a; .param .b32 b; sub.u32 y, x, 1; st.param.b32 [a], y;
      call.uni (b), factorial, (a); ld.param.b32 y, [b]; mul.lo.u32 y, y, x; }
    DONE: st.param.b32 [result], y; ret; })";
  const auto call = [&](const std::string& n) {
    return evaluate(".param .b32 a; .param .b32 b; st.param.b32 [a], " + n +
                        "; call (b), factorial, (a); ld.param.b32 r, [b];",
                    1, factorial);
  };
  CHECK_EQ(must(call("5"))[0], 120);
  CHECK_REFUSED(call("-1"), "256 calls");
  check_each(
      {{".local .align 8 .b8 x[8]; mov.u64 d, x; cvta.local.u64 e, d; st.v2.u32 [e], {7, 9}; "
        "ld.local.u32 r, [x+4];",
        9},
       {".shared .align 4 .b8 x[8]; cvta.shared.u64 d, x; st.u8 [d+5], 200; ld.shared.s8 r, [x+5];",
        0xffffffc8},
       {"list: .branchtargets A, B; mov.u32 r, 1; brx.idx r, list; A: mov.u32 r, 5; B: add.u32 r, "
        "r, 1;",
        2}});
  CHECK_REFUSED(evaluate(".local .b32 x; ld.local.u32 r, [x+4096];"),
                "outside the thread's local memory");
  CHECK_REFUSED(evaluate("ld.global.u32 r, [64];"), "outside every buffer");
}

TEST_CASE("shuffles keep to their segments, and lanes at one instruction are active together") {
  const std::vector<double> down = must(evaluate("shfl.sync.down.b32 r, t, 3, 0x181f, -1;", 32));
  CHECK((down[4] == 7 && down[5] == 5 && down[8] == 11));
  const std::vector<double> up =
      must(evaluate("shfl.sync.up.b32 r|p, t, 2, 0, -1; @!p mov.u32 r, 99;", 32));
  CHECK((up[1] == 99 && up[2] == 0 && up[31] == 29));
  CHECK_EQ(must(evaluate("mov.u32 r, 0; setp.lt.u32 p, t, 4; @p activemask.b32 r;", 32))[2], 15);
}

TEST_CASE("what is not modelled is unsupported by name, once it is executed") {
  for (const std::string opcode :
       {"vadd4.u32.u32.u32", "add.oob.s32", "multimem.st.b32", "suq.width.b32"}) {
    const absl::Status status = evaluate(opcode + " r, r, r;").status();
    CHECK(absl::IsUnimplemented(status));
    CHECK_REFUSED(status, "the instruction " + opcode + " is not modelled");
    CHECK_REFUSED(status, "the PTX:7");
    REQUIRE_OK(evaluate("mov.u32 r, 0; bra END; " + opcode + " r, r, r; END:").status());
  }
  CHECK_REFUSED(evaluate("mov.u32 r, %pm0;"), "the value of %pm0");
  CHECK_REFUSED(evaluate("bar.warp.sync 15;", 32), "not among the members");
}

TEST_CASE("malformed PTX is refused with its line") {
  CHECK_REFUSED(evaluate("add.u32 r, nothing, 1;"), "line 7 of the PTX: nothing is not declared");
  CHECK_REFUSED(evaluate("\nadd.u32 r, 1;"), "line 8 of the PTX: add.u32 has too few operands");
  CHECK_REFUSED(evaluate("bra NOWHERE;"), "NOWHERE is not declared");
  CHECK_REFUSED(evaluate("add.u32 r, 1 2;"), "there is '2' where ';' should be");
  CHECK_REFUSED(evaluate(std::string(100, '{')), "nest more than 64 deep");
}

TEST_CASE("reports name the role, the barrier and the kernel's own lines") {
  const Module module("stuck.h", R"(#include <tilepipe/pipeline/pipeline.h>
    using namespace tilepipe;
    struct Stuck {
      using Fill = Role<"fill", RoleShape{.threads = 32}>;
      using Use = Role<"use", RoleShape{.threads = 32}>;
      using Team = Roles<Use, Fill>;
      using Ring = Link<Team, Fill, InputTilePipeline<Payload<SMemTile<float, Layout::row_major(8, 32)>>, 2>, Use>;
      using Params = int;
      using Smem = Ring::Storage;
      static constexpr BlockShape kShape = Team::kShape;
      TILEPIPE_DEVICE static void run(const Params&, Smem& smem) {
        Ring ring(smem, "tiles");
        Team::wire(ring).run([&](Fill) {}, [&](Use) {
          auto stage = ring.consumer().acquire();
        });
      }
    };
    struct Hasty {
      using Params = GlobalPtr<float>;
      struct Smem { alignas(1024) u8 tile[4096]; };
      static constexpr BlockShape kShape{};
      TILEPIPE_DEVICE static void run(const Params& p, Smem& smem) {
        isa::Registers<float, 4> d;
        const auto tile = isa::MatrixDescriptor::make(isa::shared_address(smem.tile), 128, 128, 16);
        isa::wgmma_fence(d);
        isa::wgmma<isa::MmaOp{}>(d, tile, tile, false);
        isa::wgmma_commit();
        p.store(d[0]);
        isa::wgmma_wait<0>(d);
      }
    };)");
  for (const DeviceContext& device : both_simulators("sm90", {.checks = false})) {
    INFO(device.info().name);
    const absl::Status stuck = must(module.kernel(device, "Stuck")).launch(device.stream(), 1, 0);
    CHECK_REFUSED(stuck,
                  "stuck.h:14: 'use' of block 0 (32 threads) waits on 'tiles.full' of stage 0");
    CHECK_EQ(Report::from(stuck).value_or(Report{}).kernel, "Stuck");
    const absl::Status hasty =
        must(module.kernel(device, "Hasty")).launch(device.stream(), 1, u64{0});
    for (const char* words : {"while an MMA owns them", "stuck.h:26", "stuck.h:28"})
      CHECK_REFUSED(hasty, words);
  }
}

}  // namespace
}  // namespace tilepipe::testing
