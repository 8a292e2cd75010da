// The GPU's branch of runtime/isa: all of it runs, and a mistake in it shows.
#include <tilepipe/ops/formats/microscaled/reference.h>
#include <tilepipe/ops/gemm/gemm.h>
#include <tilepipe/ops/gemm/microscaled.h>
#include <tilepipe/ops/gemm/planning.h>

#include "tests/runtime/sim/hardware/run_every_instruction.h"
#include "tests/runtime/sim/ptx/inline_ptx.h"
#include "tests/runtime/sim/ptx/more_instructions.h"
#include "tests/support/machine_code.h"
#include "tests/support/paths.h"
#include "tests/support/ptx.h"

namespace tilepipe::testing {
namespace {

KernelSpec spec_of(const std::string& name) {
  static const Module kEvery =
      must(Module::from_file(source_file("tests/runtime/sim/hardware/every_instruction.h")));
  static const Module kMore =
      must(Module::from_file(source_file("tests/runtime/sim/ptx/more_instructions.h")));
  return {name == "EveryInstruction" ? kEvery : kMore,
          "tilepipe::testing::" + name,
          {.fuse_fp = false, .lineinfo = true}};
}

Kernel kernel_of(const DeviceContext& device, const std::string& name) {
  KernelSpec spec = spec_of(name);
  // The host's build runs once, and optimising it would take longer.
  if (device.info().runs_host_code()) spec.overrides.optimization_level = 0;
  return must(spec.module.kernel(device, spec.type, spec.overrides));
}

using Outputs = absl::StatusOr<std::vector<HostTensor>>;

Outputs run_more(const DeviceContext& device, const Kernel& kernel, bool approximates = true) {
  const DeviceTensor log =
      must(device.upload(filled(DType::kU32, {MoreParams::kThreads, MoreParams::kLogWords}, 0)));
  const DeviceTensor scratch = must(device.allocate(DType::kU64, {MoreParams::kThreads}));
  const DeviceTensor constants = must(device.upload(must(HostTensor::normal(DType::kF32, {8}, 1))));
  TILEPIPE_RETURN_IF_ERROR(kernel.launch(device.stream(), 2,
                                         MoreParams{pointer_to<u32>(log), pointer_to<u64>(scratch),
                                                    pointer_to<u8>(constants), approximates}));
  std::vector<HostTensor> outputs;
  outputs.push_back(must(log.download()));
  return outputs;
}

bool agree(const Outputs& a, const Outputs& b) {
  return a.ok() && b.ok() &&
         std::ranges::equal(*a, *b, [](const auto& x, const auto& y) { return same_bits(x, y); });
}

void check_more(const DeviceContext& device) {
  const std::string sm = device.info().arch.substr(3, device.info().arch.size() - 4);
  const auto run_on = [&](const DeviceContext& where) {
    return must(
        run_more(where, kernel_of(where, "MoreInstructions<" + sm + ">"), device.info().simulated));
  };
  const std::vector<double> got = values_of(run_on(device)[0]);
  const std::vector<double> expected = values_of(run_on(both_simulators("sm" + sm)[0])[0]);
  const i64 word = std::ranges::mismatch(got, expected).in1 - got.begin();
  CHECK_MESSAGE(word == std::ssize(got), "sm", sm, " differs at entry ",
                word % MoreParams::kLogWords, " of thread ", word / MoreParams::kLogWords);
}

TEST_CASE("the other instructions give the simulator's bits" * doctest::test_suite("gpu")) {
  check_more(gpu());
}

// Products of the kinds whose results the tests of ops/gemm check.
void multiply_on_blackwell(const DeviceContext& device) {
  const bool sm100 = device.info().arch == "sm_100a";
  const HostTensor x = must(HostTensor::normal(DType::kBf16, {8, 128}, 1));
  const DeviceTensor plain = must(device.upload(x));
  const MicroTensor scaled = must(
      MicroTensor::upload(device, must(reference_quantize_microscaled(x, MicroFormat::kNvFp4))));
  const DeviceTensor d = must(device.allocate(DType::kF32, {8, 8}));
  REQUIRE_OK(microscaled_gemm(scaled, scaled, d, device.stream()));
  // Unpacked weights are an MMA's A in tensor memory.
  if (sm100) REQUIRE_OK(microscaled_gemm(plain, scaled, d, device.stream()));

  // More tiles than run at once, so that some are stolen: on SM100 by pairs.
  const DeviceTensor b = must(device.upload(filled(DType::kBf16, {512, 128}, 1)));
  const DeviceTensor wide = must(device.allocate(DType::kF32, {8, 512}));
  REQUIRE_OK(gemm(plain, b, wide, device.stream(),
                  {.tiling = {.tile_n = 64, .cluster_m = sm100 ? 2 : 1, .steal_work = true}}));
}

TEST_CASE("the tests execute every instruction of every asm statement in runtime/isa") {
  std::set<InlinePtx> left = inline_ptx_of_the_seam();
  REQUIRE_GT(left.size(), 250);
  const auto cross_off = [&](const DeviceContext& device) {
    for (const Profile& launch : device.take_profiles()) {
      for (const Profile::Role& role : launch.roles) {
        for (const Profile::Opcode& ran : role.opcodes) {
          const std::string file = below_root(ran.file);
          std::erase_if(left, [&](const InlinePtx& each) {
            return ran.executed && each.line <= ran.line && ran.line <= each.last_line &&
                   each.file == file && ran.name.starts_with(each.opcode);
          });
        }
      }
    }
  };
  for (const std::string arch : {"sm90", "sm100", "sm120"}) {
    const DeviceContext device = interpreter({.sms = 4, .profile = true}, arch);
    check_more(device);
    if (arch == "sm90") must(run_every_instruction(device, kernel_of(device, "EveryInstruction")));
    if (arch != "sm90") multiply_on_blackwell(device);
    cross_off(device);
  }
  const DeviceContext debugging = interpreter({.debug = true, .profile = true});
  CHECK_REFUSED(run_more(debugging, kernel_of(debugging, "WaitsForEver")),
                "waits on 'gate.open' of stage 3");
  cross_off(debugging);
  for (const InlinePtx& each : left)
    FAIL_CHECK(each.file, ":", each.line, ": nothing executes ", each.opcode);
}

TEST_CASE("a kernel that traces itself gives the same bits") {
  const DeviceContext plain = interpreter();
  const DeviceContext tracing = interpreter({.trace = true, .debug = true});
  CHECK(agree(run_every_instruction(plain, kernel_of(plain, "EveryInstruction")),
              run_every_instruction(tracing, kernel_of(tracing, "EveryInstruction"))));
  const std::vector<Timeline> timelines = tracing.take_timelines();
  REQUIRE_EQ(timelines.size(), 1);
  CHECK(timelines[0].logical_time);
  CHECK_GT(std::ranges::count(timelines[0].spans, "everything", &Timeline::Span::role), 10);
}

TEST_CASE("so does one that is built for a debugger, with calls and local memory") {
  const DeviceContext device = interpreter();
  KernelSpec spec = spec_of("EveryInstruction");
  spec.overrides.mode = BuildMode::kDebug;
  const Outputs debugged =
      run_every_instruction(device, must(spec.module.kernel(device, spec.type, spec.overrides)));
  REQUIRE_OK(debugged.status());
  CHECK(agree(debugged, run_every_instruction(device, kernel_of(device, "EveryInstruction"))));
}

TEST_CASE("PTX with words out of place loads, or is refused with a sentence") {
  const std::string text = ptx_of("sm_100a", spec_of("MoreInstructions<100>"));
  std::vector<std::string> words = absl::StrSplit(text.substr(text.find(".visible .entry")),
                                                  absl::ByAnyChar(" \t"), absl::SkipEmpty());
  std::mt19937 random(1);
  int refused = 0;
  constexpr int kTries = 300;
  for (int i = 0; i < kTries; ++i) {
    std::string& word = words[random() % words.size()];
    const std::string original = std::exchange(word, std::string(words[random() % words.size()]));
    const absl::Status status =
        load_ptx(interpreter({}, "sm100"),
                 text.substr(0, text.find(".visible .entry")) + absl::StrJoin(words, " "))
            .status();
    if (!status.ok()) CHECK_REFUSED(status, "loading Written: ");
    refused += status.ok() ? 0 : 1;
    word = original;
  }
  CHECK((refused > 0 && refused < kTries));
}

using Planted = std::vector<std::pair<const char*, const char*>>;

// Each error must change a bit of the outputs, or end in a report.
void check_caught(const std::string& sm, const std::string& name, const Planted& errors) {
  const DeviceContext device = interpreter({.sms = 4}, "sm" + sm);
  const auto run = [&](const std::string& text) {
    const Kernel kernel = must(load_ptx(device, text));
    return name == "EveryInstruction" ? run_every_instruction(device, kernel)
                                      : run_more(device, kernel);
  };
  const std::string text = ptx_of("sm_" + sm + "a", spec_of(name));
  const Outputs right = run(text);
  REQUIRE(agree(run(text), right));
  for (const auto& error : errors) {
    const std::string from = error.first;
    INFO(from, " as ", std::string(error.second));
    REQUIRE(absl::StrContains(text, from));
    const Outputs wrong = run(absl::StrReplaceAll(text, {{from, error.second}}));
    CHECK_FALSE(agree(wrong, right));
    CHECK_FALSE_MESSAGE(absl::IsUnimplemented(wrong.status()), wrong.status().ToString());
  }
}

TEST_CASE("errors that are planted in that PTX are caught") {
  check_caught("90", "EveryInstruction",
               {{"fma.rn.f32", "fma.rz.f32"},
                {"div.rn.f32", "div.rm.f32"},
                {"max.f32", "min.f32"},
                {"cvt.rn.bf16x2.f32", "cvt.rz.bf16x2.f32"},
                {"cvt.rna.tf32", "cvt.rz.tf32"},
                {".satfinite.relu.e4m3x2", ".satfinite.e4m3x2"},
                {"cvt.rzi.s32", "cvt.rni.s32"},
                {"st.global.u8", "st.global.u16"},
                {"st.shared::cluster.b16", "st.shared.b16"},
                {".x4.trans.shared", ".x4.shared"},
                {"shfl.sync.bfly", "shfl.sync.down"},
                {".f32.e4m3.e5m2", ".f32.e5m2.e4m3"},
                {"add, -1, 1", "add, 1, 1"},
                {"wgmma.wait_group.sync.aligned 0", "wgmma.wait_group.sync.aligned 1"},
                {"wgmma.fence.sync.aligned;", ""},
                {"wgmma.commit_group.sync.aligned;", ""},
                {"fence.proxy.async.shared::cta;", ""},
                {"barrier.cluster.arrive;", "barrier.cluster.arrive.relaxed;"},
                {"mbarrier.arrive_drop.shared.b64 _,", "mbarrier.expect_tx.shared.b64"},
                {"mapa.shared::cluster.u32 remote,",
                 "mapa.shared::cluster.u32 remote, 1024, 2; mapa.shared::cluster.u32 remote,"},
                {"@!ready bra AGAIN;", ""},
                {"shared::cta.xor.bulk_group", "shared::cta.or.bulk_group"},
                {"cp.async.bulk.commit_group;", ""},
                {"setmaxnreg.inc", "setmaxnreg.dec"}});
  check_caught("90", "MoreInstructions<90>",
               {{"max.NaN.f32", "max.f32"},
                {"ex2.approx", "lg2.approx"},
                {"sub.rn.f32", "add.rn.f32"},
                {"redux.sync.min.s32", "redux.sync.min.u32"},
                {"movmatrix.sync.aligned.m8n8.trans.b16", "mov.b32"},
                {"setp.eq.u32 outside", "setp.ne.u32 outside"},
                {"cp.async.commit_group;", ""},
                {"cp.async.wait_group 1", "cp.async.wait_group 2"},
                {"cp.async.mbarrier.arrive.shared.b64", "prefetch.shared.L2"},
                {"global.min.s32", "global.min.u32"},
                {"shared.min.s32", "shared.min.u32"},
                {"bulk_group.max.s32", "bulk_group.max.u32"},
                {"bulk_group.add.f64", "bulk_group.add.u64"},
                {"fence.proxy.async.global;", ""},
                {"add.noftz.bf16", "add.noftz.f16"},
                {"mul.rn.bf16x2", "mul.rn.f16x2"},
                {"fma.rn.f16x2", "fma.rn.bf16x2"}});
  check_caught("100", "MoreInstructions<100>",
               {{"cvt.rp.satfinite.ue8m0x2", "cvt.rz.satfinite.ue8m0x2"},
                {"16x256b.x1", "16x128b.x2"},
                {"tcgen05.wait::st.sync.aligned;", ""}});
}

TEST_CASE("params that a compiler lays out otherwise than the host are refused") {
  const DeviceContext device = interpreter();
  const std::string text = module_text({{}, 0, 16});
  REQUIRE_OK(load_ptx(device, text).status());
  CHECK_REFUSED(load_ptx(device, absl::StrReplaceAll(text, {{"params[16]", "params[24]"}})),
                "takes 24 bytes of params, and the host passes 16");

  // `GlobalPtr` as it once was. The lint would refuse the attribute in one piece.
  const Module module("late.h", R"(#include <tilepipe/runtime/isa/memory.h>
    using namespace tilepipe;
    struct Empty {};
    struct Pointer { u64 address = 0; [[no_unique)"
                                R"(_address]] Empty lease = {}; };
    struct Late {
      struct Params { Pointer x; int n; };
      struct Smem {};
      static constexpr BlockShape kShape{.threads = 1};
      TILEPIPE_DEVICE static void run(const Params& p, Smem&) { GlobalPtr<int>{p.x.address}.store(p.n); }
    };)");
  const absl::StatusOr<Kernel> kernel = module.kernel(device, "Late");
  if (const std::string version = must(Toolchain::find().nvrtc);
      version == "12.9" || version == "13.0") {
    CHECK_REFUSED(kernel, "would read them at the wrong places");
    return;
  }
  const DeviceTensor word = must(device.allocate(DType::kI32, {1}));
  REQUIRE_OK(must(kernel).launch(device.stream(), 1,
                                 std::array<u64, 2>{bit_cast<u64>(word.view().data), 7}));
  CHECK_EQ(must(word.download()).get(0), 7);
}

TEST_CASE("a sum over a cluster waits at the cluster's scope") {
  const GemmArguments x = must(placeholders_for({16, 256, 1024}));
  const std::vector<KernelSpec> kernels =
      must(gemm_kernels(x, 132, {.tiling = {Schedule::kSwapped, 16, 64, 0, 0, 1, 1, 2}}));
  CHECK(absl::StrContains(ptx_of("sm_90a", kernels.at(0)), "try_wait.parity.acquire.cluster"));
}

}  // namespace
}  // namespace tilepipe::testing
