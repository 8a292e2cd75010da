// What the GPU backend asks of the driver, and makes of its answers, against the mock driver.
#include <array>

#include <tilepipe/ops/gemm/device/operands.h>
#include <tilepipe/ops/gemm/planning.h>
#include <tilepipe/runtime/module/module.h>

#include "tests/runtime/add_kernel.h"
#include "tests/runtime/mock_driver.h"
#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

using isa::detail::ProbeBoard;
using isa::detail::ProbeTrace;
using Params = std::array<u8, 4>;

// Starts each test afresh, and checks that it gave everything back, inside the context.
struct FreshDriver {
  FreshDriver() { mock = {}; }
  FreshDriver(const FreshDriver&) = delete;
  FreshDriver& operator=(const FreshDriver&) = delete;
  ~FreshDriver() {
    CHECK_EQ(mock.live_objects, 0);
    CHECK_EQ(mock.context_users, 0);
    CHECK_EQ(mock.calls_outside_context, 0);
  }

  static DeviceContext open(const DeviceOptions& options = {}) {
    return must(DeviceContext::open("gpu", options));
  }

  absl::StatusOr<Kernel> load(const DeviceContext& device, BlockShape shape, int smem_bytes = 0) {
    mock.facts = {shape, smem_bytes, sizeof(Params)};
    return Kernel::load(device, std::to_string(++kernels), [] {
      return absl::StatusOr<detail::KernelImage>(
          detail::KernelImage{.name = "Mocked", .cubin = "code"});
    });
  }

  MockGpu& mock = mock_gpu();
  int kernels = 0;
};

TEST_CASE_FIXTURE(FreshDriver,
                  "only a Hopper or a Blackwell with a new enough driver counts as a GPU") {
  const DeviceInfo info = must(DeviceContext::gpu_or_simulator()).info();
  CHECK_EQ(info.name, "Mock GPU");
  CHECK_EQ(info.sms, MockGpu::kSms);
  CHECK_FALSE(info.simulated);
  CHECK_REFUSED(DeviceContext::open("gpu", {.ordinal = 1}), "no GPU 1; the machine has 1");
  CHECK_REFUSED(DeviceContext::open("gpu", {.wait_limit_seconds = 0}), "wait_limit_seconds");

  mock.major = 8;
  CHECK_REFUSED(DeviceContext::open("gpu"), "Mock GPU (sm_80)");
  CHECK(must(DeviceContext::gpu_or_simulator()).info().simulated);
  mock.major = 10;
  CHECK_EQ(must(DeviceContext::open("gpu")).info().arch, "sm_100a");
  mock.major = 12;
  CHECK_EQ(must(DeviceContext::open("gpu")).info().smem_bytes, 101376);
  mock.major = 9;
  mock.driver_version = 11080;
  CHECK_REFUSED(DeviceContext::open("gpu"), "driver is for CUDA 11.8");
  CHECK(must(DeviceContext::gpu_or_simulator()).info().simulated);
}

TEST_CASE_FIXTURE(FreshDriver,
                  "work reaches the driver, and the caller's own context is put back") {
  int other = 0;
  mock.current = reinterpret_cast<CUcontext>(&other);
  const DeviceContext device = open();
  const DeviceTensor x = must(device.upload(filled(DType::kU8, {4}, 1)));
  auto* const bytes = static_cast<u8*>(x.view().data);
  const Stream stream = must(device.create_stream());
  const Event start = must(stream.record());
  REQUIRE_OK(stream.fill(bytes, 7, 1));
  REQUIRE_OK(stream.copy(bytes + 3, bytes, 1));
  REQUIRE_OK(stream.launch(must(stream.capture(absl::OkStatus))));
  REQUIRE_OK(must(device.borrow_stream(stream.native())).wait(start));
  CHECK_EQ(must(must(stream.record()).seconds_since(start)), 0.25);
  CHECK_EQ(values_of(must(x.download())), std::vector<double>{7, 1, 1, 7});
  CHECK(mock.current == reinterpret_cast<CUcontext>(&other));
}

TEST_CASE_FIXTURE(FreshDriver, "the last owner of a device may be assigned over") {
  Stream stream = must(open().create_stream());
  stream = simulator().stream();
  CHECK_EQ(mock.context_users, 0);
  Kernel kernel = must(load(open(), {}));
  kernel = must(load_kernel<Add>(simulator()));
  CHECK_EQ(mock.context_users, 0);
}

