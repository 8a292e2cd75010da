// Each op gives the same bits from the GPU's code as from the host compiler's.
#include <set>

#include <tilepipe/ops/default_kernels.h>
#include <tilepipe/ops/formats/microscaled/quantize.h>
#include <tilepipe/ops/formats/sparse/compress.h>
#include <tilepipe/ops/gemm/microscaled.h>
#include <tilepipe/ops/gemm/sparse.h>
#include <tilepipe/ops/reduce/column_sum.h>
#include <tilepipe/ops/scatter/scatter_add.h>
#include <tilepipe/ops/tile/batched.h>
#include <tilepipe/runtime/tuning/mode.h>

#include "tests/support/machine_code.h"
#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

using enum DType;

// An op's inputs and its f32 output on one device.
class Run {
 public:
  explicit Run(const DeviceContext& on) : stream(on.stream()) {}

  TensorRef keep(const HostTensor& tensor) {
    return tensors_.emplace_back(must(stream.device().upload(tensor))).view();
  }
  TensorRef input(DType type, const Extents& shape) {
    HostTensor values = must(HostTensor::normal(kF32, shape, tensors_.size()));
    for (i64 i = 0; type == kI8 && i < values.size(); ++i)
      values.set(i, std::round(20 * values.get(i)));
    return keep(must(values.converted(type)));
  }
  TensorRef output(const Extents& shape) {
    output_ = tensors_.size();
    return keep(filled(kF32, shape, 0));
  }
  TensorRef counts(const std::vector<double>& each) {
    return keep(must(HostTensor::of(kI32, {std::ssize(each)}, each)));
  }
  Fp8Tensor fp8(const Extents& shape, Fp8Block block) {
    Fp8Tensor tensor = must(Fp8Tensor::allocate(stream.device(), shape, block));
    REQUIRE_OK(quantize_fp8(input(kBf16, shape), tensor, stream));
    return tensor;
  }
  MicroTensor micro(MicroFormat format, const Extents& shape) {
    MicroTensor tensor = must(MicroTensor::allocate(stream.device(), format, shape));
    REQUIRE_OK(quantize_microscaled(input(kBf16, shape), tensor, stream));
    return tensor;
  }
  SparseTensor sparse(const Extents& shape) {
    const TensorRef dense = input(kBf16, shape);
    const TensorRef pruned = input(kBf16, shape);
    REQUIRE_OK(prune(dense, pruned, stream));
    return must(compress(pruned, stream));
  }
  GemmOptions with_bias(i64 n, GemmOptions options = {},
                        Activation activation = Activation::kNone) {
    options.epilogue.bias = input(kBf16, {n});
    options.epilogue.activation = activation;
    return options;
  }
  HostTensor result() const { return must(tensors_.at(output_).download()); }

  const Stream stream;

 private:
  std::vector<DeviceTensor> tensors_;
  size_t output_ = 0;
};

void check_same_bits(absl::FunctionRef<absl::Status(Run&)> op, const std::string& arch = "sm90") {
  set_deterministic_mode(true);
  std::vector<HostTensor> results;
  for (const DeviceContext& device : both_simulators(arch)) {
    INFO(device.info().name);
    Run run(device);
    REQUIRE_OK(op(run));
    results.push_back(run.result());
  }
  CHECK(same_bits(results.at(0), results.at(1)));
  const std::vector<double> values = values_of(results[0]);
  CHECK_GT(std::ranges::count_if(values, [](double x) { return std::isnormal(x); }),
           values.size() / 2);
}

TEST_CASE("dense products") {
  const auto check = [](DType type, i64 m, const GemmOptions& tiling, Activation activation) {
    check_same_bits([&](Run& r) {
      const std::array x{r.input(type, {m, 208}), r.input(type, {136, 208})};
      const GemmOptions options = r.with_bias(136, tiling, activation);
      return gemm(x[0], x[1], r.output({m, 136}), r.stream, options);
    });
  };
  check(kBf16, 150, tiled(128, 2), Activation::kGelu);
  check(kF16, 150, {.tiling = {Schedule::kPingPong}}, Activation::kSilu);
  check(kBf16, 9, swapped(16, 64, 2), Activation::kNone);
  for (const DType type : {kTf32, kE4m3, kI8}) check(type, 70, tiled(64, 1), Activation::kNone);
}

