// Tile workspaces, and the column sum on them.
#include <cmath>
#include <numeric>
#include <set>

#include <tilepipe/ops/reduce/column_sum.h>

#include "tests/runtime/tuning/fixtures.h"

namespace tilepipe::testing {
namespace {

DEVICE_TEST("a tile workspace has a slot for each tile only if deterministic") {
  const Stream stream = device.stream();
  const TileWorkspace none = must(alloc_tile_workspace(std::nullopt, 4, DType::kF32, device, true));
  CHECK((!none.tensor && none.tile_stride == 0));
  CHECK_FALSE(must(finalize_tile_workspace(std::nullopt, true, stream)).has_value());

  TileWorkspace shared = must(alloc_tile_workspace(Extents{2, 3}, 4, DType::kF32, device, false));
  CHECK((shared.tensor->view().shape == Extents{2, 3} && shared.tile_stride == 0));
  const void* memory = shared.tensor->view().data;
  const auto same = must(finalize_tile_workspace(std::move(shared.tensor), false, stream));
  CHECK_EQ(same->view().data, memory);
  CHECK(read_values(*same) == Values(6, 0));

  TileWorkspace slots = must(alloc_tile_workspace(Extents{2, 3}, 4, DType::kF32, stream, true));
  CHECK((slots.tensor->view().shape == Extents{2, 3, 4} && slots.tile_stride == 1));
  CHECK(read_values(*slots.tensor) == Values(24, 0));
  Values counting(24);
  std::iota(counting.begin(), counting.end(), 0);
  REQUIRE_OK(device.write(slots.tensor->view().data,
                          must(HostTensor::of(DType::kF32, {24}, counting)).bytes()));
  // The same memory with the tiles outermost, into a transposed output of another type.
  const DeviceTensor narrow = upload(device, DType::kBf16, Values(6, 0), {3, 2});
  const TensorRef split{slots.tensor->view().data, DType::kF32, {2, 3, 4}, {3, 1, 6}};
  REQUIRE_OK(finalize_tile_workspace(split, true, narrow.view().transposed(), stream));
  CHECK(read_values(narrow) == Values{36, 48, 40, 52, 44, 56});
  CHECK_REFUSED(finalize_tile_workspace(split, true, narrow, stream), "it must be [2, 3]");
  CHECK_REFUSED(finalize_tile_workspace(split, true, {split.data, DType::kF32, {2, 3}}, stream),
                "out overlaps the workspace");
  CHECK_REFUSED(finalize_tile_workspace(split, true,
                                        {narrow.view().data, DType::kBf16, {2, 3}, {1, 1}}, stream),
                "must not interleave");

  const auto sums = must(finalize_tile_workspace(std::move(slots.tensor), true, stream));
  CHECK(sums->view().shape == Extents{2, 3});
  CHECK(read_values(*sums) == Values{6, 22, 38, 54, 70, 86});
  // In bf16 itself, 256 + 1 is 256.
  CHECK(read_values(*must(finalize_tile_workspace(upload(device, DType::kBf16, {256, 1, 1}), true,
                                                  stream))) == Values{258});

  CHECK_REFUSED(alloc_tile_workspace(Extents{2}, 0, DType::kF32, device, false), "tile_dim is 0");
  CHECK_REFUSED(alloc_tile_workspace(Extents{2}, 1, DType::kE4m3, device, true), "dtype is e4m3");
  CHECK_REFUSED(
      alloc_tile_workspace(Extents{i64{1} << 40}, i64{1} << 40, DType::kF32, device, true), "2^48");
  CHECK_REFUSED(place_tile_workspace({narrow.view().data, 12}, {2}, 2, DType::kF32, stream, true),
                "it must be 16 or more");
}

TEST_CASE("four parts that cancel give one result in order, and several through atomics") {
  std::set<double> results[2];
  for (int run = 0; run < 100; ++run) {
    const DeviceContext device = shuffled_simulator(run);
    const DeviceTensor parts = upload(device, DType::kF32, {kTwoTo24, 1, -kTwoTo24, 1});
    const Kernel kernel = must(test_module().kernel(device, "PutParts"));
    for (const bool ordered : {false, true}) {
      TileWorkspace workspace =
          must(alloc_tile_workspace(Extents{1}, 4, DType::kF32, device, ordered));
      const PutParts::Params params{pointer_to<const float>(parts), workspace.slots<float>()};
      REQUIRE_OK(kernel.launch(device.stream(), 4, params));
      results[ordered ? 1 : 0].insert(read_values(*must(
          finalize_tile_workspace(std::move(workspace.tensor), ordered, device.stream())))[0]);
    }
  }
  CHECK(results[1] == std::set{1.0});
  CHECK_GT(results[0].size(), 1);
}

DEVICE_TEST("column sums match float64 at any shape and strides, in both modes") {
  const Settings settings;
  const std::pair<i64, i64> shapes[] = {{0, 3}, {3, 0}, {1, 1}, {130, 264}, {333, 17}, {5, 515}};
  for (const auto& [rows, cols] : shapes) {
    const Values values = normal_values(DType::kBf16, rows * cols, rows);
    const DeviceTensor stored = upload(device, DType::kBf16, values, {rows, cols});
    for (const bool across : {false, true}) {
      const TensorRef x = across ? stored.view().transposed() : stored.view();
      // Every other element of the output is a guard.
      const DeviceTensor out = upload(device, DType::kF32, Values(2 * x.cols(), -7));
      const TensorRef sums{out.view().data, DType::kF32, {x.cols()}, {2}};
      const bool ordered = (rows % 2 == 0) == across;
      REQUIRE_OK(column_sum(x, sums, device.stream(), {ordered ? kRunToRun : kAtomics}));
      const Values got = read_values(out);
      for (i64 col = 0; col < x.cols(); ++col) {
        double want = 0;
        for (i64 row = 0; row < x.rows(); ++row)
          want += values[row * x.strides[0] + col * x.strides[1]];
        REQUIRE_LT(std::abs(got[2 * col] - want), 1e-4);
        REQUIRE_EQ(got[2 * col + 1], -7);
      }
    }
  }
}

TEST_CASE_FIXTURE(Settings, "a column sum repeats on any schedule and SM count only if asked to") {
  const Values values = normal_values(DType::kF32, 400 * 6, 3);
  std::set<Values> results[2];
  for (int run = 0; run < 10; ++run) {
    const DeviceContext device = shuffled_simulator(run);
    const DeviceTensor x = upload(device, DType::kF32, values, {400, 6});
    const DeviceTensor out = upload(device, DType::kF32, Values(6, 9));
    for (const bool ordered : {false, true}) {
      set_deterministic_mode(ordered);
      REQUIRE_OK(column_sum(x, out, device.stream()));
      results[ordered ? 1 : 0].insert(read_values(out));
    }
  }
  CHECK_EQ(results[1].size(), 1);
  CHECK_GT(results[0].size(), 1);
  for (const Values& sums : results[0])
    CHECK_LT(std::abs(sums[0] - results[1].begin()->at(0)), 1e-4);
}

DEVICE_TEST("a column sum with scratch can be captured, and refuses what does not fit") {
  const Stream stream = must(device.create_stream());
  const DeviceTensor x = upload(device, DType::kBf16, Values(130 * 2, 1), {130, 2});
  const DeviceTensor out = upload(device, DType::kBf16, {0, 0});
  const DeviceBuffer scratch = must(device.allocate(must(column_sum_scratch_bytes(x))));
  ColumnSumOptions options{kGpuToGpu};
  const auto sum = [&] { return column_sum(x, out, stream, options); };
  CHECK_REFUSED(stream.capture(sum), "give it options.scratch");
  options.scratch = {scratch.data(), scratch.size()};
  REQUIRE_OK(sum());
  const Graph graph = must(stream.capture(sum));
  REQUIRE_OK(stream.fill(out.view().data, 0, 4));
  REQUIRE_OK(stream.launch(graph));
  CHECK(read_values(out) == Values{130, 130});

  options.scratch.bytes -= 1;
  CHECK_REFUSED(sum(), "the scratch is 23 bytes");
  options.scratch = {x.view().data, 64};
  CHECK_REFUSED(sum(), "the scratch overlaps x");
  CHECK_REFUSED(column_sum(x, x, stream), "it must be [2]");
  CHECK_REFUSED(column_sum(out, out, stream), "x has the shape [2]");
  CHECK_REFUSED(column_sum(x, {x.view().data, DType::kBf16, {2}}, stream), "out overlaps x");
}

}  // namespace
}  // namespace tilepipe::testing
