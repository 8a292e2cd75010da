// Kernels for the PTX target, which between them have each family of instructions. None has an
// error when a cluster of two blocks runs it.
#pragma once

#include <string>
#include <vector>

namespace tilepipe::fuzz {

// `t` is the thread, `s` the dynamic shared memory, `g` the data, `m` its tensor map, and `own` the
// thread's 16 bytes of the data. `first` holds in thread 0.
inline std::string ptx_seed(const std::string& target, int threads, const std::string& body,
                            const std::string& top = "") {
  return ".version 8.8 .target " + target +
         " .address_size 64\n.extern .shared .align 1024 .b8 dyn[];" + top +
         "\n.entry f(.param .align 64 .b8 map[128], .param .u64 data, .param .u64 host) .reqntid " +
         std::to_string(threads) + R"( {
.reg .b32 r<12>, t, s, b; .reg .b64 d<4>, g, m, own; .reg .b16 h; .reg .pred p, q, first;
mov.u32 t, %tid.x; mov.u32 s, dyn; mov.u32 b, %ctaid.x; setp.eq.u32 first, t, 0;
ld.param.u64 g, [data]; cvta.param.u64 m, map; mad.lo.u32 r0, b, 128, t; mad.wide.u32 own, r0, 16, g;
)" + body +
         "\n}";
}

