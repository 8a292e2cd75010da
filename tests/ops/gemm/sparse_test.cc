// The products, against float64. Small integers make every sum exact, so a misplaced value shows.
#include <tilepipe/ops/formats/sparse/bind.h>
#include <tilepipe/ops/formats/sparse/compress.h>
#include <tilepipe/ops/formats/sparse/reference.h>
#include <tilepipe/ops/gemm/sparse.h>

#include "tests/ops/gemm/sparse_kernel.h"
#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

using enum DType;

struct Run {
  bool linear = true;  // B is the sparse operand.
  bool packed = false;
  DType output = kBf16;
  GemmOptions options = {};
  Placement dense = {};
  Placement values = {};
  Placement meta = {};
  Placement d = {};
};

HostTensor multiply(const DeviceContext& device, const HostTensor& a, const HostTensor& b,
                    const Run& run = {}) {
  const HostSparse parts = must(reference_compress(run.linear ? b : a));
  const Placed dense(device, run.linear ? a : b, run.dense);
  const Placed values(device, parts.values, run.values);
  const Placed meta(device, parts.meta, run.meta);
  const i64 cols = b.shape()[0] / (run.options.epilogue.gate == Gate::kNone ? 1 : 2);
  const Placed d(device, filled(run.output, {a.shape()[0], cols}, NAN), run.d);
  SparseRef sparse{values.view(), meta.view()};
  std::optional<DeviceTensor> packed;
  if (run.packed) {
    packed = must(pack_metadata(sparse, device.stream()));
    sparse = {values.view(), {}, packed->view()};
  }
  REQUIRE_OK(run.linear
                 ? sparse_linear(dense.view(), sparse, d.view(), device.stream(), run.options)
                 : sparse_gemm(sparse, dense.view(), d.view(), device.stream(), run.options));
  return d.read();
}

struct Size {
  i64 m;
  i64 n;
  i64 k;
};

void check_exact(const DeviceContext& device, DType a_type, DType b_type, Size size,
                 const Run& run) {
  INFO(name_of(a_type), " ", size.m, " x ", size.n, " x ", size.k, " ", run.linear, run.packed, " ",
       to_string(run.options.tiling));
  HostTensor a = small_integers(a_type, size.m, size.k, 1);
  HostTensor b = small_integers(b_type, size.n, size.k, 2);
  (run.linear ? b : a) = must(reference_prune(run.linear ? b : a));
  CHECK(same_values(multiply(device, a, b, run), exact_product(a, b, run.output)));
}

GemmOptions large(bool linear) { return linear ? swapped(256, 128, 1, 2) : tiled(256, 2); }

DEVICE_TEST("zeros of either sign and underfull groups multiply as they should") {
  const std::vector<double> row{-0.0, 3, -0.0, 5, 0, 0, 0, 7, 0, 0, 0, 0, 2, 0, 0, 0};
  for (const DType type : {kF16, kE4m3}) {
    const HostTensor a = matrix_of(type, 64, 64, [&](i64, i64 k) { return row[k % 16]; });
    const HostTensor b =
        matrix_of(type, 64, 64, [](i64, i64 k) { return static_cast<double>(k % 4 + 1); });
    const SparseTensor sparse = must(compress(must(device.upload(a)), device.stream()));
    const DeviceTensor d = must(device.allocate(kF32, {64, 64}));
    REQUIRE_OK(sparse_gemm(sparse, must(device.upload(b)), d, device.stream()));
    CHECK(same_values(must(d.download()), filled(kF32, {64, 64}, 224)));
    CHECK(same_values(must(must(decompress(sparse, device.stream())).download()), a));
  }
}

DEVICE_TEST("the large tiles multiply ragged sizes in both forms and from both kinds of metadata") {
  for (const Size size : {Size{520, 264, 452}, {1, 8, 4}}) {
    for (const bool linear : {true, false}) {
      for (const DType type : {kBf16, kE4m3}) {
        check_exact(
            device, type, type, size,
            {.linear = linear, .packed = linear == (type == kBf16), .options = large(linear)});
      }
    }
    check_exact(device, kBf16, kBf16, size, {.options = swapped(192, 256, 1, 2)});
  }
}

