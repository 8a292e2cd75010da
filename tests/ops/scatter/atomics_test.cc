// Accumulators, counters and scatter_add under the three modes.
#include <cmath>
#include <limits>
#include <random>
#include <set>

#include <tilepipe/ops/scatter/launch.h>
#include <tilepipe/ops/scatter/scatter_add.h>
#include <tilepipe/pipeline/load/bind.h>

#include "tests/runtime/tuning/fixtures.h"

namespace tilepipe::testing {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

Values random_below(i64 count, u64 bound, u64 seed) {
  std::mt19937_64 random(seed);
  Values values(count);
  for (double& value : values) value = static_cast<double>(random() % bound);
  return values;
}

double rounded(DType type, double value) { return filled(type, {1}, value).get(0); }

// What GPU-to-GPU promises: each destination's values from left to right, and then the old one.
Values folded(DType type, Values old, const Values& index, const Values& values) {
  std::map<size_t, double> sums;
  const size_t width = values.size() / index.size();
  for (size_t i = 0; i < values.size(); ++i) {
    double& sum = sums[static_cast<size_t>(index[i / width]) * width + i % width];
    sum = rounded(type, sum + values[i]);
  }
  for (const auto& [at, sum] : sums) old[at] = rounded(type, old[at] + sum);
  return old;
}

template <class T = float, Combine Op = Combine::kAdd> struct Accumulation {
  Accumulation(const DeviceContext& device, const Values& old, const Values& where,
               const Values& what, const char* type = "Accumulate<float, Combine::kAdd>",
               const ModuleOptions& options = {})
      : kernel(must(test_module().kernel(device, type, options))),
        stream(must(device.create_stream())),
        target(upload(device, kDTypeOf<T>, old)),
        index(upload(device, DType::kI32, where)),
        values(upload(device, kDTypeOf<T>, what)),
        params{pointer_to<const i32>(index), pointer_to<const T>(values)} {}

  absl::Status launch(const AtomicLaunchOptions& options) const {
    return launch_with_atomics(kernel, stream, index.view().cols() / params.each, params,
                               {{"target", target, params.target}}, options);
  }
  Values result(const AtomicLaunchOptions& options) const {
    REQUIRE_OK(launch(options));
    return read_values(target);
  }

  Kernel kernel;
  Stream stream;
  DeviceTensor target;
  DeviceTensor index;
  DeviceTensor values;
  typename Accumulate<T, Op>::Params params;
};

DEVICE_TEST("the hardware's atomics act on whole words, and flush an f32 sum's subnormals") {
  const DeviceTensor words = upload(device, DType::kI64, {0, 0, 1023, 0, 0, 0, 100});
  const DeviceTensor tiny = upload(device, DType::kF32, {0});
  REQUIRE_OK(
      must(test_module().kernel(device, "RawAtomics"))
          .launch_items(device.stream(), 8,
                        RawAtomics::Params{pointer_to<i64>(words), pointer_to<float>(tiny)}));
  const Values got = read_values(words);
  CHECK((got[3] >= 1 && got[3] <= 8));
  CHECK(got == Values{-2, 255 * 0x1p30, 768, got[3], 1, 149, 7});
  CHECK(read_values(tiny) == Values{0});
}

DEVICE_TEST("a run is reduced first, and only then meets the old value") {
  const Settings settings;
  CHECK(Accumulation(device, {0}, {0, 0, 0, 0}, {kTwoTo24, 1, 1, -kTwoTo24}).result({kGpuToGpu}) ==
        Values{0});
  const auto two_ones = [&](DeterministicMode mode, const ModuleOptions& options = {}) {
    return Accumulation(device, {kTwoTo24}, {0, 0}, {1, 1}, "Accumulate<float, Combine::kAdd>",
                        options)
        .result({mode})[0];
  };
  CHECK_EQ(two_ones(kAtomics), kTwoTo24);
  CHECK_EQ(two_ones(kRunToRun), kTwoTo24 + 2);
  CHECK_EQ(two_ones(kGpuToGpu), kTwoTo24 + 2);
  set_deterministic_mode(true);
  CHECK_EQ(two_ones(kAtomics), kTwoTo24 + 2);
}

TEST_CASE_FIXTURE(Settings,
                  "recorded sums depend on no schedule, SM count or grid, and atomics do") {
  // One destination's run is long enough for two chunks.
  Values index = random_below(1500, 16, 1);
  for (double& at : index) at = at < 4 ? at : 2;
  const Values values = normal_values(DType::kF32, 1500, 2);
  const Values old{1, 2, 3, 4};
  Values signed_values = values;
  for (size_t i = 1; i < values.size(); i += 2) signed_values[i] = -values[i];

  std::map<DeterministicMode, std::set<Values>> results;
  for (int run = 0; run < 10; ++run) {
    const DeviceContext device = shuffled_simulator(run);
    for (const DeterministicMode mode : {kAtomics, kRunToRun, kGpuToGpu}) {
      Accumulation sums(device, old, index, values);
      sums.params.each = 3;
      sums.params.alternate = true;
      results[mode].insert(sums.result({.deterministic = mode,
                                        .deterministic_max_records = 3 + run % 2,
                                        .max_blocks = run % 3}));
    }
  }
  const Values in_order = folded(DType::kF32, old, index, signed_values);
  CHECK(results[kGpuToGpu] == std::set{in_order});
  CHECK_EQ(results[kRunToRun].size(), 1);
  CHECK_GT(results[kAtomics].size(), 1);
  for (const auto& [mode, outcomes] : results) {
    for (size_t i = 0; i < old.size(); ++i)
      CHECK_LT(std::abs(outcomes.begin()->at(i) - in_order[i]), 1e-3);
  }
}

DEVICE_TEST("a module's options set the mode and the room, whatever its block size") {
  const Settings settings;
  const Values index = random_below(1200, 2000, 3);
  const Values values = normal_values(DType::kF64, 1200, 4);
  const Values old = normal_values(DType::kF64, 2000, 5);
  Accumulation<double> sums(
      device, old, index, values, "Accumulate<double, Combine::kAdd>",
      {.deterministic = kGpuToGpu, .deterministic_max_records = 2, .block_dim = 96});
  sums.params.each = 2;
  CHECK(sums.result({}) == folded(DType::kF64, old, index, values));
}

DEVICE_TEST("in a minimum or a maximum NaN loses, and -0 is below +0") {
  const Settings settings;
  const Values index{0, 0, 0, 1, 1, 2, 3, 3};
  const Values values{3, kNan, -2, 0.0, -0.0, kNan, -1e-7, -5};
  const Values old{1, kNan, 4, -9, 6};
  for (const DeterministicMode mode : {kAtomics, kRunToRun, kGpuToGpu}) {
    const Values least = Accumulation<f16, Combine::kMin>(device, old, index, values,
                                                          "Accumulate<f16, Combine::kMin>")
                             .result({mode});
    CHECK((least == Values{-2, 0, 4, -9, 6} && std::signbit(least[1])));
    const Values most = Accumulation<float, Combine::kMax>(device, old, index, values,
                                                           "Accumulate<float, Combine::kMax>")
                            .result({mode});
    CHECK((most == Values{3, 0, 4, -1e-7F, 6} && !std::signbit(most[1])));
  }
}

DEVICE_TEST("an overflow applies nothing, names the count, and outlasts graph replays") {
  const Settings settings;
  Accumulation few(device, {5}, Values(300, 0), Values(300, 1));
  few.params.each = 3;
  CHECK(few.result({kRunToRun}) == Values{305});

  Accumulation many(device, {5}, Values(3000, 0), Values(3000, 1));
  many.params.each = 3;
  const absl::Status overflow = many.launch({kRunToRun});
  CHECK_REFUSED(
      overflow,
      "Accumulate<float, Combine::kAdd>: target needs 3000 records and has room for 1024");
  CHECK_REFUSED(overflow, "set deterministic_max_records to 3");
  CHECK_REFUSED(many.launch({kGpuToGpu, 2}), "room for 2000");
  CHECK_REFUSED(many.launch({kRunToRun, 1 << 22}), "the limit is 2^31 - 1");
  CHECK_REFUSED(many.launch({kRunToRun, -1}), "deterministic_max_records is -1");
  CHECK(read_values(many.target) == Values{5});

  const AtomicsWorkspace workspace = must(AtomicsWorkspace::create(device));
  const auto graph_of = [&](const Accumulation<>& sums) {
    return must(sums.stream.capture(
        [&] { return sums.launch({.deterministic = kRunToRun, .workspace = &workspace}); }));
  };
  CHECK_REFUSED(few.stream.capture([&] { return few.launch({}); }), "give it options.workspace");
  const Graph good = graph_of(few);
  const Graph bad = graph_of(many);
  // The workspace grows, and the graphs keep the memory that they had.
  CHECK(many.result({.deterministic = kRunToRun,
                     .deterministic_max_records = 3,
                     .workspace = &workspace}) == Values{3005});
  REQUIRE_OK(workspace.check());
  REQUIRE_OK(few.stream.launch(bad));
  REQUIRE_OK(few.stream.launch(good));
  CHECK_REFUSED(workspace.check(), "needs 3000 records");
  REQUIRE_OK(workspace.check());
  CHECK(read_values(few.target) == Values{605});
  CHECK(read_values(many.target) == Values{3005});
}

DEVICE_TEST("a stray index is skipped and reported, and a wrong argument is refused") {
  const Settings settings;
  for (const DeterministicMode mode : {kAtomics, kRunToRun}) {
    const Accumulation sums(device, {0, 0}, {0, 2, 1, -1}, {1, 2, 3, 4});
    CHECK_REFUSED(sums.launch({mode}),
                  "skipped 2 indices outside target, such as -1; the first is at thread 1");
    CHECK(read_values(sums.target) == Values{1, 3});
  }
  const Accumulation sums(device, {0, 0}, {0}, {1});
  const auto launch = [&](const std::vector<AtomicArgument>& arguments) {
    return launch_with_atomics(sums.kernel, sums.stream, 1, sums.params, arguments);
  };
  const auto other = sums.params;
  CHECK_REFUSED(launch({{"t", sums.index, sums.params.target}}), "t is i32; the kernel takes f32");
  CHECK_REFUSED(launch({{"t", sums.target, other.target}}), "other params");
  CHECK_REFUSED(
      launch({{"t", {sums.target.view().data, DType::kF32, {2}, {0}}, sums.params.target}}),
      "packed");
  if (device.info().runs_host_code()) CHECK_REFUSED(launch({}), "not given to launch_with_atomics");
}

TEST_CASE("an array takes one family of atomics, and gives no result") {
  const auto complaint = [](const std::string& statement) {
    return Module::built_in("mistake",
                            "#include <tilepipe/ops/scatter/device/atomics.h>\n"
                            "struct K { struct Params { tilepipe::Accumulator<float> a; };\n"
                            "TILEPIPE_DEVICE static void item(const Params& p, long i) { " +
                                statement + " } };")
        .kernel(simulator(), "K")
        .status();
  };
  const absl::Status both = complaint("p.a.max(i, 0, 1); float before = p.a.add(i, 0, 1);");
  CHECK_REFUSED(both, "An array takes one family of atomics");
  CHECK_REFUSED(both, "void");
}

struct Reservations {
  Reservations(const DeviceContext& on, const Values& old, const Values& where, const Values& what)
      : device(on),
        counter(upload(on, DType::kI32, old)),
        index(upload(on, DType::kI32, where)),
        amounts(upload(on, DType::kI32, what)),
        slots(upload(on, DType::kI32, Values(what.size(), 0))),
        params{pointer_to<const i32>(index), pointer_to<const i32>(amounts)} {}