inline const std::vector<std::string>& ptx_seeds() {
  static const std::vector<std::string> kSeeds{
      ptx_seed(
          "sm_90a", 2, R"(.loc 1 7 1
bfe.s32 r1, t, 3, 4; bfi.b64 d0, g, own, 5, 9; shf.l.wrap.b32 r2, r1, t, 7; div.s64 d1, d0, -1;
prmt.b32.ecl r3, r1, r2, 2; fns.b32 r4, r3, 1, -2; mad24.hi.sat.s32 r4, r1, r2, (1 << 4) / 2;
add.cc.u32 r5, r1, 1; madc.hi.u32 r5, r1, r2, 3; min.s16x2 r5, r5, 1; dp2a.lo.s32.u32 r5, r1, r2, 0;
.loc 2 9 1, function_name L, inlined_at 1 7 1
cvt.rn.f32.s32 r6, r1; cvt.rn.satfinite.e4m3x2.f32 h, r6, 1.5; cvt.rn.f16x2.e4m3x2 r7, h;
cvt.rzi.s16.f32 h, r6; cvt.rs.bf16x2.f32 r8, r6, r6, 9; cvt.pack.sat.u4.s32.b32 r8, 1, 2, r8;
cvt.rp.satfinite.ue8m0x2.f32 h, r6, 2.0; cvt.sat.u8.s32 r8, r8; cvt.rz.f64.u64 d2, d1;
fma.rn.relu.f16x2 r7, r7, r7, r7; div.rp.f64 d2, d2, 3.0; ex2.approx.ftz.f32 r6, r6;
set.lt.u32.f16x2 r9, r7, r7; setp.ltu.and.f32 p|q, r6, 0f3f800000, !first; slct.b32.s32 r9, 1, 2, r1;
testp.normal.f64 p, d2; copysign.f32 r6, r6, -1.0; add.f32.bf16 r6, h, r6; mov.b64 {r1, r2}, d2;
st.global.v4.b32 [own], {r6, r7, r8, r9};)",
          "\n.file 1 \"a.py\" .file 2 \"/triton/language/b.py\" .section .debug_str { L: .b8 0 }"),
      ptx_seed("sm_90a", 3, R"(.local .align 8 .b8 x[16]; .shared .align 4 .b32 y[4];
mov.u32 r1, 3; LOOP: cvta.local.u64 d0, x; st.v2.u32 [d0+8], {r1, t}; ld.local.u8 r2, [x+8];
{ .param .b32 a; .param .b32 c; st.param.b32 [a], r2; call (c), down, (a); ld.param.b32 r2, [c]; }
sub.u32 r1, r1, 1; setp.ne.u32 p, r1, 0; @p bra LOOP;
list: .branchtargets A, B; and.b32 r3, t, 1; brx.idx r3, list;
A: ld.const.u32 r4, [table+4]; B: ld.global.u64 d1, [pointer]; ld.u32 r4, [d1];
@first st.shared.u32 [y], 0; bar.sync 0; atom.shared.max.s32 r5, [y], t;
atom.acq_rel.gpu.global.cas.b64 d2, [g+4088], 0, 1; fence.sc.gpu; red.add.noftz.f16x2 [own], r4;)",
               R"(
.const .align 4 .u32 table[2] = {1, 2}; .global .u32 cell = 5; .global .u64 pointer = generic(cell);
.func (.param .b32 z) down(.param .b32 n) { .reg .b32 r; .reg .pred p; .param .b32 a; .param .b32 c;
ld.param.b32 r, [n]; st.param.b32 [z], r; setp.eq.u32 p, r, 0; @p ret;
sub.u32 r, r, 1; st.param.b32 [a], r; call.uni (c), down, (a); ret; })"),
      ptx_seed("sm_120a", 32, R"(mad.lo.u32 r1, t, 16, s;
cp.async.cg.shared.global [r1], [own], 16, 8; cp.async.commit_group; cp.async.wait_group 0;
bar.warp.sync -1; ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {r2, r3, r4, r5}, [r1];
mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {r6, r7, r8, r9}, {r2, r3, r4, r5}, {r2, r3}, {0, 0, 0, 0};
mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue8m0
{r6, r7, r8, r9}, {r2, r3, r4, r5}, {r2, r3}, {r6, r7, r8, r9}, 127, {0, 1}, 127, {0, 2};
mma.sp.sync.aligned.m16n8k32.row.col.s32.s8.u8.s32 {r6, r7, r8, r9}, {r2, r3}, {r4, r5}, {0, 0, 0, 0}, 0x44444444, 1;
mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {d0, d1}, {1.0}, {2.0}, {0.0, 0.0};
stmatrix.sync.aligned.m8n8.x2.shared.b16 [r1+512], {r6, r7}; movmatrix.sync.aligned.m8n8.trans.b16 r2, r2;
shfl.sync.down.b32 r3|p, t, 2, 31, -1; vote.sync.ballot.b32 r3, p, -1; redux.sync.min.s32 r3, t, -1;
match.any.sync.b32 r3, t, -1; elect.sync r3|p, -1; activemask.b32 r3; barrier.red.popc.u32 r3, 1, 32, p;)"),
      ptx_seed("sm_90a", 2,
               R"(@first mbarrier.init.shared.b64 [s+1024], 1; fence.mbarrier_init.release.cluster;
barrier.cluster.arrive; barrier.cluster.wait; @!first bra END;
mbarrier.arrive.expect_tx.shared.b64 d0, [s+1024], 176; mul.lo.u32 r1, b, 4; shl.b32 r2, 1, b; cvt.u16.u32 h, r2;
cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [s], [m, {28, r1}], [s+1024], h;
cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [s+128], [own], 32, [s+1024];
xor.b32 r2, b, 1; mapa.shared::cluster.u32 r3, s, r2;
st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [r3+256], {1, 2, 3, 4}, [r3+1024];
WAIT: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [s+1024], 0; @!p bra WAIT;
add.u32 r1, r1, 24; cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [m, {0, r1}], [s];
cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [g+1536], [s+128], 32;
cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; mbarrier.inval.shared.b64 [s+1024];
END: barrier.cluster.arrive; barrier.cluster.wait;)"),
      ptx_seed(
          "sm_120a", 32,
          R"(shl.b32 r1, t, 2; add.u32 r1, r1, s; st.shared.b32 [r1], 0; bar.warp.sync -1; @!first bra MADE;
add.u64 d0, g, 1024; tensormap.replace.tile.global_address.shared::cta.b1024.b64 [s], d0;
tensormap.replace.tile.rank.shared::cta.b1024.b32 [s], 0; tensormap.replace.tile.elemtype.shared::cta.b1024.b32 [s], 2;
tensormap.replace.tile.box_dim.shared::cta.b1024.b32 [s], 0, 8; tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [s], 0, 20;
tensormap.replace.tile.element_stride.shared::cta.b1024.b32 [s], 0, 1; tensormap.replace.tile.swizzle_mode.shared::cta.b1024.b32 [s], 1;
MADE: bar.warp.sync -1; mad.wide.u32 d1, b, 128, g;
tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [d1], [s], 128;
fence.proxy.tensormap::generic.acquire.gpu [d1], 128; setp.ne.or.u32 p, b, 0, !first; @p exit; .reg .b128 w;
mbarrier.init.shared.b64 [s+128], 1; fence.proxy.async; mbarrier.arrive.expect_tx.shared.b64 _, [s+128], 48;
cp.async.bulk.tensor.1d.shared::cta.global.mbarrier::complete_tx::bytes [s+1024], [d1, {16}], [s+128];
clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [s+256], [s+128];
WAIT: mbarrier.test_wait.parity.shared.b64 p, [s+128], 0; @!p bra WAIT; ld.shared.b128 w, [s+256];
clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, w; mov.b128 {d2, d3}, w;)"),
      ptx_seed("sm_90a", 128, R"(mad.lo.u32 r1, t, 16, s; st.shared.v4.b32 [r1], {0, 1, 2, 3};
fence.proxy.async; bar.sync 1, 128; bfe.u32 r2, s, 4, 14; or.b32 r2, r2, 0x80000; mov.b64 d0, {r2, 16};
wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {r4, r5, r6, r7}, d0, d0, 0, 1, -1, 0, 0; mov.b32 r8, r4;
wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e5m2 {r8, r5, r6, r7}, {t, t, t, t}, d0, 1, 1, 1;
wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; st.global.v2.b32 [own], {r8, r7};
griddepcontrol.launch_dependents;)"),
      ptx_seed("sm_100a", 32, R"(mad.lo.u32 r1, t, 16, s; mov.u32 r2, 8;
FILL: st.shared.v4.b32 [r1], {0, 1, 2, 3}; add.u32 r1, r1, 512; sub.u32 r2, r2, 1; setp.ne.u32 p, r2, 0; @p bra FILL;
@first mbarrier.init.shared.b64 [s+4104], 1; fence.proxy.async;
tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [s+4096], 64; bar.sync 0; ld.shared.b32 r3, [s+4096];
bfe.u32 r2, s, 4, 14; or.b32 r2, r2, 0x80000; mov.b64 d0, {r2, 0x4010}; @!first bra WAIT;
tcgen05.cp.cta_group::1.32x128b.warpx4 [r3+32], d0;
tcgen05.mma.cta_group::1.kind::f16 [r3], d0, d0, 0x8040010, 0;
tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [r3], d0, d0, 0x8840000, [r3+32], [r3+32], 1;
tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [dyn+4104];
WAIT: mbarrier.try_wait.parity.shared.b64 p, [s+4104], 0; @!p bra WAIT; tcgen05.fence::after_thread_sync;
tcgen05.ld.sync.aligned.16x32bx2.x2.b32 {r4, r5}, [r3], 4; tcgen05.wait::ld.sync.aligned;
tcgen05.st.sync.aligned.32x32b.x1.b32 [r3+40], {r4}; tcgen05.wait::st.sync.aligned;
tcgen05.dealloc.cta_group::1.sync.aligned.b32 r3, 64; tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;)")};
  return kSeeds;
}

}  // namespace tilepipe::fuzz