DEVICE_TEST("few tokens multiply with K split, also where a slice of K is empty") {
  for (const Size size : {Size{13, 300, 1284}, {1, 1, 12}, {16, 65, 520}}) {
    GemmOptions early = swapped(16, 64, 4);
    early.constant_weights = true;
    check_exact(device, kF16, kF16, size, {.output = kF32, .options = early});
    check_exact(device, kE5m2, kE4m3, size, {.packed = true, .options = swapped(16, 64, 2)});
    check_exact(device, kU8, kI8, size, {.output = kI32, .options = swapped(32, 128, 2)});
  }
  check_exact(device, kBf16, kBf16, {70, 264, 600},
              {.packed = true, .options = swapped(64, 64, 2, 2)});
}

DEVICE_TEST("f32 is 1:2 and multiplied as tf32, and integers sum exactly") {
  for (const Size size : {Size{70, 136, 202}, {3, 4, 2}}) {
    check_exact(device, kF32, kF32, size,
                {.linear = false, .output = kF32, .options = tiled(256, 1)});
    check_exact(device, kF32, kF32, size,
                {.packed = true, .output = kF32, .options = swapped(32, 64, 1)});
  }
  // Odd, and beyond what f32 holds.
  const HostTensor a =
      matrix_of(kI8, 2, 2224, [](i64, i64 k) { return k % 4 < 2 && k ? -127 : 0; });
  const HostTensor b = filled(kI8, {4, 2224}, 127);
  CHECK(values_of(multiply(device, a, b, {.linear = false, .output = kI32})) ==
        std::vector<double>(8, -127.0 * 127 * 1111));
}

DEVICE_TEST("any strides multiply, and nothing around D is touched") {
  const Placement odd{.row_stride = 301, .offset = 1};
  const Placement down{1, 144};
  const Size size{70, 136, 204};
  for (const bool linear : {true, false}) {
    // A dense operand stored as [K, rows], with metadata that TMA cannot address.
    check_exact(device, kF16, kF16, size, {.linear = linear, .dense = down, .meta = odd, .d = odd});
    Run run{.linear = linear, .dense = odd, .values = down, .meta = down, .d = down};
    const DType type = linear ? kE4m3 : kF32;
    check_exact(device, type, type, size, run);
    check_exact(device, type, type, {5, 7, 0}, run);
    run.packed = true;
    check_exact(device, type, type, {5, 7, 0}, run);
    check_exact(device, type, type, {0, 7, 8}, run);
    check_exact(device, type, type, {5, 0, 8}, run);
    if (linear) check_exact(device, type, type, size, run);
  }
  // The threads' own loads start early too.
  const GemmOptions early{.constant_weights = true};
  check_exact(device, kF16, kF16, size, {.options = early, .dense = down, .meta = odd, .d = odd});
  const Run by_threads{.options = early, .dense = odd, .values = down, .meta = down, .d = down};
  for (const Size each : {size, Size{5, 7, 0}}) check_exact(device, kE4m3, kE4m3, each, by_threads);
}

DEVICE_TEST("FP8 keeps small terms unless fast accumulation is asked for") {
  const HostTensor a = matrix_of(kE4m3, 1, 4096, [](i64, i64 k) { return k < 128 ? 256 : 0.0625; });
  const HostTensor b = matrix_of(kE4m3, 8, 4096, [](i64, i64 k) { return k % 2 == 0 ? 1 : 0; });
  Run run{.packed = true, .output = kF32, .options = swapped(16, 64, 1)};
  CHECK_EQ(multiply(device, a, b, run).get(0), 16508);
  run.options.fast_accumulation = true;
  CHECK_EQ(multiply(device, a, b, run).get(0), 16384);
}

