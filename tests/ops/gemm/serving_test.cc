// The choice of a kernel, its tuning, and what a server relies on.
#include <thread>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>

#include <tilepipe/ops/gemm/planning.h>
#include <tilepipe/runtime/module/options.h>
#include <tilepipe/runtime/tuning/mode.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

GemmShape fp8(i64 m, i64 n, i64 k, i64 experts = 0) {
  return {m, n, k, experts, DType::kE4m3, DType::kBf16, true};
}

GemmTiling chosen(const GemmShape& shape, const GemmOptions& options = {}) {
  static const DeviceContext kH100 = simulator({.sms = 132});
  const GemmChoice choice = must(explain_gemm(must(placeholders_for(shape)), kH100, options));
  return choice.candidates.at(choice.chosen).tiling;
}

TEST_CASE("the choice on 132 SMs is the tiling that was fastest in raw kernels") {
  const auto is = [](const GemmShape& shape, const char* start) {
    const std::string tiling = to_string(chosen(shape));
    CHECK_MESSAGE(absl::StartsWith(tiling, start), shape.m, "x", shape.n, "x", shape.k, ": ",
                  tiling);
  };
  for (const auto& [n, k] : {std::pair{7168, 16384}, {4096, 7168}, {24576, 1536}, {32768, 512}})
    is(fp8(4096, n, k), "cooperative 128x256x128, 4 stages, cluster 2x1");
  is(fp8(4096, 2112, 7168), "cooperative 128x192x128, 5 stages, cluster 2x1");
  for (const i64 size : {2048, 4096, 8192})
    is({size, size, size}, "cooperative 128x256x64, 4 stages, cluster 2x1");
  for (const i64 m : {1, 16, 64}) {
    for (const GemmShape& shape : {GemmShape{m, 4096, 7168}, fp8(m, 4096, 7168)}) {
      // They were timed with constant weights.
      const GemmTiling tiling = chosen(shape, {.constant_weights = true});
      CHECK(tiling.schedule == Schedule::kSwapped);
      CHECK_EQ(chosen(shape, {.batch_invariant = true}).cluster_m, 1);
      CHECK_EQ(tiling.tile_n, 64);
      CHECK_EQ(tiling.split_k, 2);
    }
  }
}

TEST_CASE("the explanation says what narrowed the choice") {
  const DeviceContext device = simulator({.sms = 132});
  GemmArguments arguments = must(placeholders_for({16, 4096, 4096}));
  const GemmChoice choice = must(explain_gemm(arguments, device, {.batch_invariant = true}));
  CHECK(
      absl::StrContains(to_string(choice), "lowest estimate; the sums must run straight along K"));
  CHECK(std::ranges::is_sorted(choice.candidates, {}, &GemmCandidate::estimated_us));
  for (const GemmCandidate& each : choice.candidates)
    CHECK((each.tiling.split_k == 1 && each.tiling.zigzag == false));
  CHECK_REFUSED(
      explain_gemm(arguments, device, {.batch_invariant = true, .tiling = {.split_k = 2}}),
      "rule out a split");
  arguments.a.values.strides[0] += 1;
  CHECK(absl::StrContains(must(explain_gemm(arguments, device)).reason, "TMA cannot address a,"));
}

TEST_CASE("a limit on SMs holds for the grid, down to one") {
  const DeviceContext device = simulator({.trace = true, .sms = 4});
  const HostTensor a = small_integers(DType::kBf16, 260, 64, 1);
  for (const int max_sms : {1, 3, 0}) {
    GemmOptions options = tiled(128, 1);
    options.max_sms = max_sms;
    CHECK(same_values(run_gemm(device, a, a, {.options = options, .d = {264}}),
                      exact_product(a, a, DType::kBf16)));
    const Timeline launch = device.take_timelines().at(0);
    CHECK_EQ(1 + std::ranges::max(launch.spans, {}, &Timeline::Span::block).block,
             max_sms == 0 ? 4 : max_sms);
  }
  const GemmTiling alone = chosen({4096, 4096, 4096}, {.max_sms = 1});
  CHECK_EQ(alone.cluster_m * alone.cluster_n * alone.split_k, 1);
}