TEST_CASE_FIXTURE(FreshDriver, "a tensor map's arguments reach the driver in its own terms") {
  const DeviceContext device = open();
  const DeviceBuffer buffer = must(device.allocate(256));
  TensorMapSpec spec{.address = buffer.data(),
                     .dtype = DType::kBf16,
                     .rank = 3,
                     .dims = {100, 200, 3},
                     .stride_bytes = {256, i64{1} << 33},
                     .box = {16, 32, 1},
                     .element_strides = {1, 2, 1, 1, 1}};
  CHECK_EQ(bit_cast<std::array<u8, sizeof(TensorMap)>>(must(device.encode(spec))).back(), 0x5a);
  CHECK(mock.map.address == buffer.data());
  CHECK_EQ(mock.map.type, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
  CHECK_EQ(mock.map.dims, std::vector<cuuint64_t>{100, 200, 3});
  CHECK_EQ(mock.map.strides, std::vector<cuuint64_t>{256, u64{1} << 33});
  CHECK_EQ(mock.map.box, std::vector<cuuint32_t>{16, 32, 1});
  CHECK_EQ(mock.map.steps, std::vector<cuuint32_t>{1, 2, 1});
  CHECK_EQ(mock.map.interleave, CU_TENSOR_MAP_INTERLEAVE_NONE);
  CHECK_EQ(mock.map.swizzle, CU_TENSOR_MAP_SWIZZLE_NONE);
  CHECK_EQ(mock.map.fill, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);

  const auto encoded = [&]() -> const MockGpu::Map& {
    must(device.encode(spec));
    return mock.map;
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
  CHECK_EQ(mock.map.fill, CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA);
}

TEST_CASE_FIXTURE(FreshDriver, "a launch has the attributes of its kernel, and no others") {
  const DeviceContext device = open();
  const Stream stream = must(device.create_stream());
  const Kernel tuned =
      must(load(device, {.threads = 384, .cluster = 4, .overlaps_previous = true}, 200000));
  CHECK_EQ(mock.smem_limit, 200000);
  CHECK_EQ(tuned.persistent_blocks(1000), 4 * MockGpu::kResidentClusters);
  REQUIRE_OK(tuned.launch(stream, 8, Params{1, 2, 3, 4}));
  const auto [config, attributes, params] = mock.launches.at(0);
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

  const Kernel plain = must(load(device, {}));
  CHECK_EQ(plain.persistent_blocks(1000), MockGpu::kSms * MockGpu::kBlocksPerSm);
  REQUIRE_OK(plain.launch(stream, 1, Params{}));
  CHECK(mock.launches.at(1).attributes.empty());
  CHECK_REFUSED(load(device, {}, kMaxSmemBytes + 1), "bytes of shared memory");
}

TEST_CASE_FIXTURE(FreshDriver, "the driver's errors become statuses that name the call") {
  const DeviceContext device = open();
  const Kernel kernel = must(load(device, {}));
  mock.failures = {{"cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY},
                   {"cuLaunchKernelEx", CUDA_ERROR_INVALID_VALUE},
                   {"cuStreamSynchronize", CUDA_ERROR_LAUNCH_FAILED},
                   {"cuFuncSetAttribute", CUDA_ERROR_UNKNOWN},
                   {"cuEventRecord", CUDA_ERROR_UNKNOWN}};
  const absl::Status full = device.allocate(64).status();
  CHECK(absl::IsResourceExhausted(full));
  CHECK_REFUSED(full, "allocating 64 bytes: cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY (2)");
  CHECK(absl::IsInvalidArgument(kernel.launch(device.stream(), 1, Params{})));
  CHECK(absl::IsInternal(device.stream().synchronize()));
  CHECK_REFUSED(load(device, {}), "cuFuncSetAttribute failed with an error (999)");
  CHECK_REFUSED(device.stream().record(), "cuEventRecord failed");
}

TEST_CASE_FIXTURE(FreshDriver, "a lean launch spills into y and z, and passes its count") {
  const DeviceContext device = open();
  mock.facts = {{.threads = 256}, 0, 16, {.per_block = 256, .params_bytes = sizeof(Params)}};
  const Kernel kernel = must(Kernel::load(device, "lean", [] {
    return absl::StatusOr<detail::KernelImage>(
        detail::KernelImage{.name = "Lean", .cubin = "code"});
  }));
  for (const i64 count : {i64{0}, i64{1} << 40})
    REQUIRE_OK(kernel.launch_items(device.stream(), count, Params{1, 2, 3, 4}));
  REQUIRE_EQ(mock.launches.size(), 1);
  const CUlaunchConfig& config = mock.launches[0].config;
  CHECK((config.gridDimX == 65536 && config.gridDimY == 32768 && config.gridDimZ == 2));
  CHECK(mock.launches[0].params == std::vector<u8>{1, 2, 3, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0});
}

TEST_CASE_FIXTURE(FreshDriver, "a GPU gets its machine code from NVRTC or from the program") {
  const Module module("idle.h", R"(struct Idle {
    using Params = int;
    struct Smem {};
    static constexpr tilepipe::BlockShape kShape{};
    TILEPIPE_DEVICE static void run(const Params&, Smem&) {}
  };)");
  for (const bool debug : {false, true}) {
    REQUIRE_OK(module.kernel(open({.debug = debug}), "Idle").status());
    CHECK_EQ(std::exchange(mock.image_start, ""), "\177ELF");
  }
  CHECK_REFUSED(Module("broken.h", "\nint x = misspelt;").kernel(open(), "K"), "broken.h(2)");
  REQUIRE_OK(load_kernel<Add>(open()).status());
  CHECK_EQ(mock.image_start, "\177ELF");
  CHECK_REFUSED(load_kernel<Add>(open({.debug = true})), "the option PROBED");
  CHECK_REFUSED((load_kernel<AddKernel<64, 1>>(open())), "name it to tilepipe_add_kernels");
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

TEST_CASE_FIXTURE(FreshDriver, "in debug mode a hang names the stuck role, barrier and line") {
  const DeviceContext device = open({.debug = true, .wait_limit_seconds = 0.5});
  const Kernel kernel = must(load(device, {.overlaps_previous = true}));
  CHECK_EQ(mock.probe.wait_limit_ns, 500'000'000);
  CHECK(mock.probe.trace == nullptr);
  mock.kernel = [&] {
    write_names(*mock.probe.board);
    for (int block = 3; block < 100; ++block) {
      for (int warp = 0; warp < 4; ++warp) {
        ProbeBoard::Stuck& stuck = mock.probe.board->stuck[block][warp];
        stuck = {.line = 57, .block = block, .barrier = kFullBarrier, .parity = 1, .file = {}};
        stuck.file.assign("gemm.h");
      }
    }
  };
  mock.failures["cuStreamSynchronize"] = CUDA_ERROR_LAUNCH_FAILED;
  const absl::Status status = kernel.launch(device.stream(), 100, Params{});
  CHECK(mock.launches.at(0).attributes.empty());
  CHECK_REFUSED(status,
                "gemm.h:57: 'math' of block 3 waits on 'operands.full' of stage 2 with "
                "parity 1; owed by 'load'");
  const std::optional<Report> report = Report::from(status);
  REQUIRE(report.has_value());
  CHECK_EQ(name_of(report->kind), "deadlock");
  CHECK_EQ(report->kernel, "Mocked");
  CHECK_EQ(report->lines.size(), 1);

  // Any other fault is the driver's own error, and owes nothing to the launch before.
  mock.kernel = nullptr;
  CHECK_REFUSED(kernel.launch(device.stream(), 1, Params{}), "CUDA_ERROR_LAUNCH_FAILED");
  const Stream stream = must(device.create_stream());
  CHECK_REFUSED(stream.capture([&] { return kernel.launch(stream, 1, Params{}); }),
                "cannot be captured");
}

TEST_CASE_FIXTURE(FreshDriver,
                  "a GPU's trace becomes a timeline, with each block on its own clock") {
  using Kind = ProbeTrace::Kind;
  const DeviceContext device = open({.trace = true});
  const Kernel kernel = must(load(device, {}));
  mock.kernel = [&] {
    write_names(*mock.probe.board);
    for (int block = 0; block < 2; ++block) {
      const u64 start = 5000 + 70000 * block;
      const auto record = [&](int warp, Kind kind, u64 begin, u64 end) {
        ProbeTrace::Warp& log = mock.probe.trace->warps[block][warp];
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
  CHECK_EQ(timeline.cycles_per_us, MockGpu::kClockKhz / 1000);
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

TEST_CASE_FIXTURE(FreshDriver, "a warm product only launches, at any M that its kernel serves") {
  const DeviceContext device = open();
  mock.facts = {{384, 2, 1, true}, 0, sizeof(detail::GemmParams<>)};
  const auto multiply = [&](i64 m) {
    const GemmArguments x = must(placeholders_for({m, 4096, 4096}));
    return gemm(x.a, x.b, x.d, device.stream(),
                {.max_sms = 20, .tiling = {Schedule::kCooperative, 128, 256, 0, 0, 2, 1}});
  };
  REQUIRE_OK(multiply(4096));
  for (const char* call : {"cuMemAlloc", "cuStreamSynchronize", "cuCtxSynchronize", "cuMemcpyDtoH",
                           "cuMemcpyHtoD", "cuModuleLoadData"})
    mock.failures[call] = CUDA_ERROR_UNKNOWN;
  REQUIRE_OK(multiply(4096));
  REQUIRE_OK(multiply(3000));
  REQUIRE_EQ(mock.launches.size(), 3);
  CHECK_EQ(mock.launches.back().config.gridDimX, 20);
  mock.failures.clear();
}

}  // namespace
}  // namespace tilepipe::testing
