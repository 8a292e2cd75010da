// Host tensors, and a device's memory, streams, events, graphs and launches.
#include <array>
#include <cmath>
#include <thread>

#include <tilepipe/runtime/device/kernel.h>

#include "tests/runtime/device/add_kernel.h"
#include "tests/support/testing.h"

namespace tilepipe::testing {
namespace {

using Numbers = std::vector<double>;

Add::Params adding(i32 addend, const TensorRef& to) {
  return {{reinterpret_cast<u64>(to.data)}, addend};
}
DeviceTensor four_zeros(const DeviceContext& device) {
  return must(device.upload(filled(DType::kI32, {4}, 0)));
}
Numbers contents(const DeviceTensor& tensor) { return values_of(must(tensor.download())); }

TEST_CASE("views of a host tensor slice, transpose and copy") {
  const HostTensor x = must(HostTensor::of(DType::kBf16, {2, 3}, Numbers{1, 2, 3, 4, 5, 6}));
  const auto seen = [](const TensorRef& view) {
    return values_of(must(HostTensor::copy_of(view)));
  };
  CHECK_EQ(seen(x.view().transposed()), Numbers{1, 4, 2, 5, 3, 6});
  CHECK_EQ(seen(x.view().slice(1, 1, 99)), Numbers{2, 3, 5, 6});
  CHECK(seen(x.view().slice(0, 2, 1)).empty());
  CHECK(seen(x.view().slice(2, 0, 1)).empty());
  CHECK_EQ(values_of(must(x.with_padded_rows())),
           Numbers{1, 2, 3, 0, 0, 0, 0, 0, 4, 5, 6, 0, 0, 0, 0, 0});
  CHECK_REFUSED(HostTensor::of(DType::kF32, {2}, Numbers{1}), "do not fill the shape [2]");
  CHECK_REFUSED(HostTensor::zeros(DType::kF32, {2, -1}), "negative size");
  CHECK_REFUSED(HostTensor::zeros(DType::kF32, {1L << 40, 1L << 40}), "2^48");
}

TEST_CASE("a host tensor rounds and clamps as it converts") {
  const HostTensor x = must(HostTensor::of(DType::kF64, {4}, Numbers{2.5, -0.3, 1e30, -1e30}));
  CHECK_EQ(values_of(must(x.converted(DType::kI8))), Numbers{2, 0, 127, -128});
  CHECK_EQ(values_of(must(x.converted(DType::kU64))), Numbers{2, 0, 0x1p64, 0});
  CHECK_EQ(values_of(must(x.converted(DType::kE4m3))), Numbers{2.5, -0.3125, 448, -448});
  CHECK_EQ(values_of(must(x.converted(DType::kE2m1))), Numbers{2, -0.5, 6, -6});
  CHECK_EQ(filled(DType::kI32, {1}, std::nan("")).get(0), 0);
}

TEST_CASE("a host tensor rounds to bf16 as the type does, at and beside every tie") {
  HostTensor x = filled(DType::kBf16, {1}, 0);
  int wrong = 0;
  for (u32 code = 0; code < 0x10000; ++code) {
    const double tie = bit_cast<float>(code << 16 | 0x8000);
    for (const double value : {tie, std::nextafter(tie, 0.0), std::nextafter(tie, 2 * tie)}) {
      x.set(0, value);
      wrong += (x.bytes()[0] | x.bytes()[1] << 8) != bf16::from(value).bits ? 1 : 0;
    }
  }
  CHECK_EQ(wrong, 0);
}

TEST_CASE("a device is opened by its name, and never stands in for another") {
  const DeviceInfo info = simulator({.sms = 7}).info();
  CHECK(info.simulated);
  CHECK_EQ(info.sms, 7);
  CHECK_REFUSED(DeviceContext::open("cpu"), "the device is 'cpu'");
  CHECK_REFUSED(DeviceContext::open("sim:sm90", {.sms = 0}), "sms is 0");
  CHECK(absl::IsNotFound(DeviceContext::open("gpu", {.ordinal = 1000}).status()));
  CHECK(must(DeviceContext::gpu_or_simulator({.ordinal = 1000})).info().simulated);
}

DEVICE_TEST("buffers are aligned, and take copies and fills in order") {
  const DeviceBuffer buffer = must(device.allocate(8));
  auto* const bytes = static_cast<u8*>(buffer.data());
  CHECK_EQ(reinterpret_cast<u64>(bytes) % 256, 0);
  std::array<u8, 8> host{1, 2, 3, 4, 5, 6, 7, 8};
  REQUIRE_OK(device.write(bytes, host));
  const Stream stream = must(device.create_stream());
  REQUIRE_OK(stream.fill(bytes + 1, 9, 2));
  REQUIRE_OK(stream.copy(bytes + 5, bytes, 2));
  REQUIRE_OK(device.read(host, bytes));
  CHECK_EQ(host, std::array<u8, 8>{1, 9, 9, 4, 5, 1, 9, 8});

  const HostTensor empty = filled(DType::kF32, {0, 3}, 0);
  CHECK(same_bits(must(must(device.upload(empty)).download()), empty));
  CHECK_REFUSED(device.allocate(~size_t{0}), "2^48");
}

TEST_CASE("the simulator refuses memory that is not its own") {
  const DeviceContext device = simulator();
  std::array<u8, 8> host{};
  void* freed = nullptr;
  {
    const DeviceBuffer buffer = must(device.allocate(7));
    freed = buffer.data();
    CHECK_REFUSED(device.write(buffer.data(), host), "not inside a buffer");
    CHECK_REFUSED(simulator().stream().fill(buffer.data(), 0, 1), "not inside a buffer");
  }
  CHECK_REFUSED(device.stream().fill(freed, 0, 1), "not inside a buffer");
  CHECK_REFUSED(device.read(host, host.data()), "not inside a buffer");
  CHECK_REFUSED(device.borrow_stream(host.data()), "cannot use the CUDA stream");
}

DEVICE_TEST("an event orders one stream after another") {
  const Kernel add = must(load_kernel<Add>(device));
  const DeviceTensor x = four_zeros(device);
  const Stream first = must(device.create_stream());
  const Stream second = must(device.create_stream());
  const Event start = must(first.record());
  REQUIRE_OK(add.launch(first, 4, adding(1, x)));
  REQUIRE_OK(second.wait(must(first.record())));
  REQUIRE_OK(add.launch(second, 2, adding(10, x)));
  CHECK_GT(must(must(second.record()).seconds_since(start)), 0);
  REQUIRE_OK(second.synchronize());
  CHECK_EQ(contents(x), Numbers{11, 11, 1, 1});
}

DEVICE_TEST("a graph runs when it is launched, with the params that it was captured with") {
  const Kernel add = must(load_kernel<Add>(device));
  const DeviceTensor x = four_zeros(device);
  const Stream stream = must(device.create_stream());
  Add::Params params = adding(5, x);
  const Graph graph = must(stream.capture([&] {
    TILEPIPE_RETURN_IF_ERROR(stream.fill(x.view().data, 0, sizeof(i32)));
    return add.launch(stream, 4, params);
  }));
  params.addend = 100;
  CHECK_EQ(contents(x), Numbers{0, 0, 0, 0});
  for (int i = 0; i < 3; ++i) REQUIRE_OK(stream.launch(graph));
  CHECK_EQ(contents(x), Numbers{5, 15, 15, 15});

  CHECK_REFUSED(device.stream().capture(absl::OkStatus), "default stream cannot be captured");
  CHECK_REFUSED(stream.capture([&] { return add.launch(stream, 3, params); }), "blocks is 3");
  REQUIRE_OK(add.launch(stream, 2, params));
  CHECK_EQ(contents(x), Numbers{105, 115, 15, 15});
}

DEVICE_TEST("a launch that the card would refuse runs nothing") {
  const Kernel add = must(load_kernel<Add>(device));
  const DeviceTensor x = four_zeros(device);
  for (const i64 blocks : {3L, -2L, 1L << 31}) {
    CHECK_REFUSED(add.launch(device.stream(), blocks, adding(1, x)),
                  "multiple of its cluster of 2");
  }
  CHECK_REFUSED(add.launch(device.stream(), 2, 1), "the params are 4 bytes");
  REQUIRE_OK(add.launch(device.stream(), 0, adding(1, x)));

  const DeviceContext other = simulator();
  const Stream foreign = must(other.create_stream());
  CHECK_REFUSED(add.launch(foreign, 2, adding(1, x)), "another device");
  CHECK_REFUSED(device.stream().wait(must(foreign.record())), "another device");
  CHECK_REFUSED(device.stream().launch(must(foreign.capture(absl::OkStatus))), "another device");
  CHECK_EQ(contents(x), Numbers{0, 0, 0, 0});
}

TEST_CASE("a kernel that the card could not hold does not load") {
  const DeviceContext device = simulator({.sms = 5});
  CHECK_REFUSED((load_kernel<AddKernel<1056, 1>>(device)), "1056 threads");
  CHECK_REFUSED((load_kernel<AddKernel<32, 16>>(device)), "16 blocks in a cluster");
  CHECK_REFUSED((load_kernel<AddKernel<32, 8>>(device)), "5 SMs cannot hold");
  const Kernel add = must(load_kernel<Add>(device));
  CHECK_EQ(add.persistent_blocks(1), 2);
  CHECK_EQ(add.persistent_blocks(100), 4);
}

TEST_CASE("a tensor keeps its device alive, and the device works on after a report") {
  const DeviceTensor x = four_zeros(simulator());
  const DeviceContext& device = x.buffer().device();
  const Kernel add = must(load_kernel<Add>(device));
  const std::optional<Report> report = Report::from(add.launch(device.stream(), 2, Add::Params{}));
  REQUIRE(report.has_value());
  CHECK_EQ(name_of(report->kind), "out-of-bounds");
  REQUIRE_OK(add.launch(device.stream(), 4, adding(1, x)));
  CHECK_EQ(contents(x), Numbers{1, 1, 1, 1});
}

absl::StatusOr<HostTensor> count_to_twenty(const DeviceContext& device) {
  TILEPIPE_ASSIGN_OR_RETURN(const Kernel add, load_kernel<Add>(device));
  TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device.create_stream());
  TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor x, device.allocate(DType::kI32, {2}));
  TILEPIPE_RETURN_IF_ERROR(stream.fill(x.view().data, 0, x.buffer().size()));
  for (int i = 0; i < 20; ++i) TILEPIPE_RETURN_IF_ERROR(add.launch(stream, 2, adding(1, x)));
  return x.download();
}

DEVICE_TEST("several threads share a device") {
  std::array<absl::StatusOr<HostTensor>, 4> results;
  std::vector<std::thread> threads;
  threads.reserve(results.size());
  for (auto& result : results) threads.emplace_back([&] { result = count_to_twenty(device); });
  for (std::thread& thread : threads) thread.join();
  for (auto& result : results) CHECK_EQ(values_of(must(std::move(result))), Numbers{20, 20});
}

}  // namespace
}  // namespace tilepipe::testing
