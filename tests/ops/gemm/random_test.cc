// Seeded random products, each by a random one of its candidate kernels, against float64.
#include <tilepipe/ops/gemm/planning.h>

#include "tests/support/matrices.h"

namespace tilepipe::testing {
namespace {

class RandomProduct {
 public:
  RandomProduct(const DeviceContext& device, u64 seed) : device_(device), random_(seed) {}

  void check() {
    const DType input = one_of({DType::kBf16, DType::kBf16, DType::kE4m3, DType::kE4m3,
                                DType::kE4m3, DType::kI8, DType::kTf32});
    const bool scaled = input == DType::kE4m3 && below(3) > 0;
    const Gate gate =
        one_of({Gate::kNone, Gate::kNone, Gate::kNone, Gate::kInterleaved, Gate::kHalves});
    const i64 m = 1 + below(one_of({20, 140, 300}));
    const i64 unit = gate == Gate::kHalves && scaled ? 256 : gate != Gate::kNone ? 2 : 1;
    const i64 n = round_up(1 + below(400), std::max(unit, one_of<i64>({1, 32, 32})));
    const i64 k = 1 + below(900);
    const i64 cols = gate == Gate::kNone ? n : n / 2;
    const Fp8Block b_block =
        gate != Gate::kHalves && below(3) == 0 ? Fp8Block::k1x128 : Fp8Block::k128x128;

    GemmArguments arguments{{nullptr, input, {}}, {nullptr, input, {}}, {nullptr, input, {}}};
    const HostTensor a =
        operand(arguments.a, input, m, k, scaled ? std::optional(Fp8Block::k1x128) : std::nullopt);
    const HostTensor b =
        operand(arguments.b, input, n, k, scaled ? std::optional(b_block) : std::nullopt);
    const Placed d(device_,
                   filled(one_of({DType::kBf16, DType::kBf16, DType::kF32}), {m, cols}, NAN),
                   placement(m, cols));
    arguments.d = d.view();
    const bool has_bias = below(2) == 0;
    const HostTensor bias =
        has_bias ? small_integers(DType::kBf16, 1, n, random_()) : filled(DType::kBf16, {1, n}, 0);
    const DeviceBuffer scratch = must(device_.allocate(kMaxWorkspaceBytes / 16));
    GemmOptions options{.epilogue = {.gate = gate},
                        .constant_weights = below(2) == 0,
                        .workspace = {scratch.data(), scratch.size()}};
    if (has_bias) options.epilogue.bias = keep(bias, {});
    const std::vector<GemmCandidate> candidates =
        must(explain_gemm(arguments, device_, options)).candidates;
    options.tiling = candidates[below(std::ssize(candidates))].tiling;

    INFO(m, "x", n, "x", k, " by ", must(explain_gemm(arguments, device_, options)).kernel);
    REQUIRE_OK(gemm(arguments.a, arguments.b, arguments.d, device_.stream(), options));
    const HostTensor sums = must(reference_gemm(a, b));
    CHECK(same_values(d.read(), matrix_of(d.view().dtype, m, cols, [&](i64 row, i64 col) -> double {
                        const auto at = [&](i64 i) {
                          return static_cast<float>(sums.get(row * n + i) + bias.get(i));
                        };
                        if (gate == Gate::kNone) return at(col);
                        return gate == Gate::kHalves ? at(col) * at(col + cols)
                                                     : at(2 * col) * at(2 * col + 1);
                      })));
  }

 private:
  i64 below(i64 end) { return static_cast<i64>(random_() % end); }
  template <class T> T one_of(std::initializer_list<T> all) {
    return all.begin()[below(std::ssize(all))];
  }

  // Mostly what TMA can address, stored either way.
  Placement placement(i64 rows, i64 cols) {
    const i64 kind = below(12);
    if (kind == 0) return {cols + below(5), 1, below(3)};
    return kind == 1 ? Placement{1, round_up<i64>(rows, 16)}
                     : Placement{round_up<i64>(cols, 16) + 16 * below(2)};
  }

  TensorRef keep(const HostTensor& matrix, Placement at) {
    return inputs_.emplace_back(device_, matrix, at).view();
  }

  // Places it, and returns the numbers that it stands for.
  HostTensor operand(GemmOperand& placed, DType type, i64 rows, i64 cols,
                     std::optional<Fp8Block> block) {
    if (!block) {
      HostTensor values = small_integers(type, rows, cols, random_());
      placed = keep(values, placement(rows, cols));
      return values;
    }
    const HostFp8 x = scaled_integers(rows, cols, *block, random_());
    const bool column_major = *block == Fp8Block::k1x128 && below(4) > 0;
    placed = Fp8Ref{
        keep(x.values, placement(rows, cols)),
        keep(x.scales, column_major ? Placement{1, round_up<i64>(rows, 4)} : Placement{}), *block};
    return must(dequantize(x));
  }

  DeviceContext device_;
  std::mt19937_64 random_;
  std::vector<Placed> inputs_;
};

DEVICE_TEST("random products are exact") {
  for (u64 seed = 0; seed < 8; ++seed) RandomProduct(device, seed).check();
}

TEST_CASE("many more random products are exact" * doctest::test_suite("exhaustive")) {
  for (u64 seed = 8; seed < 160; ++seed)
    RandomProduct(simulator({.sms = 2 + static_cast<int>(seed % 7), .seed = seed}), seed).check();
}

}  // namespace
}  // namespace tilepipe::testing