DEVICE_TEST("scales for each row and a bias apply to D's rows and columns in both forms") {
  const HostTensor a = must(reference_prune(small_integers(kE4m3, 70, 256, 3)));
  const HostTensor b = must(reference_prune(small_integers(kE4m3, 136, 256, 4)));
  const HostTensor sums = exact_product(a, b, kF64);
  const auto a_scale = [](i64, i64 row) { return static_cast<double>(1 + row % 3); };
  const auto b_scale = [](i64, i64 col) { return 0.25 * static_cast<double>(1 + col % 5); };
  const auto bias = [](i64, i64 col) { return static_cast<double>(col - 50); };
  const DeviceTensor a_scales = must(device.upload(matrix_of(kF32, 1, 70, a_scale)));
  const DeviceTensor b_scales = must(device.upload(matrix_of(kF32, 1, 136, b_scale)));
  const DeviceTensor biases = must(device.upload(matrix_of(kBf16, 1, 136, bias)));
  const auto scaled = [&](i64 i, i64 j) {
    return sums.get(i * 136 + j) * a_scale(0, i) * b_scale(0, j) + bias(0, j);
  };
  const GemmEpilogue steps{
      .a_scale = a_scales.view(), .b_scale = b_scales.view(), .bias = biases.view()};
  for (const bool linear : {true, false}) {
    Run run{.linear = linear, .options = large(linear)};
    run.options.epilogue = steps;
    CHECK(same_values(multiply(device, a, b, run), matrix_of(kBf16, 70, 136, scaled)));
  }
  Run gated{.options = {steps}};
  gated.options.epilogue.activation = Activation::kRelu;
  gated.options.epilogue.gate = Gate::kInterleaved;
  gated.options.epilogue.custom =
      CustomStep{"struct Negate { float operator()(float x) const { return -x; } };", "Negate"};
  CHECK(same_values(multiply(device, a, b, gated), matrix_of(kBf16, 70, 68, [&](i64 i, i64 j) {
                      return -std::max(scaled(i, 2 * j), 0.0) * scaled(i, 2 * j + 1);
                    })));
}

DEVICE_TEST("a batch-invariant token has the same bits in any batch, place, grid and kernel") {
  for (const DType type : {kBf16, kE4m3}) {
    // Magnitudes that vary along K, or FP8 sums would be exact in any order.
    const auto varied = [&](i64 rows, u64 seed) {
      const HostTensor x = normal(kF32, rows, 1088, seed);
      return matrix_of(type, rows, 1088, [&](i64 row, i64 k) {
        return std::ldexp(x.get(row * 1088 + k), static_cast<int>(k / 128 * 5 % 11) - 5);
      });
    };
    const HostTensor b = must(reference_prune(varied(128, 5)));
    const HostTensor token = varied(1, 6);
    Run run{.output = kF32, .options = {.batch_invariant = true}};
    const HostTensor alone = multiply(device, token, b, run);
    CHECK_LT(relative_error(alone, must(reference_gemm(token, b))), type == kBf16 ? 1e-5 : 1e-3);
    const auto check_at = [&](i64 m, i64 row) {
      HostTensor a = normal(type, m, 1088, m);
      std::ranges::copy(token.bytes(), &a.bytes()[row * token.bytes().size()]);
      CHECK(same_bits(part_of(multiply(device, a, b, run), 0, row, row + 1), alone));
    };
    check_at(2, 1);
    check_at(31, 0);
    check_at(65, 64);
    run.options.max_sms = 1;
    run.packed = true;
    run.options.tiling = {.tile_m = type == kBf16 ? 256 : 128};
    check_at(257, 256);
    run.options.tiling = {};
    run.dense = {.row_stride = 1089};
    check_at(3, 2);

    // The test can fail: a split of K does change the bits.
    CHECK_FALSE(same_bits(
        multiply(device, token, b, {.output = kF32, .options = swapped(16, 64, 2)}), alone));
  }
}