DEVICE_TEST("four slices of K are summed in order, in a cluster and in the workspace") {
  // The slices' sums are 2^24, 1, -2^24 and 1. In this order the first 1 is lost.
  const HostTensor a = matrix_of(DType::kBf16, 4, 4096, [](i64, i64 k) {
    return k % 1024 != 0 ? 0 : std::array{0x1p24, 1.0, -0x1p24, 1.0}[k / 1024];
  });
  const HostTensor b = filled(DType::kBf16, {64, 4096}, 1);
  const DeviceBuffer scratch = must(device.allocate(4 * 4 * 64 * sizeof(float)));
  const GemmTiling sliced{Schedule::kCooperative, 64, 128, 0, 0, 1, 1, 4};
  for (u64 seed = 0; seed < 12; ++seed) {
    const DeviceContext on =
        seed == 0 ? device : simulator({.sms = 4 + static_cast<int>(seed), .seed = seed});
    const DeviceBuffer own = must(on.allocate(scratch.size()));
    for (const GemmOptions& options :
         {swapped(8, 64, 4), GemmOptions{.workspace = {own.data(), own.size()}, .tiling = sliced}})
      CHECK(same_bits(run_gemm(on, a, b, {.output = DType::kF32, .options = options}),
                      filled(DType::kF32, {4, 64}, 1)));
  }
  const GemmArguments arguments = must(placeholders_for({4, 64, 4096}));
  CHECK_EQ(must(gemm_workspace_bytes(arguments, device, {.tiling = sliced})), scratch.size());
  CHECK_REFUSED(explain_gemm(arguments, device,
                             {.workspace = {scratch.data(), scratch.size() - 1}, .tiling = sliced}),
                "the workspace");
}

TEST_CASE("only a small output with a long K wants workspace, and never more than the limit") {
  const DeviceContext device = simulator({.sms = 132});
  const auto bytes = [&](const GemmShape& shape) {
    return must(gemm_workspace_bytes(must(placeholders_for(shape)), device));
  };
  CHECK_EQ(bytes({4096, 4096, 4096}), 0);
  CHECK_EQ(bytes({16, 4096, 4096}), 0);
  CHECK_GT(bytes({256, 256, 1 << 17}), 0);
  for (const i64 size : {128, 512, 1100, 2048})
    CHECK_LE(bytes({size, size, 1 << 20}), kMaxWorkspaceBytes);
}

DEVICE_TEST("a repeated call notices each change of its arguments") {
  const DeviceTensor a = must(device.upload(filled(DType::kBf16, {8, 64}, 1)));
  const DeviceTensor d = must(device.upload(filled(DType::kBf16, {8, 8}, 0)));
  const auto corner = [&](const TensorRef& x, const TensorRef& out, float alpha) {
    REQUIRE_OK(gemm(x, x, out, device.stream(), {.epilogue = {.alpha = alpha}}));
    return must(d.download()).get(63);
  };
  for (int round = 0; round < 2; ++round) {
    CHECK_EQ(corner(a, d, 2), 128);
    CHECK_EQ(corner(a, d, 3), 192);
    CHECK_EQ(corner(a.view().slice(1, 0, 32), d, 3), 96);
    CHECK_EQ(corner(a.view().slice(0, 0, 7), d.view().slice(0, 0, 7).slice(1, 0, 7), 2), 96);
    CHECK_REFUSED(gemm(a, a, d, device.stream(), {.epilogue = {.alpha = 2}, .max_sms = -1}),
                  "max_sms");
  }
}

