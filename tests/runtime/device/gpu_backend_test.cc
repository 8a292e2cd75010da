// What the GPU backend asks of the driver, and makes of its answers.
#include <array>
#include <thread>

#include <tilepipe/ops/formats/sparse/compress.h>
#include <tilepipe/ops/gemm/planning.h>
#include <tilepipe/ops/scatter/scatter_add.h>
#include <tilepipe/runtime/module/module.h>

#include "tests/runtime/device/add_kernel.h"
#include "tests/runtime/device/watched_driver.h"
#include "tests/support/ptx.h"

namespace tilepipe::testing {
namespace {

using isa::detail::ProbeBoard;
using isa::detail::ProbeTrace;
using Params = std::array<u8, 4>;

absl::StatusOr<Kernel> load(const DeviceContext& device, BlockShape shape, int smem_bytes = 0) {
  return load_ptx(device, module_text({shape, smem_bytes, sizeof(Params)}));
}

TEST_CASE_FIXTURE(WatchedDriver,
                  "only a Hopper or a Blackwell with a new enough driver counts as a GPU") {
  const DeviceInfo info = open().info();
  CHECK_EQ(info.sms, kSms);
  CHECK_FALSE(info.simulated);
  CHECK_REFUSED(try_open({.ordinal = 1 << 20}), "no GPU 1048576; the machine has");
  CHECK_REFUSED(DeviceContext::open("gpu", {.wait_limit_seconds = 0}), "wait_limit_seconds");

  major = 8;
  CHECK(absl::IsNotFound(try_open({.ordinal = card->ordinal}).status()));
  CHECK_REFUSED(try_open({.ordinal = card->ordinal}), "(sm_80)");
  major = 10;
  CHECK_EQ(open().info().arch, "sm_100a");
  major = 12;
  CHECK_EQ(open().info().smem_bytes, 101376);
  major = 9;
  driver_version = 11080;
  CHECK(absl::IsNotFound(try_open({.ordinal = card->ordinal}).status()));
  CHECK_REFUSED(try_open({.ordinal = card->ordinal}), "driver is for CUDA 11.8");
}

TEST_CASE_FIXTURE(WatchedDriver,
                  "work reaches the driver, and the caller's own context is put back") {
  const DeviceContext other = interpreter();
  REQUIRE_EQ(table.cuCtxSetCurrent(nullptr), CUDA_SUCCESS);
  REQUIRE_OK(other.synchronize());
  const CUcontext before = current_context();
  REQUIRE(before != nullptr);
  const DeviceContext device = open();
  const DeviceTensor x = must(device.upload(filled(DType::kU8, {4}, 1)));
  auto* const bytes = static_cast<u8*>(x.view().data);
  const Stream stream = must(device.create_stream());
  const Event start = must(stream.record());
  REQUIRE_OK(stream.fill(bytes, 7, 1));
  REQUIRE_OK(stream.copy(bytes + 3, bytes, 1));
  REQUIRE_OK(stream.launch(must(stream.capture(absl::OkStatus))));
  REQUIRE_OK(must(device.borrow_stream(stream.native())).wait(start));
  CHECK_GT(must(must(stream.record()).seconds_since(start)), 0);
  CHECK_EQ(values_of(must(x.download())), std::vector<double>{7, 1, 1, 7});
  CHECK(current_context() == before);
}

TEST_CASE_FIXTURE(WatchedDriver, "the last owner of a device may be assigned over") {
  Stream stream = must(open().create_stream());
  stream = simulator().stream();
  CHECK_EQ(card->context_users, 0);
  Kernel kernel = must(load(open(), {}));
  kernel = must(load_kernel<Add>(simulator()));
  CHECK_EQ(card->context_users, 0);
}

TEST_CASE_FIXTURE(WatchedDriver, "a tensor map's arguments reach the driver in its own terms") {
  const DeviceContext device = open();
  const DeviceBuffer buffer = must(device.allocate(256));
  TensorMapSpec spec{.address = buffer.data(),
                     .dtype = DType::kBf16,
                     .rank = 3,
                     .dims = {100, 200, 3},
                     .stride_bytes = {256, i64{1} << 33},
                     .box = {16, 32, 1},
                     .element_strides = {1, 2, 1, 1, 1}};
  must(device.encode(spec));
  CHECK(map.address == buffer.data());
  CHECK_EQ(map.type, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
  CHECK_EQ(map.dims, std::vector<cuuint64_t>{100, 200, 3});
  CHECK_EQ(map.strides, std::vector<cuuint64_t>{256, u64{1} << 33});
  CHECK_EQ(map.box, std::vector<cuuint32_t>{16, 32, 1});
  CHECK_EQ(map.steps, std::vector<cuuint32_t>{1, 2, 1});
  CHECK_EQ(map.interleave, CU_TENSOR_MAP_INTERLEAVE_NONE);
  CHECK_EQ(map.swizzle, CU_TENSOR_MAP_SWIZZLE_NONE);
  CHECK_EQ(map.fill, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);

  const auto encoded = [&]() -> const Map& {
    must(device.encode(spec));
    return map;
  };
  for (const auto& [bytes, mode] : {std::pair{128, CU_TENSOR_MAP_SWIZZLE_128B},
                                    {32, CU_TENSOR_MAP_SWIZZLE_32B},
                                    {64, CU_TENSOR_MAP_SWIZZLE_64B}}) {
    spec.swizzle_bytes = bytes;
    CHECK_EQ(encoded().swizzle, mode);
  }
  for (const auto& [dtype, type] : {std::pair{DType::kE4m3, CU_TENSOR_MAP_DATA_TYPE_UINT8},
                                    {DType::kI16, CU_TENSOR_MAP_DATA_TYPE_UINT16},
                                    {DType::kF16, CU_TENSOR_MAP_DATA_TYPE_FLOAT16},
                                    {DType::kTf32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32},
                                    {DType::kF32, CU_TENSOR_MAP_DATA_TYPE_FLOAT32}}) {
    spec.dtype = dtype;
    CHECK_EQ(encoded().type, type);
  }
  spec.fill_nan = spec.flush_subnormals = true;
  CHECK_EQ(encoded().type, CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ);
  CHECK_EQ(map.fill, CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA);
}

TEST_CASE_FIXTURE(WatchedDriver, "a launch has the attributes of its kernel, and no others") {
  const DeviceContext device = open();
  const Stream stream = must(device.create_stream());
  const Kernel tuned =
      must(load(device, {.threads = 384, .cluster = 4, .overlaps_previous = true}, 200000));
  CHECK_EQ(tuned.persistent_blocks(1000), kSms / 4 * 4);
  REQUIRE_OK(tuned.launch(stream, 8, Params{1, 2, 3, 4}));
  const auto [config, attributes, params] = launches.at(0);
  CHECK_EQ(std::array{config.gridDimX, config.gridDimY, config.gridDimZ}, std::array{8U, 1U, 1U});
  CHECK_EQ(std::array{config.blockDimX, config.blockDimY, config.blockDimZ},
           std::array{384U, 1U, 1U});
  CHECK_EQ(config.sharedMemBytes, 200000);
  CHECK(config.hStream == stream.native());
  CHECK_EQ(params, std::vector<u8>{1, 2, 3, 4});
  const auto cluster = attributes.at(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim;
  CHECK_EQ(std::array{cluster.x, cluster.y, cluster.z}, std::array{4U, 1U, 1U});
  CHECK_EQ(attributes.at(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
               .programmaticStreamSerializationAllowed,
           1);

  const Kernel plain = must(load(device, {.blocks_per_sm = 3}));
  CHECK_EQ(plain.persistent_blocks(1000), 3 * kSms);
  REQUIRE_OK(plain.launch(stream, 1, Params{}));
  CHECK(launches.at(1).attributes.empty());
  CHECK_REFUSED(load(device, {}, kMaxSmemBytes + 1), "bytes of shared memory");
}

TEST_CASE_FIXTURE(WatchedDriver, "the driver's errors become statuses that name the call") {
  const DeviceContext device = open();
  const Kernel kernel = must(load(device, {}));
  failures = {{"cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY},
              {"cuLaunchKernelEx", CUDA_ERROR_INVALID_VALUE},
              {"cuCtxSynchronize", CUDA_ERROR_LAUNCH_FAILED},
              {"cuFuncSetAttribute", CUDA_ERROR_UNKNOWN},
              {"cuEventRecord", CUDA_ERROR_UNKNOWN}};
  const absl::Status full = device.allocate(64).status();
  CHECK(absl::IsResourceExhausted(full));
  CHECK_REFUSED(full, "allocating 64 bytes: cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY (2)");
  CHECK(absl::IsInvalidArgument(kernel.launch(device.stream(), 1, Params{})));
  CHECK(absl::IsInternal(device.synchronize()));
  CHECK_REFUSED(load(device, {}), "cuFuncSetAttribute failed with an error (999)");
  CHECK_REFUSED(device.stream().record(), "cuEventRecord failed");
}

TEST_CASE_FIXTURE(WatchedDriver, "a lean launch spills into y and z, and passes its count") {
  const DeviceContext device = open();
  const Kernel kernel = must(load_ptx(
      device,
      module_text({{.threads = 256}, 0, 16, {.per_block = 256, .params_bytes = sizeof(Params)}})));
  on_launch = [] {};
  for (const i64 count : {i64{0}, i64{1} << 40})
    REQUIRE_OK(kernel.launch_items(device.stream(), count, Params{1, 2, 3, 4}));
  REQUIRE_EQ(launches.size(), 1);
  const CUlaunchConfig& config = launches[0].config;
  CHECK((config.gridDimX == 65536 && config.gridDimY == 32768 && config.gridDimZ == 2));
  CHECK(launches[0].params == std::vector<u8>{1, 2, 3, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0});
}

TEST_CASE_FIXTURE(WatchedDriver, "a GPU gets its machine code from NVRTC or from the program") {
  const Module module("idle.h", R"(struct Idle {
    using Params = int;
    struct Smem {};
    static constexpr tilepipe::BlockShape kShape{};
    TILEPIPE_DEVICE static void run(const Params&, Smem&) {}
  };)");
  // This driver cannot run it, and says so.
  constexpr const char* kMachineCode = "the image is machine code";
  takes_ptx = false;
  for (const bool debug : {false, true})
    CHECK_REFUSED(module.kernel(open({.debug = debug}), "Idle"), kMachineCode);
  CHECK_REFUSED(Module("broken.h", "\nint x = misspelt;").kernel(open(), "K"), "broken.h(2)");
  CHECK_REFUSED(load_kernel<Add>(open()), kMachineCode);
  CHECK_REFUSED(load_kernel<Add>(open({.debug = true})), "the option PROBED");
  CHECK_REFUSED((load_kernel<AddKernel<64, 1>>(open())), "name it to tilepipe_add_kernels");
}

TEST_CASE("a program has its kernels for the architectures that it names") {
  REQUIRE_OK(load_kernel<Add>(interpreter({}, "sm120")).status());
  CHECK_REFUSED(load_kernel<Add>(interpreter({}, "sm100")),
                "sm_100a: add that to the ARCHITECTURES");
}

TEST_CASE("a small tensor's map on Blackwell does not claim to be a large one's") {
  for (const char* arch : {"sm100", "sm120"}) {
    const DeviceContext device = interpreter({}, arch);
    for (const i64 rows : {511, 513}) {
      const TensorMap map =
          must(device.encode({.dims = {64, rows}, .stride_bytes = {256}, .box = {64, 8}}));
      CHECK_EQ((map.words[1] >> 21 & 1) == 1, rows > 512);
    }
  }
}

TEST_CASE_FIXTURE(WatchedDriver,
                  "reads, writes and allocations leave another thread's capture whole") {
  const DeviceContext device = open();
  const Stream captured = must(device.create_stream());
  const Stream busy = must(device.create_stream());
  const DeviceTensor x = must(device.upload(filled(DType::kU8, {4}, 1)));
  const auto on_another_thread = [&] {
    std::thread([&] {
      // A second context of the same GPU, as another library would open it.
      const DeviceContext again = open();
      const DeviceTensor y = must(again.upload(filled(DType::kF16, {16, 32}, 0)));
      REQUIRE_OK(busy.fill(x.view().data, 7, 4));
      CHECK_EQ(must(x.download()).get(0), 7);
      REQUIRE_OK(again.write(y.view().data, y.download()->bytes()));
      REQUIRE_OK(compress(y, must(again.create_stream())).status());
    }).join();
    return absl::OkStatus();
  };
  REQUIRE_OK(captured.capture(on_another_thread).status());
  CHECK(WatchedDriver::in_global_capture(captured, on_another_thread));
  CHECK_REFUSED(captured.capture([&] { return captured.write(x.view().data, Params{}); }),
                "cannot be captured");
}

TEST_CASE("a workspace grows during a capture in the strictest mode") {
  const DeviceContext device = interpreter();
  const Stream stream = must(device.create_stream());
  const DeviceTensor out = must(device.upload(filled(DType::kF32, {4, 8}, 0)));
  const DeviceTensor index = must(device.upload(filled(DType::kI32, {64}, 2)));
  const DeviceTensor rows = must(device.upload(filled(DType::kF32, {64, 8}, 1)));
  const AtomicsWorkspace workspace = must(AtomicsWorkspace::create(device));
  CHECK(WatchedDriver::in_global_capture(stream, [&] {
    return scatter_add(out, index, rows, stream,
                       {.deterministic = DeterministicMode::kRunToRun, .workspace = &workspace});
  }));
  CHECK_GT(workspace.bytes(), 0);
}

constexpr u32 kFullBarrier = 0x410;

// As a kernel with a warpgroup of 'math' and a warp of 'load' does when it starts.
void write_names(ProbeBoard& board) {
  for (int warp = 0; warp < 5; ++warp) board.roles[warp].assign(warp < 4 ? "math" : "load");
  ProbeBoard::Barrier& barrier = board.barriers[9];
  barrier.address = kFullBarrier;
  barrier.stage = 2;
  barrier.owner.assign("operands");
  barrier.purpose.assign("full");
  barrier.supplier.assign("load");
}

TEST_CASE_FIXTURE(WatchedDriver, "in debug mode a hang names the stuck role, barrier and line") {
  const DeviceContext device = open({.debug = true, .wait_limit_seconds = 0.5});
  const Kernel kernel = must(load(device, {.overlaps_previous = true}));
  CHECK_EQ(probe().wait_limit_ns, 500'000'000);
  CHECK(probe().trace == nullptr);
  on_launch = [&] {
    write_names(*probe().board);
    for (int block = 3; block < 100; ++block) {
      for (int warp = 0; warp < 4; ++warp) {
        ProbeBoard::Stuck& stuck = probe().board->stuck[block][warp];
        stuck = {.line = 57, .block = block, .barrier = kFullBarrier, .parity = 1, .file = {}};
        stuck.file.assign("gemm.h");
      }
    }
  };
  failures["cuStreamSynchronize"] = CUDA_ERROR_LAUNCH_FAILED;
  const absl::Status status = kernel.launch(device.stream(), 100, Params{});
  CHECK(launches.at(0).attributes.empty());
  CHECK_REFUSED(status,
                "gemm.h:57: 'math' of block 3 waits on 'operands.full' of stage 2 with "
                "parity 1; owed by 'load'");
  const std::optional<Report> report = Report::from(status);
  REQUIRE(report.has_value());
  CHECK_EQ(name_of(report->kind), "deadlock");
  CHECK_EQ(report->kernel, "Written");
  CHECK_EQ(report->lines.size(), 1);

  // Any other fault is the driver's own error, and owes nothing to the launch before.
  on_launch = nullptr;
  CHECK_REFUSED(kernel.launch(device.stream(), 1, Params{}), "CUDA_ERROR_LAUNCH_FAILED");
  const Stream stream = must(device.create_stream());
  CHECK_REFUSED(stream.capture([&] { return kernel.launch(stream, 1, Params{}); }),
                "cannot be captured");
}

TEST_CASE_FIXTURE(WatchedDriver,
                  "a GPU's trace becomes a timeline, with each block on its own clock") {
  using Kind = ProbeTrace::Kind;
  const DeviceContext device = open({.trace = true});
  const Kernel kernel = must(load(device, {}));
  on_launch = [&] {
    write_names(*probe().board);
    for (int block = 0; block < 2; ++block) {
      const u64 start = 5000 + 70000 * block;
      const auto record = [&](int warp, Kind kind, u64 begin, u64 end) {
        ProbeTrace::Warp& log = probe().trace->warps[block][warp];
        log.events[log.count++] = {start + begin, start + end, kind, kFullBarrier};
      };
      for (int warp = 0; warp < 4; ++warp) {
        record(warp, Kind::kBarrierWait, 10, 70);
        record(warp, Kind::kMmaWait, 80, 100);
      }
      record(4, Kind::kLoad, 0, 5);
    }
  };
  for (int i = 0; i < 2; ++i) REQUIRE_OK(kernel.launch(device.stream(), 2, Params{}));
  const std::vector<Timeline> timelines = device.take_timelines();
  REQUIRE_EQ(timelines.size(), 2);
  const Timeline& timeline = timelines.back();
  CHECK_FALSE(timeline.logical_time);
  CHECK_EQ(timeline.cycles_per_us, 1000);
  std::vector<std::string> spans;
  spans.reserve(timeline.spans.size());
  for (const Timeline::Span& span : timeline.spans) {
    spans.push_back(
        absl::StrFormat("%d %s %s %d-%d", span.block, span.role, span.name, span.begin, span.end));
  }
  CHECK_EQ(spans,
           std::vector<std::string>{"0 math operands.full[2] 10-70", "0 math wgmma 80-100",
                                    "0 load load issued 0-5", "1 math operands.full[2] 10-70",
                                    "1 math wgmma 80-100", "1 load load issued 0-5"});
  CHECK_EQ(timeline.starvation().at(0).supplier, "'load'");
  CHECK_EQ(timeline.starvation().at(0).share, 0.6);
  CHECK(device.take_timelines().empty());
}

TEST_CASE_FIXTURE(WatchedDriver, "a warm product only launches, at any M that its kernel serves") {
  const DeviceContext device = open();
  on_launch = [] {};
  const auto multiply = [&](i64 m) {
    const GemmArguments x = must(placeholders_for({m, 4096, 4096}));
    return gemm(x.a, x.b, x.d, device.stream(),
                {.max_sms = 20, .tiling = {Schedule::kCooperative, 128, 256, 0, 0, 2, 1}});
  };
  REQUIRE_OK(multiply(4096));
  for (const char* call : {"cuMemAlloc", "cuStreamSynchronize", "cuCtxSynchronize",
                           "cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync", "cuModuleLoadData"})
    failures[call] = CUDA_ERROR_UNKNOWN;
  REQUIRE_OK(multiply(4096));
  REQUIRE_OK(multiply(3000));
  REQUIRE_EQ(launches.size(), 3);
  CHECK_EQ(launches.back().config.gridDimX, 20);
  failures.clear();
}

}  // namespace
}  // namespace tilepipe::testing
