// The tile operations against float64, in blocks of several sizes.
#include <array>
#include <limits>

#include <tilepipe/ops/tile/batched.h>
#include <tilepipe/pipeline/load/bind.h>

#include "cases.h"
#include "references.h"

namespace tilepipe::testing {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
// Part of a warp, one warp, one and a half, and several.
constexpr std::array kBlockSizes{2, 32, 48, 128};

absl::Status launch_case(const DeviceContext& device, int threads, CaseParams params,
                         const std::vector<TensorRef>& tensors) {
  static const Module kModule = test_module("cases_kernel.h");
  for (size_t i = 0; i < tensors.size(); ++i)
    REQUIRE_OK(bind(device, "a matrix", tensors[i], {tensors[i].dtype}, params.matrices[i]));
  return must(kModule.kernel(device, "tilepipe::testing::AnyCase", {.block_dim = threads}))
      .launch_items(device.stream(), 1, params);
}

CaseParams params_for(Family family, size_t index) {
  CaseParams params{};
  params.family = family;
  params.index = static_cast<int>(index);
  return params;
}

void check_move(const DeviceContext& device, int threads, Coord origin, bool by_columns) {
  constexpr i64 kSide = 16;
  // Whole numbers, so that every sum is exact, and all negative, so that a stray 0 is a maximum.
  HostTensor x = must(HostTensor::zeros(DType::kF32, {kSide, kSide}));
  for (i64 i = 0; i < x.size(); ++i) x.set(i, static_cast<double>(-1 - i * 37 % 256));
  const DeviceTensor in = on(device, by_columns ? transposed(x) : copy_of(x.view()));
  const DeviceTensor stored = on(device, filled(DType::kF32, x.shape(), 7));
  const DeviceTensor added = on(device, filled(DType::kF32, x.shape(), 7));
  const DeviceTensor reduced = on(device, filled(DType::kF32, {2, kMovedCols}, 0));
  CaseParams params = params_for(Family::kMove, 0);
  params.origin = origin;
  REQUIRE_OK(
      launch_case(device, threads, params,
                  {by_columns ? in.view().transposed() : in.view(), stored, added, reduced}));

  std::vector<double> want_stored(x.size(), 7);
  std::vector<double> want_added = want_stored;
  std::vector<double> want_reduced{0, 0, 0, 0, -1000};
  want_reduced.resize(2 * kMovedCols);
  for (int i = 0; i < kMovedRows * kMovedCols; ++i) {
    const i64 row = i64{origin.row} + i / kMovedCols;
    const i64 col = i64{origin.col} + i % kMovedCols;
    double value = 0;
    if (row >= 0 && row < kSide && col >= 0 && col < kSide) {
      value = want_stored[row * kSide + col] = x.get(row * kSide + col);
      want_added[row * kSide + col] += 2 * value;
    }
    want_reduced[0] += value;
    want_reduced[1] = want_reduced[2] = std::min(want_reduced[1], value);
    want_reduced[3] += 2 * value;
    want_reduced[4] = std::max(want_reduced[4], 2 * value);
    want_reduced[kMovedCols + i % kMovedCols] += value;
  }
  CHECK(values_in(stored) == want_stored);
  CHECK(values_in(added) == want_added);
  CHECK(values_in(reduced) == want_reduced);
}

DEVICE_TEST("tiles move and reduce at any origin and strides, and touch nothing else") {
  constexpr int kFar = std::numeric_limits<int>::max();
  for (const int threads : kBlockSizes) {
    for (const Coord origin :
         {Coord{0, 0}, {10, 4}, {3, 1}, {-2, -5}, {13, 9}, {16, 0}, {kFar, kFar}}) {
      INFO(threads, " threads at ", origin.row, ", ", origin.col);
      check_move(device, threads, origin, false);
    }
    check_move(device, threads, {1, 4}, true);
  }
}

DEVICE_TEST("tile_matmul scales and adds, in every type and storage order") {
  for (const int threads : kBlockSizes) {
    for (size_t index = 0; index < std::size(kProducts); ++index) {
      const ProductCase& shape = kProducts[index];
      const HostTensor a = normal(shape.a, {shape.m, shape.k}, 1);
      const HostTensor b = normal(shape.b, {shape.k, shape.n}, 2);
      const HostTensor before = normal(shape.out, {shape.m, shape.n}, 3);
      // With a beta of 0 the tile is unwritten, and the simulator would report a read.
      for (const double beta : {0.0, -0.75}) {
        INFO("case ", index, " with ", threads, " threads and beta ", beta);
        CaseParams params = params_for(Family::kProduct, index);
        params.alpha = 1.5;
        params.beta = beta;
        const DeviceTensor out = on(device, before);
        REQUIRE_OK(launch_case(device, threads, params, {on(device, a), on(device, b), out}));
        HostTensor want = times(a, b);
        for (i64 i = 0; i < want.size(); ++i) want.set(i, 1.5 * want.get(i) + beta * before.get(i));
        CHECK_LE(relative_error(must(out.download()), want),
                 epsilon_of(shape.out) * std::sqrt(shape.k));
      }
    }
  }
}

struct Solved {
  HostTensor factor;
  HostTensor x;
  HostTensor by_triangle;
  std::vector<double> infos;
};

Solved solve(const DeviceContext& device, int threads, size_t index, const HostTensor& a,
             const HostTensor& y) {
  const DeviceTensor factor = must(device.allocate(a.dtype(), a.shape()));
  const DeviceTensor x = must(device.allocate(y.dtype(), y.shape()));
  const DeviceTensor by_triangle = must(device.allocate(y.dtype(), y.shape()));
  const DeviceTensor infos = must(device.allocate(DType::kI32, {3}));
  REQUIRE_OK(launch_case(device, threads, params_for(Family::kSystem, index),
                         {on(device, a), on(device, y), factor, x, by_triangle, infos}));
  return {must(factor.download()), must(x.download()), must(by_triangle.download()),
          values_in(infos)};
}

DEVICE_TEST("a system in whole numbers is solved exactly") {
  const HostTensor y = tensor_of({2, 1}, {8, 22});
  for (const int threads : kBlockSizes) {
    const Solved solved = solve(device, threads, 0, tensor_of({2, 2}, {4, 2, 2, 10}), y);
    CHECK(values_of(solved.factor) == std::vector<double>{2, 0, 1, 3});
    CHECK(values_of(solved.x) == std::vector<double>{1, 2});
    CHECK(values_of(solve(device, threads, 0, solved.factor, y).by_triangle) ==
          std::vector<double>{4, 6});
  }
}

DEVICE_TEST("the solvers read one triangle, and give the same bits in any block") {
  for (size_t index = 0; index < std::size(kSystems); ++index) {
    INFO("case ", index);
    const auto [type, n, sides, lower] = kSystems[index];
    const HostTensor a = positive_definite(type, n, index);
    const HostTensor given = triangle_of(a, lower, kNan);
    const HostTensor y = normal(type, {n, sides}, 5);
    const Solved first = solve(device, kBlockSizes[0], index, given, y);
    const HostTensor l = lower ? copy_of(first.factor.view()) : transposed(first.factor);
    const double bound = 4 * epsilon_of(type);
    CHECK(first.infos == std::vector<double>{0, 0, 0});
    CHECK(same_bits(l, triangle_of(l, true)));
    CHECK_LE(relative_error(times(l, transposed(l)), a), bound);
    CHECK_LE(relative_error(times(a, first.x), y), bound);
    CHECK_LE(relative_error(times(triangle_of(a, lower), first.by_triangle), y), bound);
    for (const int threads : std::span(kBlockSizes).subspan(1)) {
      const Solved other = solve(device, threads, index, given, y);
      CHECK(other.infos == first.infos);
      CHECK(same_bits(other.factor, first.factor));
      CHECK(same_bits(other.x, first.x));
      CHECK(same_bits(other.by_triangle, first.by_triangle));
    }
  }
}

DEVICE_TEST("an indefinite matrix and a zero diagonal are reported by their row") {
  for (const int threads : kBlockSizes) {
    for (const size_t index : {1, 2}) {
      const auto [type, n, sides, lower] = kSystems[index];
      for (const auto& [row, pivot] :
           {std::pair{0, 0.0}, {n - 1, -1.0}, {5, kNan}, {6, HUGE_VAL}, {7, 1e-3}}) {
        INFO("case ", index, " with ", threads, " threads and a pivot of ", pivot);
        HostTensor a = positive_definite(type, n, 1);
        a.set(row * n + row, pivot);
        const Solved solved = solve(device, threads, index, a, normal(type, {n, sides}, 2));
        CHECK_EQ(solved.infos[0], row + 1);
        CHECK_EQ(solved.infos[2], pivot == 0 || std::isnan(pivot) ? row + 1 : 0);
        if (pivot <= 0) CHECK_EQ(solved.infos[1], row + 1);
      }
    }
  }
}

std::pair<HostTensor, HostTensor> there_and_back(const DeviceContext& device, int threads,
                                                 size_t index, const HostTensor& x) {
  const DeviceTensor there = must(device.allocate(x.dtype(), x.shape()));
  const DeviceTensor back = must(device.allocate(x.dtype(), x.shape()));
  REQUIRE_OK(
      launch_case(device, threads, params_for(Family::kFft, index), {on(device, x), there, back}));
  return {must(there.download()), must(back.download())};
}

DEVICE_TEST("the FFT is the DFT, and a round trip scales by N") {
  const auto [small, four_times] =
      there_and_back(device, 2, 0, tensor_of({1, 8}, {1, 0, 2, 0, 3, 0, 4, 0}));
  CHECK(values_of(small) == std::vector<double>{10, 0, -2, 2, -2, 0, -2, -2});
  CHECK(values_of(four_times) == std::vector<double>{4, 0, 8, 0, 12, 0, 16, 0});

  for (size_t index = 0; index < std::size(kFfts); ++index) {
    const auto [type, rows, n] = kFfts[index];
    const HostTensor x = normal(type, {rows, 2 * n}, index);
    const HostTensor want = dft_of(x, n);
    HostTensor scaled = copy_of(x.view());
    for (i64 i = 0; i < x.size(); ++i) scaled.set(i, n * x.get(i));
    for (const int threads : kBlockSizes) {
      if (!suits(kFfts[index], threads)) continue;
      INFO("case ", index, " with ", threads, " threads");
      const auto [there, back] = there_and_back(device, threads, index, x);
      CHECK_LE(relative_error(there, want), 2 * epsilon_of(type));
      CHECK_LE(relative_error(back, scaled), 3 * epsilon_of(type));
    }
  }
}

constexpr i64 kBatch = 3;

// The second is indefinite from its tenth row.
HostTensor batch_of_matrices() {
  HostTensor all = must(HostTensor::zeros(DType::kF32, {kBatch, 32, 32}));
  for (i64 b = 0; b < kBatch; ++b) {
    const HostTensor one = positive_definite(DType::kF32, 32, b);
    for (i64 i = 0; i < one.size(); ++i) all.set(b * one.size() + i, one.get(i));
  }
  all.set(32 * 32 + 9 * 33, -1);
  return all;
}

HostTensor matrix_in(const HostTensor& batch, i64 index) {
  return copy_of({batch.view().slice(0, index, index + 1).data, batch.dtype(), {32, 32}});
}

DEVICE_TEST("batched_cholesky factors each matrix, in place too, and reports each") {
  const HostTensor host = batch_of_matrices();
  const DeviceTensor a = on(device, host);
  const DeviceTensor factor = must(device.allocate(DType::kF32, host.shape()));
  const DeviceTensor info = must(device.allocate(DType::kI32, {kBatch}));
  for (const bool with_mathdx : {false, true}) {
    REQUIRE_OK(batched_cholesky(a, factor, info, device.stream(),
                                {.module = {.enable_mathdx_solver = with_mathdx}}));
    CHECK(values_in(info) == std::vector<double>{0, 10, 0});
    for (const i64 b : {0, 2}) {
      const HostTensor l = matrix_in(must(factor.download()), b);
      CHECK_LE(relative_error(times(l, transposed(l)), matrix_in(host, b)), 0x1p-21);
    }
    if (device.info().simulated) break;
  }
  // Through transposed views, the same kernel leaves the upper factor.
  const TensorRef flipped = a.view().transposed();
  const CholeskyOptions built_in{.module = {.enable_mathdx_solver = false}};
  REQUIRE_OK(batched_cholesky(a, factor, info, device.stream(), built_in));
  REQUIRE_OK(batched_cholesky(flipped, flipped, info, device.stream(), built_in));
  CHECK(same_bits(transposed(matrix_in(must(a.download()), 2)),
                  matrix_in(must(factor.download()), 2)));
}

DEVICE_TEST("batched_fft transforms each signal") {
  const HostTensor host = normal(DType::kF32, {2, 1024, 2}, 1);
  const HostTensor want = dft_of(host, 1024);
  for (const bool with_mathdx : {false, true}) {
    const DeviceTensor x = on(device, host);
    REQUIRE_OK(batched_fft(x, x, device.stream(), {.module = {.enable_mathdx_fft = with_mathdx}}));
    CHECK_LE(relative_error(must(x.download()), want), 0x1p-22);
    if (device.info().simulated) break;
  }
  const HostTensor one = normal(DType::kF64, {8, 2}, 2);
  const DeviceTensor y = must(device.allocate(DType::kF64, one.shape()));
  REQUIRE_OK(batched_fft(on(device, one), y, device.stream(), {.inverse = true}));
  CHECK_LE(relative_error(must(y.download()), dft_of(one, 8, 1)), 0x1p-51);
}

TEST_CASE("the batched kernels have no bank conflict") {
  const DeviceContext device = simulator({.trace = true});
  const DeviceTensor a = on(device, batch_of_matrices());
  const DeviceTensor x = on(device, normal(DType::kF32, {1, 1024, 2}, 1));
  REQUIRE_OK(batched_cholesky(a, a, must(device.allocate(DType::kI32, {kBatch})), device.stream(),
                              {.module = {.enable_mathdx_solver = false}}));
  REQUIRE_OK(batched_fft(x, x, device.stream(), {.module = {.enable_mathdx_fft = false}}));
  std::vector<u64> accesses;
  for (const Timeline& launch : device.take_timelines()) {
    accesses.push_back(0);
    for (const Timeline::BankUse& use : launch.bank_use) {
      CHECK_MESSAGE(use.conflicts == 0, use.file, ":", use.line);
      accesses.back() += use.accesses;
    }
  }
  // 8 each to load, read, write and store, and 112 broadcasts; and one crossing of 32 points a
  // lane.
  CHECK(accesses == std::vector<u64>{kBatch * 144, 64});
}

TEST_CASE("the batched ops refuse what they cannot do, and take an empty batch") {
  const DeviceContext device = simulator();
  const DeviceTensor memory = must(device.allocate(DType::kF64, {1 << 14}));
  const auto at = [&](i64 offset, const Extents& shape, DType type = DType::kF32) {
    return TensorRef{static_cast<double*>(memory.view().data) + offset, type, shape};
  };
  const auto cholesky = [&](const TensorRef& a, const TensorRef& factor, const TensorRef& info) {
    return batched_cholesky(a, factor, info, device.stream());
  };
  const TensorRef a = at(0, {2, 4, 4});
  const TensorRef info = at(100, {2}, DType::kI32);
  CHECK_REFUSED(cholesky(at(0, {2, 4, 5}), a, info), "a has the shape [2, 4, 5]");
  CHECK_REFUSED(cholesky(at(0, {2, 97, 97}), a, info), "97 rows; they must have 1 to 96");
  CHECK_REFUSED(cholesky(at(0, {2, 4, 4}, DType::kF16), a, info), "f16; it must be f32 or f64");
  CHECK_REFUSED(cholesky(a, at(50, {2, 4, 4}, DType::kF64), info), "factor is f64");
  CHECK_REFUSED(cholesky(a, at(50, {1, 4, 4}), info), "it must be [2, 4, 4] to match a");
  CHECK_REFUSED(cholesky(a, at(8, {2, 4, 4}), info), "factor overlaps a");
  CHECK_REFUSED(cholesky(a, a.transposed(), info), "factor overlaps a");
  CHECK_REFUSED(cholesky(a, a, at(100, {3}, DType::kI32)), "it must be [2] to match a");
  CHECK_REFUSED(cholesky(a, a, at(100, {2})), "info is f32");
  CHECK_REFUSED(cholesky(a, a, at(15, {2}, DType::kI32)), "info overlaps a");
  REQUIRE_OK(cholesky(at(0, {0, 4, 4}), at(0, {0, 4, 4}), at(0, {0}, DType::kI32)));

  const auto fft = [&](const TensorRef& x, const FftOptions& options = {}) {
    return batched_fft(x, x, device.stream(), options);
  };
  CHECK_REFUSED(fft(at(0, {2, 8})), "it must be [batch, n, 2] or [n, 2]");
  CHECK_REFUSED(fft(at(0, {1, 12, 2})), "12 points; they must have a power of two");
  CHECK_REFUSED(fft(at(0, {1, 8192, 2})), "from 1 to 4096");
  CHECK_REFUSED(fft(at(0, {1, 2, 8}).transposed()), "the last two must be 2 and 1");
  CHECK_REFUSED(fft(at(0, {1, 64, 2}), {.module = {.block_dim = 48}}), "block_dim is 48");
  REQUIRE_OK(fft(at(0, {0, 8, 2})));
}

TEST_CASE("misuse is refused at compile time, each with its sentence") {
  const std::pair<const char*, const char*> mistakes[] = {
      {"tile_matmul(wide, wide, square)", "a is M x K and b is K x N"},
      {"tile_matmul(square, wide, square)", "out does not fit the product"},
      {"tile_matmul(square, square, smem.narrow.view())", "sums in f16, float or double"},
      {"tile_matmul(registers, square, square)", "This operation takes shared tiles"},
      {"tile_cholesky_inplace(wide)", "matrix must be square"},
      {"tile_cholesky_inplace(smem.narrow.view())", "all float or all double"},
      {"tile_lower_solve_inplace(square, wide.transposed())", "as many rows as the matrix"},
      {"tile_copy(square, wide)", "The tiles differ in shape"},
      {"tile_copy(registers, tile_matmul(square, square))", "spread over the threads in different"},
      {"tile_load(smem.square, p.in)", "This is no tile"},
      {"tile_load(smem.narrow.view(), p.in)", "The tile and the matrix differ in type"},
      {"tile_store(p.in, square)", "This matrix is read-only"},
      {"tile_reduce(registers, TileSum{})", "reduction needs scratch"},
      {"tile_fft(registers, square)", "BlockTile of Complex<float> or Complex<double>"},
      {"tile_fft(signal, square)", "This scratch is for another tile"},
      {"FftScratch<BlockTile<Complex<float>, 1, 96>>{}", "must be a power of two"},
      {"FftScratch<BlockTile<Complex<float>, 1, 16>>{}", "a multiple of the block"}};
  std::string source = R"(
    #include <tilepipe/ops/tile/device/operations.h>
    using namespace tilepipe;
    struct Mistakes {
      struct Params { GlobalMatrix<const float> in; };
      struct Smem { TileStorage<float, 8, 8> square; TileStorage<float, 8, 4> wide;
                    TileStorage<bf16, 8, 8> narrow; };
      TILEPIPE_DEVICE static void block_item(const Params& p, i64, Smem& smem) {
        const auto square = smem.square.view();
        const auto wide = smem.wide.view();
        BlockTile<float, 8, 8> registers;
        BlockTile<Complex<float>, 1, 64> signal;)";
  for (const auto& [call, sentence] : mistakes) source += std::string("\n(void)") + call + ";";
  const absl::Status refused = Module("mistakes", source + "}};")
                                   .kernel(simulator(), "Mistakes", {.block_dim = 32})
                                   .status();
  for (const auto& [call, sentence] : mistakes) CHECK_REFUSED(refused, sentence);
}

TEST_CASE("the simulator reports a block of another size, and a product into its own operand") {
  const Module module = Module::built_in("mistakes", R"(
    #include <tilepipe/ops/tile/device/matmul.h>
    using namespace tilepipe;
    struct Mistakes {
      using Params = bool;
      struct Smem { TileStorage<float, 4, 4> a; };
      static constexpr BlockShape kShape{.threads = 64};
      TILEPIPE_DEVICE static void run(const Params& names_size, Smem& smem) {
        const auto a = smem.a.view();
        names_size ? tile_matmul<64>(a, a, a) : tile_fill(a, 0);
      }
    };)");
  const DeviceContext device = simulator();
  const Kernel kernel = must(module.kernel(device, "Mistakes"));
  CHECK_REFUSED(kernel.launch(device.stream(), 1, false), "compiled for another block size");
  CHECK_REFUSED(kernel.launch(device.stream(), 1, true), "give out a tile of its own");
}

}  // namespace
}  // namespace tilepipe::testing
