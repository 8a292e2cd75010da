#include <algorithm>
#include <array>

#include <tilepipe/pipeline/load/bind.h>
#include <tilepipe/runtime/device/kernel.h>

#include "tests/pipeline/copy_kernels.h"
#include "tests/pipeline/how_to_kernel.h"
#include "tests/support/integers.h"

namespace tilepipe::testing {
namespace {

DEVICE_TEST("a box of five dimensions hangs over every edge, and blocks add it up") {
  constexpr int kBlocks = 3;
  const Extents shape{3, 4, 2, 5, 72};
  const std::array box{2, 3, 2, 4, 64};
  const HostTensor x = integers(DType::kF32, shape, 1, 99, 1);
  const DeviceTensor input = must(device.upload(x));
  const DeviceTensor output = must(device.upload(filled(DType::kF32, shape, 0.5)));
  FiveDimensions::Params p{.x = {}, .y = {}, .from = {-1, 2, 0, -2, 12}, .to = {1, 0, 1, 2, 20}};
  REQUIRE_OK(bind(device, "x", input, p.x));
  REQUIRE_OK(bind(device, "y", output, p.y));
  CHECK(std::ranges::equal(p.x.shape, shape));
  REQUIRE_OK(must(load_kernel<FiveDimensions>(device)).launch(device.stream(), kBlocks, p));

  const Extents strides = x.view().strides;
  Numbers expected(x.size(), 0.5);
  for (i64 i = 0; i < x.size(); ++i) {
    i64 source = 0;
    bool copied = true;
    for (int d = 0; d < 5; ++d) {
      const i64 in_box = i / strides[d] % shape[d] - p.to[d];
      const i64 from = p.from[d] + in_box;
      copied = copied && in_box >= 0 && in_box < box[d] && from >= 0 && from < shape[d];
      source += from * strides[d];
    }
    if (copied) expected[i] += kBlocks * x.get(source);
  }
  CHECK_EQ(std::ranges::count(expected, 0.5), x.size() - 2 * 52);
  CHECK_EQ(values_of(must(output.download())), expected);
}

DEVICE_TEST("a gather follows its table, and gives zeros past its end and for bad entries") {
  constexpr int kPages = 5;
  constexpr int kPageRows = 24;
  constexpr int kCols = 60;
  constexpr int kEnd = 43;
  const HostTensor x = integers(DType::kF32, {kPages, kPageRows, kCols}, 1, 99, 1);
  HostTensor table = integers(DType::kI32, {kEnd}, -1, kPageRows, 2);
  table.set(0, 3);
  table.set(1, 1);
  table.set(8, -1);
  table.set(9, kPageRows);
  const DeviceTensor inputs[] = {must(device.upload(x)), must(device.upload(table))};
  const DeviceTensor output = must(device.allocate(DType::kF32, {2, 48, 64}));
  Gathers::Params p{};
  p.end = kEnd;
  REQUIRE_OK(bind(device, "x", inputs[0], p.paged));
  REQUIRE_OK(bind(device, "x", inputs[0], p.rows));
  REQUIRE_OK(bind(device, "table", inputs[1], p.table));
  REQUIRE_OK(bind(device, "out", output, p.out));
  REQUIRE_OK(must(load_kernel<Gathers>(device)).launch(device.stream(), 1, p));

  Numbers expected;
  const auto append = [&](bool present, double batch, double row) {
    for (int col = 4; col < 68; ++col) {
      const bool inside = present && row >= 0 && row < kPageRows && col < kCols;
      expected.push_back(inside ? x.get(static_cast<i64>(batch * kPageRows + row) * kCols + col)
                                : 0);
    }
  };
  for (int row = 8; row < 56; ++row)
    append(row / 8 * 8 < kEnd, table.get(row / kPageRows), row % kPageRows);
  for (int row = 8; row < 56; ++row) append(row < kEnd, 1, table.get(row % kEnd));
  CHECK_EQ(values_of(must(output.download())), expected);
}

absl::StatusOr<HostTensor> round_trip(const DeviceContext& device, int col, bool fences) {
  const DeviceTensor x = must(device.upload(filled(DType::kI32, {308}, 0)));
  const DeviceTensor y = must(device.upload(filled(DType::kI32, {2, 300}, 5000)));
  BulkRoundTrip::Params p{.written = {}, .x = {}, .y = {}, .col = col, .fences = fences};
  REQUIRE_OK(bind(device, "x", x, p.written));
  REQUIRE_OK(bind(device, "x", x, p.x));
  REQUIRE_OK(bind(device, "y", y, p.y));
  TILEPIPE_RETURN_IF_ERROR(must(load_kernel<BulkRoundTrip>(device)).launch(device.stream(), 1, p));
  return y.download();
}

DEVICE_TEST("a bulk copy reads what the launch has stored, and reduces") {
  const HostTensor y = must(round_trip(device, 8, true));
  for (int i = 0; i < 300; ++i) {
    REQUIRE_EQ(y.get(i), (i + 8) * (i + 8));
    REQUIRE_EQ(y.get(300 + i), std::max((i + 8) * (i + 8), 5000));
  }
}

TEST_CASE("a bulk copy is reported past its matrix, or with no fence after the stores") {
  CHECK_REFUSED(round_trip(simulator(), 12, true), "a bulk copy is not inside its matrix");
  CHECK_REFUSED(round_trip(simulator(), 8, false), "fence_proxy_async_global");
}

HOPPER_TEST("a source of one's own fills a stage, and a result goes back through shared memory") {
  const HostTensor x = integers(DType::kBf16, {64, 64}, -99, 99, 1);
  const DeviceTensor input = must(device.upload(x));
  const DeviceTensor output = must(device.allocate(DType::kBf16, {64, 64}));
  HowTo::Params p{};
  REQUIRE_OK(bind(device, "x", input, p.x));
  REQUIRE_OK(bind(device, "y", output, p.y));
  REQUIRE_OK(must(load_kernel<HowTo>(device)).launch(device.stream(), 1, p));
  Numbers expected = values_of(must(HostTensor::copy_of(x.view().transposed())));
  for (double& value : expected) value *= 2;
  CHECK_EQ(values_of(must(output.download())), expected);
}

TEST_CASE("bind names the rule that a tensor, a paged cache or a run breaks") {
  const DeviceContext device = simulator();
  const DeviceTensor memory = must(device.allocate(DType::kF32, {4096}));
  void* data = memory.view().data;
  FiveDimensions::Params p{};
  CHECK_REFUSED(bind(device, "x", {data, DType::kF32, {2, 2, 2, 8}}, p.x), "it needs 5 of each");
  CHECK_REFUSED(bind(device, "x", {data, DType::kF32, {2, 2, 2, 2, 8}, {65, 32, 16, 8, 1}}, p.x),
                "x has a batch stride of 260 bytes");
  CHECK_REFUSED(bind(device, "y", {data, DType::kF32, {1, 1, 1, 1, 7}}, p.y),
                "y has rows of 28 bytes");
  Gathers::Params gathers{};
  CHECK_REFUSED(bind(device, "k", {data, DType::kF32, {2, 12, 64}}, gathers.paged),
                "with a multiple of 8 rows");
  BulkRoundTrip::Params bulk{};
  CHECK_REFUSED(bind(device, "x", {data, DType::kI32, {2, 301}}, bulk.x),
                "x has a row stride of 1204 bytes");
}

}  // namespace
}  // namespace tilepipe::testing
