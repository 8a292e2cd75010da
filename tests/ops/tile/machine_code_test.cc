// What NVIDIA's compilers make of the tile operations, with libmathdx and without. No GPU is
// needed.
#include "tests/support/machine_code.h"

#include <cstdlib>
#include <iostream>

#include <absl/strings/match.h>

#include <tilepipe/ops/tile/batched.h>
#include <tilepipe/runtime/module/mathdx.h>

namespace tilepipe::testing {
namespace {

constexpr const char* kArch = "sm_90a";
const ModuleOptions kBuiltIn{
    .enable_mathdx_gemm = false, .enable_mathdx_solver = false, .enable_mathdx_fft = false};

const Module& products() {
  static const Module kModule("products", R"(
    #include <tilepipe/ops/tile/device/operations.h>
    using namespace tilepipe;
    template <class T> struct Product {
      struct Params { GlobalMatrix<const T> a, b; GlobalMatrix<float> out; };
      struct Smem { TileStorage<T, 32, 32> a, b; TileStorage<float, 32, 32> out; };
      TILEPIPE_DEVICE static void block_item(const Params& p, i64, Smem& smem) {
        tile_load(smem.a.view(), p.a);
        tile_load(smem.b.view(), p.b);
        tile_matmul(smem.a.view(), smem.b.view(), smem.out.view(), 1, 0);
        tile_store(p.out, smem.out.view());
      }
    };
    struct Solves {
      struct Params { GlobalMatrix<double> a, y; };
      struct Smem { TileStorage<double, 8, 8> a; TileStorage<double, 8, 3> y; };
      TILEPIPE_DEVICE static void block_item(const Params& p, i64, Smem& smem) {
        tile_load(smem.a.view(), p.a);
        tile_load(smem.y.view(), p.y);
        if (tile_cholesky_solve_inplace(smem.a.view(), smem.y.view(), kFillUpper).ok() &&
            tile_upper_solve_inplace(smem.a.view(), smem.y.view()).ok())
          tile_store(p.y, smem.y.view());
      }
    };)");
  return kModule;
}

void check_built_in(const Cubin& cubin) {
  check_clean(cubin);
  CHECK(cubin.linked.empty());
  for (const char* library : {"cublasdx", "cusolverdx", "cufftdx"})
    CHECK_FALSE(absl::StrContains(cubin.bytes, library));
}

TEST_CASE("the batched kernels stay in registers, and have no block barrier") {
  for (const KernelSpec& spec :
       {must(batched_cholesky_kernel(DType::kF32, 32, {.module = kBuiltIn})),
        must(batched_fft_kernel(DType::kF32, 1024, {.module = kBuiltIn}))}) {
    const Cubin cubin = compiled(kArch, spec);
    check_built_in(cubin);
    CHECK(absl::StrContains(cubin.log, "used 0 barriers"));
  }
}

TEST_CASE("tile_matmul takes the tensor cores for bf16 on every architecture, and not for float") {
  const KernelSpec narrow{products(), "Product<bf16>", kBuiltIn};
  for (const char* arch : {"sm_90a", "sm_100a", "sm_120a"}) check_built_in(compiled(arch, narrow));
  const std::string ptx = ptx_of(kArch, narrow);
  CHECK(absl::StrContains(ptx, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"));
  CHECK(absl::StrContains(ptx, "ldmatrix.sync.aligned.m8n8.x4.trans"));
  CHECK_FALSE(
      absl::StrContains(ptx_of(kArch, {products(), "Product<float>", kBuiltIn}), "mma.sync"));
}

TEST_CASE("a switch governs its own family alone") {
  check_built_in(compiled(kArch, {products(), "Solves", {.enable_mathdx_solver = false}}));
}

TEST_CASE("the examples and their adjoints stay in registers") {
  for (const auto& [folder, type, threads] : {std::tuple{"cholesky_solve", "CholeskySolve", 32},
                                              {"fft_convolution", "FftConvolution", 64},
                                              {"least_squares", "PredictAdjoint", 64}}) {
    KernelSpec spec{must(Module::from_file(
                        absl::StrFormat("%s/examples/%s/kernel.h", TILEPIPE_SOURCE_DIR, folder))),
                    type, kBuiltIn};
    spec.overrides.block_dim = threads;
    check_built_in(compiled(kArch, spec));
    if (!absl::EndsWith(type, "Adjoint")) continue;
    spec.overrides.enable_backward = false;
    CHECK_REFUSED(spec.module.compile_for_gpu(type, {}, spec.overrides), "needs_enable_backward");
  }
}

TEST_CASE("each switch links libmathdx's code in" * doctest::test_suite("mathdx") *
          doctest::skip()) {
  if (const absl::Status found = mathdx_version().status(); !found.ok()) {
    std::cout << "skipped: " << found.message() << '\n';
    std::exit(77);  // CTest shows this status as skipped.
  }
  const auto check = [](const KernelSpec& spec, const std::vector<std::string>& linked,
                        const char* own_name) {
    const Cubin cubin = compiled(kArch, spec);
    INFO(spec.type, "\n", cubin.log);
    CHECK(cubin.linked == linked);
    CHECK(absl::StrContains(cubin.bytes, "tilepipe_facts"));
    CHECK(absl::StrContains(cubin.bytes, own_name));
    // The call was resolved and inlined: no such function is left, and its operands need no stack.
    CHECK_FALSE(absl::StrContains(cubin.log, "tilepipe_mathdx"));
    check_clean(cubin);
  };
  check(must(batched_cholesky_kernel(DType::kF32, 32)), {"libmathdx cholesky 32x32 f32"},
        "cusolverdx");
  check(must(batched_fft_kernel(DType::kF32, 1024)), {"libmathdx fft 1024 f32"}, "cufftdx");
  check({products(), "Solves", {.block_dim = 64}},
        {"libmathdx cholesky_solve 8x3 f64", "libmathdx upper_solve 8x3 f64"}, "cusolverdx");
  check({products(), "Product<bf16>"}, {"libmathdx gemm 32x32x32 bf16"}, "cublasdx");

  // Version 0.3 has no FFT with 32 doubles to a thread, so there the built-in one serves.
  const Cubin fallback =
      compiled(kArch, must(batched_fft_kernel(DType::kF64, 64, {.module = {.block_dim = 2}})));
  CHECK_EQ(absl::StrContains(fallback.log, "libmathdx has no fft 64 f64"), fallback.linked.empty());
  if (must(mathdx_version()).starts_with("0.3.")) CHECK(fallback.linked.empty());
}

}  // namespace
}  // namespace tilepipe::testing