TEST_CASE("every tiling multiplies" * doctest::test_suite("exhaustive")) {
  const DeviceContext device = simulator();
  for (const bool linear : {true, false}) {
    const DType type = linear ? kE4m3 : kF16;
    const Format sparse = Format::sparse(type);
    const Format dense = Format::plain(type);
    const GemmArguments product = must(placeholders_for({.m = 270,
                                                         .n = 280,
                                                         .k = 1024,
                                                         .format = linear ? sparse : dense,
                                                         .a_format = linear ? dense : sparse}));
    for (const GemmCandidate& each : must(explain_gemm(product, device)).candidates) {
      check_exact(device, type, type, {270, 280, 644},
                  {.linear = linear, .options = {.tiling = each.tiling}});
    }
  }
}

TEST_CASE("the usual shapes get the configurations that were made for them") {
  const DeviceContext device = simulator({.sms = 132});
  const auto chosen = [&](i64 m, i64 n, i64 k, bool invariant = false) {
    const GemmArguments product = must(placeholders_for(
        {.m = m, .n = n, .k = k, .format = Format::sparse(kBf16), .prepared_for = "sm_90a"}));
    return must(explain_gemm(product, device, {.batch_invariant = invariant})).candidates[0].tiling;
  };
  for (const GemmTiling& c : {chosen(4096, 4096, 4096), chosen(8192, 8192, 8192)}) {
    CHECK(ClusterShape{c.cluster_m, c.cluster_n, c.split_k} == ClusterShape{1, 2, 1});
    CHECK_EQ(c.stages, 5);
  }
  CHECK_EQ(chosen(4096, 4096, 4096).tile_m, 256);
  CHECK_EQ(chosen(8192, 8192, 8192).tile_m, 192);
  CHECK_EQ(chosen(16, 14336, 4096).tile_m, 16);
  CHECK_EQ(chosen(128, 14336, 4096).cluster_n, 2);
  CHECK_GT(chosen(16, 4096, 14336).split_k, 1);
  CHECK_EQ(chosen(16, 4096, 14336, true).split_k, 1);
}

TEST_CASE("an explanation names the kernel, and what slows it") {
  const DeviceContext device = simulator();
  const SparseTensor w = must(SparseTensor::allocate(device, kBf16, 64, 256));
  const DeviceTensor x = must(device.allocate(kBf16, {64, 256}));
  const DeviceTensor d = must(device.allocate(kBf16, {64, 64}));
  const GemmChoice linear = must(explain_sparse_linear(x, w, d, device));
  CHECK(linear.candidates.at(linear.chosen).tiling.schedule == Schedule::kSwapped);
  CHECK(linear.kernel.ends_with("MetadataWay::kNatural>"));
  SparseRef skewed = w;
  skewed.meta.strides[0] -= 1;
  const GemmChoice plain = must(explain_sparse_gemm(skewed, x, d, device));
  CHECK(plain.kernel.ends_with("MetadataWay::kThreads>"));
  CHECK_NE(plain.reason.find("pack_metadata"), std::string::npos);
}

TEST_CASE("a kernel of one's own takes the sparse pipeline, with groups of stages") {
  const DeviceContext device = simulator();
  const HostTensor a = must(reference_prune(small_integers(kF16, 50, 312, 7)));
  const HostTensor b = small_integers(kF16, 60, 312, 8);
  const SparseTensor sparse = must(SparseTensor::upload(device, must(reference_compress(a))));
  const DeviceTensor dense = must(device.upload(b));
  const DeviceTensor d = must(device.allocate(kF32, {50, 60}));
  OwnSparseGemm::Params p{};
  REQUIRE_OK(bind(device, "a.values", sparse.view().values, p.values));
  REQUIRE_OK(bind(device, "a", sparse.view(), p.meta));
  REQUIRE_OK(bind(device, "b", dense.view(), p.b));
  REQUIRE_OK(bind(device, "d", d.view(), p.d));
  REQUIRE_OK(must(load_kernel<OwnSparseGemm>(device)).launch(device.stream(), 1, p));
  CHECK(same_values(must(d.download()), exact_product(a, b, kF32)));
}

