// `PtxKernel`, with PTX by hand. These run on a GPU too, but for those of the simulator's reports.
#include <absl/strings/str_cat.h>

#include <tilepipe/runtime/device/ptx_kernel.h>

#include "tests/support/ptx.h"

namespace tilepipe::testing {
namespace {

// `body` starts on line 4.
std::string entry_text(const std::string& params, const std::string& body) {
  return ".version 8.7 .target sm_90 .address_size 64 .extern .shared .align 128 .b8 dynamic[];\n"
         ".visible .entry f(" +
         params + ") {\n.reg .b32 r<9>; .reg .b64 d<4>; .reg .pred p;\n" + body + "\nret; }";
}

#define LOADER_TEST(name, body)                      \
  TEST_CASE(name) { body(interpreter({.sms = 8})); } \
  TEST_CASE(name " (GPU)" * doctest::test_suite("gpu")) { body(gpu()); }

void launches_any_shape(const DeviceContext& device) {
  // Each thread stores its block's rank, through the last word of the dynamic shared memory.
  const PtxKernel kernel = must(PtxKernel::load(device, entry_text(".param .u64 out", R"(
    mov.u32 r0, %ctaid.z; mov.u32 r1, %ctaid.y; mad.lo.u32 r0, r0, 4, r1;
    mov.u32 r1, %ctaid.x; mad.lo.u32 r0, r0, 2, r1;
    mov.u32 r2, %tid.z; mov.u32 r1, %tid.y; mad.lo.u32 r2, r2, 3, r1;
    mov.u32 r1, %tid.x; mad.lo.u32 r2, r2, 5, r1; mad.lo.u32 r0, r0, 30, r2;
    mov.u32 r3, dynamic; mov.u32 r4, %dynamic_smem_size; add.u32 r3, r3, r4;
    mov.u32 r5, %cluster_ctarank; setp.eq.u32 p, r2, 0; @p st.shared.u32 [r3-4], r5;
    bar.sync 0; ld.shared.u32 r5, [r3-4];
    ld.param.u64 d0, [out]; mad.wide.u32 d0, r0, 4, d0; st.global.u32 [d0], r5;)"),
                                                "f"));
  const DeviceTensor out = must(device.allocate(DType::kI32, {3, 4, 2, 30}));
  REQUIRE_OK(kernel.launch(
      device.stream(),
      {.grid = {2, 4, 3}, .block = {5, 3, 2}, .cluster = {2, 2}, .shared_bytes = 90'000}, {out}));
  std::vector<double> expected;
  for (int block = 0; block < 24; ++block) expected.insert(expected.end(), 30, block % 4);
  CHECK(values_of(must(out.download())) == expected);
  CHECK(device.take_reports().reports().empty());
}
LOADER_TEST("PTX text launches with any grid, block, cluster and shared memory", launches_any_shape)

void takes_each_argument(const DeviceContext& device) {
  const PtxKernel kernel = must(PtxKernel::load(
      device,
      entry_text(".param .u8 small, .param .align 64 .b8 map[128], .param .f32 factor, "
                 ".param .align 8 .b8 pair[16]",
                 R"(.shared .align 8 .b64 landed;
    mbarrier.init.shared.b64 [landed], 1; fence.proxy.async;
    mbarrier.arrive.expect_tx.shared.b64 _, [landed], 16;
    mov.u64 d0, map; cvta.param.u64 d0, d0; ld.param.u8 r0, [small];
    cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes
        [dynamic], [d0, {r0}], [landed];
    WAIT: mbarrier.try_wait.parity.shared.b64 p, [landed], 0; @!p bra WAIT;
    ld.shared.f32 r1, [dynamic+4]; ld.param.f32 r2, [factor]; ld.param.f32 r3, [pair];
    fma.rn.f32 r1, r1, r2, r3; ld.param.u64 d1, [pair+8]; st.global.f32 [d1], r1;)"),
      "f"));
  CHECK(std::ranges::equal(kernel.param_bytes(), std::array<size_t, 4>{1, 128, 4, 16}));
  const std::array<double, 8> numbers{0, 1, 2, 3, 4, 5, 6, 7};
  const DeviceTensor x = must(device.upload(must(HostTensor::of(DType::kF32, {8}, numbers))));
  const DeviceTensor out = must(device.allocate(DType::kF32, {1}));
  const TensorMap map = must(device.encode(
      {.address = x.view().data, .dtype = DType::kF32, .rank = 1, .dims = {8}, .box = {4}}));
  const struct {
    float addend;
    void* out;
  } pair{0.5F, out.view().data};
  const PtxLaunch shape{.shared_bytes = 16};
  REQUIRE_OK(kernel.launch(device.stream(), shape, {u8{4}, map, 10.0F, pair}));
  CHECK_EQ(must(out.download()).get(0), 50.5);

  CHECK_REFUSED(kernel.launch(device.stream(), shape, {u8{4}, map}),
                "the launch has 2 arguments; f takes 4, of [1, 128, 4, 16] bytes");
  CHECK_REFUSED(kernel.launch(device.stream(), shape, {u8{4}, map, 10.0, pair}),
                "argument 2 has 8 bytes; that param of f has 4");
}
LOADER_TEST("a PTX kernel takes scalars, tensor maps and structs", takes_each_argument)

TEST_CASE("a launch of PTX is refused for its shape, and does nothing for an empty grid") {
  const DeviceContext device = interpreter();
  const PtxKernel kernel = must(PtxKernel::load(device, entry_text("", "trap;"), "f"));
  const auto launch = [&](const PtxLaunch& shape) {
    return kernel.launch(device.stream(), shape, {});
  };
  REQUIRE_OK(launch({.grid = {3, 0}}));
  CHECK_REFUSED(launch({}), "the kernel traps");
  for (const auto& [shape, words] : std::vector<std::pair<PtxLaunch, std::string>>{
           {{.grid = {-1}}, "grid.x is -1; it must be from 0 to 2147483647"},
           {{.grid = {1, 1, 65536}}, "grid.z is 65536"},
           {{.block = {1, 0}}, "block.y is 0; it must be from 1 to 1024"},
           {{.block = {64, 32}}, "2048 threads"},
           {{.grid = {3}, .cluster = {2}}, "the cluster must divide the grid"},
           {{.grid = {9}, .cluster = {9}}, "cluster.x is 9"},
           {{.shared_bytes = 1 << 20}, "shared_bytes is 1048576; on ptx:sm90 it must be from 0"}}) {
    CHECK_REFUSED(launch(shape), words);
    CHECK(absl::IsInvalidArgument(launch(shape)));
  }
  CHECK_REFUSED(kernel.launch(interpreter().stream(), {}, {}), "belongs to another device");
}

absl::Status load(const std::string& text, const std::string& entry = "f") {
  return PtxKernel::load(interpreter(), text, entry).status();
}

TEST_CASE("text that is no PTX for the device is the caller's fault") {
  using namespace std::string_literals;
  const std::string empty = entry_text("", "");
  for (const auto& [status, words] : std::vector<std::pair<absl::Status, std::string>>{
           {load(entry_text("", "\nadd.u32 r0, r1 r2;")), "line 5 of the PTX: there is 'r2'"},
           {load(entry_text("", "mov.u32 r9, 0;")), "line 4 of the PTX: mov.u32 writes to what"},
           {load(entry_text("", "\0"s)), "line 4 of the PTX: there is a zero byte"},
           {load("\177ELF"), "line 1 of the PTX: it starts with binary data"},
           {load(""), "the text ends where '.version' should be"},
           {load(".version 8.7 .target sm_100a .address_size 64"), "the PTX is for sm_100a"},
           {load(empty, "g"), "no kernel g"},
           {load(empty, "\n"), "entry is '\\n'"}}) {
    CHECK_REFUSED(status, words);
    CHECK(absl::IsInvalidArgument(status));
  }
  REQUIRE_OK(load(empty + "\0"s));
  CHECK_REFUSED(PtxKernel::load(simulator(), empty, "f"), "PTX needs a GPU or a ptx: device");
}

std::string repeated(int count, const std::string& before, const std::string& after) {
  std::string text;
  for (int i = 0; i < count; ++i) absl::StrAppend(&text, before, i, after);
  return text;
}

TEST_CASE("PTX text has limits") {
  CHECK_REFUSED(load(entry_text("", "mov.u32 r0, " + std::string(100, '(')) + "1"), "64 deep");
  CHECK_REFUSED(load(entry_text("", "mov.u32 r0, " + std::string(100, '-')) + "1"), "64 deep");
  CHECK_REFUSED(load(entry_text("", "") + ".file 1 \"" + std::string(4097, 'x') + "\""),
                "a file's name is over 4096 bytes");
  CHECK_REFUSED(load(entry_text(repeated(8193, ".param .u8 p", ","), "")), "8192 params");
  CHECK_REFUSED(load(entry_text("", "") + repeated(3, ".global .b8 x", "[1 << 29];")),
                "the module's variables are over 1 GiB");
  CHECK_REFUSED(load(entry_text("", "") + ".section s {" + std::string(1 << 24, ',') + "}"),
                "more than 2^24 tokens");

  const auto reads = [](int count) { return repeated(count, "mov.b32 _, ", ";"); };
  CHECK_REFUSED(load(entry_text("", reads(1 << 18))), "more than 2^18 registers and constants");
  const DeviceContext device = interpreter();
  const std::string recursion = ".func g() { call g; " + reads(2000) + "}";
  CHECK_REFUSED(must(PtxKernel::load(device, entry_text("", "call g;") + recursion, "f"))
                    .launch(device.stream(), {}, {}),
                "a thread's calls use more than 2^18");
}

TEST_CASE("a wild address in any space never reaches the host's memory") {
  const DeviceContext device = interpreter();
  alignas(128) std::array<u8, 256> host{};
  for (const std::string access :
       {"st.u32 [d0], 1;", "st.global.u32 [d0], 1;", "ld.global.nc.u32 r0, [d0];",
        "ld.const.u32 r0, [d0];", "red.global.add.u32 [d0], 1;", "atom.cas.b32 r0, [d0], 0, 1;",
        "st.shared.u32 [0x7ffff0], 1;", "st.local.u32 [0x7ffff0], 1;",
        "cp.async.ca.shared.global [dynamic], [d0], 16; cp.async.wait_all;",
        "cp.async.bulk.global.shared::cta.bulk_group [d0], [dynamic], 16;",
        "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [d0, {0}], [dynamic];",
        "tensormap.replace.tile.rank.global.b1024.b32 [d0], 1;"}) {
    INFO(access);
    const PtxKernel kernel = must(PtxKernel::load(
        device, entry_text(".param .u64 wild", "ld.param.u64 d0, [wild];" + access), "f"));
    CHECK_REFUSED(kernel.launch(device.stream(), {.shared_bytes = 128}, {host.data()}),
                  "out-of-bounds");
    CHECK_EQ(std::ranges::count(host, 0), host.size());
  }
}

TEST_CASE("a register cannot pass for one that a wgmma owns") {
  const DeviceContext device = interpreter();
  const std::string text = entry_text("", R"(
    mov.b64 d0, 0x7a7fffff00; add.u64 d1, d0, 1; add.u64 d2, d0, 2; add.u64 d3, d0, 3; ret;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {d0, d1, d2, d3}, 0, 0, 0, 1, 1, 0, 0;)");
  REQUIRE_OK(must(PtxKernel::load(device, text, "f")).launch(device.stream(), {}, {}));
}

TEST_CASE("a launch fails for an error and not for a warning, and lists both at their lines") {
  const std::string text = entry_text(".param .u32 mask", R"(
    ld.param.u32 r0, [mask]; mov.u32 r1, %tid.x; and.b32 r1, r1, r0;
    .loc 1 12 3
    // begin inline asm
    .loc 1 13 3
    st.shared.u32 [dynamic], r1;
    // end inline asm)") + R"(.file 1 "/home" "caf\303\251\033.py")";
  const auto launch = [&](const DeviceContext& device, u32 mask) {
    return must(PtxKernel::load(device, text, "f"))
        .launch(device.stream(), {.block = {64}, .shared_bytes = 4}, {mask});
  };
  const DeviceContext device = interpreter();
  REQUIRE_OK(launch(device, 0));
  const ReportList same_value = device.take_reports();
  REQUIRE_EQ(same_value.reports().size(), 1);
  CHECK(same_value.reports()[0].level == ReportLevel::kWarning);

  CHECK_REFUSED(launch(device, 32), "/home/caf\303\251?.py:12");
  CHECK_EQ(device.take_reports().count(ReportLevel::kError), 1);
  CHECK(device.take_reports().reports().empty());
  REQUIRE_OK(launch(interpreter({.suppress = {"shared-race"}}), 32));
}

}  // namespace
}  // namespace tilepipe::testing