DEVICE_TEST("one layer's split product runs on two streams at once") {
  const HostTensor b = small_integers(DType::kBf16, 128, 4096, 1);
  const DeviceTensor weights = must(device.upload(b));
  std::array<absl::Status, 2> results;
  std::array<int, 2> right{};
  const auto serve = [&](size_t i) -> absl::Status {
    const HostTensor a = small_integers(DType::kBf16, 8, 4096, 2 + i);
    const HostTensor expected = exact_product(a, b, DType::kBf16);
    TILEPIPE_ASSIGN_OR_RETURN(const Stream stream, device.create_stream());
    TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor x, device.upload(a));
    TILEPIPE_ASSIGN_OR_RETURN(const DeviceTensor d, device.allocate(DType::kBf16, {8, 128}));
    for (int round = 0; round < 100; ++round) {
      TILEPIPE_RETURN_IF_ERROR(stream.fill(d.view().data, 0xff, d.buffer().size()));
      TILEPIPE_RETURN_IF_ERROR(gemm(x, weights, d, stream, swapped(8, 128, 4)));
      TILEPIPE_ASSIGN_OR_RETURN(const HostTensor got, d.download());
      right[i] += same_values(got, expected) ? 1 : 0;
    }
    return absl::OkStatus();
  };
  {
    const std::jthread other([&] { results[0] = serve(0); });
    results[1] = serve(1);
  }
  for (size_t i = 0; i < 2; ++i) {
    REQUIRE_OK(results[i]);
    CHECK_EQ(right[i], 100);
  }
}

DEVICE_TEST(
    "with batch invariance a row's bits do not depend on the batch, the SMs or the experts") {
  const HostTensor all = normal(DType::kBf16, 257, 2048, 1);
  const HostTensor b = normal(DType::kBf16, 128, 2048, 2);
  const HostFp8 qb = must(reference_quantize_fp8(b, Fp8Block::k128x128));
  const auto both = [&](const DeviceContext& on, const HostTensor& a, i64 row,
                        const GemmOptions& options) {
    const Call call{.output = DType::kF32, .options = options};
    std::vector<double> bits = values_of(part_of(run_gemm(on, a, b, call), 0, row, row + 1));
    const HostFp8 qa = must(reference_quantize_fp8(a, Fp8Block::k1x128));
    std::ranges::copy(values_of(part_of(run_gemm(on, qa, qb, call), 0, row, row + 1)),
                      std::back_inserter(bits));
    return bits;
  };
  const GemmOptions invariant{.batch_invariant = true};
  const HostTensor row = part_of(all, 0, 0, 1);
  const std::vector<double> alone = both(device, row, 0, invariant);
  for (const i64 m : {2, 31, 32, 65, 257}) {
    const DeviceContext other = simulator({.sms = m == 31 ? 132 : 2, .seed = static_cast<u64>(m)});
    CHECK((both(device, part_of(all, 0, 0, m), 0, invariant) == alone));
    const HostTensor last = matrix_of(
        DType::kBf16, m, 2048, [&](i64 i, i64 k) { return all.get((m - 1 - i) * 2048 + k); });
    CHECK((both(other, last, m - 1, invariant) == alone));
  }
  // The control: a split of K does change them.
  CHECK_FALSE((both(device, row, 0, swapped(8, 64, 4)) == alone));

  const DeviceTensor counts =
      must(device.upload(must(HostTensor::of(DType::kI32, {2}, std::array{3.0, 30.0}))));
  const DeviceTensor weights = must(device.upload(b));
  const DeviceTensor d = must(device.allocate(DType::kF32, {33, 128}));
  const HostTensor tokens =
      matrix_of(DType::kBf16, 33, 2048, [&](i64 i, i64 k) { return all.get((32 - i) * 2048 + k); });
  REQUIRE_OK(
      grouped_gemm(must(device.upload(tokens)),
                   TensorRef{weights.view().data, DType::kBf16, {2, 128, 2048}, {0, 2048, 1}}, d,
                   {counts}, device.stream(), invariant));
  CHECK(std::ranges::equal(values_of(part_of(must(d.download()), 0, 32, 33)),
                           std::span(alone).first(128)));
}