DEVICE_TEST("a compression and a product replay from a graph, with prepared weights too") {
  const HostTensor a = small_integers(kF16, 9, 256, 9);
  const HostTensor b = must(reference_prune(small_integers(kF16, 64, 256, 10)));
  const DeviceTensor tokens = must(device.upload(a));
  const DeviceTensor dense = must(device.upload(b));
  const DeviceTensor d = must(device.allocate(kF32, {9, 64}));
  SparseTensor weight = must(SparseTensor::allocate(device, kF16, 64, 256));
  const SparseErrorWord errors = must(SparseErrorWord::create(device));
  const Stream stream = must(device.create_stream());
  const auto layer = [&] { return sparse_linear(tokens, weight, d, stream, swapped(16, 64, 4)); };
  const auto work = [&] {
    TILEPIPE_RETURN_IF_ERROR(compress(dense, weight, errors, stream));
    return layer();
  };
  REQUIRE_OK(work());
  const Graph graph = must(stream.capture(work));
  for (const bool prepared : {false, true}) {
    REQUIRE_OK(stream.fill(d.view().data, 0xff, d.buffer().size()));
    if (prepared) REQUIRE_OK(weight.prepare(stream));
    REQUIRE_OK(prepared ? layer() : stream.launch(graph));
    CHECK(same_values(must(d.download()), exact_product(a, b, kF32)));
  }
  CHECK(best_metadata_way(weight) == MetadataWay::kPacked);
  REQUIRE_OK(errors.check());
}

TEST_CASE("bad products are refused by name") {
  const DeviceContext device = simulator();
  const Stream stream = device.stream();
  const DeviceTensor x = must(device.upload(filled(kF16, {8, 128}, 1)));
  const DeviceTensor d = must(device.allocate(kF32, {8, 16}));
  const SparseTensor w = must(compress(must(device.upload(filled(kF16, {16, 128}, 0))), stream));
  const auto [values, meta, packed] = w.view();
  const auto as = [](TensorRef tensor, DType type) {
    tensor.dtype = type;
    return tensor;
  };
  CHECK_REFUSED(sparse_linear(x.view().slice(1, 0, 64), w, d, stream), "the same K");
  CHECK_REFUSED(sparse_gemm(w, x, d, stream), "it must be [16, 8]");
  CHECK_REFUSED(sparse_linear(as(x, kBf16), w, d, stream), "a is bf16; it must be f16");
  CHECK_REFUSED(sparse_linear(x, w, as(d, kI32), stream), "d is i32");
  CHECK_REFUSED(sparse_linear(x, {values, meta.slice(0, 0, 8)}, d, stream), "b.meta has the shape");
  CHECK_REFUSED(sparse_linear(x, {values, meta, meta}, d, stream), "b.packed_meta is i16");
  CHECK_REFUSED(sparse_linear(x, w, x.view().slice(1, 0, 16), stream), "d overlaps a");
  CHECK_REFUSED(sparse_linear(x, w, d, stream, {.max_sms = -1}), "max_sms is -1");
  CHECK_REFUSED(sparse_linear(x, w, d.view().slice(1, 0, 8), stream, {{.gate = Gate::kHalves}}),
                "interleave the rows");
  GemmOptions split = swapped(16, 64, 4);
  split.batch_invariant = true;
  CHECK_REFUSED(sparse_linear(x, w, d, stream, split), "rule out a split of K");
  for (const char* name : {"sim:sm100", "sim:sm120"})
    CHECK_REFUSED(sparse_linear(x, w, d, must(DeviceContext::open(name)).stream()), "sm_90a");

  // The kernel mends the zeros past the edges, and must not hide zeros inside them.
  REQUIRE_OK(stream.fill(meta.data, 0, 2));
  CHECK_REFUSED(sparse_linear(x, w, d, stream, swapped(16, 64, 4)), "sparse metadata");
}

}  // namespace
}  // namespace tilepipe::testing