TEST_CASE("block-scaled FP8 products, with their quantisers and with experts") {
  for (const GemmOptions& tiling : {tiled(128, 1), swapped(16, 64, 2)}) {
    check_same_bits([&](Run& r) {
      const std::array x{r.fp8({40, 384}, Fp8Block::k1x128), r.fp8({136, 384}, Fp8Block::k128x128)};
      const GemmOptions options = r.with_bias(136, tiling);
      return gemm(x[0], x[1], r.output({40, 136}), r.stream, options);
    });
  }
  check_same_bits([](Run& r) {
    const std::array x{r.fp8({90, 256}, Fp8Block::k1x128),
                       r.fp8({3, 128, 256}, Fp8Block::k128x128)};
    const Groups groups{r.counts({7, 0, 83})};
    return grouped_gemm(x[0], x[1], r.output({90, 128}), groups, r.stream, tiled(128, 1));
  });
}

TEST_CASE("sparse products, with pruning and compression") {
  for (const i64 m : {8, 200}) {
    check_same_bits([&](Run& r) {
      const SparseTensor w = r.sparse({136, 256});
      const TensorRef x = r.input(kBf16, {m, 256});
      return sparse_linear(x, w, r.output({m, 136}), r.stream);
    });
  }
}

TEST_CASE("microscaled products on Hopper, with their quantisers") {
  for (const MicroFormat format : {MicroFormat::kMxFp4, MicroFormat::kNvFp4}) {
    check_same_bits([&](Run& r) {
      const MicroTensor w = r.micro(format, {136, 256});
      const TensorRef x = r.input(kBf16, {9, 256});
      return microscaled_gemm(x, w, r.output({9, 136}), r.stream);
    });
  }
  check_same_bits([](Run& r) {
    const MicroTensor w = r.micro(MicroFormat::kMxFp8, {40, 96});
    return dequantize_microscaled(w, r.output({40, 96}), r.stream);
  });
}

TEST_CASE("products on Blackwell") {
  for (const char* arch : {"sm100", "sm120"}) {
    check_same_bits(
        [](Run& r) {
          const std::array x{r.input(kBf16, {70, 136}), r.input(kBf16, {72, 136})};
          return gemm(x[0], x[1], r.output({70, 72}), r.stream);
        },
        arch);
    for (const MicroFormat format : {MicroFormat::kNvFp4, MicroFormat::kMxFp8}) {
      check_same_bits(
          [&](Run& r) {
            const std::array x{r.micro(format, {70, 256}), r.micro(format, {72, 256})};
            return microscaled_gemm(x[0], x[1], r.output({70, 72}), r.stream);
          },
          arch);
    }
  }
}

TEST_CASE("reductions") {
  check_same_bits([](Run& r) {
    const TensorRef x = r.input(kF32, {700, 40});
    return column_sum(x, r.output({40}), r.stream);
  });
  check_same_bits([](Run& r) {
    const TensorRef index = r.keep(
        reshaped(matrix_of(kI32, 1, 300, [](i64, i64 i) { return i * i % 7 + i % 2; }), {300}));
    const TensorRef rows = r.input(kF32, {300, 24});
    return scatter_add(r.output({6, 24}), index, rows, r.stream, {.alpha = 0.3});
  });
}

TEST_CASE("tile operations") {
  const ModuleOptions exact{.fuse_fp = false};
  check_same_bits([&](Run& r) {
    const TensorRef x = r.input(kF32, {2, 256, 2});
    return batched_fft(x, r.output({2, 256, 2}), r.stream, {.module = exact});
  });
  check_same_bits([&](Run& r) {
    const TensorRef a = r.keep(reshaped(
        matrix_of(kF32, 8, 8,
                  [](i64 i, i64 j) { return 1 / (1 + std::abs(static_cast<double>(i - j))); }),
        {1, 8, 8}));
    const TensorRef info = r.counts({0});
    return batched_cholesky(a, r.output({1, 8, 8}), info, r.stream, {.module = exact});
  });
}

// A ptx: device does not run ptxas, which is what knows the spellings that a version lacks.
TEST_CASE("a product of each family assembles" * doctest::skip()) {
  MESSAGE("NVRTC ", must(Toolchain::find().nvrtc));
  for (const char* arch : {"sm_90a", "sm_100a", "sm_120a"}) {
    std::set<std::string> kinds;
    for (const KernelSpec& kernel : must(default_kernels(arch))) {
      const bool is_new = kinds.insert(kernel.type.substr(0, kernel.type.find('<'))).second;
      if (is_new || absl::StartsWith(kernel.type, "Sm1"))
        CHECK(compiled(arch, kernel).bytes.starts_with("\177ELF"));
    }
  }
}

}  // namespace
}  // namespace tilepipe::testing
