// Work that a card may run side by side: loads and TMA, dependent launches, and streams.
#include <absl/strings/match.h>

#include <tilepipe/runtime/module/module.h>

#include "tests/runtime/sim/mistakes/harness.h"
#include "tests/runtime/sim/mistakes/overlap_kernels.h"
#include "tests/support/matrices.h"

namespace tilepipe::mistakes {
namespace {

using namespace testing;

// Four rows of ones in each of four buffers, and the kernels that go from one to another.
struct Rows4 {
  explicit Rows4(const DeviceContext& on) : device(on) {
    for (int i = 0; i < 4; ++i)
      buffers.push_back(must(device.upload(filled(DType::kF32, {4, 32}, 1))));
  }

  absl::Status run(const std::string& type, int from, int to, const Stream& stream) const {
    static const Module kModule = must(
        Module::from_file(TILEPIPE_SOURCE_DIR "/tests/runtime/sim/mistakes/overlap_kernels.h"));
    RowParams p{{}, {bit_cast<u64>(buffers[to].view().data)}};
    REQUIRE_OK(bind(device, "x", buffers[from], p.x));
    return must(kModule.kernel(device, "tilepipe::mistakes::" + type)).launch(stream, 1, p);
  }
  absl::Status add_one(const std::string& how, int from, int to) const {
    return add_one(how, from, to, device.stream());
  }
  absl::Status add_one(const std::string& how, int from, int to, const Stream& stream) const {
    return run("AddOne<tilepipe::mistakes::Start::k" + how + ">", from, to, stream);
  }
  double first_of(int buffer) const { return must(buffers[buffer].download()).get(0); }

  DeviceContext device;
  std::vector<DeviceTensor> buffers;
};

void check_blames(const absl::Status& status, ReportKind kind, const std::string& mistake) {
  INFO(status.ToString());
  CHECK(report_of({status, {}}).kind == kind);
  const std::vector<std::string> lines = blamed_lines(mistake);
  REQUIRE_EQ(lines.size(), 2);
  for (const std::string& line : lines)
    CHECK_REFUSED(status, line.substr(line.rfind('/') + 1) + ":");
}

TEST_CASE("a refill that can overtake ordinary loads is reported with both lines") {
  for (const DeviceContext& device : both_simulators("sm90")) {
    const Rows4 rows(device);
    check_blames(rows.run("SumRows<false>", 0, 1, device.stream()), ReportKind::kMissingProxyFence,
                 "refill-without-fence");
    REQUIRE_OK(rows.run("SumRows<true>", 0, 1, device.stream()));
    CHECK_EQ(rows.first_of(1), 4);
  }
}

TEST_CASE("a dependent launch must wait before it reads what the one before it writes") {
  for (const DeviceContext& device : both_simulators("sm90")) {
    const Rows4 rows(device);
    REQUIRE_OK(rows.add_one("Waits", 0, 1));
    REQUIRE_OK(rows.add_one("Waits", 1, 2));
    CHECK_EQ(rows.first_of(2), 3);
    REQUIRE_OK(rows.add_one("Waits", 0, 1));
    check_blames(rows.add_one("LoadsEarly", 1, 2), ReportKind::kGlobalRace, "load-before-wait");
  }
}

TEST_CASE("overlap passes through a kernel that releases its dependents before its own wait") {
  for (const DeviceContext& device : both_simulators("sm90")) {
    const Rows4 rows(device);
    const auto chain_through = [&](const std::string& how) {
      REQUIRE_OK(device.synchronize());
      REQUIRE_OK(rows.add_one("Waits", 0, 1));
      REQUIRE_OK(rows.add_one(how, 0, 2));
      return rows.add_one("LoadsEarly", 1, 3);
    };
    REQUIRE_OK(chain_through("Waits"));
    CHECK_REFUSED(chain_through("ReleasesEarly"), "2 launches back");
  }
}

TEST_CASE("work in two streams races unless an event or the host orders it") {
  for (const DeviceContext& device : both_simulators("sm90")) {
    const Rows4 rows(device);
    const Stream first = must(device.create_stream());
    const Stream second = must(device.create_stream());
    const auto read_after = [&](absl::FunctionRef<absl::Status()> order) {
      REQUIRE_OK(device.synchronize());
      REQUIRE_OK(rows.add_one("Waits", 0, 1, first));
      REQUIRE_OK(order());
      return rows.add_one("Waits", 1, 2, second);
    };
    CHECK_REFUSED(read_after(absl::OkStatus), "in another stream");
    REQUIRE_OK(read_after([&] { return second.wait(must(first.record())); }));
    REQUIRE_OK(read_after([&] { return first.synchronize(); }));
    // Reads alone do not race, and a fill is work like any other.
    REQUIRE_OK(rows.add_one("Waits", 1, 3, first));
    CHECK_REFUSED(first.fill(rows.buffers[1].view().data, 0, 4), "in another stream");
  }
}

TEST_CASE("constant weights may be quantised two launches before their product") {
  const HostTensor w = normal(DType::kBf16, 256, 512, 1);
  const HostTensor x = normal(DType::kBf16, 8, 512, 2);
  for (const DeviceContext& device : both_simulators("sm90")) {
    const Stream stream = device.stream();
    const std::array inputs{must(device.upload(w)), must(device.upload(x))};
    const Fp8Tensor b = must(Fp8Tensor::allocate(device, 256, 512, Fp8Block::k128x128));
    const Fp8Tensor a = must(Fp8Tensor::allocate(device, 8, 512, Fp8Block::k1x128));
    const DeviceTensor d = must(device.allocate(DType::kBf16, {8, 256}));
    GemmOptions options = swapped(16, 64, 1);
    options.constant_weights = true;
    REQUIRE_OK(quantize_fp8(inputs[0], b, stream));
    REQUIRE_OK(quantize_fp8(inputs[1], a, stream));
    REQUIRE_OK(gemm(a, b, d, stream, options));
    CHECK_LE(relative_error(must(d.download()),
                            exact_product(must(a.download()), must(b.download()), DType::kF64)),
             0x1p-8);
    REQUIRE_OK(quantize_fp8(inputs[0], b, stream));
    CHECK_REFUSED(gemm(a, b, d, stream, options), "the launch before it");
  }
}

}  // namespace
}  // namespace tilepipe::mistakes