  absl::Status launch(const AtomicLaunchOptions& options) const {
    return launch_with_atomics(must(test_module().kernel(device, "Reserve")), device.stream(),
                               index.view().cols() / params.each, params,
                               {{"counter", counter, params.counter},
                                {"slots", slots, params.slots},
                                {"pairs", pairs, params.pairs},
                                {"visits", visits, params.visits},
                                {"parity", parity, params.parity}},
                               options);
  }

  DeviceContext device;
  DeviceTensor counter;
  DeviceTensor index;
  DeviceTensor amounts;
  DeviceTensor slots;
  DeviceTensor pairs = upload(device, DType::kF32, {0, 0, 0, 0});
  DeviceTensor visits = upload(device, DType::kU64, {0});
  DeviceTensor parity = upload(device, DType::kU32, {0});
  Reserve::Params params;
};

DEVICE_TEST("a counter answers in the order of the threads, and its first pass leaves no trace") {
  const Settings settings;
  const Reservations four(device, {10}, {0, 0, 0, 0}, {2, 0, 3, 1});
  REQUIRE_OK(four.launch({kRunToRun}));
  CHECK(read_values(four.slots) == Values{10, 12, 12, 15});
  CHECK(read_values(four.counter) == Values{16});
  CHECK(read_values(four.pairs) == Values{0, 0, 4, 8});
  CHECK(read_values(four.visits) == Values{4});
  CHECK(read_values(four.parity) == Values{15});

  Reservations twice(device, {10}, {0, 0, 0, 0}, {2, 0, 3, 1});
  twice.params.each = 2;
  CHECK_REFUSED(twice.launch({kRunToRun}),
                "counter needs 2 calls in one thread and has room for 1");
  CHECK(read_values(twice.slots) == Values(4, 0));
  CHECK(read_values(twice.visits) == Values{0});
  twice.params.uses_slot = true;
  CHECK_REFUSED(twice.launch({kRunToRun, 2}), "differ between the two passes");
  twice.params.thread_offset = 1;
  CHECK_REFUSED(twice.launch({kRunToRun, 2}), "not below the launch's threads");
  CHECK(read_values(twice.counter) == Values{10});
  CHECK(read_values(twice.pairs) == Values(4, 0));
}

TEST_CASE_FIXTURE(Settings, "counters give the serial slots on any schedule, and atomics do not") {
  std::set<Values> unordered;
  for (int run = 0; run < 8; ++run) {
    // The first run's scan has three levels.
    const i64 calls = run == 0 ? 3000 : 600;
    const Values index = random_below(calls, 4, 6);
    Values amounts = random_below(calls, 9, 7);
    Values totals{5, -3, 0, 100};
    Values slots;
    for (i64 i = 0; i < calls; ++i) {
      double& total = totals[static_cast<size_t>(index[i])];
      amounts[i] -= 2;
      slots.push_back(std::exchange(total, total + amounts[i]));
    }
    const DeviceContext device = shuffled_simulator(run);
    for (const DeterministicMode mode : {kAtomics, run % 2 == 0 ? kRunToRun : kGpuToGpu}) {
      Reservations reserve(device, {5, -3, 0, 100}, index, amounts);
      reserve.params.each = 2;
      REQUIRE_OK(reserve.launch(
          {.deterministic = mode, .deterministic_max_records = 3, .max_blocks = run % 2}));
      CHECK(read_values(reserve.counter) == totals);
      if (mode != kAtomics) CHECK(read_values(reserve.slots) == slots);
      if (mode == kAtomics && run > 0) unordered.insert(read_values(reserve.slots));
    }
  }
  CHECK_GT(unordered.size(), 1);
}

DEVICE_TEST("scatter_add matches a serial fold at any width, and with more rows than records") {
  const Settings settings;
  struct Case {
    DType type;
    i64 count;
    i64 rows;
    i64 width;
  };
  for (const auto& [type, count, rows, width] :
       {Case{DType::kF32, 700, 256, 1}, Case{DType::kF32, 1100, 1, 3},
        Case{DType::kBf16, 40, 300, 37}, Case{DType::kBf16, 1200, 2, 1},
        Case{DType::kF64, 90, 7, 1}}) {
    CAPTURE(count);
    const Values index = random_below(count, rows, count);
    const Values values = normal_values(type, count * width, 8);
    const Values old = normal_values(type, rows * width, 9);
    const Values exact = folded(DType::kF64, old, index, values);
    for (const DeterministicMode mode : {kAtomics, kRunToRun, kGpuToGpu}) {
      const DeviceTensor out = upload(device, type, old, {rows, width});
      REQUIRE_OK(scatter_add(out, upload(device, width == 1 ? DType::kI64 : DType::kI32, index),
                             upload(device, type, values, {count, width}), device.stream(),
                             {mode}));
      const Values got = read_values(out);
      if (mode == kGpuToGpu) CHECK(got == folded(type, old, index, values));
      // Only run-to-run keeps a long sum of bf16 accurate.
      if (type == DType::kBf16 && mode != kRunToRun) continue;
      for (size_t i = 0; i < got.size(); ++i)
        REQUIRE_LT(std::abs(got[i] - exact[i]),
                   1e-3 + (type == DType::kBf16 ? std::abs(exact[i]) / 256 : 0));
    }
  }
}

TEST_CASE_FIXTURE(Settings, "scatter_add repeats on any schedule if asked to, in linear memory") {
  const Values index = random_below(1300, 2, 10);
  const Values values = normal_values(DType::kF32, 1300, 11);
  std::set<Values> results[2];
  for (int run = 0; run < 10; ++run) {
    const DeviceContext device = shuffled_simulator(run);
    const AtomicsWorkspace workspace = must(AtomicsWorkspace::create(device));
    // Most of the larger output is never touched, and must cost nothing.
    const DeviceTensor out = must(device.allocate(DType::kF32, {run % 2 == 0 ? 2 : 1 << 24}));
    for (const bool ordered : {false, true}) {
      set_deterministic_mode(ordered);
      REQUIRE_OK(device.stream().fill(out.view().data, 0, 8));
      REQUIRE_OK(scatter_add(out, upload(device, DType::kI32, index),
                             upload(device, DType::kF32, values), device.stream(),
                             {.workspace = &workspace}));
      HostTensor sums = must(HostTensor::zeros(DType::kF32, {2}));
      REQUIRE_OK(device.read(sums.bytes(), out.view().data));
      results[ordered ? 1 : 0].insert(values_of(sums));
    }
    CHECK_LT(workspace.bytes(), 26 * index.size());
  }
  CHECK_EQ(results[1].size(), 1);
  CHECK_GT(results[0].size(), 1);
}

DEVICE_TEST("scatter_add takes strides and alpha, and never writes for a stray index") {
  const Settings settings;
  const Stream stream = device.stream();
  const DeviceTensor index = upload(device, DType::kI64, {1, 2, 0, -1, 0x1p32, 1});
  for (const DType type : {DType::kF32, DType::kI32}) {
    const DeviceTensor source =
        upload(device, type, {1, 2, 3, 4, 5, 6, 10, 20, 30, 40, 50, 60}, {2, 6});
    for (const DeterministicMode mode : {kAtomics, kRunToRun}) {
      const DeviceTensor out = upload(device, type, Values(8, 1), {2, 4});
      const TensorRef middle = out.view().slice(1, 1, 3).transposed();
      CHECK_REFUSED(
          scatter_add(middle, index, source.view().transposed(), stream, {mode, -2}),
          "skipped 3 indices outside the rows of out, such as -1; the first is at position 1");
      CHECK(read_values(out) == Values{1, -5, -13, 1, 1, -59, -139, 1});
      CHECK_REFUSED(scatter_add({middle.data, type, {2}}, index, {source.view().data, type, {6}},
                                stream, {mode}),
                    "skipped 3");
      CHECK(read_values(out) == Values{1, -2, -6, 1, 1, -59, -139, 1});
      CHECK_REFUSED(
          scatter_add({nullptr, type, {0}}, index, {source.view().data, type, {6}}, stream, {mode}),
          "skipped 6");
    }
  }
  const DeviceTensor out = upload(device, DType::kI32, Values(24, 0), {2, 3, 4});
  const DeviceTensor ones = upload(device, DType::kI32, Values(12, 1), {1, 3, 4});
  const TensorRef first = index.view().slice(0, 0, 1);
  REQUIRE_OK(scatter_add(out, first, ones, stream));
  CHECK_EQ(read_values(out)[11] + 2 * read_values(out)[23], 2);
  REQUIRE_OK(scatter_add(out, first.slice(0, 0, 0), ones.view().slice(0, 0, 0), stream));
  CHECK_REFUSED(scatter_add(out, index, ones, stream), "it must be [6, 3, 4]");
  CHECK_REFUSED(scatter_add(out, ones, ones, stream), "index is i32 of shape [1, 3, 4]");
  CHECK_REFUSED(scatter_add(out, first, first, stream), "source is i64");
  CHECK_REFUSED(scatter_add(out, first, ones, stream, {.alpha = 0.5}), "alpha is 0.5");
  CHECK_REFUSED(scatter_add(out, first, out.view().slice(0, 0, 1), stream), "out overlaps source");
  CHECK_REFUSED(scatter_add(out.view().slice(2, 0, 2), first, ones.view().slice(2, 0, 2), stream),
                "must merge");
  const AtomicsWorkspace foreign = must(AtomicsWorkspace::create(simulator()));
  CHECK_REFUSED(scatter_add(out, first, ones, stream, {.workspace = &foreign}), "another device");
}

TEST_CASE("a store after an accumulator's update wins, or is reported") {
  for (const DeviceContext& device : both_simulators("sm90", {.sms = 4, .checks = false})) {
    const Kernel kernel = must(test_module().kernel(device, "AddAndStore"));
    const auto run = [&](DeterministicMode mode, bool stores_first,
                         int col) -> absl::StatusOr<Values> {
      const DeviceTensor sums = upload(device, DType::kF32, {7, 7, 7}, {1, 3});
      AddAndStore::Params params{.stores_first = stores_first, .col = col};
      TILEPIPE_RETURN_IF_ERROR(bind(device, "sums", sums, params.matrix));
      TILEPIPE_RETURN_IF_ERROR(launch_with_atomics(kernel, device.stream(), 1, params,
                                                   {{"sums", sums, params.sums}}, {mode}));
      return read_values(sums);
    };
    CHECK(must(run(kAtomics, false, 1)) == Values{7, 7, 7});
    for (const DeterministicMode mode : {kRunToRun, kGpuToGpu}) {
      CHECK_REFUSED(run(mode, false, 1), "then stores to that element");
      CHECK(must(run(mode, true, 1)) == Values{7, 9, 7});
      for (const int beside : {0, 2}) CHECK(must(run(mode, false, beside)) == Values{7, 9, 7});
    }
    CHECK_REFUSED(launch_with_atomics(kernel, device.stream(), 1, AddAndStore::Params{}, {},
                                      {.items = 2, .blocks = 1}),
                  "blocks is 1, and items is set too");
  }
}

}  // namespace
}  // namespace tilepipe::testing
