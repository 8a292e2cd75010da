// The launch of per-item kernels.
#include <random>

#include "tests/runtime/module/item_kernels.h"
#include "tests/runtime/module/support.h"
#include "tests/support/paths.h"

namespace tilepipe::testing {
namespace {

using detail::Grid;

Kernel kernel_of(const DeviceContext& device, const std::string& type,
                 const ModuleOptions& overrides = {}) {
  static const Module kModule =
      must(Module::from_file(source_file("tests/runtime/module/item_kernels.h")));
  return must(kModule.kernel(device, "tilepipe::testing::" + type, overrides));
}

// With one more at the end, which no item may touch.
std::vector<double> marks_of(const DeviceContext& device, const Kernel& kernel, i64 count,
                             i64 max_blocks = 0, Mark::Params params = {}) {
  const DeviceTensor marks =
      must(device.upload(filled(DType::kI64, {count - params.first + 1}, 0)));
  params.marks = {reinterpret_cast<u64>(marks.view().data)};
  REQUIRE_OK(kernel.launch_items(device.stream(), count, params, max_blocks));
  return values_of(must(marks.download()));
}

std::vector<double> dealt_to(i64 threads, i64 count) {
  std::vector<double> marks(count + 1);
  for (i64 i = 0; i < count; ++i) marks[i] = static_cast<double>(1 + i % threads);
  return marks;
}

absl::StatusOr<Grid> grid_of(bool grid_stride, int threads, int per_block, i64 count,
                             i64 max_blocks = 0) {
  return detail::item_grid({.shape = {.threads = threads}, .items = {per_block, 8, grid_stride}},
                           count, max_blocks);
}

DEVICE_TEST("each item runs once, in both kinds of launch and for any block size") {
  for (const int threads : {256, 33}) {
    for (const bool loops : {true, false}) {
      const Kernel kernel =
          kernel_of(device, "Mark", {.block_dim = threads, .default_grid_stride = loops});
      CHECK_EQ(kernel.shape().threads, threads);
      for (const int count : {0, 1, threads - 1, threads, threads + 1, 1000})
        CHECK(marks_of(device, kernel, count) == dealt_to(1000, count));
      if (loops) CHECK(marks_of(device, kernel, 1000, 2) == dealt_to(2 * threads, 1000));
      if (!loops) CHECK_REFUSED(kernel.launch_items(device.stream(), 0, Mark::Params{}, 2), "lean");
    }
  }
}

DEVICE_TEST("a return ends only the current item") {
  std::vector<double> expected = dealt_to(512, 1000);
  expected[3] = 0;
  CHECK(marks_of(device, kernel_of(device, "Mark"), 1000, 2, {{}, 0, 3}) == expected);
}

DEVICE_TEST("a kernel's own settings beat its module's, also when compiled into the program") {
  for (const Kernel& kernel :
       {kernel_of(device, "MarkLean"), must(load_kernel<MarkLean>(device))}) {
    CHECK(kernel.options().default_grid_stride);
    CHECK(kernel.options().enable_backward);
    CHECK_FALSE(kernel.backward_enabled());
    CHECK(marks_of(device, kernel, 300) == dealt_to(300, 300));
    CHECK_REFUSED(kernel.launch_items(device.stream(), 9, Mark::Params{}, 1), "max_blocks is 1");
  }
}

DEVICE_TEST("a block's items do not race for its shared memory") {
  for (const bool loops : {true, false}) {
    HostTensor rows = filled(DType::kI32, {5, 64}, 0);
    for (i64 i = 0; i < rows.size(); ++i) rows.set(i, static_cast<double>(i));
    const DeviceTensor on_device = must(device.upload(rows));
    const Kernel kernel =
        kernel_of(device, "Reverse", {.block_dim = 64, .default_grid_stride = loops});
    const Reverse::Params params{{reinterpret_cast<u64>(on_device.view().data)}};
    REQUIRE_OK(kernel.launch_items(device.stream(), 5, params, loops ? 2 : 0));
    for (i64 i = 0; i < rows.size(); ++i) rows.set(i, static_cast<double>(i ^ 63));
    CHECK(same_bits(must(on_device.download()), rows));
  }
}

DEVICE_TEST("a bad launch is refused") {
  const Kernel kernel = kernel_of(device, "Mark");
  const Stream stream = device.stream();
  const Mark::Params params{};
  CHECK_REFUSED(kernel.launch_items(stream, -1, params), "count is -1");
  CHECK_REFUSED(kernel.launch_items(stream, (i64{1} << 62) + 1, params), "0 to 2^62");
  CHECK_REFUSED(kernel.launch_items(stream, 1, params, -1), "max_blocks is -1");
  CHECK_REFUSED(kernel.launch_items(stream, 1, 0), "the params are 4 bytes");
  CHECK_REFUSED(kernel.launch_items(simulator().stream(), 1, params), "another device");
  CHECK_REFUSED(kernel.launch(stream, 1, params), "use launch_items");
  CHECK_REFUSED(must(module_with_base(1).kernel(device, "Put<1>")).launch_items(stream, 1, i64{0}),
                "no per-item kernel");
}

TEST_CASE("grids hold any count, within the card's limits") {
  constexpr i64 kBeyond = (i64{1} << 31) + 77;
  CHECK(must(grid_of(true, 256, 256, 1000)) == Grid{4});
  CHECK(must(grid_of(true, 256, 256, kBeyond)) == Grid{(1 << 23) + 1});
  CHECK(must(grid_of(true, 256, 1, kBeyond)) == Grid{0x7fffffff});
  CHECK(must(grid_of(false, 256, 256, 1 << 24)) == Grid{65536});
  CHECK(must(grid_of(false, 256, 256, kBeyond)) == Grid{65536, 129});
  CHECK(must(grid_of(false, 256, 256, i64{1} << 40)) == Grid{65536, 32768, 2});
  CHECK_REFUSED(grid_of(false, 256, 256, i64{1} << 62), "more than a lean grid holds");

  std::mt19937_64 random(8);
  for (int trial = 0; trial < 2000; ++trial) {
    const auto threads = static_cast<int>(1 + random() % 1024);
    const int per_block = trial % 2 == 0 ? threads : 1;
    const auto count = static_cast<i64>(1 + (random() >> (19 + random() % 44)));
    const Grid grid = must(grid_of(false, threads, per_block, count));
    CHECK((i64{grid.x} * threads <= 1 << 24 && grid.y <= 65535 && grid.z <= 65535));
    CHECK((grid.blocks() * per_block >= count &&
           grid.blocks() <= 2 * ceil_div<i64>(count, per_block)));
  }
}

TEST_CASE("a thread's items are right beyond 2^32") {
  constexpr i64 kCount = (i64{1} << 33) + 6;
  std::vector<i64> items;
  const auto note = [&](i64 i) { items.push_back(i); };
  isa::detail::visit_items<true>({0, 1 << 24}, 5, 256, kCount, note);
  CHECK(items == std::vector<i64>{5, (i64{1} << 32) + 5, kCount - 1});
  items.clear();
  for (const int thread : {5, 6})
    isa::detail::visit_items<false>({1 << 25, 1 << 26}, thread, 256, kCount, note);
  CHECK(items == std::vector<i64>{kCount - 1});
}

TEST_CASE("the last of more than 2^32 items run once each" * doctest::test_suite("gpu") *
          doctest::skip(gpu_name() != "gpu")) {
  constexpr i64 kCount = (i64{1} << 32) + 77;
  for (const bool loops : {true, false}) {
    const Kernel kernel = kernel_of(gpu(), "Mark", {.default_grid_stride = loops});
    const std::vector<double> marks =
        marks_of(gpu(), kernel, kCount, loops ? 512 : 0, {{}, kCount - 77});
    CHECK(marks == dealt_to(77, 77));
  }
}

}  // namespace
}  // namespace tilepipe::testing