TEST_CASE("gpu-to-gpu determinism rules out every order that depends on the SMs") {
  const absl::Cleanup restore = [] {
    REQUIRE_OK(set_global_config({.deterministic = DeterministicMode::kNotGuaranteed}));
  };
  CHECK_GT(chosen({16, 4096, 4096}).split_k, 1);
  CHECK_EQ(chosen({8192, 8192, 8192}).zigzag, true);
  REQUIRE_OK(set_global_config({.deterministic = DeterministicMode::kGpuToGpu}));
  CHECK_EQ(chosen({16, 4096, 4096}).split_k, 1);
  CHECK_EQ(chosen({8192, 8192, 8192}).zigzag, false);
}

DEVICE_TEST(
    "tuning leaves D alone, later calls follow the table, and deterministic bits ignore it") {
  const absl::Cleanup restore = [before = default_tuning_table()] {
    set_default_tuning_table(before);
    set_deterministic_mode(std::nullopt);
  };
  set_default_tuning_table(TuningTable());
  const DeviceTensor ones = must(device.upload(filled(DType::kBf16, {64, 64}, 1)));
  const DeviceTensor d = must(device.upload(filled(DType::kBf16, {64, 64}, 1)));
  const GemmOptions options{
      .epilogue = {.beta = 1},
      .tiling = {.tile_m = 128, .tile_n = 128, .cluster_m = 1, .cluster_n = 1, .zigzag = false}};
  const HostTensor random = normal(DType::kBf16, 64, 64, 1);
  const auto deterministic_bits = [&] {
    set_deterministic_mode(true);
    const DeviceTensor x = must(device.upload(random));
    const DeviceTensor y = must(device.upload(random));
    REQUIRE_OK(gemm(x, x, y, device.stream(), options));
    set_deterministic_mode(std::nullopt);
    return must(y.download());
  };
  const HostTensor untuned = deterministic_bits();

  // One stopwatch favours early turns and one late ones, so with one the heuristic's first loses.
  const size_t candidates = must(explain_gemm({ones, ones, d}, device, options)).candidates.size();
  REQUIRE_GT(candidates, 1);
  double seconds = 1;
  double drift = 2;
  const TuningOptions tuning{
      .progress = nullptr,
      .retune = true,
      .rounds = 1,
      .stopwatch = [&](const Stream&,
                       absl::FunctionRef<absl::Status()> work) -> absl::StatusOr<double> {
        TILEPIPE_RETURN_IF_ERROR(work());
        return seconds *= drift;
      }};
  GemmChoice tuned = must(tune_gemm({ones, ones, d}, device.stream(), options, tuning));
  drift = 0.5;
  if (tuned.chosen == 0) tuned = must(tune_gemm({ones, ones, d}, device.stream(), options, tuning));
  CHECK_NE(tuned.chosen, 0);
  REQUIRE_OK(gemm(ones, ones, d, device.stream(), options));
  CHECK(same_bits(must(d.download()), filled(DType::kBf16, {64, 64}, 65)));
  const GemmChoice later = must(explain_gemm({ones, ones, d}, device, options));
  CHECK_EQ(later.chosen, tuned.chosen);
  CHECK(absl::StrContains(later.reason, "fastest when tuned"));
  CHECK(same_bits(deterministic_bits(), untuned));
}

TEST_CASE("on Blackwell the plain product runs, and int8 is refused by name") {
  const HostTensor a = small_integers(DType::kBf16, 20, 72, 1);
  const HostTensor bias = small_integers(DType::kF32, 1, 20, 2);
  const HostTensor sums = must(reference_gemm(a, a));
  for (const char* name : {"sim:sm100", "sim:sm120"}) {
    const DeviceContext device = must(DeviceContext::open(name, {.sms = 2}));
    const Placed biases(device, bias);
    CHECK(same_values(run_gemm(device, a, a, {.options = {.epilogue = {.bias = biases.view()}}}),
                      matrix_of(DType::kBf16, 20, 20, [&](i64 row, i64 col) {
                        return sums.get(row * 20 + col) + bias.get(col);
                      })));
    const DeviceTensor x = must(device.allocate(DType::kI8, {20, 72}));
    CHECK_REFUSED(gemm(x, x, must(device.allocate(DType::kI32, {20, 20})), device.stream()),
                  "i8 times i8 needs sm_90a");
  }
}

}  // namespace
}  // namespace tilepipe::testing
